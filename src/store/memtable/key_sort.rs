//! Sorting the changes of a log by key, in steps between which the memtable's lock is released.

use std::ops::Range;

use super::log::{Log, Offset};
use crate::store::lsm::abbreviate_key;
use crate::store::work_counter::count_key;

/// The number of keys that one step reads or sorts.
const KEYS_PER_STEP: usize = 8192;

pub(super) struct KeySort {
    unread: std::vec::IntoIter<Offset>,
    /// The length of a prefix that all keys share.
    prefix_len: usize,
    /// Each offset after the next eight bytes of its key, which decide most comparisons.
    entries: Vec<(u64, Offset)>,
    /// Ranges of `entries` that have the right elements, but not in order.
    unsorted: Vec<Range<usize>>,
}

impl KeySort {
    pub(super) fn new(offsets: Vec<Offset>, prefix_len: usize) -> Self {
        Self {
            prefix_len,
            entries: Vec::with_capacity(offsets.len()),
            unsorted: Vec::from_iter(std::iter::once(0..offsets.len())),
            unread: offsets.into_iter(),
        }
    }

    pub(super) fn len(&self) -> usize {
        self.unread.len() + self.entries.len()
    }

    /// Does one step. Returns the number of keys that it handled, or `None` if they are sorted.
    pub(super) fn run_step(&mut self, log: Log<'_>) -> Option<usize> {
        let read_count = self.unread.len().min(KEYS_PER_STEP);
        if read_count > 0 {
            self.entries.extend(self.unread.by_ref().take(read_count).map(|offset| {
                count_key();
                (abbreviate_key(&log.key(offset)[self.prefix_len..]), offset)
            }));
            return Some(read_count);
        }
        let Range { start, end } = self.unsorted.pop()?;
        let compare = |left: &(u64, Offset), right: &(u64, Offset)| {
            left.0.cmp(&right.0).then_with(|| log.key(left.1).cmp(log.key(right.1)))
        };
        let entries = &mut self.entries[start..end];
        if entries.len() <= KEYS_PER_STEP {
            entries.sort_unstable_by(compare);
        } else {
            let middle = start + entries.len() / 2;
            entries.select_nth_unstable_by(middle - start, compare);
            self.unsorted.extend([start..middle, middle..end]);
        }
        Some(end - start)
    }

    /// Returns the offsets, which are in key order once no step remains.
    pub(super) fn offsets(&self) -> impl Iterator<Item = Offset> {
        self.entries.iter().map(|&(_, offset)| offset)
    }
}
