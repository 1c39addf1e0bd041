//! The seeded random number generator of the application and the driver.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use fastrand::Rng;
use parking_lot::Mutex;

/// Clones draw from the same sequence.
#[derive(Clone)]
pub struct SimRng {
    rng: Arc<Mutex<Rng>>,
    are_failures_disabled: Arc<AtomicBool>,
}

impl SimRng {
    pub fn new(seed: u64) -> Self {
        // Inverted, so that it does not repeat the draws of the `Sim` with this seed.
        Self {
            rng: Arc::new(Mutex::new(Rng::with_seed(!seed))),
            are_failures_disabled: Arc::default(),
        }
    }

    pub fn gen_range(&self, range: Range<u64>) -> u64 {
        self.rng.lock().u64(range)
    }

    pub fn one_in(&self, odds: u64) -> bool {
        self.gen_range(0..odds) == 0
    }

    pub fn pick<T: Clone>(&self, choices: &[T]) -> T {
        choices[self.gen_range(0..choices.len() as u64) as usize].clone()
    }

    /// Returns one of `choices`, with a probability proportional to its weight.
    pub fn pick_weighted<T: Copy>(&self, choices: &[(u64, T)]) -> T {
        let mut remaining = self.gen_range(0..choices.iter().map(|(weight, _)| weight).sum());
        let mut choices = choices.iter();
        let selected = choices
            .find(|(weight, _)| remaining.checked_sub(*weight).map(|it| remaining = it).is_none());
        selected.expect("the random number is below the total weight").1
    }

    pub fn gen_duration(&self, max_duration: Duration) -> Duration {
        Duration::from_micros(self.gen_range(0..max_duration.as_micros() as u64))
    }

    /// Returns `true` once in `odds` calls on average, unless failures are disabled.
    pub fn should_fail(&self, odds: u64) -> bool {
        !self.are_failures_disabled.load(Ordering::Relaxed) && self.one_in(odds)
    }

    /// Makes `should_fail` return `false` from now on.
    pub fn disable_failures(&self) {
        self.are_failures_disabled.store(true, Ordering::Relaxed);
    }
}
