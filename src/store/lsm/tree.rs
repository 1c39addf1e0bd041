//! Lookups and scans in the LSM tree of one keyspace.

use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock, Weak};

use crossbeam_channel::Sender;
use parking_lot::RwLock;

use super::block::{Row, RowKind};
use super::filter::Probe;
use super::manifest::KeyspaceManifest;
use super::picker::{self, MergePolicy, TargetSizes};
use super::run::{Run, RunStats};
use super::tree_cursor::TreeCursor;
use crate::error::Result;
use crate::message::Timestamp;
use crate::store::data_file::{BlobTable, BlockTable, Snapshot};
use crate::store::key::{Direction, KeyRange, Keyspace};
use crate::store::skip_cache::SkipCache;

/// The table that holds the runs of `keyspace`.
pub(super) fn block_table_name(keyspace: Keyspace) -> String {
    format!("runs-{}", keyspace.index())
}

/// The table that holds the blobs of `keyspace`, by key.
pub(super) fn blob_table_name(keyspace: Keyspace) -> String {
    format!("large-{}", keyspace.index())
}

/// Wakes the checkpoint thread. It is unset if reads must not cause compactions.
pub(super) type CompactionWaker = OnceLock<Sender<()>>;

/// One keyspace of a [`TreeVersion`](super::TreeVersion).
pub(in crate::store) struct LsmTree {
    pub(super) keyspace: Keyspace,
    pub(super) manifest: Arc<KeyspaceManifest>,
    pub(super) blocks: BlockTable,
    pub(super) blobs: BlobTable,
    /// The ranges in which scans have found only tombstones.
    pub(super) skip_cache: RwLock<SkipCache>,
    /// Dangles once this version is replaced. Its readers then gain nothing from a compaction, and
    /// keep its input from being freed.
    waker: Weak<CompactionWaker>,
}

impl LsmTree {
    pub(super) fn open(
        snapshot: &Snapshot,
        keyspace: Keyspace,
        manifest: Arc<KeyspaceManifest>,
        waker: Weak<CompactionWaker>,
    ) -> Result<Self> {
        let blocks = snapshot.open_blocks(&block_table_name(keyspace))?;
        // This bounds what loading the fences or the filter of a run can allocate.
        let block_counts = manifest.runs().map(|run| run.all_block_numbers().count() as u64);
        let (listed_count, stored_count) =
            (block_counts.fold(0, u64::saturating_add), blocks.table.len());
        if listed_count > stored_count {
            let problem =
                format_args!("found {stored_count} blocks, expected at least {listed_count}");
            return Err(blocks.table.malformed(problem));
        }
        let blobs = snapshot.open_blobs(&blob_table_name(keyspace))?;
        Ok(Self { keyspace, manifest, blocks, blobs, skip_cache: RwLock::default(), waker })
    }

    #[inline]
    pub(in crate::store) fn is_empty(&self) -> bool {
        self.manifest.is_empty()
    }

    /// Prefetches the filter lines that a lookup of `key` will read.
    #[inline]
    pub(in crate::store) fn prefetch(&self, hash: u64, key: &[u8]) {
        let shard_index = self.manifest.fences.find_partition(key);
        for (run_index, filter) in self.manifest.filters(shard_index).iter().enumerate() {
            if !filter.as_bytes().is_empty() {
                filter.prefetch(hash);
            } else if let Some(filter) = self.manifest.shards[shard_index][run_index].filter.get() {
                filter.prefetch(hash);
            }
        }
    }

    /// Returns the runs of `key`'s shard, from the first that the manifest's filters do not
    /// exclude.
    #[inline]
    fn find_candidate_runs(&self, probe: &Probe, key: &[u8]) -> Option<&[Arc<Run>]> {
        let shard_index = self.manifest.fences.find_partition(key);
        let filters = self.manifest.filters(shard_index);
        let first_index = filters.iter().position(|filter| filter.may_contain(probe))?;
        Some(&self.manifest.shards[shard_index][first_index..])
    }

    /// Calls `read` with the value of `key`. `hash` is used only for filters: a match always
    /// compares the whole key.
    #[inline]
    pub(super) fn get<T>(
        &self,
        hash: u64,
        key: &[u8],
        read: impl FnOnce(&[u8]) -> T,
    ) -> Result<Option<T>> {
        let (probe, mut read) = (Probe::new(hash), Some(read));
        let Some(runs) = self.find_candidate_runs(&probe, key) else { return Ok(None) };
        let mut read_value = |value: &[u8]| read.take().map(|read| read(value));
        for run in runs {
            if run.filter_excludes(&probe) {
                continue;
            }
            if run.may_have_lost(key) {
                break;
            }
            let read_inline = |kind, value: &[u8]| {
                if kind == RowKind::Inline { Ok(read_value(value)) } else { Err(kind) }
            };
            match run.get(&self.blocks, key, read_inline)? {
                Some(Ok(value)) => return Ok(value),
                Some(Err(RowKind::Blob)) => {
                    return Ok(self.blobs.get_required(key, read_value)?.flatten());
                }
                Some(Err(_)) => break,
                // A filter is loaded into memory only after a lookup that it would have saved.
                None => run.load_filter(&self.blocks).map(drop)?,
            }
        }
        Ok(None)
    }

    /// Calls `visit` with each key and value in `range`, until it returns `false`.
    pub(in crate::store) fn scan(
        &self,
        range: &KeyRange,
        direction: Direction,
        mut visit: impl FnMut(&[u8], &[u8]) -> Result<bool>,
    ) -> Result<()> {
        self.scan_rows(range, direction, |Row { key, kind, value }| match kind {
            RowKind::Blob => {
                self.blobs.get_required(key, |value| visit(key, value))?.unwrap_or(Ok(true))
            }
            _ => visit(key, value),
        })
    }

    /// Like [`scan`](Self::scan), but does not read blobs.
    pub(super) fn scan_rows(
        &self,
        range: &KeyRange,
        direction: Direction,
        mut visit: impl FnMut(Row<'_>) -> Result<bool>,
    ) -> Result<()> {
        let mut cursor = TreeCursor::new(self, range.clone(), direction);
        loop {
            cursor.advance(self)?;
            if !cursor.row().map_or(Ok(false), &mut visit)? {
                return Ok(());
            }
        }
    }

    /// Records that a scan has read a block from each of a shard's `runs`.
    pub(super) fn record_seek(&self, runs: &[Arc<Run>]) {
        if let [_, .., oldest] = runs
            && let Some(waker) = self.waker.upgrade()
            && let Some(sender) = waker.get()
        {
            let is_due = || picker::exceeds_extra_reads(runs, MergePolicy::MinimizeWrites);
            if !is_due() {
                oldest.extra_read_count.fetch_add(runs.len() as u64 - 1, Ordering::Relaxed);
                if is_due() {
                    let _ = sender.try_send(());
                }
            }
        }
    }

    /// The range of all keys in the keyspace.
    pub(in crate::store) fn key_range(&self) -> KeyRange {
        KeyRange::prefix(&self.keyspace.key())
    }

    /// The totals of all runs, which include tombstones and overwritten rows.
    pub(super) fn stats(&self) -> RunStats {
        RunStats::of_runs(self.manifest.runs())
    }

    /// The uncompressed size of the runs, which excludes blobs.
    pub(in crate::store) fn inline_bytes(&self) -> u64 {
        self.stats().logical_bytes
    }

    pub(in crate::store) fn largest_shard_bytes(&self) -> u64 {
        let shards = self.manifest.shards.iter();
        shards.map(|shard| RunStats::of_runs(shard).logical_bytes).max().unwrap_or(0)
    }

    /// Returns `true` if some shard is worth rewriting even with no changes to it.
    pub(super) fn needs_compaction(&self, target_sizes: TargetSizes, floor: Timestamp) -> bool {
        let mut shards = self.manifest.shards.iter();
        shards.any(|shard| {
            picker::exceeds_garbage_ratio(shard, target_sizes, floor)
                || picker::exceeds_extra_reads(shard, target_sizes.policy)
        })
    }
}
