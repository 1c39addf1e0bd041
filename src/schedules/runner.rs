//! Sending the ticks that are due, and planning them again after the clock has gone back.

use std::sync::Arc;
use std::time::Duration;

use super::management::{Activity, LoadedSchedule};
use super::stored::StoredSchedule;
use super::{Overlap, SCHEDULE_INBOX};
use crate::catalog::MessagingEntity;
use crate::error::{Error, Result};
use crate::inbox::Inbox;
use crate::message::{MessageId, Timestamp};
use crate::queue::{QueueKind, list_pending};
use crate::services::Services;
use crate::transaction::{BATCH_SIZE, CommitMode, Transaction, commit_change};

fn make_inbox() -> Inbox {
    let inbox = Inbox::new(SCHEDULE_INBOX).capacity(u64::MAX).retry_timeout(Duration::MAX);
    inbox.on_any(|message, context| {
        context.change_schedule(message.id(), send_due_tick)?;
        Ok(())
    })
}

/// Adds the internal inbox to the store. A store that has never had a schedule does not have it.
pub(super) fn register_inbox(tx: &mut Transaction) -> Result<()> {
    let services = tx.services().clone();
    let entity = services.catalog.get_or_create_entity(&services, SCHEDULE_INBOX);
    attach_inbox(&services, &entity);
    tx.register_inbox(&entity, &make_inbox())
}

/// Runs the schedules of a store that has just been opened.
pub(crate) fn resume_schedules(services: &Arc<Services>) {
    if let Some(entity) = services.catalog.find_entity(SCHEDULE_INBOX) {
        attach_inbox(services, &entity);
    }
}

fn attach_inbox(services: &Arc<Services>, entity: &MessagingEntity) {
    if services.options.is_passive || entity.is_attached() {
        return;
    }
    entity.attach_inbox(make_inbox(), &services.runtime.now());
    let create_task =
        || services.create_task(&Arc::downgrade(services), |services, _| follow_clock(services));
    services.schedule_planner.get_or_init(create_task).schedule();
}

fn send_due_tick(tx: &mut Transaction, loaded: LoadedSchedule) -> Result<()> {
    let LoadedSchedule { entry, mut stored, activity } = loaded;
    let timing = stored.get_timing()?;
    let tick = stored.state.advance(&timing, stored.schedule.missed_ticks, tx.now());
    let is_skipped = stored.schedule.overlap == Overlap::Skip && is_last_tick_pending(tx, &stored)?;
    let tick = tick.filter(|_| !is_skipped);
    stored.state.last_sent_tick = tick.or(stored.state.last_sent_tick);
    // Stored first, because a sink that the send runs may change this schedule.
    tx.store_schedule(Some(&entry), &stored, activity)?;
    let Some(tick) = tick else { return Ok(()) };

    let StoredSchedule { receiver, template: mut envelope, schedule, .. } = stored;
    if schedule.overlap == Overlap::Queue {
        envelope.ordering_key.get_or_insert_with(|| envelope.id.to_ordering_key());
    }
    envelope.id = make_tick_id(&envelope.id, tick)?;
    match tx.send(&receiver, envelope.with_deliver_at(tick)) {
        // A removed schedule of this name sent the tick, before the clock went back.
        Err(Error::IdInUse { .. } | Error::IdCancelled { .. }) => Ok(()),
        result => result,
    }
}

fn make_tick_id(name: &MessageId, tick: Timestamp) -> Result<MessageId> {
    name.child(tick.to_string())
}

fn is_last_tick_pending(tx: &Transaction, stored: &StoredSchedule) -> Result<bool> {
    let Some(tick) = stored.state.last_sent_tick else { return Ok(false) };
    let id = make_tick_id(&stored.template.id, tick)?;
    let is_pending_in = |kind| tx.find_pending(kind, &stored.receiver, &id).map(|it| it.is_some());
    Ok(is_pending_in(QueueKind::Inbox)? || is_pending_in(QueueKind::Outbox)?)
}

/// Runs when the store is opened and after each clock jump.
fn follow_clock(services: &Arc<Services>) {
    let Some(task) = services.schedule_planner.get() else { return };
    // A jump fires every timer, however distant.
    task.schedule_at(Duration::MAX);
    if let Err(error) = replan_schedules(services) {
        services.runtime.back_off_after_error(task, &SCHEDULE_INBOX.into(), None, &error);
    }
}

/// Plans the next tick of each schedule that was last planned at a time that is now in the future.
fn replan_schedules(services: &Arc<Services>) -> Result<()> {
    let mut last_name = None;
    loop {
        services.runtime.check_running()?;
        let view = services.store.read_latest();
        let page = list_pending(&view, QueueKind::Inbox, SCHEDULE_INBOX, last_name.as_ref());
        let page: Vec<_> = page.take(BATCH_SIZE).collect::<Result<_>>()?;
        drop(view);
        let now = services.env.clock.now();
        for pending in &page {
            if StoredSchedule::decode(&pending.message).is_ok_and(|it| now < it.state.planned_at) {
                commit_change(services, CommitMode::Deferred, |tx| {
                    tx.change_schedule(pending.message.id(), replan_schedule)
                })?;
            }
        }
        let Some(last) = page.get(BATCH_SIZE - 1) else { return Ok(()) };
        last_name = Some(last.message.id().clone());
    }
}

fn replan_schedule(tx: &mut Transaction, loaded: LoadedSchedule) -> Result<()> {
    let LoadedSchedule { entry, mut stored, activity } = loaded;
    // The handler reports a time zone that no longer exists.
    let Ok(timing) = stored.get_timing() else { return Ok(()) };
    let old_tick = stored.state.next_tick;
    stored.state.plan_next_tick(&timing, tx.now());
    if activity == Activity::Running && stored.state.next_tick.is_some_and(|it| Some(it) < old_tick)
    {
        tx.store_schedule(Some(&entry), &stored, activity)?;
    }
    Ok(())
}
