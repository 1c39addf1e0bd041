//! The systems that can be measured.

mod fjall;
mod fsync_baseline;
#[cfg(any(feature = "okaywal", feature = "raft-engine"))]
mod log;
mod lsm;
#[cfg(feature = "okaywal")]
mod okaywal;
pub mod onceward;
mod peer;
#[cfg(feature = "raft-engine")]
mod raft_engine;
mod redb;
#[cfg(feature = "rocksdb")]
mod rocksdb;
pub mod sqlite;
mod writer;

use std::path::Path;

use anyhow::Result;

use self::peer::PeerAdapter;
use crate::mode::Mode;
use crate::report::{Row, Summary};
use crate::system::System;
use crate::trial::Trial;

/// Every system in this build, in the order in which a round runs them.
pub const SYSTEMS: &[Entry] = &[
    Entry { name: "floor", kind: Kind::Baseline, is_default: true, run: fsync_baseline::run },
    Entry::new::<onceward::Onceward>("onceward", Kind::Store),
    Entry::new::<PeerAdapter<sqlite::Sqlite>>("sqlite", Kind::Store),
    Entry::new::<PeerAdapter<redb::Redb>>("redb", Kind::Store),
    Entry::new::<PeerAdapter<fjall::Fjall>>("fjall", Kind::Store),
    #[cfg(feature = "rocksdb")]
    Entry::new::<PeerAdapter<rocksdb::RocksDb>>("rocksdb", Kind::Store).opt_in(),
    #[cfg(feature = "okaywal")]
    Entry::new::<PeerAdapter<okaywal::OkayWal>>("okaywal", Kind::Log).opt_in(),
    #[cfg(feature = "raft-engine")]
    Entry::new::<PeerAdapter<raft_engine::RaftEngine>>("raft-engine", Kind::Log).opt_in(),
];

pub struct Entry {
    pub name: &'static str,
    kind: Kind,
    /// Whether it runs when `--systems` is not given.
    pub is_default: bool,
    pub run: fn(&Trial, &Path) -> Result<Summary>,
}

#[derive(PartialEq)]
enum Kind {
    /// One write and sync per relay: the disk's limit for one thread.
    Baseline,
    /// Performs the full transaction.
    Store,
    /// Only appends the transaction's bytes: no index and no reads.
    Log,
}

impl Entry {
    const fn new<S: System>(name: &'static str, kind: Kind) -> Self {
        Self { name, kind, is_default: true, run: Trial::run::<S> }
    }

    #[cfg(any(feature = "okaywal", feature = "raft-engine", feature = "rocksdb"))]
    const fn opt_in(self) -> Self {
        Self { is_default: false, ..self }
    }

    pub fn runs_in(&self, mode: Mode) -> bool {
        self.kind != Kind::Baseline || mode == Mode::Threads1
    }

    pub fn is_peer_store(&self) -> bool {
        self.kind == Kind::Store && self.name != "onceward"
    }

    pub fn make_row(&self, mode: Mode, summary: Summary) -> Row {
        Row { system: self.name, mode: mode.to_string(), summary, log_only: self.kind == Kind::Log }
    }
}
