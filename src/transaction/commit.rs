//! Running a closure until it commits, and applying the commit to the engine's in-memory state.

use std::sync::Arc;
use std::time::Duration;

use super::watch::WatchSender;
use super::{Event, Transaction, View};
use crate::catalog::{CatalogEntry, MessagingEntity};
use crate::error::{Error, Result};
use crate::inbox::{Consumer, LeaseState, Settlement, cancel_removed_leases};
use crate::journal::Journal;
use crate::message::{Envelope, MessageId, Outcome};
use crate::queue::{Queue, QueueChanges, ScheduleKey};
use crate::runtime::Action;
use crate::services::Services;
use crate::store::{
    AbortHandle, Barrier, BlockingPolicy, CommitError, CommitHook, Durability, SeqNo, StallReason,
    SyncMode, Txn,
};
use crate::table::Assumptions;
use crate::topics::ObserverList;

/// How long after a dead letter is added its expiry runs, so that one pass discards many.
pub(crate) const DEAD_LETTER_EXPIRY_DELAY: Duration = Duration::from_secs(1);

/// How a caller commits.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum CommitMode {
    /// Blocks during a write stall, and then performs or waits for the sync.
    Blocking,
    /// Blocks during a write stall, and leaves the sync to the flusher.
    Ticket,
    /// Like `Ticket`, for one of a burst of the engine's own commits, which can share a later sync.
    Deferred,
    /// Blocks only for another transaction's reservation, and returns any other stall.
    Async,
    /// Like `Async`, and can share a later sync as `Deferred` does.
    AsyncDeferred,
    /// Like `Async`, for a caller that then awaits the sync.
    Awaited,
    /// Never blocks.
    Try,
}

/// An in-memory effect outside the queues, which happens only if the transaction commits.
pub(crate) enum PostCommitAction {
    UpdateCatalog(Arc<MessagingEntity>, Option<CatalogEntry>),
    /// The commit fails unless the lease is still held.
    EndLease(Arc<LeaseState>, Settlement),
    /// The transaction runs again unless the lease is still held.
    DependOnLease(Arc<LeaseState>),
    /// The transaction runs again if a worker has dequeued this key.
    DependOnNotDequeued(Arc<Queue>, ScheduleKey),
    /// The inbox's entry with this key is gone, so a consumer that is working on it should stop.
    CancelLease(Arc<MessagingEntity>, ScheduleKey),
    AddWatcher(Arc<Queue>, MessageId, Option<WatchSender>),
    NotifyWatchers(Arc<Queue>, MessageId, Outcome),
    NotifyObservers(ObserverList, Arc<Envelope>),
    /// The topic has a new subscriber.
    WakeTopic(String),
    /// An incident for `on_error`, with its inbox and message.
    ReportError(Arc<str>, Action, MessageId, String),
    /// A lease had ended when it was settled, so the whole transaction must fail.
    FailLeaseEnded,
    /// Replaces an action that is no longer needed.
    None,
}

/// A closure's result, which may be returned to the caller once `seqno` is durable.
pub(crate) struct PendingCommit<T, E> {
    pub(crate) result: Result<T, E>,
    pub(crate) seqno: SeqNo,
    pub(crate) has_written: bool,
    durability: Durability,
}

impl<T, E> PendingCommit<T, E> {
    #[inline]
    pub(crate) fn map_err<F>(self, map: impl FnOnce(E) -> F) -> PendingCommit<T, F> {
        let Self { result, seqno, has_written, durability } = self;
        PendingCommit { result: result.map_err(map), seqno, has_written, durability }
    }

    #[inline]
    pub(crate) fn get_barrier(&self) -> Barrier {
        Barrier::for_caller(self.seqno, self.durability)
    }
}

impl<T, E: From<Error>> PendingCommit<T, E> {
    pub(crate) fn wait(self, journal: &Journal, waiter: SyncMode) -> Result<T, E> {
        let sync_result = journal.wait_at(self.get_barrier(), waiter);
        self.into_result(sync_result)
    }

    pub(crate) fn into_result(self, sync_result: Result<()>) -> Result<T, E> {
        // A transaction that only read lost commits has no doubt about its own outcome.
        sync_result
            .map_err(|error| if self.has_written { error } else { error.not_committed() })?;
        self.result
    }
}

/// Commits one of the engine's own changes. It is durable on return only in `Blocking` mode.
pub(crate) fn commit_change<T>(
    services: &Arc<Services>,
    mode: CommitMode,
    work: impl FnMut(&mut Transaction) -> Result<T>,
) -> Result<T> {
    let commit = run_transaction(services, mode, None, work)?;
    if mode == CommitMode::Blocking {
        commit.wait(services.store.journal(), SyncMode::Flusher)
    } else {
        commit.result
    }
}

/// As [`try_run_transaction`], with [`Error::Busy`] for a stall.
#[inline]
pub(crate) fn run_transaction<T, E>(
    services: &Arc<Services>,
    mode: CommitMode,
    abort_handle: Option<&AbortHandle>,
    mut work: impl FnMut(&mut Transaction) -> Result<T, E>,
) -> Result<PendingCommit<T, E>> {
    try_run_transaction(services, mode, abort_handle, &mut work)?.map_err(|_| Error::Busy)
}

/// As [`try_run_transaction`], and awaits the end of each stall.
pub(crate) async fn run_transaction_async<T, E>(
    services: &Arc<Services>,
    mode: CommitMode,
    abort_handle: Option<&AbortHandle>,
    mut work: impl FnMut(&mut Transaction) -> Result<T, E>,
) -> Result<PendingCommit<T, E>> {
    loop {
        let stall_reason = match try_run_transaction(services, mode, abort_handle, &mut work)? {
            Ok(commit) => return Ok(commit),
            Err(stall_reason) => stall_reason,
        };
        services.store.wait_for_stall(stall_reason).await;
    }
}

/// Runs `work` again after each conflict, until it commits, fails, or meets a stall that `mode` does
/// not block for.
#[inline]
fn try_run_transaction<T, E>(
    services: &Arc<Services>,
    mode: CommitMode,
    abort_handle: Option<&AbortHandle>,
    work: &mut impl FnMut(&mut Transaction) -> Result<T, E>,
) -> Result<Result<PendingCommit<T, E>, StallReason>> {
    let Services { store, events, .. } = &**services;
    let mut conflicts = store.track_conflicts(abort_handle);
    loop {
        services.runtime.check_open()?;
        let mut tx = Transaction::new(View::new(services, store.begin(abort_handle)));
        let result = work(&mut tx);
        let (txn, durability) = (&mut tx.view.txn, tx.durability.unwrap_or(Durability::Synced));
        if result.is_err() || !txn.store.has_writes() && tx.actions.is_empty() {
            events.add(if result.is_ok() { &tx.events } else { &[] });
            let seqno = txn.store.seqno();
            return Ok(Ok(PendingCommit { result, seqno, has_written: false, durability }));
        }

        let (waiter, policy) = match mode {
            CommitMode::Blocking => (SyncMode::Caller, BlockingPolicy::Always),
            CommitMode::Ticket => (SyncMode::Flusher, BlockingPolicy::Always),
            CommitMode::Deferred => (SyncMode::Deferred, BlockingPolicy::Always),
            CommitMode::Async => (SyncMode::Flusher, BlockingPolicy::ReservationsOnly),
            CommitMode::AsyncDeferred => (SyncMode::Deferred, BlockingPolicy::ReservationsOnly),
            CommitMode::Awaited => (SyncMode::Task, BlockingPolicy::ReservationsOnly),
            CommitMode::Try => (SyncMode::Flusher, BlockingPolicy::Never),
        };
        let mut hook = TransactionCommitHook {
            services,
            changes: txn.changes.as_deref_mut(),
            actions: &mut tx.actions,
            has_unwatched_ends: tx.has_unwatched_ends,
            key_type_assumptions: &tx.view.key_type_assumptions,
            finished_senders: Vec::new(),
        };
        match store.commit(&mut txn.store, &mut conflicts, &mut hook, waiter, policy) {
            Ok(seqno) => {
                drop(conflicts);
                events.add(&tx.events);
                hook.wake_tasks();
                return Ok(Ok(PendingCommit { result, seqno, has_written: true, durability }));
            }
            Err(CommitError::Conflict) => events.add(&[Event::Conflict]),
            Err(CommitError::Stalled(reason)) => return Ok(Err(reason)),
            Err(CommitError::Failed(error)) => return Err(error),
        }
    }
}

/// The part of a transaction that runs under the store's commit lock.
struct TransactionCommitHook<'a> {
    services: &'a Arc<Services>,
    changes: Option<&'a mut QueueChanges>,
    actions: &'a mut [PostCommitAction],
    has_unwatched_ends: bool,
    key_type_assumptions: &'a Assumptions,
    /// Dropped after the lock is released, since that wakes their watchers.
    finished_senders: Vec<WatchSender>,
}

impl CommitHook for TransactionCommitHook<'_> {
    fn prepare(&mut self, txn: &mut Txn) -> Result<(), CommitError> {
        for action in &*self.actions {
            match action {
                PostCommitAction::DependOnLease(lease) if !lease.is_held() => {
                    return Err(CommitError::Conflict);
                }
                PostCommitAction::DependOnNotDequeued(queue, key) if queue.is_dequeued(*key) => {
                    return Err(CommitError::Conflict);
                }
                PostCommitAction::EndLease(lease, _) if lease.is_held() => {}
                PostCommitAction::EndLease(..) | PostCommitAction::FailLeaseEnded => {
                    return Err(Error::LeaseEnded.into());
                }
                // A message may have arrived since the transaction checked.
                PostCommitAction::UpdateCatalog(entity, Some(entry))
                    if entity.check_kind_change(entry.flags).is_err() =>
                {
                    return Err(CommitError::Conflict);
                }
                _ => {}
            }
        }
        if self.has_unwatched_ends && self.services.watchers.has_been_used()
            || !self.services.key_types.validate_assumptions(self.key_type_assumptions, txn)?
        {
            return Err(CommitError::Conflict);
        }
        self.changes.as_mut().map_or(Ok(()), |changes| changes.prepare(txn))
    }

    fn on_abort(&mut self) {
        if let Some(changes) = &mut self.changes {
            changes.undo_prepare();
        }
    }

    fn on_commit(&mut self, seqno: SeqNo) {
        if let Some(changes) = &mut self.changes {
            changes.apply();
        }
        let (watchers, finished) = (&self.services.watchers, &mut self.finished_senders);
        for action in &mut *self.actions {
            match action {
                PostCommitAction::UpdateCatalog(entity, entry) => entity.set_catalog_entry(*entry),
                // Revoked since the check above. The revoker finds the message gone, and cleans up.
                PostCommitAction::EndLease(lease, _) if !lease.mark_settled() => {
                    *action = PostCommitAction::None;
                }
                PostCommitAction::AddWatcher(queue, id, sender) => {
                    if let Some(sender) = sender.take() {
                        watchers.add(queue, id, sender, finished);
                    }
                }
                PostCommitAction::NotifyWatchers(queue, id, outcome) => {
                    watchers.send_outcome(queue, id, outcome, seqno, finished);
                }
                PostCommitAction::NotifyObservers(observers, envelope) => {
                    for observer in &**observers {
                        observer.push(envelope, seqno);
                    }
                }
                _ => {}
            }
        }
    }
}

impl TransactionCommitHook<'_> {
    /// Wakes the tasks that the commit has given work to. No lock is held.
    fn wake_tasks(self) {
        let services = self.services;
        for action in &*self.actions {
            match action {
                PostCommitAction::UpdateCatalog(entity, _) => entity.wake_tasks(),
                PostCommitAction::EndLease(lease, settlement) => {
                    Consumer::new(services, &lease.entity).finish_lease(lease, settlement);
                }
                PostCommitAction::NotifyObservers(observers, _) => {
                    for observer in &**observers {
                        observer.wake();
                    }
                }
                PostCommitAction::ReportError(inbox, action, id, error) => {
                    services.runtime.errors.warn(inbox, *action, Some(id), error);
                }
                PostCommitAction::WakeTopic(topic) => services.catalog.wake_topic(topic),
                _ => {}
            }
        }
        // After the leases have ended, so that a handler that moves its own message is not found.
        cancel_removed_leases(self.actions.iter().filter_map(|action| match action {
            PostCommitAction::CancelLease(entity, key) => Some((entity, *key)),
            _ => None,
        }));
        let Some(changes) = self.changes else { return };
        for (queue, event) in changes.events() {
            services.catalog.dispatch_queue_event(services, queue, event);
        }
        if let Some(task) = services.dead_letter_expiry.get()
            && changes.has_new_dead_letters()
        {
            task.schedule_at(services.env.clock.elapsed() + DEAD_LETTER_EXPIRY_DELAY);
        }
    }
}
