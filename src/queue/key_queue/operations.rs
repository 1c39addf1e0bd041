//! Applies a transaction's key queue operations under the commit lock.

use std::collections::BTreeMap;
use std::iter::once;

use super::rows::{KeyQueueName, TailRow};
use super::successor_cache::{CacheBounds, RemovedHead, SuccessorCache};
use super::{InsertPosition, KeyQueueAction, KeyQueueOp, MemberKey};
use crate::error::{Error, Result};
use crate::keyspaces::KEY_QUEUE_MEMBERS;
use crate::message::{MessageId, Timestamp};
use crate::queue::Queue;
use crate::queue::changes::QueueChanges;
use crate::queue::entry::Entry;
use crate::queue::flow::FlowId;
use crate::queue::metadata::EntryMetadata;
use crate::queue::schedule::SortKey;
use crate::store::{CommitError, IndexKind, KeyRange, Row, Txn};

/// The maximum number of member rows that one scan reads.
const READ_AHEAD_ROWS: usize = 32;

/// Applies `changes.key_queue_ops` to the stored rows and the successor caches.
pub(in crate::queue) fn apply_key_queue_ops(
    txn: &mut Txn,
    changes: &mut QueueChanges,
) -> Result<(), CommitError> {
    elide_cancelling_ops(&mut changes.key_queue_ops);
    let ops = std::mem::take(&mut changes.key_queue_ops);
    let result = ops.iter().try_for_each(|op| apply_op(txn, changes, op));
    changes.key_queue_ops = ops;
    result
}

#[inline]
fn apply_op(txn: &mut Txn, changes: &mut QueueChanges, op: &KeyQueueOp) -> Result<(), CommitError> {
    let &KeyQueueOp { queue_index, ref ordering_key, key, ref action } = op;
    let queue = &*changes.queues[queue_index].queue.clone();
    let name = KeyQueueName::new(queue, ordering_key);
    let successor_cache = &mut *queue.successor_cache.lock();
    let mut editor = KeyQueueEditor { txn, changes, queue_index, queue, name, successor_cache };
    let result = match action {
        KeyQueueAction::Insert { id, position } => editor.insert(id, key, *position),
        KeyQueueAction::Remove => editor.remove(key),
    };
    // A stalled operation has at most evicted a cache entry, so it needs no undo.
    changes.applied_op_count += usize::from(!matches!(result, Err(CommitError::Stalled(_))));
    result
}

/// Drops each insertion and later removal of the same message.
fn elide_cancelling_ops(ops: &mut Vec<KeyQueueOp>) {
    let removal_count = ops.iter().filter(|op| matches!(op.action, KeyQueueAction::Remove)).count();
    if removal_count == 0 || removal_count == ops.len() {
        return;
    }
    let (mut insert_indexes, mut is_kept) = (BTreeMap::new(), vec![true; ops.len()]);
    for (index, KeyQueueOp { queue_index, key, action, .. }) in ops.iter().enumerate() {
        match action {
            KeyQueueAction::Insert { .. } => {
                insert_indexes.insert((queue_index, key.sort_key.serial), index);
            }
            KeyQueueAction::Remove => {
                if let Some(insert_index) =
                    insert_indexes.remove(&(queue_index, key.sort_key.serial))
                {
                    (is_kept[insert_index], is_kept[index]) = (false, false);
                }
            }
        }
    }
    let mut is_kept = is_kept.into_iter();
    ops.retain(|_| is_kept.next() == Some(true));
}

/// Edits one key queue under the commit lock.
struct KeyQueueEditor<'a> {
    txn: &'a mut Txn,
    changes: &'a mut QueueChanges,
    /// The index of `queue` in `changes`.
    queue_index: usize,
    queue: &'a Queue,
    name: KeyQueueName<'a>,
    successor_cache: &'a mut SuccessorCache,
}

impl KeyQueueEditor<'_> {
    fn insert(
        &mut self,
        id: &MessageId,
        key: MemberKey,
        position: InsertPosition,
    ) -> Result<(), CommitError> {
        let Some(tail) = self.load_tail()? else {
            let tail = TailRow { last: key, has_head_row: false };
            self.txn.insert(self.name.tail_key(), |out| tail.encode(out))?;
            let ready_key = key.to_ready_key();
            return Ok(self.changes.insert_schedule_key(
                self.txn,
                self.queue_index,
                ready_key,
                id,
            )?);
        };
        let bounds = CacheBounds { max_entries: self.queue.cache_quota(), consumed_serial: 0 };
        if !tail.has_head_row {
            self.txn.insert(self.name.head_key(), |out| tail.last.encode(out))?;
            self.successor_cache.insert_head(tail.last, bounds);
        }
        let key = match position {
            InsertPosition::After(time) => self.sort_after_predecessors(id, key, time, &tail)?,
            InsertPosition::Back | InsertPosition::ByTime => key,
        };
        let last = if position != InsertPosition::Back && key < tail.last {
            self.successor_cache.clear();
            self.txn.try_prepare_indexes(IndexKind::Hash)?;
            let head = self.read_head(&tail)?;
            tail.last.max(self.insert_by_time(id, key, head)?)
        } else {
            let key = self.ensure_sorted_after(id, key, tail.last)?;
            self.insert_member(key, id)?;
            self.successor_cache.insert_after(tail.last, key, id, bounds);
            key
        };
        Ok(self.set_last(last)?)
    }

    /// Returns a sort key above those of the messages up to `predecessor_time`, and of those that
    /// followed them while the clock was behind that time.
    #[cold]
    fn sort_after_predecessors(
        &mut self,
        id: &MessageId,
        key: MemberKey,
        predecessor_time: Timestamp,
        tail: &TailRow,
    ) -> Result<MemberKey, CommitError> {
        let last = tail.last.sort_key;
        // The key queue has been empty since, so its times are those of the current clock.
        if last.time < predecessor_time && last.serial > key.sort_key.serial {
            return Ok(key);
        }
        if last.time <= predecessor_time || last.time > self.changes.flow_changes.now {
            return Ok(self.ensure_sorted_after(id, key, tail.last)?);
        }
        // The clock has caught up. `ensure_sorted_after` gave consecutive times until it did.
        let head = self.read_head(tail)?;
        self.txn.try_prepare_indexes(IndexKind::Sorted(KEY_QUEUE_MEMBERS))?;
        let make_key = |time, serial| MemberKey { sort_key: SortKey { time, serial }, flow: None };
        let members = self.scan_members(make_key(predecessor_time, 0), tail.last);
        let mut time = predecessor_time;
        for member in once(Ok(head)).chain(members.map(|member| member.map(|(key, _)| key))) {
            match member?.sort_key.time {
                member_time if member_time > time.next() => break,
                member_time => time = time.max(member_time),
            }
        }
        Ok(self.ensure_sorted_after(id, key, make_key(time, u64::MAX))?)
    }

    /// Inserts a message ahead of those that came due later. It replaces the head only if that has
    /// not been started. Returns the message's final sort key.
    fn insert_by_time(
        &mut self,
        id: &MessageId,
        key: MemberKey,
        head: MemberKey,
    ) -> Result<MemberKey> {
        let displaced = if key < head { self.find_unstarted_head(head)? } else { None };
        let Some(displaced) = displaced else {
            let key = self.ensure_sorted_after(id, key, head)?;
            return self.insert_member(key, id).map(|()| key);
        };
        self.changes.remove_schedule_key(self.txn, self.queue_index, head.to_ready_key())?;
        self.insert_member(head, &displaced)?;
        self.set_head(key, id).map(|()| key)
    }

    fn remove(&mut self, key: MemberKey) -> Result<(), CommitError> {
        let removed_head = self.successor_cache.remove_head(key.sort_key.serial);
        if let Some(RemovedHead { key: head, next: Some((next, id)) }) = &removed_head {
            self.changes.remove_schedule_key(self.txn, self.queue_index, head.to_ready_key())?;
            return Ok(self.promote_to_head(*next, id)?);
        }
        let tail = self
            .load_tail()?
            .ok_or_else(|| self.name.malformed("expected a tail row, found none"))?;
        let head = removed_head.map_or_else(|| self.read_head(&tail), |removed| Ok(removed.key))?;
        // A retry changes the head's time, but not its serial.
        if key.sort_key.serial != head.sort_key.serial {
            self.successor_cache.clear();
            return Ok(self.txn.remove(self.name.member_key(key))?);
        }
        self.changes.remove_schedule_key(self.txn, self.queue_index, head.to_ready_key())?;
        if head != tail.last
            && let Some((next, id)) = self.read_ahead(head, tail.last)?
        {
            return Ok(self.promote_to_head(next, &id)?);
        }
        if tail.has_head_row {
            self.txn.remove(self.name.head_key())?;
        }
        Ok(self.txn.remove(self.name.tail_key())?)
    }

    fn set_last(&mut self, last: MemberKey) -> Result<()> {
        self.txn.put(self.name.tail_key(), |out| TailRow { last, has_head_row: true }.encode(out))
    }

    fn promote_to_head(&mut self, key: MemberKey, id: &MessageId) -> Result<()> {
        self.txn.remove(self.name.member_key(key))?;
        self.set_head(key, id)
    }

    fn set_head(&mut self, key: MemberKey, id: &MessageId) -> Result<()> {
        self.txn.put(self.name.head_key(), |out| key.encode(out))?;
        self.changes.insert_schedule_key(self.txn, self.queue_index, key.to_ready_key(), id)
    }

    /// Returns the first waiting message. Caches it as the head, with its next successors.
    #[cold]
    fn read_ahead(
        &mut self,
        head: MemberKey,
        last: MemberKey,
    ) -> Result<Option<(MemberKey, MessageId)>, CommitError> {
        self.txn.try_prepare_indexes(IndexKind::Sorted(KEY_QUEUE_MEMBERS))?;
        // Starts at `head`, to skip the tombstones of the messages that were removed before it.
        let rows: Vec<_> =
            self.scan_members(head, last).take(READ_AHEAD_ROWS).collect::<Result<_>>()?;
        let Some(first) = rows.first() else { return Ok(None) };
        let bounds = CacheBounds {
            max_entries: self.queue.cache_quota(),
            consumed_serial: head.sort_key.serial,
        };
        self.successor_cache.insert_head(first.0, bounds);
        for [(previous, _), (key, id)] in rows.array_windows() {
            self.successor_cache.insert_after(*previous, *key, id, bounds);
        }
        // The messages after the last row were cancelled. Lowering the tail lets later scans skip
        // them.
        if let Some(&(end, _)) = rows.last()
            && rows.len() < READ_AHEAD_ROWS
            && end < last
        {
            self.set_last(end)?;
        }
        Ok(Some(first.clone()))
    }

    /// Returns the waiting messages from `first` to `last`. The sorted index must be prepared.
    fn scan_members(
        &self,
        first: MemberKey,
        last: MemberKey,
    ) -> impl Iterator<Item = Result<(MemberKey, MessageId)>> {
        let [start, end] = [first, MemberKey { flow: Some(FlowId::MAX), ..last }]
            .map(|key| self.name.member_key(key).build().to_vec());
        let prefix_len = self.name.member_prefix().len();
        self.txn.scan(KeyRange { start, end }).with_batch_size(READ_AHEAD_ROWS).map(move |row| {
            let Row { key, value } = row?;
            let member = key
                .get(prefix_len..)
                .and_then(MemberKey::decode)
                .zip(MessageId::from_canonical(&value));
            member.ok_or_else(|| {
                Error::malformed_row(&key, value.len(), "a sort key and a message id")
            })
        })
    }

    fn load_tail(&self) -> Result<Option<TailRow>> {
        TailRow::load(self.txn, self.name)
    }

    fn read_head(&mut self, tail: &TailRow) -> Result<MemberKey, CommitError> {
        if tail.has_head_row {
            self.txn.try_prepare_indexes(IndexKind::Hash)?;
        }
        Ok(tail.read_head(self.txn, self.name)?)
    }

    /// Returns the id of the head, or `None` if it is dequeued or has been attempted.
    fn find_unstarted_head(&self, head: MemberKey) -> Result<Option<MessageId>> {
        if self.queue.is_dequeued(head.to_ready_key()) {
            return Ok(None);
        }
        let row_key = head.to_ready_key().row_key(self.queue.kind, &self.queue.name);
        Ok(self.txn.get_untracked(row_key, MessageId::from_canonical)?.flatten())
    }

    /// Returns a sort key above `other`, and rewrites the entry if its own is not. That happens
    /// when the clock jumps back, or when two transactions commit in the reverse order of their
    /// times.
    fn ensure_sorted_after(
        &mut self,
        id: &MessageId,
        key: MemberKey,
        other: MemberKey,
    ) -> Result<MemberKey> {
        if key > other {
            return Ok(key);
        }
        let entry_key = self.queue.kind.entry_key(&self.queue.name, id);
        let name = self.queue.name_entry(id);
        let entry = self.txn.get_untracked(entry_key, |value| Entry::decode(name, value))?;
        let entry = entry.ok_or_else(|| name.malformed("expected an entry, found none"))??;
        let metadata = EntryMetadata { time: other.sort_key.time.next(), ..entry.metadata.clone() };
        entry.rewrite(self.txn, self.queue, &metadata)?;
        Ok(MemberKey::of(&metadata))
    }

    fn insert_member(&mut self, key: MemberKey, id: &MessageId) -> Result<()> {
        self.txn.insert(self.name.member_key(key), |out| out.extend_from_slice(id.as_bytes()))
    }
}
