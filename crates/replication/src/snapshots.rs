//! Uploading, finding and downloading snapshots.

use std::ops::ControlFlow;
use std::sync::mpsc;
use std::thread;

use bytes::Bytes;
use onceward::Result;
use onceward::replica::{Replica, Snapshot};

use crate::Error;
use crate::format::SnapshotManifest;
use crate::history::{Epoch, History, make_missing_error};
use crate::keys::{self, EpochKey, Key, PartKey, SnapshotKey};
use crate::marker::Marker;
use crate::options::{Monitor, Progress};

/// The size of every part but the last. It is part of the format.
const PART_BYTES: u64 = 8 << 20;
const CONCURRENT_DOWNLOADS: usize = 8;

impl History {
    /// Uploads `snapshot` for `epoch`, and calls `on_progress` with the size of the parts so far.
    pub(crate) fn upload_snapshot(
        &self,
        epoch: &Epoch,
        snapshot: &Snapshot,
        mut on_progress: impl FnMut(u64) -> Result<()>,
    ) -> Result<SnapshotKey> {
        let (commit, time, size_bytes) =
            (snapshot.commit(), snapshot.time(), snapshot.size_bytes());
        let key = SnapshotKey { epoch: epoch.number, commit, time, claim_id: epoch.claim_id };
        let part_count = size_bytes.div_ceil(PART_BYTES);
        for index in 0..part_count {
            let offset = index * PART_BYTES;
            let mut part = vec![0; PART_BYTES.min(size_bytes - offset) as usize];
            snapshot.read_at(offset, &mut part)?;
            self.create_unique(PartKey { snapshot: key, index }, &(), part.into())?;
            on_progress(size_bytes.min(offset + PART_BYTES))?;
        }
        // A part that was written while a volume was unmounted is under its mount point. Cleanup
        // trusts a manifest, and would delete the history that this snapshot cannot replace.
        let parts = self.bucket.list::<PartKey>(keys::PARTS, None)?;
        let mut expected = (0..part_count).map(|index| PartKey { snapshot: key, index });
        if let Some(part) = expected.find(|it| parts.binary_search_by_key(it, |it| it.key).is_err())
        {
            return Err(make_missing_error(part));
        }
        self.create_unique(key, &SnapshotManifest { size_bytes: size_bytes.into() }, Bytes::new())?;
        Ok(key)
    }

    /// Lists the snapshots, oldest first, including those of claims that lost.
    pub(crate) fn list_snapshots(&self) -> Result<Vec<SnapshotKey>> {
        Ok(self.bucket.list(keys::SNAPSHOTS, None)?.iter().map(|it| it.key).collect())
    }

    /// Returns the first of `keys` whose claim won its epoch, and that epoch.
    pub(crate) fn find_snapshot<'a>(
        &self,
        keys: impl IntoIterator<Item = &'a SnapshotKey>,
    ) -> Result<Option<(SnapshotKey, Epoch)>> {
        for &key in keys {
            if let Some(epoch) =
                self.read_epoch(key.epoch)?.filter(|it| it.claim_id == key.claim_id)
            {
                return Ok(Some((key, epoch)));
            }
        }
        Ok(None)
    }

    /// Like [`find_snapshot`](Self::find_snapshot), for all of a replica's snapshots.
    pub(crate) fn require_snapshot<'a>(
        &self,
        keys: impl IntoIterator<Item = &'a SnapshotKey>,
    ) -> Result<(SnapshotKey, Epoch)> {
        self.find_snapshot(keys)?
            .ok_or_else(|| Error::MissingObject("every snapshot".to_owned()).into())
    }

    pub(crate) fn read_snapshot_size(&self, key: SnapshotKey) -> Result<u64> {
        let manifest =
            self.read::<SnapshotManifest>(key)?.ok_or_else(|| make_missing_error(key))?;
        Ok(manifest.size_bytes.get())
    }

    /// Replaces the store of `replica` with the snapshot `key`, and its marker with `marker`.
    pub(crate) fn download_snapshot(
        &self,
        key: SnapshotKey,
        replica: &mut Replica,
        marker: Marker,
        monitor: &Monitor,
    ) -> Result<()> {
        let (total_bytes, file) = (self.read_snapshot_size(key)?, replica.create_snapshot_file()?);
        let parts =
            (0..total_bytes.div_ceil(PART_BYTES)).map(|index| PartKey { snapshot: key, index });
        // A second thread writes, so that the downloads continue meanwhile.
        thread::scope(|scope| {
            let ((sender, receiver), file) = (mpsc::sync_channel::<(u64, Bytes)>(1), &file);
            let writer = scope.spawn(move || {
                receiver.iter().try_for_each(|(offset, bytes)| file.write_at(offset, &bytes))
            });
            let download_result =
                self.bucket.get_each(parts, CONCURRENT_DOWNLOADS, move |part, object| {
                    let object = object.ok_or_else(|| make_missing_error(part))?;
                    let (offset, bytes) =
                        (part.index * PART_BYTES, self.decode::<()>(part, &object)?.body);
                    let (size, expected) =
                        (bytes.len() as u64, PART_BYTES.min(total_bytes - offset));
                    if size != expected {
                        let problem = format!("it holds {size} bytes, expected {expected}");
                        return Err(Error::CorruptObject { key: part.format(), problem }.into());
                    }
                    monitor.report(Progress::DownloadingSnapshot {
                        done_bytes: offset + size,
                        total_bytes,
                    })?;
                    // The send fails only after a write has.
                    Ok(sender
                        .send((offset, bytes))
                        .map_or(ControlFlow::Break(()), ControlFlow::Continue))
                });
            writer.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
            download_result
        })?;
        replica.install_snapshot(file, &marker.encode())
    }

    /// Uploads the store of `replica`, and begins `epoch` with it. Returns `false` if another claimant
    /// has begun that epoch.
    pub(crate) fn claim_root_epoch(
        &self,
        replica: &mut Replica,
        epoch: &Epoch,
        monitor: &Monitor,
    ) -> Result<bool> {
        let snapshot = replica.create_snapshot()?;
        let total_bytes = snapshot.size_bytes();
        let result = self.upload_snapshot(epoch, &snapshot, |done_bytes| {
            monitor.report(Progress::UploadingSnapshot { done_bytes, total_bytes })
        });
        match result {
            // The winner's cleanup deletes the parts of other claimants.
            Err(error)
                if matches!(Error::find(&error), Some(Error::MissingObject(_)))
                    && self.bucket.exists(&EpochKey(epoch.number).format())? =>
            {
                Ok(false)
            }
            result => result.and_then(|_| self.claim_epoch(epoch)),
        }
    }
}
