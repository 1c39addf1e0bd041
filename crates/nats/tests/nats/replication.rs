//! Behavior that only a cluster has. These tests need nats-server 2.10 or later.

use std::time::Duration;

use async_nats::jetstream::stream::{Config, RetentionPolicy};
use onceward::QueueKind;
use serde_json::{Value, json};

use crate::harness::{
    RETENTION_POLICIES, TestHarness, make_envelope, make_stream_config, parse_number, wait_until,
};

#[test]
#[ignore = "starts a cluster of nats-server 2.10, which must be installed"]
fn sends_that_a_full_replicated_stream_rejected_all_arrive() {
    // The server remembers a rejected id for this long, which exceeds the test's timeout.
    let duplicate_window = Duration::from_hours(1);
    let config = make_stream_config(RetentionPolicy::WorkQueue);
    let harness =
        TestHarness::with_cluster("", Config { max_messages: 10, duplicate_window, ..config });
    let sender = harness.open_sender();
    let sends = Vec::from_iter((0..50).map(|n| make_envelope(&n.to_string(), n.to_string())));
    sender.transact(|tx| sends.iter().try_for_each(|send| tx.send("out", send))).unwrap();
    wait_until("every send is delivered or was retried", || {
        let snapshot = sender.snapshot().unwrap();
        sends.iter().all(|send| {
            let pending = snapshot.find_pending(QueueKind::Outbox, "out", send.id()).unwrap();
            pending.is_none_or(|pending| pending.attempts > 2)
        })
    });
    assert!(sender.stats().pending() >= 40, "{:?}", sender.stats());

    let (_receiver, recorder, _) = harness.start_receiver();
    let mut numbers = Vec::from_iter(recorder.wait_for_messages(50).iter().map(parse_number));
    numbers.sort_unstable();
    assert_eq!(numbers, Vec::from_iter(0..50));
}

/// Sends numbers on four ordering keys, and calls `inject_fault` while each of three batches is in
/// flight.
fn assert_ordered_delivery_during(
    retention: RetentionPolicy,
    inject_fault: impl Fn(&mut TestHarness),
) {
    const BATCH_SIZE: u32 = 200;
    let config =
        Config { duplicate_window: Duration::from_hours(1), ..make_stream_config(retention) };
    let mut harness = TestHarness::with_cluster("", config);
    let (sender, (receiver, recorder, _)) = (harness.open_sender(), harness.start_receiver());
    for first in [0, BATCH_SIZE, 2 * BATCH_SIZE] {
        let sends = (first..first + BATCH_SIZE).map(|n| {
            make_envelope(&n.to_string(), n.to_string()).with_ordering_key((n % 4).to_string())
        });
        sender.transact(|tx| sends.clone().try_for_each(|send| tx.send("out", send))).unwrap();
        recorder.wait_for_messages(first as usize + 1);
        inject_fault(&mut harness);
    }
    let mut numbers = Vec::from_iter(
        recorder.wait_for_messages(3 * BATCH_SIZE as usize).iter().map(parse_number),
    );
    let mut expected = Vec::from_iter(0..3 * BATCH_SIZE);
    // The sort is stable, so it keeps the order within each key.
    numbers.sort_by_key(|n| n % 4);
    expected.sort_by_key(|n| n % 4);
    assert_eq!(numbers, expected);
    assert_eq!((sender.stats().dead, receiver.stats().dead), (0, 0));
}

#[test]
#[ignore = "starts a cluster of nats-server 2.10, which must be installed"]
fn delivery_is_exactly_once_and_ordered_across_leader_elections() {
    for retention in RETENTION_POLICIES {
        assert_ordered_delivery_during(retention, |harness| {
            for subject in ["STREAM.LEADER.STEPDOWN.shop", "CONSUMER.LEADER.STEPDOWN.shop.reader"] {
                harness.retry_request(async |jetstream| {
                    let response: Value = jetstream.request(subject, &json!({})).await?;
                    let is_success = response["success"] == true;
                    is_success.ok_or_else(|| onceward::BoxError::from(response.to_string()))
                });
            }
        });
    }
}

#[test]
#[ignore = "starts a cluster of nats-server 2.10, which must be installed"]
fn delivery_is_exactly_once_and_ordered_when_the_stream_leader_is_killed() {
    assert_ordered_delivery_during(RetentionPolicy::WorkQueue, |harness| {
        let mut leader = None;
        wait_until("the stream has a leader", || {
            leader = harness
                .get_stream()
                .cached_info()
                .cluster
                .clone()
                .and_then(|cluster| cluster.leader);
            leader.is_some()
        });
        let index = leader.unwrap().trim_prefix("server-").parse().unwrap();
        harness.servers_mut().nth(index).unwrap().restart().unwrap();
    });
}
