//! The in-memory queue changes that a transaction applies when it commits.

use std::cell::Cell;
use std::sync::Arc;

use hashbrown::HashTable;

use super::flow::FlowChanges;
use super::key_queue::KeyQueueOp;
use super::schedule::ScheduleKey;
use super::shared_content::SharedContentId;
use super::{Counts, Queue};
use crate::error::Result;
use crate::message::{MessageId, Timestamp};
use crate::store::Txn;

/// The first queues, up to this count, are found by linear search instead of by hash.
const MAX_LINEAR_SEARCH: usize = 8;
/// A thread reuses its last transaction's vectors if their total capacity is at most this.
const MAX_RECYCLED_CAPACITY: usize = 1024;

thread_local!(static RECYCLED: Cell<Option<Box<QueueChanges>>> = const { Cell::new(None) });

#[derive(Default)]
pub(crate) struct QueueChanges {
    pub(super) queues: Vec<QueueDelta>,
    /// Indexes into `queues` beyond the first `MAX_LINEAR_SEARCH`, hashed by queue address.
    queue_indexes: HashTable<usize>,
    /// These logs refer to a queue by its index in `queues`.
    count_changes: Vec<CountChange>,
    pub(super) schedule_changes: Vec<ScheduleChange>,
    pub(super) flow_changes: FlowChanges,
    pub(super) key_queue_ops: Vec<KeyQueueOp>,
    pub(super) reference_changes: Vec<(SharedContentId, i64)>,
    /// The number of times that an existing entry was updated or removed.
    pub(super) edit_count: u32,
    /// The lengths of the logs before [`prepare`](Self::prepare) appended to them.
    pub(super) savepoint_before_prepare: Option<ChangesSavepoint>,
    /// The number of `key_queue_ops` that `prepare` has applied to the successor caches.
    pub(super) applied_op_count: usize,
}

/// The length of each log in [`QueueChanges`] at a savepoint.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct ChangesSavepoint {
    count_changes: u32,
    schedule_changes: u32,
    flow_changes: u32,
    key_queue_ops: u32,
    reference_changes: u32,
}

pub(super) struct QueueDelta {
    pub(super) queue: Arc<Queue>,
    pub(super) counts: Counts<i64>,
    /// Set by `apply`: a bit for each `ScheduleKind` with a new key, and the earliest new expiry.
    pub(super) inserted_kinds: u8,
    pub(super) expiry: Option<Timestamp>,
}

/// Logged so that a rollback to a savepoint can undo it.
struct CountChange {
    queue_index: usize,
    change: Counts<i64>,
}

#[derive(Clone)]
pub(super) struct ScheduleChange {
    pub(super) queue_index: usize,
    pub(super) schedule_key: ScheduleKey,
    /// `None` if the key is removed.
    pub(super) id: Option<MessageId>,
}

impl QueueChanges {
    /// Returns an empty value, in the allocation that this thread last passed to
    /// [`recycle`](Self::recycle).
    #[inline]
    pub(super) fn take_recycled(now: Timestamp) -> Box<Self> {
        let mut changes = RECYCLED.try_with(Cell::take).ok().flatten().unwrap_or_default();
        changes.flow_changes.now = now;
        changes
    }

    #[inline]
    pub(super) fn recycle(mut self: Box<Self>) {
        if self.count_changes.capacity()
            + self.schedule_changes.capacity()
            + self.flow_changes.capacity()
            + self.key_queue_ops.capacity()
            + self.reference_changes.capacity()
            <= MAX_RECYCLED_CAPACITY
        {
            self.count_changes.clear();
            self.schedule_changes.clear();
            self.flow_changes.log.clear();
            self.key_queue_ops.clear();
            self.reference_changes.clear();
            self.queues.clear();
            self.queue_indexes.clear();
            (self.edit_count, self.savepoint_before_prepare, self.applied_op_count) = (0, None, 0);
            let _ = RECYCLED.try_with(|recycled| recycled.set(Some(self)));
        }
    }

    /// Returns the index of `queue` in `queues`, if the transaction has changed it.
    #[inline]
    pub(super) fn find_queue_index(&self, queue: &Queue) -> Option<usize> {
        let is_match = |delta: &QueueDelta| std::ptr::eq(&*delta.queue, queue);
        let is_match_at = |&queue_index: &usize| is_match(&self.queues[queue_index]);
        match self.queues.iter().take(MAX_LINEAR_SEARCH).position(is_match) {
            None if self.queue_indexes.is_empty() => None,
            None => self.queue_indexes.find(hash_queue(queue), is_match_at).copied(),
            queue_index => queue_index,
        }
    }

    #[inline]
    pub(super) fn get_or_add_queue(&mut self, queue: &Arc<Queue>) -> usize {
        self.find_queue_index(queue).unwrap_or_else(|| {
            let (queue_index, queue) = (self.queues.len(), queue.clone());
            self.queues.push(QueueDelta {
                queue,
                counts: Counts::default(),
                inserted_kinds: 0,
                expiry: None,
            });
            if queue_index >= MAX_LINEAR_SEARCH {
                let hasher = |&queue_index: &usize| hash_queue(&self.queues[queue_index].queue);
                self.queue_indexes.insert_unique(hasher(&queue_index), queue_index, hasher);
            }
            queue_index
        })
    }

    #[inline]
    pub(super) fn add_counts(&mut self, queue_index: usize, change: Counts<i64>) {
        let counts = &mut self.queues[queue_index].counts;
        *counts = counts.zip_with(change, |count, change| count + change);
        self.count_changes.push(CountChange { queue_index, change });
    }

    #[inline(never)]
    pub(super) fn insert_schedule_key(
        &mut self,
        txn: &mut Txn,
        queue_index: usize,
        schedule_key: ScheduleKey,
        id: &MessageId,
    ) -> Result<()> {
        let Queue { kind, name, .. } = &*self.queues[queue_index].queue;
        txn.insert(schedule_key.row_key(*kind, name), |out| out.extend_from_slice(id.as_bytes()))?;
        self.record_insertion(queue_index, schedule_key, id);
        Ok(())
    }

    #[inline(never)]
    pub(super) fn remove_schedule_key(
        &mut self,
        txn: &mut Txn,
        queue_index: usize,
        schedule_key: ScheduleKey,
    ) -> Result<()> {
        let Queue { kind, name, .. } = &*self.queues[queue_index].queue;
        txn.remove(schedule_key.row_key(*kind, name))?;
        self.record_removal(queue_index, schedule_key);
        Ok(())
    }

    /// Adds a key to the schedule cache or its flow when the transaction commits. It writes no
    /// schedule row.
    #[inline(always)]
    pub(super) fn record_insertion(
        &mut self,
        queue_index: usize,
        schedule_key: ScheduleKey,
        id: &MessageId,
    ) {
        self.record_change(ScheduleChange { queue_index, schedule_key, id: Some(id.clone()) });
    }

    #[inline]
    pub(super) fn record_removal(&mut self, queue_index: usize, schedule_key: ScheduleKey) {
        self.record_change(ScheduleChange { queue_index, schedule_key, id: None });
    }

    #[inline(always)]
    fn record_change(&mut self, change: ScheduleChange) {
        match change.schedule_key.flow {
            None => self.schedule_changes.push(change),
            Some(_) => self.flow_changes.log.push(change),
        }
    }

    #[inline]
    pub(super) fn savepoint(&self) -> ChangesSavepoint {
        ChangesSavepoint {
            count_changes: self.count_changes.len() as u32,
            schedule_changes: self.schedule_changes.len() as u32,
            flow_changes: self.flow_changes.log.len() as u32,
            key_queue_ops: self.key_queue_ops.len() as u32,
            reference_changes: self.reference_changes.len() as u32,
        }
    }

    pub(super) fn roll_back(&mut self, savepoint: ChangesSavepoint) {
        for CountChange { queue_index, change } in
            self.count_changes.drain(savepoint.count_changes as usize..)
        {
            let counts = &mut self.queues[queue_index].counts;
            *counts = *counts - change;
        }
        self.schedule_changes.truncate(savepoint.schedule_changes as usize);
        self.flow_changes.log.truncate(savepoint.flow_changes as usize);
        self.key_queue_ops.truncate(savepoint.key_queue_ops as usize);
        self.reference_changes.truncate(savepoint.reference_changes as usize);
    }
}

/// Fibonacci hashing of the address without its low bits, which alignment makes zero.
fn hash_queue(queue: &Queue) -> u64 {
    ((std::ptr::from_ref(queue).addr() / align_of::<Queue>()) as u64)
        .wrapping_mul(0x9e37_79b9_7f4a_7c15)
}
