//! A store that has filled its volume can still drain its backlog and free space.

use std::assert_matches;
use std::io::ErrorKind;
use std::ops::Range;
use std::time::Duration;

use onceward::testing::Sim;
use onceward::{Builder, Engine, Envelope, Error, Filter, Inbox, MessageId, Reject, Result};

use crate::support::*;

const INBOX: &str = "in";
const BATCH_BYTES: usize = 64 << 10;

/// A volume, and the backlog that fills it.
#[derive(Clone, Copy, Debug)]
struct Scenario {
    capacity: u64,
    /// `None` for the default.
    checkpoint_bytes: Option<u64>,
    payload_bytes: usize,
}

const SCENARIOS: [Scenario; 3] = [
    Scenario { capacity: 12 << 20, checkpoint_bytes: None, payload_bytes: 5000 },
    Scenario { capacity: 3 << 20, checkpoint_bytes: Some(256 << 10), payload_bytes: 10 },
    Scenario { capacity: 3 << 20, checkpoint_bytes: Some(64 << 10), payload_bytes: 700 },
];

/// Not in order, so that removals fall in every shard.
fn make_scattered_id(number: u64) -> MessageId {
    make_id(format!("{:016x}", number.wrapping_mul(0x9e37_79b9_7f4a_7c15)))
}

fn make_completing_inbox() -> Inbox {
    Inbox::new(INBOX).capacity(u64::MAX).on_any(|_, _| Ok(()))
}

#[track_caller]
fn assert_rejected_as_full(error: &Error) {
    let Error::NotCommitted(cause) = error else { panic!("{error}") };
    assert_matches!(&**cause, Error::Io { cause, .. } if cause.kind() == ErrorKind::StorageFull);
    assert!(error.to_string().contains("reserved for"), "{error}");
}

impl Scenario {
    fn create_sim(self) -> Sim {
        let sim = Sim::new(1);
        sim.disk().set_capacity(Some(self.capacity));
        sim
    }

    fn open(self, builder: Builder, inbox: Inbox) -> Engine {
        let builder = self.checkpoint_bytes.into_iter().fold(builder, Builder::checkpoint_bytes);
        builder.inbox(inbox).open().unwrap()
    }

    fn deliver(self, engine: &Engine, numbers: Range<u64>) -> Result<()> {
        engine.transact(|tx| {
            numbers.clone().try_for_each(|number| {
                let envelope =
                    Envelope::new(make_scattered_id(number), vec![7; self.payload_bytes]);
                tx.deliver(INBOX, envelope.sent_at(tx.now())).map(drop)
            })
        })
    }

    /// Pauses the inbox and delivers messages from `first` on, until a single one is rejected.
    fn fill(self, engine: &Engine, first: u64, run_background: impl Fn()) -> Range<u64> {
        engine.pause(INBOX).unwrap();
        let mut next = first;
        for batch in [BATCH_BYTES.div_ceil(self.payload_bytes + 200) as u64, 1] {
            let error = loop {
                match self.deliver(engine, next..next + batch) {
                    Ok(()) => next += batch,
                    Err(error) => break error,
                }
                run_background();
            };
            assert_rejected_as_full(&error);
        }
        assert_eq!(engine.stats().inbox_pending, next - first);
        first..next
    }

    fn fill_simulated(self, sim: &Sim, engine: &Engine, first: u64) -> Range<u64> {
        self.fill(engine, first, || sim.run_until_idle())
    }
}

fn cancel_all(engine: &Engine, numbers: Range<u64>) {
    for batch in Vec::from_iter(numbers).chunks(100) {
        let cancel = |tx: &mut onceward::Transaction| {
            batch.iter().map(|&number| tx.cancel(INBOX, &make_scattered_id(number))).collect()
        };
        assert_eq!(engine.transact::<Vec<bool>>(cancel).unwrap(), vec![true; batch.len()]);
    }
}

#[test]
fn backlog_that_fills_the_volume_drains_and_its_space_is_reused() {
    for scenario in SCENARIOS {
        let sim = scenario.create_sim();
        let engine = scenario.open(sim.builder(DIR), make_completing_inbox());
        let first = scenario.fill_simulated(&sim, &engine, 0);
        engine.resume(INBOX).unwrap();
        sim.run_until_idle();
        assert_eq!(engine.stats().inbox_pending, 0, "{scenario:?}");

        // Only the deduplication records of the first backlog remain.
        let second = scenario.fill_simulated(&sim, &engine, first.end);
        assert!(second.end - second.start > first.end / 2, "{scenario:?}: {first:?}, {second:?}");
        sim.crash();
        assert_eq!(sim.builder(DIR).verify().unwrap().pending, second.end - second.start);
    }
}

#[test]
fn full_store_reopens_and_its_backlog_can_be_cancelled() {
    for scenario in SCENARIOS {
        let sim = scenario.create_sim();
        let open = || scenario.open(sim.builder(DIR), make_completing_inbox());
        let backlog = scenario.fill_simulated(&sim, &open(), 0);
        // Another program takes whatever is not reserved.
        sim.disk().set_capacity(Some(sim.disk().used()));
        cancel_all(&sim.builder(DIR).open_passive().unwrap(), 0..10);

        let engine = open();
        cancel_all(&engine, 10..backlog.end / 2);
        sim.crash();
        let engine = open();
        cancel_all(&engine, backlog.end / 2..backlog.end);
        scenario.deliver(&engine, backlog.end..backlog.end + 10).unwrap();
        engine.close().unwrap();
        assert_eq!(sim.builder(DIR).verify().unwrap().pending, 10);
    }
}

#[test]
fn dead_letters_that_fill_the_volume_can_be_discarded() {
    for scenario in SCENARIOS {
        let sim = scenario.create_sim();
        let inbox = Inbox::new(INBOX).on_any(|_, _| Err(Reject::new("rejected").into()));
        let engine = scenario.open(sim.builder(DIR), inbox);
        let backlog = scenario.fill_simulated(&sim, &engine, 0);
        engine.resume(INBOX).unwrap();
        let mut discarded = 0;
        while discarded < backlog.end {
            sim.advance(Duration::from_secs(1));
            let count = engine.discard_all(Filter::all()).unwrap();
            assert!(count > 0, "{scenario:?}: stuck at {discarded} of {backlog:?}");
            discarded += count;
        }
        scenario.deliver(&engine, backlog.end..backlog.end + 10).unwrap();
    }
}

#[test]
fn handlers_that_add_data_leave_space_for_cancelling() {
    let scenario = SCENARIOS[2];
    let sim = scenario.create_sim();
    let inbox = Inbox::new(INBOX).on_any(|message, context| {
        let row = u64::from_str_radix(message.id().as_str(), 16)?;
        Ok(stage_row(context, row, 10_000)?)
    });
    let engine = scenario.open(sim.builder(DIR), inbox);
    let backlog = scenario.fill_simulated(&sim, &engine, 0);
    engine.resume(INBOX).unwrap();
    sim.advance(Duration::from_secs(3));
    let handled = read_rows(&engine).len() as u64;
    assert!((1..backlog.end).contains(&handled));

    engine.pause(INBOX).unwrap();
    cancel_all(&engine, handled..backlog.end);
    assert_eq!((engine.stats().inbox_pending, engine.stats().dead), (0, 0));
}

#[test]
fn snapshot_stays_readable_while_free_pages_are_released() {
    let scenario = SCENARIOS[2];
    let sim = scenario.create_sim();
    let builder = sim.builder(DIR).cache_bytes(0);
    let engine = scenario.open(builder, make_completing_inbox());
    put_rows(&engine, 0..100, 2000);
    engine.checkpoint().unwrap();
    let snapshot = engine.snapshot().unwrap();
    engine.transact(|tx| (0..100).try_for_each(|row| tx.remove(ROWS, &row))).unwrap();
    let pinned_backlog = scenario.fill_simulated(&sim, &engine, 0);
    assert_eq!(snapshot.range(ROWS, ..).unwrap().map(Result::unwrap).count(), 100);

    drop(snapshot);
    scenario.deliver(&engine, pinned_backlog.end..pinned_backlog.end + 10).unwrap();
}

#[test]
fn removals_succeed_again_once_a_snapshot_stops_pinning_free_pages() {
    let scenario = SCENARIOS[0];
    let sim = scenario.create_sim();
    let engine = scenario.open(sim.builder(DIR), make_completing_inbox());
    for first in (0..1200).step_by(100) {
        put_rows(&engine, first..first + 100, 4000);
        engine.checkpoint().unwrap();
    }
    let snapshot = engine.snapshot().unwrap();
    let backlog = scenario.fill_simulated(&sim, &engine, 0);
    let is_reserve_exhausted = (0..1200).any(|row| {
        sim.run_until_idle();
        put_row(&engine, row, 3999).is_err()
    });
    assert!(is_reserve_exhausted);

    drop(snapshot);
    for number in backlog {
        cancel_all(&engine, number..number + 1);
    }
}

#[test]
fn non_blocking_caller_cannot_add_data_but_can_cancel() {
    let scenario = SCENARIOS[2];
    let sim = scenario.create_sim();
    let engine = scenario.open(sim.builder(DIR), make_completing_inbox());
    let backlog = scenario.fill_simulated(&sim, &engine, 0);
    let try_until_decided = |work: &dyn Fn(&mut onceward::Transaction) -> Result<()>| {
        let mut results = (0..5).map(|_| {
            let result = engine.try_submit(work).map(drop);
            sim.run_until_idle();
            result
        });
        results
            .find(|result| !matches!(result, Err(Error::Busy)))
            .expect("every attempt returned `Busy`")
    };
    assert_rejected_as_full(&try_until_decided(&|tx| stage_row(tx, 0, 50_000)).unwrap_err());
    for number in backlog {
        try_until_decided(&|tx| tx.cancel(INBOX, &make_scattered_id(number)).map(drop)).unwrap();
    }
    try_until_decided(&|tx| stage_row(tx, 0, 50_000)).unwrap();
}

#[test]
fn full_store_can_be_backed_up_to_another_volume() {
    let scenario = SCENARIOS[2];
    let sim = scenario.create_sim();
    let engine = scenario.open(sim.builder(DIR), make_completing_inbox());
    let backlog = scenario.fill_simulated(&sim, &engine, 0);
    let before = crate::image::Image::capture(&sim);
    // The copy's volume.
    sim.disk().set_capacity(Some(3 * scenario.capacity));
    engine.backup("copy").unwrap();
    assert!(crate::image::Image::capture(&sim) == before);
    assert_eq!(sim.builder("copy").verify().unwrap().pending, backlog.end);
}

#[test]
#[ignore = "fills the small volume that ONCEWARD_SMALL_VOLUME names"]
fn backlog_that_fills_a_real_volume_drains() {
    let volume = std::env::var_os("ONCEWARD_SMALL_VOLUME").expect("a directory on a small volume");
    for payload_bytes in [100_000, 1000] {
        let store = tempfile::tempdir_in(&volume).unwrap();
        let scenario = Scenario { capacity: 0, checkpoint_bytes: None, payload_bytes };
        let mut next = 0;
        for _ in 0..2 {
            let open = || scenario.open(Engine::builder(store.path()), make_completing_inbox());
            let backlog = scenario.fill(&open(), next, || {});
            println!("{payload_bytes}-byte payloads: the volume took {backlog:?}");
            let engine = open();
            cancel_all(&engine, backlog.start..backlog.start + 100);
            engine.resume(INBOX).unwrap();
            engine.wait_idle(Duration::from_secs(600)).unwrap();
            assert_eq!(engine.stats().inbox_pending, 0);
            engine.close().unwrap();
            next = backlog.end;
        }
        Engine::builder(store.path()).verify().unwrap();
    }
}

/// The old value is freed only after the new one has been checkpointed.
#[test]
fn shrinking_large_values_on_a_full_volume_leaves_space_for_a_checkpoint() {
    const VALUE_BYTES: usize = 1_100_000;
    let scenario = Scenario { capacity: 24 << 20, ..SCENARIOS[0] };
    let sim = scenario.create_sim();
    let engine = scenario.open(sim.builder(DIR), make_completing_inbox());
    put_rows(&engine, 0..3, VALUE_BYTES);
    let backlog = scenario.fill_simulated(&sim, &engine, 0);
    for error in (0..3).filter_map(|row| put_row(&engine, row, VALUE_BYTES - 1).err()) {
        assert_rejected_as_full(&error);
    }
    engine.checkpoint().unwrap();

    cancel_all(&engine, backlog);
    put_row(&engine, 0, VALUE_BYTES - 1).unwrap();
}

#[test]
fn crashes_while_free_pages_are_released_lose_nothing() {
    const CANCELS_PER_COMMIT: u64 = 5;
    let scenario = SCENARIOS[2];
    let sim = scenario.create_sim();
    let open = || scenario.open(sim.builder(DIR).cache_bytes(0), make_completing_inbox());
    let backlog = scenario.fill_simulated(&sim, &open(), 0);
    let mut next = 0;
    for round in 1..=40 {
        let engine = open();
        sim.disk().halt_after(round * 37 % 150);
        while next < backlog.end {
            let end = backlog.end.min(next + CANCELS_PER_COMMIT);
            let result = engine.transact(|tx| {
                (next..end).try_for_each(|it| tx.cancel(INBOX, &make_scattered_id(it)).map(drop))
            });
            if result.is_err() {
                assert!(sim.disk().is_halted(), "{result:?}");
                break;
            }
            next = end;
            // A put that is rejected releases free pages first.
            let _ = put_row(&engine, round, 60_000);
        }
        sim.crash();
        let (pending, most) = (sim.builder(DIR).verify().unwrap().pending, backlog.end - next);
        assert!((most.saturating_sub(CANCELS_PER_COMMIT)..=most).contains(&pending));
    }
}

/// Each recovery that is interrupted leaves another copy of the last group in the journal.
#[test]
fn repeated_crashes_during_recovery_on_a_full_volume_leave_the_store_openable() {
    let scenario = SCENARIOS[2];
    let sim = scenario.create_sim();
    let engine = scenario.open(sim.builder(DIR), make_completing_inbox());
    put_row(&engine, 0, 40_000).unwrap();
    sim.crash();
    sim.disk().set_capacity(Some(sim.disk().used()));
    for operation_count in (0..60).flat_map(|count| [count; 4]) {
        sim.disk().halt_after(operation_count);
        if let Err(error) = sim.builder(DIR).open_passive() {
            assert!(sim.disk().is_halted(), "{error}");
        }
        sim.crash();
    }
    sim.builder(DIR).open().unwrap();
}
