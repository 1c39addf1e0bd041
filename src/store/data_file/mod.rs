//! The data file (`index` on disk): named tables of blocks and blobs, with atomic commits and
//! snapshots. It is the only user of redb, and does not interpret what it stores.
//!
//! A write passes through these layers:
//!
//! | Module         | Responsibility                                               |
//! |----------------|--------------------------------------------------------------|
//! | `table`        | get, append and delete a range of blocks; get and put blobs  |
//! | `backend`      | redb's storage backend, and the conversion of its errors     |
//! | `pages`        | the file layout, with a checksum for each page               |
//! | `double_write` | blocks that are overwritten in place                         |
//! | `write_back`   | buffering writes, and issuing them in sync order             |
//!
//! A read of a block bypasses redb: `btree` finds its page, and `page_cache` holds that.

mod backend;
mod btree;
mod double_write;
#[cfg(test)]
mod golden_tests;
mod page_cache;
mod pages;
#[cfg(test)]
mod redb_tests;
mod table;
mod write_back;

use std::path::Path;
use std::sync::Arc;

use redb::ReadableDatabase;

use super::throttle::CheckpointThrottle;
use crate::env::File;
use crate::error::{Error, Result, catch_panic};
use crate::journal::{Identity, Journal};
use backend::{Backend, MapRedbError, RedbStorage, SkipCorruptGuard};
pub(super) use btree::BlockRef;
use btree::TableDirectory;
use pages::Pages;
pub(super) use table::{
    BlobTable, BlockTable, BlockWriter, MAX_BLOCK_BYTES, Snapshot, WriteTxn, estimate_disk_bytes,
};
use write_back::WriteBackFile;

/// The cache size of the redb instance that finds the pages in use.
const SCAN_CACHE_BYTES: usize = 1 << 20;
/// redb's own cache, which holds branches and buffers writes, gets one in this many cache bytes.
const REDB_CACHE_DIVISOR: usize = 8;
/// How many rows a loop processes between two reads of the clock.
const ROWS_PER_YIELD_CHECK: usize = 256;

pub(super) struct DataFile {
    /// Dropped before `database`, which commits as it closes and must read the real pages then.
    skip_corrupt_guard: Option<SkipCorruptGuard>,
    database: redb::Database,
    backend: Arc<Backend>,
    /// Whether there has been a commit since the last [`sync_commit`](Self::sync_commit).
    has_unsynced_commit: bool,
}

impl DataFile {
    pub(super) fn create(
        file: Box<dyn File>,
        path: &Path,
        (identity, format): (Identity, u32),
        cache_bytes: usize,
    ) -> Result<Self> {
        Self::new(Pages::create(WriteBackFile::new(file, path), identity, format), cache_bytes)
    }

    /// Does not modify the file until [`make_writable`](Self::make_writable) is called.
    pub(super) fn open(file: Box<dyn File>, path: &Path, cache_bytes: usize) -> Result<Self> {
        Self::new(Pages::open(WriteBackFile::new(file, path))?, cache_bytes)
    }

    fn new(pages: Pages, cache_bytes: usize) -> Result<Self> {
        let redb_bytes = cache_bytes / REDB_CACHE_DIVISOR;
        let backend = Backend::new(pages, cache_bytes - redb_bytes);
        let database = open_redb(&backend, redb::Builder::new().set_cache_size(redb_bytes))?;
        Ok(Self { skip_corrupt_guard: None, database, backend, has_unsynced_commit: false })
    }

    pub(super) fn snapshot(&self) -> Result<Snapshot> {
        let txn = self.database.begin_read().map_redb_error(&self.backend)?;
        // The header matches `txn`, because a commit needs `&mut self`. Only redb skips corruption.
        let directory = TableDirectory::decode(&self.backend.pages.redb_header())
            .filter(|_| self.skip_corrupt_guard.is_none());
        Ok(Snapshot { txn, directory, backend: self.backend.clone() })
    }

    /// Commits the changes that `write` makes, atomically. They are not known to be durable until
    /// [`sync_commit`](Self::sync_commit) succeeds, which must happen before the next commit.
    pub(super) fn commit(&mut self, write: impl FnOnce(&WriteTxn<'_>) -> Result<()>) -> Result<()> {
        let mut txn = self.database.begin_write().map_redb_error(&self.backend)?;
        // Without quick repair, opening after a crash reads the whole file.
        txn.set_quick_repair(true);
        let write_txn = WriteTxn { txn, backend: &self.backend };
        write(&write_txn)?;
        self.has_unsynced_commit = true;
        write_txn.txn.commit().map_redb_error(&self.backend)
    }

    /// Makes the last commit durable. Returns `true` if it is new since the last successful call.
    /// It can be retried after a disk-full error.
    pub(super) fn sync_commit(&mut self) -> Result<bool> {
        let pages = &self.backend.pages;
        pages.file.flush()?;
        pages.mark_durable();
        let is_new_commit = std::mem::take(&mut self.has_unsynced_commit);
        if is_new_commit {
            pages.rotate_recent_pages();
        }
        Ok(is_new_commit)
    }

    /// Makes what was read durable, and writes the buffered blocks as far as disk space allows.
    pub(super) fn make_writable(&mut self) -> Result<()> {
        let file = &self.backend.pages.file;
        file.sync_file()?;
        file.flush().or_else(Error::ignore_disk_full)
    }

    /// From now on, an error from redb or from the file also fails `journal`.
    pub(super) fn fail_journal_on_error(&self, journal: &Arc<Journal>) {
        let _ = self.backend.journal.set(Arc::downgrade(journal));
    }

    pub(super) fn set_throttle(&self, throttle: &Arc<CheckpointThrottle>) {
        let _ = self.backend.pages.file.throttle.set(throttle.clone());
    }

    /// Yields the CPU if that is due, in a loop that is at `row_index`.
    #[inline]
    pub(super) fn yield_for_row(&self, row_index: usize) {
        if row_index.is_multiple_of(ROWS_PER_YIELD_CHECK) {
            self.backend.pages.file.yield_if_due();
        }
    }

    /// The disk space that the file occupies.
    pub(super) fn allocated_bytes(&self) -> Result<u64> {
        self.backend.pages.file.allocated_bytes()
    }

    pub(super) fn identity(&self) -> Identity {
        self.backend.pages.identity()
    }

    pub(super) fn format(&self) -> u32 {
        self.backend.pages.format()
    }

    /// Stores the format version durably. The last commit must have been synced.
    pub(super) fn set_format(&mut self, format: u32) -> Result<()> {
        let pages = &self.backend.pages;
        pages.set_format(format);
        pages.sync()?;
        pages.file.flush()
    }

    /// Fails if another program has overwritten the file in place.
    pub(super) fn check_superblock(&self) -> Result<()> {
        self.backend.pages.check_superblock()
    }

    /// Returns to the file system the pages that neither the last durable commit nor a later one
    /// uses. No snapshot of an older commit may exist. Returns `false`, and does nothing, if an
    /// unsynced commit has already changed the superblock on disk.
    ///
    /// redb reuses free pages, but may choose one that the file has never held, which takes new
    /// disk space. It also does not report which pages are free. So a second, read-only instance
    /// checks the integrity of the last durable commit, which reads the pages that the commit
    /// needs. Holes are punched in all others, except those written for that commit or since.
    pub(super) fn punch_free_pages(&self) -> Result<bool> {
        let Some(pages) = self.backend.pages.open_durable_state()? else { return Ok(false) };
        let scanner = Backend::new(pages, 0);
        let mut builder = redb::Builder::new();
        builder.set_cache_size(SCAN_CACHE_BYTES).set_check_integrity_on_open(true);
        drop(open_redb(&scanner, &builder)?);
        self.backend.pages.punch_pages_unread_by(&scanner.pages)?;
        Ok(true)
    }

    /// From now on, an unreadable page is not an error, and the rows under it read as absent.
    pub(super) fn skip_corrupt_pages(&mut self) -> Result<()> {
        // The list of tables must be intact, or a lost table would read as an empty one.
        drop(self.snapshot()?.txn.list_tables().map_redb_error(&self.backend)?);
        self.skip_corrupt_guard = Some(SkipCorruptGuard::new(&self.backend));
        Ok(())
    }

    /// Returns the error of the first page that has been skipped since the last call.
    pub(super) fn take_corruption(&self) -> Option<Error> {
        self.backend.take_corruption()
    }

    /// Checks redb's own checksums and structure, from the root down. No snapshot may exist.
    pub(super) fn check_integrity(mut self) -> Result<()> {
        self.database.check_integrity().map_redb_error(&self.backend).map(drop)
    }

    pub(super) fn close(self) -> Result<()> {
        let file = &self.backend.pages.file;
        let closed =
            self.database.close().map_redb_error(&self.backend).and_then(|()| file.flush());
        file.pause();
        closed
    }

    /// Ensures that dropping `self` writes nothing more to the file.
    pub(super) fn stop_writes(&self) {
        self.backend.pages.file.pause();
    }
}

fn open_redb(backend: &Arc<Backend>, builder: &redb::Builder) -> Result<redb::Database> {
    catch_panic(|| builder.create_with_backend(RedbStorage(backend.clone())))
        .map_err(|panic| Error::corrupt(&backend.pages.file.path, 0, panic))?
        .map_redb_error(backend)
}
