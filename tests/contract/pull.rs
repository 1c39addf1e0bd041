//! Leases that the application's own threads hold.

use std::assert_matches;
use std::thread;
use std::time::Duration;

use onceward::{DeadReason, Error, Inbox, Reject, Result, Status};

use crate::fixture::*;

fn open_with_lease() -> (TestHarness, onceward::Lease) {
    let harness = TestHarness::with_pull_inbox();
    harness.accept_all([make_envelope("a")]);
    let lease = harness.lease_next();
    (harness, lease)
}

#[test]
fn a_batch_leases_what_is_due_and_peeking_leases_nothing() -> Result<()> {
    let harness = TestHarness::with_pull_inbox();
    harness.accept_all([make_envelope("later").with_deliver_at(harness.now() + HOUR)]);
    harness.accept_all(["a", "b", "c"].map(make_envelope));
    let puller = harness.puller(INBOX)?;
    let peeked: Vec<_> =
        puller.peek(9)?.iter().map(|entry| entry.message.id().to_string()).collect();
    assert_eq!(peeked, ["a", "b", "c", "later"]);

    let batches = [(); 3].map(|()| puller.receive_batch(2, Duration::ZERO).unwrap());
    assert_eq!(batches.each_ref().map(Vec::len), [2, 1, 0]);
    harness.transact(|tx| batches.iter().flatten().try_for_each(|lease| tx.complete(lease)))?;
    assert_eq!(harness.stats().pending(), 1);
    Ok(())
}

#[test]
fn only_a_pull_inbox_has_a_puller() {
    let harness = TestHarness::with_inbox(|| Inbox::new(INBOX).on_any(increment_id_counter));
    assert_matches!(harness.puller(INBOX), Err(Error::NotFound { .. }));
}

#[test]
fn a_settlement_commits_with_its_transaction_and_only_once() -> Result<()> {
    let (harness, lease) = open_with_lease();
    let settle =
        |tx: &mut onceward::Transaction| increment_counter(tx, "a").and(tx.complete(&lease));
    assert!(harness.transact(|tx| settle(tx).and(Err::<(), _>(Error::Busy))).is_err());
    harness.transact(settle)?;
    assert_matches!(harness.transact(settle), Err(Error::LeaseEnded));
    assert_eq!(harness.get_counter("a"), 1);
    harness.assert_empty();
    Ok(())
}

#[test]
fn abandoning_or_dropping_a_lease_is_a_failure_with_a_backoff() -> Result<()> {
    let (harness, first) = open_with_lease();
    harness.transact(|tx| tx.abandon(&first, "not now"))?;
    assert!(harness.try_lease_next().is_none());
    harness.advance(SECOND);
    drop(harness.lease_next());
    harness.advance(SECOND);
    assert!(harness.try_lease_next().is_none());
    harness.advance(SECOND);

    let third = harness.lease_next();
    assert_eq!(third.attempt(), 3);
    harness.transact(|tx| tx.reject(&third, Reject::new("never")))?;
    assert_eq!(
        harness.expect_one_dead_letter("a", DeadReason::Rejected(Reject::new("never"))).attempts,
        3
    );
    Ok(())
}

#[test]
fn a_lease_ends_a_minute_after_it_was_last_renewed() -> Result<()> {
    let (harness, lease) = open_with_lease();
    for _ in 0..10 {
        harness.advance(MINUTE - MILLISECOND);
        lease.renew()?;
    }
    assert!(!lease.cancellation().is_cancelled());
    harness.advance(MINUTE);
    assert!(lease.cancellation().is_cancelled());
    assert_matches!(lease.renew(), Err(Error::LeaseEnded));
    assert_eq!(
        (harness.get_inbox_entry("a").status, harness.get_inbox_entry("a").attempts),
        (Status::Retrying, 1)
    );
    Ok(())
}

#[test]
fn a_commit_with_an_expired_lease_fails_even_if_the_closure_ignores_the_error() {
    let (harness, expired) = open_with_lease();
    harness.advance(2 * MINUTE);
    let next = harness.lease_next();
    let result = harness.transact(|tx| {
        let _ = tx.complete(&expired);
        increment_counter(tx, "late")
    });
    assert_matches!(result, Err(Error::LeaseEnded));
    drop(expired);
    harness.run_until_idle();
    harness.transact(|tx| tx.complete(&next)).unwrap();
    assert_eq!(harness.get_counter("late"), 0);
}

#[test]
fn a_deferred_message_is_received_only_by_id() -> Result<()> {
    let (mut harness, lease) = open_with_lease();
    harness.transact(|tx| tx.defer(&lease))?;
    harness.restart();
    harness.advance(DAY);
    assert!(harness.try_lease_next().is_none());

    let puller = harness.puller(INBOX)?;
    let lease = puller.receive_deferred(&parse_id("a"))?.unwrap();
    assert!(puller.receive_deferred(&parse_id("a"))?.is_none());
    assert_eq!(lease.attempt(), 1);
    harness.transact(|tx| tx.complete(&lease))?;
    harness.assert_empty();
    Ok(())
}

#[test]
fn a_message_that_is_deferred_and_recalled_in_one_transaction_is_due_again() -> Result<()> {
    for envelope in [make_envelope("a"), make_keyed_envelope("a", "k")] {
        let harness = TestHarness::with_pull_inbox();
        harness.accept_all([envelope]);
        for _ in 0..3 {
            let lease = harness.lease_next();
            assert!(harness.transact(|tx| tx.defer(&lease).and(tx.recall(INBOX, lease.id())))?);
        }
        assert_eq!(harness.drain_inbox(), ["a"]);
    }
    Ok(())
}

#[test]
fn blocked_receivers_share_the_messages_and_wake_when_the_engine_closes() -> Result<()> {
    let harness = TestHarness::threaded(|builder| builder.inbox(Inbox::new(INBOX).pull()));
    let (puller, received) = (harness.puller(INBOX)?, SharedLog::default());
    assert!(puller.receive_timeout(MILLISECOND)?.is_none());
    let consume = || -> Result<()> {
        loop {
            let lease = puller.receive()?;
            harness.transact(|tx| tx.complete(&lease))?;
            received.push(lease.id().to_string());
        }
    };
    thread::scope(|scope| {
        let workers = [(); 4].map(|()| scope.spawn(consume));
        harness.accept_all(make_ids(200).iter().map(|id| make_envelope(id)));
        received.wait_for_count(200);
        harness.close().unwrap();
        for worker in workers {
            assert_matches!(worker.join().unwrap(), Err(Error::Closed));
        }
    });
    received.with(|ids| ids.sort());
    assert_eq!(received.take(), make_ids(200));
    Ok(())
}
