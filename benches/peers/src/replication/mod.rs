//! The `replication` command: what replication costs, how soon a standby takes over, and lag and
//! restore time beside Litestream. Each request is delayed by `REQUEST_DELAY`.

mod commits;
mod litestream;
#[path = "../../../../crates/replication/examples/failover/minio.rs"]
mod minio;
mod proxy;
mod restore;

use std::num::NonZeroUsize;
use std::time::Duration;

use anyhow::Result;
use clap::{Args, ValueEnum};

use crate::support::{DiskOptions, parse_seconds};
use minio::Minio;

const REQUEST_DELAY: Duration = Duration::from_millis(20);
const MAX_LAG: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Part {
    /// The relay in the low-latency mode
    LowLatency,
    /// The relay in the default mode
    Default,
    /// A standby's takeover
    Takeover,
    /// Lag and restore time, beside Litestream
    Restore,
}

#[derive(Args)]
pub struct Options {
    /// What to measure [default: everything]
    #[arg(long, value_delimiter = ',')]
    parts: Vec<Part>,
    /// Duration of a run
    #[arg(long, default_value = "3", value_parser = parse_seconds)]
    seconds: Duration,
    /// Rounds to take the median of
    #[arg(long, default_value = "3")]
    rounds: NonZeroUsize,
    /// Rows of 1,000 random bytes in the store that is restored
    #[arg(long, default_value_t = 1_000_000)]
    rows: u64,
    #[command(flatten)]
    disk: DiskOptions,
}

impl Options {
    pub fn run(&self) -> Result<()> {
        let server = Minio::start()?;
        for part in if self.parts.is_empty() { Part::value_variants() } else { &self.parts } {
            match part {
                Part::LowLatency => self.measure_low_latency(server.address),
                Part::Default => self.measure_default_mode(server.address),
                Part::Takeover => self.measure_takeover(server.address),
                Part::Restore => {
                    self.disk.with_temp_dir(|dir| self.measure_restore(server.address, dir))
                }
            }?;
        }
        Ok(())
    }
}
