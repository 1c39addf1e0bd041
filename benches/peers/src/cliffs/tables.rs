//! Table operations after a history of removals, overwrites or unrelated writes.

use std::time::Instant;

use anyhow::{Result, ensure};
use onceward::{Engine, Table, View};

use super::{Checkpoints, Cost, LIVE_COUNT};
use crate::support::run_pipelined;
use crate::workload::mix_bits;

const ROWS: Table<u64, u64> = Table::new("rows");
const OTHER_ROWS: Table<u64, u64> = Table::new("other");

/// The end of the key order from which rows are removed.
#[derive(Clone, Copy)]
pub enum End {
    Front,
    Back,
}

impl End {
    fn make_key(self, row_number: u64) -> u64 {
        match self {
            Self::Front => row_number,
            Self::Back => u64::MAX - row_number,
        }
    }
}

/// Removes rows by key, because a scan for each could take quadratic time.
fn create_pop_history(
    engine: &Engine,
    pop_count: u64,
    end: End,
    checkpoints: Checkpoints,
) -> Result<()> {
    let insert = |n| engine.submit(|tx| tx.put(ROWS, &end.make_key(n), &n));
    let remove = |n| engine.submit(|tx| tx.remove(ROWS, &end.make_key(n)));
    checkpoints.create_history(
        engine,
        pop_count,
        |numbers| run_pipelined(numbers, insert, |()| true),
        |numbers| run_pipelined(numbers, remove, |()| true),
    )
}

/// Times a transaction that finds and removes the row at `end`, excluding its sync.
pub fn measure_pop(
    engine: &Engine,
    pop_count: u64,
    end: End,
    checkpoints: Checkpoints,
) -> Result<Cost> {
    create_pop_history(engine, pop_count, end, checkpoints)?;
    let mut row_number = pop_count;
    Cost::from_calls(|| {
        let start = Instant::now();
        let ticket = engine.submit(|tx| {
            let row = match end {
                End::Front => tx.range(ROWS, ..)?.next(),
                End::Back => tx.range(ROWS, ..)?.next_back(),
            };
            row.map(|row| row.and_then(|row| tx.remove(ROWS, &row.0).map(|()| row))).transpose()
        })?;
        let elapsed = start.elapsed();
        let (row, expected) = (ticket.wait()?, (end.make_key(row_number), row_number));
        ensure!(row == Some(expected), "popped {row:?}, expected {expected:?}");
        let new_number = row_number + LIVE_COUNT;
        engine.transact(|tx| tx.put(ROWS, &end.make_key(new_number), &new_number))?;
        row_number += 1;
        Ok(elapsed)
    })
}

pub fn measure_table_listing(engine: &Engine, pop_count: u64) -> Result<Cost> {
    create_pop_history(engine, pop_count, End::Front, Checkpoints::Automatic)?;
    Cost::from_reads(&vec!["rows".to_owned()], || engine.snapshot()?.tables())
}

/// Returns a snapshot in which the only row is `(0, 0)`, and which precedes the overwrites.
fn create_overwrite_history(engine: &Engine, overwrite_count: u64) -> Result<View> {
    engine.transact(|tx| tx.put(ROWS, &0, &0))?;
    let snapshot = engine.snapshot()?;
    run_pipelined(1..=overwrite_count, |n| engine.submit(|tx| tx.put(ROWS, &0, &n)), |()| true)?;
    Ok(snapshot)
}

pub fn measure_snapshot_get(engine: &Engine, overwrite_count: u64) -> Result<Cost> {
    let snapshot = create_overwrite_history(engine, overwrite_count)?;
    Cost::from_reads(&Some(0), || snapshot.get(ROWS, &0))
}

pub fn measure_snapshot_range(engine: &Engine, overwrite_count: u64) -> Result<Cost> {
    let snapshot = create_overwrite_history(engine, overwrite_count)?;
    Cost::from_reads(&vec![(0, 0)], || snapshot.range(ROWS, ..)?.collect())
}

/// Times the scan of a one-row table after writes to random keys of another table.
pub fn measure_unrelated_scan(engine: &Engine, write_count: u64) -> Result<Cost> {
    engine.transact(|tx| tx.put(ROWS, &0, &0))?;
    let put = |n| engine.submit(|tx| tx.put(OTHER_ROWS, &mix_bits(n), &n));
    run_pipelined(0..write_count, put, |()| true)?;
    Cost::from_reads(&vec![(0, 0)], || engine.snapshot()?.range(ROWS, ..)?.collect())
}
