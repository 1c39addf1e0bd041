//! Creating, recovering and closing a store.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use parking_lot::{Mutex, RwLock};

use super::lsm::{Index, OnCorruption};
use super::memtable::{Memtable, MemtableInner, WriteBatch};
use super::reserve::Reserve;
use super::super_version::SuperVersion;
use super::write_controller::WriteController;
use super::{Store, StoreOptions, Txn};
use crate::env::{Access, BLOCK_SIZE, Directory, Driver, Env, LockGuard};
use crate::error::{Error, Result};
use crate::journal::{
    self, FORMAT_VERSION, Identity, Replay, Replication, SegmentManager, SegmentSizes,
};

pub(super) const DATA_FILE: &str = "index";
/// The data file of a store that is being created. It is created first and renamed last, so a
/// directory that contains it has never held a commit.
pub(super) const NEW_DATA_FILE: &str = "index-new";
/// The data file of a backup or salvage that is being written.
pub(super) const PARTIAL_DATA_FILE: &str = "index-partial";
/// The copy that a rewrite is making of the data file.
pub(super) const REWRITTEN_DATA_FILE: &str = "index-rewrite";
/// The replicator's record of the history that the directory holds. Only a replicated store has it.
pub(super) const REPLICA_FILE: &str = "replica";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum OpenMode {
    CreateIfMissing,
    /// Also opens a read-only store, and migrates an older format only at the first commit.
    MustExist,
}

/// How a store that is being opened relates to a replica.
pub(super) enum Role {
    Standalone,
    /// It applies the commits of another store.
    Follower,
    Primary(Box<Replication>),
}

impl StoreOptions {
    pub(super) fn segment_sizes(self) -> SegmentSizes {
        let max_bytes = (self.checkpoint_bytes / 2)
            .clamp(16 << 10, 8 << 20)
            .next_multiple_of(BLOCK_SIZE as u64);
        // Enough recyclable segments that a busy store never has to zero-fill a new one.
        let max_recyclable = (10 * self.checkpoint_bytes).div_ceil(max_bytes) as usize;
        SegmentSizes { min_bytes: max_bytes.min(128 << 10), max_bytes, max_recyclable }
    }
}

/// A store's contents as recovery found them, before any file has changed.
pub(super) struct Recovered {
    pub(super) index: Index,
    pub(super) super_version: SuperVersion,
    /// The sequence number of the last recovered commit.
    pub(super) seqno: journal::SeqNo,
    /// If this is an error, `super_version` holds the commits before the corruption.
    pub(super) replay: Result<Replay>,
    pub(super) index_lock: LockGuard,
}

/// Returns `true` if `directory` holds a store, and an error if it holds only part of one.
pub(super) fn store_exists(directory: &Directory) -> Result<bool> {
    let names = directory.list()?;
    let has_file = |expected: &str| names.iter().any(|name| name == expected);
    let corrupt = |name, problem: String| Err(Error::corrupt(&directory.path_of(name), 0, problem));
    if has_file(DATA_FILE) {
        Ok(true)
    } else if has_file(PARTIAL_DATA_FILE) {
        corrupt(PARTIAL_DATA_FILE, "this copy of a store was not finished".to_owned())
    } else if let Some(segment) = names.iter().find(|name| journal::is_segment_file(name))
        && !has_file(NEW_DATA_FILE)
    {
        corrupt(DATA_FILE, format!("the file is missing, but journal segment {segment:?} exists"))
    } else {
        Ok(false)
    }
}

/// Opens and locks the directory of a store that must exist.
pub(super) fn open_existing(env: &Env, path: &Path) -> Result<(Directory, LockGuard)> {
    let (directory, lock) = Directory::open(&*env.disk, path)?;
    store_exists(&directory)?.ok_or_else(|| Error::NoStore(path.to_owned()))?;
    Ok((directory, lock))
}

pub(super) fn is_store_writable(directory: &Directory) -> Result<bool> {
    let names = directory.list()?;
    let is_store_file = |name: &&str| *name == DATA_FILE || journal::is_segment_file(name);
    directory.is_writable(names.iter().map(String::as_str).filter(is_store_file))
}

/// Creates a store. Its data file has `temporary_name` until `fill` has written the initial rows
/// and the first journal segments exist.
pub(super) fn create_store(
    directory: &Arc<Directory>,
    temporary_name: &str,
    (identity, format): (Identity, u32),
    options: StoreOptions,
    fill: impl FnOnce(&mut Index) -> Result<()>,
) -> Result<()> {
    let file = directory.create_file(temporary_name, Access::Write)?;
    let _lock = directory.lock_file(temporary_name, &*file)?;
    // Another host may have created the store since the caller checked.
    if directory.contains(DATA_FILE)? {
        directory.remove_file(temporary_name)?;
        return Err(Error::InUse(directory.path().to_owned()));
    }
    directory.sync()?;
    let path = directory.path_of(temporary_name);
    let mut index = Index::create(file, &path, (identity, format), options)?;
    fill(&mut index)?;
    index.close()?;
    publish_data_file(directory, temporary_name, (identity, format), options)
}

/// Makes a store of the complete data file `temporary_name`, with an empty journal.
pub(super) fn publish_data_file(
    directory: &Arc<Directory>,
    temporary_name: &str,
    (identity, format): (Identity, u32),
    options: StoreOptions,
) -> Result<()> {
    SegmentManager::new(directory.clone(), identity.id, format, options.segment_sizes())
        .create_first_segments()?;
    directory.rename_file(temporary_name, DATA_FILE)?;
    directory.sync()?;
    directory.check_files()
}

/// The data file is also the lock file, because every store and every copy of a store has one.
pub(super) fn open_index(
    directory: &Directory,
    access: Access,
    options: StoreOptions,
    on_corruption: OnCorruption,
) -> Result<(Index, LockGuard)> {
    let file = directory.open_file(DATA_FILE, access)?;
    let lock = directory.lock_file(DATA_FILE, &*file)?;
    Ok((Index::open(file, &directory.path_of(DATA_FILE), options, on_corruption)?, lock))
}

/// Opens the data file, and replays the journal from its recovery point into a new memtable.
/// The commits that `replication` lacks are added to its backlog.
pub(super) fn recover_store(
    directory: &Directory,
    access: Access,
    options: StoreOptions,
    on_corruption: OnCorruption,
    replication: Option<&Replication>,
) -> Result<Recovered> {
    let (index, index_lock) = open_index(directory, access, options, on_corruption)?;
    let (identity, tree_version) = (index.identity(), index.tree_version());

    let (mut memtable, mut batch) = (MemtableInner::default(), WriteBatch::default());
    let mut seqno = tree_version.recovery_point.seqno;
    memtable.reset(identity.salt, seqno);
    let replay = journal::replay(
        directory,
        identity,
        tree_version.recovery_point,
        |record_seqno, record| {
            let is_valid = memtable.can_append(record) && batch.load(record, identity.salt);
            if is_valid {
                memtable.apply(&batch);
                seqno = record_seqno;
                if let Some(replication) = replication {
                    replication.push_recovered(seqno, record);
                }
            }
            is_valid
        },
    );
    let super_version = SuperVersion {
        seed: identity.salt,
        active: Arc::new(Memtable::new(memtable)),
        immutable: None,
        tree_version,
    };
    Ok(Recovered { index, super_version, seqno, replay, index_lock })
}

impl Store {
    /// Opens the store at `path`. `validate` is called with the recovered contents before any file
    /// changes, so an error from it leaves an existing store as it was.
    pub(crate) fn open(
        env: Env,
        path: &Path,
        mode: OpenMode,
        options: StoreOptions,
        validate: impl FnOnce(&Txn) -> Result<()>,
    ) -> Result<Arc<Self>> {
        let (directory, directory_lock) = match mode {
            OpenMode::CreateIfMissing => Directory::create(&*env.disk, path)?,
            OpenMode::MustExist => open_existing(&env, path)?,
        };
        let directory = (Arc::new(directory), directory_lock);
        Self::open_directory(env, directory, (mode, Role::Standalone), options, validate)
    }

    /// Like [`open`](Self::open), for a directory that is locked already.
    pub(super) fn open_directory(
        env: Env,
        (directory, directory_lock): (Arc<Directory>, LockGuard),
        (mode, role): (OpenMode, Role),
        options: StoreOptions,
        validate: impl FnOnce(&Txn) -> Result<()>,
    ) -> Result<Arc<Self>> {
        let path = directory.path();
        let lacks_replica = matches!(role, Role::Standalone) && directory.contains(REPLICA_FILE)?;
        if lacks_replica && mode == OpenMode::CreateIfMissing {
            return Err(Error::ReplicationRequired(path.to_owned()));
        }
        let replication =
            if let Role::Primary(replication) = role { Some(*replication) } else { None };
        if !store_exists(&directory)? {
            let identity = Identity::generate(&env);
            create_store(&directory, NEW_DATA_FILE, (identity, FORMAT_VERSION), options, |_| {
                Ok(())
            })?;
        }
        let access = match mode {
            _ if !lacks_replica && is_store_writable(&directory)? => Access::Write,
            OpenMode::MustExist => Access::Read,
            OpenMode::CreateIfMissing => return Err(Error::ReadOnly(path.to_owned())),
        };

        let Recovered { mut index, super_version, seqno, replay, index_lock } =
            recover_store(&directory, access, options, OnCorruption::Fail, replication.as_ref())?;
        let replay = replay?;
        validate(&Txn::read_only(Arc::new(super_version.clone()), seqno))?;
        let identity = index.identity();
        let segments = SegmentManager::new(
            directory.clone(),
            identity.id,
            index.format(),
            options.segment_sizes(),
        );
        let reserve = Reserve::new(directory.clone(), options);
        let mut journal = if access == Access::Read {
            replay.into_read_only(segments)?
        } else {
            // Everything is valid, so files may change now. After a process crash, the directory
            // entries and the data file that were just read may exist only in the page cache.
            directory.sync()?;
            directory.remove_file_if_present(REWRITTEN_DATA_FILE)?;
            index.make_writable()?;
            replay.resume(segments, options.max_unsynced_bytes, |extend| {
                reserve.release_for(extend)
            })?
        };
        if let Some(replication) = replication {
            replication.set_floor(super_version.tree_version.dedup_retention.floor());
            journal.set_replication(replication);
        }
        let journal = Arc::new(journal);
        index.fail_journal_on_error(&journal);

        // Replayed commits count towards the next checkpoint. Otherwise a process that keeps
        // crashing would never release its journal segments.
        let checkpoint = super_version.tree_version.recovery_point;
        let start = if seqno > checkpoint.seqno { checkpoint } else { journal.recovery_point() };
        let write_controller = WriteController::new(options.checkpoint_bytes, start.position);
        write_controller.record_commit(
            super_version.active.read().effective_size(),
            journal.recovery_point().position,
        );
        if env.driver == Driver::Threads {
            index.set_throttle(&write_controller.throttle);
        }
        let store = Arc::new(Self {
            is_ready_to_commit: AtomicBool::new(false),
            reserve,
            space_requests: Default::default(),
            directory,
            access,
            lacks_replica,
            identity,
            options,
            journal,
            commit_lock: Mutex::new(super_version.active.clone()),
            super_version: RwLock::new(Arc::new(super_version)),
            applied_seqno: AtomicU64::new(seqno.0),
            local_super_versions: Default::default(),
            _commit_fields: Default::default(),
            reservations: Default::default(),
            write_controller,
            index: Mutex::new(Some(index)),
            next_memtable: Mutex::default(),
            rewrites: Mutex::default(),
            shrink_policy: Mutex::default(),
            background: Default::default(),
            oversized_seqno: AtomicU64::new(0),
            stall_cleared: Default::default(),
            file_locks: Mutex::new(Some([index_lock, directory_lock])),
            env,
        });
        if let Err(error) = store.start(mode) {
            // `error` is the cause, so it takes precedence over an error from closing.
            let _ = store.close();
            return Err(error);
        }
        Ok(store)
    }

    fn start(self: &Arc<Self>, mode: OpenMode) -> Result<()> {
        if mode == OpenMode::CreateIfMissing {
            // On a full disk the store still opens, and each commit tries again.
            self.prepare_to_commit().or_else(Error::ignore_disk_full)?;
            if let Some(index) = &*self.index.lock() {
                let job = super::BackgroundJob::Checkpoint;
                index.enable_read_compaction(self.background.get_wakeup_sender(job));
                let now = self.env.clock.elapsed();
                self.shrink_policy.lock().enable(self.options.checkpoint_bytes, now);
            }
        }
        let needs_threads = self.env.driver == Driver::Threads && self.access == Access::Write;
        if needs_threads { self.start_threads() } else { Ok(()) }
    }

    pub(super) fn check_writable(&self) -> Result<()> {
        let make_error =
            if self.lacks_replica { Error::ReplicationRequired } else { Error::ReadOnly };
        (self.access == Access::Write).ok_or_else(|| make_error(self.dir().to_owned()))
    }

    pub(super) fn check_not_closing(&self) -> Result<()> {
        self.file_locks.lock().is_some().ok_or(Error::Closed)
    }

    /// Must succeed before the first commit.
    #[cold]
    pub(super) fn prepare_to_commit(&self) -> Result<()> {
        self.migrate_format()?;
        self.replenish_reserve(0)?;
        self.is_ready_to_commit.store(true, Ordering::Release);
        Ok(())
    }

    /// Upgrades the store to `FORMAT_VERSION`. No row changes: the format number in the data file
    /// makes older releases reject the store.
    fn migrate_format(&self) -> Result<()> {
        let segments = self.journal.segments();
        if segments.format() < FORMAT_VERSION {
            self.with_index(|index| index.set_format(FORMAT_VERSION))?;
            segments.set_format(FORMAT_VERSION);
        }
        Ok(())
    }

    /// Makes every commit durable, checkpoints, and closes the files. Even after an error, the
    /// background threads are joined and the file locks are released.
    pub(crate) fn close(&self) -> Result<()> {
        let Some(_file_locks) = self.file_locks.lock().take() else { return Ok(()) };
        let drain_result = self.journal.drain();
        if self.access == Access::Read {
            self.index.lock().take();
            self.journal.close();
            return self.check_health();
        }
        let replication_result =
            self.journal.replication().map_or(Ok(()), |it| it.close(&self.journal));
        self.write_controller.throttle.run_unthrottled(|| self.background.shut_down());
        if let Some(index) = &mut *self.index.lock() {
            self.close_rewrites(index);
        }
        let checkpoint_result =
            drain_result.and(replication_result).and_then(|()| self.checkpoint());
        let index = self.index.lock().take();
        let result = match (index, checkpoint_result) {
            (Some(index), Ok(())) => self.close_index(index),
            (Some(index), Err(error)) => {
                index.stop_writes();
                Err(error)
            }
            (None, result) => result,
        };
        self.journal.close();
        self.stall_cleared.notify_all();
        // After a disk-full error the journal still holds every commit.
        result.or_else(|error| {
            if error.is_disk_full() && self.check_health().is_ok() { Ok(()) } else { Err(error) }
        })
    }

    fn close_index(&self, index: Index) -> Result<()> {
        if !self.is_ready_to_commit.load(Ordering::Acquire) {
            return index.close();
        }
        self.reserve.release_for(|| index.close())?;
        // Allocates the reserve again, at the size that an idle store needs.
        self.refresh_reserve();
        Ok(())
    }
}
