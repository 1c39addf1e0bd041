//! Dequeueing from a queue that has flows.

use std::sync::LazyLock;
use std::sync::atomic::Ordering;

use parking_lot::MutexGuard;

use super::FlowRows;
use super::cache::FlowCache;
use crate::error::Result;
use crate::keyspaces::FLOW_INDEXES;
use crate::message::Timestamp;
use crate::queue::dequeue::DequeueGuard;
use crate::queue::schedule::ScheduleKey;
use crate::queue::{ContentView, DequeuedEntry, EntryStatus, Queue};
use crate::store::{IndexKind, Store};
use crate::util::spin::spin_then_lock;

impl Queue {
    #[inline]
    pub(in crate::queue) fn lock_flow_cache(&self) -> MutexGuard<'_, FlowCache> {
        spin_then_lock(|| self.flow_cache.try_lock(), || self.flow_cache.lock())
    }

    /// Returns `false` if the queue is known to have had only the default flow since it was opened.
    #[inline]
    pub(in crate::queue) fn may_have_flows(&self) -> bool {
        self.may_have_flows.load(Ordering::SeqCst)
    }

    /// As [`may_have_flows`](Self::may_have_flows), but reads the store if that is not known yet.
    pub(in crate::queue) fn probe_flows(&self, store: &Store) -> Result<bool> {
        if self.may_have_flows() {
            self.probe_with(&mut self.lock_flow_cache(), store)?;
        }
        Ok(self.may_have_flows())
    }

    #[inline]
    fn probe_with(&self, cache: &mut FlowCache, store: &Store) -> Result<()> {
        if !cache.is_probed {
            let has_turns = FlowRows::new(self).has_turns(&store.read_latest())?;
            self.may_have_flows.store(has_turns, Ordering::SeqCst);
            cache.is_probed = true;
        }
        Ok(())
    }

    /// Locks the flow cache, to record a message of a flow in it.
    #[inline]
    pub(in crate::queue) fn enable_flows(&self) -> MutexGuard<'_, FlowCache> {
        let mut cache = self.lock_flow_cache();
        cache.is_probed = true;
        // Every dequeue reads the flag, so it is written only when it changes.
        if !self.may_have_flows() {
            self.may_have_flows.store(true, Ordering::SeqCst);
        }
        cache
    }

    /// Limits how many messages with one fairness key are dequeued at a time.
    pub(crate) fn set_max_dequeued_per_key(&self, limit: Option<usize>) {
        if limit.is_some() || LazyLock::get(&self.flow_cache).is_some() {
            self.lock_flow_cache().set_max_dequeued_per_key(self, limit.unwrap_or(usize::MAX));
        }
    }
}

impl DequeueGuard<'_> {
    /// Dequeues the first due message of the flow whose turn is next.
    #[inline(never)]
    pub(in crate::queue) fn dequeue_in_turn(
        &self,
        now: Timestamp,
    ) -> Result<Option<(DequeuedEntry, ContentView)>> {
        loop {
            let default_key = self.find_first_due_key(now)?;
            let mut cache = self.queue.lock_flow_cache();
            let Some(key) = self.select_key(&mut cache, default_key, now)? else { return Ok(None) };
            let member_id = cache.take_turn(self.queue, key);
            drop(cache);
            let id = match key.flow {
                Some(_) => member_id,
                None => self.queue.lock_schedule_cache().dequeue(key),
            };
            if let Some(id) = id
                && let Some(dequeued) = self.read_dequeued(key, &id)?
            {
                return self.replace_with_predecessor(dequeued, now).map(Some);
            }
        }
    }

    /// Returns `true` if a flow other than the default one has a message that can be dequeued.
    pub(in crate::queue) fn has_due_flow(&self, now: Timestamp) -> Result<bool> {
        Ok(self.select_key(&mut self.queue.lock_flow_cache(), None, now)?.is_some())
    }

    /// Unlocks `cache` before each refill, while the memtables sort their rows.
    #[inline]
    fn select_key(
        &self,
        cache: &mut MutexGuard<'_, FlowCache>,
        default_key: Option<ScheduleKey>,
        now: Timestamp,
    ) -> Result<Option<ScheduleKey>> {
        self.queue.probe_with(cache, self.store)?;
        loop {
            let refill = match cache.select_key(self.queue, default_key, now) {
                Ok(key) => return Ok(key),
                Err(refill) => refill,
            };
            let mut view = self.store.read_latest();
            if view.try_prepare_indexes(IndexKind::Sorted(FLOW_INDEXES)).is_ok() {
                cache.refill(self.queue, &view, refill)?;
            } else {
                MutexGuard::bump(cache);
            }
        }
    }

    /// A scheduled message joins its key queue when it is dequeued, and its flow's turn may be later
    /// than that of a message with the same ordering key that became due after it. If `head` is such
    /// a message, this undoes its dequeue and dequeues the scheduled one.
    #[inline]
    fn replace_with_predecessor(
        &self,
        head: (DequeuedEntry, ContentView),
        now: Timestamp,
    ) -> Result<(DequeuedEntry, ContentView)> {
        let DequeuedEntry { schedule_key, entry, .. } = &head.0;
        let ordering_key = entry.metadata.ordering_key.as_ref();
        let Some(ordering_key) =
            ordering_key.filter(|_| entry.metadata.status == EntryStatus::Ready)
        else {
            return Ok(head);
        };
        let find_predecessor = || {
            let first = FlowRows::new(self.queue)
                .read_first_scheduled(&head.1.0, ordering_key)?
                .filter(|(first, _)| *first < schedule_key.sort_key && first.time <= now);
            let Some((sort_key, id)) = first else { return Ok(None) };
            Ok(self.read_entry(&id, &[])?.filter(|(it, _)| {
                it.schedule_key.sort_key == sort_key
                    && it.entry.metadata.status == EntryStatus::Scheduled
            }))
        };
        let Some(result) = find_predecessor().transpose() else { return Ok(head) };
        self.queue.undo_dequeue(*schedule_key, &entry.id);
        result.inspect(|(it, _)| self.queue.mark_dequeued(it.schedule_key, &it.entry.id))
    }
}
