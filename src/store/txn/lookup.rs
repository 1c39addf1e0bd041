//! Point lookups: first in the transaction's write batch, then in its snapshot.

use std::cell::Cell;
use std::iter::once;

use super::{SnapshotRef, Txn};
use crate::error::Result;
use crate::journal::SeqNo;
use crate::store::key::{EncodeKey, Keyspace, hash_key};
use crate::store::memtable::MemtableInner;
use crate::store::super_version::{Lookup, is_unchanged_since};

thread_local!(static KEY_BUFFER: Cell<Vec<u8>> = const { Cell::new(Vec::new()) });

/// Whether a lookup adds its key to the read set.
#[derive(Clone, Copy)]
enum Tracking {
    Tracked,
    Untracked { min_seqno: SeqNo },
}

impl Txn {
    /// Calls `visit` with the value of `key`, and returns `true` if there is one. `visit` runs
    /// under a lock, so it must not call application code.
    #[inline(always)]
    pub(crate) fn visit(&self, key: impl EncodeKey, mut visit: impl FnMut(&[u8])) -> Result<bool> {
        Ok(self.look_up(&key, Tracking::Tracked, &mut visit)?.is_some())
    }

    /// Like [`visit`](Self::visit), but returns the result of `decode`.
    #[inline]
    pub(crate) fn read<T>(
        &self,
        key: impl EncodeKey,
        mut decode: impl FnMut(&[u8]) -> T,
    ) -> Result<Option<T>> {
        let mut value = None;
        self.visit(key, |bytes| value = Some(decode(bytes)))?;
        Ok(value)
    }

    pub(crate) fn get(&self, key: impl EncodeKey) -> Result<Option<Vec<u8>>> {
        self.read(key, <[u8]>::to_vec)
    }

    #[inline]
    pub(crate) fn contains(&self, key: impl EncodeKey) -> Result<bool> {
        self.visit(key, |_| ())
    }

    /// Reads `key` without adding it to the read set, so a change to it causes no conflict.
    #[inline]
    pub(crate) fn get_untracked<T>(
        &self,
        key: impl EncodeKey,
        decode: impl FnMut(&[u8]) -> T,
    ) -> Result<Option<T>> {
        Ok(self.get_untracked_with_seqno(key, self.seqno, decode)?.map(|(value, _)| value))
    }

    /// Like [`get_untracked`](Self::get_untracked), but also returns an upper bound on the sequence
    /// number of the commit that wrote the value. The bound is at least `min_seqno`.
    #[inline]
    pub(crate) fn get_untracked_with_seqno<T>(
        &self,
        key: impl EncodeKey,
        min_seqno: SeqNo,
        mut decode: impl FnMut(&[u8]) -> T,
    ) -> Result<Option<(T, SeqNo)>> {
        let (tracking, mut value) = (Tracking::Untracked { min_seqno }, None);
        let seqno = self.look_up(&key, tracking, &mut |bytes| value = Some(decode(bytes)))?;
        Ok(value.zip(seqno))
    }

    /// Returns `true` if the memtables show that `key` has the value that it had at `seqno`, and then
    /// adds it to the read set. It never reads the index. `key` must be in a point-lookup keyspace.
    pub(crate) fn confirm_unchanged(&self, key: impl EncodeKey, seqno: SeqNo) -> Result<bool> {
        let Some(buffers) = self.buffers.as_ref().filter(|_| seqno <= self.seqno) else {
            return Ok(false);
        };
        let mut read_set = buffers.read_set.lock();
        let key = read_set.encode_pending_key(&key);
        let hash = hash_key(key, self.seed);
        let is_changed = |memtable: &MemtableInner| memtable.has_changed(once((hash, key)), seqno);
        let is_unchanged = buffers.write_batch.get(hash, key).is_none()
            && (seqno == self.seqno
                || is_unchanged_since(self.super_version()?.memtables(), seqno, is_changed)
                    == Some(true));
        if is_unchanged {
            read_set.track_pending_key(hash);
        }
        Ok(is_unchanged)
    }

    /// Not generic: a copy for each caller would make the commit path overflow the instruction
    /// cache.
    #[inline(never)]
    fn look_up(
        &self,
        key: &dyn EncodeKey,
        tracking: Tracking,
        visit: &mut dyn FnMut(&[u8]),
    ) -> Result<Option<SeqNo>> {
        let Some(buffers) = &self.buffers else {
            return self.look_up_read_only(key, tracking, visit);
        };
        let mut read_set = buffers.read_set.lock();
        let position_hints = key.position_hints();
        let mut key = read_set.encode_pending_key(key);
        let hash = hash_key(key, self.seed);
        if let Some(value) = buffers.write_batch.get(hash, key) {
            return Ok(value.map(visit).map(|()| self.seqno));
        }
        if let Tracking::Tracked = tracking {
            key = read_set.track_pending_key(hash);
        }
        let lookup = Lookup { position_hints, ..self.make_lookup(hash, key, tracking, visit) };
        match &self.snapshot {
            SnapshotRef::Owned(super_version) => super_version.get(lookup),
            SnapshotRef::Revocable(_) => self.get_committed(lookup),
        }
    }

    #[inline(always)]
    fn make_lookup<'a>(
        &self,
        hash: u64,
        key: &'a [u8],
        tracking: Tracking,
        visit: &'a mut dyn FnMut(&[u8]),
    ) -> Lookup<'a> {
        let min_seqno = match tracking {
            Tracking::Tracked => self.seqno,
            Tracking::Untracked { min_seqno } => min_seqno,
        };
        Lookup { hash, key, position_hints: &[], read_seqno: self.seqno, min_seqno, visit }
    }

    #[inline(never)]
    fn get_committed(&self, lookup: Lookup<'_>) -> Result<Option<SeqNo>> {
        self.super_version()?.get(lookup)
    }

    /// A read-only view has no read set to encode `key` into, so this uses `KEY_BUFFER`.
    #[inline(never)]
    fn look_up_read_only(
        &self,
        key: &dyn EncodeKey,
        tracking: Tracking,
        visit: &mut dyn FnMut(&[u8]),
    ) -> Result<Option<SeqNo>> {
        let mut encoded = KEY_BUFFER.try_with(Cell::take).unwrap_or_default();
        encoded.clear();
        key.encode_key(&mut encoded);
        let hash = hash_key(&encoded, self.seed);
        let lookup = self.make_lookup(hash, &encoded, tracking, visit);
        let result = self.get_committed(Lookup { position_hints: key.position_hints(), ..lookup });
        let _ = KEY_BUFFER.try_with(|buffer| buffer.set(encoded));
        result
    }

    /// Like [`read`](Self::read), but returns the result of `fallback` if `key` has no value.
    ///
    /// `fallback` runs speculatively, while the Bloom filters for `key` are prefetched. The keys
    /// that it reads stay in the read set only if its result is used.
    #[inline]
    pub(crate) fn read_or<T>(
        &mut self,
        key: impl EncodeKey,
        mut decode: impl FnMut(&[u8]) -> T,
        fallback: impl FnOnce(&Self) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let (SnapshotRef::Owned(super_version), Some(buffers)) =
            (&self.snapshot, &mut self.buffers)
        else {
            return self.read(key, decode)?.map_or_else(|| fallback(self), |value| Ok(Some(value)));
        };
        debug_assert!(key.keyspace().is_point_lookup());
        let read_set = buffers.read_set.get_mut();
        let key = read_set.encode_pending_key(&key);
        let (hash, key_length) = (hash_key(key, self.seed), key.len());
        if let Some(value) = buffers.write_batch.get(hash, key) {
            return value.map(decode).map_or_else(|| fallback(self), |value| Ok(Some(value)));
        }
        super_version.tree_version.trees[Keyspace::of(key).index()].prefetch(hash, key);
        read_set.track_pending_key(hash);
        let key_count = read_set.key_count();

        let (fallback_result, mut value) = (fallback(self), None);
        if let (SnapshotRef::Owned(super_version), Some(buffers)) =
            (&self.snapshot, &mut self.buffers)
        {
            let read_set = buffers.read_set.get_mut();
            let lookup = Lookup {
                hash,
                key: read_set.get_key(key_count - 1, key_length),
                position_hints: &[],
                read_seqno: self.seqno,
                min_seqno: self.seqno,
                visit: &mut |bytes| value = Some(decode(bytes)),
            };
            if super_version.get(lookup)?.is_some() {
                read_set.truncate_keys(key_count);
            }
        }
        value.map_or(fallback_result, |value| Ok(Some(value)))
    }
}
