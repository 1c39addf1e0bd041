//! Waiting for the condition that stalled a commit, by blocking or asynchronously.
//!
//! No lock is held during a wait. A waiter registers with `stall_cleared` before it checks its
//! condition, so it cannot miss a notification.

use std::sync::Arc;

use event_listener::Listener;

use super::commit::CommitError;
use super::disk_space::SpaceRequest;
use super::memtable::IndexKind;
use super::replica::REPLICA_CHECK_INTERVAL;
use super::txn::Reservation;
use super::{BackgroundJob, Store};
use crate::env::Driver;
use crate::error::{Error, Result};
use crate::journal::{Barrier, Durability, Position, SeqNo, SyncMode};

/// Which stalls a commit may block on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum BlockingPolicy {
    Always,
    /// Blocks on another transaction's reservation, but not on disk I/O.
    ReservationsOnly,
    Never,
}

/// The condition that a commit waits for.
pub(crate) enum StallReason {
    /// The memtables must build this index. The committing thread does that under every
    /// `BlockingPolicy`, so `commit` never returns this reason.
    LazyIndex(IndexKind),
    /// An older transaction must release this reservation.
    Reservation(Arc<Reservation>),
    /// The journal must be synced up to this sequence number.
    JournalSync(SeqNo),
    /// The commits up to this sequence number must be replicated.
    Replication(SeqNo),
    /// Journal segments must be allocated up to this position.
    Segments(Position),
    /// A checkpoint must make room for a commit. See `WriteController::must_stall`.
    Checkpoint { large_size: u64 },
    /// The disk reserve must cover this request.
    DiskSpace(SpaceRequest),
}

impl Store {
    /// Blocks until the stall ends, or returns `CommitError::Stalled` if `policy` forbids that.
    pub(super) fn block_on_stall(
        &self,
        reason: StallReason,
        policy: BlockingPolicy,
    ) -> Result<(), CommitError> {
        let result = match (reason, policy) {
            (StallReason::LazyIndex(kind), _) => {
                let (super_version, seqno) = self.load_latest();
                for memtable in super_version.dirty_memtables() {
                    memtable.build_index(kind, seqno);
                }
                Ok(())
            }
            (
                StallReason::Reservation(reservation),
                BlockingPolicy::Always | BlockingPolicy::ReservationsOnly,
            ) => {
                reservation.wait();
                Ok(())
            }
            (StallReason::JournalSync(seqno), BlockingPolicy::Always) => {
                self.journal.wait_synced(seqno, SyncMode::Flusher)
            }
            (StallReason::Replication(seqno), BlockingPolicy::Always) => {
                let barrier = Barrier::for_caller(seqno, Durability::Replicated);
                self.journal.wait_at(barrier, SyncMode::Flusher)
            }
            (StallReason::Segments(end), BlockingPolicy::Always) => self.extend_for_commit(end),
            (StallReason::Checkpoint { large_size }, BlockingPolicy::Always) => {
                self.wait_for_checkpoint(|| !self.write_controller.must_stall(large_size))
            }
            (reason, _) => {
                self.request_background_work(&reason)?;
                return Err(CommitError::Stalled(reason));
            }
        };
        Ok(result.map_err(Error::not_committed)?)
    }

    /// Blocks until a checkpoint makes `is_done` true. Checkpoints on the calling thread if the
    /// checkpoint thread has failed or is not running.
    pub(super) fn wait_for_checkpoint(&self, is_done: impl Fn() -> bool) -> Result<()> {
        loop {
            let listener = self.stall_cleared.listen_blocking();
            self.check_health()?;
            if is_done() {
                return Ok(());
            }
            self.check_replica_available()?;
            let has_failed = self.background.wake_and_check(BackgroundJob::Checkpoint).is_err();
            if has_failed || self.background.is_shut_down() || self.env.driver == Driver::Steps {
                return self.retry_io(|| self.run_checkpoint_step().map(drop));
            }
            // The checkpoint may be waiting for the replica, whose timeout notifies nobody here.
            self.write_controller
                .throttle
                .run_unthrottled(|| listener.wait_timeout(REPLICA_CHECK_INTERVAL));
        }
    }

    /// Wakes the job that ends the stall. Fails if that job's last step failed.
    fn request_background_work(&self, reason: &StallReason) -> Result<()> {
        let result = match reason {
            StallReason::LazyIndex(_)
            | StallReason::Reservation(_)
            | StallReason::JournalSync(_)
            | StallReason::Replication(_) => Ok(()),
            StallReason::Segments(end) => self.background.request_segments(*end),
            StallReason::Checkpoint { .. } => {
                self.background.wake_and_check(BackgroundJob::Checkpoint)
            }
            StallReason::DiskSpace(request) => {
                self.request_space(*request);
                Ok(())
            }
        };
        self.check_health()
            .and(self.check_replica_available())
            .and(result)
            .map_err(Error::not_committed)
    }

    /// Completes when a transaction that stalled with `reason` should run again.
    pub(crate) async fn wait_for_stall(&self, reason: StallReason) {
        let listener = self.stall_cleared.listen_async();
        let is_stalled = match reason {
            StallReason::LazyIndex(_) | StallReason::Reservation(_) => false,
            StallReason::JournalSync(seqno) => {
                // If the sync fails, the next commit attempt returns the error.
                let _ = self.journal.await_at(Barrier::for_caller(seqno, Durability::Synced)).await;
                false
            }
            StallReason::Replication(seqno) => {
                let barrier = Barrier::for_caller(seqno, Durability::Replicated);
                let _ = self.journal.await_at(barrier).await;
                false
            }
            StallReason::Segments(end) => !self.journal.is_allocated_to(end),
            StallReason::Checkpoint { large_size } => self.write_controller.must_stall(large_size),
            StallReason::DiskSpace(request) => {
                !self.is_covered(request) && !self.space_requests.was_rejected(request)
            }
        };
        if is_stalled
            && !self.background.is_shut_down()
            && self.request_background_work(&reason).is_ok()
        {
            listener.await;
        }
    }
}
