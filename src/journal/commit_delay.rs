//! The adaptive delay that lets a group grow before its leader writes it.
//!
//! Threads that commit in a loop append again just after their sync. A leader that wrote
//! immediately would split them into two alternating groups, each of which waits for the other's
//! sync. So the leader yields while callers keep arriving. Pipelined commits (tickets) get up to
//! twice the sync time to fill a large group, so that fewer syncs compete with them for the CPU.
//!
//! No delay has a fixed length, a single caller is never delayed, and ineffective delays back off
//! exponentially.

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

/// The maximum number of groups that skip the delay after an ineffective one.
const MAX_BACKOFF_GROUPS: u32 = 64;
/// Commits count as pipelined if this many tickets arrive during one sync.
const PIPELINED_THRESHOLD: u32 = 24;
/// This many records amortize a sync. A larger group would only use up the submitters' window of
/// outstanding tickets.
const TARGET_GROUP_RECORDS: u32 = 256;
/// How far the delay for pipelined commits may exceed the sync time. On a slow disk, syncs are too
/// infrequent to compete for the CPU.
const MAX_EXTRA_DELAY: Duration = Duration::from_micros(500);
/// How long the flusher polls for the next async commit before it blocks.
const MAX_POLL_TIME: Duration = Duration::from_micros(100);
/// With this many blocking callers, the flusher leads each group.
const MANY_WAITERS_THRESHOLD: u32 = 24;

/// Estimates from recent groups, which decide the delay of the next.
#[derive(Clone, Copy, Default)]
pub(super) struct CommitDelay {
    /// The number of callers that were waiting when the last sync finished.
    expected_callers: u32,
    /// A moving average of the duration of a write and its sync.
    sync_time: Duration,
    delay_backoff: Backoff,
    poll_backoff: Backoff,
}

/// Skips a wait for exponentially more groups while it is ineffective.
#[derive(Clone, Copy, Default)]
struct Backoff {
    /// The number of groups that still skip the wait.
    remaining_groups: u32,
    /// The value of `remaining_groups` after the next ineffective wait.
    next_groups: u32,
}

impl Backoff {
    fn is_active(self) -> bool {
        self.remaining_groups > 0
    }

    /// `was_effective` is `None` if there was no wait.
    fn update(&mut self, was_effective: Option<bool>) {
        match was_effective {
            Some(true) => self.next_groups /= 2,
            Some(false) => {
                self.remaining_groups = self.next_groups;
                self.next_groups = (self.next_groups * 2 + 1).min(MAX_BACKOFF_GROUPS);
            }
            None => self.remaining_groups = self.remaining_groups.saturating_sub(1),
        }
    }
}

impl CommitDelay {
    /// Waits for a group of `record_count` records to grow, if it is likely to. Returns the record
    /// count at which the delay counts as effective, or `None` if there was no delay.
    pub(super) fn wait_for_records(
        &self,
        record_count: u32,
        waiting_callers: &AtomicU32,
    ) -> Option<u32> {
        let caller_count = waiting_callers.load(Ordering::Relaxed);
        if self.delay_backoff.is_active() {
            None
        } else if caller_count < self.get_target_callers() {
            self.yield_to_callers(caller_count, waiting_callers);
            Some(record_count + 1)
        } else if caller_count == 0
            && (PIPELINED_THRESHOLD..TARGET_GROUP_RECORDS * 3 / 4).contains(&record_count)
        {
            // The group's records arrived during the last sync, which gives the arrival rate.
            let fill_time = self.sync_time * (TARGET_GROUP_RECORDS - record_count) / record_count;
            let max_delay = self.sync_time + self.sync_time.min(MAX_EXTRA_DELAY);
            std::thread::sleep(fill_time.min(max_delay));
            Some(record_count + record_count / 8)
        } else {
            None
        }
    }

    /// Yields until an async caller commits again, which then need not wake the flusher. Returns
    /// whether one did, or `None` if there was no wait.
    pub(super) fn poll_for_caller(&self, waiting_callers: &AtomicU32) -> Option<bool> {
        if self.poll_backoff.is_active() {
            return None;
        }
        let start = Instant::now();
        while waiting_callers.load(Ordering::Relaxed) == 0 {
            if start.elapsed() > MAX_POLL_TIME {
                return Some(false);
            }
            std::thread::yield_now();
        }
        Some(true)
    }

    pub(super) fn has_many_waiters(&self) -> bool {
        self.expected_callers >= MANY_WAITERS_THRESHOLD
    }

    /// Many callers take longer to run than a sync does. With half of them in each group, one half
    /// uses the CPUs while the other waits for the disk.
    fn get_target_callers(&self) -> u32 {
        if self.has_many_waiters() { self.expected_callers / 2 } else { self.expected_callers }
    }

    /// Yields until the target number of callers have arrived, none has arrived for half the sync time, or
    /// twice the sync time has passed.
    fn yield_to_callers(&self, mut caller_count: u32, waiting_callers: &AtomicU32) {
        let start = Instant::now();
        let mut last_arrival = start;
        while caller_count < self.get_target_callers() {
            std::thread::yield_now();
            let (now, new_count) = (Instant::now(), waiting_callers.load(Ordering::Relaxed));
            if new_count > caller_count {
                (caller_count, last_arrival) = (new_count, now);
            }
            if now - last_arrival > self.sync_time / 2 || now - start > self.sync_time * 2 {
                break;
            }
        }
    }

    /// Updates the estimates after a sync that took `sync_time` and left `caller_count` waiting.
    pub(super) fn record_sync(&mut self, caller_count: u32, sync_time: Duration) {
        self.expected_callers = caller_count;
        // The sample is capped, so that one disk stall does not cause long delays.
        let sample = sync_time.min(self.sync_time * 2 + Duration::from_micros(100));
        self.sync_time = (self.sync_time * 7 + sample) / 8;
    }

    /// Updates the backoff after a group of `record_count` records was written. `target_count` is
    /// what [`wait_for_records`](Self::wait_for_records) returned for that group.
    pub(super) fn update_backoff(&mut self, target_count: Option<u32>, record_count: u32) {
        self.delay_backoff.update(target_count.map(|target_count| record_count >= target_count));
    }

    /// Updates the backoff with the result of [`poll_for_caller`](Self::poll_for_caller).
    pub(super) fn update_poll_backoff(&mut self, has_arrived: Option<bool>) {
        self.poll_backoff.update(has_arrived);
    }
}
