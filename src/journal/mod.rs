//! The write-ahead journal: opaque records, made durable in groups.
//!
//! The journal is an unbounded sequence of 4 KiB blocks, addressed by [`Position`] and stored in
//! consecutive segment files. A group may cross a segment boundary.
//!
//! | Concern        | Modules                                         |
//! |----------------|-------------------------------------------------|
//! | On-disk format | `group`, `segment`                              |
//! | Writing        | `commit`, `commit_delay`, `segment_manager`     |
//! | Waiting        | `sync_state`, `barrier`                         |
//! | Replicating    | `replication`                                   |
//! | Reading        | `reader`, `recovery`                            |

mod barrier;
mod commit;
mod commit_delay;
#[cfg(test)]
mod golden_tests;
mod group;
#[cfg(test)]
mod model_check;
mod reader;
mod recovery;
mod replication;
mod segment;
mod segment_manager;
mod stats;
mod sync;
mod sync_state;

use std::fmt;

pub(crate) use barrier::Barrier;
pub use barrier::Durability;
pub(crate) use commit::{AppendError, Journal, SyncMode};
pub(crate) use group::GroupBuffer;
pub(crate) use reader::find_earliest_recovery_point;
pub(crate) use recovery::{Replay, replay};
pub use replication::{Batch, LogWriter, ReplicationMode, ReplicationStatus, ShippingOptions};
pub(crate) use replication::{BatchRecord, Replication};
pub(crate) use segment::{FORMAT_VERSION, check_format, is_segment_file};
pub(crate) use segment_manager::{SegmentGrowth, SegmentManager, SegmentSizes};
pub(crate) use stats::JournalStats;
pub(crate) use sync_state::is_waking;

/// A byte offset in the journal, counted from the store's creation. Never reused.
pub(crate) type Position = u64;

/// The sequence number of a commit. The first commit is 1, so 0 denotes the empty store.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct SeqNo(pub(crate) u64);

impl SeqNo {
    pub(crate) fn next(self) -> Self {
        Self(self.0 + 1)
    }
}

impl fmt::Display for SeqNo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "commit {}", self.0)
    }
}

/// Where replay starts: all commits after `seqno` are in groups at or after `position`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct RecoveryPoint {
    pub(crate) seqno: SeqNo,
    pub(crate) position: Position,
}

/// Two random numbers that are generated when a store is created.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Identity {
    /// Distinguishes this store's files from those of other stores.
    pub(crate) id: u64,
    /// Never exposed, so that a payload can neither forge a group header nor target a hash.
    pub(crate) salt: u64,
}

impl Identity {
    pub(crate) fn generate(env: &crate::env::Env) -> Self {
        Self { id: env.random.next(), salt: env.generate_secret() }
    }
}
