//! Staging and withdrawing sends. A send to a local inbox is accepted at once if it can be.

use std::borrow::Borrow;
use std::sync::Arc;

use bytes::Bytes;

use super::retry::get_timeout_start;
use crate::catalog::MessagingEntity;
use crate::error::{Error, Result};
use crate::inbox::admission::{Admission, MaxClockSkew, is_cancelled};
use crate::message::{Answer, Codec, Envelope, MessageId, MessageType, Outcome, limits};
use crate::queue::{Entry, EntryMetadata, Origin, Queue, QueueTxn};
use crate::transaction::{Event, Transaction, Watch};
use crate::util::prefetch;

/// When a send to a local inbox is admitted.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum LocalDelivery {
    /// In the sender's transaction, if the inbox can take it.
    Immediate,
    /// By the outbox's dispatcher.
    Queued,
}

impl Transaction {
    /// Sends a message to a destination, or to an inbox of this engine, if the transaction commits.
    ///
    /// Sending an id that is still pending there does nothing if the subject, the payload and
    /// `deliver_at` are the same, and fails with [`Error::IdInUse`] if not. Sending an id that was
    /// cancelled in a local inbox fails with [`Error::IdCancelled`].
    pub fn send(&mut self, to: &str, envelope: impl Borrow<Envelope>) -> Result<()> {
        self.with_receiver(to, |tx, entity| {
            tx.send_to(entity, envelope.borrow(), Origin::Stored, LocalDelivery::Immediate)
        })
    }

    /// Sends values of one type, each with its id: all of them, or none.
    pub fn send_all<T: ?Sized, C: Codec<T>>(
        &mut self,
        to: &str,
        kind: MessageType<T, C>,
        messages: impl IntoIterator<Item = (impl Into<MessageId>, impl Borrow<T>)>,
    ) -> Result<()> {
        let entity = self.services().catalog.get_receiver(to)?;
        let mut size = 0;
        let encode = |(id, value): (_, _)| {
            let envelope = kind.envelope(id, Borrow::borrow(&value))?;
            size += envelope.payload.len() + envelope.id.as_bytes().len();
            limits::check("transaction", size, limits::TRANSACTION).map(|()| envelope)
        };
        let envelopes: Vec<_> = messages.into_iter().map(encode).collect::<Result<_>>()?;
        self.with_savepoint(|tx| {
            envelopes.iter().try_for_each(|envelope| {
                tx.send_to(&entity, envelope, Origin::Stored, LocalDelivery::Immediate)
            })
        })
    }

    /// Sends the reply to a request. Its id is the request's plus `result`, so a repeat is a duplicate.
    pub fn reply_to<T: ?Sized, C: Codec<T>>(
        &mut self,
        request: &MessageId,
        to: &str,
        kind: MessageType<T, C>,
        value: &T,
    ) -> Result<()> {
        self.send(to, kind.envelope(request.reply()?, value)?)
    }

    /// Stages a send whose envelope a [source](crate::Builder::source) provides at each attempt, so
    /// that the payload is not stored twice. `stub` has its id, its ordering key and its times.
    pub fn send_from_source(&mut self, to: &str, stub: impl Borrow<Envelope>) -> Result<()> {
        self.with_receiver(to, |tx, entity| {
            tx.send_to(entity, stub.borrow(), Origin::Source, LocalDelivery::Immediate)
        })
    }

    /// As [`send`](Self::send), and returns a [`Watch`] for the outcome.
    pub fn send_and_watch(
        &mut self,
        to: &str,
        envelope: impl Borrow<Envelope>,
    ) -> Result<Watch<Outcome>> {
        let (entity, envelope) = (self.services().catalog.get_receiver(to)?, envelope.borrow());
        self.with_savepoint(|tx| {
            let watch = tx.add_watch(&entity.outbox.queue, &envelope.id, |outcome| outcome);
            tx.send_to(&entity, envelope, Origin::Stored, LocalDelivery::Immediate).map(|()| watch)
        })
    }

    /// Returns a [`Watch`] for the outcome of a send, or `None` if it is not pending.
    pub fn watch(&mut self, to: &str, id: &MessageId) -> Result<Option<Watch<Outcome>>> {
        let queue = &self.services().catalog.get_receiver(to)?.outbox.queue;
        Ok(self.view.txn.load(queue, id)?.map(|_| self.add_watch(queue, id, |outcome| outcome)))
    }

    /// Removes a pending send, without `on_retired`. Returns `true` if there was one. An attempt
    /// that is in flight may still reach the receiver. A send that a local inbox has accepted and
    /// not yet handled fails with [`Error::AlreadyAccepted`]: [`cancel`](Self::cancel) removes
    /// that.
    pub fn withdraw(&mut self, to: &str, id: &MessageId) -> Result<bool> {
        self.with_receiver(to, |tx, entity| {
            let txn = &tx.view.txn;
            if entity.is_inbox() && txn.load(&entity.inbox.queue, id)?.is_some() {
                return Err(Error::AlreadyAccepted { inbox: to.to_owned(), id: id.clone() });
            }
            let Some(entry) = txn.load(&entity.outbox.queue, id)? else { return Ok(false) };
            tx.withdraw_entry(&entity.outbox.queue, &entry).map(|()| true)
        })
    }

    pub(crate) fn withdraw_entry(&mut self, queue: &Arc<Queue>, entry: &Entry) -> Result<()> {
        self.view.txn.remove(queue, entry)?;
        self.count_event(Event::Withdrawn);
        // A send that waited only for its hook has an outcome already.
        let outcome = entry.metadata.get_held_outcome().unwrap_or(&Outcome::Withdrawn);
        self.notify_watchers(queue, &entry.id, outcome);
        Ok(())
    }

    /// Runs `work` on the receiver `name` under a savepoint, and caches that receiver for the next
    /// call.
    #[inline]
    fn with_receiver<T>(
        &mut self,
        name: &str,
        work: impl FnOnce(&mut Self, &Arc<MessagingEntity>) -> Result<T>,
    ) -> Result<T> {
        let last = self.last_receiver.take().filter(|it| *it.name == *name && it.is_registered());
        let entity = last.map_or_else(|| self.services().catalog.get_receiver(name), Ok)?;
        let result = self.with_savepoint(|tx| work(tx, &entity));
        self.last_receiver = Some(entity);
        result
    }

    #[inline]
    pub(crate) fn send_to(
        &mut self,
        entity: &Arc<MessagingEntity>,
        envelope: &Envelope,
        origin: Origin,
        delivery: LocalDelivery,
    ) -> Result<()> {
        envelope.validate()?;
        let envelope = &*self.add_trace(envelope);
        let queue = &entity.outbox.queue;
        if is_pending_duplicate(&self.view.txn, queue, envelope)? {
            return Ok(());
        }
        self.count_event(Event::Sent);
        let mut sent_at = self.now();
        if entity.is_inbox() {
            sent_at = sent_at.max(self.view.txn.store.floor()?.next());
            if (origin, delivery) == (Origin::Stored, LocalDelivery::Immediate)
                && self.can_skip_outbox(entity, envelope)?
            {
                let reply = Bytes::new();
                let outcome = match self.admit(
                    &entity.name,
                    Some(entity),
                    envelope,
                    sent_at,
                    MaxClockSkew::Unlimited,
                )? {
                    Admission::Answer(Answer::Accepted) => Some(Outcome::Delivered { reply }),
                    Admission::Answer(Answer::Duplicate) => {
                        self.check_local_duplicate(entity, envelope, origin)?;
                        Some(Outcome::Delivered { reply })
                    }
                    Admission::Answer(Answer::DeadLettered(reject)) => {
                        Some(Outcome::Rejected { reject, reply })
                    }
                    Admission::Answer(Answer::Backpressured) => {
                        return Err(Error::Backpressured(entity.name.to_string()));
                    }
                    Admission::Answer(Answer::HandlerNotFound | Answer::Expired)
                    | Admission::Full => None,
                };
                if let Some(outcome) = outcome {
                    let metadata = EntryMetadata::new(envelope, sent_at, sent_at, None);
                    let message = || Ok(envelope.clone().sent_at(sent_at));
                    return self
                        .apply_outcome(entity, &envelope.id, &metadata, outcome, message)
                        .map(drop);
                }
            }
            self.check_local_duplicate(entity, envelope, origin)?;
        }
        let txn = &mut self.view.txn;
        let metadata =
            EntryMetadata::new(envelope, sent_at, txn.now, entity.get_hold_time(envelope))
                .with_origin(origin);
        enqueue(txn, queue, envelope, metadata)
    }

    /// A send must not overtake an earlier one with its ordering key.
    fn can_skip_outbox(&self, entity: &MessagingEntity, envelope: &Envelope) -> Result<bool> {
        let (txn, queue) = (&self.view.txn, &entity.outbox.queue);
        match envelope.ordering_key() {
            _ if self.services().options.is_passive => Ok(false),
            None => Ok(true),
            Some(key) => Ok(!txn.has_changed(queue) && !txn.has_key_queue(queue, key)?),
        }
    }

    /// Fails if a local inbox would drop the send as a duplicate although it never ran as sent:
    /// its id was cancelled there, or is pending with other content.
    fn check_local_duplicate(
        &self,
        entity: &MessagingEntity,
        envelope: &Envelope,
        origin: Origin,
    ) -> Result<()> {
        let (txn, queue, id) = (&self.view.txn, &entity.inbox.queue, &envelope.id);
        let is_pending = match origin {
            Origin::Stored => is_pending_duplicate(txn, queue, envelope)?,
            // Of a stub, only the time can be compared.
            Origin::Source => match txn.load(queue, id)? {
                Some(entry)
                    if txn.read_message(queue, &entry)?.deliver_at != envelope.deliver_at =>
                {
                    return Err(Error::IdInUse {
                        receiver: entity.name.to_string(),
                        id: id.clone(),
                    });
                }
                entry => entry.is_some(),
            },
        };
        if !is_pending && is_cancelled(&txn.store, &entity.name, id)? {
            return Err(Error::IdCancelled { inbox: entity.name.to_string(), id: id.clone() });
        }
        Ok(())
    }
}

/// Returns `true` if this message is pending in `queue`. Another with its id is an error.
#[inline]
pub(crate) fn is_pending_duplicate(
    txn: &QueueTxn,
    queue: &Queue,
    envelope: &Envelope,
) -> Result<bool> {
    // Most sends are new, and their payload is about to be copied.
    prefetch::prefetch_start(&envelope.payload);
    let Some(entry) = txn.load(queue, &envelope.id)? else { return Ok(false) };
    let pending = txn.read_message(queue, &entry)?;
    // A send that has ended undelivered, and waits only for its hook, is not a duplicate of a new
    // one.
    let has_failed = entry.metadata.get_held_outcome().is_some_and(|it| !it.is_delivered());
    if !has_failed
        && (&pending.subject, &pending.payload, pending.deliver_at)
            == (&envelope.subject, &envelope.payload, envelope.deliver_at)
    {
        Ok(true)
    } else {
        Err(Error::IdInUse { receiver: queue.name.to_string(), id: envelope.id.clone() })
    }
}

/// Adds a send whose id is not pending.
#[inline]
fn enqueue(
    txn: &mut QueueTxn,
    outbox: &Arc<Queue>,
    envelope: &Envelope,
    metadata: EntryMetadata,
) -> Result<()> {
    if !txn.has_capacity(outbox) {
        return Err(Error::Backpressured(outbox.name.to_string()));
    }
    let timeout_start = get_timeout_start(&metadata, txn.now);
    txn.push(outbox, envelope, EntryMetadata { timeout_start, ..metadata })
}
