//! The `queue` command: end-to-end message throughput through two stores.
//!
//! The first store accepts a random id with a 256-byte payload, handles it by rewriting one of
//! 100,000 values and staging a send, delivers that to the second store, and retires it. The second
//! accepts it and increments a counter. Each step is durable before the next one is visible.

mod onceward;
mod postgres;
mod sqlite;

use std::collections::BTreeMap;
use std::fmt;
use std::num::{NonZeroU64, NonZeroUsize};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};

use crate::support::{DiskOptions, compute_median};

/// The maximum number of messages between the sender and the second store's handler.
const MAX_IN_TRANSIT: u64 = 16_384;
/// The SQL peers' batch size. Each message in transit is in one of four batches.
const BATCH_SIZE: u64 = MAX_IN_TRANSIT / 4;

const COUNT_PENDING_SQL: &str =
    "SELECT (SELECT count(*) FROM inbox) + (SELECT count(*) FROM outbox)";

/// A run's rate, and the contents of its stores after reopening.
struct Outcome {
    rate: f64,
    counter_sum: u64,
    received: u64,
    pending: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
enum System {
    Onceward,
    Sqlite,
    Postgres,
}

impl fmt::Display for System {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.to_possible_value().expect("no system is skipped").get_name())
    }
}

#[derive(Args)]
pub struct Options {
    /// Systems to run
    #[arg(long, value_delimiter = ',', default_values_t = [System::Onceward, System::Sqlite])]
    systems: Vec<System>,
    /// The directory of PostgreSQL's `initdb` and `postgres` [default: search PATH]
    #[arg(long)]
    postgres_bin_dir: Option<PathBuf>,
    /// Messages in a run
    #[arg(long, default_value = "500000")]
    messages: NonZeroU64,
    /// Rounds to take the median of
    #[arg(long, default_value = "3")]
    rounds: NonZeroUsize,
    #[command(flatten)]
    disk: DiskOptions,
}

impl Options {
    pub fn run(&self) -> Result<()> {
        let mut results: BTreeMap<_, _> =
            self.systems.iter().map(|&system| (system, Vec::new())).collect();
        for round in 1..=self.rounds.get() {
            for (&system, rates) in &mut results {
                let rate = self.run_trial(system).with_context(|| format!("running {system}"))?;
                eprintln!("round {round}: {system} {rate:.0}");
                rates.push(rate);
            }
        }
        let onceward_rate = results.get(&System::Onceward).cloned().map(compute_median);
        for (system, rates) in results {
            let rate = compute_median(rates);
            let ratio = onceward_rate.filter(|_| system != System::Onceward).map(|onceward_rate| {
                format!("  onceward / {system}: {:.2}×", onceward_rate / rate)
            });
            println!("{system:<10}{rate:>9.0} messages/s{}", ratio.unwrap_or_default());
        }
        Ok(())
    }

    /// Runs `system` on new stores, verifies their contents, and returns messages per second.
    fn run_trial(&self, system: System) -> Result<f64> {
        let message_count = self.messages.get();
        let Outcome { rate, counter_sum, received, pending } =
            self.disk.with_temp_dir(|dir| match system {
                System::Onceward => onceward::run(dir, message_count),
                System::Sqlite => sqlite::run(dir, message_count),
                System::Postgres => {
                    postgres::run(dir, message_count, self.postgres_bin_dir.as_deref())
                }
            })?;
        ensure!(
            (counter_sum, received, pending) == (message_count, message_count, 0),
            "counter_sum={counter_sum} received={received} pending={pending} after {message_count} messages"
        );
        Ok(rate)
    }
}
