//! The changes that a checkpoint makes to one keyspace, and sorting them by key.
//!
//! The keys are scattered over a memtable, so each access to one is likely to be a CPU cache miss.
//! The sort therefore compares abbreviated keys, which are stored in the entries.

use super::block::common_prefix_len;
use super::fences::abbreviate_key;
use crate::store::memtable::Change;
use crate::util::prefetch;

/// Fewer entries than this with equal abbreviated keys are sorted by their full keys.
const MIN_ABBREVIATED_SORT_LEN: usize = 16;
/// In entries.
const PREFETCH_DISTANCE: usize = 16;
/// The allocation of a longer batch, which only a large transaction causes, is not kept.
const MAX_RECYCLED_LEN: usize = 1 << 19;

#[derive(Clone, Copy)]
pub(super) struct BatchEntry<'a> {
    /// Taken from the first byte at which the keys that are being sorted differ.
    abbreviated_key: u64,
    pub(super) key: &'a [u8],
    /// `None` for a deletion.
    pub(super) value: Option<&'a [u8]>,
}

/// For changes that are already sorted.
impl<'a> From<Change<'a>> for BatchEntry<'a> {
    fn from(Change { key, value }: Change<'a>) -> Self {
        Self { abbreviated_key: 0, key, value }
    }
}

/// Changes with unique keys.
#[derive(Default)]
pub(super) struct ChangeBatch<'a> {
    entries: Vec<BatchEntry<'a>>,
    /// The length of the common prefix of all keys.
    prefix_len: usize,
    /// How many of the first entries were abbreviated with an earlier value of `prefix_len`.
    outdated_count: usize,
}

impl<'a> ChangeBatch<'a> {
    #[inline]
    pub(super) fn push(&mut self, Change { key, value }: Change<'a>) {
        let prefix = self.entries.first().map_or(key, |first| &first.key[..self.prefix_len]);
        let prefix_len = common_prefix_len(prefix, key);
        if prefix_len != self.prefix_len {
            (self.prefix_len, self.outdated_count) = (prefix_len, self.entries.len());
        }
        let abbreviated_key = abbreviate_key(&key[prefix_len..]);
        self.entries.push(BatchEntry { abbreviated_key, key, value });
    }

    /// Sorts by abbreviated key, and then each group of ties by the next eight bytes in which they
    /// differ. Returns the entries in key order.
    pub(super) fn sort(&mut self) -> &[BatchEntry<'a>] {
        set_abbreviated_keys(&mut self.entries[..self.outdated_count], self.prefix_len);
        let mut unsorted = vec![(&mut self.entries[..], self.prefix_len)];
        while let Some((entries, key_offset)) = unsorted.pop() {
            entries.sort_unstable_by_key(|entry| entry.abbreviated_key);
            let groups =
                entries.chunk_by_mut(|left, right| left.abbreviated_key == right.abbreviated_key);
            for ties in groups.filter(|group| group.len() > 1) {
                let common_prefix =
                    |prefix: &'a [u8], key| &prefix[..common_prefix_len(prefix, key)];
                let keys = ties.iter().map(|entry| entry.key);
                let prefix_len = keys.reduce(common_prefix).map_or(0, <[u8]>::len);
                // A short key is zero-padded, so it can tie without sharing all eight bytes.
                if ties.len() < MIN_ABBREVIATED_SORT_LEN
                    || prefix_len < key_offset + size_of::<u64>()
                {
                    ties.sort_unstable_by_key(|entry| entry.key);
                } else {
                    set_abbreviated_keys(ties, prefix_len);
                    unsorted.push((ties, prefix_len));
                }
            }
        }
        &self.entries
    }

    /// Returns an empty batch that reuses this one's allocation, up to twice its length. Allocating
    /// and freeing that much at each checkpoint would fragment the heap.
    pub(super) fn recycle(mut self) -> ChangeBatch<'static> {
        if self.entries.len() > MAX_RECYCLED_LEN {
            return ChangeBatch::default();
        }
        self.entries.shrink_to(2 * self.entries.len());
        // Collecting in place changes the lifetime and keeps the allocation.
        let unused = BatchEntry { abbreviated_key: 0, key: &[], value: None };
        let entries = self.entries.into_iter().take(0).map(|_| unused).collect();
        ChangeBatch { entries, ..ChangeBatch::default() }
    }
}

fn set_abbreviated_keys(entries: &mut [BatchEntry<'_>], key_offset: usize) {
    for entry in entries {
        entry.abbreviated_key = abbreviate_key(&entry.key[key_offset..]);
    }
}

/// Prefetches the entry `PREFETCH_DISTANCE` ahead, so that the cache misses overlap.
#[inline]
pub(super) fn prefetch_ahead(entries: &[BatchEntry<'_>]) {
    if let Some(BatchEntry { key, value, .. }) = entries.get(PREFETCH_DISTANCE) {
        prefetch::prefetch(key.as_ptr());
        prefetch::prefetch(value.unwrap_or(key).as_ptr_range().end.wrapping_sub(1));
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::{btree_set, vec};
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_recycled_batch_keeps_its_allocation() {
        let mut batch = ChangeBatch::default();
        for _ in 0..100 {
            batch.push(Change { key: b"key", value: None });
        }
        let recycled = batch.recycle();
        assert!(recycled.entries.is_empty() && recycled.entries.capacity() >= 100);
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 32, ..crate::proptest_config::config() })]

        #[test]
        fn keys_with_long_common_prefixes_are_sorted(
            keys in btree_set(vec(0..3usize, 0..8), 0..300).prop_map(Vec::from_iter).prop_shuffle(),
        ) {
            let get_segment = |&index: &usize| ["\0", "b", "a/long/path/"][index];
            let build_key = |indexes: &Vec<usize>| String::from_iter(indexes.iter().map(get_segment));
            let mut keys = Vec::from_iter(keys.iter().map(build_key));
            let mut batch = ChangeBatch::default();
            for key in &keys {
                batch.push(Change { key: key.as_bytes(), value: None });
            }
            let sorted = Vec::from_iter(batch.sort().iter().map(|entry| entry.key.to_vec()));
            keys.sort();
            prop_assert_eq!(sorted, Vec::from_iter(keys.into_iter().map(String::into_bytes)));
        }
    }
}
