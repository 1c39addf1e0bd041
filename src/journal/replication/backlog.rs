//! The synced commits that are not replicated yet, divided into batches.

use std::collections::VecDeque;
use std::mem;
use std::time::Duration;

use super::batch::{Batch, encode_group};
use crate::journal::SeqNo;
use crate::message::Timestamp;

/// A batch takes no further group once it has this size.
const MAX_BATCH_BYTES: usize = 8 << 20;

/// A reading of both clocks.
#[derive(Clone, Copy)]
pub(super) struct ClockReading {
    pub(super) monotonic: Duration,
    pub(super) wall: Timestamp,
}

/// A batch that no longer changes, so that each attempt writes the same bytes.
struct SealedBatch {
    batch: Batch,
    /// When its first commit was synced, by the monotonic clock.
    first_synced_at: Option<Duration>,
    sealed_at: ClockReading,
}

pub(super) struct Backlog {
    sealed: VecDeque<SealedBatch>,
    /// The batch that is being filled.
    open_data: Vec<u8>,
    open_commits: std::ops::Range<u64>,
    open_first_synced_at: Option<Duration>,
    sealed_bytes: usize,
    pub(super) floor: Timestamp,
}

impl Backlog {
    pub(super) fn new(replicated: SeqNo) -> Self {
        Self {
            sealed: VecDeque::new(),
            open_data: Vec::new(),
            open_commits: replicated.0 + 1..replicated.0 + 1,
            open_first_synced_at: None,
            sealed_bytes: 0,
            floor: Timestamp::MIN,
        }
    }

    /// Adds the `record_count` length-prefixed `records` that follow those already added.
    pub(super) fn push_group(&mut self, records: &[u8], record_count: u32, now: ClockReading) {
        if self.open_data.len() >= MAX_BATCH_BYTES {
            self.seal(now);
        }
        encode_group(now.wall, records, &mut self.open_data);
        self.open_commits.end += u64::from(record_count);
        self.open_first_synced_at.get_or_insert(now.monotonic);
    }

    fn seal(&mut self, now: ClockReading) {
        let end = self.open_commits.end;
        let next_data = Vec::with_capacity(self.open_data.len().min(MAX_BATCH_BYTES));
        let data = mem::replace(&mut self.open_data, next_data).into();
        let commits = mem::replace(&mut self.open_commits, end..end);
        let batch = Batch { commits, floor: self.floor, data };
        self.sealed_bytes += batch.data.len();
        let first_synced_at = self.open_first_synced_at.take();
        self.sealed.push_back(SealedBatch { batch, first_synced_at, sealed_at: now });
    }

    /// Returns the oldest batch, which is empty if the backlog is. It stays the same until
    /// [`pop_batch`](Self::pop_batch).
    pub(super) fn peek_batch(&mut self, now: ClockReading) -> Batch {
        if self.sealed.is_empty() {
            self.seal(now);
        }
        self.sealed[0].batch.clone()
    }

    /// Removes the oldest batch, and returns a time before any attempt to write it began.
    pub(super) fn pop_batch(&mut self) -> Option<ClockReading> {
        let SealedBatch { batch, sealed_at, .. } = self.sealed.pop_front()?;
        self.sealed_bytes -= batch.data.len();
        Some(sealed_at)
    }

    /// Returns `false` if there is a commit to write, or an empty batch whose write is in doubt.
    pub(super) fn is_empty(&self) -> bool {
        self.sealed.is_empty() && self.open_commits.is_empty()
    }

    pub(super) fn has_sealed_batch(&self) -> bool {
        !self.sealed.is_empty()
    }

    pub(super) fn last_seqno(&self) -> SeqNo {
        SeqNo(self.open_commits.end - 1)
    }

    pub(super) fn size_bytes(&self) -> usize {
        self.sealed_bytes + self.open_data.len()
    }

    /// When the oldest commit was synced, by the monotonic clock.
    pub(super) fn get_oldest_sync_time(&self) -> Option<Duration> {
        self.sealed.iter().find_map(|sealed| sealed.first_synced_at).or(self.open_first_synced_at)
    }
}
