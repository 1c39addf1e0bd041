//! Estimating the size of a data file that holds only an index's live rows.
//!
//! Obsolete blobs are deleted at once, so the manifest has the size of the live ones. An obsolete
//! row stays in its run until a merge, and the totals of the runs cannot show that a few short rows
//! hide many long ones. So the live share of the runs is sampled.

use std::sync::Arc;

use super::block::RowKind;
use super::filter::Filter;
use super::index::Index;
use super::merge::RunCursor;
use super::run::Run;
use super::tree::LsmTree;
use crate::error::Result;
use crate::store::data_file::estimate_disk_bytes;

/// The standard error of the live share is at most 3%.
const SAMPLE_COUNT: u64 = 256;

impl Index {
    /// Estimates the disk space of all runs and blobs, which excludes free pages. It does no I/O.
    pub(in crate::store) fn estimate_stored_bytes(&self) -> u64 {
        let runs = self.manifest.keyspaces.iter().flat_map(|keyspace| keyspace.runs());
        let run_bytes = runs.map(|run| self.estimate_run_bytes(run));
        run_bytes.fold(self.manifest.blob_bytes, u64::saturating_add)
    }

    /// Estimates the disk space of the live rows. The last commit must have been synced.
    pub(in crate::store) fn estimate_live_bytes(&self) -> Result<u64> {
        let run_bytes = self.estimate_stored_bytes() - self.manifest.blob_bytes;
        let stride = run_bytes.div_ceil(SAMPLE_COUNT).max(1);
        let mut rng = fastrand::Rng::with_seed(run_bytes);
        // `offset` is the next sample's, from the start of the current run.
        let (mut offset, mut live_bytes) = (stride / 2, self.manifest.blob_bytes);
        for tree in &self.tree_version().trees {
            for shard in &tree.manifest.shards {
                for (run_index, run) in shard.iter().enumerate() {
                    let size = self.estimate_run_bytes(run);
                    while offset < size {
                        let is_live = self.sample_row(tree, run, &shard[..run_index], &mut rng)?;
                        live_bytes = live_bytes.saturating_add(stride * u64::from(is_live));
                        offset += stride;
                    }
                    offset -= size;
                }
            }
        }
        Ok(live_bytes)
    }

    fn estimate_run_bytes(&self, run: &Run) -> u64 {
        let block_bytes = estimate_disk_bytes(self.target_sizes.block_bytes);
        let filter_bytes = Filter::size_in_bytes(run.stats.filter_hash_count());
        run.data_block_count * block_bytes + (run.fences_bytes + filter_bytes) as u64
    }

    /// Picks a row of `run`, with a probability that is proportional to its size. Returns `true` if
    /// it is live.
    fn sample_row(
        &self,
        tree: &LsmTree,
        run: &Run,
        newer_runs: &[Arc<Run>],
        rng: &mut fastrand::Rng,
    ) -> Result<bool> {
        if newer_runs.is_empty() && run.stats.tombstone_count == 0 && run.record_times.is_none() {
            return Ok(true);
        }
        let number = rng.u64(run.data_block_numbers());
        let mut cursor = RunCursor::over_blocks(number..number + 1);
        let (mut key, mut is_live, mut total_bytes) = (Vec::new(), false, 0);
        while cursor.advance(&tree.blocks)? {
            let row = cursor.row();
            total_bytes += row.logical_bytes();
            if rng.u64(..total_bytes) < row.logical_bytes() {
                row.key.clone_into(&mut key);
                is_live = row.kind != RowKind::Tombstone
                    && self.manifest.dedup_retention.is_live(row.key, row.value);
            }
        }
        for newer_run in newer_runs {
            is_live = is_live && newer_run.get(&tree.blocks, &key, |_, _| ())?.is_none();
        }
        Ok(is_live)
    }
}
