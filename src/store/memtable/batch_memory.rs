//! The memory that a memtable needs for a large write batch, allocated without holding its lock.

use super::arena::Arena;
use super::hash_index::HashIndex;
use super::write_batch::WriteBatch;

/// A shorter record is always copied to the memtable's log.
const MIN_MOVED_RECORD_BYTES: usize = 8 << 20;
/// A record is also copied if the log is more than this many times as long.
const MAX_LOG_TO_RECORD_RATIO: usize = 4;

/// How much of its memory a memtable uses.
#[derive(Clone, Copy)]
pub(in crate::store) struct MemtableUsage {
    pub(super) log_bytes: usize,
    pub(super) key_count: usize,
    pub(super) key_capacity: usize,
}

/// Is exchanged for the memtable's own memory by `MemtableInner::apply_large`.
pub(in crate::store) struct BatchMemory {
    /// Has capacity for the keys of both, unless the memtable's index already has.
    pub(super) index: HashIndex,
    /// `Some` if the batch's buffer is to become the memtable's log, which saves a copy of the
    /// record in memory. Then receives the previous log.
    pub(super) replaced_log: Option<Arena>,
}

impl BatchMemory {
    pub(in crate::store) fn allocate(batch: &mut WriteBatch, usage: MemtableUsage) -> Self {
        let mut index = HashIndex::default();
        let key_count = usage.key_count + batch.hashed_changes().len();
        if key_count > usage.key_capacity {
            index.reserve(key_count);
        }
        let min_moved_bytes = MIN_MOVED_RECORD_BYTES.max(usage.log_bytes / MAX_LOG_TO_RECORD_RATIO);
        let replaced_log = (batch.as_record().len() >= min_moved_bytes).then(|| {
            batch.prefault(usage.log_bytes);
            Arena::default()
        });
        Self { index, replaced_log }
    }
}
