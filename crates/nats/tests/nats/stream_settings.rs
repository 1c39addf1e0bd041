//! A stream that can lose acknowledged messages is used only after an explicit opt-in.

use std::assert_matches;
use std::time::Duration;

use async_nats::ConnectOptions;
use async_nats::jetstream::stream::{Config, DiscardPolicy, RetentionPolicy, StorageType};
use onceward::{MessageId, QueueKind};
use onceward_nats::{Consumer, Error, Partitions};

use crate::harness::{
    INBOX, MessageRecorder, STREAM, SUBJECT, TestHarness, make_envelope, make_stream_config,
    send_and_wait, wait_for_send_error, wait_until,
};

fn make_memory_config() -> Config {
    Config { storage: StorageType::Memory, ..Config::default() }
}

#[test]
#[ignore = "starts a nats-server, which must be installed"]
fn publisher_and_consumer_reject_each_lossy_setting() {
    let (harness, make_safe_config) =
        (TestHarness::new(), || make_stream_config(RetentionPolicy::Limits));
    for (config, expected) in [
        (make_memory_config(), "`storage: memory`"),
        (
            Config { max_messages: 9, discard: DiscardPolicy::Old, ..make_safe_config() },
            "`max_msgs: 9`",
        ),
        (
            Config { max_bytes: 9000, discard: DiscardPolicy::Old, ..make_safe_config() },
            "`max_bytes: 9000`",
        ),
        (Config { max_messages_per_subject: 9, ..make_safe_config() }, "`max_msgs_per_subject: 9`"),
        (Config { max_age: Duration::from_hours(1), ..make_safe_config() }, "`max_age` of 3600s"),
        (make_stream_config(RetentionPolicy::Interest), "interest"),
    ] {
        harness.recreate_stream(config);
        let sender = harness.open_sender();
        sender.transact(|tx| tx.send("out", make_envelope(expected, "1"))).unwrap();
        wait_for_send_error(&sender, expected, expected);
        assert_eq!(harness.get_stream().cached_info().state.last_sequence, 0);

        let (receiver, _, consumer_task) = harness.start_receiver();
        let result = harness.join_consumer(consumer_task);
        assert_matches!(result, Err(Error::UnsuitableStream { problem, .. }) if problem.contains(expected));
        sender.close().unwrap();
        receiver.close().unwrap();
    }
}

#[test]
#[ignore = "starts a nats-server, which must be installed"]
fn allow_message_loss_permits_a_lossy_stream() {
    let (harness, recorder) =
        (TestHarness::with_config("", make_memory_config()), MessageRecorder::default());
    let sender = harness.open_sender_with(harness.create_publisher(SUBJECT).allow_message_loss());
    assert!(send_and_wait(&sender, "out", &make_envelope("1", "1")).is_delivered());
    let receiver = harness.store_builder("receiver").inbox(recorder.create_inbox()).open().unwrap();
    let consumer = Consumer::new(&harness.jetstream, STREAM, "reader", INBOX).unwrap();
    harness.spawn_consumer(consumer.allow_message_loss(), &receiver);
    recorder.assert_numbers([1]);
}

#[test]
#[ignore = "starts a nats-server, which must be installed"]
fn partitions_pass_the_opt_in_to_publishers_and_consumers() {
    let (harness, recorder) = (TestHarness::new(), MessageRecorder::default());
    let bank = Partitions::new("bank", 1).unwrap().allow_message_loss();
    harness.create_stream(Config { storage: StorageType::Memory, ..bank.stream_config() });
    let (partition, _runtime_guard) = (bank.partition(0).unwrap(), harness.runtime.enter());
    let builder = harness.store_builder("store").inbox(recorder.create_inbox());
    let engine = partition.join(builder, &harness.jetstream).unwrap().open().unwrap();
    harness.spawn_consumer(partition.consumer(&harness.jetstream, INBOX).unwrap(), &engine);
    assert!(
        send_and_wait(&engine, bank.destination("key"), &make_envelope("1", "1")).is_delivered()
    );
    recorder.assert_numbers([1]);
}

#[test]
#[ignore = "starts a nats-server, which must be installed"]
fn running_publisher_detects_changed_settings() {
    let harness = TestHarness::new();
    let sender = harness.open_sender();
    assert!(send_and_wait(&sender, "out", &make_envelope("first", "")).is_delivered());
    harness.update_stream(Config { max_messages: 1_000_000, ..Config::default() });
    let mut send_count = 0;
    wait_until("an attempt fails because of the new settings", || {
        if sender.stats().pending() == 0 {
            send_count += 1;
            sender
                .transact(|tx| tx.send("out", make_envelope(&send_count.to_string(), "")))
                .unwrap();
        }
        let id = MessageId::new(send_count.to_string()).unwrap();
        let pending = sender.snapshot().unwrap().find_pending(QueueKind::Outbox, "out", &id);
        let error = pending.unwrap().and_then(|pending| pending.last_error);
        error.is_some_and(|error| error.contains("`discard: old`"))
    });

    harness.update_stream(make_stream_config(RetentionPolicy::Limits));
    wait_until("the outbox is empty", || sender.stats().pending() == 0);
    assert_eq!(harness.get_message_count(), send_count + 1);
}

#[test]
#[ignore = "starts a nats-server, which must be installed"]
fn lossy_stream_behind_a_subject_mapping_does_not_retire_a_send() {
    let harness =
        TestHarness::with_config(r#"mappings: { "alias": "shop.orders" }"#, make_memory_config());
    let sender = harness.open_sender_with(harness.create_publisher("alias"));
    sender.transact(|tx| tx.send("out", make_envelope("1", "1"))).unwrap();
    wait_for_send_error(&sender, "1", "`storage: memory`");

    harness.recreate_stream(Config::default());
    harness.start_receiver().1.assert_numbers([1]);
}

#[test]
#[ignore = "starts a nats-server, which must be installed"]
fn stream_that_never_acknowledges_is_not_published_to() {
    let harness = TestHarness::with_config("", Config { no_ack: true, ..Config::default() });
    let sender = harness.open_sender();
    sender.transact(|tx| tx.send("out", make_envelope("1", "1"))).unwrap();
    wait_for_send_error(&sender, "1", "`no_ack: true`");
    assert_eq!(harness.get_message_count(), 0);
}

#[test]
#[ignore = "starts a nats-server, which must be installed"]
fn missing_permission_is_reported_without_the_credentials() {
    let users = r#"
        no_auth_user: admin
        authorization { users: [
            { user: admin, password: admin }
            { user: app, password: hunter2, permissions: { publish: "shop.*" } }
        ] }"#;
    let mut harness = TestHarness::with_single_server(users, Config::default());
    harness.jetstream = harness.runtime.block_on(async {
        let options = ConnectOptions::with_user_and_password("app".into(), "hunter2".into());
        async_nats::jetstream::new(options.connect(&harness.broker.url).await.unwrap())
    });
    harness.jetstream.set_timeout(Duration::from_millis(200));
    let sender = harness.open_sender();
    sender.transact(|tx| tx.send("out", make_envelope("1", "1"))).unwrap();
    let error = wait_for_send_error(&sender, "1", "STREAM.NAMES");
    let consumer = Consumer::new(&harness.jetstream, STREAM, "reader", INBOX).unwrap();
    let output = format!("{error} {:?} {consumer:?}", harness.create_publisher(SUBJECT));
    assert!(!output.contains("hunter2"), "{output}");
}
