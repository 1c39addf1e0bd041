//! Killed processes, closed pipes and unusable stores.

use std::io::{self, Write};
use std::process::Command;
use std::{fs, thread};

use serde_json::json;

use super::{Ledger, make_transfer, make_transfer_with, make_transfers};
use crate::program::{CommandOutput, pipe_stdio};

#[test]
fn every_transfer_is_applied_once_across_repeated_kills() {
    const TRANSFER_COUNT: i64 = 3000;
    let (ledger, input) = (Ledger::new(), make_transfers(TRANSFER_COUNT));
    let (mut rng, mut answered_count) = (fastrand::Rng::with_seed(1), 0);
    for _ in 0..6 {
        let mut process = ledger.start();
        let (mut stdin, target_count) =
            (process.child.stdin.take().unwrap(), answered_count + rng.i64(1..500));
        let answers: Vec<_> = thread::scope(|scope| {
            scope.spawn(|| stdin.write_all(input.as_bytes()));
            let answers = (0..target_count).map(|_| process.read_answer()).collect();
            process.child.kill().unwrap();
            answers
        });
        assert_eq!(process.wait_for_exit(), None);
        for (number, answer) in (0..answered_count).zip(answers) {
            assert_eq!(answer, format!("t-{number} duplicate"), "an answered transfer was lost");
        }
        answered_count = target_count;
    }
    ledger.run(input).expect_success();
    ledger.assert_settled(TRANSFER_COUNT);
}

#[test]
fn opening_a_store_in_use_fails_and_does_not_affect_its_owner() {
    let ledger = Ledger::new();
    let mut owner = ledger.start();
    assert_eq!(owner.exchange_line(&make_transfer("t-1")), "t-1 accepted");
    ledger.run(make_transfer("t-2")).assert_fatal_error("in use");
    ledger.run_audit().assert_fatal_error("in use");
    assert_eq!(owner.exchange_line(&make_transfer("t-2")), "t-2 accepted");
    assert_eq!(owner.wait_for_exit(), Some(0));
    ledger.assert_settled(2);
}

#[test]
fn an_audit_of_a_missing_store_is_an_error_and_creates_nothing() {
    let ledger = Ledger::new();
    ledger.run_audit().assert_fatal_error("there is no store");
    assert!(!ledger.dir().exists());
}

#[test]
fn a_storage_error_is_printed_with_its_cause() {
    let ledger = Ledger::new();
    fs::write(ledger.dir(), "not a directory").unwrap();
    ledger.run(make_transfer("t-1")).assert_fatal_error("books");
}

#[test]
fn the_ledger_exits_at_the_file_size_limit_and_the_next_run_finishes() {
    let (ledger, memo) = (Ledger::new(), "x".repeat(100_000));
    let line = |n| make_transfer_with(&format!("t-{n}"), json!({ "memo": memo }));
    let input: String = (0..100).map(line).collect();

    let (unlimited, mut limited) = (ledger.make_command(), pipe_stdio(Command::new("sh")));
    limited.args(["-c", "trap '' XFSZ; ulimit -f 2048; exec \"$@\"", "sh"]);
    let output = CommandOutput::capture(
        limited.arg(unlimited.get_program()).args(unlimited.get_args()),
        &input,
    );
    assert_eq!(output.status, Some(1), "{output:?}");
    assert!(output.stderr.contains("File too large"), "{output:?}");

    ledger.run(input).expect_success();
    let audit = ledger.read_audit();
    assert_eq!([&audit["applied"], &audit["receipts"], &audit["pending"]], [100, 100, 0]);
}

/// Returns the write end of a pipe whose read end is closed.
fn make_closed_pipe() -> io::PipeWriter {
    io::pipe().unwrap().1
}

#[test]
fn with_stdout_closed_the_ledger_applies_accepted_transfers_and_exits_before_eof() {
    let ledger = Ledger::new();
    let mut child = ledger.make_command().stdout(make_closed_pipe()).spawn().unwrap();
    let mut stdin = child.stdin.take().unwrap();
    stdin.write_all(make_transfer("t-1").as_bytes()).unwrap();
    let output = child.wait_with_output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(output.stderr.starts_with(b"ledger: Broken pipe"), "{output:?}");
    ledger.assert_settled(1);
}

#[test]
fn with_stderr_closed_the_lines_after_an_invalid_one_are_applied() {
    let input = format!("nonsense\n{}", make_transfer("t-1"));
    let ledger = Ledger::new();
    let output = CommandOutput::capture(ledger.make_command().stderr(make_closed_pipe()), input);
    assert_eq!((output.status, &*output.stdout), (Some(2), "t-1 accepted\n"));
}
