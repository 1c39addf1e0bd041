//! On a full disk, commits fail, reads keep working, and no data is lost.

use std::assert_matches;
use std::io::ErrorKind;

use onceward::testing::{Machine, Sim};
use onceward::{Engine, Error};

use crate::support::*;

const VALUE_BYTES: usize = 3000;

fn set_free_bytes(sim: &Sim, bytes: u64) {
    sim.disk().set_capacity(Some(sim.disk().used() + bytes));
}

#[track_caller]
fn assert_storage_full(error: &Error) {
    assert_matches!(error, Error::Io { cause, .. } if cause.kind() == ErrorKind::StorageFull);
}

/// Adds rows from `first` on until a commit fails, and returns that row's number.
fn fill_disk(engine: &Engine, first: u64) -> u64 {
    let failure =
        (first..1000).find_map(|row| Some((row, put_row(engine, row, VALUE_BYTES).err()?)));
    let (row, error) = failure.expect("the disk never filled");
    let Error::NotCommitted(cause) = error else { panic!("{error}") };
    assert_storage_full(&cause);
    engine.health().unwrap();
    assert_rows(engine, 0..row);
    row
}

/// Removes the capacity limit. Asserts that commits succeed again and survive a power failure.
fn assert_resumes(sim: &Sim, engine: &Engine, next_row: u64) {
    sim.disk().set_capacity(None);
    put_rows(engine, next_row..next_row + 20, VALUE_BYTES);
    sim.crash();
    assert_eq!(sim.builder(DIR).verify().unwrap().rows, next_row + 20);
}

/// Returns amounts of free space at some of which the journal runs out first, and at others the
/// index.
fn free_space_amounts() -> impl Iterator<Item = u64> {
    (0..6).map(|step| step * (36 << 10))
}

#[test]
fn engine_resumes_without_a_restart_once_space_is_freed() {
    for free_bytes in free_space_amounts() {
        let sim = Sim::new(free_bytes);
        for builder in [Machine::builder, Machine::threaded_builder] {
            let engine = with_small_checkpoints(builder(&sim, DIR)).open().unwrap();
            set_free_bytes(&sim, free_bytes);
            let next_row = fill_disk(&engine, read_rows(&engine).len() as u64);
            assert_resumes(&sim, &engine, next_row);
        }
    }
}

#[test]
fn store_reopens_repeatedly_while_the_disk_is_full() {
    for free_bytes in free_space_amounts() {
        let sim = Sim::new(free_bytes);
        let mut engine = open_small(&sim);
        set_free_bytes(&sim, free_bytes);
        let mut next_row = fill_disk(&engine, 0);
        for round in 0..4 {
            if round % 2 == 0 {
                sim.crash();
            } else {
                engine.close().unwrap();
            }
            set_free_bytes(&sim, 0);
            engine = open_small(&sim);
            next_row = fill_disk(&engine, next_row);
        }
        assert_resumes(&sim, &engine, next_row);
    }
}

/// Returns an engine whose checkpoint of rows 0 to 19 has just run out of space, since another
/// program takes all that the store frees.
fn open_with_failed_checkpoint(sim: &Sim) -> Engine {
    let engine = open(sim);
    engine.transact(|tx| (0..20).try_for_each(|row| stage_row(tx, row, VALUE_BYTES))).unwrap();
    sim.run_until_idle();
    sim.disk().set_capacity(Some(0));
    assert_storage_full(&engine.checkpoint().unwrap_err());
    engine
}

#[test]
fn checkpoint_that_runs_out_of_space_completes_later() {
    let sim = Sim::new(1);
    let engine = open_with_failed_checkpoint(&sim);
    assert_matches!(put_row(&engine, 20, VALUE_BYTES), Err(Error::NotCommitted(_)));
    for row in 0..5 {
        engine.transact(|tx| tx.remove(ROWS, &row)).unwrap();
    }
    assert_storage_full(&engine.checkpoint().unwrap_err());
    assert_rows(&engine, 5..20);

    sim.disk().set_capacity(None);
    engine.checkpoint().unwrap();
    sim.crash();
    let verified = sim.builder(DIR).verify().unwrap();
    assert_eq!((verified.rows, verified.replayed), (15, 0));
}

#[test]
fn power_failure_while_a_checkpoint_waits_for_space_loses_nothing() {
    for seed in 0..8 {
        let sim = Sim::new(seed);
        let engine = open_with_failed_checkpoint(&sim);
        engine.transact(|tx| tx.remove(ROWS, &0)).unwrap();
        sim.crash();
        assert_rows(&open(&sim), 1..20);
    }
}

#[test]
fn creation_that_ran_out_of_space_succeeds_later() {
    for free_bytes in free_space_amounts() {
        let sim = Sim::new(free_bytes);
        set_free_bytes(&sim, free_bytes);
        assert_storage_full(&sim.builder(DIR).open().unwrap_err());
        sim.disk().set_capacity(None);
        assert_resumes(&sim, &open(&sim), 0);
    }
}
