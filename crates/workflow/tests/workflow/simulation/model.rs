//! What each run must have done, from its program and from what was observed outside the store.

use std::collections::{BTreeMap, BTreeSet};

use onceward::{MessageId, View};
use onceward_workflow::*;

use super::program::*;
use crate::fixture::COUNTERS;

/// A run whose start has committed.
pub struct ModelRun {
    pub program: Vec<Instruction>,
    /// Its signals have the values from 0 to one less than this.
    pub signal_count: u64,
    pub is_cancelled: bool,
    pub is_terminated: bool,
    /// The output that a caller has received.
    pub acknowledged: Option<Vec<u64>>,
}

/// Checks that no effect outside the store has preceded a commit that a crash then lost.
pub fn check_recovery(
    view: &View,
    runs: &BTreeMap<MessageId, ModelRun>,
    environment: &Environment,
) {
    for (id, index, _) in environment.calls.keys() {
        let is_logged = |index| view.contains(LOG, &(id.clone(), index)).unwrap();
        assert!(
            index.checked_sub(1).is_none_or(is_logged),
            "lost commit: before call {index} of {id}"
        );
    }
    for (id, run) in runs.iter().filter(|(_, run)| run.acknowledged.is_some()) {
        assert_eq!(PROGRAM.get_output(view, id).unwrap(), run.acknowledged, "lost commit: {id}");
    }
}

/// Checks the final state, once every run has had time to finish.
pub fn check_final_state(
    view: &View,
    runs: &BTreeMap<MessageId, ModelRun>,
    environment: &Environment,
) {
    let mut checker = Checker { view, environment, counter_values: BTreeSet::new() };
    for (id, run) in runs {
        checker.check_run(id, &run.program, run);
    }
    let get_counter = |name| view.get(COUNTERS, name).unwrap().unwrap_or(0);
    let (step_count, logged_count) =
        (get_counter("shared") - get_counter("foreign"), checker.counter_values.len() as u64);
    // A termination can fall between an increment and its log step.
    let terminated_count =
        list_runs(view, Some(RunStatus::Terminated), None).unwrap().count() as u64;
    assert!(
        (logged_count..=logged_count + terminated_count).contains(&step_count),
        "effects twice: increments"
    );

    let mut keys = BTreeSet::new();
    for (call_id, calls) in &environment.calls {
        assert!(calls.iter().all(|call| call.key == calls[0].key), "key changed: {call_id:?}");
        assert!(keys.insert(&calls[0].key), "key shared: {call_id:?}");
    }
}

struct Checker<'a> {
    view: &'a View,
    environment: &'a Environment,
    counter_values: BTreeSet<u64>,
}

impl Checker<'_> {
    /// Checks the run `id`, which is `root` or its child, and returns its logged values.
    fn check_run(&mut self, id: &MessageId, program: &[Instruction], root: &ModelRun) -> Vec<u64> {
        let info = get_run(self.view, id).unwrap().unwrap_or_else(|| panic!("lost run: {id}"));
        let (mut values, mut previous_time, mut next_signal) = (Vec::new(), info.started_at, 0);
        for (index, instruction) in (0..).zip(program) {
            let child_values = self.check_child(id, index, instruction, root);
            let Some(entries) = self.view.get(LOG, &(id.clone(), index)).unwrap() else { break };
            let [entry] = &entries[..] else {
                panic!("effects twice: instruction {index} of {id}")
            };
            let received_count =
                self.view.get(RECEIVED, &id.child(format!("log-{index}")).unwrap());
            assert_eq!(
                received_count.unwrap(),
                Some(1),
                "partial step: instruction {index} of {id}"
            );
            let (&value, earlier) = entry.values.split_last().unwrap();
            assert_eq!(earlier, values, "replay diverged: instruction {index} of {id}");

            let has_slept = entry.time.since(previous_time) >= SLEEP_DURATION;
            let is_justified = match instruction {
                Instruction::Increment => self.counter_values.insert(value),
                Instruction::CallBlocking | Instruction::CallAsync | Instruction::Race => {
                    let calls = self
                        .environment
                        .calls
                        .range((id.clone(), index, 0)..=(id.clone(), index, 1));
                    calls.flat_map(|(_, calls)| calls).any(|call| call.value == value)
                }
                Instruction::Sleep => has_slept,
                Instruction::ReceiveTimeout if value == TIMED_OUT => has_slept,
                Instruction::Receive | Instruction::ReceiveTimeout => {
                    next_signal += 1;
                    value == next_signal - 1 && value < root.signal_count
                }
                Instruction::Send => value == index,
                Instruction::Child(_) => child_values.is_some_and(|it| sum_values(&it) == value),
                Instruction::Random | Instruction::ContinueAsNew => true,
            };
            assert!(
                is_justified,
                "wrong value: {value} for {instruction:?}, instruction {index} of {id}"
            );
            (values, previous_time) = (entry.values.clone(), entry.time);
        }

        let compensation_count = self.view.get(COMPENSATIONS, id).unwrap().map_or(0, |it| it.len());
        match info.status {
            RunStatus::Completed => {
                assert_eq!((values.len(), compensation_count), (program.len(), 0), "{id}");
                let output = PROGRAM.get_output(self.view, id).unwrap();
                assert_eq!(output.as_ref(), Some(&values), "replay diverged: the output of {id}");
            }
            RunStatus::Cancelled if root.is_cancelled => assert_eq!(compensation_count, 1, "{id}"),
            RunStatus::Terminated if root.is_terminated => assert!(compensation_count <= 1, "{id}"),
            _ => panic!("stuck: {info:?}"),
        }
        values
    }

    fn check_child(
        &mut self,
        parent: &MessageId,
        index: u64,
        instruction: &Instruction,
        root: &ModelRun,
    ) -> Option<Vec<u64>> {
        let (Instruction::Child(program), id) =
            (instruction, parent.child(index.to_string()).unwrap())
        else {
            return None;
        };
        let child = get_run(self.view, &id).unwrap()?;
        if let Some(times) = self.view.get(COMPENSATIONS, parent).unwrap() {
            let has_stopped = child.is_cancel_requested || child.updated_at <= times[0];
            assert!(has_stopped, "not cancelled: {child:?}");
        }
        Some(self.check_run(&id, program, root))
    }
}
