//! The store's three background jobs, and the thread that runs each.
//!
//! A wake-up is a message in a channel of capacity 1, so one that arrives during a step causes
//! another step. `stall_cleared` is notified after each preallocation or checkpoint step and when a
//! thread exits. No other lock is taken while one of this module's locks is held.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender};
use parking_lot::Mutex;

use super::Store;
use super::shrink::ShrinkStep;
use crate::env::Access;
use crate::error::{Error, Result, catch_panic};
use crate::journal::{Position, SyncMode};

/// The delay before a job runs again while the disk is full, or while shrinking is pending.
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum BackgroundJob {
    /// Allocates journal segments and the disk reserve before commits need them.
    Preallocate,
    /// Checkpoints, compacts deleted and expired rows, and shrinks the data file.
    Checkpoint,
    /// Writes the journal groups that tickets wait for. Without threads, it also replicates them.
    Flush,
}

impl BackgroundJob {
    pub(crate) const ALL: [Self; 3] = [Self::Preallocate, Self::Checkpoint, Self::Flush];

    fn thread_name(self) -> &'static str {
        match self {
            Self::Preallocate => "onceward-segments",
            Self::Checkpoint => "onceward-checkpoint",
            Self::Flush => "onceward-flush",
        }
    }
}

#[derive(Default)]
pub(super) struct BackgroundThreads {
    /// For `Preallocate` and `Checkpoint`. The journal wakes the flusher itself.
    jobs: [JobState; 2],
    /// The journal position up to which a non-blocking commit needs segments.
    requested_segments_end: AtomicU64,
    is_shrink_pending: AtomicBool,
    is_shut_down: AtomicBool,
    threads: Mutex<Vec<JoinHandle<()>>>,
}

struct JobState {
    wakeup_sender: Sender<()>,
    wakeup_receiver: Receiver<()>,
    /// The error of the last step, if it failed.
    last_error: Mutex<Option<Error>>,
}

impl Default for JobState {
    fn default() -> Self {
        let (wakeup_sender, wakeup_receiver) = crossbeam_channel::bounded(1);
        Self { wakeup_sender, wakeup_receiver, last_error: Mutex::default() }
    }
}

impl BackgroundThreads {
    pub(super) fn wake(&self, job: BackgroundJob) {
        let _ = self.jobs[job as usize].wakeup_sender.try_send(());
    }

    /// A message to the returned sender has the effect of [`wake`](Self::wake).
    pub(super) fn get_wakeup_sender(&self, job: BackgroundJob) -> Sender<()> {
        self.jobs[job as usize].wakeup_sender.clone()
    }

    /// Wakes `job`, and returns the error of its last step if that failed.
    pub(super) fn wake_and_check(&self, job: BackgroundJob) -> Result<()> {
        self.wake(job);
        self.jobs[job as usize].last_error.lock().clone().map_or(Ok(()), Err)
    }

    pub(super) fn request_segments(&self, end: Position) -> Result<()> {
        self.requested_segments_end.fetch_max(end, Ordering::Relaxed);
        self.wake_and_check(BackgroundJob::Preallocate)
    }

    pub(super) fn set_shrink_step(&self, step: ShrinkStep) {
        self.is_shrink_pending.store(step != ShrinkStep::Settled, Ordering::Relaxed);
    }

    pub(super) fn is_shut_down(&self) -> bool {
        self.is_shut_down.load(Ordering::SeqCst)
    }

    /// Stops and joins the threads. The journal must have been drained, which stops the flusher.
    pub(super) fn shut_down(&self) {
        self.is_shut_down.store(true, Ordering::SeqCst);
        self.wake(BackgroundJob::Preallocate);
        self.wake(BackgroundJob::Checkpoint);
        let handles = std::mem::take(&mut *self.threads.lock());
        for handle in handles {
            // A waker can drop the last engine handle, which closes the store on one of these
            // threads. A thread must not join itself.
            if handle.thread().id() != thread::current().id() {
                let _ = handle.join();
            }
        }
    }
}

impl Store {
    pub(super) fn start_threads(self: &Arc<Self>) -> Result<()> {
        for job in BackgroundJob::ALL {
            let store = self.clone();
            let handle = thread::Builder::new()
                .name(job.thread_name().to_owned())
                .spawn(move || {
                    if let Err(panic) = catch_panic(|| store.run_job(job)) {
                        store.journal.fail(Error::Panicked(panic));
                    }
                    store.stall_cleared.notify_all();
                })
                .map_err(Error::io("start a thread for", self.dir()))?;
            self.background.threads.lock().push(handle);
        }
        if self.journal.replication().is_some() {
            let journal = self.journal.clone();
            // It is not joined, because a request may hang. It touches no file.
            thread::Builder::new()
                .name("onceward-replicate".to_owned())
                .spawn(move || journal.replication().map(|it| it.run_shipper(&journal)))
                .map_err(Error::io("start a thread for", self.dir()))?;
        }
        Ok(())
    }

    fn run_job(&self, job: BackgroundJob) {
        let Some(state) = self.background.jobs.get(job as usize) else {
            return self.journal.run_flusher();
        };
        while !self.background.is_shut_down() && self.check_health().is_ok() {
            if self.run_job_step(job) {
                continue;
            }
            let must_poll = state.last_error.lock().is_some()
                || job == BackgroundJob::Checkpoint
                    && self.background.is_shrink_pending.load(Ordering::Relaxed);
            let timeout = if must_poll { RETRY_INTERVAL } else { Duration::MAX };
            let _ = state.wakeup_receiver.recv_timeout(timeout);
        }
    }

    /// Runs one step of `job`. Returns `true` if it made progress.
    pub(crate) fn run_job_step(&self, job: BackgroundJob) -> bool {
        let result = match job {
            _ if self.access == Access::Read => return false,
            BackgroundJob::Preallocate => self.run_preallocation_step(),
            BackgroundJob::Checkpoint => match self.serve_space_request() {
                Ok(false) => self.run_checkpoint_step(),
                result => result,
            },
            BackgroundJob::Flush => {
                let seqno = self.applied_seqno();
                return self.journal.synced_seqno() < seqno
                    && self.journal.wait_synced(seqno, SyncMode::Flusher).is_ok()
                    || self.check_health().is_ok()
                        && self
                            .journal
                            .replication()
                            .is_some_and(|it| it.step_shipper(&self.journal));
            }
        };
        let last_error = &self.background.jobs[job as usize].last_error;
        let previous_error = std::mem::replace(&mut *last_error.lock(), result.clone().err());
        if let (None, Err(error)) = (previous_error, &result) {
            tracing::warn!(store = ?self.dir(), ?job, %error, "background work failed");
        }
        self.stall_cleared.notify_all();
        result.unwrap_or(false)
    }

    fn run_preallocation_step(&self) -> Result<bool> {
        self.check_health()?;
        let requested_end = self.background.requested_segments_end.swap(0, Ordering::Relaxed);
        if !self.journal.is_allocated_to(requested_end) {
            return self.extend_for_commit(requested_end).map(|()| true);
        }
        if self.is_replenishment_due() {
            return self.replenish_reserve(0).map(|()| true);
        }
        let position = self.journal.recovery_point().position;
        match self.journal.preallocation_target(position) {
            // On a nearly full volume, a segment is allocated only when a commit needs it.
            Some(end) if self.has_space_to_preallocate(end - position)? => {
                self.journal.extend(end).map(|()| true).or_else(|error| {
                    // The reported free space does not reflect a quota.
                    error.ignore_disk_full().map(|()| false)
                })
            }
            _ => Ok(false),
        }
    }

    fn has_space_to_preallocate(&self, bytes: u64) -> Result<bool> {
        Ok(!self.reserve.is_short()
            && (self.journal.segments().has_recyclable()
                || self.directory.available_bytes()? >= 2 * bytes))
    }
}
