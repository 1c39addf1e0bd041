//! An ordered map from sort key to a value. Most keys are inserted in order and removed from the
//! front, and those use only a ring buffer.

use std::collections::{BTreeMap, VecDeque};

use super::schedule::SortKey;
use crate::message::MessageId;

/// The capacity that an empty ring buffer retains.
const MAX_IDLE_CAPACITY: usize = 256;

pub(super) struct SortedDeque<V = MessageId> {
    /// `None` is a tombstone for a key removed from the middle. Neither end is a tombstone.
    ring: VecDeque<(SortKey, Option<V>)>,
    tombstone_count: usize,
    /// Keys that were inserted out of order.
    out_of_order: BTreeMap<SortKey, V>,
}

impl<V> Default for SortedDeque<V> {
    fn default() -> Self {
        Self { ring: VecDeque::new(), tombstone_count: 0, out_of_order: BTreeMap::new() }
    }
}

impl<V> SortedDeque<V> {
    #[inline]
    pub(super) fn len(&self) -> usize {
        self.ring.len() - self.tombstone_count + self.out_of_order.len()
    }

    #[inline]
    pub(super) fn first(&self) -> Option<SortKey> {
        let front = self.ring.front().map(|&(key, _)| key);
        if self.out_of_order.is_empty() {
            return front;
        }
        front.into_iter().chain(self.out_of_order.first_key_value().map(|(&key, _)| key)).min()
    }

    #[inline]
    pub(super) fn first_entry(&self) -> Option<(SortKey, &V)> {
        let front = self.ring.front().and_then(|(key, value)| Some((*key, value.as_ref()?)));
        if self.out_of_order.is_empty() {
            return front;
        }
        let other = self.out_of_order.first_key_value().map(|(&key, value)| (key, value));
        front.into_iter().chain(other).min_by_key(|&(key, _)| key)
    }

    /// Returns the first key for which `predicate` returns `true`.
    #[inline]
    pub(super) fn find_first(&self, predicate: impl Fn(SortKey) -> bool) -> Option<SortKey> {
        let in_ring = self.ring.iter().find(|(key, value)| value.is_some() && predicate(*key));
        let other = self.out_of_order.keys().copied().find(|&key| predicate(key));
        in_ring.map(|&(key, _)| key).into_iter().chain(other).min()
    }

    #[inline]
    pub(super) fn last(&self) -> Option<SortKey> {
        let back = self.ring.back().map(|&(key, _)| key);
        if self.out_of_order.is_empty() {
            return back;
        }
        back.max(self.out_of_order.last_key_value().map(|(&key, _)| key))
    }

    #[inline]
    pub(super) fn contains(&self, key: SortKey) -> bool {
        Some(key) <= self.last()
            && (self.find_index(key).is_some_and(|index| self.ring[index].1.is_some())
                || self.out_of_order.contains_key(&key))
    }

    /// Returns up to twice `count` keys in no order, among them the first `count` from `start` on.
    pub(super) fn list_from(
        &self,
        start: SortKey,
        count: usize,
    ) -> impl Iterator<Item = (SortKey, &V)> {
        let ring = self.ring.range(self.ring.partition_point(|entry| entry.0 < start)..);
        let out_of_order = self.out_of_order.range(start..).map(|(&key, value)| (key, value));
        ring.filter_map(|(key, value)| Some((*key, value.as_ref()?)))
            .take(count)
            .chain(out_of_order.take(count))
    }

    #[inline]
    pub(super) fn insert(&mut self, key: SortKey, value: V) {
        if self.last() < Some(key) {
            self.ring.push_back((key, Some(value)));
        } else if let Some(index) = self.find_index(key) {
            self.tombstone_count -= usize::from(self.ring[index].1.replace(value).is_none());
        } else {
            self.out_of_order.insert(key, value);
        }
    }

    #[inline]
    pub(super) fn remove(&mut self, key: SortKey) -> Option<V> {
        let Some(index) = self.find_index(key) else {
            return if self.out_of_order.is_empty() {
                None
            } else {
                self.out_of_order.remove(&key)
            };
        };
        if index == 0 && self.tombstone_count == 0 && self.ring.len() > 1 {
            return self.ring.pop_front()?.1;
        }
        let value = self.ring[index].1.take()?;
        self.tombstone_count += 1;
        self.compact();
        Some(value)
    }

    #[inline]
    fn find_index(&self, key: SortKey) -> Option<usize> {
        match self.ring.front()?.0.cmp(&key) {
            std::cmp::Ordering::Less => self.ring.binary_search_by_key(&key, |entry| entry.0).ok(),
            order => order.is_eq().then_some(0),
        }
    }

    fn compact(&mut self) {
        while self.ring.pop_front_if(|(_, value)| value.is_none()).is_some()
            || self.ring.pop_back_if(|(_, value)| value.is_none()).is_some()
        {
            self.tombstone_count -= 1;
        }
        if self.tombstone_count > self.ring.len() / 2 {
            self.ring.retain(|(_, value)| value.is_some());
            self.tombstone_count = 0;
        } else if self.ring.is_empty() {
            self.ring.shrink_to(MAX_IDLE_CAPACITY);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::message::Timestamp;

    #[test]
    fn matches_a_btree_map_for_any_order_of_operations() {
        let mut rng = fastrand::Rng::with_seed(1);
        let (mut deque, mut model) = (SortedDeque::default(), BTreeMap::new());
        for step in 0..50_000_u64 {
            let recent = SortKey { time: Timestamp::MIN, serial: step / 4 + rng.u64(..24) };
            let id = MessageId::new(step.to_string()).unwrap();
            if rng.bool() {
                deque.insert(recent, id.clone());
                model.insert(recent, id);
            } else {
                let key = [deque.first(), deque.last(), None][rng.usize(..3)].unwrap_or(recent);
                assert_eq!(deque.remove(key), model.remove(&key));
            }
            let ends = (model.keys().next().copied(), model.keys().next_back().copied());
            assert_eq!((deque.len(), (deque.first(), deque.last())), (model.len(), ends));
            assert!(deque.ring.len() <= 2 * model.len() + 64);
        }
    }
}
