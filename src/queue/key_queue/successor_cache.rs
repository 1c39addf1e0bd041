//! Caches each message's successor in its key queue, so that removing a head needs no read.
//!
//! Invariant: every valid entry describes a message that is now in a key queue, and is accurate.
//! Any change other than an append or the removal of a head clears the cache, as does a failed
//! commit.

use super::MemberKey;
use crate::message::MessageId;

const MIN_ENTRIES: usize = 16;

#[derive(Default)]
pub(in crate::queue) struct SuccessorCache {
    /// Indexed by serial modulo the length. Serials are sequential, so few collide, and both
    /// insertions and removals access memory in order.
    entries: Box<[Option<CacheEntry>]>,
    /// Entries from an earlier epoch are invalid.
    epoch: u64,
}

struct CacheEntry {
    epoch: u64,
    key: MemberKey,
    /// `None` for a head.
    id: Option<MessageId>,
    /// The serial of the successor, if known.
    next: Option<u64>,
}

/// Limits the cache. If two messages map to one index, the one that is consumed first keeps it.
#[derive(Clone, Copy)]
pub(super) struct CacheBounds {
    /// The maximum length of the table.
    pub(super) max_entries: usize,
    /// The serial that the consumers are known to have reached, or 0. Messages before it are
    /// blocked, so their entries may be evicted.
    pub(super) consumed_serial: u64,
}

/// The result of [`SuccessorCache::remove_head`].
pub(super) struct RemovedHead {
    pub(super) key: MemberKey,
    /// The new head, if it is known.
    pub(super) next: Option<(MemberKey, MessageId)>,
}

impl SuccessorCache {
    pub(in crate::queue) fn clear(&mut self) {
        self.epoch += 1;
    }

    /// Caches the head of a key queue.
    pub(super) fn insert_head(&mut self, key: MemberKey, bounds: CacheBounds) {
        self.insert(key, None, bounds);
    }

    /// Caches a waiting message as the successor of `previous`.
    pub(super) fn insert_after(
        &mut self,
        previous: MemberKey,
        key: MemberKey,
        id: &MessageId,
        bounds: CacheBounds,
    ) {
        self.insert(key, Some(id), bounds);
        if let Some(previous) =
            self.find_entry(previous.sort_key.serial).filter(|entry| entry.key == previous)
        {
            previous.next = Some(key.sort_key.serial);
        }
    }

    /// Removes the message if it is cached as a head. The lookup is by `serial`, since a retry
    /// changes the time.
    pub(super) fn remove_head(&mut self, serial: u64) -> Option<RemovedHead> {
        let &mut CacheEntry { key, next, .. } =
            self.find_entry(serial).filter(|entry| entry.id.is_none())?;
        self.entries[self.index_of(serial)] = None;
        let next = next.and_then(|serial| self.find_entry(serial));
        Some(RemovedHead { key, next: next.and_then(|next| Some((next.key, next.id.take()?))) })
    }

    #[inline]
    fn index_of(&self, serial: u64) -> usize {
        serial as usize & self.entries.len().wrapping_sub(1)
    }

    /// Returns the valid entry at the index of `serial`. It may belong to another serial.
    #[inline]
    fn get_entry_at_index_of(&mut self, serial: u64) -> Option<&mut CacheEntry> {
        self.entries
            .get_mut(self.index_of(serial))?
            .as_mut()
            .filter(|entry| entry.epoch == self.epoch)
    }

    #[inline]
    fn find_entry(&mut self, serial: u64) -> Option<&mut CacheEntry> {
        self.get_entry_at_index_of(serial).filter(|entry| entry.key.sort_key.serial == serial)
    }

    fn insert(
        &mut self,
        key: MemberKey,
        id: Option<&MessageId>,
        CacheBounds { max_entries, consumed_serial }: CacheBounds,
    ) {
        let is_collision =
            |entry: &mut CacheEntry| entry.key.sort_key.serial != key.sort_key.serial;
        while self.entries.is_empty()
            || 2 * self.entries.len() <= max_entries
                && self.get_entry_at_index_of(key.sort_key.serial).is_some_and(is_collision)
        {
            self.grow();
        }
        let next = match self.get_entry_at_index_of(key.sort_key.serial) {
            Some(earlier)
                if (consumed_serial..key.sort_key.serial)
                    .contains(&earlier.key.sort_key.serial) =>
            {
                return;
            }
            Some(same) if same.key == key => same.next,
            _ => None,
        };
        let entry = CacheEntry { epoch: self.epoch, key, id: id.cloned(), next };
        self.entries[self.index_of(key.sort_key.serial)] = Some(entry);
    }

    #[cold]
    fn grow(&mut self) {
        let entries = (0..MIN_ENTRIES.max(2 * self.entries.len())).map(|_| None).collect();
        for entry in std::mem::replace(&mut self.entries, entries).into_iter().flatten() {
            let index = self.index_of(entry.key.sort_key.serial);
            self.entries[index] = Some(entry);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;
    use crate::queue::schedule::SortKey;

    fn make_key(serial: u64) -> MemberKey {
        MemberKey { sort_key: SortKey { serial, ..SortKey::FIRST }, flow: None }
    }

    fn make_id(key: MemberKey) -> MessageId {
        MessageId::new(key.sort_key.serial.to_string()).unwrap()
    }

    #[test]
    fn a_blocked_key_queue_is_evicted_for_one_that_is_consumed() {
        let mut cache = SuccessorCache::default();
        for (head, consumed_serial) in [(0, 0), (100, 0), (200, 200)] {
            let bounds = CacheBounds { max_entries: 16, consumed_serial };
            cache.insert_head(make_key(head), bounds);
            for serial in head + 1..head + 16 {
                cache.insert_after(
                    make_key(serial - 1),
                    make_key(serial),
                    &make_id(make_key(serial)),
                    bounds,
                );
            }
        }
        let next = |head| {
            cache
                .remove_head(head)
                .and_then(|removed| removed.next)
                .map(|(key, _)| key.sort_key.serial)
        };
        assert_eq!([0, 100, 200].map(next), [None, None, Some(201)]);
    }

    #[test]
    fn hits_are_accurate_and_a_large_cache_never_misses() {
        for max_entries in [16, 1 << 16] {
            let (mut rng, mut cache) = (fastrand::Rng::with_seed(1), SuccessorCache::default());
            let bounds = CacheBounds { max_entries, consumed_serial: 0 };
            let (mut key_queues, mut miss_count) = (vec![VecDeque::new(); 5], 0);
            for serial in 0..20_000 {
                let key_queue = &mut key_queues[rng.usize(..5)];
                if rng.bool() {
                    let key = make_key(serial);
                    match key_queue.back() {
                        None => cache.insert_head(key, bounds),
                        Some(&last) => cache.insert_after(last, key, &make_id(key), bounds),
                    }
                    key_queue.push_back(key);
                } else if let Some(head) = key_queue.pop_front() {
                    assert!(
                        key_queue
                            .iter()
                            .all(|waiting| cache.remove_head(waiting.sort_key.serial).is_none())
                    );
                    let removed = cache.remove_head(head.sort_key.serial);
                    assert!(removed.as_ref().is_none_or(|removed| removed.key == head));
                    let (next, expected) =
                        (removed.and_then(|removed| removed.next), key_queue.front());
                    match (next, expected) {
                        (None, Some(&next)) => {
                            cache.insert_head(next, bounds);
                            miss_count += 1;
                        }
                        (next, _) => assert_eq!(next, expected.map(|&next| (next, make_id(next)))),
                    }
                }
            }
            assert_eq!(
                (miss_count > 0, cache.entries.len() <= max_entries),
                (max_entries == 16, true)
            );
        }
    }
}
