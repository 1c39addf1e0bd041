//! Sharing threads among the inboxes and destinations whose callbacks can block.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

/// The threads that an engine's queues share, beyond the first of each.
const SHARED_THREADS: usize = 4096;

/// With this many timed-out calls for one message still running, its next attempt fails without a
/// call. A message that always hangs therefore cannot use up its queue's threads.
pub(crate) const MAX_STUCK_CALLS_PER_MESSAGE: usize = 3;

/// How soon a queue that was refused a thread asks again, if none of its own calls returns first.
pub(crate) const THREAD_RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// The number of threads that all of an engine's quotas hold.
#[derive(Clone, Default)]
pub(crate) struct ThreadBudget(Arc<AtomicUsize>);

/// One queue's share. A queue always gets its first thread, and never holds more than it leaves
/// free, so queues whose calls hang cannot starve the others.
pub(crate) struct ThreadQuota {
    budget: ThreadBudget,
    held: AtomicUsize,
}

/// Permission to occupy one thread, until it is dropped.
pub(crate) struct ThreadPermit(Arc<ThreadQuota>);

impl ThreadQuota {
    pub(crate) fn new(budget: &ThreadBudget) -> Arc<Self> {
        Arc::new(Self { budget: budget.clone(), held: AtomicUsize::new(0) })
    }

    pub(crate) fn held(&self) -> usize {
        self.held.load(Ordering::SeqCst)
    }

    pub(crate) fn has_capacity(&self) -> bool {
        let held = self.held();
        held == 0 || held + self.budget.0.load(Ordering::Relaxed) < SHARED_THREADS
    }

    pub(crate) fn try_acquire(self: &Arc<Self>) -> Option<ThreadPermit> {
        self.has_capacity().then(|| {
            self.held.fetch_add(1, Ordering::SeqCst);
            self.budget.0.fetch_add(1, Ordering::Relaxed);
            ThreadPermit(self.clone())
        })
    }
}

impl Drop for ThreadPermit {
    fn drop(&mut self) {
        self.0.budget.0.fetch_sub(1, Ordering::Relaxed);
        self.0.held.fetch_sub(1, Ordering::SeqCst);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_queue_gets_a_thread_however_many_others_hold() {
        let (budget, queue_count) = (ThreadBudget::default(), 520);
        let mut permits = Vec::new();
        for _ in 0..queue_count {
            let quota = ThreadQuota::new(&budget);
            permits.extend(std::iter::from_fn(|| quota.try_acquire()).take(16));
            assert!(quota.held() >= 1);
        }
        assert!(permits.len() <= SHARED_THREADS + queue_count);
        permits.clear();
        let quota = ThreadQuota::new(&budget);
        permits.extend(std::iter::from_fn(|| quota.try_acquire()));
        assert_eq!(permits.len(), SHARED_THREADS / 2);
    }
}
