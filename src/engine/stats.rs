//! Statistics of a running engine.

use std::time::Duration;

use super::Engine;
use crate::message::Timestamp;
use crate::queue::QueueKind;
use crate::services::Services;
use crate::util::histogram::Latencies;

/// Engine-wide statistics. Counts include commits that are applied but not yet durable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Messages in all inboxes, scheduled ones included.
    pub inbox_pending: u64,
    /// Sends in all outboxes.
    pub outbox_pending: u64,
    /// Publishes that wait for a subscriber.
    pub topic_pending: u64,
    /// Dead letters in all queues.
    pub dead: u64,
    /// Deduplication records. A record that was extended may temporarily count twice.
    pub remembered_ids: u64,
    /// The admission floor: a new message sent at or before it is answered `Expired`.
    pub floor: Option<Timestamp>,
    /// Durable commits since the store was created.
    pub commits: u64,
    /// Commit groups written and synced since the store was opened.
    pub syncs: u64,
    /// The total time spent writing and syncing those groups.
    pub sync_time: Duration,
    /// For each of those groups, the longest time that one of its commits waited for durability.
    pub commit_latency: Latencies,
    /// Checkpoints since the store was opened.
    pub checkpoints: u64,
    /// Compactions of the index since the store was opened.
    pub merges: u64,
    /// The size of the journal's files.
    pub journal_bytes: u64,
    /// The length of the index file. Up to half of it may be sparse, and use no disk space.
    pub index_bytes: u64,
}

impl Stats {
    /// Returns the total number of pending messages.
    pub fn pending(&self) -> u64 {
        self.inbox_pending + self.outbox_pending + self.topic_pending
    }
}

impl Stats {
    pub(super) fn collect(services: &Services) -> Self {
        let (store_stats, shared) = (services.store.get_stats(), &services.catalog.queue_state);
        let journal_stats = services.store.journal().get_stats();
        let [inbox, outbox, topic] = QueueKind::ALL.map(|kind| shared.total(kind));
        Stats {
            inbox_pending: inbox.pending,
            outbox_pending: outbox.pending,
            topic_pending: topic.pending,
            dead: inbox.dead + outbox.dead + topic.dead,
            remembered_ids: store_stats.dedup_record_count,
            floor: store_stats.floor,
            commits: services.store.journal().durable_seqno().0,
            syncs: journal_stats.groups,
            sync_time: journal_stats.sync_time,
            commit_latency: journal_stats.latencies,
            checkpoints: store_stats.checkpoint_count,
            merges: store_stats.merge_count,
            journal_bytes: store_stats.journal_bytes,
            index_bytes: store_stats.index_bytes,
        }
    }
}

impl Engine {
    /// Returns engine-wide statistics. It reads nothing from disk, regardless of the store's size.
    pub fn stats(&self) -> Stats {
        Stats::collect(&self.services)
    }
}
