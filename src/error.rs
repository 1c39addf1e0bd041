//! The error type. Each variant's documentation says how the caller should respond.

use std::any::Any;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::message::{KeyError, MessageId, Timestamp};

/// The result of a call to the engine.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// An error from application code.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

pub(crate) const CANNOT_DECODE: &str = "cannot decode a value";

/// The reason that a call failed. Each message includes its cause.
///
/// Only after [`OutcomeUnknown`](Self::OutcomeUnknown) may the transaction have committed. After
/// any other error, none of its changes is stored.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The commit could not be made durable, and none of it was written. Retry if
    /// [`Engine::health`](crate::Engine::health) returns `Ok`; otherwise reopen the store first.
    #[error("not committed: {0}")]
    NotCommitted(Arc<Error>),

    /// The journal failed while writing this commit, or it was not replicated in time. Reopen the
    /// store if [`Engine::health`](crate::Engine::health) fails. The commit is either fully present
    /// or absent, and delivering a message again is always safe.
    #[error("outcome unknown: {0}")]
    OutcomeUnknown(Arc<Error>),

    /// A non-blocking call would have blocked. Retry after a short delay.
    #[error("the engine is busy")]
    Busy,

    /// The engine is closed, or the inbox has been stopped.
    #[error("the engine is closed, or the inbox stopped")]
    Closed,

    /// The timeout elapsed. The operation itself continues.
    #[error("timed out")]
    TimedOut,

    /// An operating system call failed.
    #[error("cannot {action} {path:?}: {cause}")]
    Io {
        /// The operation that failed.
        action: &'static str,
        /// The file or directory.
        path: PathBuf,
        /// The operating system's error.
        cause: Arc<io::Error>,
    },

    /// Synced data is corrupt or missing. Restore a backup, or salvage the store.
    #[error("{path:?} is corrupt at byte {offset}: {problem}")]
    Corrupt {
        /// The file.
        path: PathBuf,
        /// The byte offset in the file, or 0 if the problem concerns the whole file.
        offset: u64,
        /// A description of the problem.
        problem: String,
    },

    /// A row passed its checksum, but cannot be decoded or contradicts another row. The text names
    /// the row and what was expected. Treat it as corruption.
    #[error("the store holds malformed data: {0}")]
    Malformed(String),

    /// A later release wrote this store. Open it with that release. No file was changed.
    #[error("{path:?} has format version {version}, which is newer than this release can read")]
    NewerFormat {
        /// The file.
        path: PathBuf,
        /// Its format version.
        version: u32,
    },

    /// Another engine has the store open. Close that one first.
    #[error("the store in {0:?} is in use")]
    InUse(PathBuf),

    /// The store is on a read-only mount, or this user may not write to its directory or files.
    /// [`Builder::open_passive`](crate::Builder::open_passive) can read it.
    #[error("the store in {0:?} is read-only: its mount or its permissions do not allow writes")]
    ReadOnly(PathBuf),

    /// [`compact`](crate::Engine::compact) has waited this long for a snapshot or a transaction
    /// that can still read deleted data. End it, and compact again.
    #[error("a snapshot or a transaction can still read deleted data, after a timeout of {0:?}")]
    SnapshotInUse(std::time::Duration),

    /// There is no store at this path, and the call does not create one.
    #[error("there is no store in {0:?}")]
    NoStore(PathBuf),

    /// An option is out of range, or conflicts with another. The text names the options.
    #[error("invalid options: {0}")]
    InvalidOptions(String),

    /// A schedule's cron expression, time zone or interval is not valid. The text names it.
    #[error("invalid schedule: {0}")]
    InvalidSchedule(String),

    /// A value exceeds one of the [`limits`](crate::limits). Reduce its size.
    #[error("the {field} is {size} bytes, and the limit is {limit}")]
    TooLarge {
        /// The name of the value.
        field: &'static str,
        /// Its size in bytes.
        size: usize,
        /// The maximum size in bytes.
        limit: usize,
    },

    /// A required name is empty.
    #[error("the {0} is empty")]
    Empty(&'static str),

    /// An id is not a valid key.
    #[error("invalid id: {0}")]
    InvalidId(#[from] KeyError),

    /// `sent_at` is more than one deduplication window in the future. Check both clocks, and
    /// deliver the message again later.
    #[error("sent_at {sent_at} is more than the deduplication window ahead of the clock, {now}")]
    SentInFuture {
        /// The message's `sent_at`.
        sent_at: Timestamp,
        /// The engine's wall-clock time.
        now: Timestamp,
    },

    /// There is no inbox or destination of the required kind with this name. Add it first.
    #[error("there is no {kind} named {name:?}")]
    NotFound {
        /// The kind of item that was looked up.
        kind: &'static str,
        /// The name.
        name: String,
    },

    /// The outbox of this receiver, or the buffer of this topic, is full. Retry later.
    #[error("the backlog of {0:?} is full")]
    Backpressured(String),

    /// This id is already pending with different content. Use another id, or withdraw the pending
    /// message.
    #[error("{id:?} is already pending for {receiver:?}, with other content")]
    IdInUse {
        /// The inbox or destination.
        receiver: String,
        /// The id.
        id: MessageId,
    },

    /// This id was cancelled in a local inbox, which keeps its deduplication record for one window,
    /// so the send would never be handled. Use another id, or a timer, which
    /// [`set_timer`](crate::Transaction::set_timer) can set again.
    #[error("{id:?} was cancelled in the inbox {inbox:?}, and cannot be sent there again")]
    IdCancelled {
        /// The inbox.
        inbox: String,
        /// The id.
        id: MessageId,
    },

    /// The send has left the outbox, and is pending in a local inbox. Remove it with
    /// [`cancel`](crate::Transaction::cancel).
    #[error("{id:?} is already pending in the inbox {inbox:?}: use `cancel` to remove it")]
    AlreadyAccepted {
        /// The inbox.
        inbox: String,
        /// The id.
        id: MessageId,
    },

    /// The lease has ended, or its message was removed. Discard the work in progress.
    #[error("the lease has ended")]
    LeaseEnded,

    /// A commit nested in a transaction's closure changed data that the closure had read, so the
    /// outer transaction would be retried forever. Make the change through the outer transaction.
    #[error("a transaction conflicts with the one that it runs inside")]
    SelfConflict,

    /// A value could not be encoded.
    #[error("cannot encode a value for {name:?}: {cause}")]
    Encode {
        /// The table or the subject.
        name: String,
        /// The codec's error.
        cause: Arc<dyn std::error::Error + Send + Sync>,
    },

    /// Stored bytes cannot be decoded as the requested type.
    #[error("{CANNOT_DECODE} of {name:?}: {cause}")]
    Decode {
        /// The table or the subject.
        name: String,
        /// The codec's error. It may quote the bytes.
        cause: Arc<dyn std::error::Error + Send + Sync>,
    },

    /// A table is used with another key type than its rows have. Use the stored type, or copy the
    /// rows to a new table.
    #[error("table {table:?} has key type {stored}, but is used with key type {requested}")]
    KeyTypeMismatch {
        /// The name of the table.
        table: String,
        /// The key type of its rows.
        stored: String,
        /// The key type of the call.
        requested: String,
    },

    /// A put would give two rows the same key in a unique index. It has staged nothing.
    #[error(
        "unique index {index:?} of table {table:?} already has key {key}, in row {existing_row}"
    )]
    UniqueViolation {
        /// The name of the table.
        table: Box<str>,
        /// The name of the index.
        index: Box<str>,
        /// The index key, formatted as a Rust literal.
        key: Box<str>,
        /// The primary key of the row that has that index key, formatted as a Rust literal.
        existing_row: Box<str>,
    },

    /// The index's backfill had not finished when the view was taken, or a migration is running.
    /// Retry after [`Engine::wait_for_index`](crate::Engine::wait_for_index).
    #[error("index {index:?} of table {table:?} is not ready: its backfill has not finished")]
    IndexNotReady {
        /// The name of the table.
        table: String,
        /// The name of the index.
        index: String,
    },

    /// The index's backfill has reached a row that it cannot index. It continues once that row, or
    /// its duplicate, is changed or removed.
    #[error("the backfill of index {index:?} of table {table:?} is blocked at row {row}: {cause}")]
    IndexBlocked {
        /// The name of the table.
        table: Box<str>,
        /// The name of the index.
        index: Box<str>,
        /// The row's primary key, formatted as a Rust literal.
        row: Box<str>,
        /// Why the row cannot be indexed.
        cause: Arc<Error>,
    },

    /// A query uses an index that was not passed to [`Builder::index`](crate::Builder::index), or a
    /// passive engine writes to a table without declaring its indexes as they are stored.
    #[error(
        "index {index:?} of table {table:?} is not declared in this engine, or has another definition"
    )]
    IndexNotDeclared {
        /// The name of the table.
        table: String,
        /// The name of the index.
        index: String,
    },

    /// A [`Cursor`](crate::Cursor) cannot be parsed, or belongs to another index. Start again from
    /// the first page.
    #[error("invalid cursor: {0}")]
    InvalidCursor(String),

    /// A migration failed. The next `open` runs it again, from its last commit.
    #[error("migration {name:?} failed: {cause}")]
    MigrationFailed {
        /// The name of the migration.
        name: String,
        /// Its error or panic message.
        cause: Arc<dyn std::error::Error + Send + Sync>,
    },

    /// The store has run a migration that the builder does not declare. Open it with a build that
    /// declares it, or with [`Builder::open_passive`](crate::Builder::open_passive).
    #[error("the store has run migration {0:?}, which is not declared")]
    UnknownMigration(String),

    /// A migration has changed part of a table. Open the store with the build that started it.
    #[error("migration {0:?} was interrupted, and must be finished by the build that started it")]
    MigrationUnfinished(String),

    /// Another primary has taken over the replica, and the engine has stopped. Open the store again
    /// to follow that primary, which discards the commits that were not replicated.
    #[error("another primary has taken over the replica, which ended this engine's epoch {epoch}")]
    Fenced {
        /// The epoch of this engine.
        epoch: u64,
    },

    /// A commit has waited for replication for longer than the timeout. The engine keeps trying, so
    /// retry later.
    #[error("replication is {lag:.1?} behind: {cause}")]
    ReplicationUnavailable {
        /// The age of the oldest commit that is not replicated.
        lag: std::time::Duration,
        /// Why the last write failed.
        cause: Arc<Error>,
    },

    /// The store is replicated, so only its replica can tell whether this directory is current. Open
    /// it with [`Builder::replication`](crate::Builder::replication). A passive engine can read it.
    #[error(
        "the store in {0:?} is replicated, so only an engine that replicates it may change it: go through its running service"
    )]
    ReplicationRequired(PathBuf),

    /// The [`Replicator`](crate::replica::Replicator) failed. This is its own error.
    #[error("{0}")]
    Replication(Arc<dyn std::error::Error + Send + Sync>),

    /// A sink or a hook failed or panicked. The call can be retried.
    #[error("{callback} failed: {error}")]
    Callback {
        /// The kind of callback.
        callback: &'static str,
        /// Its error or panic message.
        error: String,
    },

    /// The engine itself panicked, and has stopped. Reopen the store, and report the bug.
    #[error("the engine panicked: {0}")]
    Panicked(String),
}

impl Error {
    /// Returns a `map_err` adapter that adds `action` and `path` to an I/O error.
    pub(crate) fn io(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Io { action, path: path.to_owned(), cause: Arc::new(cause) }
    }

    pub(crate) fn corrupt(path: &Path, offset: u64, problem: impl Into<String>) -> Self {
        Self::Corrupt { path: path.to_owned(), offset, problem: problem.into() }
    }

    /// Reports that the row at `key` does not decode as `expected`. The value may be secret, so
    /// the message has only its length.
    #[cold]
    pub(crate) fn malformed_row(key: &[u8], value_len: usize, expected: &str) -> Self {
        let key = key.escape_ascii();
        Self::Malformed(format!("row \"{key}\" with a {value_len}-byte value: expected {expected}"))
    }

    pub(crate) fn not_found(kind: &'static str, name: &str) -> Self {
        Self::NotFound { kind, name: name.to_owned() }
    }

    pub(crate) fn decode(name: &str, cause: impl Into<BoxError>) -> Self {
        Self::Decode { name: name.to_owned(), cause: cause.into().into() }
    }

    pub(crate) fn callback(callback: &'static str, error: impl Into<String>) -> Self {
        Self::Callback { callback, error: error.into() }
    }

    /// Wraps this error as the cause of a [`NotCommitted`](Self::NotCommitted).
    pub(crate) fn not_committed(self) -> Self {
        Self::NotCommitted(Arc::new(self.into_cause()))
    }

    /// Removes the outcome of a commit from this error.
    pub(crate) fn into_cause(self) -> Self {
        match self {
            Self::NotCommitted(cause) | Self::OutcomeUnknown(cause) => Arc::unwrap_or_clone(cause),
            cause => cause,
        }
    }

    /// Returns `false` if the engine or a lease is the cause, so that other work would fail too.
    pub(crate) fn is_caused_by_work(&self) -> bool {
        !matches!(
            self,
            Self::LeaseEnded | Self::Closed | Self::NotCommitted(_) | Self::OutcomeUnknown(_)
        )
    }

    /// An `or_else` adapter for work that is retried later.
    pub(crate) fn ignore_disk_full(self) -> Result<()> {
        if self.is_disk_full() { Ok(()) } else { Err(self) }
    }

    /// Returns `true` if the cause can pass, and the store is intact.
    pub(crate) fn is_transient(&self) -> bool {
        self.is_disk_full() || matches!(self, Self::ReplicationUnavailable { .. })
    }

    pub(crate) fn is_disk_full(&self) -> bool {
        matches!(self, Self::Io { cause, .. }
            if matches!(cause.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded))
    }
}

/// Fails with [`Error::InvalidOptions`] unless `is_valid`.
pub(crate) fn require_option(is_valid: bool, describe: impl FnOnce() -> String) -> Result<()> {
    is_valid.ok_or_else(|| Error::InvalidOptions(describe()))
}

/// Fails if one of `owner`'s options is zero. `options` holds pairs of name and `is_zero`.
pub(crate) fn require_nonzero_options(owner: &str, options: &[(&str, bool)]) -> Result<()> {
    for (option, is_zero) in options {
        require_option(!is_zero, || format!("the `{option}` of {owner:?} must not be zero"))?;
    }
    Ok(())
}

/// Truncates an error message before the codec's part, which may quote a payload or a value.
pub(crate) fn redact_codec_error(text: &str) -> &str {
    text.find(CANNOT_DECODE).map_or(text, |start| &text[..start + CANNOT_DECODE.len()])
}

/// Runs `work`. If it panics, returns the panic message.
pub(crate) fn catch_panic<T>(work: impl FnOnce() -> T) -> Result<T, String> {
    fn get_panic_message(panic: &(dyn Any + Send)) -> &str {
        let literal = panic.downcast_ref::<&str>().copied();
        literal.or(panic.downcast_ref::<String>().map(String::as_str)).unwrap_or("no message")
    }
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(work))
        .map_err(|panic| get_panic_message(&*panic).to_owned())
}
