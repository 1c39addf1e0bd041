//! `bench`: measures the disk alone, and then the engine on that disk.

use std::collections::VecDeque;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use onceward::{ByteTable, Engine, MessageId, Transaction};
use onceward_admin::error::{ErrorKind, Result};
use onceward_admin::text::{format_count, parse_interval};
use serde::Serialize;

use super::output::Output;
use super::table::Column::{self, Left, Right};
use super::table::Row;
use super::terminal::{SignalFlag, make_progress_bar};

const BLOCK_BYTES: usize = 4096;
const FILE_BLOCK_COUNT: u64 = 1024;
const VALUES: ByteTable = ByteTable::new("values");
const KEY_COUNT: u64 = 100_000;

/// Each load's name, thread count, and commits in flight per thread.
const LOADS: [(&str, u64, usize); 4] = [
    ("engine, 1 thread", 1, 1),
    ("engine, 8 threads", 8, 1),
    ("engine, 64 threads", 64, 1),
    ("engine, 1,024 in flight", 1, 1024),
];

#[derive(clap::Args)]
pub(super) struct Bench {
    /// A directory on the disk. The trials run in a temporary subdirectory
    dir: PathBuf,
    /// How long each of the five trials takes
    #[arg(long, short, default_value = "2s", value_parser = parse_interval)]
    time: Duration,
}

#[derive(Serialize)]
struct Trial {
    name: &'static str,
    commits_per_second: f64,
    syncs_per_second: f64,
    /// `commits_per_second` divided by the sync rate of the disk trial.
    times_disk: f64,
    median_micros: Option<u128>,
    p99_micros: Option<u128>,
}

/// Expires after `time`, or on a signal.
struct Timer<'a> {
    started_at: Instant,
    time: Duration,
    signal_flag: &'a SignalFlag,
}

impl Bench {
    pub(super) fn run(self, out: &mut Output) -> Result<()> {
        let Self { dir, time } = self;
        if !dir.is_dir() {
            return Err(ErrorKind::NotFound.with_message(format!("there is no directory {dir:?}")));
        }
        let signal_flag = &SignalFlag::register()?;
        let timer = || Timer { started_at: Instant::now(), time, signal_flag };
        let make_write_error =
            || ErrorKind::Failed.with_context(format!("cannot write in {dir:?}"));
        let temp_dir = tempfile::tempdir_in(&dir).map_err(make_write_error())?;

        let bar = make_progress_bar("measuring", LOADS.len() + 1);
        let mut trials = vec![run_disk_trial(temp_dir.path(), timer).map_err(make_write_error())?];
        for (index, (name, thread_count, in_flight)) in LOADS.into_iter().enumerate() {
            bar.inc(1);
            let engine = Engine::open(temp_dir.path().join(index.to_string()))?;
            let mut trial = run_engine_trial(name, &engine, thread_count, in_flight, &timer())?;
            engine.close()?;
            trial.times_disk = trial.commits_per_second / trials[0].syncs_per_second;
            trials.push(trial);
        }
        drop(bar);
        if signal_flag.is_raised() {
            return Err(ErrorKind::Failed.with_message("interrupted"));
        }
        out.print_rows(trials.into_iter().map(Ok))?;
        out.print_note("One thread waits for a sync at each commit, so it can reach about 1x. More share syncs.")
    }
}

impl Timer<'_> {
    fn is_expired(&self) -> bool {
        self.started_at.elapsed() >= self.time || self.signal_flag.is_raised()
    }

    fn compute_rate(&self, total: u64) -> f64 {
        total as f64 / self.started_at.elapsed().as_secs_f64()
    }
}

/// Measures the minimum cost of a durable commit: overwriting one allocated block, and a sync.
fn run_disk_trial<'a>(dir: &Path, timer: impl Fn() -> Timer<'a>) -> std::io::Result<Trial> {
    let file = File::create_new(dir.join("blocks"))?;
    // Block by block, or the cache may keep larger pages, and write a whole one at each sync.
    let write = |number: u64| {
        file.write_all_at(&[1; BLOCK_BYTES], number % FILE_BLOCK_COUNT * BLOCK_BYTES as u64)
    };
    (0..FILE_BLOCK_COUNT).try_for_each(write)?;
    file.sync_all()?;
    let (timer, mut latencies) = (timer(), Vec::new());
    while latencies.is_empty() || !timer.is_expired() {
        let started_at = Instant::now();
        write(latencies.len() as u64).and_then(|()| file.sync_data())?;
        latencies.push(started_at.elapsed());
    }
    let rate = timer.compute_rate(latencies.len() as u64);
    Ok(Trial::new("disk, 4 KiB and a sync", rate, rate, latencies))
}

fn run_engine_trial(
    name: &'static str,
    engine: &Engine,
    thread_count: u64,
    in_flight: usize,
    timer: &Timer<'_>,
) -> Result<Trial> {
    let syncs_before = engine.stats().syncs;
    let latencies = std::thread::scope(|scope| {
        let spawn = |thread| {
            let numbers = (thread..).step_by(thread_count as usize);
            std::thread::Builder::new()
                .spawn_scoped(scope, move || {
                    commit_until_expired(engine, numbers, in_flight, timer)
                })
                .map_err(ErrorKind::Failed.with_context("cannot start a thread"))
        };
        let mut latencies = Vec::new();
        for worker in (0..thread_count).map(spawn).collect::<Result<Vec<_>>>()? {
            latencies.extend(worker.join().unwrap_or_else(|it| std::panic::resume_unwind(it))?);
        }
        Result::<_>::Ok(latencies)
    })?;
    let (commits, syncs) = (latencies.len() as u64, engine.stats().syncs - syncs_before);
    Ok(Trial::new(name, timer.compute_rate(commits), timer.compute_rate(syncs), latencies))
}

/// Returns how long each commit took to become durable.
fn commit_until_expired(
    engine: &Engine,
    numbers: impl Iterator<Item = u64>,
    in_flight: usize,
    timer: &Timer<'_>,
) -> Result<Vec<Duration>> {
    let (mut latencies, mut tickets) = (Vec::new(), VecDeque::new());
    for number in numbers {
        let started_at = Instant::now();
        if in_flight == 1 {
            engine.transact(|tx| handle_message(tx, number))?;
            latencies.push(started_at.elapsed());
        } else {
            tickets.push_back((started_at, engine.submit(|tx| handle_message(tx, number))?));
        }
        let is_expired = timer.is_expired();
        let retained_count = if is_expired { 0 } else { in_flight - 1 };
        for (started_at, ticket) in tickets.drain(..tickets.len().saturating_sub(retained_count)) {
            ticket.wait()?;
            latencies.push(started_at.elapsed());
        }
        if is_expired {
            break;
        }
    }
    Ok(latencies)
}

/// What a service does for a message: accepts its id, and reads and rewrites a value.
fn handle_message(tx: &mut Transaction, number: u64) -> onceward::Result<()> {
    // Uniformly distributed, as real ids are.
    let id = number.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let (key, now) = ((id % KEY_COUNT).to_be_bytes(), tx.now());
    tx.accept("bench", &MessageId::new(format!("{id:016x}"))?, now)?;
    let mut value = tx.get(VALUES, &key)?.unwrap_or_else(|| vec![0; 64]);
    value[0] = value[0].wrapping_add(1);
    tx.put(VALUES, &key, &value)
}

impl Trial {
    fn new(name: &'static str, commits: f64, syncs: f64, mut latencies: Vec<Duration>) -> Self {
        latencies.sort_unstable();
        let percentile =
            |it: usize| latencies.get(latencies.len() * it / 100).map(Duration::as_micros);
        Self {
            name,
            commits_per_second: commits,
            syncs_per_second: syncs,
            times_disk: 1.0,
            median_micros: percentile(50),
            p99_micros: percentile(99),
        }
    }
}

impl Row for Trial {
    const COLUMNS: &[Column] = &[
        Left("TRIAL"),
        Right("COMMITS/S"),
        Right("OF DISK"),
        Right("SYNCS/S"),
        Right("P50"),
        Right("P99"),
    ];

    fn to_cells(&self) -> Vec<String> {
        let latency = |micros: Option<u128>| {
            micros.map_or_default(|micros| format!("{} µs", format_count(micros as u64)))
        };
        vec![
            self.name.to_owned(),
            format_count(self.commits_per_second as u64),
            format!("{:.2}x", self.times_disk),
            format_count(self.syncs_per_second as u64),
            latency(self.median_micros),
            latency(self.p99_micros),
        ]
    }
}
