//! The `cliffs` command: operations whose cost must not depend on the store's history, and two
//! large transactions.

mod large;
mod queues;
mod tables;

use std::fmt::Debug;
use std::num::{NonZeroU32, NonZeroUsize};
use std::ops::Range;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::builder::PossibleValuesParser;
use clap::{Args, value_parser};
use onceward::Engine;

use self::Checkpoints::{Automatic, BeforeAndAfterRemoval, BeforeRemoval};
use self::tables::End::{Back, Front};
use crate::support::{DiskOptions, compute_median};

/// The rows or messages that remain after a history of removals.
const LIVE_COUNT: u64 = 10;
/// Timed calls on each store after the first.
const LATER_CALL_COUNT: usize = 20;

const LARGE_TRANSACTION: &str = "large-transaction";
const LARGE_PUBLISH: &str = "large-publish";

/// Creates a history of the given length in a new store, and then times an operation.
type MeasureFn = fn(&Engine, u64) -> Result<Cost>;

/// Each case's name, the length of its short history, and its function.
const HISTORY_CASES: &[(&str, u64, MeasureFn)] = &[
    ("pop", 1000, |engine, n| tables::measure_pop(engine, n, Front, Automatic)),
    ("pop-back", 1000, |engine, n| tables::measure_pop(engine, n, Back, Automatic)),
    ("pop-checkpointed", 1000, |engine, n| tables::measure_pop(engine, n, Front, BeforeRemoval)),
    ("pop-back-checkpointed", 1000, |engine, n| {
        tables::measure_pop(engine, n, Back, BeforeRemoval)
    }),
    ("pop-checkpointed-twice", 1000, |engine, n| {
        tables::measure_pop(engine, n, Front, BeforeAndAfterRemoval)
    }),
    ("tables", 1000, tables::measure_table_listing),
    ("snapshot-get", 10_000, tables::measure_snapshot_get),
    ("snapshot-range", 1000, tables::measure_snapshot_range),
    ("first-scan", 900, tables::measure_unrelated_scan),
    ("queues", 500, queues::measure_queue_stats),
    ("stats", 500, queues::measure_engine_stats),
    ("peek", 500, |engine, n| queues::measure_peek(engine, n, Automatic)),
    ("peek-checkpointed", 500, |engine, n| queues::measure_peek(engine, n, BeforeRemoval)),
    ("pending", 500, |engine, n| queues::measure_pending(engine, n, Automatic)),
    ("pending-checkpointed", 500, |engine, n| queues::measure_pending(engine, n, BeforeRemoval)),
    ("dead-letters", 500, queues::measure_dead_letters),
];

#[derive(Args)]
pub struct Options {
    /// Cases to run [default: all]
    #[arg(long, value_delimiter = ',', value_parser = PossibleValuesParser::new(list_case_names()))]
    cases: Vec<String>,
    /// The ratio of the long history's length to the short one's
    #[arg(long, default_value = "100")]
    factor: NonZeroU32,
    /// The size of the transaction in large-transaction
    #[arg(long, default_value_t = 60, value_parser = value_parser!(u64).range(1..64))]
    transaction_mib: u64,
    /// Subscribers in large-publish
    #[arg(long, default_value = "100")]
    subscribers: NonZeroUsize,
    /// New stores to take the median of, for each case and history
    #[arg(long, default_value = "5")]
    rounds: NonZeroUsize,
    #[command(flatten)]
    disk: DiskOptions,
}

fn list_case_names() -> impl Iterator<Item = &'static str> {
    [LARGE_TRANSACTION, LARGE_PUBLISH].into_iter().chain(HISTORY_CASES.iter().map(|case| case.0))
}

impl Options {
    pub fn run(&self) -> Result<()> {
        let mut failed_cases = Vec::new();
        let mut run_case = |name, measure: &dyn Fn() -> Result<String>| {
            if self.is_selected(name) {
                let line = measure().unwrap_or_else(|error| {
                    failed_cases.push(name);
                    format!("FAILED: {error:#}")
                });
                println!("{name:<24}{line}");
            }
        };
        // This case runs first, because it reports the process's peak memory.
        run_case(LARGE_TRANSACTION, &|| {
            let rounds =
                self.run_rounds(|dir| large::measure_commit_delay(dir, self.transaction_mib))?;
            Ok(large::format_commit_delays(&rounds))
        });
        run_case(LARGE_PUBLISH, &|| {
            let rounds =
                self.run_rounds(|dir| large::measure_publish(dir, self.subscribers.get()))?;
            Ok(large::format_publishes(&rounds))
        });
        if HISTORY_CASES.iter().any(|case| self.is_selected(case.0)) {
            println!(
                "\n{:24}{:>18}{:>30}{:>30}",
                "", "history", "first call, µs", "later calls, µs"
            );
            let columns = format!("{:>10}{:>10}{:>10}", "short", "long", "ratio");
            println!("{:24}{:>9}{:>9}{columns}{columns}", "case", "short", "long");
        }
        for &(name, short_len, measure) in HISTORY_CASES {
            run_case(name, &|| self.compare_histories(short_len, measure));
        }
        ensure!(failed_cases.is_empty(), "failed cases: {}", failed_cases.join(", "));
        Ok(())
    }

    fn is_selected(&self, name: &str) -> bool {
        self.cases.is_empty() || self.cases.iter().any(|selected| selected == name)
    }

    fn run_rounds<T>(&self, measure: impl Fn(&Path) -> Result<T>) -> Result<Vec<T>> {
        (0..self.rounds.get()).map(|_| self.disk.with_temp_dir(&measure)).collect()
    }

    /// Measures both histories in each round, and formats the medians as a table row.
    fn compare_histories(&self, short_len: u64, measure: MeasureFn) -> Result<String> {
        let long_len = short_len * u64::from(self.factor.get());
        let rounds = self.run_rounds(|dir| {
            let measure_new_store = |name, history_len| {
                let engine = Engine::open(dir.join(name))?;
                let cost = measure(&engine, history_len)?;
                engine.close()?;
                anyhow::Ok(cost)
            };
            Ok([measure_new_store("short", short_len)?, measure_new_store("long", long_len)?])
        })?;
        let format_columns = |get_micros: fn(&Cost) -> f64| {
            let [short, long] = [0, 1]
                .map(|index| compute_median(rounds.iter().map(|costs| get_micros(&costs[index]))));
            format!("{short:>10.1}{long:>10.1}{:>9.1}×", long / short)
        };
        let first_call = format_columns(|cost| cost.first_call_us);
        let later_calls = format_columns(|cost| cost.later_call_us);
        Ok(format!("{short_len:>9}{long_len:>9}{first_call}{later_calls}"))
    }
}

/// The checkpoints in a history of insertions and removals.
#[derive(Clone, Copy, PartialEq)]
enum Checkpoints {
    /// Only those that the engine starts. Insertions and removals alternate.
    Automatic,
    /// One after all insertions, so that the removed items are in the index.
    BeforeRemoval,
    /// Another after all removals, so that the tombstones are in the index too.
    BeforeAndAfterRemoval,
}

impl Checkpoints {
    /// Inserts the items numbered below `removed_count + LIVE_COUNT`, and removes the first
    /// `removed_count` of them in order. Each callback commits one range of numbers.
    fn create_history(
        self,
        engine: &Engine,
        removed_count: u64,
        insert: impl Fn(Range<u64>) -> Result<()>,
        remove: impl Fn(Range<u64>) -> Result<()>,
    ) -> Result<()> {
        const BATCH_SIZE: u64 = 100;
        let batches = (0..removed_count.div_ceil(BATCH_SIZE))
            .map(|index| index * BATCH_SIZE..removed_count.min((index + 1) * BATCH_SIZE));
        insert(0..LIVE_COUNT)?;
        for batch in batches.clone() {
            insert(batch.start + LIVE_COUNT..batch.end + LIVE_COUNT)?;
            if self == Automatic {
                remove(batch)?;
            }
        }
        if self != Automatic {
            engine.checkpoint()?;
            batches.into_iter().try_for_each(remove)?;
        }
        if self == BeforeAndAfterRemoval {
            engine.checkpoint()?;
        }
        Ok(())
    }
}

/// The cost of an operation on one store.
struct Cost {
    first_call_us: f64,
    /// The median of the later calls.
    later_call_us: f64,
}

impl Cost {
    /// Calls `time_call` repeatedly. It returns the duration of one verified operation.
    fn from_calls(mut time_call: impl FnMut() -> Result<Duration>) -> Result<Self> {
        let mut sample_micros = || Ok(time_call()?.as_secs_f64() * 1e6);
        let first_call_us = sample_micros()?;
        let later_calls: Result<Vec<_>> = (0..LATER_CALL_COUNT).map(|_| sample_micros()).collect();
        Ok(Self { first_call_us, later_call_us: compute_median(later_calls?) })
    }

    /// Times calls of `read`, each of which must return `expected`.
    fn from_reads<T: PartialEq + Debug>(
        expected: &T,
        read: impl Fn() -> onceward::Result<T>,
    ) -> Result<Self> {
        Self::from_calls(|| {
            let start = Instant::now();
            let actual = read()?;
            let elapsed = start.elapsed();
            ensure!(actual == *expected, "read {actual:?}, expected {expected:?}");
            Ok(elapsed)
        })
    }
}
