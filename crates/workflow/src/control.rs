//! The changes to a run that need no workflow code, so that they work on a passive engine.

use onceward::{Durability, MessageId, Table, Transaction};

use crate::error::{Error, Result, check_name, check_size, truncate_reason};
use crate::history::{Completion, Event};
use crate::message::{MAINTENANCE_INBOX, RUNS_INBOX, RunAddress, RunInput, RunToken, StepAddress};
use crate::run::{CancelState, Run, RunStatus};
use crate::value::{Positional, Value, encode_record};

/// The unfinished children, by the tokens of the parent and the child.
const CHILDREN: Table<(RunToken, RunToken), MessageId, Positional> =
    Table::new("onceward-workflow/children");

/// Leaves space for the segments that the ids of a run's messages add.
const MAX_ID_SIZE: usize = 512;

/// Sends a signal by its name, where [`Signal::send`](crate::Signal::send) has no type to use. The
/// run keeps it until the workflow waits for it. Fails if the run has finished.
pub fn send_signal(tx: &mut Transaction, id: &MessageId, name: &str, value: &Value) -> Result<()> {
    check_name("signal name", name)?;
    let run = load_unfinished(tx, id, "signal")?;
    if run.record.is_history_full {
        return Err(Error::HistoryFull(id.clone()));
    }
    let event = Event::SignalReceived { name: name.to_owned(), value: value.clone() };
    run.address.send(tx, RunInput::Event(event))
}

/// Requests a run's cancellation. Its current or next wait fails with [`Error::Cancelled`], and its
/// children are cancelled at that time. Repeating the call does nothing, so it cannot interrupt
/// the compensation. Fails if the run has finished.
pub fn cancel_run(tx: &mut Transaction, id: &MessageId) -> Result<()> {
    let run = load_unfinished(tx, id, "cancel")?;
    // Also for a repeated request, which stages nothing.
    tx.set_durability(Durability::Replicated);
    tx.with_savepoint(|tx| request_cancellation(tx, run))
}

/// Ends a run and its descendants at once. None of their code runs again, so nothing is
/// compensated. Sends that they have made stay pending. Fails if the run has finished.
pub fn terminate_run(tx: &mut Transaction, id: &MessageId, reason: &str) -> Result<()> {
    let mut runs = vec![load_unfinished(tx, id, "terminate")?];
    tx.with_savepoint(|tx| {
        while let Some(mut run) = runs.pop() {
            runs.extend(load_children(tx, &run.address)?);
            run.address.cancel_messages(tx)?;
            finish_run(tx, &mut run, Completion::Terminated(truncate_reason(reason)))?;
            // Only an engine that has the workflows knows their retention time.
            run.address.send(tx, RunInput::Wake)?;
        }
        Ok(())
    })
}

/// Makes a suspended run replay, and continue if it can. Fails if the run is not suspended.
pub fn resume_run(tx: &mut Transaction, id: &MessageId) -> Result<()> {
    let run = Run::load(tx, id)?.require_status("resume", |it| it == RunStatus::Suspended)?;
    tx.with_savepoint(|tx| resume_loaded(tx, run))
}

/// Removes a finished run and its history before its retention time, so that its id is free again.
pub fn remove_run(tx: &mut Transaction, id: &MessageId) -> Result<()> {
    let run = Run::load(tx, id)?.require_status("remove", RunStatus::is_finished)?;
    tx.with_savepoint(|tx| {
        tx.cancel_timer(MAINTENANCE_INBOX, &run.address.make_prefix()?)?;
        remove_loaded(tx, run)
    })
}

/// Stores a new run. The caller must check that `id` is free, and wake the run.
pub(crate) fn create_run(
    tx: &mut Transaction,
    id: &MessageId,
    workflow: &str,
    input: Value,
    parent: Option<&StepAddress>,
) -> Result<RunAddress> {
    check_name("workflow name", workflow)?;
    check_size("run id", id.as_str().len(), MAX_ID_SIZE)?;
    let mut run = Run::new(tx, id, workflow, parent.cloned());
    run.append(tx, Event::Started { input })?;
    run.save(tx)?;
    if let Some(parent) = parent {
        tx.put(CHILDREN, &(parent.run.token, run.address.token), id)?;
    }
    Ok(run.address)
}

/// Stores the run's end, and passes it to the parent and to the callers that wait for it.
pub(crate) fn finish_run(
    tx: &mut Transaction,
    run: &mut Run,
    completion: Completion,
) -> Result<()> {
    notify_watchers(tx, &run.address.id, &completion)?;
    let record = &mut run.record;
    if let Some(parent) = &record.parent {
        tx.remove(CHILDREN, &(parent.run.token, record.token))?;
        parent.send_completion(tx, completion.clone())?;
    }
    (record.suspension, record.waiting_for, record.completion) = (None, None, Some(completion));
    record.ended_attempts.clear();
    run.save(tx)
}

pub(crate) fn notify_watchers(
    tx: &mut Transaction,
    id: &MessageId,
    completion: &Completion,
) -> Result<()> {
    Ok(tx.notify(RUNS_INBOX, id, encode_record(completion)?)?)
}

pub(crate) fn cancel_children(tx: &mut Transaction, parent: &RunAddress) -> Result<()> {
    load_children(tx, parent)?.into_iter().try_for_each(|child| request_cancellation(tx, child))
}

pub(crate) fn resume_loaded(tx: &mut Transaction, mut run: Run) -> Result<()> {
    run.record.suspension = None;
    run.save(tx)?;
    run.address.send(tx, RunInput::Wake)
}

pub(crate) fn remove_loaded(tx: &mut Transaction, run: Run) -> Result<()> {
    tx.cancel_prefix(RUNS_INBOX, &run.address.make_prefix()?)?;
    run.remove(tx)
}

fn request_cancellation(tx: &mut Transaction, mut run: Run) -> Result<()> {
    if run.record.cancel_state != CancelState::None {
        return Ok(());
    }
    run.record.cancel_state = CancelState::Requested;
    run.save(tx)?;
    run.address.send(tx, RunInput::Event(Event::CancelRequested))
}

fn load_unfinished(tx: &Transaction, id: &MessageId, action: &'static str) -> Result<Run> {
    Run::load(tx, id)?.require_status(action, |status| !status.is_finished())
}

fn load_children(tx: &Transaction, parent: &RunAddress) -> Result<Vec<Run>> {
    tx.prefix(CHILDREN, &parent.token)?.map(|row| Run::load(tx, &row?.1)).collect()
}
