//! Sinks: callbacks that process a message inside the transaction that accepts it.

use std::assert_matches;

use onceward::{Answer, DeadReason, Error, Failure, Filter, Inbox, Reject, Result, SinkAnswer};

use crate::fixture::*;

type SinkResultFn = fn() -> Result<SinkAnswer, Failure>;

/// Opens an engine whose sink increments the counter of each id, then returns `sink_result()`.
fn open_harness(sink_result: SinkResultFn) -> (TestHarness, SharedCell<SinkResultFn>) {
    let sink_result = SharedCell::new(sink_result);
    let harness = TestHarness::with_inbox(move || {
        Inbox::new(INBOX).sink_match(
            |_| true,
            move |message, context| {
                increment_counter(context, message.id().as_str())?;
                sink_result.get()()
            },
        )
    });
    (harness, sink_result)
}

fn make_rejection() -> Reject {
    Reject::new("overdrawn").with_code(402)
}

#[test]
fn acceptance_and_a_sinks_writes_share_one_commit_even_for_a_scheduled_message() {
    let (harness, _) = open_harness(|| Ok(SinkAnswer::Accepted));
    let commits = harness.stats().commits;
    harness.accept_all([make_envelope("a").with_deliver_at(harness.now() + DAY)]);
    assert_eq!((harness.get_counter("a"), harness.stats().commits), (1, commits + 1));
    assert_eq!(
        (harness.deliver_now(make_envelope("a")), harness.get_counter("a")),
        (Answer::Duplicate, 1)
    );
    harness.assert_empty();
}

#[test]
fn a_sink_that_does_not_accept_a_message_commits_nothing_and_is_called_again() {
    let cases: [(SinkResultFn, Option<Answer>); 4] = [
        (|| Ok(SinkAnswer::Duplicate), Some(Answer::Duplicate)),
        (|| Ok(SinkAnswer::Backpressured), Some(Answer::Backpressured)),
        (|| Err("broken".into()), None),
        (|| panic!("broken"), None),
    ];
    for (first_result, expected) in cases {
        let (harness, sink_result) = open_harness(first_result);
        match harness.deliver(INBOX, make_envelope("a").sent_at(harness.now())) {
            Err(Error::Callback { error, .. }) => {
                assert!(expected.is_none() && error.contains("broken"))
            }
            result => assert_eq!(Some(result.unwrap()), expected),
        }
        sink_result.set(|| Ok(SinkAnswer::Accepted));
        harness.accept_all([make_envelope("a")]);
        assert_eq!(harness.get_counter("a"), 1);
        harness.assert_empty();
    }
}

#[test]
fn a_sinks_rejection_commits_its_writes_and_is_repeated_with_reason_and_code() {
    let (mut harness, sink_result) =
        open_harness(|| Ok(SinkAnswer::DeadLettered(make_rejection())));
    assert_eq!(harness.deliver_now(make_envelope("a")), Answer::DeadLettered(make_rejection()));
    sink_result.set(|| Ok(SinkAnswer::Accepted));
    for _ in 0..3 {
        harness.crash();
        harness.advance(5 * DAY);
        assert_eq!(harness.deliver_now(make_envelope("a")), Answer::DeadLettered(make_rejection()));
    }
    assert_eq!(harness.get_counter("a"), 1);
    harness.expect_one_dead_letter("a", DeadReason::Rejected(make_rejection()));
}

#[test]
fn a_sink_that_fails_with_a_rejection_has_its_writes_rolled_back() {
    let (harness, _) = open_harness(|| Err(make_rejection().into()));
    for _ in 0..2 {
        assert_eq!(harness.deliver_now(make_envelope("a")), Answer::DeadLettered(make_rejection()));
    }
    assert_eq!(harness.get_counter("a"), 0);
    harness.expect_one_dead_letter("a", DeadReason::Rejected(make_rejection()));
}

#[test]
fn unbounded_sink_recursion_fails_without_overflowing_the_stack() {
    let harness = TestHarness::with_inbox(|| {
        Inbox::new(INBOX).sink_match(
            |_| true,
            |message, context| {
                context.send(INBOX, onceward::Envelope::new(message.id().child("x")?, ""))?;
                Ok(SinkAnswer::Accepted)
            },
        )
    });
    let result = harness.deliver(INBOX, make_envelope("a").sent_at(harness.now()));
    assert_matches!(result, Err(Error::Callback { error, .. }) if error.contains("nested"));
    assert_eq!(harness.stats().remembered_ids, 0);
}

#[test]
fn a_sink_that_cancels_its_own_send_removes_it_once() -> Result<()> {
    let harness = TestHarness::with_pull_inbox();
    harness.stop_inbox(INBOX, SECOND)?;
    harness.commit_sends_to(INBOX, [make_envelope("a"), make_envelope("b")]);
    harness.add_inbox(Inbox::new(INBOX).sink_match(
        |_| true,
        |message, context| {
            assert!(context.cancel(INBOX, message.id())?);
            increment_counter(context, "taken")?;
            Ok(SinkAnswer::Accepted)
        },
    ))?;
    harness.run_until_idle();
    assert_eq!((harness.get_counter("taken"), harness.stats().pending()), (2, 0));
    Ok(())
}

#[test]
fn no_delivery_bypasses_a_sink_while_its_inbox_is_stopped_and_added() -> Result<()> {
    let inbox =
        || Inbox::new(INBOX).pull().sink_match(|_| true, |_, _| Ok(SinkAnswer::Backpressured));
    let harness = TestHarness::threaded(move |builder| builder.inbox(inbox()));
    std::thread::scope(|scope| {
        let restart =
            |_| harness.stop_inbox(INBOX, SECOND).and_then(|()| harness.add_inbox(inbox()));
        let restarts = scope.spawn(move || (0..2000).try_for_each(restart));
        while !restarts.is_finished() {
            assert_ne!(harness.deliver_now(make_envelope("a")), Answer::Accepted);
        }
        restarts.join().unwrap()
    })
}

#[test]
fn a_paused_inbox_runs_no_sink_and_grants_no_deferred_lease() -> Result<()> {
    let calls = SharedLog::default();
    let harness = TestHarness::with_inbox(move || {
        Inbox::new(INBOX).pull().rate_limit(1, HOUR).sink_match(
            |message| message.payload() != "deferred",
            move |_, _| {
                calls.push(());
                Ok(SinkAnswer::Accepted)
            },
        )
    });
    harness.accept_all([make_envelope("deferred")]);
    let lease = harness.lease_next();
    harness.transact(|tx| tx.defer(&lease))?;
    harness.pause(INBOX)?;
    harness.deliver_now(make_envelope("a"));
    harness.deliver_now(make_envelope("b"));
    let is_leased =
        matches!(harness.puller(INBOX)?.receive_deferred(&parse_id("deferred")), Ok(Some(_)));
    assert_eq!((calls.count(), is_leased), (0, false));
    Ok(())
}

#[test]
fn a_paused_inbox_accepts_a_buffered_publish_that_matches_no_sink() -> Result<()> {
    let harness = TestHarness::with_inbox(|| {
        Inbox::new(INBOX).pull().sink_match(|_| false, |_, _| Ok(SinkAnswer::Accepted))
    });
    harness.pause(INBOX)?;
    harness.transact(|tx| {
        drop(tx.publish_acknowledged(TOPIC, make_envelope("buffered"), HOUR)?);
        tx.subscribe(TOPIC, INBOX)
    })?;
    harness.run_until_idle();
    harness.transact(|tx| tx.publish(TOPIC, make_envelope("plain")))?;
    harness.commit_sends_to(INBOX, [make_envelope("direct")]);
    harness.advance(7 * DAY);
    harness.run_until_idle();
    let reasons: Vec<_> =
        harness.list_dead_letters(Filter::all()).into_iter().map(|it| it.reason).collect();
    assert_eq!(reasons, [], "{:?}", harness.stats().pending());
    Ok(())
}

#[test]
fn a_full_inbox_runs_its_sink_for_a_publish_after_a_buffered_publish() -> Result<()> {
    let calls = SharedLog::default();
    let harness = TestHarness::with_inbox(move || {
        Inbox::new(INBOX).pull().capacity(1).sink_match(
            |message| message.payload() != "queued",
            move |_, _| {
                calls.push(());
                Ok(SinkAnswer::Accepted)
            },
        )
    });
    harness.accept_all([make_envelope("queued")]);
    harness.transact(|tx| {
        drop(tx.publish_acknowledged(TOPIC, make_envelope("buffered"), HOUR)?);
        tx.subscribe(TOPIC, INBOX)
    })?;
    harness.run_until_idle();
    harness.transact(|tx| tx.publish(TOPIC, make_envelope("plain")))?;
    harness.advance(HOUR);
    assert_eq!(calls.count(), 2);
    Ok(())
}
