//! The writable index: checkpoints and compactions, and the [`TreeVersion`] that each produces.

use std::path::Path;
use std::sync::Arc;

use crossbeam_channel::Sender;

use super::change_batch::{BatchEntry, ChangeBatch};
use super::compaction::CompactionParams;
use super::dedup_retention::decode_record_time;
use super::index_copy::IndexCopy;
use super::log_changes::LogChanges;
use super::manifest::Manifest;
use super::picker::{MergePolicy, TargetSizes};
use super::reclaim::{Reclaimer, Urgency};
use super::tree::CompactionWaker;
use super::tree_version::TreeVersion;
use crate::env::{Driver, Env, File};
use crate::error::{Error, Result};
use crate::journal::{Identity, Journal, RecoveryPoint};
use crate::keyspaces::QUEUE_LOG;
use crate::message::Timestamp;
use crate::store::StoreOptions;
use crate::store::data_file::DataFile;
use crate::store::key::Keyspace;
use crate::store::memtable::Change;
use crate::store::throttle::CheckpointThrottle;

/// The changes to each keyspace, sorted by key.
pub(super) type SortedChanges<'a> = [&'a [BatchEntry<'a>]; Keyspace::COUNT];

/// What a read does when a page of a table is unreadable.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::store) enum OnCorruption {
    Fail,
    /// The rows under the page read as absent.
    Skip,
}

pub(in crate::store) struct Index {
    pub(super) data_file: DataFile,
    pub(super) target_sizes: TargetSizes,
    /// As of the last commit, which may not be durable yet.
    pub(super) manifest: Manifest,
    /// Empty. They are kept to reuse their allocations.
    spare_batches: [ChangeBatch<'static>; Keyspace::COUNT],
    pub(super) checkpoint_count: u64,
    pub(super) merge_count: u64,
    /// The last state known to be durable.
    tree_version: Arc<TreeVersion>,
    /// The only strong reference to the waker of `tree_version`.
    pub(super) waker: Arc<CompactionWaker>,
    reclaimer: Reclaimer,
    /// The copy that a rewrite is making. Each checkpoint is also applied to it.
    pub(in crate::store) copy: Option<Box<IndexCopy>>,
}

impl Index {
    pub(in crate::store) fn create(
        file: Box<dyn File>,
        path: &Path,
        (identity, format): (Identity, u32),
        options: StoreOptions,
    ) -> Result<Self> {
        let data_file =
            DataFile::create(file, path, (identity, format), options.cache_bytes as usize)?;
        let mut index = Self::new(data_file, options, Manifest::default())?;
        index.install_manifest(Manifest::default())?;
        Ok(index)
    }

    /// Does not modify the file until [`make_writable`](Self::make_writable) is called.
    pub(in crate::store) fn open(
        file: Box<dyn File>,
        path: &Path,
        options: StoreOptions,
        on_corruption: OnCorruption,
    ) -> Result<Self> {
        let mut data_file = DataFile::open(file, path, options.cache_bytes as usize)?;
        let manifest = Manifest::read(&data_file.snapshot()?, path)?;
        if on_corruption == OnCorruption::Skip {
            data_file.skip_corrupt_pages()?;
        }
        Self::new(data_file, options, manifest)
    }

    fn new(data_file: DataFile, options: StoreOptions, manifest: Manifest) -> Result<Self> {
        let waker = Arc::default();
        let tree_version = TreeVersion::open(&data_file.snapshot()?, &manifest, &waker)?;
        Ok(Self {
            data_file,
            target_sizes: TargetSizes::new(options.checkpoint_bytes),
            manifest,
            spare_batches: Default::default(),
            checkpoint_count: 0,
            merge_count: 0,
            tree_version: Arc::new(tree_version),
            waker,
            reclaimer: Reclaimer::default(),
            copy: None,
        })
    }

    pub(in crate::store) fn recovery_point(&self) -> RecoveryPoint {
        self.manifest.recovery_point
    }

    /// The last state known to be durable.
    pub(in crate::store) fn tree_version(&self) -> Arc<TreeVersion> {
        self.tree_version.clone()
    }

    pub(in crate::store) fn set_merge_policy(&mut self, policy: MergePolicy) {
        self.target_sizes.policy = policy;
    }

    /// From now on, scans can make a compaction due, and then send to `sender`.
    pub(in crate::store) fn enable_read_compaction(&self, sender: Sender<()>) {
        let _ = self.waker.set(sender);
    }

    /// Returns `true` if a shard has enough tombstones, expired records or scans to compact.
    pub(in crate::store) fn needs_compaction(&self) -> bool {
        let TreeVersion { trees, dedup_retention, .. } = &*self.tree_version;
        trees.iter().any(|tree| tree.needs_compaction(self.target_sizes, dedup_retention.floor()))
    }

    /// Commits `changes`, whose keys are unique and which end at `recovery_point`, and expires the
    /// deduplication records up to `cutoff`. `log_changes` has their deletions from the queue log.
    /// The last commit must have been synced.
    pub(in crate::store) fn checkpoint<'a>(
        &mut self,
        changes: impl Iterator<Item = Change<'a>>,
        mut log_changes: LogChanges,
        recovery_point: RecoveryPoint,
        cutoff: Option<Timestamp>,
    ) -> Result<()> {
        let mut batches: [ChangeBatch<'_>; Keyspace::COUNT] =
            std::mem::take(&mut self.spare_batches);
        // One pass fills both the batches and the histogram of record times.
        let record_times = changes.enumerate().filter_map(|(index, change)| {
            self.data_file.yield_for_row(index);
            let keyspace = Keyspace::of(change.key);
            let change = if keyspace.is_clustered() { log_changes.split(change) } else { change };
            batches[keyspace.index()].push(change);
            change.value.filter(|_| keyspace.expires_at_floor()).map(decode_record_time)
        });
        self.manifest.dedup_retention.add_times(record_times);
        for change in log_changes.net_changes() {
            batches[QUEUE_LOG.index()].push(change);
        }
        self.manifest.recovery_point = recovery_point;
        self.checkpoint_count += 1;
        let changes = batches.each_mut().map(ChangeBatch::sort);
        self.commit(&changes, cutoff)?;
        if let Some(copy) = &mut self.copy {
            copy.mirror_changes(&changes, &self.manifest);
        }
        self.spare_batches = batches.map(ChangeBatch::recycle);
        Ok(())
    }

    /// Like a [`checkpoint`](Self::checkpoint) with no changes.
    pub(in crate::store) fn compact(&mut self, cutoff: Option<Timestamp>) -> Result<()> {
        self.commit(&Default::default(), cutoff)
    }

    pub(super) fn commit(
        &mut self,
        changes: &SortedChanges<'_>,
        cutoff: Option<Timestamp>,
    ) -> Result<()> {
        if let Some(cutoff) = cutoff {
            self.manifest.dedup_retention.expire_until(cutoff);
        }
        let params = CompactionParams {
            hash_seed: self.identity().salt,
            target_sizes: self.target_sizes,
            floor: self.manifest.dedup_retention.floor(),
        };
        self.data_file.commit(|txn| {
            for (index, (batch, tree)) in changes.iter().zip(&self.tree_version.trees).enumerate() {
                if batch.is_empty() && !tree.needs_compaction(params.target_sizes, params.floor) {
                    continue;
                }
                let result = tree.compact(txn, params, batch)?;
                self.manifest.keyspaces[index] = Arc::new(result.manifest);
                self.manifest.blob_bytes =
                    self.manifest.blob_bytes.saturating_add_signed(result.blob_bytes_change);
                self.merge_count += result.merge_count;
            }
            self.manifest.write(txn)
        })
    }

    /// Makes the last commit durable. Returns its tree version, unless an earlier call has.
    pub(in crate::store) fn sync_commit(&mut self) -> Result<Option<Arc<TreeVersion>>> {
        if !self.data_file.sync_commit()? {
            return Ok(None);
        }
        self.replace_tree_version(CompactionWaker::clone(&self.waker))?;
        Ok(Some(self.tree_version()))
    }

    /// Makes the last commit, which must be durable, the current tree version.
    pub(super) fn replace_tree_version(&mut self, waker: CompactionWaker) -> Result<()> {
        self.reclaimer.record_replaced_version(&self.tree_version);
        self.waker = Arc::new(waker);
        self.tree_version = Arc::new(self.open_tree_version()?);
        Ok(())
    }

    /// Returns `true` if anything but `self` holds one of its tree versions.
    pub(in crate::store) fn has_readers(&self) -> bool {
        Arc::strong_count(&self.tree_version) > 1 || self.reclaimer.has_older_readers()
    }

    /// Opens the last commit as a tree version that is not shared with readers.
    pub(in crate::store) fn open_tree_version(&self) -> Result<TreeVersion> {
        let Self { data_file, manifest, checkpoint_count, merge_count, .. } = self;
        let version = TreeVersion::open(&data_file.snapshot()?, manifest, &self.waker)?;
        Ok(TreeVersion {
            checkpoint_count: *checkpoint_count,
            merge_count: *merge_count,
            ..version
        })
    }

    /// Durably replaces the manifest of a new index.
    pub(in crate::store) fn install_manifest(&mut self, manifest: Manifest) -> Result<()> {
        self.data_file.commit(|txn| manifest.write(txn))?;
        self.manifest = manifest;
        self.sync_commit().map(drop)
    }

    /// See [`Reclaimer::wait_for_older_readers`].
    pub(in crate::store) fn wait_for_older_readers(&self, driver: Driver) -> bool {
        self.reclaimer.wait_for_older_readers(driver)
    }

    /// See [`Reclaimer::release_free_pages`].
    pub(in crate::store) fn release_free_pages(
        &mut self,
        env: &Env,
        urgency: Urgency,
    ) -> Result<()> {
        let row_count = self.tree_version.trees.iter().map(|tree| tree.stats().row_count).sum();
        self.reclaimer.release_free_pages(&self.data_file, row_count, env, urgency)
    }

    /// See [`DataFile::check_integrity`].
    pub(in crate::store) fn check_integrity(self) -> Result<()> {
        drop(self.tree_version);
        self.data_file.check_integrity()
    }
}

/// Each of these calls the [`DataFile`] method of the same name.
impl Index {
    pub(in crate::store) fn make_writable(&mut self) -> Result<()> {
        self.data_file.make_writable()
    }

    pub(in crate::store) fn fail_journal_on_error(&self, journal: &Arc<Journal>) {
        self.data_file.fail_journal_on_error(journal);
    }

    pub(in crate::store) fn set_throttle(&self, throttle: &Arc<CheckpointThrottle>) {
        self.data_file.set_throttle(throttle);
    }

    pub(in crate::store) fn allocated_bytes(&self) -> Result<u64> {
        self.data_file.allocated_bytes()
    }

    pub(in crate::store) fn identity(&self) -> Identity {
        self.data_file.identity()
    }

    pub(in crate::store) fn format(&self) -> u32 {
        self.data_file.format()
    }

    pub(in crate::store) fn set_format(&mut self, format: u32) -> Result<()> {
        self.data_file.set_format(format)
    }

    pub(in crate::store) fn check_superblock(&self) -> Result<()> {
        self.data_file.check_superblock()
    }

    pub(in crate::store) fn take_corruption(&self) -> Option<Error> {
        self.data_file.take_corruption()
    }

    pub(in crate::store) fn close(self) -> Result<()> {
        self.data_file.close()
    }

    pub(in crate::store) fn stop_writes(&self) {
        self.data_file.stop_writes();
    }
}
