//! Opening a replicated store from an empty, stale, diverged or foreign directory.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use onceward::testing::Sim;
use onceward::{Answer, Inbox, Index, Result};
use onceward_replication::{Error, Progress};
use parking_lot::Mutex;

use crate::fixture::*;
use crate::hooked_store::Verdict;

#[test]
fn an_empty_directory_gets_every_acknowledged_commit_of_a_lost_machine() -> Result<()> {
    let (sim, bucket) = (Sim::new(0), TestBucket::new());
    let engine = bucket.open(&sim)?;
    put_values(&engine, 0..20)?;
    sim.crash();
    assert_eq!(bucket.read_values(&sim)?, Vec::from_iter(0..20));
    Ok(())
}

#[test]
fn an_existing_store_starts_replicating_with_its_messages_and_indexes() -> Result<()> {
    const BY_PARITY: Index<u64, u64, u64> =
        Index::new(VALUES, "by_parity", |_, value| Some(value % 2));
    let (sim, bucket) = (Sim::new(0), TestBucket::new());
    let configure =
        |builder: onceward::Builder| builder.inbox(Inbox::new("orders").pull()).index(BY_PARITY);
    let message = make_envelope("order-1").sent_at(sim.clock().now());
    let engine = configure(sim.builder("store")).open()?;
    put_values(&engine, 0..3)?;
    engine.deliver("orders", &message)?;
    engine.close()?;

    put_value(&configure(bucket.make_builder(&sim)).open()?, 3)?;
    let machine = sim.add_machine();
    let engine = configure(bucket.make_builder(&machine)).open()?;
    assert_eq!(list_values(&engine)?, [0, 1, 2, 3]);
    assert_eq!(engine.deliver("orders", &message)?, Answer::Duplicate);
    engine.close()?;
    let verified = configure(machine.builder("store")).verify()?;
    assert_eq!((verified.pending, verified.recomputed_indexes), (1, 1));
    Ok(())
}

#[test]
fn a_closed_or_restarted_primary_is_replaced_without_waiting_for_its_lease() -> Result<()> {
    let (sim, bucket) = (Sim::new(0), TestBucket::new());
    let (other, started_at) = (sim.add_machine(), sim.clock().now());
    bucket.open(&other)?.close()?;
    let engine = bucket.open(&sim)?;
    sim.crash();
    let restarted = bucket.open(&sim)?;
    assert_eq!(restarted.replication_status().unwrap().epoch, 3);
    assert_eq!(sim.clock().now(), started_at);

    sim.crash();
    let _successor = bucket.open(&other)?;
    assert_eq!(other.clock().now(), started_at + 10 * SECOND);
    drop(engine);
    Ok(())
}

#[test]
fn a_stale_directory_downloads_only_the_commits_that_it_lacks() -> Result<()> {
    let (sim, bucket) = (Sim::new(0), TestBucket::new());
    put_values(&bucket.open(&sim)?, 0..3)?;
    put_values(&bucket.open(&sim.add_machine())?, 3..6)?;
    let replication = bucket.make_replication().on_progress(|progress| {
        assert!(!matches!(progress, Progress::DownloadingSnapshot { .. }));
    });
    let engine = sim.builder("store").replication(replication).open()?;
    assert_eq!(list_values(&engine)?, Vec::from_iter(0..6));
    Ok(())
}

#[test]
fn unreplicated_commits_survive_a_restart_but_not_a_takeover() -> Result<()> {
    for is_taken_over in [false, true] {
        let (sim, bucket) = (Sim::new(0), TestBucket::new());
        let replication = bucket.make_replication().low_latency(SECOND);
        let engine = sim.builder("store").replication(replication).open()?;
        put_value(&engine, 0)?;
        engine.wait_replicated()?;
        bucket.set_verdict(Verdict::Fail);
        put_values(&engine, [1, 2])?;
        sim.crash();
        if is_taken_over {
            put_value(&bucket.connect().open(&sim.add_machine())?, 9)?;
        }

        let expected: &[u64] = if is_taken_over { &[0, 9] } else { &[0, 1, 2] };
        assert_eq!(list_values(&bucket.connect().open(&sim)?)?, expected);
        assert_eq!(bucket.read_values(&sim)?, expected);
    }
    Ok(())
}

#[test]
fn a_crash_at_any_disk_operation_of_a_restore_leaves_a_directory_that_opens() -> Result<()> {
    for operation_count in 0.. {
        let (sim, bucket) = (Sim::new(operation_count), TestBucket::new());
        let engine = bucket.open(&sim)?;
        bucket.set_verdict(Verdict::Fail);
        assert!(put_value(&engine, 1).is_err());
        sim.crash();
        put_value(&bucket.connect().open(&sim.add_machine())?, 2)?;

        sim.disk().halt_after(operation_count);
        let interrupted = bucket.connect().open(&sim);
        let has_halted = sim.disk().is_halted();
        sim.crash();
        drop(interrupted);
        assert_eq!(list_values(&bucket.connect().open(&sim)?)?, [2], "after {operation_count}");
        if !has_halted {
            assert!(operation_count > 20);
            break;
        }
    }
    Ok(())
}

#[test]
fn a_replicated_directory_cannot_be_changed_without_its_replica() -> Result<()> {
    let (sim, bucket) = (Sim::new(0), TestBucket::new());
    put_value(&bucket.open(&sim)?, 1)?;
    let error = sim.builder("store").open().unwrap_err();
    assert!(matches!(error, onceward::Error::ReplicationRequired(_)), "{error}");
    let passive = bucket.make_builder(&sim).open_passive()?;
    assert_eq!(list_values(&passive)?, [1]);
    assert!(matches!(put_value(&passive, 2), Err(onceward::Error::ReplicationRequired(_))));
    drop(passive);

    sim.disk().delete("store/replica");
    put_value(&sim.builder("store").open()?, 2)?;
    assert!(matches!(expect_error(bucket.open(&sim)), Error::ForeignDirectory { .. }));
    Ok(())
}

#[test]
fn a_wrong_location_is_refused_and_changes_neither_side() -> Result<()> {
    let (sim, bucket, other_bucket) = (Sim::new(0), TestBucket::new(), TestBucket::new());
    put_value(&bucket.open(&sim)?, 1)?;
    assert!(matches!(expect_error(other_bucket.open(&sim)), Error::NoReplica(_)));
    put_value(&other_bucket.open(&sim.add_machine())?, 2)?;
    assert!(matches!(expect_error(other_bucket.open(&sim)), Error::ForeignDirectory { .. }));
    assert_eq!(list_values(&bucket.open(&sim)?)?, [1]);
    assert_eq!(other_bucket.read_values(&sim)?, [2]);
    Ok(())
}

#[test]
fn a_running_primary_is_followed_by_a_standby_and_refused_otherwise() -> Result<()> {
    let (sim, bucket) = (Sim::new(0), TestBucket::new());
    let primary = bucket.open(&sim)?;
    let next_value = Arc::new(Mutex::new(0));
    // Commits at each poll, for longer than the lease, and then closes.
    let replication = bucket.make_replication().on_progress(move |progress| {
        let mut value = next_value.lock();
        match progress {
            Progress::Following { .. } if *value < 100 => put_value(&primary, *value).unwrap(),
            Progress::Following { .. } => primary.close().unwrap(),
            _ => return,
        }
        *value += 1;
    });
    let machine = sim.add_machine();
    let result = machine.builder("store").replication(replication.clone()).open();
    assert_eq!(expect_error(result), Error::PrimaryRunning { epoch: 1 });

    let engine = machine.builder("store").replication(replication.standby()).open()?;
    assert_eq!(list_values(&engine)?, Vec::from_iter(0..100));
    Ok(())
}

#[test]
fn a_cancelled_standby_leaves_the_primary_running() -> Result<()> {
    let (sim, bucket) = (Sim::new(0), TestBucket::new());
    let (primary, flag) = (bucket.open(&sim)?, Arc::new(AtomicBool::new(false)));
    let replication =
        bucket.make_replication().standby().cancel_on(flag.clone()).on_progress(move |progress| {
            flag.store(matches!(progress, Progress::Following { .. }), Ordering::SeqCst)
        });
    let result = sim.add_machine().builder("store").replication(replication).open();
    assert_eq!(expect_error(result), Error::Cancelled);
    put_value(&primary, 1)
}

#[test]
fn a_node_that_cannot_open_the_store_releases_its_epoch() -> Result<()> {
    let (sim, bucket) = (Sim::new(0), TestBucket::new());
    let migration = onceward::Migration::transaction(|_| Ok(()));
    bucket.make_builder(&sim).migration("newer", migration).open()?.close()?;
    assert!(matches!(bucket.open(&sim), Err(onceward::Error::UnknownMigration(_))));
    let status = bucket.make_replication().read_status()?;
    assert_eq!((status.epoch, status.is_released), (2, true));
    Ok(())
}
