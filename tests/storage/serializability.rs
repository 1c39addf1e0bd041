//! Transactions on many threads behave as if they ran one at a time, while checkpoints run.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::thread;

use onceward::testing::Sim;
use onceward::{Engine, Result, Table, Transaction, View};

use crate::support::*;

const THREAD_COUNT: u64 = 8;
const NUMBERS: Table<u64, i64> = Table::new("numbers");

/// Opens an engine with real threads on the simulated disk, whose fast syncs make races most
/// likely.
fn open_threaded(sim: &Sim) -> Engine {
    with_small_checkpoints(sim.threaded_builder(DIR)).open().unwrap()
}

/// Runs `work` on each of several threads, and checkpoints continuously until they finish.
fn run_in_parallel(engine: &Engine, work: impl Fn(u64) + Sync) {
    thread::scope(|scope| {
        let work = &work;
        let workers: Vec<_> =
            (0..THREAD_COUNT).map(|thread| scope.spawn(move || work(thread))).collect();
        wait_until(|| {
            engine.checkpoint().unwrap();
            workers.iter().all(|worker| worker.is_finished())
        });
    });
}

fn get_number(view: &View, key: u64) -> Result<i64> {
    Ok(view.get(NUMBERS, &key)?.unwrap_or(0))
}

fn add_to_number(tx: &mut Transaction, key: u64, amount: i64) -> Result<i64> {
    tx.update(NUMBERS, &key, |number| *number += amount)
}

fn sum_numbers(view: &View) -> Result<i64> {
    view.range(NUMBERS, ..)?.map(|row| Ok(row?.1)).sum()
}

#[test]
fn transfers_keep_the_total_in_every_view_and_none_is_lost() {
    const ACCOUNTS: u64 = 12;
    const TRANSFERS: u64 = 150;
    let transfer = |thread: u64, iteration: u64| {
        (
            (thread + iteration) % ACCOUNTS,
            (thread * 5 + iteration * 7) % ACCOUNTS,
            (thread + iteration) as i64,
        )
    };
    let sim = Sim::new(1);
    let engine = open_threaded(&sim);
    run_in_parallel(&engine, |thread| {
        for iteration in 0..TRANSFERS {
            let (from, to, amount) = transfer(thread, iteration);
            let work = |tx: &mut Transaction| {
                add_to_number(tx, from, -amount)?;
                thread::yield_now();
                add_to_number(tx, to, amount)?;
                // This holds even in a run that will fail validation.
                assert!(iteration % 8 != 0 || sum_numbers(tx)? == 0);
                Ok(())
            };
            engine.transact(work).unwrap();
            assert_eq!(sum_numbers(&engine.snapshot().unwrap()).unwrap(), 0);
        }
    });

    let mut expected = [0; ACCOUNTS as usize];
    for (from, to, amount) in (0..THREAD_COUNT * TRANSFERS)
        .map(|index| transfer(index % THREAD_COUNT, index / THREAD_COUNT))
    {
        expected[from as usize] -= amount;
        expected[to as usize] += amount;
    }
    sim.crash();
    let engine = open(&sim);
    let view = engine.snapshot().unwrap();
    assert_eq!(Vec::from_iter((0..ACCOUNTS).map(|key| get_number(&view, key).unwrap())), expected);
}

#[test]
fn write_skew_is_prevented() {
    const ROUNDS: u64 = 60;
    let engine = open_threaded(&Sim::new(1));
    // In each round a thread sets a key of its own, if no other has.
    run_in_parallel(&engine, |thread| {
        for first in (0..ROUNDS).map(|round| round * THREAD_COUNT) {
            let work = |tx: &mut Transaction| {
                let keys_set: i64 = (first..first + THREAD_COUNT)
                    .map(|key| get_number(tx, key))
                    .sum::<Result<_>>()?;
                thread::yield_now();
                if keys_set == 0 { tx.put(NUMBERS, &(first + thread), &1) } else { Ok(()) }
            };
            engine.transact(work).unwrap();
        }
    });
    assert_eq!(sum_numbers(&engine.snapshot().unwrap()).unwrap(), ROUNDS as i64);
}

#[test]
fn phantoms_are_prevented() {
    const INSERTS: u64 = 15;
    let engine = open_threaded(&Sim::new(1));
    // Each new row holds the number of rows that were there before it.
    run_in_parallel(&engine, |thread| {
        for iteration in 0..INSERTS {
            let work = |tx: &mut Transaction| {
                let count = tx.range(NUMBERS, ..)?.count();
                thread::yield_now();
                tx.put(NUMBERS, &(thread * INSERTS + iteration), &(count as i64))
            };
            engine.transact(work).unwrap();
        }
    });
    let view = engine.snapshot().unwrap();
    let mut counts = Vec::from_iter(view.range(NUMBERS, ..).unwrap().map(|row| row.unwrap().1));
    counts.sort();
    assert_eq!(counts, Vec::from_iter(0..(THREAD_COUNT * INSERTS) as i64));
}

/// Copies the sum of keys 0 to 9 to key 100. In its first run, `key` is set to 5 and several
/// checkpoints pass. Returns the number of runs, and the sum.
fn sum_while_changing(key: u64) -> (u32, i64) {
    let engine = open_threaded(&Sim::new(1));
    engine.transact(|tx| add_to_number(tx, 1, 1)).unwrap();
    let interfere = || {
        engine.transact(|tx| tx.put(NUMBERS, &key, &5)).unwrap();
        for row in 0..4 {
            put_row(&engine, row, 100).unwrap();
            engine.checkpoint().unwrap();
        }
    };
    let mut runs = 0;
    let work = |tx: &mut Transaction| {
        let sum = |tx: &View| tx.range(NUMBERS, 0..10)?.map(|row| Ok(row?.1)).sum::<Result<i64>>();
        let before = sum(tx)?;
        runs += 1;
        if runs == 1 {
            thread::scope(|scope| {
                scope.spawn(interfere);
            });
        }
        assert_eq!(sum(tx)?, before);
        add_to_number(tx, 100, before)
    };
    let sum = engine.transact(work).unwrap();
    (runs, sum)
}

#[test]
fn transaction_that_spans_checkpoints_is_retried_only_if_its_read_set_changed() {
    assert_eq!(sum_while_changing(50), (1, 1));
    assert_eq!(sum_while_changing(1), (2, 5));
    assert_eq!(sum_while_changing(2), (2, 6));
}

#[test]
fn hot_key_starves_no_transaction() {
    let engine = open_threaded(&Sim::new(1));
    let (is_done, added) = (AtomicBool::new(false), AtomicU64::new(0));
    let slow_runs = AtomicU64::new(0);
    let slow = |tx: &mut Transaction| {
        let before = add_to_number(tx, 0, 1)?;
        // The sleep lets the others commit first. After 100 runs they stop, so that the test cannot
        // hang.
        let is_starved = slow_runs.fetch_add(1, Ordering::SeqCst) == 100;
        is_done.fetch_or(is_starved, Ordering::SeqCst);
        thread::sleep(std::time::Duration::from_millis(20));
        Ok(before)
    };
    run_in_parallel(&engine, |thread| {
        if thread == 0 {
            wait_until(|| added.load(Ordering::SeqCst) > THREAD_COUNT);
            engine.transact(slow).unwrap();
            is_done.store(true, Ordering::SeqCst);
        }
        while !is_done.load(Ordering::SeqCst) {
            engine.transact(|tx| add_to_number(tx, 0, 1)).unwrap();
            added.fetch_add(1, Ordering::SeqCst);
        }
    });
    // After two conflicts it gets a reservation, and only earlier reservations can still commit
    // first.
    assert!(slow_runs.into_inner() <= THREAD_COUNT + 2);
    assert_eq!(get_number(&engine.snapshot().unwrap(), 0).unwrap(), added.into_inner() as i64 + 1);
}

#[test]
fn sleeping_transaction_delays_no_other() {
    let engine = open_threaded(&Sim::new(1));
    let (is_asleep, may_wake) = (AtomicBool::new(false), AtomicBool::new(false));
    let sleeper = |tx: &mut Transaction| {
        add_to_number(tx, THREAD_COUNT, 1)?;
        is_asleep.store(true, Ordering::SeqCst);
        wait_until(|| may_wake.load(Ordering::SeqCst));
        Ok(())
    };
    thread::scope(|scope| {
        scope.spawn(|| engine.transact(sleeper).unwrap());
        wait_until(|| is_asleep.load(Ordering::SeqCst));
        run_in_parallel(&engine, |thread| {
            for _ in 0..30 {
                engine.transact(|tx| add_to_number(tx, thread, 1)).unwrap();
            }
        });
        assert_eq!(sum_numbers(&engine.snapshot().unwrap()).unwrap(), 30 * THREAD_COUNT as i64);
        may_wake.store(true, Ordering::SeqCst);
    });
    assert_eq!(get_number(&engine.snapshot().unwrap(), THREAD_COUNT).unwrap(), 1);
}
