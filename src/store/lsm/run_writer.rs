//! Writing runs: their data blocks, fences and filters.

use std::sync::{Arc, OnceLock};

use super::block::{Block, BlockBuilder, Row, RowKind, common_prefix_len};
use super::dedup_retention::decode_record_time;
use super::fences::Fences;
use super::filter::{Filter, to_blob_hash};
use super::run::{RecordTimes, Run, RunStats};
use crate::error::{Error, Result};
use crate::message::Timestamp;
use crate::store::data_file::{BlockWriter, MAX_BLOCK_BYTES};
use crate::store::key::{Keyspace, hash_key};

/// How many blocks are appended to the data file in one call.
const BLOCKS_PER_APPEND: usize = 32;
/// A run of deduplication records is compacted once one in this many has expired.
const ROWS_PER_EXPIRED_RECORD: usize = 3;
const ROWS_PER_TIME_SAMPLE: u64 = 32;

/// When the filter of a new run is in memory.
#[derive(Clone, Copy)]
pub(super) enum FilterLoading {
    /// From the start.
    Eager,
    /// After the first lookup that misses the run.
    Lazy,
}

/// Writes consecutive runs at the end of a keyspace's block table.
pub(super) struct RunWriter<'a> {
    pub(super) blocks: BlockWriter<'a>,
    hash_seed: u64,
    block_bytes: usize,
    /// This and the following fields describe the current run.
    first_block: u64,
    builder: BlockBuilder,
    /// Finished blocks that have not been appended yet.
    pending_blocks: Vec<Vec<u8>>,
    fence_keys: Vec<Vec<u8>>,
    hashes: Vec<u64>,
    /// `Some` only for deduplication records.
    time_sampler: Option<TimeSampler>,
    stats: RunStats,
}

impl<'a> RunWriter<'a> {
    pub(super) fn new(
        blocks: BlockWriter<'a>,
        keyspace: Keyspace,
        hash_seed: u64,
        block_bytes: usize,
    ) -> Self {
        Self {
            first_block: blocks.next_number(),
            blocks,
            hash_seed,
            block_bytes,
            builder: BlockBuilder::default(),
            pending_blocks: Vec::new(),
            fence_keys: Vec::new(),
            hashes: Vec::new(),
            time_sampler: keyspace.expires_at_floor().then(TimeSampler::default),
            stats: RunStats::default(),
        }
    }

    /// The size of the current run so far.
    #[inline]
    pub(super) fn logical_bytes(&self) -> u64 {
        self.stats.logical_bytes
    }

    /// Keys must be strictly increasing.
    #[inline]
    pub(super) fn add_row(&mut self, row: Row<'_>) -> Result<()> {
        while !self.builder.try_add(row, self.block_bytes) {
            self.finish_block(row.key)?;
        }
        let hash = hash_key(row.key, self.hash_seed);
        self.hashes.push(hash);
        if row.kind == RowKind::Blob {
            self.hashes.push(to_blob_hash(hash));
        }
        if let Some(sampler) = &mut self.time_sampler {
            sampler.add_time(decode_record_time(row.value), self.stats.row_count);
        }
        self.stats = self.stats + RunStats::of_row(row);
        Ok(())
    }

    #[inline(never)]
    fn finish_block(&mut self, next_key: &[u8]) -> Result<()> {
        self.blocks.yield_if_due();
        let bytes = self.builder.finish();
        let make_error = |expected| {
            let (index, key) = (self.fence_keys.len(), next_key.escape_ascii());
            Error::Malformed(format!(
                "block {index} of a new run, before \"{key}\": expected {expected}"
            ))
        };
        let last_row = Block::parse(&bytes).and_then(|block| block.get_row(block.len() - 1));
        let last_key = last_row.ok_or_else(|| make_error("a valid last row"))?.key_parts.concat();
        // The fence is the shortest prefix of `next_key` that sorts after `last_key`.
        let fence = next_key
            .get(..=common_prefix_len(&last_key, next_key))
            .ok_or_else(|| make_error("ascending keys"))?;
        self.fence_keys.push(fence.to_vec());
        self.pending_blocks.push(bytes);
        if self.pending_blocks.len() == BLOCKS_PER_APPEND {
            self.append_blocks(&[])?;
        }
        Ok(())
    }

    /// Appends the pending blocks, and then each of `trailers` in chunks of `MAX_BLOCK_BYTES`.
    fn append_blocks(&mut self, trailers: &[&[u8]]) -> Result<()> {
        let chunks = trailers.iter().flat_map(|trailer| trailer.chunks(MAX_BLOCK_BYTES));
        self.blocks.append(self.pending_blocks.iter().map(Vec::as_slice).chain(chunks))?;
        self.pending_blocks.clear();
        Ok(())
    }

    /// Finishes the current run and starts another. Returns `None` if it has no rows.
    pub(super) fn finish_run(&mut self, filter_loading: FilterLoading) -> Result<Option<Arc<Run>>> {
        if self.stats.row_count == 0 {
            return Ok(None);
        }
        let (fences, filter) = (Fences::new(&self.fence_keys), Filter::new(&self.hashes));
        let mut encoded_fences = Vec::new();
        fences.encode(&mut encoded_fences);
        self.pending_blocks.push(self.builder.finish());
        self.append_blocks(&[&encoded_fences, filter.as_bytes()])?;
        self.fence_keys.clear();
        self.hashes.clear();

        Ok(Some(Arc::new(Run {
            first_block: std::mem::replace(&mut self.first_block, self.blocks.next_number()),
            data_block_count: fences.len() as u64 + 1,
            fences_bytes: encoded_fences.len(),
            stats: std::mem::take(&mut self.stats),
            record_times: self
                .time_sampler
                .as_mut()
                .map(std::mem::take)
                .and_then(TimeSampler::finish),
            filter: match filter_loading {
                FilterLoading::Eager => filter.into(),
                FilterLoading::Lazy => OnceLock::new(),
            },
            fences: fences.into(),
            ..Run::default()
        })))
    }
}

/// Samples the times of a run's deduplication records, to estimate its compaction floor.
#[derive(Default)]
struct TimeSampler {
    samples: Vec<Timestamp>,
    newest: Option<Timestamp>,
}

impl TimeSampler {
    #[inline]
    fn add_time(&mut self, time: Timestamp, row_index: u64) {
        if row_index.is_multiple_of(ROWS_PER_TIME_SAMPLE) {
            self.samples.push(time);
        }
        self.newest = self.newest.max(Some(time));
    }

    fn finish(mut self) -> Option<RecordTimes> {
        let (newest, index) = (self.newest?, self.samples.len() / ROWS_PER_EXPIRED_RECORD);
        Some(RecordTimes { compaction_floor: *self.samples.select_nth_unstable(index).1, newest })
    }
}
