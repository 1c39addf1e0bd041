//! Writes, syncs and opens that fail, and the error that each caller receives.

use std::assert_matches;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::thread;
use std::time::Duration;

use onceward::testing::{Fault, Sim};
use onceward::{Answer, Blocking, Destination, Engine, Error, Inbox, Result};

use crate::image::Image;
use crate::support::*;

#[test]
fn short_write_keeps_earlier_commits_and_rejects_later_ones() {
    for seed in 0..8 {
        let sim = Sim::new(seed);
        let engine = open_small(&sim);
        put_row(&engine, 0, 100).unwrap();
        sim.disk().fail(Fault::Write, FIRST_SEGMENT, 0);
        assert_matches!(put_row(&engine, 1, 3000), Err(Error::OutcomeUnknown(_)));

        let operations = sim.disk().operations();
        assert_matches!(put_row(&engine, 2, 100), Err(Error::NotCommitted(_)));
        assert_matches!(engine.health(), Err(Error::Io { action: "write", .. }));
        assert!(engine.close().is_err());
        assert_eq!(sim.disk().operations(), operations, "the failed engine accessed the disk");
        assert_matches!(read_rows(&open_small(&sim))[..], [0] | [0, 1]);
    }
}

fn put_send_and_deliver(engine: &Engine, row: u64) -> Result<Answer> {
    engine.transact(|tx| {
        stage_row(tx, row, 100)?;
        tx.send("out", make_envelope(row))?;
        tx.deliver("in", make_envelope(row).sent_at(tx.now()))
    })
}

#[test]
fn failed_group_fails_all_its_committers_and_runs_no_callback() {
    const CALLER_COUNT: u64 = 16;
    // The stalled group before the callers' group has been written, and has yet to be synced.
    for (fault, skip) in [(Fault::Write, 0), (Fault::Sync, 1), (Fault::Panic, 1)] {
        let (sim, callback_count) = (Sim::new(1), Arc::new(AtomicU32::new(0)));
        let [handled, sent] = [callback_count.clone(), callback_count.clone()];
        let inbox = Inbox::new("in").on_any(move |_, _| {
            handled.fetch_add(1, Ordering::SeqCst);
            Ok(())
        });
        let transport = Blocking::new(move |_| {
            sent.fetch_add(1, Ordering::SeqCst);
            Ok(Answer::Accepted)
        });
        let builder = sim.threaded_builder(DIR).inbox(inbox).destination("out", transport);
        let engine = &builder.open().unwrap();

        thread::scope(|scope| {
            let stall = sim.disk().stall_syncs(FIRST_SEGMENT);
            scope.spawn(|| put_row(engine, 0, 100).unwrap());
            stall.wait_until_blocked();
            let callers: Vec<_> = (1..=CALLER_COUNT)
                .map(|row| scope.spawn(move || put_send_and_deliver(engine, row)))
                .collect();
            wait_until(|| engine.stats().inbox_pending == CALLER_COUNT);
            sim.disk().fail(fault, FIRST_SEGMENT, skip);
            drop(stall);
            for caller in callers {
                assert_matches!(caller.join().unwrap(), Err(Error::OutcomeUnknown(_)));
            }
        });

        assert_rows(engine, [0]);
        assert_matches!(put_row(engine, 99, 100), Err(Error::NotCommitted(_)));
        assert!(engine.close().is_err());
        assert_eq!(callback_count.load(Ordering::SeqCst), 0);
        let recovered = read_rows(&open(&sim));
        assert!(recovered == [0] || recovered == Vec::from_iter(0..=CALLER_COUNT), "{recovered:?}");
    }
}

#[test]
fn record_behind_a_duplicate_answer_survives_a_power_failure() {
    let killed_before_the_sync: fn(&Sim) = |sim| sim.disk().halt_after(1);
    let sync_fails: fn(&Sim) = |sim| sim.disk().fail(Fault::Sync, "journal-", 0);
    for seed in 0..12 {
        for inject_fault in [killed_before_the_sync, sync_fails] {
            let sim = Sim::new(seed);
            let open = || {
                with_small_checkpoints(sim.builder(DIR))
                    .inbox(Inbox::new("in").pull())
                    .open()
                    .unwrap()
            };
            let engine = open();
            let message = make_envelope("once").sent_at(engine.now());
            sim.run_until_idle();
            inject_fault(&sim);
            assert_matches!(engine.deliver("in", &message), Err(Error::OutcomeUnknown(_)));
            sim.kill();

            let engine = open();
            assert_eq!(engine.deliver("in", &message).unwrap(), Answer::Duplicate);
            sim.crash();
            assert_eq!(open().stats().inbox_pending, 1);
        }
    }
}

/// Commits a row that needs a new segment, which cannot be created the first `failures` times.
fn put_with_open_failures(failures: usize, sim: &Sim, engine: &Engine) -> (Result<()>, Duration) {
    for _ in 0..failures {
        sim.disk().fail(Fault::Open, "journal-new", 0);
    }
    let start = engine.now();
    (put_row(engine, 0, 200 << 10), engine.now().since(start))
}

#[test]
fn transient_fault_before_the_write_is_retried() {
    for (failures, millis) in [(1, 50), (2, 150), (3, 400)] {
        let sim = Sim::new(1);
        let (result, waited) = put_with_open_failures(failures, &sim, &open(&sim));
        result.unwrap();
        assert_eq!(waited, Duration::from_millis(millis));
    }
}

#[test]
fn persistent_fault_before_the_write_commits_nothing_and_leaves_the_engine_usable() {
    let sim = Sim::new(1);
    let engine = open(&sim);
    let (result, waited) = put_with_open_failures(4, &sim, &engine);
    assert_matches!(result, Err(Error::NotCommitted(_)));
    assert_eq!(waited, Duration::from_millis(400));

    engine.health().unwrap();
    put_row(&engine, 1, 200 << 10).unwrap();
    sim.crash();
    assert_rows(&open(&sim), [1]);
}

#[test]
fn segment_creation_is_retried_after_a_failure_at_any_stage() {
    for fault in [Fault::Write, Fault::Sync, Fault::SyncDir] {
        let sim = Sim::new(1);
        let engine = open(&sim);
        sim.disk().fail(fault, if fault == Fault::SyncDir { DIR } else { "journal-new" }, 0);
        put_row(&engine, 0, 200 << 10).unwrap();
        sim.crash();
        assert_rows(&open(&sim), [0]);
    }
}

#[test]
fn background_fault_or_panic_stops_the_engine_and_loses_nothing() {
    let faults = [
        (Fault::Write, INDEX),
        (Fault::Sync, INDEX),
        (Fault::Panic, INDEX),
        (Fault::Panic, "journal-new"),
    ];
    for (fault, file) in faults {
        let sim = Sim::new(1);
        let engine = with_small_checkpoints(sim.threaded_builder(DIR)).open().unwrap();
        sim.disk().fail(fault, file, 0);
        let acknowledged = (0..1000).take_while(|&row| put_row(&engine, row, 9000).is_ok()).count();

        let cause = engine.health().unwrap_err();
        assert_eq!(matches!(cause, Error::Panicked(_)), fault == Fault::Panic, "{cause}");
        assert!(engine.close().is_err());
        assert!(read_rows(&open(&sim)).starts_with(&Vec::from_iter(0..acknowledged as u64)));
    }
}

#[test]
fn panic_in_the_last_checkpoint_is_an_error_and_unlocks_the_store() {
    let sim = Sim::new(1);
    let engine = open(&sim);
    put_row(&engine, 0, 100).unwrap();
    sim.disk().fail(Fault::Panic, INDEX, 0);
    assert_matches!(engine.close(), Err(Error::Panicked(_)));
    assert_rows(&open(&sim), [0]);
}

#[test]
fn failed_index_sync_and_power_failure_in_the_next_open_lose_nothing() {
    for failing_sync in 0.. {
        // An incorrect write order is detected only if both faults tear their block.
        for seed in 0..80 {
            let sim = Sim::new(seed);
            let engine = open_small(&sim);
            put_row(&engine, 0, 100).unwrap();
            sim.disk().fail(Fault::Sync, INDEX, failing_sync);
            if engine.checkpoint().is_ok() {
                return assert!(failing_sync > 0);
            }
            drop(engine);

            // Just after it writes the first copy of the superblock.
            sim.disk().halt_after(4);
            assert!(sim.builder(DIR).open().is_err());
            sim.crash();
            assert_eq!(sim.builder(DIR).verify().unwrap().rows, 1);
        }
    }
}

#[test]
fn failed_read_during_open_changes_nothing() {
    let sim = Sim::new(1);
    let engine = open_small(&sim);
    put_rows(&engine, 0..3, 100);
    // Several pages of names and of counts, which the engine reads as it opens.
    for name in (0..40).map(|number| format!("{number:0200}")) {
        engine.add_destination(Destination::new(&name)).unwrap();
        engine.transact(|tx| tx.send(&name, make_envelope("waiting"))).unwrap();
    }
    drop(engine);
    let before = Image::capture(&sim);
    for skip in 0.. {
        sim.disk().fail(Fault::Read, DIR, skip);
        match with_small_checkpoints(sim.builder(DIR)).open() {
            Err(error) => assert_matches!(error, Error::Io { action: "read", .. }),
            Ok(engine) => {
                sim.disk().clear_faults();
                return assert_rows(&engine, 0..3);
            }
        }
        assert!(Image::capture(&sim) == before, "read {skip} failed after a write");
    }
}
