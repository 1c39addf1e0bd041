//! Finding why a message or a queue is not moving.

use std::fmt;
use std::time::Duration;

use crate::catalog::{MessagingEntity, is_paused_in};
use crate::error::Result;
use crate::inbox;
use crate::journal::{ReplicationMode, ReplicationStatus};
use crate::message::{MessageId, limits};
use crate::outbox;
use crate::queue::{
    Entry, EntryStatus, KeyHeadFinder, Queue, QueueKind, WaitCause, find_held_outcome,
};
use crate::services::Services;
use crate::timers::Now;
use crate::transaction::View;

/// A shorter lag is part of every replicated commit.
const MIN_REPORTED_LAG: Duration = Duration::from_secs(1);
/// Bounds the search for a message that waits for its hook.
const MAX_DEFERRED_SCAN_COUNT: usize = 100;

/// Finds why the pending messages of one queue are waiting. See [`View::diagnose`].
pub struct Diagnosis<'a> {
    view: &'a View,
    kind: QueueKind,
    name: String,
    /// What blocks every message of the queue.
    queue_cause: Option<WaitCause>,
    key_heads: KeyHeadFinder<'a>,
}

impl View {
    /// Returns a diagnosis of one queue. It reads messages and pauses from this view, and breakers,
    /// limits and leases from the engine as it is now.
    pub fn diagnose(&self, kind: QueueKind, queue: &str) -> Result<Diagnosis<'_>> {
        limits::check_name("queue name", queue)?;
        let (services, txn) = (&*self.services, &self.txn.store);
        let queue_cause = if kind == QueueKind::Topic {
            Some(WaitCause::NoSubscriber)
        } else if is_paused_in(txn, queue)? {
            Some(WaitCause::Paused)
        } else {
            let entity = services.catalog.find_entity(queue);
            entity.and_then(|entity| RuntimeCauses::new(services).find_cause(&entity, kind))
        };
        let key_heads = KeyHeadFinder::new(txn, kind, queue);
        Ok(Diagnosis { view: self, kind, name: queue.to_owned(), queue_cause, key_heads })
    }
}

/// Finds what in the running engine keeps queues from starting work, at one instant.
pub(super) struct RuntimeCauses<'a> {
    services: &'a Services,
    now: Now,
    replication: Option<ReplicationStatus>,
}

impl<'a> RuntimeCauses<'a> {
    pub(super) fn new(services: &'a Services) -> Self {
        let replication = services.store.journal().get_replication_status();
        Self { services, now: services.runtime.now(), replication }
    }

    /// Returns the cause for the inbox or the outbox of `entity`.
    pub(super) fn find_cause(
        &self,
        entity: &MessagingEntity,
        kind: QueueKind,
    ) -> Option<WaitCause> {
        let Self { services, now, .. } = self;
        let isolation = &services.poison.isolation;
        if services.options.is_passive || services.runtime.check_running().is_err() {
            Some(WaitCause::NotRunning)
        } else if isolation.is_isolating(&entity.name, now.monotonic)
            || !isolation.allows_normal_work(|| now.monotonic)
        {
            Some(WaitCause::CrashIsolation)
        } else if let Some(lag) = self.find_blocking_lag(entity) {
            Some(WaitCause::ReplicationLag { lag })
        } else if kind == QueueKind::Inbox {
            inbox::find_wait_cause(&entity.inbox, now)
        } else {
            outbox::find_wait_cause(entity, &services.in_flight_limiter, now)
        }
    }

    fn find_blocking_lag(&self, entity: &MessagingEntity) -> Option<Duration> {
        let status = self.replication.as_ref().filter(|_| entity.is_attached())?;
        let is_blocked = match status.mode {
            _ if entity.is_destination() => status.lag >= MIN_REPORTED_LAG || !status.has_lease,
            ReplicationMode::LowLatency { max_lag } if !entity.inbox.waits_for_replication() => {
                status.lag >= max_lag
            }
            _ => status.lag >= MIN_REPORTED_LAG,
        };
        is_blocked.then_some(status.lag)
    }
}

/// Returns the cause for a message that waits until `own_cause` ends, in a queue that may be blocked.
fn choose_later_cause(own_cause: WaitCause, queue_cause: Option<&WaitCause>) -> WaitCause {
    match queue_cause {
        Some(
            cause @ (WaitCause::Paused
            | WaitCause::NoHandler
            | WaitCause::NoTransport
            | WaitCause::NotRunning
            | WaitCause::StuckCalls),
        ) => cause.clone(),
        Some(cause) if cause.until() > own_cause.until() => cause.clone(),
        _ => own_cause,
    }
}

impl Diagnosis<'_> {
    /// Returns why the message `id` is waiting, or `None` if it is not pending. If several causes
    /// apply, it returns the message's own, unless the queue's will outlast that.
    pub fn find_wait_cause(&mut self, id: &MessageId) -> Result<Option<WaitCause>> {
        let entry = Entry::load(&self.view.txn.store, self.kind, &self.name, id)?;
        entry.map(|entry| self.diagnose_entry(&entry)).transpose()
    }

    fn diagnose_entry(&mut self, entry: &Entry) -> Result<WaitCause> {
        let (metadata, until) = (&entry.metadata, entry.metadata.time);
        let entity = self.view.services.catalog.find_entity(&self.name);
        let queue = entity.as_ref().and_then(|entity| entity.get_queue(self.kind));
        let is_future = until > self.view.now();
        Ok(match metadata.status {
            _ if metadata.is_retiring() => WaitCause::Hook { until },
            _ if queue.is_some_and(|it| it.is_in_progress(metadata)) => {
                // A send is dequeued before it waits for the replica.
                let lag = self
                    .queue_cause
                    .clone()
                    .filter(|it| matches!(it, WaitCause::ReplicationLag { .. }));
                lag.unwrap_or(WaitCause::InProgress)
            }
            EntryStatus::Deferred => WaitCause::Deferred,
            EntryStatus::Scheduled if is_future => WaitCause::Scheduled { until },
            EntryStatus::Retry if is_future => {
                choose_later_cause(WaitCause::Backoff { until }, self.queue_cause.as_ref())
            }
            _ if let Some(cause) = self.key_heads.find_wait_cause(entry)? => cause,
            _ => match self.queue_cause.clone() {
                None | Some(WaitCause::AwaitingPull)
                    if queue.is_some_and(|queue| queue.is_at_key_limit(metadata)) =>
                {
                    WaitCause::KeyConcurrencyLimit
                }
                cause => cause.unwrap_or(WaitCause::Queued),
            },
        })
    }

    /// Returns why `queue`, which has a due message, is not moving. `first_ready` and `first_retry`
    /// are its first entries of those statuses.
    pub(super) fn diagnose_queue(
        &mut self,
        queue: &Queue,
        [first_ready, first_retry]: [Option<&Entry>; 2],
    ) -> Result<Option<WaitCause>> {
        let cause = match first_ready.or(first_retry) {
            Some(entry) => Some(self.diagnose_entry(entry)?),
            None => find_held_outcome(
                &self.view.txn.store,
                queue.kind,
                &queue.name,
                MAX_DEFERRED_SCAN_COUNT,
            )?
            .map(|until| WaitCause::Hook { until }),
        };
        Ok(match cause {
            None | Some(WaitCause::InProgress | WaitCause::Queued) => self.queue_cause.clone(),
            cause => cause,
        })
    }

    pub(super) fn queue_cause(&self) -> Option<&WaitCause> {
        self.queue_cause.as_ref()
    }
}

impl fmt::Debug for Diagnosis<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut output = f.debug_struct("Diagnosis");
        output.field("kind", &self.kind).field("queue", &self.name).finish_non_exhaustive()
    }
}
