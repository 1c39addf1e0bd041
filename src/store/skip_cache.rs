//! Remembers ranges of deleted rows, so that only the first scan of each has to iterate over it.
//!
//! A tombstone in an LSM tree, or a removal in a log, hides a row of an older source. That source
//! never changes, so once all its rows in a range are hidden they stay hidden, and no write
//! invalidates an entry. A later put is found in its own log.

use std::collections::BTreeMap;
use std::ops::Bound::{Included, Unbounded};

use super::key::{Direction, KeyRange};
use super::memtable::Offset;
use super::work_counter::count_key;

/// A scan searches the cache once in this many consecutive deleted rows. It adds an entry if it
/// passes more than this many.
const ROWS_PER_SEARCH: usize = 8;
/// A cache is cleared when it exceeds this plus half the size of its log.
const BASE_CAPACITY_BYTES: usize = 1 << 20;
/// The approximate memory of an entry, without its keys.
const ENTRY_OVERHEAD_BYTES: usize = 48;

/// A *version* is the end of the log prefix that a reader sees. That of an LSM tree is always 0.
#[derive(Default)]
pub(super) struct SkipCache {
    /// For each `Direction`, the ranges by their first deleted key. A range grows with its log, and
    /// keeps its earlier extents, in order of version, for older snapshots.
    ranges: [BTreeMap<Vec<u8>, Vec<Extent>>; 2],
    size: usize,
    newest_version: Offset,
}

struct Extent {
    version: Offset,
    /// See [`KeyRange::set_near_bound`].
    resume_bound: Box<[u8]>,
}

impl SkipCache {
    /// Returns the bound at which a scan resumes, if the deleted row `key` is in a cached range.
    pub(super) fn find_resume_bound(
        &self,
        key: &[u8],
        direction: Direction,
        version: Offset,
    ) -> Option<Vec<u8>> {
        self.find_range(key, direction, version).map(|(_, bound)| bound.to_vec())
    }

    /// Returns the first key and the resume bound of the nearest range, if that contains `key`.
    fn find_range(
        &self,
        key: &[u8],
        direction: Direction,
        version: Offset,
    ) -> Option<(&[u8], &[u8])> {
        let ranges = &self.ranges[direction as usize];
        let (first_key, extents) = match direction {
            Direction::Forward => ranges.range::<[u8], _>((Unbounded, Included(key))).next_back(),
            Direction::Reverse => ranges.range::<[u8], _>((Included(key), Unbounded)).next(),
        }?;
        let visible_count = extents.partition_point(|extent| extent.version <= version);
        let bound = &*extents[..visible_count].last()?.resume_bound;
        direction.is_before_bound(key, bound).then_some((first_key, bound))
    }

    pub(super) fn insert(&mut self, deleted: DeletedRange, version: Offset) {
        let DeletedRange { first_key, resume_bound, direction } = deleted;
        if self.size > BASE_CAPACITY_BYTES + self.newest_version as usize / 2 {
            self.clear();
        }
        let extended_key = self.find_range(&first_key, direction, version).map(|(key, _)| key);
        let first_key = extended_key.map_or(first_key, <[u8]>::to_vec);
        let extents = self.ranges[direction as usize].entry(first_key).or_insert_with_key(|key| {
            self.size += ENTRY_OVERHEAD_BYTES + key.len();
            Vec::with_capacity(1)
        });
        self.size += ENTRY_OVERHEAD_BYTES + resume_bound.len();
        self.newest_version = self.newest_version.max(version);
        let index = extents.partition_point(|extent| extent.version <= version);
        extents.insert(index, Extent { version, resume_bound: resume_bound.into() });
    }

    /// Removes the extents that depend on the changes at or after `end`.
    pub(super) fn truncate(&mut self, end: Offset) {
        if self.newest_version > end {
            self.newest_version = end;
            for ranges in &mut self.ranges {
                ranges.retain(|_, extents| {
                    extents.truncate(extents.partition_point(|extent| extent.version <= end));
                    !extents.is_empty()
                });
            }
        }
    }

    pub(super) fn clear(&mut self) {
        *self = Self::default();
    }
}

/// Consecutive deleted rows, from `first_key` to `resume_bound`.
pub(super) struct DeletedRange {
    first_key: Vec<u8>,
    resume_bound: Vec<u8>,
    direction: Direction,
}

/// The deleted rows that a cursor passes on the way to its next row.
#[derive(Default)]
pub(super) struct DeletedRows {
    first_key: Vec<u8>,
    count: usize,
}

impl DeletedRows {
    /// Adds a row. Returns `true` if the cursor should search its cache for `key`.
    pub(super) fn push(&mut self, key: &[u8]) -> bool {
        count_key();
        if self.count == 0 {
            self.first_key = key.to_vec();
        }
        self.count += 1;
        self.count % ROWS_PER_SEARCH == 1
    }

    /// Returns the range to cache, if it is long enough. The rows end at `next_key`, or else at the
    /// far bound of `range`.
    #[inline]
    pub(super) fn finish(
        self,
        next_key: Option<&[u8]>,
        range: &KeyRange,
        direction: Direction,
    ) -> Option<DeletedRange> {
        (self.count > ROWS_PER_SEARCH).then(|| {
            let resume_bound = match (next_key, direction) {
                (Some(key), Direction::Forward) => key.to_vec(),
                (Some(key), Direction::Reverse) => KeyRange::successor(key),
                (None, Direction::Forward) => range.end.clone(),
                (None, Direction::Reverse) => range.start.clone(),
            };
            DeletedRange { first_key: self.first_key, resume_bound, direction }
        })
    }
}
