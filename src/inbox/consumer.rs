//! Deciding when a worker starts or a pull consumer wakes.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use super::pump::Worker;
use super::{ConsumerState, InboxState};
use crate::catalog::{MessagingEntity, report_if_unattached};
use crate::error::Error;
use crate::message::{MessageId, Timestamp};
use crate::queue::QueueEvent;
use crate::runtime::THREAD_RETRY_INTERVAL;
use crate::services::Services;
use crate::store::SeqNo;

/// One inbox, with the services that consuming from it needs.
#[derive(Clone, Copy)]
pub(crate) struct Consumer<'a> {
    pub(super) services: &'a Arc<Services>,
    pub(super) entity: &'a Arc<MessagingEntity>,
    pub(super) inbox: &'a InboxState,
}

impl<'a> Consumer<'a> {
    #[inline]
    pub(crate) fn new(services: &'a Arc<Services>, entity: &'a Arc<MessagingEntity>) -> Self {
        Self { services, entity, inbox: &entity.inbox }
    }

    /// Acts on a commit for which [`InboxState::has_new_work`] returned `true`.
    pub(crate) fn handle_new_messages(self, event: QueueEvent) {
        if let Some(time) = event.expiry {
            self.inbox.expiry_task.schedule_at(self.services.runtime.now().to_monotonic(time));
        }
        self.schedule_after(self.services.store.applied_seqno());
        if self.entity.awaits_configuration.load(Ordering::Relaxed) {
            self.inbox.timer_task.schedule();
        }
    }

    pub(super) fn run_timer_task(self) {
        let (queue, task) = (&self.inbox.queue, &self.inbox.timer_task);
        if self.entity.is_paused() {
            self.inbox.release_waiting_batches();
        }
        self.expire_leases();
        if let Err(error) = report_if_unattached(self.services, self.entity, queue, task) {
            self.back_off_after_error(None, &error);
        }
        self.schedule();
    }

    /// Starts one more worker or wakes one pull consumer if a message is due. Otherwise sets the
    /// timer for the next message that will be.
    pub(super) fn schedule(self) {
        self.schedule_after(SeqNo::default());
    }

    /// As [`schedule`](Self::schedule), but a worker starts only once `seqno` is durable.
    fn schedule_after(self, seqno: SeqNo) {
        let Self { services, entity, inbox } = self;
        if entity.is_paused() || services.runtime.check_running().is_err() {
            return;
        }
        let mut state = inbox.state.lock();
        let guard = inbox.options.read();
        let Some(options) = guard.as_deref().filter(|it| it.has_consumer()) else { return };
        let (is_pumped, concurrency) = (options.is_pumped(), options.get_concurrency());
        let needs_thread = !options.routes.is_async_only();
        drop(guard);
        let active_count = if is_pumped { state.worker_count } else { state.leases.len() };
        let start_time = (active_count < concurrency).then(|| self.get_start_time(&state));
        let Some(start_time) = start_time.flatten() else { return };
        let clock = &services.env.clock;
        if !start_time.is_zero() && start_time > clock.elapsed() {
            drop(state);
            return inbox.timer_task.schedule_at(start_time);
        }
        if !is_pumped {
            drop(state);
            inbox.message_available.notify_one();
            return;
        }
        let may_start = !state.stuck_calls.is_at_limit(concurrency);
        let thread = (may_start && needs_thread).then(|| inbox.threads.try_acquire()).flatten();
        if !may_start || needs_thread && thread.is_none() {
            drop(state);
            return inbox.timer_task.schedule_at(clock.elapsed() + THREAD_RETRY_INTERVAL);
        }
        state.worker_count += 1;
        inbox.queue.set_wants_ready_messages(state.worker_count < concurrency);
        drop(state);
        Worker::start(self, thread, seqno);
    }

    /// Returns the monotonic time from which a consumer may find a message or a batch. Zero is now.
    fn get_start_time(self, state: &ConsumerState) -> Option<Duration> {
        let clock = &self.services.env.clock;
        let message_time = self.inbox.queue.next_due_time().map(|due| {
            let delay = if due == Timestamp::MIN { Duration::ZERO } else { due.since(clock.now()) };
            let due_at = (!delay.is_zero()).then(|| clock.elapsed().saturating_add(delay));
            self.get_throttle_deadline(state).or(due_at).unwrap_or_default()
        });
        let batch_time = state.batches.get_due_time().map(|time| {
            time.max(self.inbox.timer_task.get_backoff(|| clock.elapsed()).unwrap_or_default())
        });
        message_time.into_iter().chain(batch_time).min()
    }

    /// Returns the monotonic time until which a backoff or the rate limit forbids a lease, if one does.
    #[inline]
    pub(super) fn get_throttle_deadline(self, state: &ConsumerState) -> Option<Duration> {
        let now = || self.services.env.clock.elapsed();
        let next_token = state.rate_limit.and_then(|limit| limit.get_next_token_time(now()));
        self.inbox.timer_task.get_backoff(now).max(next_token)
    }

    pub(super) fn back_off(self, delay: Duration) {
        self.services.runtime.back_off(&self.inbox.timer_task, delay);
    }

    pub(super) fn back_off_after_error(self, id: Option<&MessageId>, error: &Error) {
        self.services.runtime.back_off_after_error(
            &self.inbox.timer_task,
            &self.entity.name,
            id,
            error,
        );
    }
}
