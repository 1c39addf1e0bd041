//! The puts of clustered keyspaces in order of position, for `Txn::scan_log`.
//!
//! A queue that keeps up is served from its cache, and is never scanned. So this index is built
//! only when a reader needs it, in steps between which the memtable's lock is released.

use std::collections::{BTreeMap, BTreeSet};

use super::log::{Log, Offset};
use crate::store::queue_log::{ClusteredKey, LogPosition};

/// The number of changes that are indexed in one step.
const CHANGES_PER_STEP: usize = 2048;

/// Identifies a put, and orders it.
pub(in crate::store) type Cursor = (LogPosition, Offset);

#[derive(Default)]
pub(super) struct PositionIndex {
    /// By keyspace and name.
    puts: BTreeMap<Box<[u8]>, BTreeSet<Cursor>>,
    /// The end of the log prefix that `puts` covers.
    indexed_end: Offset,
}

impl PositionIndex {
    /// Extends the index by one step. Returns `true` if it then covers `log` up to `end`.
    pub(super) fn build_step(&mut self, log: Log<'_>, end: Offset) -> bool {
        let offsets = log.offsets(self.indexed_end).take_while(|&offset| offset < end);
        for offset in offsets.take(CHANGES_PER_STEP) {
            log.prefetch_after(offset);
            self.indexed_end = log.next_offset(offset);
            if log.header(offset).keyspace().is_clustered()
                && let Some((position, _)) = log.value(offset).and_then(LogPosition::split_from)
                && let Some(ClusteredKey { prefix, .. }) = ClusteredKey::parse(log.key(offset))
            {
                match self.puts.get_mut(prefix) {
                    Some(puts) => _ = puts.insert((position, offset)),
                    None => _ = self.puts.insert(prefix.into(), [(position, offset)].into()),
                }
            }
        }
        self.indexed_end >= end
    }

    /// Returns the puts under `prefix`, overwritten ones included, from `start` to the end of its
    /// subqueue.
    pub(super) fn range(&self, prefix: &[u8], start: Cursor) -> impl Iterator<Item = Cursor> {
        let puts = self.puts.get(prefix).into_iter().flat_map(move |puts| puts.range(start..));
        puts.copied().take_while(move |(position, _)| position.subqueue() == start.0.subqueue())
    }
}
