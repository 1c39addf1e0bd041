//! Missing, truncated, corrupt and foreign objects.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use onceward::Result;
use onceward::testing::Sim;
use onceward_replication::{Error, Replication, RestorePoint};

use crate::fixture::*;
use crate::hooked_store::{HookedStore, Request, Verdict};

/// Returns a replica with three epochs, the last of which is sealed.
fn make_replica(sim: &Sim) -> Result<TestBucket> {
    let bucket = TestBucket::new();
    for values in [0..2, 2..4, 4..6] {
        put_values(&bucket.open(&sim.add_machine())?, values)?;
    }
    Ok(bucket)
}

/// Applies `damage` to each object in turn, and passes the error of an open to `check`.
fn damage_each_object(
    damage: impl Fn(&TestBucket, &str),
    is_expected: impl Fn(&Error, &str) -> bool,
) -> Result<()> {
    let sim = Sim::new(0);
    let intact = make_replica(&sim)?;
    let keys = intact.list_keys("");
    assert!(keys.len() > 15, "{keys:?}");
    let last_seal = intact.list_keys("log").pop().unwrap();
    for key in keys.iter().filter(|key| *key != "probe") {
        let bucket = intact.fork();
        damage(&bucket, key);
        let copy = bucket
            .make_replication()
            .restore_copy(&sim.add_machine().builder("copy"), RestorePoint::Latest);
        let open = bucket.read_values(&sim);
        // Without its seal, the last epoch is one whose primary has crashed.
        if *key == last_seal && open.is_ok() {
            assert_eq!(open?, Vec::from_iter(0..6));
            continue;
        }
        for error in [copy.map(drop), open.map(drop)] {
            assert!(error.is_err(), "damage to {key} was not noticed");
            let error = expect_error(error);
            assert!(is_expected(&error, key), "{key}: {error}");
        }
    }
    Ok(())
}

#[test]
fn a_missing_object_is_an_error() -> Result<()> {
    damage_each_object(TestBucket::delete, |error, _| matches!(error, Error::MissingObject(_)))
}

fn is_corrupt(error: &Error, expected: &str) -> bool {
    matches!(error, Error::CorruptObject { key, .. } if key == expected)
}

#[test]
fn a_truncated_object_is_an_error() -> Result<()> {
    for get_length in [|_| 0, |length| length - 1] as [fn(usize) -> usize; 2] {
        let truncate = |bucket: &TestBucket, key: &str| {
            let bytes = bucket.read(key);
            bucket.write(key, bytes[..get_length(bytes.len())].to_vec());
        };
        damage_each_object(truncate, is_corrupt)?;
    }
    Ok(())
}

#[test]
fn a_changed_byte_is_an_error() -> Result<()> {
    let flip_bit = |bucket: &TestBucket, key: &str| {
        let mut bytes = bucket.read(key);
        *bytes.last_mut().unwrap() ^= 1;
        bucket.write(key, bytes);
    };
    damage_each_object(flip_bit, is_corrupt)
}

#[test]
fn an_object_of_another_store_or_program_is_an_error() -> Result<()> {
    let other = make_replica(&Sim::new(1))?;
    let replace = |bucket: &TestBucket, key: &str| {
        let is_shared_key = other.list_keys("").iter().any(|it| it == key);
        bucket.write(key, if is_shared_key { other.read(key) } else { b"<html>".to_vec() });
    };
    // The first epoch's record defines the store, which then has no snapshot.
    damage_each_object(replace, |error, key| match key {
        "epochs/0000000000000001" => matches!(error, Error::MissingObject(_)),
        _ => matches!(error, Error::ForeignObject(_)),
    })
}

#[test]
fn an_unknown_name_in_the_log_is_an_error_unless_it_is_hidden() -> Result<()> {
    let sim = Sim::new(0);
    let bucket = make_replica(&sim)?;
    bucket.write("snapshots/.DS_Store", vec![1]);
    assert_eq!(bucket.read_values(&sim)?.len(), 6);
    bucket.write("log/0000000000000001/notes.txt", vec![1]);
    assert!(matches!(expect_error(bucket.read_values(&sim)), Error::ForeignObject(_)));
    Ok(())
}

#[test]
fn a_directory_notices_that_the_log_has_lost_its_end() -> Result<()> {
    let (sim, bucket) = (Sim::new(0), TestBucket::new());
    put_values(&bucket.open(&sim)?, 0..5)?;
    for key in &bucket.list_keys("log")[2..] {
        bucket.delete(key);
    }
    assert!(matches!(expect_error(bucket.open(&sim)), Error::MissingObject(_)));
    Ok(())
}

#[test]
fn a_newer_format_is_refused() -> Result<()> {
    let sim = Sim::new(0);
    let (bucket, key) = (make_replica(&sim)?, "epochs/0000000000000002");
    let mut bytes = bucket.read(key);
    bytes[8] = 3;
    bucket.write(key, bytes);
    assert_eq!(
        expect_error(bucket.read_values(&sim)),
        Error::NewerFormat { key: key.into(), version: 3 }
    );
    Ok(())
}

#[test]
fn the_only_copy_of_replicated_commits_is_not_discarded() -> Result<()> {
    // The directory follows the log, or meets a gap that cleanup has left, or is two snapshots behind.
    for (snapshot_count, retention) in [(0, HOUR), (1, SECOND), (2, HOUR)] {
        let (sim, bucket) = (Sim::new(0), TestBucket::new());
        put_values(&bucket.open(&sim)?, 0..5)?;
        for key in &bucket.list_keys("log")[2..] {
            bucket.delete(key);
        }
        let replication = bucket.make_replication().snapshot_interval(SECOND).retention(retention);
        let successor = sim.add_machine().builder("store").replication(replication).open()?;
        assert_eq!(list_values(&successor)?, [0]);
        for _ in 0..snapshot_count {
            put_value(&successor, 0)?;
            sim.advance(10 * SECOND);
        }
        successor.close()?;
        assert!(matches!(expect_error(bucket.open(&sim)), Error::MissingObject(_)));
        assert_eq!(list_values(&sim.builder("store").open_passive()?)?.len(), 5);
    }
    Ok(())
}

#[test]
fn a_directory_that_is_behind_its_marker_is_restored() -> Result<()> {
    let (sim, bucket) = (Sim::new(0), TestBucket::new());
    put_value(&bucket.open(&sim)?, 1)?;
    let other = sim.add_machine();
    put_value(&bucket.open(&other)?, 2)?;
    drop(bucket.open(&other)?);
    sim.disk().write("store/replica", other.disk().read("store/replica").unwrap());
    assert_eq!(list_values(&bucket.open(&sim)?)?, [1, 2]);
    Ok(())
}

#[test]
fn a_primary_stops_acknowledging_once_it_finds_its_bucket_emptied() -> Result<()> {
    let (sim, bucket) = (Sim::new(0), TestBucket::new());
    let engine = bucket.open(&sim)?;
    for key in bucket.list_keys("") {
        bucket.delete(&key);
    }
    sim.advance(61 * SECOND);
    assert!(engine.replication_status().unwrap().maintenance_error.is_some());
    assert!(expect_error(put_value(&engine, 1)).to_string().contains("has disappeared"));
    Ok(())
}

#[test]
fn a_directory_of_another_epoch_with_the_same_number_is_refused() -> Result<()> {
    let (sim, bucket) = (Sim::new(0), TestBucket::new());
    put_value(&bucket.open(&sim)?, 1)?;
    let rolled_back = bucket.fork();
    put_value(&bucket.open(&sim)?, 2)?;
    put_values(&rolled_back.open(&sim.add_machine())?, 3..9)?;
    assert!(matches!(expect_error(rolled_back.open(&sim)), Error::ForeignDirectory { .. }));
    Ok(())
}

/// Returns a replication with frequent snapshots. Once the returned flag is set, `on_part` decides
/// the result of writing each of their parts.
fn hook_snapshot_parts(
    bucket: &TestBucket,
    on_part: impl Fn() -> Verdict + Send + Sync + 'static,
) -> (Replication, Arc<AtomicBool>) {
    let is_enabled = Arc::new(AtomicBool::new(false));
    let flag = is_enabled.clone();
    let store = HookedStore::new(&bucket.objects, move |request| match request {
        Request::Put(path, _)
            if path.as_ref().starts_with("parts") && flag.load(Ordering::SeqCst) =>
        {
            on_part()
        }
        _ => Verdict::Apply,
    });
    (Replication::with_store(store).snapshot_interval(4 * SECOND).retention(4 * SECOND), is_enabled)
}

#[test]
fn a_snapshot_that_has_lost_a_part_replaces_no_history() -> Result<()> {
    let (sim, bucket) = (Sim::new(0), TestBucket::new());
    let (replication, is_enabled) = hook_snapshot_parts(&bucket, || Verdict::Discard);
    let engine = sim.builder("store").replication(replication).open()?;
    is_enabled.store(true, Ordering::SeqCst);
    put_value(&engine, 1)?;
    sim.advance(20 * SECOND);
    let error = engine.replication_status().unwrap().maintenance_error;
    assert!(matches!(error.as_ref().and_then(Error::find), Some(Error::MissingObject(_))));
    engine.close()?;
    assert_eq!(bucket.read_values(&sim)?, [1]);
    Ok(())
}

#[test]
fn a_primary_finds_its_bucket_emptied_during_a_snapshot() -> Result<()> {
    let (sim, bucket) = (Sim::new(0), TestBucket::new());
    let cleaner = bucket.clone();
    let (replication, is_enabled) = hook_snapshot_parts(&bucket, move || {
        cleaner.list_keys("").iter().for_each(|key| cleaner.delete(key));
        Verdict::Apply
    });
    let engine = sim.builder("store").replication(replication).open()?;
    is_enabled.store(true, Ordering::SeqCst);
    put_value(&engine, 1)?;
    while !bucket.list_keys("epochs").is_empty() {
        sim.advance(SECOND / 10);
    }
    assert!(expect_error(put_value(&engine, 2)).to_string().contains("has disappeared"));
    Ok(())
}
