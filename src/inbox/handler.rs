//! Calling a handler in a transaction, and settling its message by the result.
//!
//! Blocking handlers, the commits of async handlers and pulled batches all run through this.

use super::context::HandlerWrites::{self, Commit, Discard};
use super::{Context, LeaseState, LeasedMessage, MessageContext, Settlement};
use crate::error::{Error, Result};
use crate::message::Failure;
use crate::queue::EntryMetadata;
use crate::transaction::Transaction;

/// Runs `handler` and stages the settlement. Returns what became of the handler's writes.
///
/// The handler's reads stay in the read set even when its writes are undone, so a rejection or a
/// failure is as serializable as a completion.
#[inline]
pub(super) fn run_handler(
    tx: &mut Transaction,
    LeasedMessage { lease, .. }: &LeasedMessage,
    handler: impl FnOnce(&mut Context<'_>) -> Result<(), Failure>,
) -> Result<HandlerWrites> {
    let entry = tx.load_leased_entry(lease)?.ok_or(Error::LeaseEnded)?;
    let (savepoint, edit_count) = (tx.savepoint(), tx.view.txn.edit_count());
    let (message, attempt) = (&lease.message, lease.get_attempt());
    tx.continue_trace(message);

    let inner = MessageContext { tx, message };
    let mut context = Context { inner, attempt, lease, settled: None };
    let (result, settled) = (Failure::catch(|| handler(&mut context)), context.settled);
    let has_moved = tx.view.txn.edit_count() != edit_count && has_moved(tx, lease)?;
    let (settlement, writes) = match (result, settled) {
        (Ok(()), None | Some((Settlement::Complete, Commit))) if has_moved => {
            (settle_moved(tx, lease)?, Commit)
        }
        (Ok(()), Some((_, Commit))) if has_moved => {
            let error = "a sink cannot reject a message that it has cancelled or rescheduled";
            return Err(Error::callback("a sink", error));
        }
        (Ok(()), Some(settled)) => settled,
        (Ok(()), None) if lease.options.auto_complete => (Settlement::Complete, Commit),
        (Ok(()), None) => {
            (lease.make_failure("the handler returned without settling".to_owned()), Discard)
        }
        (Err(failure), _) => (lease.classify_failure(&failure), Discard),
    };
    if writes == Discard {
        tx.roll_back(savepoint);
    }
    tx.settle(lease, &entry, settlement).map(|()| writes)
}

/// Returns `true` if the handler has cancelled or rescheduled the message of `lease`.
pub(super) fn has_moved(tx: &Transaction, lease: &LeaseState) -> Result<bool> {
    Ok(tx.load_leased_entry(lease)?.is_none())
}

/// A handler that reschedules its own message has succeeded, so the next run must not inherit the
/// attempts or the retry timeout of this one.
pub(super) fn settle_moved(tx: &mut Transaction, lease: &LeaseState) -> Result<Settlement> {
    let (txn, queue) = (&mut tx.view.txn, &lease.entity.inbox.queue);
    if let Some(entry) = txn.load(queue, &lease.message.id)?
        && entry.metadata.failure_info.is_some()
    {
        txn.update(queue, &entry, &EntryMetadata { failure_info: None, ..entry.metadata.clone() })?;
    }
    Ok(Settlement::Moved)
}
