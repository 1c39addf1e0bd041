//! Bringing a directory up to date, waiting for the lease, and claiming the next epoch.
//!
//! A claimant seals the current epoch's log, and then creates the next epoch's record. Both are
//! conditional writes, so no clock decides who is the primary. The lease only decides when to try.

use std::sync::Arc;
use std::time::Duration;

use onceward::Result;
use onceward::replica::{Primary, Replica, Replicator, RestorePoint};

use crate::bucket::Bucket;
use crate::history::{Epoch, History};
use crate::keys::LogKey;
use crate::log_reader::{LogEnd, LogReader};
use crate::log_writer::EpochWriter;
use crate::maintenance::EpochMaintainer;
use crate::marker::{EpochId, Marker};
use crate::options::Progress;
use crate::{Error, Replication};

/// The longest delay between two polls of the log.
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(200);

fn make_foreign_error(history: &History, replica: &Replica) -> onceward::Error {
    let (dir, location) = (replica.dir().to_owned(), history.bucket.name().to_owned());
    Error::ForeignDirectory { dir, location }.into()
}

impl Replicator for Replication {
    fn acquire(self: Box<Self>, replica: &mut Replica) -> Result<Primary> {
        let bucket = self.connect()?;
        bucket.check_is_outside(replica.dir())?;
        bucket.check_conditional_writes()?;
        let history = match History::open(&bucket)? {
            Some(history) => history,
            None => match self.create_replica(&bucket, replica)? {
                Some(primary) => return Ok(primary),
                None => History::open_existing(&bucket)?,
            },
        };
        let marker = match Marker::read(replica)? {
            Some(marker) if marker.store_id == history.store_id => marker,
            _ if replica.last_commit() == 0 => Marker::detached(history.store_id),
            _ => return Err(make_foreign_error(&history, replica)),
        };
        Follower { options: &self, history, replica, marker, reader: None, last_renewal: None }
            .take_over()
    }
}

impl Replication {
    /// Returns the epoch `number` as `replica` would begin it, from a snapshot.
    pub(crate) fn make_root_epoch(&self, replica: &Replica, number: u64) -> Epoch {
        Epoch {
            number,
            claim_id: replica.generate_id(),
            base_commit: replica.last_commit(),
            inherited_commit: replica.last_commit(),
            lease: self.shipping.lease,
            started_at: replica.now(),
            is_root: true,
        }
    }

    /// Begins the first epoch. Returns `None` if another claimant has.
    fn create_replica(
        &self,
        bucket: &Arc<Bucket>,
        replica: &mut Replica,
    ) -> Result<Option<Primary>> {
        match Marker::read(replica)? {
            // The URL is probably wrong, and the real replica may have another primary.
            Some(Marker { epoch: Some(_), .. }) => {
                return Err(Error::NoReplica(bucket.name().to_owned()).into());
            }
            Some(Marker { claim_id: 0, .. }) => {
                return Err(Error::UnfinishedRestore(replica.dir().to_owned()).into());
            }
            _ => {}
        }
        let history = History { bucket: bucket.clone(), store_id: replica.generate_id() };
        let epoch = self.make_root_epoch(replica, 1);
        let marker = Marker { claim_id: epoch.claim_id, ..Marker::detached(history.store_id) };
        marker.write(replica)?;
        if !history.claim_root_epoch(replica, &epoch, &self.monitor)? {
            return Ok(None);
        }
        Marker { epoch: Some(epoch.id()), ..marker }.write(replica)?;
        Ok(Some(self.make_primary(history, epoch, Duration::ZERO)))
    }

    fn make_primary(
        &self,
        history: History,
        epoch: Epoch,
        previous_epoch_duration: Duration,
    ) -> Primary {
        tracing::info!(replica = ?history.bucket.name(), epoch = epoch.number, "became the primary");
        let next_key = LogKey::after_commit(epoch.number, epoch.base_commit);
        let writer = EpochWriter { history: history.clone(), next_key, shared: Arc::default() };
        let maintainer =
            EpochMaintainer::new(history, epoch, self.retention, writer.shared.clone());
        Primary {
            epoch: epoch.number,
            replicated_commit: epoch.base_commit,
            previous_epoch_duration,
            options: self.shipping,
            writer: Box::new(writer),
            maintainer: Box::new(maintainer),
        }
    }
}

struct Follower<'a> {
    options: &'a Replication,
    history: History,
    replica: &'a mut Replica,
    /// As it is in the directory.
    marker: Marker,
    /// `None` at first and after an error, when the directory tells where to continue.
    reader: Option<LogReader>,
    /// The end of the log, and the monotonic time at which it was first seen there.
    last_renewal: Option<(LogKey, Duration)>,
}

impl Follower<'_> {
    fn take_over(mut self) -> Result<Primary> {
        loop {
            // If the whole replica is away, that is the cause.
            match self.run_step().or_else(|error| self.history.check_is_present().and(Err(error))) {
                Ok(Some(primary)) => return Ok(primary),
                Ok(None) => {}
                Err(error)
                    if self.options.is_standby
                        && matches!(Error::find(&error), Some(Error::Request { .. })) =>
                {
                    tracing::warn!(%error, "the standby cannot reach the replica, and will retry");
                    // The primary may be in the same outage, so it gets a whole lease afterwards.
                    self.last_renewal = None;
                    self.options.monitor.check_cancelled()?;
                    self.replica.sleep(Duration::from_secs(1).min(self.options.shipping.lease));
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Applies the available commits, and takes one step towards the next epoch.
    fn run_step(&mut self) -> Result<Option<Primary>> {
        let mut reader = self.reader.take().map_or_else(|| self.find_position(), Ok)?;
        let end = reader.read_available(&self.options.monitor, |batch| {
            self.replica.apply_batch(batch, RestorePoint::Latest)
        })?;
        self.reader = Some(match end {
            LogEnd::Open | LogEnd::Stopped => self.wait_for_write(&reader).map(|()| reader)?,
            // Cleanup has overtaken this directory, unless the replica is damaged.
            LogEnd::Gap => {
                let position = (reader.epoch.number, self.replica.last_commit() + 1);
                self.restore_snapshot(position)?.ok_or_else(|| reader.make_gap_error())?
            }
            LogEnd::Sealed => match self.history.read_next_epoch(&reader.epoch)? {
                Some(next) => self.enter_epoch(&reader, next)?,
                None => match self.claim_next_epoch(&reader)? {
                    Some(primary) => return Ok(Some(primary)),
                    None => reader,
                },
            },
        });
        Ok(None)
    }

    /// Returns a reader for the commits that the directory lacks.
    fn find_position(&mut self) -> Result<LogReader> {
        let (snapshots, last_commit) = (self.history.list_snapshots()?, self.replica.last_commit());
        // A directory without commits may have been interrupted between its marker and its store.
        if let Some(id @ EpochId { number, .. }) = self.marker.epoch.filter(|_| last_commit > 0) {
            let epoch = self.history.require_epoch(number)?;
            (epoch.id() == id).ok_or_else(|| make_foreign_error(&self.history, self.replica))?;
            // The log between two snapshots can cost as much as a snapshot.
            let mut newer =
                snapshots.iter().filter(|it| (it.epoch, it.commit) > (number, last_commit));
            let is_far_behind = self.history.find_snapshot(&mut newer)?.is_some()
                && self.history.find_snapshot(&mut newer)?.is_some();
            // Recovery may have dropped a damaged last group that the marker counts on.
            if !is_far_behind && last_commit >= epoch.base_commit {
                return LogReader::seek(&self.history, epoch, last_commit);
            }
        }
        self.require_snapshot(1)
    }

    /// Replaces the store with the newest snapshot, unless that is before the epoch and the commit
    /// in `min_position`.
    fn restore_snapshot(&mut self, min_position: (u64, u64)) -> Result<Option<LogReader>> {
        self.check_store_is_replaceable()?;
        loop {
            let snapshots = self.history.list_snapshots()?;
            let newest = self.history.find_snapshot(snapshots.iter().rev())?;
            let Some((key, epoch)) = newest.filter(|(it, _)| (it.epoch, it.commit) >= min_position)
            else {
                return Ok(None);
            };
            let marker = Marker { epoch: Some(epoch.id()), ..self.marker };
            match self.history.download_snapshot(key, self.replica, marker, &self.options.monitor) {
                Ok(()) => self.marker = marker,
                // Cleanup has overtaken the download.
                Err(error)
                    if matches!(Error::find(&error), Some(Error::MissingObject(_)))
                        && !self.history.list_snapshots()?.contains(&key) =>
                {
                    continue;
                }
                Err(error) => return Err(error),
            }
            return LogReader::seek(&self.history, epoch, key.commit).map(Some);
        }
    }

    /// Fails if the store has the only copy of replicated commits, and logs what replacing it discards.
    fn check_store_is_replaceable(&self) -> Result<()> {
        let (dir, last_commit) = (self.replica.dir(), self.replica.last_commit());
        let Some(EpochId { number, .. }) = self.marker.epoch else { return Ok(()) };
        let Some(next) = self.history.read_epoch(number + 1)? else { return Ok(()) };
        let commit_count = last_commit.saturating_sub(next.inherited_commit);
        if commit_count == 0 {
            return Ok(());
        }
        if next.is_root {
            tracing::warn!(store = ?dir, last_commit, "discarding commits that a restore has abandoned");
        } else if self.replica.checkpointed_commit() > next.base_commit {
            let commit = next.base_commit + 1;
            return Err(Error::MissingObject(format!("commit {commit} of epoch {number}")).into());
        } else {
            tracing::warn!(store = ?dir, commit_count, "discarding commits that were not replicated before another primary took over");
        }
        Ok(())
    }

    /// Like [`restore_snapshot`](Self::restore_snapshot), for a snapshot that must exist.
    fn require_snapshot(&mut self, min_epoch: u64) -> Result<LogReader> {
        let make_error =
            || Error::MissingObject(format!("a snapshot of epoch {min_epoch} or later"));
        self.restore_snapshot((min_epoch, 0))?.ok_or_else(|| make_error().into())
    }

    /// Moves from the sealed epoch of `reader` to `next`.
    fn enter_epoch(&mut self, reader: &LogReader, next: Epoch) -> Result<LogReader> {
        if next.is_root {
            return self.require_snapshot(next.number);
        }
        if next.base_commit != reader.last_commit() {
            return Err(reader.make_gap_error());
        }
        if self.replica.last_commit() > next.inherited_commit {
            return self.require_snapshot(1);
        }
        self.write_marker(Marker { epoch: Some(next.id()), ..self.marker })?;
        Ok(LogReader::new(&self.history, next))
    }

    /// Returns once the log has a new object: the primary's, or a seal because its lease has ended.
    fn wait_for_write(&mut self, reader: &LogReader) -> Result<()> {
        let (epoch, next_key) = (reader.epoch, reader.next_key);
        let lease =
            if epoch.claim_id == self.marker.claim_id { Duration::ZERO } else { epoch.lease };
        let renewed_at = match self.last_renewal {
            Some((key, time)) if key == next_key => time,
            Some(_) if !self.options.is_standby && !lease.is_zero() => {
                return Err(Error::PrimaryRunning { epoch: epoch.number }.into());
            }
            _ => self.last_renewal.insert((next_key, self.replica.elapsed())).1,
        };
        let progress =
            Progress::Following { epoch: epoch.number, commit: self.replica.last_commit() };
        loop {
            self.options.monitor.report(progress)?;
            let remaining = lease.saturating_sub(self.replica.elapsed() - renewed_at);
            if remaining.is_zero() {
                self.check_log_reaches_checkpoint(reader)?;
                return self.history.seal(next_key);
            }
            // The primary has missed a renewal, so the checkpoint of a takeover can be done early.
            if remaining < lease / 2 {
                self.replica.close_store()?;
            }
            self.replica.sleep(remaining.min(MAX_POLL_INTERVAL).min(lease / 8));
            if reader.has_next()? {
                return Ok(());
            }
        }
    }

    /// A commit is checkpointed only after it is replicated, so a shorter log has lost its end.
    fn check_log_reaches_checkpoint(&self, reader: &LogReader) -> Result<()> {
        (self.replica.checkpointed_commit() <= reader.last_commit())
            .ok_or_else(|| reader.make_gap_error())
    }

    /// Returns `None` if another claimant has begun the epoch after the sealed one of `reader`.
    fn claim_next_epoch(&mut self, reader: &LogReader) -> Result<Option<Primary>> {
        self.check_log_reaches_checkpoint(reader)?;
        let root = self.options.make_root_epoch(self.replica, reader.epoch.number + 1);
        let epoch = Epoch { base_commit: reader.last_commit(), is_root: false, ..root };
        self.write_marker(Marker { claim_id: epoch.claim_id, ..self.marker })?;
        if !self.history.claim_epoch(&epoch)? {
            return Ok(None);
        }
        self.write_marker(Marker { epoch: Some(epoch.id()), ..self.marker })?;
        let previous_duration =
            reader.last_write_at.map_or_default(|it| it.since(reader.epoch.started_at));
        Ok(Some(self.options.make_primary(self.history.clone(), epoch, previous_duration)))
    }

    fn write_marker(&mut self, marker: Marker) -> Result<()> {
        marker.write(self.replica).map(|()| self.marker = marker)
    }
}
