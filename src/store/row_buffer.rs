//! Rows that are copied into one allocation, to be written to an index as a batch.

use std::ops::Range;

use super::memtable::Change;

/// The approximate memory that a row takes in a batch besides its key and value.
const ROW_OVERHEAD_BYTES: usize = 96;

#[derive(Default)]
pub(super) struct RowBuffer {
    bytes: Vec<u8>,
    /// The ranges of each row's key and value in `bytes`.
    row_ranges: Vec<[Range<usize>; 2]>,
}

impl RowBuffer {
    /// What one row adds to [`memory_bytes`](Self::memory_bytes).
    pub(super) fn row_bytes(key: &[u8], value: &[u8]) -> usize {
        key.len() + value.len() + ROW_OVERHEAD_BYTES
    }

    pub(super) fn len(&self) -> usize {
        self.row_ranges.len()
    }

    pub(super) fn memory_bytes(&self) -> usize {
        self.bytes.len() + self.len() * ROW_OVERHEAD_BYTES
    }

    pub(super) fn push(&mut self, key: &[u8], value: &[u8]) {
        self.row_ranges.push([key, value].map(|part| {
            self.bytes.extend_from_slice(part);
            self.bytes.len() - part.len()..self.bytes.len()
        }));
    }

    /// Returns a put of each row, in the order in which they were pushed.
    pub(super) fn changes(&self) -> impl Iterator<Item = Change<'_>> {
        self.row_ranges
            .iter()
            .cloned()
            .map(|[key, value]| Change { key: &self.bytes[key], value: Some(&self.bytes[value]) })
    }

    pub(super) fn clear(&mut self) {
        self.bytes.clear();
        self.row_ranges.clear();
    }
}
