//! Erasing deleted and overwritten data from the store's files.
//!
//! No file is erased in place. After a checkpoint, the data file is rewritten, and the journal
//! skips to new segments. Every file that existed before is then deleted.

use std::time::{Duration, Instant};

use super::Store;
use super::disk_space::retry_if_disk_full;
use super::lsm::{Index, Urgency};
use super::rewrite::RewriteId;
use crate::env::Driver;
use crate::error::{Error, Result};
use crate::journal::{Position, SegmentGrowth, SeqNo};

const SNAPSHOT_POLL_INTERVAL: Duration = Duration::from_millis(10);

/// What [`Engine::compact_with`](crate::Engine::compact_with) is doing, in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CompactionProgress {
    /// Writing recent commits to the index.
    Checkpointing,
    /// Copying the live data into a new index. Reported after each batch.
    #[non_exhaustive]
    Copying {
        /// The approximate size of the copy so far.
        copied_bytes: u64,
        /// The estimated size of the whole copy. It is at least `copied_bytes`.
        total_bytes: u64,
    },
    /// Replacing the journal's files.
    ReplacingJournal,
    /// Waiting for the snapshots and transactions that still read the previous index.
    WaitingForSnapshots,
}

/// The result of [`Engine::compact`](crate::Engine::compact).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Compacted {
    /// The disk space of the index and the journal before the call.
    pub bytes_before: u64,
    /// The same afterwards.
    pub bytes_after: u64,
}

impl Store {
    /// `on_progress` is called under no lock.
    pub(crate) fn compact(
        &self,
        snapshot_timeout: Duration,
        on_progress: &mut dyn FnMut(CompactionProgress),
    ) -> Result<Compacted> {
        self.check_writable()?;
        self.wait_for_replica()?;
        let (bytes_before, first_seqno) = (self.measure_files()?, self.applied_seqno());
        on_progress(CompactionProgress::Checkpointing);
        self.checkpoint()?;
        retry_if_disk_full(
            on_progress,
            |on_progress| self.rewrite_data_file(on_progress),
            |_| self.with_index(|index| self.free_space_in_place(index)),
        )?;
        self.close_replaced_files();
        on_progress(CompactionProgress::ReplacingJournal);
        self.replace_segments(first_seqno)?;
        self.wait_for_replaced_files(snapshot_timeout, on_progress)?;
        Ok(Compacted { bytes_before, bytes_after: self.measure_files()? })
    }

    /// Returns the disk space of the data file and the journal.
    fn measure_files(&self) -> Result<u64> {
        let index_bytes = self.with_index(|index| Ok(index.allocated_bytes()))??;
        Ok(index_bytes + self.journal.disk_bytes())
    }

    /// Runs a rewrite that starts after this call, once any earlier one has ended.
    fn rewrite_data_file(&self, on_progress: &mut dyn FnMut(CompactionProgress)) -> Result<()> {
        let id = self.with_index(|_| Ok(self.rewrites.lock().next_id()))?;
        loop {
            let run_step = || self.with_index(|index| self.run_compaction_step(index, id));
            let progress = self.write_controller.throttle.run_unthrottled(run_step)?;
            on_progress(progress);
            self.check_not_closing()?;
            if let Some(result) = self.rewrites.lock().get_result(id) {
                return result;
            }
        }
    }

    fn run_compaction_step(&self, index: &mut Index, id: RewriteId) -> Result<CompactionProgress> {
        // Otherwise commits could stall while this thread keeps taking the lock.
        if self.write_controller.is_checkpoint_due() {
            self.flush_memtable(index, None)?;
        }
        if !self.run_rewrite_step(index)? && self.rewrites.lock().get_result(id).is_none() {
            let live_bytes = index.estimate_live_bytes()?;
            self.start_rewrite(index, live_bytes);
        }
        let rewrites = self.rewrites.lock();
        let copied_bytes = match (&index.copy, rewrites.get_result(id)) {
            (Some(copy), _) => copy.target().estimate_stored_bytes(),
            (None, Some(Ok(()))) => index.estimate_stored_bytes(),
            (None, _) => 0,
        };
        let total_bytes = rewrites.total_bytes().unwrap_or(0).max(copied_bytes);
        Ok(CompactionProgress::Copying { copied_bytes, total_bytes })
    }

    /// Merges away tombstones and punches holes in free pages, to make space for a rewrite.
    fn free_space_in_place(&self, index: &mut Index) -> Result<()> {
        while self.merge_garbage(index)? {}
        self.release_free_pages(index, Urgency::Immediate)
    }

    /// Moves the journal to new files and deletes all others. If there has been no commit after
    /// `first_seqno`, the new files are as small as a new store's.
    fn replace_segments(&self, first_seqno: SeqNo) -> Result<()> {
        let segments = self.journal.segments();
        let growth = if self.applied_seqno() == first_seqno {
            SegmentGrowth::Restart
        } else {
            SegmentGrowth::Continue
        };
        let start = self.with_index(|_| Ok(segments.stop_recycling(growth)))?;
        while let Err(required_end) = self.skip_journal_to(start) {
            self.journal.extend(required_end)?;
        }
        self.with_index(|index| {
            if index.recovery_point().position < start {
                self.checkpoint_active_memtable(index, None)?;
                self.publish_tree_version(index)?;
            }
            self.shrink_reserve();
            Ok(segments.remove_before(start))
        })?
    }

    /// See [`Journal::skip_to`](crate::journal::Journal::skip_to).
    fn skip_journal_to(&self, position: Position) -> Result<(), Position> {
        let _commit_guard = self.commit_lock.lock();
        self.journal
            .skip_to(position)
            .map(|bytes| self.write_controller.ignore_journal_bytes(bytes))
    }

    fn wait_for_replaced_files(
        &self,
        timeout: Duration,
        on_progress: &mut dyn FnMut(CompactionProgress),
    ) -> Result<()> {
        if self.close_replaced_files() {
            return Ok(());
        }
        on_progress(CompactionProgress::WaitingForSnapshots);
        let started = Instant::now();
        while !self.close_replaced_files() {
            self.check_health().and_then(|()| self.check_not_closing())?;
            if self.env.driver == Driver::Steps || started.elapsed() >= timeout {
                return Err(Error::SnapshotInUse(timeout));
            }
            std::thread::sleep(SNAPSHOT_POLL_INTERVAL);
        }
        Ok(())
    }
}
