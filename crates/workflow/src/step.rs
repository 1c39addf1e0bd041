//! Starting or replaying a step, and the future for its result.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};

use onceward::{Failure, MessageId, Reject, Transaction};

use crate::error::{Error, Result, catch_panic, check_name, truncate_reason};
use crate::history::{Completion, StepKind, StepLabel};
use crate::machine::{Exit, NewStep, SharedMachine, StepStart, TRANSACTION};
use crate::message::{ActivationId, StepAddress};
use crate::run::{Run, SuspensionCause};
use crate::value::Value;

/// Converts a step's value, which is `None` if its timer has elapsed.
pub(crate) type Decoder<T> = fn(Option<&Value>) -> Result<T>;

/// A future for the result of a step. The step starts when it is created, not when it is awaited.
///
/// Dropping it ends a sleep, a wait for a signal, or the attempts of an external step. A send or a
/// child run continues. After [`Error::Cancelled`] or a lost [`select`](crate::select), a step
/// that was awaited as `&mut step` can be awaited again.
#[must_use = "await the step, or its result is lost"]
pub struct Step<T> {
    machine: SharedMachine,
    state: State<T>,
    decode: Decoder<T>,
    child_id: Option<MessageId>,
}

enum State<T> {
    /// The index of its slot in the machine.
    Started(usize),
    /// A result that is not part of the history.
    Unrecorded(Result<T>),
    /// It has returned, or the execution has stopped.
    Inert,
}

impl<T> Step<T> {
    /// Replays `step` if it is recorded. Otherwise stages it with `start`, and records it.
    pub(crate) fn new(
        machine: &SharedMachine,
        step: NewStep,
        decode: Decoder<T>,
        start: impl FnOnce(&mut Transaction, &StepAddress, ActivationId) -> Result<StepStart, Failure>,
    ) -> Self {
        let state = if machine.lock().is_inside_workflow() {
            replay_or_start(machine, &step, start).map_or(State::Inert, State::Started)
        } else {
            State::Unrecorded(Err(Error::OutsideWorkflow(step.label.name)))
        };
        Self { machine: machine.clone(), state, decode, child_id: None }
    }

    pub(crate) fn from_unrecorded(machine: &SharedMachine, decode: Decoder<T>, value: T) -> Self {
        Self {
            machine: machine.clone(),
            state: State::Unrecorded(Ok(value)),
            decode,
            child_id: None,
        }
    }

    pub(crate) fn with_child_id(mut self, id: &MessageId) -> Self {
        self.child_id = Some(id.clone());
        self
    }

    fn poll_slot(&mut self, index: usize) -> Poll<Result<T>> {
        let mut machine = self.machine.lock();
        if !machine.is_inside_workflow() {
            let name = machine.get_label(index).name.clone();
            return Poll::Ready(Err(Error::OutsideWorkflow(name)));
        }
        while machine.exit.is_none() {
            let (signal_index, completion) = match machine.take_signal(index) {
                Some((signal_index, value)) => (Some(signal_index), Completion::Returned(value)),
                None => match machine.take_completion(index) {
                    Some(completion) => (None, completion),
                    None if machine.await_slot(index) => return Poll::Ready(Err(Error::Cancelled)),
                    None => break,
                },
            };
            let label = machine.get_label(index).clone();
            drop(machine);
            let error = match self.convert(&label, completion) {
                Ok(result) => {
                    self.release();
                    return Poll::Ready(result);
                }
                Err(error) => error,
            };
            machine = self.machine.lock();
            match signal_index {
                // If recorded steps remain, earlier code has decoded it.
                Some(signal_index) if machine.peek_recorded_step().is_none() => {
                    machine
                        .discarded_signals
                        .push((signal_index, truncate_reason(error.to_string())));
                }
                _ => {
                    let step = machine.get_step_number(index);
                    machine
                        .suspend(SuspensionCause::Codec, format!("step {step}, {label}: {error}"));
                }
            }
        }
        Poll::Pending
    }

    /// Returns the result for the workflow, or fails if the recorded value does not decode.
    fn convert(&self, label: &StepLabel, completion: Completion) -> Result<Result<T>> {
        let step = || label.name.clone();
        let value = match (completion, &self.child_id) {
            (Completion::Elapsed, _) => return (self.decode)(None).map(Ok),
            (Completion::Returned(value), _) => Ok(value),
            (completion, Some(id)) => completion.into_run_output(id),
            (Completion::Failed { reason, code }, None) => {
                Err(Error::Rejected { step: step(), reject: Reject::new(reason).with_code(code) })
            }
            (Completion::Unconfirmed(reason), None) => {
                Err(Error::Unconfirmed { step: step(), reason })
            }
            (other, None) => {
                return Err(
                    onceward::Error::Malformed(format!("the step ended as {other:?}")).into()
                );
            }
        };
        value.map_or_else(|error| Ok(Err(error)), |value| (self.decode)(Some(&value)).map(Ok))
    }

    fn release(&mut self) {
        if let State::Started(index) = std::mem::replace(&mut self.state, State::Inert) {
            let closure = self.machine.lock().release_slot(index);
            drop(closure);
        }
    }
}

/// Returns the index of the step's slot, or `None` if the execution has stopped.
fn replay_or_start(
    shared: &SharedMachine,
    step: &NewStep,
    start: impl FnOnce(&mut Transaction, &StepAddress, ActivationId) -> Result<StepStart, Failure>,
) -> Option<usize> {
    let mut machine = shared.lock();
    if machine.exit.is_some() {
        return None;
    }
    if machine.peek_recorded_step().is_some() {
        return machine.replay_step(step);
    }
    let (activation, label) = (machine.admit_step(&step.label)?, &step.label);
    let address = machine.address.to_step(machine.get_next_step());
    let polling_thread = machine.polling_thread.take();
    drop(machine);

    TRANSACTION.with(|tx| {
        let result = tx.with_savepoint(|tx| {
            if !matches!(label.kind, StepKind::Sleep | StepKind::Time | StepKind::Random) {
                check_name("step name", &label.name)?;
            }
            catch_panic(|| start(tx, &address, activation))?
        });
        let result = result.or_else(|failure| {
            let completion = Some(Completion::from_step_failure(failure)?);
            Ok::<_, String>(StepStart { detail: None, completion })
        });

        let mut machine = shared.lock();
        machine.polling_thread = polling_thread;
        let start = result.map_err(|error| {
            let message = format!("step {}, {label}, failed: {error}", address.step);
            machine.suspend(SuspensionCause::StepFailed, message);
        });
        let index = machine.record_step(tx, step, start.ok()?).and_then(|index| {
            // A send can run a sink or a hook.
            if matches!(label.kind, StepKind::Transaction | StepKind::Send)
                && Run::find_at(tx, &address.run)?.is_none_or(|run| run.is_finished())
            {
                machine.stop(Exit::Terminated);
            }
            Ok(index)
        });
        index.map_err(|error| machine.stop(Exit::Failed(error))).ok()
    })
}

/// The result is never pinned.
impl<T> Unpin for Step<T> {}

impl<T> Future for Step<T> {
    type Output = Result<T>;

    /// It keeps no waker, because the workflow is polled after each input.
    fn poll(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<Result<T>> {
        if let State::Started(index) = self.state {
            return self.poll_slot(index);
        }
        match std::mem::replace(&mut self.state, State::Inert) {
            State::Unrecorded(result) => Poll::Ready(result),
            _ => Poll::Pending,
        }
    }
}

impl<T> Drop for Step<T> {
    fn drop(&mut self) {
        self.release();
    }
}

impl<T> fmt::Debug for Step<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Step").finish_non_exhaustive()
    }
}
