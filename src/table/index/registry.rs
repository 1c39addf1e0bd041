//! The indexes that one engine maintains.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::entry::{Entry, EntryKey};
use super::{Index, IndexDefinition};
use crate::error::{Error, Result};
use crate::store::{SeqNo, Txn};
use crate::table::Key;
use crate::table::batch::Progress;
use crate::table::buffer::EncodedKey;
use crate::table::schema::{IndexId, IndexRecord, MigrationRecord};

/// Unset while migrations run, because the declared extractors may not understand the rows yet.
#[derive(Default)]
pub(crate) struct IndexRegistry(OnceLock<BTreeMap<String, TableIndexes>>);

#[derive(Default)]
pub(super) struct TableIndexes {
    pub(super) indexes: Vec<OpenIndex>,
    /// Why this engine, which is passive, must not write to the table.
    pub(super) write_error: Option<Error>,
}

/// An index that is both declared and stored.
pub(crate) struct OpenIndex {
    pub(crate) definition: Arc<IndexDefinition>,
    pub(super) id: IndexId,
    /// A sequence number from which the backfill is finished in every view, or `u64::MAX`.
    ready_since: AtomicU64,
    /// The error of the last batch of the backfill.
    last_error: Mutex<Option<Error>>,
    /// Held during a batch, because concurrent batches would conflict.
    pub(crate) backfill_lock: Mutex<()>,
}

impl IndexRegistry {
    /// Opens those of `definitions` that the store has.
    pub(crate) fn install(&self, txn: &Txn, definitions: &[Arc<IndexDefinition>]) -> Result<()> {
        let mut tables = BTreeMap::<String, TableIndexes>::new();
        for record in IndexRecord::load_all(txn)? {
            let table = tables.entry(record.table.clone()).or_default();
            if let Some(index) = OpenIndex::find_declared(definitions, &record) {
                table.indexes.push(index);
            } else {
                let IndexRecord { table: table_name, name: index, .. } = record;
                table.write_error = Some(Error::IndexNotDeclared { table: table_name, index });
            }
        }
        for record in MigrationRecord::load_all(txn)? {
            for table in record.tables {
                let write_error = Some(Error::MigrationUnfinished(record.name.clone()));
                tables.insert(table, TableIndexes { indexes: Vec::new(), write_error });
            }
        }
        self.0.get_or_init(|| tables);
        Ok(())
    }

    /// Returns `true` if a write to `table` must go through [`stage_write`](Self::stage_write).
    #[inline]
    pub(in crate::table) fn intercepts_writes(&self, table: &str) -> bool {
        self.0.get().is_none_or(|tables| !tables.is_empty() && tables.contains_key(table))
    }

    pub(super) fn find_table(&self, table: &str) -> Option<&TableIndexes> {
        self.0.get()?.get(table)
    }

    pub(crate) fn list_indexes(&self) -> impl Iterator<Item = &OpenIndex> {
        self.0.get().into_iter().flat_map(BTreeMap::values).flat_map(|table| &table.indexes)
    }

    /// Returns the open index that was declared as `index`.
    #[inline]
    pub(crate) fn get_index<K: ?Sized, V: ?Sized, I: Key + ?Sized, C>(
        &self,
        index: Index<'_, K, V, I, C>,
    ) -> Result<&OpenIndex> {
        let is_match = |OpenIndex { definition, .. }: &&OpenIndex| {
            definition.name == index.name
                && definition.index_type == typeid::of::<Index<'_, K, V, I, C>>()
                && definition.signature.uniqueness == index.uniqueness
                && definition.signature.coverage == index.coverage
                && definition.signature.version == index.version
        };
        let table = self.find_table(index.table.name);
        table.and_then(|table| table.indexes.iter().find(is_match)).ok_or_else(|| {
            let (table, index) = (index.table.name.to_owned(), index.name.to_owned());
            match self.0.get() {
                Some(_) => Error::IndexNotDeclared { table, index },
                None => Error::IndexNotReady { table, index },
            }
        })
    }
}

impl OpenIndex {
    /// Returns `None` if none of `definitions` matches `record`.
    pub(super) fn find_declared(
        definitions: &[Arc<IndexDefinition>],
        record: &IndexRecord,
    ) -> Option<Self> {
        let definition = definitions.iter().find(|definition| definition.matches_record(record))?;
        Some(Self {
            definition: definition.clone(),
            id: record.id,
            ready_since: if record.backfill == Progress::Finished { 0 } else { u64::MAX }.into(),
            last_error: Mutex::default(),
            backfill_lock: Mutex::default(),
        })
    }

    /// Returns the entry for the row with `primary_key` and `value`.
    pub(super) fn make_entry<'a>(
        &self,
        index_key: &'a EncodedKey,
        primary_key: &'a [u8],
        value: &'a [u8],
    ) -> Entry<'a> {
        let row_copy = self.definition.signature.coverage.select_row_copy(value);
        Entry { index_key: index_key.as_bytes(), primary_key, row_copy }
    }

    pub(super) fn make_entry_key<'a>(&self, entry: Entry<'a>) -> EntryKey<'a> {
        entry.make_key(self.id, self.definition.signature.uniqueness)
    }

    pub(super) fn encode_entry_value(&self, entry: Entry<'_>, out: &mut Vec<u8>) {
        entry.encode_value(self.definition.signature.uniqueness, out);
    }

    #[inline]
    pub(super) fn decode_entry<'a>(&self, key: &'a [u8], value: &'a [u8]) -> Result<Entry<'a>> {
        Entry::decode(self.definition.signature.uniqueness, key, value)
    }

    /// Decodes the `value` that this unique index has for `index_key`.
    #[inline]
    pub(super) fn decode_unique_entry<'a>(
        &self,
        index_key: &'a [u8],
        value: &'a [u8],
    ) -> Result<Entry<'a>> {
        Entry::decode_unique(index_key, value).ok_or_else(|| {
            let key = self.id.make_prefix().bytes(index_key);
            Error::malformed_row(&key, value.len(), "an index entry")
        })
    }

    pub(super) fn load_record(&self, txn: &Txn) -> Result<IndexRecord> {
        IndexRecord::load(txn, &self.definition.table, &self.definition.name)
    }

    /// Returns `true` if the backfill is known to be finished in the view at `seqno`.
    #[inline]
    pub(crate) fn is_ready_at(&self, seqno: SeqNo) -> bool {
        self.ready_since.load(Ordering::Acquire) <= seqno.0
    }

    pub(crate) fn has_failed(&self) -> bool {
        self.last_error.lock().is_some()
    }

    /// Fails unless the backfill is finished in `txn`'s view.
    #[inline]
    pub(super) fn check_ready(&self, txn: &Txn) -> Result<()> {
        if self.is_ready_at(txn.seqno()) || self.load_record(txn)?.backfill == Progress::Finished {
            return Ok(());
        }
        let IndexDefinition { table, name, .. } = &*self.definition;
        Err(match &*self.last_error.lock() {
            Some(error @ Error::IndexBlocked { .. }) => error.clone(),
            _ => Error::IndexNotReady { table: table.clone(), index: name.clone() },
        })
    }

    /// Records the `result` of a batch of the backfill, which was applied at or before `seqno`.
    pub(crate) fn record_backfill_result(&self, result: &Result<Progress>, seqno: SeqNo) {
        if let Ok(Progress::Finished) = result {
            self.ready_since.fetch_min(seqno.0, Ordering::Release);
        }
        *self.last_error.lock() = result.as_ref().err().cloned();
    }
}
