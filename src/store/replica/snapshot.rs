//! Snapshots for a replica: a data file that holds only live rows, and needs no journal. So
//! restoring one is only a download.

use std::fmt;
use std::io::ErrorKind;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use super::Replica;
use crate::env::{Access, Directory, File};
use crate::error::{Error, Result};
use crate::journal::{FORMAT_VERSION, Identity, SyncMode};
use crate::keyspaces::{INDEX_ENTRIES, SCHEMA};
use crate::message::Timestamp;
use crate::store::Store;
use crate::store::lsm::{Index, OnCorruption};
use crate::store::maintenance::{copy_rows, fill_index};
use crate::store::open::{self, DATA_FILE, NEW_DATA_FILE};

/// Unlinked as soon as it is open, so that neither a crash nor an error leaves a copy of the data.
const SNAPSHOT_FILE: &str = "index-snapshot";

/// A primary's periodic work on its replica. The engine runs it on a background thread.
pub trait Maintainer: Send + 'static {
    /// Takes a snapshot and deletes old objects, if either is due. It is called when the engine
    /// starts, and then [`interval`](Self::interval) after each call.
    fn run(&mut self, source: &SnapshotSource) -> Result<()>;

    /// The delay between two runs.
    fn interval(&self) -> Duration;
}

/// The store of a running primary.
pub struct SnapshotSource(Arc<Store>);

/// A copy of a store as of one commit. It occupies disk space until it is dropped.
pub struct Snapshot {
    commit: u64,
    time: Timestamp,
    size_bytes: u64,
    file: Box<dyn File>,
    path: PathBuf,
}

/// A snapshot that is being written into a [`Replica`]'s directory. Dropping it deletes it.
pub struct SnapshotFile {
    file: Box<dyn File>,
    directory: Arc<Directory>,
}

impl SnapshotSource {
    pub(crate) fn new(store: &Arc<Store>) -> Self {
        Self(store.clone())
    }

    /// Returns the wall-clock time of the engine's clock.
    pub fn now(&self) -> Timestamp {
        self.0.env.clock.now()
    }

    /// Returns the monotonic time of the engine's clock.
    pub fn elapsed(&self) -> Duration {
        self.0.env.clock.elapsed()
    }

    /// Fails once the engine has stopped or closed, after which maintenance must end.
    pub fn check_running(&self) -> Result<()> {
        self.0.check_health().and_then(|()| self.0.check_not_closing())
    }

    /// Copies the store as of a replicated commit, without blocking commits.
    pub fn create_snapshot(&self) -> Result<Snapshot> {
        let store = &*self.0;
        let (view, time) = (store.read_latest(), self.now());
        store.journal.wait_synced(view.seqno(), SyncMode::Flusher)?;
        store.wait_for_replica()?;

        let (directory, path) = (&store.directory, store.directory.path_of(SNAPSHOT_FILE));
        let required_bytes = store.get_stats().index_bytes + store.write_controller.dirty_bytes();
        // Otherwise the copy could take the space that commits need.
        if directory.available_bytes()? < required_bytes {
            return Err(Error::io("write", &path)(ErrorKind::StorageFull.into()));
        }
        // Held so that the store cannot close, and another engine use the name, meanwhile.
        let file_locks = store.file_locks.lock();
        file_locks.is_some().ok_or(Error::Closed)?;
        let output = directory.create_file(SNAPSHOT_FILE, Access::Write)?;
        let file = directory.open_file(SNAPSHOT_FILE, Access::Read);
        directory.remove_file(SNAPSHOT_FILE)?;
        drop(file_locks);

        let header = (Identity::generate(&store.env), FORMAT_VERSION);
        let (file, mut index) = (file?, Index::create(output, &path, header, store.options)?);
        fill_index(&mut index, &view, store.options, |loader| {
            // Later commits apply to the copy, so it keeps the rows that a backup omits.
            copy_rows(&view, loader, |view, loader| {
                loader.copy_keyspace(view, SCHEMA)?;
                loader.copy_keyspace(view, INDEX_ENTRIES)
            })
        })?;
        index.close()?;
        let size_bytes = file.len().map_err(Error::io("stat", &path))?;
        Ok(Snapshot { commit: view.seqno().0, time, size_bytes, file, path })
    }
}

impl Snapshot {
    /// Returns the number of its last commit.
    pub fn commit(&self) -> u64 {
        self.commit
    }

    /// Returns when it was taken.
    pub fn time(&self) -> Timestamp {
        self.time
    }

    /// Returns its size.
    pub fn size_bytes(&self) -> u64 {
        self.size_bytes
    }

    /// Fills `buffer` with the bytes at `offset`.
    pub fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.file.read_at(offset, buffer).map_err(Error::io("read", &self.path))
    }
}

impl SnapshotFile {
    /// Writes part of a [`Snapshot`]. `offset` and the length of `bytes` must be multiples of 4 KiB,
    /// as a snapshot's size is.
    pub fn write_at(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        let path = self.directory.path_of(NEW_DATA_FILE);
        self.file.write_at(offset, bytes).map_err(Error::io("write", &path))
    }
}

impl Drop for SnapshotFile {
    fn drop(&mut self) {
        // Without a data file, this one is what shows that the segments hold no commit.
        if self.directory.contains(DATA_FILE).unwrap_or(false) {
            let _ = self.directory.remove_file_if_present(NEW_DATA_FILE);
        }
    }
}

impl Replica {
    /// Creates the file for a snapshot that will replace the directory's store.
    pub fn create_snapshot_file(&mut self) -> Result<SnapshotFile> {
        self.close_store()?;
        let file = self.directory.create_file(NEW_DATA_FILE, Access::WriteBlocks)?;
        Ok(SnapshotFile { file, directory: self.directory.clone() })
    }

    /// Replaces the store with the complete `snapshot`, and the marker with `marker`. After a crash,
    /// the directory has the old store and the old marker, no store, or the new store and `marker`.
    pub fn install_snapshot(&mut self, snapshot: SnapshotFile, marker: &[u8]) -> Result<()> {
        let (directory, options) = (self.directory.clone(), self.options);
        let path = directory.path_of(NEW_DATA_FILE);
        snapshot.file.sync().map_err(Error::io("sync", &path))?;
        directory.sync()?;
        let file = directory.open_file(NEW_DATA_FILE, Access::Read)?;
        let index = Index::open(file, &path, options, OnCorruption::Fail)?;
        let (header, seqno) = ((index.identity(), index.format()), index.recovery_point().seqno);
        drop(index);

        self.close_store()?;
        directory.remove_file_if_present(DATA_FILE)?;
        self.stored_seqnos = Default::default();
        directory.sync()?;
        self.write_marker(Some(marker))?;
        open::publish_data_file(&directory, NEW_DATA_FILE, header, options)?;
        self.stored_seqnos = (seqno, seqno);
        Ok(())
    }
}

impl fmt::Debug for SnapshotSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SnapshotSource").field(&self.0.dir()).finish()
    }
}

impl fmt::Debug for Snapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Snapshot").field("commit", &self.commit).finish_non_exhaustive()
    }
}

impl fmt::Debug for SnapshotFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SnapshotFile").field(&self.directory.path()).finish()
    }
}
