//! The checkpoint trigger, and the write slowdown while a checkpoint is overdue.
//!
//! A checkpoint is due when the active size reaches `checkpoint_bytes`. From there commits are
//! delayed, and at 1.5 times `checkpoint_bytes` they stall. The active size changes only under
//! `commit_lock`, and is read without a lock.
//!
//! One large commit can exceed both limits at once. Its *excess* over `checkpoint_bytes` raises
//! them, so that small commits continue. Memory stays bounded because no other large commit may
//! have an excess until that one is checkpointed.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use super::throttle::CheckpointThrottle;
use crate::journal::Position;

/// While a checkpoint is due, one commit is delayed each time the size grows by this much.
const DELAY_INTERVAL_BYTES: u64 = 64 << 10;
/// The delay just before commits stall.
const MAX_WRITE_DELAY: Duration = Duration::from_millis(8);

pub(super) struct WriteController {
    checkpoint_bytes: u64,
    /// The larger of the active memtable's effective size and a quarter of its journal bytes.
    active_size: AtomicU64,
    /// The final `active_size` of the immutable memtable, until its checkpoint is durable.
    immutable_size: AtomicU64,
    /// The excess of a large commit in the active memtable, or 0.
    active_excess: AtomicU64,
    /// The same for the immutable memtable, until its checkpoint is durable.
    immutable_excess: AtomicU64,
    /// The journal position at which the active memtable starts.
    start_position: AtomicU64,
    /// Becomes urgent when `active_size` reaches a quarter of `checkpoint_bytes`.
    pub(super) throttle: Arc<CheckpointThrottle>,
}

/// The active size before and after one commit. Later commits do not affect it.
#[derive(Clone, Copy)]
pub(super) struct SizeChange {
    before: u64,
    after: u64,
}

impl SizeChange {
    /// Returns `true` if the active memtable was empty.
    pub(super) fn is_first(self) -> bool {
        self.before == 0
    }

    fn crosses(self, threshold: u64) -> bool {
        self.before < threshold && threshold <= self.after
    }
}

impl WriteController {
    pub(super) fn new(checkpoint_bytes: u64, start_position: Position) -> Self {
        Self {
            checkpoint_bytes,
            active_size: AtomicU64::new(0),
            immutable_size: AtomicU64::new(0),
            active_excess: AtomicU64::new(0),
            immutable_excess: AtomicU64::new(0),
            start_position: AtomicU64::new(start_position),
            throttle: Arc::default(),
        }
    }

    /// Updates the active size after a commit that ends at `end` in the journal.
    pub(super) fn record_commit(&self, memtable_size: u64, end: Position) -> SizeChange {
        let journal_bytes = end - self.start_position.load(Ordering::Relaxed);
        let change =
            SizeChange { before: self.active_size(), after: memtable_size.max(journal_bytes / 4) };
        self.active_size.store(change.after, Ordering::Relaxed);
        if change.is_first() {
            self.throttle.record_commit();
        }
        if change.crosses(self.checkpoint_bytes / 4) {
            self.throttle.set_urgent();
        }
        change
    }

    /// Raises the limits by the excess of the large commit that was just recorded, and returns it.
    pub(super) fn exempt_excess(&self) -> u64 {
        let excess_bytes = self.active_size().saturating_sub(self.checkpoint_bytes);
        self.active_excess.store(excess_bytes, Ordering::Relaxed);
        excess_bytes
    }

    /// Starts to measure a new active memtable, which begins at `start_position`.
    pub(super) fn begin_checkpoint(&self, start_position: Position) {
        self.start_position.store(start_position, Ordering::Relaxed);
        self.immutable_size.store(self.active_size(), Ordering::Relaxed);
        self.immutable_excess.store(self.active_excess(), Ordering::Relaxed);
        self.active_size.store(0, Ordering::Relaxed);
        self.active_excess.store(0, Ordering::Relaxed);
        self.throttle.begin_checkpoint();
    }

    /// Excludes `bytes` that the journal has skipped from the active size.
    pub(super) fn ignore_journal_bytes(&self, bytes: u64) {
        self.start_position.fetch_add(bytes, Ordering::Relaxed);
    }

    pub(super) fn finish_checkpoint(&self) {
        self.immutable_size.store(0, Ordering::Relaxed);
        self.immutable_excess.store(0, Ordering::Relaxed);
    }

    /// The size of all commits that are not durable in the data file.
    #[inline]
    pub(super) fn dirty_bytes(&self) -> u64 {
        self.active_size() + self.immutable_size.load(Ordering::Relaxed)
    }

    fn active_size(&self) -> u64 {
        self.active_size.load(Ordering::Relaxed)
    }

    fn active_excess(&self) -> u64 {
        self.active_excess.load(Ordering::Relaxed)
    }

    pub(super) fn is_checkpoint_due(&self) -> bool {
        self.active_size() >= self.checkpoint_bytes || self.active_excess() > 0
    }

    /// Returns `true` if `change` took the active size to half of `checkpoint_bytes`.
    pub(super) fn crosses_half(&self, change: SizeChange) -> bool {
        change.crosses(self.checkpoint_bytes / 2)
    }

    /// Returns the ratio of `checkpoint_bytes` to the active size, once that is at least half of
    /// it.
    pub(super) fn get_remaining_growth_factor(&self) -> Option<f64> {
        let size = self.active_size();
        (size > 0 && size >= self.checkpoint_bytes / 2)
            .then(|| self.checkpoint_bytes as f64 / size as f64)
    }

    /// Returns `true` if the memtable that is being checkpointed is too large to keep as a cache.
    pub(super) fn is_immutable_oversized(&self) -> bool {
        self.immutable_excess.load(Ordering::Relaxed) > self.checkpoint_bytes
    }

    /// Returns the share of the active size that is not the excess of a large commit.
    pub(super) fn get_regular_share(&self) -> f64 {
        self.checkpoint_bytes as f64 / (self.checkpoint_bytes + self.active_excess()) as f64
    }

    /// Returns `true` if all commits must stall until a checkpoint starts.
    #[inline]
    pub(super) fn is_full(&self) -> bool {
        self.active_size() >= self.get_delay_threshold() + self.checkpoint_bytes / 2
    }

    /// Returns `true` if a commit must wait for a checkpoint to start or finish. `large_size` is
    /// what a large commit adds to the active size, and 0 for any other.
    #[inline]
    pub(super) fn must_stall(&self, large_size: u64) -> bool {
        self.is_full()
            || large_size > 0
                && (self.active_excess() > 0
                    || self.immutable_excess.load(Ordering::Relaxed) > 0
                        && self.active_size() + large_size > self.checkpoint_bytes)
    }

    fn get_delay_threshold(&self) -> u64 {
        self.checkpoint_bytes + self.active_excess()
    }

    /// Sleeps if `change` crosses a multiple of `DELAY_INTERVAL_BYTES`. The delay grows with the
    /// square of the overdue size, so that commits seldom reach a full stall.
    pub(super) fn delay_write(&self, change: SizeChange) {
        if change.crosses(change.after - change.after % DELAY_INTERVAL_BYTES) {
            let overdue_bytes = change.after.saturating_sub(self.get_delay_threshold());
            let fill_ratio = overdue_bytes as f64 / (self.checkpoint_bytes / 2) as f64;
            std::thread::sleep(MAX_WRITE_DELAY.mul_f64(fill_ratio.min(1.0).powi(2)));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exactly_one_commit_crosses_half_even_if_checked_after_later_commits() {
        let controller = WriteController::new(100, 0);
        let changes = [40, 50, 60, 55].map(|size| controller.record_commit(size, 0));
        assert_eq!(
            changes.map(|change| controller.crosses_half(change)),
            [false, true, false, false]
        );
    }
}
