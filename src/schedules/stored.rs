//! The stored form of a schedule: the envelope of its ticks, with one more header.
//!
//! ```text
//! header: | flags 1 | missed ticks 1 | overlap 1 | receiver | expression, or seconds and nanoseconds |
//!         | time zone | start 8 | set at 8 | planned at 8 | last sent tick 8 | after 8, before 8 ... |
//! ```
//!
//! The flags, from bit 0: cron, has a time zone, has a start, has sent a tick. The next tick is the
//! envelope's `deliver_at`.

use std::time::Duration;

use super::SCHEDULE_INBOX;
use super::options::{MissedTicks, Overlap, Recurrence, Schedule};
use super::state::{Period, TickState};
use super::timing::Timing;
use crate::error::Result;
use crate::message::{Envelope, Timestamp};
use crate::queue::QueueKind;
use crate::util::encoding::{Decoder, Encoder, flags};

const HEADER_NAME: &str = "onceward-schedule";
/// Each policy at the index that is its stored code.
const MISSED_TICKS: [MissedTicks; 3] =
    [MissedTicks::SendLatest, MissedTicks::SendAll, MissedTicks::Skip];
const OVERLAPS: [Overlap; 3] = [Overlap::Queue, Overlap::Skip, Overlap::Allow];

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct StoredSchedule {
    pub(super) receiver: String,
    /// Its id is the schedule's name.
    pub(super) template: Envelope,
    pub(super) schedule: Schedule,
    /// When the times of its ticks were last changed.
    pub(super) set_at: Timestamp,
    pub(super) state: TickState,
}

impl StoredSchedule {
    pub(super) fn get_timing(&self) -> Result<Timing> {
        Timing::new(&self.schedule, self.set_at)
    }

    pub(super) fn encode(&self) -> Envelope {
        let Schedule { recurrence, time_zone, start, missed_ticks, overlap } = &self.schedule;
        let TickState { open_periods, next_tick, planned_at, last_sent_tick } = &self.state;
        let is_cron = matches!(recurrence, Recurrence::Cron(_));
        let present = [is_cron, time_zone.is_some(), start.is_some(), last_sent_tick.is_some()];
        let mut out = vec![flags(present), *missed_ticks as u8, *overlap as u8];
        out.put_field(self.receiver.as_bytes());
        match recurrence {
            Recurrence::Cron(expression) => out.put_field(expression.as_bytes()),
            Recurrence::Interval(interval) => {
                out.put_varint(interval.as_secs());
                out.put_varint(interval.subsec_nanos().into());
            }
        }
        if let Some(time_zone) = time_zone {
            out.put_field(time_zone.as_bytes());
        }
        let times = [*start, Some(self.set_at), Some(*planned_at), *last_sent_tick];
        let bounds = open_periods.iter().flat_map(|period| [period.after, period.before]);
        for time in times.into_iter().flatten().chain(bounds) {
            out.put_time(time);
        }
        self.template.clone().with_header(HEADER_NAME, out).with_deliver_at(*next_tick)
    }

    pub(super) fn decode(envelope: &Envelope) -> Result<Self> {
        Self::try_decode(envelope.clone()).ok_or_else(|| {
            let name = QueueKind::Inbox.name_entry(SCHEDULE_INBOX, &envelope.id);
            name.malformed(format_args!("expected a schedule in the header {HEADER_NAME:?}"))
        })
    }

    fn try_decode(mut template: Envelope) -> Option<Self> {
        let (header, next_tick) =
            (template.headers.remove(HEADER_NAME)?, template.deliver_at.take());
        let mut fields = Decoder(&header);
        let [is_cron, has_time_zone, has_start, has_sent] = fields.flags()?;
        let missed_ticks = *MISSED_TICKS.get(usize::from(fields.byte()?))?;
        let overlap = *OVERLAPS.get(usize::from(fields.byte()?))?;
        let receiver = fields.text()?.to_owned();
        let recurrence = if is_cron {
            Recurrence::Cron(fields.text()?.to_owned())
        } else {
            let seconds = Duration::from_secs(fields.varint()?);
            Recurrence::Interval(seconds.checked_add(Duration::from_nanos(fields.varint()?))?)
        };
        let time_zone = fields.optional(has_time_zone, Decoder::text)?.map(str::to_owned);
        let start = fields.optional(has_start, Decoder::time)?;
        let (set_at, planned_at) = (fields.time()?, fields.time()?);
        let last_sent_tick = fields.optional(has_sent, Decoder::time)?;
        let mut open_periods = Vec::new();
        while !fields.is_empty() {
            open_periods.push(Period { after: fields.time()?, before: fields.time()? });
        }
        let schedule = Schedule { recurrence, time_zone, start, missed_ticks, overlap };
        let state = TickState { open_periods, next_tick, planned_at, last_sent_tick };
        Some(Self { receiver, template, schedule, set_at, state })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::golden_tests::{bytes, time};
    use crate::message::MessageId;

    #[test]
    fn each_field_has_its_stored_form() {
        let cron = Schedule::cron("@daily").time_zone("UTC").starting_at(time(1));
        let cron = cron.missed_ticks(MissedTicks::Skip).overlap(Overlap::Skip);
        let interval = Schedule::every(Duration::new(5, 300)).missed_ticks(MissedTicks::SendAll);
        for (schedule, last_sent_tick, header) in [
            (cron, Some(time(4)), "0f 02 01 0172 06406461696c79 03555443 T1 T2 T3 T4 T5 T6"),
            (interval.overlap(Overlap::Allow), None, "00 01 02 0172 05 ac02 T2 T3 T5 T6"),
        ] {
            let (open_periods, next_tick) =
                (vec![Period { after: time(5), before: time(6) }], Some(time(7)));
            let stored = StoredSchedule {
                receiver: "r".to_owned(),
                template: Envelope::new(MessageId::new("name").unwrap(), "payload"),
                schedule,
                set_at: time(2),
                state: TickState { open_periods, next_tick, planned_at: time(3), last_sent_tick },
            };
            let envelope = stored.encode();
            assert_eq!(envelope.header(HEADER_NAME), Some(&bytes(header)[..]));
            assert_eq!(StoredSchedule::decode(&envelope).unwrap(), stored);
        }
    }
}
