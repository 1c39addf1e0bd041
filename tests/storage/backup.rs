//! `verify` changes nothing, and a backup is complete or cannot be opened.

use std::assert_matches;
use std::thread;

use onceward::testing::Sim;
use onceward::{Answer, ByteTable, Envelope, Error, Filter, Inbox, Reject, Result, Table};

use crate::image::Image;
use crate::sample::{Contents, MESSAGE_COUNT, SAMPLE, with_queues};
use crate::support::*;

const COPY: &str = "copy";

#[test]
fn verify_counts_the_contents_and_writes_nothing_even_after_a_crash() {
    let sim = SAMPLE.image.boot();
    let engine = open(&sim);
    put_rows(&engine, 100..103, 100);
    let commits = engine.stats().commits;
    sim.crash();

    let operations = sim.disk().operations();
    let found = sim.builder(DIR).verify().unwrap();
    assert_eq!(sim.disk().operations(), operations);
    // Opening made a commit too.
    assert_eq!((found.commits, found.replayed), (commits, 4));
    assert_eq!((found.rows, found.remembered_ids), (MESSAGE_COUNT + 3, MESSAGE_COUNT));
    assert_eq!((found.pending, found.dead), (2 * MESSAGE_COUNT - 1, 1));
}

#[test]
fn backup_is_complete_and_independent_of_its_source() {
    let sim = SAMPLE.image.boot();
    let engine = open(&sim);
    engine.backup(COPY).unwrap();
    put_row(&engine, 100, 100).unwrap();
    sim.crash();

    sim.builder(COPY).verify().unwrap();
    let copy = with_queues(sim.builder(COPY)).open().unwrap();
    assert_eq!(Contents::read(&copy).unwrap(), SAMPLE.contents);
    assert_eq!(
        SAMPLE.accept_all_ids(&copy).unwrap(),
        vec![Answer::Duplicate; MESSAGE_COUNT as usize]
    );
    put_row(&copy, 200, 100).unwrap();
    sim.crash();
    assert_rows(&sim.builder(COPY).open().unwrap(), (0..MESSAGE_COUNT).chain([200]));
    assert_rows(&open(&sim), (0..MESSAGE_COUNT).chain([100]));
}

#[test]
fn backup_keeps_the_floor() {
    let sim = Sim::new(1);
    let engine = open(&sim);
    let sent_at = engine.now();
    engine.transact(|tx| tx.accept("in", &make_id("old"), sent_at)).unwrap();
    sim.advance(8 * DAY);
    engine.backup(COPY).unwrap();

    let copy = sim.builder(COPY).open().unwrap();
    let answer = copy.transact(|tx| tx.accept("in", &make_id("old"), sent_at)).unwrap();
    assert_eq!((answer, copy.stats().floor), (Answer::Expired, Some(sent_at)));
}

#[test]
fn commits_and_checkpoints_continue_during_a_backup() {
    let sim = Sim::new(1);
    let engine = with_small_checkpoints(sim.threaded_builder(DIR)).open().unwrap();
    put_rows(&engine, 0..30, 1000);
    thread::scope(|scope| {
        let stall = sim.disk().stall_syncs(COPY);
        scope.spawn(|| engine.backup(COPY).unwrap());
        stall.wait_until_blocked();
        engine.transact(|tx| (0..30).try_for_each(|row| tx.remove(ROWS, &row))).unwrap();
        put_rows(&engine, 30..130, 1000);
    });
    assert_rows(&sim.builder(COPY).open().unwrap(), 0..30);
    assert_rows(&engine, 30..130);
}

#[test]
fn interrupted_backup_is_complete_or_cannot_be_opened() {
    let sim = Sim::new(1);
    put_rows(&open_small(&sim), 0..3, 100);
    let (image, mut open_failures) = (Image::capture(&sim), 0);
    for operations in 0.. {
        let sim = image.boot();
        let engine = open_small(&sim);
        engine.checkpoint().unwrap();
        sim.disk().halt_after(operations);
        let is_finished = engine.backup(COPY).is_ok();
        if operations % 2 == 0 {
            sim.crash();
        } else {
            sim.kill();
        }

        let has_begun = sim.disk().files().iter().any(|path| path.starts_with(COPY));
        match has_begun.then(|| sim.builder(COPY).open()) {
            Some(Ok(copy)) => assert_rows(&copy, 0..3),
            Some(Err(error)) => {
                assert!(!is_finished && error.to_string().contains("not finished"), "{error}");
                open_failures += 1;
            }
            None => assert!(!is_finished),
        }
        if is_finished {
            break;
        }
    }
    assert!(open_failures > 10);
}

#[test]
fn failed_backup_changes_neither_the_store_nor_existing_files() {
    let sim = Sim::new(1);
    let engine = open(&sim);
    sim.disk().write("taken/notes", "mine");
    assert_matches!(engine.backup("taken"), Err(Error::Io { .. }));
    assert_matches!(engine.backup(DIR), Err(Error::InUse(_)));
    assert_eq!(sim.disk().files().iter().filter(|path| path.starts_with("taken")).count(), 1);

    sim.disk().set_capacity(Some(sim.disk().used() + 10_000));
    assert_matches!(engine.backup(COPY), Err(Error::Io { .. }));
    assert_matches!(sim.builder(COPY).open(), Err(Error::Corrupt { .. }));
    put_row(&engine, 0, 100).unwrap();
}

#[test]
fn backup_writes_nothing_to_its_source() {
    let sim = Sim::new(1);
    let engine = open(&sim);
    put_rows(&engine, 0..3, 100);
    let before = Image::capture(&sim);
    engine.backup(COPY).unwrap();
    assert!(Image::capture(&sim) == before);
    assert_rows(&sim.builder(COPY).open().unwrap(), 0..3);
}

const DELETED: &str = "deleted@example.com";

/// Leaves `DELETED` in the index, in every kind of row, and deletes all of those rows. So many live
/// rows surround them that no compaction drops them.
fn write_and_delete(sim: &Sim) -> Result<onceward::Engine> {
    const CONTACTS: ByteTable = Table::new("contacts");
    let inbox = Inbox::new("in").on_any(|message, _| match message.id().as_str() {
        "rejected" => Err(Reject::new(DELETED).into()),
        _ => Ok(()),
    });
    let engine = sim.builder(DIR).inbox(inbox).open()?;
    let (small, large) = (DELETED.as_bytes(), DELETED.repeat(500).into_bytes());
    engine.transact(|tx| tx.accept("in", &make_id(DELETED), tx.now()))?;
    sim.advance(8 * DAY);
    engine.pause("in")?;
    engine.transact(|tx| {
        (0..500).try_for_each(|row| stage_row(tx, row, 100))?;
        for (name, value) in [("small", small), ("large", &large), ("rejected", small)] {
            tx.put(CONTACTS, name.as_bytes(), value)?;
            tx.deliver("in", Envelope::new(make_id(name), value.to_vec()).sent_at(tx.now()))?;
        }
        tx.put(CONTACTS, small, b"the key is the address")
    })?;
    engine.checkpoint()?;
    engine.resume("in")?;
    sim.run_until_idle();
    engine.checkpoint()?;
    assert_eq!(engine.discard_all(Filter::all())?, 1);
    engine.transact(|tx| {
        tx.put(CONTACTS, b"small", b"replaced")?;
        [&b"large"[..], b"rejected", small].into_iter().try_for_each(|key| tx.remove(CONTACTS, key))
    })?;
    Ok(engine)
}

#[test]
fn backup_or_salvage_holds_only_live_data() {
    let sim = Sim::new(1);
    let engine = write_and_delete(&sim).unwrap();
    engine.backup("from-journal").unwrap();
    engine.checkpoint().unwrap();
    engine.backup("from-index").unwrap();
    engine.close().unwrap();
    sim.builder(DIR).salvage("salvaged").unwrap();

    let has_deleted_data = |directory: &str| {
        let paths = sim.disk().files().into_iter().filter(|path| path.starts_with(directory));
        let mut files = paths.map(|path| sim.disk().read(path).unwrap());
        files.any(|file| file.windows(DELETED.len()).any(|bytes| bytes == DELETED.as_bytes()))
    };
    assert!(has_deleted_data(DIR));
    for copy in ["from-journal", "from-index", "salvaged"] {
        assert!(!has_deleted_data(copy), "{copy}");
        let found = sim.builder(copy).verify().unwrap();
        assert_eq!((found.rows, found.remembered_ids), (501, 3), "{copy}");
    }
}
