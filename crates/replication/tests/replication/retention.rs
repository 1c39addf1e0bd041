//! Snapshots, cleanup, and how long data stays in the bucket.

use std::sync::atomic::{AtomicU32, Ordering};

use onceward::testing::Sim;
use onceward::{Answer, Inbox, Result, Table};
use onceward_replication::{Error, Progress, Replication, RestorePoint};

use crate::fixture::*;
use crate::hooked_store::{HookedStore, Request, Verdict};

const SECRETS: Table<str, String> = Table::new("secrets");

fn contains_text(bucket: &TestBucket, text: &str) -> bool {
    let contains =
        |key: &String| bucket.read(key).windows(text.len()).any(|it| it == text.as_bytes());
    bucket.list_keys("").iter().any(contains)
}

#[test]
fn deleted_data_leaves_after_a_snapshot_and_the_retention() -> Result<()> {
    let (sim, bucket) = (Sim::new(0), TestBucket::new());
    let replication = bucket.make_replication().retention(2 * HOUR).snapshot_interval(HOUR);
    let engine = sim.builder("store").replication(replication.clone()).open()?;
    engine.transact(|tx| tx.put(SECRETS, "card", &"4111-1111".to_owned()))?;
    let before_removal = RestorePoint::Time(engine.now());
    sim.advance(SECOND);
    engine.transact(|tx| tx.remove(SECRETS, "card"))?;

    sim.advance(2 * HOUR);
    replication.restore_copy(&sim.builder("copy"), before_removal)?;
    assert!(contains_text(&bucket, "4111-1111"));
    sim.advance(2 * HOUR);
    assert!(!contains_text(&bucket, "4111-1111"));
    let result = replication.restore_copy(&sim.builder("late"), before_removal);
    assert!(matches!(expect_error(result), Error::PointUnavailable(_)));
    Ok(())
}

#[test]
fn an_idle_primary_takes_no_snapshot_and_its_renewals_are_deleted() -> Result<()> {
    let (sim, bucket) = (Sim::new(0), TestBucket::new());
    let replication = bucket.make_replication().retention(HOUR).snapshot_interval(HOUR);
    let engine = sim.builder("store").replication(replication).open()?;
    sim.advance(3 * HOUR);
    let (snapshots, batch_count) =
        (bucket.list_keys("snapshots"), engine.replication_status().unwrap().batch_count);
    sim.advance(3 * HOUR);
    assert_eq!((snapshots.len(), bucket.list_keys("snapshots")), (1, snapshots));
    let renewal_count = engine.replication_status().unwrap().batch_count - batch_count;
    assert!(bucket.list_keys("log").len() < renewal_count as usize / 6);
    Ok(())
}

#[test]
fn a_directory_that_cleanup_has_overtaken_restores_a_snapshot() -> Result<()> {
    let (sim, bucket) = (Sim::new(0), TestBucket::new());
    let stale = sim.add_machine();
    put_value(&bucket.open(&stale)?, 0)?;
    let replication = bucket.make_replication().retention(SECOND).snapshot_interval(SECOND);
    let engine = sim.builder("store").replication(replication).open()?;
    put_values(&engine, 1..4)?;
    sim.advance(10 * SECOND);
    put_value(&engine, 4)?;
    engine.close()?;
    assert_eq!(list_values(&bucket.open(&stale)?)?, Vec::from_iter(0..5));
    Ok(())
}

#[test]
fn a_follower_expires_the_deduplication_records_that_its_primary_has() -> Result<()> {
    let (sim, bucket) = (Sim::new(0), TestBucket::new());
    let open = |builder: onceward::Builder| {
        builder.window(HOUR).inbox(Inbox::new("orders").on_any(|_, _| Ok(()))).open()
    };
    let engine = open(bucket.make_builder(&sim))?;
    let message = make_envelope("order-1").sent_at(engine.now());
    engine.deliver("orders", &message)?;
    sim.advance(3 * HOUR);
    engine.close()?;
    let engine = open(bucket.make_builder(&sim.add_machine()))?;
    assert_eq!(engine.deliver("orders", &message)?, Answer::Expired);
    Ok(())
}

#[test]
fn the_status_omits_a_snapshot_that_cleanup_deletes_meanwhile() -> Result<()> {
    let (sim, bucket) = (Sim::new(0), TestBucket::new());
    bucket.open(&sim)?.close()?;
    let (cleaner, lists) = (bucket.clone(), AtomicU32::new(0));
    // The listings are of the epochs, of the log three times, and of the snapshots.
    let store = HookedStore::new(&bucket.objects, move |request| {
        let is_list = matches!(request, Request::List);
        if lists.fetch_add(is_list.into(), Ordering::SeqCst) == 5 {
            cleaner.list_keys("snapshots").iter().for_each(|key| cleaner.delete(key));
        }
        Verdict::Apply
    });
    assert!(Replication::with_store(store).read_status()?.snapshots.is_empty());
    Ok(())
}

#[test]
fn a_claimant_whose_first_snapshot_is_cleaned_up_follows_the_winner() -> Result<()> {
    let (sim, bucket) = (Sim::new(0), TestBucket::new());
    let shared = bucket.clone();
    let replication = bucket.make_replication().on_progress(move |progress| {
        if matches!(progress, Progress::UploadingSnapshot { .. }) {
            shared.list_keys("parts").iter().for_each(|key| shared.delete(key));
            put_value(&shared.open(&Sim::new(1)).unwrap(), 1).unwrap();
        }
    });
    assert_eq!(list_values(&sim.builder("store").replication(replication).open()?)?, [1]);
    Ok(())
}

#[test]
fn cleanup_of_an_object_that_a_directory_has_applied_is_no_gap() -> Result<()> {
    let (sim, bucket) = (Sim::new(0), TestBucket::new());
    let primary = bucket.open(&sim)?;
    put_value(&primary, 1)?;
    let before_seal = bucket.fork();
    primary.close()?;
    let applied = before_seal.list_keys("log").pop().unwrap();
    let seal = bucket.list_keys("log").pop().unwrap();

    // The listings are of the snapshots, and of the log to seek and then to read.
    let (cleaner, list_count) = (before_seal.clone(), AtomicU32::new(0));
    let store = HookedStore::new(&before_seal.objects, move |request| {
        if matches!(request, Request::List) && list_count.fetch_add(1, Ordering::SeqCst) == 2 {
            cleaner.write(&seal, bucket.read(&seal));
            cleaner.delete(&applied);
        }
        Verdict::Apply
    });
    let engine = sim.builder("store").replication(Replication::with_store(store)).open()?;
    assert_eq!(list_values(&engine)?, [1]);
    Ok(())
}
