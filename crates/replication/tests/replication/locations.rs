//! Directories, URLs, options and credentials.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use onceward::{Engine, Result};
use onceward_replication::{Error, Progress, Replication};

use crate::fixture::*;

#[test]
fn a_directory_holds_a_replica_under_any_spelling_of_its_path() -> Result<()> {
    let root = tempfile::tempdir().unwrap();
    let path = root.path().join("réplicas 100%").join("ledger");
    let spellings = [
        path.display().to_string(),
        format!("{}/", path.display()),
        format!("{}/../ledger", path.display()),
        url::Url::from_file_path(&path).unwrap().into(),
    ];
    for (index, spelling) in (0..).zip(spellings) {
        let builder = Engine::builder(root.path().join(index.to_string()));
        let engine = builder.replication(Replication::new(spelling)).open()?;
        // Enough commits to cross into another shard of the log.
        for _ in 0..6000 {
            drop(engine.submit(|tx| tx.put(VALUES, &index, &index))?);
        }
        engine.wait_replicated()?;
        assert_eq!(list_values(&engine)?, Vec::from_iter(0..=index));
    }
    assert!(path.join("epochs").is_dir());
    Ok(())
}

#[test]
fn a_store_opens_and_closes_inside_an_async_runtime() -> Result<()> {
    let root = tempfile::tempdir().unwrap();
    let replication = Replication::new(root.path().join("replica").to_string_lossy());
    tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(async {
        let engine =
            Engine::builder(root.path().join("store")).replication(replication.clone()).open()?;
        engine.transact_async(|tx| tx.put(VALUES, &1, &1)).await?;
        engine.close()?;
        assert!(replication.read_status()?.is_released);
        Ok(())
    })
}

#[test]
fn invalid_locations_are_refused_without_quoting_credentials() {
    let s3 = || Replication::new("s3://bucket/prefix");
    let gcs = || Replication::new("gs://bucket/prefix");
    for (replication, expected) in [
        (Replication::new("s3://key:hunter2@bucket/prefix"), "no user, password"),
        (Replication::new("s3://bucket/prefix?secret=hunter2"), "no user, password"),
        (Replication::new("s3:/ /key:hunter2@bucket"), "must have the form"),
        (Replication::new("http://127.0.0.1:9000/bucket"), "endpoint"),
        (Replication::new("ftp://host/path"), "ftp://host/path"),
        (Replication::new(""), "empty"),
        (Replication::new("replica").option("region", "hunter2"), "only to a cloud URL"),
        (s3().option("secret_acess_key", "hunter2"), "secret_acess_key"),
        (s3().option("endpoint", "http://key:hunter2@127.0.0.1"), "no user, password"),
        (gcs().option("service_account", r#"{"private_key": "hunter2"}"#), "Unable to open"),
        (gcs().option("service_account_key", r#""hunter2""#), "Unable to decode"),
    ] {
        let error = expect_error(replication.read_status());
        let text = format!("{error} {error:?} {replication:?}");
        assert!(matches!(error, Error::InvalidLocation(_)) && text.contains(expected), "{text}");
        assert!(!text.contains("hunter2"), "{text}");
    }
}

#[test]
fn contradictory_options_are_refused() {
    let replication = TestBucket::new().make_replication();
    for (replication, expected) in [
        (replication.clone().lease(Duration::ZERO), "`lease`"),
        (replication.clone().low_latency(HOUR), "`max_lag`"),
        (replication.min_write_interval(HOUR), "`min_write_interval`"),
    ] {
        let error = replication.read_status().unwrap_err();
        assert!(
            matches!(&error, onceward::Error::InvalidOptions(text) if text.contains(expected)),
            "{error}"
        );
    }
}

#[test]
fn an_error_omits_the_credentials_that_a_server_quotes() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let replication = Replication::new("s3://bucket/prefix")
        .option("endpoint", format!("http://{}", listener.local_addr().unwrap()))
        .option("allow_http", "true")
        .option("access_key_id", "hunter2-key")
        .option("secret_access_key", "hunter2-secret")
        .option("session_token", "hunter2-token");
    let server = std::thread::spawn(move || {
        let (mut stream, mut request) = (listener.accept().unwrap().0, [0; 4096]);
        let length = stream.read(&mut request).unwrap();
        let request = String::from_utf8_lossy(&request[..length]);
        assert!(request.contains("hunter2-token"));
        let body =
            format!("hunter2-key <Error><Code>SignatureDoesNotMatch</Code>{request}</Error>");
        write!(stream, "HTTP/1.1 403 Forbidden\r\nContent-Length: {}\r\n\r\n{body}", body.len())
            .unwrap();
    });
    let text = format!("{:?}", expect_error(replication.read_status()));
    server.join().unwrap();
    assert!(text.contains("SignatureDoesNotMatch") && !text.contains("hunter2"), "{text}");
}

#[test]
fn nothing_is_acknowledged_while_the_directory_is_unmounted() -> Result<()> {
    let root = tempfile::tempdir().unwrap();
    let [path, moved] = ["replica", "moved"].map(|name| root.path().join(name));
    let replication = Replication::new(path.to_string_lossy()).timeout(HOUR).lease(HOUR);
    let engine =
        Engine::builder(root.path().join("store")).replication(replication.clone()).open()?;
    // A write in progress would create `path` again.
    put_value(&engine, 1)?;
    std::fs::rename(&path, &moved).unwrap();
    let ticket = engine.submit(|tx| tx.put(VALUES, &2, &2))?;
    while engine.replication_status().unwrap().error_count < 2 {
        assert!(!ticket.is_ready());
        std::thread::sleep(Duration::from_millis(5));
    }
    std::fs::rename(&moved, &path).unwrap();
    ticket.wait()?;
    engine.close()?;
    assert_eq!(
        list_values(&Engine::builder(root.path().join("copy")).replication(replication).open()?)?,
        [1, 2]
    );
    Ok(())
}

#[test]
fn cleanup_deletes_what_an_interrupted_write_to_a_directory_has_left() -> Result<()> {
    let (root, sim) = (tempfile::tempdir().unwrap(), onceward::testing::Sim::new(0));
    std::fs::create_dir(root.path().join("parts")).unwrap();
    let paths = ["parts/old#1", "unrelated#1", "parts/recent#1"].map(|name| root.path().join(name));
    let files = paths.each_ref().map(|path| std::fs::File::create(path).unwrap());
    for file in &files[..2] {
        file.set_modified(std::time::UNIX_EPOCH).unwrap();
    }
    let _engine =
        sim.builder("store").replication(Replication::new(root.path().to_string_lossy())).open()?;
    sim.run_until_idle();
    assert_eq!(paths.map(|path| path.exists()), [false, true, true]);
    Ok(())
}

#[test]
fn a_replica_inside_the_store_is_refused() {
    let root = tempfile::tempdir().unwrap();
    for path in [root.path().to_owned(), root.path().join("backups/replica")] {
        let builder =
            Engine::builder(root.path()).replication(Replication::new(path.to_string_lossy()));
        assert!(matches!(expect_error(builder.open()), Error::InvalidLocation(_)));
    }
}

#[test]
fn a_standby_neither_takes_over_nor_exits_while_the_directory_is_unmounted() -> Result<()> {
    let (root, sim) = (tempfile::tempdir().unwrap(), onceward::testing::Sim::new(0));
    let [path, moved] = ["replica", "moved"].map(|name| root.path().join(name));
    let replication = Replication::new(path.to_string_lossy());
    let primary = sim.builder("store").replication(replication.clone()).open()?;
    put_value(&primary, 1)?;

    let (machine, is_cancelled) = (sim.add_machine(), Arc::new(AtomicBool::new(false)));
    let paths = [path.clone(), moved.clone()];
    let standby =
        replication.standby().cancel_on(is_cancelled.clone()).on_progress(move |progress| {
            if matches!(progress, Progress::Following { .. }) && !paths[1].exists() {
                std::fs::rename(&paths[0], &paths[1]).unwrap();
            }
        });
    let (clock, deadline) = (machine.clock().clone(), machine.clock().now() + 60 * SECOND);
    let standby = std::thread::spawn(move || machine.builder("store").replication(standby).open());
    while clock.now() < deadline && !standby.is_finished() {
        std::thread::yield_now();
    }
    is_cancelled.store(true, Ordering::SeqCst);
    assert!(Error::find(&standby.join().unwrap().unwrap_err()) == Some(&Error::Cancelled));
    assert!(!path.exists());
    std::fs::rename(&moved, &path).unwrap();
    put_value(&primary, 2)
}
