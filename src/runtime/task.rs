//! A job that runs whenever it is scheduled, and never concurrently with itself.

use std::sync::atomic::{AtomicU8, AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::task::Wake;
use std::time::Duration;

use super::Pool;
use crate::journal::{Barrier, Durability, SeqNo};
use crate::timers::{TimerDriver, TimerEntry};

/// The task is queued or running.
const BUSY: u8 = 1;
/// The task has been scheduled since its current run began.
const WOKEN: u8 = 2;

type TaskBody = Box<dyn Fn(&Arc<Task>) + Send + Sync>;

pub(crate) struct Task {
    pool: Arc<Pool>,
    timers: Arc<TimerDriver>,
    run: TaskBody,
    state: AtomicU8,
    timer: Arc<TimerEntry>,
    /// The last sequence number that it asked the journal to wake it for.
    awaited: AtomicU64,
    /// The end of its backoff in nanoseconds of monotonic time, or 0.
    backoff_until: AtomicU64,
}

impl Task {
    pub(super) fn new(
        pool: &Arc<Pool>,
        timers: &Arc<TimerDriver>,
        run: impl Fn(&Arc<Self>) + Send + Sync + 'static,
    ) -> Arc<Self> {
        Arc::new_cyclic(|task: &Weak<Self>| {
            let task = task.clone();
            Self {
                pool: pool.clone(),
                timers: timers.clone(),
                run: Box::new(run),
                state: AtomicU8::new(0),
                timer: TimerEntry::new(move || {
                    if let Some(task) = task.upgrade() {
                        task.schedule();
                    }
                }),
                awaited: AtomicU64::new(0),
                backoff_until: AtomicU64::new(0),
            }
        })
    }

    /// Schedules a run for the monotonic `time`, until which the task's owner starts no new work.
    pub(crate) fn back_off_until(&self, time: Duration) {
        self.backoff_until.store(time.as_nanos().try_into().unwrap_or(u64::MAX), Ordering::SeqCst);
        self.schedule_at(time);
    }

    /// Returns the end of the current backoff, if there is one. Calls `now` only if there may be.
    #[inline]
    pub(crate) fn get_backoff(&self, now: impl FnOnce() -> Duration) -> Option<Duration> {
        let nanos = self.backoff_until.load(Ordering::SeqCst);
        if nanos == 0 {
            return None;
        }
        let until = Duration::from_nanos(nanos);
        if now() < until {
            return Some(until);
        }
        // If this fails, a new backoff has begun, and has scheduled its own run.
        let _ = self.backoff_until.compare_exchange(nanos, 0, Ordering::SeqCst, Ordering::SeqCst);
        None
    }

    /// Ensures that a run begins after this call.
    pub(crate) fn schedule(self: &Arc<Self>) {
        if self.state.fetch_or(BUSY | WOKEN, Ordering::SeqCst) & BUSY == 0 {
            let task = self.clone();
            self.pool.spawn(Box::new(|| task.execute()));
        }
    }

    /// Ensures that a run begins by the monotonic `time`. An earlier run satisfies that, so each
    /// run must schedule the deadlines that it still needs.
    pub(crate) fn schedule_at(&self, time: Duration) {
        self.timers.schedule(&self.timer, time);
    }

    /// Ensures that a run begins once `seqno` is durable. Unlike a blocking wait, this holds no
    /// thread. A task must always pass the same `durability`.
    pub(crate) fn schedule_when_durable(self: &Arc<Self>, seqno: SeqNo, durability: Durability) {
        let barrier = Barrier::for_task(seqno, durability);
        if self.awaited.swap(seqno.0, Ordering::SeqCst) != seqno.0
            && self.pool.journal.poll_at(barrier, Some(&self.clone().into())).is_ready()
        {
            self.schedule();
        }
    }

    fn execute(self: Arc<Self>) {
        self.state.swap(BUSY, Ordering::SeqCst);
        (self.run)(&self);
        if self.state.compare_exchange(BUSY, 0, Ordering::SeqCst, Ordering::SeqCst).is_err() {
            self.pool.clone().push_without_wake(Box::new(|| self.execute()));
        }
    }
}

impl Wake for Task {
    fn wake(self: Arc<Self>) {
        self.schedule();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.schedule();
    }
}
