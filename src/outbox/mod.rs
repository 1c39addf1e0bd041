//! Outboxes: staging sends, attempting them through a transport, and retiring them.
//!
//! | Step | File |
//! |---|---|
//! | A transaction stages a send | `send` |
//! | The dispatcher task dequeues it and starts an attempt | `dispatcher`, `in_flight`, `limiter` |
//! | The sender task calls the transport, once the send is durable | `sender`, `source`, `transport` |
//! | The dispatcher commits the result, or a timeout | `results` |
//! | The send is scheduled for another attempt | `retry` |
//! | Or it is removed, with its outcome | `retirement`, `removal` |
//!
//! The two tasks are separate so that a transport that hangs delays no timeout.

mod dispatcher;
mod in_flight;
mod limiter;
mod options;
mod removal;
mod results;
mod retirement;
mod retry;
mod running_calls;
mod send;
mod sender;
mod source;
mod transport;
mod wait_cause;

use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Weak};
use std::time::Duration;

use crossbeam_utils::CachePadded;
use parking_lot::{Mutex, RwLock};

pub(crate) use limiter::InFlightLimiter;
pub use options::Destination;
pub(crate) use removal::dead_letter_removed_backlog;
pub use retirement::Retirement;
pub(crate) use retirement::RetirementHook;
pub(crate) use send::{LocalDelivery, is_pending_duplicate};
pub use transport::{Async, Attempt, Blocking, Report, Transport};
pub(crate) use wait_cause::find_wait_cause;

use crate::catalog::MessagingEntity;
use crate::queue::{Queue, QueueEvent, ScheduleKind};
use crate::runtime::Task;
use crate::services::Services;
use crate::timers::{BreakerState, Circuit};
use crate::transaction::Watchdog;
use transport::ResultQueue;

/// An outbox's in-memory state.
pub(crate) struct OutboxState {
    pub(crate) queue: Arc<Queue>,
    options: RwLock<Arc<Destination>>,
    /// The destination's own `on_retired` hooks. They outlast its options, for a removed backlog.
    hooks: RwLock<Vec<RetirementHook>>,
    /// Never locked during a call to the application.
    state: CachePadded<Mutex<DispatcherState>>,
    pub(crate) dispatcher: Arc<Task>,
    sender: Arc<Task>,
    /// Attempts that the dispatcher has started, and the sender has not passed to the transport yet.
    outgoing: Mutex<Vec<sender::OutgoingAttempt>>,
    results: Arc<ResultQueue>,
    source_calls: running_calls::RunningCalls,
    /// Calls of `remove_destination` in progress. The dispatcher leaves the backlog to them.
    removal_count: AtomicUsize,
    watchdog: Watchdog,
}

#[derive(Default)]
struct DispatcherState {
    in_flight: in_flight::InFlightAttempts,
    breaker: BreakerState,
    /// The receiver has asked for no attempt before this, by the monotonic clock.
    retry_after: Duration,
}

impl OutboxState {
    pub(crate) fn new(
        services: &Arc<Services>,
        entity: &Weak<MessagingEntity>,
        queue: Arc<Queue>,
    ) -> Self {
        let dispatcher = services.create_task(entity, dispatcher::run_dispatcher);
        let options = Destination::new(&*queue.name);
        queue.set_capacity(options.capacity);
        Self {
            queue,
            options: RwLock::new(Arc::new(options)),
            hooks: RwLock::default(),
            state: CachePadded::default(),
            sender: services.create_task(entity, sender::run_sender),
            outgoing: Mutex::default(),
            results: ResultQueue::new(dispatcher.clone().into(), &services.runtime),
            dispatcher,
            source_calls: Default::default(),
            removal_count: AtomicUsize::new(0),
            watchdog: Watchdog::new(
                services,
                entity,
                |entity| &entity.outbox.watchdog,
                |timeout| {
                    format!(
                        "sends have waited {timeout:?} for an `on_retired` hook, a sink or a source"
                    )
                },
            ),
        }
    }

    /// Returns `true` if the dispatcher must run after `event`. While older sends wait for a permit,
    /// one more ready send changes nothing.
    #[inline]
    pub(crate) fn has_new_work(queue: &Queue, event: QueueEvent) -> bool {
        use ScheduleKind::{Expiry, Ready, Retry, Scheduled, Timeout};
        event.has_inserted(&[Retry, Scheduled, Expiry])
            || event.has_inserted(&[Ready, Timeout]) && queue.wants_ready_messages()
    }

    pub(crate) fn get_options(&self) -> Arc<Destination> {
        self.options.read().clone()
    }

    /// `None` restores the defaults, with no transport.
    pub(crate) fn set_options(&self, destination: Option<Destination>) {
        let destination = destination.unwrap_or_else(|| Destination::new(&*self.queue.name));
        self.queue.set_capacity(destination.capacity);
        self.reset_breaker();
        // Bound, so that its transport is dropped after the lock is.
        let _old = std::mem::replace(&mut *self.options.write(), Arc::new(destination));
    }

    /// Closes the circuit, and ends a delay that the receiver has asked for.
    pub(crate) fn reset_breaker(&self) {
        let mut state = self.state.lock();
        state.breaker.record_success();
        state.retry_after = Duration::ZERO;
    }

    pub(crate) fn get_hooks(&self) -> Vec<RetirementHook> {
        self.hooks.read().clone()
    }

    pub(crate) fn set_hooks(&self, hooks: Vec<RetirementHook>) {
        // Bound, so that they are dropped after the lock is.
        let _old = std::mem::replace(&mut *self.hooks.write(), hooks);
    }

    /// Makes an async transport drop the futures of its attempts.
    pub(crate) fn abort_attempts(&self) {
        self.results.abort_attempts_through(u64::MAX);
    }

    /// Makes the dispatcher check again for an attempt that could not start before.
    pub(crate) fn wake(&self) {
        // In this order, so that the commit of a send that is not counted yet wakes the dispatcher.
        self.queue.set_wants_ready_messages(true);
        if self.queue.counts().pending > 0 {
            self.dispatcher.schedule();
        }
    }

    /// An attempt that outlives its send still has a permit to release.
    pub(crate) fn is_unused(&self) -> bool {
        self.queue.is_unused() && self.count_in_flight() == 0
    }

    pub(crate) fn count_in_flight(&self) -> usize {
        self.state.lock().in_flight.len()
    }

    /// Returns the number of callbacks that are still running after the attempt timeout.
    pub(crate) fn count_stuck_calls(&self) -> usize {
        let stuck_transports = self.results.threads.held().saturating_sub(self.count_in_flight());
        stuck_transports + usize::from(self.watchdog.has_fired())
    }

    pub(crate) fn get_circuit(&self, now: Duration) -> Circuit {
        self.state.lock().breaker.get_circuit(now)
    }
}
