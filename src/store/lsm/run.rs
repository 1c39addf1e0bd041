//! A run: an immutable sequence of rows in key order.
//!
//! A run has consecutive block numbers in its keyspace's block table: its data blocks, then its
//! fences, then its filter. The last two are split into chunks of `MAX_BLOCK_BYTES`, and are loaded
//! on first use. Its entry in the manifest is:
//!
//! ```text
//! | first block number | data block count | size of the fences | logical bytes | row count |
//! | tombstone count | blob count | compaction floor 8 | newest time 8 |
//! ```
//!
//! All are varints except the two times, which only a run of deduplication records has.

use std::ops::{Add, Range};
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, OnceLock};

use super::block::{Block, Row, RowKind};
use super::fences::Fences;
use super::filter::{Filter, Probe};
use super::repair::CorruptRange;
use crate::error::Result;
use crate::message::Timestamp;
use crate::store::data_file::{BlockTable, MAX_BLOCK_BYTES};
use crate::store::key::Keyspace;
use crate::util::encoding::{Decoder, Encoder};

/// The totals of a run, or of any other set of rows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct RunStats {
    /// The sum of [`Row::logical_bytes`].
    pub(super) logical_bytes: u64,
    /// Includes tombstones and blobs.
    pub(super) row_count: u64,
    pub(super) tombstone_count: u64,
    pub(super) blob_count: u64,
}

impl RunStats {
    #[inline]
    pub(super) fn of_row(row: Row<'_>) -> Self {
        Self {
            logical_bytes: row.logical_bytes(),
            row_count: 1,
            tombstone_count: u64::from(row.kind == RowKind::Tombstone),
            blob_count: u64::from(row.kind == RowKind::Blob),
        }
    }

    pub(super) fn of_runs<'a>(runs: impl IntoIterator<Item = &'a Arc<Run>>) -> Self {
        runs.into_iter().fold(Self::default(), |sum, run| sum + run.stats)
    }

    pub(super) fn filter_hash_count(&self) -> usize {
        (self.row_count + self.blob_count) as usize
    }
}

impl Add for RunStats {
    type Output = Self;

    #[inline]
    fn add(self, other: Self) -> Self {
        Self {
            logical_bytes: self.logical_bytes + other.logical_bytes,
            row_count: self.row_count + other.row_count,
            tombstone_count: self.tombstone_count + other.tombstone_count,
            blob_count: self.blob_count + other.blob_count,
        }
    }
}

/// A summary of the times in a run of deduplication records.
#[derive(Clone, Copy, Debug)]
pub(super) struct RecordTimes {
    /// The admission floor at which enough records have expired to compact the run.
    pub(super) compaction_floor: Timestamp,
    pub(super) newest: Timestamp,
}

#[derive(Default)]
pub(super) struct Run {
    pub(super) filter: OnceLock<Filter>,
    pub(super) fences: OnceLock<Fences>,
    pub(super) first_block: u64,
    pub(super) data_block_count: u64,
    pub(super) fences_bytes: usize,
    pub(super) stats: RunStats,
    pub(super) record_times: Option<RecordTimes>,
    /// The blocks that seeks have read from newer runs, while this was the oldest of its shard.
    pub(super) extra_read_count: AtomicU64,
    /// Empty except during a salvage.
    pub(super) corrupt_ranges: Vec<CorruptRange>,
}

impl Run {
    /// Calls `read` with the kind and the value of `key`'s row, if the run has one.
    #[inline]
    pub(super) fn get<T>(
        &self,
        blocks: &BlockTable,
        key: &[u8],
        read: impl FnOnce(RowKind, &[u8]) -> T,
    ) -> Result<Option<T>> {
        let (block_index, hint) = self.load_fences(blocks)?.find_partition_with_hint(key);
        let number = self.first_block + block_index as u64;
        let Some(bytes) = blocks.get_required(number)? else { return Ok(None) };
        if let Some(hint) = hint {
            hint.prefetch(&bytes);
        }
        let make_error = || blocks.malformed(number, "a valid header and rows");
        let block = Block::parse(&bytes).ok_or_else(make_error)?;
        let Ok(row_index) = block.search(key, hint) else { return Ok(None) };
        let row = block.get_row(row_index).ok_or_else(make_error)?;
        Ok(Some(read(row.kind, &bytes[row.value_range])))
    }

    /// Returns `true` if the filter is loaded and proves that the run does not contain the key.
    #[inline]
    pub(super) fn filter_excludes(&self, probe: &Probe) -> bool {
        self.filter.get().is_some_and(|filter| !filter.may_contain(probe))
    }

    #[inline]
    pub(super) fn load_fences(&self, blocks: &BlockTable) -> Result<&Fences> {
        get_or_load(&self.fences, || {
            let (number, block_count) = (self.data_block_numbers().end, self.data_block_count);
            let mut bytes = vec![0; self.fences_bytes];
            read_chunks(blocks, number, &mut bytes)?;
            Fences::decode(&mut Decoder(&bytes))
                .filter(|fences| fences.len() as u64 + 1 == block_count)
                .ok_or_else(|| {
                    blocks.malformed(number, &format!("fences for {block_count} blocks"))
                })
        })
    }

    pub(super) fn load_filter(&self, blocks: &BlockTable) -> Result<&Filter> {
        get_or_load(&self.filter, || {
            let read_bits = |bits: &mut _| read_chunks(blocks, self.first_filter_block(), bits);
            Filter::try_build(self.stats.filter_hash_count(), read_bits)
        })
    }

    pub(super) fn data_block_numbers(&self) -> Range<u64> {
        self.first_block..self.first_block + self.data_block_count
    }

    fn first_filter_block(&self) -> u64 {
        self.data_block_numbers().end + self.fences_bytes.div_ceil(MAX_BLOCK_BYTES) as u64
    }

    /// Includes the blocks of the fences and the filter.
    pub(super) fn all_block_numbers(&self) -> Range<u64> {
        let filter_bytes = Filter::size_in_bytes(self.stats.filter_hash_count());
        self.first_block..self.first_filter_block() + filter_bytes.div_ceil(MAX_BLOCK_BYTES) as u64
    }

    pub(super) fn encode(&self, out: &mut Vec<u8>) {
        let RunStats { logical_bytes, row_count, tombstone_count, blob_count } = self.stats;
        let location = [self.first_block, self.data_block_count, self.fences_bytes as u64];
        for number in
            location.into_iter().chain([logical_bytes, row_count, tombstone_count, blob_count])
        {
            out.put_varint(number);
        }
        if let Some(RecordTimes { compaction_floor, newest }) = self.record_times {
            out.put_time(compaction_floor);
            out.put_time(newest);
        }
    }

    pub(super) fn decode(decoder: &mut Decoder<'_>, keyspace: Keyspace) -> Option<Self> {
        Some(Self {
            first_block: decoder.varint().filter(|&number| number < 1 << 62)?,
            data_block_count: decoder.count().filter(|&count| count > 0)?,
            fences_bytes: decoder.number::<u32>()? as usize,
            stats: RunStats {
                logical_bytes: decoder.count()?,
                row_count: decoder.number::<u32>()?.into(),
                tombstone_count: decoder.number::<u32>()?.into(),
                blob_count: decoder.number::<u32>()?.into(),
            },
            record_times: if keyspace.expires_at_floor() {
                Some(RecordTimes { compaction_floor: decoder.time()?, newest: decoder.time()? })
            } else {
                None
            },
            ..Self::default()
        })
    }
}

#[inline]
fn get_or_load<T>(cell: &OnceLock<T>, load: impl FnOnce() -> Result<T>) -> Result<&T> {
    cell.get().map_or_else(|| load().map(|value| cell.get_or_init(|| value)), Ok)
}

/// Fills `out` from consecutive blocks, starting at `first_block`.
#[cold]
fn read_chunks(blocks: &BlockTable, first_block: u64, out: &mut [u8]) -> Result<()> {
    for (number, chunk) in (first_block..).zip(out.chunks_mut(MAX_BLOCK_BYTES)) {
        let block = blocks.get_required(number)?.filter(|block| block.len() == chunk.len());
        block.map(|block| chunk.copy_from_slice(&block)).ok_or_else(|| {
            blocks.malformed(number, &format!("{} bytes of fences or filter", chunk.len()))
        })?;
    }
    Ok(())
}
