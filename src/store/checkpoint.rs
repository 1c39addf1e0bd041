//! Writing a memtable to the LSM trees.
//!
//! A checkpoint holds the `index` lock throughout, and takes these steps in order:
//!
//! 1. Under `commit_lock`, make the active memtable immutable and install an empty one.
//! 2. Wait until the immutable memtable's commits are synced and replicated. So recovery finds every
//!    unreplicated commit in the journal, and a reader can exclude them.
//! 3. Write its changes and its recovery point in one data file commit.
//! 4. When that commit is durable, publish the new tree version and release the journal segments.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::MutexGuard;

use super::lsm::{Index, LogChanges, MergePolicy, Urgency};
use super::memtable::{CapacityHint, IndexKind, Memtable, MemtableInner};
use super::replica::REPLICA_CHECK_INTERVAL;
use super::shrink::ShrinkStep;
use super::super_version::SuperVersion;
use super::{BackgroundJob, Store};
use crate::env::Driver;
use crate::error::{Error, Result};
use crate::journal::{Barrier, Durability, RecoveryPoint, SyncMode};
use crate::message::Timestamp;

/// How many times a checkpoint sleeps while readers still hold the previous memtable.
const MAX_RECLAIM_POLLS: u32 = 50;
const RECLAIM_POLL_INTERVAL: Duration = Duration::from_micros(100);

impl Store {
    /// Checkpoints every applied commit.
    pub(crate) fn checkpoint(&self) -> Result<()> {
        self.write_controller.throttle.run_unthrottled(|| self.checkpoint_with_cutoff(None))
    }

    /// Raises the admission floor towards `cutoff`, which expires the deduplication records at or
    /// below it. Both changes are in one data file commit, so they are atomic across a crash.
    pub(crate) fn expire_dedup_records(&self, cutoff: Timestamp) -> Result<()> {
        self.checkpoint_with_cutoff(Some(cutoff))
    }

    /// Any compaction that this makes due is left to the checkpoint thread.
    fn checkpoint_with_cutoff(&self, cutoff: Option<Timestamp>) -> Result<()> {
        self.check_writable()?;
        self.wait_for_replica()?;
        self.with_index(|index| self.flush_memtable(index, cutoff))
    }

    /// Does the most urgent work of the checkpoint thread. Returns `true` if there was any.
    pub(super) fn run_checkpoint_step(&self) -> Result<bool> {
        self.with_index(|index| {
            if self.write_controller.is_checkpoint_due() {
                self.shrink_policy.lock().record_full_memtable(self.env.clock.elapsed());
                self.flush_memtable(index, None)?;
            } else if let Some(hint) = self.get_preallocation_hint() {
                *self.next_memtable.lock() = Some(self.allocate_memtable(hint));
            } else if index.copy.is_some() {
                self.run_rewrite_step(index)?;
            } else if index.needs_compaction() {
                index.compact(None)?;
                self.publish_tree_version(index)?;
            } else {
                let step = self.run_shrink_step(index)?;
                self.background.set_shrink_step(step);
                return Ok(step == ShrinkStep::Progressed);
            }
            Ok(true)
        })
    }

    /// Fails once replication has timed out, because a checkpoint holds the lock while it waits for that.
    pub(super) fn lock_index(&self) -> Result<MutexGuard<'_, Option<Index>>> {
        loop {
            if let Some(guard) = self.index.try_lock_for(REPLICA_CHECK_INTERVAL) {
                return Ok(guard);
            }
            self.check_replica_available()?;
        }
    }

    /// Locks the index, completes any checkpoint that a full disk interrupted, and then runs
    /// `operation`. Any error that is not transient leaves the state of the data file unknown, so it
    /// stops the store.
    pub(super) fn with_index<T>(
        &self,
        operation: impl FnOnce(&mut Index) -> Result<T>,
    ) -> Result<T> {
        let mut guard = self.lock_index()?;
        let index = guard.as_mut().ok_or(Error::Closed)?;
        self.check_health()?;
        let result = self.stop_on_panic(|| {
            self.publish_tree_version(index)?;
            operation(index)
        });
        if let Err(error) = &result
            && !error.is_transient()
        {
            self.journal.fail(error.clone());
        }
        self.stall_cleared.notify_all();
        result
    }

    /// Runs one checkpoint, which also raises the admission floor towards `cutoff`, and then one
    /// step of any running rewrite. Each checkpoint enlarges that step's batch, which is held in
    /// memory, so consecutive checkpoints must not postpone it.
    pub(super) fn flush_memtable(
        &self,
        index: &mut Index,
        cutoff: Option<Timestamp>,
    ) -> Result<()> {
        self.directory.check_files()?;
        index.check_superblock()?;
        if self.applied_seqno() > index.recovery_point().seqno {
            self.checkpoint_active_memtable(index, cutoff)?;
        } else if cutoff.is_some() {
            index.compact(cutoff)?;
        }
        self.publish_tree_version(index)?;
        self.run_rewrite_step(index).map(drop)
    }

    /// Commits the active memtable to the data file, even if it is empty.
    pub(super) fn checkpoint_active_memtable(
        &self,
        index: &mut Index,
        cutoff: Option<Timestamp>,
    ) -> Result<()> {
        // Without threads the wait below can time out, which would be too late to back out.
        if self.env.driver == Driver::Steps {
            self.wait_for_replica()?;
        }
        let (memtable, end) = self.switch_memtable();
        let barrier = Barrier::for_task(end.seqno, Durability::Replicated);
        self.journal.wait_at(barrier, SyncMode::Flusher)?;
        while !memtable.read().as_of(end.seqno).build_index_step(IndexKind::Hash) {
            self.write_controller.throttle.yield_if_due();
        }
        let memtable = memtable.read();
        let log_changes = LogChanges::delete(memtable.vacated_positions());
        index.checkpoint(memtable.net_changes(), log_changes, end, cutoff)
    }

    /// Installs an empty active memtable. Returns the previous one, and its end in the journal.
    fn switch_memtable(&self) -> (Arc<Memtable>, RecoveryPoint) {
        let immutable = self.super_version.read().active.clone();
        let hint =
            immutable.read().capacity_hint().scale(self.write_controller.get_regular_share());
        let mut empty = self.allocate_memtable(hint);

        let mut active = self.commit_lock.lock();
        let end = self.journal.recovery_point();
        empty.reset(self.identity.salt, end.seqno);
        *active = Arc::new(Memtable::new(empty));
        self.update_super_version(|super_version| {
            super_version.active = active.clone();
            super_version.immutable = Some(immutable.clone());
        });
        self.write_controller.begin_checkpoint(end.position);
        immutable.seal();
        self.stall_cleared.notify_all();
        (immutable, end)
    }

    /// Returns the expected size of the next memtable, if it needs new memory. Allocation can be
    /// slow, so commits would stall if it started only when the checkpoint is due.
    fn get_preallocation_hint(&self) -> Option<CapacityHint> {
        let factor = self.write_controller.get_remaining_growth_factor()?;
        let super_version = self.super_version.read().clone();
        let hint = super_version.active.read().capacity_hint().scale(factor);
        let immutable = super_version.immutable.as_ref();
        let is_reusable = immutable.is_some_and(|memtable| memtable.read().is_reusable_for(hint));
        (!is_reusable && self.next_memtable.lock().is_none()).then_some(hint)
    }

    fn allocate_memtable(&self, hint: CapacityHint) -> MemtableInner {
        let preallocated = self.next_memtable.lock().take();
        let mut memtable = preallocated.or_else(|| self.reclaim_memtable()).unwrap_or_default();
        memtable.reserve(hint, 10 * self.options.checkpoint_bytes as usize);
        memtable
    }

    /// Removes the checkpointed memtable from the super version. Returns it, emptied for reuse,
    /// unless a reader still holds it or it is oversized.
    fn reclaim_memtable(&self) -> Option<MemtableInner> {
        let mut immutable = None;
        self.update_super_version(|super_version| immutable = super_version.immutable.take());
        let immutable = immutable?;
        // Most readers finish as soon as they are scheduled. One that is stalled on a full memtable
        // does not, because it waits for this checkpoint.
        for _ in 0..MAX_RECLAIM_POLLS {
            let may_wait = self.env.driver == Driver::Threads && !self.write_controller.is_full();
            if may_wait && Arc::strong_count(&immutable) > 1 {
                std::thread::sleep(RECLAIM_POLL_INTERVAL);
            }
        }
        let mut memtable = Arc::into_inner(immutable)?.into_inner();
        memtable.reset(self.identity.salt, memtable.base_seqno());
        (memtable.capacity() as u64 <= 16 * self.options.checkpoint_bytes).then_some(memtable)
    }

    /// Makes the last data file commit durable. Then publishes its tree version to readers, and
    /// releases the journal segments before its recovery point.
    pub(super) fn publish_tree_version(&self, index: &mut Index) -> Result<()> {
        let release = |index: &mut Index| self.release_free_pages(index, Urgency::Immediate);
        if let Some(tree_version) =
            self.retry_with_free_pages(index, Index::sync_commit, release)?
        {
            // Checked again, because the journal is about to drop its copy of these commits.
            self.directory.check_files()?;
            let position = tree_version.recovery_point.position;
            if let Some(replication) = self.journal.replication() {
                replication.set_floor(tree_version.dedup_retention.floor());
            }
            self.update_super_version(|super_version| {
                super_version.tree_version = tree_version;
                if self.write_controller.is_immutable_oversized() {
                    super_version.immutable = None;
                }
            });
            self.journal.release_before(position);
            self.refresh_reserve();
            self.write_controller.finish_checkpoint();
            self.background.wake(BackgroundJob::Checkpoint);
        }
        index.set_merge_policy(if self.reserve.is_short() {
            MergePolicy::MinimizeSpace
        } else {
            MergePolicy::MinimizeWrites
        });
        Ok(())
    }

    /// Replaces the super version with an updated copy. The caller holds the `index` lock.
    pub(super) fn update_super_version(&self, update: impl FnOnce(&mut SuperVersion)) {
        let mut copy = SuperVersion::clone(&self.super_version.read());
        update(&mut copy);
        // The binding makes the previous value drop after the lock is released.
        let _previous = std::mem::replace(&mut *self.super_version.write(), Arc::new(copy));
        self.local_super_versions.clear();
    }
}
