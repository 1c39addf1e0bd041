//! A large commit does not stall small ones, and is stored like any other.

use std::assert_matches;
use std::ops::Range;

use onceward::testing::Sim;
use onceward::{Engine, Error, Result, Transaction};

use crate::support::*;

const CHECKPOINT_BYTES: u64 = 256 << 10;
const ROW_BYTES: usize = 1 << 10;

fn stage_rows(tx: &mut Transaction, mut rows: Range<u64>) -> Result<()> {
    rows.try_for_each(|row| stage_row(tx, row, ROW_BYTES))
}

fn try_submit_rows(engine: &Engine, rows: Range<u64>) -> Result<()> {
    engine.try_submit(|tx| stage_rows(tx, rows.clone()))?.wait()
}

#[test]
fn small_commits_continue_while_a_second_large_one_waits_for_the_checkpoint() {
    let sim = Sim::new(1);
    let engine = sim.threaded_builder(DIR).checkpoint_bytes(CHECKPOINT_BYTES).open().unwrap();
    std::thread::scope(|scope| {
        let stall = sim.disk().stall_syncs(INDEX);
        engine.transact(|tx| stage_rows(tx, 0..1000)).unwrap();
        stall.wait_until_blocked();
        // Segments are allocated for twice the first commit, so this one needs no more.
        assert_matches!(try_submit_rows(&engine, 1000..1300), Err(Error::Busy));
        scope.spawn(|| engine.transact(|tx| stage_rows(tx, 1000..2000)).unwrap());
        put_rows(&engine, 2000..2100, ROW_BYTES);
        assert_rows(&engine, (0..1000).chain(2000..2100));
    });
    assert_rows(&engine, 0..2100);
}

#[test]
fn small_commits_have_a_bounded_allowance_after_a_large_one() {
    let sim = Sim::new(1);
    let engine = sim.builder(DIR).checkpoint_bytes(CHECKPOINT_BYTES).open().unwrap();
    engine.transact(|tx| stage_rows(tx, 0..1000)).unwrap();
    // No background job runs here, so only a stalled commit starts a checkpoint.
    let row_count = (1000..2000)
        .take_while(|&row| {
            put_row(&engine, row, ROW_BYTES).unwrap();
            engine.stats().checkpoints == 0
        })
        .count() as u64;
    let max_count = CHECKPOINT_BYTES / 2 / ROW_BYTES as u64;
    assert!((max_count * 3 / 4..=max_count).contains(&row_count), "{row_count} rows");
}

#[test]
fn commit_that_becomes_the_log_keeps_earlier_commits_and_snapshots() {
    let sim = Sim::new(1);
    let engine = open(&sim);
    put_rows(&engine, 0..20, 100);
    let snapshot = engine.snapshot().unwrap();
    engine.transact(|tx| stage_rows(tx, 10..9000)).unwrap();
    put_rows(&engine, 9000..9010, 100);
    let get_length = |row| engine.snapshot().unwrap().get(ROWS, &row).unwrap().unwrap().len();
    assert_eq!([9, 10, 8999, 9000].map(get_length), [100, ROW_BYTES, ROW_BYTES, 100]);
    assert_eq!(snapshot.get(ROWS, &10).unwrap().unwrap().len(), 100);
    assert_eq!(snapshot.get(ROWS, &20).unwrap(), None);
    assert_rows(&engine, 0..9010);
    assert_eq!(engine.stats().checkpoints, 0);
    sim.crash();
    drop((snapshot, engine));
    assert_rows(&open(&sim), 0..9010);
}

#[test]
fn large_commit_conflicts_with_a_write_in_any_later_memtable() {
    for (checkpoints_before, checkpoints_after) in [(0, 0), (0, 1), (0, 2), (1, 1), (1, 2), (2, 2)]
    {
        let sim = Sim::new(1);
        let engine = open(&sim);
        let run_checkpoints = |count| {
            for _ in 0..count {
                put_row(&engine, 1, 100).unwrap();
                engine.checkpoint().unwrap();
            }
        };
        let mut values = Vec::new();
        let work = |tx: &mut Transaction| {
            values.push(tx.get(ROWS, &0)?.is_some());
            if values.len() == 1 {
                run_checkpoints(checkpoints_before);
                put_row(&engine, 0, 100)?;
                run_checkpoints(checkpoints_after);
            }
            stage_rows(tx, 1..200)
        };
        engine.transact(work).unwrap();
        assert_eq!(values, [false, true], "{checkpoints_before}, {checkpoints_after}");
    }
}

#[test]
fn oversized_transaction_returns_after_its_checkpoint() {
    let sim = Sim::new(1);
    let engine = open(&sim);
    // A removal counts for over 128 bytes.
    engine.transact(|tx| (0..1 << 19).try_for_each(|row| tx.remove(ROWS, &row))).unwrap();
    assert_eq!(engine.stats().checkpoints, 1);
}
