//! The synced watermark, the outcome that it implies for each commit, and its waiters.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Poll, Waker};

use super::SeqNo;
use super::sync::{AtomicU64, OnceLock};
use crate::error::{Error, Result, catch_panic};
use crate::util::striped::CacheLineBoundary;

/// How many of the latest wakers are searched for a duplicate.
const DUPLICATE_SEARCH_DEPTH: usize = 8;

thread_local!(static IS_WAKING: Cell<bool> = const { Cell::new(false) });

/// Returns `true` if the current thread is inside a waker that the journal called. Such a thread
/// may hold any lock except the journal's, as a checkpoint's thread does, so it must not close an
/// engine.
pub(crate) fn is_waking() -> bool {
    IS_WAKING.get()
}

/// How far the write of a group that is not synced has progressed.
#[derive(Clone, Copy)]
pub(super) enum WriteStatus {
    NotStarted,
    InFlight,
    /// The write or its sync failed, so the group may or may not be on disk.
    Finished,
}

/// Which commits are synced, and whether any more can become so. Readable without a lock.
#[repr(C)]
pub(super) struct SyncState {
    /// Why the journal stopped.
    failure: OnceLock<Error>,
    _written_per_group: CacheLineBoundary,
    synced_seqno: AtomicU64,
}

impl SyncState {
    pub(super) fn new(synced_seqno: SeqNo) -> Self {
        Self {
            failure: OnceLock::new(),
            _written_per_group: CacheLineBoundary::default(),
            synced_seqno: AtomicU64::new(synced_seqno.0),
        }
    }

    pub(super) fn synced_seqno(&self) -> SeqNo {
        SeqNo(self.synced_seqno.load(Ordering::Acquire))
    }

    pub(super) fn advance_to(&self, seqno: SeqNo) {
        self.synced_seqno.store(seqno.0, Ordering::Release);
    }

    pub(super) fn failure(&self) -> Option<&Error> {
        self.failure.get()
    }

    /// Records `cause`, unless a failure is already recorded.
    pub(super) fn set_failure(&self, cause: Error) {
        let _ = self.failure.set(cause);
    }

    /// Returns the outcome of commit `seqno`, whose group has `status`, if it is known yet.
    pub(super) fn poll_outcome(&self, seqno: SeqNo, status: WriteStatus) -> Poll<Result<()>> {
        match (self.failure(), status) {
            _ if self.synced_seqno() >= seqno => Poll::Ready(Ok(())),
            (Some(cause), WriteStatus::NotStarted) => {
                Poll::Ready(Err(cause.clone().not_committed()))
            }
            (Some(cause), WriteStatus::Finished) => {
                Poll::Ready(Err(Error::OutcomeUnknown(Arc::new(cause.clone()))))
            }
            (Some(_), WriteStatus::InFlight) | (None, _) => Poll::Pending,
        }
    }
}

/// The one-shot event on which threads block until the outcome of their group is known.
#[derive(Default)]
pub(super) struct SyncLatch(OnceLock<()>);

impl SyncLatch {
    pub(super) fn wait(&self) {
        self.0.wait();
    }

    pub(super) fn release(&self) {
        let _ = self.0.set(());
    }
}

/// Wakers, each with the sequence number that its task awaits.
#[derive(Default)]
pub(super) struct WakerList(Vec<(SeqNo, Waker)>);

impl WakerList {
    /// Returns `true` if `waker` was recently added for `seqno`. While the disk stalls, a task that
    /// is woken for other reasons polls repeatedly, and must not grow the list each time.
    pub(super) fn has_recent(&self, seqno: SeqNo, waker: &Waker) -> bool {
        let mut recent = self.0.iter().rev().take(DUPLICATE_SEARCH_DEPTH);
        recent.any(|(other_seqno, other)| *other_seqno == seqno && other.will_wake(waker))
    }

    pub(super) fn push(&mut self, seqno: SeqNo, waker: Waker) {
        self.0.push((seqno, waker));
    }

    /// Removes the wakers of the commits up to `last_seqno`.
    pub(super) fn take_until(&mut self, last_seqno: SeqNo) -> Self {
        Self(self.0.extract_if(.., |(seqno, _)| *seqno <= last_seqno).collect())
    }

    /// Calls every waker. This runs application code on the thread that wrote the group.
    pub(super) fn wake_all(self) {
        for (_, waker) in self.0 {
            let was_waking = IS_WAKING.replace(true);
            // A panic in one waker must not prevent the other wake-ups.
            let _ = catch_panic(|| waker.wake());
            IS_WAKING.set(was_waking);
        }
    }
}
