//! The control socket.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};

use onceward::{Envelope, MessageId};
use onceward_cli::ControlSocket;

use crate::fixture::{TestStore, deliver_order, make_builder, seed_nothing};

fn is_running(store: &TestStore) -> bool {
    store.run_json("status")[0]["running"] == true
}

#[test]
fn the_socket_is_private_and_is_removed_on_close() {
    let mut store = TestStore::open_running(seed_nothing);
    let socket = store.dir.join("control.sock");
    assert_eq!(socket.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert!(store.dir.read_dir().unwrap().all(|entry| !entry.unwrap().path().is_dir()));
    store.engine = None;
    assert!(!socket.exists());
}

#[test]
fn the_socket_path_may_exceed_the_address_limit() {
    assert!(is_running(
        &TestStore::open(&"d".repeat(200), |dir| make_builder(dir).control_socket())
    ));
}

#[test]
fn a_stale_socket_blocks_neither_the_command_nor_the_service() {
    let mut store = TestStore::create_closed(seed_nothing);
    let socket = store.dir.join("control.sock");
    drop(UnixListener::bind(&socket).unwrap());
    // A child that another test has forked holds the listener until it calls `exec`.
    while UnixStream::connect(&socket).is_ok() {}
    assert!(!is_running(&store));
    store.engine = Some(make_builder(&store.dir).control_socket().open().unwrap());
    assert!(is_running(&store));
}

#[test]
fn a_second_service_does_not_replace_the_socket() {
    let store = TestStore::open_running(seed_nothing);
    assert!(make_builder(&store.dir).control_socket().open().is_err());
    assert!(is_running(&store));
}

#[test]
fn a_client_that_stops_reading_does_not_keep_the_engine_open() {
    let large = Envelope::new(MessageId::new("large").unwrap(), vec![0; 1 << 20]);
    let mut store = TestStore::open_running(|tx| deliver_order(tx, large.clone()));
    let mut client = UnixStream::connect(store.dir.join("control.sock")).unwrap();
    writeln!(client, r#"{{"list":{{"selection":{{}},"with_content":true}}}}"#).unwrap();
    let mut reply = BufReader::new(client);
    assert!(reply.fill_buf().unwrap().starts_with(br#"{"Ok""#));

    let weak = store.engine.take().unwrap().downgrade();
    assert!(weak.upgrade().is_none());
    make_builder(&store.dir).open().unwrap();
}

#[test]
fn an_invalid_request_fails_and_the_next_is_served() {
    let store = TestStore::open_running(seed_nothing);
    let mut client = UnixStream::connect(store.dir.join("control.sock")).unwrap();
    let newer = r#"{"list":{"selection":{"colour":"red"},"with_content":false}}"#;
    writeln!(client, "nonsense\n{newer}\n{{\"tables\":null}}").unwrap();
    let replies: Vec<_> = BufReader::new(client).lines().take(3).map(Result::unwrap).collect();
    assert!(replies[..2].iter().all(|reply| reply.contains("does not understand")), "{replies:?}");
    assert_eq!(replies[2], r#"{"Ok":[]}"#);
}

#[test]
fn a_service_without_a_socket_is_named_as_the_cause() {
    TestStore::open("store", make_builder).run("status").assert_failure(4, "control_socket()");
}

#[test]
fn a_timeout_has_an_unknown_outcome_only_for_a_change() {
    let store = TestStore::create_closed(seed_nothing);
    let _silent = UnixListener::bind(store.dir.join("control.sock")).unwrap();
    store.run("status --timeout 100ms").assert_failure(4, "did not answer");
    store.run("pause bank --timeout 100ms").assert_failure(8, "may have done it");
}

#[test]
fn another_users_closed_store_is_not_opened() {
    let store = TestStore::create_closed(seed_nothing);
    let index = store.dir.join("index");
    // Only root can change a file's owner. Any other user links to a directory of root's.
    let owner = if store.dir.metadata().unwrap().uid() == 0 {
        std::os::unix::fs::chown(&index, Some(4321), None).unwrap();
        4321
    } else {
        std::fs::remove_file(&index).unwrap();
        std::os::unix::fs::symlink("/", &index).unwrap();
        0
    };
    store.run("status").assert_failure(4, &format!("belongs to user {owner}:"));
}

#[test]
fn closing_removes_its_own_socket_after_the_directory_is_renamed() {
    let mut store = TestStore::open_running(seed_nothing);
    let renamed = store.dir.with_extension("old");
    std::fs::rename(&store.dir, &renamed).unwrap();
    let _replacement = make_builder(&store.dir).control_socket().open().unwrap();
    store.engine = None;
    assert!(is_running(&store));
    assert!(!renamed.join("control.sock").exists());
}

#[test]
fn status_shows_that_messages_are_being_isolated() {
    let (sim, directory) = (onceward::testing::Sim::new(1), tempfile::tempdir().unwrap());
    let make_builder = || sim.builder(directory.path()).inbox(onceward::Inbox::new("jobs").pull());
    let job = Envelope::new(MessageId::new("job").unwrap(), "");
    for _ in 0..4 {
        let engine = make_builder().open().unwrap();
        engine.transact(|tx| tx.send("jobs", &job)).unwrap();
        let _lease = engine.puller("jobs").unwrap().receive().unwrap();
        sim.kill();
    }
    let engine = make_builder().control_socket().open().unwrap();
    let _lease = engine.puller("jobs").unwrap().receive().unwrap();
    let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_onceward"));
    let output = command.arg("status").arg(directory.path()).output().unwrap();
    assert!(String::from_utf8_lossy(&output.stdout).contains("isolating"), "{output:?}");
}
