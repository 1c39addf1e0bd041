//! Adding an index to a table that has rows.

use std::assert_matches;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::mpsc;

use onceward::{Action, Error, Index, Result};

use super::*;

#[test]
fn the_index_of_a_small_table_is_ready_when_open_returns() -> Result<()> {
    let sim = create_store(8000)?;
    let engine = sim.builder(STORE).index(BY_EMAIL).open()?;
    assert_eq!(find_id(&engine, "7999@a")?, Some(7999));
    Ok(())
}

#[test]
fn queries_fail_and_writes_commit_until_the_backfill_ends() -> Result<()> {
    let (sim, engine) = open_indexed(LARGE_ROW_COUNT)?;
    let early_view = engine.snapshot()?;
    assert_matches!(early_view.get_by(BY_EMAIL, "0@a"), Err(Error::IndexNotReady { .. }));
    assert_matches!(engine.wait_for_index(BY_EMAIL, Duration::ZERO), Err(Error::TimedOut));
    let (mut rng, mut write_count) = (fastrand::Rng::with_seed(1), 0);
    while engine.snapshot()?.index_range(BY_TEAM, ..).is_err() {
        let [updated, removed] = [(); 2].map(|()| rng.u32(..LARGE_ROW_COUNT + 100));
        write_count += 1;
        engine.transact(|tx| {
            // The step commits a batch after this transaction has begun.
            tx.put(USERS, &updated, &make_user(10_000 + write_count))?;
            sim.step();
            tx.remove(USERS, &removed)
        })?;
    }
    assert!(write_count > 10, "{write_count}");
    engine.wait_idle(TIMEOUT)?;
    assert_matches!(early_view.index_prefix(BY_TEAM, "t0"), Err(Error::IndexNotReady { .. }));
    drop(early_view);
    assert_indexes_match(&sim, engine)
}

#[test]
fn a_backfill_runs_concurrently_with_writer_threads() -> Result<()> {
    let sim = create_store(3 * LARGE_ROW_COUNT)?;
    let builder = sim.threaded_builder(STORE).checkpoint_bytes(16 << 10);
    let engine = builder.index(BY_EMAIL).index(BY_TEAM).open()?;
    let (is_finished, next_user) = (AtomicBool::new(false), AtomicU32::new(10_000));
    let write_users = |seed| {
        let mut rng = fastrand::Rng::with_seed(seed);
        while !is_finished.load(Ordering::Relaxed) {
            let user = make_user(next_user.fetch_add(1, Ordering::Relaxed));
            let id = rng.u32(..3 * LARGE_ROW_COUNT);
            engine.transact(|tx| tx.put(USERS, &id, &user)).unwrap();
        }
    };
    std::thread::scope(|scope| {
        let _writers = [1, 2].map(|seed| scope.spawn(move || write_users(seed)));
        let results =
            [engine.wait_for_index(BY_EMAIL, TIMEOUT), engine.wait_for_index(BY_TEAM, TIMEOUT)];
        is_finished.store(true, Ordering::Relaxed);
        results.into_iter().collect::<Result<()>>()
    })?;
    assert_indexes_match(&sim, engine)
}

#[test]
fn a_backfill_resumes_after_a_crash() -> Result<()> {
    static CALL_COUNT: AtomicU32 = AtomicU32::new(0);
    const COUNTED: Index<u32, User, u8> = Index::new(USERS, "counted", |_, user| {
        CALL_COUNT.fetch_add(1, Ordering::Relaxed);
        Some(user.level)
    });
    let sim = create_store(LARGE_ROW_COUNT)?;
    let mut open_count = 0;
    // No task runs, so only a backfill that keeps its progress can end.
    while make_builder(&sim).index(COUNTED).open().and_then(|engine| {
        let is_ready = engine.snapshot()?.index_range(COUNTED, ..).is_ok();
        sim.crash();
        Ok(!is_ready)
    })? {
        open_count += 1;
        assert!(open_count < 10);
    }
    assert!(open_count > 1);
    assert!(CALL_COUNT.load(Ordering::Relaxed) < LARGE_ROW_COUNT * 5 / 4, "{CALL_COUNT:?}");
    assert_eq!(make_builder(&sim).index(COUNTED).verify()?.recomputed_indexes, 1);
    Ok(())
}

#[test]
fn a_duplicate_blocks_the_backfill_until_it_is_repaired() -> Result<()> {
    let sim = create_store(LARGE_ROW_COUNT)?;
    make_builder(&sim).open()?.transact(|tx| tx.put(USERS, &1500, &make_user(3)))?;
    let (sender, incidents) = mpsc::channel();
    let engine = make_indexed_builder(&sim)
        .on_error(move |it| sender.send((it.action, it.error.to_owned())).unwrap())
        .open()?;
    // The rows that have entries are already protected.
    let result = engine.transact(|tx| tx.put(USERS, &1900, &make_user(4)));
    assert_matches!(result, Err(Error::UniqueViolation { .. }));
    engine.wait_idle(TIMEOUT)?;

    let expected = "the backfill of index \"by_email\" of table \"users\" is blocked at row 1500: \
        unique index \"by_email\" of table \"users\" already has key \"3@a\", in row 3";
    assert_eq!(Vec::from_iter(incidents.try_iter()), [(Action::Backfill, expected.to_owned())]);
    assert_eq!(find_id(&engine, "3@a").unwrap_err().to_string(), expected);
    assert_eq!(engine.wait_for_index(BY_EMAIL, TIMEOUT).unwrap_err().to_string(), expected);

    engine.transact(|tx| tx.remove(USERS, &1500))?;
    sim.advance(Duration::from_secs(2));
    assert_eq!(find_id(&engine, "3@a")?, Some(3));
    assert_indexes_match(&sim, engine)
}

#[test]
fn an_undecodable_row_blocks_the_backfill_until_it_is_replaced() -> Result<()> {
    let sim = create_store(10)?;
    make_builder(&sim).open()?.transact(|tx| tx.put(RAW_USERS, &[0, 0, 0, 5], b"\xc1"))?;
    let engine = make_indexed_builder(&sim).open()?;
    let Err(Error::IndexBlocked { row, cause, .. }) = find_id(&engine, "0@a") else {
        panic!("expected a blocked index");
    };
    assert_matches!((&*row, &*cause), ("5", Error::Decode { .. }));
    put_users(&engine, 5..6)?;
    engine.wait_for_index(BY_EMAIL, TIMEOUT)?;
    engine.wait_for_index(BY_TEAM, TIMEOUT)?;
    assert_indexes_match(&sim, engine)
}

#[test]
fn on_open_can_wait_for_an_index() -> Result<()> {
    let sim = create_store(LARGE_ROW_COUNT)?;
    let builder = make_indexed_builder(&sim).on_open(|it| it.wait_for_index(BY_EMAIL, TIMEOUT));
    assert_eq!(find_id(&builder.open()?, "1999@a")?, Some(1999));
    Ok(())
}
