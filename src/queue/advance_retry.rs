//! Moving a retry to the present.

use std::sync::Arc;
use std::time::Duration;

use super::{Entry, EntryMetadata, Queue, QueueTxn, ScheduleKey};
use crate::error::Result;

impl EntryMetadata {
    /// Returns the keys by which a worker can dequeue the entry once its `time` has come.
    pub(crate) fn list_due_keys(&self) -> impl Iterator<Item = ScheduleKey> {
        let keys = [Some(self.work_key()), self.expiry_key()].into_iter().flatten();
        keys.filter(|key| key.sort_key.time == self.time)
    }
}

impl QueueTxn {
    /// Makes an entry that waits for a retry, or for a retry of its hook, due now. Returns `false` if
    /// that retry is in progress, as it can be after the clock has gone back.
    pub(crate) fn advance_retry(&mut self, queue: &Arc<Queue>, entry: &Entry) -> Result<bool> {
        let is_dequeued =
            |metadata: &EntryMetadata| metadata.list_due_keys().any(|key| queue.is_dequeued(key));
        if is_dequeued(&entry.metadata) {
            return Ok(false);
        }
        let mut metadata = entry.metadata.clone();
        metadata.failure_info_mut().queued_at = Some(entry.metadata.queue_position().time);
        metadata.time = self.now;
        loop {
            if metadata.is_retiring() {
                metadata.expiry = Some(metadata.time);
            }
            // The previous attempt may have had this key, and not have released it yet.
            if !is_dequeued(&metadata) {
                return self.update(queue, entry, &metadata).map(|()| true);
            }
            metadata.time = metadata.time - Duration::from_micros(1);
        }
    }
}
