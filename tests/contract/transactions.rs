//! Transactions, snapshots and tickets, used from one thread.

use std::assert_matches;
use std::panic::{AssertUnwindSafe, catch_unwind};

use onceward::{Answer, BoxError, Codec, Error, Inbox, Key, Prefix, Result, Table, Transaction};

use crate::fixture::*;

fn open_harness() -> TestHarness {
    TestHarness::new(|builder| {
        builder
            .inbox(Inbox::new(INBOX).pull())
            .destination(DESTINATION, MockTransport::unresponsive())
    })
}

fn stage_one_of_each(tx: &mut Transaction) -> Result<()> {
    increment_counter(tx, "state")?;
    assert_eq!(tx.deliver(INBOX, make_envelope("in").sent_at(tx.now()))?, Answer::Accepted);
    tx.send(DESTINATION, make_envelope("out"))
}

#[track_caller]
fn assert_each_is_stored(harness: &TestHarness, expected_count: u64) {
    let stats = harness.stats();
    let stored = [
        harness.get_counter("state"),
        stats.inbox_pending,
        stats.outbox_pending,
        stats.remembered_ids,
    ];
    assert_eq!(stored, [expected_count; 4]);
}

#[test]
fn state_acceptances_and_sends_are_one_durable_commit() -> Result<()> {
    let mut harness = open_harness();
    let commits = harness.stats().commits;
    harness.transact(stage_one_of_each)?;
    assert_eq!(harness.stats().commits, commits + 1);
    harness.crash();
    assert_each_is_stored(&harness, 1);
    Ok(())
}

#[test]
fn a_closure_that_fails_stages_nothing_and_its_error_is_returned() {
    let harness = open_harness();
    let result = harness.transact_with(|tx| -> Result<(), onceward::BoxError> {
        stage_one_of_each(tx)?;
        Err("out of stock".into())
    });
    assert_eq!(result.unwrap_err().to_string(), "out of stock");
    assert_each_is_stored(&harness, 0);
}

#[test]
fn a_closure_that_panics_stages_nothing_and_the_engine_continues() -> Result<()> {
    let harness = open_harness();
    let work = |tx: &mut Transaction| stage_one_of_each(tx).map(|()| panic!("a bug"));
    assert!(catch_unwind(AssertUnwindSafe(|| harness.transact(work))).is_err());
    assert_each_is_stored(&harness, 0);
    harness.transact(stage_one_of_each)?;
    assert_each_is_stored(&harness, 1);
    Ok(())
}

#[test]
fn uncommitted_writes_are_visible_only_to_their_own_transaction() -> Result<()> {
    let harness = open_harness();
    harness.transact(|tx| increment_counter(tx, "old"))?;
    harness.transact(|tx| {
        stage_one_of_each(tx)?;
        tx.remove(COUNTERS, "old")?;
        assert_eq!((tx.get(COUNTERS, "state")?, tx.get(COUNTERS, "old")?), (Some(1), None));
        assert_eq!(tx.deliver(INBOX, make_envelope("in").sent_at(tx.now()))?, Answer::Duplicate);
        assert_eq!((harness.get_counter("state"), harness.get_counter("old")), (0, 1));
        Ok(())
    })
}

#[test]
fn a_change_inside_a_range_that_was_read_runs_the_closure_again() -> Result<()> {
    for (written_key, expected) in [("b", vec![0, 1]), ("x", vec![0])] {
        let (harness, mut row_counts) = (TestHarness::without_queues(), Vec::new());
        harness.transact(|tx| {
            row_counts.push(tx.range(COUNTERS, "a".."c")?.count());
            if row_counts.len() == 1 {
                harness.transact(|other| increment_counter(other, written_key))?;
            }
            increment_counter(tx, "total")
        })?;
        assert_eq!((row_counts, harness.get_counter("total")), (expected, 1));
    }
    Ok(())
}

#[test]
fn a_closure_that_always_conflicts_with_its_nested_transaction_fails_without_hanging() {
    let harness = TestHarness::without_queues();
    let result = harness.transact(|tx| {
        increment_counter(tx, "hot")?;
        harness.transact(|inner| increment_counter(inner, "hot"))
    });
    assert_matches!(result, Err(Error::SelfConflict));
}

#[test]
fn a_snapshot_is_unchanged_by_commits_and_checkpoints() -> Result<()> {
    let harness = TestHarness::without_queues();
    harness.transact(|tx| increment_counter(tx, "a"))?;
    let snapshot = harness.snapshot()?;
    for _ in 0..3 {
        harness.transact(|tx| increment_counter(tx, "a").and(increment_counter(tx, "b")))?;
        harness.checkpoint()?;
    }
    assert_eq!(snapshot.range(COUNTERS, ..)?.collect::<Result<Vec<_>>>()?, [("a".into(), 1)]);
    assert_eq!(harness.get_counter("a"), 4);
    Ok(())
}

#[test]
fn an_unsynced_commit_is_visible_to_transactions_and_not_to_snapshots() -> Result<()> {
    let harness = TestHarness::without_queues();
    let syncs = harness.stats().syncs;
    let write = harness.submit(|tx| increment_counter(tx, "a"))?;
    let rewrite = harness.submit(|tx| increment_counter(tx, "a"))?;
    let read = harness.submit(|tx| tx.get(COUNTERS, "a"))?;
    let abort = harness.submit(|tx| tx.get(COUNTERS, "a").and(Err::<(), _>(Error::TimedOut)))?;
    assert_eq!([write.is_ready(), read.is_ready(), abort.is_ready()], [false; 3]);
    assert_eq!(harness.get_counter("a"), 0);

    assert_eq!(read.wait()?, Some(2));
    assert!(write.is_ready() && rewrite.is_ready());
    assert_eq!((harness.get_counter("a"), harness.stats().syncs), (2, syncs + 1));
    Ok(())
}

#[test]
fn dropping_a_ticket_does_not_cancel_its_commit() -> Result<()> {
    let mut harness = TestHarness::without_queues();
    drop(harness.submit(|tx| increment_counter(tx, "a"))?);
    harness.run_until_idle();
    harness.crash();
    assert_eq!(harness.get_counter("a"), 1);
    Ok(())
}

#[test]
fn at_max_unsynced_bytes_try_submit_returns_busy_and_submit_waits_for_a_sync() -> Result<()> {
    let harness = TestHarness::new(|builder| builder.max_unsynced_bytes(1));
    let first = harness.try_submit(|tx| increment_counter(tx, "first"))?;
    assert_matches!(harness.try_submit(|tx| increment_counter(tx, "busy")), Err(Error::Busy));
    let second = harness.submit(|tx| increment_counter(tx, "second"))?;
    assert!(first.is_ready());
    second.wait()?;
    assert_eq!(["first", "busy", "second"].map(|key| harness.get_counter(key)), [1, 0, 1]);
    Ok(())
}

#[test]
fn a_codec_cannot_modify_the_bytes_of_another_change() -> Result<()> {
    /// Writes a length at the start of the buffer, after it has appended to or replaced the buffer.
    struct Backpatching;
    impl Codec<u32> for Backpatching {
        type Decoded = u32;

        fn encode(&length: &u32, out: &mut Vec<u8>) -> Result<(), BoxError> {
            let bytes = vec![1; 4 + length as usize];
            if length % 2 == 0 {
                out.extend(bytes)
            } else {
                *out = bytes
            }
            out[..4].copy_from_slice(&length.to_be_bytes());
            Ok(())
        }

        fn decode(bytes: &[u8]) -> Result<u32, BoxError> {
            let length = u32::from_be_bytes(bytes[..4].try_into()?);
            assert_eq!(bytes[4..], vec![1; length as usize]);
            Ok(length)
        }
    }
    const LENGTHS: [u32; 5] = [0, 1, 10, 11, 10_001];
    let (mut harness, table) = (open_harness(), Table::<u32, u32, Backpatching>::new("lengths"));
    harness.transact(|tx| {
        stage_one_of_each(tx)?;
        LENGTHS.iter().try_for_each(|length| tx.put(table, length, length))
    })?;
    harness.crash();
    assert_each_is_stored(&harness, 1);
    let rows: Vec<_> = harness.snapshot()?.range(table, ..)?.collect::<Result<_>>()?;
    assert_eq!(rows, LENGTHS.map(|length| (length, length)));
    Ok(())
}

#[test]
fn a_key_that_replaces_its_buffer_fails_without_affecting_other_writes() -> Result<()> {
    struct Replacing(usize);
    impl Key for Replacing {
        type Owned = usize;

        fn encode(&self, out: &mut Vec<u8>) {
            *out = vec![1; self.0];
        }

        fn decode(bytes: &[u8]) -> Option<usize> {
            Some(bytes.len())
        }
    }
    impl Prefix<Self> for Replacing {
        fn encode_prefix(&self, out: &mut Vec<u8>) {
            self.encode(out);
        }
    }
    let (mut harness, table) = (open_harness(), Table::<Replacing, u64>::new("replacing"));
    harness.transact(|tx| {
        stage_one_of_each(tx)?;
        for key in [0, 10, 1000].map(Replacing) {
            let errors = [
                tx.get(table, &key).err(),
                tx.contains(table, &key).err(),
                tx.prefix(table, &key).err(),
                tx.put(table, &key, &1).err(),
                tx.remove(table, &key).err(),
            ];
            assert!(
                errors.into_iter().all(|error| error.unwrap().to_string().contains("must append"))
            );
        }
        Ok(())
    })?;
    harness.crash();
    assert_each_is_stored(&harness, 1);
    assert_eq!(harness.snapshot()?.range(table, ..)?.count(), 0);
    Ok(())
}
