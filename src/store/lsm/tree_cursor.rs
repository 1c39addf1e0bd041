//! Iterating over a key range of one LSM tree, across its shards.

use std::ops::Range;

use super::block::{Row, RowKind};
use super::merge::{MergeIterator, Seek};
use super::tree::LsmTree;
use crate::error::Result;
use crate::store::key::{Direction, KeyRange};
use crate::store::skip_cache::DeletedRows;

/// It has no current row until the first [`advance`](Self::advance). It does not borrow its tree,
/// so that it pins no snapshot, and each method must receive the same one.
pub(in crate::store) struct TreeCursor {
    range: KeyRange,
    direction: Direction,
    /// The indexes of the shards that have not been opened yet.
    remaining_shards: Range<usize>,
    shard_index: usize,
    rows: MergeIterator,
}

impl TreeCursor {
    pub(in crate::store) fn new(tree: &LsmTree, range: KeyRange, direction: Direction) -> Self {
        let rows = MergeIterator::default();
        let mut cursor = Self { range, direction, remaining_shards: 0..0, shard_index: 0, rows };
        cursor.restart(tree);
        cursor
    }

    /// Makes the next row the first one from `bound`. See [`KeyRange::set_near_bound`].
    pub(in crate::store) fn skip_to(&mut self, tree: &LsmTree, bound: &[u8]) {
        self.range.set_near_bound(bound, self.direction);
        self.restart(tree);
    }

    fn restart(&mut self, tree: &LsmTree) {
        self.finish();
        if !tree.is_empty() && !self.range.is_empty() {
            let find_shard = |key| tree.manifest.fences.find_partition(key);
            self.remaining_shards = find_shard(&self.range.start)..find_shard(&self.range.end) + 1;
        }
    }

    fn finish(&mut self) {
        self.rows.clear();
        self.remaining_shards = 0..0;
    }

    /// Moves to the next row that is not a tombstone.
    #[inline]
    pub(in crate::store) fn advance(&mut self, tree: &LsmTree) -> Result<()> {
        self.advance_once(tree)?;
        if self.get_tombstone_key().is_some() { self.skip_tombstones(tree) } else { Ok(()) }
    }

    #[inline]
    fn get_tombstone_key(&self) -> Option<&[u8]> {
        self.row().filter(|row| row.kind == RowKind::Tombstone).map(|row| row.key)
    }

    #[inline(never)]
    fn skip_tombstones(&mut self, tree: &LsmTree) -> Result<()> {
        let mut deleted = DeletedRows::default();
        while let Some(key) = self.get_tombstone_key() {
            let search = || tree.skip_cache.read().find_resume_bound(key, self.direction, 0);
            if let Some(bound) = deleted.push(key).then(search).flatten() {
                self.skip_to(tree, &bound);
            }
            self.advance_once(tree)?;
        }
        if let Some(range) = deleted.finish(self.key(), &self.range, self.direction) {
            tree.skip_cache.write().insert(range, 0);
        }
        Ok(())
    }

    /// Moves to the next row, which may be a tombstone.
    fn advance_once(&mut self, tree: &LsmTree) -> Result<()> {
        self.rows.advance(&tree.blocks)?;
        loop {
            let Some((Row { key, .. }, run_index)) = self.rows.current() else {
                let Some(index) = self.direction.take_next(&mut self.remaining_shards) else {
                    return Ok(());
                };
                self.open_shard(tree, index)?;
                continue;
            };
            let runs = &tree.manifest.shards[self.shard_index];
            let (near_bound, far_bound) = self.range.get_bounds(self.direction);
            // A key that is out of order could make a scan skip back to it indefinitely.
            if self.direction.is_before_bound(key, near_bound) {
                let number = runs[run_index].first_block;
                return Err(tree.blocks.malformed(number, "a run with ascending keys"));
            }
            if !self.direction.is_before_bound(key, far_bound) {
                self.finish();
            } else if runs[..run_index].iter().any(|run| run.may_have_lost(key)) {
                self.rows.advance(&tree.blocks)?;
            } else {
                return Ok(());
            }
        }
    }

    fn open_shard(&mut self, tree: &LsmTree, shard_index: usize) -> Result<()> {
        let seek = match self.direction {
            Direction::Forward => Seek::AtOrAfter(&self.range.start),
            Direction::Reverse => Seek::Before(&self.range.end),
        };
        self.shard_index = shard_index;
        tree.record_seek(&tree.manifest.shards[shard_index]);
        self.rows = MergeIterator::new(&tree.blocks, &tree.manifest.shards[shard_index], seek)?;
        Ok(())
    }

    #[inline]
    pub(super) fn row(&self) -> Option<Row<'_>> {
        self.rows.current().map(|(row, _)| row)
    }

    #[inline]
    pub(in crate::store) fn key(&self) -> Option<&[u8]> {
        self.row().map(|row| row.key)
    }

    /// Returns the current key and value. A blob is read into `buffer`. Returns `None` if there is
    /// no current row, or if a salvage skips its blob as corrupt.
    #[inline]
    pub(in crate::store) fn read_row<'a>(
        &'a self,
        tree: &LsmTree,
        buffer: &'a mut Vec<u8>,
    ) -> Result<Option<(&'a [u8], &'a [u8])>> {
        match self.row() {
            Some(Row { key, kind: RowKind::Blob, .. }) => {
                let found = tree.blobs.get_required(key, |value| value.clone_into(buffer))?;
                Ok(found.map(|()| (key, &buffer[..])))
            }
            row => Ok(row.map(|row| (row.key, row.value))),
        }
    }
}
