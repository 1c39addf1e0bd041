//! An inbox's answer to a delivery, in the order in which admission checks the cases.

use std::assert_matches;
use std::cell::Cell;
use std::sync::Barrier;
use std::thread;

use onceward::testing::Fault;
use onceward::{Answer, Envelope, Error, Inbox, Result, SinkAnswer};

use crate::fixture::*;

fn open_with_capacity_one() -> TestHarness {
    TestHarness::with_inbox(|| Inbox::new(INBOX).pull().capacity(1))
}

#[test]
fn an_invalid_envelope_is_an_error_even_if_its_id_is_tracked() {
    let harness = TestHarness::with_pull_inbox();
    harness.accept_all([make_envelope("a")]);
    for name in ["a", "b"] {
        let invalid = make_envelope(name).with_subject("x".repeat(257)).sent_at(harness.now());
        assert_matches!(harness.deliver(INBOX, invalid), Err(Error::TooLarge { .. }));
    }
    assert_eq!(harness.deliver_now(make_envelope("b")), Answer::Accepted);
}

#[test]
fn a_sent_at_beyond_the_window_is_an_error_until_the_clock_advances() -> Result<()> {
    let harness = TestHarness::with_pull_inbox();
    let beyond_window = harness.now() + 7 * DAY + MICROSECOND;
    harness.accept_all([make_envelope("tracked")]);
    for name in ["new", "tracked"] {
        let result = harness.deliver(INBOX, make_envelope(name).sent_at(beyond_window));
        assert_matches!(result, Err(Error::SentInFuture { .. }), "{name}: {result:?}");
    }
    harness.advance(MICROSECOND);
    assert_eq!(
        harness.deliver(INBOX, make_envelope("new").sent_at(beyond_window))?,
        Answer::Accepted
    );
    Ok(())
}

#[test]
fn a_tracked_id_is_a_duplicate_after_a_backward_clock_jump() -> Result<()> {
    let harness = TestHarness::with_pull_inbox();
    let message = make_envelope("a").sent_at(harness.now());
    harness.deliver(INBOX, &message)?;
    harness.sim.clock().set(harness.now() - 30 * DAY);
    assert_eq!(harness.deliver(INBOX, &message)?, Answer::Duplicate);
    Ok(())
}

#[test]
fn the_first_payload_is_kept_and_its_id_is_a_duplicate_before_and_after_handling() {
    let mut harness = open_with_capacity_one();
    harness.accept_all([Envelope::new(parse_id("a"), "first")]);
    assert_eq!(
        harness.deliver_now(Envelope::new(parse_id("a"), "second")),
        Answer::Duplicate,
        "the inbox is full"
    );
    assert_eq!(harness.get_inbox_entry("a").message.payload(), "first");
    assert_eq!(harness.drain_inbox(), ["a"]);
    harness.crash();
    assert_eq!(harness.deliver_now(make_envelope("a")), Answer::Duplicate);
    harness.assert_empty();
}

#[test]
fn deduplication_compares_the_full_id_within_one_inbox() -> Result<()> {
    let harness = TestHarness::new(|builder| {
        builder.inbox(Inbox::new("a").pull()).inbox(Inbox::new("ab").pull())
    });
    let prefix = "x".repeat(1023);
    let (first_long_id, second_long_id) = (format!("{prefix}1"), format!("{prefix}2"));
    for expected in [Answer::Accepted, Answer::Duplicate] {
        for (inbox, name) in
            [("a", "bc"), ("ab", "c"), ("a", "c"), ("a", &first_long_id), ("a", &second_long_id)]
        {
            assert_eq!(
                harness.deliver(inbox, make_envelope(name).sent_at(harness.now()))?,
                expected
            );
            harness.checkpoint()?;
        }
    }
    Ok(())
}

#[test]
fn a_new_id_at_or_below_the_floor_is_expired_before_any_other_check() -> Result<()> {
    let harness = TestHarness::with_inbox(|| {
        Inbox::new(INBOX).sink_match(|_| true, |_, _| Ok(SinkAnswer::Accepted))
    });
    let floor = harness.now();
    harness.accept_all([make_envelope("old")]);
    harness.advance(8 * DAY);
    for inbox in [INBOX, "unknown"] {
        assert_eq!(harness.deliver(inbox, make_envelope("new").sent_at(floor))?, Answer::Expired);
    }
    assert_eq!(
        harness.deliver(INBOX, make_envelope("new").sent_at(floor + MICROSECOND))?,
        Answer::Accepted
    );
    Ok(())
}

#[test]
fn a_sink_answers_even_when_its_inbox_is_full() {
    let harness = TestHarness::with_inbox(|| {
        let inbox = Inbox::new(INBOX).pull().capacity(1);
        inbox.sink_match(|message| message.payload() == "for-sink", |_, _| Ok(SinkAnswer::Accepted))
    });
    harness.accept_all([make_envelope("queued"), make_envelope("for-sink")]);
    assert_eq!(harness.drain_inbox(), ["queued"]);
}

#[test]
fn a_delivery_without_a_consumer_returns_handler_not_found_and_records_no_id() -> Result<()> {
    let harness = TestHarness::new(|builder| {
        let unmatched =
            Inbox::new("unmatched").sink_match(|_| false, |_, _| Ok(SinkAnswer::Accepted));
        builder
            .inbox(Inbox::new(INBOX))
            .inbox(unmatched)
            .destination(DESTINATION, MockTransport::accepting())
    });
    for name in ["unknown", INBOX, "unmatched", DESTINATION] {
        assert_eq!(
            harness.deliver(name, make_envelope("a").sent_at(harness.now()))?,
            Answer::HandlerNotFound
        );
    }
    assert_eq!(harness.stats().remembered_ids, 0);
    harness.add_inbox(Inbox::new(INBOX).pull())?;
    harness.accept_all([make_envelope("a")]);
    Ok(())
}

#[test]
fn a_full_inbox_applies_backpressure_and_counts_scheduled_messages() {
    let harness = open_with_capacity_one();
    harness.accept_all([make_envelope("later").with_deliver_at(harness.now() + HOUR)]);
    assert_eq!(harness.deliver_now(make_envelope("b")), Answer::Backpressured);
    harness.advance(HOUR);
    assert_eq!(harness.drain_inbox(), ["later"]);
    harness.accept_all([make_envelope("b")]);
}

#[test]
fn deliveries_share_a_sync_and_run_no_handler() -> Result<()> {
    let handled = SharedLog::default();
    let harness = TestHarness::with_inbox(move || make_logging_inbox(INBOX, handled));
    let syncs = harness.stats().syncs;
    let submit =
        |name: &String| harness.submit_delivery(INBOX, make_envelope(name).sent_at(harness.now()));
    for ticket in make_ids(20).iter().map(submit).collect::<Result<Vec<_>>>()? {
        assert_eq!(ticket.wait()?, Answer::Accepted);
    }
    assert_eq!((harness.stats().syncs, handled.count()), (syncs + 1, 0));
    harness.run_until_idle();
    assert_eq!(handled.take(), make_ids(20));
    Ok(())
}

#[test]
fn a_request_thread_can_accept_an_id_in_its_own_transaction() -> Result<()> {
    let harness = TestHarness::without_queues();
    let accept = |tx: &mut onceward::Transaction| tx.accept("requests", &parse_id("a"), tx.now());
    assert!(harness.transact(|tx| accept(tx).and(Err::<(), _>(Error::Busy))).is_err());
    assert_eq!(
        [harness.transact(accept)?, harness.transact(accept)?],
        [Answer::Accepted, Answer::Duplicate]
    );
    harness.assert_empty();
    Ok(())
}

#[test]
fn a_duplicate_waits_for_the_sync_of_the_original_and_fails_with_it() {
    let handled = SharedLog::default();
    let mut harness = TestHarness::with_inbox(move || make_logging_inbox(INBOX, handled));
    let message = make_envelope("a").sent_at(harness.now());
    let stall = harness.sim.disk().stall_syncs("journal");
    thread::scope(|scope| {
        let first = scope.spawn(|| harness.deliver(INBOX, &message));
        stall.wait_until_blocked();
        let second = harness.submit_delivery(INBOX, &message).unwrap();
        assert!(!second.is_ready());
        harness.sim.disk().fail(Fault::Sync, "journal", 0);
        drop(stall);
        assert_matches!(first.join().unwrap(), Err(Error::OutcomeUnknown(_)));
        assert_matches!(second.wait(), Err(Error::NotCommitted(_)));
    });
    harness.run_until_idle();
    assert_eq!(handled.count(), 0);
    harness.restart();
}

#[test]
fn an_id_that_many_threads_deliver_takes_effect_once() {
    let transport = MockTransport::accepting();
    let harness = TestHarness::threaded(move |builder| {
        let inbox = Inbox::new(INBOX).max_concurrent_calls(4).on_any(|message, context| {
            increment_id_counter(message, context)?;
            Ok(context.send(DESTINATION, make_envelope("ship"))?)
        });
        builder.inbox(inbox).destination(DESTINATION, transport)
    });
    let (start, answers) = (Barrier::new(32), SharedLog::default());
    thread::scope(|scope| {
        for _ in 0..32 {
            scope.spawn(|| {
                start.wait();
                answers.push(harness.deliver_now(make_envelope("a")));
            });
        }
    });
    harness.run_until_idle();
    answers.push(harness.deliver_now(make_envelope("a")));
    harness.run_until_idle();
    let count = |answer| answers.get().iter().filter(|actual| **actual == answer).count();
    assert_eq!(
        (count(Answer::Accepted), count(Answer::Duplicate), harness.get_counter("a")),
        (1, 32, 1)
    );
    assert_eq!(transport.take_ids(), ["ship"]);
}

#[test]
fn a_duplicate_conflicts_with_completion_only_if_its_dedup_record_has_expired() -> Result<()> {
    for (age, expected) in [(HOUR, vec![true]), (30 * DAY, vec![true, true])] {
        let harness = TestHarness::with_pull_inbox();
        let message = make_envelope("a").sent_at(harness.now());
        harness.deliver(INBOX, &message)?;
        harness.advance(age);
        let lease = Cell::new(Some(harness.lease_next()));
        let mut duplicate_flags = Vec::new();
        harness.transact(|tx| {
            duplicate_flags.push(tx.deliver(INBOX, &message)? == Answer::Duplicate);
            if let Some(lease) = lease.take() {
                harness.transact(|other| other.complete(&lease))?;
            }
            increment_counter(tx, "deliveries")
        })?;
        assert_eq!(duplicate_flags, expected);
    }
    Ok(())
}
