//! A file whose writes are buffered in memory, and written back in the order of their syncs.
//!
//! redb modifies a file just by opening it, fails permanently at its first I/O error, and writes
//! its pages one at a time in no order. Buffering solves all three: a store can be inspected
//! without being modified, a write can be retried after a full disk, and adjacent pages reach the
//! disk as one request.

use std::collections::{BTreeMap, VecDeque};
use std::io::ErrorKind;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use parking_lot::{Mutex, RwLock};

use crate::env::{BLOCK_SIZE, File};
use crate::error::{Error, Result};
use crate::store::throttle::{BLOCKS_PER_SYNC, CheckpointThrottle};

/// A batch of this many blocks is written back without waiting for a sync.
const MAX_BATCH_BLOCKS: usize = 2048;
/// A longer extent is split into several writes.
const MAX_BLOCKS_PER_WRITE: usize = 64;
/// The cost of one disk request, in blocks. Each write adds it to the count towards the next sync.
const REQUEST_COST_BLOCKS: usize = 3;

/// Block contents by file offset.
type BlockMap = BTreeMap<u64, Arc<[u8]>>;

pub(super) struct WriteBackFile {
    pub(super) path: PathBuf,
    file: Arc<dyn File>,
    queue: Mutex<WriteQueue>,
    /// The latest contents of each block in `queue`.
    dirty_blocks: RwLock<BlockMap>,
    pub(super) throttle: OnceLock<Arc<CheckpointThrottle>>,
}

#[derive(Default)]
struct WriteQueue {
    /// Oldest first. Each batch is followed by a sync.
    sealed_batches: VecDeque<BlockMap>,
    /// The blocks written since the last sync.
    open_batch: BlockMap,
    /// If `true`, nothing is written back until the next [`WriteBackFile::flush`].
    is_paused: bool,
    /// An error other than a full disk. Nothing is written back after one.
    fatal_error: Option<Error>,
}

impl WriteBackFile {
    /// Write-back starts paused.
    pub(super) fn new(file: impl Into<Arc<dyn File>>, path: &Path) -> Self {
        Self {
            path: path.to_owned(),
            file: file.into(),
            queue: Mutex::new(WriteQueue { is_paused: true, ..WriteQueue::default() }),
            dirty_blocks: RwLock::default(),
            throttle: OnceLock::new(),
        }
    }

    /// Returns the same file as it is on disk, without the writes that `self` has buffered.
    pub(super) fn reopen(&self) -> Self {
        Self::new(self.file.clone(), &self.path)
    }

    /// Frees the disk space of the unused blocks in `range`, if the file system supports that.
    pub(super) fn punch_hole(&self, range: Range<u64>) -> Result<()> {
        match self.file.punch_hole(range) {
            Err(error) if error.kind() == ErrorKind::Unsupported => Ok(()),
            result => result.map_err(Error::io("free space in", &self.path)),
        }
        .or_else(Error::ignore_disk_full)
    }

    pub(super) fn yield_if_due(&self) {
        if let Some(throttle) = self.throttle.get() {
            throttle.yield_if_due();
        }
    }

    pub(super) fn len(&self) -> Result<u64> {
        self.file.len().map_err(Error::io("read", &self.path))
    }

    pub(super) fn allocated_bytes(&self) -> Result<u64> {
        self.file.allocated_bytes().map_err(Error::io("stat", &self.path))
    }

    /// Reads whole blocks, including those that are only buffered.
    pub(super) fn read(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let read_file = |offset, out: &mut [u8]| {
            self.file.read_at(offset, out).map_err(Error::io("read", &self.path))
        };
        let range = offset..offset + out.len() as u64;
        let buffered: BlockMap = (self.dirty_blocks.read().range(range))
            .map(|(&offset, block)| (offset, block.clone()))
            .collect();
        if buffered.is_empty() {
            return read_file(offset, out);
        }
        for (offset, out) in (offset..).step_by(BLOCK_SIZE).zip(out.chunks_mut(BLOCK_SIZE)) {
            match buffered.get(&offset) {
                Some(block) => out.copy_from_slice(block),
                None => read_file(offset, out)?,
            }
        }
        Ok(())
    }

    /// Writes whole blocks.
    pub(super) fn write(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        let mut queue = self.queue.lock();
        for (offset, block) in (offset..).step_by(BLOCK_SIZE).zip(bytes.chunks(BLOCK_SIZE)) {
            let block = Arc::<[u8]>::from(block);
            self.dirty_blocks.write().insert(offset, block.clone());
            queue.open_batch.insert(offset, block);
        }
        if queue.open_batch.len() >= MAX_BATCH_BLOCKS {
            self.seal_batch(&mut queue)?;
        }
        Ok(())
    }

    /// Orders all earlier writes before all later ones. They are known to be durable only after a
    /// successful [`flush`](Self::flush).
    pub(super) fn sync(&self) -> Result<()> {
        self.seal_batch(&mut self.queue.lock())
    }

    /// A full disk is not an error here: it pauses write-back.
    fn seal_batch(&self, queue: &mut WriteQueue) -> Result<()> {
        let batch = std::mem::take(&mut queue.open_batch);
        queue.sealed_batches.push_back(batch);
        if queue.is_paused && queue.fatal_error.is_none() {
            return Ok(());
        }
        self.drain_queue(queue).or_else(Error::ignore_disk_full)
    }

    /// Makes every write before the last [`sync`](Self::sync) durable, and resumes write-back. It
    /// can be retried after a disk-full error.
    pub(super) fn flush(&self) -> Result<()> {
        self.drain_queue(&mut self.queue.lock())
    }

    /// Keeps all writes in memory until the next [`flush`](Self::flush).
    pub(super) fn pause(&self) {
        self.queue.lock().is_paused = true;
    }

    fn drain_queue(&self, queue: &mut WriteQueue) -> Result<()> {
        if let Some(error) = &queue.fatal_error {
            return Err(error.clone());
        }
        queue.is_paused = true;
        while let Some(batch) = queue.sealed_batches.front_mut() {
            if let Err(error) = self.write_batch(batch) {
                queue.fatal_error = (!error.is_disk_full()).then(|| error.clone());
                return Err(error);
            }
            queue.sealed_batches.pop_front();
        }
        queue.is_paused = false;
        // Bound, so that the blocks are freed after the lock is released.
        let _written = std::mem::replace(&mut *self.dirty_blocks.write(), queue.open_batch.clone());
        Ok(())
    }

    /// Writes each extent of adjacent blocks in one request, and syncs. Blocks are removed from
    /// `batch` as they are written.
    fn write_batch(&self, batch: &mut BlockMap) -> Result<()> {
        let (mut extent, mut unsynced_blocks) = (Vec::new(), 0);
        while let Some((&start, _)) = batch.first_key_value() {
            let blocks_per_sync =
                self.throttle.get().map_or(BLOCKS_PER_SYNC, |throttle| throttle.blocks_per_sync());
            let max_blocks =
                blocks_per_sync.saturating_sub(unsynced_blocks).clamp(1, MAX_BLOCKS_PER_WRITE);
            extent.clear();
            for (&offset, block) in batch.iter().take(max_blocks) {
                if offset != start + extent.len() as u64 {
                    break;
                }
                extent.extend_from_slice(block);
            }
            self.yield_if_due();
            self.file.write_at(start, &extent).map_err(Error::io("write", &self.path))?;
            *batch = batch.split_off(&(start + extent.len() as u64));
            unsynced_blocks += extent.len() / BLOCK_SIZE + REQUEST_COST_BLOCKS;
            if unsynced_blocks >= blocks_per_sync && !batch.is_empty() {
                let sync_start = Instant::now();
                self.sync_file()?;
                if let Some(throttle) = self.throttle.get() {
                    throttle.sleep_after_sync(sync_start.elapsed());
                }
                unsynced_blocks = 0;
            }
        }
        self.sync_file()
    }

    /// Syncs the underlying file. A failed sync must never be retried, so its error is wrapped to
    /// keep it from being classified as a full disk.
    pub(super) fn sync_file(&self) -> Result<()> {
        self.file
            .sync()
            .map_err(|cause| Error::io("sync", &self.path)(std::io::Error::other(cause)))
    }
}
