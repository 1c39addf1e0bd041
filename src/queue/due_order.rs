//! Lists a queue's entries in the order in which they are due, without dequeueing them.
//!
//! The first keys come from the schedule cache. A scan of the store would have to skip every
//! message that was removed since the last checkpoint.

use super::Queue;
use super::entry::Entry;
use super::list::Pending;
use super::schedule::{
    ScheduleKey, ScheduleKind, ScheduleList, SortKey, decode_entry_id, scan_schedule,
};
use super::schedule_cache::CachedKeys;
use crate::error::Result;
use crate::message::{MessageId, Timestamp};
use crate::store::{Store, Txn};
use crate::util::merge::merge_sorted;

/// Each batch of cached keys is twice as long as the last, within these limits.
const MIN_BATCH_LEN: usize = 2;
const MAX_BATCH_LEN: usize = 512;

impl Queue {
    /// Returns the first `max_count` durable messages that are ready, retrying or scheduled. It
    /// omits those that wait behind the head of a key queue.
    pub(crate) fn peek(&self, store: &Store, max_count: usize) -> Result<Vec<Pending>> {
        let prefix = self.kind.entry_prefix(&self.name);
        loop {
            let view = store.snapshot();
            // The cache then has every commit of the snapshot.
            store.wait_for_applied();
            let mut entries = Vec::new();
            let mut due_entries = self.scan_due(store, &view, &ScheduleKind::WORK);
            while entries.len() < max_count
                && let Some(entry) = due_entries.next().transpose()?
            {
                // A commit after the snapshot may have made it the head of its key queue.
                if store.applied_seqno() == view.seqno()
                    || entry.has_work_key(&view, self.kind, &self.name)?
                {
                    entries.push(entry);
                }
            }
            for entry in self.scan_due_in_flows(store, &view, &ScheduleKind::WORK)?.take(max_count)
            {
                entries.push(entry?);
            }
            // The cache lacks the keys that commits after the snapshot have removed.
            let Some(changed_keys) = store.list_changed_keys(&prefix, view.seqno()) else {
                continue;
            };
            for key in changed_keys {
                let id = decode_entry_id(&key, prefix.len())?;
                if let Some(entry) = Entry::load(&view, self.kind, &self.name, &id)?
                    && entry.has_work_key(&view, self.kind, &self.name)?
                {
                    entries.push(entry);
                }
            }
            entries.sort_by_key(|entry| entry.metadata.sort_key());
            entries.dedup_by_key(|entry| entry.metadata.serial);
            let entries = entries.iter().take(max_count);
            return entries
                .map(|entry| Pending::new(&view, self.kind, &self.name, entry))
                .collect();
        }
    }

    /// Returns the first entry of `view` that has a work key of `kind`.
    pub(crate) fn read_first_entry(
        &self,
        store: &Store,
        view: &Txn,
        kind: ScheduleKind,
    ) -> Result<Option<Entry>> {
        let cached = self.scan_due(store, view, &[kind]).next().transpose()?;
        let in_flows = self.scan_due_in_flows(store, view, &[kind])?.next().transpose()?;
        Ok(cached.into_iter().chain(in_flows).min_by_key(|entry| entry.metadata.sort_key()))
    }

    /// Returns the first work key of `kind` outside the default flow.
    pub(super) fn read_first_in_flows(
        &self,
        store: &Store,
        kind: ScheduleKind,
    ) -> Result<Option<SortKey>> {
        if !ScheduleKind::WORK.contains(&kind) || !self.may_have_flows() {
            return Ok(None);
        }
        let view = store.read_latest();
        let first = self.scan_due_in_flows(store, &view, &[kind])?.next().transpose()?;
        Ok(first.map(|entry| entry.metadata.sort_key()))
    }

    /// Returns the entries of `view` outside the default flow that have a key of one of `kinds`.
    fn scan_due_in_flows<'a>(
        &'a self,
        store: &Store,
        view: &'a Txn,
        kinds: &[ScheduleKind],
    ) -> Result<impl Iterator<Item = Result<Entry>> + use<'a>> {
        let kinds = if self.probe_flows(store)? { kinds } else { &[] };
        let scans = Vec::from_iter(kinds.iter().map(|&kind| {
            scan_schedule(view, self.kind, &self.name, ScheduleList::in_flows(kind), SortKey::FIRST)
        }));
        Ok(merge_sorted(scans, |&(sort_key, _)| sort_key).filter_map(|row| {
            row.and_then(|(_, id)| Entry::load(view, self.kind, &self.name, &id)).transpose()
        }))
    }

    /// Returns the time of the last `Ready` schedule key.
    pub(crate) fn read_last_ready_time(&self, store: &Store) -> Result<Option<Timestamp>> {
        let view = store.read_latest();
        self.scan_keys(&view, ScheduleKind::Ready, SortKey::FIRST)
            .try_fold(None, |_, row| Ok(Some(row?.0.sort_key.time)))
    }

    /// Returns the first entry of [`scan_due`](Self::scan_due). The result is `None` only if no
    /// entry of `view` has a work key.
    pub(crate) fn find_first_due(&self, store: &Store, view: &Txn) -> Result<Option<Entry>> {
        // The cache may be ahead of `view` or behind it, and then lacks keys that `view` has.
        let stored = ScheduleKind::WORK.into_iter().flat_map(|kind| {
            scan_schedule(view, self.kind, &self.name, ScheduleList::cached(kind), SortKey::FIRST)
                .map(move |row| {
                    let (sort_key, id) = row?;
                    Entry::load_if_scheduled(view, self, &id, ScheduleKey::new(kind, sort_key))
                })
        });
        let mut entries = self
            .scan_due(store, view, &ScheduleKind::WORK)
            .chain(stored.filter_map(Result::transpose));
        entries.next().transpose()
    }

    /// Returns the entries of `view` that have a key of one of `kinds`. Where a later commit has
    /// changed a key, the result may reflect that.
    fn scan_due<'a>(
        &'a self,
        store: &Store,
        view: &'a Txn,
        kinds: &[ScheduleKind],
    ) -> impl Iterator<Item = Result<Entry>> + use<'a> {
        // A refill keeps its result, so that only one call skips the messages that were cancelled.
        let refill_result = self.try_lock_dequeue(store).map(|guard| guard.refill_empty(kinds));
        let scans =
            Vec::from_iter(kinds.iter().map(|&kind| self.scan_keys(view, kind, SortKey::FIRST)));
        let entries = merge_sorted(scans, |(key, _)| key.sort_key).filter_map(move |row| {
            row.and_then(|(key, id)| Entry::load_if_scheduled(view, self, &id, key)).transpose()
        });
        refill_result.and_then(Result::err).map(Err).into_iter().chain(entries)
    }

    /// Returns the cached keys of `kind` from `start` on, dequeued ones included, and then the rest
    /// from `view`.
    pub(super) fn scan_keys<'a>(
        &'a self,
        view: &'a Txn,
        kind: ScheduleKind,
        start: SortKey,
    ) -> impl Iterator<Item = Result<(ScheduleKey, MessageId)>> {
        let (mut start, mut batch_len) = (Some(start), MIN_BATCH_LEN);
        let batches = std::iter::from_fn(move || {
            let from = start.take()?;
            let CachedKeys { keys, upper_bound } =
                self.lock_schedule_cache().list_keys(kind, from, batch_len);
            batch_len = MAX_BATCH_LEN.min(2 * batch_len);
            start = keys.last().and_then(|(last, _)| last.successor());
            let stored = upper_bound.filter(|_| keys.is_empty()).map(|upper_bound| {
                scan_schedule(
                    view,
                    self.kind,
                    &self.name,
                    ScheduleList::cached(kind),
                    upper_bound.max(from),
                )
            });
            Some(keys.into_iter().map(Ok).chain(stored.into_iter().flatten()))
        });
        batches
            .flatten()
            .map(move |row| row.map(|(sort_key, id)| (ScheduleKey::new(kind, sort_key), id)))
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use crate::error::Result;
    use crate::inbox::Inbox;
    use crate::message::{Envelope, MessageId};
    use crate::testing::Sim;

    #[test]
    fn the_first_due_entry_of_a_view_is_found_after_a_later_commit_moves_it() -> Result<()> {
        let engine = Sim::new(0).builder("store").inbox(Inbox::new("orders").pull()).open()?;
        let (store, id) = (&engine.services.store, MessageId::new("m")?);
        engine.deliver("orders", Envelope::new(id.clone(), "payload").sent_at(engine.now()))?;
        let view = store.read_latest();
        engine.transact(|tx| tx.reschedule("orders", &id, tx.now() + Duration::from_secs(1)))?;

        let entity = engine.services.catalog.get_inbox("orders")?;
        let first = entity.inbox.queue.find_first_due(store, &view)?;
        assert_eq!(first.map(|entry| entry.id), Some(id));
        Ok(())
    }
}
