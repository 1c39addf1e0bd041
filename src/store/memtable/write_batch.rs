//! The changes of one transaction.

use super::key_index::{KeyIndex, LogView};
use super::log::{self, Change, ChangeKind, Log, Offset, PLACEHOLDER_HEADER};
use crate::env::prefault_spare_capacity;
use crate::error::Result;
use crate::keyspaces::{Keyspace, KeyspaceSet};
use crate::message::limits;
use crate::store::key::{EncodeKey, hash_key};

#[derive(Default)]
pub(in crate::store) struct WriteBatch {
    log: Vec<u8>,
    /// The changes in point-lookup keyspaces.
    hashed_changes: Vec<HashedChange>,
    keyspaces: KeyspaceSet,
    /// The offset of the last savepoint. Changes before it must not be overwritten in place.
    savepoint_offset: Offset,
    seed: u64,
    filter: BloomFilter,
    /// Consulted only when `filter` cannot exclude a key, so most transactions never build it.
    index: KeyIndex,
}

#[derive(Clone, Copy)]
pub(super) struct HashedChange {
    pub(super) hash: u64,
    pub(super) offset: Offset,
}

/// Sets two bits of one word for each hash.
#[derive(Default)]
struct BloomFilter([u64; 16]);

impl BloomFilter {
    /// Returns the word index and the bit mask for `hash`.
    #[inline(always)]
    fn locate_bits(hash: u64) -> (usize, u64) {
        ((hash >> 60) as usize, 1 << (hash % 64) | 1 << (hash / 64 % 64))
    }

    #[inline(always)]
    fn insert(&mut self, hash: u64) {
        let (word, mask) = Self::locate_bits(hash);
        self.0[word] |= mask;
    }

    #[inline(always)]
    fn may_contain(&self, hash: u64) -> bool {
        let (word, mask) = Self::locate_bits(hash);
        self.0[word] & mask == mask
    }
}

impl WriteBatch {
    /// Removes all changes, and keeps the allocated memory.
    #[inline]
    pub(in crate::store) fn reset(&mut self, seed: u64) {
        self.log.clear();
        self.hashed_changes.clear();
        (self.keyspaces, self.savepoint_offset) = (KeyspaceSet::EMPTY, 0);
        (self.seed, self.filter) = (seed, BloomFilter::default());
        self.index.reset(seed, KeyspaceSet::EMPTY);
    }

    /// Replaces the contents with those of a journal record. Returns `false` if it is malformed.
    pub(in crate::store) fn load(&mut self, record: &[u8], seed: u64) -> bool {
        self.reset(seed);
        if !log::is_well_formed(record) {
            return false;
        }
        self.log.extend_from_slice(record);
        for offset in Log(record).offsets(0) {
            let key = Log(record).key(offset);
            self.keyspaces.insert(Keyspace::of(key));
            if Keyspace::of(key).is_point_lookup() {
                self.push_hash(hash_key(key, seed), offset);
            }
        }
        true
    }

    #[inline]
    pub(in crate::store) fn as_record(&self) -> &[u8] {
        &self.log
    }

    #[inline]
    pub(in crate::store) fn is_empty(&self) -> bool {
        self.log.is_empty()
    }

    #[inline]
    fn end(&self) -> Offset {
        Log(&self.log).end()
    }

    /// The approximate size of the allocated memory.
    pub(in crate::store) fn capacity(&self) -> usize {
        self.log.capacity().max(self.hashed_changes.capacity() * size_of::<HashedChange>())
    }

    /// Allocates and faults in memory for `extra_bytes` after the record.
    pub(super) fn prefault(&mut self, extra_bytes: usize) {
        prefault_spare_capacity(&mut self.log, extra_bytes);
    }

    /// Takes the buffer that holds the record. The batch must be reset before it is used again.
    pub(super) fn take_record(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.log)
    }

    #[inline]
    pub(super) fn hashed_changes(&self) -> &[HashedChange] {
        &self.hashed_changes
    }

    /// A superset of the keyspaces that have a change.
    #[inline]
    pub(super) fn keyspaces(&self) -> KeyspaceSet {
        self.keyspaces
    }

    /// The hashes of the changed keys in point-lookup keyspaces.
    pub(in crate::store) fn hashes(&self) -> impl Iterator<Item = u64> {
        self.hashed_changes.iter().map(|change| change.hash)
    }

    pub(in crate::store) fn keys(&self) -> impl Iterator<Item = &[u8]> {
        let log = Log(&self.log);
        log.offsets(0).map(move |offset| log.key(offset))
    }

    #[inline]
    pub(in crate::store) fn changes(&self) -> LogView<'_> {
        self.index.view(Log(&self.log), self.end())
    }

    /// Returns the staged value of `key`, `Some(None)` if it is removed, or `None` if it is
    /// unchanged.
    #[inline(always)]
    pub(in crate::store) fn get(&self, hash: u64, key: &[u8]) -> Option<Option<&[u8]>> {
        let may_contain = self.filter.may_contain(hash) || !Keyspace::of(key).is_point_lookup();
        may_contain.then(|| self.search_index(hash, key))?
    }

    #[cold]
    fn search_index(&self, hash: u64, key: &[u8]) -> Option<Option<&[u8]>> {
        Some(self.changes().get(hash, key)?.0)
    }

    /// Adds a change whose value `encode_value` appends. Fails, and adds nothing, if the batch
    /// would exceed `limits::TRANSACTION`.
    ///
    /// `encode_value` receives the whole log, so it must not be application code.
    #[inline(always)]
    pub(in crate::store) fn stage(
        &mut self,
        kind: ChangeKind,
        key: impl EncodeKey,
        encode_value: impl FnOnce(&mut Vec<u8>),
    ) -> Result<()> {
        let (offset, keyspace) = (self.log.len(), key.keyspace());
        self.log.extend_from_slice(&PLACEHOLDER_HEADER);
        key.encode_key(&mut self.log);
        let value_offset = self.log.len();
        encode_value(&mut self.log);
        log::write_header(&mut self.log, offset, value_offset, kind);
        self.keyspaces.insert(keyspace);
        let offset = offset as Offset;
        if keyspace.is_point_lookup() {
            self.hash_last_change(offset);
        }
        if self.log.len() > limits::TRANSACTION { self.reject_last_change(offset) } else { Ok(()) }
    }

    #[cold]
    fn reject_last_change(&mut self, offset: Offset) -> Result<()> {
        let size = self.log.len();
        self.truncate(offset);
        limits::check("transaction", size, limits::TRANSACTION)
    }

    /// Not inlined: a copy for each caller would make the commit path overflow the instruction
    /// cache.
    #[inline(never)]
    fn hash_last_change(&mut self, offset: Offset) {
        let hash = hash_key(Log(&self.log).key(offset), self.seed);
        if !(self.filter.may_contain(hash) && self.overwrite_in_place(hash, offset)) {
            self.push_hash(hash, offset);
        }
    }

    #[inline(always)]
    fn push_hash(&mut self, hash: u64, offset: Offset) {
        self.filter.insert(hash);
        self.hashed_changes.push(HashedChange { hash, offset });
    }

    /// Moves the value of the last change into the change that it replaces, if both have the same
    /// length, so that a loop that updates one key does not grow the batch. Returns `true` if it
    /// did.
    #[cold]
    fn overwrite_in_place(&mut self, hash: u64, last_offset: Offset) -> bool {
        let log = Log(&self.log);
        let Change { key, value } = log.change(last_offset);
        let length = value.map(<[u8]>::len);
        let Some((old_value, old_offset)) = self.index.view(log, last_offset).get(hash, key) else {
            return false;
        };
        if old_offset < self.savepoint_offset || old_value.map(<[u8]>::len) != length {
            return false;
        }
        let (length, old_end) = (length.unwrap_or(0), log.next_offset(old_offset) as usize);
        let value_offset = self.log.len() - length;
        self.log.copy_within(value_offset.., old_end - length);
        self.log.truncate(last_offset as usize);
        true
    }

    /// Returns an offset for [`roll_back`](Self::roll_back).
    #[inline]
    pub(in crate::store) fn savepoint(&mut self) -> Offset {
        self.savepoint_offset = self.end();
        self.savepoint_offset
    }

    /// Undoes the changes at or after `savepoint`.
    pub(in crate::store) fn roll_back(&mut self, savepoint: Offset) {
        self.savepoint_offset = savepoint;
        self.truncate(savepoint);
    }

    fn truncate(&mut self, end: Offset) {
        if end < self.end() {
            self.index.truncate(Log(&self.log), end);
            let count = self.hashed_changes.partition_point(|change| change.offset < end);
            self.hashed_changes.truncate(count);
            self.log.truncate(end as usize);
        }
    }
}
