//! The immutable state of all LSM trees after one commit of the data file.

use std::sync::{Arc, OnceLock};

use super::dedup_retention::DedupRetention;
use super::manifest::Manifest;
use super::tree::{CompactionWaker, LsmTree};
use crate::error::Result;
use crate::journal::RecoveryPoint;
use crate::store::data_file::Snapshot;
use crate::store::key::Keyspace;

pub(in crate::store) struct TreeVersion {
    pub(in crate::store) recovery_point: RecoveryPoint,
    pub(in crate::store) dedup_retention: DedupRetention,
    /// By keyspace.
    pub(in crate::store) trees: Vec<LsmTree>,
    /// This and `merge_count` count from when the store was opened.
    pub(in crate::store) checkpoint_count: u64,
    pub(in crate::store) merge_count: u64,
    pub(in crate::store) file_bytes: u64,
    /// Set once a wait for its readers has timed out, after it was replaced.
    pub(super) has_slow_reader: OnceLock<()>,
}

impl TreeVersion {
    pub(super) fn open(
        snapshot: &Snapshot,
        manifest: &Manifest,
        waker: &Arc<CompactionWaker>,
    ) -> Result<Self> {
        let open_tree = |keyspace: Keyspace| {
            LsmTree::open(
                snapshot,
                keyspace,
                manifest.keyspaces[keyspace.index()].clone(),
                Arc::downgrade(waker),
            )
        };
        Ok(Self {
            recovery_point: manifest.recovery_point,
            dedup_retention: manifest.dedup_retention.clone(),
            trees: Keyspace::all().map(open_tree).collect::<Result<_>>()?,
            checkpoint_count: 0,
            merge_count: 0,
            file_bytes: snapshot.file_bytes(),
            has_slow_reader: OnceLock::new(),
        })
    }

    /// Calls `read` with the value of `key`, unless it is absent or an expired deduplication
    /// record.
    #[inline]
    pub(in crate::store) fn get<T>(
        &self,
        hash: u64,
        key: &[u8],
        read: impl FnOnce(&[u8]) -> T,
    ) -> Result<Option<T>> {
        let read = |value: &[u8]| self.dedup_retention.is_live(key, value).then(|| read(value));
        Ok(self.trees[Keyspace::of(key).index()].get(hash, key, read)?.flatten())
    }
}
