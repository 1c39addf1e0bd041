//! Litestream, which must be on the `PATH`.

use std::fs;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};

use super::minio::{ACCESS_KEY, BUCKET, SECRET_KEY};
use crate::support::run_to_completion;

/// The configuration that replicates one database.
pub struct Litestream {
    database: PathBuf,
    config_file: PathBuf,
}

/// Dropping it kills the process.
pub struct ReplicationProcess(Child);

impl Litestream {
    /// `interval` replaces the default of one second between two checks, and between two uploads.
    pub fn configure(
        database: &Path,
        server: SocketAddr,
        interval: Option<Duration>,
    ) -> Result<Self> {
        let interval_ms = interval.map_or(1000, |it| it.as_millis());
        let config = format!(
            "dbs:
  - path: {database:?}
    monitor-interval: {interval_ms}ms
    replica:
      type: s3
      bucket: {BUCKET}
      path: litestream
      endpoint: http://{server}
      region: us-east-1
      force-path-style: true
      access-key-id: {ACCESS_KEY}
      secret-access-key: {SECRET_KEY}
      sync-interval: {interval_ms}ms
"
        );
        let config_file = database.with_extension("yml");
        fs::write(&config_file, config)?;
        Ok(Self { database: database.to_owned(), config_file })
    }

    fn make_command(&self, subcommand: &str) -> Command {
        let mut command = Command::new("litestream");
        command.args([subcommand, "-config"]).arg(&self.config_file);
        // Litestream 0.5 fails if a CA bundle is set, and the endpoint has no TLS.
        command.env("AWS_EC2_METADATA_DISABLED", "true").env_remove("AWS_CA_BUNDLE");
        command
    }

    pub fn start(&self) -> Result<ReplicationProcess> {
        let process = self.make_command("replicate").stdout(Stdio::null()).spawn();
        Ok(ReplicationProcess(process.context("starting `litestream`")?))
    }

    pub fn restore(&self, output_file: &Path) -> Result<()> {
        run_to_completion(
            self.make_command("restore").arg("-o").args([output_file, &self.database]),
        )
        .map(drop)
    }
}

impl Drop for ReplicationProcess {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
