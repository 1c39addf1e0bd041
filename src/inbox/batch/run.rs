//! Running a batch handler so that one message's failure costs the others no attempt.
//!
//! | One message | The others |
//! |---|---|
//! | is cancelled, or cannot be decoded | run without it |
//! | is failed by the handler | run again without it, in the same transaction |
//! | makes the whole call fail, or its commit | run again in halves, until it is alone |
//! | makes the call outlive its lease | are released, and run one at a time |

use std::sync::Arc;
use std::time::Duration;

use super::{Batch, BatchContext};
use crate::error::{Error, Result};
use crate::inbox::handler::{has_moved, settle_moved};
use crate::inbox::lease::{Holder, WorkerHandle};
use crate::inbox::routes::BatchHandler;
use crate::inbox::{Consumer, LeasedMessage, Settlement};
use crate::message::Failure;
use crate::transaction::{CommitMode, PostCommitAction, Transaction, run_transaction};

impl Consumer<'_> {
    /// Returns `false` if a call has lost or abandoned a lease, so that `worker` must exit.
    pub(in crate::inbox) fn run_batch(
        self,
        batch: &Batch,
        worker: &Arc<WorkerHandle>,
        mode: CommitMode,
    ) -> bool {
        let mut messages = Vec::with_capacity(batch.len());
        for leased in &batch.messages {
            match self.check_stuck_calls(leased) {
                Some(error) => leased.lease.abandon(leased.lease.make_failure(error)),
                None => messages.extend(leased.lease.is_held().then_some(leased)),
            }
        }
        let Some(options) = messages.first().map(|leased| &leased.lease.options) else {
            return true;
        };
        if options.get_concurrency() > 1 {
            self.schedule();
        }

        let handler = &options.routes.batch[batch.handler_index].1;
        let mut parts = vec![messages];
        while let Some(mut part) = parts.pop() {
            // A half that has waited past its deadline has been released.
            part.retain(|leased| leased.lease.is_held());
            if part.is_empty() {
                continue;
            }
            self.renew_leases(&part, worker, options.get_lease_duration());
            let commit = run_transaction(self.services, mode, Some(&worker.abort_handle), |tx| {
                stage_batch(tx, handler, &part)
            });
            if let Err(error) = commit.and_then(|commit| commit.result)
                && (part.len() == 1 || !error.is_caused_by_work())
            {
                self.abandon_after_error(&part[0].lease, &error);
                return false;
            }
            part.retain(|leased| !leased.lease.is_settled());
            for leased in &part {
                leased.lease.timing.lock().holder = Holder::Engine;
            }
            // A revocation during the call has aborted `worker`.
            if part.iter().any(|leased| !leased.lease.is_held()) {
                return false;
            }
            let second_half = part.split_off(part.len() / 2);
            parts.extend([second_half, part].into_iter().filter(|half| !half.is_empty()));
        }
        true
    }

    /// Gives one call for `messages` the whole lease `duration`, so that no message is charged for
    /// the time of the calls before it.
    fn renew_leases(
        self,
        messages: &[&LeasedMessage],
        worker: &Arc<WorkerHandle>,
        duration: Duration,
    ) {
        let holder = match messages {
            [_] => Holder::Handler(worker.clone()),
            _ => Holder::Batch(worker.clone()),
        };
        let deadline = self.services.env.clock.elapsed().saturating_add(duration);
        for leased in messages {
            let mut timing = leased.lease.timing.lock();
            (timing.holder, timing.deadline) = (holder.clone(), deadline);
        }
        self.check_leases_at(&mut self.inbox.state.lock(), deadline);
    }
}

/// Settles every message, unless the handler fails for several together. Those stay leased.
fn stage_batch(
    tx: &mut Transaction,
    handler: &BatchHandler,
    messages: &[&LeasedMessage],
) -> Result<()> {
    let (mut entries, mut settlements) = (Vec::with_capacity(messages.len()), Vec::new());
    for leased in messages {
        (!leased.lease.cancellation.is_cancelled()).ok_or(Error::LeaseEnded)?;
        let entry = tx.load_leased_entry(&leased.lease)?;
        settlements.push(entry.is_none().then_some(Settlement::Release));
        entries.push(entry);
    }
    let edit_count = tx.view.txn.edit_count();
    let has_succeeded = call_handler(tx, handler, messages, &mut settlements);
    let has_edits = tx.view.txn.edit_count() != edit_count;

    // Completions come first, because a dead letter's hook can change the other entries.
    for ((leased, entry), settlement) in messages.iter().zip(&entries).zip(&settlements) {
        if let (true, Some(entry), None) = (has_succeeded, entry, settlement) {
            let lease = &leased.lease;
            let has_moved = has_edits && has_moved(tx, lease)?;
            let settlement =
                if has_moved { settle_moved(tx, lease)? } else { Settlement::Complete };
            tx.settle(lease, entry, settlement)?;
        }
    }
    for (leased, settlement) in messages.iter().zip(settlements) {
        let (Some(settlement), lease) = (settlement, &leased.lease) else { continue };
        match tx.load_leased_entry(lease)? {
            Some(entry) => tx.settle(lease, &entry, settlement)?,
            None => tx.add_action(PostCommitAction::EndLease(lease.clone(), Settlement::Release)),
        }
    }
    Ok(())
}

/// Calls `handler` until it has staged changes only for the messages that have no settlement.
/// Returns `false` if it has failed for those instead, and staged nothing.
fn call_handler(
    tx: &mut Transaction,
    handler: &BatchHandler,
    messages: &[&LeasedMessage],
    settlements: &mut [Option<Settlement>],
) -> bool {
    let savepoint = tx.savepoint();
    loop {
        let indexed = messages.iter().copied().enumerate();
        let unsettled = Vec::from_iter(indexed.filter(|&(index, _)| settlements[index].is_none()));
        if unsettled.is_empty() {
            return true;
        }
        let mut context =
            BatchContext { tx, messages: unsettled, settlements, has_exclusions: false };
        let result = Failure::catch(|| handler(&mut context));
        let has_exclusions = context.has_exclusions;
        let only_index = if let [(index, _)] = context.messages[..] { Some(index) } else { None };
        if result.is_ok() && !(has_exclusions && tx.has_staged_since(savepoint)) {
            return true;
        }
        tx.roll_back(savepoint);
        match (result, only_index) {
            _ if has_exclusions => {}
            (Err(failure), Some(index)) => {
                settlements[index] = Some(messages[index].lease.classify_failure(&failure));
            }
            _ => return false,
        }
    }
}
