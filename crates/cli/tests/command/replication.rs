//! `replication`, `restore` and `rehearse`, on a replica in a directory.

use std::path::Path;

use onceward_cli::ControlSocket;
use onceward_replication::Replication;

use crate::fixture::*;

fn open_replicated(dir: &Path, replica: &str) -> onceward::Builder {
    make_builder(dir).replication(Replication::new(replica)).control_socket()
}

/// Returns a running primary with two orders, its replica, and the commit of the first order.
fn start_primary() -> (TestStore, String, u64) {
    let store = TestStore::open("store", |dir| {
        open_replicated(dir, dir.with_file_name("replica").to_str().unwrap())
    });
    let deliver = |id| store.engine().transact(|tx| deliver_order(tx, make_envelope(id))).unwrap();
    deliver("order-1");
    let commit = store.engine().stats().commits;
    deliver("order-2");
    let replica = store.make_sibling_path("replica");
    (store, replica, commit)
}

fn run_on_replica(arguments: &str, replica: &str) -> CommandOutput {
    run_command(make_command(arguments, replica.as_ref()), b"")
}

#[test]
fn the_replica_of_a_running_primary_is_shown_and_rehearsed() {
    let (mut store, replica, commit) = start_primary();
    let status = run_on_replica("replication --json", &replica).assert_success().parse_json();
    assert_eq!((&status[0]["epoch"], &status[0]["last_commit"]), (&1.into(), &(commit + 1).into()));
    run_on_replica("rehearse", &replica).assert_success().assert_printed("pending 2");
    run_on_replica(&format!("rehearse --to-commit {commit}"), &replica).assert_printed("pending 1");
    run_on_replica("rehearse --to-time 1h", &replica).assert_failure(3, "history starts with");

    store.engine = None;
    run_on_replica("replication", &replica).assert_success().assert_printed("primary none");
    store.run("pause orders").assert_failure(4, "is replicated");
    std::fs::write(format!("{replica}/epochs/0000000000000001"), "ONCEWREP").unwrap();
    run_on_replica("rehearse", &replica).assert_failure(5, "truncated");
    run_on_replica("replication", &store.make_sibling_path("typo")).assert_failure(3, "no replica");
}

#[test]
fn a_restore_needs_confirmation_and_starts_paused() {
    let (mut store, replica, commit) = start_primary();
    store.engine = None;
    let restore = format!("restore {} --to-commit {commit}", store.make_sibling_path("restored"));
    run_on_replica(&restore, &replica).assert_failure(7, "--yes");
    let result = run_on_replica(&format!("{restore} --yes --json"), &replica).assert_success();
    assert_eq!(result.parse_json()[0]["epoch"], 2);
    run_on_replica(&format!("{restore} --copy"), &replica)
        .assert_failure(2, "already holds a store");

    store.engine = Some(open_replicated(&store.dir, &replica).open().unwrap());
    assert_eq!(store.run_for_ids("list"), ["order-1"]);
    let count_paused = || store.engine().queues().unwrap().iter().filter(|it| it.is_paused).count();
    assert_eq!(count_paused(), 2);
    store.run("resume --all").assert_success();
    assert_eq!(count_paused(), 0);
}
