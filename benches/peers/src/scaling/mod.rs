//! The `growth` command: onceward alone, with large stores, long runs and no load.
//!
//! Each case runs in its own process, so that its peak memory is measured separately. Linux only.

mod backlog;
mod ids;
mod time;

use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, Subcommand};

use crate::support::{DiskOptions, IdFormat};

#[derive(Args)]
pub struct Options {
    #[command(subcommand)]
    case: Case,
    #[command(flatten)]
    disk: DiskOptions,
}

#[derive(Subcommand)]
enum Case {
    /// Accept this many ids, deliver old ones again, kill the process, and reopen
    Ids { count: u64 },
    /// Look ids up in a plain redb table of this many
    RedbLookups { count: u64 },
    /// Fill an inbox, and drain it
    Pending(Size),
    /// Fill an inbox with scheduled messages, and drain it when they are due
    Scheduled(Size),
    /// Fill a table, and read and remove each row in a transaction of its own
    State(Size),
    /// Compare the lateness of scheduled messages and a sleeping thread, with this many more
    /// scheduled
    Timers { waiting: u64 },
    /// Handle and send at a steady rate with a 10-second window
    Churn {
        seconds: u64,
        #[arg(default_value_t = 20_000)]
        rate: u64,
    },
    /// Count an idle engine's writes and wake-ups
    Idle,
    /// The child process of `ids`, which exits without closing the store
    #[command(hide = true)]
    FillIds { count: u64, store: PathBuf },
}

#[derive(Args, Clone, Copy)]
struct Size {
    count: u64,
    #[arg(default_value = "random")]
    ids: IdFormat,
}

impl Options {
    pub fn run(&self) -> Result<()> {
        if let Case::FillIds { count, store } = &self.case {
            return ids::fill_and_exit(store, *count);
        }
        self.disk.with_temp_dir(|dir| match self.case {
            Case::Ids { count } | Case::FillIds { count, .. } => ids::fill_and_reopen(dir, count),
            Case::RedbLookups { count } => ids::bench_redb_lookups(dir, count),
            Case::Pending(size) => backlog::bench_messages(dir, size, backlog::Schedule::Immediate),
            Case::Scheduled(size) => backlog::bench_messages(dir, size, backlog::Schedule::Delayed),
            Case::State(size) => backlog::bench_state(dir, size),
            Case::Timers { waiting } => time::bench_timers(dir, waiting),
            Case::Churn { seconds, rate } => time::bench_churn(dir, seconds, rate),
            Case::Idle => time::bench_idle(dir),
        })
    }
}
