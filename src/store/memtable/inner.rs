//! A memtable's contents: the changes of many commits, readable as of any of those commits.

use parking_lot::Mutex;

use super::arena::Arena;
use super::batch_memory::{BatchMemory, MemtableUsage};
use super::hash_index::Overwrite;
use super::key_index::{KeyIndex, LogView, MAX_UNPARTITIONED_BYTES};
use super::log::{Change, ChangeKind, Header, Log, Offset};
use super::position_index::{Cursor, PositionIndex};
use super::write_batch::{HashedChange, WriteBatch};
use crate::journal::SeqNo;
use crate::keyspaces::{Keyspace, KeyspaceSet};
use crate::message::Timestamp;
use crate::store::key::KeyRange;
use crate::store::lsm::decode_record_time;
use crate::store::queue_log::LogPosition;
use crate::util::prefetch;

/// The approximate memory that the eager index uses for one change.
const INDEX_OVERHEAD_BYTES: u64 = 32;
/// The approximate size of the other rows that a checkpoint writes or deletes with a message: its
/// locator, and any row of a scan-optimized keyspace.
const SCHEDULE_ROW_BYTES: u64 = 96;
/// The approximate memory of a partition, without its changes.
const PARTITION_OVERHEAD_BYTES: u64 = 256;
/// How many changes ahead of an insertion the hash table is prefetched.
const PREFETCH_CHANGE_COUNT: usize = 16;
/// The puts that a scan by position examines in one acquisition of the memtable's lock.
const PUTS_PER_BATCH: usize = 128;

/// The fields that every commit writes come first, and share cache lines with the memtable's lock.
#[derive(Default)]
#[repr(C)]
pub(in crate::store) struct MemtableInner {
    log: Arena,
    /// The log offset at which each commit starts.
    commit_offsets: Vec<Offset>,
    /// The number of changes in point-lookup keyspaces.
    hashed_change_count: u64,
    /// The size of those changes that a checkpoint would write.
    live_bytes: u64,
    dedup_record_count: u64,
    oldest_dedup_time: Option<Timestamp>,
    /// The keyspaces that may have a change here.
    keyspaces: KeyspaceSet,
    /// The sequence number just before the first commit.
    base_seqno: SeqNo,
    partition_count: u32,
    index: KeyIndex,
    /// The removals from clustered keyspaces of rows that may be checkpointed.
    vacating_offsets: Vec<Offset>,
    position_index: Mutex<PositionIndex>,
}

impl MemtableInner {
    /// Removes all commits, and keeps the allocated memory.
    pub(in crate::store) fn reset(&mut self, seed: u64, base_seqno: SeqNo) {
        self.log.clear();
        self.commit_offsets.clear();
        (self.hashed_change_count, self.live_bytes) = (0, 0);
        (self.dedup_record_count, self.oldest_dedup_time) = (0, None);
        (self.keyspaces, self.base_seqno) = (KeyspaceSet::SCAN_OPTIMIZED, base_seqno);
        self.partition_count = 0;
        self.index.reset(seed, KeyspaceSet::POINT_LOOKUP);
        self.vacating_offsets.clear();
        self.position_index = Mutex::default();
    }

    /// The current sizes, as an estimate for the next memtable.
    pub(in crate::store) fn capacity_hint(&self) -> CapacityHint {
        CapacityHint {
            log_bytes: self.log.len(),
            commit_count: self.commit_offsets.len(),
            key_count: self.index.eager().len(),
        }
    }

    /// Allocates memory in an empty memtable for `hint`, and lets its log grow to `max_log_bytes`
    /// in place. Growing on demand would stall commits at each reallocation.
    pub(in crate::store) fn reserve(&mut self, hint: CapacityHint, max_log_bytes: usize) {
        self.log.reserve(hint.log_bytes, max_log_bytes);
        self.commit_offsets.reserve(hint.commit_count);
        self.index.reserve(hint.key_count);
    }

    /// Returns `true` if, after a reset, [`reserve`](Self::reserve) would reuse the log's memory.
    pub(in crate::store) fn is_reusable_for(&self, hint: CapacityHint) -> bool {
        self.log.is_reusable_for(hint.log_bytes)
    }

    pub(in crate::store) fn base_seqno(&self) -> SeqNo {
        self.base_seqno
    }

    /// The sequence number of the last commit.
    pub(in crate::store) fn last_seqno(&self) -> SeqNo {
        SeqNo(self.base_seqno.0 + self.commit_offsets.len() as u64)
    }

    pub(in crate::store) fn get_usage(&self) -> MemtableUsage {
        let index = self.index.eager();
        MemtableUsage {
            log_bytes: self.log.len(),
            key_count: index.len(),
            key_capacity: index.capacity(),
        }
    }

    /// Returns about the most that `batch` adds to [`effective_size`](Self::effective_size).
    pub(in crate::store) fn estimate_effective_size(batch: &WriteBatch) -> u64 {
        let record = Log(batch.as_record());
        let headers = batch.hashed_changes().iter().map(|change| record.header(change.offset));
        headers.map(estimate_bytes).sum::<u64>().max(record.0.len() as u64)
    }

    /// Returns `true` if the log's length would still fit in an `Offset` with `record` appended.
    pub(in crate::store) fn can_append(&self, record: &[u8]) -> bool {
        Offset::try_from(self.log.len() + record.len()).is_ok()
    }

    /// The approximate memory in use.
    #[inline]
    fn memory_bytes(&self) -> u64 {
        self.log.len() as u64
            + self.hashed_change_count * INDEX_OVERHEAD_BYTES
            + u64::from(self.partition_count) * PARTITION_OVERHEAD_BYTES
    }

    /// The size that triggers a checkpoint. Overwritten and cancelled changes cost memory but no
    /// checkpoint I/O, so memory counts for only a third.
    #[inline]
    pub(in crate::store) fn effective_size(&self) -> u64 {
        self.live_bytes.max(self.memory_bytes() / 3)
    }

    pub(in crate::store) fn capacity(&self) -> usize {
        self.log.capacity()
    }

    pub(in crate::store) fn dedup_record_count(&self) -> u64 {
        self.dedup_record_count
    }

    pub(in crate::store) fn oldest_dedup_time(&self) -> Option<Timestamp> {
        self.oldest_dedup_time
    }

    /// Applies the next commit, new or replayed.
    pub(in crate::store) fn apply(&mut self, batch: &WriteBatch) {
        let start = self.log.len() as Offset;
        self.log.extend(batch.as_record());
        self.index_commit(start, batch);
        let log = Log(&self.log);
        // In batches, so that most commits do not write the partitions' cache lines.
        if start / MAX_UNPARTITIONED_BYTES != log.end() / MAX_UNPARTITIONED_BYTES {
            self.partition_count = self.index.extend_partitions(log, log.end() - start) as u32;
        }
    }

    /// Like [`apply`](Self::apply), with the `memory` that was allocated for `batch`. May take the
    /// record from `batch`, and then leaves it to `Memtable::build_partitions`.
    pub(in crate::store) fn apply_large(
        &mut self,
        batch: &mut WriteBatch,
        memory: &mut BatchMemory,
    ) {
        self.index.grow_into(&mut memory.index);
        let Some(replaced_log) = &mut memory.replaced_log else { return self.apply(batch) };
        let start = self.log.len() as Offset;
        *replaced_log = self.log.prepend_to(batch.take_record());
        self.index_commit(start, batch);
    }

    /// Adds the commit of `batch`, whose record is the end of the log from `start`. No other method
    /// adds changes.
    fn index_commit(&mut self, start: Offset, batch: &WriteBatch) {
        let record = Log(&self.log[start as usize..]);
        self.commit_offsets.push(start);
        self.hashed_change_count += batch.hashed_changes().len() as u64;
        let log = Log(&self.log);
        prefetch::prefetch_after(log.0, record.0.len());
        self.keyspaces.insert_all(batch.keyspaces());
        let mut later_changes = batch.hashed_changes().iter().skip(PREFETCH_CHANGE_COUNT);
        for &HashedChange { hash, offset: record_offset } in batch.hashed_changes() {
            if let Some(later) = later_changes.next() {
                self.index.eager().prefetch(later.hash);
            }
            let (header, offset) = (record.header(record_offset), start + record_offset);
            self.live_bytes += estimate_bytes(header);
            let overwrite = self.index.insert_eager(log, hash, offset);
            if header.is(ChangeKind::Remove)
                && header.keyspace().is_clustered()
                && overwrite.is_none_or(|overwrite| !overwrite.was_absent)
            {
                self.vacating_offsets.push(offset);
            }
            if let Some(Overwrite { previous, was_absent, cancels_insert, .. }) = overwrite {
                let replaced = log.header(previous);
                if !(was_absent && replaced.is(ChangeKind::Remove)) {
                    self.live_bytes -= estimate_bytes(replaced);
                }
                if cancels_insert {
                    self.live_bytes -= estimate_bytes(header);
                }
            }
            if header.keyspace().expires_at_floor() {
                let time = decode_record_time(record.value(record_offset).unwrap_or_default());
                self.dedup_record_count += 1;
                self.oldest_dedup_time =
                    Some(self.oldest_dedup_time.map_or(time, |oldest| oldest.min(time)));
            }
        }
    }

    /// Returns the log offset at which the commits after `seqno` start.
    #[inline(always)]
    fn get_end_offset(&self, seqno: SeqNo) -> Offset {
        let commit_count = seqno.0.saturating_sub(self.base_seqno.0) as usize;
        self.commit_offsets.get(commit_count).copied().unwrap_or(self.log.len() as Offset)
    }

    /// Returns a view of the commits up to `seqno`.
    #[inline(always)]
    pub(in crate::store) fn as_of(&self, seqno: SeqNo) -> LogView<'_> {
        self.index.view(Log(&self.log), self.get_end_offset(seqno))
    }

    /// See [`LogView::net_changes`].
    pub(in crate::store) fn net_changes(&self) -> impl Iterator<Item = Change<'_>> {
        self.as_of(SeqNo(u64::MAX)).net_changes()
    }

    /// Returns the value (`None` for a removal) and the offset of the last change to `key` up to
    /// `seqno`. `key` must be in a point-lookup keyspace.
    #[inline(always)]
    pub(in crate::store) fn get(
        &self,
        hash: u64,
        key: &[u8],
        seqno: SeqNo,
    ) -> Option<(Option<&[u8]>, Offset)> {
        let log = Log(&self.log);
        let offset = self.index.eager().find_before(log, hash, key, self.get_end_offset(seqno))?;
        Some((log.value(offset), offset))
    }

    /// Returns `false` if no key of `keyspace` has a change here.
    #[inline(always)]
    pub(in crate::store) fn has_keyspace(&self, keyspace: Keyspace) -> bool {
        self.keyspaces.contains(keyspace)
    }

    /// Returns `false` if no key of a point-lookup keyspace has `hash`.
    #[inline(always)]
    pub(in crate::store) fn may_contain(&self, hash: u64) -> bool {
        self.index.eager().may_contain(hash)
    }

    /// Prefetches the memory that [`may_contain`](Self::may_contain) reads.
    #[inline(always)]
    pub(in crate::store) fn prefetch_tags(&self, hash: u64) {
        self.index.eager().prefetch_tags(hash);
    }

    /// Prefetches the hash table entries that a lookup or a change of the key reads.
    #[inline(always)]
    pub(in crate::store) fn prefetch_entries(&self, hash: u64) {
        self.index.eager().prefetch_entries(hash);
    }

    /// Returns the sequence number of the change at `offset`, or `min_seqno` if that is greater.
    #[inline]
    pub(in crate::store) fn find_seqno(&self, offset: Offset, min_seqno: SeqNo) -> SeqNo {
        let min_seqno = min_seqno.max(self.base_seqno);
        let skipped_count = (min_seqno.0 - self.base_seqno.0) as usize;
        let later_offsets = self.commit_offsets.get(skipped_count..).unwrap_or_default();
        if later_offsets.first().is_none_or(|&start| offset < start) {
            return min_seqno;
        }
        SeqNo(min_seqno.0 + later_offsets.partition_point(|&start| start <= offset) as u64)
    }

    /// Returns `true` if a commit after `seqno` changed one of `keys`, which must be in
    /// point-lookup keyspaces.
    #[inline]
    pub(in crate::store) fn has_changed<'a>(
        &self,
        mut keys: impl Iterator<Item = (u64, &'a [u8])>,
        seqno: SeqNo,
    ) -> bool {
        let (log, start) = (Log(&self.log), self.get_end_offset(seqno));
        keys.any(|(hash, key)| self.index.eager().find_latest(log, hash, key, start).is_some())
    }

    /// Returns each key that may have left a position in the queue log, with that position.
    pub(in crate::store) fn vacated_positions(&self) -> impl Iterator<Item = (&[u8], LogPosition)> {
        let log = Log(&self.log);
        self.vacating_offsets.iter().filter_map(move |&offset| {
            Some((log.key(offset), LogPosition::split_from(log.payload(offset))?.0))
        })
    }

    /// Extends the position index by one step. Returns `true` if it then covers `seqno`.
    pub(in crate::store) fn build_position_index_step(&self, seqno: SeqNo) -> bool {
        self.position_index.lock().build_step(Log(&self.log), self.get_end_offset(seqno))
    }

    /// Returns the position and the key of some of the rows under `prefix` as of `seqno`, from
    /// `start` on, and where to continue in that subqueue. The position index must cover `seqno`.
    pub(in crate::store) fn list_by_position(
        &self,
        prefix: &[u8],
        start: Cursor,
        seqno: SeqNo,
    ) -> (Vec<(LogPosition, Vec<u8>)>, Option<Cursor>) {
        let (log, position_index) = (Log(&self.log), self.position_index.lock());
        let mut puts = position_index.range(prefix, start);
        let rows = puts.by_ref().take(PUTS_PER_BATCH).filter_map(|(position, offset)| {
            let key = log.key(offset);
            let (_, last_offset) = self.get(self.index.hash(key), key, seqno)?;
            (last_offset == offset).then(|| (position, key.to_vec()))
        });
        (rows.collect(), puts.next())
    }

    /// Returns the keys of the changes after `seqno`.
    pub(in crate::store) fn keys_since(&self, seqno: SeqNo) -> impl Iterator<Item = &[u8]> {
        let log = Log(&self.log);
        log.offsets(self.get_end_offset(seqno)).map(move |offset| log.key(offset))
    }

    /// Returns `true` if a commit after `seqno` changed a key in one of the merged `ranges`.
    pub(in crate::store) fn has_changed_in(&self, ranges: &[KeyRange], seqno: SeqNo) -> bool {
        self.as_of(seqno).is_changed_later(ranges)
    }
}

/// Returns what a change to a point-lookup keyspace adds to `live_bytes`.
#[inline(always)]
fn estimate_bytes(header: Header) -> u64 {
    let schedule_bytes = if header.is(ChangeKind::Put) { 0 } else { SCHEDULE_ROW_BYTES };
    header.change_size() as u64 + INDEX_OVERHEAD_BYTES + schedule_bytes
}

/// The expected size of a memtable.
#[derive(Clone, Copy)]
pub(in crate::store) struct CapacityHint {
    log_bytes: usize,
    commit_count: usize,
    key_count: usize,
}

impl CapacityHint {
    pub(in crate::store) fn scale(self, factor: f64) -> Self {
        let [log_bytes, commit_count, key_count] =
            [self.log_bytes, self.commit_count, self.key_count]
                .map(|size| (size as f64 * factor) as usize);
        Self { log_bytes, commit_count, key_count }
    }
}
