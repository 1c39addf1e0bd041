//! The first rows of a stored list, in memory.

use crate::error::Result;
use crate::queue::schedule::SortKey;
use crate::queue::sorted_deque::SortedDeque;

/// Every row below `upper_bound` is in `entries`, unless the owner has taken it out.
pub(super) struct Window<V> {
    pub(super) entries: SortedDeque<V>,
    /// The first key that may be missing, or `None` if none is.
    pub(super) upper_bound: Option<SortKey>,
}

impl<V> Window<V> {
    pub(super) fn new(upper_bound: Option<SortKey>) -> Self {
        Self { entries: SortedDeque::default(), upper_bound }
    }

    /// Adds a stored row if it is below the bound, and lowers the bound to keep within `max_len`.
    #[inline]
    pub(super) fn insert(&mut self, key: SortKey, value: V, max_len: usize) {
        if self.upper_bound.is_none_or(|upper_bound| key < upper_bound) {
            self.entries.insert(key, value);
            if self.entries.len() > max_len
                && let Some(last) = self.entries.last()
            {
                self.entries.remove(last);
                self.upper_bound = Some(last);
            }
        }
    }

    /// Returns a lower bound on the first key, or `None` if the list is empty.
    #[inline]
    pub(super) fn get_lower_bound(&self) -> Option<SortKey> {
        self.entries.first().or(self.upper_bound)
    }

    /// Returns where to scan from, if the first row is not known.
    #[inline]
    pub(super) fn get_refill_start(&self) -> Option<SortKey> {
        self.upper_bound.filter(|_| self.entries.len() == 0)
    }

    /// Replaces an empty window with the first `count` of `rows`. After an error it is unchanged.
    pub(super) fn refill(
        &mut self,
        rows: impl Iterator<Item = Result<(SortKey, V)>>,
        count: usize,
    ) -> Result<()> {
        let mut window = Self::new(None);
        for row in rows.take(count + 1) {
            let (key, value) = row?;
            window.insert(key, value, count);
        }
        *self = window;
        Ok(())
    }
}
