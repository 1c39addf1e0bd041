#![doc = include_str!("../README.md")]

mod bucket;
mod directory_sync;
mod error;
mod format;
#[cfg(test)]
mod golden_tests;
mod history;
mod keys;
mod location;
mod log_reader;
mod log_writer;
mod maintenance;
mod marker;
mod options;
mod restore;
mod snapshots;
mod status;
mod takeover;

pub use object_store;
pub use onceward::replica::RestorePoint;

pub use error::Error;
pub use options::{Progress, Replication};
pub use restore::Restored;
pub use status::{ReplicaStatus, SnapshotStatus};

/// Includes the manual, so that its examples run as doctests.
#[cfg(doctest)]
#[doc = include_str!("../../../docs/replication.md")]
struct Manual;
