//! Messages that share an ordering key, in an inbox and in the outbox.

use std::collections::VecDeque;
use std::time::Duration;

use onceward::testing::{LinkFaults, Sim};
use onceward::{Answer, Backoff, Debounce, Inbox, Lease, Reject, Report, Result, Transaction};

use crate::fixture::*;

/// Asserts that `handled` contains exactly `ids`, and that ids with the same last digit are in
/// order.
#[track_caller]
fn assert_in_key_order(mut handled: Vec<String>, mut ids: Vec<String>) {
    handled.sort_by_key(|id| id.chars().last());
    ids.sort_by_key(|id| id.chars().last());
    assert_eq!(handled, ids);
}

fn make_envelopes_keyed_by_last_digit(ids: &[String]) -> impl Iterator<Item = onceward::Envelope> {
    ids.iter().map(|id| make_keyed_envelope(id, &id[id.len() - 1..]))
}

#[test]
fn a_retrying_message_blocks_only_its_own_key_even_after_a_crash() -> Result<()> {
    let mut harness = TestHarness::with_pull_inbox();
    harness.accept_all([
        make_keyed_envelope("z", "k"),
        make_keyed_envelope("y", "k"),
        make_keyed_envelope("other", "j"),
        make_envelope("free"),
    ]);
    let head = harness.lease_next();
    assert_eq!(harness.drain_inbox(), ["other", "free"]);
    harness.transact(|tx| tx.abandon(&head, "not yet"))?;
    harness.crash();
    harness.accept_all([make_keyed_envelope("x", "k")]);
    assert!(harness.try_lease_next().is_none());
    harness.advance(SECOND);
    assert_eq!(harness.drain_inbox(), ["z", "y", "x"]);
    Ok(())
}

#[test]
fn a_key_is_unblocked_by_every_operation_that_removes_its_head() -> Result<()> {
    let removals: [fn(&mut Transaction, &Lease) -> Result<()>; 5] = [
        |tx, head| tx.complete(head),
        |tx, head| tx.defer(head),
        |tx, head| tx.reject(head, Reject::new("no")),
        |tx, head| tx.cancel(INBOX, head.id()).map(drop),
        |tx, head| tx.reschedule(INBOX, head.id(), tx.now() + HOUR).map(drop),
    ];
    for remove_head in removals {
        let harness = TestHarness::with_pull_inbox();
        harness.accept_all(["a", "b", "c", "d"].map(|id| make_keyed_envelope(id, "k")));
        let head = harness.lease_next();
        harness.transact(|tx| tx.cancel(INBOX, &parse_id("c")).and(remove_head(tx, &head)))?;
        assert_eq!(harness.drain_inbox(), ["b", "d"]);
    }
    Ok(())
}

#[test]
fn scheduled_messages_are_ordered_within_a_key_by_due_time() {
    let mut harness = TestHarness::with_pull_inbox();
    let make_scheduled = |id, minutes: u32| {
        make_keyed_envelope(id, "k").with_deliver_at(harness.now() + minutes * MINUTE)
    };
    harness.accept_all([
        make_scheduled("fifth", 30),
        make_scheduled("third", 10),
        make_scheduled("second", 5),
        make_keyed_envelope("first", "k"),
    ]);
    harness.advance(20 * MINUTE);
    harness.accept_all([make_keyed_envelope("fourth", "k")]);
    harness.advance(20 * MINUTE);
    harness.restart();
    assert_eq!(harness.drain_inbox(), ["first", "second", "third", "fourth", "fifth"]);
}

#[test]
fn a_key_keeps_acceptance_order_after_a_backward_clock_jump() {
    let harness = TestHarness::with_pull_inbox();
    for id in ["a", "b", "c"] {
        harness.accept_all([make_keyed_envelope(id, "k")]);
        harness.sim.clock().set(harness.now() - HOUR);
    }
    assert_eq!(harness.drain_inbox(), ["a", "b", "c"]);
}

/// Accepts two messages with the key `k`, and then sets the clock back by an hour.
fn send_two_and_jump_back(harness: &TestHarness, receiver: &str) {
    for id in ["first", "second"] {
        harness.commit_sends_to(receiver, [make_keyed_envelope(id, "k")]);
        harness.advance(SECOND);
    }
    harness.sim.clock().set(harness.now() - HOUR);
}

#[test]
fn a_message_that_is_scheduled_after_a_backward_clock_jump_overtakes_no_due_message() -> Result<()>
{
    type Stage = fn(&mut Transaction, onceward::Envelope, Duration) -> Result<()>;
    let stages: [Stage; 5] = [
        |tx, envelope, delay| tx.send(INBOX, envelope.with_deliver_at(tx.now() + delay)),
        |tx, envelope, delay| {
            tx.send(INBOX, envelope.clone().with_deliver_at(tx.now() + DAY))?;
            tx.reschedule(INBOX, envelope.id(), tx.now() + delay).map(drop)
        },
        |tx, envelope, delay| tx.set_timer(INBOX, envelope, tx.now() + delay),
        |tx, envelope, delay| tx.debounce(INBOX, envelope, Debounce::new(delay, DAY)),
        |tx, envelope, delay| {
            tx.send(INBOX, envelope.with_fairness_key("a").with_deliver_at(tx.now() + delay))
        },
    ];
    for (index, stage) in stages.into_iter().enumerate() {
        // They join their key queue before the clock has caught up, or after.
        for delay in [10 * MINUTE, 2 * HOUR] {
            let mut harness = TestHarness::with_pull_inbox();
            send_two_and_jump_back(&harness, INBOX);
            harness.transact(|tx| {
                stage(tx, make_keyed_envelope("fifth", "k"), 2 * MINUTE)?;
                stage(tx, make_keyed_envelope("fourth", "k"), MINUTE)
            })?;
            harness.accept_all([make_keyed_envelope("third", "k")]);
            harness.crash();
            harness.advance(delay);
            let mut expected = vec!["first", "second", "third", "fourth", "fifth"];
            if delay > HOUR {
                harness.accept_all([make_keyed_envelope("sixth", "k")]);
                expected.push("sixth");
            }
            let ids = harness.drain_inbox();
            let names = Vec::from_iter(ids.iter().filter_map(|id| id.split('/').next()));
            assert_eq!(names, expected, "stage {index}, after {delay:?}");
        }
    }
    Ok(())
}

#[test]
fn a_send_that_is_scheduled_after_a_backward_clock_jump_overtakes_no_due_send() -> Result<()> {
    for delay in [10 * MINUTE, 2 * HOUR] {
        let transport = MockTransport::accepting();
        let mut harness =
            TestHarness::new(move |builder| builder.destination(DESTINATION, transport));
        harness.pause(DESTINATION)?;
        send_two_and_jump_back(&harness, DESTINATION);
        harness.commit_sends([("fourth", 2 * MINUTE), ("third", MINUTE)].map(|(id, delay)| {
            make_keyed_envelope(id, "k").with_deliver_at(harness.now() + delay)
        }));
        harness.crash();
        harness.advance(delay);
        harness.resume(DESTINATION)?;
        harness.run_until_idle();
        assert_eq!(transport.take_ids(), ["first", "second", "third", "fourth"]);
    }
    Ok(())
}

#[test]
fn a_message_that_its_handler_reschedules_after_a_backward_clock_jump_overtakes_none() -> Result<()>
{
    let harness = TestHarness::with_pull_inbox();
    send_two_and_jump_back(&harness, INBOX);
    let leases = [harness.lease_next()];
    harness.transact(|tx| {
        tx.handle_each(&leases, |message, context| {
            let time = context.now() + MINUTE;
            context.reschedule(INBOX, message.id(), time)?;
            Ok(())
        })
    })?;
    harness.advance(2 * MINUTE);
    assert_eq!(harness.drain_inbox(), ["second", "first"]);
    Ok(())
}

#[test]
fn a_deferred_message_that_is_retried_after_a_backward_clock_jump_overtakes_none() -> Result<()> {
    let harness = TestHarness::with_pull_inbox();
    send_two_and_jump_back(&harness, INBOX);
    let lease = harness.lease_next();
    harness.transact(|tx| tx.defer(&lease))?;
    let lease = harness.puller(INBOX)?.receive_deferred(lease.id())?.unwrap();
    harness.transact(|tx| tx.abandon(&lease, "failed"))?;
    harness.advance(MINUTE);
    assert_eq!(harness.drain_inbox(), ["second", "first"]);
    Ok(())
}

#[test]
fn a_scheduled_message_joins_by_time_once_the_messages_before_a_clock_jump_have_left() {
    let harness = TestHarness::with_pull_inbox();
    send_two_and_jump_back(&harness, INBOX);
    harness.accept_all([make_keyed_envelope("third", "k").with_deliver_at(harness.now() + MINUTE)]);
    assert_eq!(harness.drain_inbox(), ["first", "second"]);
    harness.advance(2 * MINUTE);
    harness.accept_all([make_keyed_envelope("fourth", "k")]);
    assert_eq!(harness.drain_inbox(), ["third", "fourth"]);
}

#[test]
fn concurrent_handlers_process_each_key_in_order() {
    let handled = SharedLog::default();
    let harness = TestHarness::threaded(move |builder| {
        builder.inbox(make_logging_inbox(INBOX, handled).max_concurrent_calls(8))
    });
    for batch in make_ids(600).chunks(50) {
        harness.commit_sends_to(INBOX, make_envelopes_keyed_by_last_digit(batch));
    }
    harness.run_until_idle();
    assert_in_key_order(handled.take(), make_ids(600));
}

#[test]
fn sends_with_one_key_are_attempted_serially_across_retries_and_a_crash() {
    let transport = MockTransport::unresponsive();
    let mut harness = TestHarness::new(move |builder| builder.destination(DESTINATION, transport));
    harness.commit_sends([
        make_keyed_envelope("z", "k"),
        make_keyed_envelope("y", "k"),
        make_keyed_envelope("other", "j"),
    ]);
    harness.run_until_idle();
    assert_eq!(transport.take_ids(), ["z", "other"]);
    transport.report_attempt("z", Report::failure("reset"));
    transport.report_attempt("other", Answer::Accepted);
    harness.run_until_idle();
    harness.crash();
    harness.commit_sends([make_keyed_envelope("x", "k")]);
    for next in ["z", "y", "x"] {
        harness.advance(2 * SECOND);
        assert_eq!(transport.take_ids(), [next]);
        transport.report_attempt(next, Answer::Accepted);
    }
}

#[test]
fn scheduled_sends_are_ordered_within_a_key_by_due_time() -> Result<()> {
    let transport = MockTransport::accepting();
    let harness = TestHarness::new(move |builder| builder.destination(DESTINATION, transport));
    harness.pause(DESTINATION)?;
    harness.commit_sends([
        make_keyed_envelope("second", "k").with_deliver_at(harness.now() + MINUTE),
        make_keyed_envelope("first", "k"),
    ]);
    harness.advance(HOUR);
    harness.commit_sends([make_keyed_envelope("third", "k")]);
    harness.resume(DESTINATION)?;
    harness.run_until_idle();
    assert_eq!(transport.take_ids(), ["first", "second", "third"]);
    Ok(())
}

#[test]
fn after_a_three_day_outage_every_send_arrives_once_in_key_order() -> Result<()> {
    let (sim, handled) = (Sim::new(3), SharedLog::default());
    let receiver = sim.builder("receiver").inbox(make_logging_inbox(INBOX, handled)).open()?;
    let link = sim.link(INBOX);
    let transport = link.clone();
    let mut harness = TestHarness::with_sim(&sim, move |builder| {
        builder.destination(DESTINATION, transport.clone())
    });
    for batch in make_ids(60).chunks(20) {
        harness.commit_sends(make_envelopes_keyed_by_last_digit(batch));
        harness.advance(DAY);
        harness.restart();
    }
    let faults = LinkFaults { lose_request: 0.2, lose_reply: 0.2, repeat: 0.2, max_delay: SECOND };
    link.connect(&receiver).set_faults(faults);
    harness.advance(HOUR);
    assert_in_key_order(handled.take(), make_ids(60));
    harness.assert_empty();
    Ok(())
}

#[test]
fn a_backlog_larger_than_the_schedule_cache_keeps_its_order() {
    let handled = SharedLog::default();
    let harness = TestHarness::with_inbox(move || make_logging_inbox(INBOX, handled));
    let ids = make_ids(4500);
    harness.commit_sends_to(INBOX, ids.iter().map(|id| make_keyed_envelope(id, id)));
    harness.run_until_idle();
    assert_eq!(handled.take(), ids);
}

#[test]
fn a_send_waits_until_the_removal_of_its_predecessor_is_durable() {
    let retire_actions: [fn(&TestHarness, MockTransport); 2] = [
        |_, transport| transport.report_attempt("first", Answer::Accepted),
        |harness, _| drop(harness.submit(|tx| tx.withdraw(DESTINATION, &parse_id("first")))),
    ];
    for retire_first in retire_actions {
        let transport = MockTransport::unresponsive();
        let mut harness =
            TestHarness::new(move |builder| builder.destination(DESTINATION, transport));
        harness
            .commit_sends([make_keyed_envelope("first", "k"), make_keyed_envelope("second", "k")]);
        harness.run_until_idle();
        harness.sim.disk().halt_after(0);
        retire_first(&harness, transport);
        harness.run_until_idle();
        harness.crash();
        harness.run_until_idle();
        assert_eq!(transport.take_ids(), ["first", "first"]);
    }
}

#[test]
fn keys_keep_their_order_through_cancellations_and_failed_commits() -> Result<()> {
    for seed in 0..20 {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let harness = TestHarness::new(|builder| {
            builder.max_unsynced_bytes(1).inbox(Inbox::new(INBOX).pull())
        });
        let mut model = VecDeque::<String>::new();
        for step in 0..120 {
            let head = harness.try_lease_next();
            assert_eq!(
                head.as_ref().map(|lease| lease.id().as_str()),
                model.front().map(String::as_str)
            );
            let mut next = model.clone();
            let new_ids = Vec::from_iter((0..rng.u8(..4)).map(|n| format!("{step}-{n}")));
            next.extend(new_ids.clone());
            let cancelled = rng.usize(1..=8 * next.len().max(1));
            let cancelled = next.remove(cancelled);
            let completed = head.as_ref().filter(|_| rng.bool());
            if completed.is_some() {
                next.pop_front();
            }
            let expects_busy = rng.u8(..3) == 0;
            if expects_busy {
                drop(harness.submit(|tx| increment_counter(tx, "filler"))?);
            }
            let committed = harness.try_submit(|tx| {
                new_ids.iter().try_for_each(|id| tx.send(INBOX, make_keyed_envelope(id, "k")))?;
                if let Some(id) = &cancelled {
                    tx.cancel(INBOX, &parse_id(id))?;
                }
                if let Some(lease) = completed {
                    tx.complete(lease)?;
                }
                increment_counter(tx, "steps")
            });
            assert_eq!(committed.is_err(), expects_busy);
            if !expects_busy {
                model = next;
            }
            drop(head);
            harness.run_until_idle();
            harness.advance(2 * MINUTE);
        }
        assert_eq!(harness.drain_inbox(), Vec::from(model));
    }
    Ok(())
}

/// The first read of the key queues sorts all their changes, which is too slow to do under the
/// commit lock.
#[test]
fn cancelling_the_tail_of_a_long_key_queue_runs_the_closure_once() -> Result<()> {
    let (harness, ids, mut run_count) = (TestHarness::with_pull_inbox(), make_ids(5000), 0);
    harness.transact(|tx| {
        ids.iter().try_for_each(|id| tx.send(INBOX, make_keyed_envelope(id, "k")))
    })?;
    let ticket = harness.try_submit(|tx| {
        run_count += 1;
        ids[3..].iter().try_for_each(|id| tx.cancel(INBOX, &parse_id(id)).map(drop))
    });
    ticket?.wait()?;
    harness.transact(|tx| tx.cancel(INBOX, &parse_id(&ids[0])))?;
    harness.accept_all([make_keyed_envelope("later", "k")]);
    assert_eq!(run_count, 1);
    assert_eq!(harness.drain_inbox(), [&ids[1], &ids[2], "later"]);
    Ok(())
}

#[test]
fn scheduled_messages_keep_their_order_behind_a_retry_that_was_salvaged() -> Result<()> {
    let retry_hourly = || Inbox::new(INBOX).pull().backoff(Backoff::new(HOUR, HOUR));
    let harness = TestHarness::with_inbox(retry_hourly);
    let make_keyed = |id| make_envelope(id).with_ordering_key("key");
    harness.accept_all([make_keyed("head")]);
    let head = harness.lease_next();
    harness.transact(|tx| tx.abandon(&head, "not yet"))?;
    harness.accept_all(
        [("second", 2 * SECOND), ("first", SECOND)]
            .map(|(id, delay)| make_keyed(id).with_deliver_at(harness.now() + delay)),
    );
    harness.close()?;
    harness.sim.builder(STORE).salvage("copy")?;

    let copy = harness.sim.builder("copy").inbox(retry_hourly()).open()?;
    harness.advance(2 * HOUR);
    for expected in ["head", "first", "second"] {
        let lease = copy.puller(INBOX)?.receive_timeout(Duration::ZERO)?.unwrap();
        assert_eq!(lease.id().as_str(), expected);
        copy.transact(|tx| tx.complete(&lease))?;
    }
    Ok(())
}
