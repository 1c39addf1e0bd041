//! Taking the earliest keys out of a queue's schedule cache, and refilling that from the store.

use std::borrow::Cow;

use parking_lot::MutexGuard;

use super::entry::Entry;
use super::schedule::{ScheduleKey, ScheduleKind, ScheduleList, SortKey, scan_schedule};
use super::schedule_cache::{CachedKeys, MAX_REFILL_COUNT, ScheduleCache};
use super::{EntryMetadata, Queue};
use crate::error::{Error, Result};
use crate::message::{InboxMessage, MessageId, Timestamp};
use crate::store::{Durability, HintedKey, LogPosition, SeqNo, Store, Txn};

/// An entry that one worker owns until it calls [`Queue::finish_dequeue`] or
/// [`Queue::undo_dequeue`].
#[derive(Clone)]
pub(crate) struct DequeuedEntry {
    pub(crate) schedule_key: ScheduleKey,
    pub(crate) entry: Entry,
    /// No part of the message may leave the engine before this commit is durable.
    pub(crate) seqno: SeqNo,
    /// The snapshot from which `entry` was read.
    read_seqno: SeqNo,
}

/// The snapshot from which a dequeued entry's content is read. Drop it before committing, because
/// it pins the pages that a commit on a full disk needs to free.
pub(crate) struct ContentView(pub(super) Txn);

impl DequeuedEntry {
    /// Returns the entry as `view` sees it, if it still has the dequeued key. A writable view does
    /// not read an unchanged entry again.
    #[inline]
    pub(crate) fn reload(&self, view: &Txn, queue: &Queue) -> Result<Option<Cow<'_, Entry>>> {
        let id = &self.entry.id;
        if view.confirm_unchanged(queue.kind.entry_key(&queue.name, id), self.read_seqno)? {
            return Ok(Some(Cow::Borrowed(&self.entry)));
        }
        Ok(Entry::load_if_scheduled(view, queue, id, self.schedule_key)?.map(Cow::Owned))
    }

    /// Decodes the message. On failure, undoes the dequeue.
    pub(crate) fn take_message(
        &mut self,
        view: ContentView,
        queue: &Queue,
    ) -> Result<InboxMessage> {
        let message = self.entry.take_message(&view.0, queue);
        message.inspect_err(|_| queue.undo_dequeue(self.schedule_key, &self.entry.id))
    }
}

impl Queue {
    /// Blocks while another thread is dequeueing.
    pub(crate) fn lock_dequeue<'a>(&'a self, store: &'a Store) -> DequeueGuard<'a> {
        DequeueGuard { queue: self, store, _lock: self.dequeue_lock.lock() }
    }

    pub(super) fn try_lock_dequeue<'a>(&'a self, store: &'a Store) -> Option<DequeueGuard<'a>> {
        Some(DequeueGuard { queue: self, store, _lock: self.dequeue_lock.try_lock()? })
    }

    /// Releases a dequeued key that a commit has removed.
    pub(crate) fn finish_dequeue(&self, key: ScheduleKey) {
        match key.flow {
            Some(flow) => self.lock_flow_cache().release_key(self, flow, key),
            None => self.lock_schedule_cache().unmark_dequeued(key),
        }
    }

    /// Returns a dequeued key, which may still be stored, to the cache.
    pub(crate) fn undo_dequeue(&self, key: ScheduleKey, id: &MessageId) {
        if self.may_have_flows() {
            self.lock_flow_cache().undo_turn(self, key, id);
        }
        if key.flow.is_none() {
            let mut cache = self.lock_schedule_cache();
            cache.unmark_dequeued(key);
            cache.insert(key, id.clone(), self.cache_quota());
        }
    }

    /// Dequeues a key that was found by its id, and has taken no turn.
    pub(super) fn mark_dequeued(&self, key: ScheduleKey, id: &MessageId) {
        match key.flow {
            Some(flow) => self.enable_flows().count_dequeue(flow, key),
            None => self.lock_schedule_cache().mark_dequeued(key, id.clone()),
        }
    }

    /// Returns `true` if a consumer has dequeued `key`.
    pub(crate) fn is_dequeued(&self, key: ScheduleKey) -> bool {
        match key.flow {
            Some(flow) => self.lock_flow_cache().is_dequeued(flow, key),
            None => self.lock_schedule_cache().is_dequeued(key),
        }
    }

    /// Returns `true` if a consumer has dequeued the entry with `metadata` to handle it.
    pub(crate) fn is_in_progress(&self, metadata: &EntryMetadata) -> bool {
        metadata.awaited_ordering_key().is_none() && self.is_dequeued(metadata.work_key())
    }

    /// Returns `true` if the fairness key of a message with `metadata` is at its concurrency limit.
    pub(crate) fn is_at_key_limit(&self, metadata: &EntryMetadata) -> bool {
        metadata.flow.is_some_and(|flow| self.lock_flow_cache().is_at_limit(flow))
    }

    /// Returns the number of dequeued keys.
    pub(crate) fn dequeued_count(&self) -> usize {
        let in_flows = self.may_have_flows().then(|| self.lock_flow_cache().dequeued_count);
        self.lock_schedule_cache().count_dequeued() + in_flows.unwrap_or(0)
    }

    /// Returns a lower bound on the due time of the messages that are not dequeued. It reads
    /// nothing from the store.
    pub(crate) fn next_due_time(&self) -> Option<Timestamp> {
        let due_time = self.lock_schedule_cache().next_due_time();
        if !self.may_have_flows() {
            return due_time;
        }
        due_time.into_iter().chain(self.lock_flow_cache().get_next_due_time()).min()
    }
}

pub(crate) struct DequeueGuard<'a> {
    pub(super) queue: &'a Queue,
    pub(super) store: &'a Store,
    _lock: MutexGuard<'a, ()>,
}

impl DequeueGuard<'_> {
    /// Returns the time of the first key of `kind` that is not dequeued. Outside the default flow,
    /// dequeued keys count too.
    pub(crate) fn peek_time(&self, kind: ScheduleKind) -> Result<Option<Timestamp>> {
        let cached =
            self.find_earliest(&mut self.queue.lock_schedule_cache(), &[kind], |_| true)?;
        let in_flows = self.queue.read_first_in_flows(self.store, kind)?;
        Ok(cached.map(|key| key.sort_key).into_iter().chain(in_flows).min().map(|key| key.time))
    }

    /// Caches the first key of `kind` if none is, so that its time is known without a scan.
    pub(super) fn cache_first_key(&self, kind: ScheduleKind) -> Result<()> {
        let start = self.queue.lock_schedule_cache().begin_refill_if_empty(kind);
        start.map_or(Ok(()), |start| self.refill(kind, start, 1))
    }

    /// Refills the cache of each of `kinds` that is empty.
    pub(super) fn refill_empty(&self, kinds: &[ScheduleKind]) -> Result<()> {
        self.find_earliest(&mut self.queue.lock_schedule_cache(), kinds, |_| true).map(drop)
    }

    /// Returns `true` if a message is dequeued, ready or retrying, or if a key of one of
    /// `timed_kinds` is due at `now`.
    pub(crate) fn is_busy(&self, now: Timestamp, timed_kinds: &[ScheduleKind]) -> Result<bool> {
        // Keys can be returned at any time, but are dequeued only through this guard.
        if self.queue.dequeued_count() > 0
            || self.queue.probe_flows(self.store)? && self.has_due_flow(now)?
            || self.queue.read_first_in_flows(self.store, ScheduleKind::Retry)?.is_some()
        {
            return Ok(true);
        }
        let cache = &mut self.queue.lock_schedule_cache();
        Ok(self
            .find_earliest(cache, &[ScheduleKind::Ready, ScheduleKind::Retry], |_| true)?
            .is_some()
            || self.find_earliest(cache, timed_kinds, |key| key.sort_key.time <= now)?.is_some())
    }

    /// Dequeues the message with the earliest due time in the flow whose turn is next.
    pub(crate) fn dequeue_due(
        &self,
        now: Timestamp,
    ) -> Result<Option<(DequeuedEntry, ContentView)>> {
        if self.queue.may_have_flows() {
            return self.dequeue_in_turn(now);
        }
        self.dequeue_with_view(&ScheduleKind::WORK, |key| key.is_due(now))
    }

    /// Returns the earliest due key of the default flow that is not dequeued.
    pub(super) fn find_first_due_key(&self, now: Timestamp) -> Result<Option<ScheduleKey>> {
        let cache = &mut self.queue.lock_schedule_cache();
        self.find_earliest(cache, &ScheduleKind::WORK, |key| key.is_due(now))
    }

    /// Dequeues the earliest of the first keys of `kinds` for which `is_eligible` returns `true`.
    /// It considers only the default flow.
    pub(crate) fn dequeue(
        &self,
        kinds: &[ScheduleKind],
        is_eligible: impl Fn(ScheduleKey) -> bool,
    ) -> Result<Option<DequeuedEntry>> {
        Ok(self.dequeue_with_view(kinds, is_eligible)?.map(|(dequeued, _)| dequeued))
    }

    fn dequeue_with_view(
        &self,
        kinds: &[ScheduleKind],
        is_eligible: impl Fn(ScheduleKey) -> bool,
    ) -> Result<Option<(DequeuedEntry, ContentView)>> {
        loop {
            let mut cache = self.queue.lock_schedule_cache();
            let Some(key) = self.find_earliest(&mut cache, kinds, &is_eligible)? else {
                return Ok(None);
            };
            let Some(id) = cache.dequeue(key) else { continue };
            drop(cache);
            let result = self.read_dequeued(key, &id);
            if !matches!(result, Ok(None)) {
                return result;
            }
        }
    }

    /// Reads the entry of a dequeued key. Unless it returns that, the dequeue is finished or undone.
    #[inline(always)]
    pub(super) fn read_dequeued(
        &self,
        key: ScheduleKey,
        id: &MessageId,
    ) -> Result<Option<(DequeuedEntry, ContentView)>> {
        let mut result = key.with_position_hints(|hints| self.read_entry(id, hints));
        match &mut result {
            Ok(Some((dequeued, _))) if dequeued.entry.metadata.has_schedule_key(key) => {
                dequeued.schedule_key = key;
            }
            Ok(stale) => {
                *stale = None;
                self.queue.finish_dequeue(key);
            }
            Err(_) => self.queue.undo_dequeue(key, id),
        }
        result
    }

    /// Dequeues the deferred message `id`. Fails with `Error::Busy` if its fairness key is at the
    /// concurrency limit.
    pub(crate) fn dequeue_deferred(
        &self,
        id: &MessageId,
    ) -> Result<Option<(DequeuedEntry, ContentView)>> {
        id.check_size()?;
        let deferred = self.read_entry(id, &[])?.filter(|(dequeued, _)| {
            dequeued.schedule_key.kind == ScheduleKind::Deferred
                && !dequeued.entry.metadata.is_retiring()
        });
        let key = deferred.as_ref().map(|(dequeued, _)| dequeued.schedule_key);
        let Some(key) = key.filter(|&key| !self.queue.is_dequeued(key)) else {
            return Ok(None);
        };
        if key.flow.is_some_and(|flow| self.queue.lock_flow_cache().is_at_limit(flow)) {
            return Err(Error::Busy);
        }
        self.queue.mark_dequeued(key, id);
        Ok(deferred)
    }

    #[inline]
    pub(super) fn read_entry(
        &self,
        id: &MessageId,
        position_hints: &[LogPosition],
    ) -> Result<Option<(DequeuedEntry, ContentView)>> {
        let view = self.store.read_latest();
        let key = HintedKey(self.queue.kind.entry_key(&self.queue.name, id), position_hints);
        // The lower watermark, so that the bound on the entry's commit is useful for both.
        let durable = self.store.journal().get_watermark(Durability::Replicated);
        let decode = |value: &_| Entry::decode(self.queue.name_entry(id), value);
        let Some((entry, seqno)) = view.get_untracked_with_seqno(key, durable, decode)? else {
            return Ok(None);
        };
        let entry = entry?;
        let schedule_key = entry.metadata.work_key();
        let dequeued = DequeuedEntry { schedule_key, entry, seqno, read_seqno: view.seqno() };
        Ok(Some((dequeued, ContentView(view))))
    }

    /// Unlocks `cache` during a refill.
    #[inline]
    fn find_earliest(
        &self,
        cache: &mut MutexGuard<'_, ScheduleCache>,
        kinds: &[ScheduleKind],
        is_eligible: impl Fn(ScheduleKey) -> bool,
    ) -> Result<Option<ScheduleKey>> {
        let mut earliest: Option<ScheduleKey> = None;
        for &kind in kinds {
            while let Some(upper_bound) = cache.begin_refill_if_empty(kind) {
                MutexGuard::unlocked(cache, || self.refill(kind, upper_bound, MAX_REFILL_COUNT))?;
            }
            if let Some(sort_key) = cache.first_key(kind)
                && earliest.is_none_or(|earliest| sort_key < earliest.sort_key)
                && is_eligible(ScheduleKey::new(kind, sort_key))
            {
                earliest = Some(ScheduleKey::new(kind, sort_key));
            }
        }
        Ok(earliest)
    }

    #[cold]
    fn refill(&self, kind: ScheduleKind, from: SortKey, max_count: usize) -> Result<()> {
        let (view, quota) = (self.store.read_latest(), self.queue.cache_quota());
        let refill_count = max_count.min(quota);
        let rows = scan_schedule(
            &view,
            self.queue.kind,
            &self.queue.name,
            ScheduleList::cached(kind),
            from,
        );
        let (mut keys, result) = match rows.take(refill_count + 1).collect() {
            Ok(keys) => (keys, Ok(())),
            Err(error) => (Vec::new(), Err(error)),
        };
        let first_unread = match result {
            Ok(()) => keys.get(refill_count).map(|&(sort_key, _)| sort_key),
            Err(_) => Some(from),
        };
        keys.truncate(refill_count);
        self.queue.lock_schedule_cache().finish_refill(
            kind,
            CachedKeys { keys, upper_bound: first_unread },
            quota,
        );
        result
    }
}
