//! Why an operation failed, in a form that is sent over the socket and maps to an exit code.

use std::fmt::Display;

use serde::{Deserialize, Serialize};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The class of a failure. Each discriminant is a released exit code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ErrorKind {
    Failed = 1,
    Invalid = 2,
    NotFound = 3,
    Unavailable = 4,
    Damaged = 5,
    Refused = 6,
    Unconfirmed = 7,
    OutcomeUnknown = 8,
}

#[derive(Debug, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub kind: ErrorKind,
    pub message: String,
}

impl ErrorKind {
    pub fn with_message(self, message: impl Display) -> Error {
        Error { kind: self, message: message.to_string() }
    }

    /// For `map_err`: prepends `context` to the cause.
    pub fn with_context<E: Display>(self, context: impl Display) -> impl FnOnce(E) -> Error {
        move |cause| self.with_message(format_args!("{context}: {cause}"))
    }
}

impl From<onceward::Error> for Error {
    fn from(error: onceward::Error) -> Self {
        use onceward::Error::*;
        let kind = match error {
            TooLarge { .. } | Empty(_) | InvalidId(_) | SentInFuture { .. } => ErrorKind::Invalid,
            NoStore(_) | NotFound { .. } => ErrorKind::NotFound,
            InUse(_) | ReplicationRequired(_) | SnapshotInUse(_) | Closed | Busy | TimedOut => {
                ErrorKind::Unavailable
            }
            Corrupt { .. } | Malformed(_) => ErrorKind::Damaged,
            Backpressured(_) | IdInUse { .. } | Callback { .. } => ErrorKind::Refused,
            OutcomeUnknown(_) => ErrorKind::OutcomeUnknown,
            _ => ErrorKind::Failed,
        };
        kind.with_message(error)
    }
}
