//! Finding the unreadable key ranges of a corrupt keyspace, so that the rest can be read.
//!
//! A lost block may have overwritten or deleted any key in its range. So within that range, the
//! rows of older runs are ignored. Older deduplication records are still used, because none is ever
//! deleted by key, and the floor is raised only over the times that the lost block could hold.

use std::sync::Arc;

use super::block::RowKind;
use super::fences::Fences;
use super::filter::Filter;
use super::manifest::KeyspaceManifest;
use super::merge::RunCursor;
use super::run::Run;
use super::tree::LsmTree;
use crate::error::{Error, Result};
use crate::message::Timestamp;
use crate::store::key::{Direction, KeyRange};

/// A key range in which the contents of a run are unknown.
#[derive(Clone)]
pub(in crate::store) struct CorruptRange {
    pub(in crate::store) range: KeyRange,
    pub(in crate::store) cause: Error,
    /// For a run of deduplication records, an upper bound on the times of those that were lost.
    pub(in crate::store) newest_record_time: Option<Timestamp>,
}

impl Run {
    /// Returns `true` if `key` is in a corrupt range, so that older runs must not be used for it.
    #[inline]
    pub(super) fn may_have_lost(&self, key: &[u8]) -> bool {
        let mut ranges = self.corrupt_ranges.iter();
        ranges.any(|corrupt| corrupt.newest_record_time.is_none() && corrupt.range.contains(key))
    }
}

impl LsmTree {
    /// Reads the whole keyspace, skipping corrupt pages, and returns its corrupt ranges sorted by
    /// start key. Afterwards `self` returns only rows that are certain to be current. The file is
    /// not modified.
    pub(in crate::store) fn repair(&mut self) -> Result<Vec<CorruptRange>> {
        let (all_keys, fences) = (self.key_range(), self.manifest.fences.clone());
        let mut shards = Vec::new();
        for (shard_index, runs) in self.manifest.shards.iter().enumerate() {
            let start_key = fences.get_start_key(shard_index).unwrap_or_default();
            let mut range = all_keys.clone().starting_at(start_key);
            range.end = fences.get_start_key(shard_index + 1).unwrap_or(range.end);
            let runs = runs.iter().map(|run| self.repair_run(run, &range).map(Arc::new));
            shards.push(runs.collect::<Result<_>>()?);
        }
        self.manifest = Arc::new(KeyspaceManifest::new(fences, shards));

        let mut corrupt_ranges =
            Vec::from_iter(self.manifest.runs().flat_map(|run| run.corrupt_ranges.clone()));
        self.scan_rows(&all_keys, Direction::Forward, |row| {
            if row.kind == RowKind::Blob && self.blobs.get_required(row.key, |_| ())?.is_none() {
                corrupt_ranges.push(CorruptRange {
                    range: KeyRange::single(row.key),
                    cause: self.blobs.last_corruption(),
                    newest_record_time: None,
                });
            }
            Ok(true)
        })?;
        corrupt_ranges.sort_by(|left, right| left.range.start.cmp(&right.range.start));
        Ok(corrupt_ranges)
    }

    /// Returns `run` with no filter, and with fences rebuilt from its readable blocks.
    fn repair_run(&self, run: &Run, shard_range: &KeyRange) -> Result<Run> {
        let (mut start_keys, mut corrupt_ranges) = (Vec::new(), Vec::<CorruptRange>::new());
        let mut remaining = shard_range.clone();
        for number in run.data_block_numbers() {
            let mut cursor = RunCursor::over_blocks(number..number + 1);
            // A corrupt range extends to the end of the shard until a readable block bounds it.
            let unbounded = corrupt_ranges.last_mut().filter(|last| last.range == remaining);
            if !cursor.advance(&self.blocks)? {
                start_keys.push(remaining.start.clone());
                if unbounded.is_none() {
                    corrupt_ranges.push(CorruptRange {
                        range: remaining.clone(),
                        cause: self.blocks.table.last_corruption(),
                        newest_record_time: run.record_times.map(|times| times.newest),
                    });
                }
                continue;
            }
            start_keys.push(cursor.row().key.to_vec());
            if let Some(corrupt) = unbounded {
                corrupt.range.end = cursor.row().key.to_vec();
            }
            loop {
                if !remaining.contains(cursor.row().key) {
                    return Err(self.blocks.malformed(number, "ascending keys within its shard"));
                }
                remaining.start = KeyRange::successor(cursor.row().key);
                if !cursor.advance(&self.blocks)? {
                    break;
                }
            }
        }
        let (fences, filter) = (Fences::new(&start_keys[1..]).into(), Filter::default().into());
        Ok(Run { fences, filter, corrupt_ranges, extra_read_count: 0.into(), ..*run })
    }
}
