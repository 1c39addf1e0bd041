//! Checking indexes against their tables.

use std::sync::Arc;

use super::definition::LazyRow;
use super::entry::Entry;
use super::{IndexDefinition, OpenIndex};
use crate::error::{Error, Result};
use crate::keyspaces::INDEX_ENTRIES;
use crate::store::{KeyRange, Row, Txn};
use crate::table::schema::{IndexId, IndexRecord, MigrationRecord};
use crate::table::{make_row_key, make_table_prefix};

/// How many rows, and how many entries, `open` checks at each end of an index.
const SAMPLE_SIZE: usize = 16;

#[derive(Default)]
pub(crate) struct IndexCounts {
    /// The indexes that were compared with the keys that their extractors return.
    pub(crate) recomputed: u64,
    /// The indexes of which only the structure was checked.
    pub(crate) undeclared: u64,
}

/// Checks that each entry belongs to an index and refers to a row, and that each of `definitions`
/// has exactly the entries that its extractor returns.
pub(crate) fn verify_indexes(
    txn: &Txn,
    definitions: &[Arc<IndexDefinition>],
) -> Result<IndexCounts> {
    verify_entries_have_indexes(txn)?;
    let (migrations, mut counts) = (MigrationRecord::load_all(txn)?, IndexCounts::default());
    for record in IndexRecord::load_all(txn)? {
        // The rows of a table that is partly renamed are under either name.
        let migration = migrations.iter().find(|it| it.tables.contains(&record.table));
        match OpenIndex::find_declared(definitions, &record) {
            Some(index) if migration.is_none() => {
                index.verify_entries(txn, txn.scan(get_entry_range(&record)))?;
                index.verify_rows(txn, &record, txn.scan(get_row_range(&record)))?;
                counts.recomputed += 1;
            }
            _ => {
                let tables = migration.map_or(std::slice::from_ref(&record.table), |it| &it.tables);
                verify_entries_have_rows(txn, &record, tables)?;
                counts.undeclared += 1;
            }
        }
    }
    Ok(counts)
}

fn get_entry_range(record: &IndexRecord) -> KeyRange {
    KeyRange::prefix(&record.id.make_prefix())
}

fn get_row_range(record: &IndexRecord) -> KeyRange {
    KeyRange::prefix(&make_table_prefix(&record.table))
}

fn verify_entries_have_indexes(txn: &Txn) -> Result<()> {
    let prefixes: Vec<_> = IndexId::list_used(txn)?.into_iter().map(IndexId::make_prefix).collect();
    let mut remaining = KeyRange::prefix(&INDEX_ENTRIES.key());
    while let Some(Row { key, value }) = txn.scan(remaining.clone()).next().transpose()? {
        let prefix = prefixes.iter().find(|prefix| key.starts_with(prefix)).ok_or_else(|| {
            Error::malformed_row(&key, value.len(), "an entry of an index that has a record")
        })?;
        remaining = remaining.starting_at(KeyRange::prefix(prefix).end);
    }
    Ok(())
}

fn verify_entries_have_rows(txn: &Txn, record: &IndexRecord, tables: &[String]) -> Result<()> {
    for row in txn.scan(get_entry_range(record)) {
        let Row { key, value } = row?;
        let entry = Entry::decode(record.signature.uniqueness, &key, &value)?;
        let mut has_row = false;
        for table in tables {
            let matches_copy =
                |value: &[u8]| record.signature.coverage.select_row_copy(value) == entry.row_copy;
            has_row |=
                txn.read(make_row_key(table, entry.primary_key), matches_copy)? == Some(true);
        }
        if !has_row {
            let IndexRecord { table, name, .. } = record;
            let expected =
                format!("an entry of index {name:?} that matches a row of table {table:?}");
            return Err(Error::malformed_row(&key, value.len(), &expected));
        }
    }
    Ok(())
}

impl OpenIndex {
    /// Returns `false` if the rows or the entries at either end disagree with the extractor, which
    /// detects most extractors that were changed without a new version.
    pub(super) fn matches_sample(&self, txn: &Txn, record: &IndexRecord) -> Result<bool> {
        let sample = |range: KeyRange| {
            let last_rows = txn.scan(range.clone()).rev().take(SAMPLE_SIZE);
            txn.scan(range).take(SAMPLE_SIZE).chain(last_rows)
        };
        let result = self
            .verify_entries(txn, sample(get_entry_range(record)))
            .and_then(|()| self.verify_rows(txn, record, sample(get_row_range(record))));
        match result {
            Err(Error::Malformed(_)) => Ok(false),
            // A row without a computable key is no evidence, and would block a rebuild.
            Ok(())
            | Err(Error::Decode { .. } | Error::Callback { .. } | Error::TooLarge { .. }) => {
                Ok(true)
            }
            Err(error) => Err(error),
        }
    }

    /// Checks that each of `entries` has the index key of its row.
    fn verify_entries(&self, txn: &Txn, entries: impl Iterator<Item = Result<Row>>) -> Result<()> {
        for row in entries {
            let Row { key, value } = row?;
            let entry = self.decode_entry(&key, &value)?;
            let Entry { primary_key, .. } = entry;
            let make_mismatch = || self.definition.make_mismatch_error(primary_key);
            let value = txn.get(make_row_key(&self.definition.table, primary_key))?;
            let value = value.ok_or_else(make_mismatch)?;
            let index_key = self.definition.compute_key(&mut LazyRow::new(primary_key, &value))?;
            if index_key.is_none_or(|key| self.make_entry(&key, primary_key, &value) != entry) {
                return Err(make_mismatch());
            }
        }
        Ok(())
    }

    /// Checks that each of `rows` that has been backfilled has its entry.
    fn verify_rows(
        &self,
        txn: &Txn,
        record: &IndexRecord,
        rows: impl Iterator<Item = Result<Row>>,
    ) -> Result<()> {
        let prefix_length = make_table_prefix(&record.table).len();
        for row in rows {
            let Row { key, value } = row?;
            let primary_key = &key[prefix_length..];
            if record.backfill.covers(primary_key)
                && let Some(index_key) =
                    self.definition.compute_key(&mut LazyRow::new(primary_key, &value))?
            {
                let (entry, mut expected) =
                    (self.make_entry(&index_key, primary_key, &value), Vec::new());
                self.encode_entry_value(entry, &mut expected);
                if txn.get(self.make_entry_key(entry))? != Some(expected) {
                    return Err(self.definition.make_mismatch_error(primary_key));
                }
            }
        }
        Ok(())
    }
}
