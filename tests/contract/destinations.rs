//! Adding and removing destinations, and sharing attempts between them.

use std::assert_matches;

use onceward::{Answer, DeadReason, Destination, Error, Filter, Inbox, Report, Result};

use crate::fixture::*;

fn make_envelopes(count: usize) -> Vec<onceward::Envelope> {
    make_ids(count).iter().map(|id| make_envelope(id)).collect()
}

#[test]
fn a_destination_is_durable_and_its_sends_wait_for_a_transport() -> Result<()> {
    let (mut harness, transport) = (TestHarness::without_queues(), MockTransport::accepting());
    assert_matches!(
        harness.transact(|tx| tx.send(DESTINATION, make_envelope("a"))),
        Err(Error::NotFound { .. })
    );
    harness.add_destination(transport.make_destination())?;
    harness.crash();
    harness.commit_sends([make_envelope("a")]);
    harness.advance(DAY);
    assert_eq!(harness.get_outbox_entry("a").attempts, 0);
    harness.add_destination(transport.make_destination())?;
    harness.run_until_idle();
    assert_eq!(transport.take_ids(), ["a"]);
    Ok(())
}

#[test]
fn a_destination_cannot_use_the_name_of_an_inbox_with_messages() {
    let harness = TestHarness::with_pull_inbox();
    harness.accept_all([make_envelope("a")]);
    assert_matches!(
        harness.add_destination(Destination::new(INBOX)),
        Err(Error::InvalidOptions(_))
    );
    assert_eq!(harness.drain_inbox(), ["a"]);
}

#[test]
fn attempts_are_limited_by_permits_and_a_slow_attempt_holds_only_one() {
    let transport = MockTransport::unresponsive();
    let harness = TestHarness::new(move |builder| builder.destination(DESTINATION, transport));
    let ids = make_ids(300);
    harness.commit_sends(make_envelopes(300));
    harness.run_until_idle();
    assert_eq!(transport.take_ids(), ids[..256]);
    transport.report_attempt(&ids[100], Answer::Accepted);
    harness.run_until_idle();
    assert_eq!(transport.take_ids(), ids[256..257]);
}

/// 5,000 sends exceed both `max_in_flight` and the number of entries that a queue caches in memory.
#[test]
fn a_hung_destination_with_a_long_backlog_leaves_permits_for_a_healthy_one() {
    let (unresponsive, healthy) = (MockTransport::unresponsive(), MockTransport::accepting());
    let harness = TestHarness::new(move |builder| {
        builder.max_in_flight(64).destination(DESTINATION, unresponsive).destination("ok", healthy)
    });
    harness.commit_sends(make_envelopes(5000));
    harness.run_until_idle();
    assert!((1..64).contains(&unresponsive.attempted.count()));
    harness.commit_sends_to("ok", [make_envelope("a")]);
    harness.run_until_idle();
    assert_eq!(healthy.take_ids(), ["a"]);
}

#[test]
fn destinations_share_the_global_in_flight_limit_fairly() -> Result<()> {
    let (harness, transport) =
        (TestHarness::new(|builder| builder.max_in_flight(2)), MockTransport::unresponsive());
    for name in make_ids(5) {
        harness.add_destination(Destination::new(&name).transport(transport))?;
        harness.commit_sends_to(&name, [make_envelope("a")]);
    }
    for expected in [2, 2, 1, 0] {
        harness.run_until_idle();
        assert_eq!(transport.unanswered.count(), expected);
        for attempt in transport.unanswered.take() {
            attempt.report(Answer::Accepted);
        }
    }
    harness.assert_empty();
    Ok(())
}

#[test]
fn a_full_destination_fails_the_send_and_retries_its_handler_without_counting_an_attempt() {
    let transport = MockTransport::unresponsive();
    let harness = TestHarness::new(move |builder| {
        let forward = Inbox::new(INBOX).max_attempts(1);
        let forward =
            forward.on_any(|message, context| Ok(context.send(DESTINATION, &message.envelope)?));
        builder.inbox(forward).destination_with(transport.make_destination().capacity(1))
    });
    harness.commit_sends([make_envelope("a")]);
    assert_matches!(
        harness.transact(|tx| tx.send(DESTINATION, make_envelope("b"))),
        Err(Error::Backpressured(_))
    );
    harness.accept_all([make_envelope("b")]);
    harness.advance(20 * SECOND);
    assert_eq!(harness.get_inbox_entry("b").attempts, 0);
    transport.set_report(Answer::Accepted);
    transport.report_attempt("a", Answer::Accepted);
    harness.advance(2 * SECOND);
    assert_eq!(transport.take_ids(), ["a", "b"]);
    harness.assert_empty();
}

#[test]
fn a_pause_is_durable_and_counts_no_attempts() -> Result<()> {
    let transport = MockTransport::with_report(Report::failure("gone").and_pause());
    let mut harness = TestHarness::new(move |builder| builder.destination(DESTINATION, transport));
    harness.commit_sends([make_envelope("a")]);
    harness.run_until_idle();
    harness.crash();
    harness.commit_sends([make_envelope("b")]);
    harness.advance(DAY);
    assert!(harness.get_queue_stats(DESTINATION).is_paused);
    assert_eq!(["a", "b"].map(|name| harness.get_outbox_entry(name).attempts), [1, 0]);
    transport.set_report(Answer::Accepted);
    harness.resume(DESTINATION)?;
    harness.run_until_idle();
    harness.assert_empty();
    Ok(())
}

#[test]
fn removing_a_destination_dead_letters_its_backlog_and_frees_its_name() -> Result<()> {
    let transport = MockTransport::unresponsive();
    let harness = TestHarness::new(move |builder| builder.destination(DESTINATION, transport));
    harness.commit_sends([
        make_keyed_envelope("in-flight", "k"),
        make_keyed_envelope("behind", "k"),
        make_envelope("later").with_deliver_at(harness.now() + HOUR),
    ]);
    harness.run_until_idle();
    harness.remove_destination(DESTINATION)?;
    transport.report_attempt("in-flight", Answer::Accepted);
    harness.run_until_idle();
    let reasons: Vec<_> = harness
        .list_dead_letters(Filter::all())
        .into_iter()
        .map(|dead_letter| dead_letter.reason)
        .collect();
    assert_eq!(reasons, vec![DeadReason::DestinationRemoved; 3]);
    assert_matches!(
        harness.transact(|tx| tx.send(DESTINATION, make_envelope("a"))),
        Err(Error::NotFound { .. })
    );
    Ok(())
}

/// 600 sends span several removal batches of 256, with one commit for each send.
#[test]
fn a_subscriber_removal_resumes_after_a_crash_and_does_not_affect_other_subscribers() -> Result<()>
{
    let mut harness = TestHarness::new(|builder| {
        builder.max_unsynced_bytes(16 << 10).inbox(Inbox::new(INBOX).pull())
    });
    harness.add_destination(Destination::new(DESTINATION))?;
    harness.transact(|tx| {
        tx.subscribe(TOPIC, DESTINATION).and(tx.subscribe(TOPIC, INBOX))?;
        make_envelopes(600).iter().try_for_each(|envelope| tx.publish(TOPIC, envelope).map(drop))
    })?;
    harness.run_until_idle();
    harness.sim.disk().halt_after(8);
    assert!(harness.remove_destination(DESTINATION).is_err());
    harness.crash();
    assert!(
        (1..600).contains(&harness.stats().dead),
        "expected a partial removal, got {:?}",
        harness.stats()
    );

    harness.run_until_idle();
    let stats = harness.stats();
    assert_eq!((stats.outbox_pending, stats.dead, stats.inbox_pending), (0, 600, 600));
    assert_eq!(harness.snapshot()?.subscriptions(None)?.len(), 1);
    assert_eq!(harness.discard_all(Filter::all())?, 600);
    Ok(())
}

/// The engine runs on the test's thread only, so the 2,000 attempts cannot have a thread each.
#[test]
fn attempts_in_flight_to_many_destinations_need_no_thread_each() -> Result<()> {
    let (transport, names) = (MockTransport::unresponsive(), make_ids(2000));
    let destinations = names.clone();
    let harness = TestHarness::new(move |builder| {
        destinations.iter().fold(builder, |builder, name| builder.destination(name, transport))
    });
    harness.transact(|tx| names.iter().try_for_each(|name| tx.send(name, make_envelope("a"))))?;
    harness.run_until_idle();
    assert_eq!(transport.unanswered.count(), 2000);
    for attempt in transport.unanswered.take() {
        attempt.report(Answer::Accepted);
    }
    harness.run_until_idle();
    harness.assert_empty();
    Ok(())
}

#[test]
fn a_link_to_another_engine_answers_only_after_the_receiver_has_synced() {
    let mut receiver = TestHarness::with_pull_inbox();
    let link = receiver.link(INBOX);
    let sender = TestHarness::new(move |builder| builder.destination(DESTINATION, link.clone()));
    sender.commit_sends([make_envelope("a")]);
    sender.run_until_idle();
    assert_eq!((sender.stats().pending(), receiver.stats().pending()), (1, 1));
    receiver.run_until_idle();
    sender.run_until_idle();
    sender.assert_empty();
    receiver.crash();
    assert_eq!(receiver.drain_inbox(), ["a"]);
}

#[test]
fn the_dead_letters_of_a_removed_destination_are_durable_when_the_call_returns() -> Result<()> {
    let harness =
        TestHarness::new(|builder| builder.destination_with(Destination::new(DESTINATION)));
    harness.commit_sends([make_envelope("a")]);
    harness.remove_destination(DESTINATION)?;
    assert_eq!(harness.list_dead_letters(Filter::all()).len(), 1);
    Ok(())
}
