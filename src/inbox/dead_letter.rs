//! Dead-lettering an inbox's message, and running `on_dead_letter` in the same transaction.
//!
//! If the hooks fail, or cannot run on the current thread, the entry *holds* its reason and stays
//! pending. The expiry task then runs them, so no dead letter commits without its hooks.

use std::borrow::Borrow;
use std::sync::Arc;

use super::Inbox;
use super::dedup::renew_record;
use crate::catalog::MessagingEntity;
use crate::error::{Error, Result};
use crate::message::{DeadReason, InboxMessage, Outcome, Reject};
use crate::queue::{DeadLetter, DeadLetterKey, Entry, EntryMetadata};
use crate::runtime::Action;
use crate::transaction::{HookResult, PostCommitAction, Transaction};

const HOOK_NAME: &str = "on_dead_letter";

/// When the hooks of a new dead letter run.
#[derive(Clone, Copy)]
pub(super) enum HookTiming<'a> {
    /// In this transaction, from these options. `None` if the engine has none for the inbox.
    Now(Option<&'a Inbox>),
    /// On the expiry task, because the current thread must not run the application's code.
    Later,
}

impl DeadLetter {
    /// Removes this dead letter as an expected failure. In
    /// [`on_dead_letter`](Inbox::on_dead_letter), a rejection is then not reported either.
    pub fn mark_handled(&self, tx: &mut Transaction) -> Result<()> {
        tx.discard(&self.key).map(drop)
    }
}

impl Transaction {
    /// Adds `message` to an inbox's dead letters without accepting it, and runs the inbox's
    /// [`on_dead_letter`](Inbox::on_dead_letter). Use it for a message that a consumer must
    /// acknowledge to its broker and cannot deliver.
    pub fn add_dead_letter(
        &mut self,
        inbox: &str,
        message: impl Borrow<InboxMessage>,
        reject: Reject,
    ) -> Result<()> {
        let message = message.borrow();
        message.validate()?;
        let entity = self.services().catalog.get_inbox(inbox)?;
        let metadata = EntryMetadata::new(message, message.sent_at, self.now(), None)
            .with_failure(self.now(), reject.reason());
        let (reason, options) = (DeadReason::Rejected(reject), entity.inbox.get_options());
        self.with_savepoint(|tx| {
            let key =
                tx.view.txn.insert_dead_letter(&entity.inbox.queue, message, &metadata, &reason)?;
            tx.run_dead_letter_hooks(&entity, options.as_deref(), &key).map(drop)
        })
    }

    /// Replaces `entry` with a dead letter that has `metadata`, or makes it hold `reason`.
    pub(super) fn dead_letter_entry(
        &mut self,
        entity: &Arc<MessagingEntity>,
        entry: &Entry,
        (metadata, reason): (EntryMetadata, DeadReason),
        timing: HookTiming<'_>,
    ) -> Result<HookResult> {
        let (queue, now) = (&entity.inbox.queue, self.now());
        let HookTiming::Now(options) = timing else {
            if entity.has_dead_letter_hooks() {
                let outcome = Outcome::DeadLettered(reason);
                self.view.txn.hold_outcome(queue, entry, metadata, outcome, now)?;
            } else {
                self.dead_letter_without_hooks(entity, entry, &metadata, &reason)?;
            }
            return Ok(HookResult::Done);
        };
        let result = self.with_savepoint(|tx| {
            let key = tx.dead_letter_without_hooks(entity, entry, &metadata, &reason)?;
            tx.run_dead_letter_hooks(entity, options, &key)
        });
        let Err(error @ Error::Callback { .. }) = result else { return result };

        // The attempt count stays the handler's, so the delay grows with the message's age instead.
        let backoff = options.map_or_default(|options| options.retry_policy.backoff);
        let age = now.since(entry.metadata.queue_position().time).min(backoff.cap());
        let time = now + backoff.delay_at_least(age, 1, self.services().env.random.next());
        let (metadata, outcome) = (metadata.without_crash_history(), Outcome::DeadLettered(reason));
        self.view.txn.hold_outcome(queue, entry, metadata, outcome, time)?;
        let (name, id, error) = (entity.name.clone(), entry.id.clone(), error.to_string());
        self.add_action(PostCommitAction::ReportError(name, Action::Retire, id, error.clone()));
        Ok(HookResult::Failed(error))
    }

    pub(super) fn dead_letter_without_hooks(
        &mut self,
        entity: &MessagingEntity,
        entry: &Entry,
        metadata: &EntryMetadata,
        reason: &DeadReason,
    ) -> Result<DeadLetterKey> {
        let (txn, window) = (&mut self.view.txn, self.view.services.options.window);
        let key = txn.move_to_dead_letters(&entity.inbox.queue, entry, metadata, reason)?;
        renew_record(txn, &entity.name, entry, window).map(|()| key)
    }

    fn run_dead_letter_hooks(
        &mut self,
        entity: &MessagingEntity,
        options: Option<&Inbox>,
        key: &DeadLetterKey,
    ) -> Result<HookResult> {
        let hooks = match options {
            Some(options) => &options.dead_letter_hooks[..],
            None if entity.has_dead_letter_hooks() => {
                let error = format!("this engine has not added the inbox {:?}", entity.name);
                return Err(Error::callback(HOOK_NAME, error));
            }
            None => &[],
        };
        let letter = if hooks.is_empty() { None } else { self.dead_letter(key)? };
        let Some(letter) = letter else { return Ok(HookResult::Done) };
        for hook in hooks {
            self.run_hook(HOOK_NAME, &letter.message, |tx| hook(&letter, tx))?;
        }
        self.get_hook_result(Some(key))
    }
}
