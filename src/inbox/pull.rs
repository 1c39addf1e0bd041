//! Receiving messages on the application's own threads and tasks.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::acquire::{AcquireResult, LeasedMessage};
use super::batch::MAX_BATCH_BYTES;
use super::lease::{Holder, is_entry_removed};
use super::{Cancellation, Consumer, Inbox};
use crate::catalog::MessagingEntity;
use crate::error::{Error, Result};
use crate::message::{InboxMessage, MessageId};
use crate::queue::Pending;
use crate::runtime::deadline_after;
use crate::services::Services;
use crate::store::{Barrier, SeqNo, SyncMode};
use crate::transaction::CommitMode;

/// An engine's services, with a reference that keeps the engine open.
#[derive(Clone)]
pub(crate) struct EngineRef {
    pub(crate) services: Arc<Services>,
    pub(crate) _close_guard: Arc<dyn Send + Sync>,
}

/// Leases messages from an inbox that is declared with [`Inbox::pull`].
///
/// Once the engine is closed or the inbox stopped, every call fails with [`Error::Closed`].
#[derive(Clone)]
pub struct Puller {
    engine: EngineRef,
    entity: Arc<MessagingEntity>,
}

/// Exclusive access to a message for a limited time, like a peek-lock or a visibility timeout.
///
/// Settle it in a transaction, with [`complete`](crate::Transaction::complete),
/// [`abandon`](crate::Transaction::abandon), [`reject`](crate::Transaction::reject) or
/// [`defer`](crate::Transaction::defer). Dropping it unsettled abandons it, without blocking.
#[must_use = "dropping a lease abandons its message"]
pub struct Lease {
    pub(super) engine: EngineRef,
    pub(super) leased: LeasedMessage,
}

/// Messages that may be returned to the application once `seqno` is durable. Until then, dropping
/// them counts no attempt.
#[derive(Default)]
struct Batch {
    messages: Vec<LeasedMessage>,
    seqno: SeqNo,
}

impl Batch {
    fn add(&mut self, leased: LeasedMessage) {
        self.seqno = self.seqno.max(leased.seqno);
        self.messages.push(leased);
    }

    fn into_leases(self, engine: &EngineRef, durable: Result<()>) -> Result<Vec<Lease>> {
        durable.map_err(Error::not_committed)?;
        let hand_over = |leased: LeasedMessage| {
            leased.lease.timing.lock().holder = Holder::Puller;
            if is_entry_removed(&engine.services, &leased.lease) {
                leased.lease.cancellation.fire();
            }
            Lease { engine: engine.clone(), leased }
        };
        Ok(self.messages.into_iter().map(hand_over).collect())
    }
}

impl Puller {
    pub(crate) fn new(engine: EngineRef, inbox: &str) -> Result<Self> {
        let entity = engine.services.catalog.get_inbox(inbox)?;
        let is_pulled = entity.inbox.get_options().is_some_and(|options| options.is_pulled);
        is_pulled.ok_or_else(|| Error::not_found("inbox declared with `pull`", inbox))?;
        Ok(Self { engine, entity: Arc::clone(&entity) })
    }

    fn consumer(&self) -> Consumer<'_> {
        Consumer::new(&self.engine.services, &self.entity)
    }

    /// Blocks until there is a message.
    pub fn receive(&self) -> Result<Lease> {
        self.receive_until(1, None)?.pop().ok_or(Error::TimedOut)
    }

    /// Blocks until there is a message, for at most `timeout`. A zero `timeout` does not block.
    pub fn receive_timeout(&self, timeout: Duration) -> Result<Option<Lease>> {
        Ok(self.receive_batch(1, timeout)?.pop())
    }

    /// Blocks until there is a message, for at most `timeout`, and returns up to `max` due
    /// messages. [`handle_each`](crate::Transaction::handle_each) settles them in one commit.
    pub fn receive_batch(&self, max: usize, timeout: Duration) -> Result<Vec<Lease>> {
        self.receive_until(max, deadline_after(timeout))
    }

    /// Awaits a message. If the future is dropped, no message is lost or charged an attempt.
    pub async fn receive_async(&self) -> Result<Lease> {
        self.receive_batch_async(1).await?.pop().ok_or(Error::Closed)
    }

    /// Awaits a message, and returns up to `max` due messages.
    pub async fn receive_batch_async(&self, max: usize) -> Result<Vec<Lease>> {
        loop {
            let listener = self.entity.inbox.message_available.listen_async();
            let mut batch = self.acquire_batch(max, CommitMode::Async)?;
            if batch.messages.is_empty() && max > 0 {
                listener.await;
                continue;
            }
            drop(listener);
            let barrier = self.entity.inbox.make_barrier(batch.seqno);
            let durable = self.engine.services.store.journal().await_at(barrier).await;
            // A lease can expire while this future is not polled.
            batch.messages.retain(|leased| leased.lease.is_held());
            let leases = batch.into_leases(&self.engine, durable)?;
            if !leases.is_empty() || max == 0 {
                return Ok(leases);
            }
        }
    }

    /// Leases a message that was deferred. `None` if there is no such message, or it is leased.
    /// Fails with [`Error::Busy`] if the inbox is paused, is at its `rate_limit` or its
    /// `max_concurrent_calls`, or while another
    /// message is being isolated after crashes.
    pub fn receive_deferred(&self, id: &MessageId) -> Result<Option<Lease>> {
        let (services, inbox, inbox_state) =
            (&self.engine.services, self.get_options()?, &self.entity.inbox);
        let mut batch = Batch::default();
        let guard = inbox_state.queue.lock_dequeue(&services.store);
        let Some((dequeued, view)) = guard.dequeue_deferred(id)? else { return Ok(None) };
        let is_throttled =
            self.consumer().get_throttle_deadline(&inbox_state.state.lock()).is_some();
        if is_throttled
            || self.entity.is_paused()
            || inbox_state.count_leases() >= inbox.get_concurrency()
        {
            inbox_state.queue.finish_dequeue(dequeued.schedule_key);
            return Err(Error::Busy);
        }
        match self.consumer().lease_dequeued(&inbox, dequeued, view, CommitMode::Ticket)? {
            AcquireResult::Leased(leased) => batch.add(leased),
            AcquireResult::Blocked => return Err(Error::Busy),
            AcquireResult::Unsynced(_) | AcquireResult::Empty => {}
        }
        drop(guard);
        Ok(self.wait_until_durable(batch)?.pop())
    }

    /// Returns up to `max` messages in due order, without leasing them. Leased messages are
    /// included. Deferred messages, and those blocked by their ordering key, are not.
    pub fn peek(&self, max: usize) -> Result<Vec<Pending>> {
        self.engine.services.runtime.check_open()?;
        self.entity.inbox.queue.peek(&self.engine.services.store, max)
    }

    fn receive_until(&self, max: usize, deadline: Option<Instant>) -> Result<Vec<Lease>> {
        let mut listener = None;
        loop {
            let batch = self.acquire_batch(max, CommitMode::Ticket)?;
            if !batch.messages.is_empty() || max == 0 {
                drop(listener);
                return self.wait_until_durable(batch);
            }
            // Registers the listener, and checks once more before blocking.
            match listener.take() {
                None => listener = Some(self.entity.inbox.message_available.listen_blocking()),
                Some(listener) => {
                    if self.engine.services.runtime.block_on(listener, deadline).is_err() {
                        return Ok(Vec::new());
                    }
                }
            }
        }
    }

    fn wait_until_durable(&self, batch: Batch) -> Result<Vec<Lease>> {
        let barrier = Barrier::for_caller(batch.seqno, self.entity.inbox.durability.load());
        let durable = self.engine.services.store.journal().wait_at(barrier, SyncMode::Flusher);
        batch.into_leases(&self.engine, durable)
    }

    fn get_options(&self) -> Result<Arc<Inbox>> {
        self.engine.services.runtime.check_running()?;
        self.entity.inbox.get_options().filter(|inbox| inbox.is_pulled).ok_or(Error::Closed)
    }

    fn acquire_batch(&self, max: usize, mode: CommitMode) -> Result<Batch> {
        let inbox = self.get_options()?;
        let (mut batch, mut bytes) = (Batch::default(), 0);
        while batch.messages.len() < max && bytes < MAX_BATCH_BYTES {
            match self.consumer().acquire(&inbox, mode) {
                Ok(AcquireResult::Leased(leased)) => {
                    bytes += leased.lease.message.payload.len();
                    batch.add(leased);
                }
                Ok(AcquireResult::Unsynced(_) | AcquireResult::Blocked | AcquireResult::Empty) => {
                    break;
                }
                Err(error @ Error::Busy) => {
                    self.consumer().back_off_after_error(None, &error);
                    break;
                }
                Err(error) => return Err(error),
            }
        }
        self.consumer().schedule();
        Ok(batch)
    }
}

impl fmt::Debug for Puller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Puller").field(&self.entity.name).finish()
    }
}

impl Lease {
    /// The message.
    pub fn message(&self) -> &InboxMessage {
        &self.leased.lease.message
    }

    /// The attempt number, from 1.
    pub fn attempt(&self) -> u32 {
        self.leased.lease.get_attempt()
    }

    /// Fires when the lease ends or the inbox stops.
    pub fn cancellation(&self) -> &Cancellation {
        &self.leased.lease.cancellation
    }

    /// Restarts the lease's duration. Fails with [`Error::LeaseEnded`] if it has ended.
    pub fn renew(&self) -> Result<()> {
        let now = self.engine.services.env.clock.elapsed();
        let deadline = &mut self.leased.lease.timing.lock().deadline;
        if now >= *deadline || !self.leased.lease.is_held() {
            return Err(Error::LeaseEnded);
        }
        *deadline = now.saturating_add(self.leased.lease.options.lease);
        Ok(())
    }
}

impl Deref for Lease {
    type Target = InboxMessage;

    fn deref(&self) -> &InboxMessage {
        &self.leased.lease.message
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let lease = &self.leased.lease;
        if lease.is_held() {
            lease.abandon(lease.make_failure("the lease was dropped".to_owned()));
        }
    }
}

impl fmt::Debug for Lease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lease")
            .field("message", &self.leased.lease.message)
            .field("attempt", &self.leased.lease.get_attempt())
            .finish()
    }
}
