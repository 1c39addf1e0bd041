//! Subscribing and publishing.

use std::borrow::Borrow;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use super::{TopicState, subscriptions};
use crate::error::{Error, Result};
use crate::inbox::dedup::record_delivery;
use crate::message::{DeadReason, Envelope, Outcome, limits};
use crate::outbox::{self, LocalDelivery};
use crate::queue::{EntryMetadata, Origin};
use crate::transaction::{PostCommitAction, Transaction, Watch};

/// How an acknowledged publish ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Acknowledgement {
    /// At least one subscriber has it.
    Succeeded,
    /// It is a dead letter of the topic.
    Failed(PublishFailure),
}

/// Why an acknowledged publish failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PublishFailure {
    /// No subscriber appeared in time.
    Timeout,
    /// Too many later ones were waiting too.
    Overflow,
}

impl Acknowledgement {
    pub(super) fn of(outcome: Outcome) -> Self {
        match outcome {
            Outcome::Delivered { .. } => Self::Succeeded,
            Outcome::DeadLettered(DeadReason::Overflow) => Self::Failed(PublishFailure::Overflow),
            _ => Self::Failed(PublishFailure::Timeout),
        }
    }
}

/// Whether a fan-out may run the subscribers' sinks and the `on_retired` hooks.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Callbacks {
    /// They run in the publisher's transaction, which gets their errors.
    Inline,
    /// They run from each subscriber's outbox, where one that fails, hangs or crashes harms only
    /// its own delivery.
    Deferred,
}

impl Transaction {
    /// Subscribes an inbox or a destination to everything that is published to `topic` from now on.
    pub fn subscribe(&mut self, topic: &str, subscriber: &str) -> Result<()> {
        self.add_subscription(topic, subscriber, None)
    }

    /// Makes an inbox or a destination a member of a group. Each publish goes to one member, and
    /// those with the same ordering key go to the same one.
    pub fn subscribe_in_group(&mut self, topic: &str, group: &str, subscriber: &str) -> Result<()> {
        self.add_subscription(topic, subscriber, Some(group))
    }

    fn add_subscription(
        &mut self,
        topic: &str,
        subscriber: &str,
        group: Option<&str>,
    ) -> Result<()> {
        self.require_registered(subscriber)?;
        subscriptions::subscribe(&mut self.view.txn.store, topic, subscriber, group)?;
        self.add_action(PostCommitAction::WakeTopic(topic.to_owned()));
        Ok(())
    }

    /// Ends a subscription, and returns `true` if there was one. Earlier deliveries are not
    /// affected.
    pub fn unsubscribe(&mut self, topic: &str, subscriber: &str) -> Result<bool> {
        subscriptions::unsubscribe(&mut self.view.txn.store, topic, subscriber)
    }

    /// Publishes to every subscription, group and observer of a topic, and returns their number.
    ///
    /// Publishing an id again within the window does nothing for a subscription or a group that
    /// received it. With no subscriber, nothing is stored, unless the [`Topic`](crate::Topic) is
    /// configured otherwise.
    pub fn publish(&mut self, topic: &str, envelope: impl Borrow<Envelope>) -> Result<usize> {
        let envelope = &*self.add_trace(validate_publish(topic, envelope.borrow())?);
        let reached = self.fan_out(topic, envelope, Callbacks::Inline)?;
        if reached == 0
            && let Some(topic) = self
                .services()
                .catalog
                .find_topic(topic)
                .filter(|topic| topic.get_options().dead_letters_unreceived)
        {
            let txn = &mut self.view.txn;
            txn.insert_dead_letter(
                &topic.queue,
                envelope,
                &EntryMetadata::new(envelope, txn.now, txn.now, None),
                &DeadReason::NoSubscriber,
            )?;
        }
        Ok(reached)
    }

    /// Publishes, and if the topic has no subscriber, keeps the message until one appears or
    /// `timeout` has passed. A publish that fails becomes a dead letter of the topic.
    pub fn publish_acknowledged(
        &mut self,
        topic: &str,
        envelope: impl Borrow<Envelope>,
        timeout: Duration,
    ) -> Result<Watch<Acknowledgement>> {
        let envelope = &*self.add_trace(validate_publish(topic, envelope.borrow())?);
        let topic = self.services().catalog.get_or_create_topic(self.services(), topic);
        self.with_savepoint(|tx| {
            let watch = tx.add_watch(&topic.queue, &envelope.id, Acknowledgement::of);
            let is_first =
                topic.queue.counts().pending == 0 && !tx.view.txn.has_changed(&topic.queue);
            if is_first && tx.fan_out(&topic.queue.name, envelope, Callbacks::Inline)? > 0 {
                let outcome = Outcome::Delivered { reply: Bytes::new() };
                tx.notify_watchers(&topic.queue, &envelope.id, &outcome);
            } else {
                tx.buffer_publish(&topic, envelope, timeout)?;
            }
            Ok(watch)
        })
    }

    fn buffer_publish(
        &mut self,
        topic: &TopicState,
        envelope: &Envelope,
        timeout: Duration,
    ) -> Result<()> {
        let position = topic.get_next_position(self.services(), self.now())?;
        let txn = &mut self.view.txn;
        if outbox::is_pending_duplicate(txn, &topic.queue, envelope)? {
            return Ok(());
        }
        if !txn.has_capacity(&topic.queue) {
            return Err(Error::Backpressured(topic.queue.name.to_string()));
        }
        let mut metadata = EntryMetadata::new(envelope, txn.now, position, None);
        metadata.expiry =
            Some(metadata.expiry.map_or(txn.now + timeout, |time| time.min(txn.now + timeout)));
        txn.push(&topic.queue, envelope, metadata)
    }

    /// Stages every delivery of a publish, or none. Returns the number of subscriptions, groups and
    /// observers.
    pub(crate) fn fan_out(
        &mut self,
        topic: &str,
        envelope: &Envelope,
        callbacks: Callbacks,
    ) -> Result<usize> {
        let deliveries = subscriptions::list_deliveries(&self.view.txn.store, topic, envelope)?;
        let (reached, mut delivery) = (deliveries.len(), envelope.clone());
        let outer_content = (reached > 1).then(|| {
            self.view.txn.begin_sharing(&self.view.services.catalog.queue_state, envelope)
        });
        let result = self.with_savepoint(|tx| {
            for (subscriber, id) in deliveries {
                if record_delivery(&mut tx.view.txn, &id)? {
                    delivery.id = id;
                    let entity = tx.services().catalog.get_receiver(&subscriber)?;
                    let runs_callbacks =
                        entity.inbox.has_sinks() || tx.services().has_hooks(&entity);
                    // A delivery does not overtake earlier ones that wait in the outbox.
                    let is_queued = runs_callbacks
                        && (callbacks == Callbacks::Deferred
                            || entity.outbox.queue.counts().pending > 0);
                    let local =
                        if is_queued { LocalDelivery::Queued } else { LocalDelivery::Immediate };
                    match tx
                        .with_savepoint(|tx| tx.send_to(&entity, &delivery, Origin::Stored, local))
                    {
                        // That subscriber has had this publish, and must not fail it for the others.
                        Err(Error::IdCancelled { .. }) => {}
                        result => result?,
                    }
                }
            }
            Ok::<_, Error>(())
        });
        if let Some(outer_content) = outer_content {
            self.view.txn.end_sharing(outer_content);
        }
        result?;
        let observer_list = self.services().catalog.observers.get(topic);
        let Some(observer_list) = observer_list else { return Ok(reached) };
        let observers = observer_list.len();
        self.add_action(PostCommitAction::NotifyObservers(
            observer_list,
            Arc::new(envelope.clone()),
        ));
        Ok(reached + observers)
    }
}

fn validate_publish<'a>(topic: &str, envelope: &'a Envelope) -> Result<&'a Envelope> {
    limits::check_name("topic name", topic)?;
    envelope.validate().map(|()| envelope)
}
