//! Validating a transaction, assigning its sequence number and applying it.
//!
//! These steps run under `commit_lock`, in this order:
//!
//! 1. Check that nothing in the read set has changed.
//! 2. Check that no older reservation covers the write batch.
//! 3. Check that the disk reserve covers the commit's size.
//! 4. Run [`CommitHook::prepare`] on the latest state.
//! 5. Append the record to the journal.
//! 6. Apply the record to the active memtable.
//!
//! Only steps 5 and 6 change stored state, and step 6 cannot fail. No application code runs under
//! the lock, and nothing waits under it: a commit that must wait releases the lock first.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::disk_space::SpaceRequest;
use super::large_commit::LargeCommit;
use super::memtable::WriteBatch;
use super::reserve::CommitClass;
use super::stall::{BlockingPolicy, StallReason};
use super::super_version::{SuperVersion, is_unchanged_since};
use super::txn::{AbortHandle, ConflictTracker, IndexNotReady, Txn};
use super::write_controller::SizeChange;
use super::{BackgroundJob, KeyRange, Store};
use crate::env::Driver;
use crate::error::{Error, Result};
use crate::journal::{AppendError, RecoveryPoint, Replication, SeqNo, SyncMode};
use crate::util::spin::spin_then_lock;

/// After this many revalidations of one transaction, checkpoints wait for the next, so that they
/// cannot overtake it forever.
const MAX_UNLOCKED_REVALIDATIONS: u32 = 2;
/// A record of this length takes longer to apply than the flusher takes to wake.
const MIN_FLUSHED_BYTES: usize = 1 << 20;

/// Callbacks that run under `commit_lock`, for work that must see the latest state and would
/// conflict if it ran earlier.
pub(crate) trait CommitHook {
    /// Runs just before the journal append, and again after each stall.
    fn prepare(&mut self, txn: &mut Txn) -> Result<(), CommitError>;

    /// Runs if `prepare` or the append fails, before the next commit starts.
    fn on_abort(&mut self);

    /// Runs after the transaction is applied as `seqno`, before the next commit starts.
    fn on_commit(&mut self, seqno: SeqNo);
}

impl CommitHook for () {
    fn prepare(&mut self, _: &mut Txn) -> Result<(), CommitError> {
        Ok(())
    }

    fn on_abort(&mut self) {}

    fn on_commit(&mut self, _: SeqNo) {}
}

/// Why a transaction was not committed.
pub(crate) enum CommitError {
    /// The caller should run the transaction again.
    Conflict,
    /// The `BlockingPolicy` forbade waiting. The caller should await [`Store::wait_for_stall`] and
    /// then run the transaction again.
    Stalled(StallReason),
    Failed(Error),
}

impl From<Error> for CommitError {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

impl From<IndexNotReady> for CommitError {
    fn from(IndexNotReady(kind): IndexNotReady) -> Self {
        Self::Stalled(StallReason::LazyIndex(kind))
    }
}

impl From<AppendError> for CommitError {
    fn from(error: AppendError) -> Self {
        match error {
            AppendError::UnsyncedLimit(seqno) => Self::Stalled(StallReason::JournalSync(seqno)),
            AppendError::NotAllocated(end) => Self::Stalled(StallReason::Segments(end)),
            AppendError::Stopped(error) => Self::Failed(error),
        }
    }
}

/// The parameters of one attempt to commit.
#[derive(Clone, Copy)]
struct CommitRequest {
    sync_mode: SyncMode,
    /// `None` if the commit needs no reserved space.
    space_request: Option<SpaceRequest>,
    /// The result of `Store::estimate_large_size`.
    large_size: u64,
}

impl Store {
    /// Returns the retry state to pass to every [`commit`](Self::commit) of one transaction.
    pub(crate) fn track_conflicts<'a>(
        &'a self,
        abort_handle: Option<&'a AbortHandle>,
    ) -> ConflictTracker<'a> {
        ConflictTracker::new(&self.reservations, abort_handle)
    }

    /// Commits `txn` and returns its sequence number, without waiting for it to be durable. After
    /// that, `txn` must not be read.
    pub(crate) fn commit(
        &self,
        txn: &mut Txn,
        conflicts: &mut ConflictTracker<'_>,
        hook: &mut dyn CommitHook,
        sync_mode: SyncMode,
        policy: BlockingPolicy,
    ) -> Result<SeqNo, CommitError> {
        if !self.is_ready_to_commit.load(Ordering::Acquire) {
            self.check_writable()?;
            self.prepare_to_commit().map_err(Error::not_committed)?;
        }
        // Classifying a commit takes one lookup for each change, so it counts as `Growth` until the
        // reserve does not cover it.
        let bytes = txn.staged_bytes().max(1) as u64;
        let mut space_request = Some(SpaceRequest { class: CommitClass::Growth, bytes });
        let large_size = Self::estimate_large_size(txn);
        let mut revalidation_count = 0;
        loop {
            let request = CommitRequest { sync_mode, space_request, large_size };
            match self.try_commit(txn, conflicts, hook, request) {
                Ok(Some((end, size_change))) => {
                    self.schedule_background_work(end, size_change, policy);
                    return Ok(end.seqno);
                }
                Ok(None) if self.revalidate_by_value(txn, revalidation_count)? => {
                    revalidation_count += 1;
                }
                Ok(None) | Err(CommitError::Conflict) => {
                    if let Some(reservation) = conflicts.record_conflict(txn) {
                        self.block_on_stall(StallReason::Reservation(reservation), policy)?;
                    }
                    return Err(CommitError::Conflict);
                }
                Err(CommitError::Stalled(StallReason::DiskSpace(_))) => {
                    space_request = self.admit_commit(txn, bytes, policy)?;
                }
                Err(CommitError::Stalled(reason)) => {
                    if matches!(reason, StallReason::Reservation(_)) {
                        conflicts.record_wait(txn);
                    }
                    self.block_on_stall(reason, policy)?;
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Returns the end of the commit in the journal, and its effect on the write controller.
    /// Returns `None` if the memtables no longer hold every commit after the snapshot of `txn`.
    fn try_commit(
        &self,
        txn: &mut Txn,
        conflicts: &ConflictTracker<'_>,
        hook: &mut dyn CommitHook,
        CommitRequest { sync_mode, space_request, large_size }: CommitRequest,
    ) -> Result<Option<(RecoveryPoint, SizeChange)>, CommitError> {
        let check_capacity = || {
            (!self.write_controller.must_stall(large_size))
                .ok_or(CommitError::Stalled(StallReason::Checkpoint { large_size }))
        };
        check_capacity()?;
        if let Some(seqno) = self.journal.replication().and_then(Replication::find_stall) {
            return Err(CommitError::Stalled(StallReason::Replication(seqno)));
        }
        // Merged before locking, so that the time under the lock does not grow with the scan count.
        KeyRange::merge(&mut txn.read_set().ranges);
        // Declared before the lock's guard, so that it is dropped after it.
        let mut large_commit: Option<LargeCommit> =
            (large_size > 0).then(|| self.prepare_large_commit(txn, large_size)).transpose()?;
        let active = spin_then_lock(|| self.commit_lock.try_lock(), || self.commit_lock.lock());
        if large_commit.is_some() {
            check_capacity()?;
        }
        let (read_seqno, applied_seqno) = (txn.seqno(), self.applied_seqno());
        if !Arc::ptr_eq(&txn.super_version()?.active, &active) {
            let (super_version, _) = self.load_latest();
            match is_unchanged(&super_version, txn)? {
                Some(true) => txn.advance_snapshot(Some(super_version), applied_seqno),
                Some(false) => return Err(CommitError::Conflict),
                None => return Ok(None),
            }
        } else if read_seqno < applied_seqno {
            if txn.read_set().is_changed_in(&active.read(), read_seqno) {
                return Err(CommitError::Conflict);
            }
            txn.advance_snapshot(None, applied_seqno);
        }
        if let Some(reservation) = conflicts.find_blocker(txn)? {
            return Err(CommitError::Stalled(StallReason::Reservation(reservation)));
        }
        if let Some(request) = space_request.filter(|&request| !self.is_covered(request)) {
            return Err(CommitError::Stalled(StallReason::DiskSpace(request)));
        }

        let (savepoint, range_count) = (txn.savepoint(), txn.read_set().ranges.len());
        let append_result = hook.prepare(txn).and_then(|()| {
            let record = txn.write_batch().map_or(&[][..], WriteBatch::as_record);
            Ok(match &mut large_commit {
                // The flusher writes the record while this thread applies it.
                Some(LargeCommit { group_buffer, .. }) if record.len() >= MIN_FLUSHED_BYTES => {
                    self.journal.append(record, SyncMode::Flusher, Some(group_buffer))?
                }
                _ => self.journal.append(record, sync_mode, None)?,
            })
        });
        let end = match append_result {
            Ok(end) => end,
            Err(error) => {
                txn.roll_back(savepoint);
                txn.read_set().ranges.truncate(range_count);
                hook.on_abort();
                return Err(error);
            }
        };

        let mut memtable = active.write();
        if let Some(LargeCommit { memory, .. }) = &mut large_commit {
            memtable.apply_large(txn.write_batch_mut(), memory);
        } else if let Some(batch) = txn.write_batch() {
            memtable.apply(batch);
        }
        let memtable_size = memtable.effective_size();
        drop(memtable);
        self.applied_seqno.store(end.seqno.0, Ordering::Release);
        hook.on_commit(end.seqno);
        let size_change = self.write_controller.record_commit(memtable_size, end.position);
        if large_commit.is_some() {
            self.record_large_commit(end.seqno, large_size);
            let memtable = Arc::clone(&active);
            drop(active);
            self.finish_large_commit(&memtable, end.seqno);
        }
        Ok(Some((end, size_change)))
    }

    /// Validates a long transaction by reading its read set again, without blocking commits. If no
    /// value differs, `txn` is equivalent to one that started now: its snapshot is advanced, and
    /// the result is `true`.
    fn revalidate_by_value(&self, txn: &mut Txn, revalidation_count: u32) -> Result<bool> {
        let _index_guard = (revalidation_count >= MAX_UNLOCKED_REVALIDATIONS)
            .then(|| self.write_controller.throttle.run_unthrottled(|| self.lock_index()))
            .transpose()
            .map_err(Error::not_committed)?;
        let (super_version, seqno) = self.load_latest();
        let old_view = txn.to_committed_view()?;
        let new_view = Txn::read_only(super_version.clone(), seqno);
        let read_set = txn.read_set().clone();
        if read_set
            .floor_limit
            .is_some_and(|limit| limit <= super_version.tree_version.dedup_retention.floor())
        {
            return Ok(false);
        }
        for (_, key) in read_set.keys() {
            if old_view.get(key)? != new_view.get(key)? {
                return Ok(false);
            }
        }
        for range in read_set.ranges {
            let (mut old_rows, mut new_rows) = (old_view.scan(range.clone()), new_view.scan(range));
            loop {
                match (old_rows.next().transpose()?, new_rows.next().transpose()?) {
                    (None, None) => break,
                    (old_row, new_row) if old_row != new_row => return Ok(false),
                    _ => {}
                }
            }
        }
        txn.advance_snapshot(Some(super_version), seqno);
        Ok(true)
    }

    /// Wakes the jobs that a commit has made due, and delays the caller if a checkpoint is overdue.
    fn schedule_background_work(
        &self,
        end: RecoveryPoint,
        size_change: SizeChange,
        policy: BlockingPolicy,
    ) {
        if self.journal.preallocation_target(end.position).is_some() && !self.reserve.is_short()
            || self.is_replenishment_due()
        {
            self.background.wake(BackgroundJob::Preallocate);
        }
        if self.write_controller.is_checkpoint_due() {
            self.background.wake(BackgroundJob::Checkpoint);
            if policy == BlockingPolicy::Always && self.env.driver == Driver::Threads {
                self.write_controller.delay_write(size_change);
            }
        } else if self.write_controller.crosses_half(size_change) || size_change.is_first() {
            self.background.wake(BackgroundJob::Checkpoint);
        }
    }
}

/// Returns whether the read set of `txn` is unchanged in `latest`, or `None` if the memtables do
/// not reach back to its snapshot. The ranges of the read set must be merged.
pub(super) fn is_unchanged(latest: &SuperVersion, txn: &mut Txn) -> Result<Option<bool>> {
    // The snapshot's own memtable may have left the super version since.
    let (snapshot_memtable, seqno) = (txn.super_version()?.active.clone(), txn.seqno());
    let memtables = latest.memtables().chain([&snapshot_memtable]);
    Ok(is_unchanged_since(memtables, seqno, |it| txn.read_set().is_changed_in(it, seqno)))
}
