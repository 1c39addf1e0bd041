//! The `relay` command: which trials run, and in what order.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::num::{NonZeroU32, NonZeroUsize};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Args;
use clap::builder::PossibleValuesParser;

use crate::mode::Mode;
use crate::report::{Row, Summary};
use crate::support::{DiskOptions, parse_seconds};
use crate::systems::{Entry, SYSTEMS};
use crate::trial::Trial;

#[derive(Args)]
pub struct Options {
    /// Print a JSON object per result instead of a table
    #[arg(long)]
    json: bool,
    /// Systems to run
    #[arg(
        long,
        value_delimiter = ',',
        value_parser = PossibleValuesParser::new(SYSTEMS.iter().map(|entry| entry.name)),
        default_values = SYSTEMS.iter().filter(|entry| entry.is_default).map(|entry| entry.name),
    )]
    systems: Vec<String>,
    /// Modes to run
    #[arg(long, value_delimiter = ',', default_values_t = Mode::DEFAULT)]
    modes: Vec<Mode>,
    /// Rounds to take the median of
    #[arg(long, default_value = "3")]
    rounds: NonZeroUsize,
    #[command(flatten)]
    disk: DiskOptions,
    /// Minimum duration of a run
    #[arg(long, default_value = "3", value_parser = parse_seconds)]
    seconds: Duration,
    /// Minimum checkpoints in a sustained run, for systems that count them
    #[arg(long, default_value_t = 3)]
    checkpoints: u64,
    /// Duration of a paced run
    #[arg(long, default_value = "60", value_parser = parse_seconds)]
    paced_seconds: Duration,
    /// Arrivals per second in a paced run [default: half the best peer store's rate in threads-64]
    #[arg(long)]
    rate: Option<NonZeroU32>,
}

impl Options {
    pub fn run(&self) -> Result<()> {
        let mut modes: BTreeSet<_> = self.modes.iter().copied().collect();
        let mut rate = self.rate.map(|rate| f64::from(rate.get()));
        if modes.contains(&Mode::Paced) && rate.is_none() {
            let has_peer = self.select_entries(Mode::Threads64).any(Entry::is_peer_store);
            ensure!(has_peer, "the paced mode needs --rate, or a peer store to take the rate from");
            modes.insert(Mode::Threads64);
        }
        // Cargo reads its configuration from the working directory, not from the manifest's
        // directory.
        if option_env!("LIBSQLITE3_FLAGS").is_none() && self.is_selected("sqlite") {
            eprintln!("warning: SQLite was built without LIBSQLITE3_FLAGS; see the README");
        }

        let (mut rows, mut ratios) = (Vec::new(), Vec::new());
        for mode in modes {
            let duration = if mode == Mode::Paced { self.paced_seconds } else { self.seconds };
            let medians =
                self.run_rounds(&Trial { mode, duration, checkpoints: self.checkpoints, rate })?;
            if mode == Mode::Threads64 {
                let peers = medians.iter().filter(|(entry, _)| entry.is_peer_store());
                rate = rate.or(peers.map(|(_, summary)| summary.tx_per_s / 2.0).reduce(f64::max));
            }
            ratios.extend(format_ratios(mode, &medians));
            rows.extend(medians.into_iter().map(|(entry, summary)| entry.make_row(mode, summary)));
        }
        self.print_rows(&rows)?;
        // Standard output has only the rows, so that `plot` can read it.
        for line in ratios {
            eprintln!("{line}");
        }
        Ok(())
    }

    /// Runs `trial` on every system in each round, so that changes in disk or host speed affect all
    /// systems equally. Returns each system's medians.
    fn run_rounds(&self, trial: &Trial) -> Result<Vec<(&'static Entry, Summary)>> {
        let mut results: Vec<_> =
            self.select_entries(trial.mode).map(|entry| (entry, Vec::new())).collect();
        for round in 1..=self.rounds.get() {
            for (entry, rounds) in &mut results {
                let summary = self.disk.with_temp_dir(|dir| (entry.run)(trial, dir));
                let summary =
                    summary.with_context(|| format!("{} in {}", entry.name, trial.mode))?;
                eprintln!("round {round}: {}", entry.make_row(trial.mode, summary));
                rounds.push(summary);
            }
        }
        Ok(results.into_iter().map(|(entry, rounds)| (entry, Summary::median(&rounds))).collect())
    }

    fn select_entries(&self, mode: Mode) -> impl Iterator<Item = &'static Entry> {
        SYSTEMS.iter().filter(move |entry| self.is_selected(entry.name) && entry.runs_in(mode))
    }

    fn is_selected(&self, name: &str) -> bool {
        self.systems.iter().any(|selected| selected == name)
    }

    fn print_rows(&self, rows: &[Row]) -> Result<()> {
        let mut out = io::stdout().lock();
        if !self.json {
            writeln!(out, "{}", Row::HEADING)?;
        }
        for row in rows {
            let line = if self.json { serde_json::to_string(row)? } else { row.to_string() };
            writeln!(out, "{line}")?;
        }
        Ok(())
    }
}

/// Compares onceward with the best peer store in `medians`, and with the baseline if that ran.
fn format_ratios(mode: Mode, medians: &[(&Entry, Summary)]) -> Vec<String> {
    let find_summary = |name| medians.iter().find(|(entry, _)| entry.name == name).map(|row| row.1);
    let Some(onceward) = find_summary("onceward") else { return Vec::new() };
    let peers = medians.iter().filter(|(entry, _)| entry.is_peer_store());
    let peer_ratio = if mode == Mode::Paced {
        let best = peers.min_by(|a, b| a.1.p999_us.total_cmp(&b.1.p999_us));
        best.map(|(entry, peer)| ("p99.9 latency", entry.name, onceward.p999_us / peer.p999_us))
    } else {
        let best = peers.max_by(|a, b| a.1.tx_per_s.total_cmp(&b.1.tx_per_s));
        best.map(|(entry, peer)| ("rate", entry.name, onceward.tx_per_s / peer.tx_per_s))
    };
    let baseline_ratio = find_summary("floor")
        .map(|baseline| ("median latency", "floor", onceward.p50_us / baseline.p50_us));
    peer_ratio
        .into_iter()
        .chain(baseline_ratio)
        .map(|(metric, name, ratio)| format!("{mode}: {metric}, onceward / {name}: {ratio:.2}×"))
        .collect()
}
