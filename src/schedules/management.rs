//! Setting, pausing, removing and listing schedules.

use std::borrow::Borrow;
use std::sync::Arc;

use super::runner::register_inbox;
use super::state::TickState;
use super::stored::StoredSchedule;
use super::timing::Timing;
use super::{SCHEDULE_INBOX, Schedule};
use crate::error::{Error, Result, require_option};
use crate::message::{Envelope, MessageId, Timestamp};
use crate::queue::{Entry, EntryMetadata, EntryStatus, Pending, Queue, QueueKind, Status};
use crate::transaction::{Transaction, View};

/// A stored schedule.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ScheduleStatus {
    /// The inbox or destination that gets its ticks.
    pub receiver: String,
    /// The content of each tick. Its id is the schedule's name.
    pub envelope: Envelope,
    /// When it ticks, and its policies.
    pub schedule: Schedule,
    /// The time of its next tick, or `None` while it is paused.
    pub next_tick: Option<Timestamp>,
    /// The time of the last tick that it has sent.
    pub last_tick: Option<Timestamp>,
    /// Why the next tick could not be sent, if that is being retried.
    pub last_error: Option<String>,
}

impl ScheduleStatus {
    /// Returns `true` if it is paused.
    pub fn is_paused(&self) -> bool {
        self.next_tick.is_none()
    }

    fn new(Pending { message, status, last_error, .. }: Pending) -> Result<Self> {
        let StoredSchedule { receiver, template, schedule, state, .. } =
            StoredSchedule::decode(&message)?;
        let next_tick = state.next_tick.filter(|_| status != Status::Deferred);
        let last_tick = state.last_sent_tick;
        Ok(Self { receiver, envelope: template, schedule, next_tick, last_tick, last_error })
    }
}

impl View {
    /// The schedule `name`, if there is one.
    pub fn find_schedule(&self, name: &MessageId) -> Result<Option<ScheduleStatus>> {
        let pending = self.find_pending(QueueKind::Inbox, SCHEDULE_INBOX, name)?;
        pending.map(ScheduleStatus::new).transpose()
    }

    /// The schedules in order of name, from the one after `after`.
    pub fn schedules<'a>(
        &'a self,
        after: Option<&'a MessageId>,
    ) -> impl Iterator<Item = Result<ScheduleStatus>> {
        self.pending(QueueKind::Inbox, SCHEDULE_INBOX, after).map(|it| ScheduleStatus::new(it?))
    }
}

/// Whether a schedule sends its ticks.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Activity {
    Running,
    Paused,
}

/// A schedule as a transaction has read it.
pub(super) struct LoadedSchedule {
    pub(super) entry: Entry,
    pub(super) stored: StoredSchedule,
    pub(super) activity: Activity,
}

impl Transaction {
    /// Sets the schedule whose name is the id of `envelope`. At each tick, that message is sent to
    /// the inbox or destination `to`. Its id is then the name plus the time of the tick, which is
    /// also its `deliver_at`.
    ///
    /// Setting an existing name changes that schedule, and leaves it paused if it is. Its next tick
    /// stays unless the times change, so it is safe to set a schedule at every start.
    pub fn set_schedule(
        &mut self,
        to: &str,
        envelope: impl Borrow<Envelope>,
        schedule: &Schedule,
    ) -> Result<()> {
        let (template, now) = (envelope.borrow(), self.now());
        template.check_unscheduled("set_schedule")?;
        require_option(template.expires_at.is_none(), || {
            format!("the envelope {:?} has an `expires_at`, which cannot recur", template.id)
        })?;
        // No tick has a longer id.
        template.id.child(Timestamp::from_micros(1).to_string())?;
        let timing = Timing::new(schedule, now)?;
        self.services().catalog.get_receiver(to)?;
        self.with_savepoint(|tx| {
            let old = tx.load_schedule(&template.id)?;
            let (set_at, state) = match old.as_ref().map(|old| &old.stored) {
                Some(old) if old.schedule.has_same_ticks(schedule) => {
                    (old.set_at, old.state.clone())
                }
                old => (now, TickState::restart(&timing, now, old.map(|old| &old.state))),
            };
            if state.next_tick.is_none() {
                return Err(Error::InvalidSchedule(format!("{schedule} has no tick after {now}")));
            }
            let (receiver, template, schedule) =
                (to.to_owned(), template.clone(), schedule.clone());
            let stored = StoredSchedule { receiver, template, schedule, set_at, state };
            match old {
                Some(old) if old.stored == stored => Ok(()),
                Some(old) => tx.store_schedule(Some(&old.entry), &stored, old.activity),
                None => {
                    register_inbox(tx)?;
                    tx.store_schedule(None, &stored, Activity::Running)
                }
            }
        })
    }

    /// Removes the schedule `name`. Returns `true` if there was one. Ticks that it has sent stay
    /// pending: [`cancel_prefix`](Self::cancel_prefix) removes them.
    pub fn remove_schedule(&mut self, name: &MessageId) -> Result<bool> {
        self.change_schedule(name, |tx, old| {
            tx.view.txn.remove(&tx.get_schedule_queue(), &old.entry)
        })
    }

    /// Removes each schedule whose name is `prefix` or descends from it, and returns how many.
    pub fn remove_schedules_by_prefix(&mut self, prefix: &MessageId) -> Result<u64> {
        let queue = self.get_schedule_queue();
        self.with_savepoint(|tx| tx.remove_by_prefix(&queue, prefix, Self::remove_schedule))
    }

    /// Stops the ticks of the schedule `name`, durably. Returns `true` if there is such a schedule.
    pub fn pause_schedule(&mut self, name: &MessageId) -> Result<bool> {
        self.change_schedule(name, |tx, old| {
            tx.store_schedule(Some(&old.entry), &old.stored, Activity::Paused)
        })
    }

    /// Ends a pause. The ticks during it are not sent. Returns `true` if there is such a schedule.
    pub fn resume_schedule(&mut self, name: &MessageId) -> Result<bool> {
        self.change_schedule(name, |tx, LoadedSchedule { entry, mut stored, activity }| {
            if activity == Activity::Running {
                return Ok(());
            }
            stored.state = TickState::restart(&stored.get_timing()?, tx.now(), Some(&stored.state));
            tx.store_schedule(Some(&entry), &stored, Activity::Running)
        })
    }

    pub(super) fn change_schedule(
        &mut self,
        name: &MessageId,
        change: impl FnOnce(&mut Self, LoadedSchedule) -> Result<()>,
    ) -> Result<bool> {
        let Some(loaded) = self.load_schedule(name)? else { return Ok(false) };
        self.with_savepoint(|tx| change(tx, loaded)).map(|()| true)
    }

    fn load_schedule(&self, name: &MessageId) -> Result<Option<LoadedSchedule>> {
        name.check_size()?;
        let (txn, kind) = (&self.view.txn.store, QueueKind::Inbox);
        let Some(entry) = Entry::load(txn, kind, SCHEDULE_INBOX, name)? else { return Ok(None) };
        let stored =
            StoredSchedule::decode(&entry.read_message(txn, kind, SCHEDULE_INBOX)?.envelope)?;
        let is_paused = entry.metadata.status == EntryStatus::Deferred;
        let activity = if is_paused { Activity::Paused } else { Activity::Running };
        Ok(Some(LoadedSchedule { entry, stored, activity }))
    }

    fn get_schedule_queue(&self) -> Arc<Queue> {
        self.services().catalog.get_queue(self.services(), QueueKind::Inbox, SCHEDULE_INBOX)
    }

    /// Replaces the entry `old` with one for `stored`, unless that has no tick left.
    pub(super) fn store_schedule(
        &mut self,
        old: Option<&Entry>,
        stored: &StoredSchedule,
        activity: Activity,
    ) -> Result<()> {
        let (queue, envelope, now) = (self.get_schedule_queue(), stored.encode(), self.now());
        old.map_or(Ok(()), |entry| self.view.txn.remove(&queue, entry))?;
        envelope.validate()?;
        let mut metadata = EntryMetadata::new(&envelope, now, now, envelope.deliver_at);
        if activity == Activity::Paused {
            metadata.status = EntryStatus::Deferred;
        }
        envelope.deliver_at.map_or(Ok(()), |_| self.view.txn.push(&queue, &envelope, metadata))
    }
}
