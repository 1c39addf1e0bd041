//! An embedded storage engine that commits a service's state, inbox and outbox in one transaction,
//! so that each message takes effect exactly once, even across crashes.
//!
//! ```
//! use onceward::{Answer, Engine, Envelope, Inbox, MessageId, Table};
//!
//! const VISITS: Table<str, u64> = Table::new("visits");
//!
//! # let dir = tempfile::tempdir()?;
//! let count = Inbox::new("visits").on_any(|_, ctx| {
//!     ctx.update(VISITS, "total", |total| *total += 1)?;
//!     Ok(())
//! });
//! let engine = Engine::builder(dir.path()).inbox(count).open()?;
//!
//! let visit = Envelope::new(MessageId::new("visit-1")?, "").sent_at(engine.now());
//! assert_eq!(engine.deliver("visits", &visit)?, Answer::Accepted);
//! assert_eq!(engine.deliver("visits", &visit)?, Answer::Duplicate);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! | To | Start at |
//! |---|---|
//! | Open a store | [`Engine::builder`] |
//! | Read and change state | [`Table`], [`Engine::transact`], [`Transaction`], [`View`] |
//! | Index and migrate tables | [`Index`], [`Migration`] |
//! | Receive messages | [`Engine::deliver`], [`Inbox`], [`Puller`] |
//! | Send messages | [`Transaction::send`], [`Destination`], [`Transport`] |
//! | Publish to subscribers | [`Transaction::publish`], [`Observer`] |
//! | Find why a message is waiting | [`View::diagnose`], [`Engine::queues`] |
//! | Inspect and replay dead letters | [`View::dead_letters`], [`Engine::replay_all`] |
//!
//! The features are `serde` (on by default) for the default codec, `json` for a JSON codec,
//! `schedules` for cron and interval schedules, `metrics` for the `metrics` facade, and `testing` for
//! a simulated disk, clock and network.

#[cfg(not(unix))]
compile_error!("onceward runs on Unix only: see `src/env/os_disk.rs`");

mod catalog;
mod engine;
mod env;
mod error;
#[cfg(test)]
mod golden_tests;
mod inbox;
mod journal;
mod keyspaces;
mod message;
mod outbox;
mod poison;
#[cfg(test)]
mod proptest_config;
mod queue;
mod runtime;
#[cfg(feature = "schedules")]
mod schedules;
mod services;
mod store;
mod table;
#[cfg(feature = "testing")]
pub mod testing;
mod timers;
mod topics;
mod transaction;
mod util;

pub use bytes::Bytes;

pub use engine::{
    Builder, Diagnosis, Engine, JournalChange, JournalRecord, Link, Migration, QueueStats,
    QueueSummary, Salvaged, Stats, Verified, WeakEngine, is_internal_name,
};
pub use error::{BoxError, Error, Result};
pub use inbox::dedup::DedupStatus;
pub use inbox::{
    AsyncContext, BatchContext, Batching, Cancellation, Commit, Context, Inbox, Lease,
    MessageContext, Puller, SinkAnswer,
};
pub use journal::{Durability, ReplicationMode, ReplicationStatus};
#[cfg(feature = "json")]
pub use message::Json;
pub use message::{
    Answer, Codec, DeadReason, Envelope, Failure, HierarchicalKey, InboxMessage, KeyError,
    MessageId, MessagePack, MessageType, OutboxMessage, Outcome, ParseTimestampError, Priority,
    Raw, Reject, Timestamp, limits,
};
pub use outbox::{Async, Attempt, Blocking, Destination, Report, Retirement, Transport};
pub use queue::{
    Backlog, DeadLetter, DeadLetterKey, DueCursor, Filter, Pending, QueueKind, Status, WaitCause,
};
pub use runtime::{Action, BoxFuture, Incident, Spawn};
#[cfg(feature = "schedules")]
pub use schedules::{MissedTicks, Overlap, Schedule, ScheduleStatus};
pub use store::{Compacted, CompactionProgress};
pub use table::{
    ByteTable, Cursor, Index, IndexRows, Key, KeyRange, KeyType, Page, Prefix, Rows, Table,
};
pub use timers::{Backoff, Breaker, Circuit};
pub use topics::{
    Acknowledgement, Grace, Observed, Observer, ObserverHandle, PublishFailure, Removal,
    Subscription, Topic,
};
pub use transaction::{Debounce, Replay, Ticket, Transaction, View, Watch};
pub use util::histogram::Latencies;

/// The interface between the engine and a [`Replicator`](replica::Replicator), which stores its
/// commits elsewhere. Applications use the crate `onceward-replication`, which implements it.
pub mod replica {
    pub use crate::engine::Replicator;
    pub use crate::journal::{Batch, LogWriter, ShippingOptions};
    pub use crate::store::{
        Maintainer, Primary, Replica, RestorePoint, Snapshot, SnapshotFile, SnapshotSource,
    };
}

/// Includes the guide, so that its examples run as doctests.
#[cfg(doctest)]
#[doc = include_str!("../docs/guide.md")]
struct Guide;

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;
