//! The store is the directory that was opened, whatever happens to its path. On the real disk.

use std::assert_matches;
use std::fs;
use std::path::Path;
use std::process::Command;

use onceward::{Engine, Error};
use tempfile::{TempDir, tempdir};

use crate::support::*;

const VALUE_BYTES: usize = 4000;

fn open_at(path: impl AsRef<Path>) -> Engine {
    with_small_checkpoints(Engine::builder(path.as_ref())).open().unwrap()
}

/// Runs again in a child process, since the working directory is shared by all tests.
#[test]
fn changing_the_working_directory_does_not_move_the_store() {
    const CHILD_VARIABLE: &str = "ONCEWARD_TEST_CHANGES_DIRECTORY";
    if std::env::var_os(CHILD_VARIABLE).is_some() {
        let engine = open_at("data");
        std::env::set_current_dir("other").unwrap();
        put_rows(&engine, 0..50, VALUE_BYTES);
        return engine.close().unwrap();
    }
    let root = tempdir().unwrap();
    put_rows(&open_at(root.path().join("other/data")), 100..101, VALUE_BYTES);
    let mut child = Command::new(std::env::current_exe().unwrap());
    child.arg("changing_the_working_directory").env(CHILD_VARIABLE, "1").current_dir(&root);
    assert!(child.output().unwrap().status.success());
    assert_rows(&open_at(root.path().join("data")), 0..50);
    assert_rows(&open_at(root.path().join("other/data")), [100]);
}

#[test]
fn swapping_a_running_store_for_its_backup_leaves_both_intact() {
    let root = tempdir().unwrap();
    let [data, old, backup] = ["data", "data.old", "backup"].map(|name| root.path().join(name));
    let engine = open_at(&data);
    put_rows(&engine, 0..5, VALUE_BYTES);
    engine.backup(&backup).unwrap();
    fs::rename(&data, &old).unwrap();
    fs::rename(&backup, &data).unwrap();
    put_rows(&engine, 5..50, VALUE_BYTES);
    engine.close().unwrap();
    assert_rows(&open_at(old), 0..50);
    assert_rows(&open_at(data), 0..5);
}

fn replace_with_copy(path: &Path) {
    fs::copy(path, path.with_extension("copy")).unwrap();
    fs::rename(path.with_extension("copy"), path).unwrap();
}

/// For each way of losing a file, a running engine to which that has happened.
fn open_and_lose_files() -> impl Iterator<Item = (Engine, TempDir)> {
    const SEGMENT: &str = "journal-0000000000000000";
    let losses: [fn(&Path); _] = [
        // Renamed first, since the engine may be adding a segment meanwhile.
        |store| {
            fs::rename(store, store.with_extension("old")).unwrap();
            wait_until(|| fs::remove_dir_all(store.with_extension("old")).is_ok());
        },
        |store| fs::remove_file(store.join("index")).unwrap(),
        |store| fs::remove_file(store.join(SEGMENT)).unwrap(),
        |store| replace_with_copy(&store.join("index")),
        |store| replace_with_copy(&store.join(SEGMENT)),
    ];
    losses.into_iter().map(|lose_file| {
        let root = tempdir().unwrap();
        let engine = Engine::builder(root.path().join("store")).open().unwrap();
        engine.checkpoint().unwrap();
        lose_file(&root.path().join("store"));
        (engine, root)
    })
}

#[track_caller]
fn assert_stopped(engine: &Engine) {
    let error = engine.health().unwrap_err();
    assert!(error.to_string().contains("while the store was open"), "{error}");
    assert_matches!(put_row(engine, 0, VALUE_BYTES), Err(Error::NotCommitted(_)));
    assert!(engine.close().is_err());
}

#[test]
fn lost_file_stops_the_engine_at_the_next_checkpoint() {
    for (engine, _root) in open_and_lose_files() {
        assert_matches!(engine.checkpoint(), Err(Error::Corrupt { .. }));
        assert_stopped(&engine);
    }
}

#[test]
fn lost_file_stops_the_engine_at_the_next_segment() {
    for (engine, _root) in open_and_lose_files() {
        assert_matches!(put_row(&engine, 0, 1 << 20), Err(Error::NotCommitted(_)));
        assert_stopped(&engine);
    }
}

#[test]
fn closing_reports_a_lost_file() {
    for (engine, _root) in open_and_lose_files() {
        assert!(engine.close().is_err());
    }
}

#[test]
fn index_that_is_overwritten_in_place_stops_the_engine() {
    let root = tempdir().unwrap();
    let engine = open_at(root.path().join("store"));
    engine.backup(root.path().join("backup")).unwrap();
    fs::copy(root.path().join("backup/index"), root.path().join("store/index")).unwrap();
    assert_matches!(engine.checkpoint(), Err(Error::Corrupt { .. }));
    assert_stopped(&engine);
}

/// A release of format 1 locks only the directory, and another NFS host sees only the file's lock.
#[test]
fn lock_on_either_the_directory_or_the_index_excludes_an_engine() {
    let root = tempdir().unwrap();
    for path in [root.path().to_owned(), root.path().join("index")] {
        let engine = open_at(&root);
        let file = fs::File::open(path).unwrap();
        assert_matches!(file.try_lock_shared(), Err(fs::TryLockError::WouldBlock));
        engine.close().unwrap();

        file.try_lock().unwrap();
        assert_matches!(Engine::builder(root.path()).open(), Err(Error::InUse(_)));
        assert_matches!(Engine::builder(root.path()).verify(), Err(Error::InUse(_)));
        file.unlock().unwrap();
    }
}

#[test]
fn new_volume_can_take_a_store_a_backup_or_a_salvage() {
    let [store, backup, salvaged] = [(); 3].map(|()| {
        let volume = tempdir().unwrap();
        fs::create_dir(volume.path().join("lost+found")).unwrap();
        volume
    });
    let engine = open_at(&store);
    put_rows(&engine, 0..3, VALUE_BYTES);
    engine.backup(&backup).unwrap();
    engine.close().unwrap();
    Engine::builder(store.path()).salvage(&salvaged).unwrap();
    assert_rows(&open_at(&backup), 0..3);
    assert_rows(&open_at(&salvaged), 0..3);
}
