//! Background work that runs no workflow code: retention, and resuming runs after an `open`.

use std::time::Duration;

use onceward::{MessageId, Timestamp, Transaction};
use serde::{Deserialize, Serialize};

use crate::control::{remove_loaded, resume_loaded};
use crate::error::Result;
use crate::message::{MAINTENANCE_INBOX, RunAddress, StepAddress, make_envelope};
use crate::run::{Run, RunStatus, SuspensionCause};

const RESUME_BATCH_SIZE: usize = 256;

/// The payload of a message in [`MAINTENANCE_INBOX`].
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Task {
    /// The run's retention time has elapsed.
    Remove(RunAddress),
    /// Resume the suspended runs whose ids follow this one.
    Resume(Option<MessageId>),
    /// Check that the send, with this receiver and id, is still pending.
    CheckSend(StepAddress, String, MessageId),
}

impl Task {
    /// Sets the task's timer, in place of an earlier one for the same purpose.
    pub(crate) fn schedule(&self, tx: &mut Transaction, time: Timestamp) -> Result<()> {
        let name = match self {
            Self::Remove(run) => run.make_prefix()?,
            Self::Resume(_) => MessageId::new("resume")?,
            Self::CheckSend(step, ..) => step.make_key()?,
        };
        Ok(tx.set_timer(MAINTENANCE_INBOX, make_envelope(name, self)?, time)?)
    }
}

pub(crate) fn schedule_removal(tx: &mut Transaction, run: &Run, retention: Duration) -> Result<()> {
    Task::Remove(run.address.clone())
        .schedule(tx, Timestamp::from(run.record.updated_at) + retention)
}

pub(crate) fn remove_expired(tx: &mut Transaction, address: &RunAddress) -> Result<()> {
    Run::find_at(tx, address)?.map_or(Ok(()), |run| remove_loaded(tx, run))
}

/// Makes the engine resume the suspended runs in the background, since its code may be fixed.
pub(crate) fn schedule_resumption(tx: &mut Transaction) -> Result<()> {
    let has_suspended_run = Run::list(tx, Some(RunStatus::Suspended), None)?.next().is_some();
    if has_suspended_run { Task::Resume(None).schedule(tx, tx.now()) } else { Ok(()) }
}

pub(crate) fn resume_batch(tx: &mut Transaction, after: Option<&MessageId>) -> Result<()> {
    let runs = Run::list(tx, Some(RunStatus::Suspended), after)?.take(RESUME_BATCH_SIZE);
    let results: Vec<_> = runs.collect();
    let is_full = results.len() == RESUME_BATCH_SIZE;
    // A damaged record must not keep the other runs suspended. Listing the runs reports it.
    let runs: Vec<_> = results.into_iter().flatten().collect();
    if let Some(last) = runs.last().filter(|_| is_full) {
        Task::Resume(Some(last.address.id.clone())).schedule(tx, tx.now())?;
    }
    // Resuming an aborted run at each start could make the process crash for ever.
    let is_resumable = |run: &Run| {
        run.record.suspension.as_ref().is_some_and(|it| it.cause != SuspensionCause::Aborted)
    };
    runs.into_iter().filter(is_resumable).try_for_each(|run| resume_loaded(tx, run))
}
