//! The `reads` command: random point and range reads, compared with plain redb at an equal cache
//! size.

use std::num::{NonZeroU64, NonZeroUsize};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use clap::{Args, value_parser};
use onceward::{Engine, Raw, Table, View};
use redb::{Database, ReadOnlyTable, ReadableDatabase, ReadableTable, TableDefinition};

use crate::support::{DiskOptions, compute_median, measure_rate};
use crate::workload::{self, Value};

const ONCEWARD_TABLE: Table<u64, Value, Raw> = Table::new("rows");
const REDB_TABLE: TableDefinition<u64, &Value> = TableDefinition::new("rows");

const RANGE_LEN: u64 = 20;
const WARM_UP_ROUNDS: u64 = 2;
const ROWS_PER_COMMIT: usize = 1000;

#[derive(Args)]
pub struct Options {
    /// Rows in each store
    #[arg(long, default_value_t = 3_000_000, value_parser = value_parser!(u64).range(RANGE_LEN..))]
    rows: u64,
    /// Reads of each kind in a round
    #[arg(long, default_value = "200000")]
    reads: NonZeroU64,
    /// Cache sizes to run with. The first default is onceward's, and the second holds all rows
    #[arg(long, value_delimiter = ',', default_values_t = [24, 1024])]
    cache_mib: Vec<u32>,
    /// Rounds to take the median of
    #[arg(long, default_value = "3")]
    rounds: NonZeroUsize,
    #[command(flatten)]
    disk: DiskOptions,
}

impl Options {
    pub fn run(&self) -> Result<()> {
        self.disk.with_temp_dir(|dir| {
            let (onceward_dir, redb_file) = (dir.join("onceward"), dir.join("redb"));
            let mut keys = Vec::from_iter(0..self.rows);
            fastrand::Rng::with_seed(0).shuffle(&mut keys);
            load_onceward(&onceward_dir, &keys)?;
            load_redb(&redb_file, &keys)?;

            println!("cache MiB  snapshot  read    onceward/s      redb/s   ratio");
            for &cache_mib in &self.cache_mib {
                let cache_bytes = u64::from(cache_mib) << 20;
                let engine = Engine::builder(&onceward_dir).cache_bytes(cache_bytes).open()?;
                let database =
                    Database::builder().set_cache_size(cache_bytes.try_into()?).open(&redb_file)?;
                let table = database.begin_read()?.open_table(REDB_TABLE)?;
                let view = engine.snapshot()?;
                // This verifies every row, and fills each cache.
                (0..self.rows).try_for_each(|key| view.check_get(key)).context("onceward")?;
                (0..self.rows).try_for_each(|key| table.check_get(key)).context("redb")?;
                self.compare_readers(cache_mib, "one", &view, &table)?;
                drop(view);
                // onceward merges the runs of ranges that are read often, for later snapshots.
                for seed in 0..WARM_UP_ROUNDS {
                    self.measure_reads(&engine, Operation::Range, u64::MAX - seed)?;
                }
                self.compare_readers(cache_mib, "per read", &engine, &database)?;
                engine.close()?;
            }
            Ok(())
        })
    }

    fn compare_readers(
        &self,
        cache_mib: u32,
        snapshot: &str,
        onceward: &impl Reader,
        redb: &impl Reader,
    ) -> Result<()> {
        for (name, operation) in [("get", Operation::Get), ("range", Operation::Range)] {
            let (mut onceward_rates, mut redb_rates) = (Vec::new(), Vec::new());
            for round in 1..=self.rounds.get() as u64 {
                onceward_rates.push(self.measure_reads(onceward, operation, round)?);
                redb_rates.push(self.measure_reads(redb, operation, round)?);
            }
            let (onceward, redb) = (compute_median(onceward_rates), compute_median(redb_rates));
            let ratio = onceward / redb;
            println!(
                "{cache_mib:>9}  {snapshot:<10}{name:<6}{onceward:>12.0}{redb:>12.0}{ratio:>7.2}×"
            );
        }
        Ok(())
    }

    fn measure_reads(&self, reader: &impl Reader, operation: Operation, seed: u64) -> Result<f64> {
        let mut rng = fastrand::Rng::with_seed(seed);
        measure_rate(self.reads.get(), || {
            (0..self.reads.get()).try_for_each(|_| match operation {
                Operation::Get => reader.check_get(rng.u64(..self.rows)),
                Operation::Range => reader.check_range(rng.u64(..=self.rows - RANGE_LEN)),
            })
        })
    }
}

#[derive(Clone, Copy)]
enum Operation {
    Get,
    Range,
}

fn make_value(key: u64) -> Value {
    let mut value = [0; size_of::<Value>()];
    value.copy_from_slice([workload::make_id(key); 2].as_flattened());
    value
}

fn load_onceward(dir: &Path, keys: &[u64]) -> Result<()> {
    let engine = Engine::open(dir)?;
    for batch in keys.chunks(ROWS_PER_COMMIT) {
        engine.transact(|tx| {
            batch.iter().try_for_each(|key| tx.put(ONCEWARD_TABLE, key, &make_value(*key)))
        })?;
    }
    engine.checkpoint()?;
    Ok(engine.close()?)
}

fn load_redb(file: &Path, keys: &[u64]) -> Result<()> {
    let database = Database::create(file)?;
    let tx = database.begin_write()?;
    let mut table = tx.open_table(REDB_TABLE)?;
    for &key in keys {
        table.insert(key, &make_value(key))?;
    }
    drop(table);
    tx.commit()?;
    Ok(database.close()?)
}

/// A loaded store, or one snapshot of it. Each method fails unless it reads exactly what was loaded.
trait Reader {
    fn check_get(&self, key: u64) -> Result<()>;

    /// Reads `RANGE_LEN` rows from `start`.
    fn check_range(&self, start: u64) -> Result<()>;
}

fn check_value(key: u64, value: Option<&Value>) -> Result<()> {
    ensure!(value == Some(&make_value(key)), "key {key} has the unexpected value {value:?}");
    Ok(())
}

fn check_rows(start: u64, mut rows: impl Iterator<Item = Result<(u64, Value)>>) -> Result<()> {
    (start..start + RANGE_LEN).try_for_each(|expected_key| {
        let (key, value) = rows.next().with_context(|| format!("no row {expected_key}"))??;
        ensure!(key == expected_key, "a range returned key {key}, expected {expected_key}");
        check_value(key, Some(&value))
    })
}

impl Reader for View {
    fn check_get(&self, key: u64) -> Result<()> {
        check_value(key, self.get(ONCEWARD_TABLE, &key)?.as_ref())
    }

    fn check_range(&self, start: u64) -> Result<()> {
        check_rows(start, self.range(ONCEWARD_TABLE, start..)?.map(|row| Ok(row?)))
    }
}

impl Reader for ReadOnlyTable<u64, &'static Value> {
    fn check_get(&self, key: u64) -> Result<()> {
        check_value(key, ReadableTable::get(self, key)?.as_ref().map(|value| value.value()))
    }

    fn check_range(&self, start: u64) -> Result<()> {
        let rows = ReadableTable::range(self, start..)?;
        check_rows(
            start,
            rows.map(|row| Ok(row.map(|(key, value)| (key.value(), *value.value()))?)),
        )
    }
}

impl Reader for Engine {
    fn check_get(&self, key: u64) -> Result<()> {
        self.snapshot()?.check_get(key)
    }

    fn check_range(&self, start: u64) -> Result<()> {
        self.snapshot()?.check_range(start)
    }
}

impl Reader for Database {
    fn check_get(&self, key: u64) -> Result<()> {
        self.begin_read()?.open_table(REDB_TABLE)?.check_get(key)
    }

    fn check_range(&self, start: u64) -> Result<()> {
        self.begin_read()?.open_table(REDB_TABLE)?.check_range(start)
    }
}
