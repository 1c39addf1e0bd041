//! The state of a replica, as anyone who can read its bucket sees it.

use std::time::Duration;

use onceward::{Result, Timestamp};

use crate::Replication;
use crate::format::SnapshotManifest;
use crate::history::History;
use crate::log_reader::{LogEnd, LogReader};

/// The result of [`Replication::read_status`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ReplicaStatus {
    /// The number of the last epoch.
    pub epoch: u64,
    /// When that epoch began.
    pub epoch_started_at: Timestamp,
    /// Its primary's lease. A running primary writes about three times in each.
    pub lease: Duration,
    /// Whether that epoch has ended, so that there is no primary.
    pub is_released: bool,
    /// The number of the last replicated commit.
    pub last_commit: u64,
    /// When its primary last wrote, by the server's clock.
    pub last_write_at: Option<Timestamp>,
    /// The snapshots, oldest first. The first is the earliest point that can be restored.
    pub snapshots: Vec<SnapshotStatus>,
}

/// A snapshot in a replica.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct SnapshotStatus {
    /// The epoch in which it was taken.
    pub epoch: u64,
    /// The number of its last commit.
    pub commit: u64,
    /// When it was taken.
    pub time: Timestamp,
    /// Its size.
    pub size_bytes: u64,
}

impl Replication {
    /// Reads the state of the replica, and changes nothing. For a running primary's lag, see
    /// [`Engine::replication_status`](onceward::Engine::replication_status).
    pub fn read_status(&self) -> Result<ReplicaStatus> {
        let history = History::open_existing(&self.connect()?)?;
        let epoch = history.read_last_epoch()?;
        let mut reader = LogReader::seek_end(&history, epoch)?;
        let end = reader.read_available(&Default::default(), |_| Ok(true))?;
        let mut snapshots = Vec::new();
        for key in history.list_snapshots()? {
            // Cleanup may have deleted it since the listing.
            if history.find_snapshot([&key])?.is_some()
                && let Some(manifest) = history.read::<SnapshotManifest>(key)?
            {
                let size_bytes = manifest.size_bytes.get();
                snapshots.push(SnapshotStatus {
                    epoch: key.epoch,
                    commit: key.commit,
                    time: key.time,
                    size_bytes,
                });
            }
        }
        Ok(ReplicaStatus {
            epoch: epoch.number,
            epoch_started_at: epoch.started_at,
            lease: epoch.lease,
            is_released: end == LogEnd::Sealed,
            last_commit: reader.last_commit(),
            last_write_at: reader.last_write_at,
            snapshots,
        })
    }
}
