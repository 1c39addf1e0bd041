//! Iterating in key order: over one run, or over a k-way merge of several.

use std::cmp::Ordering;
use std::ops::Range;
use std::sync::Arc;

use super::block::{Block, InterpolationHint, Row, RowKind, StoredRow};
use super::run::Run;
use crate::error::Result;
use crate::store::data_file::{BlockRef, BlockTable};
use crate::store::key::Direction;

/// The starting position and the direction of an iteration.
#[derive(Clone, Copy)]
pub(super) enum Seek<'a> {
    /// Forward, from the first key.
    First,
    /// Forward, from the first key at or after this one.
    AtOrAfter(&'a [u8]),
    /// In reverse, from the last key before this one.
    Before(&'a [u8]),
}

/// A position in one run. It has no current row until the first [`advance`](Self::advance).
/// Each method must receive the same `blocks`.
pub(super) struct RunCursor {
    direction: Direction,
    /// The numbers of the blocks that have not been loaded yet.
    remaining_blocks: Range<u64>,
    /// The indexes of the rows in `block` that have not been visited yet.
    remaining_rows: Range<usize>,
    block: BlockRef,
    key: Vec<u8>,
    kind: RowKind,
    value_range: Range<usize>,
}

impl RunCursor {
    pub(super) fn new(blocks: &BlockTable, run: &Run, seek: Seek<'_>) -> Result<Self> {
        let mut cursor = Self::over_blocks(run.data_block_numbers());
        let (Seek::AtOrAfter(key) | Seek::Before(key)) = seek else { return Ok(cursor) };
        let (block_index, hint) = run.load_fences(blocks)?.find_partition_with_hint(key);
        let number = run.first_block + block_index as u64;
        let (Ok(row_index) | Err(row_index)) =
            cursor.load_block(blocks, number, hint)?.map_or(Ok(0), |block| block.search(key, hint));
        if let Seek::Before(_) = seek {
            cursor.direction = Direction::Reverse;
            (cursor.remaining_blocks.end, cursor.remaining_rows.end) = (number, row_index);
        } else {
            (cursor.remaining_blocks.start, cursor.remaining_rows.start) = (number + 1, row_index);
        }
        Ok(cursor)
    }

    /// Iterates forward over the data blocks in `numbers`.
    pub(super) fn over_blocks(numbers: Range<u64>) -> Self {
        Self {
            direction: Direction::Forward,
            remaining_blocks: numbers,
            remaining_rows: 0..0,
            block: BlockRef::default(),
            key: Vec::new(),
            kind: RowKind::Tombstone,
            value_range: 0..0,
        }
    }

    /// Returns `None` for a corrupt block that a salvage skips.
    fn load_block(
        &mut self,
        blocks: &BlockTable,
        number: u64,
        hint: Option<InterpolationHint>,
    ) -> Result<Option<Block<'_>>> {
        let found = blocks.get_required(number)?.map(|block| self.block = block);
        if let Some(hint) = hint {
            hint.prefetch(&self.block);
        }
        let make_error = || blocks.malformed(number, "a valid block header");
        let block = found.map(|()| Block::parse(&self.block).ok_or_else(make_error)).transpose()?;
        self.remaining_rows = 0..block.map_or(0, |block| block.len());
        Ok(block)
    }

    /// Moves to the next row. Returns `false` if there is none.
    #[inline]
    pub(super) fn advance(&mut self, blocks: &BlockTable) -> Result<bool> {
        let row_index = loop {
            if let Some(index) = self.direction.take_next(&mut self.remaining_rows) {
                break index;
            }
            match self.direction.take_next(&mut self.remaining_blocks) {
                Some(number) => self.load_block(blocks, number, None)?,
                None => return Ok(false),
            };
        };
        let Some(StoredRow { key_parts, kind, value_range }) =
            Block::parse(&self.block).and_then(|block| block.get_row(row_index))
        else {
            let number = match self.direction {
                Direction::Forward => self.remaining_blocks.start - 1,
                Direction::Reverse => self.remaining_blocks.end,
            };
            return Err(blocks.malformed(number, &format!("a valid row at index {row_index}")));
        };
        self.key.clear();
        for part in key_parts {
            self.key.extend_from_slice(part);
        }
        (self.kind, self.value_range) = (kind, value_range);
        Ok(true)
    }

    #[inline]
    pub(super) fn row(&self) -> Row<'_> {
        Row { key: &self.key, kind: self.kind, value: &self.block[self.value_range.clone()] }
    }
}

/// Yields the newest row of each key in several runs.
#[derive(Default)]
pub(super) struct MergeIterator {
    /// One for each run, newest first.
    cursors: Vec<RunCursor>,
    /// The indexes of the cursors that have a current row. Their keys are distinct, and are sorted
    /// so that the last is the current one.
    queue: Vec<usize>,
}

impl MergeIterator {
    /// `runs` must be newest first.
    pub(super) fn new(blocks: &BlockTable, runs: &[Arc<Run>], seek: Seek<'_>) -> Result<Self> {
        let cursors = runs.iter().map(|run| RunCursor::new(blocks, run, seek));
        let mut iterator = Self { cursors: cursors.collect::<Result<_>>()?, queue: Vec::new() };
        for run_index in 0..runs.len() {
            iterator.advance_and_enqueue(blocks, run_index)?;
        }
        Ok(iterator)
    }

    /// Ends the iteration.
    pub(super) fn clear(&mut self) {
        self.queue.clear();
    }

    /// The current row, and the index of its run.
    #[inline]
    pub(super) fn current(&self) -> Option<(Row<'_>, usize)> {
        self.queue.last().map(|&run_index| (self.cursors[run_index].row(), run_index))
    }

    /// For each run, the number of the first block that a forward iteration has not loaded.
    pub(super) fn first_unread_blocks(&self) -> impl Iterator<Item = u64> {
        self.cursors.iter().map(|cursor| cursor.remaining_blocks.start)
    }

    #[inline]
    pub(super) fn advance(&mut self, blocks: &BlockTable) -> Result<()> {
        self.queue.pop().map_or(Ok(()), |run_index| self.advance_and_enqueue(blocks, run_index))
    }

    /// Advances one cursor and inserts it in `queue`. If two cursors reach the same key, that of
    /// the older run advances again.
    #[inline]
    fn advance_and_enqueue(&mut self, blocks: &BlockTable, mut run_index: usize) -> Result<()> {
        while self.cursors[run_index].advance(blocks)? {
            let RunCursor { key, direction, .. } = &self.cursors[run_index];
            let later = match direction {
                Direction::Forward => Ordering::Greater,
                Direction::Reverse => Ordering::Less,
            };
            let orders = self.queue.iter().map(|&other| key.cmp(&self.cursors[other].key));
            match orders.enumerate().rfind(|&(_, order)| order != later) {
                Some((position, Ordering::Equal)) => {
                    let other = self.queue[position];
                    (self.queue[position], run_index) =
                        (run_index.min(other), run_index.max(other));
                }
                successor => {
                    let position = successor.map_or(0, |(position, _)| position + 1);
                    self.queue.insert(position, run_index);
                    break;
                }
            }
        }
        Ok(())
    }
}
