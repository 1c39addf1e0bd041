//! A simulated network connection between engines.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;

use super::sim::SimState;
use crate::engine::Engine;
use crate::error::Result;
use crate::message::{Answer, InboxMessage};
use crate::outbox::{Attempt, Report, Transport};
use crate::services::Services;
use crate::transaction::Ticket;

/// The faults that a [`LossyLink`] injects. Probabilities are from 0 to 1, and default to 0.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct LinkFaults {
    /// The probability that a message never arrives.
    pub lose_request: f64,
    /// The probability that a message arrives and its answer is lost.
    pub lose_reply: f64,
    /// The probability that a duplicate of a message arrives, after an independent delay.
    pub repeat: f64,
    /// The maximum delay of a message.
    pub max_delay: Duration,
}

/// A [`Transport`] to an inbox of a simulated engine. Clones share the same link.
///
/// A loss is reported immediately, like a broken connection. While the link is not connected to a
/// working engine, every attempt fails.
#[derive(Clone)]
pub struct LossyLink(pub(super) Arc<SimConnection>);

pub(super) struct SimConnection {
    sim_state: Arc<SimState>,
    inbox: String,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    receiver: Weak<Services>,
    faults: LinkFaults,
    /// Keyed by arrival time and serial number. A duplicate has no attempt to report to.
    in_transit: BTreeMap<(Duration, u64), (InboxMessage, Option<Attempt>)>,
    sent_count: u64,
    unanswered: Vec<(Ticket<Answer>, Attempt)>,
}

impl LossyLink {
    /// Connects the link to `receiver`. Call it again after the receiver has been reopened.
    pub fn connect(&self, receiver: &Engine) -> &Self {
        self.0.state.lock().receiver = Arc::downgrade(&receiver.services);
        self
    }

    /// Disconnects the link until [`connect`](Self::connect) is called again.
    pub fn disconnect(&self) {
        self.0.state.lock().receiver = Weak::new();
    }

    /// Sets the faults that are injected from now on.
    pub fn set_faults(&self, faults: LinkFaults) {
        self.0.state.lock().faults = faults;
    }
}

impl Transport for LossyLink {
    fn send(&self, attempts: Vec<Attempt>) {
        let connection = &self.0;
        for attempt in attempts {
            let (faults, message) =
                (connection.state.lock().faults, attempt.message().message.clone());
            if connection.should_inject(faults.repeat) {
                connection.transmit(message.clone(), None);
            }
            if connection.should_inject(faults.lose_request) {
                attempt.report(Report::failure("the link lost the request"));
            } else {
                connection.transmit(message, Some(attempt));
            }
        }
    }

    fn is_inbox(&self) -> bool {
        true
    }
}

impl SimConnection {
    pub(super) fn new(sim_state: &Arc<SimState>, inbox: String) -> Self {
        Self { sim_state: sim_state.clone(), inbox, state: Mutex::default() }
    }

    /// Returns a uniformly distributed number in `0.0..1.0`.
    fn random_fraction(&self) -> f64 {
        (self.sim_state.random.next() >> 11) as f64 / (1_u64 << 53) as f64
    }

    fn should_inject(&self, probability: f64) -> bool {
        self.random_fraction() < probability
    }

    fn transmit(&self, message: InboxMessage, attempt: Option<Attempt>) {
        let mut state = self.state.lock();
        let delay = Duration::try_from_secs_f64(
            state.faults.max_delay.as_secs_f64() * self.random_fraction(),
        );
        let arrival = self.sim_state.elapsed.lock().saturating_add(delay.unwrap_or(Duration::MAX));
        state.sent_count += 1;
        let key = (arrival, state.sent_count);
        state.in_transit.insert(key, (message, attempt));
    }

    /// Returns the time until the next message arrives.
    pub(super) fn time_to_next_arrival(&self) -> Option<Duration> {
        let arrival = self.state.lock().in_transit.first_key_value()?.0.0;
        Some(arrival.saturating_sub(*self.sim_state.elapsed.lock()))
    }

    /// Delivers one answer or one message. Returns `false` if none was ready.
    pub(super) fn step(&self) -> bool {
        let mut state = self.state.lock();
        if let Some(index) = state.unanswered.iter().position(|(ticket, _)| ticket.is_ready()) {
            let ((ticket, attempt), faults) = (state.unanswered.remove(index), state.faults);
            drop(state);
            let is_lost = self.should_inject(faults.lose_reply);
            attempt.report(if is_lost {
                Report::failure("the link lost the reply")
            } else {
                ticket.wait().into()
            });
            return true;
        }
        let now = *self.sim_state.elapsed.lock();
        let Some(first) = state.in_transit.first_entry().filter(|first| first.key().0 <= now)
        else {
            return false;
        };
        let ((message, attempt), receiver) = (first.remove(), state.receiver.upgrade());
        drop(state);
        let ticket: Option<Result<_>> = receiver
            .map(|services| Ticket::submit(&services, |tx| tx.deliver(&self.inbox, &message)));
        match (attempt, ticket) {
            (Some(attempt), Some(Ok(ticket))) => {
                self.state.lock().unanswered.push((ticket, attempt))
            }
            (Some(attempt), Some(Err(error))) => attempt.report(Report::failure(error)),
            (Some(attempt), None) => attempt.report(Report::failure("the link is down")),
            (None, _) => {}
        }
        true
    }
}

impl fmt::Debug for LossyLink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LossyLink").field("inbox", &self.0.inbox).finish_non_exhaustive()
    }
}
