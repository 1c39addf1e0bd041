//! Copying the provably valid data out of a corrupt store.
//!
//! The source is recovered in memory up to the first corruption in its journal, and its index is
//! read with corrupt pages skipped. The result is one state that the store really had, less some
//! key ranges.

use std::path::Path;
use std::sync::Arc;

use super::backup::write_copy;
use super::bulk_loader::BulkLoader;
use super::read_only::ReadOnlyStore;
use crate::env::Env;
use crate::error::{Error, Result};
use crate::journal::FORMAT_VERSION;
use crate::message::Timestamp;
use crate::store::key::{Direction, KeyRange, Keyspace};
use crate::store::lsm::{CorruptRange, DedupRetention, LsmTree, OnCorruption};
use crate::store::open::Recovered;
use crate::store::super_version::SuperVersion;
use crate::store::txn::Txn;
use crate::store::{SeqNo, StoreOptions};

/// A key range of one keyspace whose pages are unreadable.
pub(crate) struct LostRange {
    pub(crate) keyspace: Keyspace,
    /// The nearest readable key below the range, if there is one.
    pub(crate) after: Option<Vec<u8>>,
    /// The nearest readable key above the range, if there is one.
    pub(crate) before: Option<Vec<u8>>,
    pub(crate) cause: Error,
}

/// What a salvage recovered and lost, at the level of keys.
pub(crate) struct StoreSalvageResult {
    pub(crate) seqno: SeqNo,
    pub(crate) journal_corruption: Option<Error>,
    pub(crate) lost_ranges: Vec<LostRange>,
    pub(crate) floor: Timestamp,
}

impl ReadOnlyStore {
    /// Writes a new store with the readable deduplication records, and the rows that `rebuild`
    /// derives from the other readable rows.
    pub(crate) fn salvage(
        env: &Env,
        source_directory: &Path,
        output_directory: &Path,
        options: StoreOptions,
        rebuild: impl FnOnce(&Txn, &[LostRange], &mut BulkLoader<'_>) -> Result<()>,
    ) -> Result<StoreSalvageResult> {
        let source = Self::open_with(env, source_directory, options, OnCorruption::Skip)?;
        let Recovered { index, super_version, seqno, replay, .. } = &source.recovered;
        let journal_corruption = match replay {
            Err(error @ Error::NewerFormat { .. }) => return Err(error.clone()),
            replay => replay.as_ref().err().cloned(),
        };
        let (mut tree_version, mut lost_ranges) = (index.open_tree_version()?, Vec::new());
        // The floor is raised over lost records, so that their messages are never admitted twice.
        let mut floor = tree_version.dedup_retention.floor();
        for (keyspace, tree) in Keyspace::all().zip(&mut tree_version.trees) {
            let corrupt_ranges = tree.repair()?;
            let lost_times = corrupt_ranges.iter().filter_map(|range| range.newest_record_time);
            floor = lost_times.fold(floor, Ord::max);
            lost_ranges.extend(find_lost_ranges(keyspace, tree, corrupt_ranges)?);
        }
        // The corruption found so far is in `lost_ranges`.
        index.take_corruption();

        tree_version.dedup_retention = DedupRetention::with_floor(floor);
        let super_version =
            SuperVersion { tree_version: Arc::new(tree_version), ..super_version.clone() };
        let snapshot = Txn::read_only(Arc::new(super_version), *seqno);
        write_copy(env, output_directory, &snapshot, FORMAT_VERSION, options, |loader| {
            rebuild(&snapshot, &lost_ranges, loader)?;
            // A page that first failed after the repair would otherwise go unreported.
            index.take_corruption().map_or(Ok(()), Err)
        })?;
        Ok(StoreSalvageResult { seqno: *seqno, journal_corruption, lost_ranges, floor })
    }
}

/// Finds the readable key on each side of each corrupt range. Ranges with no readable row between
/// them become one lost range.
fn find_lost_ranges(
    keyspace: Keyspace,
    tree: &LsmTree,
    corrupt_ranges: Vec<CorruptRange>,
) -> Result<Vec<LostRange>> {
    let find_first_key = |range: KeyRange, direction| {
        let mut first_key = None;
        let scanned = tree.scan(&range, direction, |key, _| {
            first_key = Some(key.to_vec());
            Ok(false)
        });
        scanned.map(|()| first_key)
    };
    let (mut lost_ranges, mut covered_end) = (Vec::new(), Vec::new());
    for CorruptRange { range, cause, .. } in corrupt_ranges {
        if range.end <= covered_end {
            continue;
        }
        let after =
            find_first_key(tree.key_range().ending_before(range.start), Direction::Reverse)?;
        let before = find_first_key(tree.key_range().starting_at(range.end), Direction::Forward)?;
        covered_end = before.clone().unwrap_or(tree.key_range().end);
        lost_ranges.push(LostRange { keyspace, after, before, cause });
    }
    Ok(lost_ranges)
}
