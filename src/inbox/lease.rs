//! The life cycle of a lease. It ends once: its holder's commit settles it, or the engine revokes it.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use crossbeam_utils::atomic::AtomicCell;
use event_listener::Listener;
use parking_lot::Mutex;

use super::dead_letter::HookTiming;
use super::{Consumer, ConsumerState, Inbox, InboxState, LeasedMessage, Settlement};
use crate::catalog::MessagingEntity;
use crate::error::Error;
use crate::message::{Failure, InboxMessage};
use crate::poison::IsolationPermit;
use crate::queue::{DequeuedEntry, ScheduleKey};
use crate::runtime::{Action, MAX_STUCK_CALLS_PER_MESSAGE, Severity, deadline_after};
use crate::services::Services;
use crate::store::AbortHandle;
use crate::transaction::{CommitMode, commit_change};
use crate::util::notifier::Notifier;

/// A cancellation token. It fires when the lease ends, the inbox is stopping, or a transaction
/// cancels, reschedules or replaces the message.
#[derive(Clone, Default)]
pub struct Cancellation(Arc<(AtomicBool, Notifier)>);

impl Cancellation {
    /// Whether it has fired.
    pub fn is_cancelled(&self) -> bool {
        self.0.0.load(Ordering::SeqCst)
    }

    /// Blocks until it fires, for at most `timeout`. Returns `true` if it has fired.
    pub fn wait_timeout(&self, timeout: Duration) -> bool {
        let listener = self.0.1.listen_blocking();
        match deadline_after(timeout) {
            _ if self.is_cancelled() => {}
            Some(deadline) => _ = listener.wait_deadline(deadline),
            None => listener.wait(),
        }
        self.is_cancelled()
    }

    /// Completes when it fires.
    pub async fn cancelled(&self) {
        self.0.1.await_condition(|| self.is_cancelled()).await;
    }

    pub(super) fn fire(&self) {
        self.0.0.store(true, Ordering::SeqCst);
        self.0.1.notify_all();
    }
}

impl fmt::Debug for Cancellation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Cancellation").field(&self.is_cancelled()).finish()
    }
}

const HELD: u8 = 0;
const SETTLED: u8 = 1;
const REVOKED: u8 = 2;

/// The engine's state for one lease.
pub(crate) struct LeaseState {
    pub(crate) entity: Arc<MessagingEntity>,
    /// The inbox's options when the lease began.
    pub(super) options: Arc<Inbox>,
    pub(super) dequeued: DequeuedEntry,
    pub(super) message: InboxMessage,
    /// Its index in `ConsumerState::leases`.
    index: usize,
    /// Held until the lease ends, if the message is suspected of crashing the process.
    isolation_permit: Mutex<Option<IsolationPermit>>,
    pub(super) cancellation: Cancellation,
    pub(super) timing: Mutex<LeaseTiming>,
    status: AtomicU8,
}

#[derive(Clone)]
pub(super) struct LeaseTiming {
    /// By the monotonic clock.
    pub(super) deadline: Duration,
    pub(super) holder: Holder,
    /// Set when the holder abandons the lease: the settlement to commit in its place.
    on_drop: Option<Settlement>,
}

/// What is working on a leased message.
#[derive(Clone)]
pub(super) enum Holder {
    /// It has not reached the application yet, so its expiry counts no attempt.
    Engine,
    Puller,
    Handler(Arc<WorkerHandle>),
    /// A batch handler, together with other messages.
    Batch(Arc<WorkerHandle>),
}

/// The part of a pump's worker that its leases refer to, so that revoking one replaces the worker.
#[derive(Default)]
pub(super) struct WorkerHandle {
    pub(super) abort_handle: AbortHandle,
    /// The thread that is inside the worker's handler now, if any.
    thread: AtomicCell<Option<ThreadId>>,
    is_released: AtomicBool,
    revoked: Notifier,
}

impl WorkerHandle {
    #[inline]
    pub(super) fn run_on_current_thread<T>(&self, call: impl FnOnce() -> T) -> T {
        self.thread.store(Some(thread::current().id()));
        let result = call();
        self.thread.store(None);
        result
    }

    pub(super) fn occupies_thread(&self) -> bool {
        self.thread.load().is_some()
    }

    /// Completes when `lease`, whose holder is this worker, has ended.
    pub(super) async fn await_revocation(&self, lease: &LeaseState) {
        self.revoked.await_condition(|| !lease.is_held()).await;
    }

    /// Stops counting the worker towards the concurrency limit, and returns `true` the first time.
    /// The caller must call [`Consumer::schedule`] afterwards.
    pub(super) fn release_slot(&self, inbox: &InboxState) -> bool {
        let is_first = !self.is_released.swap(true, Ordering::SeqCst);
        if is_first {
            let mut state = inbox.state.lock();
            state.worker_count -= 1;
            inbox.queue.set_wants_ready_messages(true);
        }
        is_first
    }
}

impl LeaseState {
    pub(super) fn new(
        entity: &Arc<MessagingEntity>,
        options: &Arc<Inbox>,
        (dequeued, message): (DequeuedEntry, InboxMessage),
        index: usize,
        deadline: Duration,
        isolation_permit: Option<IsolationPermit>,
    ) -> Arc<Self> {
        Arc::new(Self {
            entity: entity.clone(),
            options: options.clone(),
            dequeued,
            message,
            index,
            isolation_permit: Mutex::new(isolation_permit),
            cancellation: Cancellation::default(),
            timing: Mutex::new(LeaseTiming { deadline, holder: Holder::Engine, on_drop: None }),
            status: AtomicU8::new(HELD),
        })
    }

    /// Returns the attempt number, from 1.
    pub(super) fn get_attempt(&self) -> u32 {
        self.dequeued.entry.metadata.failure_count().saturating_add(1)
    }

    pub(crate) fn is_held(&self) -> bool {
        self.status.load(Ordering::SeqCst) == HELD
    }

    pub(super) fn is_settled(&self) -> bool {
        self.status.load(Ordering::SeqCst) == SETTLED
    }

    /// Returns `true` if the message is suspected of crashing the process.
    pub(super) fn is_isolated(&self) -> bool {
        self.isolation_permit.lock().is_some()
    }

    /// Makes the timer task revoke the lease with `settlement`, unless it has ended or been
    /// abandoned. It neither blocks nor takes the inbox's lock.
    #[inline]
    pub(super) fn abandon(&self, settlement: Settlement) {
        if self.is_held() {
            self.timing.lock().on_drop.get_or_insert(settlement);
            self.entity.inbox.has_abandoned_leases.store(true, Ordering::SeqCst);
            self.entity.inbox.timer_task.schedule();
        }
    }

    /// Moves the deadline to `timeout` from now.
    pub(super) fn set_timeout(&self, services: &Arc<Services>, timeout: Duration) {
        let deadline = services.env.clock.elapsed().saturating_add(timeout);
        self.timing.lock().deadline = deadline;
        let consumer = Consumer::new(services, &self.entity);
        consumer.check_leases_at(&mut consumer.inbox.state.lock(), deadline);
    }

    /// Ends the lease for its holder. Returns `true` if it was still held.
    pub(crate) fn mark_settled(&self) -> bool {
        self.try_end(SETTLED)
    }

    fn try_end(&self, status: u8) -> bool {
        self.status.compare_exchange(HELD, status, Ordering::SeqCst, Ordering::SeqCst).is_ok()
    }

    /// Returns a failed attempt, or while the inbox is stopping, a release that costs no attempt.
    pub(super) fn make_failure(&self, error: String) -> Settlement {
        if self.cancellation.is_cancelled() { Settlement::Release } else { Settlement::Fail(error) }
    }

    /// Returns the settlement for the error of a handler.
    pub(super) fn classify_failure(&self, failure: &Failure) -> Settlement {
        match (failure.as_reject(), failure.as_engine_error()) {
            (Some(reject), _) => Settlement::Reject(reject.clone()),
            (_, Some(Error::Backpressured(_))) => Settlement::RetryUncounted,
            _ => self.make_failure(failure.format_message()),
        }
    }

    fn get_worker(&self) -> Option<Arc<WorkerHandle>> {
        match &self.timing.lock().holder {
            Holder::Handler(worker) | Holder::Batch(worker) => Some(worker.clone()),
            Holder::Puller | Holder::Engine => None,
        }
    }

    fn is_held_by_current_thread(&self) -> bool {
        self.get_worker().is_some_and(|it| it.thread.load() == Some(thread::current().id()))
    }
}

impl Consumer<'_> {
    /// Cleans up after a lease whose settlement has been committed.
    pub(crate) fn finish_lease(self, lease: &LeaseState, settlement: &Settlement) {
        let Self { services, entity, inbox } = self;
        inbox.state.lock().leases.try_remove(lease.index);
        drop(lease.isolation_permit.lock().take());
        let error = match settlement {
            Settlement::Release => {
                inbox.queue.undo_dequeue(lease.dequeued.schedule_key, &lease.message.id);
                return self.schedule();
            }
            Settlement::Fail(error) => Some(error.as_str()),
            Settlement::Reject(reject) => Some(reject.reason()),
            Settlement::Complete
            | Settlement::Moved
            | Settlement::Defer
            | Settlement::RetryUncounted => None,
        };
        if let Some(error) = error {
            services.runtime.errors.warn(
                &entity.name,
                Action::Handle,
                Some(&lease.message.id),
                error,
            );
        }
        inbox.queue.finish_dequeue(lease.dequeued.schedule_key);
        // A pull consumer may be waiting for a lease to end.
        if inbox.consumer_flags().limits_leases {
            self.schedule();
        }
    }

    /// Ends a worker's lease after its transaction has failed with `error`.
    pub(super) fn abandon_after_error(self, lease: &LeaseState, error: &Error) {
        if matches!(error, Error::NotCommitted(_) | Error::OutcomeUnknown(_)) {
            self.back_off_after_error(Some(&lease.message.id), error);
        }
        let failure = error.is_caused_by_work().then(|| lease.make_failure(error.to_string()));
        lease.abandon(failure.unwrap_or(Settlement::Release));
    }

    /// Ensures that the leases are checked by the monotonic `time`.
    #[inline]
    pub(super) fn check_leases_at(self, state: &mut ConsumerState, time: Duration) {
        if state.lease_check_time.is_none_or(|earlier| time < earlier) {
            state.lease_check_time = Some(time);
            self.inbox.timer_task.schedule_at(time);
        }
    }

    /// Revokes the leases that have been abandoned or have passed their deadline.
    pub(super) fn expire_leases(self) {
        let now = self.services.runtime.now().monotonic;
        let has_abandoned = self.inbox.has_abandoned_leases.swap(false, Ordering::SeqCst);
        let mut state = self.inbox.state.lock();
        // The task also runs for each rate-limit token, and there may be many leases.
        match state.lease_check_time {
            Some(time) if now < time && !has_abandoned => {
                return self.inbox.timer_task.schedule_at(time);
            }
            _ => state.lease_check_time = None,
        }
        drop(state);
        let mut next_deadline = None;
        for lease in self.inbox.list_leases() {
            let LeaseTiming { deadline, holder, on_drop } = lease.timing.lock().clone();
            let settlement = match (on_drop, holder) {
                (_, Holder::Batch(_)) if deadline <= now && lease.is_held() => {
                    self.inbox.state.lock().batches.unbatched_count += 1;
                    Settlement::Release
                }
                (Some(settlement), _) => settlement,
                (None, _) if now < deadline => {
                    next_deadline = next_deadline.into_iter().chain([deadline]).min();
                    continue;
                }
                (None, Holder::Engine | Holder::Batch(_)) => Settlement::Release,
                (None, Holder::Puller | Holder::Handler(_)) => {
                    lease.make_failure("the lease ended".to_owned())
                }
            };
            self.revoke(&lease, settlement, CommitMode::Ticket);
        }
        if let Some(deadline) = next_deadline {
            self.check_leases_at(&mut self.inbox.state.lock(), deadline);
        }
    }

    /// Returns the error for an attempt that must fail without a call, if this is one.
    #[inline]
    pub(super) fn check_stuck_calls(self, leased: &LeasedMessage) -> Option<String> {
        let count_stuck =
            || self.inbox.state.lock().stuck_calls.count_for(&leased.lease.message.id);
        (leased.lease.get_attempt() > 1 && count_stuck() >= MAX_STUCK_CALLS_PER_MESSAGE).then(
            || {
                format!(
                    "{MAX_STUCK_CALLS_PER_MESSAGE} earlier calls for this message have not returned"
                )
            },
        )
    }

    /// Ends `lease`, whose holder can then neither read nor commit, and commits `settlement`.
    fn revoke(self, lease: &Arc<LeaseState>, settlement: Settlement, mode: CommitMode) {
        if !lease.try_end(REVOKED) {
            return;
        }
        if let Some(worker) = lease.get_worker() {
            worker.abort_handle.abort();
            // A handler that occupies a thread may never return, so another worker replaces it.
            let is_stuck = worker.thread.load().is_some_and(|id| id != thread::current().id());
            if worker.release_slot(self.inbox) && is_stuck {
                self.add_stuck_call(lease, &worker);
            }
            worker.revoked.notify_all();
        }
        lease.cancellation.fire();
        let is_settled =
            commit_change(self.services, mode, |tx| match tx.load_leased_entry(lease)? {
                Some(entry) => {
                    tx.apply_settlement(lease, &entry, &settlement, HookTiming::Later).map(|_| true)
                }
                None => Ok(false),
            });
        if let Err(error) = &is_settled {
            self.back_off_after_error(Some(&lease.message.id), error);
        }
        self.finish_lease(
            lease,
            if matches!(is_settled, Ok(true)) { &settlement } else { &Settlement::Release },
        );
        self.schedule();
    }

    fn add_stuck_call(self, lease: &LeaseState, worker: &Arc<WorkerHandle>) {
        let (mut state, concurrency) = (self.inbox.state.lock(), lease.options.get_concurrency());
        let was_at_limit = state.stuck_calls.is_at_limit(concurrency);
        state.stuck_calls.add(&lease.message.id, worker);
        let (is_at_limit, count) =
            (state.stuck_calls.is_at_limit(concurrency), state.stuck_calls.count());
        drop(state);
        let runtime = &self.services.runtime;
        if is_at_limit && !was_at_limit && runtime.check_running().is_ok() {
            let error = format!(
                "{count} handlers have outlived their leases; no more start until one returns"
            );
            runtime.errors.report(Severity::Error, &self.entity.name, Action::Handle, None, &error);
        }
    }
}

/// Returns `true` if the entry of `lease` has been removed or moved, which
/// [`cancel_removed_leases`] misses before the lease has a holder. The holder's commit reports a
/// read error.
pub(super) fn is_entry_removed(services: &Services, lease: &LeaseState) -> bool {
    let view = services.store.begin(None);
    matches!(lease.dequeued.reload(&view, &lease.entity.inbox.queue), Ok(None))
}

/// Fires the cancellation of each lease on one of the `removed` entries. A batch runs on without
/// the message instead.
#[inline]
pub(crate) fn cancel_removed_leases<'a>(
    removed: impl Iterator<Item = (&'a Arc<MessagingEntity>, ScheduleKey)>,
) {
    let mut keys_by_inbox = BTreeMap::new();
    for (entity, key) in removed.filter(|(entity, key)| entity.inbox.queue.is_dequeued(*key)) {
        keys_by_inbox.entry(&entity.name).or_insert((entity, BTreeSet::new())).1.insert(key);
    }
    for (entity, keys) in keys_by_inbox.into_values() {
        for lease in entity.inbox.list_leases() {
            if keys.contains(&lease.dequeued.schedule_key)
                && matches!(lease.timing.lock().holder, Holder::Puller | Holder::Handler(_))
            {
                lease.cancellation.fire();
            }
        }
    }
}

/// Cancels the leases of inboxes that no longer grant any, and revokes those that outlast
/// `deadline`. It does not wait for the lease of the calling handler.
pub(crate) fn stop_consuming(
    services: &Arc<Services>,
    entities: &[Arc<MessagingEntity>],
    deadline: Option<Instant>,
) {
    let mut leases: Vec<_> =
        entities.iter().flat_map(|entity| entity.inbox.cancel_leases()).collect();
    leases.retain(|lease| !lease.is_held_by_current_thread());
    services.runtime.wait_until(deadline, || {
        services.store.check_health().is_err() || !leases.iter().any(|lease| lease.is_held())
    });
    for lease in &leases {
        Consumer::new(services, &lease.entity).revoke(lease, Settlement::Release, CommitMode::Try);
    }
}
