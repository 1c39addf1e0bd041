//! Updating a table's indexes together with one of its rows.

use smallvec::SmallVec;

use super::definition::LazyRow;
use super::entry::{Entry, EntryKey};
use super::{IndexDefinition, IndexRegistry, OpenIndex};
use crate::error::{Error, Result};
use crate::store::{Direction, KeyRange, Txn};
use crate::table::buffer::EncodedKey;
use crate::table::key::split_leading_member;
use crate::table::schema::{IndexRecord, Uniqueness};
use crate::table::{make_row_key, stage_row};

/// How a write changes one row's entry in one index.
struct EntryChange<'a> {
    index: &'a OpenIndex,
    old_key: Option<EncodedKey>,
    new_key: Option<EncodedKey>,
}

impl IndexRegistry {
    /// Stages a put of `value`, or a removal if it is `None`, with the changes to the indexes of
    /// `table`. Stages nothing if it fails.
    #[inline(never)]
    pub(in crate::table) fn stage_write(
        &self,
        txn: &mut Txn,
        table: &str,
        key: &[u8],
        value: Option<&[u8]>,
    ) -> Result<()> {
        let Some(table_indexes) = self.find_table(table) else {
            // A migration is running. The indexes are rebuilt after the last one.
            return stage_atomically(txn, |txn| {
                drop_indexes(txn, table)?;
                stage_row(txn, table, key, value)
            });
        };
        if let Some(error) = &table_indexes.write_error {
            return Err(error.clone());
        }
        let old_value = txn.get(make_row_key(table, key))?;
        let mut old_row = old_value.as_deref().map(|value| LazyRow::new(key, value));
        let mut new_row = value.map(|value| LazyRow::new(key, value));
        let mut changes = SmallVec::<_, 4>::new();
        for index in &table_indexes.indexes {
            let new_key =
                new_row.as_mut().map_or(Ok(None), |row| index.definition.compute_key(row))?;
            let old_key =
                old_row.as_mut().map_or(Ok(None), |row| index.find_stored_key(txn, row))?;
            let select_copy = |value| index.definition.signature.coverage.select_row_copy(value);
            let has_new_copy =
                old_value.as_deref().and_then(select_copy) != value.and_then(select_copy);
            let change = EntryChange { index, old_key, new_key };
            if change.has_new_key() || has_new_copy && change.new_key.is_some() {
                changes.push(change);
            }
        }
        if changes.is_empty() {
            // A savepoint would keep the write batch from overwriting an earlier put in place.
            return stage_row(txn, table, key, value);
        }
        stage_atomically(txn, |txn| {
            for change in &changes {
                change.stage(txn, key, value.unwrap_or_default())?;
            }
            stage_row(txn, table, key, value)
        })
    }
}

impl EntryChange<'_> {
    fn has_new_key(&self) -> bool {
        self.old_key.as_ref().map(EncodedKey::as_bytes)
            != self.new_key.as_ref().map(EncodedKey::as_bytes)
    }

    fn stage(&self, txn: &mut Txn, primary_key: &[u8], value: &[u8]) -> Result<()> {
        let (index, has_new_key) = (self.index, self.has_new_key());
        let to_entry = |key| index.make_entry(key, primary_key, value);
        if let Some(old_entry) = self.old_key.as_ref().map(to_entry)
            && index.is_owner(txn, old_entry)?
        {
            if has_new_key {
                txn.remove(index.make_entry_key(old_entry))?;
            } else {
                index.put_entry(txn, old_entry)?;
            }
        }
        match &self.new_key {
            Some(new_key) if has_new_key => index.add_entry(txn, to_entry(new_key)),
            _ => Ok(()),
        }
    }
}

fn stage_atomically(txn: &mut Txn, stage: impl FnOnce(&mut Txn) -> Result<()>) -> Result<()> {
    let savepoint = txn.savepoint();
    stage(txn).inspect_err(|_| txn.roll_back(savepoint))
}

pub(in crate::table) fn drop_indexes(txn: &mut Txn, table: &str) -> Result<()> {
    IndexRecord::load_for_table(txn, table)?.iter().try_for_each(|record| record.mark_dropped(txn))
}

impl OpenIndex {
    /// Returns the index key of a stored row. If it cannot be computed, searches the whole index,
    /// so that a row that no longer decodes can still be replaced or removed.
    fn find_stored_key(&self, txn: &Txn, row: &mut LazyRow<'_>) -> Result<Option<EncodedKey>> {
        if let Ok(key) = self.definition.compute_key(row) {
            return Ok(key);
        }
        // The row is in the read set, and its entry changes only with it.
        let mut scan = txn.scan(KeyRange::prefix(&self.id.make_prefix())).untracked();
        let match_entry = |key: &[u8], value: &[u8]| {
            let entry = self.decode_entry(key, value)?;
            Ok((entry.primary_key == row.key).then(|| entry.index_key.to_vec()))
        };
        while let Some(result) = scan.read_next(Direction::Forward, match_entry) {
            if let Some(key) = result? {
                return EncodedKey::new(&self.definition.table, |out| out.extend(key)).map(Some);
            }
        }
        Ok(None)
    }

    /// Stages `entry`, which may exist already. Fails if another row has its unique key.
    pub(super) fn add_entry(&self, txn: &mut Txn, entry: Entry<'_>) -> Result<()> {
        if self.definition.signature.uniqueness == Uniqueness::NonUnique {
            return self.put_entry(txn, entry);
        }
        match self.find_owner(txn, entry.index_key)? {
            None => {
                txn.insert(self.make_entry_key(entry), |out| self.encode_entry_value(entry, out))
            }
            Some(owner) if owner == entry.primary_key => Ok(()),
            Some(owner) => Err(self.make_unique_violation(entry.index_key, &owner)),
        }
    }

    fn put_entry(&self, txn: &mut Txn, entry: Entry<'_>) -> Result<()> {
        txn.put(self.make_entry_key(entry), |out| self.encode_entry_value(entry, out))
    }

    /// Returns `true` if a row may change `entry`, which has its stored index key. Until the
    /// backfill has finished, a unique key's entry may be absent, or belong to a duplicate.
    fn is_owner(&self, txn: &Txn, entry: Entry<'_>) -> Result<bool> {
        Ok(self.definition.signature.uniqueness == Uniqueness::NonUnique
            || self.is_ready_at(txn.seqno())
            || self.find_owner(txn, entry.index_key)?.as_deref() == Some(entry.primary_key))
    }

    /// Returns the primary key of the row that has `index_key` in this unique index.
    fn find_owner(&self, txn: &Txn, index_key: &[u8]) -> Result<Option<Vec<u8>>> {
        let decode_owner =
            |value: &[u8]| Ok(self.decode_unique_entry(index_key, value)?.primary_key.to_vec());
        txn.read(EntryKey::new_unique(self.id, index_key), decode_owner)?.transpose()
    }

    #[cold]
    fn make_unique_violation(&self, mut index_key: &[u8], owner: &[u8]) -> Error {
        let IndexDefinition { table, name, signature, primary_key_type, .. } = &*self.definition;
        let index_key = split_leading_member(&mut index_key, None).unwrap_or_default();
        Error::UniqueViolation {
            table: table.as_str().into(),
            index: name.as_str().into(),
            key: signature.key_type.format_key(&index_key).into(),
            existing_row: primary_key_type.format_key(owner).into(),
        }
    }
}
