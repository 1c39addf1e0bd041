//! Recovering and verifying a closed store without modifying its files.

use std::path::Path;
use std::sync::Arc;

use crate::env::{Access, Env, LockGuard};
use crate::error::{Error, Result};
use crate::keyspaces::DEDUP;
use crate::store::StoreOptions;
use crate::store::lsm::OnCorruption;
use crate::store::open::{self, Recovered};
use crate::store::txn::{Row, Txn};

/// A closed store, recovered in memory only.
pub(crate) struct ReadOnlyStore {
    pub(super) recovered: Recovered,
    _directory_lock: LockGuard,
}

impl ReadOnlyStore {
    pub(crate) fn open(env: &Env, path: &Path, options: StoreOptions) -> Result<Self> {
        Self::open_with(env, path, options, OnCorruption::Fail)
    }

    pub(super) fn open_with(
        env: &Env,
        path: &Path,
        options: StoreOptions,
        on_corruption: OnCorruption,
    ) -> Result<Self> {
        let (directory, _directory_lock) = open::open_existing(env, path)?;
        let recovered =
            open::recover_store(&directory, Access::Read, options, on_corruption, None)?;
        Ok(Self { recovered, _directory_lock })
    }

    /// Verifies the journal, the runs and redb's structure. `verify_rows` verifies the contents: it
    /// is called with a snapshot and the counts of commits, replayed commits and deduplication
    /// records.
    pub(crate) fn verify<T>(
        self,
        verify_rows: impl FnOnce(&Txn, u64, u64, u64) -> Result<T>,
    ) -> Result<T> {
        let Recovered { index, super_version, seqno, replay, index_lock: _index_lock } =
            self.recovered;
        replay?;
        let row_counts =
            super_version.tree_version.trees.iter().map(|tree| tree.verify(super_version.seed));
        let record_count = row_counts.collect::<Result<Vec<_>>>()?[DEDUP.index()];
        let replayed_count = seqno.0 - super_version.tree_version.recovery_point.seqno.0;
        let snapshot = Txn::read_only(Arc::new(super_version), seqno);
        verify_queue_log(&snapshot)?;
        let result = verify_rows(&snapshot, seqno.0, replayed_count, record_count)?;
        drop(snapshot);
        index.check_integrity()?;
        Ok(result)
    }
}

/// Checks that each log row has its locator. A scan of the locators checks the converse.
fn verify_queue_log(snapshot: &Txn) -> Result<()> {
    snapshot.scan_checkpointed_log().try_for_each(|row| {
        let Row { key, value } = row?;
        (snapshot.read(&key, |found| found == value)? == Some(true))
            .ok_or_else(|| Error::malformed_row(&key, value.len(), "a locator of its log row"))
    })
}
