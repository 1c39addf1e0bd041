use std::assert_matches;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use async_nats::jetstream::consumer;
use async_nats::jetstream::stream::{Config, RetentionPolicy};
use onceward::testing::Fault;
use onceward::{SinkAnswer, Timestamp};
use onceward_nats::{Consumer, Error};
use onceward_replication::Replication;

use crate::harness::{
    INBOX, MessageRecorder, RETENTION_POLICIES, STREAM, SUBJECT, TEST_TIMEOUT, TestHarness,
    make_envelope, parse_number, read_dead_letters, send_and_wait, wait_until,
};

#[test]
#[ignore = "starts a nats-server, which must be installed"]
fn plain_message_gets_an_id_a_subject_and_the_broker_timestamp() {
    let (harness, recorder) = (TestHarness::new(), MessageRecorder::default());
    harness.publish("shop.returns", &[], "0");
    harness.publish(SUBJECT, &[("Nats-Msg-Id", "a/b"), ("Tag", "5%25"), ("Tag", "é")], "1");
    harness.publish_numbers([2, 2]);
    let engine = harness.store_builder("receiver").inbox(recorder.create_inbox()).open().unwrap();
    let consumer = Consumer::new(&harness.jetstream, STREAM, "reader", INBOX).unwrap();
    harness.spawn_consumer(consumer.filter(SUBJECT).unwrap(), &engine);

    recorder.assert_numbers([1, 2, 2]);
    let messages = recorder.wait_for_messages(3);
    let stored = harness.runtime.block_on(harness.get_stream().get_raw_message(2)).unwrap();
    assert_eq!(messages[0].id().as_str(), "shop/a\\/b");
    assert_eq!(messages[0].subject(), Some(SUBJECT));
    assert_eq!(messages[0].header("Tag"), Some("5%25, é".as_bytes()));
    assert_eq!(messages[0].sent_at, Timestamp::from(std::time::SystemTime::from(stored.time)));
    assert_eq!(messages[1].id().as_str(), format!("shop/3/{}", messages[1].sent_at.as_micros()));
}

#[test]
#[ignore = "starts a nats-server, which must be installed"]
fn full_inbox_stops_pulls_and_preserves_order() {
    // Exceeds the messages of one commit plus those that are prefetched.
    const MESSAGE_COUNT: u32 = 8_000;
    for retention in RETENTION_POLICIES {
        let (harness, recorder) =
            (TestHarness::with_retention(retention), MessageRecorder::default());
        harness.publish_numbers(0..MESSAGE_COUNT);
        let engine = harness
            .store_builder("receiver")
            .inbox(recorder.create_inbox().capacity(300))
            .open()
            .unwrap();
        engine.pause(INBOX).unwrap();
        harness.start_consumer(&engine);
        wait_until("the inbox is full", || engine.stats().inbox_pending == 300);
        let info = harness.wait_for_consumer_info(|info| {
            info.delivered.stream_sequence > 300 && info.num_pending > 0
        });
        assert!(info.ack_floor.stream_sequence <= 300, "{info:?}");

        engine.resume(INBOX).unwrap();
        recorder.assert_numbers(0..MESSAGE_COUNT);
        harness.wait_until_acknowledged();
        // A cluster removes a message after it has replicated the acknowledgement.
        let expected =
            if retention == RetentionPolicy::WorkQueue { 0 } else { MESSAGE_COUNT.into() };
        wait_until("the stream has the expected message count", || {
            harness.get_message_count() == expected
        });
    }
}

#[test]
#[ignore = "starts a nats-server, which must be installed"]
fn backlog_larger_than_the_pull_and_commit_byte_limits_is_delivered() {
    let harness = TestHarness::new();
    let payload = "x".repeat(harness.jetstream.client().max_payload());
    (0..40).for_each(|_| harness.publish(SUBJECT, &[], &payload));
    let received = harness.start_receiver().1.wait_for_messages(40);
    assert!(received.iter().all(|message| message.payload() == payload.as_bytes()));
}

fn has_delivered(info: &consumer::Info) -> bool {
    info.delivered.consumer_sequence > 0
}

#[test]
#[ignore = "starts a nats-server, which must be installed"]
fn nothing_is_acknowledged_before_it_is_synced() {
    let (harness, recorder) = (TestHarness::new(), MessageRecorder::default());
    let engine =
        harness.sim.threaded_builder("store").inbox(recorder.create_inbox()).open().unwrap();
    harness.start_consumer(&engine);
    harness.wait_for_consumer_info(|_| true);
    let stall = harness.sim.disk().stall_syncs("");
    harness.publish_numbers([1]);
    wait_until("the message is accepted", || engine.stats().inbox_pending == 1);
    stall.wait_until_blocked();
    harness.runtime.block_on(harness.jetstream.client().flush()).unwrap();
    assert_eq!(harness.wait_for_consumer_info(has_delivered).num_ack_pending, 1);

    drop(stall);
    harness.wait_until_acknowledged();
    recorder.assert_numbers([1]);
}

#[test]
#[ignore = "starts a nats-server, which must be installed"]
fn nothing_is_acknowledged_before_it_is_replicated_in_the_low_latency_mode() {
    // The second message is undecodable, so its transaction delivers nothing.
    for headers in [&[][..], &[("Onceward-Message", "0")]] {
        let (harness, recorder) = (TestHarness::new(), MessageRecorder::default());
        let [path, moved] = ["replica", "moved"].map(|name| harness.broker.dir.path().join(name));
        let replication = Replication::new(path.to_string_lossy()).timeout(TEST_TIMEOUT);
        // A renewal during the rename would create `path` again.
        let replication = replication.lease(Duration::from_hours(1));
        let builder = harness.store_builder("receiver").inbox(recorder.create_inbox());
        let engine = builder.replication(replication.low_latency(TEST_TIMEOUT)).open().unwrap();
        harness.start_consumer(&engine);
        harness.wait_for_consumer_info(|info| info.num_waiting > 0);
        engine.wait_replicated().unwrap();

        std::fs::rename(&path, &moved).unwrap();
        harness.publish(SUBJECT, headers, "1");
        let get_status = || engine.replication_status().unwrap();
        wait_until("the commit is synced, and its replication has failed repeatedly", || {
            let status = get_status();
            status.synced_commit > status.replicated_commit && status.error_count > 3
        });
        harness.runtime.block_on(harness.jetstream.client().flush()).unwrap();
        assert_eq!(harness.wait_for_consumer_info(has_delivered).num_ack_pending, 1);

        std::fs::rename(&moved, &path).unwrap();
        harness.wait_until_acknowledged();
        assert_eq!(read_dead_letters(&engine).len(), headers.len());
    }
}

#[test]
#[ignore = "starts a nats-server, which must be installed"]
fn failed_sync_stops_the_consumer_and_no_message_is_lost_after_reopening() {
    for retention in RETENTION_POLICIES {
        let (harness, recorder) =
            (TestHarness::with_retention(retention), MessageRecorder::default());
        let open =
            || harness.sim.threaded_builder("store").inbox(recorder.create_inbox()).open().unwrap();
        let engine = open();
        engine.pause(INBOX).unwrap();
        harness.publish_numbers(0..5);
        let consumer_task = harness.start_consumer(&engine);
        // A replicated consumer can report zero counts while it starts, or changes its leader.
        let wait_for_ack_floor =
            || harness.wait_for_consumer_info(|info| info.ack_floor.stream_sequence >= 5).ack_floor;
        wait_for_ack_floor();
        // Injects one fault for each file that may be synced first.
        (0..20).for_each(|_| harness.sim.disk().fail(Fault::Sync, "", 0));
        harness.publish_numbers(5..10);
        assert_matches!(harness.join_consumer(consumer_task), Err(Error::Engine(_)));
        assert_eq!(wait_for_ack_floor().stream_sequence, 5);

        harness.sim.crash();
        harness.sim.disk().clear_faults();
        let engine = open();
        engine.resume(INBOX).unwrap();
        harness.start_consumer(&engine);
        recorder.assert_numbers(0..10);
    }
}

#[test]
#[ignore = "starts a nats-server, which must be installed"]
fn failing_sink_blocks_only_later_messages() {
    const RECOVERY_THRESHOLD: u32 = 1 << 30;
    let (harness, recorder, failure_count) =
        (TestHarness::new(), MessageRecorder::default(), Arc::new(AtomicU32::new(0)));
    let sink_failure_count = failure_count.clone();
    let failing_sink = move |_: &_, _: &mut onceward::MessageContext<'_>| {
        let has_recovered =
            sink_failure_count.fetch_add(1, Ordering::Relaxed) >= RECOVERY_THRESHOLD;
        if has_recovered { Ok(SinkAnswer::Accepted) } else { Err("injected sink failure".into()) }
    };
    let inbox =
        recorder.create_inbox().sink_match(|message| parse_number(message) == 2, failing_sink);
    let engine = harness.store_builder("receiver").inbox(inbox).open().unwrap();
    harness.publish_numbers(0..5);
    harness.start_consumer(&engine);
    wait_until("the sink has failed five times", || failure_count.load(Ordering::Relaxed) > 4);
    engine.wait_idle(TEST_TIMEOUT).unwrap();
    recorder.assert_numbers([0, 1]);

    failure_count.store(RECOVERY_THRESHOLD, Ordering::Relaxed);
    recorder.assert_numbers([0, 1, 3, 4]);
}

#[test]
#[ignore = "starts a nats-server, which must be installed"]
fn messages_wait_for_an_inbox_that_is_added_later() {
    let (harness, recorder) = (TestHarness::new(), MessageRecorder::default());
    let engine = harness.store_builder("receiver").open().unwrap();
    harness.publish_numbers(0..3);
    harness.start_consumer(&engine);
    harness.wait_for_consumer_info(|info| info.num_ack_pending == 3);
    engine.add_inbox(recorder.create_inbox()).unwrap();
    recorder.assert_numbers(0..3);
}

#[test]
#[ignore = "starts a nats-server, which must be installed"]
fn duplicate_that_the_broker_stores_is_handled_once() {
    let harness = TestHarness::new();
    let store = harness.store_builder("sender").destination("a", harness.create_publisher(SUBJECT));
    let sender = store.destination("b", harness.create_publisher(SUBJECT)).open().unwrap();
    for (destination, number) in [("a", "1"), ("b", "1"), ("a", "2")] {
        send_and_wait(&sender, destination, &make_envelope(number, number));
    }
    assert_eq!(harness.get_message_count(), 3);
    harness.start_receiver().1.assert_numbers([1, 2]);
}

#[test]
#[ignore = "starts a nats-server, which must be installed"]
fn closing_the_engine_stops_the_consumer_even_without_a_broker() {
    for is_broker_killed in [false, true] {
        let mut harness = TestHarness::new();
        let (engine, _, consumer_task) = harness.start_receiver();
        harness.wait_for_consumer_info(|info| info.num_waiting > 0);
        if is_broker_killed {
            harness.kill_broker();
        }
        engine.close().unwrap();
        harness.join_consumer(consumer_task).unwrap();
    }
}

#[test]
#[ignore = "starts a nats-server, which must be installed"]
fn stream_with_interest_retention_is_rejected() {
    let harness = TestHarness::with_retention(RetentionPolicy::Interest);
    let (_engine, _, consumer_task) = harness.start_receiver();
    assert_matches!(harness.join_consumer(consumer_task), Err(Error::UnsuitableStream { .. }));
}

#[test]
#[ignore = "starts a nats-server, which must be installed"]
fn filter_that_matches_none_of_the_streams_subjects_is_an_error() {
    let harness = TestHarness::new();
    let engine = harness.store_builder("receiver").open().unwrap();
    let consumer_task = harness.start_filtered_consumer("elsewhere.*", &engine);
    assert_matches!(harness.join_consumer(consumer_task), Err(Error::UnsuitableStream { .. }));
}

#[test]
#[ignore = "starts a nats-server, which must be installed"]
fn inbox_name_that_the_engine_rejects_is_an_error() {
    let harness = TestHarness::new();
    for inbox in [String::new(), "n".repeat(onceward::limits::NAME + 1)] {
        let result = Consumer::new(&harness.jetstream, STREAM, "reader", inbox);
        assert_matches!(result, Err(Error::InvalidName { .. }));
    }
}

#[test]
#[ignore = "starts a nats-server, which must be installed"]
fn pulls_respect_the_servers_batch_limit() {
    let limits = "jetstream { limits { max_request_batch: 4 } }";
    let harness = TestHarness::with_single_server(limits, Config::default());
    harness.publish_numbers(0..20);
    let (_engine, recorder, _) = harness.start_receiver();
    recorder.assert_numbers(0..20);
    harness.wait_for_consumer_info(|info| info.delivered.consumer_sequence == 20);
}
