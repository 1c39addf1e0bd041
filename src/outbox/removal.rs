//! Dead-lettering the backlog of a destination that has been removed.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::OutboxState;
use super::retirement::dead_letter_send;
use crate::catalog::MessagingEntity;
use crate::error::Result;
use crate::message::DeadReason;
use crate::poison::CallbackKind;
use crate::queue::{Entry, ScheduleKind};
use crate::services::Services;
use crate::transaction::Progress;

/// Keeps the dispatcher from removing the backlog concurrently, which would reorder dead letters.
pub(crate) struct RemovalGuard<'a>(&'a OutboxState);

impl OutboxState {
    pub(crate) fn begin_removal(&self) -> RemovalGuard<'_> {
        self.removal_count.fetch_add(1, Ordering::SeqCst);
        RemovalGuard(self)
    }
}

impl Drop for RemovalGuard<'_> {
    fn drop(&mut self) {
        self.0.removal_count.fetch_sub(1, Ordering::SeqCst);
        // After an error, the dispatcher finishes the removal.
        if self.0.queue.counts().pending > 0 {
            self.0.dispatcher.schedule();
        }
    }
}

/// Goes in queue order, with one commit for each send, since each may be large or run a hook.
/// Sends that wait only for their hook are left to it.
pub(crate) fn dead_letter_removed_backlog(
    services: &Arc<Services>,
    entity: &MessagingEntity,
    callback: CallbackKind,
) -> Result<Progress> {
    let queue = &entity.outbox.queue;
    // Sends in flight come first, and they are dequeued already.
    let mut in_flight = entity.outbox.count_in_flight();
    while !entity.is_registered() && queue.counts().pending > 0 && !services.options.is_passive {
        let dequeued =
            queue.lock_dequeue(&services.store).dequeue(&ScheduleKind::WORK, |_| in_flight == 0)?;
        in_flight = in_flight.saturating_sub(1);
        let entry = match dequeued {
            Some(dequeued) => dequeued.entry,
            None if let Some(entry) = read_first_send(services, entity)? => entry,
            None => break,
        };
        let (key, reason) = (entry.metadata.work_key(), DeadReason::DestinationRemoved);
        if dead_letter_send(services, entity, &entry, key, reason, callback)? == Progress::Blocked {
            return Ok(Progress::Blocked);
        }
    }
    Ok(Progress::Continue)
}

fn read_first_send(services: &Services, entity: &MessagingEntity) -> Result<Option<Entry>> {
    let view = services.store.read_latest();
    entity.outbox.queue.find_first_due(&services.store, &view)
}
