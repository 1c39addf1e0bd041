//! Fences: the keys that partition a keyspace into shards, or a run into blocks.
//!
//! ```text
//! | count | common prefix | the suffix of each fence ... |      a varint, then fields
//! ```

use std::ops::Range;

use super::block::{InterpolationHint, common_prefix_len};
use crate::util::encoding::{Decoder, Encoder};

/// The abbreviated keys in one cache line.
const SEARCH_FANOUT: usize = 8;

/// Each fence is the inclusive lower bound of a partition. The first partition has no fence.
#[derive(Clone, Debug, Default)]
pub(super) struct Fences {
    prefix: Box<[u8]>,
    /// The abbreviated key of each suffix, which decides most comparisons.
    abbreviated_keys: Box<[u64]>,
    /// The range of each suffix in `suffix_bytes`.
    suffix_ranges: Box<[Range<u32>]>,
    suffix_bytes: Box<[u8]>,
}

impl Fences {
    /// `keys` must be sorted.
    pub(super) fn new(keys: &[Vec<u8>]) -> Self {
        // Computed over all keys, so that one from a malformed block cannot be shorter than it.
        let first = keys.first().map_or(&[][..], Vec::as_slice);
        let prefix =
            keys.iter().fold(first, |prefix, key| &prefix[..common_prefix_len(prefix, key)]);
        Self::from_suffixes(prefix, keys.iter().map(|key| &key[prefix.len()..]))
    }

    fn from_suffixes<'a>(prefix: &[u8], suffixes: impl Iterator<Item = &'a [u8]>) -> Self {
        let mut suffix_bytes = Vec::new();
        let fences = suffixes.map(|suffix| {
            let start = suffix_bytes.len() as u32;
            suffix_bytes.extend_from_slice(suffix);
            (abbreviate_key(suffix), start..suffix_bytes.len() as u32)
        });
        let (abbreviated_keys, suffix_ranges): (Vec<_>, Vec<_>) = fences.unzip();
        Self {
            prefix: prefix.into(),
            abbreviated_keys: abbreviated_keys.into(),
            suffix_ranges: suffix_ranges.into(),
            suffix_bytes: suffix_bytes.into(),
        }
    }

    pub(super) fn len(&self) -> usize {
        self.abbreviated_keys.len()
    }

    /// Returns the index of the partition that contains `key`.
    #[inline]
    pub(super) fn find_partition(&self, key: &[u8]) -> usize {
        if self.abbreviated_keys.is_empty() { 0 } else { self.search(key).0 }
    }

    /// Also estimates the position of `key` in its partition, if that has a fence on each side.
    #[inline]
    pub(super) fn find_partition_with_hint(
        &self,
        key: &[u8],
    ) -> (usize, Option<InterpolationHint>) {
        let (index, abbreviated_key) = self.search(key);
        let bounds =
            index.checked_sub(1).and_then(|lower| self.abbreviated_keys.get(lower..=index));
        let hint =
            bounds.and_then(|bounds| InterpolationHint::new(bounds[0], abbreviated_key, bounds[1]));
        (index, hint)
    }

    /// Returns the index of the partition that contains `key`, and its abbreviated suffix.
    #[inline]
    fn search(&self, key: &[u8]) -> (usize, u64) {
        if common_prefix_len(key, &self.prefix) < self.prefix.len() {
            return (if *key < *self.prefix { 0 } else { self.len() }, 0);
        }
        let suffix = &key[self.prefix.len()..];
        let abbreviated_key = abbreviate_key(suffix);
        let mut index = count_keys_below(&self.abbreviated_keys, abbreviated_key);
        if self.abbreviated_keys.get(index) == Some(&abbreviated_key) {
            let candidates = &self.suffix_ranges[index..];
            index += candidates.partition_point(|range| self.get_suffix(range) <= suffix);
        }
        (index, abbreviated_key)
    }

    /// Returns the lower bound of a partition, or `None` if `partition_index` is out of range.
    pub(super) fn get_start_key(&self, partition_index: usize) -> Option<Vec<u8>> {
        let Some(fence_index) = partition_index.checked_sub(1) else { return Some(Vec::new()) };
        Some([&self.prefix, self.get_suffix(self.suffix_ranges.get(fence_index)?)].concat())
    }

    fn get_suffix(&self, range: &Range<u32>) -> &[u8] {
        &self.suffix_bytes[range.start as usize..range.end as usize]
    }

    pub(super) fn encode(&self, out: &mut Vec<u8>) {
        out.put_varint(self.len() as u64);
        out.put_field(&self.prefix);
        for range in &self.suffix_ranges {
            out.put_field(self.get_suffix(range));
        }
    }

    pub(super) fn decode(decoder: &mut Decoder<'_>) -> Option<Self> {
        let (count, prefix) = (decoder.count()?, decoder.field()?);
        let suffixes: Vec<_> = (0..count).map(|_| decoder.field()).collect::<Option<_>>()?;
        suffixes.is_sorted().then(|| Self::from_suffixes(prefix, suffixes.into_iter()))
    }
}

/// A k-ary search of `sorted_keys`. The loads of one round are independent, so unlike those of a
/// binary search, their CPU cache misses overlap.
#[inline]
fn count_keys_below(sorted_keys: &[u64], key: u64) -> usize {
    let (mut start, mut len) = (0, sorted_keys.len());
    while len > SEARCH_FANOUT {
        let stride = len / SEARCH_FANOUT;
        let is_below = |part: &usize| sorted_keys[start + part * stride] < key;
        start += stride * (1..SEARCH_FANOUT).filter(is_below).count();
        // The last part also has the remainder.
        len -= (SEARCH_FANOUT - 1) * stride;
    }
    start + sorted_keys[start..start + len].iter().filter(|&&fence| fence < key).count()
}

/// Returns the first eight bytes of `key`, zero-padded, as an integer with the same sort order.
#[inline]
pub(in crate::store) fn abbreviate_key(key: &[u8]) -> u64 {
    match key.first_chunk() {
        Some(&bytes) => u64::from_be_bytes(bytes),
        None => {
            key.iter().zip((0..8).rev()).map(|(&byte, index)| u64::from(byte) << (8 * index)).sum()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn count_keys_below_agrees_with_a_binary_search() {
        for len in 0..200 {
            let keys = Vec::from_iter((0..len).map(|index| index / 3 * 2 + 1));
            for key in 0..len + 2 {
                let expected = keys.partition_point(|&fence| fence < key);
                assert_eq!(count_keys_below(&keys, key), expected, "{key} in {len} keys");
            }
        }
    }
}
