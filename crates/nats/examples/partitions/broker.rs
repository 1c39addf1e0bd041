//! A `nats-server` child process on a free loopback port. The tests and the benchmark use it too.

use std::net::Ipv4Addr;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use onceward::BoxError;
use tempfile::TempDir;

/// Debian installs the server here, which is not on every user's `PATH`.
const DEBIAN_SBIN_DIRECTORY: &str = "/usr/sbin";
/// Makes the server choose a free port.
const ANY_PORT: &str = "-1";

/// A child process that is killed with `SIGKILL` on drop.
pub struct Process(pub Child);

impl Process {
    pub fn kill(&mut self) {
        // These calls fail only if the process has already exited.
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

pub struct Broker {
    pub process: Process,
    pub url: String,
    pub dir: TempDir,
}

impl Broker {
    /// Starts a server with JetStream enabled, and with `config` as its configuration file.
    pub fn start(config: &str) -> Result<Self, BoxError> {
        Self::start_at(Ipv4Addr::LOCALHOST, "broker", config)
    }

    /// Like [`start`](Self::start), on the loopback address `host` and with the server name `name`.
    pub fn start_at(host: Ipv4Addr, name: &str, config: &str) -> Result<Self, BoxError> {
        let dir = tempfile::tempdir()?;
        let config = format!("host: \"{host}\"\nserver_name: {name}\n{config}");
        fs::write(dir.path().join("nats.conf"), config)?;
        let (process, url) = spawn_server(dir.path(), ANY_PORT)?;
        Ok(Self { process, url, dir })
    }

    /// Kills the server if it is running, and starts it with the same port and files.
    pub fn restart(&mut self) -> Result<(), BoxError> {
        self.process.kill();
        let (_, port) =
            self.url.rsplit_once(':').ok_or_else(|| format!("URL {:?} has no port", self.url))?;
        (self.process, _) = spawn_server(self.dir.path(), port)?;
        Ok(())
    }
}

/// Returns the process and its URL, which the server writes to a file once it is listening.
fn spawn_server(dir: &Path, port: &str) -> Result<(Process, String), BoxError> {
    let child = Command::new("nats-server")
        .env("PATH", format!("{}:{DEBIAN_SBIN_DIRECTORY}", env::var("PATH")?))
        .args(["--port", port, "--config", "nats.conf", "--log", "log"])
        .args(["--jetstream", "--store_dir", ".", "--ports_file_dir", "."])
        .current_dir(dir)
        .stdin(Stdio::null())
        .spawn()
        .map_err(|error| format!("cannot start nats-server (is it installed?): {error}"))?;
    let (mut process, started_at) = (Process(child), Instant::now());
    let ports_file = dir.join(format!("nats-server_{}.ports", process.0.id()));
    while process.0.try_wait()?.is_none() && started_at.elapsed() < Duration::from_secs(120) {
        let ports = serde_json::from_slice(&fs::read(&ports_file).unwrap_or_default());
        if let Some(url) = ports.unwrap_or(serde_json::Value::Null)["nats"][0].as_str() {
            return Ok((process, url.to_owned()));
        }
        thread::sleep(Duration::from_millis(10));
    }
    let log = fs::read_to_string(dir.join("log")).unwrap_or_default();
    Err(format!("nats-server did not start:\n{log}").into())
}
