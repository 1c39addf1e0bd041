//! A transaction: a snapshot, a read set and a write batch.

mod abort;
mod cursor;
mod log_scan;
mod lookup;
mod read_set;
mod reservation;
mod scan;
#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::cell::Cell;
use std::sync::Arc;

use parking_lot::Mutex;

pub(crate) use abort::AbortHandle;
pub(super) use read_set::ReadSet;
pub(super) use reservation::{ConflictTracker, Reservation, Reservations};
pub(crate) use scan::{Row, Scan};

use super::key::{EncodeKey, KeyRange, hash_key};
use super::memtable::{ChangeKind, IndexKind, Memtable, Offset, WriteBatch};
use super::queue_log::LogPosition;
use super::super_version::SuperVersion;
use crate::error::{Error, Result};
use crate::journal::SeqNo;
use crate::message::Timestamp;
use crate::util::striped::LocalArc;

/// A thread reuses the buffers of its last transaction if their capacity is at most this.
const MAX_CACHED_BYTES: usize = 256 << 10;

/// The steps of index building that may run under `commit_lock`, for each memtable.
const MAX_LOCKED_INDEX_STEPS: usize = 3;
/// How many times one commit is deferred to build an index outside the lock.
const MAX_INDEX_DEFERRALS: u8 = 4;

thread_local!(static CACHED_BUFFERS: Cell<Option<Box<Buffers>>> = const { Cell::new(None) });

pub(crate) struct Txn {
    snapshot: SnapshotRef,
    /// The seed of key hashes.
    seed: u64,
    seqno: SeqNo,
    /// `None` in a read-only view.
    buffers: Option<Box<Buffers>>,
    index_deferral_count: u8,
}

/// The memtables must build this index before the transaction can commit.
pub(crate) struct IndexNotReady(pub(super) IndexKind);

/// How a transaction holds its super version.
enum SnapshotRef {
    Owned(LocalArc<SuperVersion>),
    Revocable(AbortHandle),
}

#[derive(Default)]
struct Buffers {
    write_batch: WriteBatch,
    read_set: Mutex<ReadSet>,
}

impl Buffers {
    /// Returns empty buffers, from the thread's cache if possible.
    #[inline]
    fn acquire(seed: u64) -> Box<Self> {
        let mut buffers = CACHED_BUFFERS.try_with(Cell::take).ok().flatten().unwrap_or_default();
        buffers.write_batch.reset(seed);
        buffers.read_set.get_mut().clear();
        buffers
    }

    #[cold]
    fn acquire_into(target: &mut Option<Box<Self>>, seed: u64) -> &mut Self {
        target.insert(Self::acquire(seed))
    }

    #[inline]
    fn recycle(mut self: Box<Self>) {
        if self.write_batch.capacity() + self.read_set.get_mut().capacity() <= MAX_CACHED_BYTES {
            let _ = CACHED_BUFFERS.try_with(|cache| cache.set(Some(self)));
        }
    }
}

/// A point to which a transaction's writes can be rolled back.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Savepoint(Offset);

impl Txn {
    pub(super) fn read_only(
        super_version: impl Into<LocalArc<SuperVersion>>,
        seqno: SeqNo,
    ) -> Self {
        let super_version = super_version.into();
        let seed = super_version.seed;
        let snapshot = SnapshotRef::Owned(super_version);
        Self { snapshot, seed, seqno, buffers: None, index_deferral_count: 0 }
    }

    pub(super) fn writable(
        super_version: LocalArc<SuperVersion>,
        seqno: SeqNo,
        abort_handle: Option<&AbortHandle>,
    ) -> Self {
        let seed = super_version.seed;
        let snapshot = match abort_handle {
            Some(handle) => {
                handle.set_super_version(Some(super_version));
                SnapshotRef::Revocable(handle.clone())
            }
            None => SnapshotRef::Owned(super_version),
        };
        let buffers = Some(Buffers::acquire(seed));
        Self { snapshot, seed, seqno, buffers, index_deferral_count: 0 }
    }

    /// Returns a read-only view of the same snapshot, without this transaction's writes.
    pub(crate) fn to_committed_view(&self) -> Result<Self> {
        Ok(Self::read_only(self.super_version()?.into_owned(), self.seqno))
    }

    /// The sequence number of the snapshot.
    pub(crate) fn seqno(&self) -> SeqNo {
        self.seqno
    }

    /// Moves the snapshot to `seqno`, at which the read set must be unchanged. `super_version` is
    /// required if the current one does not include `seqno`.
    #[inline]
    pub(super) fn advance_snapshot(
        &mut self,
        super_version: Option<LocalArc<SuperVersion>>,
        seqno: SeqNo,
    ) {
        self.seqno = seqno;
        match (&mut self.snapshot, super_version) {
            (_, None) => {}
            (SnapshotRef::Owned(current), Some(newer)) => *current = newer,
            (SnapshotRef::Revocable(handle), newer) => handle.set_super_version(newer),
        }
    }

    /// Unpins the snapshot. The transaction can then neither read nor commit.
    #[cold]
    pub(super) fn release_snapshot(&mut self) {
        match &self.snapshot {
            SnapshotRef::Owned(_) => self.snapshot = SnapshotRef::Revocable(AbortHandle::default()),
            SnapshotRef::Revocable(handle) => handle.set_super_version(None),
        }
    }

    /// Fails with `Error::LeaseEnded` if the snapshot was revoked or released.
    #[inline(always)]
    pub(super) fn super_version(&self) -> Result<Cow<'_, LocalArc<SuperVersion>>> {
        match &self.snapshot {
            SnapshotRef::Owned(super_version) => Ok(Cow::Borrowed(super_version)),
            SnapshotRef::Revocable(handle) => {
                handle.super_version().map(Cow::Owned).ok_or(Error::LeaseEnded)
            }
        }
    }

    #[inline]
    pub(super) fn write_batch(&self) -> Option<&WriteBatch> {
        self.buffers.as_ref().map(|buffers| &buffers.write_batch)
    }

    /// Replaces the staged changes with those of another store's journal record. Returns `false` if
    /// it is malformed.
    pub(super) fn load_record(&mut self, record: &[u8]) -> bool {
        let seed = self.seed;
        self.write_batch_mut().load(record, seed)
    }

    pub(super) fn write_batch_mut(&mut self) -> &mut WriteBatch {
        &mut self.buffers().write_batch
    }

    /// Calls `visit` with the read set, unless this is a read-only view.
    fn with_read_set(&self, visit: impl FnOnce(&mut ReadSet)) {
        if let Some(buffers) = &self.buffers {
            visit(&mut buffers.read_set.lock());
        }
    }

    #[inline(always)]
    fn buffers(&mut self) -> &mut Buffers {
        match &mut self.buffers {
            Some(buffers) => buffers,
            none => Buffers::acquire_into(none, self.seed),
        }
    }

    #[inline]
    pub(super) fn read_set(&mut self) -> &mut ReadSet {
        self.buffers().read_set.get_mut()
    }

    /// Builds the memtables' lazy index of `kind`, or fails if that needs more than
    /// `MAX_LOCKED_INDEX_STEPS`. A `CommitHook` calls this before it reads a scan-optimized
    /// keyspace. `memtable/key_index.rs` describes the protocol.
    pub(crate) fn try_prepare_indexes(&mut self, kind: IndexKind) -> Result<(), IndexNotReady> {
        let Ok(super_version) = self.super_version() else { return Ok(()) };
        let try_build = |memtable: &Arc<Memtable>| {
            (0..MAX_LOCKED_INDEX_STEPS)
                .any(|_| memtable.read().as_of(self.seqno).build_index_step(kind))
        };
        // Other commits may keep adding more changes than that, and must not starve this one.
        if self.index_deferral_count >= MAX_INDEX_DEFERRALS
            || super_version.dirty_memtables().all(try_build)
        {
            return Ok(());
        }
        self.index_deferral_count += 1;
        Err(IndexNotReady(kind))
    }

    /// Returns the rows of `range`. Only the part that is consumed enters the read set.
    pub(crate) fn scan(&self, range: KeyRange) -> Scan<'_> {
        Scan::new(self, range)
    }

    /// The admission floor. Deduplication records at or before it may have expired.
    #[inline]
    pub(crate) fn floor(&self) -> Result<Timestamp> {
        Ok(self.super_version()?.tree_version.dedup_retention.floor())
    }

    /// Records that the transaction relies on seeing any deduplication record at `time`. If the
    /// admission floor reaches `time`, such a record may have been committed and expired since the
    /// snapshot, so revalidation by value reports a conflict.
    #[inline]
    pub(crate) fn depend_on_floor_below(&mut self, time: Timestamp) {
        let limit = &mut self.read_set().floor_limit;
        *limit = Some(limit.map_or(time, |limit| limit.min(time)));
    }

    /// Sets `key` to the bytes that `encode_value` appends.
    #[inline(always)]
    pub(crate) fn put(
        &mut self,
        key: impl EncodeKey,
        encode_value: impl FnOnce(&mut Vec<u8>),
    ) -> Result<()> {
        self.buffers().write_batch.stage(ChangeKind::Put, key, encode_value)
    }

    /// Like [`put`](Self::put), for a `key` that is absent and that no other transaction can add
    /// without a conflict.
    #[inline(always)]
    pub(crate) fn insert(
        &mut self,
        key: impl EncodeKey,
        encode_value: impl FnOnce(&mut Vec<u8>),
    ) -> Result<()> {
        self.buffers().write_batch.stage(ChangeKind::Insert, key, encode_value)
    }

    #[inline(always)]
    pub(crate) fn remove(&mut self, key: impl EncodeKey) -> Result<()> {
        self.buffers().write_batch.stage(ChangeKind::Remove, key, |_| ())
    }

    /// Removes the row of a clustered keyspace that is at `position`.
    #[inline(always)]
    pub(crate) fn remove_at(&mut self, key: impl EncodeKey, position: LogPosition) -> Result<()> {
        let encode_position = |out: &mut Vec<u8>| out.extend_from_slice(position.as_bytes());
        self.buffers().write_batch.stage(ChangeKind::Remove, key, encode_position)
    }

    #[inline]
    pub(crate) fn has_writes(&self) -> bool {
        self.write_batch().is_some_and(|batch| !batch.is_empty())
    }

    /// Returns `true` if this transaction has put or removed `key`.
    pub(crate) fn has_staged(&self, key: impl EncodeKey) -> bool {
        let mut encoded = Vec::new();
        key.encode_key(&mut encoded);
        self.write_batch()
            .is_some_and(|batch| batch.get(hash_key(&encoded, self.seed), &encoded).is_some())
    }

    /// The size of the write batch.
    pub(crate) fn staged_bytes(&self) -> usize {
        self.write_batch().map_or(0, |batch| batch.as_record().len())
    }

    #[inline]
    pub(crate) fn savepoint(&mut self) -> Savepoint {
        Savepoint(self.buffers().write_batch.savepoint())
    }

    /// Undoes the writes since `savepoint`. The read set is kept, because the decision to roll back
    /// may depend on it.
    pub(crate) fn roll_back(&mut self, savepoint: Savepoint) {
        self.buffers().write_batch.roll_back(savepoint.0);
    }
}

impl Drop for Txn {
    #[inline]
    fn drop(&mut self) {
        if let SnapshotRef::Revocable(handle) = &self.snapshot {
            handle.set_super_version(None);
        }
        if let Some(buffers) = self.buffers.take() {
            buffers.recycle();
        }
    }
}
