//! Ending a message's backoff early.

use std::sync::Arc;

use super::{PostCommitAction, Transaction};
use crate::error::{Error, Result};
use crate::message::MessageId;
use crate::queue::{EntryStatus, QueueKind};

impl Transaction {
    /// Makes the next attempt at a [`Retrying`](crate::Status::Retrying) message due now, or the next
    /// call of a [`Retiring`](crate::Status::Retiring) message's hook. Returns `false`, and changes
    /// nothing, unless the message `id` is waiting for such a time.
    ///
    /// The message keeps its attempt count, its deadlines and its position in its ordering key. It
    /// still waits for a pause, an open breaker or a limit.
    pub fn retry_now(&mut self, kind: QueueKind, queue: &str, id: &MessageId) -> Result<bool> {
        let entity = self.services().catalog.get_receiver(queue)?;
        let queue = entity.get_queue(kind).ok_or_else(|| Error::not_found(kind.name(), queue))?;
        self.with_savepoint(|tx| {
            let txn = &mut tx.view.txn;
            let Some(entry) = txn.load(queue, id)? else { return Ok(false) };
            let is_retry =
                entry.metadata.status == EntryStatus::Retry || entry.metadata.is_retiring();
            if !is_retry || entry.metadata.time <= txn.now {
                return Ok(false);
            }
            if !txn.advance_retry(queue, &entry)? {
                return Ok(false);
            }
            // The backoff can end, and a worker dequeue the old key, before this commits.
            for key in entry.metadata.list_due_keys() {
                tx.add_action(PostCommitAction::DependOnNotDequeued(queue.clone(), key));
            }
            // A dequeue does not take the commit lock, so it can still follow that check.
            if kind == QueueKind::Inbox {
                tx.add_action(PostCommitAction::CancelLease(
                    Arc::clone(&entity),
                    entry.metadata.work_key(),
                ));
            }
            Ok(true)
        })
    }
}
