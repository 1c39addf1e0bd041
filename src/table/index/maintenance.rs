//! Creating, backfilling and dropping indexes, one transaction at a time.

use std::sync::Arc;

use super::definition::LazyRow;
use super::{IndexDefinition, OpenIndex};
use crate::error::{Error, Result};
use crate::store::{BulkLoader, KeyRange, Txn};
use crate::table::batch::{BatchLimit, Progress, process_batch};
use crate::table::schema::{DroppedIndex, IndexId, IndexRecord, MigrationRecord};
use crate::table::{check_recorded_key_type, make_table_prefix};

/// Makes the stored indexes equal to `definitions`: drops the others, and creates the missing ones.
pub(crate) fn reconcile_indexes(txn: &mut Txn, definitions: &[Arc<IndexDefinition>]) -> Result<()> {
    let mut used_ids = IndexId::list_used(txn)?;
    used_ids.sort();
    let mut free_ids = (0..=u32::MAX)
        .map(|number| IndexId(number.to_be_bytes()))
        .filter(|id| used_ids.binary_search(id).is_err());
    let mut missing: Vec<_> = definitions.iter().collect();
    for record in IndexRecord::load_all(txn)? {
        match OpenIndex::find_declared(definitions, &record) {
            Some(index) if index.matches_sample(txn, &record)? => {
                missing.retain(|definition| !Arc::ptr_eq(definition, &index.definition));
            }
            _ => {
                let IndexRecord { table, name: index, .. } = &record;
                tracing::warn!(?table, ?index, "dropping an index that is changed or undeclared");
                record.mark_dropped(txn)?;
            }
        }
    }
    for definition in definitions {
        check_recorded_key_type(txn, &definition.table, &definition.primary_key_type)?;
    }
    for (definition, id) in missing.into_iter().zip(&mut free_ids) {
        let IndexDefinition { table, name, signature, .. } = &**definition;
        let (table, name, signature) = (table.clone(), name.clone(), signature.clone());
        IndexRecord { table, name, id, signature, backfill: Progress::START }.save(txn)?;
    }
    Ok(())
}

/// Removes one batch of the entries of dropped indexes. Returns `false` if there were none.
pub(crate) fn remove_dropped_entries(txn: &mut Txn, limit: BatchLimit) -> Result<bool> {
    let Some(DroppedIndex { id, resume_at }) = DroppedIndex::load_all(txn)?.pop() else {
        return Ok(false);
    };
    let prefix = id.make_prefix();
    let progress = process_batch(txn, &prefix, &resume_at, limit, |txn, key, _| {
        txn.remove(&[&prefix, key].concat())
    })?;
    DroppedIndex::save(txn, id, &progress).map(|()| true)
}

/// Moves the position of each backfill to a row that exists, so that it holds no removed key.
pub(crate) fn advance_backfills_to_live_rows(txn: &mut Txn) -> Result<()> {
    for record in IndexRecord::load_all(txn)? {
        let backfill = find_live_position(txn, &record)?;
        if backfill != record.backfill {
            IndexRecord { backfill, ..record }.save(txn)?;
        }
    }
    Ok(())
}

/// Adds the migration records and the indexes of `source` to a backup, without dropped indexes or
/// any removed key.
pub(crate) fn copy_live_schema(source: &Txn, loader: &mut BulkLoader<'_>) -> Result<()> {
    for record in IndexRecord::load_all(source)? {
        loader.copy_range(source, KeyRange::prefix(&record.id.make_prefix()))?;
        IndexRecord { backfill: find_live_position(source, &record)?, ..record }.copy_to(loader)?;
    }
    loader.copy_range(source, MigrationRecord::make_key_range())
}

/// Returns a position from which the backfill of `record` can resume, and that is no removed key.
fn find_live_position(txn: &Txn, record: &IndexRecord) -> Result<Progress> {
    let Progress::ResumeAt(start) = &record.backfill else { return Ok(Progress::Finished) };
    // The rows of a table that is partly renamed are under either name.
    if MigrationRecord::load_all(txn)?.iter().any(|it| it.tables.contains(&record.table)) {
        return Ok(Progress::START);
    }
    let prefix = make_table_prefix(&record.table);
    let remaining = KeyRange::prefix(&prefix).starting_at([&prefix[..], start].concat());
    let next_row = txn.scan(remaining).next().transpose()?;
    Ok(next_row
        .map_or(Progress::Finished, |row| Progress::ResumeAt(row.key[prefix.len()..].into())))
}

impl OpenIndex {
    /// Stages the entries of the next batch of rows. The rows are in the read set, so the batch
    /// conflicts with a concurrent write to one of them.
    pub(crate) fn backfill_batch(&self, txn: &mut Txn, limit: BatchLimit) -> Result<Progress> {
        let mut record = self.load_record(txn)?;
        if let Progress::ResumeAt(start) = &record.backfill {
            let prefix = make_table_prefix(&record.table);
            record.backfill = process_batch(txn, &prefix, start, limit, |txn, key, value| {
                self.backfill_row(txn, key, value)
            })?;
            record.save(txn)?;
        }
        Ok(record.backfill)
    }

    fn backfill_row(&self, txn: &mut Txn, key: &[u8], value: &[u8]) -> Result<()> {
        let definition = &*self.definition;
        let make_error = |cause: Error| Error::IndexBlocked {
            table: definition.table.as_str().into(),
            index: definition.name.as_str().into(),
            row: definition.primary_key_type.format_key(key).into(),
            cause: cause.into(),
        };
        let index_key =
            definition.compute_key(&mut LazyRow::new(key, value)).map_err(make_error)?;
        let Some(index_key) = index_key else { return Ok(()) };
        match self.add_entry(txn, self.make_entry(&index_key, key, value)) {
            Err(error @ Error::UniqueViolation { .. }) => Err(make_error(error)),
            result => result,
        }
    }
}
