//! A bucket that is away for longer than the timeout.

use std::sync::Arc;
use std::time::{Duration, Instant};

use onceward::testing::Sim;
use onceward::{Engine, Error, Raw, Result, Table};
use onceward_replication::Replication;
use parking_lot::Mutex;

use crate::fixture::*;
use crate::hooked_store::{HookedStore, Request, Verdict};

#[track_caller]
fn assert_unavailable(cause: &Error) {
    assert!(matches!(cause, Error::ReplicationUnavailable { .. }), "{cause}");
    assert!(cause.to_string().contains("the server is unavailable"), "{cause}");
}

#[test]
fn callers_get_errors_and_the_engine_catches_up_by_itself() -> Result<()> {
    let (sim, bucket, receiver) = (Sim::new(0), TestBucket::new(), Receiver::default());
    let (report, has_reported) = make_flag();
    let engine = bucket
        .make_builder(&sim)
        .destination("mail", receiver.clone())
        .on_error(move |_| report())
        .open()?;
    bucket.set_verdict(Verdict::Fail);
    let result = engine.transact(|tx| {
        tx.put(VALUES, &1, &1)?;
        tx.send("mail", make_envelope("welcome"))
    });
    let Err(Error::OutcomeUnknown(cause)) = result else { panic!("{result:?}") };
    assert_unavailable(&cause);
    let Err(Error::NotCommitted(cause)) = put_value(&engine, 2) else { panic!("it was committed") };
    assert_unavailable(&cause);
    assert_unavailable(&engine.checkpoint().unwrap_err());
    assert!(matches!(engine.wait_idle(SECOND), Err(Error::TimedOut)));
    sim.advance(120 * SECOND);
    let status = engine.replication_status().unwrap();
    assert!(status.lag > 120 * SECOND && status.last_error.is_some() && !status.has_lease);
    assert!(list_values(&engine)?.is_empty());

    bucket.set_verdict(Verdict::Apply);
    sim.advance(2 * SECOND);
    assert!(!has_reported(), "a send that never left was counted as failed");
    let status = engine.replication_status().unwrap();
    assert!(status.lag.is_zero() && status.last_error.is_none() && status.has_lease);
    assert_eq!(receiver.count_attempts(), 1);
    put_value(&engine, 3)?;
    engine.close()?;
    assert_eq!(bucket.read_values(&sim)?, [1, 3]);
    Ok(())
}

#[test]
fn the_low_latency_mode_stalls_at_its_maximum_lag() -> Result<()> {
    let (sim, bucket) = (Sim::new(0), TestBucket::new());
    let engine =
        sim.builder("store").replication(bucket.make_replication().low_latency(SECOND)).open()?;
    engine.wait_replicated()?;
    bucket.set_verdict(Verdict::Fail);
    put_value(&engine, 1)?;
    sim.skip(Duration::from_millis(999));
    put_value(&engine, 2)?;
    sim.skip(Duration::from_millis(1));
    assert!(matches!(engine.try_submit(|tx| tx.put(VALUES, &3, &3)), Err(Error::Busy)));
    assert!(matches!(put_value(&engine, 3), Err(Error::NotCommitted(_))));
    assert_unavailable(&engine.close().unwrap_err());
    assert_eq!(list_values(&bucket.connect().open(&sim)?)?, [1, 2]);
    Ok(())
}

#[test]
fn the_backlog_is_bounded_by_the_memtable() -> Result<()> {
    const BLOBS: Table<u64, [u8], Raw> = Table::new("blobs");
    let (sim, bucket) = (Sim::new(0), TestBucket::new());
    let replication = bucket.make_replication().low_latency(10 * SECOND);
    let engine = sim.builder("store").checkpoint_bytes(64 << 10).replication(replication).open()?;
    bucket.set_verdict(Verdict::Fail);
    let put_blob = |key: &u64| engine.transact(|tx| tx.put(BLOBS, key, &[1; 1024]));
    let count = (0..1000).take_while(|key| put_blob(key).is_ok()).count() as u64;
    assert!((30..200).contains(&count), "{count}");
    engine.health()?;

    bucket.set_verdict(Verdict::Apply);
    sim.advance(2 * SECOND);
    (count..300).try_for_each(|key| put_blob(&key))
}

/// The replication's `timeout` on the real clock. The steps that must succeed have it too.
const REAL_TIMEOUT: Duration = Duration::from_secs(10);

/// Real threads and real time, with waits that only need to end.
#[test]
fn blocking_and_async_callers_time_out_on_real_threads() -> Result<()> {
    let (root, bucket) = (tempfile::tempdir().unwrap(), TestBucket::new());
    let open =
        |replication: Replication| Engine::builder(root.path()).replication(replication).open();
    let engine = open(bucket.make_replication().timeout(REAL_TIMEOUT))?;
    bucket.set_verdict(Verdict::Fail);
    let tickets = [1, 2].map(|value| engine.submit(|tx| tx.put(VALUES, &value, &value)));
    let [blocking, awaited] = tickets;
    let blocking = std::thread::spawn(|| blocking?.wait());
    assert!(matches!(pollster::block_on(awaited?), Err(Error::OutcomeUnknown(_))));
    assert!(matches!(blocking.join().unwrap(), Err(Error::OutcomeUnknown(_))));
    assert_unavailable(&engine.close().unwrap_err());
    assert_eq!(list_values(&open(bucket.connect().make_replication())?)?, [1, 2]);
    Ok(())
}

#[test]
fn a_checkpoint_that_waits_for_the_replica_blocks_no_caller_for_ever() -> Result<()> {
    const BLOBS: Table<u64, [u8], Raw> = Table::new("blobs");
    let (root, bucket) = (tempfile::tempdir().unwrap(), TestBucket::new());
    let replication = bucket.make_replication().timeout(REAL_TIMEOUT).low_latency(REAL_TIMEOUT);
    let engine =
        Engine::builder(root.path()).checkpoint_bytes(16 << 10).replication(replication).open()?;
    engine.wait_replicated()?;
    bucket.set_verdict(Verdict::Fail);
    let error = (0..).find_map(|key| engine.transact(|tx| tx.put(BLOBS, &key, &[1; 4096])).err());
    let Some(Error::NotCommitted(cause)) = error else { panic!("{error:?}") };
    assert_unavailable(&cause);
    assert_unavailable(&engine.compact().unwrap_err());

    bucket.set_verdict(Verdict::Apply);
    while engine.wait_replicated().is_err() {
        std::thread::sleep(Duration::from_millis(10));
    }
    engine.compact()?;
    engine.close()
}

#[test]
fn the_write_after_a_stalled_one_is_not_delayed_in_proportion() -> Result<()> {
    let (sim, bucket, gate) = (Sim::new(0), TestBucket::new(), Arc::new(Mutex::new(())));
    let (hook_gate, (mark_stalled, is_stalled)) = (gate.clone(), make_flag());
    let store = HookedStore::new(&bucket.objects, move |request| {
        if matches!(request, Request::Put(..)) && hook_gate.is_locked() {
            mark_stalled();
            drop(hook_gate.lock());
        }
        Verdict::Apply
    });
    let replication = Replication::with_store(store).timeout(HOUR).lease(10 * HOUR);
    let engine = sim.threaded_builder("store").replication(replication).open()?;
    put_value(&engine, 0)?;

    let stall = gate.lock();
    let stalled = engine.submit(|tx| tx.put(VALUES, &1, &1))?;
    wait_until(is_stalled);
    let queued = engine.submit(|tx| tx.put(VALUES, &2, &2))?;
    wait_until(|| {
        engine.replication_status().is_some_and(|it| it.synced_commit == it.replicated_commit + 2)
    });
    sim.clock().advance(HOUR / 3);
    drop(stall);
    stalled.wait()?;
    sim.clock().advance(SECOND);
    wait_until(|| queued.is_ready());
    queued.wait()
}

/// Its time limit only detects a hang.
#[track_caller]
fn wait_until(condition: impl Fn() -> bool) {
    let deadline = Instant::now() + 60 * SECOND;
    while !condition() {
        assert!(Instant::now() < deadline, "the condition did not become true");
        std::thread::sleep(Duration::from_millis(5));
    }
}
