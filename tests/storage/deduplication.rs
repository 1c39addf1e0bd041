//! Deduplication records across checkpoints, compactions and expiry.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use onceward::testing::Sim;
use onceward::{Answer, Engine, Timestamp};

use crate::support::*;

const HOUR: Duration = Duration::from_secs(3600);

fn accept_ids(engine: &Engine, ids: Range<u64>, sent_at: Timestamp) -> Vec<Answer> {
    let answers = engine.transact(|tx| {
        ids.clone().map(|number| tx.accept("in", &make_id(number), sent_at)).collect()
    });
    answers.unwrap()
}

#[track_caller]
fn assert_answers(engine: &Engine, ids: Range<u64>, sent_at: Timestamp, expected: &Answer) {
    let answers = accept_ids(engine, ids.clone(), sent_at);
    assert_eq!(ids.zip(answers).find(|(_, answer)| answer != expected), None);
}

#[test]
fn id_is_a_duplicate_until_the_floor_passes_it_and_is_never_accepted_again() {
    const BATCH_SIZE: u64 = 40;
    let sim = Sim::new(1);
    let open = || sim.builder(DIR).window(DAY).open().unwrap();
    let (mut engine, mut merges) = (open(), 0);
    let mut sent_at_by_batch = BTreeMap::new();

    for hour in 0..60 {
        let now = engine.now();
        assert_answers(&engine, hour * BATCH_SIZE..(hour + 1) * BATCH_SIZE, now, &Answer::Accepted);
        sent_at_by_batch.insert(hour, now);
        // A later `sent_at` extends the records of an earlier batch, in a newer run.
        if hour % 5 == 4 {
            assert_answers(
                &engine,
                (hour - 3) * BATCH_SIZE..(hour - 2) * BATCH_SIZE,
                now,
                &Answer::Duplicate,
            );
            sent_at_by_batch.insert(hour - 3, now);
        }
        engine.checkpoint().unwrap();
        sim.advance(HOUR);
        if hour % 12 != 11 {
            continue;
        }

        merges += engine.stats().merges;
        sim.crash();
        engine = open();
        let floor = engine.stats().floor.unwrap_or(Timestamp::MIN);
        assert!(floor <= engine.now() - DAY);
        for (&batch, &sent_at) in &sent_at_by_batch {
            let expected = if sent_at <= floor { Answer::Expired } else { Answer::Duplicate };
            assert!(sent_at <= floor || sent_at > engine.now() - DAY - 2 * HOUR);
            assert_answers(
                &engine,
                batch * BATCH_SIZE..(batch + 1) * BATCH_SIZE,
                sent_at,
                &expected,
            );
        }
    }
    assert!(merges >= 10, "only {merges} merges");

    sim.advance(2 * DAY);
    assert_eq!(engine.stats().remembered_ids, 0);
    engine.close().unwrap();
    assert_eq!(sim.builder(DIR).verify().unwrap().remembered_ids, 0);
}

/// Enough ids that the merged filter takes several pages.
#[test]
fn large_compaction_keeps_every_id_and_adds_none() {
    const BATCH_SIZE: u64 = 9000;
    let sim = Sim::new(1);
    let engine = open(&sim);
    let now = engine.now();
    for batch in 0..4 {
        assert_answers(
            &engine,
            batch * BATCH_SIZE..(batch + 1) * BATCH_SIZE,
            now,
            &Answer::Accepted,
        );
        engine.checkpoint().unwrap();
    }
    sim.run_until_idle();
    assert!(engine.stats().merges > 0);
    sim.crash();
    assert_eq!(sim.builder(DIR).verify().unwrap().remembered_ids, 4 * BATCH_SIZE);

    let engine = open(&sim);
    assert_answers(&engine, BATCH_SIZE - 500..BATCH_SIZE + 500, now, &Answer::Duplicate);
    assert_answers(&engine, 4 * BATCH_SIZE..5 * BATCH_SIZE, now, &Answer::Accepted);
}

#[test]
fn expired_ids_release_their_space() {
    let sim = Sim::new(1);
    let engine = sim.builder(DIR).window(HOUR).open().unwrap();
    let size_after = |hours: Range<u64>| {
        for hour in hours {
            assert_answers(&engine, hour * 400..(hour + 1) * 400, engine.now(), &Answer::Accepted);
            engine.checkpoint().unwrap();
            sim.advance(HOUR / 2);
        }
        engine.stats().index_bytes
    };
    let steady_bytes = size_after(0..10);
    let final_bytes = size_after(10..50);
    assert!(
        final_bytes <= steady_bytes * 3 / 2,
        "the index grew from {steady_bytes} to {final_bytes} bytes"
    );
}
