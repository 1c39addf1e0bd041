//! An activation: the transaction that records one message of a run, and advances its workflow.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use onceward::{Backoff, Timestamp, Transaction, View};

use crate::cache::Cache;
use crate::control::finish_run;
use crate::error::{Result, truncate_reason};
use crate::execution::{Execution, WorkflowFunction};
use crate::history::{Completion, Event};
use crate::machine::{Activation, Exit, Limits, Machine};
use crate::maintenance::schedule_removal;
use crate::message::{
    AttemptProgress, AttemptRequest, EndedAttempt, RUNS_INBOX, RunInput, RunMessage,
};
use crate::run::{CancelState, Run, Suspension, SuspensionCause};
use crate::running_calls::RunningCalls;
use crate::value::Value;

/// A shorter history replays in microseconds, so its run waits without a cached execution.
const MIN_CACHED_EVENT_COUNT: u32 = 32;
/// The delays between the retries of a step that has failed in its transaction.
const STEP_FAILURE_BACKOFF: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_mins(5));

/// The workflows of one engine.
pub(crate) struct Runtime {
    pub(crate) functions: HashMap<&'static str, WorkflowFunction>,
    pub(crate) cache: Cache,
    pub(crate) running_calls: RunningCalls,
    pub(crate) limits: Limits,
    pub(crate) retention: Duration,
    /// Known only once the engine has opened.
    pub(crate) has_spawner: AtomicBool,
}

impl Runtime {
    pub(crate) fn handle_message(&self, tx: &mut Transaction, message: RunMessage) -> Result<()> {
        match self.record_message(tx, message)? {
            Some(mut run) if run.record.suspension.is_some() => self.save(tx, &mut run),
            Some(run) => self.advance(tx, run),
            None => Ok(()),
        }
    }

    /// Records a message whose activations keep failing, and suspends its run without running it.
    pub(crate) fn abort_message(
        &self,
        tx: &mut Transaction,
        message: RunMessage,
        error: &str,
    ) -> Result<()> {
        let Some(mut run) = self.record_message(tx, message)? else { return Ok(()) };
        let message = format!("advancing the run has failed repeatedly: {error}");
        self.suspend(tx, &mut run, SuspensionCause::Aborted.with_message(message))
    }

    pub(crate) fn load_execution(&self, view: &View, run: &Run) -> Result<Execution> {
        let limits =
            Limits { allows_async_steps: self.has_spawner.load(Ordering::Relaxed), ..self.limits };
        Execution::load(view, run, self.functions.get(run.record.workflow.as_str()), limits)
    }

    /// Applies `message` to its run, and returns the run unless it has finished.
    fn record_message(&self, tx: &mut Transaction, message: RunMessage) -> Result<Option<Run>> {
        let mut run = match Run::find_at(tx, &message.run)? {
            Some(run) if !run.is_finished() => run,
            run => {
                self.cache.remove(message.run.token);
                if let (Some(run), RunInput::Wake) = (run, message.input) {
                    schedule_removal(tx, &run, self.retention)?;
                }
                return Ok(None);
            }
        };
        let record = &mut run.record;
        match message.input {
            RunInput::Wake => {}
            RunInput::Retry => {
                record.suspension.take_if(|it| it.cause == SuspensionCause::StepFailed);
                run.save(tx)?;
            }
            RunInput::AttemptEnded(attempt) => record.ended_attempts.push(attempt),
            // The step is from before a continue-as-new.
            RunInput::Event(Event::StepEnded { step, .. }) if step < record.first_step => {}
            RunInput::Event(event) => {
                if matches!(event, Event::StepEnded { .. }) {
                    record.last_error = None;
                }
                run.append(tx, event)?;
            }
        }
        Ok(Some(run))
    }

    fn advance(&self, tx: &mut Transaction, mut run: Run) -> Result<()> {
        let mut execution = match self.cache.take(&run) {
            Some(execution) => execution.load_new_events(tx, &run).map(|_| execution)?,
            None => self.load_execution(tx, &run)?,
        };
        run.record.activation = tx.generate_random();
        execution.machine.lock().activation = Some(Activation::new(run));
        let mut exit = execution.drive(Some(tx))?;
        if exit.is_none() && retry_attempts(tx, &mut execution.machine.lock())? {
            exit = execution.drive(Some(tx))?;
        }
        record_discarded_signals(tx, &mut execution.machine.lock())?;
        // Checked after the last event of this activation, since any event can fill the history.
        let exit = exit.or_else(|| execution.machine.lock().check_signal_fits());
        if exit.is_some() {
            execution.drop_future();
        }

        let shared_machine = execution.machine.clone();
        let mut machine = shared_machine.lock();
        // The steps of a suspended run continue, although its future has been dropped.
        if matches!(exit, None | Some(Exit::Finished(_) | Exit::ContinuedAsNew(_))) {
            machine.cancel_dropped_work(tx)?;
        }
        let Activation { mut run, is_full, .. } =
            machine.activation.take().ok_or(onceward::Error::Closed)?;
        // One of its own steps may have cancelled it.
        if run.record.cancel_state == CancelState::None {
            let stored = Run::find_at(tx, &run.address)?;
            run.record.cancel_state = stored.map_or(CancelState::None, |it| it.record.cancel_state);
        }
        run.record.waiting_for = machine.get_awaited_step().filter(|_| exit.is_none()).cloned();
        let needs_cache = exit.is_none()
            && (is_full
                || machine.external_step_count > 0
                || run.record.event_count >= MIN_CACHED_EVENT_COUNT);
        match exit {
            None | Some(Exit::NeedsTransaction) => {
                if is_full {
                    run.address.send(tx, RunInput::Wake)?;
                }
                self.save(tx, &mut run)?;
            }
            Some(Exit::Finished(completion)) => {
                finish_run(tx, &mut run, completion)?;
                schedule_removal(tx, &run, self.retention)?;
            }
            Some(Exit::ContinuedAsNew(input)) => {
                self.continue_as_new(tx, &mut run, &mut machine, input)?
            }
            Some(Exit::Suspended(suspension)) => self.suspend(tx, &mut run, suspension)?,
            Some(Exit::Terminated) => save_history_size(tx, &mut run)?,
            Some(Exit::Failed(error)) => return Err(error),
        }
        drop(machine);
        if needs_cache {
            self.cache.insert(&run, execution);
        } else {
            self.cache.remove(run.record.token);
        }
        Ok(())
    }

    fn save(&self, tx: &mut Transaction, run: &mut Run) -> Result<()> {
        run.record.is_history_full = self.limits.is_history_full(run);
        run.save(tx)
    }

    fn suspend(&self, tx: &mut Transaction, run: &mut Run, suspension: Suspension) -> Result<()> {
        let (address, record) = (&run.address, &mut run.record);
        tx.report_error(
            RUNS_INBOX,
            &address.id,
            format!("the run is suspended: {}", suspension.message),
        );
        if suspension.cause == SuspensionCause::StepFailed {
            record.failure_count = record.failure_count.saturating_add(1);
            let delay = STEP_FAILURE_BACKOFF.delay(record.failure_count, tx.generate_random());
            let timer =
                address.make_envelope(address.make_prefix()?.child("retry")?, RunInput::Retry)?;
            tx.set_timer(RUNS_INBOX, timer, tx.now() + delay)?;
        }
        record.suspension = Some(suspension);
        self.save(tx, run)
    }

    fn continue_as_new(
        &self,
        tx: &mut Transaction,
        run: &mut Run,
        machine: &mut Machine,
        input: Value,
    ) -> Result<()> {
        run.clear_history(tx)?;
        for event in [Event::Started { input }].into_iter().chain(machine.take_unconsumed_inputs())
        {
            run.append(tx, event)?;
        }
        let record = &mut run.record;
        (record.first_step, record.last_error) = (machine.get_next_step(), None);
        record.ended_attempts.clear();
        // The workflow has chosen to outlive that cancellation, so it can be cancelled again.
        if record.cancel_state == CancelState::Delivered {
            record.cancel_state = CancelState::None;
        }
        run.address.send(tx, RunInput::Wake)?;
        self.save(tx, run)
    }
}

/// Schedules the next attempt of each external step that needs one. Returns `true` if it has ended
/// a step instead, so that the workflow has a new input.
fn retry_attempts(tx: &mut Transaction, machine: &mut Machine) -> Result<bool> {
    let Some(Activation { run, .. }) = &mut machine.activation else { return Ok(false) };
    let (ended_attempts, now) = (std::mem::take(&mut run.record.ended_attempts), tx.now());
    let (current_activation, mut last_error, mut has_ended_step) =
        (run.record.activation, None, false);
    for EndedAttempt { step, mut progress, error } in ended_attempts {
        let Some((external, created_by)) = machine.find_external_step(step) else { continue };
        let mut time = None;
        if let Some(error) = error {
            let first_failed_at = progress.first_failed_at.map_or(now, Timestamp::from);
            let failure_count = progress.failure_count.saturating_add(1);
            if external.policy.is_exhausted(failure_count, now.since(first_failed_at)) {
                let reason =
                    truncate_reason(format!("attempt {failure_count}, the last, failed: {error}"));
                let completion = Completion::Unconfirmed(reason);
                machine.append_input(tx, Event::StepEnded { step, completion })?;
                has_ended_step = true;
                continue;
            }
            progress =
                AttemptProgress { failure_count, first_failed_at: Some(first_failed_at.into()) };
            time = Some(now + external.policy.backoff.delay(failure_count, tx.generate_random()));
            last_error = Some(error);
        }
        let (address, activation) =
            (machine.address.to_step(step), created_by.unwrap_or(current_activation));
        AttemptRequest { address, progress, activation }.send(tx, external.get_inbox(), time)?;
    }
    if let (Some(Activation { run, .. }), Some(error)) = (&mut machine.activation, last_error) {
        run.record.last_error = Some(error);
    }
    Ok(has_ended_step)
}

fn record_discarded_signals(tx: &mut Transaction, machine: &mut Machine) -> Result<()> {
    for (index, reason) in std::mem::take(&mut machine.discarded_signals) {
        tx.report_error(
            RUNS_INBOX,
            &machine.address.id,
            format!("a signal is discarded: {reason}"),
        );
        machine.append(tx, Event::SignalDiscarded { index, reason })?;
    }
    Ok(())
}

/// Makes the record of a run that its own step has terminated cover the events of this activation.
fn save_history_size(tx: &mut Transaction, run: &mut Run) -> Result<()> {
    let Some(mut stored) = Run::find_at(tx, &run.address)? else { return run.clear_history(tx) };
    stored.record.event_count = run.record.event_count;
    stored.record.history_bytes = run.record.history_bytes;
    stored.save(tx)
}
