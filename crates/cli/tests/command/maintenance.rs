//! `journal`, `verify`, `salvage`, `backup`, `compact` and `bench`.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use onceward::{ByteTable, Table, Transaction};

use crate::fixture::{
    TestStore, add_dead_letter, deliver_order, make_builder, make_command, make_envelope,
    run_command, seed_nothing, test_running_and_closed,
};

const STOCK: Table<str, u64> = Table::new("stock");

fn seed_each_change(tx: &mut Transaction) -> onceward::Result<()> {
    tx.put(STOCK, "pen", &40)?;
    tx.subscribe("news", "bank")?;
    deliver_order(tx, make_envelope("a"))?;
    add_dead_letter(tx, make_envelope("b"), "no")
}

fn read_files(dir: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let paths = dir.read_dir().unwrap().map(|entry| entry.unwrap().path());
    paths
        .filter(|path| path.is_file())
        .map(|path| (path.clone(), fs::read(path).unwrap()))
        .collect()
}

/// A copy of a store as a kill would leave it, with the first of its last two commits corrupt.
fn make_corrupt_store() -> TestStore {
    let mut store = TestStore::open_running(seed_each_change);
    for key in ["the damaged key", "the one after"] {
        store.engine().transact(|tx| tx.put(STOCK, key, &1)).unwrap();
    }
    let copy = store.root.path().join("killed");
    fs::create_dir(&copy).unwrap();
    for (path, mut bytes) in read_files(&store.dir) {
        if let Some(at) = bytes.windows(15).position(|it| it == b"the damaged key") {
            bytes[at] ^= 1;
        }
        fs::write(copy.join(path.file_name().unwrap()), bytes).unwrap();
    }
    (store.engine, store.dir) = (None, copy);
    store
}

#[test]
fn compact_erases_a_cancelled_message() {
    test_running_and_closed(seed_each_change, |store| {
        let has_payload = || {
            let files = read_files(&store.dir);
            files.values().any(|bytes| String::from_utf8_lossy(bytes).contains("two pens"))
        };
        store.run("discard --id b").assert_success();
        store.run("cancel --id a").assert_success();
        assert!(has_payload());
        let result = store.run_json("compact");
        assert!(result[0]["bytes_before"].is_u64() && result[0]["bytes_after"].is_u64());
        assert!(!has_payload());
        assert_eq!(store.engine().snapshot().unwrap().get(STOCK, "pen").unwrap(), Some(40));
    });
}

#[test]
fn compact_fails_while_the_service_holds_a_snapshot() {
    let store = TestStore::open_running(seed_each_change);
    let snapshot = store.engine().snapshot().unwrap();
    store.run("compact --snapshot-timeout 500ms").assert_failure(4, "can still read deleted data");
    drop(snapshot);
    assert!(store.run("compact").assert_success().stdout.starts_with("compacted the store from"));
}

#[test]
fn the_journal_is_decoded_and_not_modified() {
    let store = TestStore::create_closed(seed_each_change);
    store.run("discard --id b").assert_success();
    store.run("cancel --id a").assert_success();
    let before = read_files(&store.dir);
    let lines = store.run("journal").assert_success().lines();
    let expected = [
        "1 start",
        "2 register inbox orders",
        "2 register destination bank",
        "3 put table stock pen 40",
        "3 subscribe topic news bank",
        "3 remember inbox orders a sent at",
        "3 ready inbox orders a",
        "3 dead inbox orders b rejected: no",
        "4 stop",
        "5 remove_dead inbox orders inbox:",
        "6 remove inbox orders a",
        "6 remember inbox orders a sent at",
    ];
    assert_eq!(lines.len(), 1 + expected.len(), "{lines:#?}");
    for (line, start) in lines[1..].iter().zip(expected) {
        assert!(line.starts_with(start), "{line:?} should begin with {start:?}");
    }
    assert_eq!(store.run_json("journal --from 4 --limit 1").len(), 1);
    assert!(store.run_json("journal --internal").iter().any(|line| line["kind"] == "internal"));
    assert!(read_files(&store.dir) == before);
}

#[test]
fn a_journal_whose_space_has_been_reused_is_read_up_to_its_last_commit() {
    let mut store = TestStore::open("store", |dir| make_builder(dir).checkpoint_bytes(16 << 10));
    for _ in 0..100 {
        store.engine().transact(|tx| tx.put(ByteTable::new("t"), b"k", &[7; 5000])).unwrap();
    }
    store.engine = None;
    let last = store.run_json("verify")[0]["commits"].as_u64().unwrap();
    let commits: Vec<_> =
        store.run_json("journal").iter().map(|it| it["commit"].as_u64().unwrap()).collect();
    let first = last + 1 - commits.len() as u64;
    assert!(first > 2 && commits.iter().copied().eq(first..=last), "{commits:?}");
}

#[test]
fn a_corrupt_journal_is_printed_up_to_the_corruption() {
    let output = make_corrupt_store().run("journal --json").assert_failure(5, "corrupt");
    let last = output.parse_json().pop().unwrap();
    assert!(last["commit"] == 3 && last["checkpointed"] == false, "{last}");
}

#[test]
fn a_corrupt_store_fails_to_verify_and_is_salvaged() {
    let store = make_corrupt_store();
    let (before, copy) = (read_files(&store.dir), store.make_sibling_path("copy"));
    store.run("verify").assert_failure(5, "corrupt");
    store.run("status").assert_failure(5, "corrupt");
    store
        .run(&format!("salvage {copy}"))
        .assert_failure(5, "does not have everything")
        .assert_printed("commits 3");
    assert_eq!(
        run_command(make_command("scan stock", copy.as_ref()), b"").lines()[1..],
        ["pen msgpack 40"]
    );
    assert!(read_files(&store.dir) == before);
}

#[test]
fn a_valid_store_is_salvaged_intact() {
    let store = TestStore::create_closed(seed_each_change);
    assert_eq!(
        store.run_json(&format!("salvage {}", store.make_sibling_path("copy")))[0]["whole"],
        true
    );
}

#[test]
fn a_backup_verifies_and_is_never_overwritten() {
    test_running_and_closed(seed_each_change, |store| {
        // The path is the command's, whatever the working directory of the service.
        let mut backup = store.make_command("backup copy");
        backup.current_dir(store.root.path());
        run_command(backup, b"").assert_success();
        let copy = store.make_sibling_path("copy");
        let verified = run_command(make_command("verify", copy.as_ref()), b"").assert_success();
        verified.assert_printed("rows 1").assert_printed("pending 1").assert_printed("dead 1");
        store.run(&format!("backup {copy}")).assert_failure(1, "not empty");
    });
}

#[test]
fn offline_commands_fail_on_a_running_store() {
    let store = TestStore::open_running(seed_nothing);
    for arguments in ["verify", "journal", &format!("salvage {}", store.make_sibling_path("copy"))]
    {
        store.run(arguments).assert_failure(4, "stop its service");
    }
}

#[test]
fn bench_runs_every_trial_and_removes_its_files() {
    let dir = tempfile::tempdir().unwrap();
    let trials = run_command(make_command("bench --time 10ms --json", dir.path()), b"")
        .assert_success()
        .parse_json();
    assert_eq!(trials.len(), 5);
    assert!(trials.iter().all(|trial| trial["syncs_per_second"].as_f64() > Some(0.0)));
    assert_eq!(dir.path().read_dir().unwrap().count(), 0);
}
