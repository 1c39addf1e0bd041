//! Delivery results, and the errors that application code returns.

use std::fmt;

use super::limits;
use crate::error::{BoxError, Error, catch_panic};
use crate::util::encoding::{Decoder, Encoder};

/// The result of a delivery to an inbox: its acknowledgement. It is returned only once the state
/// that it depends on is durable.
///
/// These six variants are the complete protocol, so a match needs no wildcard arm.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Answer {
    /// The message is new, and the inbox has stored it.
    Accepted,
    /// This id was already accepted. The first content is kept.
    Duplicate,
    /// `sent_at` is so old that the deduplication record may have expired. The message was not
    /// accepted now, and whether it was accepted earlier is unknown. A send with this answer is
    /// dead-lettered as [`TooOld`](crate::DeadReason::TooOld).
    Expired,
    /// The inbox is full. Deliver it again later.
    Backpressured,
    /// The inbox does not exist, or has neither handlers nor pull consumers. Deliver the message
    /// again later. A message that only matches none of an inbox's handlers is accepted, and
    /// retried there.
    HandlerNotFound,
    /// A sink has permanently rejected this id. A send with this answer retires as
    /// [`Rejected`](crate::Outcome::Rejected).
    DeadLettered(Reject),
}

impl Answer {
    /// Returns the answer as one lower-case word, such as `accepted` or `handler_not_found`.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Accepted => "accepted",
            Self::Duplicate => "duplicate",
            Self::Expired => "expired",
            Self::Backpressured => "backpressured",
            Self::HandlerNotFound => "handler_not_found",
            Self::DeadLettered(_) => "dead_lettered",
        }
    }
}

impl fmt::Display for Answer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// A permanent rejection. If a handler returns it as its error, the message is dead-lettered
/// without a retry.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{reason}")]
pub struct Reject {
    reason: String,
    code: u32,
}

impl Reject {
    /// Creates a rejection with code 0.
    pub fn new(reason: impl Into<String>) -> Self {
        Self { reason: limits::truncate_reason(reason.into()), code: 0 }
    }

    /// Sets an application-defined error code.
    #[must_use]
    pub fn with_code(self, code: u32) -> Self {
        Self { code, ..self }
    }

    /// Returns the human-readable reason.
    pub fn reason(&self) -> &str {
        &self.reason
    }

    /// Returns the application-defined error code.
    pub fn code(&self) -> u32 {
        self.code
    }

    pub(crate) fn encode(&self, out: &mut Vec<u8>) {
        out.put_varint(self.code.into());
        out.put_field(self.reason.as_bytes());
    }

    pub(crate) fn decode(decoder: &mut Decoder<'_>) -> Option<Self> {
        Some(Self { code: decoder.number()?, reason: decoder.text()?.to_owned() })
    }
}

/// The error of a handler, sink, source or hook. `?` converts any error or string to it.
///
/// A [`Reject`] is permanent. Any other error is retried.
pub struct Failure(BoxError);

impl<E: Into<BoxError>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self(error.into())
    }
}

impl Failure {
    /// Returns the wrapped error.
    pub fn into_inner(self) -> BoxError {
        self.0
    }

    /// Calls application code, and converts a panic to a failure.
    pub(crate) fn catch<T>(call: impl FnOnce() -> Result<T, Self>) -> Result<T, Self> {
        catch_panic(call).unwrap_or_else(|panic| Err(format!("panicked: {panic}").into()))
    }

    pub(crate) fn as_reject(&self) -> Option<&Reject> {
        self.0.downcast_ref()
    }

    pub(crate) fn as_engine_error(&self) -> Option<&Error> {
        self.0.downcast_ref()
    }

    /// Returns the message to store. Formatting also runs application code, which may panic.
    pub(crate) fn format_message(&self) -> String {
        limits::truncate_reason(catch_panic(|| self.to_string()).unwrap_or_else(|panic| panic))
    }
}

/// Writes the error, followed by its chain of sources.
impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.0)?;
        for source in std::iter::successors(self.0.source(), |error| error.source()) {
            write!(f, ": {source}")?;
        }
        Ok(())
    }
}

impl fmt::Debug for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.0, f)
    }
}
