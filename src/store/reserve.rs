//! Disk space that is set aside, so that a store on a full volume can still shrink.
//!
//! The reserve is a preallocated file. It is sized for checkpointing every admitted commit, plus
//! the headroom that removing data needs: tombstones, journal segments and copy-on-write merges.
//! When the journal or the data file runs out of space, the reserve is deleted and then allocated
//! again from what is left. The smaller the reserve, the fewer classes of commit it admits.
//!
//! The lock on the reserve's file is taken after the store's `index` lock, and never under
//! `commit_lock`: a commit reads only the atomic limits.

use std::io::ErrorKind;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use parking_lot::Mutex;

use super::StoreOptions;
use super::lsm::TreeVersion;
use crate::env::{Access, BLOCK_SIZE, Directory, File};
use crate::error::{Error, Result};

const RESERVE_FILE: &str = "reserve";
/// The disk space that is set aside for each byte that awaits a checkpoint. redb rounds a large
/// value up to a power of two, and a checkpoint also rewrites the runs that it merges with.
const SPACE_AMPLIFICATION: u64 = 4;
/// For the pages that every redb commit rewrites.
const COMMIT_OVERHEAD_BYTES: u64 = 128 << 10;
/// The dirty bytes that the reserve of an idle store allows for.
const IDLE_DIRTY_BYTES: u64 = 256 << 10;
/// Removals may dirty this much between checkpoints, however small the reserve is.
const MIN_REMOVAL_BYTES: u64 = 16 << 10;

/// Determines how much of the reserve a commit may use. Earlier classes are rejected first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum CommitClass {
    /// Adds data.
    Growth,
    /// Adds data while it changes a stored message, or replaces data with less.
    Progress,
    /// Writes little data and removes more, or changes only metadata.
    Removal,
}

impl CommitClass {
    pub(super) const ALL: [Self; 3] = [Self::Growth, Self::Progress, Self::Removal];
}

/// What the reserve must hold for one tree version, besides the space for dirty bytes.
#[derive(Clone, Copy)]
pub(super) struct Headroom {
    /// For one data file commit. No class of commit may use it.
    merge_bytes: u64,
    /// For draining the store. `Progress` must leave this much unused, and `Growth` twice as much.
    drain_bytes: u64,
}

impl Headroom {
    pub(super) fn new(tree_version: &TreeVersion, options: StoreOptions) -> Self {
        let largest_shards: u64 =
            tree_version.trees.iter().map(|keyspace| keyspace.largest_shard_bytes()).sum();
        let inline_bytes: u64 =
            tree_version.trees.iter().map(|keyspace| keyspace.inline_bytes()).sum();
        // On a full volume tombstones are compacted once they are a sixteenth of a shard.
        let tombstone_bytes = inline_bytes / 32;
        let journal_bytes = 4 * options.segment_sizes().min_bytes;
        let batch_bytes = (options.checkpoint_bytes / 2).min(tree_version.file_bytes / 16);
        Self {
            merge_bytes: COMMIT_OVERHEAD_BYTES + 2 * largest_shards,
            drain_bytes: COMMIT_OVERHEAD_BYTES + tombstone_bytes + journal_bytes + batch_bytes,
        }
    }

    fn bytes_withheld_from(self, class: CommitClass) -> u64 {
        match class {
            CommitClass::Growth => self.merge_bytes + 2 * self.drain_bytes,
            CommitClass::Progress => self.merge_bytes + self.drain_bytes,
            CommitClass::Removal => self.merge_bytes,
        }
    }
}

pub(super) struct Reserve {
    /// The dirty bytes up to which commits are admitted, indexed by `CommitClass`.
    dirty_limits: [AtomicU64; CommitClass::ALL.len()],
    /// Whether the volume was too full for the last allocation.
    is_short: AtomicBool,
    /// The size that the last allocation requested.
    target_bytes: AtomicU64,
    checkpoint_bytes: u64,
    directory: Arc<Directory>,
    /// Locked while the reserve is resized or released.
    file: Mutex<Option<Box<dyn File>>>,
}

impl Reserve {
    /// Admits nothing until it is replenished.
    pub(super) fn new(directory: Arc<Directory>, options: StoreOptions) -> Self {
        Self {
            dirty_limits: Default::default(),
            is_short: AtomicBool::new(false),
            target_bytes: AtomicU64::new(0),
            checkpoint_bytes: options.checkpoint_bytes,
            directory,
            file: Mutex::default(),
        }
    }

    #[inline]
    pub(super) fn dirty_limit(&self, class: CommitClass) -> u64 {
        self.dirty_limits[class as usize].load(Ordering::Relaxed)
    }

    pub(super) fn is_short(&self) -> bool {
        self.is_short.load(Ordering::Relaxed)
    }

    /// Grows the reserve to cover `dirty_bytes` and a margin, as far as the volume allows.
    pub(super) fn replenish(&self, headroom: Headroom, dirty_bytes: u64) -> Result<()> {
        let margin = IDLE_DIRTY_BYTES.min(self.checkpoint_bytes)
            + (dirty_bytes / 2).max(dirty_bytes.min(self.checkpoint_bytes / 2));
        let target_bytes = headroom.bytes_withheld_from(CommitClass::Growth)
            + SPACE_AMPLIFICATION * (dirty_bytes + margin);
        let file = &mut *self.file.lock();
        self.target_bytes.store(target_bytes, Ordering::Relaxed);
        let reserved_bytes =
            match self.allocate(file, target_bytes.next_multiple_of(BLOCK_SIZE as u64)) {
                Err(error) if error.is_disk_full() => 0,
                result => result?,
            };
        self.is_short.store(reserved_bytes < target_bytes, Ordering::Relaxed);
        for class in CommitClass::ALL {
            let usable_bytes = reserved_bytes.saturating_sub(headroom.bytes_withheld_from(class));
            let min_limit = if class == CommitClass::Removal { MIN_REMOVAL_BYTES } else { 0 };
            let limit = (usable_bytes / SPACE_AMPLIFICATION).max(min_limit);
            self.dirty_limits[class as usize].store(limit, Ordering::Relaxed);
        }
        Ok(())
    }

    /// Returns the size of the reserve afterwards.
    fn allocate(&self, file: &mut Option<Box<dyn File>>, target_bytes: u64) -> Result<u64> {
        let file = match file {
            Some(file) => file,
            None => file.insert(self.open_file()?),
        };
        let to_error = |error| Error::io("allocate", &self.directory.path_of(RESERVE_FILE))(error);
        let allocated_bytes = file.allocated_bytes().map_err(to_error)?;
        if allocated_bytes >= target_bytes {
            return Ok(allocated_bytes);
        }
        let available_bytes = self.directory.available_bytes()?;
        let bytes = target_bytes.min(allocated_bytes.saturating_add(available_bytes));
        if bytes == allocated_bytes {
            return Ok(bytes);
        }
        match file.preallocate(bytes) {
            Ok(()) => Ok(bytes),
            // The free space is then the reserve, which only other programs can take.
            Err(error) if error.kind() == ErrorKind::Unsupported => Ok(bytes),
            Err(error) => {
                to_error(error).ignore_disk_full()?;
                file.allocated_bytes().map_err(to_error)
            }
        }
    }

    fn open_file(&self) -> Result<Box<dyn File>> {
        let file = self.directory.open_file(RESERVE_FILE, Access::Write);
        let file = file.or_else(|_| self.directory.create_file(RESERVE_FILE, Access::Write))?;
        self.directory.untrack_file(RESERVE_FILE);
        Ok(file)
    }

    /// Frees the reserve if it is a quarter larger than was last requested. The caller
    /// replenishes it afterwards.
    pub(super) fn release_if_oversized(&self) {
        let mut file = self.file.lock();
        let max_bytes = self.target_bytes.load(Ordering::Relaxed) / 4 * 5;
        if file.take_if(|file| file.allocated_bytes().is_ok_and(|it| it > max_bytes)).is_some() {
            let _ = self.directory.remove_file(RESERVE_FILE);
        }
    }

    /// Frees the reserve for `operation`. The caller replenishes it afterwards.
    pub(super) fn release_for<T>(&self, operation: impl FnOnce() -> Result<T>) -> Result<T> {
        let mut file = self.file.lock();
        *file = None;
        self.is_short.store(true, Ordering::Relaxed);
        // If there is no such file or it cannot be removed, `operation` reports the lack of space.
        let _ = self.directory.remove_file(RESERVE_FILE);
        operation()
    }
}
