//! Sends to an inbox of the same engine.

use std::assert_matches;

use onceward::{Envelope, Error, Inbox, Outcome, Reject, Result, SinkAnswer};

use crate::fixture::*;

fn open_with_capacity_one() -> TestHarness {
    TestHarness::new(|builder| {
        let inbox = Inbox::new(INBOX).pull().capacity(1);
        builder.inbox(inbox).source(|send, _| Ok(Some(send.envelope.clone())))
    })
}

#[test]
fn a_local_send_is_accepted_in_the_senders_own_commit() -> Result<()> {
    let harness = TestHarness::with_pull_inbox();
    let watch = harness.transact(|tx| tx.send_and_watch(INBOX, make_envelope("a")))?;
    assert_eq!((harness.stats().inbox_pending, harness.stats().outbox_pending), (1, 0));
    assert!(watch.wait()?.is_delivered());
    harness.commit_sends_to(INBOX, [make_envelope("a")]);
    assert_eq!(harness.drain_inbox(), ["a"]);
    Ok(())
}

#[test]
fn a_local_send_gets_a_sent_at_above_the_floor_after_a_backward_clock_jump() {
    let harness = TestHarness::with_pull_inbox();
    let floor = harness.now();
    harness.accept_all([make_envelope("old")]);
    harness.drain_inbox();
    harness.advance(8 * DAY);
    harness.sim.clock().set(floor - 365 * DAY);
    harness.commit_sends_to(INBOX, [make_envelope("a")]);
    assert!(harness.get_inbox_entry("a").message.sent_at > floor);
}

#[test]
fn sends_to_a_full_inbox_wait_in_the_outbox_and_keep_their_order() {
    let harness = open_with_capacity_one();
    harness.commit_sends_to(INBOX, [make_keyed_envelope("a", "k"), make_keyed_envelope("b", "k")]);
    harness.advance(HOUR);
    assert_eq!(harness.stats().outbox_pending, 1);
    let first = harness.lease_next();
    harness
        .transact(|tx| tx.complete(&first).and(tx.send(INBOX, make_keyed_envelope("c", "k"))))
        .unwrap();
    assert_eq!(harness.drain_inbox(), ["b", "c"]);
}

#[test]
fn a_cancelled_waiting_send_does_not_block_a_later_send() -> Result<()> {
    let harness = open_with_capacity_one();
    harness.commit_sends_to(INBOX, [make_envelope("a"), make_envelope("cancelled")]);
    harness.run_until_idle();
    assert!(harness.transact(|tx| tx.cancel(INBOX, &parse_id("cancelled")))?);
    assert_eq!(harness.drain_inbox(), ["a"]);
    harness.transact(|tx| tx.send_from_source(INBOX, make_envelope("b")))?;
    assert_eq!(harness.drain_inbox(), ["b"]);
    Ok(())
}

#[test]
fn two_full_inboxes_that_send_to_each_other_both_drain() {
    let make_relay_inbox = |name, other: &'static str| {
        Inbox::new(name).capacity(2).on_any(move |message, context| {
            increment_counter(context, "handled")?;
            if message.id().key().segments().count() < 4 {
                for branch in ["l", "r"] {
                    context.send(other, Envelope::new(message.id().child(branch)?, ""))?;
                }
            }
            Ok(())
        })
    };
    let harness = TestHarness::new(move |builder| {
        builder.inbox(make_relay_inbox("ping", "pong")).inbox(make_relay_inbox("pong", "ping"))
    });
    harness.commit_sends_to("ping", ["a", "b"].map(make_envelope));
    harness.commit_sends_to("pong", ["c", "d"].map(make_envelope));
    harness.run_until_idle();
    assert_eq!(harness.get_counter("handled"), 4 * (1 + 2 + 4 + 8));
    harness.assert_empty();
}

#[test]
fn a_send_to_a_stopped_inbox_waits_until_it_is_added_again() -> Result<()> {
    let harness = TestHarness::with_pull_inbox();
    harness.stop_inbox(INBOX, SECOND)?;
    harness.commit_sends_to(INBOX, [make_envelope("a")]);
    harness.advance(HOUR);
    harness.add_inbox(Inbox::new(INBOX).pull())?;
    assert_eq!(harness.drain_inbox(), ["a"]);
    Ok(())
}

#[test]
fn a_sinks_backpressure_or_error_fails_the_send_and_its_rejection_retires_it() -> Result<()> {
    let harness = TestHarness::with_inbox(|| {
        Inbox::new(INBOX).sink_match(
            |_| true,
            |message, _| match message.id().as_str() {
                "busy" => Ok(SinkAnswer::Backpressured),
                "bad" => Ok(SinkAnswer::DeadLettered(Reject::new("bad"))),
                _ => Err("broken".into()),
            },
        )
    });
    let send = |name| harness.transact(|tx| tx.send_and_watch(INBOX, make_envelope(name)));
    assert_matches!(send("busy"), Err(Error::Backpressured(_)));
    assert_matches!(send("other"), Err(Error::Callback { .. }));
    harness.assert_empty();
    assert_matches!(
        send("bad")?.wait()?,
        Outcome::Rejected { reject, .. } if reject.reason() == "bad"
    );
    Ok(())
}

#[test]
fn a_paused_inbox_accepts_waiting_sends_when_it_has_capacity() -> Result<()> {
    let harness = open_with_capacity_one();
    harness.commit_sends_to(INBOX, ["a", "b"].map(make_envelope));
    harness.pause(INBOX)?;
    harness.transact(|tx| tx.cancel(INBOX, &parse_id("a")))?;
    harness.advance(30 * DAY);
    harness.resume(INBOX)?;
    assert_eq!(harness.drain_inbox(), ["b"]);
    Ok(())
}
