//! Waiting until a commit is *durable*: synced and, if the store's mode or the waiter requires it,
//! replicated.

use std::sync::Arc;
use std::task::{Poll, Waker};

use super::replication::{Replication, ReplicationStatus};
use super::{Journal, SeqNo, SyncMode};
use crate::error::{Error, Result};

/// What a transaction's result waits for, in a store that is replicated in the low-latency mode.
/// See [`Transaction::set_durability`](crate::Transaction::set_durability).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Durability {
    /// The commit is synced on this machine. It is lost if the machine is lost within the lag.
    Synced,
    /// The commit is also replicated, as is every earlier one.
    Replicated,
}

/// What a waiter does once the replication lag has reached the timeout.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum OnOutage {
    Fail,
    /// For the engine's own work, which would not resume after an error.
    Wait,
}

/// A commit to wait for.
#[derive(Clone, Copy)]
pub(crate) struct Barrier {
    pub(crate) seqno: SeqNo,
    /// The synchronous mode raises this to `Replicated`, and a store with no replica ignores it.
    pub(crate) durability: Durability,
    pub(crate) on_outage: OnOutage,
}

impl Barrier {
    /// A barrier for a caller, who gets an error during an outage.
    #[inline]
    pub(crate) fn for_caller(seqno: SeqNo, durability: Durability) -> Self {
        Self { seqno, durability, on_outage: OnOutage::Fail }
    }

    /// A barrier for the engine's own work, which outlasts an outage.
    #[inline]
    pub(crate) fn for_task(seqno: SeqNo, durability: Durability) -> Self {
        Self { seqno, durability, on_outage: OnOutage::Wait }
    }
}

impl Journal {
    /// Returns the replication that `durability` must wait for, if any.
    #[inline]
    fn find_required_replication(&self, durability: Durability) -> Option<&Replication> {
        self.replication().filter(|it| durability == Durability::Replicated || it.is_synchronous())
    }

    /// Returns the last commit that has `durability`.
    #[inline]
    pub(crate) fn get_watermark(&self, durability: Durability) -> SeqNo {
        self.find_required_replication(durability)
            .map_or_else(|| self.synced_seqno(), Replication::replicated_seqno)
    }

    #[inline]
    pub(crate) fn durable_seqno(&self) -> SeqNo {
        self.get_watermark(Durability::Synced)
    }

    /// Blocks until the barrier's commit is durable.
    #[inline]
    pub(crate) fn wait_at(&self, barrier: Barrier, sync_mode: SyncMode) -> Result<()> {
        self.wait_synced(barrier.seqno, sync_mode)?;
        self.find_required_replication(barrier.durability).map_or(Ok(()), |replication| {
            replication.wait(self, barrier).map_err(|cause| Error::OutcomeUnknown(Arc::new(cause)))
        })
    }

    /// Blocks until `seqno` is durable, or replication has timed out.
    pub(crate) fn wait(&self, seqno: SeqNo, sync_mode: SyncMode) -> Result<()> {
        self.wait_at(Barrier::for_caller(seqno, Durability::Synced), sync_mode)
    }

    /// The non-blocking form of [`wait_at`](Self::wait_at). `waker` is called only when the result
    /// is known or the journal has failed.
    #[inline]
    pub(crate) fn poll_at(&self, barrier: Barrier, waker: Option<&Waker>) -> Poll<Result<()>> {
        match self.find_required_replication(barrier.durability) {
            None => self.poll_synced(barrier.seqno, waker),
            Some(replication) => self.poll_replicated(replication, barrier, waker),
        }
    }

    fn poll_replicated(
        &self,
        replication: &Replication,
        barrier: Barrier,
        waker: Option<&Waker>,
    ) -> Poll<Result<()>> {
        let Err(cause) = std::task::ready!(replication.poll(self, barrier, waker)) else {
            return Poll::Ready(Ok(()));
        };
        // A commit that the journal never wrote is known not to have happened.
        if self.failure().is_some() {
            std::task::ready!(self.poll_synced(barrier.seqno, waker))?;
        }
        Poll::Ready(Err(Error::OutcomeUnknown(Arc::new(cause))))
    }

    /// Polls until `seqno` is durable, however long replication takes.
    pub(crate) fn poll(&self, seqno: SeqNo, waker: &Waker) -> Poll<Result<()>> {
        self.poll_at(Barrier::for_task(seqno, Durability::Synced), Some(waker))
    }

    /// The async form of [`wait_at`](Self::wait_at).
    pub(crate) async fn await_at(&self, barrier: Barrier) -> Result<()> {
        std::future::poll_fn(|context| self.poll_at(barrier, Some(context.waker()))).await
    }

    /// Returns `true` if `seqno` is durable, or never will be.
    pub(crate) fn is_outcome_known(&self, seqno: SeqNo) -> bool {
        self.poll_at(Barrier::for_task(seqno, Durability::Synced), None).is_ready()
    }

    pub(crate) fn get_replication_status(&self) -> Option<ReplicationStatus> {
        Some(self.replication()?.get_status(self.synced_seqno()))
    }
}
