//! Staging the end of a lease: completing, abandoning, rejecting or deferring its message.

use std::borrow::Cow;
use std::sync::Arc;

use super::context::HandlerWrites;
use super::dead_letter::HookTiming;
use super::dedup::{record_cancellation, renew_record};
use super::handler::run_handler;
use super::retry::Disposition;
use super::{Context, Lease, LeaseState, Settlement};
use crate::catalog::MessagingEntity;
use crate::error::{Error, Result};
use crate::message::{Failure, InboxMessage, MessageId, Reject};
use crate::queue::{Entry, EntryStatus, Status};
use crate::transaction::{Event, HookResult, PostCommitAction, Transaction};

impl Transaction {
    /// Removes the pending message `id` from an inbox, and returns `true` if there was one.
    pub(crate) fn cancel_accepted(
        &mut self,
        entity: &Arc<MessagingEntity>,
        id: &MessageId,
    ) -> Result<bool> {
        let Some(entry) = self.view.txn.load(&entity.inbox.queue, id)? else { return Ok(false) };
        self.remove_accepted(entity, &entry)?;
        record_cancellation(&mut self.view.txn, &entity.name, &entry).map(|()| true)
    }

    /// Removes an inbox's `entry`, and cancels the work of a consumer that has leased it.
    pub(crate) fn remove_accepted(
        &mut self,
        entity: &Arc<MessagingEntity>,
        entry: &Entry,
    ) -> Result<()> {
        self.add_action(PostCommitAction::CancelLease(entity.clone(), entry.metadata.work_key()));
        self.view.txn.remove(&entity.inbox.queue, entry)
    }

    /// Makes a deferred message due again. Returns `true` if there was one.
    pub fn recall(&mut self, inbox: &str, id: &MessageId) -> Result<bool> {
        let entity = self.services().catalog.get_inbox(inbox)?;
        self.with_savepoint(|tx| {
            let (txn, queue) = (&mut tx.view.txn, &entity.inbox.queue);
            let Some(entry) = txn
                .load(queue, id)?
                .filter(|entry| Status::of(&entry.metadata) == Status::Deferred)
            else {
                return Ok(false);
            };
            // The lease that deferred it may still have the schedule key for its old time.
            let time = if txn.now == entry.metadata.time { txn.now.next() } else { txn.now };
            txn.update(queue, &entry, &entry.metadata.clone().moved_to(EntryStatus::Ready, time))
                .map(|()| true)
        })
    }

    /// Completes a leased message with this transaction. If the lease has ended, the whole
    /// transaction fails with [`Error::LeaseEnded`], as it does for the other ways to settle.
    pub fn complete(&mut self, lease: &Lease) -> Result<()> {
        self.settle_lease(lease, Settlement::Complete)
    }

    /// Ends a lease as a failed attempt. The message is retried after a backoff.
    pub fn abandon(&mut self, lease: &Lease, error: impl Into<Failure>) -> Result<()> {
        self.settle_lease(lease, lease.leased.lease.make_failure(error.into().format_message()))
    }

    /// Makes a leased message a dead letter.
    pub fn reject(&mut self, lease: &Lease, reject: Reject) -> Result<()> {
        self.settle_lease(lease, Settlement::Reject(reject))
    }

    /// Defers a leased message: it stays pending until it is recalled or received by id.
    pub fn defer(&mut self, lease: &Lease) -> Result<()> {
        self.settle_lease(lease, Settlement::Defer)
    }

    /// Returns `true` if `lease` can still be settled: it has not ended, and its message has not been
    /// cancelled. If that changes before the commit, the transaction runs again.
    pub fn holds_lease(&mut self, lease: &Lease) -> Result<bool> {
        Arc::ptr_eq(&lease.engine.services, self.services()).ok_or(Error::LeaseEnded)?;
        let state = &lease.leased.lease;
        let is_held = state.is_held() && self.load_leased_entry(state)?.is_some();
        if is_held {
            self.add_action(PostCommitAction::DependOnLease(state.clone()));
        }
        Ok(is_held)
    }

    /// Settles a pulled batch, by calling `handler` for each lease as the pump calls a
    /// [handler](crate::Inbox::on_any). Returns the number of messages whose changes are staged.
    ///
    /// A failure undoes only that message's changes, and charges only that message. A lease that is
    /// not [held](Self::holds_lease) is skipped.
    pub fn handle_each(
        &mut self,
        leases: &[Lease],
        mut handler: impl FnMut(&InboxMessage, &mut Context<'_>) -> Result<(), Failure>,
    ) -> Result<usize> {
        self.with_savepoint(|tx| {
            let mut handled_count = 0;
            for lease in leases {
                if tx.holds_lease(lease)? {
                    let writes = tx.run_callback("a handler", lease, |tx| {
                        run_handler(tx, &lease.leased, |context| handler(lease, context))
                    })??;
                    handled_count += usize::from(writes == HandlerWrites::Commit);
                }
            }
            Ok(handled_count)
        })
    }

    fn settle_lease(&mut self, lease: &Lease, settlement: Settlement) -> Result<()> {
        self.continue_trace(lease);
        let settled = self.with_savepoint(|tx| {
            let is_ours = Arc::ptr_eq(&lease.engine.services, tx.services());
            let entry = tx
                .load_leased_entry(&lease.leased.lease)?
                .filter(|_| is_ours)
                .ok_or(Error::LeaseEnded)?;
            tx.settle(&lease.leased.lease, &entry, settlement)
        });
        // Even if the closure goes on, work done under a lease that has ended must not commit.
        settled.inspect_err(|error| {
            if matches!(error, Error::LeaseEnded) {
                self.add_action(PostCommitAction::FailLeaseEnded);
            }
        })
    }

    /// Returns the entry of `lease`, unless it has been cancelled, rescheduled or settled.
    pub(super) fn load_leased_entry<'a>(
        &self,
        lease: &'a LeaseState,
    ) -> Result<Option<Cow<'a, Entry>>> {
        lease.dequeued.reload(&self.view.txn.store, &lease.entity.inbox.queue)
    }

    /// Stages a settlement, on condition that the lease is still held when it commits.
    pub(crate) fn settle(
        &mut self,
        lease: &Arc<LeaseState>,
        entry: &Entry,
        settlement: Settlement,
    ) -> Result<()> {
        let timing = HookTiming::Now(Some(&lease.options));
        let settlement =
            match (self.apply_settlement(lease, entry, &settlement, timing)?, settlement) {
                (HookResult::Handled, Settlement::Reject(_)) => Settlement::Complete,
                (_, settlement) => settlement,
            };
        self.add_action(PostCommitAction::EndLease(lease.clone(), settlement));
        Ok(())
    }

    pub(super) fn apply_settlement(
        &mut self,
        lease: &LeaseState,
        entry: &Entry,
        settlement: &Settlement,
        timing: HookTiming<'_>,
    ) -> Result<HookResult> {
        if let Some(event) = Event::from_settlement(settlement) {
            self.count_event(event);
        }
        let (services, txn) = (&self.view.services, &mut self.view.txn);
        let queue = &lease.entity.inbox.queue;
        let get_time_and_random = || (services.runtime.now(), services.env.random.next());
        match lease.options.retry_policy.settle(
            txn,
            queue,
            entry,
            settlement,
            get_time_and_random,
        )? {
            Disposition::Pending => {}
            Disposition::Completed => {
                renew_record(txn, &queue.name, entry, services.options.window)?
            }
            Disposition::Dead(letter) => {
                return self.dead_letter_entry(&lease.entity, entry, *letter, timing);
            }
        }
        Ok(HookResult::Done)
    }
}
