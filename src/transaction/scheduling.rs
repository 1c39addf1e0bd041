//! Cancelling and rescheduling a message for an inbox, which may still be in that inbox's outbox.

use super::{BATCH_SIZE, Transaction};
use crate::error::{Error, Result};
use crate::message::{MessageId, Timestamp};
use crate::queue::{EntryMetadata, Queue, QueueKind};

impl Transaction {
    /// Removes a pending message from an inbox, or a send to it that has not arrived. Returns `true`
    /// if there was one. An id that had been accepted is remembered for one more window: delivering
    /// it is answered `Duplicate`, and sending it fails with [`Error::IdCancelled`](crate::Error::IdCancelled).
    ///
    /// A handler that is working on the message has its cancellation fired, and cannot commit. A
    /// [`Retiring`](crate::Status::Retiring) message is removed without its `on_dead_letter`. For a
    /// timer's name, use [`cancel_timer`](Self::cancel_timer).
    pub fn cancel(&mut self, inbox: &str, id: &MessageId) -> Result<bool> {
        let entity = self.services().catalog.get_inbox(inbox)?;
        self.with_savepoint(|tx| {
            let was_accepted = tx.cancel_accepted(&entity, id)?;
            let send =
                tx.view.txn.load(&entity.outbox.queue, id)?.filter(|it| !it.metadata.is_retiring());
            if let Some(entry) = &send {
                tx.withdraw_entry(&entity.outbox.queue, entry)?;
            }
            Ok(was_accepted || send.is_some())
        })
    }

    /// [Cancels](Self::cancel) each message of `inbox` whose id is `prefix` or descends from it, and
    /// returns how many. So `order-7` covers `order-7/ship` and the timers that are named so, and
    /// not `order-70`. It covers debounced messages and the ticks of schedules, and no schedule itself.
    pub fn cancel_prefix(&mut self, inbox: &str, prefix: &MessageId) -> Result<u64> {
        let entity = self.services().catalog.get_inbox(inbox)?;
        self.with_savepoint(|tx| {
            let cancel = |tx: &mut Self, id: &MessageId| tx.cancel(inbox, id);
            let accepted_count = tx.remove_by_prefix(&entity.inbox.queue, prefix, cancel)?;
            Ok(accepted_count + tx.remove_by_prefix(&entity.outbox.queue, prefix, cancel)?)
        })
    }

    /// [Withdraws](Self::withdraw) each send to the destination `to` whose id is `prefix` or descends
    /// from it, and returns how many.
    pub fn withdraw_prefix(&mut self, to: &str, prefix: &MessageId) -> Result<u64> {
        let entity = self.services().catalog.get_receiver(to)?;
        entity.is_destination().ok_or_else(|| Error::not_found("destination", to))?;
        self.with_savepoint(|tx| {
            tx.remove_by_prefix(&entity.outbox.queue, prefix, |tx, id| tx.withdraw(to, id))
        })
    }

    /// Calls `remove` with `prefix` and each pending id below it, and counts the `true` results.
    pub(crate) fn remove_by_prefix(
        &mut self,
        queue: &Queue,
        prefix: &MessageId,
        remove: impl Fn(&mut Self, &MessageId) -> Result<bool>,
    ) -> Result<u64> {
        prefix.check_size()?;
        let (mut count, text_prefix) = (u64::from(remove(self, prefix)?), format!("{prefix}/"));
        let mut ids: Vec<MessageId> = Vec::new();
        // In pages, so that too many ids reach the transaction limit before they fill memory.
        loop {
            let page = self.view.txn.scan_id_prefix(queue, &text_prefix, ids.last());
            ids = page.take(BATCH_SIZE).map(|entry| Ok(entry?.id)).collect::<Result<_>>()?;
            for id in &ids {
                count += u64::from(remove(self, id)?);
            }
            if ids.len() < BATCH_SIZE {
                return Ok(count);
            }
        }
    }

    /// Sets a new `deliver_at` for a pending message of an inbox. Returns `true` if there was one.
    /// A time that has passed makes it due now, also if it was deferred or waiting for a retry.
    ///
    /// A handler may reschedule its own message. If it then returns `Ok`, its writes commit, and the
    /// message runs again at `deliver_at` as attempt 1.
    pub fn reschedule(
        &mut self,
        inbox: &str,
        id: &MessageId,
        deliver_at: Timestamp,
    ) -> Result<bool> {
        let entity = self.services().catalog.get_inbox(inbox)?;
        self.with_savepoint(|tx| {
            for (queue, hold_until) in
                [(&entity.inbox.queue, Some(deliver_at)), (&entity.outbox.queue, None)]
            {
                let txn = &tx.view.txn;
                let entry = txn.load(queue, id)?.filter(|entry| !entry.metadata.is_retiring());
                let Some(entry) = entry else { continue };
                let envelope =
                    txn.read_message(queue, &entry)?.envelope.with_deliver_at(deliver_at);
                let EntryMetadata { status, time, .. } =
                    EntryMetadata::new(&envelope, entry.metadata.sent_at, txn.now, hold_until);
                match queue.kind {
                    QueueKind::Inbox => tx.remove_accepted(&entity, &entry)?,
                    _ => tx.view.txn.remove(queue, &entry)?,
                }
                let metadata = entry.metadata.without_crash_history().moved_to(status, time);
                tx.view.txn.push(queue, &envelope, metadata)?;
                return Ok(true);
            }
            Ok(false)
        })
    }
}
