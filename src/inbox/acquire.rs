//! Leasing the next due message.

use std::sync::Arc;
use std::time::Duration;

use super::dead_letter::HookTiming;
use super::{Consumer, Inbox, LeaseState, Settlement};
use crate::catalog::CatalogEntry;
use crate::error::Result;
use crate::message::DeadReason;
use crate::poison::{CallbackKind, Isolation, PoisonCheck, check_poison, report_poison};
use crate::queue::{ContentView, DequeuedEntry, EntryStatus};
use crate::runtime::Action;
use crate::store::SeqNo;
use crate::transaction::{CommitMode, run_transaction, update_dequeued};

/// A leased message. The application may see it once `seqno` is durable. Dropping it releases a
/// lease that is still held.
pub(super) struct LeasedMessage {
    pub(super) lease: Arc<LeaseState>,
    pub(super) seqno: SeqNo,
}

impl Drop for LeasedMessage {
    #[inline]
    fn drop(&mut self) {
        self.lease.abandon(Settlement::Release);
    }
}

pub(super) enum AcquireResult {
    Leased(LeasedMessage),
    /// The pump's next message is durable only once this sequence number is. It is still queued.
    Unsynced(SeqNo),
    /// The next message must wait while another is isolated.
    Blocked,
    Empty,
}

impl Consumer<'_> {
    /// Leases the message that has been due for longest, if the inbox may lease one now.
    pub(super) fn acquire(self, options: &Arc<Inbox>, mode: CommitMode) -> Result<AcquireResult> {
        let Self { services, entity, inbox } = self;
        let (queue, guard) = (&inbox.queue, inbox.queue.lock_dequeue(&services.store));
        loop {
            services.runtime.check_running()?;
            if let Some(time) = services.runtime.errors.get_backpressure(&entity.name) {
                inbox.timer_task.back_off_until(time);
            }
            let state = inbox.state.lock();
            let is_at_lease_limit =
                options.is_pulled && state.leases.len() >= options.get_concurrency();
            if entity.is_paused()
                || is_at_lease_limit
                || self.get_throttle_deadline(&state).is_some()
            {
                return Ok(AcquireResult::Empty);
            }
            drop(state);

            let now = services.env.clock.now();
            let Some((dequeued, view)) = guard.dequeue_due(now)? else {
                return Ok(AcquireResult::Empty);
            };
            let (id, key, metadata) =
                (&dequeued.entry.id, dequeued.schedule_key, &dequeued.entry.metadata);
            if metadata.expiry.is_some_and(|time| time <= now) {
                drop(view);
                self.dead_letter_message(
                    &dequeued,
                    mode,
                    &DeadReason::PastExpiry,
                    HookTiming::Later,
                )?;
            } else if metadata.awaited_ordering_key().is_some() {
                drop(view);
                // It has become due, so it joins the queue of its ordering key.
                update_dequeued(services, queue, id, key, mode, |tx, entry| {
                    let ready =
                        entry.metadata.clone().moved_to(EntryStatus::Ready, entry.metadata.time);
                    tx.view.txn.update(queue, entry, &ready)
                })?;
            } else if !options.is_pulled
                && dequeued.seqno > services.store.journal().get_watermark(options.durability)
            {
                queue.undo_dequeue(key, id);
                return Ok(AcquireResult::Unsynced(dequeued.seqno));
            } else {
                match self.lease_dequeued(options, dequeued, view, mode)? {
                    AcquireResult::Empty => {}
                    result => return Ok(result),
                }
            }
        }
    }

    /// Leases `dequeued`. If it returns anything but a lease, the dequeue is finished or undone.
    pub(super) fn lease_dequeued(
        self,
        options: &Arc<Inbox>,
        mut dequeued: DequeuedEntry,
        view: ContentView,
        mode: CommitMode,
    ) -> Result<AcquireResult> {
        let Self { services, entity, inbox } = self;
        let message = dequeued.take_message(view, &inbox.queue)?;
        let (queue, entry, key) = (&inbox.queue, &dequeued.entry, dequeued.schedule_key);
        let (isolation_permit, mark_seqno) =
            match check_poison(services, queue, entry, key, CallbackKind::Work, mode)? {
                PoisonCheck::Cleared { permit, seqno } => (permit, seqno),
                PoisonCheck::Poison => {
                    self.dead_letter_message(
                        &dequeued,
                        mode,
                        &DeadReason::Poison,
                        HookTiming::Later,
                    )?;
                    report_poison(services, queue, Action::Handle, &entry.id);
                    return Ok(AcquireResult::Empty);
                }
                PoisonCheck::Blocked => {
                    self.back_off(Isolation::RETRY_INTERVAL);
                    return Ok(AcquireResult::Blocked);
                }
                PoisonCheck::Changed => return Ok(AcquireResult::Empty),
            };

        let now = services.env.clock.elapsed();
        let mut state = inbox.state.lock();
        if let Some(length) = state.rate_limit.and_then(|it| it.get_required_reservation(now)) {
            drop(state);
            let reserved = self.reserve_tokens(length, mode);
            let seqno = reserved.inspect_err(|_| queue.undo_dequeue(key, &entry.id))?;
            state = inbox.state.lock();
            state.rate_seqno = seqno;
            if let Some(limit) = &mut state.rate_limit {
                limit.reserve_until(now + length);
            }
        }
        if let Some(limit) = &mut state.rate_limit {
            limit.consume_token(now);
        }
        let seqno = dequeued.seqno.max(mark_seqno).max(state.rate_seqno);
        let deadline = now.saturating_add(options.get_lease_duration());
        let vacant = state.leases.vacant_entry();
        let lease = LeaseState::new(
            entity,
            options,
            (dequeued, message),
            vacant.key(),
            deadline,
            isolation_permit,
        );
        vacant.insert(lease.clone());
        self.check_leases_at(&mut state, deadline);
        drop(state);

        // A stop that began meanwhile has not seen this lease, and does not wait for it.
        if services.runtime.check_running().is_err() || inbox.options.read().is_none() {
            lease.cancellation.fire();
        }
        Ok(AcquireResult::Leased(LeasedMessage { lease, seqno }))
    }

    /// Stores that the rate limit gives out tokens until `length` from now, so that it holds across
    /// a restart. Returns the commit's sequence number.
    fn reserve_tokens(self, length: Duration, mode: CommitMode) -> Result<SeqNo> {
        let commit = run_transaction(self.services, mode, None, |tx| {
            let last_token_at = Some(tx.now() + length);
            tx.update_catalog_entry(self.entity, |entry| {
                entry.map(|it| CatalogEntry { last_token_at, ..it })
            })
        })?;
        commit.result.map(|()| commit.seqno)
    }
}
