//! The `ledger` command: the ledger example's rate, memory and disk writes on a small and a large
//! input file. Linux only.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufWriter, Write};
use std::num::{NonZeroU64, NonZeroUsize};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Args;
use serde::Deserialize;

use crate::support::{DiskOptions, compute_median, read_proc_value, run_to_completion};

const ACCOUNT_COUNT: u32 = 10_000;
const POLL_INTERVAL: Duration = Duration::from_millis(10);

#[derive(Args)]
pub struct Options {
    /// A release build of `examples/ledger`
    #[arg(long)]
    program: PathBuf,
    /// Transfers in each input file. Rates are compared with the first
    #[arg(long, value_delimiter = ',', default_value = "200000,2000000")]
    transfers: Vec<NonZeroU64>,
    /// Rounds to take the median of
    #[arg(long, default_value = "3")]
    rounds: NonZeroUsize,
    #[command(flatten)]
    disk: DiskOptions,
}

struct Measurement {
    rate: f64,
    peak_memory_mib: f64,
    /// Bytes written to disk for each byte of input.
    write_amplification: f64,
}

impl Options {
    pub fn run(&self) -> Result<()> {
        let mut results: Vec<_> = self.transfers.iter().map(|count| (count, Vec::new())).collect();
        for round in 1..=self.rounds.get() {
            for (count, rounds) in &mut results {
                let measurement =
                    self.disk.with_temp_dir(|dir| self.run_trial(dir, count.get()))?;
                eprintln!("round {round}: {count} transfers, {:.0}/s", measurement.rate);
                rounds.push(measurement);
            }
        }
        println!("transfers  transfers/s  of the first  peak MiB  bytes written per input byte");
        let mut first_rate = None;
        for (count, rounds) in results {
            let rate = compute_median(rounds.iter().map(|round| round.rate));
            let percentage = 100.0 * rate / *first_rate.get_or_insert(rate);
            let memory = compute_median(rounds.iter().map(|round| round.peak_memory_mib));
            let written = compute_median(rounds.iter().map(|round| round.write_amplification));
            println!("{count:>9}{rate:>13.0}{percentage:>13.0}%{memory:>10.0}{written:>30.1}");
        }
        Ok(())
    }

    fn run_trial(&self, dir: &Path, transfer_count: u64) -> Result<Measurement> {
        let (input_path, store_dir) = (dir.join("transfers.jsonl"), dir.join("ledger"));
        let expected = write_transfers(&input_path, transfer_count)?;
        let input = File::open(input_path)?;
        let input_bytes = input.metadata()?.len();

        // A process's I/O counters include those of the children that it has reaped.
        let read_written_bytes = || read_proc_value("/proc/self/io", "write_bytes:");
        let (written_before, start) = (read_written_bytes()?, Instant::now());
        let peak_memory_kib = run_and_sample_memory(
            Command::new(&self.program).arg(&store_dir).stdin(input).stdout(Stdio::null()),
        )?;
        let measurement = Measurement {
            rate: transfer_count as f64 / start.elapsed().as_secs_f64(),
            peak_memory_mib: peak_memory_kib as f64 / 1024.0,
            write_amplification: (read_written_bytes()? - written_before) as f64
                / input_bytes as f64,
        };

        let output = run_to_completion(Command::new(&self.program).arg(store_dir).arg("--audit"))?;
        let audit: Audit = serde_json::from_slice(&output).context("parsing the audit")?;
        audit.check(&expected)?;
        Ok(measurement)
    }
}

/// Runs `command` until it exits, and returns the last sample of its peak resident memory in KiB.
fn run_and_sample_memory(command: &mut Command) -> Result<u64> {
    let mut child = command.spawn().with_context(|| format!("starting {command:?}"))?;
    let (status_path, mut peak_kib) = (format!("/proc/{}/status", child.id()), 0);
    loop {
        // The status file of a process that has exited has no memory fields.
        peak_kib = read_proc_value(&status_path, "VmHWM:").unwrap_or(peak_kib);
        if let Some(status) = child.try_wait()? {
            ensure!(status.success(), "{command:?} failed with {status}");
            return Ok(peak_kib);
        }
        thread::sleep(POLL_INTERVAL);
    }
}

/// The output of `ledger --audit`.
#[derive(Default, Deserialize)]
struct Audit {
    balances: BTreeMap<String, i64>,
    #[serde(flatten)]
    totals: Totals,
}

#[derive(Debug, Default, Deserialize, PartialEq)]
struct Totals {
    applied: u64,
    receipts: u64,
    receipt_total: i64,
    memo_crc: u64,
    pending: u64,
    dead: u64,
}

impl Audit {
    fn check(&self, expected: &Self) -> Result<()> {
        let (totals, expected_totals) = (&self.totals, &expected.totals);
        ensure!(
            totals == expected_totals,
            "the audit has {totals:?}, expected {expected_totals:?}"
        );
        ensure!(self.balances == expected.balances, "the audit's balances differ from the input's");
        Ok(())
    }
}

/// Writes `count` seeded transfers to `path` as JSON Lines, and returns the expected audit.
fn write_transfers(path: &Path, count: u64) -> Result<Audit> {
    let mut file = BufWriter::new(File::create_new(path)?);
    let (mut rng, mut audit) = (fastrand::Rng::with_seed(0), Audit::default());
    for _ in 0..count {
        let id = uuid::Builder::from_random_bytes(rng.u128(..).to_le_bytes()).into_uuid();
        let [from, to] = [(); 2].map(|()| format!("account-{:05}", rng.u32(..ACCOUNT_COUNT)));
        let amount = rng.i64(1..100_000);
        let memo = format!("payment of invoice {:010}, order {:010}", rng.u32(..), rng.u32(..));
        writeln!(
            file,
            r#"{{"id":"{id}","from":"{from}","to":"{to}","amount":{amount},"memo":"{memo}"}}"#
        )?;
        *audit.balances.entry(from).or_default() -= amount;
        *audit.balances.entry(to).or_default() += amount;
        audit.totals.applied += 1;
        audit.totals.receipts += 1;
        audit.totals.receipt_total += amount;
        audit.totals.memo_crc += u64::from(crc32fast::hash(memo.as_bytes()));
    }
    // The input's writeback must not overlap the run.
    file.into_inner()?.sync_all()?;
    Ok(audit)
}
