//! The semaphore that limits attempts in flight to all destinations together.

use std::collections::VecDeque;
use std::task::Waker;

use parking_lot::Mutex;

pub(crate) struct InFlightLimiter(Mutex<State>);

struct State {
    free: usize,
    /// Destinations that hold no permit and were refused one.
    starved: VecDeque<Waker>,
}

impl InFlightLimiter {
    pub(crate) fn new(total: usize) -> Self {
        Self(Mutex::new(State { free: total, starved: VecDeque::new() }))
    }

    /// Takes a permit for a destination that has `held` already. It may hold no more than it leaves
    /// free, so however many destinations hang, there are permits for the next.
    pub(crate) fn try_acquire(&self, held: usize, waker: &Waker) -> bool {
        let mut state = self.0.lock();
        let granted = held < state.free;
        if granted {
            state.free -= 1;
        } else if held == 0 && !state.starved.iter().any(|other| other.data() == waker.data()) {
            state.starved.push_back(waker.clone());
        }
        granted
    }

    /// Returns `true` if [`try_acquire`](Self::try_acquire) would succeed.
    pub(crate) fn has_permit(&self, held: usize) -> bool {
        held < self.0.lock().free
    }

    pub(crate) fn release_permits(&self, permits: usize) {
        let mut state = self.0.lock();
        state.free += permits;
        // Wakes all of them, since the first may no longer need a permit.
        let starved = std::mem::take(&mut state.starved);
        drop(state);
        for waker in starved {
            waker.wake();
        }
    }
}
