//! The retry policy, and the change that each settlement makes to an entry.

use std::sync::Arc;
use std::time::Duration;

use crate::error::Result;
use crate::message::{DeadReason, Reject};
use crate::queue::{Entry, EntryMetadata, EntryStatus, Queue, QueueTxn};
use crate::timers::{Backoff, Now};

/// How a lease ends.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Settlement {
    Complete,
    Fail(String),
    Reject(Reject),
    Defer,
    /// A queue that the handler sends to is full. The message is retried without counting an
    /// attempt.
    RetryUncounted,
    /// The lease ends and the entry is unchanged, as when the inbox is stopping.
    Release,
    /// The handler has cancelled or rescheduled the message itself, so only its lease ends.
    Moved,
}

/// Where a message is after its settlement.
pub(crate) enum Disposition {
    Pending,
    Completed,
    /// Nothing is staged yet: the caller must dead-letter it, with this metadata.
    Dead(Box<(EntryMetadata, DeadReason)>),
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct RetryPolicy {
    pub(crate) backoff: Backoff,
    /// Counted from the first failure.
    pub(crate) timeout: Duration,
    pub(crate) max_attempts: Option<u32>,
}

impl Default for RetryPolicy {
    fn default() -> Self {
        Self {
            backoff: Backoff::default(),
            timeout: Duration::from_secs(6 * 3600),
            max_attempts: None,
        }
    }
}

impl RetryPolicy {
    /// Stages `settlement`. `get_time_and_random` is called only if a retry is scheduled.
    pub(crate) fn settle(
        &self,
        txn: &mut QueueTxn,
        inbox: &Arc<Queue>,
        entry: &Entry,
        settlement: &Settlement,
        get_time_and_random: impl FnOnce() -> (Now, u64),
    ) -> Result<Disposition> {
        // The callback has returned, so the message has not crashed the process.
        let get_cleared_metadata = || entry.metadata.clone().without_crash_history();
        let metadata = match settlement {
            Settlement::Complete => {
                return txn.remove(inbox, entry).map(|()| Disposition::Completed);
            }
            Settlement::Reject(reject) => {
                let metadata = entry.metadata.with_failure(txn.now, reject.reason());
                return Ok(Disposition::Dead(
                    (metadata, DeadReason::Rejected(reject.clone())).into(),
                ));
            }
            Settlement::Fail(error) => {
                let (now, random) = get_time_and_random();
                let metadata = entry.metadata.with_failure(now.wall, error);
                let is_timed_out = metadata
                    .first_and_last_failure()
                    .is_some_and(|&(first, _)| now.age_of(first) >= self.timeout);
                if is_timed_out
                    || self.max_attempts.is_some_and(|limit| metadata.failure_count() >= limit)
                {
                    return Ok(Disposition::Dead((metadata, DeadReason::RetriesExhausted).into()));
                }
                let time = now.wall + self.backoff.delay(metadata.failure_count(), random);
                schedule_retry(metadata, time)
            }
            Settlement::RetryUncounted => {
                let (now, random) = get_time_and_random();
                schedule_retry(get_cleared_metadata(), now.wall + self.backoff.delay(1, random))
            }
            Settlement::Defer => {
                EntryMetadata { status: EntryStatus::Deferred, ..get_cleared_metadata() }
            }
            // The callback may not have run, so the crash count stays.
            Settlement::Release if entry.metadata.has_crash_history() => {
                let mut metadata = entry.metadata.clone();
                metadata.failure_info_mut().crash_mark = None;
                metadata
            }
            Settlement::Release | Settlement::Moved => return Ok(Disposition::Pending),
        };
        txn.update(inbox, entry, &metadata).map(|()| Disposition::Pending)
    }
}

/// A deferred message has left the queue of its ordering key, and rejoins it when it is due.
fn schedule_retry(metadata: EntryMetadata, time: crate::message::Timestamp) -> EntryMetadata {
    match metadata.status {
        EntryStatus::Deferred => metadata.moved_to(EntryStatus::Scheduled, time),
        _ => metadata.retrying_at(time),
    }
}
