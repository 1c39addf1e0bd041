//! The expected state of the service, computed from its log without engine code.

use std::collections::{BTreeMap, BTreeSet};

use onceward::{MessageId, Timestamp};
use serde::{Deserialize, Serialize};

/// Each event is logged in the transaction that it describes. A nonce identifies one call.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Event {
    /// A job for an async handler, a batch handler or the async transport.
    Submitted(MessageId),
    /// One commit of a handler or of the destination's hook.
    Applied(Vec<MessageId>),
    Compensated {
        id: MessageId,
        is_handled: bool,
    },
    PrefixCancelled {
        prefix: MessageId,
        count: u64,
    },
    TimerSet {
        name: u64,
        nonce: u64,
    },
    TimerCancelled {
        name: u64,
        was_pending: bool,
    },
    TimerFired {
        name: u64,
        nonce: u64,
    },
    Debounced {
        key: u64,
        nonce: u64,
    },
    DebounceRan {
        key: u64,
        nonce: u64,
    },
    Ticked {
        schedule: u64,
        tick: Timestamp,
    },
}

#[derive(Default)]
pub struct Model {
    pub pending_jobs: BTreeSet<MessageId>,
    pub dead_jobs: BTreeSet<MessageId>,
    /// The nonce of each pending timer, by name.
    pub timers: BTreeMap<u64, u64>,
    /// For each key, the nonces that are later than that of its last run.
    pub debounced: BTreeMap<u64, Vec<u64>>,
    /// For each schedule, its ticks in the order in which they took effect.
    pub ticks: BTreeMap<u64, Vec<Timestamp>>,
    pub coverage: BTreeSet<&'static str>,
}

impl Model {
    /// Panics if the event could not follow those before it.
    pub fn apply_event(&mut self, event: Event) {
        match event {
            Event::Submitted(id) => assert!(self.pending_jobs.insert(id)),
            Event::Applied(ids) => {
                self.coverage.extend((ids.len() > 1).then_some("batch"));
                for id in &ids {
                    self.end_job(id);
                }
            }
            Event::Compensated { id, is_handled } => {
                self.end_job(&id);
                self.coverage.insert(if is_handled { "handled" } else { "dead_letter" });
                self.dead_jobs.extend((!is_handled).then_some(id));
            }
            Event::PrefixCancelled { prefix, count } => {
                let cancelled =
                    self.pending_jobs.extract_if(.., |id| prefix.key().is_ancestor_of(id.key()));
                assert_eq!(
                    count,
                    cancelled.count() as u64,
                    "wrong count: cancelled under {prefix}"
                );
                self.coverage.extend((count > 0).then_some("prefix_cancelled"));
            }
            Event::TimerSet { name, nonce } => {
                self.coverage.extend(self.timers.insert(name, nonce).map(|_| "timer_replaced"));
            }
            Event::TimerCancelled { name, was_pending } => {
                assert_eq!(
                    self.timers.remove(&name).is_some(),
                    was_pending,
                    "wrong result: timer {name}"
                );
            }
            Event::TimerFired { name, nonce } => {
                assert_eq!(self.timers.remove(&name), Some(nonce), "effects twice: timer {name}");
                self.coverage.insert("timer_fired");
            }
            Event::Debounced { key, nonce } => self.debounced.entry(key).or_default().push(nonce),
            Event::DebounceRan { key, nonce } => {
                let waiting = self.debounced.entry(key).or_default();
                let index = waiting.iter().position(|&other| other == nonce);
                let index = index.unwrap_or_else(|| panic!("out of order: key {key} ran {nonce}"));
                waiting.drain(..=index);
                self.coverage.extend((index > 0).then_some("debounce_replaced"));
                self.coverage.extend((!waiting.is_empty()).then_some("debounce_during_run"));
            }
            Event::Ticked { schedule, tick } => {
                let ticks = self.ticks.entry(schedule).or_default();
                assert!(!ticks.contains(&tick), "effects twice: schedule {schedule} at {tick}");
                self.coverage
                    .extend((ticks.last() > Some(&tick)).then_some("tick_after_backward_jump"));
                ticks.push(tick);
            }
        }
    }

    fn end_job(&mut self, id: &MessageId) {
        assert!(self.pending_jobs.remove(id), "effects twice: {id} ended, and was not pending");
    }
}
