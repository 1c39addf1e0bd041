//! One observer's buffer of publishes, with its retries and grace period.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use crate::message::Envelope;
use crate::store::SeqNo;
use crate::timers::{Breaker, BreakerState, Permit};

/// The most that a healthy observer may lag, in messages and in bytes.
const MAX_LAG: usize = 64 << 10;
const MAX_BYTES: usize = 64 << 20;

/// The grace period of a failing observer, and how many messages are buffered during it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grace {
    /// Counted from its first failure since its last success. The default is 30 seconds.
    pub period: Duration,
    /// Past this many, the oldest is dropped. The default is 1,000.
    pub messages: usize,
}

impl Default for Grace {
    fn default() -> Self {
        Self { period: Duration::from_secs(30), messages: 1000 }
    }
}

/// Why the engine removed an observer.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Removal {
    /// Its last error.
    pub last_error: String,
    /// The number of messages that it did not receive.
    pub missed: u64,
}

/// The next step for an observer.
pub(crate) enum ObserverStep {
    /// Call it with this message, and the number that it has missed since the last.
    Call(Arc<Envelope>, u64),
    /// Wait until this commit is durable.
    Sync(SeqNo),
    /// Wait until this time, or else for a new message.
    Wait(Option<Duration>),
    Remove(Removal),
}

pub(crate) struct ObserverBuffer {
    grace: Option<Grace>,
    breaker: Option<Breaker>,
    circuit: BreakerState,
    messages: VecDeque<(Arc<Envelope>, SeqNo)>,
    bytes: usize,
    missed: u64,
    /// The call in progress: its message, its count of missed messages, and its start time.
    call: Option<((Arc<Envelope>, SeqNo), u64, Duration)>,
    failing: Option<FailureState>,
}

struct FailureState {
    since: Duration,
    failures: u32,
    last_error: String,
    retry_at: Duration,
}

impl ObserverBuffer {
    pub(crate) fn new(grace: Option<Grace>, breaker: Option<Breaker>) -> Self {
        let circuit = BreakerState::default();
        Self {
            grace,
            breaker,
            circuit,
            messages: VecDeque::new(),
            bytes: 0,
            missed: 0,
            call: None,
            failing: None,
        }
    }

    pub(crate) fn push(&mut self, envelope: Arc<Envelope>, seqno: SeqNo) {
        self.bytes += envelope.payload.len();
        self.messages.push_back((envelope, seqno));
        self.trim();
    }

    fn trim(&mut self) {
        let limit =
            self.grace.filter(|_| self.failing.is_some()).map_or(MAX_LAG, |grace| grace.messages);
        while (self.messages.len() > limit || self.bytes > MAX_BYTES) && self.pop().is_some() {
            self.missed += 1;
        }
    }

    fn pop(&mut self) -> Option<(Arc<Envelope>, SeqNo)> {
        let message = self.messages.pop_front()?;
        self.bytes -= message.0.payload.len();
        Some(message)
    }

    /// Returns the next step. A call is in progress until [`finish_call`](Self::finish_call).
    pub(crate) fn get_next_step(&mut self, now: Duration, durable: SeqNo) -> ObserverStep {
        let deadline = self.deadline();
        if let Some(removal) = self.check_removal(now) {
            return ObserverStep::Remove(removal);
        }
        if self.call.is_some() || self.messages.is_empty() {
            return ObserverStep::Wait(deadline);
        }
        if let Some(&(_, seqno)) = self.messages.front().filter(|(_, it)| *it > durable) {
            return ObserverStep::Sync(seqno);
        }
        let not_before = match self.circuit.get_permit(now) {
            Permit::NotBefore(time) => time,
            Permit::Any | Permit::Probe => {
                self.failing.as_ref().map_or(now, |failing| failing.retry_at)
            }
        };
        match (now >= not_before).then(|| self.pop()).flatten() {
            Some((envelope, seqno)) => {
                self.circuit.record_probe(&self.breaker.unwrap_or_default(), now);
                let missed = std::mem::take(&mut self.missed);
                self.call = Some(((envelope.clone(), seqno), missed, now));
                ObserverStep::Call(envelope, missed)
            }
            None => ObserverStep::Wait(Some(
                deadline.map_or(not_before, |deadline| deadline.min(not_before)),
            )),
        }
    }

    pub(crate) fn finish_call(&mut self, result: Result<(), String>, now: Duration) {
        let Some((message, missed, _)) = self.call.take() else { return };
        let Err(last_error) = result else {
            self.failing = None;
            return self.circuit.record_success();
        };
        // If later ones were dropped during the call, this one is older still.
        if self.missed == 0 {
            self.bytes += message.0.payload.len();
            self.messages.push_front(message);
        } else {
            self.missed += 1;
        }
        self.missed += missed;

        let breaker = self.breaker.unwrap_or_default();
        let (since, failures) =
            self.failing.as_ref().map_or((now, 0), |failing| (failing.since, failing.failures));
        let retry_at = now.saturating_add(breaker.probe_every);
        self.failing = Some(FailureState {
            since,
            failures: failures.saturating_add(1),
            last_error,
            retry_at,
        });
        self.circuit.record_failure(&breaker, crate::timers::Backoff::default().cap(), now);
        self.trim();
    }

    /// Makes the next retry due at once.
    pub(crate) fn clear_retry_delay(&mut self) {
        self.circuit.record_success();
        if let Some(failing) = &mut self.failing {
            failing.retry_at = Duration::ZERO;
        }
    }

    /// Returns the end of the grace period. A call that does not return uses it up as failures do.
    pub(crate) fn deadline(&self) -> Option<Duration> {
        let grace = self.grace.filter(|_| self.breaker.is_some());
        let failing = self
            .failing
            .as_ref()
            .zip(grace)
            .map(|(failing, grace)| failing.since.saturating_add(grace.period));
        let stuck = self
            .call
            .as_ref()
            .map(|(.., began)| began.saturating_add(self.grace.unwrap_or_default().period));
        failing.into_iter().chain(stuck).min()
    }

    /// Returns the reason to remove the observer, if there is one.
    pub(crate) fn check_removal(&self, now: Duration) -> Option<Removal> {
        let has_grace = self.grace.is_some() && self.breaker.is_some();
        let failures = self.failing.as_ref().map_or(0, |failing| failing.failures);
        let is_over = self.deadline().is_some_and(|deadline| now >= deadline)
            || !has_grace && failures >= self.breaker.unwrap_or_default().failures;
        is_over.then(|| Removal {
            last_error: self
                .failing
                .as_ref()
                .map_or("the observer did not return", |failing| &failing.last_error)
                .to_owned(),
            missed: self.missed
                + self.messages.len() as u64
                + self.call.as_ref().map_or(0, |(_, missed, _)| missed + 1),
        })
    }
}
