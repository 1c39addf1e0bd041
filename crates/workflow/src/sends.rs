//! Passing the outcome of a send to the steps that await it.

use std::time::Duration;

use onceward::{Envelope, MessageId, Outcome, QueueKind, Retirement, Table, Transaction};

use crate::error::Result;
use crate::history::Completion;
use crate::maintenance::Task;
use crate::message::{MAINTENANCE_INBOX, NAME_PREFIX, StepAddress};
use crate::value::{Positional, Value};

/// The steps that await each send, by its receiver and id.
const AWAITED_SENDS: Table<(String, MessageId), Vec<StepAddress>, Positional> =
    Table::new("onceward-workflow/sends");

/// No hook reports a withdrawal, so each awaited send is checked this often.
const CHECK_INTERVAL: Duration = Duration::from_hours(1);

pub(crate) fn send_awaited(
    tx: &mut Transaction,
    step: &StepAddress,
    to: &str,
    envelope: &Envelope,
) -> Result<()> {
    // Recorded first, because a send to a local inbox retires inside `send`.
    let key = (to.to_owned(), envelope.id().clone());
    tx.update(AWAITED_SENDS, &key, |steps| steps.push(step.clone()))?;
    Task::CheckSend(step.clone(), key.0, key.1).schedule(tx, tx.now() + CHECK_INTERVAL)?;
    Ok(tx.send(to, envelope)?)
}

pub(crate) fn handle_retirement(tx: &mut Transaction, retirement: &Retirement) -> Result<()> {
    let message = &retirement.message;
    if message.receiver.starts_with(NAME_PREFIX) {
        return Ok(());
    }
    complete_steps(tx, &message.receiver, message.id(), &retirement.outcome)
}

/// Ends `step` if its send has left the outbox without the hook.
pub(crate) fn check_send(
    tx: &mut Transaction,
    step: StepAddress,
    to: String,
    id: MessageId,
) -> Result<()> {
    if tx.find_pending(QueueKind::Outbox, &to, &id)?.is_some() {
        return Task::CheckSend(step, to, id).schedule(tx, tx.now() + CHECK_INTERVAL);
    }
    complete_steps(tx, &to, &id, &Outcome::Withdrawn)
}

fn complete_steps(tx: &mut Transaction, to: &str, id: &MessageId, outcome: &Outcome) -> Result<()> {
    let key = (to.to_owned(), id.clone());
    let Some(steps) = tx.get(AWAITED_SENDS, &key)? else { return Ok(()) };
    tx.remove(AWAITED_SENDS, &key)?;
    let completion = match outcome {
        Outcome::Delivered { reply } if reply.len() > Value::MAX_SIZE => {
            Completion::Unconfirmed(format!(
                "it was delivered, but its reply is {} bytes, and the limit is {}",
                reply.len(),
                Value::MAX_SIZE
            ))
        }
        Outcome::Delivered { reply } => Completion::Returned(Value::from_binary(reply)),
        Outcome::Rejected { reject, .. } => Completion::from_reject(reject),
        Outcome::DeadLettered(reason) => {
            Completion::Unconfirmed(format!("the send is dead-lettered: {reason}"))
        }
        Outcome::Withdrawn => {
            Completion::Unconfirmed("the send has left the outbox with no outcome".into())
        }
    };
    for step in steps {
        tx.cancel_timer(MAINTENANCE_INBOX, &step.make_key()?)?;
        step.send_completion(tx, completion.clone())?;
    }
    Ok(())
}
