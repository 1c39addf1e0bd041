//! Threads for jobs that may block, since they run the application's code.
//!
//! A job never waits behind a blocked one: if no thread is idle, another is started. Threads are
//! woken one at a time, each by the last, so a burst of short jobs starts few. Idle ones end.

use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Wake, Waker};
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::env::Driver;
use crate::error::{Error, catch_panic};
use crate::journal::{Barrier, Journal};

pub(crate) type Job = Box<dyn FnOnce() + Send>;

/// Only a guard for the process's limit on memory mappings. Callbacks that run concurrently are
/// bounded by their queue's `ThreadQuota` and every other task holds one thread at most, so engine
/// work such as timeouts finds a thread.
const MAX_THREADS: usize = 12_000;
const IDLE_LIFETIME: Duration = Duration::from_secs(10);

thread_local!(static IS_POOL_THREAD: Cell<bool> = const { Cell::new(false) });

/// Whether the caller is a callback that some engine is running.
pub(crate) fn is_pool_thread() -> bool {
    IS_POOL_THREAD.get()
}

pub(crate) struct Pool {
    driver: Driver,
    pub(super) journal: Arc<Journal>,
    state: Mutex<State>,
    work: Condvar,
}

#[derive(Default)]
struct State {
    phase: Phase,
    jobs: VecDeque<Job>,
    threads: usize,
    /// Whether a thread has been woken or started, and has not yet checked for jobs.
    is_waking_worker: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Phase {
    #[default]
    Waiting,
    Running,
    Stopped,
}

impl Pool {
    pub(super) fn new(driver: Driver, journal: Arc<Journal>) -> Arc<Self> {
        Arc::new(Self { driver, journal, state: Mutex::default(), work: Condvar::new() })
    }

    pub(crate) fn start(self: &Arc<Self>) {
        let mut state = self.state.lock();
        state.phase = Phase::Running;
        self.wake_worker(state);
    }

    pub(crate) fn is_running(&self) -> bool {
        self.state.lock().phase == Phase::Running
    }

    #[cfg(feature = "testing")]
    pub(super) fn is_stopped(&self) -> bool {
        self.state.lock().phase == Phase::Stopped
    }

    pub(crate) fn spawn(self: &Arc<Self>, job: Job) {
        if let Some(state) = self.push(job) {
            self.wake_worker(state);
        }
    }

    /// Adds a job once the commit of `barrier` is durable or lost. Until then it holds no thread.
    pub(crate) fn spawn_when_durable(self: &Arc<Self>, barrier: Barrier, job: Job) {
        struct PendingJob(Arc<Pool>, Mutex<Option<Job>>);

        impl Wake for PendingJob {
            fn wake(self: Arc<Self>) {
                let job = self.1.lock().take();
                if let Some(job) = job {
                    self.0.spawn(job);
                }
            }
        }

        if self.journal.get_watermark(barrier.durability) >= barrier.seqno {
            return self.spawn(job);
        }
        let waker = Waker::from(Arc::new(PendingJob(self.clone(), Mutex::new(Some(job)))));
        if self.journal.poll_at(barrier, Some(&waker)).is_ready() {
            waker.wake();
        }
    }

    /// Adds a job from one that is just ending, whose thread will be free for it.
    pub(crate) fn push_without_wake(&self, job: Job) {
        self.push(job);
    }

    fn push(&self, job: Job) -> Option<MutexGuard<'_, State>> {
        let mut state = self.state.lock();
        if state.phase == Phase::Stopped {
            // Dropping a job can wake a task, which takes the lock.
            drop(state);
            return None;
        }
        state.jobs.push_back(job);
        Some(state)
    }

    fn wake_worker(self: &Arc<Self>, mut state: MutexGuard<'_, State>) {
        if state.jobs.is_empty()
            || state.is_waking_worker
            || state.phase != Phase::Running
            || self.driver == Driver::Steps
        {
            return;
        }
        state.is_waking_worker = self.work.notify_one();
        if state.is_waking_worker || state.threads >= MAX_THREADS {
            return;
        }
        (state.is_waking_worker, state.threads) = (true, state.threads + 1);
        drop(state);
        let pool = self.clone();
        if let Err(error) = std::thread::Builder::new()
            .name("onceward-worker".to_owned())
            .spawn(move || pool.run_worker())
        {
            tracing::warn!(%error, "cannot start a worker thread");
            let mut state = self.state.lock();
            (state.is_waking_worker, state.threads) = (false, state.threads - 1);
        }
    }

    /// Tries again for jobs that found no thread.
    pub(crate) fn ensure_worker(self: &Arc<Self>) {
        self.wake_worker(self.state.lock());
    }

    fn run_worker(self: &Arc<Self>) {
        IS_POOL_THREAD.set(true);
        let mut state = self.state.lock();
        state.is_waking_worker = false;
        while state.phase == Phase::Running {
            if let Some(job) = state.jobs.pop_front() {
                self.wake_worker(state);
                self.run(job);
                state = self.state.lock();
            } else if !self.work.wait_for(&mut state, IDLE_LIFETIME).timed_out() {
                state.is_waking_worker = false;
            } else if state.jobs.is_empty() {
                break;
            }
        }
        state.threads -= 1;
    }

    /// Runs the job that `choice` selects on this thread. Returns `true` if there was one.
    pub(crate) fn step(&self, choice: usize) -> bool {
        let mut state = self.state.lock();
        let index = choice.checked_rem(state.jobs.len()).filter(|_| state.phase == Phase::Running);
        let job = index.and_then(|index| state.jobs.remove(index));
        drop(state);
        job.map(|job| self.run(job)).is_some()
    }

    fn run(&self, job: Job) {
        if let Err(panic) = catch_panic(job) {
            self.journal.fail(Error::Panicked(panic));
        }
    }

    /// Drops the jobs that have not begun. Threads end as their jobs do, and are not waited for.
    pub(super) fn stop(&self) {
        let mut state = self.state.lock();
        state.phase = Phase::Stopped;
        let jobs = std::mem::take(&mut state.jobs);
        drop(state);
        self.work.notify_all();
        drop(jobs);
    }
}
