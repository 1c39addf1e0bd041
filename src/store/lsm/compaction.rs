//! Merging a checkpoint's changes into one keyspace.
//!
//! Each shard's changes are merged with as many of its newest runs as the picker chooses, and the
//! result replaces those runs. A *full* compaction merges all the runs of a shard. It drops
//! tombstones, and splits its output into new shards.

use std::cmp::Ordering;
use std::sync::Arc;

use super::block::{Row, RowKind};
use super::change_batch::{BatchEntry, prefetch_ahead};
use super::dedup_retention::decode_record_time;
use super::filter::{Probe, to_blob_hash};
use super::manifest::{KeyspaceManifest, Shard};
use super::merge::{MergeIterator, Seek};
use super::picker::{CompactionPicker, TargetSizes};
use super::run::{Run, RunStats};
use super::run_writer::{FilterLoading, RunWriter};
use super::tree::{LsmTree, blob_table_name, block_table_name};
use crate::error::Result;
use crate::message::Timestamp;
use crate::store::data_file::WriteTxn;
use crate::store::key::hash_key;

/// The logical bytes that are merged between two deletions of the input blocks read so far.
const DELETE_INTERVAL_BYTES: u64 = 1 << 20;

/// The same for all keyspaces of one commit.
#[derive(Clone, Copy)]
pub(super) struct CompactionParams {
    pub(super) hash_seed: u64,
    pub(super) target_sizes: TargetSizes,
    pub(super) floor: Timestamp,
}

pub(super) struct CompactionResult {
    pub(super) manifest: KeyspaceManifest,
    /// The number of shards in which existing runs were merged.
    pub(super) merge_count: u64,
    /// The change in the disk space of the blobs.
    pub(super) blob_bytes_change: i64,
}

/// The inputs from one shard.
struct ShardJob<'a> {
    start_key: Vec<u8>,
    changes: &'a [BatchEntry<'a>],
    /// The runs that are merged with `changes`.
    input_runs: &'a [Arc<Run>],
    /// The older runs, which are not rewritten. Empty in a full compaction.
    retained_runs: &'a [Arc<Run>],
    /// Of `changes` and `input_runs` together.
    input_stats: RunStats,
    /// The size at which a full compaction splits its output, if the shard is hot.
    hot_split_size: Option<u64>,
}

/// A key with its new blob, or with `None` to delete its blob.
type BlobChange<'a> = (&'a [u8], Option<&'a [u8]>);

struct Compaction<'a> {
    tree: &'a LsmTree,
    params: CompactionParams,
    writer: RunWriter<'a>,
    /// The shards written so far, each with its start key.
    output_shards: Vec<(Vec<u8>, Shard)>,
}

impl LsmTree {
    /// Writes `changes`, which are sorted by key, and performs the merges that are due.
    pub(super) fn compact(
        &self,
        txn: &WriteTxn<'_>,
        params: CompactionParams,
        changes: &[BatchEntry<'_>],
    ) -> Result<CompactionResult> {
        let KeyspaceManifest { fences, shards, .. } = &*self.manifest;
        let CompactionParams { hash_seed, target_sizes, floor } = params;
        let next_block = self.manifest.runs().map(|run| run.all_block_numbers().end).max();
        let blocks = txn.open_blocks(&block_table_name(self.keyspace), next_block.unwrap_or(0))?;
        let writer = RunWriter::new(blocks, self.keyspace, hash_seed, target_sizes.block_bytes);
        let mut compaction = Compaction { tree: self, params, writer, output_shards: Vec::new() };

        let mut remaining = changes;
        let changes_by_shard = Vec::from_iter((0..shards.len()).map(|shard_index| {
            let count = remaining
                .partition_point(|change| fences.find_partition(change.key) == shard_index);
            remaining.split_off(..count).unwrap_or_default()
        }));
        let shard_changes =
            &Vec::from_iter(changes_by_shard.iter().map(|changes| compaction.sum_stats(changes)));
        let total_changes =
            shard_changes.iter().fold(RunStats::default(), |sum, &stats| sum + stats);
        let total_stats = total_changes + self.stats();
        let split_size = target_sizes.split_size(total_stats.logical_bytes);
        let picker = CompactionPicker {
            keyspace: self.keyspace,
            shards,
            shard_changes,
            total_changes,
            target_sizes,
            split_size,
            floor,
        };
        let depths = picker.pick_depths();
        let jobs = Vec::from_iter(depths.iter().enumerate().map(|(shard_index, &depth)| {
            let (input_runs, retained_runs) = shards[shard_index].split_at(depth);
            ShardJob {
                start_key: fences.get_start_key(shard_index).unwrap_or_default(),
                changes: changes_by_shard[shard_index],
                input_runs,
                retained_runs,
                input_stats: shard_changes[shard_index] + RunStats::of_runs(input_runs),
                hot_split_size: picker
                    .is_hot(shard_index)
                    .then(|| target_sizes.hot_split_size(split_size)),
            }
        }));

        let mut blob_bytes_change = 0;
        if total_stats.blob_count > 0 {
            let blob_changes = compaction.collect_blob_changes(&changes_by_shard)?;
            blob_bytes_change = txn.write_blobs(&blob_table_name(self.keyspace), blob_changes)?;
        }
        let is_full = |job: &ShardJob<'_>| job.retained_runs.is_empty();
        for jobs in jobs.chunk_by(|left, right| is_full(left) && is_full(right)) {
            compaction.run_jobs(jobs, split_size)?;
        }
        Ok(CompactionResult {
            manifest: KeyspaceManifest::from_shards(compaction.output_shards),
            merge_count: depths.iter().filter(|&&depth| depth > 0).count() as u64,
            blob_bytes_change,
        })
    }
}

impl Compaction<'_> {
    #[inline]
    fn to_row<'a>(&self, &BatchEntry { key, value, .. }: &BatchEntry<'a>) -> Row<'a> {
        // A deduplication record is always inline, because a merge must read its time.
        let is_inline = |value: &[u8]| {
            value.len() <= self.params.target_sizes.max_inline_bytes()
                || self.tree.keyspace.expires_at_floor()
        };
        match value {
            Some(value) if is_inline(value) => Row { key, kind: RowKind::Inline, value },
            Some(_) => Row { key, kind: RowKind::Blob, value: &[] },
            None => Row { key, kind: RowKind::Tombstone, value: &[] },
        }
    }

    fn sum_stats(&self, changes: &[BatchEntry<'_>]) -> RunStats {
        let rows = changes.iter().map(|change| self.to_row(change));
        rows.fold(RunStats::default(), |sum, row| sum + RunStats::of_row(row))
    }

    /// Returns the new blobs, and a deletion for each other changed key that may have had a blob.
    /// So an obsolete blob is freed at once, however much later its row is compacted.
    fn collect_blob_changes<'a>(
        &self,
        changes_by_shard: &[&[BatchEntry<'a>]],
    ) -> Result<Vec<BlobChange<'a>>> {
        let mut blob_changes = Vec::new();
        let shards = changes_by_shard.iter().zip(&self.tree.manifest.shards);
        for (changes, runs) in shards.filter(|(changes, _)| !changes.is_empty()) {
            let filters: Vec<_> = (runs.iter().filter(|run| run.stats.blob_count > 0))
                .map(|run| run.load_filter(&self.tree.blocks))
                .collect::<Result<_>>()?;
            for change in *changes {
                if self.to_row(change).kind == RowKind::Blob {
                    blob_changes.push((change.key, change.value));
                } else if !filters.is_empty() {
                    let probe =
                        Probe::new(to_blob_hash(hash_key(change.key, self.params.hash_seed)));
                    if filters.iter().any(|filter| filter.may_contain(&probe)) {
                        blob_changes.push((change.key, None));
                    }
                }
            }
        }
        Ok(blob_changes)
    }

    /// `jobs` is either one partial compaction, or the full compactions of adjacent shards.
    fn run_jobs(&mut self, jobs: &[ShardJob<'_>], split_size: u64) -> Result<()> {
        let (mut start_key, retained_runs) = (jobs[0].start_key.clone(), jobs[0].retained_runs);
        let is_full = retained_runs.is_empty();
        // A filter is loaded when a lookup misses its run. Lookups of older rows miss a newer run,
        // but only lookups of absent keys miss the oldest.
        let mut oldest_runs =
            jobs.iter().filter_map(|job| job.input_runs.last()).chain(retained_runs);
        let filter_loading = if oldest_runs.any(|run| run.filter.get().is_some()) {
            FilterLoading::Eager
        } else {
            FilterLoading::Lazy
        };
        // The output shards are of equal size if no row is overwritten or deleted.
        let input_bytes: u64 = jobs.iter().map(|job| job.input_stats.logical_bytes).sum();
        let shard_count = (input_bytes + split_size / 2) / split_size;
        let shard_bytes = input_bytes.div_ceil(shard_count.max(1));
        let floor = self.tree.keyspace.expires_at_floor().then_some(self.params.floor);

        for job in jobs {
            let shard_bytes = job.hot_split_size.unwrap_or(shard_bytes);
            self.merge_inputs(job, |compaction, row| {
                let is_expired = floor.is_some_and(|floor| decode_record_time(row.value) <= floor);
                if is_expired || row.kind == RowKind::Tombstone && is_full {
                    return Ok(());
                }
                if is_full && compaction.writer.logical_bytes() >= shard_bytes {
                    let start_key = std::mem::replace(&mut start_key, row.key.to_vec());
                    compaction.finish_shard(start_key, filter_loading, &[])?;
                }
                compaction.writer.add_row(row)
            })?;
        }
        self.finish_shard(start_key, filter_loading, retained_runs)
    }

    fn finish_shard(
        &mut self,
        start_key: Vec<u8>,
        filter_loading: FilterLoading,
        retained_runs: &[Arc<Run>],
    ) -> Result<()> {
        let new_run = self.writer.finish_run(filter_loading)?;
        let runs = new_run.into_iter().chain(retained_runs.iter().cloned());
        self.output_shards.push((start_key, runs.collect()));
        Ok(())
    }

    /// Calls `visit` with the newest row of each key, in order, and deletes the input runs.
    #[inline]
    fn merge_inputs(
        &mut self,
        job: &ShardJob<'_>,
        mut visit: impl FnMut(&mut Self, Row<'_>) -> Result<()>,
    ) -> Result<()> {
        let mut stored_rows = MergeIterator::new(&self.tree.blocks, job.input_runs, Seek::First)?;
        let mut changes = job.changes;
        let mut bytes_since_delete = 0;
        loop {
            // redb reads each page that it frees, so blocks are deleted while they are cached.
            if bytes_since_delete > DELETE_INTERVAL_BYTES {
                for (run, end) in job.input_runs.iter().zip(stored_rows.first_unread_blocks()) {
                    self.writer.blocks.delete_range(run.first_block..end)?;
                }
                bytes_since_delete = 0;
            }
            let (row, order) = match (changes.first(), stored_rows.current()) {
                (None, None) => break,
                (Some(change), None) => (self.to_row(change), Ordering::Less),
                (None, Some((row, _))) => (row, Ordering::Greater),
                (Some(change), Some((row, _))) => {
                    let order = change.key.cmp(row.key);
                    (if order.is_le() { self.to_row(change) } else { row }, order)
                }
            };
            bytes_since_delete += row.logical_bytes();
            visit(self, row)?;
            if order.is_le() {
                changes = &changes[1..];
                prefetch_ahead(changes);
            }
            if order.is_ge() {
                stored_rows.advance(&self.tree.blocks)?;
            }
        }
        for run in job.input_runs {
            self.writer.blocks.delete_range(run.all_block_numbers())?;
        }
        Ok(())
    }
}
