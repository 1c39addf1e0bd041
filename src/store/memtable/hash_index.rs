//! Maps each key, by its hash, to the offsets of its changes in a log.

use std::collections::BTreeSet;

use super::log::{ChangeKind, Log, Offset};
use super::offset_table::{Fingerprint, HashEntry, OffsetTable};
use crate::store::work_counter::count_key;
use crate::util::prefetch;

/// One overwrite in this many is a shortcut.
const OVERWRITES_PER_SHORTCUT: u32 = 32;
/// The links that a lookup follows before it searches for a shortcut. Most snapshots are recent.
const MAX_LINKS_BEFORE_SHORTCUT: usize = 4;

#[derive(Default)]
pub(super) struct HashIndex {
    /// The last change to each key. The entry is flagged if the key's first change is an insert.
    latest: OffsetTable,
    /// One element for each change that replaced another, in log order.
    overwrites: Vec<Overwrite>,
    /// A sample of `overwrites`, each as the low bits of its key's hash and its index. A reader of
    /// an old snapshot enters a key's chain at the first one after that snapshot.
    shortcuts: BTreeSet<(u32, u32)>,
}

/// Links a change to the previous change to the same key.
#[derive(Clone, Copy)]
pub(super) struct Overwrite {
    pub(super) offset: Offset,
    pub(super) previous: Offset,
    /// Whether the key was absent before its first change in the log.
    pub(super) was_absent: bool,
    /// Whether the change removes such a key, so that the log has no net effect on it.
    pub(super) cancels_insert: bool,
}

impl HashIndex {
    pub(super) fn len(&self) -> usize {
        self.latest.len()
    }

    pub(super) fn reserve(&mut self, key_count: usize) {
        self.latest.reserve(key_count);
    }

    /// The number of keys at which the index grows.
    pub(super) fn capacity(&self) -> usize {
        self.latest.capacity()
    }

    /// Exchanges hash tables with `spare`, which must be empty, if that has more capacity.
    pub(super) fn grow_into(&mut self, spare: &mut Self) {
        self.latest.grow_into(&mut spare.latest);
    }

    pub(super) fn clear(&mut self) {
        self.latest.clear();
        self.overwrites.clear();
        self.shortcuts.clear();
    }

    pub(super) fn overwrites(&self) -> &[Overwrite] {
        &self.overwrites
    }

    pub(super) fn count_overwrites_before(&self, end: Offset) -> usize {
        self.overwrites.partition_point(|overwrite| overwrite.offset < end)
    }

    /// Indexes the change at `offset`, which must follow all indexed changes. Returns `Some` if it
    /// replaces one of them.
    #[inline(always)]
    pub(super) fn insert(&mut self, log: Log<'_>, hash: u64, offset: Offset) -> Option<Overwrite> {
        let header = log.header(offset);
        let fingerprint = Fingerprint::of(hash).flag_if_insert(header);
        let is_same_key = |other| log.key(other) == log.key(offset);
        let replaced = self.latest.upsert(HashEntry { offset, fingerprint }, is_same_key)?;
        let was_absent = replaced.fingerprint.is_flagged();
        let cancels_insert = was_absent && header.is(ChangeKind::Remove);
        let overwrite = Overwrite { offset, previous: replaced.offset, was_absent, cancels_insert };
        // Fibonacci hashing spreads the sample evenly over the keys of a periodic workload.
        let index = self.overwrites.len() as u32;
        if index.wrapping_mul(0x9e37_79b9) < u32::MAX / OVERWRITES_PER_SHORTCUT {
            self.add_shortcut(log, hash, overwrite);
        }
        self.overwrites.push(overwrite);
        Some(overwrite)
    }

    #[cold]
    fn add_shortcut(&mut self, log: Log<'_>, hash: u64, overwrite: Overwrite) {
        // A key that is inserted and then removed, as most messages are, has no long chain.
        if !(overwrite.cancels_insert && log.header(overwrite.previous).is(ChangeKind::Insert)) {
            self.shortcuts.insert((hash as u32, self.overwrites.len() as u32));
        }
    }

    /// Removes the last indexed change, which is at `offset`.
    pub(super) fn undo_insert(&mut self, hash: u64, offset: Offset) {
        let overwrite = self.overwrites.pop_if(|overwrite| overwrite.offset == offset);
        self.shortcuts.remove(&(hash as u32, self.overwrites.len() as u32));
        match (self.latest.find(Fingerprint::of(hash), |other| other == offset), overwrite) {
            (Some((index, entry)), Some(overwrite)) => {
                self.latest.set(index, HashEntry { offset: overwrite.previous, ..entry })
            }
            (Some((index, _)), None) => self.latest.remove(index),
            (None, _) => {}
        }
    }

    /// Returns `false` if no key has `hash`.
    #[inline(always)]
    pub(super) fn may_contain(&self, hash: u64) -> bool {
        self.latest.may_contain(Fingerprint::of(hash))
    }

    #[inline(always)]
    pub(super) fn prefetch(&self, hash: u64) {
        self.prefetch_tags(hash);
        self.prefetch_entries(hash);
    }

    #[inline(always)]
    pub(super) fn prefetch_tags(&self, hash: u64) {
        self.latest.prefetch_tags(Fingerprint::of(hash));
    }

    #[inline(always)]
    pub(super) fn prefetch_entries(&self, hash: u64) {
        self.latest.prefetch_entries(Fingerprint::of(hash));
    }

    /// Returns the offset of the last change to `key`, if that is at or after `start`.
    #[inline(always)]
    pub(super) fn find_latest(
        &self,
        log: Log<'_>,
        hash: u64,
        key: &[u8],
        start: Offset,
    ) -> Option<Offset> {
        let is_match = |offset| {
            // The change probably extends into the next cache line.
            prefetch::prefetch(
                log.0.as_ptr().wrapping_add(offset as usize + prefetch::CACHE_LINE_BYTES),
            );
            offset >= start && log.key(offset) == key
        };
        self.latest.find(Fingerprint::of(hash), is_match).map(|(_, entry)| entry.offset)
    }

    /// Returns the offset of the last change to `key` before `end`.
    #[inline(always)]
    pub(super) fn find_before(
        &self,
        log: Log<'_>,
        hash: u64,
        key: &[u8],
        end: Offset,
    ) -> Option<Offset> {
        let latest = self.find_latest(log, hash, key, 0)?;
        if latest < end { Some(latest) } else { self.follow_overwrites(log, hash, latest, end) }
    }

    /// Follows the chain of overwrites back from `offset` to the first change before `end`.
    #[cold]
    fn follow_overwrites(
        &self,
        log: Log<'_>,
        hash: u64,
        mut offset: Offset,
        end: Offset,
    ) -> Option<Offset> {
        let (mut overwrites, mut link_count) = (&self.overwrites[..], 0);
        while offset >= end {
            count_key();
            link_count += 1;
            let shortcut = (link_count == MAX_LINKS_BEFORE_SHORTCUT)
                .then(|| self.find_shortcut(log, hash, offset, end))
                .flatten();
            let index = shortcut.or_else(|| find_overwrite(overwrites, offset))?;
            (offset, overwrites) = (overwrites[index].previous, &overwrites[..index]);
        }
        Some(offset)
    }

    /// Returns the index of the first shortcut in `end..offset` with the key of the change at
    /// `offset`.
    fn find_shortcut(&self, log: Log<'_>, hash: u64, offset: Offset, end: Offset) -> Option<usize> {
        let first_index = self.count_overwrites_before(end);
        self.shortcuts
            .range((hash as u32, first_index as u32)..)
            .map_while(|&(other_hash, index)| (other_hash == hash as u32).then_some(index as usize))
            .take_while(|&index| self.overwrites[index].offset < offset)
            .find(|&index| log.key(self.overwrites[index].offset) == log.key(offset))
    }

    /// Calls `visit` with the offset of each change that is overwritten or cancels an insert.
    pub(super) fn visit_obsolete(&self, mut visit: impl FnMut(Offset)) {
        for overwrite in &self.overwrites {
            visit(overwrite.previous);
            if overwrite.cancels_insert {
                visit(overwrite.offset);
            }
        }
    }
}

/// Returns the index of the overwrite at `offset`. The overwrites of a hot key are close together,
/// so this is an exponential search from the end.
fn find_overwrite(overwrites: &[Overwrite], offset: Offset) -> Option<usize> {
    let mut width = 1;
    while width < overwrites.len() && overwrites[overwrites.len() - width].offset > offset {
        width *= 2;
    }
    let start = overwrites.len().saturating_sub(width);
    let index = overwrites[start..].binary_search_by_key(&offset, |overwrite| overwrite.offset);
    Some(start + index.ok()?)
}
