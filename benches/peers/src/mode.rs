//! The client concurrency modes.

use std::fmt;

use clap::ValueEnum;

use crate::workload::VALUES;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum Mode {
    /// One blocking thread
    #[value(name = "threads-1")]
    Threads1,
    /// 8 blocking threads
    #[value(name = "threads-8")]
    Threads8,
    /// 64 blocking threads
    #[value(name = "threads-64")]
    Threads64,
    /// One thread with 1,024 in flight
    Pipelined,
    /// 64 blocking threads, all on one value
    HotKey,
    /// A fixed arrival rate, with latency measured from each relay's scheduled time
    Paced,
}

impl Mode {
    pub const DEFAULT: [Self; 4] =
        [Self::Threads1, Self::Threads8, Self::Threads64, Self::Pipelined];

    pub fn client_count(self) -> u64 {
        match self {
            Self::Threads1 | Self::Pipelined => 1,
            Self::Threads8 => 8,
            Self::Threads64 | Self::HotKey | Self::Paced => 64,
        }
    }

    /// The number of keys over which relays are distributed.
    pub fn key_count(self) -> u32 {
        if self == Self::HotKey { 1 } else { VALUES }
    }

    /// Returns `true` if commits can be faster than background work in this mode. Such a run spans
    /// several checkpoints and includes the final drain, so that deferred work is measured.
    pub fn is_sustained(self) -> bool {
        matches!(self, Self::Threads64 | Self::Pipelined | Self::HotKey)
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.to_possible_value().expect("no mode is skipped").get_name())
    }
}
