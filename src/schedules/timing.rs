//! The times at which a schedule ticks.

use std::time::Duration;

use croner::Cron;
use croner::parser::{CronParser, FixedTimeRule};
use jiff::ZonedDateTime;
use jiff::tz::TimeZone;

use super::options::{Recurrence, Schedule};
use crate::error::{Error, Result};
use crate::message::{Timestamp, limits};

const MIN_INTERVAL: Duration = Duration::from_millis(1);
const MICROS_PER_SECOND: i64 = 1_000_000;

/// A schedule that has been validated and parsed.
pub(super) struct Timing {
    pattern: Pattern,
    /// No tick is earlier.
    start: Timestamp,
}

#[expect(clippy::large_enum_variant, reason = "it is never stored")]
enum Pattern {
    Cron(Cron, TimeZone),
    /// In microseconds. The first tick is at `Timing::start`.
    Interval(u128),
}

impl Timing {
    /// An interval with no start of its own is counted from `set_at`.
    pub(super) fn new(schedule: &Schedule, set_at: Timestamp) -> Result<Self> {
        let (pattern, default_start) = match (&schedule.recurrence, &schedule.time_zone) {
            (Recurrence::Cron(expression), time_zone) => {
                let time_zone = time_zone.as_deref().map_or(Ok(TimeZone::UTC), load_time_zone)?;
                (Pattern::Cron(parse_cron(expression)?, time_zone), Timestamp::MIN)
            }
            (Recurrence::Interval(_), Some(_)) => {
                let problem =
                    "an interval has no `time_zone`; use a cron expression for local times";
                return Err(Error::InvalidSchedule(problem.to_owned()));
            }
            (&Recurrence::Interval(interval), None) if interval < MIN_INTERVAL => {
                let problem = format!("the interval is {interval:?}, expected at least 1 ms");
                return Err(Error::InvalidSchedule(problem));
            }
            (&Recurrence::Interval(interval), None) => {
                (Pattern::Interval(interval.as_micros()), set_at + interval)
            }
        };
        Ok(Self { pattern, start: schedule.start.unwrap_or(default_start) })
    }

    /// Returns the first tick that is later than `time`.
    pub(super) fn find_next(&self, time: Timestamp) -> Option<Timestamp> {
        let tick = match &self.pattern {
            Pattern::Cron(cron, time_zone) => {
                let time = time.max(self.start - Duration::from_micros(1));
                to_timestamp(&cron.find_next_occurrence(&to_zoned(time, time_zone)?, false).ok()?)
            }
            Pattern::Interval(_) if time < self.start => self.start,
            &Pattern::Interval(micros) => {
                self.find_latest(time)? + Duration::from_micros(micros.try_into().ok()?)
            }
        };
        (time < tick && tick < Timestamp::MAX).then_some(tick)
    }

    /// Returns the last tick that is not later than `time`.
    pub(super) fn find_latest(&self, time: Timestamp) -> Option<Timestamp> {
        let tick = match &self.pattern {
            Pattern::Cron(cron, time_zone) => to_timestamp(
                &cron.find_previous_occurrence(&to_zoned(time, time_zone)?, true).ok()?,
            ),
            Pattern::Interval(micros) => {
                time - Duration::from_micros((time.since(self.start).as_micros() % micros) as u64)
            }
        };
        (self.start <= tick && tick <= time).then_some(tick)
    }
}

fn parse_cron(expression: &str) -> Result<Cron> {
    limits::check("cron expression", expression.len(), limits::ID)?;
    // By default `30 1,2 * * *` would tick twice in a repeated hour, and not at all in a skipped one.
    let parser = CronParser::builder().fixed_time_rule(FixedTimeRule::NoWildcard).build();
    parser.parse(expression).map_err(|error| {
        let cause = error.to_string();
        Error::InvalidSchedule(format!(
            "cron expression {expression:?}, expected [second] minute 0-59, hour 0-23, day 1-31, \
             month 1-12 and weekday 0-7: {}",
            cause.escape_debug()
        ))
    })
}

fn load_time_zone(name: &str) -> Result<TimeZone> {
    limits::check("time zone", name.len(), limits::NAME)?;
    TimeZone::get(name).ok().filter(|time_zone| !time_zone.is_unknown()).ok_or_else(|| {
        let problem = format!("time zone {name:?}: expected an IANA name such as \"Europe/Oslo\"");
        Error::InvalidSchedule(problem)
    })
}

/// Rounds down to a second, since a cron expression has no fractions.
fn to_zoned(time: Timestamp, time_zone: &TimeZone) -> Option<ZonedDateTime> {
    let instant = jiff::Timestamp::from_second(time.as_micros().div_euclid(MICROS_PER_SECOND));
    Some(instant.ok()?.to_zoned_datetime(time_zone.clone()))
}

fn to_timestamp(time: &ZonedDateTime) -> Timestamp {
    Timestamp::from_micros(time.timestamp().as_microsecond())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `SendLatest` searches backwards, and must find only ticks that a forward search finds.
    #[test]
    fn both_search_directions_agree_across_daylight_saving_changes() {
        let zones = ["Europe/Oslo", "America/Santiago", "Australia/Lord_Howe", "America/Havana"];
        let expressions =
            ["30 2 * * *", "0 0 * * *", "15,45 1-3 * * *", "20 */5 * * *", "10 * * * SUN"];
        let start: Timestamp = "2030-03-01T00:00:00Z".parse().unwrap();
        for (zone, expression) in zones.iter().flat_map(|&zone| expressions.map(|it| (zone, it))) {
            let timing = Timing::new(&Schedule::cron(expression).time_zone(zone), start).unwrap();
            let mut tick = timing.find_next(start).unwrap();
            while tick < start + Duration::from_hours(24 * 260) {
                let next = timing.find_next(tick).unwrap();
                for time in [tick, tick + next.since(tick) / 2, next - Duration::from_micros(1)] {
                    let found = (timing.find_latest(time), timing.find_next(time));
                    assert_eq!(found, (Some(tick), Some(next)), "{expression} in {zone} at {time}");
                }
                tick = next;
            }
        }
    }
}
