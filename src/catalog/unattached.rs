//! Reporting due messages for a name that the application has not configured, as after a rename.

use std::sync::atomic::Ordering;
use std::time::Duration;

use super::MessagingEntity;
use crate::error::Result;
use crate::queue::{Queue, QueueKind, ScheduleKind};
use crate::runtime::{Action, Task};
use crate::services::Services;

/// How long after opening the application has to call `add_inbox` or `add_destination`.
const GRACE_PERIOD: Duration = Duration::from_secs(3);

/// Reports `entity` once, if `queue` has a due message that nothing will take. If one will be
/// due later, schedules `task` to call this again.
pub(crate) fn report_if_unattached(
    services: &Services,
    entity: &MessagingEntity,
    queue: &Queue,
    task: &Task,
) -> Result<()> {
    if !entity.awaits_configuration.load(Ordering::SeqCst) || entity.is_paused() {
        return Ok(());
    }
    let (now, guard) = (services.runtime.now(), queue.lock_dequeue(&services.store));
    let mut due_times = Vec::new();
    for kind in ScheduleKind::WORK {
        due_times.extend(guard.peek_time(kind)?);
    }
    drop(guard);
    let (Some(due), Some(started_at)) =
        (due_times.into_iter().min(), services.runtime.started_at())
    else {
        return Ok(());
    };
    let report_at = now.to_monotonic(due).max(started_at + GRACE_PERIOD);
    if now.monotonic < report_at {
        task.schedule_at(report_at);
    } else if entity.awaits_configuration.swap(false, Ordering::SeqCst) {
        let action = if queue.kind == QueueKind::Inbox { Action::Handle } else { Action::Send };
        let (name, pending) = (&entity.name, queue.counts().pending);
        let missing = if entity.is_inbox() { "handler for the inbox" } else { "destination named" };
        let error =
            format!("{pending} messages are waiting, but this engine has no {missing} {name:?}");
        services.runtime.errors.warn(name, action, None, &error);
    }
    Ok(())
}
