//! Publishes the engine's statistics through the `metrics` facade.
//!
//! Commits only increment in-memory counters. A task publishes those once a second while they
//! change, and only after the counted commits are durable. No label contains a queue name, so
//! cardinality is bounded.

use std::sync::Arc;
use std::time::Duration;

use metrics::{Label, counter, gauge, histogram};
use parking_lot::Mutex;

use super::Stats;
use crate::error::catch_panic;
use crate::journal::JournalStats;
use crate::message::Timestamp;
use crate::queue::{Backlog, BacklogCounter, QueueKind, ScheduleKind};
use crate::runtime::Task;
use crate::services::Services;
use crate::store::{SeqNo, SyncMode};
use crate::timers::Circuit;
use crate::transaction::Event;
use crate::util::histogram::Histogram;

const PUBLISH_INTERVAL: Duration = Duration::from_secs(1);
/// A search for the oldest message may scan the tombstones of all recently removed messages. The
/// next search is therefore delayed by this multiple of the last one's duration, up to
/// `MAX_SEARCH_DELAY`.
const SEARCH_DELAY_FACTOR: u32 = 100;
const MAX_SEARCH_DELAY: Duration = Duration::from_secs(10);

/// Each event's counter and `result` label, in the order of [`Event`].
const SERIES: [(&str, Option<&str>); Event::COUNT] = [
    ("onceward_deliveries_total", Some("accepted")),
    ("onceward_deliveries_total", Some("duplicate")),
    ("onceward_deliveries_total", Some("expired")),
    ("onceward_deliveries_total", Some("backpressured")),
    ("onceward_deliveries_total", Some("handler_not_found")),
    ("onceward_deliveries_total", Some("dead_lettered")),
    ("onceward_settlements_total", Some("completed")),
    ("onceward_settlements_total", Some("failed")),
    ("onceward_settlements_total", Some("rejected")),
    ("onceward_settlements_total", Some("deferred")),
    ("onceward_settlements_total", Some("postponed")),
    ("onceward_sends_total", None),
    ("onceward_send_retries_total", None),
    ("onceward_retirements_total", Some("delivered")),
    ("onceward_retirements_total", Some("rejected")),
    ("onceward_retirements_total", Some("dead_lettered")),
    ("onceward_retirements_total", Some("withdrawn")),
    ("onceward_conflicts_total", None),
];

pub(super) struct MetricsPublisher {
    task: Arc<Task>,
    /// Separate from `task`, which waits for the commits whose lag this one reports.
    replication_task: Arc<Task>,
    /// Held while publishing, so that no increment is counted twice.
    published: Mutex<PublishedState>,
}

#[derive(Default)]
struct PublishedState {
    /// The earliest monotonic time of the next publication.
    next_publish_at: Duration,
    seqno: Option<SeqNo>,
    events: [u64; Event::COUNT],
    journal_stats: JournalStats,
    checkpoints: u64,
    oldest: Option<Timestamp>,
    /// Indexed by `QueueKind`.
    backlogs: [Backlog; QueueKind::ALL.len()],
    /// When `backlogs` next changes without a commit.
    next_due_time: Option<Timestamp>,
    next_search_at: Duration,
}

impl MetricsPublisher {
    pub(super) fn new(services: &Arc<Services>) -> Arc<Self> {
        Arc::new_cyclic(|publisher| Self {
            task: services.create_task(publisher, |services, publisher: &Arc<Self>| {
                publisher.publish(services)
            }),
            replication_task: services.create_task(publisher, |services, _: &Arc<Self>| {
                let _ = catch_panic(|| publish_replication(services));
            }),
            published: Mutex::default(),
        })
    }

    /// Schedules the task only if a value has changed, so that an idle engine runs no job.
    pub(super) fn schedule_if_changed(&self, services: &Services) {
        if services.store.journal().replication().is_some() {
            self.replication_task.schedule_at(services.env.clock.elapsed() + PUBLISH_INTERVAL);
        }
        if let Some(published) = self.published.try_lock()
            && (published.seqno != Some(services.store.applied_seqno())
                || published.next_due_time.is_some_and(|time| time <= services.env.clock.now())
                || published.events != services.events.load()
                || published.checkpoints != services.store.get_stats().checkpoint_count)
        {
            self.task.schedule_at(published.next_publish_at);
        }
    }

    pub(super) fn publish(&self, services: &Services) {
        if !services.options.is_passive {
            // The recorder is application code.
            let _ = catch_panic(|| publish_changes(services, &mut self.published.lock()));
        }
    }
}

fn make_store_label(services: &Services) -> Label {
    Label::new("store", services.store.dir().to_string_lossy().escape_debug().to_string())
}

fn publish_replication(services: &Services) {
    let Some(status) = services.store.journal().get_replication_status() else { return };
    let labels = || vec![make_store_label(services)];
    gauge!("onceward_replication_epoch", labels()).set(status.epoch as f64);
    gauge!("onceward_replication_lag_seconds", labels()).set(status.lag);
    gauge!("onceward_replication_lag_bytes", labels()).set(status.lag_bytes as f64);
    gauge!("onceward_replication_has_lease", labels()).set(u8::from(status.has_lease));
    gauge!("onceward_replication_maintenance_failing", labels())
        .set(u8::from(status.maintenance_error.is_some()));
    counter!("onceward_replication_batches_total", labels()).absolute(status.batch_count);
    counter!("onceward_replication_errors_total", labels()).absolute(status.error_count);
}

fn publish_changes(services: &Services, published: &mut PublishedState) {
    let store = make_store_label(services);
    let labels = |extra_label: Option<(&'static str, &'static str)>| -> Vec<Label> {
        std::iter::once(store.clone())
            .chain(extra_label.map(|(key, value)| Label::new(key, value)))
            .collect()
    };
    published.next_publish_at = services.env.clock.elapsed() + PUBLISH_INTERVAL;
    let (events, stats, seqno) =
        (services.events.load(), Stats::collect(services), services.store.applied_seqno());
    let journal = services.store.journal();
    let is_durable = journal.wait(seqno, SyncMode::Flusher).is_ok();
    gauge!("onceward_up", labels(None)).set(u8::from(services.runtime.check_running().is_ok()));
    if !is_durable {
        return;
    }

    for (((name, result), count), earlier) in SERIES.into_iter().zip(events).zip(published.events) {
        counter!(name, labels(result.map(|result| ("result", result)))).increment(count - earlier);
    }
    let (journal_stats, earlier) = (journal.get_stats(), &published.journal_stats);
    counter!("onceward_commits_total", labels(None))
        .increment(journal_stats.commits - earlier.commits);
    counter!("onceward_syncs_total", labels(None)).increment(journal_stats.groups - earlier.groups);
    counter!("onceward_checkpoints_total", labels(None))
        .increment(stats.checkpoints - published.checkpoints);
    let record = |name, new: Histogram, unit: f64| {
        let histogram = histogram!(name, labels(None));
        for (value, count) in new.buckets() {
            histogram.record_many(value as f64 * unit, count as usize);
        }
    };
    let latencies = journal_stats.latencies.since(&earlier.latencies);
    record("onceward_commit_latency_seconds", latencies.0, 1e-6);
    record("onceward_group_commits", journal_stats.group_sizes.since(&earlier.group_sizes), 1.0);
    let is_current = search_queues(services, published);
    for (name, label, value) in collect_gauges(services, &stats, published.oldest) {
        gauge!(name, labels(label)).set(value);
    }
    for (kind, backlog) in QueueKind::ALL.into_iter().zip(published.backlogs) {
        gauge!("onceward_due", labels(Some(("kind", kind.name())))).set(backlog.due as f64);
        gauge!("onceward_scheduled", labels(Some(("kind", kind.name()))))
            .set(backlog.scheduled as f64);
    }
    *published = PublishedState {
        seqno: is_current.then_some(seqno),
        events,
        journal_stats,
        checkpoints: stats.checkpoints,
        ..*published
    };
}

/// Updates the oldest time and the backlogs. Returns `false` if the search was skipped because it is not yet due.
fn search_queues(services: &Services, published: &mut PublishedState) -> bool {
    let start = services.env.clock.elapsed();
    if start < published.next_search_at {
        return false;
    }
    let mut queues = services.catalog.list_queues();
    queues.retain(|queue| queue.counts().pending > 0);
    let mut counter = BacklogCounter::new(&services.store, services.env.clock.now());
    published.backlogs = QueueKind::ALL.map(|kind| {
        let queues = queues.iter().filter(|queue| queue.kind == kind);
        let backlogs = queues.filter_map(|queue| {
            counter.add_queue_allowance();
            counter.count_backlog(queue, queue.counts()).ok()
        });
        backlogs.sum()
    });
    published.next_due_time = counter.next_due_time;
    published.oldest = queues
        .iter()
        .filter_map(|queue| {
            queue.lock_dequeue(&services.store).peek_time(ScheduleKind::Ready).ok()?
        })
        .min();
    let search_duration = services.env.clock.elapsed() - start;
    published.next_search_at =
        start + search_duration.saturating_mul(SEARCH_DELAY_FACTOR).min(MAX_SEARCH_DELAY);
    true
}

fn collect_gauges(services: &Services, stats: &Stats, oldest: Option<Timestamp>) -> [Gauge; 9] {
    let now = services.env.clock.elapsed();
    let open_circuit_count = services
        .catalog
        .list_entities()
        .iter()
        .filter(|entity| entity.outbox.get_circuit(now) != Circuit::Closed)
        .count();
    [
        ("onceward_pending", Some(("kind", "inbox")), stats.inbox_pending as f64),
        ("onceward_pending", Some(("kind", "outbox")), stats.outbox_pending as f64),
        ("onceward_pending", Some(("kind", "topic")), stats.topic_pending as f64),
        ("onceward_dead_letters", None, stats.dead as f64),
        ("onceward_remembered_ids", None, stats.remembered_ids as f64),
        ("onceward_open_circuits", None, open_circuit_count as f64),
        (
            "onceward_oldest_ready_timestamp_seconds",
            None,
            oldest.map_or(0, Timestamp::as_micros) as f64 / 1e6,
        ),
        ("onceward_disk_bytes", Some(("file", "journal")), stats.journal_bytes as f64),
        ("onceward_disk_bytes", Some(("file", "index")), stats.index_bytes as f64),
    ]
}

/// A gauge's name, optional label and value.
type Gauge = (&'static str, Option<(&'static str, &'static str)>, f64);
