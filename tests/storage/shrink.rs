//! The files shrink by themselves after data is deleted.

use std::ops::Range;
use std::time::Duration;

use onceward::testing::Sim;
use onceward::{Builder, Engine, Envelope, Filter, Inbox, Raw, Reject, Table, Transaction};

use crate::support::*;

const CHECKPOINT_BYTES: u64 = 256 << 10;
/// What an index may have besides twice its live data: redb's own pages, and too few free ones to
/// be worth a rewrite.
const OVERHEAD_BYTES: u64 = 192 << 10;
/// The reserve of an idle store, and the segments that are open.
const MAX_OTHER_BYTES: u64 = 4 << 20;
const INBOX: &str = "in";
const MINUTE: Duration = Duration::from_secs(60);

fn configure(builder: Builder) -> Builder {
    builder.checkpoint_bytes(CHECKPOINT_BYTES).inbox(Inbox::new(INBOX).pull())
}

fn open_configured(sim: &Sim) -> Engine {
    configure(sim.builder(DIR)).open().unwrap()
}

/// Calls `change` for each of `rows`, 25 in a commit.
fn change_rows(
    engine: &Engine,
    rows: Range<u64>,
    change: impl Fn(&mut Transaction, u64) -> onceward::Result<()>,
) {
    for batch in Vec::from_iter(rows).chunks(25) {
        engine.transact(|tx| batch.iter().try_for_each(|&row| change(tx, row))).unwrap();
    }
}

fn remove_row(tx: &mut Transaction, row: u64) -> onceward::Result<()> {
    tx.remove(ROWS, &row).map(drop)
}

fn get_index_length(sim: &Sim) -> u64 {
    sim.disk().read(INDEX).unwrap().len() as u64
}

/// Leaves the store idle for `idle_time`. It must then be small, and do no more I/O.
#[track_caller]
fn assert_shrinks(sim: &Sim, idle_time: Duration, live_bytes: u64) {
    let max_length = 2 * live_bytes + OVERHEAD_BYTES;
    assert!(get_index_length(sim) > max_length, "the index is small already");
    sim.advance(idle_time);
    let (length, used_bytes) = (get_index_length(sim), sim.disk().used());
    assert!(length <= max_length, "the index has {length} bytes for {live_bytes} that are live");
    assert!(used_bytes <= length + MAX_OTHER_BYTES, "{used_bytes} bytes are allocated");
    assert_no_io(sim);
}

#[track_caller]
fn assert_no_io(sim: &Sim) {
    let operation_count = sim.disk().operations();
    for _ in 0..10 {
        sim.advance(MINUTE);
    }
    assert_eq!(sim.disk().operations(), operation_count);
}

#[test]
fn deleting_most_rows_of_any_size_shrinks_an_idle_store() {
    for (row_count, size) in [(30_000, 100), (4000, 1000), (2000, 2000), (200, 30_000)] {
        let sim = Sim::new(1);
        let engine = open_configured(&sim);
        change_rows(&engine, 0..row_count, |tx, row| stage_row(tx, row, size));
        engine.checkpoint().unwrap();
        change_rows(&engine, 0..row_count, |tx, row| match row % 10 {
            0 => Ok(()),
            _ => remove_row(tx, row),
        });
        assert_shrinks(&sim, MINUTE, row_count / 10 * size as u64);
        engine.close().unwrap();
        sim.builder(DIR).verify().unwrap();
        assert_rows(&open_configured(&sim), (0..row_count).step_by(10));
    }
}

/// Neither the tombstones nor the new values are enough to make a merge due.
#[test]
fn a_few_small_changes_that_hide_large_rows_shrink_the_store() {
    type Change = fn(&mut Transaction, u64) -> onceward::Result<()>;
    let changes: [Change; 2] = [remove_row, |tx, row| stage_row(tx, row, 0)];
    for (change, size) in changes.into_iter().flat_map(|it| [(it, 1000), (it, 3000)]) {
        let sim = Sim::new(1);
        let engine = open_configured(&sim);
        let is_large = |row: u64| row.is_multiple_of(5);
        change_rows(&engine, 0..10_000, |tx, row| {
            stage_row(tx, row, if is_large(row) { size } else { 0 })
        });
        sim.advance(MINUTE);
        change_rows(
            &engine,
            0..10_000,
            |tx, row| if is_large(row) { change(tx, row) } else { Ok(()) },
        );
        assert_shrinks(&sim, MINUTE, 10_000 * 20);
    }
}

#[test]
fn a_drained_backlog_and_discarded_dead_letters_shrink_the_store() {
    for is_dead in [false, true] {
        let sim = Sim::new(1);
        let engine = open_configured(&sim);
        change_rows(&engine, 0..3000, |tx, row| {
            let payload = vec![1; [300, 3000][row as usize % 2]];
            let message = Envelope::new(make_id(row), payload).sent_at(tx.now());
            match is_dead {
                true => tx.add_dead_letter(INBOX, message, Reject::new("declined")),
                false => tx.deliver(INBOX, message).map(drop),
            }
        });
        engine.discard_all(Filter::all()).unwrap();
        if !is_dead {
            change_rows(&engine, 0..3000, |tx, row| tx.cancel(INBOX, &make_id(row)).map(drop));
        }
        assert_shrinks(&sim, MINUTE, 3000 * 30);
    }
}

#[test]
fn expired_deduplication_records_shrink_the_store() {
    let sim = Sim::new(1);
    let engine = open_configured(&sim);
    change_rows(&engine, 0..10_000, |tx, row| {
        tx.accept(INBOX, &make_id(format!("{row:x<100}")), tx.now()).map(drop)
    });
    sim.advance(MINUTE);
    assert_shrinks(&sim, 8 * DAY, 0);
}

#[test]
fn space_that_a_snapshot_pinned_is_freed_and_the_snapshot_outlives_a_rewrite() {
    let sim = Sim::new(1);
    let engine = open_configured(&sim);
    change_rows(&engine, 0..500, |tx, row| stage_row(tx, row, 900));
    engine.close().unwrap();
    let engine = open_configured(&sim);
    let snapshot = engine.snapshot().unwrap();
    for size in [800, 700, 600, 500, 400] {
        change_rows(&engine, 0..500, |tx, row| stage_row(tx, row, size));
        engine.checkpoint().unwrap();
    }
    assert_shrinks(&sim, MINUTE, 500 * 400);
    let values = snapshot.range(ROWS, ..).unwrap().map(|row| row.unwrap().1.len());
    assert_eq!(Vec::from_iter(values), [900; 500]);

    // A second rewrite waits until the file that the first replaced is closed.
    change_rows(&engine, 0..500, remove_row);
    sim.advance(MINUTE);
    drop(snapshot);
    assert_shrinks(&sim, MINUTE, 0);
}

#[test]
fn a_store_that_is_never_idle_shrinks() {
    let sim = Sim::new(1);
    let engine = open_configured(&sim);
    change_rows(&engine, 0..1000, |tx, row| stage_row(tx, row, 4000));
    change_rows(&engine, 0..1000, remove_row);
    for _ in 0..90 {
        put_row(&engine, 0, 100).unwrap();
        sim.advance(Duration::from_secs(1));
    }
    assert!(get_index_length(&sim) < OVERHEAD_BYTES, "{} bytes", get_index_length(&sim));
}

#[test]
fn a_store_with_no_obsolete_rows_is_not_rewritten() {
    for size in [20, 1100, 2100, 4200] {
        let sim = Sim::new(1);
        let engine = open_configured(&sim);
        change_rows(&engine, 0..(3 << 20) / (size as u64 + 80), |tx, row| stage_row(tx, row, size));
        engine.compact().unwrap();
        engine.close().unwrap();
        let _engine = open_configured(&sim);
        let sync_count = sim.disk().syncs();
        sim.advance(MINUTE);
        // The checkpoint of the commit that opening makes.
        assert!(sim.disk().syncs() - sync_count < 20, "rows of {size} bytes were rewritten");
        assert_no_io(&sim);
    }
}

/// These rows fill redb's pages badly, so even a new file is much larger than their estimated size.
#[test]
fn a_small_commit_does_not_repeat_a_rewrite_that_frees_nothing() {
    const PADDED_ROWS: Table<str, [u8], Raw> = Table::new("padded");
    let layouts = [(10, [1030, 3100]), (2100, [1030, 1030]), (4000, [1030, 1030])];
    let mut repeated = Vec::new();
    for (key_length, value_sizes) in layouts {
        for row_count in [300, 400, 550] {
            let sim = Sim::new(1);
            let engine = open_configured(&sim);
            change_rows(&engine, 0..row_count, |tx, row| {
                let value = vec![1; value_sizes[row as usize % 2]];
                tx.put(PADDED_ROWS, &format!("{row:0key_length$}"), &value)
            });
            engine.compact().unwrap();
            sim.advance(MINUTE);
            let sync_count = sim.disk().syncs();
            put_row(&engine, 0, 10).unwrap();
            sim.advance(MINUTE);
            let sync_count = sim.disk().syncs() - sync_count;
            repeated.extend((sync_count >= 20).then_some((key_length, row_count, sync_count)));
        }
    }
    assert_eq!(repeated, []);
}

#[test]
fn a_full_disk_gets_holes_first_and_a_shorter_file_later() {
    let sim = Sim::new(1);
    let engine = open_configured(&sim);
    change_rows(&engine, 0..2000, |tx, row| stage_row(tx, row, 4000));
    change_rows(&engine, 0..1500, remove_row);
    engine.checkpoint().unwrap();
    engine.close().unwrap();
    let engine = open_configured(&sim);
    let used_bytes = sim.disk().used();
    sim.disk().set_capacity(Some(used_bytes - (1 << 20)));
    sim.advance(MINUTE);
    assert!(sim.disk().used() < used_bytes - (4 << 20));
    assert_shrinks(&sim, 10 * MINUTE, 500 * 4000);
    assert_rows(&engine, 1500..2000);
}

#[test]
fn the_checkpoint_thread_shrinks_a_store_whose_last_commit_removes_the_data() {
    let sim = Sim::new(1);
    let engine = configure(sim.threaded_builder(DIR)).open().unwrap();
    put_rows(&engine, 0..20, 100_000);
    engine.checkpoint().unwrap();
    let advance_clock = || sim.clock().advance(Duration::from_secs(1));
    for _ in 0..1500 {
        advance_clock();
        std::thread::sleep(Duration::from_millis(1));
    }
    change_rows(&engine, 0..20, remove_row);
    wait_until(|| {
        advance_clock();
        get_index_length(&sim) < OVERHEAD_BYTES
    });
}
