//! Where background work runs: a thread pool, tasks on top of it, and the timer thread.
//!
//! All background work is a job, so without threads a caller can run it one [step](Runtime::step)
//! at a time. Nothing here knows about messages.

mod errors;
mod pool;
mod shutdown;
mod spawn;
mod task;
mod thread_quota;

use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Waker};
use std::time::{Duration, Instant};

use event_listener::{EventListener, Listener};

pub use errors::{Action, Incident};
pub(crate) use errors::{ErrorCallback, ErrorReporter, Severity};
pub(crate) use pool::{Job, Pool, is_pool_thread};
pub use spawn::{BoxFuture, Spawn};
pub(crate) use spawn::{Spawner, await_callback, yield_now};
pub(crate) use task::Task;
pub(crate) use thread_quota::{
    MAX_STUCK_CALLS_PER_MESSAGE, THREAD_RETRY_INTERVAL, ThreadPermit, ThreadQuota,
};

use crate::env::{Clock, Driver, Env};
use crate::error::{Error, Result, catch_panic};
use crate::message::MessageId;
use crate::store::{BackgroundJob, Store};
use crate::timers::{Now, TimerDriver};

/// How long a task backs off after one of its commits has failed, so that it does not spin.
pub(crate) const ERROR_BACKOFF: Duration = Duration::from_secs(1);
/// How long it backs off after a write stall has refused a commit that may not block.
const BUSY_BACKOFF: Duration = Duration::from_millis(1);

type TickCallback = Box<dyn Fn() + Send + Sync>;

pub(crate) struct Runtime {
    store: Arc<Store>,
    clock: Arc<dyn Clock>,
    pub(crate) driver: Driver,
    pub(crate) pool: Arc<Pool>,
    pub(crate) spawner: Spawner,
    pub(crate) timers: Arc<TimerDriver>,
    pub(crate) errors: Arc<ErrorReporter>,
    pub(crate) shutdown: shutdown::Shutdown,
    pub(crate) thread_budget: thread_quota::ThreadBudget,
    /// Set by [`start`](Self::start): the monotonic time of that call, and its `on_tick`.
    started: OnceLock<(Duration, TickCallback)>,
}

impl Runtime {
    /// No job runs before [`start`](Self::start). A job that panics stops `store`.
    pub(crate) fn new(
        env: &Env,
        store: &Arc<Store>,
        window: Duration,
        on_error: Vec<ErrorCallback>,
        spawner: Spawner,
    ) -> Arc<Self> {
        let pool = Pool::new(env.driver, store.journal().clone());
        let timers = TimerDriver::new(env.clock.clone(), window);
        Arc::new(Self {
            store: store.clone(),
            clock: env.clock.clone(),
            driver: env.driver,
            errors: ErrorReporter::new(store, &env.clock, &pool, &timers, on_error),
            pool,
            spawner,
            timers,
            shutdown: Default::default(),
            thread_budget: Default::default(),
            started: OnceLock::new(),
        })
    }

    pub(crate) fn create_task(
        &self,
        run: impl Fn(&Arc<Task>) + Send + Sync + 'static,
    ) -> Arc<Task> {
        Task::new(&self.pool, &self.timers, run)
    }

    /// If `task` cannot be started, it is dropped.
    pub(crate) fn spawn_future(&self, task: BoxFuture) {
        self.spawner.spawn(&self.pool, task);
    }

    /// Starts running jobs and timers. The timer thread calls `on_tick` at least once a second.
    pub(crate) fn start(
        self: &Arc<Self>,
        on_tick: impl Fn() + Send + Sync + 'static,
    ) -> Result<()> {
        self.started.get_or_init(|| (self.clock.elapsed(), Box::new(on_tick)));
        self.pool.start();
        if self.driver == Driver::Steps {
            return Ok(());
        }
        let runtime = Arc::downgrade(self);
        let tick = move || {
            if let Some(runtime) = runtime.upgrade()
                && let Err(panic) = catch_panic(|| runtime.tick())
            {
                runtime.store.journal().fail(Error::Panicked(panic));
            }
        };
        self.timers.start(tick).map_err(Error::io("start a thread for", self.store.dir()))
    }

    pub(crate) fn stop(&self) {
        self.pool.stop();
        self.timers.stop();
    }

    /// Returns the monotonic time at which background work started.
    pub(crate) fn started_at(&self) -> Option<Duration> {
        self.started.get().map(|&(time, _)| time)
    }

    /// Reads both clocks.
    pub(crate) fn now(&self) -> Now {
        self.timers.now()
    }

    /// Fails if no transaction may begin.
    #[inline]
    pub(crate) fn check_open(&self) -> Result<()> {
        if self.shutdown.is_closed() { Err(Error::Closed) } else { Ok(()) }
    }

    /// Fails if no message may be dequeued.
    pub(crate) fn check_running(&self) -> Result<()> {
        self.store.check_health()?;
        if self.shutdown.has_begun() { Err(Error::Closed) } else { Ok(()) }
    }

    /// Makes `task` back off for `delay` from now.
    pub(crate) fn back_off(&self, task: &Task, delay: Duration) {
        task.back_off_until(self.clock.elapsed() + delay);
    }

    /// Makes `task` back off after a commit for `queue` has failed, and reports `error` unless the
    /// engine has stopped.
    pub(crate) fn back_off_after_error(
        &self,
        task: &Task,
        queue: &Arc<str>,
        id: Option<&MessageId>,
        error: &Error,
    ) {
        if matches!(error, Error::Busy) {
            return self.back_off(task, BUSY_BACKOFF);
        }
        self.back_off(task, ERROR_BACKOFF);
        if self.check_running().is_ok() {
            self.errors.warn(queue, Action::Commit, id, &error.to_string());
        }
    }

    /// One iteration of the timer thread. Returns `true` if a timer fired.
    fn tick(&self) -> bool {
        // `on_tick` sets its timers again until their jobs have run, so the jobs must be able to.
        if let Some((_, on_tick)) = self.started.get()
            && self.pool.is_running()
            && self.store.check_health().is_ok()
        {
            on_tick();
        }
        self.pool.ensure_worker();
        self.timers.fire_expired()
    }

    /// Runs one unit of background work on this thread, and returns `true` if there was one.
    /// `choice` selects among those that are ready; 0 selects the oldest.
    pub(crate) fn step(&self, choice: usize) -> bool {
        const KINDS: usize = BackgroundJob::ALL.len() + 2;
        self.check_open().is_ok()
            && (0..KINDS).any(|offset| match (choice % KINDS + offset) % KINDS {
                0 => self.pool.step(choice / KINDS),
                1 => self.tick(),
                index => self.store.run_job_step(BackgroundJob::ALL[index - 2]),
            })
    }

    /// Blocks until `listener` is notified. Fails with [`Error::TimedOut`] at `deadline`, or if the
    /// engine has no threads and runs out of steps.
    pub(crate) fn block_on(
        &self,
        mut listener: EventListener,
        deadline: Option<Instant>,
    ) -> Result<()> {
        let is_notified = match (self.driver, deadline) {
            (Driver::Threads, Some(deadline)) => listener.wait_deadline(deadline).is_some(),
            (Driver::Threads, None) => {
                listener.wait();
                true
            }
            (Driver::Steps, _) => loop {
                let mut context = Context::from_waker(Waker::noop());
                let is_notified = Pin::new(&mut listener).poll(&mut context).is_ready();
                if is_notified || !self.step(0) {
                    break is_notified;
                }
            },
        };
        is_notified.ok_or(Error::TimedOut)
    }

    /// Polls `is_done` at growing intervals until `deadline`. Without threads, it runs the steps.
    pub(crate) fn wait_until(&self, deadline: Option<Instant>, mut is_done: impl FnMut() -> bool) {
        let mut interval = Duration::from_micros(50);
        while !is_done() {
            let remaining =
                deadline.map_or(Duration::MAX, |it| it.saturating_duration_since(Instant::now()));
            match self.driver {
                Driver::Steps if self.step(0) => {}
                Driver::Threads if !remaining.is_zero() => {
                    std::thread::sleep(interval.min(remaining))
                }
                _ => return,
            }
            interval = (interval + interval / 2).min(Duration::from_millis(5));
        }
    }
}

/// Returns `None` if `timeout` is too long to represent, which means no deadline.
pub(crate) fn deadline_after(timeout: Duration) -> Option<Instant> {
    Instant::now().checked_add(timeout)
}
