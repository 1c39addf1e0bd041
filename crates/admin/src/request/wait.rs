//! Why a message or a queue is waiting, and what an operator can do about it.

use onceward::{MessageId, WaitCause};
use serde::{Deserialize, Serialize};

use super::json_types::JsonTimestamp;

/// A [`WaitCause`], in a form that an older client can still display.
#[derive(Clone, Serialize, Deserialize)]
pub struct Wait {
    /// One of [`WaitCause::NAMES`].
    pub name: String,
    pub text: String,
    pub until: Option<JsonTimestamp>,
    /// The message that blocks its ordering key.
    pub behind: Option<MessageId>,
    pub needs_attention: bool,
}

impl From<WaitCause> for Wait {
    fn from(cause: WaitCause) -> Self {
        Self {
            name: cause.name().to_owned(),
            text: cause.to_string(),
            until: cause.until().map(JsonTimestamp),
            needs_attention: cause.needs_attention(),
            behind: if let WaitCause::OrderingKey { behind } = cause { behind } else { None },
        }
    }
}

#[cfg(feature = "client")]
impl Wait {
    /// Such as `breaker open, next probe in 4s`.
    pub fn describe(&self, now: onceward::Timestamp) -> String {
        let Some(until) = self.until else { return self.text.clone() };
        let event = match &*self.name {
            "breaker_open" => "next probe",
            "scheduled" => "due",
            _ => "next attempt",
        };
        format!("{}, {event} {}", self.text, crate::text::format_relative_time(until, now))
    }

    /// Returns what would end the wait, unless it ends by itself in normal processing.
    pub fn get_advice(&self) -> Option<&'static str> {
        Some(match &*self.name {
            "backoff" => {
                "Fix the cause of the last error, then retry it now or wait for the next attempt."
            }
            "hook" => {
                "Fix the on_retired or on_dead_letter hook and retry it now, or cancel the message."
            }
            "ordering_key" => {
                "It runs after the first message with its ordering key. Retry or cancel that one."
            }
            "deferred" => "The application must receive it by id, or recall it.",
            "paused" => "Resume the queue.",
            "not_running" => "Start the service.",
            "no_handler" => "Add this inbox, with a handler or a pull consumer, to the service.",
            "no_transport" => "Add this destination, with a transport, to the service.",
            "no_subscriber" => "Subscribe to the topic before the publish times out.",
            "awaiting_pull" => "Check that the service is receiving from this inbox.",
            "breaker_open" => {
                "The receiver keeps failing. Once it works again, reset the breaker or wait for the probe."
            }
            "receiver_delay" => "Wait, or reset the breaker to ignore the receiver's request.",
            "rate_limit" => "If the backlog keeps growing, raise rate_limit.",
            "concurrency_limit" => {
                "If the backlog keeps growing, raise max_concurrent_calls or max_in_flight."
            }
            "key_concurrency_limit" => {
                "If the backlog keeps growing, raise max_concurrent_calls_per_key."
            }
            "engine_limit" => {
                "Look for other queues whose calls hang, or raise the builder's max_in_flight."
            }
            "stuck_calls" => {
                "Callbacks have not returned. Fix what blocks them, or restart the service."
            }
            "inbox_full" => "Drain the inbox, or raise its capacity.",
            "crash_isolation" => {
                "A message has crashed the process. Work resumes once it has been found."
            }
            "replication_lag" => "Check that the service can reach its replica's bucket.",
            "engine_backoff" => "Check the service's log, and the free disk space.",
            _ => return None,
        })
    }
}
