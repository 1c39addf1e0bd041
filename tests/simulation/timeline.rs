//! The history of one node's wall clock and configuration, for checks that depend on time.

use std::collections::BTreeMap;
use std::time::Duration;

use onceward::Timestamp;
use onceward::testing::ManualClock;
use serde::{Deserialize, Serialize};

use crate::config::Config;

/// A point on a timeline. Unlike wall-clock times, these are ordered across clock steps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct TimePoint {
    period_index: usize,
    pub time: Timestamp,
}

/// An interval with one configuration and no clock step.
#[derive(Clone, Debug)]
pub struct Period {
    pub start: Timestamp,
    pub end: Timestamp,
    pub config: Config,
    /// For each destination, the shortest retry timeout that the store may hold.
    pub stored_retry_timeouts: BTreeMap<&'static str, Duration>,
    /// Whether the period began with a call of `remove_destination`.
    pub has_removal: bool,
}

impl Period {
    pub fn get_retry_timeout(&self, receiver: &str) -> Duration {
        let stored = self.stored_retry_timeouts.get(receiver).copied();
        stored.unwrap_or_else(|| self.config.get_retry_timeout(receiver))
    }
}

#[derive(Debug)]
pub struct Timeline {
    clock: ManualClock,
    /// Never empty.
    periods: Vec<Period>,
    max_time: Timestamp,
    floor_limit: Timestamp,
}

impl Timeline {
    pub fn new(clock: ManualClock, config: Config) -> Self {
        let (now, stored_retry_timeouts) = (clock.now(), BTreeMap::new());
        let first =
            Period { start: now, end: now, config, stored_retry_timeouts, has_removal: false };
        Self { clock, periods: vec![first], max_time: now, floor_limit: Timestamp::MIN }
    }

    /// Extends the last period to the clock's time, and returns that point.
    pub fn read_clock(&mut self) -> TimePoint {
        let (period_index, time) = (self.periods.len() - 1, self.clock.now());
        let period = &mut self.periods[period_index];
        period.end = time;
        self.max_time = self.max_time.max(time);
        self.floor_limit = self.floor_limit.max(time - period.config.window);
        TimePoint { period_index, time }
    }

    /// Starts a period with the configuration of the previous one, for the caller to change.
    pub fn start_period(&mut self) -> &mut Period {
        let TimePoint { period_index, time } = self.read_clock();
        let previous = self.periods[period_index].clone();
        self.periods.push_mut(Period { start: time, has_removal: false, ..previous })
    }

    pub fn step_clock(&mut self, time: Timestamp) {
        let period = self.start_period();
        (period.start, period.end) = (time, time);
        self.clock.set(time);
    }

    /// Returns the length of the last period, which is at most the age of the process.
    pub fn get_period_length(&mut self) -> Duration {
        let TimePoint { period_index, time } = self.read_clock();
        time.since(self.periods[period_index].start)
    }

    /// Returns the maximum reading of the clock so far.
    pub fn get_max_time(&mut self) -> Timestamp {
        self.read_clock();
        self.max_time
    }

    /// Returns the latest time that has ever been a full window old. Later records must still exist.
    pub fn get_floor_limit(&mut self) -> Timestamp {
        self.read_clock();
        self.floor_limit
    }

    /// Returns the periods in which the clock showed `time`, each with that point.
    pub fn find_periods(&mut self, time: Timestamp) -> impl Iterator<Item = (TimePoint, &Period)> {
        self.read_clock();
        let periods = self.periods.iter().enumerate();
        periods
            .filter(move |(_, period)| (period.start..=period.end).contains(&time))
            .map(move |(period_index, period)| (TimePoint { period_index, time }, period))
    }

    /// Returns the periods from `from` to `to`, truncated at both points.
    pub fn list_periods(&self, from: TimePoint, to: TimePoint) -> Vec<Period> {
        if from > to {
            return Vec::new();
        }
        let mut periods = self.periods[from.period_index..=to.period_index].to_vec();
        periods[0].start = from.time;
        periods[to.period_index - from.period_index].end = to.time;
        periods
    }
}
