//! Copying the live rows of an index into a new data file, while checkpoints continue.
//!
//! Rows are copied in key order, one batch at a time, each from the latest tree version. A
//! checkpoint applies its changes to the keys that have been copied to both files. So the copy pins
//! no snapshot, and equals its source once it has passed the last key.

use super::block::RowKind;
use super::change_batch::BatchEntry;
use super::index::{Index, SortedChanges};
use super::manifest::Manifest;
use super::merge::{MergeIterator, Seek};
use super::tree_version::TreeVersion;
use crate::error::{Error, Result};
use crate::store::key::Keyspace;
use crate::store::row_buffer::RowBuffer;

/// What skipping a tombstone or an expired record adds to the size of a batch.
const SKIPPED_ROW_BYTES: usize = 32;

pub(in crate::store) struct IndexCopy {
    target: Index,
    /// The smallest key that has not been copied.
    next_key: Vec<u8>,
    batch_bytes: usize,
    /// What checkpoints have added at or after `next_key` since the last batch. The next batch is
    /// that much larger, so that writers cannot keep the copy from finishing.
    added_bytes: usize,
    /// Whether a checkpoint has changed `target`, which may have left obsolete rows in it.
    has_mirrored_changes: bool,
    /// Why a checkpoint could not be applied to `target`.
    mirror_error: Option<Error>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::store) enum CopyStatus {
    Partial,
    /// The copy is durable and equals its source, until the source's next commit.
    Complete,
}

impl IndexCopy {
    /// `target` must be empty.
    pub(in crate::store) fn new(target: Index, batch_bytes: usize) -> Self {
        Self {
            target,
            next_key: vec![0],
            batch_bytes,
            added_bytes: 0,
            has_mirrored_changes: false,
            mirror_error: None,
        }
    }

    pub(in crate::store) fn target(&self) -> &Index {
        &self.target
    }

    pub(in crate::store) fn has_mirrored_changes(&self) -> bool {
        self.has_mirrored_changes
    }

    /// Copies the next batch of rows from `source`, whose last commit must have been synced.
    pub(in crate::store) fn copy_batch(&mut self, source: &Index) -> Result<CopyStatus> {
        self.mirror_error.clone().map_or(Ok(()), Err)?;
        let mut rows = RowBuffer::default();
        let status = self.read_batch(&source.tree_version(), &mut rows)?;
        let entries = Vec::from_iter(rows.changes().map(BatchEntry::from));
        let mut changes = SortedChanges::default();
        for entries in entries.chunk_by(|left, right| left.key[0] == right.key[0]) {
            changes[Keyspace::of(entries[0].key).index()] = entries;
        }
        self.commit_to_target(&changes, &source.manifest)?;
        if status == CopyStatus::Complete && self.target.format() != source.format() {
            self.target.set_format(source.format())?;
        }
        Ok(status)
    }

    /// Adds the live rows from `next_key` on to `rows` until the batch is full, and advances
    /// `next_key`.
    fn read_batch(&mut self, source: &TreeVersion, rows: &mut RowBuffer) -> Result<CopyStatus> {
        let max_bytes = self.batch_bytes + std::mem::take(&mut self.added_bytes);
        let mut skipped_bytes = 0;
        for tree in &source.trees[Keyspace::of(&self.next_key).index()..] {
            let first_shard = tree.manifest.fences.find_partition(&self.next_key);
            for runs in &tree.manifest.shards[first_shard..] {
                let seek = Seek::AtOrAfter(&self.next_key);
                let mut stored_rows = MergeIterator::new(&tree.blocks, runs, seek)?;
                while let Some((row, _)) = stored_rows.current() {
                    if rows.memory_bytes() + skipped_bytes >= max_bytes {
                        self.next_key = row.key.to_vec();
                        return Ok(CopyStatus::Partial);
                    }
                    self.target.data_file.yield_for_row(rows.len());
                    match row.kind {
                        RowKind::Blob => {
                            tree.blobs.get_required(row.key, |value| rows.push(row.key, value))?;
                        }
                        RowKind::Inline if source.dedup_retention.is_live(row.key, row.value) => {
                            rows.push(row.key, row.value);
                        }
                        RowKind::Inline | RowKind::Tombstone => skipped_bytes += SKIPPED_ROW_BYTES,
                    }
                    stored_rows.advance(&tree.blocks)?;
                }
            }
        }
        Ok(CopyStatus::Complete)
    }

    /// Applies those of a checkpoint's `changes` whose keys have been copied. A failure does not
    /// affect the source, so it is returned by the next [`copy_batch`](Self::copy_batch).
    pub(super) fn mirror_changes(&mut self, changes: &SortedChanges<'_>, source: &Manifest) {
        let copied = changes.map(|entries| {
            let count = entries.partition_point(|entry| *entry.key < *self.next_key);
            for BatchEntry { key, value, .. } in &entries[count..] {
                self.added_bytes +=
                    value.map_or(SKIPPED_ROW_BYTES, |value| RowBuffer::row_bytes(key, value));
            }
            &entries[..count]
        });
        if self.mirror_error.is_none() && copied.iter().any(|entries| !entries.is_empty()) {
            self.has_mirrored_changes = true;
            self.mirror_error = self.commit_to_target(&copied, source).err();
        }
    }

    fn commit_to_target(&mut self, changes: &SortedChanges<'_>, source: &Manifest) -> Result<()> {
        self.target.manifest.recovery_point = source.recovery_point;
        self.target.manifest.dedup_retention = source.dedup_retention.clone();
        self.target.commit(changes, None)?;
        self.target.sync_commit().map(drop)
    }

    /// Returns the target, which must be complete, as the successor of `source`.
    pub(in crate::store) fn finish(self, source: &Index) -> Result<Index> {
        let mut target = self.target;
        target.checkpoint_count = source.checkpoint_count;
        target.merge_count = source.merge_count;
        target.replace_tree_version((*source.waker).clone())?;
        Ok(target)
    }
}
