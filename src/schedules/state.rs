//! Which of a schedule's ticks are sent.
//!
//! A tick can be sent only while it is inside an *open period*, and sending it closes that time for
//! good. So no clock jump repeats a tick. Missed ticks stay open, so a schedule continues when a
//! clock that had jumped forward is corrected.

use std::time::Duration;

use super::options::MissedTicks;
use super::timing::Timing;
use crate::message::Timestamp;

/// A tick that is later than this is missed.
const MAX_LATENESS: Duration = Duration::from_secs(60);
/// Above this count, the oldest open period is closed.
const MAX_OPEN_PERIODS: usize = 4;

/// The times between two others, both excluded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Period {
    pub(super) after: Timestamp,
    pub(super) before: Timestamp,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct TickState {
    /// Sorted and disjoint. The last has no end.
    pub(super) open_periods: Vec<Period>,
    /// `None` if no tick is left.
    pub(super) next_tick: Option<Timestamp>,
    /// `next_tick` is the first open tick after this time.
    pub(super) planned_at: Timestamp,
    pub(super) last_sent_tick: Option<Timestamp>,
}

impl TickState {
    /// Returns a state with no tick before `now`, and none at a time that `previous` has closed.
    pub(super) fn restart(timing: &Timing, now: Timestamp, previous: Option<&Self>) -> Self {
        let mut state = previous.cloned().unwrap_or_else(|| Self {
            open_periods: vec![Period { after: now, before: Timestamp::MAX }],
            next_tick: None,
            planned_at: now,
            last_sent_tick: None,
        });
        state.open_periods.retain(|period| now < period.before);
        for period in &mut state.open_periods {
            period.after = period.after.max(now);
        }
        state.plan_next_tick(timing, now);
        state
    }

    /// Returns the tick to send at `now`, if there is one, and moves on to the next.
    pub(super) fn advance(
        &mut self,
        timing: &Timing,
        missed_ticks: MissedTicks,
        now: Timestamp,
    ) -> Option<Timestamp> {
        let due_tick = self.next_tick.filter(|&tick| tick <= now)?;
        let is_punctual = |tick: &Timestamp| now.since(*tick) <= MAX_LATENESS;
        let tick = match missed_ticks {
            _ if is_punctual(&due_tick) => Some(due_tick),
            MissedTicks::SendAll => Some(due_tick),
            MissedTicks::SendLatest => timing.find_latest(now).max(Some(due_tick)),
            MissedTicks::Skip => timing.find_latest(now).filter(is_punctual),
        };
        let tick = tick.filter(|&tick| self.close_tick(timing, tick));
        self.plan_next_tick(timing, tick.unwrap_or(now));
        tick
    }

    /// Sets `next_tick` to the first open tick after `time`.
    pub(super) fn plan_next_tick(&mut self, timing: &Timing, time: Timestamp) {
        let find_tick = |period: &Period| {
            timing.find_next(time.max(period.after)).filter(|&tick| tick < period.before)
        };
        let mut remaining = self.open_periods.iter().filter(|period| time < period.before);
        (self.next_tick, self.planned_at) = (remaining.find_map(find_tick), time);
    }

    /// Returns `false` if `tick` was closed already.
    fn close_tick(&mut self, timing: &Timing, tick: Timestamp) -> bool {
        let periods = &mut self.open_periods;
        let Some(index) = periods.iter().position(|it| it.after < tick && tick < it.before) else {
            return false;
        };
        let after = std::mem::replace(&mut periods[index].after, tick);
        if timing.find_next(after).is_some_and(|missed| missed < tick) {
            periods.insert(index, Period { after, before: tick });
        }
        periods.drain(..periods.len().saturating_sub(MAX_OPEN_PERIODS));
        true
    }
}
