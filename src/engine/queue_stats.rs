//! Statistics of each queue.

use std::sync::Arc;

use super::Engine;
use super::diagnostics::RuntimeCauses;
use crate::catalog::MessagingEntity;
use crate::error::Result;
use crate::message::Timestamp;
use crate::queue::{Backlog, BacklogCounter, Counts, Queue, QueueKind, ScheduleKind, WaitCause};
use crate::timers::{Circuit, Now};
use crate::transaction::View;

/// The statistics of one inbox, outbox or topic.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct QueueStats {
    /// The kind of the queue.
    pub kind: QueueKind,
    /// The name of the queue.
    pub name: String,
    /// Pending messages, including scheduled ones.
    pub pending: u64,
    /// How many of those are due, scheduled and deferred.
    pub backlog: Backlog,
    /// Dead letters.
    pub dead: u64,
    /// Messages that are leased or in flight.
    pub active: usize,
    /// The earlier `sent_at` of the first ready message and the first retrying message.
    pub oldest: Option<Timestamp>,
    /// Whether it is paused.
    pub is_paused: bool,
    /// Whether this engine has handlers, a pull consumer or a transport for the queue.
    pub is_attached: bool,
    /// The state of the circuit breaker, if the queue belongs to a destination.
    pub circuit: Option<Circuit>,
    /// Whether messages are run one at a time, to find one that crashes the process.
    pub is_isolating: bool,
    /// Callbacks that are still running after their lease or attempt timeout has ended.
    pub stuck_calls: usize,
    /// Why its due messages are not moving, or `None` if nothing blocks them. If no message is due, it
    /// is only a cause that [needs attention](WaitCause::needs_attention).
    pub wait_cause: Option<WaitCause>,
}

/// The counts of one queue, which are much cheaper to collect than its [`QueueStats`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct QueueSummary {
    /// The kind of the queue.
    pub kind: QueueKind,
    /// The name of the queue.
    pub name: Arc<str>,
    /// Its pending messages.
    pub backlog: Backlog,
    /// Its dead letters.
    pub dead: u64,
    /// Whether all its work waits for a cause that [needs attention](WaitCause::needs_attention).
    pub is_blocked: bool,
}

/// Returns `true` for a queue or a table that an onceward crate keeps for its own bookkeeping, such as
/// `onceward/schedules` or `onceward-http/key-expiry`.
pub fn is_internal_name(name: &str) -> bool {
    name.split_once('/').is_some_and(|(it, _)| it == "onceward" || it.starts_with("onceward-"))
}

/// A queue that is registered or not empty.
struct ListedQueue {
    queue: Arc<Queue>,
    /// `None` for a topic.
    entity: Option<Arc<MessagingEntity>>,
}

impl ListedQueue {
    fn new(queue: &Arc<Queue>, entity: Option<&Arc<MessagingEntity>>) -> Option<Self> {
        let is_registered = entity.is_some_and(|entity| match queue.kind {
            QueueKind::Inbox => entity.is_inbox(),
            _ => entity.is_destination(),
        });
        (is_registered || queue.counts() != Counts::default())
            .then(|| Self { queue: queue.clone(), entity: entity.cloned() })
    }
}

impl Engine {
    /// Returns the statistics of every inbox and destination, and of every other non-empty queue,
    /// by name. It reads the first messages of each.
    pub fn queues(&self) -> Result<Vec<QueueStats>> {
        self.collect_queue_stats(self.list_queues())
    }

    /// Returns what [`queues`](Self::queues) has for each of `queues`, and omits those that it has not.
    pub fn select_queues<'a>(
        &self,
        queues: impl IntoIterator<Item = (QueueKind, &'a str)>,
    ) -> Result<Vec<QueueStats>> {
        let catalog = &self.services.catalog;
        let find_queue = |(kind, name)| match kind {
            QueueKind::Topic => ListedQueue::new(&catalog.find_topic(name)?.queue, None),
            _ => {
                let entity = catalog.find_entity(name)?;
                ListedQueue::new(entity.get_queue(kind)?, Some(&entity))
            }
        };
        self.collect_queue_stats(queues.into_iter().filter_map(find_queue).collect())
    }

    /// Returns the counts of the queues that [`queues`](Self::queues) lists. It reads no message, so
    /// it can be polled with thousands of queues.
    pub fn queue_summaries(&self) -> Result<Vec<QueueSummary>> {
        let services = &self.services;
        services.runtime.check_open()?;
        let causes = RuntimeCauses::new(services);
        let mut counter = BacklogCounter::new(&services.store, self.now());
        let summarize = |ListedQueue { queue, entity }| {
            let is_blocked = match entity {
                Some(entity) => {
                    let cause = causes.find_cause(&entity, queue.kind);
                    entity.is_paused() || cause.is_some_and(|cause| cause.needs_attention())
                }
                None => true,
            };
            let counts = queue.counts();
            Ok(QueueSummary {
                kind: queue.kind,
                name: queue.name.clone(),
                backlog: counter.count_backlog(&queue, counts)?,
                dead: counts.dead,
                is_blocked,
            })
        };
        self.list_queues().into_iter().map(summarize).collect()
    }

    fn list_queues(&self) -> Vec<ListedQueue> {
        let (catalog, mut queues) = (&self.services.catalog, Vec::new());
        for entity in catalog.list_entities() {
            queues.extend(ListedQueue::new(&entity.inbox.queue, Some(&entity)));
            queues.extend(ListedQueue::new(&entity.outbox.queue, Some(&entity)));
        }
        queues.extend(
            catalog.list_topics().iter().filter_map(|it| ListedQueue::new(&it.queue, None)),
        );
        queues
    }

    fn collect_queue_stats(&self, queues: Vec<ListedQueue>) -> Result<Vec<QueueStats>> {
        let (view, now) = (self.snapshot()?, self.services.runtime.now());
        let mut counter = BacklogCounter::new(&self.services.store, view.now());
        let read_stats = |listed: ListedQueue| {
            counter.add_queue_allowance();
            QueueStats::read(&listed, &view, &mut counter, &now)
        };
        queues.into_iter().map(read_stats).collect()
    }
}

impl QueueStats {
    fn read(
        ListedQueue { queue, entity }: &ListedQueue,
        view: &View,
        counter: &mut BacklogCounter<'_>,
        now: &Now,
    ) -> Result<Self> {
        let (services, kind, counts) = (&view.services, queue.kind, queue.counts());
        let backlog = counter.count_backlog(queue, counts)?;
        let mut diagnosis = view.diagnose(kind, &queue.name)?;
        let is_paused = diagnosis.queue_cause() == Some(&WaitCause::Paused);
        let (oldest, wait_cause) = if backlog.due > 0 {
            let read_first = |kind| queue.read_first_entry(&services.store, &view.txn.store, kind);
            let first_entries =
                [read_first(ScheduleKind::Ready)?, read_first(ScheduleKind::Retry)?];
            let oldest = first_entries.iter().flatten().map(|entry| entry.metadata.sent_at).min();
            (oldest, diagnosis.diagnose_queue(queue, first_entries.each_ref().map(Option::as_ref))?)
        } else {
            let cause =
                diagnosis.queue_cause().filter(|it| it.needs_attention() && entity.is_some());
            (None, cause.cloned())
        };
        let (active, stuck_calls) = entity.as_ref().map_or_default(|entity| match kind {
            QueueKind::Inbox => (entity.inbox.count_leases(), entity.inbox.count_stuck_calls()),
            _ => (entity.outbox.count_in_flight(), entity.outbox.count_stuck_calls()),
        });
        let destination =
            entity.as_ref().filter(|it| kind == QueueKind::Outbox && it.is_destination());
        Ok(Self {
            kind,
            name: queue.name.to_string(),
            pending: counts.pending,
            backlog,
            dead: counts.dead,
            active,
            oldest,
            is_paused,
            is_attached: entity.as_ref().is_none_or(|entity| entity.is_attached()),
            circuit: destination.map(|entity| entity.outbox.get_circuit(now.monotonic)),
            is_isolating: services.poison.isolation.is_isolating(&queue.name, now.monotonic),
            stuck_calls,
            // A limit delays nothing while every due message is in progress.
            wait_cause: wait_cause.filter(|it| it.needs_attention() || backlog.due > active as u64),
        })
    }
}
