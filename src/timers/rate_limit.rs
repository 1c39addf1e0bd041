//! A rate limiter that spaces calls evenly.

use std::time::Duration;

use super::Now;
use crate::message::Timestamp;

/// The lateness that can be made up after a timer. Without it, the rate could not exceed one token
/// per tick.
const MAX_CATCH_UP: Duration = Duration::from_millis(4);

/// With a shorter interval than this, one durable reservation covers this long, so that tokens do
/// not cost a sync each. A restart delays the next token by at most this much.
const RESERVATION: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, Debug)]
pub(crate) struct RateLimit {
    interval: Duration,
    /// The monotonic time at which the next token is available.
    next_token_at: Duration,
    /// Tokens before this time are covered by a durable reservation.
    reserved_until: Duration,
}

impl RateLimit {
    pub(crate) fn new(interval: Duration) -> Self {
        Self { interval, next_token_at: Duration::ZERO, reserved_until: Duration::ZERO }
    }

    /// Returns a limit that continues an earlier one, which issued no token after `last_token_at`.
    pub(crate) fn resume(interval: Duration, last_token_at: Timestamp, now: &Now) -> Self {
        // Bounded, in case the wall clock has gone back.
        let delay = (last_token_at + interval).since(now.wall);
        Self {
            next_token_at: now.after(delay.min(interval.saturating_add(RESERVATION))),
            ..Self::new(interval)
        }
    }

    /// Returns how far beyond `now` a new reservation must reach before a token is spent, or `None`
    /// if the last one covers it.
    pub(crate) fn get_required_reservation(&self, now: Duration) -> Option<Duration> {
        let length = if self.interval < RESERVATION { RESERVATION } else { Duration::ZERO };
        (now >= self.reserved_until).then_some(length)
    }

    pub(crate) fn reserve_until(&mut self, time: Duration) {
        self.reserved_until = time;
    }

    /// Returns the time of the next token, or `None` if one is available at `now`.
    pub(crate) fn get_next_token_time(&self, now: Duration) -> Option<Duration> {
        (now < self.next_token_at).then_some(self.next_token_at)
    }

    pub(crate) fn consume_token(&mut self, now: Duration) {
        let is_catching_up = now <= self.next_token_at.saturating_add(MAX_CATCH_UP);
        self.next_token_at =
            if is_catching_up { self.next_token_at } else { now }.saturating_add(self.interval);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    /// Counts the tokens of a caller that takes all available tokens at each of `times`.
    fn count_tokens(interval: Duration, times: impl IntoIterator<Item = Duration>) -> u32 {
        let (mut rate, mut token_count) = (RateLimit::new(interval), 0);
        for now in times {
            while rate.get_next_token_time(now).is_none() {
                rate.consume_token(now);
                token_count += 1;
            }
        }
        token_count
    }

    #[test]
    fn the_first_token_is_immediate_and_the_next_follows_the_interval() {
        let mut rate = RateLimit::new(SECOND);
        assert_eq!(rate.get_next_token_time(9 * SECOND), None);
        rate.consume_token(9 * SECOND);
        assert_eq!(
            rate.get_next_token_time(10 * SECOND - Duration::from_nanos(1)),
            Some(10 * SECOND)
        );
        assert_eq!(rate.get_next_token_time(10 * SECOND), None);
    }

    #[test]
    fn idle_time_accumulates_no_tokens() {
        assert_eq!(count_tokens(SECOND, [SECOND, 1000 * SECOND]), 2);
    }

    #[test]
    fn a_rate_above_one_token_per_tick_is_reached_but_not_exceeded() {
        let ticks = (0..=1000).map(Duration::from_millis);
        assert_eq!(count_tokens(Duration::from_micros(100), ticks), 10_001);
    }

    #[test]
    fn the_maximum_interval_does_not_overflow() {
        assert_eq!(count_tokens(Duration::MAX, [SECOND, Duration::MAX - SECOND]), 1);
    }
}
