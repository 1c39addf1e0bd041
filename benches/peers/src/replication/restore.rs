//! Lag under a fixed write rate, and the time to restore, beside Litestream on SQLite.

use std::net::SocketAddr;
use std::path::Path;
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use futures_util::{StreamExt, TryStreamExt};
use onceward::{Engine, Raw, Table};
use onceward_replication::RestorePoint;
use onceward_replication::object_store::aws::AmazonS3Builder;
use onceward_replication::object_store::{ObjectStore, ObjectStoreExt};
use rusqlite::Connection;

use super::litestream::Litestream;
use super::minio::{ACCESS_KEY, BUCKET, SECRET_KEY, make_replication};
use super::proxy::Proxy;
use super::{MAX_LAG, Options, REQUEST_DELAY};
use crate::support::compute_median;

const ROWS: Table<u64, [u8], Raw> = Table::new("rows");
const ROWS_PER_BATCH: u64 = 10_000;
const WRITE_INTERVAL: Duration = Duration::from_millis(2);
const WRITE_COUNT: u64 = 2500;
/// The same as a restore's.
const CONCURRENT_DOWNLOADS: usize = 8;
const PREFIX: &str = "onceward";
/// What the names of Litestream's objects contain at the level that it writes first.
const LITESTREAM_LOG: &str = "/0000/";

fn make_value() -> [u8; 1000] {
    let mut value = [0; _];
    fastrand::fill(&mut value);
    value
}

/// Commits `WRITE_COUNT` rows from `first_key` on at a fixed rate, and prints their lag. A commit
/// counts as replicated at the end of the first write of a `log` object that starts after it.
fn measure_lag(
    name: &str,
    (proxy, log): (&Proxy, &str),
    first_key: u64,
    commit: impl Fn(u64) -> Result<()>,
) -> Result<()> {
    let (started_at, mut commit_times) = (Instant::now(), Vec::new());
    for index in 0..WRITE_COUNT {
        thread::sleep(
            (started_at + WRITE_INTERVAL * index as u32).saturating_duration_since(Instant::now()),
        );
        commit(first_key + index)?;
        commit_times.push(Instant::now());
    }
    let rate = WRITE_COUNT as f64 / started_at.elapsed().as_secs_f64();
    // Litestream's last upload is up to two intervals away.
    thread::sleep(Duration::from_secs(3));
    let puts = proxy.list_puts(log);
    let find_lag =
        |&time: &Instant| Some(puts.iter().find(|it| it.started_at >= time)?.finished_at - time);
    let mut lags: Vec<_> = commit_times.iter().filter_map(find_lag).collect();
    lags.sort();
    let worst = lags.last().context("nothing was replicated")?;
    println!(
        "lag of {name}, at {rate:.0} commits a second: median {:.0?}, worst {worst:.0?}",
        lags[lags.len() / 2]
    );
    Ok(())
}

/// Waits until Litestream has written its log, and then nothing for 8 seconds.
fn wait_until_uploads_end(proxy: &Proxy) -> Result<()> {
    let (mut put_count, deadline) = (None, Instant::now() + Duration::from_mins(5));
    while put_count.replace(proxy.list_puts("").len()) != Some(proxy.list_puts("").len())
        || proxy.list_puts(LITESTREAM_LOG).is_empty()
    {
        ensure!(Instant::now() < deadline, "Litestream has not uploaded the database");
        thread::sleep(Duration::from_secs(8));
    }
    Ok(())
}

fn measure_seconds(work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let started_at = Instant::now();
    work().map(|()| started_at.elapsed().as_secs_f64())
}

/// Downloads the parts of every snapshot, and returns their size.
fn download_parts(server: SocketAddr) -> Result<u64> {
    let store = AmazonS3Builder::new()
        .with_bucket_name(BUCKET)
        .with_endpoint(format!("http://{server}"))
        .with_allow_http(true)
        .with_access_key_id(ACCESS_KEY)
        .with_secret_access_key(SECRET_KEY)
        .build()?;
    let download = async |meta: onceward_replication::object_store::ObjectMeta| {
        let chunks = store.get(&meta.location).await?.into_stream();
        chunks.try_fold(0, async |size, chunk| Ok(size + chunk.len() as u64)).await
    };
    let parts = store.list(Some(&format!("{PREFIX}/parts").into())).map_ok(download);
    let sizes = parts.try_buffer_unordered(CONCURRENT_DOWNLOADS).boxed_local();
    Ok(tokio::runtime::Runtime::new()?
        .block_on(sizes.try_fold(0, async |sum, size| Ok(sum + size)))?)
}

impl Options {
    pub(super) fn measure_restore(&self, server: SocketAddr, dir: &Path) -> Result<()> {
        let proxy = Proxy::start(server, REQUEST_DELAY)?;
        self.replicate_onceward(&proxy, &dir.join("store"))?;
        let litestream = self.replicate_sqlite(&proxy, &dir.join("sqlite.db"))?;
        let (copy, mut rounds, mut snapshot_bytes) = (dir.join("copy"), Vec::new(), 0);
        for _ in 0..self.rounds.get() {
            let raw =
                measure_seconds(|| download_parts(proxy.address).map(|it| snapshot_bytes = it))?;
            let replication = make_replication(proxy.address, PREFIX);
            let ours = measure_seconds(|| {
                Ok(replication
                    .restore_copy(&Engine::builder(&copy), RestorePoint::Latest)
                    .map(drop)?)
            })?;
            let last_key = self.rows + WRITE_COUNT - 1;
            ensure!(
                Engine::open(&copy)?.snapshot()?.get(ROWS, &last_key)?.is_some(),
                "a row is missing"
            );
            fs::remove_dir_all(&copy)?;
            fs::create_dir(&copy)?;
            let theirs = measure_seconds(|| litestream.restore(&copy.join("sqlite.db")))?;
            let query = "SELECT max(key) FROM rows";
            let found: i64 =
                Connection::open(copy.join("sqlite.db"))?.query_row(query, (), |row| row.get(0))?;
            ensure!(found as u64 == last_key + WRITE_COUNT, "Litestream's last row is {found}");
            fs::remove_dir_all(&copy)?;
            rounds.push([raw, ours, theirs]);
        }
        let [raw, ours, theirs] =
            [0, 1, 2].map(|index| compute_median(rounds.iter().map(|it| it[index])));
        println!(
            "restore of {} MB: download alone {raw:.2} s, onceward {ours:.2} s, Litestream {theirs:.2} s",
            snapshot_bytes / 1_000_000
        );
        println!(
            "rate / download's: {:.2}×, time / Litestream's: {:.2}×",
            raw / ours,
            ours / theirs
        );
        Ok(())
    }

    fn list_batches(&self) -> impl Iterator<Item = std::ops::Range<u64>> {
        (0..self.rows)
            .step_by(ROWS_PER_BATCH as usize)
            .map(|start| start..self.rows.min(start + ROWS_PER_BATCH))
    }

    fn replicate_onceward(&self, proxy: &Proxy, dir: &Path) -> Result<()> {
        let engine = Engine::open(dir)?;
        for keys in self.list_batches() {
            engine.transact(|tx| {
                keys.clone().try_for_each(|key| tx.put(ROWS, &key, &make_value()))
            })?;
        }
        engine.close()?;
        let (replication, started_at) = (make_replication(proxy.address, PREFIX), Instant::now());
        let engine = Engine::builder(dir).replication(replication.low_latency(MAX_LAG)).open()?;
        println!("first snapshot of onceward: {:.1?}", started_at.elapsed());
        measure_lag("onceward", (proxy, "/log/"), self.rows, |key| {
            Ok(engine.transact(|tx| tx.put(ROWS, &key, &make_value()))?)
        })?;
        Ok(engine.close()?)
    }

    fn replicate_sqlite(&self, proxy: &Proxy, path: &Path) -> Result<Litestream> {
        let database = Connection::open(path)?;
        database.execute_batch(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA busy_timeout = 60000;
             CREATE TABLE rows (key INTEGER PRIMARY KEY, value BLOB)",
        )?;
        let insert = |key: u64| {
            database
                .prepare_cached("INSERT INTO rows VALUES (?, ?)")?
                .execute((key as i64, make_value()))?;
            Ok(())
        };
        for mut keys in self.list_batches() {
            database.execute_batch("BEGIN")?;
            keys.try_for_each(insert)?;
            database.execute_batch("COMMIT")?;
        }
        let mut first_key = self.rows;
        for (name, interval) in
            [("Litestream", None), ("Litestream with intervals of 20 ms", Some(REQUEST_DELAY))]
        {
            let _process = Litestream::configure(path, proxy.address, interval)?.start()?;
            // Its first snapshot and the compactions of that must not count as lag.
            wait_until_uploads_end(proxy)?;
            measure_lag(name, (proxy, LITESTREAM_LOG), first_key, insert)?;
            first_key += WRITE_COUNT;
            // The process is killed next, and the restore must find every row.
            wait_until_uploads_end(proxy)?;
        }
        Litestream::configure(path, proxy.address, None)
    }
}
