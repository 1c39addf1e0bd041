//! Most of these tests start a real `nats-server`, and run only with `--include-ignored`.
//!
//! With `NATS_TEST_CLUSTER` set, each starts a three-server cluster instead. That mode and the
//! `replication` tests need nats-server 2.10 or later.

#[path = "../../examples/partitions/broker.rs"]
mod broker;
#[path = "../../examples/partitions/cluster.rs"]
mod cluster;
#[path = "../../examples/partitions/protocol.rs"]
mod protocol;

mod consumer;
mod dead_letters;
mod harness;
mod partitions;
mod process_kills;
mod publisher;
mod replication;
mod resume;
mod stream_settings;
