//! Named timers, debouncing, and cancelling by prefix.

use std::collections::BTreeSet;
use std::time::Duration;

use onceward::testing::Sim;
use onceward::{AsyncContext, Commit, Debounce, Envelope, Error, Inbox, QueueKind, Result};

use crate::fixture::*;

const DEBOUNCE: Debounce = Debounce::new(Duration::from_secs(10), MINUTE);

fn make_named(name: &str, payload: impl ToString) -> Envelope {
    Envelope::new(parse_id(name), payload.to_string())
}

/// Returns an engine whose handler takes `duration`, with the payloads that it has committed.
fn open_logging(duration: Duration) -> (TestHarness, SharedLog<String>) {
    let (sim, payloads) = (Sim::new(1), SharedLog::default());
    let harness = TestHarness::with_sim(&sim.clone(), move |builder| {
        let sim = sim.clone();
        let handler = async move |context: AsyncContext| {
            sim.sleep(duration).await;
            Ok(Commit::new(move |_| {
                payloads.push(String::from_utf8(context.message().payload().to_vec())?);
                Ok(())
            }))
        };
        builder.inbox(Inbox::new(INBOX).max_concurrent_calls(4).on_match_async(|_| true, handler))
    });
    (harness, payloads)
}

#[test]
fn a_timer_can_be_replaced_cancelled_and_set_again() -> Result<()> {
    let (mut harness, fired) = open_logging(Duration::ZERO);
    let set = |harness: &TestHarness, payload, delay| {
        harness.transact(|tx| tx.set_timer(INBOX, make_named("t", payload), tx.now() + delay))
    };
    let cancel =
        |harness: &TestHarness| harness.transact(|tx| tx.cancel_timer(INBOX, &parse_id("t")));
    set(&harness, "replaced", HOUR)?;
    harness.checkpoint()?;
    set(&harness, "cancelled", MINUTE)?;
    assert_eq!((cancel(&harness)?, cancel(&harness)?), (true, false));
    set(&harness, "first", DAY)?;
    harness.crash();
    harness.advance(DAY - SECOND);
    assert_eq!((fired.count(), harness.stats().inbox_pending), (0, 1));
    harness.advance(2 * SECOND);
    set(&harness, "second", Duration::ZERO)?;
    harness.run_until_idle();
    assert_eq!((fired.take(), cancel(&harness)?), (vec!["first".into(), "second".into()], false));
    Ok(())
}

#[test]
fn one_transaction_sees_its_own_timers_and_names_do_not_overlap() -> Result<()> {
    let (harness, fired) = open_logging(Duration::ZERO);
    harness.transact(|tx| {
        let time = tx.now() + SECOND;
        for (name, payload) in
            [("a", 1), ("a", 2), ("a/b", 3), ("ab", 4), ("a/timer:x", 5), ("c", 6)]
        {
            tx.set_timer(INBOX, make_named(name, payload), time)?;
        }
        tx.set_timer(INBOX, make_named("a", 7), time)?;
        tx.cancel_timer(INBOX, &parse_id("c"))
    })?;
    harness.advance(MINUTE);
    assert_eq!(fired.take(), ["3", "4", "5", "7"]);
    Ok(())
}

#[test]
fn each_firing_has_its_own_id_and_a_handler_can_set_its_own_timer() -> Result<()> {
    let transport = MockTransport::accepting();
    let harness = TestHarness::new(move |builder| {
        let inbox = Inbox::new(INBOX).on_any(|message, context| {
            context.send(DESTINATION, Envelope::new(message.id(), ""))?;
            let next = context.now() + HOUR;
            Ok(context.set_timer(INBOX, make_envelope("t"), next)?)
        });
        builder.inbox(inbox).destination(DESTINATION, transport)
    });
    harness.transact(|tx| tx.set_timer(INBOX, make_envelope("t"), tx.now()))?;
    harness.advance(3 * HOUR + MINUTE);
    let ids = BTreeSet::from_iter(transport.take_ids());
    assert!(ids.len() == 4 && ids.iter().all(|id| id.starts_with("t/timer:")), "{ids:?}");
    assert_eq!(harness.stats().inbox_pending, 1);
    Ok(())
}

#[test]
fn a_timer_that_is_replaced_while_it_runs_does_not_commit() -> Result<()> {
    let (harness, fired) = open_logging(SECOND);
    for payload in ["old", "new"] {
        harness.transact(|tx| tx.set_timer(INBOX, make_named("t", payload), tx.now()))?;
        harness.run_until_idle();
    }
    harness.advance(MINUTE);
    assert_eq!(fired.take(), ["new"]);
    Ok(())
}

#[test]
fn concurrent_transactions_leave_one_timer_for_a_name() -> Result<()> {
    let (harness, fired) = open_logging(Duration::ZERO);
    let (time, mut is_first_run) = (harness.now() + SECOND, true);
    harness.transact(|tx| {
        tx.set_timer(INBOX, make_named("t", "outer"), time)?;
        if std::mem::take(&mut is_first_run) {
            harness.transact(|tx| tx.set_timer(INBOX, make_named("t", "inner"), time))?;
        }
        Ok(())
    })?;
    harness.advance(MINUTE);
    assert_eq!(fired.take(), ["outer"]);
    Ok(())
}

#[test]
fn the_last_message_of_a_burst_runs_after_the_quiet_period_or_the_maximum_delay() -> Result<()> {
    let (mut harness, handled) = open_logging(Duration::ZERO);
    // One arrives every 7 s, so only the maximum delay ends the first burst.
    for number in 0..12 {
        harness.transact(|tx| tx.debounce(INBOX, make_named("key", number), DEBOUNCE))?;
        harness.restart();
        harness.advance(7 * SECOND);
    }
    assert_eq!(handled.take(), ["8"]);
    harness.advance(2 * SECOND);
    assert_eq!(handled.count(), 0);
    harness.advance(2 * SECOND);
    assert_eq!(handled.take(), ["11"]);
    harness.assert_empty();
    Ok(())
}

#[test]
fn a_message_that_arrives_during_a_run_causes_one_more_run_after_it() -> Result<()> {
    for tenant in [None, Some("tenant")] {
        let (harness, handled) = open_logging(MINUTE);
        for number in 0..4 {
            let envelope = make_named("key", number);
            let envelope = tenant.into_iter().fold(envelope, Envelope::with_fairness_key);
            harness.transact(|tx| tx.debounce(INBOX, &envelope, DEBOUNCE))?;
            harness.advance(11 * SECOND);
            assert_eq!(harness.get_queue_stats(INBOX).active, 1);
        }
        harness.advance(HOUR);
        assert_eq!(handled.take(), ["0", "3"]);
    }
    Ok(())
}

#[test]
fn a_message_follows_the_run_that_it_arrives_during_although_the_clock_jumps_back() -> Result<()> {
    let (mut harness, handled) = open_logging(MINUTE);
    harness.transact(|tx| tx.debounce(INBOX, make_named("key", "old"), DEBOUNCE))?;
    harness.advance(11 * SECOND);
    harness.sim.clock().set(harness.now() - 30 * SECOND);
    harness.transact(|tx| tx.debounce(INBOX, make_named("key", "new"), DEBOUNCE))?;
    harness.crash();
    harness.sim.skip(MINUTE);
    harness.advance(HOUR);
    assert_eq!(handled.take(), ["old", "new"]);
    Ok(())
}

#[test]
fn a_due_message_keeps_its_position_when_it_is_replaced() -> Result<()> {
    let harness = TestHarness::with_pull_inbox();
    harness.transact(|tx| tx.debounce(INBOX, make_named("key", "old"), DEBOUNCE))?;
    harness.advance(20 * SECOND);
    harness.accept_all([make_envelope("later")]);
    harness.transact(|tx| tx.debounce(INBOX, make_named("key", "new"), DEBOUNCE))?;
    assert_eq!(harness.lease_next().payload(), "new");
    Ok(())
}

#[test]
fn a_message_keeps_its_position_in_its_key_queue_when_it_is_replaced_after_a_clock_jump()
-> Result<()> {
    let harness = TestHarness::with_pull_inbox();
    let debounce = |payload| {
        let envelope = make_named("key", payload).with_ordering_key("k");
        harness.transact(|tx| tx.debounce(INBOX, &envelope, DEBOUNCE))
    };
    harness.accept_all([make_keyed_envelope("first", "k")]);
    debounce("old")?;
    harness.advance(20 * SECOND);
    let first = harness.lease_next();
    assert!(harness.try_lease_next().is_none());
    harness.accept_all([make_keyed_envelope("last", "k")]);
    harness.sim.clock().set(harness.now() - HOUR);
    debounce("new")?;
    harness.transact(|tx| tx.complete(&first))?;
    assert_eq!(harness.lease_next().payload(), "new");
    Ok(())
}

#[test]
fn a_prefix_covers_its_id_and_its_descendants_only() -> Result<()> {
    let harness = TestHarness::new(|builder| {
        builder.inbox(Inbox::new(INBOX).pull()).destination(DESTINATION, MockTransport::failing())
    });
    let (prefix, kept) = (parse_id("c1"), [r"c0/x", r"c1-", r"c10", r"c1\/x"]);
    let descendants = make_ids(600).into_iter().map(|id| format!("c1/{id}/x"));
    let ids: Vec<_> =
        descendants.chain(["c1"].into_iter().chain(kept).map(str::to_owned)).collect();
    for receiver in [INBOX, DESTINATION] {
        harness.commit_sends_to(receiver, ids.iter().map(|id| make_envelope(id)));
    }
    harness.checkpoint()?;
    let counts = harness.transact(|tx| {
        tx.set_timer(INBOX, make_envelope("c1/timer"), tx.now())?;
        Ok((tx.cancel_prefix(INBOX, &prefix)?, tx.withdraw_prefix(DESTINATION, &prefix)?))
    })?;
    assert_eq!(counts, (602, 601));
    let view = harness.snapshot()?;
    for (kind, name) in [(QueueKind::Inbox, INBOX), (QueueKind::Outbox, DESTINATION)] {
        let pending = view.pending(kind, name, None).map(|it| it.unwrap().message.id().to_string());
        assert_eq!(pending.collect::<Vec<_>>(), kept);
    }
    Ok(())
}

#[test]
fn invalid_input_is_named_and_keeps_the_earlier_timer() -> Result<()> {
    let harness = TestHarness::with_inbox(|| Inbox::new(INBOX).pull().capacity(1));
    let (time, timer) = (harness.now() + HOUR, make_envelope("t"));
    harness.transact(|tx| {
        tx.set_timer(INBOX, &timer, time)?;
        let results = [
            ("unknown", tx.set_timer("unknown", &timer, time)),
            ("deliver_at", tx.set_timer(INBOX, timer.clone().with_deliver_at(time), time)),
            ("subject", tx.set_timer(INBOX, timer.clone().with_subject("s".repeat(257)), time)),
            ("is full", tx.set_timer(INBOX, make_envelope("second"), time)),
            ("max_delay", tx.debounce(INBOX, &timer, Debounce::new(HOUR, MINUTE))),
        ];
        for (expected, result) in results {
            let error: Error = result.unwrap_err();
            assert!(error.to_string().contains(expected), "{error}");
        }
        Ok(())
    })?;
    assert_eq!(harness.stats().inbox_pending, 1);
    Ok(())
}
