//! Changing a dequeued entry, on condition that no other commit has changed it first.
//!
//! This check makes an effect happen once, however leases and attempts overlap.

use std::sync::Arc;

use super::{CommitMode, Transaction, commit_change};
use crate::error::Result;
use crate::message::MessageId;
use crate::queue::{Entry, Queue, ScheduleKey};
use crate::services::Services;

/// Commits `change` if the entry `id` still has the dequeued `key`, which `change` must remove.
/// Returns `None` if it no longer has. If the commit fails, the dequeue is undone.
pub(crate) fn update_dequeued<T>(
    services: &Arc<Services>,
    queue: &Queue,
    id: &MessageId,
    key: ScheduleKey,
    mode: CommitMode,
    mut change: impl FnMut(&mut Transaction, &Entry) -> Result<T>,
) -> Result<Option<T>> {
    update_all_dequeued(services, queue, [(id, key, ())], mode, |tx, entry, ()| change(tx, entry))
}

/// As [`update_dequeued`], for several entries in one commit. Returns the last result of `change`.
pub(crate) fn update_all_dequeued<'a, Argument, T>(
    services: &Arc<Services>,
    queue: &Queue,
    dequeued: impl IntoIterator<Item = (&'a MessageId, ScheduleKey, Argument)> + Clone,
    mode: CommitMode,
    mut change: impl FnMut(&mut Transaction, &Entry, Argument) -> Result<T>,
) -> Result<Option<T>> {
    let result = commit_change(services, mode, |tx| {
        let mut last = None;
        for (id, key, argument) in dequeued.clone() {
            if let Some(entry) = tx.view.txn.load_if_scheduled(queue, id, key)? {
                last = Some(change(tx, &entry, argument)?);
            }
        }
        Ok(last)
    });
    for (id, key, _) in dequeued {
        if result.is_ok() { queue.finish_dequeue(key) } else { queue.undo_dequeue(key, id) }
    }
    result
}
