//! The replay state that a workflow's future shares with the code that drives it.
//!
//! A history holds *steps*, which the code creates, and *inputs*: results, signals and the
//! cancellation. Steps are matched in order of creation. Inputs are delivered one at a time, in
//! recorded order, and only while the workflow is blocked. So a replay sees what the first
//! execution saw.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::thread::{self, ThreadId};

use onceward::Transaction;
use parking_lot::Mutex;

use crate::error::{Error, Result};
use crate::history::{Completion, Event, HistoryEntry, StepKind, StepLabel};
use crate::message::{ActivationId, RUNS_INBOX, RunAddress, cancel_attempts};
use crate::policy::ExternalStep;
use crate::run::{Run, Suspension, SuspensionCause};
use crate::value::Value;

/// A commit that has recorded this many bytes takes no more transactional steps.
const MAX_RECORDED_BYTES_PER_COMMIT: usize = 4 << 20;

scoped_tls_hkt::scoped_thread_local!(
    /// The transaction in which a workflow is being polled. It lets a step's closure borrow locals.
    pub(crate) static mut TRANSACTION: Transaction
);

scoped_tls_hkt::scoped_thread_local!(
    /// The machine of the workflow that is being polled, for `join_all`, which has no context.
    pub(crate) static MACHINE: SharedMachine
);

/// It is never locked while application code runs.
pub(crate) type SharedMachine = Arc<Mutex<Machine>>;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    pub(crate) max_history_events: u32,
    pub(crate) max_history_bytes: u64,
    pub(crate) max_steps_per_commit: u32,
    pub(crate) allows_async_steps: bool,
}

impl Limits {
    pub(crate) fn is_history_full(&self, run: &Run) -> bool {
        run.record.event_count >= self.max_history_events
            || run.record.history_bytes >= self.max_history_bytes
    }
}

/// Why an execution cannot be polled again.
pub(crate) enum Exit {
    Finished(Completion),
    ContinuedAsNew(Value),
    Suspended(Suspension),
    /// One of the run's own steps has terminated it.
    Terminated,
    /// A replay outside a transaction has reached a new step.
    NeedsTransaction,
    /// The transaction must not commit.
    Failed(Error),
}

/// The state of one step that the code has created.
struct Slot {
    label: StepLabel,
    completion: Option<Completion>,
    /// With the activation that created the step, or `None` if it was replayed, and so is committed.
    external: Option<(ExternalStep, Option<ActivationId>)>,
    has_timer: bool,
    /// The last poll of the workflow that waited for it.
    last_poll: u64,
}

/// A step that the code is creating.
pub(crate) struct NewStep {
    pub(crate) label: StepLabel,
    pub(crate) external: Option<ExternalStep>,
    pub(crate) has_timer: bool,
}

/// What starting a step has staged.
#[derive(Default)]
pub(crate) struct StepStart {
    pub(crate) detail: Option<String>,
    pub(crate) completion: Option<Completion>,
}

/// Pending work of a step that was dropped.
enum DroppedWork {
    Timer(u64),
    Attempts(u64),
}

/// The transaction that is advancing the run.
pub(crate) struct Activation {
    pub(crate) run: Run,
    immediate_step_count: u32,
    recorded_bytes: usize,
    /// The commit is full, so the next input waits for the next one.
    pub(crate) is_full: bool,
}

impl Activation {
    pub(crate) fn new(run: Run) -> Self {
        Self { run, immediate_step_count: 0, recorded_bytes: 0, is_full: false }
    }
}

/// One reason that a poll of the workflow was pending.
#[derive(PartialEq, Eq)]
pub(crate) enum Wait {
    /// The result of the step with this slot index.
    Slot(usize),
    /// A wait that every poll must repeat, as one for a signal must to set [`AwaitedKinds`].
    Other,
}

/// What the last poll of the workflow waited for.
#[derive(Default)]
struct AwaitedKinds {
    has_wait: bool,
    has_signal: bool,
    /// A transactional step whose result is the next commit's input.
    has_deferred_result: bool,
}

pub(crate) struct Machine {
    pub(crate) address: RunAddress,
    pub(crate) workflow: String,
    pub(crate) limits: Limits,
    pub(crate) activation: Option<Activation>,
    pub(crate) exit: Option<Exit>,
    /// The thread that is inside the workflow function, and not inside a step's closure.
    pub(crate) polling_thread: Option<ThreadId>,
    dropped_work: Vec<DroppedWork>,
    /// The index of each signal that did not decode, and the error.
    pub(crate) discarded_signals: Vec<(u32, String)>,
    pub(crate) loaded_event_count: u32,
    pub(crate) external_step_count: usize,
    /// The changes for which `is_patched` has returned `false`, as it then always must.
    pub(crate) unpatched_changes: BTreeSet<String>,
    pub(crate) first_step: u64,
    slots: Vec<Slot>,
    /// The recorded steps that the code has not created again yet.
    recorded_steps: VecDeque<(StepLabel, Option<Completion>)>,
    inputs: VecDeque<HistoryEntry>,
    /// The delivered signals that no step has consumed, with their indexes.
    signals: BTreeMap<String, VecDeque<(u32, Value)>>,
    is_cancel_pending: bool,
    pub(crate) poll_count: u64,
    /// The waits of the current poll, in order.
    pub(crate) waits: Vec<Wait>,
    /// The slot whose result is the input of the current poll.
    ended_slot: Option<usize>,
    /// The steps that this poll of the workflow waited for get `Error::Cancelled` in the next.
    interrupted_poll: Option<u64>,
    first_awaited_slot: Option<usize>,
    awaited_kinds: AwaitedKinds,
}

impl Machine {
    pub(crate) fn new(run: &Run, limits: Limits) -> Self {
        Self {
            address: run.address.clone(),
            workflow: run.record.workflow.clone(),
            limits,
            activation: None,
            exit: None,
            polling_thread: None,
            dropped_work: Vec::new(),
            discarded_signals: Vec::new(),
            loaded_event_count: 0,
            external_step_count: 0,
            unpatched_changes: BTreeSet::new(),
            first_step: run.record.first_step,
            slots: Vec::new(),
            recorded_steps: VecDeque::new(),
            inputs: VecDeque::new(),
            signals: BTreeMap::new(),
            is_cancel_pending: false,
            poll_count: 0,
            waits: Vec::new(),
            ended_slot: None,
            interrupted_poll: None,
            first_awaited_slot: None,
            awaited_kinds: AwaitedKinds::default(),
        }
    }

    /// Adds the next event of the history. Returns the workflow's input if it is the first.
    pub(crate) fn load_event(&mut self, entry: HistoryEntry) -> Option<Value> {
        self.loaded_event_count = entry.index + 1;
        match entry.event {
            Event::Started { input } => return Some(input),
            Event::StepStarted { label, completion, .. } => {
                self.recorded_steps.push_back((label, completion));
            }
            Event::SignalDiscarded { index, .. } => {
                if let Ok(position) = self.inputs.binary_search_by_key(&index, |it| it.index) {
                    self.inputs.remove(position);
                }
            }
            _ => self.inputs.push_back(entry),
        }
        None
    }

    /// Keeps the first reason to stop, since later ones follow from it.
    pub(crate) fn stop(&mut self, exit: Exit) {
        self.exit.get_or_insert(exit);
    }

    pub(crate) fn suspend(&mut self, cause: SuspensionCause, message: String) {
        self.stop(Exit::Suspended(cause.with_message(message)));
    }

    pub(crate) fn is_inside_workflow(&self) -> bool {
        self.polling_thread == Some(thread::current().id())
    }

    pub(crate) fn get_next_step(&self) -> u64 {
        self.get_step_number(self.slots.len())
    }

    pub(crate) fn get_step_number(&self, index: usize) -> u64 {
        self.first_step.saturating_add(index as u64)
    }

    /// Returns the step that the code must create next, or `None` once the replay has passed them all.
    pub(crate) fn peek_recorded_step(&self) -> Option<&StepLabel> {
        self.recorded_steps.front().map(|(label, _)| label)
    }

    /// Suspends the run if a recorded step remains, although the code does `action`.
    pub(crate) fn check_replay_ended(&mut self, action: &str) {
        if let Some(recorded) = self.peek_recorded_step() {
            let step = self.get_next_step();
            let message = format!("step {step} is recorded as {recorded}, but the code {action}");
            self.suspend(SuspensionCause::Mismatch, message);
        }
    }

    /// Matches `step` with the next recorded one, and returns the index of its slot.
    pub(crate) fn replay_step(&mut self, step: &NewStep) -> Option<usize> {
        if self.peek_recorded_step() != Some(&step.label) {
            self.check_replay_ended(&format!("runs {}", step.label));
            return None;
        }
        let (label, completion) = self.recorded_steps.pop_front()?;
        Some(self.add_slot(step, label, completion, None))
    }

    /// Returns the activation in which a new step can start, or else stops the execution.
    pub(crate) fn admit_step(&mut self, label: &StepLabel) -> Option<ActivationId> {
        let Some(Activation { run, .. }) = &self.activation else {
            self.stop(Exit::NeedsTransaction);
            return None;
        };
        if !self.limits.is_history_full(run) {
            return Some(run.record.activation);
        }
        self.suspend_at_history_limit(&format!("step {}, {label},", self.get_next_step()));
        None
    }

    /// Returns the suspension of a run that waits for a signal which its full history would refuse.
    pub(crate) fn check_signal_fits(&mut self) -> Option<Exit> {
        let is_refused = |it: &Activation| !it.is_full && self.limits.is_history_full(&it.run);
        if self.awaited_kinds.has_signal && self.activation.as_ref().is_some_and(is_refused) {
            self.suspend_at_history_limit("the signal that it waits for");
        }
        self.exit.take()
    }

    fn suspend_at_history_limit(&mut self, event: &str) {
        let Some(Activation { run, .. }) = &self.activation else { return };
        let message = format!(
            "{event} does not fit in a history of {} events and {} bytes: \
             `max_history_events` is {} and `max_history_bytes` is {}. Use `continue_as_new`",
            run.record.event_count,
            run.record.history_bytes,
            self.limits.max_history_events,
            self.limits.max_history_bytes,
        );
        self.suspend(SuspensionCause::HistoryLimit, message);
    }

    /// Records a new step, and returns the index of its slot. If that fills the commit, its result
    /// is recorded as an input, so that the workflow blocks in a replay too.
    pub(crate) fn record_step(
        &mut self,
        tx: &mut Transaction,
        new_step: &NewStep,
        StepStart { detail, mut completion }: StepStart,
    ) -> Result<usize> {
        // A replay ignores the drops that precede a recorded step.
        self.cancel_dropped_work(tx)?;
        let (step, label) = (self.get_next_step(), new_step.label.clone());
        let max_step_count = self.limits.max_steps_per_commit;
        let activation = self.activation.as_mut().ok_or(onceward::Error::Closed)?;
        activation.immediate_step_count += u32::from(completion.is_some());
        let deferred = completion.take_if(|_| {
            activation.immediate_step_count >= max_step_count
                || activation.recorded_bytes >= MAX_RECORDED_BYTES_PER_COMMIT
        });
        activation.is_full |= deferred.is_some();
        activation.run.record.failure_count = 0;
        let created_by = Some(activation.run.record.activation);
        let event = Event::StepStarted {
            step,
            label: label.clone(),
            detail,
            completion: completion.clone(),
        };
        self.append(tx, event)?;
        if let Some(completion) = deferred {
            self.append_input(tx, Event::StepEnded { step, completion })?;
        }
        Ok(self.add_slot(new_step, label, completion, created_by))
    }

    pub(crate) fn append(&mut self, tx: &mut Transaction, event: Event) -> Result<HistoryEntry> {
        let activation = self.activation.as_mut().ok_or(onceward::Error::Closed)?;
        activation.recorded_bytes += event.get_size();
        let entry = activation.run.append(tx, event)?;
        self.loaded_event_count = activation.run.record.event_count;
        Ok(entry)
    }

    pub(crate) fn append_input(&mut self, tx: &mut Transaction, event: Event) -> Result<()> {
        self.append(tx, event).map(|entry| self.inputs.push_back(entry))
    }

    fn add_slot(
        &mut self,
        step: &NewStep,
        label: StepLabel,
        completion: Option<Completion>,
        created_by: Option<ActivationId>,
    ) -> usize {
        let external = step.external.clone().map(|external| (external, created_by));
        self.external_step_count += usize::from(external.is_some());
        self.slots.push(Slot {
            label,
            completion,
            external,
            has_timer: step.has_timer,
            last_poll: 0,
        });
        self.slots.len() - 1
    }

    pub(crate) fn get_label(&self, index: usize) -> &StepLabel {
        &self.slots[index].label
    }

    /// Takes the result of a step that has ended. The slot stays marked as ended.
    pub(crate) fn take_completion(&mut self, index: usize) -> Option<Completion> {
        self.slots[index].completion.as_mut().map(|it| std::mem::replace(it, Completion::Elapsed))
    }

    fn find_slot_index(&self, step: u64) -> Option<usize> {
        let index = usize::try_from(step.checked_sub(self.first_step)?).ok()?;
        (index < self.slots.len()).then_some(index)
    }

    /// Returns an external step that has no result and is not dropped, with its activation.
    pub(crate) fn find_external_step(
        &self,
        step: u64,
    ) -> Option<(ExternalStep, Option<ActivationId>)> {
        let slot = &self.slots[self.find_slot_index(step)?];
        slot.external.as_ref().filter(|_| slot.completion.is_none()).cloned()
    }

    /// Ends the slot of a step that has returned or been dropped. The caller must drop the
    /// returned closure after it has unlocked the machine.
    #[must_use]
    pub(crate) fn release_slot(&mut self, index: usize) -> Option<ExternalStep> {
        let (step, slot) = (self.get_step_number(index), &mut self.slots[index]);
        let external = slot.external.take().map(|(external, _)| external);
        self.external_step_count -= usize::from(external.is_some());
        // While recorded steps remain, an earlier activation has seen this drop.
        if slot.completion.replace(Completion::Elapsed).is_none() && self.recorded_steps.is_empty()
        {
            self.dropped_work.extend(slot.has_timer.then_some(DroppedWork::Timer(step)));
            self.dropped_work.extend(external.is_some().then_some(DroppedWork::Attempts(step)));
        }
        external
    }

    /// Removes the timers and the attempts of the steps that have been dropped.
    pub(crate) fn cancel_dropped_work(&mut self, tx: &mut Transaction) -> Result<()> {
        let make_key = |step| self.address.to_step(step).make_key();
        for work in self.dropped_work.drain(..) {
            match work {
                DroppedWork::Timer(step) => _ = tx.cancel_timer(RUNS_INBOX, &make_key(step)?)?,
                DroppedWork::Attempts(step) => cancel_attempts(tx, &make_key(step)?)?,
            }
        }
        Ok(())
    }

    /// Notes that the workflow waits for a step. Returns `true` if the cancellation interrupts that.
    pub(crate) fn await_slot(&mut self, index: usize) -> bool {
        let slot = &mut self.slots[index];
        let is_wait = slot.label.kind.is_wait();
        if is_wait && self.interrupted_poll == Some(slot.last_poll) {
            slot.last_poll = 0;
            return true;
        }
        slot.last_poll = self.poll_count;
        self.first_awaited_slot.get_or_insert(index);
        self.awaited_kinds.has_wait |= is_wait;
        let is_signal = slot.label.kind == StepKind::Signal;
        self.waits.push(if is_signal { Wait::Other } else { Wait::Slot(index) });
        self.awaited_kinds.has_signal |= is_signal;
        self.awaited_kinds.has_deferred_result |= !is_wait;
        false
    }

    /// Consumes the oldest signal that the step waits for.
    pub(crate) fn take_signal(&mut self, index: usize) -> Option<(u32, Value)> {
        let label = Some(&self.slots[index].label).filter(|it| it.kind == StepKind::Signal)?;
        self.signals.get_mut(&label.name)?.pop_front()
    }

    pub(crate) fn begin_poll(&mut self) {
        self.poll_count += 1;
        self.waits.clear();
        (self.first_awaited_slot, self.awaited_kinds) = Default::default();
        self.polling_thread = Some(thread::current().id());
    }

    pub(crate) fn end_poll(&mut self) {
        (self.polling_thread, self.interrupted_poll, self.ended_slot) = (None, None, None);
    }

    /// Returns the slot whose result is the input of this poll, unless a cancellation is pending.
    /// That interrupts only the steps that the poll waits for, so none may be skipped.
    pub(crate) fn get_ended_slot(&self) -> Option<usize> {
        self.ended_slot.filter(|_| !self.is_cancel_pending)
    }

    pub(crate) fn get_awaited_step(&self) -> Option<&StepLabel> {
        self.first_awaited_slot.map(|index| &self.slots[index].label)
    }

    /// Describes the position of the code, by the steps before and after it.
    pub(crate) fn describe_position(&self) -> String {
        let step = self.get_next_step();
        let previous = self.slots.last().map_or("before its first step".into(), |slot| {
            format!("after step {}, {}", step - 1, slot.label)
        });
        match self.peek_recorded_step() {
            Some(next) => format!("{previous}, where step {step} is recorded as {next}"),
            None => previous,
        }
    }

    /// Delivers a pending cancellation if the workflow is in a wait, and returns `true` if so.
    pub(crate) fn interrupt_waits(&mut self) -> bool {
        // A branch that is between two commits would otherwise enter its wait afterwards.
        let AwaitedKinds { has_wait, has_deferred_result, .. } = self.awaited_kinds;
        let is_interrupted = self.is_cancel_pending && has_wait && !has_deferred_result;
        if is_interrupted {
            (self.is_cancel_pending, self.interrupted_poll) = (false, Some(self.poll_count));
        }
        is_interrupted
    }

    /// Delivers the next input. Returns `false` if there is none, or if it shows a mismatch.
    pub(crate) fn deliver_input(&mut self) -> bool {
        let Some(HistoryEntry { index, event, .. }) = self.inputs.pop_front() else {
            self.check_blocked_code();
            return false;
        };
        match event {
            Event::StepEnded { step, completion } => match self.find_slot_index(step) {
                Some(index) => {
                    self.slots[index].completion.get_or_insert(completion);
                    self.ended_slot = Some(index);
                }
                None => self.check_blocked_code(),
            },
            Event::SignalReceived { name, value } => {
                self.signals.entry(name).or_default().push_back((index, value));
            }
            Event::CancelRequested => self.is_cancel_pending = true,
            Event::Started { .. } | Event::StepStarted { .. } | Event::SignalDiscarded { .. } => {}
        }
        self.exit.is_none()
    }

    fn check_blocked_code(&mut self) {
        if let (Some(_), Some(awaited)) = (self.peek_recorded_step(), self.get_awaited_step()) {
            self.check_replay_ended(&format!("still waits for {awaited}"));
        }
    }

    /// Returns the signals and the cancellation that the workflow has not received, in order.
    pub(crate) fn take_unconsumed_inputs(&mut self) -> Vec<Event> {
        let mut signals = BTreeMap::new();
        for (name, values) in std::mem::take(&mut self.signals) {
            let to_event =
                |(index, value)| (index, Event::SignalReceived { name: name.clone(), value });
            signals.extend(values.into_iter().map(to_event));
        }
        let undelivered = self.inputs.drain(..).map(|entry| entry.event);
        let undelivered = undelivered.filter(|event| !matches!(event, Event::StepEnded { .. }));
        let cancellation = self.is_cancel_pending.then_some(Event::CancelRequested);
        signals.into_values().chain(cancellation).chain(undelivered).collect()
    }
}
