//! Escaping, closed pipes and mistyped paths, for every command.

use std::io::{BufRead, BufReader};
use std::path::Path;

use onceward::{Destination, Envelope, MessageId, Raw, Table, Transaction};
use serde_json::Value;

use crate::fixture::{
    TestStore, add_dead_letter, deliver_order, make_command, make_envelope, run_command,
    seed_nothing, test_running_and_closed,
};

const CONTROL_TEXT: &str = "\u{1b}]0;x\u{7}\r\n\u{7f}\u{9b}2J\u{202e}";

#[test]
fn stored_control_codes_are_printed_as_text() {
    let seed = |tx: &mut Transaction| {
        let message = Envelope::new(MessageId::new(CONTROL_TEXT)?, CONTROL_TEXT)
            .with_subject(CONTROL_TEXT)
            .with_fairness_key(CONTROL_TEXT)
            .with_ordering_key(CONTROL_TEXT)
            .with_header(CONTROL_TEXT, CONTROL_TEXT);
        deliver_order(tx, message.clone())?;
        add_dead_letter(tx, message, CONTROL_TEXT)?;
        tx.put(Table::<str, str, Raw>::new(CONTROL_TEXT), CONTROL_TEXT, CONTROL_TEXT)
    };
    test_running_and_closed(seed, |store| {
        store.engine().add_destination(Destination::new(CONTROL_TEXT)).unwrap();
        let mut commands =
            ["status", "list", "list dead", "show @", "scan", "scan @", "get @ @"].to_vec();
        commands.extend(["pause @", "replay --all --yes", "send orders --id @", "list -q x@"]);
        commands.extend(store.engine.is_none().then_some("journal"));
        for arguments in commands.iter().flat_map(|it| [it.to_string(), format!("{it} --json")]) {
            let output = store.run(&arguments.replace('@', CONTROL_TEXT));
            let printed = output.stdout + &output.stderr;
            let is_plain = |c: char| c == '\n' || c == 'µ' || c.is_ascii() && !c.is_control();
            assert!(printed.chars().all(is_plain), "{arguments}: {printed:?}");
            assert!(
                printed.contains("2J") || printed.contains("duplicate"),
                "{arguments}: {printed}"
            );
        }
        assert_eq!(store.run_for_ids("list"), [CONTROL_TEXT]);
    });
}

#[test]
fn a_closed_pipe_is_no_error() {
    let seed = |tx: &mut Transaction| add_dead_letter(tx, make_envelope("a"), "no");
    let assert_quiet_exit = |mut command: std::process::Command| {
        command.stdout(std::io::pipe().unwrap().1);
        assert_eq!(run_command(command, b"").assert_success().stderr, "");
    };
    test_running_and_closed(seed, |store| {
        let mode_specific = if store.engine.is_some() { "top --json -i 1ms" } else { "journal" };
        for arguments in
            ["status", "list dead", "show a --json", mode_specific, "replay --all --yes"]
        {
            assert_quiet_exit(store.make_command(arguments));
        }
        assert_eq!(store.run_for_ids("list"), ["a"]);
    });
    assert_quiet_exit(make_command("completions", Path::new("bash")));
}

#[test]
fn a_mistyped_path_creates_nothing() {
    let (root, other_store) =
        (tempfile::tempdir().unwrap(), TestStore::create_closed(seed_nothing));
    let copy = root.path().join("copy").display().to_string();
    let (backup, salvage) = (format!("backup {copy}"), format!("salvage {copy}"));
    let commands = ["status", "list", "show a", "pause a", "send a --id a", "replay --all", "scan"];
    for arguments in commands.into_iter().chain(["journal", "verify", &backup, &salvage]) {
        for dir in [&root.path().join("no/store"), root.path()] {
            run_command(make_command(arguments, dir), b"").assert_failure(3, "there is no store");
        }
    }
    run_command(make_command("bench", &root.path().join("no")), b"")
        .assert_failure(3, "there is no directory");
    for arguments in [backup, salvage] {
        other_store.run(&format!("{arguments}/deeper")).assert_failure(3, "there is no directory");
    }
    assert_eq!(root.path().read_dir().unwrap().count(), 0);
}

#[test]
fn an_error_is_json_too() {
    let output =
        TestStore::open_running(seed_nothing).run("show a --json").assert_failure(3, "no message");
    assert_eq!(serde_json::from_str::<Value>(&output.stderr).unwrap()["kind"], "not_found");
}

#[test]
fn completions_list_the_commands() {
    let output = run_command(make_command("completions", Path::new("fish")), b"").assert_success();
    assert!(output.stdout.contains("salvage") && output.stdout.contains("dry-run"));
}

#[test]
fn top_counts_the_commits_between_its_samples() {
    let store = TestStore::open_running(seed_nothing);
    let mut top = store.make_command("top --json --interval 10ms").spawn().unwrap();
    let lines = BufReader::new(top.stdout.take().unwrap()).lines();
    let mut samples = lines.map(|line| serde_json::from_str::<Value>(&line.unwrap()).unwrap());
    samples.next().unwrap();
    store.engine().transact(|tx| deliver_order(tx, make_envelope("a"))).unwrap();
    let busy = samples.take(6000).find(|sample| sample["activity"]["commits"] != 0).unwrap();
    assert_eq!(busy["activity"]["commits"], 1);
    assert!(top.wait().unwrap().success());
}

#[test]
fn top_needs_a_service_and_a_terminal() {
    TestStore::create_closed(seed_nothing).run("top").assert_failure(4, "no service listens");
    TestStore::open_running(seed_nothing).run("top").assert_failure(2, "needs a terminal");
}
