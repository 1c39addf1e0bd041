//! Serializable, optimistic transactions over ordered byte keys.
//!
//! A commit is appended to the journal and applied to the active memtable. A checkpoint writes a
//! whole memtable to the LSM trees in the data file. A reader sees a [`SuperVersion`]: the
//! memtables over one version of those trees.
//!
//! # Invariants
//!
//! - Sequence numbers are assigned, and the active memtable is changed or replaced, only under
//!   `commit_lock`.
//! - The super version is replaced only under `index`.
//! - The data file holds only commits that are synced in the journal and replicated, and a journal
//!   segment is released only after its commits are durable in the data file.
//!
//! # Lock order
//!
//! 1. `index`, then `shrink_policy`, `rewrites` and `file_locks`
//! 2. `commit_lock`
//! 3. A transaction's read set
//! 4. One of these chains:
//!    - a stripe of `local_super_versions`, then `super_version`;
//!    - the immutable memtable, then the active memtable, then a memtable's lazy index;
//!    - the reservation queue, then a reservation's scope.

mod background;
mod checkpoint;
mod clustered_lookup;
mod commit;
mod compact;
mod data_file;
mod disk_space;
#[cfg(test)]
mod golden_tests;
mod key;
mod large_commit;
mod lsm;
mod maintenance;
mod memtable;
mod open;
mod queue_log;
mod replica;
mod reserve;
mod rewrite;
mod row_buffer;
mod shrink;
mod skip_cache;
mod stall;
mod super_version;
mod throttle;
mod txn;
pub(crate) mod work_counter;
mod write_controller;

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::{Mutex, RwLock};

pub(crate) use background::BackgroundJob;
pub(crate) use commit::{CommitError, CommitHook};
pub use compact::{Compacted, CompactionProgress};
pub(crate) use key::{Direction, EncodeKey, Key, KeyParts, KeyRange, Keyspace};
pub(crate) use maintenance::{BulkLoader, LostRange, ReadOnlyStore, dump_journal};
pub(crate) use memtable::IndexKind;
pub(crate) use open::OpenMode;
pub(crate) use queue_log::{HintedKey, LogPosition};
pub use replica::{
    Maintainer, Primary, Replica, RestorePoint, Snapshot, SnapshotFile, SnapshotSource,
};
pub(crate) use stall::{BlockingPolicy, StallReason};
pub(crate) use txn::{AbortHandle, Row, Savepoint, Scan, Txn};

use crate::env::{Access, Directory, Env, LockGuard};
use crate::error::{Error, Result, catch_panic};
pub(crate) use crate::journal::{Barrier, Durability, SeqNo, SyncMode};
use crate::journal::{Identity, Journal};
use crate::message::Timestamp;
use crate::util::notifier::Notifier;
use crate::util::striped::{CacheLineBoundary, LocalArc, Striped};
use memtable::{Memtable, MemtableInner};
use super_version::SuperVersion;

/// The delays between the attempts of [`Store::retry_io`].
const IO_RETRY_DELAYS: [Duration; 3] =
    [Duration::from_millis(50), Duration::from_millis(100), Duration::from_millis(250)];

/// Limits on the store's use of memory and disk.
#[derive(Clone, Copy, Debug)]
pub(crate) struct StoreOptions {
    /// The effective size of the active memtable at which a checkpoint starts.
    pub(crate) checkpoint_bytes: u64,
    /// The size of the data file's page cache.
    pub(crate) cache_bytes: u64,
    /// The journal bytes that may await a sync before commits stall.
    pub(crate) max_unsynced_bytes: u64,
}

#[repr(C)]
pub(crate) struct Store {
    env: Env,
    directory: Arc<Directory>,
    /// `Read` if the store is read-only, and otherwise `Write`.
    access: Access,
    /// Whether it is read-only because it is replicated, and was opened without its replica.
    lacks_replica: bool,
    identity: Identity,
    options: StoreOptions,
    journal: Arc<Journal>,
    super_version: RwLock<Arc<SuperVersion>>,
    /// Per-thread references to `super_version`. Cleared whenever it is replaced.
    local_super_versions: Striped<Option<LocalArc<SuperVersion>>>,
    reservations: txn::Reservations,
    /// The LSM trees in the data file. Locked for a whole checkpoint. `None` after `close`.
    index: Mutex<Option<lsm::Index>>,
    /// An empty memtable that was allocated ahead of the next checkpoint. Used only under
    /// `index`.
    next_memtable: Mutex<Option<MemtableInner>>,
    rewrites: Mutex<rewrite::Rewrites>,
    shrink_policy: Mutex<shrink::ShrinkPolicy>,
    background: background::BackgroundThreads,
    /// Whether the store is writable, has the current format and has a disk reserve.
    is_ready_to_commit: AtomicBool,
    reserve: reserve::Reserve,
    space_requests: disk_space::SpaceRequests,
    /// The last commit for which `wait_if_oversized` blocks, or 0.
    oversized_seqno: AtomicU64,
    /// Notified when a stalled commit may be able to proceed.
    stall_cleared: Notifier,
    /// The locks on the data file and on the directory. `None` after `close`.
    file_locks: Mutex<Option<[LockGuard; 2]>>,
    /// Every commit writes the fields after this one.
    _commit_fields: CacheLineBoundary,
    /// Holds the active memtable. Locked to validate and apply one commit, or to switch memtables.
    commit_lock: Mutex<Arc<Memtable>>,
    /// The sequence number of the last applied commit. Changed only under `commit_lock`.
    applied_seqno: AtomicU64,
    write_controller: write_controller::WriteController,
}

/// Statistics that are available without I/O.
#[derive(Clone, Copy, Debug)]
pub(crate) struct StoreStats {
    pub(crate) checkpoint_count: u64,
    pub(crate) merge_count: u64,
    pub(crate) dedup_record_count: u64,
    pub(crate) floor: Option<Timestamp>,
    pub(crate) journal_bytes: u64,
    pub(crate) index_bytes: u64,
}

impl Store {
    pub(crate) fn dir(&self) -> &Path {
        self.directory.path()
    }

    pub(crate) fn journal(&self) -> &Arc<Journal> {
        &self.journal
    }

    /// The sequence number of the last applied commit, which may not be durable yet.
    pub(crate) fn applied_seqno(&self) -> SeqNo {
        SeqNo(self.applied_seqno.load(Ordering::Acquire))
    }

    /// Waits until any commit in progress has run its hook, and then returns
    /// [`applied_seqno`](Self::applied_seqno).
    pub(crate) fn wait_for_applied(&self) -> SeqNo {
        let _commit_guard = self.commit_lock.lock();
        self.applied_seqno()
    }

    /// Starts a transaction that sees every applied commit.
    #[inline]
    pub(crate) fn begin(&self, abort_handle: Option<&AbortHandle>) -> Txn {
        let (super_version, seqno) = self.load_latest();
        Txn::writable(super_version, seqno, abort_handle)
    }

    /// Returns a read-only view of every applied commit, including those that are not durable yet.
    pub(crate) fn read_latest(&self) -> Txn {
        let (super_version, seqno) = self.load_latest();
        Txn::read_only(super_version, seqno)
    }

    /// Returns a read-only view of every durable commit.
    pub(crate) fn snapshot(&self) -> Txn {
        self.snapshot_with(Durability::Synced)
    }

    /// Returns a read-only view of every commit that has `durability`.
    pub(crate) fn snapshot_with(&self, durability: Durability) -> Txn {
        let (super_version, seqno) = self.load_latest();
        Txn::read_only(super_version, seqno.min(self.journal.get_watermark(durability)))
    }

    /// Returns the applied sequence number, and a super version that can be read at it.
    ///
    /// The sequence number is loaded after the super version, so it is not behind the tree version.
    /// It is not ahead of the memtables either, because a memtable is sealed before its successor
    /// receives a commit.
    #[inline]
    fn load_latest(&self) -> (LocalArc<SuperVersion>, SeqNo) {
        loop {
            let load_shared = || LocalArc::new_local(self.super_version.read().clone());
            let super_version =
                self.local_super_versions.lock_current().get_or_insert_with(load_shared).clone();
            let seqno = self.applied_seqno();
            if !super_version.active.is_sealed() {
                return (super_version, seqno);
            }
        }
    }

    /// Returns the keys with `prefix` that applied commits after `seqno` have changed, or `None` if
    /// the memtables no longer reach back to `seqno`.
    pub(crate) fn list_changed_keys(&self, prefix: &[u8], seqno: SeqNo) -> Option<Vec<Vec<u8>>> {
        let mut keys = Vec::new();
        for memtable in self.load_latest().0.memtables() {
            let memtable = memtable.read();
            let changed = memtable.keys_since(seqno).filter(|key| key.starts_with(prefix));
            keys.extend(changed.map(<[u8]>::to_vec));
            if memtable.base_seqno() <= seqno {
                return Some(keys);
            }
        }
        None
    }

    /// Returns the error that stopped the store, if there is one.
    pub(crate) fn check_health(&self) -> Result<()> {
        self.journal.failure().cloned().map_or(Ok(()), Err)
    }

    /// Returns the earliest cutoff at which [`expire_dedup_records`](Self::expire_dedup_records)
    /// would expire a record.
    pub(crate) fn get_oldest_record_time(&self) -> Option<Timestamp> {
        let super_version = self.super_version.read().clone();
        let dirty_times = super_version
            .dirty_memtables()
            .filter_map(|memtable| memtable.read().oldest_dedup_time());
        dirty_times.chain(super_version.tree_version.dedup_retention.earliest_cutoff()).min()
    }

    pub(crate) fn get_stats(&self) -> StoreStats {
        let super_version = self.super_version.read().clone();
        let dirty_record_count: u64 = super_version
            .dirty_memtables()
            .map(|memtable| memtable.read().dedup_record_count())
            .sum();
        let tree_version = &super_version.tree_version;
        let floor = tree_version.dedup_retention.floor();
        StoreStats {
            checkpoint_count: tree_version.checkpoint_count,
            merge_count: tree_version.merge_count,
            dedup_record_count: dirty_record_count + tree_version.dedup_retention.count(),
            floor: (floor > Timestamp::MIN).then_some(floor),
            journal_bytes: self.journal.disk_bytes(),
            index_bytes: tree_version.file_bytes,
        }
    }

    /// Runs `operation`. To outlast a transient fault, retries it after each of `IO_RETRY_DELAYS`,
    /// unless the store has stopped.
    fn retry_io(&self, mut operation: impl FnMut() -> Result<()>) -> Result<()> {
        for delay in IO_RETRY_DELAYS {
            match self.stop_on_panic(&mut operation) {
                Err(_) if self.check_health().is_ok() => self.env.clock.sleep(delay),
                result => return result,
            }
        }
        self.stop_on_panic(operation)
    }

    /// Runs `operation`, and stops the store if it panics. Background work can run on a caller's
    /// thread, where a panic must have the same effect as on a background thread.
    fn stop_on_panic<T>(&self, operation: impl FnOnce() -> Result<T>) -> Result<T> {
        catch_panic(operation).unwrap_or_else(|panic| {
            let error = Error::Panicked(panic);
            self.journal.fail(error.clone());
            Err(error)
        })
    }
}
