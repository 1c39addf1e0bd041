//! Finding keys in a log, by hash or in key order.
//!
//! Most changes are never read back, so only some are indexed when they are appended. A memtable
//! indexes its point-lookup keyspaces eagerly, and a write batch indexes nothing eagerly. The hash
//! index of the other keyspaces, and the sorted index of each partition, is built when a reader
//! first needs it.
//!
//! # Lazy index protocol
//!
//! A lazy index covers a prefix of the log. Building it for a large memtable is slow, and must not
//! block commits.
//!
//! 1. A reader calls [`LogView::build_index_step`] until the index covers its snapshot. One step
//!    handles a bounded number of changes, and the memtable's lock is released between steps.
//! 2. A `CommitHook` runs under `commit_lock`, so it calls `Txn::try_prepare_indexes` before it
//!    reads. That runs a few steps, and returns `IndexNotReady` if more are needed.
//! 3. The hook returns that error. `Store::commit` rolls back the hook's writes, calls `on_abort`
//!    and releases `commit_lock`. It then builds the index as in step 1, and validates and runs the
//!    hook again. The transaction's closure runs again only if that validation fails.
//! 4. After `MAX_INDEX_DEFERRALS`, `try_prepare_indexes` succeeds regardless, and the read builds
//!    the remainder under `commit_lock`. Other commits therefore cannot starve this one.
//!
//! Steps 2 to 4 affect only latency, because every read through a `Txn` performs step 1 itself.

use arrayvec::ArrayVec;
use crossbeam_utils::CachePadded;
use parking_lot::{Mutex, MutexGuard};

use super::hash_index::{HashIndex, Overwrite};
use super::log::{Change, ChangeKind, Log, Offset, OffsetSet};
use super::partition::{IndexedLog, Partition, Partitions};
use crate::journal::SeqNo;
use crate::keyspaces::{Keyspace, KeyspaceSet};
use crate::store::key::{Direction, KeyRange, hash_key};
use crate::store::skip_cache::{DeletedRange, SkipCache};
use crate::store::work_counter::count_key;

/// The number of changes that are indexed in one acquisition of a memtable's lock.
const CHANGES_PER_STEP: usize = 2048;
/// The same for a sorted index, in which a change costs several times more.
const SORTED_CHANGES_PER_STEP: usize = 1024;

/// A commit partitions a memtable's log each time that its length passes a multiple of this.
pub(super) const MAX_UNPARTITIONED_BYTES: Offset = 4096;
/// How much of a large commit is partitioned in one acquisition of a memtable's lock.
const PARTITION_STEP_BYTES: Offset = 64 << 10;

/// Identifies a lazy index.
#[derive(Clone, Copy)]
pub(crate) enum IndexKind {
    /// For point lookups in any keyspace.
    Hash,
    /// For scans of one keyspace.
    Sorted(Keyspace),
}

#[derive(Default)]
#[repr(C)]
pub(super) struct KeyIndex {
    eager: HashIndex,
    /// The keyspaces whose changes are all in `eager`.
    eager_keyspaces: KeyspaceSet,
    seed: u64,
    /// On its own cache lines, so that building it does not slow lookups in `eager`.
    lazy: CachePadded<Mutex<LazyIndex>>,
}

#[derive(Default)]
struct LazyIndex {
    hashed: HashIndex,
    /// The end of the log prefix that `hashed` covers.
    hashed_end: Offset,
    partitions: Partitions,
    /// The ranges in which this log has removed all older rows.
    skip_cache: SkipCache,
    /// In a write batch, the snapshot that has those rows.
    base_snapshot: SeqNo,
}

/// The kinds of changes that a log may have in a key range.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::store) enum Overlap {
    None,
    Puts,
    PutsAndRemovals,
}

impl KeyIndex {
    /// Removes all keys, and keeps the allocated memory.
    #[inline]
    pub(super) fn reset(&mut self, seed: u64, eager_keyspaces: KeyspaceSet) {
        (self.seed, self.eager_keyspaces) = (seed, eager_keyspaces);
        let lazy = self.lazy.get_mut();
        if lazy.hashed_end > 0 || lazy.partitions.len() > 0 || self.eager.len() > 0 {
            self.eager.clear();
            lazy.hashed.clear();
            lazy.partitions.clear();
            lazy.skip_cache.clear();
            lazy.hashed_end = 0;
        }
    }

    #[inline(always)]
    pub(super) fn eager(&self) -> &HashIndex {
        &self.eager
    }

    /// See [`HashIndex::grow_into`].
    pub(super) fn grow_into(&mut self, spare: &mut HashIndex) {
        self.eager.grow_into(spare);
    }

    pub(super) fn hash(&self, key: &[u8]) -> u64 {
        hash_key(key, self.seed)
    }

    pub(super) fn reserve(&mut self, key_count: usize) {
        self.eager.reserve(key_count);
    }

    #[inline(always)]
    pub(super) fn insert_eager(
        &mut self,
        log: Log<'_>,
        hash: u64,
        offset: Offset,
    ) -> Option<Overwrite> {
        self.eager.insert(log, hash, offset)
    }

    /// Partitions `log` after a record of `record_bytes` was appended, and returns the number of
    /// partitions. Of a large commit that is not partitioned yet, this handles only one step.
    #[inline(never)]
    pub(super) fn extend_partitions(&mut self, log: Log<'_>, record_bytes: Offset) -> usize {
        let (source, lazy) = self.split_mut(log);
        let step_end = lazy.partitions.end().saturating_add(record_bytes + PARTITION_STEP_BYTES);
        lazy.partitions.extend(source, step_end.min(log.end()));
        lazy.partitions.len()
    }

    fn split_mut<'a>(&'a mut self, log: Log<'a>) -> (IndexedLog<'a>, &'a mut LazyIndex) {
        let Self { ref eager, eager_keyspaces, seed, ref mut lazy } = *self;
        (IndexedLog { log, eager, eager_keyspaces, seed }, lazy.get_mut())
    }

    /// Removes the changes at or after `end`. They must still be in `log`, and not in `eager`.
    pub(super) fn truncate(&mut self, log: Log<'_>, end: Offset) {
        let (source, lazy) = self.split_mut(log);
        let LazyIndex { hashed, hashed_end, partitions, skip_cache, .. } = lazy;
        let removed = Vec::from_iter(log.offsets(end).take_while(|offset| offset < hashed_end));
        for &offset in removed.iter().rev() {
            hashed.undo_insert(hash_key(log.key(offset), source.seed), offset);
        }
        *hashed_end = end.min(*hashed_end);
        partitions.truncate(source, end);
        skip_cache.truncate(end);
    }

    /// Returns a view of the changes in `log` before `end`.
    #[inline(always)]
    pub(super) fn view<'a>(&'a self, log: Log<'a>, end: Offset) -> LogView<'a> {
        LogView { index: self, log, end }
    }
}

/// The prefix of a log that one reader sees, with the log's index.
#[derive(Clone, Copy)]
pub(in crate::store) struct LogView<'a> {
    index: &'a KeyIndex,
    log: Log<'a>,
    end: Offset,
}

impl<'a> LogView<'a> {
    /// Returns the value (`None` for a removal) and the offset of the last change to `key`.
    pub(in crate::store) fn get(self, hash: u64, key: &[u8]) -> Option<(Option<&'a [u8]>, Offset)> {
        let lazy = &mut *self.index.lazy.lock();
        let is_eager = self.index.eager_keyspaces.contains(Keyspace::of(key));
        while !is_eager && !self.extend_hash_index(lazy) {}
        let hashed = if is_eager { &self.index.eager } else { &lazy.hashed };
        let offset = hashed.find_before(self.log, hash, key, self.end)?;
        Some((self.log.value(offset), offset))
    }

    /// Extends the lazy index of `kind` by one step. Returns `true` if it then covers this view.
    pub(in crate::store) fn build_index_step(self, kind: IndexKind) -> bool {
        match kind {
            IndexKind::Hash => self.extend_hash_index(&mut self.index.lazy.lock()),
            IndexKind::Sorted(keyspace) => self.extend_sorted_indexes(keyspace),
        }
    }

    fn extend_hash_index(self, lazy: &mut LazyIndex) -> bool {
        // Several keys are prefetched before any is inserted, so that their cache misses overlap.
        let mut pending = ArrayVec::<(u64, Offset), 16>::new();
        let insert_pending = |hashed: &mut HashIndex, pending: &mut ArrayVec<_, _>| {
            for (hash, offset) in pending.drain(..) {
                hashed.insert(self.log, hash, offset);
            }
        };
        let is_complete = self.visit_step(&mut lazy.hashed_end, |offset, keyspace| {
            if !self.index.eager_keyspaces.contains(keyspace) {
                let hash = hash_key(self.log.key(offset), self.index.seed);
                lazy.hashed.prefetch(hash);
                pending.push((hash, offset));
                if pending.is_full() {
                    insert_pending(&mut lazy.hashed, &mut pending);
                }
            }
        });
        insert_pending(&mut lazy.hashed, &mut pending);
        is_complete
    }

    fn extend_sorted_indexes(self, keyspace: Keyspace) -> bool {
        let (range, mut budget) = (KeyRange::prefix(&keyspace.key()), SORTED_CHANGES_PER_STEP);
        let find_unfinished = |partition: &mut Partition, _: &OffsetSet| {
            partition
                .build_index(self.to_indexed_log(), self.end, &mut budget)
                .is_none()
                .then_some(())
        };
        let partitions = &mut self.lock_partitioned().partitions;
        partitions.find_map_overlapping(&range, Direction::Forward, find_unfinished).is_none()
    }

    fn to_indexed_log(self) -> IndexedLog<'a> {
        let KeyIndex { ref eager, eager_keyspaces, seed, .. } = *self.index;
        IndexedLog { log: self.log, eager, eager_keyspaces, seed }
    }

    /// Partitions one step of the log. Returns `true` if all of this view is then partitioned.
    pub(super) fn build_partitions_step(self) -> bool {
        let step_end = self.index.lazy.lock().partitions.end().saturating_add(PARTITION_STEP_BYTES);
        let step = Self { end: step_end.min(self.end), ..self };
        step.lock_partitioned().partitions.end() >= self.end
    }

    /// Locks the lazy index, and partitions the changes of this view. Commits leave only a few
    /// kilobytes of a memtable for this, except while a large one is finishing.
    fn lock_partitioned(self) -> MutexGuard<'a, LazyIndex> {
        let mut lazy = self.index.lazy.lock();
        if lazy.partitions.end() < self.end {
            lazy.partitions.extend(self.to_indexed_log(), self.end);
        }
        lazy
    }

    /// Calls `visit` for up to `CHANGES_PER_STEP` changes from `cursor`, and advances `cursor`.
    /// Returns `true` if it has reached the end of the view.
    #[inline]
    fn visit_step(self, cursor: &mut Offset, mut visit: impl FnMut(Offset, Keyspace)) -> bool {
        for _ in 0..CHANGES_PER_STEP {
            if *cursor >= self.end {
                break;
            }
            count_key();
            self.log.prefetch_after(*cursor);
            visit(*cursor, self.log.header(*cursor).keyspace());
            *cursor = self.log.next_offset(*cursor);
        }
        *cursor >= self.end
    }

    /// `range` must not be empty.
    pub(in crate::store) fn find_overlap(self, range: &KeyRange) -> Overlap {
        if self.end == 0 {
            return Overlap::None;
        }
        let lazy = self.lock_partitioned();
        let mut partitions = lazy.partitions.list_overlapping(range);
        match (partitions.next(), partitions.next()) {
            (_, Some(_)) => Overlap::PutsAndRemovals,
            (Some(only), _) if only.has_removal_before(self.end) => Overlap::PutsAndRemovals,
            (Some(only), _) if only.has_change_before(self.end) => Overlap::Puts,
            _ => Overlap::None,
        }
    }

    /// Calls `visit` with each live put in `range`, until it returns `false` or one step of index
    /// building is spent. Returns `true` if no put remains, and otherwise shrinks `range` to the
    /// part that remains.
    pub(in crate::store) fn visit_puts(
        self,
        range: &mut KeyRange,
        direction: Direction,
        mut visit: impl FnMut(Change<'_>) -> bool,
    ) -> bool {
        if range.is_empty() {
            return true;
        }
        let (log, mut budget, mut last_offset) = (self.log, SORTED_CHANGES_PER_STEP, None);
        let mut visit_offset = |offset| visit(log.change(*last_offset.insert(offset)));
        // Returns `Some` to stop, with the partition's range if its index is unfinished.
        let visit_partition = |partition: &mut Partition, obsolete: &OffsetSet| {
            partition.restart_index_if_cheaper(self.to_indexed_log(), obsolete, self.end);
            let Some(index) = partition.build_index(self.to_indexed_log(), self.end, &mut budget)
            else {
                return Some(Some(KeyRange::prefix(partition.prefix())));
            };
            (!index.puts.visit_range(log, self.end, range, direction, &mut visit_offset))
                .then_some(None)
        };
        let partitions = &mut self.lock_partitioned().partitions;
        let Some(unfinished) = partitions.find_map_overlapping(range, direction, visit_partition)
        else {
            return true;
        };
        if let Some(offset) = last_offset {
            range.advance_past(log.key(offset), direction);
        }
        match (unfinished, direction) {
            (Some(KeyRange { start, .. }), Direction::Forward) if start > range.start => {
                range.start = start;
            }
            (Some(KeyRange { end, .. }), Direction::Reverse) if end < range.end => range.end = end,
            _ => {}
        }
        false
    }

    /// Returns `true` if a removal hides any older row of `key`. The result for a key with a live
    /// put is unspecified. Returns `None` after one step of index building, if more are needed.
    pub(in crate::store) fn try_is_removed(self, key: &[u8]) -> Option<bool> {
        let (log, hash) = (self.log, hash_key(key, self.index.seed));
        if self.index.eager_keyspaces.contains(Keyspace::of(key)) {
            let offset = self.index.eager.find_before(log, hash, key, self.end);
            return Some(offset.is_some_and(|offset| log.header(offset).is(ChangeKind::Remove)));
        }
        let (mut lazy, mut budget) = (self.lock_partitioned(), SORTED_CHANGES_PER_STEP);
        let Some(partition) = lazy.partitions.find_mut(key) else { return Some(false) };
        let index = partition.build_index(self.to_indexed_log(), self.end, &mut budget)?;
        Some(index.removals.find_before(log, hash, key, self.end).is_some())
    }

    /// See [`SkipCache::find_resume_bound`].
    pub(in crate::store) fn find_resume_bound(
        self,
        key: &[u8],
        direction: Direction,
    ) -> Option<Vec<u8>> {
        self.index.lazy.lock().skip_cache.find_resume_bound(key, direction, self.end)
    }

    pub(in crate::store) fn cache_removed_range(self, range: DeletedRange) {
        self.index.lazy.lock().skip_cache.insert(range, self.end);
    }

    /// Sets the snapshot under a write batch. A newer one may have rows in the cached ranges.
    pub(in crate::store) fn set_base_snapshot(self, seqno: SeqNo) {
        let mut lazy = self.index.lazy.lock();
        if std::mem::replace(&mut lazy.base_snapshot, seqno) != seqno {
            lazy.skip_cache.clear();
        }
    }

    /// Returns `true` if a change after this view has a key in one of the merged `ranges`.
    pub(super) fn is_changed_later(self, ranges: &[KeyRange]) -> bool {
        let is_in_range = |offset| {
            count_key();
            KeyRange::any_contains(ranges, self.log.key(offset))
        };
        if self.log.end() - self.end <= MAX_UNPARTITIONED_BYTES {
            return self.log.offsets(self.end).any(is_in_range);
        }
        let partitions = &self.index.lazy.lock().partitions;
        let mut overlapping =
            Vec::from_iter(ranges.iter().flat_map(|range| partitions.list_overlapping(range)));
        overlapping.dedup_by(|later, earlier| std::ptr::eq(*later, *earlier));
        let partitioned = overlapping.iter().flat_map(|found| found.split_changes(self.end).1);
        partitioned
            .copied()
            .chain(self.log.offsets(partitions.end().max(self.end)))
            .any(is_in_range)
    }

    /// Returns the last change to each key, except removals that cancel an insert. The view must
    /// cover the whole log.
    pub(in crate::store) fn net_changes(self) -> impl Iterator<Item = Change<'a>> {
        while !self.build_index_step(IndexKind::Hash) {}
        let mut obsolete = OffsetSet::default();
        obsolete.grow(self.log.end());
        let mut mark_obsolete = |offset| _ = obsolete.insert(offset);
        self.index.eager.visit_obsolete(&mut mark_obsolete);
        self.index.lazy.lock().hashed.visit_obsolete(mark_obsolete);
        self.log.offsets(0).filter_map(move |offset| {
            self.log.prefetch_after(offset);
            (!obsolete.contains(offset)).then(|| self.log.change(offset))
        })
    }
}
