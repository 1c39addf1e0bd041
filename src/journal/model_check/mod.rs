//! A model check of group commit with loom, which explores the interleavings of a few threads.
//!
//! The real `commit.rs` and `sync_state.rs` are compiled again here, against loom's
//! primitives and a mock disk. Loom fails any schedule that deadlocks. It explores all schedules
//! with up to two preemptions, or up to `LOOM_MAX_PREEMPTIONS` if that is set.

#[path = "../commit.rs"]
#[allow(dead_code, clippy::duplicate_mod)]
mod commit;
mod mock_segments;
mod sync;
#[path = "../sync_state.rs"]
#[allow(clippy::duplicate_mod)]
mod sync_state;

use std::sync::Arc;
use std::task::{Poll, Wake, Waker};

use super::{JournalStats, Position, RecoveryPoint, SeqNo, group};
use crate::error::{Error, Result};
use commit::{AppendError, Journal, SyncMode};
use mock_segments::{SegmentManager, SharedWriteLog};

/// A mock. The real module reads the clock, and decides only how long a leader leaves the mutex
/// unlocked. Loom explores every such duration.
mod commit_delay {
    /// Reports many waiters for every other group, so that the flusher leads those.
    #[derive(Clone, Copy, Default)]
    pub(super) struct CommitDelay {
        has_many_waiters: bool,
    }

    impl CommitDelay {
        pub(super) fn wait_for_records(&self, _: u32, _: &super::sync::AtomicU32) -> Option<u32> {
            None
        }

        pub(super) fn record_sync(&mut self, _: u32, _: std::time::Duration) {
            self.has_many_waiters = !self.has_many_waiters;
        }

        pub(super) fn update_backoff(&mut self, _: Option<u32>, _: u32) {}

        pub(super) fn poll_for_caller(&self, _: &super::sync::AtomicU32) -> Option<bool> {
            None
        }

        pub(super) fn update_poll_backoff(&mut self, _: Option<bool>) {}

        pub(super) fn has_many_waiters(&self) -> bool {
            self.has_many_waiters
        }
    }
}

/// A mock. The model's journal has no replica.
mod replication {
    pub(crate) struct Replication;

    impl Replication {
        pub(super) fn push_group(&self, _: &[u8], _: u32) {}

        pub(super) fn wake_all(&self) {}
    }
}

const SALT: u64 = 7;

/// The behaviour of one thread other than the flusher.
#[derive(Clone, Copy)]
enum Actor {
    /// Commits, and blocks until that is durable.
    Caller,
    /// Commits, and awaits its ticket.
    Task,
    /// Commits and awaits the sync, twice.
    AsyncCaller,
    /// Commits a deferred record, and awaits it.
    Worker,
    /// Commits twice, and awaits only the second ticket.
    Submitter,
    /// Stops the journal, as a failed checkpoint does.
    Fail,
    /// Drains and closes the journal. Without such an actor, that happens after all have finished.
    Close,
    /// Commits, stops the journal, and closes it.
    FailThenClose,
}

use Actor::{AsyncCaller, Caller, Close, Fail, FailThenClose, Submitter, Task, Worker};

#[derive(Clone, Copy)]
struct Scenario {
    actors: &'static [Actor],
    failing_write: Option<u32>,
    max_unsynced_bytes: u64,
}

struct Model {
    journal: Journal,
    log: SharedWriteLog,
}

/// A commit's sequence number, and the result that its committer received.
type CommitOutcome = (SeqNo, Result<()>);

impl Scenario {
    fn new(actors: &'static [Actor]) -> Self {
        Self { actors, failing_write: None, max_unsynced_bytes: u64::MAX }
    }

    fn check(self) {
        let mut builder = loom::model::Builder::new();
        builder.preemption_bound.get_or_insert(2);
        builder.check(move || self.run());
    }

    fn run(self) {
        let log = SharedWriteLog::default();
        let segments = SegmentManager::new(&log, self.failing_write);
        let journal =
            Journal::new(segments, SALT, RecoveryPoint::default(), self.max_unsynced_bytes);
        let model = Arc::new(Model { journal, log });

        let shared = model.clone();
        let flusher = loom::thread::spawn(move || shared.journal.run_flusher());
        let spawn = |&actor: &Actor| {
            let model = model.clone();
            loom::thread::spawn(move || model.run_actor(actor))
        };
        let others: Vec<_> = self.actors[1..].iter().map(spawn).collect();
        let mut outcomes = Vec::from_iter(model.run_actor(self.actors[0]));
        outcomes.extend(others.into_iter().filter_map(|thread| thread.join().unwrap()));
        if !self.actors.iter().any(|actor| matches!(actor, Close | FailThenClose)) {
            model.run_actor(Close);
        }
        flusher.join().unwrap();

        // The journal catches a failed assertion in the mock disk, and records it as a failure.
        let failure = model.journal.failure();
        assert!(!matches!(failure, Some(Error::Panicked(_))), "{failure:?}");
        let log = model.log.lock();
        for (seqno, outcome) in outcomes {
            match outcome {
                Ok(()) => {}
                Err(Error::NotCommitted(_)) => assert!(failure.is_some() && seqno > log.started),
                Err(Error::OutcomeUnknown(_)) => {
                    assert!(log.synced < seqno && seqno <= log.started);
                }
                Err(error) => panic!("{error}"),
            }
        }
    }
}

impl Model {
    fn run_actor(&self, actor: Actor) -> Option<CommitOutcome> {
        let (seqno, outcome) = match actor {
            Caller => {
                let seqno = self.append(SyncMode::Caller)?;
                (seqno, self.journal.wait_synced(seqno, SyncMode::Caller))
            }
            Task => self.await_ticket(self.append(SyncMode::Flusher)?),
            Worker => self.await_ticket(self.append(SyncMode::Deferred)?),
            AsyncCaller => {
                let first = self.await_ticket(self.append(SyncMode::Task)?);
                self.append(SyncMode::Task).map_or(first, |seqno| self.await_ticket(seqno))
            }
            Submitter => {
                self.append(SyncMode::Flusher)?;
                self.await_ticket(self.append(SyncMode::Flusher)?)
            }
            Fail => {
                self.journal.fail(Error::Busy);
                return None;
            }
            FailThenClose => {
                self.append(SyncMode::Flusher);
                self.run_actor(Fail);
                return self.run_actor(Close);
            }
            Close => {
                let drained = self.journal.drain();
                self.journal.close();
                (self.journal.recovery_point().seqno, drained)
            }
        };
        assert!(outcome.is_err() || seqno <= self.log.lock().synced, "acknowledged early");
        Some((seqno, outcome))
    }

    /// Returns `None` if the journal has stopped.
    fn append(&self, sync_mode: SyncMode) -> Option<SeqNo> {
        loop {
            match self.journal.append(b"record", sync_mode, None) {
                Ok(point) => return Some(point.seqno),
                Err(AppendError::UnsyncedLimit(seqno)) => {
                    self.journal.wait_synced(seqno, SyncMode::Flusher).ok()?
                }
                Err(AppendError::Stopped(_)) => return None,
                Err(AppendError::NotAllocated(_)) => {
                    unreachable!("the mock disk has no write limit")
                }
            }
        }
    }

    fn await_ticket(&self, seqno: SeqNo) -> CommitOutcome {
        loop {
            let signal = Arc::new(WakeSignal::default());
            if let Poll::Ready(outcome) =
                self.journal.poll_synced(seqno, Some(&Waker::from(signal.clone())))
            {
                return (seqno, outcome);
            }
            signal.0.wait();
        }
    }
}

#[derive(Default)]
struct WakeSignal(sync::OnceLock<()>);

impl Wake for WakeSignal {
    fn wake(self: Arc<Self>) {
        let _ = self.0.set(());
    }
}

#[test]
fn leadership_passes_between_callers() {
    Scenario::new(&[Caller, Caller, Caller]).check();
}

#[test]
fn ticket_is_flushed_by_any_leader() {
    Scenario::new(&[Caller, Submitter]).check();
}

#[test]
fn deferred_record_is_flushed_without_a_request() {
    for actors in [&[Worker, Worker][..], &[Worker, Caller], &[Worker, Close]] {
        Scenario::new(actors).check();
    }
}

#[test]
fn polling_flusher_misses_no_append_or_stop() {
    for actors in [&[AsyncCaller, Caller][..], &[AsyncCaller, Fail], &[AsyncCaller, Close]] {
        Scenario::new(actors).check();
    }
}

#[test]
fn committers_resume_after_the_unsynced_limit() {
    Scenario { max_unsynced_bytes: 0, ..Scenario::new(&[Caller, Submitter]) }.check();
}

#[test]
fn failed_write_reports_the_correct_outcome_to_each_committer() {
    for write in 0..2 {
        for actors in [&[Caller, Caller][..], &[Caller, Submitter]] {
            Scenario { failing_write: Some(write), ..Scenario::new(actors) }.check();
        }
    }
}

#[test]
fn external_failure_wakes_every_waiter() {
    Scenario::new(&[Caller, Task, Fail]).check();
    Scenario::new(&[Caller, Caller, Fail]).check();
}

#[test]
fn drain_makes_all_appended_records_durable() {
    Scenario::new(&[Caller, Task, Close]).check();
}

#[test]
fn drain_waits_for_the_in_flight_write_after_any_failure() {
    Scenario::new(&[Caller, FailThenClose]).check();
    Scenario::new(&[Task, Fail, Close]).check();
    Scenario { failing_write: Some(0), ..Scenario::new(&[Submitter, Close]) }.check();
}
