//! Many ids in the deduplication window.

use std::ops::Bound;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;
use std::time::Instant;

use anyhow::{Result, ensure};
use onceward::{Answer, Engine};
use redb::ReadableDatabase;

use crate::support::{IdFormat, measure_disk_usage, measure_rate, read_memory_mib, run_pipelined};
use crate::workload::{self, Id};

const LOOKUP_COUNT: u64 = 500_000;
/// Ids left in the journal: most of one checkpoint interval, so that every store size replays the
/// same amount.
const JOURNAL_ID_COUNT: u64 = 200_000;

fn accept_ids(
    engine: &Engine,
    numbers: impl IntoIterator<Item = u64>,
    expected: &Answer,
) -> Result<()> {
    // A duplicate has an older `sent_at`, so that it does not extend its deduplication record.
    let is_new = *expected == Answer::Accepted;
    let sent_at =
        move |now| if is_new { now } else { now - std::time::Duration::from_secs(86_400) };
    let submit = |n| {
        let id = IdFormat::Random.make_id(n)?;
        engine.submit(|tx| tx.accept("in", &id, sent_at(tx.now())))
    };
    run_pipelined(numbers, submit, |answer| answer == *expected)
}

fn sample_existing_numbers(count: u64) -> impl Iterator<Item = u64> {
    let mut rng = fastrand::Rng::with_seed(1);
    (0..LOOKUP_COUNT).map(move |_| rng.u64(..count))
}

/// Fills the store with `count` ids, and exits the process without closing it.
pub fn fill_and_exit(dir: &Path, count: u64) -> Result<()> {
    let engine = Engine::open(dir)?;
    accept_ids(&engine, 0..count / 2, &Answer::Accepted)?;
    let new_rate = measure_rate(count - count / 2, || {
        accept_ids(&engine, count / 2..count, &Answer::Accepted)?;
        Ok(engine.checkpoint()?)
    })?;
    // The file is sparse, because redb doubles its size and fills the new half from the end.
    let index = std::fs::metadata(dir.join("index"))?;
    let [per_id, with_holes] =
        [index.blocks() * 512, index.len()].map(|bytes| bytes as f64 / count as f64);
    let (memory, disk) = (read_memory_mib("VmHWM:")?, measure_disk_usage(dir)? >> 20);
    println!(
        "{count} ids: second half {new_rate:.0}/s, peak {memory} MiB, disk {disk} MiB, index {per_id:.1} B an id ({with_holes:.1} with holes)"
    );
    let duplicates = measure_rate(LOOKUP_COUNT, || {
        accept_ids(&engine, sample_existing_numbers(count), &Answer::Duplicate)
    })?;
    println!("duplicates {duplicates:.0}/s, all answered right");
    accept_ids(&engine, count..count + JOURNAL_ID_COUNT, &Answer::Accepted)?;
    std::process::exit(0)
}

pub fn fill_and_reopen(dir: &Path, count: u64) -> Result<()> {
    let status = Command::new(std::env::current_exe()?)
        .args(["growth", "fill-ids", &count.to_string()])
        .arg(dir)
        .status()?;
    ensure!(status.success(), "filling the store failed: {status}");
    let start = Instant::now();
    let engine = Engine::open(dir)?;
    accept_ids(&engine, [0, count + JOURNAL_ID_COUNT - 1], &Answer::Duplicate)?;
    println!("reopened and answered in {:.0?}", start.elapsed());
    Ok(())
}

/// Measures lookups with redb's default cache of 1 GiB, in one read transaction.
pub fn bench_redb_lookups(dir: &Path, count: u64) -> Result<()> {
    const IDS: redb::TableDefinition<&Id, u64> = redb::TableDefinition::new("ids");
    let mut ids: Vec<_> = (0..count).map(workload::make_id).collect();
    ids.sort_unstable();
    let db = redb::Database::create(dir.join("redb"))?;
    let tx = db.begin_write()?;
    let mut table = tx.open_table(IDS)?;
    let mut end = table.upper_bound_mut(Bound::<&Id>::Unbounded)?;
    ids.iter().try_for_each(|id| end.insert_before(id, 0))?;
    end.close()?;
    drop(table);
    tx.commit()?;

    let table = db.begin_read()?.open_table(IDS)?;
    let is_known = |n| {
        Ok::<_, anyhow::Error>(redb::ReadableTable::get(&table, &workload::make_id(n))?.is_some())
    };
    let lookups = measure_rate(LOOKUP_COUNT, || {
        sample_existing_numbers(count).try_for_each(|n| {
            ensure!(is_known(n)?, "id number {n} is missing");
            Ok(())
        })
    })?;
    println!("{count} ids in plain redb: {lookups:.0} lookups/s");
    Ok(())
}
