//! The engine's interface to wall-clock and monotonic time.

use std::task::Waker;
use std::time::{Duration, Instant};

use crate::message::Timestamp;

pub(crate) trait Clock: Send + Sync {
    /// The wall-clock time, which can jump in either direction.
    fn now(&self) -> Timestamp;

    /// The monotonic time since a fixed origin.
    fn elapsed(&self) -> Duration;

    fn sleep(&self, duration: Duration);

    /// Registers a waker that is called whenever a test changes the time. The real clock ignores
    /// it.
    fn register_waker(&self, _waker: Waker) {}
}

pub(crate) struct OsClock {
    origin: Instant,
}

impl OsClock {
    pub(crate) fn new() -> Self {
        Self { origin: Instant::now() }
    }
}

impl Clock for OsClock {
    fn now(&self) -> Timestamp {
        Timestamp::now()
    }

    fn elapsed(&self) -> Duration {
        self.origin.elapsed()
    }

    fn sleep(&self, duration: Duration) {
        std::thread::sleep(duration);
    }
}
