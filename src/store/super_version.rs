//! The state that a reader sees: the memtables over one version of the LSM trees.
//!
//! A super version is never modified, only replaced, so a reader's snapshot is stable. A lookup
//! takes the immutable memtable's read lock before the active memtable's.

use std::sync::Arc;

use super::key::Keyspace;
use super::lsm::TreeVersion;
use super::memtable::{IndexKind, Memtable, MemtableInner, Offset};
use super::queue_log::LogPosition;
use crate::error::Result;
use crate::journal::SeqNo;

#[derive(Clone)]
pub(super) struct SuperVersion {
    /// The seed of key hashes.
    pub(super) seed: u64,
    /// Receives new commits.
    pub(super) active: Arc<Memtable>,
    /// The previous memtable. After its checkpoint it serves as a cache, until its memory is
    /// reused.
    pub(super) immutable: Option<Arc<Memtable>>,
    pub(super) tree_version: Arc<TreeVersion>,
}

impl SuperVersion {
    /// The memtables, newest first.
    pub(super) fn memtables(&self) -> impl Iterator<Item = &Arc<Memtable>> {
        std::iter::once(&self.active).chain(&self.immutable)
    }

    /// The memtables whose commits are not in `tree_version`, newest first.
    pub(super) fn dirty_memtables(&self) -> impl Iterator<Item = &Arc<Memtable>> {
        self.memtables().filter(|memtable| {
            memtable.read().base_seqno() >= self.tree_version.recovery_point.seqno
        })
    }

    /// If the key has a value, passes it to `lookup.visit` and returns an upper bound on the
    /// sequence number of the commit that wrote it.
    #[inline(always)]
    pub(super) fn get(&self, mut lookup: Lookup<'_>) -> Result<Option<SeqNo>> {
        let (hash, keyspace) = (lookup.hash, Keyspace::of(lookup.key));
        if !keyspace.is_point_lookup() {
            return self.get_scan_optimized(lookup);
        }
        let immutable_guard = self.immutable.as_ref().map(|memtable| memtable.read());
        let immutable = immutable_guard.as_deref().filter(|inner| inner.has_keyspace(keyspace));
        // Both memtables will probably miss the CPU cache. Taking the active one's lock would wait
        // for a pending load from the immutable one, but does not wait for a prefetch.
        if let Some(immutable) = immutable {
            immutable.prefetch_tags(hash);
            if keyspace.expects_existing_keys() {
                immutable.prefetch_entries(hash);
            }
        }
        {
            let active = &*self.active.read();
            if active.has_keyspace(keyspace) {
                active.prefetch_entries(hash);
                if active.may_contain(hash)
                    && let Some(result) = self.search_memtable(active, &mut lookup)
                {
                    return Ok(result);
                }
            }
        }
        let tree = &self.tree_version.trees[keyspace.index()];
        if let Some(immutable) = immutable.filter(|immutable| immutable.may_contain(hash))
            && let Some(result) = self.search_memtable(immutable, &mut lookup)
        {
            return Ok(result);
        }
        drop(immutable_guard);
        if tree.is_empty() { Ok(None) } else { self.get_from_tree(lookup) }
    }

    #[cold]
    fn get_scan_optimized(&self, mut lookup: Lookup<'_>) -> Result<Option<SeqNo>> {
        for memtable in self.memtables() {
            memtable.build_index(IndexKind::Hash, lookup.read_seqno);
            let memtable = memtable.read();
            if let Some((value, offset)) =
                memtable.as_of(lookup.read_seqno).get(lookup.hash, lookup.key)
            {
                return Ok(lookup.visit_change(value, &memtable, offset));
            }
        }
        self.get_from_tree(lookup)
    }

    /// Returns the result of the lookup, or `None` if `memtable` has no change to the key.
    #[inline(never)]
    fn search_memtable(
        &self,
        memtable: &MemtableInner,
        lookup: &mut Lookup<'_>,
    ) -> Option<Option<SeqNo>> {
        let (value, offset) = memtable.get(lookup.hash, lookup.key, lookup.read_seqno)?;
        let value =
            value.filter(|value| self.tree_version.dedup_retention.is_live(lookup.key, value));
        Some(lookup.visit_change(value, memtable, offset))
    }

    #[inline(never)]
    fn get_from_tree(
        &self,
        Lookup { hash, key, position_hints, min_seqno, visit, .. }: Lookup<'_>,
    ) -> Result<Option<SeqNo>> {
        let found = if Keyspace::of(key).is_clustered() {
            self.get_clustered(hash, key, position_hints)?.map(|value| visit(&value))
        } else {
            self.tree_version.get(hash, key, visit)?
        };
        Ok(found.map(|()| min_seqno.max(self.tree_version.recovery_point.seqno)))
    }
}

/// Returns whether `is_changed` is `false` for all of `memtables`, newest first, that have commits
/// after `seqno`. Returns `None` if they do not hold every such commit.
#[inline]
pub(super) fn is_unchanged_since<'a>(
    memtables: impl Iterator<Item = &'a Arc<Memtable>>,
    seqno: SeqNo,
    mut is_changed: impl FnMut(&MemtableInner) -> bool,
) -> Option<bool> {
    let mut checked_after = None;
    for memtable in memtables {
        let memtable = memtable.read();
        if checked_after.is_some_and(|base_seqno| base_seqno != memtable.last_seqno()) {
            break;
        }
        if is_changed(&memtable) {
            return Some(false);
        }
        if memtable.base_seqno() <= seqno {
            return Some(true);
        }
        checked_after = Some(memtable.base_seqno());
    }
    None
}

/// The parameters of a point lookup.
pub(super) struct Lookup<'a> {
    pub(super) hash: u64,
    pub(super) key: &'a [u8],
    pub(super) position_hints: &'a [LogPosition],
    /// The snapshot to read.
    pub(super) read_seqno: SeqNo,
    /// The lowest sequence number to return. A higher value shortens the search for the commit.
    pub(super) min_seqno: SeqNo,
    /// Is called with the value, possibly under a lock.
    pub(super) visit: &'a mut dyn FnMut(&[u8]),
}

impl Lookup<'_> {
    /// Completes the lookup with the change at `offset`, which is a removal if `value` is `None`.
    #[inline(always)]
    fn visit_change(
        &mut self,
        value: Option<&[u8]>,
        memtable: &MemtableInner,
        offset: Offset,
    ) -> Option<SeqNo> {
        (self.visit)(value?);
        Some(if self.min_seqno >= self.read_seqno {
            self.min_seqno
        } else {
            memtable.find_seqno(offset, self.min_seqno)
        })
    }
}
