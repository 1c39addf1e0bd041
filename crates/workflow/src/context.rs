//! The argument of a workflow function, which creates its steps.

use std::borrow::Borrow;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use onceward::{Bytes, Envelope, Failure, MessageId, Reject, Timestamp, Transaction};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::client::{Signal, Workflow};
use crate::control::create_run;
use crate::error::{Error, Result};
use crate::history::{Completion, StepKind, StepLabel};
use crate::machine::{Exit, NewStep, SharedMachine, StepStart};
use crate::message::{AttemptProgress, AttemptRequest, RunInput};
use crate::policy::{Attempt, AttemptResult, ExternalStep, RetryPolicy, StepClosure};
use crate::run::{Run, SuspensionCause};
use crate::sends::send_awaited;
use crate::step::{Decoder, Step};
use crate::value::Value;

/// Creates the steps of one run.
///
/// A workflow function is replayed from its history, so it must be deterministic: it awaits only
/// [`Step`]s, and reaches the clock, the store and other services only through them.
#[derive(Clone)]
pub struct Context {
    machine: SharedMachine,
    id: MessageId,
    policy: RetryPolicy,
}

impl Context {
    pub(crate) fn new(machine: &SharedMachine, id: &MessageId) -> Self {
        Self { machine: machine.clone(), id: id.clone(), policy: RetryPolicy::default() }
    }

    /// The run's id, which a later run can have again.
    pub fn id(&self) -> &MessageId {
        &self.id
    }

    /// Returns an id for a send or a child. It is the same in each replay, and differs for each
    /// `name`, each run with this id, and each [`continue_as_new`](Self::continue_as_new).
    pub fn derive_id(&self, name: &str) -> Result<MessageId> {
        let machine = self.machine.lock();
        let generation = format!("from:{}", machine.first_step);
        Ok(machine.address.make_unique_run_id()?.child(generation)?.child(name)?)
    }

    /// A transactional step. The changes and sends of `work` commit with the record of its result,
    /// so they take effect exactly once.
    ///
    /// `work` is called at once, unless the step is being replayed. As in a handler, it must be short
    /// and have no other effects. If it fails, its changes are undone. A [`Reject`] is recorded, and
    /// returned as [`Error::Rejected`]. Any other error, or a panic, suspends the run until a retry.
    pub fn transact<T: Serialize + DeserializeOwned>(
        &self,
        name: &str,
        work: impl FnOnce(&mut Transaction) -> Result<T, Failure>,
    ) -> Step<T> {
        self.record(StepKind::Transaction, name, decode_value, work)
    }

    /// An external step that awaits on the engine's [spawner](onceward::Builder::spawner). It runs
    /// at least once, after the earlier steps are durable, and one result is recorded.
    ///
    /// `call` is cloned for each attempt. A [`Reject`] is returned as [`Error::Rejected`]. Any other
    /// error, a panic or a timeout is retried by the [policy](Self::with_policy), and finally
    /// returned as [`Error::Unconfirmed`].
    pub fn call<T, F>(
        &self,
        name: &str,
        call: impl FnOnce(Attempt) -> F + Clone + Send + Sync + 'static,
    ) -> Step<T>
    where
        T: Serialize + DeserializeOwned,
        F: Future<Output = Result<T, Failure>> + Send + 'static,
    {
        let closure = StepClosure::Async(Arc::new(move |attempt| {
            let call = call.clone()(attempt);
            Box::pin(async move { encode_attempt_result(call.await) })
        }));
        self.start_external(name, closure)
    }

    /// As [`call`](Self::call), for a closure that blocks. It runs on a thread of the engine.
    pub fn call_blocking<T: Serialize + DeserializeOwned>(
        &self,
        name: &str,
        call: impl Fn(Attempt) -> Result<T, Failure> + Send + Sync + 'static,
    ) -> Step<T> {
        let closure = move |attempt| encode_attempt_result(call(attempt));
        self.start_external(name, StepClosure::Blocking(Arc::new(closure)))
    }

    /// Returns a context for the same run, whose external steps have `policy`.
    pub fn with_policy(&self, policy: RetryPolicy) -> Self {
        Self { policy, ..self.clone() }
    }

    /// Sends a message as [`Transaction::send`] does, and waits for its outcome: the receiver's
    /// reply, [`Error::Rejected`] or [`Error::Unconfirmed`].
    pub fn send(&self, to: &str, envelope: impl Borrow<Envelope>) -> Step<Bytes> {
        let decode: Decoder<Bytes> =
            |value| Ok(decode_value::<serde_bytes::ByteBuf>(value)?.into_vec().into());
        Step::new(&self.machine, make_step(StepKind::Send, to), decode, |tx, step, _| {
            send_awaited(tx, step, to, envelope.borrow())?;
            Ok(make_wait(envelope.borrow().id()))
        })
    }

    /// Waits for `duration`, across restarts.
    pub fn sleep(&self, duration: Duration) -> Step<()> {
        self.start_timer(StepKind::Sleep, "", |_| Ok(()), |now| now + duration)
    }

    /// Waits until `time`, across restarts.
    pub fn sleep_until(&self, time: Timestamp) -> Step<()> {
        self.start_timer(StepKind::Sleep, "", |_| Ok(()), |_| time)
    }

    /// Waits for the oldest signal of this name that the workflow has not received, which may have
    /// been sent earlier. A step that is dropped consumes no signal.
    pub fn receive<T: Serialize + DeserializeOwned>(&self, signal: Signal<T>) -> Step<T> {
        let step = make_step(StepKind::Signal, signal.name());
        Step::new(&self.machine, step, decode_value, |_, _, _| Ok(StepStart::default()))
    }

    /// As [`receive`](Self::receive), but returns `None` after `timeout`.
    pub fn receive_timeout<T: Serialize + DeserializeOwned>(
        &self,
        signal: Signal<T>,
        timeout: Duration,
    ) -> Step<Option<T>> {
        let decode: Decoder<Option<T>> = |value| value.map(Value::decode).transpose();
        self.start_timer(StepKind::Signal, signal.name(), decode, |now| now + timeout)
    }

    /// Starts a child run, and waits for its result. This run's cancellation or termination passes to
    /// it. If another run has `id`, the step fails with [`Error::RunFailed`].
    pub fn run_child<I, O>(&self, workflow: Workflow<I, O>, id: &MessageId, input: &I) -> Step<O>
    where
        I: Serialize + DeserializeOwned,
        O: Serialize + DeserializeOwned,
    {
        let step = make_step(StepKind::Child, workflow.name());
        let step = Step::new(&self.machine, step, decode_value, |tx, step, _| {
            if Run::find(tx, id)?.is_some() {
                return Err(
                    Reject::new("the child did not start, because another run has its id").into()
                );
            }
            let child = create_run(tx, id, workflow.name(), Value::encode(input)?, Some(step))?;
            child.send(tx, RunInput::Wake)?;
            Ok(make_wait(id))
        });
        step.with_child_id(id)
    }

    /// Returns the engine's time, and records it.
    pub fn now(&self) -> Step<Timestamp> {
        self.record(StepKind::Time, "", decode_value, |tx| Ok(tx.now()))
    }

    /// Returns a random number, and records it. Do not use it as a secret.
    pub fn generate_random(&self) -> Step<u64> {
        self.record(StepKind::Random, "", decode_value, |tx| Ok(tx.generate_random()))
    }

    /// Marks a change to the code. Returns `false` for a run that passed this point before the
    /// change, so that it keeps the old branch, and otherwise records `change` and returns `true`.
    pub fn is_patched(&self, change: &str) -> Step<bool> {
        let is_other_step = |next: &StepLabel| next.kind != StepKind::Marker || next.name != change;
        let mut machine = self.machine.lock();
        if machine.peek_recorded_step().is_some_and(is_other_step) {
            machine.unpatched_changes.insert(change.to_owned());
        }
        let is_unpatched = machine.unpatched_changes.contains(change);
        drop(machine);
        if is_unpatched {
            return Step::from_unrecorded(&self.machine, decode_value, false);
        }
        self.record(StepKind::Marker, change, decode_value, |_| Ok(true))
    }

    /// Replaces [`is_patched`](Self::is_patched) once no run needs the old branch. It skips the
    /// marker of a run that has recorded one, and records none. Remove it when those have finished.
    pub fn deprecate_patch(&self, change: &str) -> Step<()> {
        let marker = make_step(StepKind::Marker, change);
        if self.machine.lock().peek_recorded_step() != Some(&marker.label) {
            return Step::from_unrecorded(&self.machine, |_| Ok(()), ());
        }
        Step::new(&self.machine, marker, |_| Ok(()), |_, _, _| Ok(StepStart::default()))
    }

    /// Restarts this run with `input` and an empty history. `workflow` must be the run's own. It
    /// keeps its id, its children, its callers and the signals that it has not received.
    ///
    /// It never returns, so write `return ctx.continue_as_new(WORKFLOW, &input).await`.
    pub async fn continue_as_new<I, O>(
        &self,
        workflow: Workflow<I, O>,
        input: &I,
    ) -> Result<O, Failure>
    where
        I: Serialize + DeserializeOwned,
    {
        self.stop_for_continuation(workflow.name(), Value::encode(input))?;
        std::future::pending().await
    }

    fn stop_for_continuation(&self, workflow: &str, input: Result<Value>) -> Result<()> {
        let mut machine = self.machine.lock();
        if !machine.is_inside_workflow() {
            return Err(Error::OutsideWorkflow("continue_as_new".into()));
        }
        machine.check_replay_ended("continues as new");
        match input {
            Ok(_) if machine.workflow != workflow => {
                let message =
                    format!("a run of {:?} cannot continue as {workflow:?}", machine.workflow);
                machine.suspend(SuspensionCause::Mismatch, message);
            }
            Ok(input) => machine.stop(Exit::ContinuedAsNew(input)),
            Err(error) => {
                machine.suspend(SuspensionCause::Codec, format!("the new input: {error}"))
            }
        }
        Ok(())
    }

    /// Creates a step whose result is known in the transaction that starts it.
    fn record<T: Serialize + DeserializeOwned>(
        &self,
        kind: StepKind,
        name: &str,
        decode: Decoder<T>,
        work: impl FnOnce(&mut Transaction) -> Result<T, Failure>,
    ) -> Step<T> {
        Step::new(&self.machine, make_step(kind, name), decode, |tx, _, _| {
            let completion = Completion::Returned(Value::encode(&work(tx)?)?);
            Ok(StepStart { detail: None, completion: Some(completion) })
        })
    }

    fn start_timer<T>(
        &self,
        kind: StepKind,
        name: &str,
        decode: Decoder<T>,
        get_deadline: impl FnOnce(Timestamp) -> Timestamp,
    ) -> Step<T> {
        let step = NewStep { has_timer: true, ..make_step(kind, name) };
        Step::new(&self.machine, step, decode, |tx, step, _| {
            let deadline = get_deadline(tx.now());
            step.set_timer(tx, deadline)?;
            Ok(make_wait(deadline))
        })
    }

    fn start_external<T: Serialize + DeserializeOwned>(
        &self,
        name: &str,
        closure: StepClosure,
    ) -> Step<T> {
        let is_runnable = matches!(closure, StepClosure::Blocking(_))
            || self.machine.lock().limits.allows_async_steps;
        let external = ExternalStep { closure, policy: self.policy };
        let inbox = external.get_inbox();
        let step = NewStep { external: Some(external), ..make_step(StepKind::External, name) };
        Step::new(&self.machine, step, decode_value, |tx, step, activation| {
            is_runnable.ok_or("it is async, so the engine's builder needs a `spawner`")?;
            self.policy.validate()?;
            let progress = AttemptProgress::default();
            AttemptRequest { address: step.clone(), progress, activation }.send(tx, inbox, None)?;
            Ok(StepStart::default())
        })
    }
}

fn make_step(kind: StepKind, name: &str) -> NewStep {
    NewStep { label: StepLabel { kind, name: name.to_owned() }, external: None, has_timer: false }
}

fn make_wait(detail: impl fmt::Display) -> StepStart {
    StepStart { detail: Some(detail.to_string()), completion: None }
}

fn decode_value<T: Serialize + DeserializeOwned>(value: Option<&Value>) -> Result<T> {
    let error =
        || onceward::Error::Malformed("the step has timed out, but the code has no timeout".into());
    value.ok_or_else(error)?.decode()
}

/// A result that cannot be recorded is not retried, because the call has taken effect.
fn encode_attempt_result<T: Serialize + DeserializeOwned>(
    result: Result<T, Failure>,
) -> AttemptResult {
    match result.map(|value| Value::encode(&value)) {
        Ok(Ok(value)) => Ok(Completion::Returned(value)),
        Ok(Err(error)) => {
            Ok(Completion::Unconfirmed(format!("its result cannot be recorded: {error}")))
        }
        Err(failure) => Completion::from_step_failure(failure),
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context").field("id", &self.id).finish_non_exhaustive()
    }
}
