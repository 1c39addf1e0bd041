//! Event counters for the metrics.

use std::sync::atomic::{AtomicU64, Ordering};

use crate::inbox::Settlement;
use crate::message::{Answer, Outcome};

/// An event that is counted if its transaction commits.
#[derive(Clone, Copy)]
pub(crate) enum Event {
    Accepted,
    Duplicate,
    Expired,
    Backpressured,
    HandlerNotFound,
    SinkRejected,
    Completed,
    Failed,
    Rejected,
    Deferred,
    Postponed,
    Sent,
    Retried,
    Delivered,
    SendRejected,
    DeadLettered,
    Withdrawn,
    /// The transaction did not commit, and is run again.
    Conflict,
}

impl Event {
    pub(crate) const COUNT: usize = Self::Conflict as usize + 1;

    pub(crate) fn from_answer(answer: &Answer) -> Self {
        match answer {
            Answer::Accepted => Self::Accepted,
            Answer::Duplicate => Self::Duplicate,
            Answer::Expired => Self::Expired,
            Answer::Backpressured => Self::Backpressured,
            Answer::HandlerNotFound => Self::HandlerNotFound,
            Answer::DeadLettered(_) => Self::SinkRejected,
        }
    }

    pub(crate) fn from_settlement(settlement: &Settlement) -> Option<Self> {
        match settlement {
            Settlement::Complete | Settlement::Moved => Some(Self::Completed),
            Settlement::Fail(_) => Some(Self::Failed),
            Settlement::Reject(_) => Some(Self::Rejected),
            Settlement::Defer => Some(Self::Deferred),
            Settlement::RetryUncounted => Some(Self::Postponed),
            Settlement::Release => None,
        }
    }

    pub(crate) fn from_outcome(outcome: &Outcome) -> Self {
        match outcome {
            Outcome::Delivered { .. } => Self::Delivered,
            Outcome::Rejected { .. } => Self::SendRejected,
            Outcome::DeadLettered(_) => Self::DeadLettered,
            Outcome::Withdrawn => Self::Withdrawn,
        }
    }
}

/// The number of each event in the commits applied since the engine was opened.
#[derive(Default)]
pub(crate) struct EventCounts([AtomicU64; Event::COUNT]);

impl EventCounts {
    #[inline]
    pub(super) fn add(&self, events: &[Event]) {
        if cfg!(feature = "metrics") {
            for &event in events {
                self.0[event as usize].fetch_add(1, Ordering::Release);
            }
        }
    }

    #[cfg(feature = "metrics")]
    pub(crate) fn load(&self) -> [u64; Event::COUNT] {
        self.0.each_ref().map(|count| count.load(Ordering::Acquire))
    }
}
