//! Choosing a handler, committing its work, and retrying it.

use std::time::Duration;

use onceward::{
    Answer, Backoff, ByteTable, DeadReason, Failure, Inbox, Reject, Result, Table, Timestamp,
};

use crate::fixture::*;

/// Returns an inbox whose handler appends the time to `calls` and fails.
fn make_failing_inbox(calls: SharedLog<Timestamp>) -> Inbox {
    Inbox::new(INBOX).on_any(move |_, context| {
        calls.push(context.now());
        Err(format!("failure {}", context.attempt()).into())
    })
}

/// Asserts that the delays between `times` double from 1 s to 64 s, minus up to 25% of jitter.
#[track_caller]
fn assert_spaced_by_backoff(times: &[Timestamp]) {
    for (doublings, pair) in times.windows(2).enumerate() {
        let (delay, max_delay) = (pair[1].since(pair[0]), SECOND * (1 << doublings.min(6)));
        assert!(
            (max_delay * 3 / 4..=max_delay + MILLISECOND).contains(&delay),
            "{delay:?} for {max_delay:?}"
        );
    }
}

#[test]
fn the_first_handler_that_matches_is_the_one_that_runs() {
    let harness = TestHarness::with_inbox(|| {
        Inbox::new(INBOX)
            .on_match(
                |message| message.payload() == "a",
                |_, context| Ok(increment_counter(context, "first")?),
            )
            .on_match(
                |message| message.payload() != "c",
                |_, context| Ok(increment_counter(context, "second")?),
            )
            .on_any(|_, context| Ok(increment_counter(context, "last")?))
    });
    harness.accept_all(["a", "b", "c"].map(make_envelope));
    harness.run_until_idle();
    assert_eq!(["first", "second", "last"].map(|key| harness.get_counter(key)), [1; 3]);
}

#[test]
fn a_handlers_writes_and_sends_commit_only_with_its_completion() {
    let transport = MockTransport::accepting();
    let harness = TestHarness::new(move |builder| {
        let inbox = Inbox::new(INBOX).on_any(|message, context| {
            let attempt = context.attempt();
            increment_id_counter(message, context)?;
            context.send(DESTINATION, make_envelope(&format!("attempt-{attempt}")))?;
            match attempt {
                1 => Err("a fault".into()),
                2 => panic!("a bug"),
                _ => Ok(()),
            }
        });
        builder.inbox(inbox).destination(DESTINATION, transport)
    });
    harness.accept_all([make_envelope("a")]);
    harness.advance(2 * SECOND);
    assert_eq!(harness.get_inbox_entry("a").last_error.as_deref(), Some("panicked: a bug"));
    assert_eq!((harness.get_counter("a"), harness.stats().outbox_pending), (0, 0));
    harness.advance(MINUTE);
    assert_eq!((harness.get_counter("a"), transport.take_ids()), (1, vec!["attempt-3".to_owned()]));
    harness.assert_empty();
}

#[test]
fn a_handlers_rejection_dead_letters_immediately_and_is_not_returned_to_duplicates() {
    let harness = TestHarness::with_inbox(|| {
        Inbox::new(INBOX).on_any(|message, context| {
            increment_id_counter(message, context)?;
            Err(Reject::new("no stock").with_code(7).into())
        })
    });
    harness.accept_all([make_envelope("a")]);
    harness.run_until_idle();
    harness.expect_one_dead_letter("a", DeadReason::Rejected(Reject::new("no stock").with_code(7)));
    assert_eq!(
        (harness.get_counter("a"), harness.deliver_now(make_envelope("a"))),
        (0, Answer::Duplicate)
    );
}

#[test]
fn a_message_that_no_handler_matches_is_retried_and_the_error_names_its_subject() -> Result<()> {
    let harness =
        TestHarness::with_inbox(|| Inbox::new(INBOX).on_match(|_| false, increment_id_counter));
    harness.accept_all([make_envelope("a").with_subject("refund"), make_envelope("b")]);
    harness.run_until_idle();
    assert!(harness.get_inbox_entry("a").last_error.unwrap().contains("\"refund\""));
    assert!(harness.get_inbox_entry("b").last_error.unwrap().contains("no subject"));

    harness.add_inbox(Inbox::new(INBOX).on_any(increment_id_counter))?;
    harness.advance(2 * SECOND);
    assert_eq!((harness.get_counter("a"), harness.get_counter("b")), (1, 1));
    Ok(())
}

#[test]
fn a_failing_handler_is_retried_for_six_hours_from_its_first_failure() -> Result<()> {
    let calls = SharedLog::default();
    let harness = TestHarness::with_inbox(move || make_failing_inbox(calls));
    harness.accept_all([make_envelope("a").with_deliver_at(harness.now() + DAY)]);
    harness.advance(DAY + 6 * HOUR - SECOND);
    assert_eq!(harness.stats().dead, 0);
    harness.advance(66 * SECOND);
    assert_eq!(
        harness.expect_one_dead_letter("a", DeadReason::RetriesExhausted).attempts as usize,
        calls.count()
    );
    assert!(calls.count() > 310);
    assert_spaced_by_backoff(&calls.take());
    Ok(())
}

#[test]
fn an_attempt_limit_counts_across_a_restart_and_the_engine_idles_between_attempts() {
    let calls = SharedLog::default();
    let mut harness = TestHarness::with_inbox(move || make_failing_inbox(calls).max_attempts(5));
    harness.accept_all([make_envelope("a")]);
    harness.advance(4 * SECOND);
    assert_eq!(calls.count(), 3);
    harness.crash();
    harness.run_until_idle();
    harness.sim.skip(SECOND / 2);
    assert!(!harness.sim.step(), "a task ran before the next attempt was due");
    harness.advance(HOUR);
    assert_eq!(
        (harness.expect_one_dead_letter("a", DeadReason::RetriesExhausted).attempts, calls.count()),
        (5, 5)
    );
    assert_spaced_by_backoff(&calls.take());
}

#[test]
fn the_backoff_of_a_slow_handler_starts_at_its_failure() {
    let sim = onceward::testing::Sim::new(1);
    let clock = SharedCell::new(sim.clock().clone());
    let harness = TestHarness::with_sim(&sim, move |builder| {
        builder.inbox(Inbox::new(INBOX).on_any(move |_, _| {
            clock.get().advance(2 * MINUTE);
            Err("slow".into())
        }))
    });
    harness.accept_all([make_envelope("a")]);
    harness.run_until_idle();
    let pending = harness.get_inbox_entry("a");
    assert_eq!(pending.attempts, 1);
    assert!(pending.due_at > harness.now() && pending.due_at <= harness.now() + SECOND);
}

#[test]
fn the_maximum_backoff_saturates_the_due_time() {
    let calls = SharedLog::default();
    let max_backoff = Backoff::new(Duration::MAX, Duration::MAX);
    let harness = TestHarness::with_inbox(move || make_failing_inbox(calls).backoff(max_backoff));
    harness.accept_all([make_envelope("a")]);
    harness.advance(365 * DAY);
    assert_eq!((calls.count(), harness.get_inbox_entry("a").due_at), (1, Timestamp::MAX));
}

#[test]
fn a_conflict_runs_the_handler_again_as_the_same_attempt() {
    let (attempts, engine) = (SharedLog::default(), SharedCell::<onceward::WeakEngine>::default());
    let harness = TestHarness::with_inbox(move || {
        Inbox::new(INBOX).max_attempts(1).on_any(move |message, context| {
            attempts.push(context.attempt());
            increment_id_counter(message, context)?;
            if attempts.count() == 1 {
                engine.get().upgrade().unwrap().transact(|other| increment_counter(other, "a"))?;
            }
            Ok(())
        })
    });
    engine.set(harness.downgrade());
    harness.accept_all([make_envelope("a")]);
    harness.run_until_idle();
    assert_eq!((attempts.take(), harness.get_counter("a")), (vec![1, 1], 2));
    harness.assert_empty();
}

#[test]
fn a_completion_that_cannot_be_written_is_retried_with_backoff_and_counts_no_attempt() {
    const BLOBS: ByteTable = Table::new("blobs");
    let attempts = SharedLog::default();
    let harness = TestHarness::with_inbox(move || {
        Inbox::new(INBOX).on_any(move |message, context| -> Result<(), Failure> {
            attempts.push(context.attempt());
            context.put(BLOBS, b"larger than the journal's free space", &vec![1; 2 << 20])?;
            increment_id_counter(message, context)
        })
    });
    harness.run_until_idle();
    harness.accept_all([make_envelope("a")]);
    harness.sim.disk().set_capacity(Some(harness.sim.disk().used()));
    harness.advance(5 * SECOND);
    assert!((2..=6).contains(&attempts.count()), "{:?}", attempts.get());
    assert_eq!((harness.get_counter("a"), harness.get_inbox_entry("a").attempts), (0, 0));

    harness.sim.disk().set_capacity(None);
    harness.advance(5 * SECOND);
    assert_eq!((harness.get_counter("a"), attempts.take().pop()), (1, Some(1)));
}
