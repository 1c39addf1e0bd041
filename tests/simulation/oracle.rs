//! The externally visible results of one node's engine. No crash may revert any of them.

use std::collections::{BTreeMap, BTreeSet};
use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use onceward::{Answer, Error, InboxMessage, MessageId, Stats, Timestamp};
use parking_lot::Mutex;

use crate::crashes::CrashHistory;
use crate::event_log::{EntryId, Nonce};
use crate::flows::has_derived_fields;
use crate::timeline::{TimePoint, Timeline};

/// How far the engine's rate limiter may catch up after a late timer.
const RATE_LIMIT_TOLERANCE: Duration = Duration::from_millis(4);

/// Shared by all of a node's processes, so it survives crashes.
pub type Oracle = Arc<Mutex<Observations>>;

#[derive(Debug)]
pub struct Observations {
    pub timeline: Timeline,
    pub crashes: CrashHistory,
    /// Entries on which a result, a send or a snapshot has depended, by index.
    pub entries: BTreeMap<u64, Nonce>,
    /// Entries whose callers received an error that means that they did not commit.
    pub aborted: BTreeSet<Nonce>,
    /// Ids that an answer, a handler call or a lease has shown to be accepted.
    pub accepted: BTreeSet<MessageId>,
    /// Sends that a watch reported as delivered.
    pub delivered: BTreeSet<MessageId>,
    /// The ids that `MAIL` has accepted, in order.
    pub mailed: Vec<MessageId>,
    pub commits: u64,
    pub floor: Option<Timestamp>,
    /// Every acknowledged publish that a transaction has staged, in order.
    pub offers: Vec<Offer>,
    /// The sends for which `on_retired` has failed.
    pub failed_retirements: BTreeSet<MessageId>,
    /// When each pull consumer began the `receive_async` that it awaits.
    pub receive_starts: BTreeMap<usize, Timestamp>,
    /// For each message, its handler calls and leases that are not known to have succeeded.
    failure_counts: BTreeMap<MessageId, u32>,
    /// The attempts that `WORK` has started. A conflict calls the handler again for the same one.
    handler_attempts: BTreeSet<(MessageId, u32)>,
    last_handler_start: Option<TimePoint>,
    answered_as_new: BTreeSet<MessageId>,
    sent_at: BTreeMap<MessageId, Timestamp>,
    /// The kinds of answer, dead letter and error that have occurred.
    pub coverage: BTreeSet<&'static str>,
    /// Kept for the driver, because the engine would catch a panic in a callback.
    pub violations: Vec<String>,
}

#[derive(Debug)]
pub struct Offer {
    pub id: MessageId,
    pub staged_at: TimePoint,
    /// The earlier of its timeout and its `expires_at`.
    pub deadline: Timestamp,
}

impl Observations {
    pub fn new(timeline: Timeline) -> Self {
        Self {
            timeline,
            crashes: CrashHistory::default(),
            entries: BTreeMap::new(),
            aborted: BTreeSet::new(),
            accepted: BTreeSet::new(),
            delivered: BTreeSet::new(),
            mailed: Vec::new(),
            commits: 0,
            floor: None,
            offers: Vec::new(),
            failed_retirements: BTreeSet::new(),
            receive_starts: BTreeMap::new(),
            failure_counts: BTreeMap::new(),
            handler_attempts: BTreeSet::new(),
            last_handler_start: None,
            answered_as_new: BTreeSet::new(),
            sent_at: BTreeMap::new(),
            coverage: BTreeSet::new(),
            violations: Vec::new(),
        }
    }

    pub fn require(&mut self, condition: bool, violation: impl FnOnce() -> String) {
        if !condition {
            self.violations.push(violation());
        }
    }

    pub fn record_entry(&mut self, entry_id: Option<EntryId>) {
        let Some(EntryId { index, nonce }) = entry_id else { return };
        let earlier = *self.entries.entry(index).or_insert(nonce);
        self.require(earlier == nonce, || format!("lost commit: entry {index} was replaced"));
    }

    pub fn record_answer(&mut self, message: &InboxMessage, answer: &Answer) {
        let id = message.id();
        self.coverage.insert(answer.name());
        match answer {
            Answer::Accepted | Answer::Duplicate | Answer::DeadLettered(_) => {
                let is_valid =
                    *answer != Answer::Accepted || self.answered_as_new.insert(id.clone());
                self.require(is_valid, || format!("accepted twice: {id}"));
                self.accepted.insert(id.clone());
            }
            Answer::Expired => self.floor = self.floor.max(Some(message.sent_at)),
            Answer::Backpressured | Answer::HandlerNotFound => {}
        }
    }

    /// Records that a transport was called with `message`, which the entry `cause` staged.
    pub fn record_attempt(&mut self, message: &InboxMessage, cause: Option<EntryId>) {
        self.record_entry(cause);
        let (id, now) = (message.id(), message.sent_at);
        let first = *self.sent_at.entry(id.clone()).or_insert(now);
        self.require(first == now, || format!("sent_at changed: {id} had {first}, and has {now}"));
    }

    /// Records that `message` was passed to a handler or leased. That counts as a failure until
    /// [`record_success`](Self::record_success).
    pub fn record_dispatch(&mut self, message: &InboxMessage, attempt: u32) {
        let (id, failure_count) = (message.id(), self.get_failure_count(message.id()));
        self.accepted.insert(id.clone());
        self.failure_counts.insert(id.clone(), failure_count + 1);
        let is_due = message.deliver_at() <= Some(self.timeline.get_max_time());
        self.require(has_derived_fields(message), || format!("wrong content: {message:?}"));
        self.require(is_due, || format!("handled early: {id}"));
        self.require(attempt <= failure_count + 1, || {
            format!("wrong attempt: {id} is at attempt {attempt} after {failure_count} failures")
        });
    }

    pub fn record_success(&mut self, id: &MessageId) {
        self.failure_counts.entry(id.clone()).and_modify(|count| *count -= 1);
    }

    pub fn get_failure_count(&self, id: &MessageId) -> u32 {
        self.failure_counts.get(id).copied().unwrap_or(0)
    }

    /// Checks the time since the previous attempt in `WORK`, which may be in an earlier process.
    pub fn check_rate_limit(&mut self, id: &MessageId, attempt: u32) {
        let now = self.timeline.read_clock();
        if self.handler_attempts.insert((id.clone(), attempt))
            && let Some(previous) = self.last_handler_start.replace(now)
        {
            let periods = self.timeline.list_periods(previous, now);
            let has_clock_step = periods.array_windows().any(|[a, b]| a.end != b.start);
            let interval = periods.iter().map(|period| period.config.rate_interval).min();
            let elapsed = now.time.since(previous.time);
            self.require(
                has_clock_step || Some(elapsed + RATE_LIMIT_TOLERANCE) >= interval,
                || format!("limit exceeded: {id} started after {elapsed:?}, expected {interval:?}"),
            );
        }
    }

    pub fn check_stats(&mut self, Stats { floor, commits, .. }: Stats) {
        let (old_floor, old_commits, limit) =
            (self.floor, self.commits, self.timeline.get_floor_limit());
        self.require(floor >= old_floor, || format!("floor fell: {old_floor:?} to {floor:?}"));
        self.require(floor <= Some(limit), || format!("floor too high: {floor:?} is past {limit}"));
        self.require(commits >= old_commits, || {
            format!("lost commit: their count fell from {old_commits} to {commits}")
        });
        (self.floor, self.commits) = (floor, commits);
    }

    /// No simulated fault may cause a corruption error or an engine panic.
    pub fn check_error(&mut self, error: &Error) {
        self.coverage.extend(match error {
            Error::NotCommitted(_) => Some("not_committed"),
            Error::OutcomeUnknown(_) => Some("outcome_unknown"),
            Error::LeaseEnded => Some("lease_ended"),
            Error::SentInFuture { .. } => Some("sent_in_future"),
            Error::Busy => Some("busy"),
            _ => is_disk_full(error).then_some("disk_full"),
        });
        match error {
            Error::NotCommitted(cause) | Error::OutcomeUnknown(cause) => self.check_error(cause),
            Error::Corrupt { .. }
            | Error::Malformed(_)
            | Error::Decode { .. }
            | Error::Panicked(_) => {
                self.violations.push(format!("corruption: {error}"));
            }
            _ => {}
        }
    }
}

pub fn is_disk_full(error: &Error) -> bool {
    match error {
        Error::NotCommitted(cause) => is_disk_full(cause),
        Error::Io { cause, .. } => cause.kind() == ErrorKind::StorageFull,
        _ => false,
    }
}
