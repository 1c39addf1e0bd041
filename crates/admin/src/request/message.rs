//! A message as an operator sees it, whether it is pending or dead.

use std::collections::BTreeMap;

use onceward::{
    DeadLetter, DeadReason, Envelope, InboxMessage, MessageId, Pending, Priority, QueueKind,
    WaitCause,
};
use serde::{Deserialize, Serialize};

use super::json_types::{HexBytes, JsonQueueKind, JsonTimestamp};
use super::secrets::{REDACTED, SecretPolicy};
use super::selection::Selection;
use super::wait::Wait;

/// The status of a dead letter. Those of pending messages are the engine's.
pub const DEAD_STATUS: &str = "dead";

/// Selects the pending messages that are not deferred or scheduled for later.
pub const DUE_STATUS: &str = "due";
pub const PENDING_STATUSES: [&str; 6] =
    [DUE_STATUS, "ready", "retrying", "scheduled", "deferred", "retiring"];

/// Identifies one message.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Target {
    pub kind: JsonQueueKind,
    pub queue: String,
    pub id: MessageId,
    /// A dead letter's own key, since several dead letters can have one id.
    pub key: Option<String>,
}

impl Target {
    /// Returns a selection of the pending message with this queue and id.
    pub fn to_pending_selection(&self) -> Selection {
        let Self { kind, queue, id, .. } = self.clone();
        Selection { kind: Some(kind), queue: Some(queue), id: Some(id), ..Selection::default() }
    }
}

/// A message's metadata, without its headers and payload.
#[derive(Serialize, Deserialize)]
pub struct Summary {
    #[serde(flatten)]
    pub target: Target,
    pub status: String,
    pub subject: Option<String>,
    pub ordering_key: Option<String>,
    pub fairness_key: Option<String>,
    /// `None` for the normal priority.
    pub priority: Option<Priority>,
    pub payload_bytes: usize,
    pub sent_at: JsonTimestamp,
    pub deliver_at: Option<JsonTimestamp>,
    pub expires_at: Option<JsonTimestamp>,
    pub due_at: Option<JsonTimestamp>,
    pub first_failed_at: Option<JsonTimestamp>,
    pub died_at: Option<JsonTimestamp>,
    pub attempts: u32,
    pub reason: Option<String>,
    /// The application's code for a rejection.
    pub code: Option<u32>,
    pub last_error: Option<String>,
    /// Why a pending message is waiting.
    pub wait_cause: Option<Wait>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Content {
    pub headers: BTreeMap<String, HexBytes>,
    pub payload: HexBytes,
}

impl Summary {
    pub fn from_pending(
        kind: QueueKind,
        queue: &str,
        pending: &Pending,
        wait_cause: Option<WaitCause>,
    ) -> Self {
        Self {
            wait_cause: wait_cause.map(Wait::from),
            due_at: Some(JsonTimestamp(pending.due_at)),
            attempts: pending.attempts,
            last_error: pending.last_error.clone(),
            ..Self::new(kind, queue, pending.status.name(), &pending.message)
        }
    }

    pub fn from_dead_letter(dead_letter: &DeadLetter) -> Self {
        let mut summary = Self {
            first_failed_at: dead_letter.first_failed_at.map(JsonTimestamp),
            died_at: Some(JsonTimestamp(dead_letter.key.died_at())),
            attempts: dead_letter.attempts,
            reason: Some(dead_letter.reason.name().to_owned()),
            last_error: dead_letter.error().map(str::to_owned),
            ..Self::new(
                dead_letter.key.kind(),
                dead_letter.key.queue(),
                DEAD_STATUS,
                &dead_letter.message,
            )
        };
        summary.target.key = Some(dead_letter.key.to_string());
        if let DeadReason::Rejected(reject) = &dead_letter.reason {
            summary.code = Some(reject.code());
        }
        summary
    }

    fn new(kind: QueueKind, queue: &str, status: &str, message: &InboxMessage) -> Self {
        let id = message.id().clone();
        Self {
            target: Target { kind: kind.into(), queue: queue.to_owned(), id, key: None },
            status: status.to_owned(),
            subject: message.subject().map(str::to_owned),
            ordering_key: message.ordering_key().map(str::to_owned),
            fairness_key: message.fairness_key().map(str::to_owned),
            priority: Some(message.priority()).filter(|&priority| priority != Priority::Normal),
            payload_bytes: message.payload().len(),
            sent_at: JsonTimestamp(message.sent_at),
            deliver_at: message.deliver_at().map(JsonTimestamp),
            expires_at: message.expires_at().map(JsonTimestamp),
            due_at: None,
            first_failed_at: None,
            died_at: None,
            attempts: 0,
            reason: None,
            code: None,
            last_error: None,
            wait_cause: None,
        }
    }
}

impl Content {
    pub fn from_envelope(envelope: &Envelope, secrets: SecretPolicy) -> Self {
        let headers = envelope.headers().map(|(name, value)| {
            let value = if secrets.redacts_header(name) { REDACTED.as_bytes() } else { value };
            (name.to_owned(), HexBytes(value.into()))
        });
        Self { headers: headers.collect(), payload: HexBytes(envelope.payload().to_vec()) }
    }
}

/// Returns about how many bytes `envelope` adds to a request or a reply.
pub fn estimate_size(envelope: &Envelope) -> usize {
    let headers: usize = envelope.headers().map(|(name, value)| name.len() + value.len()).sum();
    headers + envelope.payload().len()
}
