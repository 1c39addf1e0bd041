//! Range and prefix scans, against an ordered map.

use std::collections::BTreeMap;
use std::ops::{Bound, RangeBounds};

use fastrand::Rng;
use onceward::{ByteTable, Raw, Result, Rows, Table, View};

use crate::fixture::*;

/// One name is a prefix of the other, which detects a scan that continues past its table.
const TABLES: [ByteTable; 2] = [Table::new("t"), Table::new("t\0")];

type Model = [BTreeMap<Vec<u8>, Vec<u8>>; 2];

/// Returns a short key of boundary byte values, so that many keys are prefixes of or adjacent to
/// others.
fn random_key(rng: &mut Rng) -> Vec<u8> {
    (0..rng.usize(..4)).map(|_| [0, 1, 0x7f, 0xfe, 0xff][rng.usize(..5)]).collect()
}

fn random_bound(rng: &mut Rng) -> Bound<Vec<u8>> {
    [Bound::Included(random_key(rng)), Bound::Excluded(random_key(rng)), Bound::Unbounded]
        [rng.usize(..3)]
    .clone()
}

/// Compares `rows` with `expected` from the front, the back or both at random, until both are
/// exhausted.
fn assert_rows_match<'a>(
    rng: &mut Rng,
    mut rows: Rows<'_, [u8], [u8], Raw>,
    mut expected: impl DoubleEndedIterator<Item = (&'a Vec<u8>, &'a Vec<u8>)>,
) -> Result<()> {
    let from_back = rng.u8(..=2);
    loop {
        let (row, expected) = if rng.u8(..2) < from_back {
            (rows.next_back(), expected.next_back())
        } else {
            (rows.next(), expected.next())
        };
        assert_eq!(row.transpose()?.as_ref().map(|(key, value)| (key, value)), expected);
        if expected.is_none() {
            assert!(rows.next().is_none() && rows.next_back().is_none());
            return Ok(());
        }
    }
}

fn assert_view_matches_model(rng: &mut Rng, view: &View, model: &Model) -> Result<()> {
    for (table, rows) in TABLES.into_iter().zip(model) {
        let (range, prefix) = ((random_bound(rng), random_bound(rng)), random_key(rng));
        let in_range = rows.iter().filter(|(key, _)| range.contains(*key));
        assert_rows_match(rng, view.range(table, range.clone())?, in_range)?;
        let with_prefix = rows.iter().filter(|(key, _)| key.starts_with(&prefix));
        assert_rows_match(rng, view.prefix(table, &prefix)?, with_prefix)?;
        assert_eq!(view.get(table, &prefix)?.as_ref(), rows.get(&prefix));
    }
    Ok(())
}

#[test]
fn scans_from_both_ends_agree_with_a_model_across_checkpoints_and_crashes() -> Result<()> {
    let (mut harness, mut model, rng) =
        (TestHarness::without_queues(), Model::default(), &mut Rng::with_seed(7));
    for round in 0..300_u32 {
        let (snapshot, before) = (harness.snapshot()?, model.clone());
        harness.transact(|tx| {
            for _ in 0..rng.usize(..12) {
                let (table, key) = (rng.usize(..2), random_key(rng));
                if rng.u8(..3) == 0 {
                    tx.remove(TABLES[table], &key)?;
                    model[table].remove(&key);
                } else {
                    let value = round.to_be_bytes()[rng.usize(..=4)..].to_vec();
                    tx.put(TABLES[table], &key, &value)?;
                    model[table].insert(key, value);
                }
            }
            assert_view_matches_model(rng, tx, &model)
        })?;
        if rng.u8(..8) == 0 {
            harness.checkpoint()?;
        }
        assert_view_matches_model(rng, &snapshot, &before)?;
        drop(snapshot);
        if round % 100 == 50 {
            harness.crash();
        }
        assert_view_matches_model(rng, &harness.snapshot()?, &model)?;
    }
    Ok(())
}

#[test]
fn typed_keys_scan_in_their_own_order() -> Result<()> {
    const LINES: Table<(String, i64), ()> = Table::new("lines");
    TestHarness::without_queues().transact(|tx| {
        for (name, line) in [("ann", 300), ("anna", 0), ("ann", -2), ("an", 9), ("ann", 5)] {
            tx.put(LINES, &(name.to_owned(), line), &())?;
        }
        let lines = tx.prefix(LINES, "ann")?.map(|row| Ok(row?.0.1));
        assert_eq!(lines.collect::<Result<Vec<_>>>()?, [-2, 5, 300]);
        Ok(())
    })
}
