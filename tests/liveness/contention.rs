use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use onceward::Result;
use onceward::testing::Sim;

use crate::NUMBERS;

#[test]
fn a_blind_write_to_a_hot_key_is_not_starved() -> Result<()> {
    const WARM_UP_COUNT: u64 = 100;
    const STARVATION_LIMIT: u64 = 3000;
    let engine = Sim::new(1).threaded_builder("store").open()?;
    let is_written = AtomicBool::new(false);
    let increment = || {
        while !is_written.load(Ordering::SeqCst) {
            // The first two runs are slow, so they conflict with the transactions that hold a
            // reservation and the reservation queue never empties.
            let mut delays_ms = [8, 8].into_iter();
            let mut increment_slowly = |count: &mut u64| {
                thread::sleep(Duration::from_millis(delays_ms.next().unwrap_or(2)));
                *count += 1;
            };
            if engine.transact(|tx| tx.update(NUMBERS, &0, &mut increment_slowly)).unwrap()
                >= STARVATION_LIMIT
            {
                return false;
            }
        }
        true
    };
    thread::scope(|scope| {
        let incrementers = [(); 32].map(|()| scope.spawn(increment));
        while engine.snapshot()?.get(NUMBERS, &0)? < Some(WARM_UP_COUNT) {
            thread::sleep(Duration::from_millis(1));
        }
        engine.transact(|tx| tx.put(NUMBERS, &0, &0))?;
        is_written.store(true, Ordering::SeqCst);
        assert!(
            incrementers.into_iter().all(|handle| handle.join().unwrap()),
            "the blind write was starved for {STARVATION_LIMIT} increments"
        );
        Ok(())
    })
}

#[test]
fn scans_conflict_only_with_writes_inside_their_ranges() -> Result<()> {
    let engine = Sim::new(1).builder("store").open()?;
    let ranges = [20..30, 2..4, 22..25, 4..6, 28..33, 9..9, 10..11];
    for key in 0..35 {
        let mut run_count = 0;
        engine.transact(|tx| {
            run_count += 1;
            for range in &ranges {
                tx.range(NUMBERS, range.clone())?.try_for_each(|row| row.map(drop))?;
            }
            if run_count == 1 {
                engine.transact(|other| other.put(NUMBERS, &key, &1))?;
            }
            tx.put(NUMBERS, &100, &1)
        })?;
        assert_eq!(run_count == 2, ranges.iter().any(|range| range.contains(&key)), "key {key}");
    }
    Ok(())
}
