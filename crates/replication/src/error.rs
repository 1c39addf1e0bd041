//! The errors of a replica. Calls return them inside [`onceward::Error::Replication`].

use std::path::PathBuf;
use std::sync::Arc;

/// Why a replica cannot be read or written. Use [`Error::find`] to match on one.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The URL or one of its options is not valid. The text has no credential.
    #[error("invalid replica location: {0}")]
    InvalidLocation(String),

    /// A request failed. A primary and a standby retry it.
    #[error("cannot {action} {key:?}: {message}")]
    Request {
        /// The kind of request.
        action: &'static str,
        /// The object or the prefix.
        key: String,
        /// The cause, without the body of the server's response.
        message: String,
    },

    /// The server overwrote an object that it was told only to create, so it cannot fence a primary.
    #[error("the server of {0:?} ignores conditional writes, so it cannot hold a replica")]
    ConditionalWritesIgnored(String),

    /// There is no replica at this location, although the directory or the call requires one.
    #[error("there is no replica at {0:?}")]
    NoReplica(String),

    /// The history needs an object that does not exist.
    #[error("the replica is incomplete: {0} is missing")]
    MissingObject(String),

    /// An object is truncated, fails its checksum, or contradicts another.
    #[error("the replica's object {key:?} is corrupt: {problem}")]
    CorruptObject {
        /// The object.
        key: String,
        /// A description of the problem.
        problem: String,
    },

    /// An object was not written for this replica.
    #[error("the object {0:?} does not belong to this replica")]
    ForeignObject(String),

    /// A later release wrote this object.
    #[error(
        "the object {key:?} has format version {version}, which is newer than this release can read"
    )]
    NewerFormat {
        /// The object.
        key: String,
        /// Its format version.
        version: u32,
    },

    /// The directory has commits that did not come from this replica. Neither was changed.
    #[error(
        "{dir:?} holds another store than the replica at {location:?}: use an empty directory or a new location"
    )]
    ForeignDirectory {
        /// The directory.
        dir: PathBuf,
        /// The replica.
        location: String,
    },

    /// A restore needs a directory that has no store.
    #[error("cannot restore into {0:?}, which already holds a store")]
    DirectoryNotEmpty(PathBuf),

    /// A restore into this directory failed. Run it again, or delete the directory.
    #[error("{0:?} holds a restore that was not finished")]
    UnfinishedRestore(PathBuf),

    /// Another primary is renewing its lease. Stop it first, or open as a
    /// [`standby`](crate::Replication::standby).
    #[error("the primary of epoch {epoch} is running")]
    PrimaryRunning {
        /// Its epoch.
        epoch: u64,
    },

    /// The restore point is outside the retained history. The text gives the bound.
    #[error("cannot restore to that point: {0}")]
    PointUnavailable(String),

    /// The flag of [`cancel_on`](crate::Replication::cancel_on) was set.
    #[error("cancelled")]
    Cancelled,
}

impl Error {
    /// Returns the replica's error that caused `error`, if there is one.
    pub fn find(error: &onceward::Error) -> Option<&Self> {
        match error {
            onceward::Error::Replication(error) => error.downcast_ref(),
            onceward::Error::NotCommitted(cause)
            | onceward::Error::OutcomeUnknown(cause)
            | onceward::Error::ReplicationUnavailable { cause, .. } => Self::find(cause),
            _ => None,
        }
    }
}

impl From<Error> for onceward::Error {
    fn from(error: Error) -> Self {
        Self::Replication(Arc::new(error))
    }
}
