//! One timed run of one system: create, submit relays, drain, reopen and check.

use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use hdrhistogram::Histogram;

use crate::check::Expected;
use crate::client::Client;
use crate::mode::Mode;
use crate::report::Summary;
use crate::system::System;

/// A delay after preloading, so that the preload's writes do not count against a disk's bandwidth
/// quota during the run.
const PRELOAD_COOLDOWN: Duration = Duration::from_millis(500);
const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// The time without a checkpoint after which a run fails.
const CHECKPOINT_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Trial {
    pub mode: Mode,
    /// The minimum time for which relays are submitted.
    pub duration: Duration,
    /// The minimum number of checkpoints in a sustained run, excluding the final drain.
    pub checkpoints: u64,
    /// Arrivals per second, in the paced mode.
    pub rate: Option<f64>,
}

pub struct ClientResults {
    pub start: Instant,
    /// Each client's latencies in nanoseconds.
    pub latencies: Vec<Histogram<u64>>,
}

impl Trial {
    /// Measures `S` in the empty directory `dir`, then reopens the store and checks its contents.
    pub fn run<S: System>(&self, dir: &Path) -> Result<Summary> {
        self.run_with_clients::<S>(dir, Self::run_threads)
    }

    /// Like [`run`](Self::run), but `run_clients` submits the relays.
    pub fn run_with_clients<S: System>(
        &self,
        dir: &Path,
        run_clients: fn(&Self, &S) -> Result<ClientResults>,
    ) -> Result<Summary> {
        let system = S::create(dir, self.mode).context("preloading")?;
        let (summary, commit_counts) = self.measure_with_clients(system, run_clients)?;
        let expected = Expected::from_commit_counts(&commit_counts);
        let contents = S::read_contents(dir, &expected.ids).context("reopening")?;
        expected.check(contents).context("the check after reopening failed")?;
        Ok(summary)
    }

    /// Measures a preloaded `system`, and also returns how many relays each client committed.
    pub fn measure_system<S: System>(&self, system: S) -> Result<(Summary, Vec<u64>)> {
        self.measure_with_clients(system, Self::run_threads)
    }

    fn measure_with_clients<S: System>(
        &self,
        system: S,
        run_clients: fn(&Self, &S) -> Result<ClientResults>,
    ) -> Result<(Summary, Vec<u64>)> {
        thread::sleep(PRELOAD_COOLDOWN);
        let earlier_counters = system.read_counters();
        let ClientResults { start, latencies } = run_clients(self, &system)?;
        let counters =
            system.read_counters().zip(earlier_counters).map(|(now, earlier)| now - earlier);
        if self.mode.is_sustained() {
            system.drain().context("draining")?;
        }
        let elapsed = start.elapsed();
        system.close().context("closing")?;
        let commit_counts = latencies.iter().map(Histogram::len).collect();
        Ok((Summary::new(&latencies.into_iter().sum(), elapsed, counters), commit_counts))
    }

    /// Runs each client to completion on its own thread.
    pub fn run_threads<S: System>(&self, system: &S) -> Result<ClientResults> {
        let (start, stop) = (&OnceLock::new(), &AtomicBool::new(false));
        thread::scope(|scope| {
            let spawn = |index| {
                scope.spawn(move || {
                    let mut client = Client::new(self.mode, index, stop)?;
                    let start = *start.wait();
                    match (self.mode, self.rate) {
                        (Mode::Paced, Some(rate)) => {
                            client.run_paced(system, start, self.duration, rate)
                        }
                        (Mode::Pipelined, _) => client.run_pipelined(system),
                        _ => client.run_blocking(system),
                    }?;
                    anyhow::Ok(client.latencies)
                })
            };
            let clients: Vec<_> = (0..self.mode.client_count()).map(spawn).collect();
            let start = *start.get_or_init(Instant::now);
            let wait_result =
                self.wait_for_run_end(system, || clients.iter().any(|client| client.is_finished()));
            stop.store(true, Ordering::Relaxed);
            let latencies =
                clients.into_iter().map(|client| client.join().expect("a client panicked"));
            let latencies = latencies.collect::<Result<_>>()?;
            wait_result.map(|()| ClientResults { start, latencies })
        })
    }

    /// Sleeps until the run has reached its minimum duration and checkpoint count, or
    /// `has_client_exited` returns `true`.
    fn wait_for_run_end(
        &self,
        system: &impl System,
        has_client_exited: impl Fn() -> bool,
    ) -> Result<()> {
        let wait_until = |condition: &dyn Fn() -> bool, deadline: Instant| loop {
            if condition() || has_client_exited() {
                return true;
            }
            if Instant::now() >= deadline {
                return false;
            }
            thread::sleep(POLL_INTERVAL);
        };
        let count_checkpoints = || system.read_counters().map(|counters| counters.checkpoints);
        let before = count_checkpoints().filter(|_| self.mode.is_sustained());
        wait_until(&|| false, Instant::now() + self.duration);
        let Some(before) = before else { return Ok(()) };
        for count in (before..).skip(1).take(self.checkpoints as usize) {
            let reached = || count_checkpoints() >= Some(count);
            ensure!(
                wait_until(&reached, Instant::now() + CHECKPOINT_TIMEOUT),
                "no checkpoint in {CHECKPOINT_TIMEOUT:?}"
            );
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicU64;

    use super::*;
    use crate::system::{Contents, Counters};
    use crate::workload::{Id, Relay};

    const RELAYS_PER_CHECKPOINT: u64 = 100;

    /// A system that takes 1 ms per relay and stores nothing.
    #[derive(Default)]
    struct NullSystem(AtomicU64);

    impl System for NullSystem {
        type Ticket = ();

        fn create(_: &Path, _: Mode) -> Result<Self> {
            Ok(Self::default())
        }

        fn submit(&self, _: &Relay) -> Result<()> {
            thread::sleep(Duration::from_millis(1));
            self.0.fetch_add(1, Ordering::Relaxed);
            Ok(())
        }

        fn wait(&self, (): ()) -> Result<()> {
            Ok(())
        }

        fn drain(&self) -> Result<()> {
            Ok(())
        }

        fn read_counters(&self) -> Option<Counters> {
            let checkpoints = self.0.load(Ordering::Relaxed) / RELAYS_PER_CHECKPOINT;
            Some(Counters { checkpoints, ..Counters::default() })
        }

        fn close(self) -> Result<()> {
            Ok(())
        }

        fn read_contents(_: &Path, ids: &[Id]) -> Result<Contents> {
            Ok(Contents::Store { known: vec![false; ids.len()], counter_sum: 0, sends: Vec::new() })
        }
    }

    fn make_trial(mode: Mode) -> Trial {
        Trial { mode, duration: Duration::from_millis(50), checkpoints: 3, rate: Some(4000.0) }
    }

    #[test]
    fn a_sustained_run_continues_until_the_minimum_checkpoint_count() {
        let (_, commit_counts) =
            make_trial(Mode::Pipelined).measure_system(NullSystem::default()).unwrap();
        assert!(commit_counts[0] >= 3 * RELAYS_PER_CHECKPOINT);
    }

    #[test]
    fn a_paced_run_skips_no_arrival() {
        let (_, commit_counts) =
            make_trial(Mode::Paced).measure_system(NullSystem::default()).unwrap();
        assert_eq!(commit_counts.iter().sum::<u64>(), 200);
    }

    #[test]
    fn a_store_that_loses_relays_gets_no_result() {
        assert!(make_trial(Mode::Threads8).run::<NullSystem>(Path::new("")).is_err());
    }
}
