//! One run of an outbox's dispatcher: commit the results of attempts, dead-letter the sends that are
//! past a deadline, start the attempts that are due, and set the timer for the rest.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::Waker;
use std::time::Duration;

use super::in_flight::InFlightAttempt;
use super::retirement::dead_letter_send;
use super::retry::{activate_scheduled, check_deadlines};
use super::sender::OutgoingAttempt;
use super::source::load_from_source;
use super::{Attempt, Destination, OutboxState, Report, dead_letter_removed_backlog};
use crate::catalog::{MessagingEntity, report_if_unattached};
use crate::error::{Error, Result};
use crate::inbox::admission::{Admission, MaxClockSkew};
use crate::message::{DeadReason, InboxMessage, MessageId, OutboxMessage};
use crate::poison::{
    CallbackKind, Isolation, IsolationPermit, PoisonCheck, check_poison, clear_crash_mark,
    wait_for_crash_mark,
};
use crate::queue::{
    ContentView, DequeuedEntry, Entry, EntryStatus, Origin, QueueTxn, ScheduleKind,
};
use crate::runtime::THREAD_RETRY_INTERVAL;
use crate::services::Services;
use crate::store::Durability;
use crate::timers::{Now, Permit};
use crate::transaction::{BATCH_SIZE, CommitMode, Progress, expire_messages, update_dequeued};

/// The most attempts that one run starts, however high `max_in_flight` is.
const MAX_ATTEMPTS_PER_RUN: usize = 4096;

pub(super) fn run_dispatcher(services: &Arc<Services>, entity: &Arc<MessagingEntity>) {
    let (outbox, destination) = (&entity.outbox, entity.outbox.get_options());
    let (task, clock) = (&outbox.dispatcher, &services.env.clock);
    let retry_timeout = entity.get_retry_timeout(&destination, services.options.window);
    let runs_callbacks = services.has_hooks(entity) || entity.is_inbox();
    if runs_callbacks {
        outbox.watchdog.arm(services, destination.attempt_timeout);
    }
    let dispatcher = Dispatcher { services, entity, outbox, destination, retry_timeout };
    outbox.queue.set_wants_ready_messages(true);
    dispatcher.process_results_and_timeouts();
    let resume_time = task.get_backoff(|| clock.elapsed());
    if let Some(time) = resume_time.max(services.runtime.errors.get_backpressure(&entity.name)) {
        task.schedule_at(time);
    } else if services.runtime.check_running().is_ok() {
        match dispatcher.dispatch_sends() {
            Ok(Progress::Continue | Progress::Yielded) => {}
            Ok(Progress::Blocked) => services.runtime.back_off(task, Isolation::RETRY_INTERVAL),
            Err(error) => dispatcher.back_off_after_error(None, &error),
        }
    }
    if runs_callbacks {
        outbox.watchdog.disarm();
    }
    if let Some((_, deadline)) = outbox.state.lock().in_flight.oldest() {
        task.schedule_at(deadline);
    }
}

/// One outbox, with its options as they were when the run began.
pub(super) struct Dispatcher<'a> {
    pub(super) services: &'a Arc<Services>,
    pub(super) entity: &'a Arc<MessagingEntity>,
    pub(super) outbox: &'a OutboxState,
    pub(super) destination: Arc<Destination>,
    pub(super) retry_timeout: Duration,
}

impl Dispatcher<'_> {
    fn dispatch_sends(&self) -> Result<Progress> {
        let Self { services, entity, outbox, .. } = *self;
        let is_being_removed = outbox.removal_count.load(Ordering::SeqCst) > 0;
        if !is_being_removed
            && dead_letter_removed_backlog(services, entity, CallbackKind::Hook)?
                == Progress::Blocked
            || self.expire_sends()? == Progress::Blocked
        {
            return Ok(Progress::Blocked);
        }
        report_if_unattached(services, entity, &outbox.queue, &outbox.dispatcher)?;

        let mut batch = Vec::new();
        let progress = self.start_due_attempts(&mut batch);
        if !batch.is_empty() {
            outbox.outgoing.lock().append(&mut batch);
            outbox.sender.schedule();
        }
        progress
    }

    /// Deadlines apply even if the destination is paused, has an open circuit or has no transport.
    fn expire_sends(&self) -> Result<Progress> {
        let (queue, task) = (&self.outbox.queue, &self.outbox.dispatcher);
        expire_messages(self.services, queue, task, Some(self.retry_timeout), |dequeued, now| {
            match check_deadlines(&dequeued.entry.metadata, now, self.retry_timeout) {
                Some(reason) => self.dead_letter(&dequeued, reason),
                // It was due long before it counted as sent, and its ready key has the earlier time.
                // A retry key keeps it at the head of its ordering key, and is not read as an age.
                None => self.update_entry(&dequeued, |txn, entry| {
                    txn.update(queue, entry, &entry.metadata.clone().retrying_at(txn.now))
                }),
            }
        })
    }

    fn start_due_attempts(&self, batch: &mut Vec<OutgoingAttempt>) -> Result<Progress> {
        let (queue, task) = (&self.outbox.queue, &self.outbox.dispatcher);
        let (now, waker) = (self.services.runtime.now(), Waker::from(task.clone()));
        let limiter = &self.services.in_flight_limiter;
        for _ in 0..self.destination.get_in_flight_limit().clamp(BATCH_SIZE, MAX_ATTEMPTS_PER_RUN) {
            let Some(permit) = self.try_acquire_permit(&now) else {
                // A permit may have become available just before new sends were ignored.
                if self.ignore_new_sends(&now)? && self.try_acquire_permit(&now).is_some() {
                    task.schedule();
                }
                return Ok(Progress::Continue);
            };
            let guard = queue.lock_dequeue(&self.services.store);
            let Some((mut dequeued, view)) = guard.dequeue_due(now.wall)? else {
                if let Some(time) = queue.next_due_time() {
                    task.schedule_at(now.to_monotonic(time));
                }
                // Later sends cannot leave before that sync either, so one run can start them all.
                if let Some(&OutgoingAttempt { seqno, .. }) = batch.last()
                    && seqno > self.services.store.journal().get_watermark(Durability::Replicated)
                {
                    queue.set_wants_ready_messages(false);
                    task.schedule_when_durable(seqno, Durability::Replicated);
                }
                return Ok(Progress::Continue);
            };
            if dequeued.entry.metadata.status == EntryStatus::Scheduled {
                drop(view);
                self.update_entry(&dequeued, |txn, entry| activate_scheduled(txn, queue, entry))?;
                continue;
            }
            drop(guard);

            let dead_reason = check_deadlines(&dequeued.entry.metadata, &now, self.retry_timeout);
            let is_remote = dead_reason.is_none() && !self.entity.is_inbox();
            let remote = is_remote.then_some((permit, view));
            if is_remote && !limiter.try_acquire(self.outbox.count_in_flight(), &waker) {
                queue.undo_dequeue(dequeued.schedule_key, &dequeued.entry.id);
                return Ok(Progress::Continue);
            }
            let started_count = batch.len();
            let progress = match dead_reason {
                Some(reason) => self.dead_letter(&dequeued, reason),
                None => self.attempt_send(&mut dequeued, remote, &now, batch),
            };
            if is_remote && batch.len() == started_count {
                limiter.release_permits(1);
            }
            match progress {
                Ok(Progress::Blocked) => return Ok(Progress::Blocked),
                Ok(Progress::Continue | Progress::Yielded) => {}
                // The inbox wakes the dispatcher when it shrinks or is resumed.
                Err(Error::Backpressured(_)) => {
                    if self.entity.is_paused() || !self.entity.inbox.queue.has_capacity() {
                        return self.ignore_new_sends(&now).map(|_| Progress::Continue);
                    }
                }
                Err(error) => return Err(error),
            }
        }
        task.schedule();
        Ok(Progress::Yielded)
    }

    /// Returns a permit for one attempt. Returns `None` if the destination is paused, has no transport,
    /// has reached `max_in_flight` or must wait, or if a local inbox is detached or full. For a wait,
    /// also schedules the dispatcher for its end.
    fn try_acquire_permit(&self, now: &Now) -> Option<Permit> {
        let entity = self.entity;
        if entity.is_inbox() {
            // A sink takes a message even if the inbox is full.
            let may_accept = entity.inbox.has_sinks() || entity.inbox.queue.has_capacity();
            return (entity.is_attached() && may_accept).then_some(Permit::Any);
        }
        let state = self.outbox.state.lock();
        if entity.is_paused()
            || self.destination.transport.is_none()
            || !state.in_flight.has_capacity(self.destination.get_in_flight_limit())
        {
            return None;
        }
        let permit = if now.monotonic < state.retry_after {
            Permit::NotBefore(state.retry_after)
        } else if !self.outbox.results.threads.has_capacity() {
            Permit::NotBefore(now.after(THREAD_RETRY_INTERVAL))
        } else {
            state.breaker.get_permit(now.monotonic)
        };
        if let Permit::NotBefore(time) = permit {
            self.outbox.dispatcher.schedule_at(time);
            return None;
        }
        Some(permit)
    }

    /// If a ready send is waiting, keeps the commits of more sends from waking the dispatcher, and
    /// returns `true`.
    fn ignore_new_sends(&self, now: &Now) -> Result<bool> {
        let (queue, task) = (&self.outbox.queue, &self.outbox.dispatcher);
        let oldest = queue.lock_dequeue(&self.services.store).peek_time(ScheduleKind::Ready)?;
        if let Some(time) = oldest {
            task.schedule_at(now.get_deadline_at_age(time, self.retry_timeout));
            queue.set_wants_ready_messages(false);
        }
        Ok(oldest.is_some())
    }

    /// Adds an attempt at `dequeued` to `batch`, or with no `remote`, delivers it locally.
    #[inline]
    fn attempt_send(
        &self,
        dequeued: &mut DequeuedEntry,
        remote: Option<(Permit, ContentView)>,
        now: &Now,
        batch: &mut Vec<OutgoingAttempt>,
    ) -> Result<Progress> {
        let queue = &self.outbox.queue;
        let remote = match remote {
            Some((permit, view)) => Some((permit, dequeued.take_message(view, queue)?)),
            None => None,
        };
        let (entry, key) = (&dequeued.entry, dequeued.schedule_key);
        let check =
            check_poison(self.services, queue, entry, key, CallbackKind::Work, CommitMode::Ticket);
        let (isolation_permit, mark_seqno) = match check? {
            PoisonCheck::Cleared { permit, seqno } => (permit, seqno),
            PoisonCheck::Poison => return self.dead_letter(dequeued, DeadReason::Poison),
            PoisonCheck::Blocked => return Ok(Progress::Blocked),
            PoisonCheck::Changed => return Ok(Progress::Continue),
        };
        if let Some((permit, message)) = remote {
            dequeued.seqno = dequeued.seqno.max(mark_seqno);
            batch.push(self.start_attempt(dequeued, message, permit, isolation_permit, now));
        } else {
            // A send that a crash undoes is never marked, and its cause would be charged instead.
            let waits_for_send = self.entity.inbox.has_sinks()
                || entry.metadata.origin == Origin::Source
                || self.services.has_hooks(self.entity)
                    && self.services.poison.crashes.is_recovering;
            let seqno = if waits_for_send { mark_seqno.max(dequeued.seqno) } else { mark_seqno };
            wait_for_crash_mark(self.services, seqno, queue, &entry.id, key)?;
            self.deliver_locally(dequeued)?;
        }
        Ok(Progress::Continue)
    }

    fn start_attempt(
        &self,
        dequeued: &DequeuedEntry,
        message: InboxMessage,
        permit: Permit,
        isolation_permit: Option<IsolationPermit>,
        now: &Now,
    ) -> OutgoingAttempt {
        let DequeuedEntry { schedule_key, entry: Entry { id, metadata, .. }, seqno, .. } = dequeued;
        let mut state = self.outbox.state.lock();
        if let (Permit::Probe, Some(breaker)) = (permit, &self.destination.breaker) {
            state.breaker.record_probe(breaker, now.monotonic);
        }
        let token = state.in_flight.insert(InFlightAttempt {
            id: id.clone(),
            schedule_key: *schedule_key,
            bytes: message.payload.len(),
            deadline: now.after(self.destination.attempt_timeout),
            _isolation_permit: isolation_permit,
        });
        let message = OutboxMessage { receiver: self.entity.name.clone(), message };
        let number = metadata.failure_count().saturating_add(1);
        let attempt = Attempt::new(message, number, token, self.outbox.results.clone());
        // An ordered send also depends on the commit that removed its predecessor. If a crash undid
        // that commit, the predecessor would arrive after this send.
        let is_ordered = metadata.ordering_key.is_some();
        let seqno = if is_ordered { self.services.store.applied_seqno() } else { *seqno };
        OutgoingAttempt { attempt, seqno, origin: metadata.origin }
    }

    /// Moves a send into an inbox of this engine, in one commit. Fails with `Backpressured` if the
    /// inbox cannot take it now.
    fn deliver_locally(&self, dequeued: &DequeuedEntry) -> Result<()> {
        let (entity, queue) = (self.entity, &self.outbox.queue);
        let result = self.commit_report(&dequeued.entry.id, dequeued.schedule_key, |tx, entry| {
            let message = tx.view.txn.read_to_forward(queue, entry)?;
            let mut send = OutboxMessage { receiver: entity.name.clone(), message };
            if entry.metadata.origin == Origin::Source {
                match load_from_source(self.services, &mut send, tx) {
                    Ok(true) => {}
                    Ok(false) => return Ok(None),
                    Err(failure) => return Ok(Some(Report::failure(failure.format_message()))),
                }
            }
            let admission = tx.with_savepoint(|tx| {
                tx.admit(&entity.name, Some(entity), &send, send.sent_at, MaxClockSkew::Unlimited)
            });
            match admission {
                Ok(Admission::Answer(answer)) => Ok(Some(answer.into())),
                Ok(Admission::Full) => Err(Error::Backpressured(entity.name.to_string())),
                Err(error) => Ok(Some(Report::failure(error))),
            }
        });
        if let Err(Error::Backpressured(_)) = result {
            clear_crash_mark(self.services, queue, &dequeued.entry.id)?;
        }
        result
    }

    fn dead_letter(&self, dequeued: &DequeuedEntry, reason: DeadReason) -> Result<Progress> {
        let (entry, key) = (&dequeued.entry, dequeued.schedule_key);
        dead_letter_send(self.services, self.entity, entry, key, reason, CallbackKind::Hook)
    }

    fn update_entry(
        &self,
        dequeued: &DequeuedEntry,
        change: impl Fn(&mut QueueTxn, &Entry) -> Result<()>,
    ) -> Result<Progress> {
        let (queue, id, key) = (&self.outbox.queue, &dequeued.entry.id, dequeued.schedule_key);
        update_dequeued(self.services, queue, id, key, CommitMode::Ticket, |tx, entry| {
            change(&mut tx.view.txn, entry)
        })?;
        Ok(Progress::Continue)
    }

    pub(super) fn back_off_after_error(&self, id: Option<&MessageId>, error: &Error) {
        self.services.runtime.back_off_after_error(
            &self.outbox.dispatcher,
            &self.entity.name,
            id,
            error,
        );
    }
}
