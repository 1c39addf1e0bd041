//! Delivering, sending and publishing new messages.

use onceward::{Answer, Engine, Envelope, MessageId, Priority, QueueKind, Transaction};
use serde::{Deserialize, Serialize};

use super::item_result::{ItemResult, commit_items};
use super::json_types::JsonTimestamp;
use super::message::Content;
use super::{Operation, Session};
use crate::error::{ErrorKind, Result};

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NewMessage {
    pub id: MessageId,
    pub subject: Option<String>,
    pub ordering_key: Option<String>,
    /// Omitted if unset, since a service of an earlier version rejects unknown fields.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fairness_key: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub priority: Option<Priority>,
    pub deliver_at: Option<JsonTimestamp>,
    pub expires_at: Option<JsonTimestamp>,
    /// Only a delivery to an inbox can set this.
    pub sent_at: Option<JsonTimestamp>,
    pub content: Content,
}

impl NewMessage {
    pub fn envelope(&self) -> Envelope {
        let envelope = Envelope::new(&self.id, self.content.payload.0.clone())
            .with_priority(self.priority.unwrap_or_default())
            .with_deliver_at(self.deliver_at.map(|time| time.0))
            .with_expires_at(self.expires_at.map(|time| time.0));
        let envelope = self.subject.iter().cloned().fold(envelope, Envelope::with_subject);
        let envelope = self.ordering_key.iter().fold(envelope, Envelope::with_ordering_key);
        let envelope = self.fairness_key.iter().fold(envelope, Envelope::with_fairness_key);
        let headers = self.content.headers.iter();
        headers
            .fold(envelope, |envelope, (name, value)| envelope.with_header(name, value.0.clone()))
    }
}

/// Delivers to an inbox, sends to a destination or publishes to a topic. With no messages, it only
/// checks the name.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SendBatch {
    pub to: String,
    pub is_topic: bool,
    pub messages: Vec<NewMessage>,
}

impl Operation for SendBatch {
    type Reply = Vec<ItemResult>;

    fn run(self, engine: &Engine, _: &mut Session) -> Result<Self::Reply> {
        let (kind, to) = (self.find_receiver_kind(engine)?, self.to.as_str());
        commit_items(engine, &self.messages, |tx, message| match kind {
            QueueKind::Inbox => deliver_message(tx, to, message),
            _ if message.sent_at.is_some() => {
                Ok(ItemResult::refused("only a message for an inbox can have its own sent_at"))
            }
            QueueKind::Outbox => {
                tx.send(to, message.envelope()).map(|()| ItemResult::succeeded("queued"))
            }
            QueueKind::Topic => Ok(match tx.publish(to, message.envelope())? {
                0 => ItemResult::refused(format!("the topic {to:?} has no subscriber")),
                _ => ItemResult::succeeded("published"),
            }),
        })
    }
}

impl SendBatch {
    fn find_receiver_kind(&self, engine: &Engine) -> Result<QueueKind> {
        if self.is_topic {
            return Ok(QueueKind::Topic);
        }
        // An inbox may have an outbox too, for sends that wait for capacity in it.
        let named = engine.queues()?.into_iter().filter(|queue| queue.name == self.to);
        named.map(|queue| queue.kind).filter(|&kind| kind != QueueKind::Topic).min().ok_or_else(
            || {
                let message = format!("there is no inbox or destination named {:?}", self.to);
                ErrorKind::NotFound.with_message(message)
            },
        )
    }
}

fn deliver_message(
    tx: &mut Transaction,
    inbox: &str,
    message: &NewMessage,
) -> onceward::Result<ItemResult> {
    let sent_at = message.sent_at.map_or(tx.now(), |time| time.0);
    Ok(match tx.deliver(inbox, message.envelope().sent_at(sent_at))? {
        answer @ (Answer::Accepted | Answer::Duplicate) => ItemResult::succeeded(answer.name()),
        Answer::Expired => {
            ItemResult::refused(format!("sent_at {sent_at} is at or before the admission floor"))
        }
        Answer::Backpressured => ItemResult::refused(format!("the inbox {inbox:?} is full")),
        Answer::HandlerNotFound => ItemResult::refused(
            "no handler or sink matches the message; sinks run only in the service",
        ),
        Answer::DeadLettered(reject) => {
            ItemResult::refused(format!("a sink rejected the message: {reject}"))
        }
    })
}
