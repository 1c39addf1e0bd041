//! Replaying, discarding, cancelling, retrying, pausing, and resetting a breaker.

use onceward::{Engine, Replay, Status, Transaction};
use serde::{Deserialize, Serialize};

use super::item_result::{ItemResult, commit_items};
use super::json_types::JsonQueueKind;
use super::message::Target;
use super::{Operation, Session};
use crate::error::Result;

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    Replay,
    ReplayAsNew,
    Discard,
    Cancel,
    Retry,
}

/// Applies `action` to an explicit list, so that only the confirmed messages change.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Change {
    pub action: Action,
    pub targets: Vec<Target>,
}

impl Operation for Change {
    type Reply = Vec<ItemResult>;

    fn run(self, engine: &Engine, _: &mut Session) -> Result<Self::Reply> {
        commit_items(engine, &self.targets, |tx, target| self.action.stage_change(tx, target))
    }
}

impl Action {
    fn stage_change(self, tx: &mut Transaction, target: &Target) -> onceward::Result<ItemResult> {
        let Target { kind, queue, id, key } = target;
        let key = || key.as_deref().unwrap_or_default().parse();
        let (was_found, result) = match (self, kind) {
            (Self::Replay, _) => (tx.replay(&key()?, Replay::AsSent)?, "replayed"),
            (Self::ReplayAsNew, _) => (tx.replay(&key()?, Replay::AsNew)?, "replayed"),
            (Self::Discard, _) => (tx.discard(&key()?)?, "discarded"),
            (Self::Retry, _) => return stage_retry(tx, target),
            (Self::Cancel, JsonQueueKind::Inbox) => (tx.cancel(queue, id)?, "cancelled"),
            (Self::Cancel, JsonQueueKind::Outbox) => (tx.withdraw(queue, id)?, "cancelled"),
            (Self::Cancel, JsonQueueKind::Topic) => {
                return Ok(ItemResult::refused(
                    "a buffered publish cannot be cancelled; it stays until it times out or has a subscriber",
                ));
            }
        };
        Ok(if was_found { ItemResult::succeeded(result) } else { refuse_missing(target) })
    }
}

fn refuse_missing(Target { id, queue, .. }: &Target) -> ItemResult {
    ItemResult::refused(format!("message {id:?} no longer exists in {queue:?}"))
}

fn stage_retry(tx: &mut Transaction, target: &Target) -> onceward::Result<ItemResult> {
    let (kind, queue, id) = (target.kind.into(), &*target.queue, &target.id);
    Ok(match tx.find_pending(kind, queue, id)?.map(|pending| pending.status) {
        None => refuse_missing(target),
        Some(Status::Retrying | Status::Retiring) => {
            ItemResult::succeeded(if tx.retry_now(kind, queue, id)? {
                "retried"
            } else {
                "already_due"
            })
        }
        Some(status) => {
            let cause = tx.diagnose(kind, queue)?.find_wait_cause(id)?;
            let cause = cause.map_or_default(|cause| format!(" ({cause})"));
            ItemResult::refused(format!(
                "it is {}{cause}, and has no retry to wait for",
                status.name()
            ))
        }
    })
}

/// Closes a destination's circuit.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ResetBreaker {
    pub name: String,
}

impl Operation for ResetBreaker {
    type Reply = ();

    fn run(self, engine: &Engine, _: &mut Session) -> Result<()> {
        Ok(engine.reset_breaker(&self.name)?)
    }
}

/// Pauses or resumes an inbox or a destination.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SetPaused {
    pub name: String,
    pub is_paused: bool,
}

impl Operation for SetPaused {
    type Reply = ();

    fn run(self, engine: &Engine, _: &mut Session) -> Result<()> {
        Ok(if self.is_paused { engine.pause(&self.name) } else { engine.resume(&self.name) }?)
    }
}

#[derive(Serialize, Deserialize)]
pub struct ResumeAll;

impl Operation for ResumeAll {
    type Reply = ();

    fn run(self, engine: &Engine, _: &mut Session) -> Result<()> {
        Ok(engine.resume_all()?)
    }
}

#[cfg(feature = "client")]
impl Action {
    /// Describes this action on `message_count` messages, for a confirmation prompt.
    pub fn describe_change(self, message_count: usize) -> String {
        let dead_letters = crate::text::pluralize_count(message_count, "dead letter");
        let messages = crate::text::pluralize_count(message_count, "pending message");
        match self {
            Self::Replay => format!("replay {dead_letters}"),
            Self::ReplayAsNew => {
                format!("replay {dead_letters} as new, so that a send may run twice")
            }
            Self::Discard => format!("discard {dead_letters} permanently"),
            Self::Cancel => format!("cancel {messages} permanently"),
            Self::Retry => format!("retry {messages} now"),
        }
    }
}
