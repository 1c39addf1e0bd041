//! Helpers shared by the commands.

use std::collections::VecDeque;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use onceward::{MessageId, Ticket};
use tempfile::TempDir;

use crate::client::MAX_IN_FLIGHT;
use crate::workload;

#[derive(Args)]
pub struct DiskOptions {
    /// A directory on the disk to measure; each run creates and removes a subdirectory
    // Not the system's temporary directory, which is often in memory, where a sync does no I/O.
    #[arg(long, default_value = concat!(env!("CARGO_MANIFEST_DIR"), "/target"))]
    dir: PathBuf,
}

impl DiskOptions {
    /// Runs `work` in a new subdirectory, and then removes the subdirectory.
    pub fn with_temp_dir<T>(&self, work: impl FnOnce(&Path) -> Result<T>) -> Result<T> {
        fs::create_dir_all(&self.dir)
            .with_context(|| format!("creating {}", self.dir.display()))?;
        let dir = TempDir::with_prefix_in("peers-", &self.dir)?;
        let result = work(dir.path())?;
        dir.close()?;
        // Sync the removal, so that the next run's first sync does not include it.
        fs::File::open(&self.dir)?.sync_all()?;
        Ok(result)
    }
}

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum IdFormat {
    /// 32 digits, counting up
    Sequential,
    /// 32 random letters
    Random,
    /// A path of 160 bytes that ends in those letters
    Long,
}

impl IdFormat {
    pub fn make_id(self, n: u64) -> onceward::Result<MessageId> {
        const PATH: &str = "tenants/northern-europe-wholesale/regions/eu-north-1/warehouses/stockholm-central/\
                            orders/2031/line-items/reservations/attempts/";
        let letters = workload::make_id(n);
        let letters = str::from_utf8(&letters).unwrap_or_default();
        match self {
            Self::Sequential => MessageId::new(format!("{n:032}")),
            Self::Random => MessageId::new(letters),
            Self::Long => format!("{PATH}{letters}").parse(),
        }
    }
}

/// Submits one commit for each of `numbers`, with up to `MAX_IN_FLIGHT` in flight. Fails if `check`
/// returns `false` for a result.
pub fn run_pipelined<T>(
    numbers: impl IntoIterator<Item = u64>,
    mut submit: impl FnMut(u64) -> onceward::Result<Ticket<T>>,
    mut check: impl FnMut(T) -> bool,
) -> Result<()> {
    let mut in_flight = VecDeque::with_capacity(MAX_IN_FLIGHT);
    let mut wait_and_check = |ticket: Ticket<T>| {
        check(ticket.wait()?).then_some(()).context("a commit returned an unexpected result")
    };
    for n in numbers {
        if in_flight.len() == MAX_IN_FLIGHT
            && let Some(oldest) = in_flight.pop_front()
        {
            wait_and_check(oldest)?;
        }
        in_flight.push_back(submit(n)?);
    }
    in_flight.into_iter().try_for_each(wait_and_check)
}

/// Runs `work`, which performs `count` operations, and returns operations per second.
pub fn measure_rate(count: u64, work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let start = Instant::now();
    work()?;
    Ok(count as f64 / start.elapsed().as_secs_f64())
}

/// Returns the median of `values`, which must not be empty.
pub fn compute_median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut sorted = Vec::from_iter(values);
    sorted.sort_by(f64::total_cmp);
    sorted[(sorted.len() - 1) / 2].midpoint(sorted[sorted.len() / 2])
}

pub fn parse_seconds(text: &str) -> Result<Duration> {
    let seconds: f64 = text.parse()?;
    ensure!((0.01..=86_400.0).contains(&seconds), "must be between 0.01 and 86400");
    Ok(Duration::from_secs_f64(seconds))
}

/// Runs `command`, and returns its standard output. Fails unless it exits successfully.
pub fn run_to_completion(command: &mut Command) -> Result<Vec<u8>> {
    let output = command.output().with_context(|| format!("starting {command:?}"))?;
    let stderr = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{command:?} failed with {}: {stderr}", output.status);
    Ok(output.stdout)
}

/// Returns the number after `label` in a Linux status file, such as `VmHWM:` in
/// `/proc/self/status`.
pub fn read_proc_value(file: impl AsRef<Path>, label: &str) -> Result<u64> {
    let text = fs::read_to_string(file)?;
    let value = text.lines().find_map(|line| line.strip_prefix(label)?.split_whitespace().next());
    Ok(value.with_context(|| format!("the status file has no {label} line"))?.parse()?)
}

/// Returns resident memory in MiB: the current size for `VmRSS:`, and the peak for `VmHWM:`.
pub fn read_memory_mib(label: &str) -> Result<u64> {
    Ok(read_proc_value("/proc/self/status", label)? >> 10)
}

/// Returns the bytes allocated to the files in `dir`.
pub fn measure_disk_usage(dir: &Path) -> Result<u64> {
    use std::os::unix::fs::MetadataExt;
    // A file can be renamed or deleted during the listing.
    Ok(fs::read_dir(dir)?
        .filter_map(|entry| entry.ok()?.metadata().ok())
        .map(|file| file.blocks() * 512)
        .sum())
}
