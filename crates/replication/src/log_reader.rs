//! Reading one epoch's log in order, and checking that no commit is missing from it.
//!
//! Cleanup deletes an object only if a later one of its epoch exists. So a seal that a slow standby
//! creates under a deleted key is never the epoch's last object, and only a last object ends an epoch.

use std::ops::ControlFlow;

use onceward::replica::Batch;
use onceward::{Result, Timestamp};

use crate::Error;
use crate::bucket::Listed;
use crate::format::{Decoded, LogFields};
use crate::history::{Epoch, History};
use crate::keys::{EpochKey, Key, LogKey};
use crate::options::{Monitor, Progress};

/// Bounds the memory of the objects that are read ahead.
const READ_AHEAD_BYTES: u64 = 128 << 20;
const MAX_CONCURRENT_READS: u64 = 64;
/// How many commits before its target the first listing of a seek starts. Each later one starts
/// `SEEK_FACTOR` times as far back.
const FIRST_SEEK_DISTANCE: u64 = 1 << 10;
const SEEK_FACTOR: u64 = 32;

pub(crate) struct LogReader {
    history: History,
    pub(crate) epoch: Epoch,
    /// The key of the next batch, or of the seal.
    pub(crate) next_key: LogKey,
    /// The caller has the commits up to this one, and needs none of their objects.
    known_commit: u64,
    /// When the last object that was read had been written, by the server's clock.
    pub(crate) last_write_at: Option<Timestamp>,
}

/// Why [`LogReader::read_available`] returned.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum LogEnd {
    /// The primary may write more.
    Open,
    Sealed,
    /// The next object is missing, although there are later ones.
    Gap,
    /// The visitor returned `false`.
    Stopped,
}

impl LogReader {
    /// Starts at the first object of `epoch`.
    pub(crate) fn new(history: &History, epoch: Epoch) -> Self {
        let next_key = LogKey::after_commit(epoch.number, epoch.base_commit);
        Self { history: history.clone(), epoch, next_key, known_commit: 0, last_write_at: None }
    }

    /// Starts at the object that holds the commit after `last_commit`, or else at the last object
    /// before it.
    pub(crate) fn seek(history: &History, epoch: Epoch, last_commit: u64) -> Result<Self> {
        let mut reader = Self { known_commit: last_commit, ..Self::new(history, epoch) };
        let mut distance = FIRST_SEEK_DISTANCE;
        loop {
            let start_commit = last_commit.saturating_sub(distance).max(epoch.base_commit);
            let listing = history.list_log(LogKey::after_commit(epoch.number, start_commit))?;
            if let Some(found) = listing.iter().rfind(|it| it.key.first_commit - 1 <= last_commit) {
                reader.next_key = found.key;
                return Ok(reader);
            }
            if start_commit == epoch.base_commit {
                return Ok(reader);
            }
            distance = distance.saturating_mul(SEEK_FACTOR);
        }
    }

    /// Starts at the last object of `epoch`.
    pub(crate) fn seek_end(history: &History, epoch: Epoch) -> Result<Self> {
        let mut reader = Self::new(history, epoch);
        reader.next_key =
            history.list_log(reader.next_key)?.last().map_or(reader.next_key, |it| it.key);
        Ok(reader)
    }

    /// The last commit before the next object.
    pub(crate) fn last_commit(&self) -> u64 {
        self.next_key.first_commit - 1
    }

    pub(crate) fn make_gap_error(&self) -> onceward::Error {
        let LogKey { epoch, first_commit, .. } = self.next_key;
        Error::MissingObject(format!(
            "the log object of epoch {epoch} that starts at commit {first_commit}"
        ))
        .into()
    }

    /// Calls `visit` with each batch that has been written, until it returns `false`.
    pub(crate) fn read_available(
        &mut self,
        monitor: &Monitor,
        mut visit: impl FnMut(&Batch) -> Result<bool>,
    ) -> Result<LogEnd> {
        let mut previous = None;
        loop {
            let listing = self.history.list_log(self.next_key)?;
            let is_last = matches!(listing[..], [only] if only.key == self.next_key);
            let end = match previous {
                Some((LogEnd::Sealed, _)) if is_last => return Ok(LogEnd::Sealed),
                _ => self.read_listed(listing, monitor, &mut visit)?,
            };
            // An epoch that has a successor has a seal.
            let next_epoch = EpochKey(self.epoch.number + 1).format();
            let is_cut_short = end == LogEnd::Open && self.history.bucket.exists(&next_epoch)?;
            let end = if is_cut_short { LogEnd::Gap } else { end };
            // A listing can omit an object that is written while it runs, so a seal or a gap counts
            // only once a later listing confirms it.
            let is_repeated = previous.replace((end, self.next_key)) == Some((end, self.next_key));
            match end {
                LogEnd::Open | LogEnd::Stopped => return Ok(end),
                LogEnd::Sealed | LogEnd::Gap if is_repeated && !self.skip_known_objects()? => {
                    return Ok(LogEnd::Gap);
                }
                LogEnd::Sealed | LogEnd::Gap => {}
            }
        }
    }

    /// Seeks again, because cleanup can delete the object that the first seek found. Returns `true`
    /// if that has advanced the reader.
    fn skip_known_objects(&mut self) -> Result<bool> {
        if self.last_commit() >= self.known_commit {
            return Ok(false);
        }
        let found = Self::seek(&self.history, self.epoch, self.known_commit)?.next_key;
        let has_advanced = found > self.next_key;
        self.next_key = self.next_key.max(found);
        Ok(has_advanced)
    }

    fn read_listed(
        &mut self,
        listing: Vec<Listed<LogKey>>,
        monitor: &Monitor,
        visit: &mut impl FnMut(&Batch) -> Result<bool>,
    ) -> Result<LogEnd> {
        // Of the objects with one first commit, all but the last are empty.
        let groups =
            listing.chunk_by(|left, right| left.key.first_commit == right.key.first_commit);
        let objects: Vec<_> = groups.filter_map(<[_]>::last).collect();
        let sizes = || objects.iter().map(|it| it.size_bytes);
        let (total_bytes, mut done_bytes) = (sizes().sum(), 0);
        let concurrency =
            (READ_AHEAD_BYTES / sizes().fold(1, u64::max)).clamp(1, MAX_CONCURRENT_READS);

        let (history, keys) = (self.history.clone(), objects.iter().map(|it| it.key));
        let end = history.bucket.get_each(keys, concurrency as usize, |key, object| {
            let Some(object) = object.filter(|_| key.first_commit == self.next_key.first_commit)
            else {
                return Ok(ControlFlow::Break(LogEnd::Gap));
            };
            let Decoded { fields, body: data, .. } = history.decode::<LogFields>(key, &object)?;
            if fields.is_seal != 0 {
                self.next_key = key;
                self.last_write_at.get_or_insert(object.written_at);
                return Ok(ControlFlow::Break(LogEnd::Sealed));
            }
            let commit_count = u64::from(fields.commit_count.get());
            let commits = key.first_commit..key.first_commit + commit_count;
            let floor = Timestamp::from_micros(fields.floor_micros.get());
            if !visit(&Batch { commits, floor, data })? {
                return Ok(ControlFlow::Break(LogEnd::Stopped));
            }
            (self.next_key, self.last_write_at) =
                (key.get_successor(commit_count), Some(object.written_at));
            done_bytes += object.bytes.len() as u64;
            monitor.report(Progress::ReplayingLog { done_bytes, total_bytes })?;
            Ok(ControlFlow::Continue(()))
        })?;
        Ok(end.unwrap_or(LogEnd::Open))
    }

    /// Returns `true` if the next batch or the seal has been written.
    pub(crate) fn has_next(&self) -> Result<bool> {
        self.history.bucket.exists(&self.next_key.format())
    }
}
