//! Finding the message whose callback crashes the process.
//!
//! After a crash, a message gets a durable *crash mark* before a callback runs on it: a handler,
//! sink, source, transport or hook. Any result clears the mark, so one that survives another crash
//! means that the message was in progress. The more such crashes, the stricter its isolation. It is
//! dead-lettered only after crashes during which it was the only message in progress.

mod isolation;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

pub(crate) use isolation::{Isolation, IsolationPermit};

use crate::catalog::{mark_isolation_ended, mark_suspect_started};
use crate::error::Result;
use crate::message::MessageId;
use crate::queue::{Entry, Queue, ScheduleKey};
use crate::runtime::{Action, Severity, Task};
use crate::services::Services;
use crate::store::{SeqNo, SyncMode};
use crate::transaction::{CommitMode, commit_change, run_transaction};
use isolation::{IsolationLevel, SuspectMessage};

/// Below this crash count a message runs normally, so unrelated crashes do not slow recovery.
const SUSPECT_CRASH_COUNT: u32 = 3;
const EXCLUSIVE_CRASH_COUNT: u32 = 4;
/// With the first crash, which no mark precedes, a poison message gets seven starts.
const POISON_CRASH_COUNT: u32 = 6;

/// How often the monitor runs while messages are being isolated.
const MONITOR_INTERVAL: Duration = Duration::from_secs(1);

/// A pump runs no further than this ahead of the disk. So after a crash, the message that it was
/// handling is among this many, and those in flight beside it.
pub(crate) const MAX_UNSYNCED_MESSAGES: u32 = 1024;
/// How many of a queue's messages from before a crash are marked, besides those in progress.
const MARKED_MESSAGES: u64 = 2 * MAX_UNSYNCED_MESSAGES as u64;

/// The store's history of unclean shutdowns.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct CrashHistory {
    /// Crashes since the store was created.
    pub(crate) count: u64,
    /// Whether the last engine to open the store crashed.
    pub(crate) is_recovering: bool,
    /// Whether that engine had started a suspect message, which may now need to run alone.
    pub(crate) had_suspect: bool,
}

pub(crate) struct PoisonDetector {
    pub(crate) crashes: CrashHistory,
    pub(crate) isolation: Arc<Isolation>,
    /// Runs [`monitor_isolation`]. Created with the first permit.
    monitor: OnceLock<Arc<Task>>,
}

impl PoisonDetector {
    pub(crate) fn new(crashes: CrashHistory, now: Duration) -> Self {
        let isolation = Arc::<Isolation>::default();
        if crashes.had_suspect {
            isolation.expect_exclusive_message(now);
        }
        Self { crashes, isolation, monitor: OnceLock::new() }
    }

    /// Returns `true` if `entry` was in progress during enough crashes to be isolated.
    pub(crate) fn is_suspect(&self, entry: &Entry) -> bool {
        entry.metadata.crash_count(self.crashes.count) >= SUSPECT_CRASH_COUNT
    }
}

/// What is about to run on a message.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum CallbackKind {
    /// A handler, sink, source or transport, and any hook that follows from it.
    Work,
    /// Only a hook. It gets one more start, so that it can be told of a poison message.
    Hook,
    /// Only `on_retired`, on the thread of an application's call, which cannot wait for isolation.
    InlineHook,
}

pub(crate) enum PoisonCheck {
    /// The callback may run once `seqno` is durable, while `permit` is held.
    Cleared { permit: Option<IsolationPermit>, seqno: SeqNo },
    /// The caller must dead-letter the message. Its key is still dequeued.
    Poison,
    /// Another message is being isolated. The dequeue is undone; the caller backs off for
    /// [`Isolation::RETRY_INTERVAL`].
    Blocked,
    /// A concurrent commit has changed the entry. The dequeue is undone.
    Changed,
}

/// Decides whether a callback may run on `entry`, whose `key` the caller has dequeued.
/// After an error, the dequeue is undone.
#[inline]
pub(crate) fn check_poison(
    services: &Arc<Services>,
    queue: &Arc<Queue>,
    entry: &Entry,
    key: ScheduleKey,
    callback: CallbackKind,
    mode: CommitMode,
) -> Result<PoisonCheck> {
    let PoisonDetector { crashes, isolation, .. } = &services.poison;
    if !crashes.is_recovering
        && entry.metadata.failure_info.is_none()
        && isolation.allows_normal_work(|| services.env.clock.elapsed())
    {
        return Ok(PoisonCheck::Cleared { permit: None, seqno: SeqNo::default() });
    }
    let check = isolate_and_mark(services, queue, entry, key, callback, mode);
    if !matches!(check, Ok(PoisonCheck::Cleared { .. } | PoisonCheck::Poison)) {
        queue.undo_dequeue(key, &entry.id);
    }
    check
}

#[cold]
fn isolate_and_mark(
    services: &Arc<Services>,
    queue: &Arc<Queue>,
    entry: &Entry,
    key: ScheduleKey,
    callback: CallbackKind,
    mode: CommitMode,
) -> Result<PoisonCheck> {
    let PoisonDetector { crashes, isolation, .. } = &services.poison;
    let crash_count = entry.metadata.crash_count(crashes.count);
    if crash_count >= POISON_CRASH_COUNT + u32::from(callback != CallbackKind::Work) {
        isolation.end_startup();
        return Ok(PoisonCheck::Poison);
    }

    let now = services.env.clock.elapsed();
    let level = if crash_count < EXCLUSIVE_CRASH_COUNT {
        IsolationLevel::Suspect
    } else {
        IsolationLevel::Exclusive
    };
    let is_suspect = crash_count >= SUSPECT_CRASH_COUNT;
    let permit = if callback == CallbackKind::InlineHook
        || !is_suspect && isolation.allows_normal_work(|| now)
    {
        None
    } else {
        let message = SuspectMessage {
            kind: queue.kind,
            queue: queue.name.clone(),
            id: entry.id.clone(),
            level,
        };
        let permit =
            is_suspect.then(|| isolation.try_acquire(message, now, || is_drained(services, queue)));
        let Some(permit) = permit.flatten() else {
            if let Some((holder, generation)) = isolation.find_overdue_holder(now) {
                revoke_permit(services, &holder, generation, mode)?;
            }
            return Ok(PoisonCheck::Blocked);
        };
        schedule_monitor(services, now);
        Some(permit)
    };

    let needs_mark = match &permit {
        // Without the isolation that it asked for, a crash is no evidence against it.
        Some(permit) => permit.level == level,
        None => {
            entry.metadata.has_crash_history()
                || crashes.is_recovering
                    && queue.count_inherited(&entry.metadata).is_some_and(|count| {
                        count < MARKED_MESSAGES + queue.dequeued_count() as u64
                    })
        }
    };
    if !needs_mark && !entry.metadata.has_crash_history() {
        return Ok(PoisonCheck::Cleared { permit, seqno: SeqNo::default() });
    }
    let marked = run_transaction(services, mode, None, |tx| {
        let Some(entry) = tx.view.txn.load_if_scheduled(queue, &entry.id, key)? else {
            return Ok(false);
        };
        let mut metadata = entry.metadata.clone();
        let info = metadata.failure_info_mut();
        info.crash_count = entry.metadata.crash_count(crashes.count);
        info.crash_mark = needs_mark.then_some(crashes.count);
        if permit.is_some() {
            mark_suspect_started(tx)?;
        }
        tx.view.txn.update(queue, &entry, &metadata).map(|()| true)
    })?;
    Ok(match marked.result? {
        true => PoisonCheck::Cleared { permit, seqno: marked.seqno },
        false => PoisonCheck::Changed,
    })
}

fn schedule_monitor(services: &Arc<Services>, now: Duration) {
    let create_task = || {
        services.create_task(&Arc::downgrade(services), |services, _| monitor_isolation(services))
    };
    services.poison.monitor.get_or_init(create_task).schedule_at(now + MONITOR_INTERVAL);
}

/// Revokes an overdue exclusive permit, and records the end of isolation. A suspect-level permit is
/// revoked only for another message that needs it, so that a slow crash can still be counted.
fn monitor_isolation(services: &Arc<Services>) {
    let (isolation, now) = (&services.poison.isolation, services.env.clock.elapsed());
    if services.runtime.check_running().is_err() {
        return;
    }
    if let Some((holder, generation)) = isolation.find_overdue_holder(now)
        && holder.level == IsolationLevel::Exclusive
    {
        // After a failure, the next run tries again.
        let _ = revoke_permit(services, &holder, generation, CommitMode::Ticket);
    }
    if !isolation.is_idle(now) || mark_isolation_ended(services).is_err() {
        schedule_monitor(services, now);
    }
}

/// Ends the isolation of a message that has exceeded its time limit. Its callback continues, so a
/// crash from now on is no evidence against it.
fn revoke_permit(
    services: &Arc<Services>,
    holder: &SuspectMessage,
    generation: u64,
    mode: CommitMode,
) -> Result<()> {
    let queue = services.catalog.get_queue(services, holder.kind, &holder.queue);
    // Otherwise it would stop the engine for as long again after every crash.
    let crash_count = (holder.level == IsolationLevel::Exclusive).then_some(0);
    remove_mark(services, &queue, &holder.id, crash_count, mode)?;
    services.poison.isolation.release_permit(generation);
    Ok(())
}

/// Removes the mark of a message that goes back to `queue` with no result, and keeps its crash count.
pub(crate) fn clear_crash_mark(
    services: &Arc<Services>,
    queue: &Arc<Queue>,
    id: &MessageId,
) -> Result<()> {
    remove_mark(services, queue, id, None, CommitMode::Ticket)
}

fn remove_mark(
    services: &Arc<Services>,
    queue: &Arc<Queue>,
    id: &MessageId,
    crash_count: Option<u32>,
    mode: CommitMode,
) -> Result<()> {
    commit_change(services, mode, |tx| {
        let entry = tx.view.txn.load(queue, id)?.filter(|it| it.metadata.has_crash_history());
        let Some(entry) = entry else { return Ok(()) };
        let mut metadata = entry.metadata.clone();
        let info = metadata.failure_info_mut();
        info.crash_count =
            crash_count.unwrap_or(entry.metadata.crash_count(services.poison.crashes.count));
        info.crash_mark = None;
        tx.view.txn.update(queue, &entry, &metadata)
    })
}

/// Blocks until the mark committed at `seqno` is durable. After an error, the dequeue is undone.
pub(crate) fn wait_for_crash_mark(
    services: &Services,
    seqno: SeqNo,
    queue: &Queue,
    id: &MessageId,
    key: ScheduleKey,
) -> Result<()> {
    services
        .store
        .journal()
        .wait(seqno, SyncMode::Flusher)
        .inspect_err(|_| queue.undo_dequeue(key, id))
}

/// Returns `true` if the only message in progress is the one that the caller dequeued from `own`.
fn is_drained(services: &Services, own: &Arc<Queue>) -> bool {
    let queues = services.catalog.list_queues();
    queues.iter().all(|queue| queue.dequeued_count() <= usize::from(Arc::ptr_eq(queue, own)))
}

/// Reports that the message `id` has been dead-lettered as poison.
pub(crate) fn report_poison(services: &Services, queue: &Queue, action: Action, id: &MessageId) {
    let text = "the message is dead-lettered as poison: the process crashed repeatedly while it was in progress";
    services.runtime.errors.report(Severity::Error, &queue.name, action, Some(id), text);
}
