//! The changes of a log, grouped by table or queue, so that a scan never pays for another's writes.
//!
//! A *partition* is the keys with one prefix (`Keyspace::get_partition_prefix`). Adding a change to
//! its partition compares no keys, so a memtable does that for every change. Sorting is left to the
//! first scan of each partition.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Included};

use hashbrown::HashTable;

use super::hash_index::HashIndex;
use super::key_sort::KeySort;
use super::log::{ChangeKind, Log, Offset, OffsetSet};
use super::prefix_cache::PrefixCache;
use super::sorted_index::SortedIndex;
use crate::keyspaces::{Keyspace, KeyspaceSet};
use crate::store::key::{Direction, KeyRange, hash_key};
use crate::store::work_counter::count_key;

/// The obsolete changes of a partition are filtered out once there are this many, and
/// `OBSOLETE_CHANGES_PER_PUT` for each live put.
const MIN_OBSOLETE_COUNT: usize = 32;
const OBSOLETE_CHANGES_PER_PUT: usize = 3;
/// An index that is at most this many changes behind is not restarted, which would make it useless
/// to older snapshots.
const MIN_RESTART_SAVING: usize = 64;
/// Sorting this many keys costs about as much as applying one change to an index.
const SORTED_KEYS_PER_CHANGE: usize = 8;
/// An index is not restarted at a snapshot that has more overwrites after it.
const MAX_LATER_OVERWRITES: usize = 16 << 10;

#[derive(Default)]
pub(super) struct Partitions {
    partitions: Vec<Partition>,
    /// This and `by_prefix` hold indexes in `partitions`.
    by_hash: HashTable<(u64, usize)>,
    by_prefix: BTreeMap<Box<[u8]>, usize>,
    prefix_cache: PrefixCache,
    /// The end of the log prefix that is partitioned.
    end: Offset,
    /// The removals and the overwritten puts in that prefix, of eagerly indexed keyspaces.
    obsolete: OffsetSet,
    /// How many of the eager index's overwrites are in that prefix.
    overwrite_count: usize,
}

#[derive(Default)]
pub(super) struct Partition {
    prefix: Box<[u8]>,
    /// In log order.
    changes: Vec<Offset>,
    first_removal: Option<Offset>,
    live_puts: LivePuts,
    /// The number of obsolete changes in `live_puts` and after it.
    obsolete_count: usize,
    /// Starts at the first change, so it serves any snapshot.
    full_index: Option<Box<PartitionIndex>>,
    /// Starts from the live puts of one snapshot, so building it does not replay earlier changes.
    recent_index: Option<Box<PartitionIndex>>,
}

/// The puts that are live after the first `change_count` changes of a partition.
#[derive(Default)]
struct LivePuts {
    offsets: Vec<Offset>,
    change_count: usize,
}

/// The sorted keys of a partition, for the snapshots that see at least `base_count` of its changes.
#[derive(Default)]
pub(super) struct PartitionIndex {
    pub(super) puts: SortedIndex,
    /// Empty if the log's eager index has the keyspace.
    pub(super) removals: HashIndex,
    base_count: usize,
    /// The live puts of the first `base_count` changes, until they are sorted and are in `puts`.
    base_puts: Option<KeySort>,
    /// The index in the partition of the next change to apply.
    next_change: usize,
}

/// A log, with what partitioning it needs from its [`KeyIndex`](super::key_index::KeyIndex).
#[derive(Clone, Copy)]
pub(super) struct IndexedLog<'a> {
    pub(super) log: Log<'a>,
    pub(super) eager: &'a HashIndex,
    pub(super) eager_keyspaces: KeyspaceSet,
    pub(super) seed: u64,
}

impl Partitions {
    pub(super) fn len(&self) -> usize {
        self.partitions.len()
    }

    pub(super) fn end(&self) -> Offset {
        self.end
    }

    pub(super) fn clear(&mut self) {
        self.partitions.clear();
        self.by_hash.clear();
        self.by_prefix.clear();
        self.prefix_cache.clear();
        self.obsolete.clear();
        (self.end, self.overwrite_count) = (0, 0);
    }

    /// Partitions the changes before `end`.
    pub(super) fn extend(&mut self, source: IndexedLog<'_>, end: Offset) {
        let IndexedLog { log, eager, eager_keyspaces, seed } = source;
        let (mut offset, mut overwrites) = (self.end, &eager.overwrites()[self.overwrite_count..]);
        self.obsolete.grow(end);
        while offset < end {
            count_key();
            let (header, cached_index) = (log.header(offset), self.prefix_cache.get(log, offset));
            let index = cached_index.unwrap_or_else(|| self.find_or_add(log, offset, seed));
            let partition = &mut self.partitions[index];
            partition.changes.push(offset);
            if header.is(ChangeKind::Remove) {
                partition.first_removal.get_or_insert(offset);
                if eager_keyspaces.contains(header.keyspace()) {
                    partition.mark_obsolete(offset, &mut self.obsolete);
                }
            }
            if let [overwrite, later @ ..] = overwrites
                && overwrite.offset == offset
            {
                overwrites = later;
                partition.mark_obsolete(overwrite.previous, &mut self.obsolete);
                partition.refresh_live_puts_if_due(&self.obsolete);
            }
            offset += header.change_size() as Offset;
        }
        (self.end, self.overwrite_count) = (offset, eager.overwrites().len() - overwrites.len());
    }

    /// Returns the index of the partition of the change at `offset`.
    #[inline(never)]
    fn find_or_add(&mut self, log: Log<'_>, offset: Offset, seed: u64) -> usize {
        let prefix = Keyspace::get_partition_prefix(log.key(offset));
        let hash = hash_key(prefix, seed);
        let found =
            self.by_hash.find(hash, |&(_, index)| *self.partitions[index].prefix == *prefix);
        let index = found.map_or(self.partitions.len(), |&(_, index)| index);
        if found.is_none() {
            self.partitions.push(Partition { prefix: prefix.into(), ..Partition::default() });
            self.by_hash.insert_unique(hash, (hash, index), |&(hash, _)| hash);
            self.by_prefix.insert(prefix.into(), index);
        }
        self.prefix_cache.insert(log, offset, prefix.len(), index);
        index
    }

    /// Removes the changes at or after `end`. The log must have no eagerly indexed keyspace.
    pub(super) fn truncate(&mut self, source: IndexedLog<'_>, end: Offset) {
        let IndexedLog { log, seed, .. } = source;
        let removed = Vec::from_iter(log.offsets(end).take_while(|&offset| offset < self.end));
        for &offset in removed.iter().rev() {
            let index = self.find_or_add(log, offset, seed);
            self.partitions[index].pop_change(source, offset);
        }
        self.end = self.end.min(end);
    }

    /// Returns the partitions that may have keys in `range`, in key order. `range` must not be empty.
    pub(super) fn list_overlapping(
        &self,
        range: &KeyRange,
    ) -> impl DoubleEndedIterator<Item = &Partition> {
        find_overlapping(&self.by_prefix, range).map(|index| &self.partitions[index])
    }

    /// Like [`list_overlapping`](Self::list_overlapping), but stops at the first `Some`. `visit`
    /// also receives the obsolete changes.
    pub(super) fn find_map_overlapping<T>(
        &mut self,
        range: &KeyRange,
        direction: Direction,
        mut visit: impl FnMut(&mut Partition, &OffsetSet) -> Option<T>,
    ) -> Option<T> {
        let mut indexes = find_overlapping(&self.by_prefix, range);
        std::iter::from_fn(|| direction.take_next(&mut indexes))
            .find_map(|index| visit(&mut self.partitions[index], &self.obsolete))
    }

    pub(super) fn find_mut(&mut self, key: &[u8]) -> Option<&mut Partition> {
        Some(&mut self.partitions[*self.by_prefix.get(Keyspace::get_partition_prefix(key))?])
    }
}

fn find_overlapping(
    by_prefix: &BTreeMap<Box<[u8]>, usize>,
    range: &KeyRange,
) -> impl DoubleEndedIterator<Item = usize> {
    let bounds = (Included(Keyspace::get_partition_prefix(&range.start)), Excluded(&*range.end));
    by_prefix.range::<[u8], _>(bounds).map(|(_, &index)| index)
}

impl Partition {
    pub(super) fn prefix(&self) -> &[u8] {
        &self.prefix
    }

    /// Returns the offsets of the changes before `offset`, and of the others.
    pub(super) fn split_changes(&self, offset: Offset) -> (&[Offset], &[Offset]) {
        match self.changes.last() {
            Some(&last) if last < offset => (&self.changes, &[]),
            _ => self.changes.split_at(self.changes.partition_point(|&other| other < offset)),
        }
    }

    pub(super) fn has_change_before(&self, end: Offset) -> bool {
        self.changes.first().is_some_and(|&offset| offset < end)
    }

    pub(super) fn has_removal_before(&self, end: Offset) -> bool {
        self.first_removal.is_some_and(|offset| offset < end)
    }

    #[inline(always)]
    fn mark_obsolete(&mut self, offset: Offset, obsolete: &mut OffsetSet) {
        self.obsolete_count += usize::from(obsolete.insert(offset));
    }

    /// `obsolete` must be as of the partition's last change.
    #[inline(always)]
    fn refresh_live_puts_if_due(&mut self, obsolete: &OffsetSet) {
        let LivePuts { offsets, change_count } = &mut self.live_puts;
        let live_count = offsets.len() + self.changes.len() - *change_count - self.obsolete_count;
        if self.obsolete_count >= MIN_OBSOLETE_COUNT.max(OBSOLETE_CHANGES_PER_PUT * live_count) {
            offsets.retain(|&offset| !obsolete.contains(offset));
            let later = self.changes[*change_count..].iter();
            offsets.extend(later.filter(|&&offset| !obsolete.contains(offset)));
            (*change_count, self.obsolete_count) = (self.changes.len(), 0);
        }
    }

    fn pop_change(&mut self, IndexedLog { log, seed, .. }: IndexedLog<'_>, offset: Offset) {
        self.changes.pop();
        self.first_removal.take_if(|first| *first == offset);
        if let Some(index) = &mut self.full_index
            && index.next_change > self.changes.len()
        {
            index.next_change -= 1;
            index.puts.undo(log, offset);
            if log.header(offset).is(ChangeKind::Remove) {
                index.removals.undo_insert(hash_key(log.key(offset), seed), offset);
            }
        }
    }

    /// Returns an index of the changes before `end`, or `None` if that needs more than `budget`.
    /// Each change that it indexes is subtracted from `budget`.
    pub(super) fn build_index(
        &mut self,
        source: IndexedLog<'_>,
        end: Offset,
        budget: &mut usize,
    ) -> Option<&PartitionIndex> {
        let (IndexedLog { log, seed, .. }, count) = (source, self.split_changes(end).0.len());
        let needs_removals = !source.eager_keyspaces.contains(Keyspace::of(&self.prefix));
        let (full_cost, recent_cost) = self.estimate_costs(count);
        let index = match recent_cost < full_cost {
            true => self.recent_index.get_or_insert_default(),
            false => self.full_index.get_or_insert_default(),
        };
        while let Some(sort) = &mut index.base_puts {
            if *budget == 0 {
                return None;
            }
            if let Some(key_count) = sort.run_step(log) {
                *budget = budget.saturating_sub(key_count / SORTED_KEYS_PER_CHANGE);
            } else {
                index.puts = SortedIndex::from_sorted(sort.offsets());
                index.base_puts = None;
            }
        }
        for &offset in self.changes.get(index.next_change..count).unwrap_or_default() {
            *budget = budget.checked_sub(1)?;
            index.next_change += 1;
            index.puts.apply(log, offset);
            if needs_removals && log.header(offset).is(ChangeKind::Remove) {
                index.removals.insert(log, hash_key(log.key(offset), seed), offset);
            }
        }
        Some(index)
    }

    /// Returns the work, in changes, that `full_index` and `recent_index` need to cover `count`.
    fn estimate_costs(&self, count: usize) -> (usize, usize) {
        let estimate_cost = |index: &PartitionIndex| {
            let unsorted_count = index.base_puts.as_ref().map_or(0, KeySort::len);
            unsorted_count / SORTED_KEYS_PER_CHANGE + count.saturating_sub(index.next_change)
        };
        let recent = self.recent_index.as_deref().filter(|index| index.base_count <= count);
        let full_cost = self.full_index.as_deref().map_or(count, estimate_cost);
        (full_cost, recent.map_or(usize::MAX, estimate_cost))
    }

    /// Restarts `recent_index` from the live puts before `end`, if that saves more than half of the
    /// work of indexing. It never moves back, so two snapshots cannot restart it in turn.
    pub(super) fn restart_index_if_cheaper(
        &mut self,
        IndexedLog { log, eager, eager_keyspaces, .. }: IndexedLog<'_>,
        obsolete: &OffsetSet,
        end: Offset,
    ) {
        let (changes, LivePuts { offsets, change_count }) =
            (self.split_changes(end).0, &self.live_puts);
        let Some(later_changes) = changes.get(*change_count..) else { return };
        let (count, (full_cost, recent_cost)) = (changes.len(), self.estimate_costs(changes.len()));
        let restart_cost = (offsets.len() + later_changes.len()) / SORTED_KEYS_PER_CHANGE;
        if 2 * restart_cost + MIN_RESTART_SAVING >= full_cost.min(recent_cost)
            || self.recent_index.as_ref().is_some_and(|index| index.base_count > count)
            || !eager_keyspaces.contains(Keyspace::of(&self.prefix))
        {
            return;
        }
        let later_overwrites = &eager.overwrites()[eager.count_overwrites_before(end)..];
        if later_overwrites.len() > MAX_LATER_OVERWRITES {
            return;
        }
        let overwritten_later =
            later_overwrites.iter().map(|overwrite| overwrite.previous).filter(|&put| {
                put < end
                    && obsolete.contains(put)
                    && !log.header(put).is(ChangeKind::Remove)
                    && *Keyspace::get_partition_prefix(log.key(put)) == *self.prefix
            });
        let still_live =
            offsets.iter().chain(later_changes).filter(|&&put| !obsolete.contains(put));
        let puts = still_live.copied().chain(overwritten_later).collect();
        self.recent_index = Some(Box::new(PartitionIndex {
            base_count: count,
            base_puts: Some(KeySort::new(puts, self.prefix.len())),
            next_change: count,
            ..PartitionIndex::default()
        }));
    }
}
