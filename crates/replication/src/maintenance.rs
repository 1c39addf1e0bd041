//! A primary's snapshots, and the cleanup of what they replace.
//!
//! The *base* is the newest snapshot that is older than the retention. Cleanup deletes only what
//! precedes a base, and a base only moves forward. So it is safe for a fenced primary, however late.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use onceward::replica::{Maintainer, SnapshotSource};
use onceward::{Result, Timestamp};

use crate::bucket::Listed;
use crate::history::{Epoch, History};
use crate::keys::{self, LogKey, PartKey, SnapshotKey};

/// A request takes about as long as replaying this many bytes, with many requests in flight.
const REQUEST_COST_BYTES: u64 = 16 << 10;
/// A log that costs less to replay is not worth a snapshot, however small the store.
const MIN_REPLAY_COST: u64 = 64 << 20;
/// After a snapshot, the next waits this many times as long as that one took.
const SNAPSHOT_PAUSE_FACTOR: u32 = 20;
const MAX_CHECK_INTERVAL: Duration = Duration::from_mins(1);
const MAX_CLEANUP_INTERVAL: Duration = Duration::from_hours(1);

/// Returns what a log object of `size_bytes` adds to a restore, in bytes.
pub(crate) fn estimate_replay_cost(size_bytes: u64) -> u64 {
    size_bytes + REQUEST_COST_BYTES
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct RetentionOptions {
    pub(crate) retention: Duration,
    pub(crate) snapshot_interval: Duration,
}

/// What an epoch's writer and its maintainer tell each other.
#[derive(Default)]
pub(crate) struct SharedState {
    /// The cost of replaying the log since the last snapshot.
    pub(crate) replay_cost: AtomicU64,
    /// Whether the last check could not confirm that the replica exists.
    pub(crate) is_replica_missing: AtomicBool,
}

pub(crate) struct EpochMaintainer {
    history: History,
    epoch: Epoch,
    options: RetentionOptions,
    shared: Arc<SharedState>,
    /// The time and the size of the newest snapshot. `None` before the first cleanup.
    last_snapshot: Option<(Timestamp, u64)>,
    /// Why the last snapshot failed, if it did.
    snapshot_error: Option<onceward::Error>,
    /// By the monotonic clock.
    next_snapshot_at: Duration,
    next_cleanup_at: Duration,
}

impl Maintainer for EpochMaintainer {
    fn run(&mut self, source: &SnapshotSource) -> Result<()> {
        self.check_is_present()?;
        // A bucket that forbids deletions must still get its snapshots.
        let cleanup_result =
            if source.elapsed() >= self.next_cleanup_at { self.clean_up(source) } else { Ok(()) };
        if self.is_snapshot_due(source) {
            self.snapshot_error = self.take_snapshot(source).err();
        }
        self.snapshot_error.clone().map_or(cleanup_result, Err)
    }

    fn interval(&self) -> Duration {
        MAX_CHECK_INTERVAL.min(self.options.snapshot_interval / 4).min(self.get_cleanup_interval())
    }
}

impl EpochMaintainer {
    pub(crate) fn new(
        history: History,
        epoch: Epoch,
        options: RetentionOptions,
        shared: Arc<SharedState>,
    ) -> Self {
        let (next_snapshot_at, next_cleanup_at) = Default::default();
        Self {
            history,
            epoch,
            options,
            shared,
            snapshot_error: None,
            last_snapshot: None,
            next_snapshot_at,
            next_cleanup_at,
        }
    }

    fn check_is_present(&self) -> Result<()> {
        let presence = self.history.check_is_present();
        self.shared.is_replica_missing.store(presence.is_err(), Ordering::Relaxed);
        presence
    }

    fn get_cleanup_interval(&self) -> Duration {
        MAX_CLEANUP_INTERVAL.min(self.options.retention / 4)
    }

    fn is_snapshot_due(&self, source: &SnapshotSource) -> bool {
        let Some((time, size_bytes)) = self.last_snapshot else { return false };
        let cost = self.shared.replay_cost.load(Ordering::Relaxed);
        let is_old = source.now().since(time) >= self.options.snapshot_interval;
        source.elapsed() >= self.next_snapshot_at
            && (cost >= size_bytes.max(MIN_REPLAY_COST) || is_old && cost > 0)
    }

    fn take_snapshot(&mut self, source: &SnapshotSource) -> Result<()> {
        let (started_at, cost) =
            (source.elapsed(), self.shared.replay_cost.load(Ordering::Relaxed));
        let snapshot = source.create_snapshot();
        // Also after a failed upload, so that an outage does not cause one copy after another.
        self.next_snapshot_at =
            source.elapsed() + (source.elapsed() - started_at) * SNAPSHOT_PAUSE_FACTOR;
        let snapshot = snapshot?;
        // An upload can take much longer than the interval between two checks.
        self.history.upload_snapshot(&self.epoch, &snapshot, |_| {
            source.check_running().and_then(|()| self.check_is_present())
        })?;
        self.last_snapshot = Some((snapshot.time(), snapshot.size_bytes()));
        self.shared.replay_cost.fetch_sub(cost, Ordering::Relaxed);
        Ok(())
    }

    fn clean_up(&mut self, source: &SnapshotSource) -> Result<()> {
        let (history, options) = (&self.history, self.options);
        let snapshots = history.list_snapshots()?;
        let log = history.bucket.list::<LogKey>(keys::LOG, None)?;
        if self.last_snapshot.is_none() {
            self.last_snapshot = Some(self.load_last_snapshot(&snapshots, &log)?);
        }
        let is_expired = |key: &&SnapshotKey| source.now().since(key.time) >= options.retention;
        let base = history.find_snapshot(snapshots.iter().rev().filter(is_expired))?.map(|it| it.0);
        source.check_running()?;

        // Manifests first, so that every snapshot that remains can be restored.
        if let Some(base) = base {
            history.bucket.delete(snapshots.into_iter().filter(|&key| key < base).collect())?;
            let parts = history.bucket.list::<PartKey>(keys::PARTS, None)?;
            history
                .bucket
                .delete(parts.iter().map(|it| it.key).filter(|it| it.snapshot < base).collect())?;
        }
        history.bucket.delete(find_obsolete_log_objects(&log, base))?;
        history.bucket.delete_staging_files();
        self.next_cleanup_at = source.elapsed() + self.get_cleanup_interval();
        Ok(())
    }

    /// Returns the time and the size of the newest snapshot, and adds the cost of the log that
    /// earlier epochs have written since.
    fn load_last_snapshot(
        &self,
        snapshots: &[SnapshotKey],
        log: &[Listed<LogKey>],
    ) -> Result<(Timestamp, u64)> {
        // A replica that has lost its snapshots gets a new one at once.
        let Some((key, _)) = self.history.find_snapshot(snapshots.iter().rev())? else {
            self.shared.replay_cost.fetch_add(MIN_REPLAY_COST, Ordering::Relaxed);
            return Ok((self.epoch.started_at, 0));
        };
        let size_bytes = self.history.read_snapshot_size(key)?;
        let range =
            LogKey::after_commit(key.epoch, key.commit)..LogKey::after_commit(self.epoch.number, 0);
        let batches = log.array_windows().filter(|[object, next]| {
            range.contains(&object.key) && object.key.first_commit < next.key.first_commit
        });
        let cost = batches.map(|[object, _]| estimate_replay_cost(object.size_bytes)).sum();
        self.shared.replay_cost.fetch_add(cost, Ordering::Relaxed);
        Ok((key.time, size_bytes))
    }
}

/// Returns the empty batches, and those whose commits are all in `base`. The last object of each
/// epoch is never among them, because it fences that epoch's primary.
fn find_obsolete_log_objects(log: &[Listed<LogKey>], base: Option<SnapshotKey>) -> Vec<LogKey> {
    let is_obsolete = |key: LogKey, next: LogKey| {
        let is_in_base =
            |base: SnapshotKey| (key.epoch, next.first_commit - 1) <= (base.epoch, base.commit);
        key.epoch == next.epoch
            && (key.first_commit == next.first_commit || base.is_some_and(is_in_base))
    };
    let pairs = log.array_windows().filter(|[object, next]| is_obsolete(object.key, next.key));
    pairs.map(|[object, _]| object.key).collect()
}
