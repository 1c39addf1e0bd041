//! The interface that a system under test implements.

use std::ops::Sub;
use std::path::Path;

use anyhow::Result;

use crate::mode::Mode;
use crate::workload::{Id, Relay};

pub trait System: Sized + Sync {
    /// A relay in flight.
    type Ticket;

    /// Creates a store in the empty directory `dir` with the workload's preloaded ids, values and
    /// sends, and finishes its background work.
    fn create(dir: &Path, mode: Mode) -> Result<Self>;

    /// Starts a relay without waiting for the disk.
    fn submit(&self, relay: &Relay) -> Result<Self::Ticket>;

    /// Blocks until the relay is durable. The workload repeats no id and removes no send twice, so
    /// a duplicate or a missing send is an error.
    fn wait(&self, ticket: Self::Ticket) -> Result<()>;

    /// Runs a relay and blocks until it is durable. Many threads call this at once.
    fn relay(&self, relay: &Relay) -> Result<()> {
        self.wait(self.submit(relay)?)
    }

    /// Finishes the work that commits have deferred: a checkpoint or a flush.
    fn drain(&self) -> Result<()>;

    /// Returns the system's counters, if it has them.
    fn read_counters(&self) -> Option<Counters> {
        None
    }

    fn close(self) -> Result<()>;

    /// Reopens the closed store in `dir`, looks up `ids`, and returns its contents.
    fn read_contents(dir: &Path, ids: &[Id]) -> Result<Contents>;
}

/// Cumulative counts of completed operations.
#[derive(Clone, Copy, Default)]
pub struct Counters {
    /// Syncs of the log.
    pub syncs: u64,
    pub checkpoints: u64,
    pub compactions: u64,
}

impl Sub for Counters {
    type Output = Self;

    fn sub(self, earlier: Self) -> Self {
        Self {
            syncs: self.syncs - earlier.syncs,
            checkpoints: self.checkpoints - earlier.checkpoints,
            compactions: self.compactions - earlier.compactions,
        }
    }
}

/// The contents of a store after reopening.
pub enum Contents {
    Store {
        /// For each id that was looked up, whether it is recorded.
        known: Vec<bool>,
        /// The sum of every value's counter.
        counter_sum: u64,
        /// The number of every send, in any order.
        sends: Vec<u64>,
    },
    /// A log has no index, so it can only count its records.
    #[cfg(any(feature = "okaywal", feature = "raft-engine"))]
    Log { relays: u64 },
}
