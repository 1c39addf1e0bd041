//! Restoring to a commit or a time.

use onceward::testing::{Machine, Sim};
use onceward::{Result, Timestamp};
use onceward_replication::{Error, RestorePoint};

use crate::fixture::*;

/// Commits the values from 0 to 5, a second apart and in two epochs. Returns the commit and the time
/// of each.
fn write_history(sim: &Sim, bucket: &TestBucket) -> Result<Vec<(u64, Timestamp)>> {
    let mut points = Vec::new();
    for values in [0..3, 3..6] {
        let engine = bucket.open(sim)?;
        for value in values {
            sim.skip(SECOND);
            put_value(&engine, value)?;
            points.push((engine.replication_status().unwrap().synced_commit, engine.now()));
        }
    }
    Ok(points)
}

fn read_copy(bucket: &TestBucket, machine: &Machine, point: RestorePoint) -> Result<Vec<u64>> {
    bucket.make_replication().restore_copy(&machine.builder("copy"), point)?;
    list_values(&machine.builder("copy").open()?)
}

#[test]
fn every_commit_and_time_can_be_restored() -> Result<()> {
    let (sim, bucket) = (Sim::new(0), TestBucket::new());
    let points = write_history(&sim, &bucket)?;
    let keys = bucket.list_keys("");
    for (value, (commit, time)) in (0..).zip(points) {
        for point in [RestorePoint::Commit(commit), RestorePoint::Time(time + SECOND / 2)] {
            assert_eq!(read_copy(&bucket, &sim.add_machine(), point)?, Vec::from_iter(0..=value));
        }
    }
    assert_eq!(bucket.list_keys(""), keys);
    Ok(())
}

#[test]
fn a_restore_begins_a_paused_epoch_that_replaces_stale_directories() -> Result<()> {
    let (sim, bucket, receiver) = (Sim::new(0), TestBucket::new(), Receiver::default());
    let engine = bucket.make_builder(&sim).destination("mail", receiver.clone()).open()?;
    put_value(&engine, 1)?;
    engine.transact(|tx| tx.send("mail", make_envelope("welcome")))?;
    let commit = engine.replication_status().unwrap().synced_commit;
    put_value(&engine, 2)?;
    let before_restore = RestorePoint::Time(engine.now());
    engine.close()?;
    sim.skip(SECOND);

    let target = sim.add_machine().builder("store");
    let restored = bucket.make_replication().restore(&target, RestorePoint::Commit(commit))?;
    assert_eq!((restored.commit, restored.epoch), (commit, Some(2)));
    let engine = bucket.make_builder(&sim).destination("mail", receiver.clone()).open()?;
    sim.advance(SECOND);
    assert_eq!((list_values(&engine)?, receiver.count_attempts()), (vec![1], 0));
    engine.resume_all()?;
    sim.advance(SECOND);
    assert_eq!(receiver.count_attempts(), 1);

    assert_eq!(read_copy(&bucket, &sim.add_machine(), RestorePoint::Latest)?, [1]);
    assert_eq!(read_copy(&bucket, &sim.add_machine(), before_restore)?, [1, 2]);
    Ok(())
}

#[test]
fn a_restore_is_refused_while_the_primary_runs() -> Result<()> {
    let (sim, bucket) = (Sim::new(0), TestBucket::new());
    let engine = bucket.open(&sim)?;
    let primary = engine.clone();
    let replication =
        bucket.make_replication().on_progress(move |_| put_value(&primary, 1).unwrap());
    let target = sim.add_machine().builder("store");
    assert_eq!(
        expect_error(replication.restore(&target, RestorePoint::Latest)),
        Error::PrimaryRunning { epoch: 1 }
    );
    put_value(&engine, 2)?;

    sim.crash();
    assert_eq!(bucket.make_replication().restore(&target, RestorePoint::Latest)?.epoch, Some(2));
    assert_eq!(bucket.read_values(&sim)?, [1, 2]);
    Ok(())
}

#[test]
fn a_point_outside_the_history_or_a_used_directory_is_refused() -> Result<()> {
    let (sim, bucket) = (Sim::new(0), TestBucket::new());
    let too_early = RestorePoint::Time(sim.clock().now());
    assert!(matches!(expect_error(read_copy(&bucket, &sim, too_early)), Error::NoReplica(_)));
    sim.skip(SECOND);
    write_history(&sim, &bucket)?;
    for point in [too_early, RestorePoint::Commit(1000)] {
        assert!(matches!(
            expect_error(read_copy(&bucket, &sim, point)),
            Error::PointUnavailable(_)
        ));
    }
    assert!(sim.builder("copy").open().is_err(), "an unfinished restore was opened");
    let result = sim.builder("copy").replication(TestBucket::new().make_replication()).open();
    assert!(matches!(expect_error(result), Error::UnfinishedRestore(_)));
    assert_eq!(read_copy(&bucket, &sim, RestorePoint::Latest)?.len(), 6);
    for dir in ["copy", "store"] {
        let result = bucket.make_replication().restore(&sim.builder(dir), RestorePoint::Latest);
        assert!(matches!(expect_error(result), Error::DirectoryNotEmpty(_)));
    }
    Ok(())
}

#[test]
fn a_rehearsal_verifies_the_replica_of_a_running_primary() -> Result<()> {
    let (sim, bucket) = (Sim::new(0), TestBucket::new());
    let engine = bucket.open(&sim)?;
    put_values(&engine, 0..4)?;
    let replication = bucket.make_replication();
    let (restored, verified) = replication.rehearse(sim.builder("copy"), RestorePoint::Latest)?;
    let status = replication.read_status()?;
    assert_eq!((verified.rows, restored.commit), (4, engine.stats().commits));
    assert_eq!((status.epoch, status.last_commit, status.is_released), (1, restored.commit, false));
    engine.close()?;
    assert!(replication.read_status()?.is_released);
    Ok(())
}

#[test]
fn a_restore_of_the_latest_commit_abandons_none_that_was_acknowledged() -> Result<()> {
    let (sim, bucket) = (Sim::new(0), TestBucket::new());
    let primary = bucket.open(&sim)?;
    let acknowledged = std::sync::Arc::new(parking_lot::Mutex::new(Vec::new()));
    let values = acknowledged.clone();
    let replication = bucket.make_replication().on_progress(move |progress| {
        if matches!(progress, onceward_replication::Progress::ReplayingLog { .. }) {
            values.lock().extend(put_value(&primary, 1).map(|()| 1));
            let _ = primary.close();
        }
    });
    replication.restore(&sim.add_machine().builder("store"), RestorePoint::Latest)?;
    assert_eq!(bucket.read_values(&sim)?, *acknowledged.lock());
    Ok(())
}
