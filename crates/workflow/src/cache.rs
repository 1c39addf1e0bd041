//! The executions that are kept between activations, so that a long run is not replayed each time.

use std::collections::{BTreeMap, HashMap};

use parking_lot::Mutex;

use crate::execution::Execution;
use crate::machine::SharedMachine;
use crate::message::{ActivationId, RunToken};
use crate::run::Run;

/// A least-recently-used cache. Executions are dropped outside its lock.
pub(crate) struct Cache {
    max_run_count: usize,
    max_history_bytes: u64,
    state: Mutex<CacheState>,
}

#[derive(Default)]
struct CacheState {
    entries: HashMap<RunToken, Entry>,
    by_last_use: BTreeMap<u64, RunToken>,
    use_count: u64,
    history_bytes: u64,
}

struct Entry {
    /// It stays while an activation has the execution, so that attempts still find their closures.
    machine: SharedMachine,
    execution: Option<Execution>,
    activation: ActivationId,
    last_use: u64,
    history_bytes: u64,
}

impl Cache {
    pub(crate) fn new(max_run_count: usize, max_history_bytes: u64) -> Self {
        Self { max_run_count, max_history_bytes, state: Mutex::default() }
    }

    /// Takes the execution of `run`, unless the activation that left it here did not commit.
    pub(crate) fn take(&self, run: &Run) -> Option<Execution> {
        let mut state = self.state.lock();
        let entry = state.entries.get_mut(&run.record.token)?;
        entry.execution.take_if(|_| entry.activation == run.record.activation)
    }

    pub(crate) fn find_machine(&self, token: RunToken) -> Option<SharedMachine> {
        self.state.lock().entries.get(&token).map(|entry| entry.machine.clone())
    }

    /// Stores `execution` as the state after the last activation of `run`.
    pub(crate) fn insert(&self, run: &Run, execution: Execution) {
        let (token, history_bytes) = (run.record.token, run.record.history_bytes);
        let mut removed = Vec::new();
        let mut state = self.state.lock();
        removed.extend(state.remove(token));
        state.use_count += 1;
        state.history_bytes += history_bytes;
        let (machine, last_use) = (execution.machine.clone(), state.use_count);
        let (execution, activation) = (Some(execution), run.record.activation);
        state.by_last_use.insert(last_use, token);
        state
            .entries
            .insert(token, Entry { machine, execution, activation, last_use, history_bytes });
        while (state.entries.len() > self.max_run_count
            || state.history_bytes > self.max_history_bytes)
            && let Some((_, &oldest)) = state.by_last_use.first_key_value()
        {
            removed.extend(state.remove(oldest));
        }
    }

    pub(crate) fn remove(&self, token: RunToken) {
        let entry = self.state.lock().remove(token);
        drop(entry);
    }
}

impl CacheState {
    fn remove(&mut self, token: RunToken) -> Option<Entry> {
        let entry = self.entries.remove(&token)?;
        self.by_last_use.remove(&entry.last_use);
        self.history_bytes -= entry.history_bytes;
        Some(entry)
    }
}
