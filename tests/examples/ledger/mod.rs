//! The ledger example, driven through stdin and stdout.

mod failures;
mod lines;
mod time;

use std::io::{BufRead, BufReader, Read, Write};
use std::path::PathBuf;
use std::process::{Child, ChildStdout, Command};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::program::{CommandOutput, make_example_command};

/// A ledger's directory and command-line options. The ledger creates the directory on its first
/// run.
struct Ledger {
    temp_dir: TempDir,
    options: &'static [&'static str],
}

impl Ledger {
    fn new() -> Self {
        Self::with_options(&[])
    }

    fn with_options(options: &'static [&'static str]) -> Self {
        Self { temp_dir: tempfile::tempdir().unwrap(), options }
    }

    fn dir(&self) -> PathBuf {
        self.temp_dir.path().join("books")
    }

    fn make_command(&self) -> Command {
        let mut command = make_example_command("ledger");
        command.arg(self.dir()).args(self.options);
        command
    }

    fn run(&self, input: impl AsRef<[u8]>) -> CommandOutput {
        CommandOutput::capture(&mut self.make_command(), input)
    }

    fn start(&self) -> RunningLedger {
        let mut child = self.make_command().spawn().unwrap();
        RunningLedger { answers: BufReader::new(child.stdout.take().unwrap()), child }
    }

    fn run_audit(&self) -> CommandOutput {
        CommandOutput::capture(self.make_command().arg("--audit"), "")
    }

    fn read_audit(&self) -> Value {
        serde_json::from_str(&self.run_audit().expect_success().concat()).unwrap()
    }

    /// Asserts that the audit shows exactly `transfer_count` transfers from [`make_transfer`].
    #[track_caller]
    fn assert_settled(&self, transfer_count: i64) {
        let total = 5 * transfer_count;
        let expected = json!({
            "balances": { "ann": -total, "bo": total },
            "applied": transfer_count, "receipts": transfer_count, "receipt_total": total,
            "memo_crc": 0, "pending": 0, "dead": 0,
        });
        assert_eq!(self.read_audit(), expected);
    }
}

/// A ledger process whose stdin stays open.
struct RunningLedger {
    child: Child,
    answers: BufReader<ChildStdout>,
}

impl RunningLedger {
    fn exchange_line(&mut self, line: &str) -> String {
        self.child.stdin.as_mut().unwrap().write_all(line.as_bytes()).unwrap();
        self.read_answer()
    }

    fn read_answer(&mut self) -> String {
        self.answers.by_ref().lines().next().expect("the ledger closed stdout").unwrap()
    }

    /// Closes stdin, and returns the exit status.
    fn wait_for_exit(mut self) -> Option<i32> {
        self.child.wait().unwrap().code()
    }
}

/// Returns an input line that transfers 5 from ann to bo.
fn make_transfer(id: &str) -> String {
    make_transfer_with(id, json!({}))
}

/// Like [`make_transfer`], with `fields` added or replaced.
fn make_transfer_with(id: &str, mut fields: Value) -> String {
    let mut line = json!({ "id": id, "from": "ann", "to": "bo", "amount": 5 });
    line.as_object_mut().unwrap().append(fields.as_object_mut().unwrap());
    format!("{line}\n")
}

fn make_transfers(count: i64) -> String {
    (0..count).map(|number| make_transfer(&format!("t-{number}"))).collect()
}
