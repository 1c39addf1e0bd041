//! A private PostgreSQL cluster, and its server as a child process.

use std::fs::{self, File};
use std::io::Read;
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::fs::chown;
use std::os::unix::process::CommandExt;
use std::path::{self, Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, User, geteuid};
use postgres::{Client, Config, NoTls};

use crate::support::run_to_completion;

const ROLE: &str = "peers";
/// The operating system user that runs the server if the benchmark runs as root.
const UNPRIVILEGED_USER: &str = "nobody";
const STARTUP_TIMEOUT: Duration = Duration::from_secs(60);
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// The README gives the reason for each setting.
const SETTINGS: &[&str] = &[
    "listen_addresses=127.0.0.1",
    "unix_socket_directories=",
    "fsync=on",
    "synchronous_commit=on",
    "full_page_writes=on",
    "wal_level=minimal",
    "max_wal_senders=0",
    "wal_buffers=64MB",
    "shared_buffers=1GB",
    "work_mem=64MB",
    "max_wal_size=16GB",
    "checkpoint_timeout=1h",
    "enable_seqscan=off",
    "enable_hashjoin=off",
    "enable_mergejoin=off",
    "jit=off",
];

/// An initialized data directory.
pub struct Cluster {
    dir: PathBuf,
    /// `None` to search `PATH`.
    bin_dir: Option<PathBuf>,
    /// `None` to run as the current user.
    user: Option<User>,
    /// Random, because every local user can connect to a loopback port.
    password: String,
}

impl Cluster {
    /// Runs `initdb` in the empty directory `dir`.
    pub fn create(dir: &Path, bin_dir: Option<&Path>) -> Result<Self> {
        let mut random_bytes = [0; 16];
        File::open("/dev/urandom")?.read_exact(&mut random_bytes)?;
        let cluster = Self {
            dir: path::absolute(dir)?,
            bin_dir: bin_dir.map(path::absolute).transpose()?,
            user: geteuid().is_root().then(find_unprivileged_user).transpose()?,
            password: u128::from_le_bytes(random_bytes).to_string(),
        };
        let password_file = tempfile::NamedTempFile::new_in(&cluster.dir)?;
        fs::write(&password_file, &cluster.password)?;
        if let Some(user) = &cluster.user {
            for path in [dir, password_file.path()] {
                chown(path, Some(user.uid.as_raw()), Some(user.gid.as_raw()))?;
            }
        }
        let mut initdb = cluster.make_command("initdb");
        initdb.args(["--username", ROLE, "--auth=scram-sha-256", "--no-locale"]);
        initdb.args(["--no-data-checksums", "--pwfile"]).arg(password_file.path());
        run_to_completion(&mut initdb).context(
            "initializing PostgreSQL, whose programs must be in --postgres-bin-dir or on PATH",
        )?;
        Ok(cluster)
    }

    /// Starts the server on a free loopback port, and waits until it accepts connections.
    pub fn start_server(&self) -> Result<Server> {
        let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port();
        let log_path = self.dir.join("server.log");
        let mut config = Config::new();
        config.hostaddr(Ipv4Addr::LOCALHOST.into()).port(port).user(ROLE).password(&self.password);
        let process = self
            .make_command("postgres")
            .args(["-p", &port.to_string()])
            .args(SETTINGS.iter().flat_map(|setting| ["-c", setting]))
            .stderr(File::create(&log_path)?)
            .spawn()
            .context("starting postgres")?;
        let mut server = Server { process, config };
        server.wait_until_ready().with_context(|| {
            format!("the server's log:\n{}", fs::read_to_string(log_path).unwrap_or_default())
        })?;
        Ok(server)
    }

    fn make_command(&self, program: &str) -> Command {
        let mut command =
            Command::new(self.bin_dir.as_deref().unwrap_or(Path::new("")).join(program));
        // An unprivileged user may have no access to the current directory.
        command.current_dir("/").stdin(Stdio::null()).arg("-D").arg(self.dir.join("data"));
        if let Some(user) = &self.user {
            command.uid(user.uid.as_raw()).gid(user.gid.as_raw());
        }
        command
    }
}

fn find_unprivileged_user() -> Result<User> {
    User::from_name(UNPRIVILEGED_USER)?.with_context(|| {
        format!("PostgreSQL cannot run as root, and there is no user {UNPRIVILEGED_USER:?}")
    })
}

/// A running server. Dropping it shuts the server down and waits for its exit.
pub struct Server {
    process: Child,
    config: Config,
}

impl Server {
    pub fn connect(&self, database: &str) -> Result<Client> {
        Ok(self.config.clone().dbname(database).connect(NoTls)?)
    }

    fn wait_until_ready(&mut self) -> Result<()> {
        let deadline = Instant::now() + STARTUP_TIMEOUT;
        while let Err(error) = self.connect("postgres") {
            if let Some(status) = self.process.try_wait()? {
                bail!("postgres exited during startup with {status}");
            }
            ensure!(Instant::now() < deadline, "no connection in {STARTUP_TIMEOUT:?}: {error:#}");
            thread::sleep(POLL_INTERVAL);
        }
        Ok(())
    }

    fn shut_down(&mut self) -> Result<()> {
        // The id of a reaped process may have been reused.
        if self.process.try_wait()?.is_none() {
            // SIGINT requests a fast shutdown, which disconnects clients.
            kill(Pid::from_raw(self.process.id().cast_signed()), Signal::SIGINT)?;
            self.process.wait()?;
        }
        Ok(())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if let Err(error) = self.shut_down() {
            eprintln!("warning: stopping postgres (process {}): {error}", self.process.id());
        }
    }
}
