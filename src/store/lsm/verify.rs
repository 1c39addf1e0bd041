//! Verifying that a keyspace's runs match the manifest, and that a lookup would find each row.

use super::block::RowKind;
use super::filter::{Probe, to_blob_hash};
use super::merge::RunCursor;
use super::run::{Run, RunStats};
use super::tree::LsmTree;
use crate::error::Result;
use crate::store::key::{Direction, hash_key};

impl LsmTree {
    /// Reads every run in full. Returns their number of rows, including overwritten ones.
    pub(in crate::store) fn verify(&self, hash_seed: u64) -> Result<u64> {
        for (shard_index, runs) in self.manifest.shards.iter().enumerate() {
            for run in runs {
                self.verify_run(run, shard_index, hash_seed)?;
            }
        }
        let block_counts = self.manifest.runs().map(|run| run.all_block_numbers().count() as u64);
        self.blocks.table.check_row_count(block_counts.sum())?;

        let mut blob_count = 0;
        self.scan_rows(&self.key_range(), Direction::Forward, |row| {
            if row.kind == RowKind::Blob {
                self.blobs.get_required(row.key, |_| blob_count += 1)?;
            }
            Ok(true)
        })?;
        self.blobs.check_row_count(blob_count)?;
        Ok(self.stats().row_count)
    }

    fn verify_run(&self, run: &Run, shard_index: usize, hash_seed: u64) -> Result<()> {
        let (fences, filter) = (run.load_fences(&self.blocks)?, run.load_filter(&self.blocks)?);
        let is_in_filter = |hash| filter.may_contain(&Probe::new(hash));
        let (mut stats, mut previous_key) = (RunStats::default(), Vec::new());
        for (block_index, number) in run.data_block_numbers().enumerate() {
            let require = |is_valid: bool, expected| {
                is_valid.ok_or_else(|| self.blocks.malformed(number, expected))
            };
            let mut cursor = RunCursor::over_blocks(number..number + 1);
            while cursor.advance(&self.blocks)? {
                let row = cursor.row();
                let hash = hash_key(row.key, hash_seed);
                require(*previous_key < *row.key, "ascending keys")?;
                require(fences.find_partition(row.key) == block_index, "keys within its fences")?;
                let row_shard_index = self.manifest.fences.find_partition(row.key);
                require(row_shard_index == shard_index, "keys within its shard")?;
                let passes_filter = is_in_filter(hash)
                    && (row.kind != RowKind::Blob || is_in_filter(to_blob_hash(hash)));
                require(passes_filter, "keys that pass the run's filter")?;
                stats = stats + RunStats::of_row(row);
                row.key.clone_into(&mut previous_key);
            }
        }
        (stats == run.stats).ok_or_else(|| {
            let expected = format!("a run with {:?}, found {stats:?}", run.stats);
            self.blocks.malformed(run.first_block, &expected)
        })
    }
}
