//! Entries that have ended, and stay pending only until a hook has run for them.

use std::sync::Arc;

use super::schedule::{SortKey, decode_entry_id};
use super::{Entry, EntryMetadata, EntryStatus, Queue, QueueKind, QueueTxn};
use crate::error::Result;
use crate::message::{Outcome, Timestamp};
use crate::store::Txn;

impl EntryMetadata {
    /// Returns `true` if the message has ended, and waits only for its hook.
    pub(crate) fn is_retiring(&self) -> bool {
        self.get_held_outcome().is_some()
    }

    /// Returns the outcome that [`QueueTxn::hold_outcome`] has kept.
    pub(crate) fn get_held_outcome(&self) -> Option<&Outcome> {
        self.failure_info.as_ref()?.outcome.as_ref()
    }
}

impl QueueTxn {
    /// Keeps the outcome of a message, in `metadata`, until its hook runs at `time`. The message is
    /// not processed again, and blocks no ordering key. Its expiry key brings it back, even during a
    /// pause.
    pub(crate) fn hold_outcome(
        &mut self,
        queue: &Arc<Queue>,
        entry: &Entry,
        mut metadata: EntryMetadata,
        outcome: Outcome,
        time: Timestamp,
    ) -> Result<()> {
        let info = metadata.failure_info_mut();
        info.outcome = Some(outcome);
        info.queued_at = Some(entry.metadata.queue_position().time);
        info.end_serial.get_or_insert_with(|| queue.allocate_serial());
        // The new keys must differ from those that are still dequeued.
        let is_same_work_key = (metadata.status, metadata.time) == (EntryStatus::Deferred, time);
        let time = if is_same_work_key { time.next() } else { time };
        let expiry = Some(if metadata.expiry == Some(time) { time.next() } else { time });
        let status = EntryStatus::Deferred;
        let held = EntryMetadata { status, time, expiry, timeout_start: None, ..metadata };
        self.update(queue, entry, &held)
    }
}

/// Returns the time of the next hook call among a queue's first `max_count` deferred entries.
pub(crate) fn find_held_outcome(
    view: &Txn,
    kind: QueueKind,
    name: &str,
    max_count: usize,
) -> Result<Option<Timestamp>> {
    let prefix = kind.entry_prefix(name);
    let start = SortKey::FIRST.to_position(EntryStatus::Deferred as u8);
    for row in view.scan_log(&prefix, start).take(max_count) {
        let id = decode_entry_id(&row?.1, prefix.len())?;
        if let Some(entry) = Entry::load(view, kind, name, &id)?
            && entry.metadata.is_retiring()
        {
            return Ok(Some(entry.metadata.time));
        }
    }
    Ok(None)
}

/// Returns `true` if a message of the queue holds an outcome. It may read every deferred message.
pub(crate) fn has_held_outcome(view: &Txn, kind: QueueKind, name: &str) -> Result<bool> {
    Ok(find_held_outcome(view, kind, name, usize::MAX)?.is_some())
}
