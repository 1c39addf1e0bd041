//! Inboxes: admitting messages, and consuming them through handlers or pull consumers.
//!
//! | Step | File |
//! |---|---|
//! | A delivery is deduplicated and accepted | `admission`, `dedup` |
//! | The commit wakes a worker or a pull consumer | `consumer` |
//! | It leases the next due message | `acquire` |
//! | The application works on it | `pump` with `routes`, `handler` and `batch`, or `pull` |
//! | The result is committed | `settlement`, `retry` |
//! | Or the lease or the message expires | `expiry`, `lease` |
//! | A message that has failed is dead-lettered | `dead_letter` |
//!
//! A settlement commits only while its lease is held and its entry is as it was leased. So however
//! leases overlap or end, a message's effects commit once.

mod acquire;
pub(crate) mod admission;
mod async_context;
mod batch;
mod consumer;
mod context;
mod dead_letter;
pub(crate) mod dedup;
mod expiry;
#[cfg(test)]
mod golden_tests;
mod handler;
mod lease;
mod options;
mod pull;
mod pump;
mod retry;
mod routes;
mod settlement;
mod stuck_calls;
mod wait_cause;

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Weak};
use std::time::Duration;

use crossbeam_utils::atomic::AtomicCell;
use parking_lot::{Mutex, RwLock};
use slab::Slab;

use acquire::LeasedMessage;
pub use async_context::{AsyncContext, Commit};
pub use batch::{BatchContext, Batching};
pub(crate) use consumer::Consumer;
pub use context::{Context, MessageContext, SinkAnswer};
pub use lease::Cancellation;
pub(crate) use lease::{LeaseState, cancel_removed_leases, stop_consuming};
pub use options::Inbox;
pub(crate) use pull::EngineRef;
pub use pull::{Lease, Puller};
pub(crate) use retry::Settlement;
pub(crate) use wait_cause::find_wait_cause;

use crate::catalog::MessagingEntity;
use crate::queue::{Queue, QueueEvent, ScheduleKind};
use crate::runtime::{Task, ThreadQuota};
use crate::services::Services;
use crate::store::{Barrier, Durability, SeqNo};
use crate::timers::RateLimit;
use crate::transaction::Watchdog;
use crate::util::notifier::Notifier;
use crate::util::striped::CacheLineBoundary;

/// An inbox's in-memory state. What a delivery reads comes first, apart from what consumers write.
#[repr(C)]
pub(crate) struct InboxState {
    pub(crate) queue: Arc<Queue>,
    consumer_flags: AtomicCell<ConsumerFlags>,
    /// Ends leases, and wakes a consumer when a message becomes due. Its backoff is the consumers'.
    timer_task: Arc<Task>,
    /// Expires messages. It is separate because it runs `on_dead_letter`, which may block.
    expiry_task: Arc<Task>,
    _consumer_fields: CacheLineBoundary,
    /// `None` if this engine does not consume from the inbox. Replaced only under `state`.
    options: RwLock<Option<Arc<Inbox>>>,
    /// A copy of the option, which each message reads without a lock.
    durability: AtomicCell<Durability>,
    state: Mutex<ConsumerState>,
    has_abandoned_leases: AtomicBool,
    /// Notified when a pull consumer may find a message.
    message_available: Notifier,
    threads: Arc<ThreadQuota>,
    /// Armed while the expiry task runs `on_dead_letter`.
    watchdog: Watchdog,
}

/// What a delivery or a settlement needs of the options, readable without a lock.
#[derive(Clone, Copy, Default)]
#[repr(align(4))]
struct ConsumerFlags {
    has_sinks: bool,
    /// It has handlers, or is pulled.
    has_consumers: bool,
    /// It is pulled, with a `max_concurrent_calls`, or it has a `max_concurrent_calls_per_key`.
    limits_leases: bool,
}

impl ConsumerFlags {
    fn of(inbox: Option<&Inbox>) -> Self {
        inbox.map_or_default(|inbox| Self {
            has_sinks: inbox.has_sinks(),
            has_consumers: inbox.has_handlers() || inbox.is_pulled,
            limits_leases: inbox.is_pulled && inbox.get_concurrency() < usize::MAX
                || inbox.max_concurrent_calls_per_key.is_some(),
        })
    }
}

#[derive(Default)]
struct ConsumerState {
    /// The pump's workers, without those that are stuck in a handler whose lease has ended.
    worker_count: usize,
    leases: Slab<Arc<LeaseState>>,
    /// No lease has an earlier deadline.
    lease_check_time: Option<Duration>,
    batches: batch::WaitingBatches,
    rate_limit: Option<RateLimit>,
    /// The commit of the rate limit's last reservation. No message is handed out before it is durable.
    rate_seqno: SeqNo,
    stuck_calls: stuck_calls::StuckCalls,
}

impl InboxState {
    pub(crate) fn new(
        services: &Arc<Services>,
        entity: &Weak<MessagingEntity>,
        queue: Arc<Queue>,
    ) -> Self {
        queue.set_capacity(options::DEFAULT_CAPACITY);
        Self {
            queue,
            consumer_flags: AtomicCell::default(),
            timer_task: services.create_task(entity, |services, entity| {
                Consumer::new(services, entity).run_timer_task();
            }),
            expiry_task: services.create_task(entity, |services, entity| {
                Consumer::new(services, entity).run_expiry_task();
            }),
            _consumer_fields: CacheLineBoundary::default(),
            options: RwLock::default(),
            durability: AtomicCell::new(Durability::Synced),
            state: Mutex::default(),
            has_abandoned_leases: AtomicBool::new(false),
            message_available: Notifier::default(),
            threads: ThreadQuota::new(&services.runtime.thread_budget),
            watchdog: Watchdog::new(
                services,
                entity,
                |entity| &entity.inbox.watchdog,
                |timeout| format!("expiries have waited {timeout:?} for an `on_dead_letter` hook"),
            ),
        }
    }

    /// Returns `true` if `event` must be passed to [`Consumer::handle_new_messages`]. While all
    /// workers are busy, a new message need not be: each worker checks again as it exits.
    #[inline]
    pub(crate) fn has_new_work(queue: &Queue, event: QueueEvent) -> bool {
        event.has_inserted(&ScheduleKind::WORK) && queue.wants_ready_messages()
            || event.expiry.is_some()
    }

    #[inline]
    pub(crate) fn get_options(&self) -> Option<Arc<Inbox>> {
        self.options.read().clone()
    }

    /// Returns what a consumer waits for before it gets a message that depends on `seqno`.
    #[inline]
    fn make_barrier(&self, seqno: SeqNo) -> Barrier {
        Barrier::for_task(seqno, self.durability.load())
    }

    pub(crate) fn set_options(&self, inbox: Option<Inbox>, rate_limit: Option<RateLimit>) {
        let mut state = self.state.lock();
        if let Some(inbox) = &inbox {
            self.durability.store(inbox.durability);
            self.queue.set_capacity(inbox.capacity);
            self.queue.set_max_dequeued_per_key(inbox.max_concurrent_calls_per_key);
            state.rate_limit = rate_limit;
        }
        self.consumer_flags.store(ConsumerFlags::of(inbox.as_ref()));
        self.queue.set_wants_ready_messages(true);
        let old = std::mem::replace(&mut *self.options.write(), inbox.map(Arc::new));
        let batches = state.batches.take_all();
        // The application's callbacks are dropped under no lock.
        drop((state, old, batches));
    }

    /// Returns `true` if its messages wait for replication in the low-latency mode too.
    pub(crate) fn waits_for_replication(&self) -> bool {
        self.durability.load() == Durability::Replicated
    }

    pub(crate) fn has_sinks(&self) -> bool {
        self.consumer_flags().has_sinks
    }

    #[inline]
    fn consumer_flags(&self) -> ConsumerFlags {
        self.consumer_flags.load()
    }

    /// Makes the pump and the pull consumers check for work.
    pub(crate) fn wake(&self) {
        self.message_available.notify_all();
        if self.queue.counts().pending > 0 {
            self.timer_task.schedule();
            self.expiry_task.schedule();
        }
    }

    /// Wakes the pull consumers and fires every lease's cancellation. Returns those leases.
    pub(crate) fn cancel_leases(&self) -> Vec<Arc<LeaseState>> {
        self.message_available.notify_all();
        let leases = self.list_leases();
        for lease in &leases {
            lease.cancellation.fire();
        }
        self.release_waiting_batches();
        leases
    }

    fn release_waiting_batches(&self) {
        // Bound, so that they are dropped after the lock is.
        let _batches = self.state.lock().batches.take_all();
    }

    pub(crate) fn count_leases(&self) -> usize {
        self.state.lock().leases.len()
    }

    /// Returns the number of handlers and hooks that have outlived the lease duration.
    pub(crate) fn count_stuck_calls(&self) -> usize {
        usize::from(self.watchdog.has_fired()) + self.state.lock().stuck_calls.count()
    }

    fn list_leases(&self) -> Vec<Arc<LeaseState>> {
        self.state.lock().leases.iter().map(|(_, lease)| lease.clone()).collect()
    }
}
