//! What `on_retired` and `on_dead_letter` share: their results, and their isolation after crashes.

use std::sync::Arc;

use super::{CommitMode, Progress, Transaction, update_dequeued};
use crate::error::{Error, Result};
use crate::message::{Envelope, Failure};
use crate::poison::{CallbackKind, PoisonCheck, check_poison, report_poison, wait_for_crash_mark};
use crate::queue::{DeadLetterKey, Entry, Queue, ScheduleKey, StoredDeadLetter};
use crate::runtime::Action;
use crate::services::Services;

/// How the end of a message went, with its hooks if it has any.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum HookResult {
    Done,
    /// A hook has removed the dead letter, so the failure is not reported.
    Handled,
    /// The message stays pending with its outcome, and its hooks run again later.
    Failed(String),
}

impl Transaction {
    /// Runs the hook `name` for `message`, and converts its failure or panic to an error.
    pub(crate) fn run_hook(
        &mut self,
        name: &'static str,
        message: &Envelope,
        hook: impl FnOnce(&mut Self) -> Result<(), Failure>,
    ) -> Result<()> {
        self.run_callback(name, message, |tx| Failure::catch(|| hook(tx)))?
            .map_err(|failure| Error::callback(name, failure.format_message()))
    }

    /// Returns the result of hooks that have succeeded after `dead_letter` was staged.
    pub(crate) fn get_hook_result(
        &self,
        dead_letter: Option<&DeadLetterKey>,
    ) -> Result<HookResult> {
        Ok(match dead_letter {
            Some(key) if StoredDeadLetter::load(&self.view.txn.store, key)?.is_none() => {
                HookResult::Handled
            }
            _ => HookResult::Done,
        })
    }
}

/// Calls `commit`, which runs hooks for the entry with the dequeued `key`, so that a crash in them
/// is attributed to that entry. If they have crashed too often, it commits `skip_hooks` instead.
pub(crate) fn isolate_hooks(
    services: &Arc<Services>,
    queue: &Arc<Queue>,
    (entry, key): (&Entry, ScheduleKey),
    callback: CallbackKind,
    skip_hooks: impl FnMut(&mut Transaction, &Entry) -> Result<()>,
    commit: impl FnOnce() -> Result<()>,
) -> Result<Progress> {
    let (id, mode) = (&entry.id, CommitMode::Ticket);
    match check_poison(services, queue, entry, key, callback, mode)? {
        PoisonCheck::Cleared { permit: _permit, seqno } => {
            wait_for_crash_mark(services, seqno, queue, id, key)?;
            commit()?;
        }
        PoisonCheck::Poison => {
            if update_dequeued(services, queue, id, key, mode, skip_hooks)?.is_some() {
                report_poison(services, queue, Action::Retire, id);
            }
        }
        PoisonCheck::Blocked => return Ok(Progress::Blocked),
        PoisonCheck::Changed => {}
    }
    Ok(Progress::Continue)
}
