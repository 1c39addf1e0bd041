//! Reading the rows of a clustered keyspace in order of position.
//!
//! These scans see only committed rows, and add nothing to the read set.

use super::{Row, Txn};
use crate::error::{Error, Result};
use crate::keyspaces::QUEUE_LOG;
use crate::store::key::{KeyRange, hash_key};
use crate::store::queue_log::{LogPosition, LogRow, encode_log_key};
use crate::util::merge::merge_sorted;

/// A row's position and key.
type PositionedKey = (LogPosition, Vec<u8>);

impl Txn {
    /// Returns the position and the key of each row under `prefix`, which is a keyspace and a name,
    /// from `start` to the end of its subqueue.
    pub(crate) fn scan_log<'a>(
        &'a self,
        prefix: &[u8],
        start: LogPosition,
    ) -> impl Iterator<Item = Result<PositionedKey>> + use<'a> {
        let end = LogPosition::new(start.subqueue(), [u8::MAX; 16]);
        let [start_key, last_key] = [start, end].map(|position| {
            let mut key = Vec::new();
            encode_log_key(prefix, position, &mut key);
            key
        });
        let range = KeyRange { start: start_key, end: KeyRange::successor(&last_key) };
        let checkpointed = self.scan_checkpointed(range, |row| (row.position, row.join_key()));
        let mut sources: Vec<Box<dyn Iterator<Item = _>>> = vec![Box::new(checkpointed)];
        // If the snapshot is revoked, the scan of the checkpointed rows fails.
        let super_version = self.super_version().ok();
        let memtables = super_version.iter().flat_map(|it| it.dirty_memtables());
        for (depth, memtable) in memtables.enumerate() {
            let (memtable, prefix) = (memtable.clone(), prefix.to_vec());
            let mut cursor = Some((start, 0));
            let batches = std::iter::from_fn(move || {
                while !memtable.read().build_position_index_step(self.seqno()) {}
                let batch;
                (batch, cursor) = memtable.read().list_by_position(&prefix, cursor?, self.seqno());
                Some(batch)
            });
            sources.push(Box::new(batches.flatten().filter_map(move |row| {
                self.is_changed_in_memtables(&row.1, depth)
                    .map(|is_changed| (!is_changed).then_some(row))
                    .transpose()
            })));
        }
        merge_sorted(sources, |&(position, _)| position)
    }

    /// Returns the rows of all clustered keyspaces that are in the log, and are unchanged since.
    pub(crate) fn scan_checkpointed_log(&self) -> impl Iterator<Item = Result<Row>> {
        let join = |row: &LogRow<'_>| Row { key: row.join_key(), value: row.join_value() };
        self.scan_checkpointed(KeyRange::prefix(&QUEUE_LOG.key()), join)
    }

    fn scan_checkpointed<T>(
        &self,
        range: KeyRange,
        convert: fn(&LogRow<'_>) -> T,
    ) -> impl Iterator<Item = Result<T>> {
        let convert_if_current = move |log_row: Result<Row>| {
            let Row { key, value } = &log_row?;
            let row = LogRow::decode(key, value)
                .ok_or_else(|| Error::malformed_row(key, value.len(), "a queue log row"))?;
            let is_changed = self.is_changed_in_memtables(&row.join_key(), usize::MAX)?;
            Ok((!is_changed).then(|| convert(&row)))
        };
        self.scan(range).untracked().map(convert_if_current).filter_map(Result::transpose)
    }

    /// Returns `true` if one of the newest `depth` dirty memtables has a change to `key`.
    fn is_changed_in_memtables(&self, key: &[u8], depth: usize) -> Result<bool> {
        let super_version = self.super_version()?;
        let hash = hash_key(key, super_version.seed);
        let mut memtables = super_version.dirty_memtables().take(depth);
        Ok(memtables.any(|memtable| memtable.read().get(hash, key, self.seqno()).is_some()))
    }
}
