//! Named timers and debouncing: inbox messages that the next call with the same name replaces.
//!
//! Each is an ordinary entry whose id is its name plus one segment, `timer:` or `debounce:` and a
//! random number. So every run has an id of its own, from which a handler can derive those of its
//! sends, and the pending one is found by a scan of that prefix.

use std::borrow::Borrow;
use std::sync::Arc;
use std::time::Duration;

use super::Transaction;
use crate::catalog::MessagingEntity;
use crate::error::{Error, Result, require_option};
use crate::message::{Envelope, MessageId, Timestamp};
use crate::queue::{Entry, EntryMetadata, EntryStatus, Queue};

const TIMER_TAG: &str = "timer:";
const DEBOUNCE_TAG: &str = "debounce:";

/// When a [debounced](Transaction::debounce) message is handled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Debounce {
    quiet_period: Duration,
    max_delay: Duration,
}

impl Debounce {
    /// Waits until no message has arrived for `quiet_period`, but at most `max_delay` from the first.
    pub const fn new(quiet_period: Duration, max_delay: Duration) -> Self {
        Self { quiet_period, max_delay }
    }
}

impl Transaction {
    /// Sets the timer whose name is the id of `envelope`: `inbox` handles that message at `time`.
    ///
    /// It replaces a pending timer of that name, whose handler can then no longer commit. A name can
    /// be set again after its timer has fired or been cancelled. The handler gets an id that is a
    /// child of the name, and differs each time.
    pub fn set_timer(
        &mut self,
        inbox: &str,
        envelope: impl Borrow<Envelope>,
        time: Timestamp,
    ) -> Result<()> {
        let entity = self.services().catalog.get_inbox(inbox)?;
        let (queue, envelope) = (&entity.inbox.queue, envelope.borrow());
        envelope.check_unscheduled("set_timer")?;
        self.with_savepoint(|tx| {
            tx.remove_timer(&entity, &envelope.id)?;
            let envelope = tx.make_instance(queue, envelope, TIMER_TAG, time)?;
            let metadata = EntryMetadata::new(&envelope, tx.now(), tx.now(), Some(time));
            tx.view.txn.push(queue, &envelope, metadata)
        })
    }

    /// Removes the timer `name` from `inbox`. Returns `true` if it was pending.
    pub fn cancel_timer(&mut self, inbox: &str, name: &MessageId) -> Result<bool> {
        let entity = self.services().catalog.get_inbox(inbox)?;
        self.with_savepoint(|tx| tx.remove_timer(&entity, name))
    }

    /// Queues `envelope` in `inbox` under its id as the key, in place of the message that is waiting
    /// under that key. So a burst causes one run, with the last message.
    ///
    /// A message that is being handled is not replaced: the new one causes another run after it. The
    /// handler gets an id that is a child of the key, and differs for each run.
    /// [`cancel_prefix`](Self::cancel_prefix) with the key removes the waiting message.
    pub fn debounce(
        &mut self,
        inbox: &str,
        envelope: impl Borrow<Envelope>,
        Debounce { quiet_period, max_delay }: Debounce,
    ) -> Result<()> {
        let entity = self.services().catalog.get_inbox(inbox)?;
        let (queue, envelope) = (&entity.inbox.queue, envelope.borrow());
        envelope.check_unscheduled("debounce")?;
        require_option(quiet_period <= max_delay, || {
            format!(
                "`quiet_period` is {quiet_period:?}, expected at most `max_delay`, {max_delay:?}"
            )
        })?;
        self.with_savepoint(|tx| {
            let now = tx.now();
            let (mut first_arrival, mut due_at) = (now, now + quiet_period);
            let ordering_key =
                envelope.ordering_key.clone().unwrap_or_else(|| envelope.id.to_ordering_key());
            let mut due_entry = None;
            for entry in tx.list_instances(queue, &envelope.id, DEBOUNCE_TAG)? {
                let metadata = &entry.metadata;
                if queue.is_in_progress(metadata) {
                    continue;
                }
                tx.remove_accepted(&entity, &entry)?;
                // A message that has had a run, and failed or was deferred, starts no period.
                if metadata.failure_count() == 0 && metadata.status != EntryStatus::Deferred {
                    first_arrival = first_arrival.min(metadata.sent_at);
                    // One that is due keeps its position, or a backlog could postpone it forever.
                    if metadata.status == EntryStatus::Ready || metadata.time <= now {
                        due_at = due_at.min(metadata.time).min(now);
                        if metadata.ordering_key.as_ref() == Some(&ordering_key) {
                            due_entry = Some(entry);
                        }
                    }
                }
            }
            let due_at = due_at.min(first_arrival + max_delay);
            let mut instance = tx.make_instance(queue, envelope, DEBOUNCE_TAG, due_at)?;
            instance.ordering_key = Some(ordering_key);
            let metadata = EntryMetadata::new(&instance, first_arrival, now, None);
            let txn = &mut tx.view.txn;
            match due_entry {
                Some(entry) => txn.push_replacement(queue, &instance, metadata, &entry.metadata),
                None => {
                    txn.push(queue, &instance, metadata.moved_to(EntryStatus::Scheduled, due_at))
                }
            }
        })
    }

    fn remove_timer(&mut self, entity: &Arc<MessagingEntity>, name: &MessageId) -> Result<bool> {
        let timers = self.list_instances(&entity.inbox.queue, name, TIMER_TAG)?;
        for entry in &timers {
            self.remove_accepted(entity, entry)?;
        }
        Ok(!timers.is_empty())
    }

    /// Returns the entries that were queued under `name`, and have not ended.
    fn list_instances(&self, queue: &Queue, name: &MessageId, tag: &str) -> Result<Vec<Entry>> {
        name.check_size()?;
        // A handler may send ids that descend from its own to the same inbox.
        let is_instance = |entry: &Entry| {
            name.key().is_parent_of(entry.id.key()) && !entry.metadata.is_retiring()
        };
        let entries =
            self.view.txn.scan_id_prefix(queue, &[name.as_str(), "/", tag].concat(), None);
        entries.filter(|entry| entry.as_ref().map_or(true, is_instance)).collect()
    }

    /// Fails if `queue` is full. The message needs no deduplication record, because nobody else has
    /// its id.
    fn make_instance(
        &self,
        queue: &Queue,
        envelope: &Envelope,
        tag: &str,
        time: Timestamp,
    ) -> Result<Envelope> {
        envelope.validate()?;
        let id = envelope.id.child(format!("{tag}{:016x}", self.services().env.random.next()))?;
        let has_capacity = self.view.txn.has_capacity(queue);
        has_capacity.ok_or_else(|| Error::Backpressured(queue.name.to_string()))?;
        Ok(Envelope { id, deliver_at: Some(time), ..self.add_trace(envelope).into_owned() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Inbox;
    use crate::testing::Sim;

    /// No callback runs between the dequeue and the join, so the public API cannot stop there.
    #[test]
    fn a_debounced_message_that_is_dequeued_to_join_its_key_queue_is_replaced() -> Result<()> {
        let (sim, period) = (Sim::new(1), Duration::from_secs(1));
        let engine = sim.builder("store").inbox(Inbox::new("jobs").pull()).open()?;
        let debounce = |payload: &'static str| {
            let envelope = Envelope::new(MessageId::new("key")?, payload);
            engine.transact(|tx| tx.debounce("jobs", &envelope, Debounce::new(period, period)))
        };
        debounce("old")?;
        sim.advance(period);
        let queue = engine.services.catalog.get_inbox("jobs")?.inbox.queue.clone();
        let dequeued = queue.lock_dequeue(&engine.services.store).dequeue_due(engine.now())?;
        let key = dequeued.unwrap().0.schedule_key;
        debounce("new")?;
        queue.finish_dequeue(key);

        assert_eq!(engine.stats().inbox_pending, 1);
        let lease = engine.puller("jobs")?.receive_timeout(Duration::ZERO)?;
        assert_eq!(lease.unwrap().payload(), "new");
        Ok(())
    }
}
