//! Throttling a checkpoint's use of the CPU and the disk while it is not urgent.
//!
//! Journal syncs queue behind data file syncs, and a committer or the flusher that needs the
//! checkpoint's CPU can wait a whole scheduler tick for it. The flags here are only hints, so
//! relaxed ordering is enough.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// The data file blocks in one sync while the checkpoint is not urgent.
pub(super) const BLOCKS_PER_SYNC: usize = 64;
const MAX_SYNC_DELAY: Duration = Duration::from_millis(2);
/// The time between yields. A thread that wakes on the same CPU seldom preempts the checkpoint.
const YIELD_INTERVAL: Duration = Duration::from_micros(100);
/// A yield that lasts this long means that a busy thread shares the CPU, and would take it at
/// every yield.
const BUSY_CPU_THRESHOLD: Duration = Duration::from_micros(500);
/// After such a yield, an urgent checkpoint runs for this multiple of the yield's duration.
const URGENT_RUN_FACTOR: u32 = 4;
const MAX_YIELD_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct CheckpointThrottle {
    /// Whether the next checkpoint will be due soon.
    is_urgent: AtomicBool,
    /// Whether there has been no commit since this checkpoint began.
    is_store_idle: AtomicBool,
    /// The number of callers that wait for this checkpoint.
    waiter_count: AtomicUsize,
    next_yield: Mutex<Option<Instant>>,
}

impl CheckpointThrottle {
    pub(super) fn begin_checkpoint(&self) {
        self.is_urgent.store(false, Ordering::Relaxed);
        self.is_store_idle.store(true, Ordering::Relaxed);
    }

    pub(super) fn record_commit(&self) {
        self.is_store_idle.store(false, Ordering::Relaxed);
    }

    pub(super) fn set_urgent(&self) {
        self.is_urgent.store(true, Ordering::Relaxed);
    }

    /// The data file blocks to write in one sync. Fewer blocks delay a journal sync less.
    pub(super) fn blocks_per_sync(&self) -> usize {
        if self.is_awaited_while_idle() {
            32 * BLOCKS_PER_SYNC
        } else if self.is_urgent.load(Ordering::Relaxed) {
            3 * BLOCKS_PER_SYNC
        } else {
            BLOCKS_PER_SYNC
        }
    }

    /// Runs `operation`, which waits for the checkpoint, with throttling relaxed.
    pub(super) fn run_unthrottled<T>(&self, operation: impl FnOnce() -> T) -> T {
        self.waiter_count.fetch_add(1, Ordering::Relaxed);
        let result = operation();
        self.waiter_count.fetch_sub(1, Ordering::Relaxed);
        result
    }

    fn is_awaited_while_idle(&self) -> bool {
        self.is_store_idle.load(Ordering::Relaxed) && self.waiter_count.load(Ordering::Relaxed) > 0
    }

    fn is_throttled(&self) -> bool {
        !self.is_urgent.load(Ordering::Relaxed) && self.waiter_count.load(Ordering::Relaxed) == 0
    }

    /// Yields the CPU if the interval since the last yield has elapsed.
    pub(super) fn yield_if_due(&self) {
        let (now, mut next_yield) = (Instant::now(), self.next_yield.lock());
        if self.is_awaited_while_idle() || Some(now) < *next_yield {
            return;
        }
        thread::yield_now();
        let yield_duration = now.elapsed();
        let interval = if yield_duration < BUSY_CPU_THRESHOLD || self.is_throttled() {
            YIELD_INTERVAL
        } else {
            URGENT_RUN_FACTOR * yield_duration
        };
        *next_yield = Some(now + yield_duration + interval.min(MAX_YIELD_INTERVAL));
    }

    /// Sleeps for `sync_duration`, at most `MAX_SYNC_DELAY`, to leave the disk to the journal.
    /// Returns at once if the checkpoint is urgent or a caller waits for it.
    pub(super) fn sleep_after_sync(&self, sync_duration: Duration) {
        if self.is_throttled() {
            thread::sleep(sync_duration.min(MAX_SYNC_DELAY));
        }
    }
}
