//! Running handlers: concurrency limits, rate limits and timeouts.

use std::assert_matches;

use onceward::{Action, Error, Inbox, Result, Status};

use crate::fixture::*;

/// Returns an inbox whose handler appends the message's id to `started`, then blocks until
/// `is_released` is set.
fn make_blocking_inbox(started: SharedLog<String>, is_released: SharedCell<bool>) -> Inbox {
    Inbox::new(INBOX).on_any(move |message, _| {
        started.push(message.id().to_string());
        is_released.wait();
        Ok(())
    })
}

#[test]
fn handler_concurrency_reaches_and_does_not_exceed_max_concurrent_calls() {
    for limit in [1, 3] {
        let (started, is_released) = (SharedLog::default(), SharedCell::default());
        let harness = TestHarness::threaded(move |builder| {
            builder.inbox(make_blocking_inbox(started, is_released).max_concurrent_calls(limit))
        });
        harness.accept_all(make_ids(6).iter().map(|id| make_envelope(id)));
        started.wait_for_count(limit);
        assert_matches!(harness.wait_idle(20 * MILLISECOND), Err(Error::TimedOut));
        assert_eq!((harness.get_queue_stats(INBOX).active, started.count()), (limit, limit));
        is_released.set(true);
        harness.run_until_idle();
        assert_eq!(started.count(), 6);
    }
}

#[test]
fn a_lower_concurrency_takes_effect_while_there_is_still_a_backlog() -> Result<()> {
    let (started, is_old_released, is_new_released) =
        (SharedLog::default(), SharedCell::default(), SharedCell::default());
    let harness = TestHarness::threaded(move |builder| {
        builder.inbox(make_blocking_inbox(started, is_old_released).max_concurrent_calls(4))
    });
    harness.accept_all(make_ids(10).iter().map(|id| make_envelope(id)));
    started.wait_for_count(4);
    harness.add_inbox(make_blocking_inbox(started, is_new_released))?;
    is_old_released.set(true);
    wait_until(|| harness.stats().pending() == 6 && started.count() > 4);
    assert_matches!(harness.wait_idle(50 * MILLISECOND), Err(Error::TimedOut));
    assert_eq!(started.count(), 5);
    is_new_released.set(true);
    harness.run_until_idle();
    Ok(())
}

#[test]
fn a_rate_limit_spaces_messages_and_holds_no_lease_while_waiting() {
    let calls = SharedLog::default();
    let harness = TestHarness::with_inbox(move || {
        let inbox = Inbox::new(INBOX).rate_limit(2, 20 * MINUTE).max_concurrent_calls(4);
        inbox.on_any(move |_, context| {
            calls.push((context.now(), context.attempt()));
            Ok(())
        })
    });
    let start = harness.now();
    harness.accept_all(["a", "b", "c"].map(make_envelope));
    harness.advance(MINUTE);
    assert_eq!(
        (harness.get_queue_stats(INBOX).pending, harness.get_queue_stats(INBOX).active),
        (2, 0)
    );
    harness.advance(HOUR);
    assert_eq!(calls.take(), [0, 10, 20].map(|minutes| (start + minutes * MINUTE, 1)));
}

#[test]
fn an_idle_engine_does_not_poll() {
    let harness = TestHarness::new(|builder| {
        builder
            .inbox(Inbox::new(INBOX).on_any(increment_id_counter))
            .destination(DESTINATION, MockTransport::accepting())
    });
    harness.accept_all([
        make_envelope("a"),
        make_envelope("later").with_deliver_at(harness.now() + DAY),
    ]);
    harness.commit_sends([make_envelope("b")]);
    harness.advance(10 * MINUTE);
    for _ in 0..100 {
        harness.sim.skip(MINUTE);
        assert!(!harness.sim.step());
    }
}

#[test]
fn without_auto_complete_a_handler_must_settle() {
    let harness = TestHarness::with_inbox(|| {
        Inbox::new(INBOX).auto_complete(false).on_any(|message, context| {
            match message.id().as_str() {
                "completed" => context.complete(),
                "deferred" => context.defer(),
                _ => {}
            }
            increment_id_counter(message, context)
        })
    });
    let ids = ["completed", "deferred", "unsettled"];
    harness.accept_all(ids.map(make_envelope));
    harness.run_until_idle();
    assert_eq!(ids.map(|id| harness.get_counter(id)), [1, 0, 0]);
    assert_eq!(harness.get_inbox_entry("deferred").status, Status::Deferred);
    let unsettled = harness.get_inbox_entry("unsettled");
    assert_eq!((unsettled.status, unsettled.attempts), (Status::Retrying, 1));
}

#[test]
fn a_handler_stuck_for_five_minutes_loses_its_lease_its_view_and_its_commit() {
    let (tokens, is_released, late_reads) =
        (SharedLog::default(), SharedCell::default(), SharedLog::default());
    let harness = TestHarness::threaded(move |builder| {
        builder.inbox(Inbox::new(INBOX).on_any(move |_, context| {
            let attempt = context.attempt();
            increment_counter(context, &format!("attempt {attempt}"))?;
            if attempt == 1 {
                tokens.push(context.cancellation().clone());
                is_released.wait();
                late_reads.push(context.get(COUNTERS, "other"));
            }
            Ok(())
        }))
    });
    harness.accept_all([make_envelope("a")]);
    tokens.wait_for_count(1);
    let token = tokens.take().remove(0);
    harness.sim.skip(5 * MINUTE - SECOND);
    assert!(!token.wait_timeout(20 * MILLISECOND));
    harness.sim.skip(SECOND);
    assert!(token.wait_timeout(TEST_TIMEOUT));

    wait_until(|| harness.get_inbox_entry("a").attempts == 1);
    harness.sim.skip(2 * SECOND);
    harness.run_until_idle();
    is_released.set(true);
    late_reads.wait_for_count(1);
    assert_matches!(late_reads.take()[..], [Err(Error::LeaseEnded)]);
    harness.run_until_idle();
    assert_eq!((harness.get_counter("attempt 1"), harness.get_counter("attempt 2")), (0, 1));
}

#[test]
fn the_error_callback_receives_the_store_queue_id_and_error_of_each_failure() {
    let incidents = SharedLog::default();
    let harness = TestHarness::new(move |builder| {
        let inbox = Inbox::new(INBOX).max_attempts(2).on_any(|_, _| Err("no stock".into()));
        builder.inbox(inbox).on_error(move |incident| {
            assert_eq!(
                (incident.store, incident.queue, incident.action),
                (STORE.as_ref(), INBOX, Action::Handle)
            );
            incidents.push((incident.id.cloned(), incident.error.to_owned()));
        })
    });
    harness.accept_all([make_envelope("a")]);
    harness.advance(MINUTE);
    assert_eq!(incidents.take(), vec![(Some(parse_id("a")), "no stock".to_owned()); 2]);
}

#[test]
fn a_paused_inbox_accepts_messages_and_handles_none_until_it_is_resumed() -> Result<()> {
    let mut harness = TestHarness::with_inbox(|| Inbox::new(INBOX).on_any(increment_id_counter));
    harness.pause(INBOX)?;
    harness.accept_all([make_envelope("a")]);
    harness.crash();
    harness.advance(DAY);
    assert_eq!(harness.get_inbox_entry("a").attempts, 0);
    harness.resume(INBOX)?;
    harness.run_until_idle();
    assert_eq!(harness.get_counter("a"), 1);
    Ok(())
}
