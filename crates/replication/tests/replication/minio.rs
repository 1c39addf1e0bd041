//! Tests against a real MinIO, which each of them starts.

#[path = "../../examples/failover/minio.rs"]
mod server;

use std::process::Command;
use std::time::Duration;

use onceward::{Engine, Raw, Result, Table};
use onceward_replication::{Error, RestorePoint};

use crate::fixture::*;
use server::{Minio, make_replication};

#[test]
#[ignore = "starts MinIO, which must be installed"]
fn the_books_agree_after_ten_primaries_are_destroyed() {
    let test_executable = std::env::current_exe().unwrap();
    let mut paths = test_executable.ancestors().map(|dir| dir.join("examples/failover"));
    let example = paths.find(|path| path.is_file());
    let example =
        example.expect("run `cargo build -p onceward-replication --example failover` first");
    let output = Command::new(example).output().unwrap();
    let stdout = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && stdout.contains("the books agree"), "{output:?}");
    assert_eq!(stdout.matches("took over").count(), 10);
}

#[test]
#[ignore = "starts MinIO, which must be installed"]
fn a_large_store_is_fenced_cleaned_up_and_restored() -> Result<()> {
    const BLOBS: Table<u64, [u8], Raw> = Table::new("blobs");
    let (server, root) = (Minio::start().unwrap(), tempfile::tempdir().unwrap());
    let replication =
        make_replication(server.address, "nested/prefix").lease(Duration::from_mins(10));
    let make_builder = |name: &str| Engine::builder(root.path().join(name));
    // Enough for a snapshot of several parts.
    make_builder("first")
        .open()?
        .transact(|tx| (0..20).try_for_each(|key| tx.put(BLOBS, &key, &vec![7; 1 << 20])))?;
    let first = make_builder("first").replication(replication.clone()).open()?;
    put_value(&first, 1)?;

    // A copy of a primary's directory takes over at once, as a restart of that primary would.
    std::fs::create_dir(root.path().join("second")).unwrap();
    std::fs::copy(root.path().join("first/replica"), root.path().join("second/replica")).unwrap();
    let short_retention = replication.clone().retention(SECOND).snapshot_interval(SECOND);
    let second = make_builder("second").replication(short_retention).open()?;
    put_value(&second, 2)?;
    while replication.read_status()?.snapshots.first().is_none_or(|oldest| oldest.epoch == 1) {
        assert!(second.replication_status().unwrap().maintenance_error.is_none());
        std::thread::sleep(SECOND / 10);
    }
    assert!(put_value(&first, 3).is_err());
    assert!(matches!(first.health(), Err(onceward::Error::Fenced { epoch: 1 })));
    second.close()?;

    replication.restore(&make_builder("third"), RestorePoint::Latest)?;
    let (_, verified) = replication.rehearse(make_builder("copy"), RestorePoint::Latest)?;
    assert_eq!(verified.rows, 22);
    assert_eq!(list_values(&make_builder("third").replication(replication).open()?)?, [1, 2]);
    Ok(())
}

#[test]
#[ignore = "starts MinIO, which must be installed"]
fn wrong_credentials_and_a_missing_bucket_are_named() {
    let (server, root) = (Minio::start().unwrap(), tempfile::tempdir().unwrap());
    let replication = make_replication(server.address, "store");
    for (replication, expected) in [
        (replication.clone().option("secret_access_key", "hunter2"), "SignatureDoesNotMatch"),
        (server::connect_to_url(server.address, "s3://missing/store").standby(), "NoSuchBucket"),
    ] {
        let error = expect_error(Engine::builder(root.path()).replication(replication).open());
        let text = error.to_string();
        assert!(matches!(error, Error::Request { .. }) && text.contains(expected), "{text}");
        assert!(!text.contains("hunter2"));
    }
}
