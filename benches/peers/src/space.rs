//! The `space` command: how soon the files shrink after data is deleted, and what `compact` costs.

use std::ops::Range;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use clap::{Args, ValueEnum, value_parser};
use onceward::{Engine, Envelope, Inbox, MessageId, Raw, Table, Transaction};

use crate::support::{DiskOptions, measure_disk_usage};

const ROWS: Table<u64, [u8], Raw> = Table::new("rows");
const COUNTER: Table<u8, u64> = Table::new("counter");
const INBOX: &str = "in";

const SMALL_ROW_BYTES: usize = 250;
const BLOB_BYTES: usize = 16_000;
const MESSAGE_BYTES: usize = 4000;
const COMMIT_BYTES: usize = 100 << 10;
/// The engine does not rewrite its index to free less.
const SLACK_BYTES: u64 = 2 << 20;
/// The open segments and the reserve of an idle store.
const JOURNAL_BYTES: u64 = 56 << 20;
const MIB: f64 = (1 << 20) as f64;

const SHRINK_TIMEOUT: Duration = Duration::from_secs(120);
const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// How long commit latency is measured without a compaction, and the store's size left to settle.
const BASELINE_DURATION: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Case {
    /// Delete 99.9% of 250-byte rows
    Rows,
    /// Delete 99.9% of 16,000-byte rows
    Blobs,
    /// Drain a backlog of 4,000-byte messages
    Backlog,
    /// Overwrite a table nine times under a snapshot, and release that
    Snapshot,
    /// Delete 99.9% of 16,000-byte rows, and call `compact` while another thread commits
    CompactDeleted,
    /// The same with 250-byte rows, none of which is deleted
    CompactLive,
}

#[derive(Args)]
pub struct Options {
    /// The data that each case writes
    #[arg(long, default_value_t = 500, value_parser = value_parser!(u32).range(20..))]
    mib: u32,
    /// The cases to run; by default, all
    #[arg(long, value_delimiter = ',')]
    cases: Vec<Case>,
    #[command(flatten)]
    disk: DiskOptions,
}

impl Options {
    pub fn run(&self) -> Result<()> {
        let cases = if self.cases.is_empty() { Case::value_variants() } else { &self.cases };
        println!("Sizes are in MiB: the index's length, and the allocated blocks of all files.");
        println!("case              live   index before  after   total before  after   seconds");
        for &case in cases {
            self.disk.with_temp_dir(|dir| run_case(case, dir, u64::from(self.mib) << 20))?;
        }
        Ok(())
    }
}

fn run_case(case: Case, dir: &Path, total_bytes: u64) -> Result<()> {
    let inbox = Inbox::new(INBOX).capacity(u64::MAX).on_any(|_, _| Ok(()));
    let engine = Engine::builder(dir).inbox(inbox).open()?;
    let (live_bytes, before) = match case {
        Case::Rows => load_and_delete(&engine, total_bytes, SMALL_ROW_BYTES)?,
        Case::Blobs | Case::CompactDeleted => load_and_delete(&engine, total_bytes, BLOB_BYTES)?,
        Case::Backlog => fill_and_drain(&engine, total_bytes)?,
        Case::Snapshot => overwrite_under_snapshot(&engine, total_bytes)?,
        Case::CompactLive => {
            put_rows(&engine, total_bytes, SMALL_ROW_BYTES)?;
            (total_bytes, Sizes::measure(dir)?)
        }
    };
    let (duration, latencies) = match case {
        Case::CompactDeleted | Case::CompactLive => {
            let (_, baseline) = measure_commits(&engine, || {
                thread::sleep(BASELINE_DURATION);
                Ok(())
            })?;
            let (duration, during) = measure_commits(&engine, || engine.compact().map(drop))?;
            (duration, format!("   commits: {during}; before the call: {baseline}"))
        }
        _ => (wait_until_shrunk(dir, live_bytes)?, String::new()),
    };
    thread::sleep(BASELINE_DURATION);
    let after = Sizes::measure(dir)?;
    let [live, index_before, index_after, total_before, total_after] =
        [live_bytes, before.index, after.index, before.total, after.total]
            .map(|it| it as f64 / MIB);
    println!(
        "{:15} {live:6.1} {index_before:14.1} {index_after:6.1} {total_before:14.1} \
         {total_after:6.1} {:9.2}{latencies}",
        format!("{case:?}"),
        duration.as_secs_f64(),
    );
    Ok(())
}

/// In bytes.
#[derive(Clone, Copy)]
struct Sizes {
    index: u64,
    total: u64,
}

impl Sizes {
    fn measure(dir: &Path) -> Result<Self> {
        Ok(Self { index: dir.join("index").metadata()?.len(), total: measure_disk_usage(dir)? })
    }
}

/// Calls `change` for each of `rows`, in commits of about `COMMIT_BYTES`.
fn change_rows(
    engine: &Engine,
    rows: Range<u64>,
    row_bytes: usize,
    change: impl Fn(&mut Transaction, u64) -> onceward::Result<()>,
) -> Result<()> {
    let rows_per_commit = COMMIT_BYTES / row_bytes;
    let mut last_ticket = None;
    for first in rows.clone().step_by(rows_per_commit) {
        let batch = first..rows.end.min(first + rows_per_commit as u64);
        last_ticket = Some(engine.submit(|tx| batch.clone().try_for_each(|row| change(tx, row)))?);
    }
    Ok(last_ticket.map_or(Ok(()), |ticket| ticket.wait())?)
}

/// Returns the number of rows.
fn put_rows(engine: &Engine, total_bytes: u64, row_bytes: usize) -> Result<u64> {
    let (row_count, value) =
        (total_bytes / row_bytes as u64, vec![1; row_bytes - size_of::<u64>()]);
    change_rows(engine, 0..row_count, row_bytes, |tx, row| tx.put(ROWS, &row, &value))?;
    engine.checkpoint()?;
    Ok(row_count)
}

/// This and the next two functions return the live bytes that are left, and the peak sizes.
fn load_and_delete(engine: &Engine, total_bytes: u64, row_bytes: usize) -> Result<(u64, Sizes)> {
    let row_count = put_rows(engine, total_bytes, row_bytes)?;
    let sizes = Sizes::measure(engine.dir())?;
    change_rows(engine, 0..row_count, row_bytes, |tx, row| match row % 1000 {
        0 => Ok(()),
        _ => tx.remove(ROWS, &row),
    })?;
    Ok((row_count.div_ceil(1000) * row_bytes as u64, sizes))
}

fn fill_and_drain(engine: &Engine, total_bytes: u64) -> Result<(u64, Sizes)> {
    const ID_BYTES: usize = 16;
    let message_count = total_bytes / MESSAGE_BYTES as u64;
    engine.pause(INBOX)?;
    change_rows(engine, 0..message_count, MESSAGE_BYTES, |tx, number| {
        let id = MessageId::new(format!("{number:0ID_BYTES$}"))?;
        tx.deliver(INBOX, Envelope::new(id, vec![1; MESSAGE_BYTES]).sent_at(tx.now())).map(drop)
    })?;
    engine.checkpoint()?;
    let sizes = Sizes::measure(engine.dir())?;
    engine.resume(INBOX)?;
    engine.wait_idle(Duration::MAX)?;
    // Each deduplication record has an id and a time.
    Ok((message_count * (ID_BYTES + size_of::<u64>()) as u64, sizes))
}

fn overwrite_under_snapshot(engine: &Engine, total_bytes: u64) -> Result<(u64, Sizes)> {
    let live_bytes = total_bytes / 10;
    put_rows(engine, live_bytes, BLOB_BYTES)?;
    let _snapshot = engine.snapshot()?;
    for _ in 0..9 {
        put_rows(engine, live_bytes, BLOB_BYTES)?;
    }
    Ok((live_bytes, Sizes::measure(engine.dir())?))
}

/// Returns the time until the index's length and the total are both within twice `live_bytes`,
/// besides `SLACK_BYTES` and `JOURNAL_BYTES`.
fn wait_until_shrunk(dir: &Path, live_bytes: u64) -> Result<Duration> {
    let start = Instant::now();
    let max_bytes = 2 * live_bytes + SLACK_BYTES;
    let is_shrunk = |it: Sizes| it.index <= max_bytes && it.total <= max_bytes + JOURNAL_BYTES;
    while !is_shrunk(Sizes::measure(dir)?) {
        ensure!(
            start.elapsed() < SHRINK_TIMEOUT,
            "the files have not shrunk in {SHRINK_TIMEOUT:?}"
        );
        thread::sleep(POLL_INTERVAL);
    }
    Ok(start.elapsed())
}

/// Runs `work` while another thread commits. Returns its duration, and the commits' latencies.
fn measure_commits(
    engine: &Engine,
    work: impl FnOnce() -> onceward::Result<()>,
) -> Result<(Duration, String)> {
    let is_done = AtomicBool::new(false);
    let commit_until_done = || -> onceward::Result<_> {
        let mut latencies = Vec::new();
        while latencies.is_empty() || !is_done.load(Ordering::Relaxed) {
            let start = Instant::now();
            engine.transact(|tx| tx.put(COUNTER, &0, &(latencies.len() as u64)))?;
            latencies.push(start.elapsed());
        }
        Ok(latencies)
    };
    thread::scope(|scope| {
        let (committer, start) = (scope.spawn(commit_until_done), Instant::now());
        let result = work().map(|()| start.elapsed());
        is_done.store(true, Ordering::Relaxed);
        let mut latencies = committer.join().map_err(|_| anyhow!("the committer panicked"))??;
        latencies.sort();
        let [p50, p99, max] = [50, 99, 100].map(|it| latencies[(latencies.len() - 1) * it / 100]);
        Ok((result?, format!("p50 {p50:.1?}, p99 {p99:.1?}, max {max:.1?}")))
    })
}
