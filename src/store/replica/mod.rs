//! A store's directory while a replicator brings it up to date, before it becomes the primary's.

mod snapshot;

use std::fmt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use super::lsm::OnCorruption;
use super::open::{self, DATA_FILE, NEW_DATA_FILE, REPLICA_FILE, Role};
use super::{BlockingPolicy, CommitError, OpenMode, Store, StoreOptions, Txn};
use crate::env::{Access, Directory, Env, LockGuard};
use crate::error::{Error, Result, require_option};
use crate::journal::{
    Barrier, Batch, BatchRecord, Durability, LogWriter, Replication, SeqNo, ShippingOptions,
    SyncMode,
};
use crate::message::Timestamp;
pub use snapshot::{Maintainer, Snapshot, SnapshotFile, SnapshotSource};

const NEW_REPLICA_FILE: &str = "replica-new";
/// How often a wait for a checkpoint checks whether replication has timed out.
pub(super) const REPLICA_CHECK_INTERVAL: Duration = Duration::from_millis(250);

/// What a [`Replicator`](crate::replica::Replicator) hands to the engine once it has begun an epoch.
pub struct Primary {
    /// The number of the new epoch.
    pub epoch: u64,
    /// The last commit that the replica has. The engine replicates the directory's later commits.
    pub replicated_commit: u64,
    /// How long the previous primary ran. After a short run, a crash may be a poison message's.
    pub previous_epoch_duration: Duration,
    /// How to drive `writer`.
    pub options: ShippingOptions,
    /// Writes the epoch's commits.
    pub writer: Box<dyn LogWriter>,
    /// Takes snapshots, and deletes what they replace.
    pub maintainer: Box<dyn Maintainer>,
}

/// The last commit to restore.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RestorePoint {
    /// The last one that is replicated.
    Latest,
    /// The one with this number.
    Commit(u64),
    /// The last one that was synced at or before this time, by its primary's clock.
    Time(Timestamp),
}

impl RestorePoint {
    /// Returns `true` if the commit with this number and time is not after the point.
    pub fn includes(self, commit: u64, time: Timestamp) -> bool {
        match self {
            Self::Latest => true,
            Self::Commit(last_commit) => commit <= last_commit,
            Self::Time(last_time) => time <= last_time,
        }
    }
}

/// A locked directory that takes the snapshots and the commits of another store. No handler, send or
/// transaction runs on it. Dropping it closes it.
pub struct Replica {
    env: Env,
    directory: Arc<Directory>,
    directory_lock: Arc<LockGuard>,
    options: StoreOptions,
    /// Opened on first use, because it may checkpoint commits that must stay in the journal until
    /// they are replicated.
    store: Option<Arc<Store>>,
    /// The last checkpointed commit and the last commit, while `store` is not open.
    stored_seqnos: (SeqNo, SeqNo),
}

impl Replica {
    pub(crate) fn open(env: Env, path: &Path, options: StoreOptions) -> Result<Self> {
        let (directory, lock) = Directory::create(&*env.disk, path)?;
        if !open::is_store_writable(&directory)? {
            return Err(Error::ReadOnly(path.to_owned()));
        }
        let mut replica = Self {
            env,
            directory: Arc::new(directory),
            directory_lock: Arc::new(lock),
            options,
            store: None,
            stored_seqnos: Default::default(),
        };
        replica.read_seqnos()?;
        if replica.directory.contains(DATA_FILE)? {
            // An interrupted download.
            replica.directory.remove_file_if_present(NEW_DATA_FILE)?;
        }
        Ok(replica)
    }

    fn read_seqnos(&mut self) -> Result<()> {
        let Self { directory, options, .. } = self;
        if open::store_exists(directory)? {
            let recovered =
                open::recover_store(directory, Access::Read, *options, OnCorruption::Fail, None)?;
            recovered.replay?;
            self.stored_seqnos = (recovered.index.recovery_point().seqno, recovered.seqno);
        }
        Ok(())
    }

    /// Returns the path of the directory.
    pub fn dir(&self) -> &Path {
        self.directory.path()
    }

    /// Returns the wall-clock time of the engine's clock.
    pub fn now(&self) -> Timestamp {
        self.env.clock.now()
    }

    /// Returns the monotonic time of the engine's clock.
    pub fn elapsed(&self) -> Duration {
        self.env.clock.elapsed()
    }

    /// Sleeps by the engine's clock. The test kit's advances instead.
    pub fn sleep(&self, duration: Duration) {
        self.env.clock.sleep(duration);
    }

    /// Returns a random number, which the test kit's seed determines.
    pub fn generate_id(&self) -> u64 {
        self.env.random.next()
    }

    /// Returns the number of the directory's last commit, or 0 if it has none.
    pub fn last_commit(&self) -> u64 {
        self.store.as_ref().map_or(self.stored_seqnos.1, |store| store.applied_seqno()).0
    }

    /// Returns the lowest [`Primary::replicated_commit`] from which the directory can replicate. Its
    /// journal may no longer have earlier commits.
    pub fn checkpointed_commit(&self) -> u64 {
        self.stored_seqnos.0.0
    }

    /// Returns what [`write_marker`](Self::write_marker) last stored.
    pub fn read_marker(&self) -> Result<Option<Vec<u8>>> {
        let read = || self.directory.map_file(REPLICA_FILE).map(|map| (*map).as_ref().to_vec());
        self.directory.contains(REPLICA_FILE)?.then(read).transpose()
    }

    /// Makes every applied commit durable, and then replaces the marker atomically. While a
    /// directory has a marker, only a replicator can change its store. `None` removes it.
    pub fn write_marker(&mut self, marker: Option<&[u8]>) -> Result<()> {
        if let Some(store) = &self.store {
            store.journal.wait_synced(store.applied_seqno(), SyncMode::Flusher)?;
        }
        let directory = &self.directory;
        if let Some(marker) = marker {
            let file = directory.create_file(NEW_REPLICA_FILE, Access::Write)?;
            let result = file.write_at(0, marker).and_then(|()| file.sync());
            directory.untrack_file(NEW_REPLICA_FILE);
            result.map_err(Error::io("write", &directory.path_of(NEW_REPLICA_FILE)))?;
            directory.rename_file(NEW_REPLICA_FILE, REPLICA_FILE)?;
        } else {
            directory.remove_file_if_present(REPLICA_FILE)?;
        }
        directory.sync()
    }

    /// Applies those commits of `batch` that follow [`last_commit`](Self::last_commit), up to
    /// `point`. Returns `false` if `batch` has a commit after `point`.
    pub fn apply_batch(&mut self, batch: &Batch, point: RestorePoint) -> Result<bool> {
        let make_error = |problem| Error::Malformed(format!("batch {:?} {problem}", batch.commits));
        let records = batch.decode_records().ok_or_else(|| make_error("cannot be decoded"))?;
        let last_commit = self.last_commit();
        if batch.commits.start > last_commit + 1 {
            return Err(make_error("does not follow the last commit"));
        }
        for &BatchRecord { commit, synced_at, record } in
            records.iter().filter(|it| it.commit > last_commit)
        {
            if !point.includes(commit, synced_at) {
                return Ok(false);
            }
            self.commit(|txn| {
                txn.load_record(record).ok_or_else(|| make_error("has a malformed record"))
            })?;
        }
        if let Some(store) = &self.store
            && store.get_oldest_record_time().is_some_and(|oldest| oldest <= batch.floor)
        {
            store.expire_dedup_records(batch.floor)?;
        }
        Ok(true)
    }

    /// Commits the changes that `stage` makes, without waiting for their sync.
    pub(crate) fn commit(&mut self, stage: impl FnOnce(&mut Txn) -> Result<()>) -> Result<()> {
        let store = self.open_store()?;
        let (mut txn, mut conflicts) = (store.begin(None), store.track_conflicts(None));
        stage(&mut txn)?;
        let (sync_mode, policy) = (SyncMode::Deferred, BlockingPolicy::Always);
        match store.commit(&mut txn, &mut conflicts, &mut (), sync_mode, policy) {
            Ok(_) => Ok(()),
            Err(CommitError::Failed(error)) => Err(error),
            // There is no other writer, and the policy waits for every stall.
            Err(CommitError::Conflict | CommitError::Stalled(_)) => Err(Error::Busy),
        }
    }

    /// Copies the directory's store, which is created if it is missing.
    pub fn create_snapshot(&mut self) -> Result<Snapshot> {
        SnapshotSource::new(self.open_store()?).create_snapshot()
    }

    fn open_store(&mut self) -> Result<&Arc<Store>> {
        let store = match self.store.take() {
            Some(store) => store,
            None => self.open_as(Role::Follower, |_| Ok(()))?,
        };
        Ok(self.store.insert(store))
    }

    fn open_as(&self, role: Role, validate: impl FnOnce(&Txn) -> Result<()>) -> Result<Arc<Store>> {
        let directory = (self.directory.clone(), Box::new(self.directory_lock.clone()) as _);
        let mode = (OpenMode::CreateIfMissing, role);
        Store::open_directory(self.env.clone(), directory, mode, self.options, validate)
    }

    /// Checkpoints and closes the store, which the next change opens again.
    pub fn close_store(&mut self) -> Result<()> {
        let Some(store) = self.store.take() else { return Ok(()) };
        self.stored_seqnos = (store.applied_seqno(), store.applied_seqno());
        store.close()
    }

    /// Opens the store as the primary of a new epoch.
    pub(crate) fn promote(
        mut self,
        Primary { epoch, replicated_commit, options, writer, maintainer, .. }: Primary,
        validate: impl FnOnce(&Txn) -> Result<()>,
    ) -> Result<(Arc<Store>, Box<dyn Maintainer>)> {
        let start = (epoch, SeqNo(replicated_commit));
        let replication = Replication::new(&self.env, start, options, writer);
        self.close_store()?;
        let valid_commits = self.checkpointed_commit()..=self.last_commit();
        require_option(valid_commits.contains(&replicated_commit), || {
            format!("`replicated_commit` must be in {valid_commits:?}, found {replicated_commit}")
        })?;
        Ok((self.open_as(Role::Primary(Box::new(replication)), validate)?, maintainer))
    }
}

impl Drop for Replica {
    fn drop(&mut self) {
        if let Err(error) = self.close_store() {
            tracing::error!(store = ?self.dir(), %error, "the store did not close cleanly");
        }
    }
}

impl fmt::Debug for Replica {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Replica").field("dir", &self.dir()).finish_non_exhaustive()
    }
}

impl fmt::Debug for Primary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Primary").field("epoch", &self.epoch).finish_non_exhaustive()
    }
}

impl Store {
    /// Blocks until every applied commit is replicated, if the store has a replica.
    pub(crate) fn wait_for_replica(&self) -> Result<()> {
        if self.journal.replication().is_none() {
            return Ok(());
        }
        let barrier = Barrier::for_caller(self.applied_seqno(), Durability::Replicated);
        self.journal.wait_at(barrier, SyncMode::Flusher).map_err(Error::into_cause)
    }

    /// Fails if the replication lag has reached its timeout.
    pub(super) fn check_replica_available(&self) -> Result<()> {
        self.journal.replication().map_or(Ok(()), Replication::check_available)
    }

    /// Wakes the async callers whose wait for the replica has timed out. They have no timer.
    pub(crate) fn expire_replication_waiters(&self) {
        if self.journal.replication().is_some_and(|it| it.expire_waiters().is_err()) {
            self.stall_cleared.notify_all();
        }
    }
}
