//! Shared helpers that open stores, and write and check numbered rows.

use std::ops::Range;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use onceward::testing::Sim;
use onceward::{Builder, Engine, Envelope, Error, MessageId, Raw, Result, Table, Transaction};

pub const DIR: &str = "store";
pub const INDEX: &str = "store/index";
pub const RESERVE: &str = "store/reserve";
pub const FIRST_SEGMENT: &str = "store/journal-0000000000000000";
pub const FORMAT_VERSION: u32 = 2;
pub const BLOCK_SIZE: usize = 4096;
pub const SECTOR_SIZE: usize = 512;
pub const DAY: Duration = Duration::from_secs(24 * 3600);

const TEST_TIMEOUT: Duration = Duration::from_secs(300);

pub const ROWS: Table<u64, [u8], Raw> = Table::new("rows");

/// Configures segments of four blocks, and a checkpoint every few commits.
pub fn with_small_checkpoints(builder: Builder) -> Builder {
    builder.checkpoint_bytes(16 << 10)
}

pub fn open(sim: &Sim) -> Engine {
    sim.builder(DIR).open().unwrap()
}

pub fn open_small(sim: &Sim) -> Engine {
    with_small_checkpoints(sim.builder(DIR)).open().unwrap()
}

pub fn make_id(name: impl ToString) -> MessageId {
    MessageId::new(name.to_string()).unwrap()
}

pub fn make_envelope(name: impl ToString) -> Envelope {
    Envelope::new(make_id(name), "payload")
}

/// Returns the prefix of the value of `row`, by which a test can find the row in a file.
pub fn row_label(row: u64) -> Vec<u8> {
    format!("<row {row:06}>").into_bytes()
}

fn make_value(row: u64, size: usize) -> Vec<u8> {
    let mut value = row_label(row);
    value.extend_from_slice(&[row as u8 | 0x80].repeat(size.saturating_sub(value.len())));
    value
}

pub fn stage_row(tx: &mut Transaction, row: u64, size: usize) -> Result<()> {
    tx.put(ROWS, &row, &make_value(row, size))
}

pub fn put_row(engine: &Engine, row: u64, size: usize) -> Result<()> {
    engine.transact(|tx| stage_row(tx, row, size))
}

/// Writes each row in its own commit.
pub fn put_rows(engine: &Engine, rows: Range<u64>, size: usize) {
    for row in rows {
        put_row(engine, row, size).unwrap();
    }
}

/// Returns the row numbers, and asserts that each row has its expected value.
pub fn try_read_rows(engine: &Engine) -> Result<Vec<u64>> {
    let view = engine.snapshot()?;
    let check = |(row, stored): (u64, Vec<u8>)| {
        assert!(stored == make_value(row, stored.len()), "row {row} has a wrong value");
        row
    };
    view.range(ROWS, ..)?.map(|row| row.map(check)).collect()
}

pub fn read_rows(engine: &Engine) -> Vec<u64> {
    try_read_rows(engine).unwrap()
}

#[track_caller]
pub fn assert_rows(engine: &Engine, expected: impl IntoIterator<Item = u64>) {
    assert_eq!(read_rows(engine), Vec::from_iter(expected));
}

/// Returns the file and the offset of a `Corrupt` error.
#[track_caller]
pub fn corruption_location(error: &Error) -> (PathBuf, usize) {
    match error {
        Error::Corrupt { path, offset, .. } => (path.clone(), *offset as usize),
        other => panic!("expected `Corrupt`, got: {other}"),
    }
}

/// Polls until `is_done` returns `true`. The timeout only turns a hang into a failure.
#[track_caller]
pub fn wait_until(mut is_done: impl FnMut() -> bool) {
    let deadline = Instant::now() + TEST_TIMEOUT;
    while !is_done() {
        assert!(Instant::now() < deadline, "the condition is still false after {TEST_TIMEOUT:?}");
        std::thread::sleep(Duration::from_millis(1));
    }
}
