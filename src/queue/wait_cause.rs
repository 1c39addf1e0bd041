//! Why a pending message, or a whole queue, is not moving.

use std::fmt;
use std::time::Duration;

use crate::message::{MessageId, Timestamp};

/// Why a pending message is still pending, or why a queue starts no work.
///
/// Its `Display` form is a phrase without the [`until`](Self::until) time.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum WaitCause {
    /// A handler, a pull consumer or a transport has the message.
    InProgress,
    /// Nothing blocks the message. It waits for its turn.
    Queued,
    /// Its `deliver_at` is in the future.
    Scheduled {
        /// Its `deliver_at`.
        until: Timestamp,
    },
    /// It waits to be received by id.
    Deferred,
    /// An attempt has failed. [`Transaction::retry_now`](crate::Transaction::retry_now) ends the wait.
    Backoff {
        /// The time of the next attempt.
        until: Timestamp,
    },
    /// It has ended, and its `on_retired` or `on_dead_letter` hook has not succeeded yet.
    Hook {
        /// The time of the next call.
        until: Timestamp,
    },
    /// An earlier message with its ordering key is pending.
    OrderingKey {
        /// The first message of that key. `None` if that is retrying, and is not among the queue's
        /// first 50,000 retries.
        behind: Option<MessageId>,
    },
    /// The queue is paused.
    Paused,
    /// The engine is passive, closed or stopped.
    NotRunning,
    /// This engine has no handler or pull consumer for the inbox.
    NoHandler,
    /// This engine has no transport for the destination.
    NoTransport,
    /// The topic has no subscriber.
    NoSubscriber,
    /// The inbox is pulled, and no consumer has received the message yet.
    AwaitingPull,
    /// The destination's circuit is open. [`Engine::reset_breaker`](crate::Engine::reset_breaker) closes it.
    BreakerOpen {
        /// The time of the next probe.
        until: Timestamp,
    },
    /// The receiver has asked for a delay, as with `Retry-After`.
    ReceiverDelay {
        /// The end of that delay.
        until: Timestamp,
    },
    /// The inbox's `rate_limit` allows no message now.
    RateLimit {
        /// The time of the next token.
        until: Timestamp,
    },
    /// The queue is at its `max_concurrent_calls` or `max_in_flight`.
    ConcurrencyLimit {
        /// The number of calls in progress.
        active: usize,
    },
    /// The message's fairness key is at `max_concurrent_calls_per_key`.
    KeyConcurrencyLimit,
    /// The engine is at its limit of attempts in flight, or of threads.
    EngineLimit,
    /// Too many callbacks have outlived their timeout.
    StuckCalls,
    /// A local send waits for its inbox, which is at its `capacity`.
    InboxFull,
    /// Messages run one at a time, to find one that crashes the process.
    CrashIsolation,
    /// The replica is behind by a second or more, or this engine has lost its lease. Sends wait for it,
    /// and so do handlers in the synchronous mode, with `Durability::Replicated`, or beyond `max_lag`.
    ReplicationLag {
        /// The age of the oldest commit that is not replicated.
        lag: Duration,
    },
    /// The engine has met an error, such as a full disk, or `on_error` is behind.
    EngineBackoff {
        /// When it tries again.
        until: Timestamp,
    },
}

impl WaitCause {
    /// Every [`name`](Self::name).
    pub const NAMES: &[&str] = &[
        "in_progress",
        "queued",
        "scheduled",
        "deferred",
        "backoff",
        "hook",
        "ordering_key",
        "paused",
        "not_running",
        "no_handler",
        "no_transport",
        "no_subscriber",
        "awaiting_pull",
        "breaker_open",
        "receiver_delay",
        "rate_limit",
        "concurrency_limit",
        "key_concurrency_limit",
        "engine_limit",
        "stuck_calls",
        "inbox_full",
        "crash_isolation",
        "replication_lag",
        "engine_backoff",
    ];

    /// Returns the cause as one lower-case word, such as `breaker_open`.
    pub fn name(&self) -> &'static str {
        match self {
            Self::InProgress => "in_progress",
            Self::Queued => "queued",
            Self::Scheduled { .. } => "scheduled",
            Self::Deferred => "deferred",
            Self::Backoff { .. } => "backoff",
            Self::Hook { .. } => "hook",
            Self::OrderingKey { .. } => "ordering_key",
            Self::Paused => "paused",
            Self::NotRunning => "not_running",
            Self::NoHandler => "no_handler",
            Self::NoTransport => "no_transport",
            Self::NoSubscriber => "no_subscriber",
            Self::AwaitingPull => "awaiting_pull",
            Self::BreakerOpen { .. } => "breaker_open",
            Self::ReceiverDelay { .. } => "receiver_delay",
            Self::RateLimit { .. } => "rate_limit",
            Self::ConcurrencyLimit { .. } => "concurrency_limit",
            Self::KeyConcurrencyLimit => "key_concurrency_limit",
            Self::EngineLimit => "engine_limit",
            Self::StuckCalls => "stuck_calls",
            Self::InboxFull => "inbox_full",
            Self::CrashIsolation => "crash_isolation",
            Self::ReplicationLag { .. } => "replication_lag",
            Self::EngineBackoff { .. } => "engine_backoff",
        }
    }

    /// Returns the time at which the wait ends, if that is known.
    pub fn until(&self) -> Option<Timestamp> {
        match *self {
            Self::Scheduled { until }
            | Self::Backoff { until }
            | Self::Hook { until }
            | Self::BreakerOpen { until }
            | Self::ReceiverDelay { until }
            | Self::RateLimit { until }
            | Self::EngineBackoff { until } => Some(until),
            _ => None,
        }
    }

    /// Returns `true` if the wait is not part of normal processing, so an operator may have to act.
    pub fn needs_attention(&self) -> bool {
        !matches!(
            self,
            Self::InProgress
                | Self::Queued
                | Self::Scheduled { .. }
                | Self::Deferred
                | Self::OrderingKey { .. }
                | Self::NotRunning
                | Self::AwaitingPull
                | Self::RateLimit { .. }
                | Self::ConcurrencyLimit { .. }
                | Self::KeyConcurrencyLimit
        )
    }
}

impl fmt::Display for WaitCause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::InProgress => "in progress",
            Self::Queued => "waiting for its turn",
            Self::Scheduled { .. } => "scheduled",
            Self::Deferred => "deferred",
            Self::Backoff { .. } => "backoff",
            Self::Hook { .. } => "waiting for its hook",
            Self::OrderingKey { behind: Some(id) } => return write!(f, "behind {id}"),
            Self::OrderingKey { behind: None } => "behind a retry with its ordering key",
            Self::Paused => "paused",
            Self::NotRunning => "service not running",
            Self::NoHandler => "no handler",
            Self::NoTransport => "no transport",
            Self::NoSubscriber => "no subscriber",
            Self::AwaitingPull => "waiting for a pull consumer",
            Self::BreakerOpen { .. } => "breaker open",
            Self::ReceiverDelay { .. } => "delayed by the receiver",
            Self::RateLimit { .. } => "rate limit",
            Self::ConcurrencyLimit { active } => return write!(f, "concurrency limit of {active}"),
            Self::KeyConcurrencyLimit => "concurrency limit of its fairness key",
            Self::EngineLimit => "engine-wide concurrency limit",
            Self::StuckCalls => "stuck calls",
            Self::InboxFull => "inbox full",
            Self::CrashIsolation => "crash isolation",
            Self::ReplicationLag { lag } => {
                return write!(f, "replication lag of {}s", lag.as_secs());
            }
            Self::EngineBackoff { .. } => "backoff after an engine error",
        })
    }
}
