//! Scheduled sends to a local inbox: repeats, cancellation and rescheduling.

use std::assert_matches;

use onceward::{Answer, Destination, Envelope, Error, Inbox, Reject, Result, Status};

use crate::fixture::*;

fn make_timer(harness: &TestHarness, days: u32) -> Envelope {
    make_envelope("timer").with_deliver_at(harness.now() + days * DAY)
}

#[test]
fn an_id_is_retained_for_a_window_after_its_message_leaves_the_inbox() {
    let handlers: [fn() -> Result<(), onceward::Failure>; 3] =
        [|| Ok(()), || Err(Reject::new("rejected").into()), || Err("failed".into())];
    // A delay of one hour is within the margin in which the deduplication record is not rewritten.
    for (handler, delay) in
        handlers.into_iter().flat_map(|handler| [(handler, 30 * DAY), (handler, HOUR)])
    {
        let calls = SharedLog::default();
        let harness = TestHarness::with_inbox(move || {
            Inbox::new(INBOX).max_attempts(1).on_any(move |_, _| {
                calls.push(());
                handler()
            })
        });
        let timer = make_envelope("timer").with_deliver_at(harness.now() + delay);
        harness.commit_sends_to(INBOX, [timer.clone()]);
        harness.advance(delay + 7 * DAY - MINUTE);
        harness.commit_sends_to(INBOX, [timer]);
        harness.run_until_idle();
        assert_eq!(calls.count(), 1, "{delay:?}");
        harness.advance(8 * DAY);
        assert_eq!(harness.stats().remembered_ids, 0);
    }
}

#[test]
fn the_id_of_a_message_that_expires_after_the_window_is_still_a_duplicate() {
    let harness = TestHarness::with_pull_inbox();
    harness.commit_sends_to(INBOX, [make_envelope("a").with_expires_at(harness.now() + 30 * DAY)]);
    harness.advance(31 * DAY);
    assert_eq!(harness.deliver_now(make_envelope("a")), Answer::Duplicate);
}

#[test]
fn sending_a_cancelled_id_fails_and_delivering_it_is_a_duplicate() -> Result<()> {
    for age in [SECOND, 20 * DAY] {
        let mut harness = TestHarness::with_pull_inbox();
        let timer = make_timer(&harness, 30);
        harness.commit_sends_to(INBOX, [timer.clone()]);
        harness.advance(age);
        assert!(harness.transact(|tx| tx.cancel(INBOX, timer.id()))?);
        harness.crash();
        assert_eq!(harness.deliver_now(timer.clone()), Answer::Duplicate);
        assert_matches!(
            harness.transact(|tx| tx.send(INBOX, &timer)),
            Err(Error::IdCancelled { .. })
        );
        let from_source = harness.transact(|tx| tx.send_from_source(INBOX, &timer));
        assert_matches!(from_source, Err(Error::IdCancelled { .. }));
        harness.assert_empty();
    }
    Ok(())
}

#[test]
fn sending_a_pending_id_with_other_content_fails_in_a_passive_engine_too() -> Result<()> {
    let harness = TestHarness::with_pull_inbox();
    let timer = make_timer(&harness, 30);
    let conflicts = [make_timer(&harness, 31), timer.clone().with_subject("other")];
    harness.commit_sends_to(INBOX, [timer.clone(), timer]);
    let assert_conflicts = |engine: &onceward::Engine| {
        for conflict in &conflicts {
            let sent = engine.transact(|tx| tx.send(INBOX, conflict));
            assert_matches!(sent, Err(Error::IdInUse { .. }));
        }
    };
    assert_conflicts(&harness);
    harness.close()?;
    assert_conflicts(&harness.sim.builder(STORE).open_passive()?);
    Ok(())
}

#[test]
fn a_handler_that_sends_its_own_id_for_later_gets_an_error() {
    let results = SharedLog::default();
    let harness = TestHarness::with_inbox(move || {
        Inbox::new(INBOX).on_any(move |message, context| {
            let tomorrow = message.envelope.clone().with_deliver_at(context.now() + DAY);
            results.push(context.send(INBOX, tomorrow));
            Ok(())
        })
    });
    harness.accept_all([make_envelope("a")]);
    harness.run_until_idle();
    assert_matches!(results.take()[..], [Err(Error::IdInUse { .. })]);
}

#[test]
fn a_handler_that_reschedules_its_own_message_commits_and_runs_again_as_attempt_one() {
    let attempts = SharedLog::default();
    let harness = TestHarness::with_inbox(move || {
        Inbox::new(INBOX).on_any(move |message, context| {
            attempts.push(context.attempt());
            // The failures are a month apart, far beyond the retry timeout.
            if context.attempt() == 1 {
                return Err("transient".into());
            }
            increment_counter(context, "runs")?;
            let next_month = context.now() + 30 * DAY;
            context.reschedule(INBOX, message.id(), next_month)?;
            Ok(())
        })
    });
    harness.accept_all([make_keyed_envelope("renewal", "customer")]);
    harness.advance(61 * DAY);
    assert_eq!((harness.get_counter("runs"), attempts.take()), (3, [1, 2].repeat(3)));
    let pending = harness.get_inbox_entry("renewal");
    assert_eq!((pending.status, pending.attempts, harness.stats().dead), (Status::Scheduled, 0, 0));
}

#[test]
fn a_handler_that_cancels_its_own_message_commits_its_writes() {
    let harness = TestHarness::with_inbox(|| {
        Inbox::new(INBOX).on_any(|message, context| {
            context.cancel(INBOX, message.id())?;
            increment_id_counter(message, context)
        })
    });
    harness.accept_all([make_envelope("a")]);
    harness.advance(HOUR);
    assert_eq!(harness.get_counter("a"), 1);
    harness.assert_empty();
}

#[test]
fn withdrawing_an_accepted_timer_fails_with_an_error_that_names_cancel() {
    let harness = TestHarness::with_pull_inbox();
    harness.commit_sends_to(INBOX, [make_timer(&harness, 30)]);
    let error = harness.transact(|tx| tx.withdraw(INBOX, &parse_id("timer"))).unwrap_err();
    assert_matches!(error, Error::AlreadyAccepted { .. });
    assert!(error.to_string().contains("`cancel`"), "{error}");
}

#[test]
fn a_send_that_waits_only_for_its_hook_is_neither_rescheduled_nor_cancelled() -> Result<()> {
    let (is_hook_failing, source_calls) = (SharedCell::new(true), SharedLog::default());
    let harness = TestHarness::new(move |builder| {
        builder
            .inbox(Inbox::new(INBOX).pull())
            .source(move |send, _| {
                source_calls.push(());
                Ok(Some(send.envelope.clone()))
            })
            .on_retired(move |_, tx| {
                if is_hook_failing.get() {
                    Err("failed".into())
                } else {
                    Ok(increment_counter(tx, "hook")?)
                }
            })
    });
    harness.transact(|tx| tx.send_from_source(INBOX, make_envelope("a")))?;
    harness.run_until_idle();
    assert_eq!(harness.drain_inbox(), ["a"]);
    assert!(!harness.transact(|tx| tx.reschedule(INBOX, &parse_id("a"), tx.now()))?);
    assert!(!harness.transact(|tx| tx.cancel(INBOX, &parse_id("a")))?);
    is_hook_failing.set(false);
    harness.advance(MINUTE);
    assert_eq!((source_calls.count(), harness.get_counter("hook")), (1, 1));
    Ok(())
}

#[test]
fn a_source_send_with_another_time_for_a_pending_id_fails() -> Result<()> {
    let harness = TestHarness::new(|builder| {
        builder.inbox(Inbox::new(INBOX).pull()).source(|send, _| Ok(Some(send.envelope.clone())))
    });
    let now = harness.now();
    harness
        .transact(|tx| tx.send_from_source(INBOX, make_envelope("t").with_deliver_at(now + DAY)))?;
    harness.run_until_idle();
    let result = harness
        .transact(|tx| tx.send_from_source(INBOX, make_envelope("t").with_deliver_at(now + HOUR)));
    harness.advance(2 * HOUR);
    assert!(
        result.is_err() || harness.try_lease_next().is_some(),
        "Ok, and the new time was dropped"
    );
    Ok(())
}

#[test]
fn a_send_whose_id_waits_only_for_its_hook_is_not_dropped() -> Result<()> {
    let (transport, is_failing) = (MockTransport::accepting(), SharedCell::new(true));
    let harness = TestHarness::new(move |builder| {
        builder
            .destination_with(Destination::new(DESTINATION))
            .on_retired(move |_, _| if is_failing.get() { Err("failed".into()) } else { Ok(()) })
    });
    harness.commit_sends([make_envelope("a")]);
    harness.remove_destination(DESTINATION)?;
    harness.add_destination(transport.make_destination())?;
    let result = harness.transact(|tx| tx.send(DESTINATION, make_envelope("a")));
    is_failing.set(false);
    harness.advance(HOUR);
    assert!(result.is_err() || transport.attempted.count() == 1, "Ok, and never attempted");
    Ok(())
}
