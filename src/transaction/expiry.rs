//! The loop that finds the messages of a queue whose deadline has passed.

use std::sync::Arc;
use std::time::Duration;

use crate::error::Result;
use crate::queue::{DequeuedEntry, Queue, ScheduleKey, ScheduleKind};
use crate::runtime::Task;
use crate::services::Services;
use crate::timers::Now;

/// The most messages that a task processes in one run, before other tasks get its thread.
pub(crate) const BATCH_SIZE: usize = 256;

/// Whether a task can go on to its next message.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Progress {
    Continue,
    /// It has processed a full batch, and has been scheduled again.
    Yielded,
    /// Another message is being isolated after crashes. The caller must back off.
    Blocked,
}

/// Dequeues up to `BATCH_SIZE` messages that are past their `expires_at` or their `retry_timeout`,
/// and calls `expire` with each. Schedules `task` for the next deadline.
pub(crate) fn expire_messages(
    services: &Services,
    queue: &Queue,
    task: &Arc<Task>,
    retry_timeout: Option<Duration>,
    mut expire: impl FnMut(DequeuedEntry, &Now) -> Result<Progress>,
) -> Result<Progress> {
    let now = services.runtime.now();
    // The key of a ready send also tells when its retry timeout began.
    let kinds: &[_] = match retry_timeout {
        Some(_) => &[ScheduleKind::Expiry, ScheduleKind::Timeout, ScheduleKind::Ready],
        None => &[ScheduleKind::Expiry],
    };
    let get_timeout = |kind| retry_timeout.filter(|_| kind != ScheduleKind::Expiry);
    let is_expired = |key: ScheduleKey| match get_timeout(key.kind) {
        Some(timeout) => now.age_of(key.sort_key.time) >= timeout,
        None => key.sort_key.time <= now.wall,
    };
    for _ in 0..BATCH_SIZE {
        let guard = queue.lock_dequeue(&services.store);
        let Some(dequeued) = guard.dequeue(kinds, is_expired)? else {
            for &kind in kinds {
                if let Some(time) = guard.peek_time(kind)? {
                    task.schedule_at(
                        get_timeout(kind)
                            .map_or(now.to_monotonic(time), |it| now.get_deadline_at_age(time, it)),
                    );
                }
            }
            return Ok(Progress::Continue);
        };
        drop(guard);
        if expire(dequeued, &now)? == Progress::Blocked {
            return Ok(Progress::Blocked);
        }
    }
    task.schedule();
    Ok(Progress::Yielded)
}
