//! Reading a key range in order, from either end, and adding the consumed part to the read set.

use super::Txn;
use super::cursor::{Cursor, MAX_BATCH_ROWS, MIN_BATCH_ROWS, Sources};
use crate::error::Result;
use crate::store::key::{Direction, KeyRange, Keyspace};

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Row {
    pub(crate) key: Vec<u8>,
    pub(crate) value: Vec<u8>,
}

pub(crate) struct Scan<'a> {
    txn: &'a Txn,
    range: KeyRange,
    /// The front and the back, indexed by `Direction`.
    ends: [ScanEnd; 2],
    /// Holds the current value if it is stored out of line.
    value_buffer: Vec<u8>,
    batch_size: usize,
    is_tracked: bool,
    is_finished: bool,
}

#[derive(Default)]
struct ScanEnd {
    /// At the last row that was consumed from this end.
    cursor: Option<Cursor>,
    /// The index of the read set's range that covers the rows consumed from this end.
    read_range_index: Option<usize>,
}

impl<'a> Scan<'a> {
    pub(super) fn new(txn: &'a Txn, range: KeyRange) -> Self {
        Self {
            txn,
            is_finished: range.is_empty(),
            range,
            ends: Default::default(),
            value_buffer: Vec::new(),
            batch_size: MIN_BATCH_ROWS,
            is_tracked: true,
        }
    }

    /// Sets the number of rows that are first copied from each memtable.
    pub(crate) fn with_batch_size(self, row_count: usize) -> Self {
        Self { batch_size: row_count.clamp(MIN_BATCH_ROWS, MAX_BATCH_ROWS), ..self }
    }

    /// Keeps the range out of the read set, so that a change to it causes no conflict.
    pub(crate) fn untracked(self) -> Self {
        Self { is_tracked: false, ..self }
    }

    /// Returns the part of the range that has not been consumed.
    pub(crate) fn into_remaining_range(mut self) -> KeyRange {
        if self.is_finished {
            self.range.end.clone_from(&self.range.start);
            return self.range;
        }
        for (end, direction) in self.ends.iter().zip([Direction::Forward, Direction::Reverse]) {
            if let Some(key) = end.cursor.as_ref().and_then(Cursor::key) {
                self.range.advance_past(key, direction);
            }
        }
        self.range
    }

    /// Calls `read` with the next key and value in `direction`, without copying them. No lock and no
    /// revocable snapshot is held, so `read` may run application code. In a clustered keyspace the
    /// value may be a locator.
    #[inline]
    pub(crate) fn read_next<T>(
        &mut self,
        direction: Direction,
        read: impl FnOnce(&[u8], &[u8]) -> Result<T>,
    ) -> Option<Result<T>> {
        while !self.is_finished {
            match self.advance(direction) {
                Ok(Some((key, value))) => return Some(read(key, value)),
                Ok(None) => {}
                Err(error) => return Some(Err(error)),
            }
        }
        None
    }

    /// Returns `None` if the scan is finished, or for a row that a salvage skips.
    fn advance(&mut self, direction: Direction) -> Result<Option<(&[u8], &[u8])>> {
        // It stays set after an error.
        self.is_finished = true;
        let (txn, range) = (self.txn, &self.range);
        let super_version = &**txn.super_version()?;
        let tree = &super_version.tree_version.trees[Keyspace::of(&range.start).index()];
        let sources = &Sources { txn, super_version, tree };
        let (near, far) = match (&mut self.ends, direction) {
            ([near, far], Direction::Forward) | ([far, near], Direction::Reverse) => (near, far),
        };
        let open_cursor = || Cursor::new(sources, range, direction, self.batch_size);
        let cursor = near.cursor.get_or_insert_with(open_cursor);
        cursor.advance(sources)?;
        let far_key = far.cursor.as_ref().and_then(Cursor::key);
        let is_unconsumed =
            |key: &&[u8]| far_key.is_none_or(|far_key| direction.compare(key, far_key).is_lt());
        let key = cursor.key().filter(is_unconsumed);
        if self.is_tracked {
            txn.with_read_set(|read_set| {
                let index = *near.read_range_index.get_or_insert_with(|| {
                    read_set.ranges.push(range.clone());
                    read_set.ranges.len() - 1
                });
                extend_read_range(&mut read_set.ranges[index], range, key, direction);
            });
        }
        if key.is_none() {
            return Ok(None);
        }
        let row = cursor.read_row(sources, &mut self.value_buffer)?;
        self.is_finished = false;
        Ok(row)
    }

    fn copy_next(&mut self, direction: Direction) -> Option<Result<Row>> {
        let txn = self.txn;
        self.read_next(direction, |key, value| {
            let mut value = value.to_vec();
            if Keyspace::of(key).is_clustered() {
                value = txn.super_version()?.resolve_locator(key, value)?;
            }
            Ok(Row { key: key.to_vec(), value })
        })
    }
}

/// Extends `read_range` up to `key`, or over all of `scan_range` if the scan is exhausted.
fn extend_read_range(
    read_range: &mut KeyRange,
    scan_range: &KeyRange,
    key: Option<&[u8]>,
    direction: Direction,
) {
    match (key, direction) {
        (None, _) => read_range.clone_from(scan_range),
        (Some(key), Direction::Reverse) => key.clone_into(&mut read_range.start),
        (Some(key), Direction::Forward) => {
            key.clone_into(&mut read_range.end);
            read_range.end.push(0);
        }
    }
}

impl Iterator for Scan<'_> {
    type Item = Result<Row>;

    fn next(&mut self) -> Option<Result<Row>> {
        self.copy_next(Direction::Forward)
    }
}

impl DoubleEndedIterator for Scan<'_> {
    fn next_back(&mut self) -> Option<Result<Row>> {
        self.copy_next(Direction::Reverse)
    }
}
