//! Futures: each is woken when it can make progress, and can be dropped at any await point.

use std::assert_matches;

use onceward::{Answer, Error, Inbox, Result};

use crate::fixture::*;

/// Opens an engine that is at `max_unsynced_bytes`, so the next commit waits for a sync.
fn open_at_unsynced_limit() -> Result<TestHarness> {
    let harness =
        TestHarness::new(|builder| builder.max_unsynced_bytes(1).inbox(Inbox::new(INBOX).pull()));
    drop(harness.submit(|tx| increment_counter(tx, "filler"))?);
    Ok(harness)
}

#[test]
fn a_ticket_is_woken_when_its_commit_is_durable() -> Result<()> {
    let harness = TestHarness::without_queues();
    let future =
        ManualFuture::expect_pending(harness.submit(|tx| increment_counter(tx, "a").map(|()| 7))?);
    harness.run_until_idle();
    assert_eq!((future.expect_ready()?, harness.get_counter("a")), (7, 1));
    Ok(())
}

#[test]
fn a_transaction_awaits_capacity_and_then_its_sync() -> Result<()> {
    let harness = open_at_unsynced_limit()?;
    let mut future =
        ManualFuture::expect_pending(harness.transact_async(|tx| increment_counter(tx, "a")));
    harness.run_until_idle();
    assert!(future.poll_after_wake().is_pending());
    harness.run_until_idle();
    future.expect_ready()?;
    assert_eq!(harness.get_counter("a"), 1);
    Ok(())
}

#[test]
fn a_transaction_cancelled_while_awaiting_capacity_never_commits() -> Result<()> {
    let harness = open_at_unsynced_limit()?;
    drop(ManualFuture::expect_pending(harness.transact_async(|tx| increment_counter(tx, "a"))));
    drop(ManualFuture::expect_pending(harness.submit_async(|tx| increment_counter(tx, "a"))));
    drop(ManualFuture::expect_pending(
        harness.deliver_async(INBOX, make_envelope("a").sent_at(harness.now())),
    ));
    harness.run_until_idle();
    assert_eq!(
        (harness.get_counter("a"), harness.deliver_now(make_envelope("a"))),
        (0, Answer::Accepted)
    );
    Ok(())
}

#[test]
fn a_transaction_cancelled_while_awaiting_its_sync_commits_atomically() {
    let harness = TestHarness::with_pull_inbox();
    drop(ManualFuture::expect_pending(
        harness.deliver_async(INBOX, make_envelope("a").sent_at(harness.now())),
    ));
    let lease = harness.lease_next();
    drop(ManualFuture::expect_pending(
        harness.transact_async(|tx| increment_counter(tx, "a").and(tx.complete(&lease))),
    ));
    drop(lease);
    harness.run_until_idle();
    assert_eq!(
        (harness.get_counter("a"), harness.deliver_now(make_envelope("a"))),
        (1, Answer::Duplicate)
    );
    harness.assert_empty();
}

#[test]
fn a_settlement_cancelled_while_awaiting_capacity_leaves_the_message_to_be_retried() -> Result<()> {
    let harness = open_at_unsynced_limit()?;
    harness.accept_all([make_envelope("a")]);
    let lease = harness.lease_next();
    drop(harness.submit(|tx| increment_counter(tx, "filler"))?);
    drop(ManualFuture::expect_pending(async {
        harness.transact_async(move |tx| tx.complete(&lease)).await
    }));
    harness.advance(2 * SECOND);
    assert_eq!(harness.lease_next().attempt(), 2);
    Ok(())
}

#[test]
fn a_receive_cancelled_after_its_wakeup_wakes_the_next_receiver() -> Result<()> {
    let harness = TestHarness::with_pull_inbox();
    let puller = harness.puller(INBOX)?;
    let [first, second] = [(); 2].map(|()| ManualFuture::expect_pending(puller.receive_async()));
    harness.accept_all([make_envelope("a")]);
    drop(first);
    assert_eq!(second.expect_ready()?.id(), &parse_id("a"));
    Ok(())
}

#[test]
fn a_receive_cancelled_while_its_messages_sync_counts_no_attempt() -> Result<()> {
    let harness = TestHarness::with_pull_inbox();
    let puller = harness.puller(INBOX)?;
    drop(
        harness.submit(|tx| {
            tx.send(INBOX, make_envelope("a")).and(tx.send(INBOX, make_envelope("b")))
        })?,
    );
    let cancelled = ManualFuture::expect_pending(puller.receive_batch_async(9));
    let next = ManualFuture::expect_pending(puller.receive_batch_async(9));
    drop(cancelled);
    harness.run_until_idle();
    assert_eq!(
        next.expect_ready()?.iter().map(|lease| lease.attempt()).collect::<Vec<_>>(),
        [1, 1]
    );
    Ok(())
}

#[test]
fn a_lease_that_expires_before_its_receive_returns_counts_no_attempt() -> Result<()> {
    let harness = TestHarness::with_pull_inbox();
    let puller = harness.puller(INBOX)?;
    drop(harness.submit(|tx| tx.send(INBOX, make_envelope("a")))?);
    let unpolled = ManualFuture::expect_pending(puller.receive_async());
    harness.advance(HOUR);
    drop(unpolled);
    assert_eq!(harness.lease_next().attempt(), 1);
    Ok(())
}

#[test]
fn a_receive_that_is_polled_late_returns_no_expired_lease() -> Result<()> {
    let harness = TestHarness::with_pull_inbox();
    let puller = harness.puller(INBOX)?;
    drop(harness.submit(|tx| tx.send(INBOX, make_envelope("a")))?);
    let unpolled = ManualFuture::expect_pending(puller.receive_async());
    harness.advance(HOUR);
    unpolled.expect_ready()?.renew()
}

#[test]
fn a_message_that_is_cancelled_before_its_receive_returns_has_its_cancellation_fired() -> Result<()>
{
    let harness = TestHarness::with_pull_inbox();
    let puller = harness.puller(INBOX)?;
    drop(harness.submit(|tx| tx.send(INBOX, make_envelope("a")))?);
    let unpolled = ManualFuture::expect_pending(puller.receive_async());
    assert!(harness.transact(|tx| tx.cancel(INBOX, &parse_id("a")))?);
    harness.run_until_idle();
    assert!(unpolled.expect_ready()?.cancellation().is_cancelled());
    Ok(())
}

#[test]
fn a_receive_is_woken_by_a_timer_and_by_closing() -> Result<()> {
    let harness = TestHarness::with_pull_inbox();
    let puller = harness.puller(INBOX)?;
    harness.accept_all([make_envelope("a").with_deliver_at(harness.now() + HOUR)]);
    let future = ManualFuture::expect_pending(puller.receive_async());
    harness.advance(HOUR);
    let lease = future.expect_ready()?;

    let cancelled = ManualFuture::expect_pending(lease.cancellation().cancelled());
    let future = ManualFuture::expect_pending(puller.receive_async());
    harness.close()?;
    cancelled.expect_ready();
    assert_matches!(future.expect_ready(), Err(Error::Closed));
    Ok(())
}

#[test]
fn cancelling_one_watch_affects_neither_the_send_nor_another_watch() -> Result<()> {
    let harness =
        TestHarness::new(|builder| builder.destination(DESTINATION, MockTransport::accepting()));
    let watch = || {
        harness
            .transact(|tx| tx.send_and_watch(DESTINATION, make_envelope("a")))
            .map(ManualFuture::expect_pending)
    };
    let (cancelled, kept) = (watch()?, watch()?);
    drop(cancelled);
    harness.run_until_idle();
    assert!(kept.expect_ready()?.is_delivered());
    Ok(())
}
