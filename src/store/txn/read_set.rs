//! The keys and ranges that a transaction has read, which must be unchanged when it commits.

use crate::journal::SeqNo;
use crate::message::Timestamp;
use crate::store::key::{EncodeKey, KeyRange, Keyspace};
use crate::store::memtable::MemtableInner;

#[derive(Clone, Default)]
pub(in crate::store) struct ReadSet {
    /// The hash of each key, and its end offset in `key_bytes`.
    keys: Vec<(u64, usize)>,
    /// The tracked keys, followed by the pending key: the one that is being looked up.
    key_bytes: Vec<u8>,
    /// The offset of the pending key in `key_bytes`.
    tracked_bytes: usize,
    pub(in crate::store) ranges: Vec<KeyRange>,
    /// Revalidation by value requires the admission floor to be below this time.
    pub(in crate::store) floor_limit: Option<Timestamp>,
}

impl ReadSet {
    pub(super) fn hashes(&self) -> impl Iterator<Item = u64> {
        self.keys.iter().map(|&(hash, _)| hash)
    }

    /// The tracked keys, each after its hash.
    pub(in crate::store) fn keys(&self) -> impl Iterator<Item = (u64, &[u8])> {
        let mut start = 0;
        self.keys.iter().map(move |&(hash, end)| {
            (hash, &self.key_bytes[std::mem::replace(&mut start, end)..end])
        })
    }

    pub(super) fn capacity(&self) -> usize {
        self.key_bytes.capacity()
    }

    /// Encodes `key` as the pending key, so that tracking it needs no copy.
    #[inline(always)]
    pub(super) fn encode_pending_key(&mut self, key: &dyn EncodeKey) -> &[u8] {
        let start = self.tracked_bytes;
        self.key_bytes.truncate(start);
        key.encode_key(&mut self.key_bytes);
        &self.key_bytes[start..]
    }

    /// Adds the pending key to the set, and returns it. A key of a scan-optimized keyspace is added
    /// as a range, because the memtable's eager index does not have it.
    #[inline(always)]
    pub(super) fn track_pending_key(&mut self, hash: u64) -> &[u8] {
        let (tracked, key) = self.key_bytes.split_at(self.tracked_bytes);
        if !Keyspace::of(key).is_point_lookup() {
            std::hint::cold_path();
            self.ranges.push(KeyRange::single(key));
        } else if self.keys.last().is_none_or(|&(last_hash, _)| last_hash != hash)
            || !tracked.ends_with(key)
        {
            self.tracked_bytes = self.key_bytes.len();
            self.keys.push((hash, self.tracked_bytes));
        }
        key
    }

    #[inline]
    pub(super) fn key_count(&self) -> usize {
        self.keys.len()
    }

    /// Returns the key at `index`, whose length is `length`.
    #[inline]
    pub(super) fn get_key(&self, index: usize, length: usize) -> &[u8] {
        let (_, end) = self.keys[index];
        &self.key_bytes[end - length..end]
    }

    /// Keeps only the first `key_count` keys.
    pub(super) fn truncate_keys(&mut self, key_count: usize) {
        self.keys.truncate(key_count);
        self.tracked_bytes = self.keys.last().map_or(0, |&(_, end)| end);
    }

    /// Returns `true` if a commit in `memtable` after `seqno` changed a tracked key or a key in
    /// `ranges`, which must be merged.
    #[inline]
    pub(in crate::store) fn is_changed_in(&self, memtable: &MemtableInner, seqno: SeqNo) -> bool {
        memtable.has_changed(self.keys(), seqno)
            || !self.ranges.is_empty() && memtable.has_changed_in(&self.ranges, seqno)
    }

    #[inline]
    pub(super) fn clear(&mut self) {
        self.keys.clear();
        self.ranges.clear();
        (self.tracked_bytes, self.floor_limit) = (0, None);
    }
}
