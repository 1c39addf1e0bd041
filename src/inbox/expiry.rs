//! An inbox's expiry task: it dead-letters expired messages, and those that wait for their hooks.

use super::Consumer;
use super::dead_letter::HookTiming;
use crate::error::Result;
use crate::message::{DeadReason, Outcome};
use crate::poison::{CallbackKind, Isolation};
use crate::queue::{DequeuedEntry, Entry};
use crate::transaction::{
    CommitMode, Progress, Transaction, expire_messages, isolate_hooks, update_dequeued,
};

impl Consumer<'_> {
    pub(super) fn run_expiry_task(self) {
        let (runtime, task) = (&self.services.runtime, &self.inbox.expiry_task);
        if runtime.check_running().is_err() {
            return;
        }
        let expire = |dequeued, _: &_| self.expire_message(&dequeued);
        match expire_messages(self.services, &self.inbox.queue, task, None, expire) {
            Ok(Progress::Continue | Progress::Yielded) => {}
            Ok(Progress::Blocked) => runtime.back_off(task, Isolation::RETRY_INTERVAL),
            Err(error) => runtime.back_off_after_error(task, &self.entity.name, None, &error),
        }
    }

    fn expire_message(self, dequeued: &DequeuedEntry) -> Result<Progress> {
        let (options, entry) = (self.inbox.get_options(), &dequeued.entry);
        let held_reason = entry.metadata.get_held_outcome().and_then(Outcome::dead_reason);
        let commit = || {
            let (reason, timing) = (
                held_reason.unwrap_or(DeadReason::PastExpiry),
                HookTiming::Now(options.as_deref()),
            );
            self.dead_letter_message(dequeued, CommitMode::Ticket, &reason, timing)
        };
        if !self.entity.has_dead_letter_hooks() {
            return commit().map(|()| Progress::Continue);
        }
        let skip_hooks = |tx: &mut Transaction, entry: &Entry| {
            tx.dead_letter_without_hooks(self.entity, entry, &entry.metadata, &DeadReason::Poison)
                .map(drop)
        };
        let (queue, key) = (&self.inbox.queue, dequeued.schedule_key);
        if let Some(options) = &options {
            self.inbox.watchdog.arm(self.services, options.get_lease_duration());
        }
        let progress = isolate_hooks(
            self.services,
            queue,
            (entry, key),
            CallbackKind::Hook,
            skip_hooks,
            commit,
        );
        self.inbox.watchdog.disarm();
        progress
    }

    /// Dead-letters a dequeued message that no handler has settled.
    pub(super) fn dead_letter_message(
        self,
        dequeued: &DequeuedEntry,
        mode: CommitMode,
        reason: &DeadReason,
        timing: HookTiming<'_>,
    ) -> Result<()> {
        let (queue, id) = (&self.inbox.queue, &dequeued.entry.id);
        update_dequeued(self.services, queue, id, dequeued.schedule_key, mode, |tx, entry| {
            tx.dead_letter_entry(
                self.entity,
                entry,
                (entry.metadata.clone(), reason.clone()),
                timing,
            )
        })?;
        Ok(())
    }
}
