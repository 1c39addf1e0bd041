//! The durable message queue that underlies an inbox, an outbox and a topic's buffer.
//!
//! A pending message is an *entry*: one row, keyed by its id, which the store keeps in the *queue
//! log* in the order in which it is due. The *schedule* has a key for each time at which an entry
//! must be processed, and a bounded cache holds the earliest ones. Messages that share an ordering
//! key wait in a *key queue*, and those that share a priority and a fairness key form a *flow*. The
//! module does no I/O of its own: all reads and writes go through a transaction.

mod advance_retry;
mod backlog;
mod changes;
mod commit_hook;
mod content;
mod counts;
mod dead_letter;
mod dequeue;
mod due_order;
mod entry;
mod error_pattern;
mod flow;
#[cfg(test)]
mod golden_tests;
mod held_outcome;
mod id_prefix;
mod key_head;
mod key_queue;
mod list;
mod list_by_time;
mod metadata;
mod queue_txn;
mod rebuild;
mod schedule;
mod schedule_cache;
mod shared_content;
mod sorted_deque;
mod verify;
mod wait_cause;

use std::fmt;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering, fence};
use std::sync::{Arc, LazyLock};

use crossbeam_utils::CachePadded;
use parking_lot::{Mutex, MutexGuard};

pub use backlog::Backlog;
pub(crate) use backlog::BacklogCounter;
pub(crate) use changes::QueueChanges;
pub(crate) use counts::{Counts, read_first_serial, read_stored_counts};
pub use dead_letter::{DeadLetter, DeadLetterKey, Filter};
pub(crate) use dead_letter::{StoredDeadLetter, list_dead_letters, list_in_queue_order};
pub(crate) use dequeue::{ContentView, DequeuedEntry};
pub(crate) use entry::Entry;
pub(crate) use held_outcome::{find_held_outcome, has_held_outcome};
pub(crate) use key_head::KeyHeadFinder;
pub(crate) use list::list_pending;
pub use list::{Pending, Status};
pub use list_by_time::DueCursor;
pub(crate) use list_by_time::list_by_time;
pub(crate) use metadata::{EntryMetadata, EntryStatus, Origin};
pub(crate) use queue_txn::{QueueTxn, Savepoint};
pub(crate) use rebuild::{RebuildResult, rebuild_queues};
pub(crate) use schedule::{ScheduleKey, ScheduleKind};
pub(crate) use verify::verify_queues;
pub use wait_cause::WaitCause;

use crate::error::Error;
use crate::keyspaces;
use crate::message::{MessageId, Priority, Timestamp};
use crate::store::{Key, KeyParts, Keyspace};
use crate::util::spin::spin_then_lock;
use crate::util::striped::CacheLineBoundary;
use counts::AtomicCounts;

/// All queues share one cache entry for this many `checkpoint_bytes`: 262,144 by default.
const CHECKPOINT_BYTES_PER_CACHE_ENTRY: u64 = 64;
/// One queue's quota is an equal share of those, as if there were this many queues at the least,
/// and at the most.
const MIN_CACHE_SHARES: usize = 8;
const MAX_CACHE_SHARES: usize = 1024;

/// The kinds of queue that hold pending messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum QueueKind {
    /// An inbox: messages that are accepted, but not yet handled.
    Inbox = 0,
    /// The outbox of a destination or an inbox: messages that are sent, but not yet delivered.
    Outbox = 1,
    /// A topic's buffer: acknowledged publishes that wait for a subscriber.
    Topic = 2,
}

impl QueueKind {
    pub(crate) const ALL: [Self; 3] = [Self::Inbox, Self::Outbox, Self::Topic];

    /// Returns `inbox`, `outbox` or `topic`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Inbox => "inbox",
            Self::Outbox => "outbox",
            Self::Topic => "topic",
        }
    }

    fn from_byte(byte: u8) -> Option<Self> {
        Self::ALL.get(usize::from(byte)).copied()
    }

    fn keyspace(self) -> Keyspace {
        match self {
            Self::Inbox => keyspaces::INBOX,
            Self::Outbox => keyspaces::OUTBOX,
            Self::Topic => keyspaces::TOPIC,
        }
    }

    #[inline]
    pub(crate) fn name_entry<'a>(self, queue: &'a str, id: &'a MessageId) -> EntryName<'a> {
        EntryName { kind: self, queue, id }
    }

    /// Returns the row key of an entry.
    #[inline(always)]
    pub(crate) fn entry_key<'a>(
        self,
        name: &'a str,
        id: &'a MessageId,
    ) -> KeyParts<'a, 0, 1, &'a [u8]> {
        self.keyspace().key_of([], [name], id.as_bytes())
    }

    /// Returns the prefix of the row keys of a queue's entries.
    fn entry_prefix(self, name: &str) -> Key {
        self.keyspace().key().name(name)
    }

    /// Returns the prefix of a queue's keys in a keyspace that all kinds share.
    #[inline]
    fn key_prefix(self, keyspace: Keyspace, name: &str) -> Key {
        keyspace.key_of([self as u8], [name], []).build()
    }
}

impl fmt::Display for QueueKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// Identifies a message in an error.
#[derive(Clone, Copy)]
pub(crate) struct EntryName<'a> {
    kind: QueueKind,
    queue: &'a str,
    id: &'a MessageId,
}

impl EntryName<'_> {
    #[cold]
    pub(crate) fn malformed(self, problem: impl fmt::Display) -> Error {
        let Self { kind, queue, id } = self;
        Error::Malformed(format!("message {id:?} in {kind} {queue:?}: {problem}"))
    }
}

/// A post-commit notification for the owner of a queue.
#[derive(Clone, Copy)]
pub(crate) struct QueueEvent {
    /// A bit for each `ScheduleKind` with a new key.
    inserted_kinds: u8,
    /// The time of the earliest new expiry key.
    pub(crate) expiry: Option<Timestamp>,
    /// Whether the pending count has decreased.
    pub(crate) has_shrunk: bool,
}

impl QueueEvent {
    /// Returns `true` if the commit inserted a key of one of `schedule_kinds`.
    #[inline]
    pub(crate) fn has_inserted(self, schedule_kinds: &[ScheduleKind]) -> bool {
        schedule_kinds.iter().any(|&kind| self.inserted_kinds & 1 << kind as u8 != 0)
    }
}

/// The state that all queues of one engine share.
pub(crate) struct SharedQueueState {
    queue_count: AtomicUsize,
    total_cache_entries: usize,
    first_serial: u64,
    /// The shared contents that this engine has given an id.
    shared_content_count: AtomicU64,
    totals: CachePadded<[AtomicCounts; QueueKind::ALL.len()]>,
}

impl SharedQueueState {
    /// `first_serial` is above every serial in the store: see [`read_first_serial`].
    pub(crate) fn new(first_serial: u64, checkpoint_bytes: u64) -> Arc<Self> {
        Arc::new(Self {
            queue_count: AtomicUsize::new(0),
            total_cache_entries: (checkpoint_bytes / CHECKPOINT_BYTES_PER_CACHE_ENTRY) as usize,
            first_serial,
            shared_content_count: AtomicU64::new(0),
            totals: Default::default(),
        })
    }

    pub(crate) fn total(&self, kind: QueueKind) -> Counts {
        self.totals[kind as usize].load()
    }
}

/// The in-memory state of a queue. An engine has one for each kind and name.
#[repr(C)]
pub(crate) struct Queue {
    pub(crate) kind: QueueKind,
    /// Whether a commit that adds a message fails.
    sealed: AtomicBool,
    /// Changed only under `flow_cache`.
    may_have_flows: AtomicBool,
    pub(crate) name: Arc<str>,
    shared: Arc<SharedQueueState>,
    capacity: AtomicU64,
    /// `false` while one more ready message would change nothing for the queue's owner, so that a
    /// commit need not notify it.
    wants_ready_messages: CachePadded<AtomicBool>,
    _commit_fields: CacheLineBoundary,
    atomic_counts: AtomicCounts,
    next_serial: AtomicU64,
    /// Locked only under the commit lock.
    successor_cache: Mutex<key_queue::SuccessorCache>,
    /// Held for short sections, some of them under the commit lock.
    schedule_cache: Mutex<schedule_cache::ScheduleCache>,
    /// Held by the one thread that is dequeueing. Acquired before the commit lock.
    dequeue_lock: CachePadded<Mutex<()>>,
    /// Acquired after the commit lock and the dequeue lock, and never with `schedule_cache`.
    flow_cache: LazyLock<Box<Mutex<flow::FlowCache>>>,
    /// For the other flows of each priority, and then for the default flow.
    inherited_counts: [AtomicU64; Priority::ALL.len() + 1],
}

impl Queue {
    pub(crate) fn new(
        shared: &Arc<SharedQueueState>,
        kind: QueueKind,
        name: Arc<str>,
        stored: Counts,
    ) -> Arc<Self> {
        shared.queue_count.fetch_add(1, Ordering::Relaxed);
        let atomic_counts = AtomicCounts::default();
        for atomic_counts in [&atomic_counts, &shared.totals[kind as usize]] {
            atomic_counts.add(Counts::default().zip_with(stored, i64::saturating_add_unsigned));
        }
        Arc::new(Self {
            kind,
            name,
            shared: shared.clone(),
            _commit_fields: CacheLineBoundary::default(),
            atomic_counts,
            capacity: AtomicU64::new(u64::MAX),
            sealed: AtomicBool::new(false),
            next_serial: AtomicU64::new(shared.first_serial),
            dequeue_lock: CachePadded::default(),
            may_have_flows: AtomicBool::new(kind == QueueKind::Inbox && stored.pending > 0),
            flow_cache: LazyLock::new(Box::default),
            inherited_counts: Default::default(),
            schedule_cache: Mutex::new(schedule_cache::ScheduleCache::new(stored.pending)),
            successor_cache: Mutex::default(),
            wants_ready_messages: AtomicBool::new(true).into(),
        })
    }

    #[inline]
    pub(crate) fn wants_ready_messages(&self) -> bool {
        self.wants_ready_messages.load(Ordering::SeqCst)
    }

    pub(crate) fn set_wants_ready_messages(&self, wants: bool) {
        // Every commit to the queue reads the flag, so it is written only when it changes.
        if self.wants_ready_messages() != wants {
            self.wants_ready_messages.store(wants, Ordering::SeqCst);
        }
    }

    #[inline]
    pub(crate) fn name_entry<'a>(&'a self, id: &'a MessageId) -> EntryName<'a> {
        self.kind.name_entry(&self.name, id)
    }

    pub(crate) fn counts(&self) -> Counts {
        self.atomic_counts.load()
    }

    /// Returns `true` if the queue is empty and nothing else, such as a transaction, refers to it.
    pub(crate) fn is_unused(self: &Arc<Self>) -> bool {
        let is_unshared = Arc::strong_count(self) == 1;
        fence(Ordering::Acquire);
        is_unshared && self.counts() == Counts::default()
    }

    pub(crate) fn set_capacity(&self, capacity: u64) {
        self.capacity.store(capacity, Ordering::Relaxed);
    }

    pub(crate) fn has_capacity(&self) -> bool {
        self.counts().pending < self.capacity.load(Ordering::Relaxed)
    }

    pub(crate) fn set_sealed(&self, sealed: bool) {
        self.sealed.store(sealed, Ordering::SeqCst);
    }

    pub(crate) fn is_sealed(&self) -> bool {
        self.sealed.load(Ordering::SeqCst)
    }

    /// If the message was pending when the store was opened, counts it and returns a lower bound on
    /// how many such messages the previous engine would have dequeued before it.
    pub(crate) fn count_inherited(&self, metadata: &EntryMetadata) -> Option<u64> {
        // Neither the streaks of the priorities nor the turns of resident flows are stored.
        let (index, max_displacement) = match metadata.flow {
            Some(flow) => (flow.priority_index(), flow::MAX_RESIDENT_FLOWS as u64),
            None => (Priority::ALL.len(), 0),
        };
        (metadata.serial < self.shared.first_serial).then(|| {
            let count = self.inherited_counts[index].fetch_add(1, Ordering::Relaxed);
            count.saturating_sub(max_displacement)
        })
    }

    #[inline]
    fn lock_schedule_cache(&self) -> MutexGuard<'_, schedule_cache::ScheduleCache> {
        spin_then_lock(|| self.schedule_cache.try_lock(), || self.schedule_cache.lock())
    }

    /// Returns the maximum number of entries in each of this queue's caches.
    fn cache_quota(&self) -> usize {
        let queue_count = self.shared.queue_count.load(Ordering::Relaxed);
        (self.shared.total_cache_entries / queue_count.clamp(MIN_CACHE_SHARES, MAX_CACHE_SHARES))
            .max(2)
    }

    pub(crate) fn allocate_serial(&self) -> u64 {
        self.next_serial.fetch_add(1, Ordering::Relaxed)
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        self.shared.queue_count.fetch_sub(1, Ordering::Relaxed);
    }
}
