//! The blocking calls that have not returned, so that one step cannot take every thread.

use std::collections::HashMap;

use parking_lot::Mutex;

use crate::message::{RunToken, StepAddress};

/// Each attempt is a message of its own, so the engine's limit for one message does not apply.
const MAX_CALLS_PER_STEP: u32 = 3;

#[derive(Default)]
pub(crate) struct RunningCalls(Mutex<HashMap<(RunToken, u64), u32>>);

/// Counts one call until it is dropped.
pub(crate) struct RunningCall<'a>(&'a RunningCalls, (RunToken, u64));

impl RunningCalls {
    pub(crate) fn register(&self, address: &StepAddress) -> Result<RunningCall<'_>, String> {
        let (key, mut counts) = ((address.run.token, address.step), self.0.lock());
        let count = counts.entry(key).or_default();
        if *count >= MAX_CALLS_PER_STEP {
            return Err(format!("{count} earlier attempts have timed out and not returned"));
        }
        *count += 1;
        Ok(RunningCall(self, key))
    }
}

impl Drop for RunningCall<'_> {
    fn drop(&mut self) {
        let mut counts = self.0.0.lock();
        if let Some(count @ 2..) = counts.remove(&self.1) {
            counts.insert(self.1, count - 1);
        }
    }
}
