//! A transaction of many small rows, and a large publish to many subscribers.

use std::fs;
use std::io::ErrorKind;
use std::iter::repeat_with;
use std::ops::{ControlFlow, RangeInclusive};
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use onceward::{Engine, Envelope, Inbox, MessageId, Raw, Table};

use crate::support::{compute_median, read_memory_mib};
use crate::workload::{get_payload, mix_bits};

const ROWS: Table<u64, [u8], Raw> = Table::new("rows");
const COUNTERS: Table<u64, u64> = Table::new("counters");

const VALUE_LEN: usize = 16;
/// A row's size in a transaction: the change header, the table's prefix, the key and the value.
const ROW_BYTES: u64 = 7 + 7 + 8 + VALUE_LEN as u64;
const COMMIT_INTERVAL: Duration = Duration::from_millis(1);

const TOPIC: &str = "topic";
const PAYLOAD_LEN: usize = 1 << 20;

pub struct CommitDelay {
    row_count: u64,
    transaction_time: Duration,
    max_unrelated_latency: Duration,
    peak_memory_mib: u64,
}

/// Commits to another table every `COMMIT_INTERVAL`, while a transaction of `size_mib` is staged,
/// committed and checkpointed.
pub fn measure_commit_delay(dir: &Path, size_mib: u64) -> Result<CommitDelay> {
    let (engine, row_count) = (Engine::open(dir)?, (size_mib << 20) / ROW_BYTES);
    let get_value = |n| &get_payload(n)[..VALUE_LEN];
    let (mut commit_count, mut max_unrelated_latency) = (0, Duration::ZERO);
    let transaction_time = thread::scope(|scope| {
        let writer = scope.spawn(|| {
            let start = Instant::now();
            engine.transact(|tx| {
                (0..row_count).try_for_each(|n| tx.put(ROWS, &mix_bits(n), get_value(n)))
            })?;
            let elapsed = start.elapsed();
            engine.checkpoint()?;
            anyhow::Ok(elapsed)
        });
        while !writer.is_finished() {
            let start = Instant::now();
            engine.transact(|tx| tx.update(COUNTERS, &0, |count| *count += 1))?;
            max_unrelated_latency = max_unrelated_latency.max(start.elapsed());
            commit_count += 1;
            thread::sleep(COMMIT_INTERVAL);
        }
        writer.join().map_err(|_| anyhow!("the large transaction panicked"))?
    })?;
    let peak_memory_mib = read_memory_mib("VmHWM:")?;

    let snapshot = engine.snapshot()?;
    let stored_rows = snapshot.range(ROWS, ..)?.try_fold(0, |count, row| row.map(|_| count + 1))?;
    let counts = (stored_rows, snapshot.get(COUNTERS, &0)?.unwrap_or(0));
    let expected = (row_count, commit_count);
    ensure!(counts == expected, "(rows, unrelated commits) is {counts:?}, expected {expected:?}");
    engine.close()?;
    Ok(CommitDelay { row_count, transaction_time, max_unrelated_latency, peak_memory_mib })
}

/// `rounds` must not be empty. Memory is from the first round, because the allocator retains some.
pub fn format_commit_delays(rounds: &[CommitDelay]) -> String {
    let CommitDelay { row_count, peak_memory_mib, .. } = rounds[0];
    let time = compute_median_millis(rounds.iter().map(|round| round.transaction_time));
    let latency = compute_median_millis(rounds.iter().map(|round| round.max_unrelated_latency));
    format!(
        "{row_count} rows in {time:.0} ms, slowest unrelated commit {latency:.0} ms, peak {peak_memory_mib} MiB"
    )
}

pub struct Publish {
    latency: Duration,
    journal_bytes: usize,
}

/// Publishes `PAYLOAD_LEN` random bytes to `subscriber_count` inboxes, and reads them from each
/// after reopening.
pub fn measure_publish(dir: &Path, subscriber_count: usize) -> Result<Publish> {
    let names: Vec<_> = (0..subscriber_count).map(|index| format!("inbox-{index}")).collect();
    let open_engine = || {
        let inboxes = names.iter().map(|name| Inbox::new(name).pull());
        inboxes
            .fold(Engine::builder(dir.join("store")), |builder, inbox| builder.inbox(inbox))
            .open()
    };
    let engine = open_engine()?;
    engine.transact(|tx| names.iter().try_for_each(|name| tx.subscribe(TOPIC, name)))?;
    let mut rng = fastrand::Rng::with_seed(0);
    let payload: Vec<_> = repeat_with(|| rng.u8(..)).take(PAYLOAD_LEN).collect();
    let envelope = Envelope::new(MessageId::new("large")?, payload.clone());

    let (first_commit, start) = (engine.stats().commits + 1, Instant::now());
    engine.transact(|tx| tx.publish(TOPIC, &envelope))?;
    let latency = start.elapsed();
    let commits = first_commit..=engine.stats().commits;
    let journal_bytes = count_journal_bytes(&engine, &dir.join("copy"), commits)?;
    engine.close()?;

    let engine = open_engine()?;
    for name in &names {
        let lease = engine.puller(name)?.receive_timeout(Duration::ZERO)?;
        let lease = lease.with_context(|| format!("{name} has no message"))?;
        ensure!(
            lease.message().envelope.payload()[..] == payload,
            "{name} has a different payload"
        );
    }
    engine.close()?;
    Ok(Publish { latency, journal_bytes })
}

/// Returns the total size of the journal records of `commits`. It reads a copy of the idle store,
/// because `read_journal` needs a closed store, and closing recycles segments.
fn count_journal_bytes(
    engine: &Engine,
    copy_dir: &Path,
    commits: RangeInclusive<u64>,
) -> Result<usize> {
    fs::create_dir(copy_dir)?;
    for entry in fs::read_dir(engine.dir())? {
        let entry = entry?;
        // A segment that is being preallocated can be renamed during the listing.
        if let Err(error) = fs::copy(entry.path(), copy_dir.join(entry.file_name()))
            && error.kind() != ErrorKind::NotFound
        {
            return Err(error.into());
        }
    }
    let mut record_sizes = Vec::new();
    Engine::builder(copy_dir).read_journal(|record| {
        record_sizes.extend(commits.contains(&record.commit).then_some(record.bytes));
        ControlFlow::Continue(())
    })?;
    ensure!(
        record_sizes.len() == commits.clone().count(),
        "a checkpoint has removed some of the commits {commits:?} from the journal"
    );
    Ok(record_sizes.iter().sum())
}

pub fn format_publishes(rounds: &[Publish]) -> String {
    let latency = compute_median_millis(rounds.iter().map(|round| round.latency));
    let bytes = compute_median(rounds.iter().map(|round| round.journal_bytes as f64));
    let ratio = bytes / PAYLOAD_LEN as f64;
    format!("{latency:.1} ms, {bytes:.0} journal bytes, {ratio:.2}× the payload")
}

fn compute_median_millis(durations: impl Iterator<Item = Duration>) -> f64 {
    compute_median(durations.map(|duration| duration.as_secs_f64() * 1e3))
}
