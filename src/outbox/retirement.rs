//! Retiring a send: removing it with its outcome, dead-lettering it, and running `on_retired`.

use std::sync::Arc;

use crate::catalog::MessagingEntity;
use crate::error::{Error, Result};
use crate::message::{DeadReason, Failure, InboxMessage, MessageId, OutboxMessage, Outcome};
use crate::poison::{CallbackKind, report_poison};
use crate::queue::{DeadLetterKey, Entry, EntryMetadata, ScheduleKey};
use crate::runtime::Action;
use crate::services::Services;
use crate::transaction::{
    CommitMode, Event, HookResult, Progress, Transaction, isolate_hooks, update_dequeued,
};

const HOOK_NAME: &str = "on_retired";

pub(crate) type RetirementHook =
    Arc<dyn Fn(&Retirement, &mut Transaction) -> Result<(), Failure> + Send + Sync>;

/// A send that is leaving the outbox, as `on_retired` sees it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Retirement {
    /// The send. For one that a source provides, this is what was staged.
    pub message: OutboxMessage,
    /// How it ended.
    pub outcome: Outcome,
    /// If it is a replayed dead letter: why it had been dead-lettered.
    pub earlier: Option<DeadReason>,
    dead_letter: Option<DeadLetterKey>,
}

impl Retirement {
    /// Treats an undelivered send as an expected result, such as a declined card: it leaves no dead
    /// letter, and is not reported to `on_error`. For a delivered send, this does nothing.
    pub fn mark_handled(&self, tx: &mut Transaction) -> Result<()> {
        self.dead_letter.as_ref().map_or(Ok(()), |key| tx.discard(key).map(drop))
    }
}

impl Transaction {
    /// Removes a send with its outcome. If a hook fails, the send stays pending and keeps the
    /// outcome.
    pub(super) fn retire(
        &mut self,
        entity: &MessagingEntity,
        entry: &Entry,
        outcome: Outcome,
    ) -> Result<HookResult> {
        let queue = &entity.outbox.queue;
        let outcome = entry.metadata.get_held_outcome().cloned().unwrap_or(outcome);
        let retired = self.with_savepoint(|tx| {
            // Read before the entry is removed, and only if a dead letter or a hook needs it.
            let is_needed = !outcome.is_delivered() || tx.services().has_hooks(entity);
            let message = is_needed.then(|| tx.view.txn.read_message(queue, entry)).transpose()?;
            tx.view.txn.remove(queue, entry)?;
            tx.apply_outcome(entity, &entry.id, &entry.metadata, outcome.clone(), || {
                message.ok_or_else(|| {
                    queue.name_entry(&entry.id).malformed("expected content, but none was read")
                })
            })
        });
        let Err(error) = retired else { return retired };
        let (error, random) = (error.to_string(), self.services().env.random.next());
        let metadata = entry.metadata.with_failure(self.now(), &error);
        let time = self.now()
            + entity.outbox.get_options().backoff.delay(metadata.failure_count(), random);
        self.view.txn.hold_outcome(queue, entry, metadata, outcome, time)?;
        Ok(HookResult::Failed(error))
    }

    /// As [`retire`](Self::retire), for the result of an attempt. If the send is suspected of crashing
    /// the process, its outcome commits before the hook runs, so a crash there cannot replace it.
    pub(super) fn retire_attempted(
        &mut self,
        entity: &MessagingEntity,
        entry: &Entry,
        outcome: Outcome,
    ) -> Result<HookResult> {
        if !self.services().poison.is_suspect(entry) || !self.services().has_hooks(entity) {
            return self.retire(entity, entry, outcome);
        }
        let (mut metadata, now) = (entry.metadata.clone(), self.now());
        metadata.failure_info_mut().crash_mark = None;
        self.view.txn.hold_outcome(&entity.outbox.queue, entry, metadata, outcome, now)?;
        Ok(HookResult::Done)
    }

    /// Dead-letters a send whose `on_retired` hook crashes the process, without running the hook.
    fn retire_without_hooks(&mut self, entity: &MessagingEntity, entry: &Entry) -> Result<()> {
        let (queue, outcome) = (&entity.outbox.queue, Outcome::DeadLettered(DeadReason::Poison));
        self.view.txn.move_to_dead_letters(queue, entry, &entry.metadata, &DeadReason::Poison)?;
        self.count_event(Event::from_outcome(&outcome));
        self.notify_watchers(queue, &entry.id, &outcome);
        Ok(())
    }

    /// Stages the effects of `outcome`: a dead letter, the notification of watchers, and the hooks.
    pub(super) fn apply_outcome(
        &mut self,
        entity: &MessagingEntity,
        id: &MessageId,
        metadata: &EntryMetadata,
        outcome: Outcome,
        message: impl FnOnce() -> Result<InboxMessage>,
    ) -> Result<HookResult> {
        let queue = &entity.outbox.queue;
        self.count_event(Event::from_outcome(&outcome));
        self.notify_watchers(queue, id, &outcome);
        let has_hooks = self.services().has_hooks(entity);
        if outcome.is_delivered() && !has_hooks {
            return Ok(HookResult::Done);
        }
        let (message, txn) = (message()?, &mut self.view.txn);
        let dead_letter = outcome.dead_reason().map(|reason| match &reason {
            DeadReason::Rejected(reject) => {
                let metadata = metadata.with_failure(txn.now, reject.reason());
                txn.insert_dead_letter(queue, &message, &metadata, &reason)
            }
            _ => txn.insert_dead_letter(queue, &message, metadata, &reason),
        });
        let dead_letter = dead_letter.transpose()?;
        if !has_hooks {
            return Ok(HookResult::Done);
        }
        let earlier = metadata.failure_info.as_ref().and_then(|info| info.earlier_reason.clone());
        let message = OutboxMessage { receiver: entity.name.clone(), message };
        self.run_retirement_hooks(entity, &Retirement { message, outcome, earlier, dead_letter })
    }

    /// Runs the destination's own hooks, and then the engine's.
    fn run_retirement_hooks(
        &mut self,
        entity: &MessagingEntity,
        retirement: &Retirement,
    ) -> Result<HookResult> {
        let (own_hooks, callbacks) = (entity.outbox.get_hooks(), self.services().get_callbacks());
        if own_hooks.is_empty() && entity.has_retirement_hooks() {
            let error = format!("this engine has not added the destination {:?}", entity.name);
            return Err(Error::callback(HOOK_NAME, error));
        }
        for hook in own_hooks.iter().chain(&callbacks.on_retired) {
            self.run_hook(HOOK_NAME, &retirement.message, |tx| hook(retirement, tx))?;
        }
        self.get_hook_result(retirement.dead_letter.as_ref())
    }
}

/// Retires the send with the dequeued `key` as dead-lettered, or with the outcome that it holds.
pub(super) fn dead_letter_send(
    services: &Arc<Services>,
    entity: &MessagingEntity,
    entry: &Entry,
    key: ScheduleKey,
    reason: DeadReason,
    callback: CallbackKind,
) -> Result<Progress> {
    let commit = || commit_dead_letter(services, entity, entry, key, &reason);
    if !services.has_hooks(entity) {
        return commit().map(|()| Progress::Continue);
    }
    let skip_hooks = |tx: &mut Transaction, entry: &Entry| tx.retire_without_hooks(entity, entry);
    isolate_hooks(services, &entity.outbox.queue, (entry, key), callback, skip_hooks, commit)
}

fn commit_dead_letter(
    services: &Arc<Services>,
    entity: &MessagingEntity,
    entry: &Entry,
    key: ScheduleKey,
    reason: &DeadReason,
) -> Result<()> {
    let (queue, id) = (&entity.outbox.queue, &entry.id);
    let retired = update_dequeued(services, queue, id, key, CommitMode::Ticket, |tx, entry| {
        // The name may have been added again, and this send made since.
        if *reason == DeadReason::DestinationRemoved && entity.is_registered() {
            return Err(Error::Busy);
        }
        tx.retire(entity, entry, Outcome::DeadLettered(reason.clone()))
    });
    let hook_result = match retired {
        Ok(Some(hook_result)) => hook_result,
        Ok(None) | Err(Error::Busy) => return Ok(()),
        Err(error) => return Err(error),
    };
    let errors = &services.runtime.errors;
    match reason {
        _ if entry.metadata.is_retiring() => {}
        DeadReason::Poison => report_poison(services, queue, Action::Send, id),
        // The application asked for that.
        DeadReason::DestinationRemoved => {}
        _ if hook_result == HookResult::Handled => {}
        _ => {
            let text = format!("the send is dead-lettered: {reason}");
            errors.warn(&entity.name, Action::Send, Some(id), &text);
        }
    }
    if let HookResult::Failed(text) = hook_result {
        errors.warn(&entity.name, Action::Retire, Some(id), &text);
    }
    Ok(())
}
