//! The options that change from one process of a node to the next, and that the checks depend on.

use std::time::Duration;

use crate::messages::{MAIL, NEXT, RECEIVERS, WINDOW};
use crate::rng::SimRng;

pub const MAX_WINDOW: Duration = Duration::from_secs(90);

#[derive(Clone, Debug)]
pub struct Config {
    pub window: Duration,
    /// The retry limits of both inboxes.
    pub max_attempts: u32,
    pub inbox_retry_timeout: Duration,
    /// The minimum time between two messages of `WORK`. Zero means no rate limit.
    pub rate_interval: Duration,
    /// `max_concurrent_calls` of `PULL`.
    pub max_leases: Option<usize>,
    /// The inboxes and destinations that the builder omits. The process may add them later.
    pub omitted_queues: Vec<&'static str>,
    next_retry_timeout: Option<Duration>,
    mail_retry_timeout: Option<Duration>,
}

impl Config {
    pub fn random(rng: &SimRng) -> Self {
        let window = rng.pick(&[2 * WINDOW / 3, WINDOW, MAX_WINDOW]);
        Self {
            window,
            max_attempts: rng.pick(&[2, 3, 5]),
            inbox_retry_timeout: rng.pick(&[WINDOW / 6, 100 * WINDOW]),
            rate_interval: Duration::from_millis(rng.pick(&[0, 0, 200, 1000])),
            max_leases: rng.pick(&[None, Some(1)]),
            omitted_queues: RECEIVERS.into_iter().filter(|_| rng.should_fail(6)).collect(),
            next_retry_timeout: rng.pick(&[None, Some(window / 2), Some(window - window / 20)]),
            mail_retry_timeout: rng.pick(&[
                None,
                Some(WINDOW / 2),
                Some(4 * WINDOW),
                Some(9 * WINDOW),
            ]),
        }
    }

    /// Returns this configuration with retry timeouts that no delay by isolation can reach.
    pub fn with_long_timeouts(self) -> Self {
        let window = 100 * WINDOW;
        Self {
            window,
            inbox_retry_timeout: window,
            next_retry_timeout: None,
            mail_retry_timeout: None,
            ..self
        }
    }

    /// Returns the argument of `Destination::retry_timeout` for `receiver`, if it is set.
    pub fn get_explicit_retry_timeout(&self, receiver: &str) -> Option<Duration> {
        match receiver {
            NEXT => self.next_retry_timeout,
            MAIL => self.mail_retry_timeout,
            _ => None,
        }
    }

    /// Returns the retry timeout of sends to `receiver`. The default is six sevenths of the window.
    pub fn get_retry_timeout(&self, receiver: &str) -> Duration {
        self.get_explicit_retry_timeout(receiver).unwrap_or(self.window - self.window / 7)
    }
}
