//! Erasing deleted data from the store's files.

use std::time::Duration;

use super::Engine;
use super::indexes::purge_removed_rows;
use crate::error::Result;
use crate::store::{Compacted, CompactionProgress};

const DEFAULT_SNAPSHOT_TIMEOUT: Duration = Duration::from_secs(10);

impl Engine {
    /// Rewrites the store's files without blocking commits. When it returns `Ok`, no key or value
    /// that was removed or overwritten before the call is in any of them, even after a crash.
    /// Deduplication records hold message ids until they expire.
    ///
    /// The engine frees disk space automatically, so this call is needed only to erase data, or to
    /// free space at once. Its time is proportional to the live data.
    ///
    /// # Errors
    ///
    /// - [`SnapshotInUse`](crate::Error::SnapshotInUse) if a snapshot or a transaction still reads
    ///   the previous index 10 seconds after that was replaced.
    /// - [`Io`](crate::Error::Io) with the kind `StorageFull` if the volume has no space for a copy
    ///   of the live data.
    /// - [`Closed`](crate::Error::Closed) if the engine closes during the call.
    ///
    /// No error loses a commit, and the call can be repeated.
    pub fn compact(&self) -> Result<Compacted> {
        self.compact_with(DEFAULT_SNAPSHOT_TIMEOUT, |_| ())
    }

    /// Like [`compact`](Self::compact), but waits up to `snapshot_timeout` for snapshots, and calls
    /// `on_progress` on this thread. The callback may use the engine.
    pub fn compact_with(
        &self,
        snapshot_timeout: Duration,
        mut on_progress: impl FnMut(CompactionProgress),
    ) -> Result<Compacted> {
        self.services.runtime.check_open()?;
        purge_removed_rows(&self.services)?;
        self.services.store.compact(snapshot_timeout, &mut on_progress)
    }
}
