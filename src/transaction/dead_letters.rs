//! Replaying and discarding dead letters.

use super::Transaction;
use crate::error::{Error, Result};
use crate::queue::{
    DeadLetter, DeadLetterKey, EntryMetadata, EntryStatus, QueueKind, StoredDeadLetter,
};
use crate::topics::Callbacks;

/// Which `sent_at` a replayed send has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Replay {
    /// The original one, so an onceward inbox cannot run the send twice. If that has expired ids
    /// this old, the send is dead-lettered again.
    #[default]
    AsSent,
    /// The current time. **If the receiver has run the send and no longer has its id, it runs
    /// again.**
    AsNew,
}

impl Transaction {
    /// Removes a dead letter. Returns `true` if it existed.
    pub fn discard(&mut self, key: &DeadLetterKey) -> Result<bool> {
        self.with_savepoint(|tx| Ok(tx.take_dead_letter(key)?.is_some()))
    }

    /// Makes a dead letter pending again, with its attempts reset. Returns `true` if it existed.
    ///
    /// An inbox's dead letter bypasses deduplication, and a topic's is published again. An
    /// `expires_at` that has passed is removed.
    pub fn replay(&mut self, key: &DeadLetterKey, how: Replay) -> Result<bool> {
        self.with_savepoint(|tx| {
            let Some(StoredDeadLetter {
                letter: DeadLetter { mut message, reason, .. },
                origin,
                ..
            }) = tx.take_dead_letter(key)?
            else {
                return Ok(false);
            };
            let (name, now) = (key.queue(), tx.now());
            message.envelope.expires_at.take_if(|time| *time <= now);
            let (queue, hold_until) = match key.kind() {
                QueueKind::Topic if tx.fan_out(name, &message, Callbacks::Inline)? > 0 => {
                    return Ok(true);
                }
                QueueKind::Topic => return Err(Error::not_found("subscriber to a topic", name)),
                QueueKind::Inbox => {
                    (tx.services().catalog.get_inbox(name)?.inbox.queue.clone(), message.deliver_at)
                }
                QueueKind::Outbox => {
                    let entity = tx.services().catalog.get_receiver(name)?;
                    (entity.outbox.queue.clone(), entity.get_hold_time(&message))
                }
            };
            let txn = &mut tx.view.txn;
            if txn.load(&queue, &message.id)?.is_some() {
                return Err(Error::IdInUse { receiver: name.to_owned(), id: message.envelope.id });
            }
            if !txn.has_capacity(&queue) {
                return Err(Error::Backpressured(name.to_owned()));
            }
            let sent_at = if how == Replay::AsNew && key.kind() == QueueKind::Outbox {
                now
            } else {
                message.sent_at
            };
            let mut metadata =
                EntryMetadata::new(&message, sent_at, now, hold_until).with_origin(origin);
            if key.kind() == QueueKind::Outbox {
                metadata.failure_info_mut().earlier_reason = Some(reason);
                metadata.timeout_start = (metadata.status == EntryStatus::Ready).then_some(now);
            }
            txn.push(&queue, &message, metadata).map(|()| true)
        })
    }

    fn take_dead_letter(&mut self, key: &DeadLetterKey) -> Result<Option<StoredDeadLetter>> {
        let Some(stored) = StoredDeadLetter::load(&self.view.txn.store, key)? else {
            return Ok(None);
        };
        let queue = self.services().catalog.get_queue(self.services(), key.kind(), key.queue());
        self.view.txn.delete_dead_letter(&queue, key).map(|()| Some(stored))
    }
}
