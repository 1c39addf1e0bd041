//! An in-memory cache of the earliest schedule keys of each kind.
//!
//! Invariant: every stored key below a cache's `upper_bound` is either cached or dequeued. Commits
//! maintain this under the commit lock. An empty cache is refilled from the store, and a full one
//! lowers its bound, so memory use does not depend on the size of the backlog.

use super::schedule::{ScheduleKey, ScheduleKind, SortKey};
use super::sorted_deque::SortedDeque;
use crate::message::{MessageId, Timestamp};

/// The most keys that one refill reads.
pub(super) const MAX_REFILL_COUNT: usize = 256;

/// The fields that every message changes come first, next to the mutex.
#[repr(C)]
pub(super) struct ScheduleCache {
    /// The maximum number of keys of each kind but `Ready`. It grows with each dequeue, so that a
    /// burst need not be read back from the store, while distant timers cost little memory.
    max_timed_keys: usize,
    by_kind: [KindCache; ScheduleKind::COUNT],
}

#[derive(Default)]
struct KindCache {
    keys: SortedDeque,
    /// The keys of the messages that are in progress.
    dequeued: SortedDeque,
    /// The first key that may be missing, or `None` if all keys of this kind are cached.
    upper_bound: Option<SortKey>,
    /// The previous `upper_bound`, while a refill scans from it.
    refill_start: Option<SortKey>,
}

/// Some consecutive keys of one kind.
pub(super) struct CachedKeys {
    pub(super) keys: Vec<(SortKey, MessageId)>,
    /// The first key that may be missing.
    pub(super) upper_bound: Option<SortKey>,
}

impl ScheduleCache {
    pub(super) fn new(pending_count: u64) -> Self {
        let upper_bound = (pending_count > 0).then_some(SortKey::FIRST);
        let by_kind = std::array::from_fn(|_| KindCache { upper_bound, ..KindCache::default() });
        Self { by_kind, max_timed_keys: MAX_REFILL_COUNT }
    }

    /// `quota` is the queue's [`cache_quota`](super::Queue::cache_quota).
    #[inline]
    pub(super) fn insert(&mut self, key: ScheduleKey, id: MessageId, quota: usize) {
        let kind_cache = &mut self.by_kind[key.kind as usize];
        let max_keys = match key.kind {
            ScheduleKind::Ready => quota,
            ScheduleKind::Deferred => return,
            _ => self.max_timed_keys.min(quota),
        };
        if kind_cache.upper_bound.is_none_or(|upper_bound| key.sort_key < upper_bound)
            && !kind_cache.dequeued.contains(key.sort_key)
        {
            kind_cache.keys.insert(key.sort_key, id);
            if kind_cache.keys.len() > max_keys
                && let Some(last) = kind_cache.keys.last()
            {
                kind_cache.keys.remove(last);
                kind_cache.upper_bound = Some(last);
            }
        }
    }

    #[inline]
    pub(super) fn remove(&mut self, key: ScheduleKey) {
        self.by_kind[key.kind as usize].keys.remove(key.sort_key);
    }

    #[inline]
    pub(super) fn is_dequeued(&self, key: ScheduleKey) -> bool {
        self.by_kind[key.kind as usize].dequeued.contains(key.sort_key)
    }

    #[inline]
    pub(super) fn mark_dequeued(&mut self, key: ScheduleKey, id: MessageId) {
        self.by_kind[key.kind as usize].dequeued.insert(key.sort_key, id);
    }

    #[inline]
    pub(super) fn unmark_dequeued(&mut self, key: ScheduleKey) {
        self.by_kind[key.kind as usize].dequeued.remove(key.sort_key);
    }

    pub(super) fn count_dequeued(&self) -> usize {
        self.by_kind.iter().map(|kind_cache| kind_cache.dequeued.len()).sum()
    }

    /// Returns the first key of `kind` that is cached and not dequeued.
    #[inline]
    pub(super) fn first_key(&self, kind: ScheduleKind) -> Option<SortKey> {
        self.by_kind[kind as usize].keys.first()
    }

    /// Marks a cached key as dequeued, and returns its id.
    #[inline]
    pub(super) fn dequeue(&mut self, key: ScheduleKey) -> Option<MessageId> {
        let id = self.by_kind[key.kind as usize].keys.remove(key.sort_key)?;
        self.mark_dequeued(key, id.clone());
        self.max_timed_keys = self.max_timed_keys.saturating_add(1);
        Some(id)
    }

    /// Returns the first `count` keys from `start` on that are cached or dequeued, and are below the
    /// cache's upper bound.
    pub(super) fn list_keys(&self, kind: ScheduleKind, start: SortKey, count: usize) -> CachedKeys {
        let KindCache { keys, dequeued, upper_bound, refill_start } = &self.by_kind[kind as usize];
        let upper_bound = refill_start.iter().chain(upper_bound).copied().min();
        let candidates = keys.list_from(start, count).chain(dequeued.list_from(start, count));
        let candidates = candidates.filter(|&(key, _)| upper_bound.is_none_or(|bound| key < bound));
        let mut keys = Vec::from_iter(candidates.map(|(key, id)| (key, id.clone())));
        keys.sort_by_key(|&(key, _)| key);
        keys.truncate(count);
        CachedKeys { keys, upper_bound }
    }

    /// See [`Queue::next_due_time`](super::Queue::next_due_time).
    pub(super) fn next_due_time(&self) -> Option<Timestamp> {
        let get_lower_bound = |kind: ScheduleKind| {
            let KindCache { keys, upper_bound, refill_start, .. } = &self.by_kind[kind as usize];
            keys.first().or(*upper_bound).into_iter().chain(*refill_start).min()
        };
        if get_lower_bound(ScheduleKind::Ready).is_some() {
            return Some(Timestamp::MIN);
        }
        let timed_kinds = [ScheduleKind::Retry, ScheduleKind::Scheduled];
        timed_kinds.into_iter().filter_map(get_lower_bound).min().map(|sort_key| sort_key.time)
    }

    /// Returns a lower bound on the times of the keys of `kind`, dequeued ones included.
    pub(super) fn get_first_time(&self, kind: ScheduleKind) -> Option<Timestamp> {
        let KindCache { keys, dequeued, upper_bound, refill_start } = &self.by_kind[kind as usize];
        let bounds = [keys.first(), dequeued.first(), *upper_bound, *refill_start];
        bounds.into_iter().flatten().min().map(|sort_key| sort_key.time)
    }

    /// If the cache of `kind` is empty and the store may have more keys, returns where to scan from.
    /// The cache then has no upper bound, so it receives every key that is committed after the
    /// scan's snapshot.
    #[inline]
    pub(super) fn begin_refill_if_empty(&mut self, kind: ScheduleKind) -> Option<SortKey> {
        let KindCache { keys, upper_bound, refill_start, .. } = &mut self.by_kind[kind as usize];
        *refill_start = upper_bound.take_if(|_| keys.len() == 0);
        *refill_start
    }

    pub(super) fn finish_refill(&mut self, kind: ScheduleKind, scanned: CachedKeys, quota: usize) {
        let KindCache { keys, upper_bound, refill_start, .. } = &mut self.by_kind[kind as usize];
        *refill_start = None;
        *upper_bound = upper_bound.iter().copied().chain(scanned.upper_bound).min();
        while let Some(last) = keys.last().filter(|&last| upper_bound.is_some_and(|it| last >= it))
        {
            keys.remove(last);
        }
        for (sort_key, id) in scanned.keys {
            self.insert(ScheduleKey::new(kind, sort_key), id, quota);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The refilling thread may only be peeking, as in `wait_idle`, and then no worker would be
    /// scheduled.
    #[test]
    fn a_backlog_is_due_while_its_cache_is_being_refilled() {
        let mut cache = ScheduleCache::new(1);
        for kind in ScheduleKind::WORK {
            assert_eq!(cache.begin_refill_if_empty(kind), Some(SortKey::FIRST));
        }
        assert_eq!(cache.next_due_time(), Some(Timestamp::MIN));
    }

    /// The consumer sets its timer from this result, and a refill by `peek` does not wake it again.
    #[test]
    fn a_key_that_is_committed_during_a_refill_lowers_the_due_time() {
        let [earlier, later] =
            [1, 2].map(|micros| SortKey { time: Timestamp::from_micros(micros), serial: 0 });
        let (kind, mut cache) = (ScheduleKind::Scheduled, ScheduleCache::new(0));
        cache.by_kind[kind as usize].upper_bound = Some(later);
        assert_eq!(cache.begin_refill_if_empty(kind), Some(later));
        cache.insert(ScheduleKey::new(kind, earlier), MessageId::new("m").unwrap(), 2);
        assert_eq!(cache.next_due_time(), Some(earlier.time));
    }
}
