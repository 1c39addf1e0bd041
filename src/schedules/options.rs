//! The specification of a schedule.

use std::fmt;
use std::time::Duration;

use super::timing::Timing;
use crate::error::Result;
use crate::message::Timestamp;

/// When a recurring message is sent. [`set_schedule`](crate::Transaction::set_schedule) stores one.
///
/// ```
/// # use onceward::{Schedule, Timestamp};
/// let schedule = Schedule::cron("0 9 * * MON").time_zone("Europe/Oslo");
/// let next = schedule.find_next_tick("2030-07-01T12:00:00Z".parse()?)?;
/// assert_eq!(next, Some("2030-07-08T07:00:00Z".parse::<Timestamp>()?));
/// # Ok::<(), onceward::BoxError>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Schedule {
    pub(super) recurrence: Recurrence,
    pub(super) time_zone: Option<String>,
    pub(super) start: Option<Timestamp>,
    pub(super) missed_ticks: MissedTicks,
    pub(super) overlap: Overlap,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Recurrence {
    Cron(String),
    Interval(Duration),
}

/// What happens to ticks that are over a minute late, as after downtime or a forward clock jump.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum MissedTicks {
    /// Only the latest tick that is due is sent.
    #[default]
    SendLatest,
    /// All are sent, in order.
    SendAll,
    /// None is sent.
    Skip,
}

/// What happens to a tick while the previous one is still pending, in this engine's inbox or outbox.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Overlap {
    /// It waits for the previous one: the ticks share an ordering key.
    #[default]
    Queue,
    /// It is not sent.
    Skip,
    /// It is sent, and may be handled concurrently.
    Allow,
}

impl Schedule {
    /// Ticks at the times of a cron `expression`: minute, hour, day of month, month and day of week,
    /// optionally preceded by the second. `L` is the last day of the month, and names such as `MON`
    /// and `@daily` are accepted.
    pub fn cron(expression: impl Into<String>) -> Self {
        Self::new(Recurrence::Cron(expression.into()))
    }

    /// Ticks at a fixed `interval` of at least 1 ms, from one interval after the schedule is set.
    pub fn every(interval: Duration) -> Self {
        Self::new(Recurrence::Interval(interval))
    }

    fn new(recurrence: Recurrence) -> Self {
        let (missed_ticks, overlap) = Default::default();
        Self { recurrence, time_zone: None, start: None, missed_ticks, overlap }
    }

    /// Sets the IANA time zone of a cron expression, such as `Europe/Oslo`. The default is UTC.
    pub fn time_zone(self, name: impl Into<String>) -> Self {
        Self { time_zone: Some(name.into()), ..self }
    }

    /// Allows no tick before `time`. An interval is counted from it, and first ticks at it.
    pub fn starting_at(self, time: Timestamp) -> Self {
        Self { start: Some(time), ..self }
    }

    /// Sets the policy for missed ticks. The default is [`MissedTicks::SendLatest`].
    pub fn missed_ticks(self, missed_ticks: MissedTicks) -> Self {
        Self { missed_ticks, ..self }
    }

    /// Sets the policy for overlapping ticks. The default is [`Overlap::Queue`].
    pub fn overlap(self, overlap: Overlap) -> Self {
        Self { overlap, ..self }
    }

    /// Returns the first tick of this schedule if it were set at `time`. Fails with
    /// [`Error::InvalidSchedule`](crate::Error::InvalidSchedule) if it is not valid.
    pub fn find_next_tick(&self, time: Timestamp) -> Result<Option<Timestamp>> {
        Ok(Timing::new(self, time)?.find_next(time))
    }

    pub(super) fn has_same_ticks(&self, other: &Self) -> bool {
        (&self.recurrence, &self.time_zone, self.start)
            == (&other.recurrence, &other.time_zone, other.start)
    }
}

/// Writes the times of the ticks, such as `cron "0 9 * * *" in "Europe/Oslo"` or `every 30s`.
impl fmt::Display for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.recurrence {
            Recurrence::Cron(expression) => write!(f, "cron {expression:?}")?,
            Recurrence::Interval(interval) => write!(f, "every {interval:?}")?,
        }
        if let Some(time_zone) = &self.time_zone {
            write!(f, " in {time_zone:?}")?;
        }
        self.start.map_or(Ok(()), |start| write!(f, " from {start}"))
    }
}
