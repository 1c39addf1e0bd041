//! The relay with replication, and the takeover of a standby.

use std::net::SocketAddr;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use onceward::Engine;
use onceward_replication::object_store::memory::InMemory;
use onceward_replication::object_store::throttle::{ThrottleConfig, ThrottledStore};
use onceward_replication::{Progress, Replication};

use super::minio::make_replication;
use super::proxy::Proxy;
use super::{MAX_LAG, Options, REQUEST_DELAY};
use crate::check::Expected;
use crate::mode::Mode;
use crate::report::Summary;
use crate::support::compute_median;
use crate::system::System;
use crate::systems::onceward::Onceward;
use crate::trial::Trial;

const LEASE: Duration = Duration::from_secs(2);

fn make_prefix() -> String {
    format!("store-{:x}", fastrand::u64(..))
}

/// A bucket that takes no CPU from the engine, as a remote one does not.
fn make_memory_replication() -> Replication {
    let config = ThrottleConfig { wait_put_per_call: REQUEST_DELAY, ..ThrottleConfig::default() };
    Replication::with_store(Arc::new(ThrottledStore::new(InMemory::new(), config)))
}

impl Options {
    /// Runs the relay, and checks the replica's contents if there is one.
    fn run_relay(
        &self,
        mode: Mode,
        replication: Option<Replication>,
        checkpoints: u64,
    ) -> Result<Summary> {
        let trial = Trial { mode, duration: self.seconds, checkpoints, rate: None };
        let Some(replication) = replication else {
            return self.disk.with_temp_dir(|dir| trial.run::<Onceward>(dir));
        };
        self.disk.with_temp_dir(|dir| {
            let builder = Engine::builder(dir.join("store")).replication(replication.clone());
            let (summary, commit_counts) = trial.measure_system(Onceward::open(builder)?)?;
            replication.restore_copy(
                &Engine::builder(dir.join("copy")),
                onceward_replication::RestorePoint::Latest,
            )?;
            let expected = Expected::from_commit_counts(&commit_counts);
            expected.check(Onceward::read_contents(&dir.join("copy"), &expected.ids)?)?;
            Ok(summary)
        })
    }

    pub(super) fn measure_low_latency(&self, server: SocketAddr) -> Result<()> {
        let proxy = Proxy::start(server, REQUEST_DELAY)?;
        for mode in [Mode::Threads1, Mode::Threads64, Mode::Pipelined] {
            let mut rounds = Vec::new();
            for _ in 0..self.rounds.get() {
                let replications = [
                    None,
                    Some(make_memory_replication()),
                    Some(make_replication(proxy.address, &make_prefix())),
                ];
                let run = |it: Option<Replication>| {
                    self.run_relay(mode, it.map(|it| it.low_latency(MAX_LAG)), 3)
                };
                rounds.push(replications.into_iter().map(run).collect::<Result<Vec<_>>>()?);
            }
            let baseline =
                Summary::median(&rounds.iter().map(|round| round[0]).collect::<Vec<_>>());
            println!(
                "{mode}, not replicated: {:.0}/s, median {:.0} µs",
                baseline.tx_per_s, baseline.p50_us
            );
            for (index, bucket) in [(1, "memory"), (2, "MinIO")] {
                let compute_ratio = |get: fn(&Summary) -> f64| {
                    compute_median(rounds.iter().map(|it| get(&it[index]) / get(&it[0])))
                };
                let (rate, latency) =
                    (compute_ratio(|it| it.tx_per_s), compute_ratio(|it| it.p50_us));
                println!("{mode}, low latency, {bucket}: rate {rate:.2}×, median {latency:.2}×");
            }
        }
        Ok(())
    }

    pub(super) fn measure_default_mode(&self, server: SocketAddr) -> Result<()> {
        for mode in [Mode::Threads1, Mode::Threads64, Mode::Pipelined] {
            let proxy = Proxy::start(server, REQUEST_DELAY)?;
            let summary =
                self.run_relay(mode, Some(make_replication(proxy.address, &make_prefix())), 0)?;
            let puts = proxy.list_puts("/log/");
            let request_us = compute_median(
                puts.iter().map(|it| (it.finished_at - it.started_at).as_secs_f64() * 1e6),
            );
            let count_in_second = |index: usize| {
                puts[index..].partition_point(|it| {
                    it.started_at < puts[index].started_at + Duration::from_secs(1)
                })
            };
            println!(
                "{mode}, default: {:.0}/s, median {:.1} ms or {:.2} requests, at most {} requests a second",
                summary.tx_per_s,
                summary.p50_us / 1e3,
                summary.p50_us / request_us,
                (0..puts.len()).map(count_in_second).max().unwrap_or(0),
            );
        }
        Ok(())
    }

    pub(super) fn measure_takeover(&self, server: SocketAddr) -> Result<()> {
        for is_closed in [false, true] {
            let run = |_| self.disk.with_temp_dir(|dir| self.run_takeover(server, dir, is_closed));
            let delays = (0..self.rounds.get()).map(run).collect::<Result<Vec<_>>>()?;
            let event = if is_closed { "the primary's close" } else { "the end of the lease" };
            println!("takeover after {event}: {delays:.2?}");
        }
        Ok(())
    }

    /// Returns the time from the end of a busy primary's epoch until the standby's `open` returns,
    /// with its first commits replicated.
    fn run_takeover(
        &self,
        server: SocketAddr,
        dir: &std::path::Path,
        is_closed: bool,
    ) -> Result<Duration> {
        let (prefix, proxy) = (make_prefix(), Proxy::start(server, REQUEST_DELAY)?);
        let replication = make_replication(proxy.address, &prefix).lease(LEASE).timeout(LEASE);
        let primary =
            Onceward::open(Engine::builder(dir.join("primary")).replication(replication))?;
        let (sender, is_following) = std::sync::mpsc::channel();
        let replication = make_replication(Proxy::start(server, REQUEST_DELAY)?.address, &prefix)
            .standby()
            .on_progress(move |progress| {
                if matches!(progress, Progress::Following { .. }) {
                    let _ = sender.send(());
                }
            });
        let builder = Engine::builder(dir.join("standby")).replication(replication);
        let standby = thread::spawn(move || builder.open().map(|engine| (Instant::now(), engine)));
        is_following.recv()?;

        let trial =
            Trial { mode: Mode::Pipelined, duration: self.seconds, checkpoints: 0, rate: None };
        trial.run_threads(&primary)?;
        if is_closed {
            primary.clone().close()?
        } else {
            proxy.cut()
        }
        let (opened_at, engine) = standby.join().expect("the standby panicked")?;
        ensure!(
            engine.replication_status().is_some_and(|it| it.epoch == 2),
            "it did not take over"
        );
        let last_write = proxy.list_puts("/log/").pop().context("nothing was replicated")?;
        Ok(opened_at - last_write.started_at - if is_closed { Duration::ZERO } else { LEASE })
    }
}
