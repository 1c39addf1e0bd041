use std::assert_matches;

use futures_util::StreamExt;
use onceward_nats::{Error, Partition, Partitions};

use crate::harness::{INBOX, TestHarness};

fn make_partition(index: u32, count: u32) -> Partition {
    Partitions::new("bank", count).unwrap().partition(index).unwrap()
}

#[test]
fn partition_index_matches_the_fnv1a_test_vectors() {
    // The published test vectors of 32-bit FNV-1a.
    for (key, hash) in [("", 0x811c_9dc5_u32), ("a", 0xe40c_292c), ("foobar", 0xbf9c_f968)] {
        for count in [1, 2, 3, 16, 9_973] {
            let partitions = Partitions::new("bank", count).unwrap();
            assert_eq!(partitions.index_of(key), hash % count);
            assert_eq!(partitions.destination(key), format!("bank.{count}.{}", hash % count));
        }
    }
}

#[test]
fn invalid_count_index_or_name_is_rejected() {
    for count in [0, 10_001] {
        assert_matches!(Partitions::new("bank", count), Err(Error::InvalidPartitions(_)));
    }
    let bank = Partitions::new("bank", 3).unwrap();
    assert_matches!(bank.partition(3), Err(Error::InvalidPartitions(_)));
    assert_matches!(Partitions::new("bank.*", 3), Err(Error::InvalidName { .. }));
}

#[test]
#[ignore = "starts a nats-server, which must be installed"]
fn broker_subject_mapping_computes_the_same_partition() {
    let mapping = r#"mappings: { "by-key.*": "bank.7.{{partition(7,1)}}" }"#;
    let (harness, bank) = (
        TestHarness::with_config(mapping, Default::default()),
        Partitions::new("bank", 7).unwrap(),
    );
    let client = harness.jetstream.client();
    harness.runtime.block_on(async {
        let mut routed = client.subscribe("bank.>").await.unwrap();
        for key in (0..100).map(|number| format!("zoë-{number}")) {
            client.publish(format!("by-key.{key}"), "".into()).await.unwrap();
            assert_eq!(routed.next().await.unwrap().subject.as_str(), bank.destination(&key));
        }
    });
}

#[test]
#[ignore = "starts a nats-server, which must be installed"]
fn joining_with_another_index_or_count_fails() {
    let harness = TestHarness::new();
    let _runtime_guard = harness.runtime.enter();
    let join = |index, count| {
        make_partition(index, count)
            .join(harness.store_builder("store"), &harness.jetstream)
            .unwrap()
            .open()
    };
    join(1, 3).unwrap().close().unwrap();
    for (index, count) in [(2, 3), (1, 4)] {
        let expected = format!(
            "invalid options: the store is partition 1 of 3 in \"bank\", \
             and cannot join as {index} of {count}"
        );
        assert_eq!(join(index, count).unwrap_err().to_string(), expected);
    }
    let engine = join(1, 3).unwrap();
    let queues = engine.queues().unwrap().into_iter().map(|queue| queue.name);
    assert_eq!(Vec::from_iter(queues), ["bank.3.0", "bank.3.1", "bank.3.2"]);

    let consumer = make_partition(1, 3).consumer(&harness.jetstream, INBOX).unwrap();
    assert_matches!(consumer.filter("bank.3.*"), Err(Error::InvalidPartitions(_)));

    let consumer_task = harness
        .spawn_consumer(make_partition(0, 3).consumer(&harness.jetstream, INBOX).unwrap(), &engine);
    let result = harness.join_consumer(consumer_task);
    assert_matches!(result, Err(Error::Engine(onceward::Error::InvalidOptions(_))));
}

#[test]
#[ignore = "starts a nats-server, which must be installed"]
fn consumer_rejects_a_stream_created_for_another_count() {
    let harness = TestHarness::new();
    let config = Partitions::new("bank", 3).unwrap().stream_config();
    harness.create_stream(config);
    let engine = harness.store_builder("store").open().unwrap();
    let consumer_task = harness
        .spawn_consumer(make_partition(0, 4).consumer(&harness.jetstream, INBOX).unwrap(), &engine);
    assert_matches!(harness.join_consumer(consumer_task), Err(Error::UnsuitableStream { .. }));
}
