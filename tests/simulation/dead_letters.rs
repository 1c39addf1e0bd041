//! Checking each dead letter's reason against what the workload did and observed.

use onceward::{
    DeadLetter, DeadReason, InboxMessage, MessageId, QueueKind, Result, Table, Timestamp, View,
};

use crate::app::{App, MAX_WAITING_OFFERS, read_job};
use crate::messages::{INBOXES, Kind, MAIL, NEXT};
use crate::timeline::{Period, TimePoint};

/// When each send was staged or last replayed.
pub const SEND_STARTS: Table<MessageId, SendStart> = Table::new("send-starts");

#[derive(Clone, Copy, serde::Serialize, serde::Deserialize)]
pub enum SendStart {
    Staged(TimePoint),
    Replayed(TimePoint),
}

impl App {
    /// Records a violation unless the observations justify `letter.reason`.
    pub fn check_dead_letter(&self, view: &View, letter: &DeadLetter) -> Result<()> {
        let DeadLetter { key, message, reason, .. } = letter;
        let is_justified = match key.kind() {
            QueueKind::Inbox => self.is_inbox_reason_justified(view, letter)?,
            QueueKind::Outbox => {
                self.is_send_reason_justified(view, key.queue(), message, reason, key.died_at())?
            }
            QueueKind::Topic => self.is_offer_reason_justified(letter),
        };
        let mut observations = self.oracle.lock();
        observations.coverage.insert(reason.name());
        observations.require(is_justified, || {
            let (id, attempts, error) = (message.id(), letter.attempts, &letter.last_error);
            format!("wrong dead letter: {id} in {key} is {reason} ({attempts} attempts, {error:?})")
        });
        Ok(())
    }

    fn is_inbox_reason_justified(&self, view: &View, letter: &DeadLetter) -> Result<bool> {
        let (message, died_at) = (&letter.message, letter.key.died_at());
        let job = read_job(view, message)?;
        let mut observations = self.oracle.lock();
        Ok(match letter.reason {
            DeadReason::Rejected(_) => job.is_some_and(|job| job.kind == Kind::Rejected),
            DeadReason::PastExpiry => message.expires_at().is_some_and(|time| time <= died_at),
            DeadReason::RetriesExhausted => {
                let retry_time = died_at.since(letter.first_failed_at.unwrap_or(died_at));
                letter.attempts <= observations.get_failure_count(message.id())
                    && observations.timeline.find_periods(died_at).any(
                        |(_, Period { config, .. })| {
                            letter.attempts >= config.max_attempts
                                || retry_time >= config.inbox_retry_timeout
                        },
                    )
            }
            DeadReason::Poison => {
                observations.crashes.may_be_poison(&(QueueKind::Inbox, message.id().clone()))
            }
            _ => false,
        })
    }

    /// The cause may precede `died_at`, because a send stays pending while its `on_retired` fails.
    pub fn is_send_reason_justified(
        &self,
        view: &View,
        receiver: &str,
        message: &InboxMessage,
        reason: &DeadReason,
        died_at: Timestamp,
    ) -> Result<bool> {
        let Some(start) = view.get(SEND_STARTS, message.id())? else { return Ok(false) };
        let (SendStart::Staged(from) | SendStart::Replayed(from)) = start;
        let periods = {
            let timeline = &mut self.oracle.lock().timeline;
            let to = timeline.find_periods(died_at).last().map(|(point, _)| point);
            to.map(|to| timeline.list_periods(from, to)).unwrap_or_default()
        };
        Ok(match reason {
            DeadReason::Rejected(_) => {
                read_job(view, message)?.is_some_and(|job| job.kind == Kind::Rejected)
            }
            DeadReason::PastExpiry => {
                message.expires_at().is_some_and(|time| periods.iter().any(|it| time <= it.end))
            }
            DeadReason::RetriesExhausted => {
                // A scheduled send gets its `sent_at` when it is due. A local send's may be ahead
                // of the clock, because it is stamped above the floor.
                let uses_sent_at =
                    matches!(start, SendStart::Staged(_)) && !INBOXES.contains(&receiver);
                has_timed_out(
                    &periods,
                    receiver,
                    if uses_sent_at { message.sent_at } else { from.time },
                )
            }
            DeadReason::TooOld => {
                let oracle = if receiver == NEXT { &self.next_oracle } else { &self.oracle };
                receiver != MAIL && message.sent_at <= oracle.lock().timeline.get_floor_limit()
            }
            DeadReason::Poison => {
                self.oracle.lock().crashes.may_be_poison(&(QueueKind::Outbox, message.id().clone()))
            }
            DeadReason::DestinationRemoved => {
                receiver == MAIL && periods.iter().any(|period| period.has_removal)
            }
            DeadReason::NoSource => read_job(view, message)?.is_none(),
            _ => false,
        })
    }

    fn is_offer_reason_justified(&self, letter: &DeadLetter) -> bool {
        let (observations, died_at) = (&mut *self.oracle.lock(), letter.key.died_at());
        let mut offers = observations.offers.iter().skip_while(|it| it.id != *letter.message.id());
        let Some(offer) = offers.next() else { return false };
        match letter.reason {
            DeadReason::NoSubscriber => offer.deadline <= died_at,
            DeadReason::Overflow => {
                let death =
                    observations.timeline.find_periods(died_at).last().map(|(point, _)| point);
                offers.filter(|later| Some(later.staged_at) <= death).count() as u64
                    >= MAX_WAITING_OFFERS
            }
            _ => false,
        }
    }
}

pub fn is_poison_send(letter: &DeadLetter) -> bool {
    letter.key.kind() == QueueKind::Outbox && letter.reason == DeadReason::Poison
}

/// Returns `true` if, in one of `periods`, the retry timeout then in force had passed since `start`.
fn has_timed_out(periods: &[Period], receiver: &str, mut start: Timestamp) -> bool {
    let mut previous_end = None;
    periods.iter().any(|period| {
        // A failed attempt after a backward clock step moves the start of the timeout back.
        if previous_end.replace(period.end).is_some_and(|end| period.start < end) {
            start = start.min(period.start);
        }
        period.end.since(start) >= period.get_retry_timeout(receiver)
    })
}
