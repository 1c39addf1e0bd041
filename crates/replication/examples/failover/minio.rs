//! A MinIO server on loopback, with static credentials. `minio` must be on the `PATH`.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use onceward_replication::Replication;
use tempfile::TempDir;

pub const BUCKET: &str = "replicas";
pub const ACCESS_KEY: &str = "test";
pub const SECRET_KEY: &str = "testtest";
const START_TIMEOUT: Duration = Duration::from_secs(60);

/// Dropping it stops the server, and deletes its data.
pub struct Minio {
    pub address: SocketAddr,
    process: Child,
    _data_directory: TempDir,
}

/// Returns the replication to `prefix` on the server at `address`.
pub fn make_replication(address: SocketAddr, prefix: &str) -> Replication {
    connect_to_url(address, &format!("s3://{BUCKET}/{prefix}"))
}

pub fn connect_to_url(address: SocketAddr, url: &str) -> Replication {
    Replication::new(url)
        .option("endpoint", format!("http://{address}"))
        .option("allow_http", "true")
        .option("access_key_id", ACCESS_KEY)
        .option("secret_access_key", SECRET_KEY)
}

impl Minio {
    pub fn start() -> io::Result<Self> {
        let data_directory = tempfile::tempdir()?;
        fs::create_dir(data_directory.path().join(BUCKET))?;
        let address = TcpListener::bind("127.0.0.1:0")?.local_addr()?;
        let process = Command::new("minio")
            .args(["server", "--quiet", "--address", &address.to_string(), "--certs-dir"])
            .args([&data_directory.path().join(".certs"), data_directory.path()])
            .envs(["MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"].map(|it| (it, "off")))
            .envs([("MINIO_ROOT_USER", ACCESS_KEY), ("MINIO_ROOT_PASSWORD", SECRET_KEY)])
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .map_err(|error| io::Error::other(format!("cannot start `minio`: {error}")))?;
        let (server, started_at) =
            (Self { address, process, _data_directory: data_directory }, Instant::now());
        while !server.is_ready().unwrap_or(false) {
            if started_at.elapsed() > START_TIMEOUT {
                return Err(io::Error::other(format!(
                    "MinIO is not ready after {START_TIMEOUT:?}"
                )));
            }
            thread::sleep(Duration::from_millis(50));
        }
        Ok(server)
    }

    fn is_ready(&self) -> io::Result<bool> {
        let (mut stream, mut response) = (TcpStream::connect(self.address)?, String::new());
        stream.write_all(b"GET /minio/health/cluster HTTP/1.0\r\nHost: 127.0.0.1\r\n\r\n")?;
        stream.read_to_string(&mut response)?;
        Ok(response.split(' ').nth(1) == Some("200"))
    }
}

impl Drop for Minio {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
