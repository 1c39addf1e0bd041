//! Detects wall-clock jumps, and excludes recent ones from ages.
//!
//! A forward jump increases every age at once, which would permanently expire deduplication records
//! and end retries. A jump therefore counts towards ages only once it is *confirmed*: when it has
//! persisted for one deduplication window.

use std::sync::Arc;
use std::time::Duration;

use crate::message::Timestamp;

/// A smaller difference between the wall clock and the monotonic clock is treated as drift.
const MIN_JUMP: Duration = Duration::from_millis(250);
/// Above this count, the two oldest jumps are merged.
const MAX_JUMPS: usize = 64;

#[derive(Clone, Copy)]
struct ClockJump {
    /// The wall-clock time just after the jump. Any earlier timestamp was taken before the jump.
    occurred_at: Timestamp,
    size: Duration,
    /// The monotonic time at which the jump is confirmed.
    confirmed_at: Duration,
}

/// A simultaneous reading of the wall clock and the monotonic clock.
#[derive(Clone)]
pub(crate) struct Now {
    pub(crate) wall: Timestamp,
    pub(crate) monotonic: Duration,
    /// Forward jumps that are not yet confirmed, oldest first.
    unconfirmed_jumps: Arc<[ClockJump]>,
}

impl Now {
    /// Returns the time since `timestamp`, excluding the unconfirmed jumps after it.
    pub(crate) fn age_of(&self, timestamp: Timestamp) -> Duration {
        let jumps = self.unconfirmed_jumps.iter().filter(|jump| timestamp < jump.occurred_at);
        jumps.fold(self.wall.since(timestamp), |age, jump| age.saturating_sub(jump.size))
    }

    /// Returns a time such that every timestamp at or before it is at least `age` old.
    pub(crate) fn cutoff(&self, age: Duration) -> Timestamp {
        let subtract_jump = |cutoff, jump: &ClockJump| {
            if cutoff < jump.occurred_at { cutoff - jump.size } else { cutoff }
        };
        self.unconfirmed_jumps.iter().rev().fold(self.wall - age, subtract_jump)
    }

    /// Returns the monotonic time at which `timestamp` will be `age` old.
    pub(crate) fn get_deadline_at_age(&self, timestamp: Timestamp, age: Duration) -> Duration {
        self.to_monotonic(timestamp).saturating_add(age.saturating_sub(self.age_of(timestamp)))
    }

    /// Converts a wall-clock `time` to monotonic time. A past time becomes the current time.
    pub(crate) fn to_monotonic(&self, time: Timestamp) -> Duration {
        self.after(time.since(self.wall))
    }

    /// Returns the wall-clock time at the monotonic `time`, which is not in the past.
    pub(crate) fn to_wall(&self, time: Duration) -> Timestamp {
        self.wall + time.saturating_sub(self.monotonic)
    }

    pub(crate) fn after(&self, delay: Duration) -> Duration {
        self.monotonic.saturating_add(delay)
    }
}

pub(crate) struct ClockJumpDetector {
    window: Duration,
    last: Now,
}

impl ClockJumpDetector {
    pub(crate) fn new(window: Duration, wall: Timestamp, monotonic: Duration) -> Self {
        Self { window, last: Now { wall, monotonic, unconfirmed_jumps: Arc::new([]) } }
    }

    /// Records a reading of both clocks. The flag is `true` if a jump occurred or was confirmed, in
    /// which case existing timers may be wrong.
    pub(crate) fn observe(&mut self, wall: Timestamp, monotonic: Duration) -> (Now, bool) {
        let elapsed = monotonic.saturating_sub(self.last.monotonic);
        let expected = self.last.wall + elapsed;
        let (ahead, mut behind) = (wall.since(expected), expected.since(wall));
        let is_confirmed = |jump: &ClockJump| jump.confirmed_at <= monotonic;
        let has_changed =
            ahead.max(behind) >= MIN_JUMP || self.last.unconfirmed_jumps.iter().any(is_confirmed);
        if has_changed {
            let mut jumps = self.last.unconfirmed_jumps.to_vec();
            jumps.retain(|jump| !is_confirmed(jump));
            if ahead >= MIN_JUMP {
                jumps.push(ClockJump {
                    occurred_at: wall,
                    size: ahead,
                    confirmed_at: monotonic.saturating_add(self.window),
                });
            }
            // A backward jump cancels forward jumps, newest first.
            while let Some(jump) = jumps.last_mut().filter(|_| !behind.is_zero()) {
                let cancelled = behind.min(jump.size);
                (jump.size, jump.occurred_at, behind) =
                    (jump.size - cancelled, jump.occurred_at - cancelled, behind - cancelled);
                jumps.pop_if(|jump| jump.size.is_zero());
            }
            if jumps.len() > MAX_JUMPS {
                let oldest = jumps.remove(0);
                jumps[0].size += oldest.size;
            }
            self.last.unconfirmed_jumps = jumps.into();
        }
        (self.last.wall, self.last.monotonic) = (wall, monotonic);
        (self.last.clone(), has_changed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const START: Timestamp = Timestamp::from_micros(0);
    const MINUTE: Duration = Duration::from_secs(60);
    const HOUR: Duration = Duration::from_secs(3600);
    const WINDOW: Duration = Duration::from_secs(24 * 3600);

    fn make_detector() -> ClockJumpDetector {
        ClockJumpDetector::new(WINDOW, START, Duration::ZERO)
    }

    impl ClockJumpDetector {
        fn advance(&mut self, time: Duration) -> (Now, bool) {
            self.observe(self.last.wall + time, self.last.monotonic + time)
        }

        fn jump_to(&mut self, wall: Timestamp) -> (Now, bool) {
            self.observe(wall, self.last.monotonic)
        }
    }

    #[test]
    fn drift_is_not_a_jump_and_counts_towards_age() {
        let drift = MIN_JUMP - Duration::from_micros(1);
        let (now, has_jumped) = make_detector().observe(START + HOUR + drift, HOUR);
        assert_eq!((now.age_of(START), has_jumped), (HOUR + drift, false));
    }

    #[test]
    fn a_jump_in_either_direction_is_reported_once() {
        for wall in [START + MIN_JUMP, START - MIN_JUMP] {
            let mut detector = make_detector();
            assert_eq!((detector.jump_to(wall).1, detector.advance(MINUTE).1), (true, false));
        }
    }

    #[test]
    fn a_forward_jump_is_excluded_from_ages_for_one_window() {
        let mut detector = make_detector();
        detector.advance(MINUTE);
        let (after_jump, _) = detector.jump_to(START + MINUTE + 100 * HOUR);
        let (now, has_changed) = detector.advance(WINDOW - MINUTE);
        assert_eq!((now.age_of(START), has_changed), (WINDOW, false));
        assert_eq!(now.age_of(after_jump.wall), WINDOW - MINUTE);

        let (now, has_changed) = detector.advance(MINUTE);
        assert_eq!((now.age_of(START), has_changed), (now.wall.since(START), true));
    }

    #[test]
    fn a_backward_jump_cancels_as_much_of_a_forward_jump() {
        for wall in [START, START + HOUR] {
            let mut detector = make_detector();
            detector.jump_to(START + 5 * HOUR);
            detector.jump_to(wall);
            let (now, _) = detector.advance(MINUTE);
            assert_eq!([START, wall].map(|timestamp| now.age_of(timestamp)), [MINUTE; 2]);
        }
    }

    #[test]
    fn deadlines_are_monotonic_and_exclude_unconfirmed_jumps() {
        let mut detector = make_detector();
        detector.advance(MINUTE);
        let (now, _) = detector.jump_to(START + 100 * HOUR);
        assert_eq!(
            [START, now.wall + HOUR].map(|time| now.to_monotonic(time)),
            [MINUTE, MINUTE + HOUR]
        );
        assert_eq!(now.get_deadline_at_age(START, HOUR), HOUR);
        assert_eq!(now.get_deadline_at_age(now.wall + HOUR, HOUR), MINUTE + 2 * HOUR);
        assert_eq!(now.get_deadline_at_age(START, Duration::MAX), Duration::MAX);
    }

    #[test]
    fn ages_are_never_overestimated_for_any_number_of_jumps() {
        let (mut detector, mut readings) = (make_detector(), Vec::new());
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..3 * MAX_JUMPS {
            readings.push(detector.advance(MINUTE * random.u32(1..5)).0);
            let (now, _) = detector.jump_to(detector.last.wall + HOUR * random.u32(1..100));
            let age = MINUTE * random.u32(1..200);
            for reading in &readings {
                let true_age = now.monotonic - reading.monotonic;
                assert!(now.age_of(reading.wall) <= true_age);
                assert!(reading.wall > now.cutoff(age) || true_age >= age);
            }
            assert_eq!(now.age_of(START), now.monotonic);
        }
        assert_eq!(detector.last.unconfirmed_jumps.len(), MAX_JUMPS);
    }
}
