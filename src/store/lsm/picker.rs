//! The compaction picker: for each shard, how many of its newest runs to merge with its changes.
//! That number is the shard's *merge depth*. All sizes are in logical bytes.

use std::cmp::Reverse;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::manifest::Shard;
use super::run::{Run, RunStats};
use crate::keyspaces::KeyspaceRole;
use crate::message::Timestamp;
use crate::store::data_file::MAX_BLOCK_BYTES;
use crate::store::key::Keyspace;

/// A run is merged with everything newer once that is this many times its size. So a row is
/// rewritten once for each fourfold growth.
const SIZE_RATIO: u64 = 3;
/// The same for rows that are seldom overwritten. Few scans read them, so more runs cost little.
const WRITE_ONCE_SIZE_RATIO: u64 = 7;
/// A shard is fully compacted once one in this many of its rows is a tombstone.
const ROWS_PER_TOMBSTONE: u64 = 3;
/// The same for a shard at the head of a queue, where every scan would have to skip the tombstones.
const ROWS_PER_TOMBSTONE_AT_QUEUE_HEAD: u64 = 16;
/// A shard is *hot* if it receives more than one in this many of the keyspace's changes, or more
/// than this many times its even share. By the same share of the tombstones, it is a queue's head.
const HOT_SHARD_FACTOR: u64 = 4;
/// A merge that drops all of its input costs this many times less than one that rewrites it.
const WRITE_TO_READ_COST: u64 = 16;
/// A shard is fully compacted once seeks have read this many blocks from its newer runs for each
/// block of its oldest. Those reads have then cost about as much as the compaction will.
const EXTRA_READS_PER_BLOCK: u64 = 4;
/// The fixed cost of a commit of the data file, in block reads.
const MIN_EXTRA_READS: u64 = 1024;
/// A merge of up to this many times the size of a shard's changes is never deferred.
const SMALL_MERGE_FACTOR: u64 = 5;
/// No larger merge starts once those of a keyspace total this many times the size of its changes.
/// Shards that grow at the same rate would otherwise all be rewritten by one checkpoint.
const BUDGET_FACTOR: u64 = 3;
/// The budget of a compaction with no changes, in shards.
const IDLE_BUDGET_SHARDS: u64 = 4;
/// The split size grows with the keyspace, so that there are about this many shards.
const TARGET_SHARD_COUNT: u64 = 128;
/// Hot shards are split this many times more finely. Each checkpoint rewrites the shards at both
/// ends of a log, while the others are written once and later dropped whole.
const HOT_SPLIT_DIVISOR: u64 = 8;
/// A smaller shard would waste much of its last page.
const MIN_HOT_SHARD_BLOCKS: u64 = 16;
const MAX_SPLIT_SIZE: u64 = 64 << 20;
/// A larger shard is fully compacted, and so split again. This bounds the size of a merge.
const MAX_SHARD_BYTES: u64 = 4 * MAX_SPLIT_SIZE;

/// They scale with the checkpoint size, so that a small store has the structure of a large one.
#[derive(Clone, Copy, Debug)]
pub(super) struct TargetSizes {
    pub(super) block_bytes: usize,
    min_split_size: u64,
    pub(super) policy: MergePolicy,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::store) enum MergePolicy {
    MinimizeWrites,
    /// For a volume that is nearly full: tombstones are compacted sooner, one shard at a time.
    MinimizeSpace,
}

impl TargetSizes {
    pub(super) fn new(checkpoint_bytes: u64) -> Self {
        Self {
            block_bytes: MAX_BLOCK_BYTES.min(checkpoint_bytes as usize / 16),
            min_split_size: checkpoint_bytes / 8,
            policy: MergePolicy::MinimizeWrites,
        }
    }

    fn rows_per_tombstone(self) -> u64 {
        match self.policy {
            MergePolicy::MinimizeWrites => ROWS_PER_TOMBSTONE,
            MergePolicy::MinimizeSpace => ROWS_PER_TOMBSTONE_AT_QUEUE_HEAD,
        }
    }

    /// A longer value is stored as a blob, so that compactions do not rewrite it.
    pub(super) fn max_inline_bytes(self) -> usize {
        self.block_bytes / 4
    }

    /// The size at which shards are split, in a keyspace of `keyspace_bytes`.
    pub(super) fn split_size(self, keyspace_bytes: u64) -> u64 {
        self.min_split_size.max(keyspace_bytes / TARGET_SHARD_COUNT).min(MAX_SPLIT_SIZE)
    }

    /// The size at which hot shards are split, if others are split at `split_size`.
    pub(super) fn hot_split_size(self, split_size: u64) -> u64 {
        let min_bytes = MIN_HOT_SHARD_BLOCKS * self.block_bytes as u64;
        (split_size / HOT_SPLIT_DIVISOR).max(min_bytes).min(split_size)
    }
}

/// Returns `true` if `shard` has enough tombstones or expired records to be compacted for that
/// alone.
pub(super) fn exceeds_garbage_ratio(shard: &Shard, sizes: TargetSizes, floor: Timestamp) -> bool {
    exceeds_tombstone_ratio(RunStats::of_runs(shard), sizes.rows_per_tombstone())
        || shard.iter().any(|run| exceeds_expired_ratio(run, floor))
}

/// Returns `true` if seeks in `shard` have read enough extra blocks to merge its runs into one.
pub(super) fn exceeds_extra_reads(shard: &[Arc<Run>], policy: MergePolicy) -> bool {
    let [_, .., oldest] = shard else { return false };
    let limit = MIN_EXTRA_READS.max(EXTRA_READS_PER_BLOCK * oldest.data_block_count);
    policy == MergePolicy::MinimizeWrites
        && oldest.extra_read_count.load(Ordering::Relaxed) >= limit
}

fn exceeds_tombstone_ratio(stats: RunStats, rows_per_tombstone: u64) -> bool {
    stats.tombstone_count > 0 && stats.tombstone_count * rows_per_tombstone >= stats.row_count
}

fn exceeds_expired_ratio(run: &Run, floor: Timestamp) -> bool {
    run.record_times.is_some_and(|times| times.compaction_floor <= floor)
}

pub(super) struct CompactionPicker<'a> {
    pub(super) keyspace: Keyspace,
    pub(super) shards: &'a [Shard],
    /// The changes to each shard.
    pub(super) shard_changes: &'a [RunStats],
    pub(super) total_changes: RunStats,
    pub(super) target_sizes: TargetSizes,
    pub(super) split_size: u64,
    pub(super) floor: Timestamp,
}

impl CompactionPicker<'_> {
    /// Returns the merge depth of each shard.
    pub(super) fn pick_depths(&self) -> Vec<usize> {
        let mut budget_bytes = match self.total_changes.logical_bytes {
            bytes if self.target_sizes.policy == MergePolicy::MinimizeSpace => bytes + 1,
            0 => IDLE_BUDGET_SHARDS * self.split_size,
            bytes => BUDGET_FACTOR * bytes + self.target_sizes.min_split_size,
        };
        let mut by_run_count = Vec::from_iter(0..self.shards.len());
        by_run_count.sort_by_key(|&shard_index| Reverse(self.shards[shard_index].len()));

        let mut depths = vec![0; self.shards.len()];
        for shard_index in by_run_count {
            let small_merge_bytes = SMALL_MERGE_FACTOR
                * self.shard_changes[shard_index].logical_bytes
                + self.target_sizes.block_bytes as u64;
            let max_bytes = if budget_bytes > 0 { u64::MAX } else { small_merge_bytes };
            let (depth, merge_bytes) = self.find_deepest_merge(shard_index, max_bytes);
            depths[shard_index] = depth;
            if merge_bytes > small_merge_bytes {
                budget_bytes = budget_bytes.saturating_sub(merge_bytes);
            }
        }
        self.include_small_neighbours(&mut depths);
        depths
    }

    pub(super) fn is_hot(&self, shard_index: usize) -> bool {
        self.exceeds_even_share(shard_index, |changes| changes.row_count)
    }

    fn exceeds_even_share(&self, shard_index: usize, count: fn(RunStats) -> u64) -> bool {
        let divisor = HOT_SHARD_FACTOR.max(self.shards.len() as u64 / HOT_SHARD_FACTOR);
        count(self.shard_changes[shard_index]) * divisor > count(self.total_changes)
    }

    /// Returns `true` for deduplication records and messages, which are seldom overwritten.
    fn is_write_once(&self) -> bool {
        self.keyspace.expires_at_floor()
            || self.keyspace.role() == KeyspaceRole::Messages
                && self.target_sizes.policy == MergePolicy::MinimizeWrites
    }

    /// The cost of a full compaction of rows with the totals `merged`, in bytes written. Each
    /// tombstone is assumed to delete one row.
    fn estimate_full_compaction_cost(&self, merged: RunStats) -> u64 {
        if self.target_sizes.policy == MergePolicy::MinimizeSpace {
            return merged.logical_bytes;
        }
        let live_count = merged.row_count.saturating_sub(2 * merged.tombstone_count);
        let put_count = merged.row_count.saturating_sub(merged.tombstone_count);
        let live_bytes = (merged.logical_bytes / put_count.max(1)).saturating_mul(live_count);
        live_bytes.max(merged.logical_bytes / WRITE_TO_READ_COST)
    }

    /// Returns the depth and the cost of the deepest merge that is due and is within `max_bytes`.
    fn find_deepest_merge(&self, shard_index: usize, max_bytes: u64) -> (usize, u64) {
        let (runs, changes) = (&self.shards[shard_index], self.shard_changes[shard_index]);
        let is_queue_head = self.exceeds_even_share(shard_index, |changes| changes.tombstone_count);
        let rows_per_tombstone = if is_queue_head {
            ROWS_PER_TOMBSTONE_AT_QUEUE_HEAD
        } else {
            self.target_sizes.rows_per_tombstone()
        };
        let (mut deepest, mut newer) = ((0, 0), changes);
        for (run, depth) in runs.iter().zip(1..) {
            let (run_bytes, merged) = (run.stats.logical_bytes, newer + run.stats);
            // Newer rows may overwrite those of the oldest run.
            let (size_ratio, overwritten_bytes) = if self.is_write_once() {
                (WRITE_ONCE_SIZE_RATIO, 0)
            } else {
                (SIZE_RATIO, newer.logical_bytes)
            };
            let is_due = run_bytes * size_ratio <= newer.logical_bytes
                || exceeds_expired_ratio(run, self.floor)
                || newer.row_count > 0 && run_bytes < self.target_sizes.block_bytes as u64
                || depth == runs.len()
                    && (run_bytes <= overwritten_bytes + 2 * changes.logical_bytes
                        || exceeds_tombstone_ratio(merged, rows_per_tombstone)
                        || exceeds_extra_reads(runs, self.target_sizes.policy)
                        || newer.row_count > 0 && merged.logical_bytes > MAX_SHARD_BYTES);
            let cost = if depth == runs.len() {
                self.estimate_full_compaction_cost(merged)
            } else {
                merged.logical_bytes
            };
            if is_due && cost <= max_bytes {
                deepest = (depth, cost);
            }
            newer = merged;
        }
        deepest
    }

    /// Adjacent shards that are fully compacted are split again as one range. This adds each small
    /// shard that is next to such a range, so that it is absorbed.
    fn include_small_neighbours(&self, depths: &mut [usize]) {
        let is_full_compaction: Vec<_> =
            self.shards.iter().zip(&*depths).map(|(runs, &depth)| depth == runs.len()).collect();
        for (index, runs) in self.shards.iter().enumerate() {
            let neighbours = index.saturating_sub(1)..self.shards.len().min(index + 2);
            // The unchanged shards of a log keep the size that they were given while hot.
            let split_size = match self.shard_changes[index].row_count {
                0 => self.target_sizes.hot_split_size(self.split_size),
                _ => self.split_size,
            };
            if is_full_compaction[neighbours].contains(&true)
                && RunStats::of_runs(runs).logical_bytes < split_size / 4
            {
                depths[index] = runs.len();
            }
        }
    }
}
