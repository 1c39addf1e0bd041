//! A send's deadlines, and whether and when it is retried.

use std::sync::Arc;
use std::time::Duration;

use super::Report;
use crate::error::Result;
use crate::message::{Answer, DeadReason, Outcome, Timestamp};
use crate::queue::{Entry, EntryMetadata, EntryStatus, Queue, QueueTxn};
use crate::timers::Now;

/// A send that is blocked by its ordering key has no ready key, so it needs a timeout key.
pub(super) fn get_timeout_start(metadata: &EntryMetadata, now: Timestamp) -> Option<Timestamp> {
    (metadata.status == EntryStatus::Ready && metadata.ordering_key.is_some()).then_some(now)
}

/// Makes a scheduled send ready, with the current time as its `sent_at`. A replayed send keeps its
/// `sent_at` if it had been due before the clock went back, since it may have been attempted.
pub(crate) fn activate_scheduled(
    txn: &mut QueueTxn,
    outbox: &Arc<Queue>,
    entry: &Entry,
) -> Result<()> {
    let EntryMetadata { sent_at, time: due, .. } = entry.metadata;
    let sent_at = if sent_at >= due { sent_at } else { txn.now.max(due) };
    let metadata =
        EntryMetadata { sent_at, ..entry.metadata.clone().moved_to(EntryStatus::Ready, due) };
    // An ordering key sorts by due time. For any other send, this time starts the retry timeout.
    let time = if metadata.ordering_key.is_some() { metadata.time } else { txn.now };
    let timeout_start = get_timeout_start(&metadata, txn.now);
    txn.update(outbox, entry, &EntryMetadata { time, timeout_start, ..metadata })
}

/// Returns the reason to dead-letter a send whose expiry or retry timeout has passed.
pub(crate) fn check_deadlines(
    metadata: &EntryMetadata,
    now: &Now,
    retry_timeout: Duration,
) -> Option<DeadReason> {
    if metadata.expiry.is_some_and(|time| time <= now.wall) {
        return Some(DeadReason::PastExpiry);
    }
    let is_timed_out = now.age_of(metadata.timeout_start.unwrap_or(metadata.time)) >= retry_timeout;
    (is_timed_out && metadata.status != EntryStatus::Scheduled)
        .then_some(DeadReason::RetriesExhausted)
}

/// Whether a report retires its send or causes a retry.
pub(crate) enum RetryDecision {
    Retire(Outcome),
    Retry(String),
}

impl RetryDecision {
    pub(crate) fn of(report: &Report) -> Self {
        if let Some(error) = report.reply_error.clone() {
            return Self::Retire(Outcome::DeadLettered(DeadReason::UnreadableReply(error)));
        }
        let reply = report.reply.clone();
        match &report.answer {
            Ok(Answer::Accepted | Answer::Duplicate) => Self::Retire(Outcome::Delivered { reply }),
            Ok(Answer::DeadLettered(reject)) => {
                Self::Retire(Outcome::Rejected { reject: reject.clone(), reply })
            }
            Ok(Answer::Expired) => Self::Retire(Outcome::DeadLettered(DeadReason::TooOld)),
            Ok(answer @ (Answer::Backpressured | Answer::HandlerNotFound)) => {
                let reason = report.reason.clone();
                Self::Retry(reason.unwrap_or_else(|| format!("the receiver answered {answer}")))
            }
            Err(failure) => Self::Retry(failure.clone()),
        }
    }
}

/// Counts a failed attempt, and schedules the next after `delay(failure_count)`.
pub(crate) fn schedule_retry(
    txn: &mut QueueTxn,
    outbox: &Arc<Queue>,
    entry: &Entry,
    error: &str,
    delay: impl FnOnce(u32) -> Duration,
) -> Result<()> {
    let (now, metadata) = (txn.now, entry.metadata.with_failure(txn.now, error));
    // If the clock has gone back, a timeout from `sent_at` could outlast the receiver's window.
    let timeout_start = Some(metadata.timeout_start.unwrap_or(metadata.time).min(now));
    let time = now + delay(metadata.failure_count());
    txn.update(outbox, entry, &EntryMetadata { timeout_start, ..metadata }.retrying_at(time))
}
