//! The timer thread, which drives the engine's one timer wheel.
//!
//! The wheel runs on the monotonic clock. When the wall clock jumps, every timer fires and its owner
//! recomputes its deadlines. Firing a timer only queues a job, so no callback can delay the thread.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::Wake;
use std::thread::JoinHandle;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use super::Now;
use super::clock_jump::ClockJumpDetector;
use super::wheel::{TimerId, Wheel};
use crate::env::Clock;

const TICKS_PER_SECOND: u64 = 4000;
const TICK: Duration = Duration::from_micros(1_000_000 / TICKS_PER_SECOND);
const UNSET: u64 = u64::MAX;
/// The maximum time for which a wall-clock jump goes undetected.
const MAX_SLEEP: Duration = Duration::from_secs(1);

pub(crate) struct TimerEntry {
    /// The tick at which the timer fires, or `UNSET`. Written only under the driver's `state` lock.
    due: AtomicU64,
    timer: Mutex<Option<TimerId>>,
    on_fire: Box<dyn Fn() + Send + Sync>,
}

impl TimerEntry {
    pub(crate) fn new(on_fire: impl Fn() + Send + Sync + 'static) -> Arc<Self> {
        Arc::new(Self {
            due: AtomicU64::new(UNSET),
            timer: Mutex::default(),
            on_fire: Box::new(on_fire),
        })
    }
}

pub(crate) struct TimerDriver {
    clock: Arc<dyn Clock>,
    jump_detector: Mutex<ClockJumpDetector>,
    state: Mutex<DriverState>,
    wakeup: Condvar,
    thread: Mutex<Option<JoinHandle<()>>>,
}

struct DriverState {
    wheel: Wheel<Arc<TimerEntry>>,
    /// The tick at which the thread wakes, or 0 if it must not sleep.
    sleeping_until: u64,
    has_jumped: bool,
    is_stopped: bool,
}

fn to_ticks(time: Duration) -> u64 {
    let within_second = u64::from(time.subsec_micros() / TICK.subsec_micros());
    time.as_secs().saturating_mul(TICKS_PER_SECOND).saturating_add(within_second).min(UNSET - 1)
}

fn to_duration(tick: u64) -> Duration {
    Duration::from_secs(tick / TICKS_PER_SECOND) + TICK * (tick % TICKS_PER_SECOND) as u32
}

impl TimerDriver {
    pub(crate) fn new(clock: Arc<dyn Clock>, window: Duration) -> Arc<Self> {
        let jump_detector =
            Mutex::new(ClockJumpDetector::new(window, clock.now(), clock.elapsed()));
        let state = Mutex::new(DriverState {
            wheel: Wheel::new(),
            sleeping_until: 0,
            has_jumped: false,
            is_stopped: false,
        });
        Arc::new(Self {
            clock,
            jump_detector,
            state,
            wakeup: Condvar::new(),
            thread: Mutex::default(),
        })
    }

    /// Reads both clocks, and detects any jump since the last reading.
    pub(crate) fn now(&self) -> Now {
        let mut jump_detector = self.jump_detector.lock();
        // Preemption between the two readings would look like a jump.
        let (wall, monotonic) = loop {
            let (before, wall, monotonic) =
                (self.clock.elapsed(), self.clock.now(), self.clock.elapsed());
            if monotonic.saturating_sub(before) < Duration::from_millis(20) {
                break (wall, monotonic);
            }
        };
        let (now, has_jumped) = jump_detector.observe(wall, monotonic);
        drop(jump_detector);
        if has_jumped {
            self.state.lock().has_jumped = true;
            self.wake_thread();
        }
        now
    }

    /// Schedules `entry` for the monotonic `time`, unless it is already scheduled earlier.
    pub(crate) fn schedule(&self, entry: &Arc<TimerEntry>, time: Duration) {
        // Rounded up, so that the timer never fires early.
        let due = to_ticks(time.saturating_add(TICK - Duration::from_nanos(1)));
        if entry.due.load(Ordering::SeqCst) <= due {
            return;
        }
        let mut state = self.state.lock();
        if state.is_stopped || entry.due.fetch_min(due, Ordering::SeqCst) <= due {
            return;
        }
        let timer = state.wheel.insert(due, entry.clone());
        if let Some(later_timer) = entry.timer.lock().replace(timer) {
            state.wheel.remove(later_timer);
        }
        if due < state.sleeping_until {
            drop(state);
            self.wake_thread();
        }
    }

    fn wake_thread(&self) {
        self.state.lock().sleeping_until = 0;
        self.wakeup.notify_one();
    }

    /// Fires the expired timers. Returns `true` if there were any.
    pub(crate) fn fire_expired(&self) -> bool {
        let now = to_ticks(self.now().monotonic);
        let mut state = self.state.lock();
        let mut entries: Vec<_> = std::iter::from_fn(|| state.wheel.pop(now)).collect();
        if std::mem::take(&mut state.has_jumped) {
            let mut wheel = std::mem::take(&mut state.wheel);
            entries.extend(std::iter::from_fn(|| wheel.pop(u64::MAX)));
        }
        for entry in &entries {
            *entry.timer.lock() = None;
            entry.due.store(UNSET, Ordering::SeqCst);
        }
        drop(state);
        for entry in &entries {
            (entry.on_fire)();
        }
        !entries.is_empty()
    }

    /// Returns a lower bound on the monotonic time at which the next timer fires.
    #[cfg(feature = "testing")]
    pub(crate) fn next_deadline(&self) -> Option<Duration> {
        self.state.lock().wheel.next_due().map(to_duration)
    }

    /// Starts the timer thread, which calls `tick` at least once a second. `tick` must fire the
    /// expired timers.
    pub(crate) fn start(self: &Arc<Self>, tick: impl Fn() + Send + 'static) -> std::io::Result<()> {
        self.clock.register_waker(self.clone().into());
        let driver = self.clone();
        let thread =
            std::thread::Builder::new().name("onceward-timer".to_owned()).spawn(move || {
                loop {
                    driver.state.lock().sleeping_until = UNSET;
                    tick();
                    let mut state = driver.state.lock();
                    if state.is_stopped {
                        return;
                    }
                    if state.sleeping_until != 0 {
                        state.sleeping_until = state.wheel.next_due().unwrap_or(UNSET);
                        let sleep_duration = to_duration(state.sleeping_until)
                            .saturating_sub(driver.clock.elapsed());
                        driver.wakeup.wait_for(&mut state, sleep_duration.min(MAX_SLEEP));
                    }
                }
            })?;
        *self.thread.lock() = Some(thread);
        Ok(())
    }

    pub(crate) fn stop(&self) {
        let mut state = self.state.lock();
        (state.is_stopped, state.wheel) = (true, Wheel::new());
        drop(state);
        self.wake_thread();
        let thread = self.thread.lock().take();
        if let Some(thread) =
            thread.filter(|thread| thread.thread().id() != std::thread::current().id())
        {
            let _ = thread.join();
        }
    }
}

/// A simulated clock wakes the thread when it is advanced.
impl Wake for TimerDriver {
    fn wake(self: Arc<Self>) {
        self.wake_thread();
    }
}
