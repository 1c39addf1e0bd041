//! Running the attempts of external steps. Each attempt is one message, with one handler call.

use std::cell::RefCell;
use std::sync::{Arc, Weak};
use std::time::Duration;

use onceward::{
    AsyncContext, Cancellation, Commit, DeadLetter, DeadReason, Failure, MessageId, Transaction,
    View,
};

use crate::activation::Runtime;
use crate::error::Result;
use crate::history::Completion;
use crate::machine::{Exit, SharedMachine};
use crate::message::{AttemptRequest, EndedAttempt, RunInput, RunMessage};
use crate::policy::{Attempt, AttemptResult, ExternalStep, StepClosure};
use crate::run::{CancelState, Run};
use crate::value::decode_record;

/// How long the workflow code after an async call may run in that call's commit.
const ACTIVATION_TIMEOUT: Duration = Duration::from_mins(5);

thread_local! {
    /// The last blocking attempt of this thread. After a conflict the engine calls the handler
    /// again, which must not repeat the external call.
    static LAST_ATTEMPT: RefCell<Option<(Weak<Runtime>, MessageId, AttemptResult)>> =
        const { RefCell::new(None) };
}

/// An external step that an attempt can call.
struct FoundStep {
    step: ExternalStep,
    /// The commit of its result may also run the workflow code that follows it.
    can_advance_inline: bool,
}

pub(crate) fn run_blocking_attempt(
    runtime: &Arc<Runtime>,
    context: &mut onceward::Context<'_>,
) -> Result<(), Failure> {
    let request: AttemptRequest = decode_record(context.message().payload())?;
    let (owner, id) = (Arc::downgrade(runtime), context.id());
    let result = match LAST_ATTEMPT.take() {
        Some((last_owner, last_id, result)) if last_owner.ptr_eq(&owner) && last_id == *id => {
            result
        }
        _ => {
            let found = match find_cached_step(runtime, &request) {
                None => find_step_by_replay(runtime, context, &request)?,
                found => found,
            };
            let Some(ExternalStep { closure: StepClosure::Blocking(call), policy }) =
                found.map(|it| it.step)
            else {
                return Ok(end_attempt(context, &request, None)?);
            };
            let _running_call = runtime.running_calls.register(&request.address)?;
            context.set_lease_timeout(policy.attempt_timeout);
            call(make_attempt(&request, context.cancellation())?)
        }
    };
    // After a cancellation the engine releases the message, and must then repeat a failed call.
    if result.is_ok() || !context.cancellation().is_cancelled() {
        LAST_ATTEMPT.set(Some((owner, id.clone(), result.clone())));
    }
    // This transaction's time and snapshot are from before the call, so another one advances the run.
    Ok(request.address.send_completion(context, result?)?)
}

pub(crate) async fn run_async_attempt(
    runtime: Arc<Runtime>,
    context: AsyncContext,
) -> Result<Commit, Failure> {
    let request: AttemptRequest = decode_record(context.message().payload())?;
    let found = match find_cached_step(&runtime, &request) {
        None => context.read(|view| Ok(find_step_by_replay(&runtime, view, &request))).await??,
        found => found,
    };
    let Some(FoundStep {
        step: ExternalStep { closure: StepClosure::Async(call), policy },
        can_advance_inline,
    }) = found
    else {
        return Ok(Commit::new(move |context| Ok(end_attempt(context, &request, None)?)));
    };
    context.set_lease_timeout(policy.attempt_timeout);
    let completion = call(make_attempt(&request, context.cancellation())?).await?;
    // The call has ended, so its timeout must not apply to the code that follows it.
    context.set_lease_timeout(ACTIVATION_TIMEOUT);
    let input = request.address.make_end_input(completion);
    let run = request.address.run;
    Ok(Commit::new(move |context| {
        // Advancing the run in this commit saves a sync for each step. If that fails, the result is
        // still recorded.
        let message = RunMessage { run: run.clone(), input: input.clone() };
        if can_advance_inline
            && context.with_savepoint(|tx| runtime.handle_message(tx, message)).is_ok()
        {
            return Ok(());
        }
        Ok(run.send(context, input.clone())?)
    }))
}

/// Passes an attempt that has failed, panicked or timed out to its run, which decides on a retry.
pub(crate) fn handle_failed_attempt(letter: &DeadLetter, tx: &mut Transaction) -> Result<()> {
    // A payload that does not decode stays visible as a dead letter.
    let Ok(request) = decode_record::<AttemptRequest>(letter.message.payload()) else {
        return Ok(());
    };
    letter.mark_handled(tx)?;
    if letter.reason == DeadReason::Poison {
        let reason = "the process crashed repeatedly during its attempts".to_owned();
        return request.address.send_completion(tx, Completion::Unconfirmed(reason));
    }
    let error = match letter.last_error.as_deref() {
        Some("the lease ended") => "the attempt timed out".to_owned(),
        error => error.map_or_else(|| letter.reason.to_string(), str::to_owned),
    };
    end_attempt(tx, &request, Some(error))
}

fn end_attempt(
    tx: &mut Transaction,
    request: &AttemptRequest,
    error: Option<String>,
) -> Result<()> {
    let attempt = EndedAttempt { step: request.address.step, progress: request.progress, error };
    request.address.run.send(tx, RunInput::AttemptEnded(attempt))
}

fn make_attempt(request: &AttemptRequest, cancellation: &Cancellation) -> Result<Attempt> {
    Ok(Attempt {
        idempotency_key: request.address.make_idempotency_key()?,
        number: request.progress.failure_count.saturating_add(1),
        cancellation: cancellation.clone(),
    })
}

fn find_cached_step(runtime: &Runtime, request: &AttemptRequest) -> Option<FoundStep> {
    find_step(&runtime.cache.find_machine(request.address.run.token)?, request)
}

/// An activation that did not commit may have created another step with this number.
fn find_step(machine: &SharedMachine, request: &AttemptRequest) -> Option<FoundStep> {
    let machine = machine.lock();
    let (step, created_by) = machine.find_external_step(request.address.step)?;
    // Another external step's result could conflict with this one's. A replayed step may follow a
    // crash in the code after it, which must not lose the result again or count against the step.
    let can_advance_inline = machine.external_step_count == 1 && created_by.is_some();
    let found = FoundStep { step, can_advance_inline };
    drop(machine);
    created_by.is_none_or(|activation| activation == request.activation).then_some(found)
}

/// Closures are not stored, so after a restart or an eviction only a replay can create them again.
fn find_step_by_replay(
    runtime: &Runtime,
    view: &View,
    request: &AttemptRequest,
) -> Result<Option<FoundStep>> {
    let run = Run::find_at(view, &request.address.run)?;
    let Some(run) = run.filter(|run| !run.is_finished() && run.record.suspension.is_none()) else {
        return Ok(None);
    };
    let mut execution = runtime.load_execution(view, &run)?;
    let exit = execution.drive(None)?;
    if matches!(exit, Some(Exit::Suspended(_))) {
        return Ok(None);
    }
    let found = find_step(&execution.machine, request);
    // Only an activation can pass a cancellation on to the children.
    if exit.is_none() && run.record.cancel_state != CancelState::Requested {
        runtime.cache.insert(&run, execution);
    }
    Ok(found)
}
