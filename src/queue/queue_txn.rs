//! Inserts, updates and removes entries within a transaction.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::changes::{ChangesSavepoint, QueueChanges};
use super::entry::{Entry, content_key};
use super::flow::{FlowId, FlowRows};
use super::key_queue::{InsertPosition, KeyQueueAction, KeyQueueOp, MemberKey};
use super::metadata::{ContentLocation, EntryMetadata, EntryStatus};
use super::schedule::{ScheduleKey, ScheduleKind};
use super::shared_content::SharedContent;
use super::{Counts, Queue, SharedQueueState, content};
use crate::error::Result;
use crate::message::{Envelope, InboxMessage, MessageId, Timestamp};
use crate::store::{self, Txn};

/// Larger contents are stored out of line, in content rows that are keyed by serial.
const MAX_INLINE_BYTES: usize = 512;

/// A store transaction, with its in-memory queue changes.
pub(crate) struct QueueTxn {
    pub(crate) store: Txn,
    pub(crate) now: Timestamp,
    /// `None` until the first queue is changed.
    pub(crate) changes: Option<Box<QueueChanges>>,
    shared_content: Option<Box<SharedContent>>,
}

/// A point to which a [`QueueTxn`] can be rolled back.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Savepoint {
    writes: store::Savepoint,
    changes: ChangesSavepoint,
}

/// The shared content that was in use before a nested one.
#[must_use]
pub(crate) struct OuterContent(Option<Box<SharedContent>>);

impl Drop for QueueTxn {
    #[inline]
    fn drop(&mut self) {
        if let Some(changes) = self.changes.take() {
            changes.recycle();
        }
    }
}

impl QueueTxn {
    pub(crate) fn new(txn: Txn, now: Timestamp) -> Self {
        Self { store: txn, now, changes: None, shared_content: None }
    }

    #[inline]
    pub(crate) fn savepoint(&mut self) -> Savepoint {
        let changes = self.changes.as_ref().map_or_default(|changes| changes.savepoint());
        Savepoint { writes: self.store.savepoint(), changes }
    }

    pub(crate) fn roll_back(&mut self, savepoint: Savepoint) {
        self.store.roll_back(savepoint.writes);
        if let Some(changes) = &mut self.changes {
            changes.roll_back(savepoint.changes);
        }
    }

    /// Entries that were loaded remain valid while this count is unchanged.
    pub(crate) fn edit_count(&self) -> u32 {
        self.changes.as_ref().map_or(0, |changes| changes.edit_count)
    }

    pub(crate) fn has_changed(&self, queue: &Queue) -> bool {
        self.get_pending_delta(queue).is_some()
    }

    /// Returns this transaction's change to the pending count, or `None` if it has not changed
    /// `queue`.
    #[inline]
    fn get_pending_delta(&self, queue: &Queue) -> Option<i64> {
        let changes = self.changes.as_ref()?;
        Some(changes.queues[changes.find_queue_index(queue)?].counts.pending)
    }

    /// Returns an editor that records changes to `queue`.
    #[inline]
    pub(super) fn edit_queue(&mut self, queue: &Arc<Queue>) -> QueueEditor<'_> {
        let changes = self.changes.get_or_insert_with(|| QueueChanges::take_recycled(self.now));
        QueueEditor { queue_index: changes.get_or_add_queue(queue), txn: &mut self.store, changes }
    }

    /// An estimate. The exact check is made under the commit lock.
    #[inline]
    pub(crate) fn has_capacity(&self, queue: &Queue) -> bool {
        queue.counts().pending.saturating_add_signed(self.get_pending_delta(queue).unwrap_or(0))
            < queue.capacity.load(Ordering::Relaxed)
    }

    #[inline]
    pub(crate) fn load(&self, queue: &Queue, id: &MessageId) -> Result<Option<Entry>> {
        Entry::load(&self.store, queue.kind, &queue.name, id)
    }

    /// Loads the entry if it still has `schedule_key`.
    #[inline]
    pub(crate) fn load_if_scheduled(
        &self,
        queue: &Queue,
        id: &MessageId,
        schedule_key: ScheduleKey,
    ) -> Result<Option<Entry>> {
        Entry::load_if_scheduled(&self.store, queue, id, schedule_key)
    }

    pub(crate) fn read_message(&self, queue: &Queue, entry: &Entry) -> Result<InboxMessage> {
        entry.read_message(&self.store, queue.kind, &queue.name)
    }

    /// Makes the messages that are pushed with the content of `envelope` share one copy of it,
    /// until [`end_sharing`](Self::end_sharing).
    pub(crate) fn begin_sharing(
        &mut self,
        state: &SharedQueueState,
        envelope: &Envelope,
    ) -> OuterContent {
        let content = SharedContent::new(envelope, &self.store, &state.shared_content_count);
        OuterContent(std::mem::replace(&mut self.shared_content, content.map(Box::new)))
    }

    pub(crate) fn end_sharing(&mut self, outer: OuterContent) {
        self.shared_content = outer.0;
    }

    /// Reads the message of `entry`, to push it into another queue. If its content is shared, that
    /// push will share it too.
    pub(crate) fn read_to_forward(&mut self, queue: &Queue, entry: &Entry) -> Result<InboxMessage> {
        let message = self.read_message(queue, entry)?;
        if let ContentLocation::Shared(id) = entry.layout.content {
            self.shared_content = Some(Box::new(SharedContent::stored(id, &message)));
        }
        Ok(message)
    }

    /// Inserts a message. This transaction must have found that its id is not pending.
    #[inline]
    pub(crate) fn push(
        &mut self,
        queue: &Arc<Queue>,
        envelope: &Envelope,
        metadata: EntryMetadata,
    ) -> Result<()> {
        self.push_at(queue, envelope, metadata, InsertPosition::Back)
    }

    /// As [`push`](Self::push), but with the status and the position of `replaced`: an entry with
    /// the same ordering key and no failure, which this transaction has removed.
    pub(crate) fn push_replacement(
        &mut self,
        queue: &Arc<Queue>,
        envelope: &Envelope,
        metadata: EntryMetadata,
        replaced: &EntryMetadata,
    ) -> Result<()> {
        let metadata = metadata.moved_to_position_of(replaced);
        self.push_at(queue, envelope, metadata, InsertPosition::ByTime)
    }

    /// `position` applies if the message joins a key queue now.
    fn push_at(
        &mut self,
        queue: &Arc<Queue>,
        envelope: &Envelope,
        mut metadata: EntryMetadata,
        position: InsertPosition,
    ) -> Result<()> {
        if let time @ Some(_) = self.find_predecessor_time(queue, &metadata)? {
            metadata = metadata.with_predecessor_time(time);
        }
        metadata.serial = queue.allocate_serial();
        metadata.flow = FlowId::of(queue.kind, envelope);
        let location = if let Some(shared) = &self.shared_content
            && let Some(id) = shared.stage_if_equal(&mut self.store, envelope)?
        {
            ContentLocation::Shared(id)
        } else if content::estimate_size(envelope) > MAX_INLINE_BYTES {
            let key = content_key(queue.kind, &queue.name, &metadata);
            self.store.insert(key, |out| content::encode(envelope, out))?;
            ContentLocation::OutOfLine
        } else {
            ContentLocation::Inline
        };
        self.store.insert(queue.kind.entry_key(&queue.name, &envelope.id), |out| {
            metadata.encode(queue.kind, location, out);
            if location == ContentLocation::Inline {
                content::encode(envelope, out);
            }
        })?;
        let mut editor = self.edit_queue(queue);
        editor.count_reference(location, 1).update_indexes(
            &envelope.id,
            None,
            Some(&metadata),
            position,
        )
    }

    pub(crate) fn update(
        &mut self,
        queue: &Arc<Queue>,
        entry: &Entry,
        metadata: &EntryMetadata,
    ) -> Result<()> {
        let time = self.find_predecessor_time(queue, metadata)?;
        let adjusted = time.map(|_| metadata.clone().with_predecessor_time(time));
        let metadata = adjusted.as_ref().unwrap_or(metadata);
        let position = match entry.metadata.status {
            EntryStatus::Scheduled => InsertPosition::by_due_time(&entry.metadata),
            _ => InsertPosition::Back,
        };
        entry.rewrite(&mut self.store, queue, metadata)?;
        self.edit_queue(queue).update_indexes(&entry.id, Some(entry), Some(metadata), position)
    }

    pub(crate) fn remove(&mut self, queue: &Arc<Queue>, entry: &Entry) -> Result<()> {
        entry.remove(&mut self.store, queue)?;
        let mut editor = self.edit_queue(queue);
        editor.count_reference(entry.layout.content, -1).update_indexes(
            &entry.id,
            Some(entry),
            None,
            InsertPosition::Back,
        )
    }
}

/// Records a transaction's changes to one queue.
pub(super) struct QueueEditor<'a> {
    txn: &'a mut Txn,
    changes: &'a mut QueueChanges,
    queue_index: usize,
}

impl QueueEditor<'_> {
    #[inline]
    pub(super) fn add_counts(&mut self, change: Counts<i64>) {
        self.changes.add_counts(self.queue_index, change);
    }

    /// Changes the reference count of a content, if it is shared.
    #[inline]
    fn count_reference(&mut self, location: ContentLocation, change: i64) -> &mut Self {
        if let ContentLocation::Shared(id) = location {
            self.changes.reference_changes.push((id, change));
        }
        self
    }

    #[inline(always)]
    fn replace_schedule_key(
        &mut self,
        id: &MessageId,
        old: Option<ScheduleKey>,
        new: Option<ScheduleKey>,
    ) -> Result<()> {
        if old != new {
            if let Some(schedule_key) = old {
                self.changes.remove_schedule_key(self.txn, self.queue_index, schedule_key)?;
            }
            if let Some(schedule_key) = new {
                self.changes.insert_schedule_key(self.txn, self.queue_index, schedule_key, id)?;
            }
        }
        Ok(())
    }

    /// Moves an entry in the list of the scheduled messages of its ordering key.
    #[inline(never)]
    fn replace_scheduled_row(
        &mut self,
        id: &MessageId,
        old: Option<&EntryMetadata>,
        new: Option<&EntryMetadata>,
    ) -> Result<()> {
        let rows = FlowRows::new(&self.changes.queues[self.queue_index].queue);
        let [old, new] = [old, new].map(|metadata| rows.scheduled_key(metadata?));
        if old != new {
            if let Some(key) = &old {
                self.txn.remove(key)?;
            }
            if let Some(key) = &new {
                self.txn.insert(key, |out| out.extend_from_slice(id.as_bytes()))?;
            }
        }
        Ok(())
    }

    /// Updates the counts, and an entry's schedule keys and key queue, for a change from `old` to `new` metadata.
    #[inline(always)]
    fn update_indexes<'a>(
        &mut self,
        id: &MessageId,
        old_entry: Option<&'a Entry>,
        new: Option<&'a EntryMetadata>,
        position: InsertPosition,
    ) -> Result<()> {
        let old = old_entry.map(|entry| &entry.metadata);
        let count_change =
            new.map_or_default(Counts::of_entry) - old.map_or_default(Counts::of_entry);
        if count_change != Counts::default() {
            self.add_counts(count_change);
        }
        self.changes.edit_count += u32::from(old.is_some());
        let kind = self.changes.queues[self.queue_index].queue.kind;
        let find_key_queue = |metadata: Option<&'a EntryMetadata>| {
            metadata.and_then(|metadata| Some((metadata.key_queue_key(kind)?, metadata)))
        };
        let (old_key_queue, new_key_queue) = (find_key_queue(old), find_key_queue(new));
        // The key queue manages the `Ready` key of a message that is inserted into it or removed
        // from it.
        let is_ready = |key: &ScheduleKey| key.kind == ScheduleKind::Ready;
        let old_work_key = old
            .and_then(EntryMetadata::due_work_key)
            .filter(|key| !(is_ready(key) && old_key_queue.is_some() && new_key_queue.is_none()));
        let new_work_key = new
            .and_then(EntryMetadata::due_work_key)
            .filter(|key| !(is_ready(key) && new_key_queue.is_some()));
        let has_moved = old.map(EntryMetadata::work_key) != new.map(EntryMetadata::work_key);
        if let Some(key) = old_work_key {
            // A rewritten entry from format 1 is in the queue log, even if it has not moved.
            if old_entry.is_some_and(|entry| entry.has_work_row(kind))
                && (has_moved || new_work_key.is_some())
            {
                self.txn
                    .remove(key.row_key(kind, &self.changes.queues[self.queue_index].queue.name))?;
            }
            if has_moved {
                self.changes.record_removal(self.queue_index, key);
            }
        }
        if let Some(key) = new_work_key.filter(|_| has_moved) {
            self.changes.record_insertion(self.queue_index, key, id);
        }
        self.replace_schedule_key(
            id,
            old.and_then(EntryMetadata::expiry_key),
            new.and_then(EntryMetadata::expiry_key),
        )?;
        self.replace_schedule_key(
            id,
            old.and_then(EntryMetadata::timeout_key),
            new.and_then(EntryMetadata::timeout_key),
        )?;
        if [old, new].into_iter().flatten().any(|it| it.scheduled_ordering_key(kind).is_some()) {
            self.replace_scheduled_row(id, old, new)?;
        }
        let ((ordering_key, metadata), action) = match (old_key_queue, new_key_queue) {
            (Some(old), None) => (old, KeyQueueAction::Remove),
            (None, Some(new)) => (new, KeyQueueAction::Insert { id: id.clone(), position }),
            _ => return Ok(()),
        };
        self.changes.key_queue_ops.push(KeyQueueOp {
            queue_index: self.queue_index,
            ordering_key: ordering_key.clone(),
            key: MemberKey::of(metadata),
            action,
        });
        Ok(())
    }
}
