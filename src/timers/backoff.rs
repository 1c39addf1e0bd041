//! Exponential backoff with jitter.

use std::time::Duration;

use crate::error::{Result, require_option};

/// The resolution of a timestamp. With a shorter delay, a retry would be due at the time of its
/// failure.
const MIN_DELAY: Duration = Duration::from_micros(1);

/// A retry delay that doubles with each failure, up to a cap. The default is 1 s, doubling to 64 s.
///
/// Random jitter shortens each delay by up to 25%, so that simultaneous failures are not retried
/// simultaneously.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Backoff {
    first: Duration,
    cap: Duration,
}

impl Backoff {
    /// Creates a backoff that starts at `first` and never exceeds `cap`. A value below one
    /// microsecond counts as one microsecond.
    pub const fn new(first: Duration, cap: Duration) -> Self {
        Self { first, cap }
    }

    /// Returns the delay after the first failure.
    pub const fn first(&self) -> Duration {
        self.first
    }

    /// Returns the maximum delay.
    pub const fn cap(&self) -> Duration {
        self.cap
    }

    /// `owner` is the inbox or destination to name in the error.
    pub(crate) fn validate(&self, owner: &str) -> Result<()> {
        require_option(!self.first.is_zero() && self.first <= self.cap, || {
            let Self { first, cap } = self;
            format!(
                "the `backoff` of {owner:?} starts at {first:?}, expected above zero and at most \
                 its cap, {cap:?}"
            )
        })
    }

    /// Returns the delay after `failure_count` consecutive failures. The jitter comes from
    /// `random`, which must be uniformly distributed.
    pub fn delay(&self, failure_count: u32, random: u64) -> Duration {
        let factor = 2u128.saturating_pow(failure_count.saturating_sub(1));
        let doubled = self.first.max(MIN_DELAY).as_nanos().saturating_mul(factor);
        let unjittered = doubled.min(self.cap.as_nanos());
        // A duration has at most 94 bits of nanoseconds, so a 32-bit fraction cannot overflow.
        let jitter = (unjittered / 4 * u128::from(random >> 32)) >> 32;
        Duration::from_nanos_u128(unjittered - jitter).max(MIN_DELAY)
    }

    /// Like [`delay`](Self::delay), but at least `minimum`. Jitter is added to `minimum` too.
    pub(crate) fn delay_at_least(
        &self,
        minimum: Duration,
        failure_count: u32,
        random: u64,
    ) -> Duration {
        let delay = self.delay(failure_count, random);
        let jitter = self.delay(failure_count, 0) - delay;
        if delay >= minimum { delay } else { minimum.saturating_add(jitter) }
    }
}

impl Default for Backoff {
    fn default() -> Self {
        Self::new(Duration::from_secs(1), Duration::from_secs(64))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_delay_doubles_up_to_the_cap() {
        let delays = [1, 2, 3, 6, 7, 8, 64, 310, u32::MAX]
            .map(|failure_count| Backoff::default().delay(failure_count, 0));
        assert_eq!(delays, [1, 2, 4, 32, 64, 64, 64, 64, 64].map(Duration::from_secs));
    }

    #[test]
    fn jitter_subtracts_up_to_25_percent_even_at_the_cap() {
        let millis =
            |failure_count, random| Backoff::default().delay(failure_count, random).as_millis();
        assert_eq!(millis(1, 1 << 63), 875);
        assert_eq!(millis(1, u64::MAX), 750);
        assert_eq!(millis(u32::MAX, u64::MAX), 48_000);
    }

    #[test]
    fn extreme_settings_keep_the_delay_within_the_cap() {
        let durations = [Duration::ZERO, MIN_DELAY, Duration::from_secs(1), Duration::MAX];
        for backoff in
            durations.iter().flat_map(|&first| durations.map(|cap| Backoff::new(first, cap)))
        {
            for failure_count in [0, 1, 64, 310, u32::MAX] {
                for random in [0, u64::MAX] {
                    let delay = backoff.delay(failure_count, random);
                    assert!((MIN_DELAY..=backoff.cap().max(MIN_DELAY)).contains(&delay));
                }
            }
        }
    }
}
