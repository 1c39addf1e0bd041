//! Finding a queue's entries by the start of their ids.

use super::list::scan_entry_range;
use super::{Entry, Queue, QueueTxn};
use crate::error::Result;
use crate::message::MessageId;
use crate::store::KeyRange;

impl QueueTxn {
    /// Returns the entries whose ids, in text form, start with `prefix` and are greater than `after`.
    pub(crate) fn scan_id_prefix<'a>(
        &'a self,
        queue: &'a Queue,
        prefix: &str,
        after: Option<&MessageId>,
    ) -> impl Iterator<Item = Result<Entry>> + use<'a> {
        let range =
            KeyRange::prefix(&queue.kind.entry_prefix(&queue.name).bytes(prefix.as_bytes()));
        scan_entry_range(&self.store, queue.kind, &queue.name, range, after)
    }
}
