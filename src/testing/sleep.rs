//! A future that completes at a simulated time.

use std::collections::BTreeMap;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use super::sim::SimState;

/// A deadline in simulated time since the start, and a serial number.
type SleepKey = (Duration, u64);

/// The wakers of the pending sleeps.
#[derive(Default)]
pub(super) struct Sleepers {
    wakers: BTreeMap<SleepKey, Waker>,
    created_count: u64,
}

impl Sleepers {
    pub(super) fn get_next_deadline(&self) -> Option<Duration> {
        self.wakers.first_key_value().map(|(&(deadline, _), _)| deadline)
    }

    pub(super) fn take_due(&mut self, now: Duration) -> Vec<Waker> {
        self.wakers.extract_if(..=(now, u64::MAX), |_, _| true).map(|(_, waker)| waker).collect()
    }
}

pub(super) struct Sleep {
    sim_state: Arc<SimState>,
    key: SleepKey,
}

impl Sleep {
    pub(super) fn new(sim_state: &Arc<SimState>, duration: Duration) -> Self {
        let deadline = sim_state.elapsed.lock().saturating_add(duration);
        let mut sleepers = sim_state.sleepers.lock();
        sleepers.created_count += 1;
        Self { sim_state: sim_state.clone(), key: (deadline, sleepers.created_count) }
    }
}

impl Future for Sleep {
    type Output = ();

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        // Held while the waker is stored, so that time cannot pass the deadline in between.
        let elapsed = self.sim_state.elapsed.lock();
        if *elapsed >= self.key.0 {
            return Poll::Ready(());
        }
        self.sim_state.sleepers.lock().wakers.insert(self.key, context.waker().clone());
        Poll::Pending
    }
}

impl Drop for Sleep {
    fn drop(&mut self) {
        // Bound, because dropping a waker can drop a task with another sleep.
        let _waker = self.sim_state.sleepers.lock().wakers.remove(&self.key);
    }
}
