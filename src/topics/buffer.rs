//! A topic's buffer: acknowledged publishes that wait for a subscriber.

use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;

use super::Callbacks;
use super::options::TopicOptions;
use super::subscriptions::is_subscribed_to;
use crate::catalog::Evictable;
use crate::error::{Error, Result};
use crate::message::{DeadReason, Outcome, Timestamp};
use crate::queue::{DequeuedEntry, Queue, QueueEvent, ScheduleKind};
use crate::runtime::{Action, ERROR_BACKOFF, Task};
use crate::services::Services;
use crate::transaction::{BATCH_SIZE, CommitMode, Progress, expire_messages, update_dequeued};

/// How many publishes beyond `max_waiting` can be committed before the task has dropped the oldest.
const MAX_OVERRUN: u64 = 1 << 20;

/// A topic's in-memory state.
pub(crate) struct TopicState {
    pub(crate) queue: Arc<Queue>,
    pub(crate) task: Arc<Task>,
    options: Mutex<TopicOptions>,
    /// The queue position of the newest publish. `None` until it has been read from the store.
    last_position: Mutex<Option<Timestamp>>,
}

/// Whether a run of the task may fan publishes out.
#[derive(Clone, Copy, PartialEq, Eq)]
enum FanOut {
    Enabled,
    /// A subscriber has failed in this run.
    Disabled,
}

impl TopicState {
    pub(crate) fn new(services: &Arc<Services>, queue: Arc<Queue>) -> Arc<Self> {
        let topic = Arc::new_cyclic(|topic| Self {
            queue,
            task: services
                .create_task(topic, |services, topic: &Arc<Self>| topic.run_task(services)),
            options: Mutex::default(),
            last_position: Mutex::default(),
        });
        topic.set_options(TopicOptions::default());
        topic
    }

    /// Returns `true` if the task must run after `event`.
    pub(crate) fn has_new_work(event: QueueEvent) -> bool {
        event.has_inserted(&[ScheduleKind::Ready, ScheduleKind::Expiry])
    }

    pub(super) fn get_options(&self) -> TopicOptions {
        *self.options.lock()
    }

    pub(super) fn set_options(&self, options: TopicOptions) {
        *self.options.lock() = options;
        self.queue.set_capacity(options.max_waiting.saturating_add(MAX_OVERRUN));
    }

    /// Returns a time that keeps publishes in order even if the wall clock jumps back.
    pub(super) fn get_next_position(
        &self,
        services: &Services,
        now: Timestamp,
    ) -> Result<Timestamp> {
        let mut last = self.last_position.lock();
        if last.is_none() {
            *last = self.queue.read_last_ready_time(&services.store)?;
        }
        let position = last.map_or(now, |last| last.max(now));
        Ok(*last.insert(position))
    }

    /// Returns `true` if the topic has a buffered publish, and a subscriber or an observer.
    pub(crate) fn can_fan_out(&self, services: &Services) -> Result<bool> {
        let name = &*self.queue.name;
        Ok(self.queue.counts().pending > 0
            && (services.catalog.observers.get(name).is_some()
                || is_subscribed_to(&services.store.read_latest(), name)?))
    }

    fn run_task(&self, services: &Arc<Services>) {
        let (runtime, mut fan_out) = (&services.runtime, FanOut::Enabled);
        for _ in 0..BATCH_SIZE {
            match runtime.check_running().and_then(|()| self.process_next(services, fan_out)) {
                Ok(true) => {}
                Ok(false) | Err(Error::Closed) => return,
                Err(error) => {
                    runtime.errors.warn(
                        &self.queue.name,
                        Action::Publish,
                        None,
                        &error.to_string(),
                    );
                    runtime.back_off(&self.task, ERROR_BACKOFF);
                    // A failing subscriber must stop neither expiry nor the limit on the buffer.
                    if std::mem::replace(&mut fan_out, FanOut::Disabled) == FanOut::Disabled {
                        return;
                    }
                }
            }
        }
        self.task.schedule();
    }

    /// Expires publishes, and then fans the oldest out, or drops it if the buffer has overflowed.
    /// Returns `true` if there may be another to process now.
    fn process_next(&self, services: &Arc<Services>, fan_out: FanOut) -> Result<bool> {
        let queue = &self.queue;
        let progress = expire_messages(services, queue, &self.task, None, |dequeued, _| {
            self.dead_letter(services, &dequeued, DeadReason::NoSubscriber)
                .map(|()| Progress::Continue)
        })?;
        let can_fan_out = fan_out == FanOut::Enabled && self.can_fan_out(services)?;
        let has_overflowed = queue.counts().pending > self.get_options().max_waiting;
        let is_ready = progress == Progress::Continue && (can_fan_out || has_overflowed);
        let dequeued =
            queue.lock_dequeue(&services.store).dequeue(&[ScheduleKind::Ready], |_| is_ready)?;
        match dequeued {
            Some(dequeued) if can_fan_out => {
                self.fan_out_publish(services, &dequeued).map(|()| true)
            }
            Some(dequeued) => {
                self.dead_letter(services, &dequeued, DeadReason::Overflow).map(|()| true)
            }
            None => Ok(false),
        }
    }

    fn fan_out_publish(&self, services: &Arc<Services>, dequeued: &DequeuedEntry) -> Result<()> {
        let (queue, entry, key) = (&self.queue, &dequeued.entry, dequeued.schedule_key);
        update_dequeued(services, queue, &entry.id, key, CommitMode::Ticket, |tx, entry| {
            let message = tx.view.txn.read_message(queue, entry)?;
            if tx.fan_out(&queue.name, &message, Callbacks::Deferred)? == 0 {
                return Err(Error::not_found("subscriber to a topic", &queue.name));
            }
            tx.view.txn.remove(queue, entry)?;
            tx.notify_watchers(queue, &entry.id, &Outcome::Delivered { reply: Bytes::new() });
            Ok(())
        })?;
        Ok(())
    }

    fn dead_letter(
        &self,
        services: &Arc<Services>,
        dequeued: &DequeuedEntry,
        reason: DeadReason,
    ) -> Result<()> {
        let (queue, id, key) = (&self.queue, &dequeued.entry.id, dequeued.schedule_key);
        update_dequeued(services, queue, id, key, CommitMode::Ticket, |tx, entry| {
            tx.view.txn.move_to_dead_letters(queue, entry, &entry.metadata, &reason)?;
            tx.notify_watchers(queue, id, &Outcome::DeadLettered(reason.clone()));
            Ok(())
        })?;
        Ok(())
    }
}

impl Evictable for TopicState {
    fn is_unused(&self) -> bool {
        self.queue.is_unused() && self.get_options() == TopicOptions::default()
    }
}
