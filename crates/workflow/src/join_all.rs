//! Waiting for many branches, without polling each of them after each result.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::future::poll_fn;
use std::task::Poll;

use crate::machine::{MACHINE, Machine, Wait};

/// Waits for all `branches`, and returns their outputs in the same order.
pub fn join_all<F: Future>(
    branches: impl IntoIterator<Item = F>,
) -> impl Future<Output = Vec<F::Output>> {
    // Collected now, so that the steps of a lazy iterator are numbered at this call.
    let mut pending: BTreeMap<_, _> = branches.into_iter().map(Box::pin).enumerate().collect();
    let mut outputs: Vec<_> = pending.iter().map(|_| None).collect();
    let mut wait_index = WaitIndex::default();
    poll_fn(move |context| {
        let selected = with_machine(|machine| wait_index.select_branches(machine)).flatten();
        let (mut start, mut has_pending_branch) = (0, false);
        loop {
            let next = match &selected {
                // The first pending branch is always polled, because it has the run's `waiting_for`.
                Some(selected) if has_pending_branch => selected.range(start..).next(),
                _ => pending.range(start..).next().map(|(index, _)| index),
            };
            let Some(&index) = next else { break };
            start = index + 1;
            let Some(branch) = pending.get_mut(&index) else { continue };
            let wait_count = with_machine(|machine| machine.waits.len()).unwrap_or(0);
            if let Poll::Ready(output) = branch.as_mut().poll(context) {
                outputs[index] = Some(output);
                pending.remove(&index);
            } else {
                has_pending_branch = true;
                with_machine(|machine| wait_index.insert(index, &machine.waits[wait_count..]));
            }
        }
        if pending.is_empty() {
            Poll::Ready(outputs.drain(..).flatten().collect())
        } else {
            Poll::Pending
        }
    })
}

/// What the pending branches of one `join_all` wait for.
#[derive(Default)]
struct WaitIndex {
    branch_by_slot: HashMap<usize, usize>,
    /// The branches that `branch_by_slot` does not describe completely, which are always polled.
    unindexed_branches: BTreeSet<usize>,
    last_poll: u64,
}

impl WaitIndex {
    /// Returns the branches that this poll of the workflow must poll, or `None` for all of them.
    fn select_branches(&mut self, machine: &mut Machine) -> Option<BTreeSet<usize>> {
        let last_poll = std::mem::replace(&mut self.last_poll, machine.poll_count);
        let mut branches = std::mem::take(&mut self.unindexed_branches);
        // If it was not awaited in the previous poll, it has missed an input.
        let slot = machine.get_ended_slot().filter(|_| last_poll + 1 == machine.poll_count)?;
        branches.extend(self.branch_by_slot.remove(&slot));
        // An enclosing `join_all` does not see the waits of the skipped branches.
        machine.waits.push(Wait::Other);
        Some(branches)
    }

    fn insert(&mut self, branch: usize, waits: &[Wait]) {
        if waits.is_empty() || waits.contains(&Wait::Other) {
            self.unindexed_branches.insert(branch);
        }
        for wait in waits {
            if let Wait::Slot(slot) = wait {
                self.branch_by_slot.insert(*slot, branch);
            }
        }
    }
}

/// Returns `None` outside a workflow function, and inside a step's closure.
fn with_machine<T>(call: impl FnOnce(&mut Machine) -> T) -> Option<T> {
    if !MACHINE.is_set() {
        return None;
    }
    MACHINE.with(|machine| {
        let mut machine = machine.lock();
        machine.is_inside_workflow().then(|| call(&mut machine))
    })
}
