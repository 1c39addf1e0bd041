//! Restoring a replica to a point in time: as a new epoch, as a separate copy, or as a rehearsal.

use onceward::replica::{Replica, RestorePoint};
use onceward::{Builder, Result, Verified};

use crate::history::History;
use crate::keys::{LogKey, SnapshotKey};
use crate::log_reader::{LogEnd, LogReader};
use crate::marker::Marker;
use crate::options::Progress;
use crate::{Error, Replication};

/// The result of a restore.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Restored {
    /// The number of the last restored commit.
    pub commit: u64,
    /// The epoch that the restore began, unless it made a copy.
    pub epoch: Option<u64>,
}

fn check_is_empty(history: &History, replica: &Replica) -> Result<()> {
    let is_unfinished_restore = Marker::read(replica)?
        .is_some_and(|it| it.store_id == history.store_id && it.epoch.is_none());
    (replica.last_commit() == 0 || is_unfinished_restore)
        .ok_or_else(|| Error::DirectoryNotEmpty(replica.dir().to_owned()).into())
}

impl Replication {
    /// Restores `point` into the empty directory of `target`, and makes that the replica's current
    /// history. Every inbox and destination is paused. The later commits stay in the replica, and
    /// can be restored, until the retention ends.
    ///
    /// Stop the standbys and then the primary first. Otherwise it fails with
    /// [`Error::PrimaryRunning`], and the history stays as it was.
    pub fn restore(&self, target: &Builder, point: RestorePoint) -> Result<Restored> {
        let history = History::open_existing(&self.connect()?)?;
        history.bucket.check_conditional_writes()?;
        let mut replica = target.open_replica()?;
        check_is_empty(&history, &replica)?;
        // First, so that no commit is acknowledged after the download has ended.
        let seal = self.end_last_epoch(&history, &replica)?;
        let commit = self.download(&history, &mut replica, point)?;
        if point == RestorePoint::Latest && commit < seal.first_commit - 1 {
            return Err(Error::MissingObject(format!("the log after commit {commit}")).into());
        }
        let epoch = self.make_root_epoch(&replica, seal.epoch + 1);
        if !history.claim_root_epoch(&mut replica, &epoch, &self.monitor)? {
            return Err(Error::PrimaryRunning { epoch: epoch.number }.into());
        }
        Marker { store_id: history.store_id, epoch: Some(epoch.id()), claim_id: epoch.claim_id }
            .write(&mut replica)?;
        replica.close_store()?;
        // So that the next primary, on any machine, need not wait for a lease.
        history.seal(LogKey::after_commit(epoch.number, epoch.base_commit))?;
        Ok(Restored { commit, epoch: Some(epoch.number) })
    }

    /// Restores `point` into the empty directory of `target`, as a store that is not replicated.
    /// Every inbox and destination is paused. It only reads the replica, so the primary may be running.
    pub fn restore_copy(&self, target: &Builder, point: RestorePoint) -> Result<Restored> {
        let history = History::open_existing(&self.connect()?)?;
        let mut replica = target.open_replica()?;
        check_is_empty(&history, &replica)?;
        let commit = self.download(&history, &mut replica, point)?;
        replica.close_store()?;
        replica.write_marker(None)?;
        Ok(Restored { commit, epoch: None })
    }

    /// Proves that `point` can be restored: [restores a copy](Self::restore_copy) into the directory
    /// of `target`, and [verifies](Builder::verify) it.
    pub fn rehearse(&self, target: Builder, point: RestorePoint) -> Result<(Restored, Verified)> {
        let restored = self.restore_copy(&target, point)?;
        self.monitor.report(Progress::Verifying)?;
        Ok((restored, target.verify()?))
    }

    /// Fills `replica` up to `point`, pauses it, and returns its last restored commit. Its marker
    /// keeps an engine from taking it for a finished store.
    fn download(
        &self,
        history: &History,
        replica: &mut Replica,
        point: RestorePoint,
    ) -> Result<u64> {
        let snapshots = history.list_snapshots()?;
        let candidates = snapshots.iter().rev().filter(|it| point.includes(it.commit, it.time));
        let Some((key, epoch)) = history.find_snapshot(candidates)? else {
            let SnapshotKey { commit, time, .. } = history.require_snapshot(&snapshots)?.0;
            let problem = format!("the retained history starts with commit {commit}, at {time}");
            return Err(Error::PointUnavailable(problem).into());
        };
        history.download_snapshot(
            key,
            replica,
            Marker::detached(history.store_id),
            &self.monitor,
        )?;
        self.replay_log(history, LogReader::seek(history, epoch, key.commit)?, replica, point)?;

        let commit = replica.last_commit();
        if matches!(point, RestorePoint::Commit(expected) if commit < expected) {
            return Err(
                Error::PointUnavailable(format!("the history ends with commit {commit}")).into()
            );
        }
        replica.pause_all()?;
        Ok(commit)
    }

    fn replay_log(
        &self,
        history: &History,
        mut reader: LogReader,
        replica: &mut Replica,
        point: RestorePoint,
    ) -> Result<()> {
        let is_reached = |replica: &Replica| point == RestorePoint::Commit(replica.last_commit());
        // Nothing after a known commit is read, so that a restore can stop short of damage.
        while !is_reached(replica) {
            let apply = |batch: &_| Ok(replica.apply_batch(batch, point)? && !is_reached(replica));
            let next = match reader.read_available(&self.monitor, apply)? {
                LogEnd::Open | LogEnd::Stopped => None,
                LogEnd::Gap => return Err(reader.make_gap_error()),
                LogEnd::Sealed => history.read_next_epoch(&reader.epoch)?,
            };
            match next {
                Some(next) if !next.is_root && next.base_commit == reader.last_commit() => {
                    reader = LogReader::new(history, next);
                }
                Some(next) if !next.is_root => return Err(reader.make_gap_error()),
                Some(next) if point.includes(next.base_commit, next.started_at) => {
                    let object = format!("the first snapshot of epoch {}", next.number);
                    return Err(Error::MissingObject(object).into());
                }
                _ => break,
            }
        }
        Ok(())
    }

    /// Seals the last epoch once its lease has ended, and returns the key of the seal.
    fn end_last_epoch(&self, history: &History, replica: &Replica) -> Result<LogKey> {
        let epoch = history.read_last_epoch()?;
        let mut reader = LogReader::seek_end(history, epoch)?;
        let is_sealed = |reader: &mut LogReader| -> Result<bool> {
            Ok(reader.read_available(&Default::default(), |_| Ok(true))? == LogEnd::Sealed)
        };
        if !is_sealed(&mut reader)? {
            self.monitor.report(Progress::Following {
                epoch: epoch.number,
                commit: reader.last_commit(),
            })?;
            replica.sleep(epoch.lease);
            // This does nothing if the primary has written meanwhile.
            history.seal(reader.next_key)?;
            is_sealed(&mut reader)?.ok_or(Error::PrimaryRunning { epoch: epoch.number })?;
        }
        Ok(reader.next_key)
    }
}
