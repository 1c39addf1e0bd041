//! Send attempts, and the effect of each answer.

use std::assert_matches;

use onceward::testing::{LinkFaults, LossyLink, Sim};
use onceward::{
    Action, Answer, Backoff, DeadReason, Engine, Envelope, Error, Filter, Inbox, Outcome, Reject,
    Report, Result, Status, Timestamp,
};

use crate::fixture::*;

fn open_sender(transport: MockTransport) -> TestHarness {
    TestHarness::new(move |builder| {
        builder.destination_with(transport.make_destination().breaker(None))
    })
}

/// Opens a sender and a receiver. The receiver has handled one send, and its answer was lost.
fn open_after_lost_reply(
    receiver_window: std::time::Duration,
) -> Result<(TestHarness, Engine, LossyLink)> {
    let sim = Sim::new(1);
    let inbox = Inbox::new(INBOX).on_any(increment_id_counter);
    let receiver = sim.builder("receiver").window(receiver_window).inbox(inbox).open()?;
    let link = sim.link(INBOX);
    link.connect(&receiver).set_faults(LinkFaults { lose_reply: 1.0, ..LinkFaults::default() });
    let transport = link.clone();
    let harness = TestHarness::with_sim(&sim, move |builder| {
        builder.destination(DESTINATION, transport.clone())
    });
    harness.commit_sends([make_envelope("a")]);
    harness.run_until_idle();
    assert_eq!(
        (harness.get_outbox_entry("a").attempts, receiver.snapshot()?.get(COUNTERS, "a")?),
        (1, Some(1))
    );
    link.set_faults(LinkFaults::default());
    Ok((harness, receiver, link))
}

#[test]
fn a_send_is_attempted_only_once_it_is_durable() -> Result<()> {
    let transport = MockTransport::accepting();
    let mut harness = open_sender(transport);
    harness.fail_next_commit();
    let ticket = harness.submit(|tx| tx.send(DESTINATION, make_envelope("a")))?;
    harness.run_until_idle();
    assert_matches!(ticket.wait(), Err(Error::OutcomeUnknown(_)));
    assert_eq!(transport.attempted.count(), 0);
    harness.restart();
    Ok(())
}

#[test]
fn every_attempt_has_the_same_sent_at_across_backpressure_and_recovery() {
    let transport = MockTransport::with_report(Answer::Backpressured);
    let mut harness = open_sender(transport);
    let sent_at = harness.now();
    harness.commit_sends([make_envelope("a")]);
    harness.advance(4 * SECOND);
    harness.crash();
    transport.set_report(Answer::Accepted);
    harness.advance(MINUTE);
    assert_eq!(
        transport.attempted.take().iter().map(|message| message.sent_at).collect::<Vec<_>>(),
        [sent_at; 4]
    );
}

#[test]
fn resending_a_pending_id_is_a_no_op_for_equal_content_and_otherwise_fails() {
    let transport = MockTransport::accepting();
    let harness = open_sender(transport);
    harness.commit_sends([make_envelope("a"), make_envelope("a")]);
    harness.commit_sends([make_envelope("a").with_header("ignored", "yes")]);
    for other in [
        Envelope::new(parse_id("a"), "other"),
        make_envelope("a").with_subject("other"),
        make_envelope("a").with_deliver_at(harness.now()),
    ] {
        assert_matches!(
            harness.transact(|tx| tx.send(DESTINATION, &other)),
            Err(Error::IdInUse { .. })
        );
    }
    harness.run_until_idle();
    let [sent] = transport.attempted.take().try_into().unwrap();
    assert_eq!(sent.envelope, make_envelope("a"));
}

#[test]
fn each_final_answer_retires_a_send_with_its_outcome() -> Result<()> {
    let (reject, reply) = (Reject::new("no such sku").with_code(404), onceward::Bytes::from("r-1"));
    for (answer, outcome, reason) in [
        (Answer::Accepted, Outcome::Delivered { reply: reply.clone() }, None),
        (Answer::Duplicate, Outcome::Delivered { reply: reply.clone() }, None),
        (
            Answer::DeadLettered(reject.clone()),
            Outcome::Rejected { reject: reject.clone(), reply: reply.clone() },
            Some(DeadReason::Rejected(reject)),
        ),
        (Answer::Expired, Outcome::DeadLettered(DeadReason::TooOld), Some(DeadReason::TooOld)),
    ] {
        let transport = MockTransport::with_report(Report::from(answer).with_reply(reply.clone()));
        let harness = open_sender(transport);
        assert_eq!(
            harness.transact(|tx| tx.send_and_watch(DESTINATION, make_envelope("a")))?.wait()?,
            outcome
        );
        harness.advance(HOUR);
        assert_eq!((transport.attempted.count(), harness.stats().pending()), (1, 0));
        assert_eq!(
            harness.list_dead_letters(Filter::all()).pop().map(|dead_letter| dead_letter.reason),
            reason
        );
    }
    Ok(())
}

#[test]
fn every_other_answer_is_reported_and_retried() {
    for (report, expected_error) in [
        (Answer::Backpressured.into(), "backpressured"),
        (Answer::HandlerNotFound.into(), "handler_not_found"),
        (Report::failure("connection reset"), "connection reset"),
    ] {
        let (transport, errors) = (MockTransport::with_report(report), SharedLog::default());
        let harness = TestHarness::new(move |builder| {
            builder.destination(DESTINATION, transport).on_error(move |incident| {
                errors.push((incident.queue.to_owned(), incident.action, incident.id.cloned()));
            })
        });
        harness.commit_sends([make_envelope("a")]);
        harness.run_until_idle();
        let pending = harness.get_outbox_entry("a");
        assert_eq!((pending.status, pending.attempts), (Status::Retrying, 1));
        assert!(pending.last_error.unwrap().contains(expected_error));
        assert_eq!(errors.take(), [(DESTINATION.to_owned(), Action::Send, Some(parse_id("a")))]);
        transport.set_report(Answer::Accepted);
        harness.advance(SECOND + MILLISECOND);
        harness.assert_empty();
    }
}

#[test]
fn retries_double_from_one_second_to_sixty_four_with_jitter() {
    let harness = open_sender(MockTransport::failing());
    harness.commit_sends([make_envelope("a")]);
    harness.run_until_idle();
    let mut delays = Vec::new();
    for max_delay in [1, 2, 4, 8, 16, 32, 64, 64, 64].map(|seconds| seconds * SECOND) {
        let delay = harness.get_outbox_entry("a").due_at.since(harness.now());
        assert!(
            (max_delay * 3 / 4 - MILLISECOND..=max_delay).contains(&delay),
            "{delay:?} for {max_delay:?}"
        );
        harness.advance(delay + MILLISECOND);
        delays.push(delay);
    }
    assert_ne!(delays[7], delays[8]);
}

#[test]
fn a_retry_after_hint_delays_the_send_and_the_whole_destination() {
    let transport =
        MockTransport::with_report(Report::from(Answer::Backpressured).with_retry_after(HOUR));
    let harness = open_sender(transport);
    harness.commit_sends([make_envelope("a")]);
    harness.run_until_idle();
    harness.commit_sends(make_ids(500).iter().map(|id| make_envelope(id)));
    harness.advance(HOUR - MILLISECOND);
    assert_eq!(transport.attempted.count(), 1);
    transport.set_report(Answer::Accepted);
    harness.advance(SECOND);
    assert_eq!(transport.attempted.count(), 502);
}

#[test]
fn a_retry_after_hint_neither_shortens_the_backoff_nor_removes_its_jitter() {
    for (hint, minimum) in [(MILLISECOND, 750 * MILLISECOND), (MINUTE, MINUTE)] {
        let report = Report::from(Answer::Backpressured).with_retry_after(hint);
        let harness = open_sender(MockTransport::with_report(report));
        harness.commit_sends(["a", "b"].map(make_envelope));
        harness.run_until_idle();
        let delays = ["a", "b"].map(|id| harness.get_outbox_entry(id).due_at.since(harness.now()));
        assert_ne!(delays[0], delays[1]);
        let expected = minimum..=minimum + 250 * MILLISECOND;
        assert!(delays.iter().all(|delay| expected.contains(delay)), "{delays:?}");
    }
}

#[test]
fn an_attempt_is_retried_after_a_30_second_timeout_and_its_late_answer_is_ignored() {
    for is_second_answered_first in [true, false] {
        let transport = MockTransport::unresponsive();
        let harness = open_sender(transport);
        harness.commit_sends([make_envelope("a")]);
        harness.advance(30 * SECOND - MILLISECOND);
        assert_eq!(harness.get_outbox_entry("a").attempts, 0);
        harness.advance(2 * SECOND);
        let [first, second] = transport.unanswered.take().try_into().unwrap();
        assert_eq!((first.number(), second.number()), (1, 2));

        let mut reports =
            [(first, Answer::DeadLettered(Reject::new("late"))), (second, Answer::Accepted)];
        reports.rotate_left(usize::from(is_second_answered_first));
        for (attempt, answer) in reports {
            attempt.report(answer);
            harness.run_until_idle();
        }
        harness.assert_empty();
    }
}

#[test]
fn an_attempt_that_the_transport_drops_has_failed() {
    let transport = MockTransport::unresponsive();
    let harness = open_sender(transport);
    harness.commit_sends([make_envelope("a")]);
    harness.run_until_idle();
    transport.unanswered.take();
    harness.run_until_idle();
    assert!(harness.get_outbox_entry("a").last_error.unwrap().contains("dropped"));
}

#[test]
fn a_send_is_retried_for_six_days_and_then_dead_lettered() {
    let transport = MockTransport::failing();
    let harness = TestHarness::new(move |builder| builder.destination(DESTINATION, transport));
    harness.commit_sends([make_envelope("a")]);
    harness.advance(6 * DAY - 2 * MINUTE);
    let earlier_count = transport.attempted.count();
    harness.advance(2 * MINUTE - MICROSECOND);
    let total_count = transport.attempted.count();
    assert!(total_count > earlier_count && harness.stats().dead == 0);
    harness.advance(DAY);
    let dead_letter = harness.expect_one_dead_letter("a", DeadReason::RetriesExhausted);
    assert_eq!(
        (dead_letter.attempts as usize, transport.attempted.count()),
        (total_count, total_count)
    );
    assert_eq!(dead_letter.key.died_at(), dead_letter.message.sent_at + 6 * DAY);
}

#[test]
fn the_retry_timeout_runs_while_a_destination_is_paused() -> Result<()> {
    let transport = MockTransport::accepting();
    let harness = open_sender(transport);
    harness.pause(DESTINATION)?;
    harness.commit_sends([
        make_envelope("a"),
        make_keyed_envelope("b", "k"),
        make_keyed_envelope("c", "k"),
    ]);
    harness.advance(DAY);
    harness.commit_sends([make_envelope("newer")]);
    harness.advance(5 * DAY);
    assert_eq!(
        harness.list_dead_letters(Filter::all().error_contains("retries_exhausted")).len(),
        3
    );
    harness.resume(DESTINATION)?;
    harness.run_until_idle();
    assert_eq!(transport.take_ids(), ["newer"]);
    Ok(())
}

#[test]
fn a_receiver_that_is_not_an_inbox_may_be_retried_for_longer_than_the_window() {
    let harness = TestHarness::new(|builder| {
        let daily = MockTransport::failing().make_destination().backoff(Backoff::new(DAY, DAY));
        builder.destination_with(daily.retry_timeout(30 * DAY))
    });
    harness.commit_sends([make_envelope("a")]);
    harness.advance(29 * DAY);
    assert_eq!(harness.stats().dead, 0);
    harness.advance(DAY);
    harness.expect_one_dead_letter("a", DeadReason::RetriesExhausted);
}

#[test]
fn the_retry_timeout_starts_at_the_first_failure_if_that_precedes_sent_at() {
    let harness = TestHarness::new(|builder| {
        builder.destination_with(MockTransport::failing().make_destination().retry_timeout(MINUTE))
    });
    harness.commit_sends([make_envelope("a")]);
    harness.sim.clock().set(harness.now() - 365 * DAY);
    harness.advance(MINUTE + MILLISECOND);
    harness.expect_one_dead_letter("a", DeadReason::RetriesExhausted);
}

#[test]
fn a_clock_correction_after_booting_in_1970_retires_no_send() {
    let (sim, transport) = (Sim::new(1), MockTransport::failing());
    let correct_time = sim.clock().now();
    sim.clock().set(Timestamp::from_micros(0));
    let harness =
        TestHarness::with_sim(&sim, move |builder| builder.destination(DESTINATION, transport));
    harness.commit_sends([
        make_envelope("a"),
        make_keyed_envelope("b", "k"),
        make_keyed_envelope("c", "k"),
    ]);
    harness.advance(MINUTE);
    sim.clock().set(correct_time);
    harness.advance(HOUR);
    assert_eq!(harness.stats().outbox_pending, 3);
    transport.set_report(Answer::Accepted);
    harness.advance(5 * MINUTE);
    harness.assert_empty();
}

#[test]
fn a_retry_after_a_lost_reply_and_a_backward_clock_jump_is_a_duplicate() -> Result<()> {
    let (harness, receiver, _link) = open_after_lost_reply(7 * DAY)?;
    let watch = harness.transact(|tx| tx.watch(DESTINATION, &parse_id("a")))?.unwrap();
    harness.sim.clock().set(harness.now() - DAY);
    harness.advance(DAY + MINUTE);
    assert!(watch.wait()?.is_delivered());
    assert_eq!(receiver.snapshot()?.get(COUNTERS, "a")?, Some(1));
    Ok(())
}

#[test]
fn a_retry_that_arrives_after_its_record_was_removed_is_expired_and_runs_no_handler() -> Result<()>
{
    let (harness, receiver, link) = open_after_lost_reply(HOUR)?;
    link.disconnect();
    harness.advance(2 * HOUR);
    link.connect(&receiver);
    harness.advance(5 * MINUTE);
    harness.expect_one_dead_letter("a", DeadReason::TooOld);
    assert_eq!(receiver.snapshot()?.get(COUNTERS, "a")?, Some(1));
    Ok(())
}

#[test]
fn an_attempt_that_times_out_during_a_disk_stall_never_reaches_the_transport() -> Result<()> {
    let (transport, timeouts) = (MockTransport::unresponsive(), SharedLog::default());
    let harness = TestHarness::threaded(move |builder| {
        builder.destination(DESTINATION, transport).on_error(move |_| timeouts.push(()))
    });
    let stall = harness.sim.disk().stall_syncs("journal");
    let ticket = harness.submit(|tx| tx.send(DESTINATION, make_envelope("a")))?;
    wait_until(|| harness.get_queue_stats(DESTINATION).active == 1);
    assert_matches!(harness.wait_idle(20 * MILLISECOND), Err(Error::TimedOut));
    harness.sim.skip(31 * SECOND);
    wait_until(|| harness.get_queue_stats(DESTINATION).active == 0);
    assert_eq!(timeouts.count(), 0);
    drop(stall);
    ticket.wait()?;
    timeouts.wait_for_count(1);
    harness.sim.skip(2 * SECOND);
    transport.unanswered.wait_for_count(1);
    assert_eq!(transport.unanswered.take()[0].number(), 2);
    Ok(())
}
