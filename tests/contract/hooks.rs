//! `on_dead_letter`, a destination's own `on_retired`, and marking a failure as handled.

use onceward::testing::Sim;
use onceward::{
    Answer, DeadLetter, DeadReason, Destination, Error, Failure, Filter, Inbox, Reject, Result,
    Retirement, SinkAnswer, Status, Transaction,
};

use crate::fixture::*;

/// Increments the counter `ID REASON`.
fn compensate(letter: &DeadLetter, tx: &mut Transaction) -> Result<(), Failure> {
    Ok(increment_counter(tx, &format!("{} {}", letter.message.id(), letter.reason.name()))?)
}

fn count_retirement(retired: &Retirement, tx: &mut Transaction) -> Result<(), Failure> {
    Ok(increment_counter(tx, retired.message.id().as_str())?)
}

fn list_counters(harness: &TestHarness) -> Vec<(String, u64)> {
    harness.snapshot().unwrap().range(COUNTERS, ..).unwrap().map(Result::unwrap).collect()
}

fn make_rejecting_inbox() -> Inbox {
    Inbox::new(INBOX).on_any(|_, _| Err(Reject::new("no").into()))
}

#[test]
fn the_hook_commits_once_with_a_dead_letter_of_every_reason() -> Result<()> {
    let harness = TestHarness::with_inbox(|| {
        Inbox::new(INBOX)
            .max_attempts(2)
            .sink_match(
                |it| it.payload() == "sunk",
                |_, _| Ok(SinkAnswer::DeadLettered(Reject::new("no"))),
            )
            .on_match_async(
                |it| it.payload() == "hangs",
                |_| std::future::pending::<Result<(), _>>(),
            )
            .on_any(|message, context| {
                increment_counter(context, "undone")?;
                Err(if message.payload() == "fails" {
                    "later".into()
                } else {
                    Reject::new("no").into()
                })
            })
            .on_dead_letter(compensate)
    });
    let now = harness.now();
    harness.deliver_now(make_envelope("sunk"));
    harness.transact(|tx| {
        tx.add_dead_letter(INBOX, make_envelope("added").sent_at(now), Reject::new("no"))
    })?;
    harness.accept_all(["rejects", "fails", "hangs"].map(make_envelope));
    harness.accept_all([make_envelope("expired").with_expires_at(now)]);
    harness.accept_all([make_envelope("expires")
        .with_deliver_at(now + DAY)
        .with_expires_at(now + HOUR)]);
    harness.advance(2 * HOUR);
    let expected = [
        "added rejected",
        "expired past_expiry",
        "expires past_expiry",
        "fails retries_exhausted",
        "hangs retries_exhausted",
        "rejects rejected",
        "sunk rejected",
    ];
    assert_eq!(list_counters(&harness), expected.map(|key| (key.to_owned(), 1)));
    assert_eq!((harness.stats().pending(), harness.stats().dead), (0, 7));
    Ok(())
}

#[test]
fn the_hook_runs_in_the_transaction_that_rejects_a_pulled_message() -> Result<()> {
    let harness = TestHarness::with_inbox(|| Inbox::new(INBOX).pull().on_dead_letter(compensate));
    harness.accept_all([make_envelope("a")]);
    let lease = harness.lease_next();
    let count = harness.transact(|tx| {
        tx.reject(&lease, Reject::new("no"))?;
        tx.get(COUNTERS, "a rejected")
    })?;
    assert_eq!(count, Some(1));
    Ok(())
}

#[test]
fn a_failing_hook_is_retried_without_the_handler_and_keeps_the_handlers_error() -> Result<()> {
    let (is_failing, handled, errors) =
        (SharedCell::new(true), SharedLog::default(), SharedLog::default());
    let mut harness = TestHarness::new(move |builder| {
        let inbox = Inbox::new(INBOX).max_attempts(1).on_any(move |message, _| {
            handled.push(message.id().to_string());
            if message.payload() == "a" { Err("the cause".into()) } else { Ok(()) }
        });
        let inbox = inbox.on_dead_letter(move |letter, tx| {
            compensate(letter, tx)?;
            if is_failing.get() { Err("the hook's error".into()) } else { Ok(()) }
        });
        builder.inbox(inbox).on_error(move |incident| errors.push(incident.error.to_owned()))
    });
    harness.accept_all([make_keyed_envelope("a", "key"), make_keyed_envelope("b", "key")]);
    harness.advance(10 * MINUTE);
    assert_eq!((harness.get_inbox_entry("a").status, harness.stats().dead), (Status::Retiring, 0));
    let failure_count = errors.take().iter().filter(|it| it.contains("the hook's error")).count();
    assert!((10..20).contains(&failure_count), "{failure_count} failures");
    let id = parse_id("a");
    assert!(
        !harness
            .transact(|tx| Ok(tx.recall(INBOX, &id)? || tx.reschedule(INBOX, &id, tx.now())?))?
    );

    is_failing.set(false);
    harness.crash();
    harness.advance(2 * MINUTE);
    let letter = harness.expect_one_dead_letter("a", DeadReason::RetriesExhausted);
    assert_eq!((letter.attempts, letter.last_error.as_deref()), (1, Some("the cause")));
    assert_eq!(list_counters(&harness), [("a retries_exhausted".into(), 1)]);
    assert_eq!(handled.take(), ["a", "b"]);
    Ok(())
}

#[test]
fn a_message_whose_hook_is_failing_keeps_the_engine_busy_until_it_is_removed() -> Result<()> {
    let mut harness = TestHarness::new(|builder| {
        let inbox = make_rejecting_inbox().on_dead_letter(|_, _| Err("never".into()));
        let destination = MockTransport::accepting().make_destination();
        builder.inbox(inbox).destination_with(destination.on_retired(|_, _| Err("never".into())))
    });
    let id = parse_id("a");
    for receiver in [INBOX, DESTINATION] {
        harness.commit_sends_to(receiver, [make_envelope("a")]);
        harness.run_until_idle();
        harness.restart();
        assert!(matches!(harness.wait_idle(SECOND), Err(Error::TimedOut)));
        assert!(harness.transact(|tx| match receiver {
            INBOX => tx.cancel(receiver, &id),
            _ => tx.withdraw(receiver, &id),
        })?);
        harness.wait_idle(SECOND)?;
    }
    harness.assert_empty();
    Ok(())
}

#[test]
fn a_message_that_ends_before_its_queue_is_added_waits_for_the_hook() -> Result<()> {
    let mut harness = TestHarness::without_queues();
    let add_queues = |harness: &TestHarness| {
        harness.add_inbox(Inbox::new(INBOX).pull().on_dead_letter(compensate))?;
        harness.add_destination(Destination::new(DESTINATION).on_retired(count_retirement))
    };
    add_queues(&harness)?;
    let envelope = make_envelope("a").with_expires_at(harness.now() + MINUTE);
    harness.accept_all([envelope.clone()]);
    harness.commit_sends([envelope]);
    harness.restart();
    harness.advance(HOUR);
    assert_eq!((harness.stats().pending(), harness.stats().dead), (2, 0));

    add_queues(&harness)?;
    harness.advance(2 * MINUTE);
    assert_eq!(list_counters(&harness), [("a".into(), 1), ("a past_expiry".into(), 1)]);
    assert_eq!((harness.stats().pending(), harness.stats().dead), (0, 2));
    Ok(())
}

/// Returns the number of starts until a message whose callbacks kill the process is dead-lettered.
fn count_starts(kills_in_handler: bool, kills_in_hook: bool) -> (TestHarness, usize) {
    let sim = Sim::new(1);
    let mut harness = TestHarness::with_sim(&sim.clone(), move |builder| {
        let (handler_sim, hook_sim) = (sim.clone(), sim.clone());
        let inbox = Inbox::new(INBOX).on_any(move |_, _| {
            kills_in_handler.then(|| handler_sim.kill());
            Err(Reject::new("no").into())
        });
        builder.inbox(inbox.on_dead_letter(move |letter, tx| {
            kills_in_hook.then(|| hook_sim.kill());
            compensate(letter, tx)
        }))
    });
    harness.accept_all([make_envelope("a")]);
    for start_count in 1..20 {
        harness.advance(MINUTE);
        if harness.health().is_ok() {
            harness.expect_one_dead_letter("a", DeadReason::Poison);
            return (harness, start_count);
        }
        harness.restart();
    }
    panic!("the process is in a crash loop");
}

#[test]
fn the_hook_is_told_of_poison_unless_it_causes_the_crashes() {
    let (harness, start_count) = count_starts(true, false);
    assert_eq!((start_count, list_counters(&harness)), (8, vec![("a poison".into(), 1)]));
    let (harness, start_count) = count_starts(false, true);
    assert_eq!((start_count, list_counters(&harness)), (9, vec![]));
}

#[test]
fn a_handled_rejection_leaves_no_dead_letter_and_no_incident() {
    let errors = SharedLog::default();
    let harness = TestHarness::new(move |builder| {
        let inbox = make_rejecting_inbox().on_dead_letter(|letter, tx| {
            letter.mark_handled(tx)?;
            compensate(letter, tx)
        });
        let transport = MockTransport::with_report(Answer::DeadLettered(Reject::new("declined")));
        let destination = transport.make_destination().on_retired(|retired, tx| {
            retired.mark_handled(tx)?;
            count_retirement(retired, tx)
        });
        builder
            .inbox(inbox)
            .destination_with(destination)
            .on_error(move |it| errors.push(it.to_string()))
    });
    harness.accept_all([make_envelope("a")]);
    harness.commit_sends([make_envelope("b")]);
    harness.run_until_idle();
    harness.assert_empty();
    assert_eq!(list_counters(&harness), [("a rejected".into(), 1), ("b".into(), 1)]);
    assert_eq!(
        (errors.take(), harness.deliver_now(make_envelope("a"))),
        (vec![], Answer::Duplicate)
    );
}

#[test]
fn a_destinations_hook_sees_only_its_sends_and_leaves_the_others_batched() -> Result<()> {
    let harness = TestHarness::new(|builder| {
        let hooked = MockTransport::accepting().make_destination().on_retired(count_retirement);
        builder.destination_with(hooked).destination("plain", MockTransport::accepting())
    });
    harness.commit_sends([make_envelope("a")]);
    harness.run_until_idle();
    harness.commit_sends_to("plain", make_ids(64).iter().map(|id| make_envelope(id)));
    let commit_count = harness.stats().commits;
    harness.run_until_idle();
    assert_eq!(harness.stats().commits - commit_count, 2);

    harness.pause(DESTINATION)?;
    harness.commit_sends([make_envelope("b")]);
    harness.remove_destination(DESTINATION)?;
    assert_eq!(list_counters(&harness), [("a".into(), 1), ("b".into(), 1)]);
    assert_eq!(harness.list_dead_letters(Filter::all()).len(), 1);
    Ok(())
}

#[test]
fn a_sinks_rejection_is_not_stored_if_the_hook_fails() {
    let harness = TestHarness::with_inbox(|| {
        let inbox = Inbox::new(INBOX).sink_match(|_| true, |_, _| Err(Reject::new("no").into()));
        inbox.on_dead_letter(|_, _| panic!("in the hook"))
    });
    for _ in 0..2 {
        let result = harness.deliver(INBOX, make_envelope("a").sent_at(harness.now()));
        assert!(
            matches!(result, Err(Error::Callback { callback: "on_dead_letter", .. })),
            "{result:?}"
        );
    }
    harness.assert_empty();
}
