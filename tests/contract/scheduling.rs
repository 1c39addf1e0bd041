//! Messages with a `deliver_at` or an `expires_at` time.

use std::assert_matches;

use onceward::testing::Sim;
use onceward::{Answer, DeadReason, Error, Filter, Inbox, Replay, Result, Status};

use crate::fixture::*;

/// Opens an engine with a message that is due in two hours.
fn open_with_timer() -> (TestHarness, SharedLog<String>) {
    let handled = SharedLog::default();
    let harness = TestHarness::with_inbox(move || make_logging_inbox(INBOX, handled));
    harness.accept_all([make_envelope("a").with_deliver_at(harness.now() + 2 * HOUR)]);
    harness.run_until_idle();
    (harness, handled)
}

/// Asserts that message `a` is handled exactly once, after `delay` and not before.
#[track_caller]
fn assert_due_in(harness: &TestHarness, handled: SharedLog<String>, delay: std::time::Duration) {
    harness.advance(delay - MICROSECOND);
    assert_eq!(handled.count(), 0, "handled before {delay:?} elapsed");
    harness.advance(MILLISECOND);
    assert_eq!(handled.take(), ["a"]);
    harness.advance(DAY);
    assert_eq!(handled.count(), 0, "handled more than once");
}

#[test]
fn a_scheduled_message_is_accepted_immediately_and_handled_on_time_across_a_crash() {
    let (mut harness, handled) = open_with_timer();
    assert_eq!(harness.get_inbox_entry("a").status, Status::Scheduled);
    harness.advance(HOUR);
    harness.crash();
    assert_due_in(&harness, handled, HOUR);
}

#[test]
fn a_message_can_be_rescheduled_earlier_or_later() -> Result<()> {
    for delay in [MINUTE, 5 * HOUR] {
        let (harness, handled) = open_with_timer();
        assert!(harness.transact(|tx| tx.reschedule(INBOX, &parse_id("a"), tx.now() + delay))?);
        assert_due_in(&harness, handled, delay);
        assert!(!harness.transact(|tx| tx.reschedule(INBOX, &parse_id("a"), tx.now()))?);
    }
    Ok(())
}

#[test]
fn timers_follow_forward_and_backward_clock_jumps() {
    let (harness, handled) = open_with_timer();
    harness.sim.clock().set(harness.now() - HOUR);
    assert_due_in(&harness, handled, 3 * HOUR);

    let (harness, handled) = open_with_timer();
    harness.sim.clock().set(harness.now() + HOUR);
    assert_due_in(&harness, handled, HOUR);
}

#[test]
fn the_timer_thread_wakes_after_a_clock_jump() {
    let handled = SharedLog::default();
    let harness =
        TestHarness::threaded(move |builder| builder.inbox(make_logging_inbox(INBOX, handled)));
    harness.accept_all([make_envelope("a").with_deliver_at(harness.now() + HOUR)]);
    harness.run_until_idle();
    harness.sim.clock().set(harness.now() + HOUR);
    handled.wait_for_count(1);
}

#[test]
fn a_cancelled_message_is_never_handled_and_its_id_stays_a_duplicate() -> Result<()> {
    let (harness, handled) = open_with_timer();
    let cancel = |tx: &mut onceward::Transaction| tx.cancel(INBOX, &parse_id("a"));
    assert!(harness.transact(|tx| cancel(tx).and(Err::<(), _>(Error::Busy))).is_err());
    assert_eq!([harness.transact(cancel)?, harness.transact(cancel)?], [true, false]);
    assert_eq!(harness.deliver_now(make_envelope("a")), Answer::Duplicate);
    harness.advance(DAY);
    assert_eq!(handled.count(), 0);
    harness.assert_empty();
    Ok(())
}

#[test]
fn the_timer_of_a_cancelled_message_does_nothing_to_a_later_one_with_its_id() -> Result<()> {
    let handled = SharedLog::default();
    let harness = TestHarness::with_inbox(move || make_logging_inbox(INBOX, handled));
    let start = harness.now();
    harness.accept_all([make_envelope("a")
        .with_deliver_at(start + 10 * DAY)
        .with_expires_at(start + 11 * DAY)]);
    harness.run_until_idle();
    harness.transact(|tx| tx.cancel(INBOX, &parse_id("a")))?;
    harness.advance(8 * DAY);
    harness.accept_all([make_envelope("a").with_deliver_at(start + 12 * DAY)]);
    assert_due_in(&harness, handled, 4 * DAY);
    Ok(())
}

#[test]
fn a_message_pending_at_its_expiry_is_dead_lettered_in_every_status() -> Result<()> {
    let harness = TestHarness::new(|builder| {
        builder.inbox(Inbox::new(INBOX).pull()).destination(DESTINATION, MockTransport::failing())
    });
    let set_expiry =
        |envelope: onceward::Envelope| envelope.with_expires_at(harness.now() + 30 * SECOND);
    let scheduled = make_envelope("scheduled").with_deliver_at(harness.now() + HOUR);
    let envelopes = [
        make_envelope("b"),
        make_keyed_envelope("head", "k"),
        make_keyed_envelope("behind", "k"),
        scheduled,
    ]
    .map(set_expiry);
    harness.accept_all(envelopes.clone());
    harness.commit_sends(envelopes);
    let (deferred, leased) = (harness.lease_next(), harness.lease_next());
    harness.transact(|tx| tx.defer(&deferred))?;
    harness.pause(INBOX)?;

    harness.advance(30 * SECOND - MICROSECOND);
    assert_eq!(harness.stats().dead, 0);
    harness.advance(MILLISECOND);
    let reasons: Vec<_> = harness
        .list_dead_letters(Filter::all())
        .into_iter()
        .map(|dead_letter| dead_letter.reason)
        .collect();
    assert_eq!(reasons, vec![DeadReason::PastExpiry; 8]);
    assert_matches!(harness.transact(|tx| tx.complete(&leased)), Err(Error::LeaseEnded));
    Ok(())
}

#[test]
fn a_message_that_arrives_expired_is_never_handled() {
    let harness = TestHarness::with_inbox(|| Inbox::new(INBOX).on_any(increment_id_counter));
    harness.accept_all([make_envelope("a").with_expires_at(harness.now())]);
    harness.run_until_idle();
    harness.expect_one_dead_letter("a", DeadReason::PastExpiry);
    assert_eq!(harness.get_counter("a"), 0);
}

#[test]
fn a_scheduled_send_is_attempted_immediately_if_the_receiver_supports_scheduling() -> Result<()> {
    let (sim, handled) = (Sim::new(1), SharedLog::default());
    let receiver = sim.builder("receiver").inbox(make_logging_inbox(INBOX, handled)).open()?;
    let link = sim.link(INBOX).connect(&receiver).clone();
    let harness =
        TestHarness::with_sim(&sim, move |builder| builder.destination(DESTINATION, link.clone()));
    harness.commit_sends([make_envelope("a").with_deliver_at(harness.now() + HOUR)]);
    harness.run_until_idle();
    assert_eq!((harness.stats().pending(), receiver.stats().pending()), (0, 1));
    assert_due_in(&harness, handled, HOUR);
    Ok(())
}

#[test]
fn a_scheduled_send_to_another_receiver_waits_and_uses_its_due_time_as_sent_at() {
    let transport = MockTransport::accepting();
    let harness = TestHarness::new(move |builder| builder.destination(DESTINATION, transport));
    let due = harness.now() + 30 * DAY;
    harness.commit_sends(
        [make_envelope("a"), make_keyed_envelope("b", "k")]
            .map(|envelope| envelope.with_deliver_at(due)),
    );
    harness.advance(30 * DAY - MICROSECOND);
    assert_eq!(transport.attempted.count(), 0);
    harness.advance(MICROSECOND);
    assert_eq!(
        transport.attempted.take().iter().map(|message| message.sent_at).collect::<Vec<_>>(),
        [due; 2]
    );
    harness.assert_empty();
}

#[test]
fn scheduled_sends_that_became_due_during_downtime_get_their_full_retry_timeout() -> Result<()> {
    let transport = MockTransport::accepting();
    let mut harness = TestHarness::new(move |builder| builder.destination(DESTINATION, transport));
    let due = harness.now() + HOUR;
    harness.commit_sends(
        [make_keyed_envelope("a", "k"), make_keyed_envelope("b", "k"), make_envelope("c")]
            .map(|envelope| envelope.with_deliver_at(due)),
    );
    harness.close()?;
    harness.advance(10 * DAY);
    harness.restart();
    harness.run_until_idle();
    assert_eq!(transport.take_ids(), ["a", "c", "b"]);
    harness.assert_empty();
    Ok(())
}

#[test]
fn a_replayed_send_that_is_scheduled_again_after_a_backward_clock_jump_keeps_its_sent_at()
-> Result<()> {
    let transport = MockTransport::with_report(Answer::Expired);
    let harness = TestHarness::new(move |builder| builder.destination(DESTINATION, transport));
    harness.commit_sends([make_envelope("a").with_deliver_at(harness.now() + MINUTE)]);
    harness.advance(2 * MINUTE);
    harness.sim.clock().set(harness.now() - HOUR);
    assert_eq!(harness.replay_all(Filter::all(), Replay::AsSent)?, 1);
    harness.sim.skip(2 * HOUR);
    harness.run_until_idle();
    let [first, second] = transport.attempted.take().try_into().unwrap();
    assert_eq!(first.sent_at, second.sent_at);
    Ok(())
}
