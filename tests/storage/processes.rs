//! Real files, and real processes that share them or are killed.

use std::assert_matches;
use std::io::{BufRead, BufReader, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::{env, fs, thread};

use onceward::{Answer, Engine, Error, Inbox, Table, Transaction};

use crate::support::*;

/// The environment variable that passes the store's path to a child process.
const STORE_VARIABLE: &str = "ONCEWARD_TEST_STORE";
const WRITER_COUNT: u64 = 4;
/// How many messages each writer has delivered, and how many have been handled in all.
const DELIVERED: Table<u64, u64> = Table::new("delivered");
const HANDLED: Table<str, u64> = Table::new("handled");

fn open_with_counting_inbox(dir: &Path) -> Engine {
    let inbox = Inbox::new("in").on_any(|_, context| {
        context.update(HANDLED, "all", |count| *count += 1)?;
        Ok(())
    });
    with_small_checkpoints(Engine::builder(dir)).inbox(inbox).open().unwrap()
}

/// Prints each writer's count once it is acknowledged, until it is killed.
#[test]
#[ignore = "the child process of the kill loop"]
fn writer_process() {
    let Some(dir) = env::var_os(STORE_VARIABLE) else { return };
    let engine = open_with_counting_inbox(dir.as_ref());
    for writer in 0..WRITER_COUNT {
        let engine = engine.clone();
        let deliver = move |tx: &mut Transaction| {
            let count = tx.update(DELIVERED, &writer, |count| *count += 1)?;
            let message = make_envelope(format!("{writer}-{count}")).sent_at(tx.now());
            assert_eq!(tx.deliver("in", &message)?, Answer::Accepted);
            stage_row(tx, writer, 1000).map(|()| count)
        };
        thread::spawn(move || {
            loop {
                println!("acknowledged {writer} {}", engine.transact(deliver).unwrap());
            }
        });
    }
    // Exit when stdin closes, so that this process does not outlive a failed parent.
    let _ = std::io::stdin().read(&mut [0]);
    std::process::exit(1);
}

fn spawn_writer(dir: &Path) -> Child {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", "processes::writer_process", "--ignored", "--nocapture"]);
    command.env(STORE_VARIABLE, dir).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap()
}

fn parse_acknowledgement(line: &str) -> Option<(usize, u64)> {
    let (writer, count) = line.split_once("acknowledged ")?.1.split_once(' ')?;
    Some((writer.parse().ok()?, count.parse().ok()?))
}

#[test]
fn repeatedly_killed_process_loses_nothing_and_repeats_nothing() {
    let dir = tempfile::tempdir().unwrap();
    let mut acknowledged = [0; WRITER_COUNT as usize];
    for round in 0..20 {
        let mut child = spawn_writer(dir.path());
        let lines = BufReader::new(child.stdout.take().unwrap()).lines();
        let counts = lines.filter_map(|line| parse_acknowledgement(&line.unwrap()));
        for (line_index, (writer, count)) in counts.enumerate() {
            assert!(count > acknowledged[writer], "an acknowledged commit was lost");
            acknowledged[writer] = count;
            if line_index == round * 13 % 50 {
                assert_matches!(Engine::open(dir.path()), Err(Error::InUse(_)));
                child.kill().unwrap();
            }
        }
        assert_eq!(child.wait().unwrap().code(), None, "the child exited before it was killed");
        Engine::builder(dir.path()).verify().unwrap();
    }

    let engine = open_with_counting_inbox(dir.path());
    engine.wait_idle(DAY).unwrap();
    let view = engine.snapshot().unwrap();
    let delivered =
        (0..WRITER_COUNT).map(|writer| view.get(DELIVERED, &writer).unwrap().unwrap_or(0));
    let delivered = Vec::from_iter(delivered);
    assert!(
        delivered.iter().zip(acknowledged).all(|(&stored, acknowledged)| stored >= acknowledged)
    );
    // A message that was being handled at many of the kills may be dead-lettered as poison.
    let handled = view.get(HANDLED, "all").unwrap().unwrap();
    assert_eq!(handled + engine.stats().dead, delivered.iter().sum::<u64>());
}

/// Between its fork and its exec, a child shares the descriptor that holds the lock. Children are
/// spawned without a pause, so a hundred cycles are enough to hit that interval.
#[test]
fn store_reopens_while_another_thread_spawns_processes() {
    let (dir, is_done) = (tempfile::tempdir().unwrap(), AtomicBool::new(false));
    thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Ordering::SeqCst) {
                Command::new("true").status().unwrap();
            }
        });
        let cycle = |_| with_small_checkpoints(Engine::builder(dir.path())).open()?.close();
        let result = (0..100).try_for_each(cycle);
        is_done.store(true, Ordering::SeqCst);
        result.unwrap();
    });
}

#[test]
fn open_store_excludes_other_engines() {
    let dir = tempfile::tempdir().unwrap();
    let (store, copy) = (dir.path().join("store"), dir.path().join("copy"));
    let engine = Engine::open(&store).unwrap();
    let builder = || Engine::builder(&store);
    let errors = [builder().open().err(), builder().verify().err(), builder().salvage(copy).err()];
    for error in errors {
        assert_matches!(error, Some(Error::InUse(path)) if path == store);
    }
    put_row(&engine, 0, 100).unwrap();
    engine.close().unwrap();
    assert_rows(&builder().open().unwrap(), [0]);
}

#[test]
fn store_and_its_copies_are_private_to_their_owner() {
    let dir = tempfile::tempdir().unwrap();
    let directories = ["store", "backup", "salvage"].map(|name| dir.path().join(name));
    Engine::open(&directories[0]).unwrap().backup(&directories[1]).unwrap();
    Engine::builder(&directories[0]).salvage(&directories[2]).unwrap();

    let mode = |path: &Path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
    for directory in directories {
        assert_eq!(mode(&directory), 0o700);
        for file in fs::read_dir(directory).unwrap() {
            assert_eq!(mode(&file.unwrap().path()), 0o600);
        }
    }
}
