//! A consumer resumes from the store's position, regardless of the broker's delivery state.

use std::process::Command;
use std::time::SystemTime;

use async_nats::jetstream::consumer::pull;
use async_nats::jetstream::stream::{Config, RetentionPolicy};
use futures_util::StreamExt;
use onceward::{Engine, Raw, Table, Timestamp};

use crate::harness::{
    INBOX, MessageRecorder, RETENTION_POLICIES, STREAM, SUBJECT, TEST_TIMEOUT, TestHarness,
    read_dead_letters, wait_until,
};

#[test]
#[ignore = "starts a nats-server, which must be installed"]
fn messages_pulled_but_uncommitted_at_a_crash_are_redelivered_first() {
    for retention in RETENTION_POLICIES {
        let (harness, recorder) =
            (TestHarness::with_retention(retention), MessageRecorder::default());
        let open = |capacity| {
            harness
                .sim
                .threaded_builder("store")
                .inbox(recorder.create_inbox().capacity(capacity))
                .open()
                .unwrap()
        };
        let engine = open(4);
        engine.pause(INBOX).unwrap();
        // Each delivery of this message adds a dead letter, so a lost position is visible.
        harness.publish(SUBJECT, &[("Onceward-Message", "0")], "");
        harness.publish_numbers(0..10);
        let consumer_task = harness.start_consumer(&engine);
        wait_until("the inbox is full", || engine.stats().inbox_pending == 4);
        engine.checkpoint().unwrap();
        harness.wait_for_consumer_info(|info| info.delivered.stream_sequence == 11);
        consumer_task.abort();
        wait_until("the consumer task ends", || consumer_task.is_finished());
        harness.sim.crash();

        harness.publish_numbers(10..20);
        let engine = open(100);
        engine.resume(INBOX).unwrap();
        harness.start_consumer(&engine);
        recorder.assert_numbers(0..20);
        assert_eq!(read_dead_letters(&engine).len(), 1);
    }
}

#[test]
#[ignore = "starts a nats-server, which must be installed"]
fn lost_deliveries_are_fetched_again_in_order() {
    let (harness, recorder) = (TestHarness::new(), MessageRecorder::default());
    let engine = harness
        .store_builder("receiver")
        .inbox(recorder.create_inbox().capacity(1))
        .open()
        .unwrap();
    engine.pause(INBOX).unwrap();
    harness.publish_numbers(0..2);
    harness.start_consumer(&engine);
    harness
        .wait_for_consumer_info(|info| info.delivered.stream_sequence == 2 && info.num_waiting > 0);

    // The broker serves waiting pulls round-robin, so this pull receives one message from the
    // middle.
    harness.runtime.block_on(async {
        let stream = harness.jetstream.get_stream(STREAM).await.unwrap();
        let pull_consumer = stream.get_consumer::<pull::Config>("reader").await.unwrap();
        let mut competing_pull = pull_consumer.batch().max_messages(1).messages().await.unwrap();
        while stream.consumer_info("reader").await.unwrap().num_waiting < 2 {}
        for number in 2..10 {
            harness
                .jetstream
                .publish(SUBJECT, number.to_string().into())
                .await
                .unwrap()
                .await
                .unwrap();
        }
        competing_pull.next().await.unwrap().unwrap();
    });
    engine.resume(INBOX).unwrap();
    recorder.assert_numbers(0..10);
}

#[test]
#[ignore = "starts a nats-server, which must be installed"]
fn recreated_stream_is_read_from_its_start() {
    for retention in RETENTION_POLICIES {
        let harness = TestHarness::with_retention(retention);
        let (_engine, recorder, _) = harness.start_receiver();
        harness.publish_numbers(0..5);
        recorder.assert_numbers(0..5);
        harness.recreate_stream(Config { retention, ..Config::default() });
        harness.publish_numbers(5..15);
        recorder.assert_numbers(0..15);
    }
}

#[test]
#[ignore = "starts a nats-server, which must be installed"]
fn messages_that_reuse_sequence_numbers_after_truncation_are_delivered() {
    let mut harness = TestHarness::with_single_server("", Config::default());
    let dir = harness.broker.dir.path().to_owned();
    let run_shell = |script| {
        assert!(
            Command::new("sh").args(["-c", script]).current_dir(&dir).status().unwrap().success()
        );
    };
    harness.publish(SUBJECT, &[("Onceward-Message", "0")], "");
    harness.publish_numbers(0..3);
    run_shell("cp -R jetstream synced");
    harness.publish_numbers(3..6);
    let (engine, recorder, _) = harness.start_receiver();
    recorder.assert_numbers(0..6);
    engine.close().unwrap();

    harness.broker.process.kill();
    run_shell("rm -r jetstream && mv synced jetstream");
    harness.restart_broker();
    assert_eq!(harness.get_message_count(), 4);
    harness.publish_numbers(6..12);
    let (engine, recorder, _) = harness.start_receiver();
    recorder.assert_numbers(6..12);
    assert_eq!(read_dead_letters(&engine).len(), 1);
}

#[test]
#[ignore = "starts a nats-server, which must be installed"]
fn store_restored_from_a_backup_rereads_acknowledged_messages() {
    let harness = TestHarness::new();
    let (engine, recorder, consumer_task) = harness.start_receiver();
    harness.publish_numbers(0..3);
    recorder.assert_numbers(0..3);
    wait_until("the messages are completed", || engine.stats().pending() == 0);
    let backup = harness.broker.dir.path().join("backup");
    engine.backup(&backup).unwrap();
    harness.publish_numbers(3..6);
    recorder.assert_numbers(0..6);
    harness.wait_until_acknowledged();
    engine.close().unwrap();
    harness.join_consumer(consumer_task).unwrap();

    let recorder = MessageRecorder::default();
    harness.start_consumer(&Engine::builder(backup).inbox(recorder.create_inbox()).open().unwrap());
    recorder.assert_numbers(3..6);
}

#[test]
#[ignore = "starts a nats-server, which must be installed"]
fn changed_filter_delivers_each_earlier_message_once() {
    for retention in RETENTION_POLICIES {
        let (harness, recorder) =
            (TestHarness::with_retention(retention), MessageRecorder::default());
        harness.publish("shop.refunds", &[], "1");
        harness.publish("shop.refunds", &[], "2");
        harness.publish("shop.returns", &[], "3");
        // Each delivery of this message adds a dead letter, so a repeat is visible.
        harness.publish(SUBJECT, &[("Onceward-Message", "0")], "");
        harness.publish_numbers([0]);
        let engine =
            harness.store_builder("receiver").inbox(recorder.create_inbox()).open().unwrap();
        for (filter, expected) in [(SUBJECT, 0..1), ("shop.refunds", 0..3), ("shop.*", 0..4)] {
            let consumer_task = harness.start_filtered_consumer(filter, &engine);
            recorder.wait_for_messages(expected.len());
            // A repeat would follow the new messages.
            harness.wait_until_acknowledged();
            engine.wait_idle(TEST_TIMEOUT).unwrap();
            recorder.assert_numbers(expected);
            consumer_task.abort();
            wait_until("the consumer task ends", || consumer_task.is_finished());
        }
        assert_eq!(read_dead_letters(&engine).len(), 1);
    }
}

#[test]
#[ignore = "starts a nats-server, which must be installed"]
fn another_stream_with_the_same_name_and_older_messages_is_read_from_its_start() {
    for retention in RETENTION_POLICIES {
        let (older, newer) =
            (TestHarness::with_retention(retention), TestHarness::with_retention(retention));
        older.publish_numbers(3..6);
        newer.publish_numbers(0..3);
        let (engine, recorder, consumer_task) = newer.start_receiver();
        recorder.assert_numbers(0..3);
        consumer_task.abort();
        older.start_consumer(&engine);
        recorder.assert_numbers(0..6);
    }
}

#[test]
#[ignore = "starts a nats-server, which must be installed"]
fn position_from_version_0_1_0_is_trusted_unless_skipping_would_delete_a_message() {
    const POSITIONS: Table<str, [u8], Raw> = Table::new("onceward-nats/positions");
    for (retention, expected) in
        [(RetentionPolicy::Limits, 2..4), (RetentionPolicy::WorkQueue, 0..4)]
    {
        let (harness, recorder) =
            (TestHarness::with_retention(retention), MessageRecorder::default());
        harness.publish_numbers(0..4);
        let second = harness.runtime.block_on(harness.get_stream().get_raw_message(2)).unwrap();
        let time = Timestamp::from(SystemTime::from(second.time));
        let row = [2_u64.to_be_bytes(), time.as_micros().to_be_bytes()].concat();
        let engine =
            harness.store_builder("receiver").inbox(recorder.create_inbox()).open().unwrap();
        engine.transact(|tx| tx.put(POSITIONS, "shop.reader", &row)).unwrap();
        harness.start_consumer(&engine);
        recorder.assert_numbers(expected);
    }
}

#[test]
#[ignore = "starts a nats-server, which must be installed"]
fn messages_that_are_published_after_a_purge_arrive_once() {
    let harness = TestHarness::new();
    let (engine, recorder, consumer_task) = harness.start_receiver();
    harness.publish_numbers(0..3);
    recorder.assert_numbers(0..3);
    consumer_task.abort();
    wait_until("the consumer task ends", || consumer_task.is_finished());
    harness.runtime.block_on(harness.get_stream().purge().into_future()).unwrap();
    harness.publish_numbers(3..6);
    harness.start_consumer(&engine);
    recorder.assert_numbers(0..6);
}
