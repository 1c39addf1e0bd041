//! A clock that a test controls.

use std::fmt;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use parking_lot::Mutex;

use crate::env::Clock;
use crate::message::Timestamp;

/// A clock that changes only when it is advanced or set. Clones share the same clock.
///
/// Like a real machine, it has a wall-clock time and a monotonic time that never jumps.
#[derive(Clone)]
pub struct ManualClock(Arc<Mutex<State>>);

struct State {
    now: Timestamp,
    elapsed: Duration,
    wakers: Vec<Waker>,
}

impl ManualClock {
    /// Creates a clock whose wall-clock time is `start`.
    pub fn new(start: Timestamp) -> Self {
        let state = State { now: start, elapsed: Duration::ZERO, wakers: Vec::new() };
        Self(Arc::new(Mutex::new(state)))
    }

    /// The wall-clock time.
    pub fn now(&self) -> Timestamp {
        self.0.lock().now
    }

    /// Advances both the wall-clock time and the monotonic time by `duration`.
    pub fn advance(&self, duration: Duration) {
        self.update(|state| {
            state.now = state.now + duration;
            state.elapsed = state.elapsed.saturating_add(duration);
        });
    }

    /// Sets the wall-clock time, forwards or backwards, as an operator might. The monotonic time
    /// does not change.
    pub fn set(&self, now: Timestamp) {
        self.update(|state| state.now = now);
    }

    pub(super) fn ptr_eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    fn update(&self, change: impl FnOnce(&mut State)) {
        let wakers = {
            let mut state = self.0.lock();
            change(&mut state);
            state.wakers.clone()
        };
        // Outside the lock, because a waker may read the clock.
        for waker in &wakers {
            waker.wake_by_ref();
        }
    }
}

impl Clock for ManualClock {
    fn now(&self) -> Timestamp {
        Self::now(self)
    }

    fn elapsed(&self) -> Duration {
        self.0.lock().elapsed
    }

    fn sleep(&self, duration: Duration) {
        self.advance(duration);
    }

    fn register_waker(&self, waker: Waker) {
        self.0.lock().wakers.push(waker);
    }
}

impl fmt::Debug for ManualClock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ManualClock").field(&self.now()).finish()
    }
}

#[cfg(test)]
mod tests {
    use std::task::Wake;

    use super::*;

    const START: Timestamp = Timestamp::from_micros(0);
    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn advance_and_sleep_change_both_times_of_every_clone() {
        let clock = ManualClock::new(START);
        let clone = clock.clone();
        clock.advance(SECOND);
        clock.sleep(SECOND);
        assert_eq!((clone.now(), clone.elapsed()), (START + 2 * SECOND, 2 * SECOND));
        clock.advance(Duration::MAX);
        assert_eq!((clone.now(), clone.elapsed()), (Timestamp::MAX, Duration::MAX));
    }

    #[test]
    fn set_changes_only_the_wall_clock_time() {
        let clock = ManualClock::new(START);
        clock.set(START - SECOND);
        assert_eq!((clock.now(), clock.elapsed()), (START - SECOND, Duration::ZERO));
    }

    #[test]
    fn each_change_calls_wakers_that_can_read_the_new_time() {
        struct TimeRecorder(ManualClock, Mutex<Vec<Timestamp>>);

        impl Wake for TimeRecorder {
            fn wake(self: Arc<Self>) {
                self.1.lock().push(self.0.now());
            }
        }

        let clock = ManualClock::new(START);
        let recorder = Arc::new(TimeRecorder(clock.clone(), Mutex::default()));
        clock.register_waker(recorder.clone().into());
        clock.advance(SECOND);
        clock.set(START);
        assert_eq!(*recorder.1.lock(), [START + SECOND, START]);
    }
}
