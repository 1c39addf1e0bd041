//! A store in a temporary directory, and the command to run on it.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use onceward::{Builder, Destination, Engine, Envelope, Inbox, MessageId, Reject, Transaction};
use onceward_cli::ControlSocket;
use serde_json::Value;
use tempfile::TempDir;

pub struct TestStore {
    /// Declared before `root`, so that it closes before the directory is removed.
    pub engine: Option<Engine>,
    pub dir: PathBuf,
    pub root: TempDir,
}

/// Nothing consumes the messages of its inbox or its destination, so they stay as a test leaves them.
pub fn make_builder(dir: &Path) -> Builder {
    Engine::builder(dir)
        .inbox(Inbox::new("orders").pull())
        .destination_with(Destination::new("bank"))
}

/// Runs a test on a running store and then on a closed one, which must behave alike.
pub fn test_running_and_closed(
    seed: impl Fn(&mut Transaction) -> onceward::Result<()>,
    test: impl Fn(&TestStore),
) {
    test(&TestStore::open_running(&seed));
    test(&TestStore::create_closed(&seed));
}

pub fn seed_nothing(_: &mut Transaction) -> onceward::Result<()> {
    Ok(())
}

pub fn make_envelope(id: &str) -> Envelope {
    Envelope::new(id.parse::<MessageId>().unwrap(), "two pens")
}

pub fn deliver_order(tx: &mut Transaction, envelope: Envelope) -> onceward::Result<()> {
    tx.deliver("orders", envelope.sent_at(tx.now())).map(drop)
}

pub fn add_dead_letter(
    tx: &mut Transaction,
    envelope: Envelope,
    reason: &str,
) -> onceward::Result<()> {
    tx.add_dead_letter("orders", envelope.sent_at(tx.now()), Reject::new(reason).with_code(7))
}

impl TestStore {
    pub fn open(directory_name: &str, configure: impl FnOnce(&Path) -> Builder) -> Self {
        let root = tempfile::tempdir().unwrap();
        let dir = root.path().join(directory_name);
        Self { engine: Some(configure(&dir).open().unwrap()), dir, root }
    }

    pub fn open_running(seed: impl FnMut(&mut Transaction) -> onceward::Result<()>) -> Self {
        let store = Self::open("store", |dir| make_builder(dir).control_socket());
        store.engine().transact(seed).unwrap();
        store
    }

    pub fn create_closed(seed: impl FnMut(&mut Transaction) -> onceward::Result<()>) -> Self {
        let mut store = Self::open_running(seed);
        store.engine = None;
        store
    }

    /// The service's engine, or else a passive one.
    pub fn engine(&self) -> Engine {
        self.engine.clone().unwrap_or_else(|| Engine::builder(&self.dir).open_passive().unwrap())
    }

    /// A path beside the store.
    pub fn make_sibling_path(&self, name: &str) -> String {
        self.root.path().join(name).to_str().unwrap().to_owned()
    }

    pub fn make_command(&self, arguments: &str) -> Command {
        make_command(arguments, &self.dir)
    }

    pub fn run(&self, arguments: &str) -> CommandOutput {
        run_command(self.make_command(arguments), b"")
    }

    pub fn run_json(&self, arguments: &str) -> Vec<Value> {
        self.run(&format!("{arguments} --json")).assert_success().parse_json()
    }

    pub fn run_for_ids(&self, arguments: &str) -> Vec<String> {
        self.run_json(arguments)
            .iter()
            .map(|line| line["id"].as_str().unwrap().to_owned())
            .collect()
    }
}

/// Splits `arguments` at spaces, and inserts `dir` after the first.
pub fn make_command(arguments: &str, dir: &Path) -> Command {
    let mut arguments = arguments.split(' ');
    let mut command = Command::new(env!("CARGO_BIN_EXE_onceward"));
    command.args(arguments.next()).arg(dir).args(arguments);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

pub fn run_command(mut command: Command, input: &[u8]) -> CommandOutput {
    let mut child = command.spawn().unwrap();
    child.stdin.take().unwrap().write_all(input).unwrap();
    let output = child.wait_with_output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    CommandOutput {
        code: output.status.code(),
        stdout: text(output.stdout),
        stderr: text(output.stderr),
    }
}

#[derive(Debug)]
pub struct CommandOutput {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl CommandOutput {
    #[track_caller]
    pub fn assert_success(self) -> Self {
        assert_eq!(self.code, Some(0), "{self:?}");
        self
    }

    #[track_caller]
    pub fn assert_failure(self, code: i32, expected_error: &str) -> Self {
        assert!(self.code == Some(code) && self.stderr.contains(expected_error), "{self:?}");
        self
    }

    pub fn parse_json(&self) -> Vec<Value> {
        self.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// Returns the lines of `stdout`, with one space between columns.
    pub fn lines(&self) -> Vec<String> {
        let collapse_spaces = |line: &str| line.split_whitespace().collect::<Vec<_>>().join(" ");
        self.stdout.lines().map(collapse_spaces).collect()
    }

    #[track_caller]
    pub fn assert_printed(self, line: &str) -> Self {
        assert!(self.lines().iter().any(|it| it == line), "no {line:?} in {self:?}");
        self
    }
}
