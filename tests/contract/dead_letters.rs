//! Keeping, listing, trimming and replaying dead letters.

use onceward::{Answer, Builder, DeadReason, Filter, Inbox, QueueKind, Reject, Replay, Result};

use crate::fixture::*;

fn add_rejecting_queues(builder: Builder) -> Builder {
    let inbox = Inbox::new(INBOX)
        .on_any(|message, _| Err(Reject::new(format!("bad {}", message.id())).into()));
    builder.inbox(inbox).destination(DESTINATION, MockTransport::with_report(Answer::Expired))
}

/// Delivers each of `ids` one hour apart, so that the handler dead-letters it.
fn create_dead_letters(harness: &TestHarness, ids: &[&str]) {
    for id in ids {
        harness.accept_all([make_envelope(id).with_subject(id[..1].to_owned())]);
        harness.advance(HOUR);
    }
}

fn list_ids(harness: &TestHarness, filter: Filter) -> Vec<String> {
    harness
        .list_dead_letters(filter)
        .iter()
        .map(|dead_letter| dead_letter.message.id().to_string())
        .collect()
}

#[test]
fn a_dead_letter_keeps_its_message_and_history_until_it_is_discarded() -> Result<()> {
    let mut harness = TestHarness::with_inbox(|| {
        let inbox = Inbox::new(INBOX).max_attempts(2);
        inbox.on_any(|_, context| Err(format!("failure {}", context.attempt()).into()))
    });
    let (start, envelope) = (harness.now(), make_keyed_envelope("a", "k").with_header("h", "v"));
    harness.accept_all([envelope.clone()]);
    harness.advance(3650 * DAY);
    harness.crash();
    let dead_letter = harness.expect_one_dead_letter("a", DeadReason::RetriesExhausted);
    assert_eq!(dead_letter.message, envelope.sent_at(start));
    assert_eq!((dead_letter.attempts, dead_letter.last_error.as_deref()), (2, Some("failure 2")));
    assert_eq!(dead_letter.first_failed_at, Some(start));
    assert!(dead_letter.key.died_at() > start && dead_letter.key.died_at() < start + 2 * SECOND);

    let key = dead_letter.key.to_string().parse()?;
    assert_eq!(harness.snapshot()?.dead_letter(&key)?, Some(dead_letter));
    let discard = || harness.transact(|tx| tx.discard(&key));
    assert_eq!((discard()?, discard()?), (true, false));
    harness.assert_empty();
    Ok(())
}

#[test]
fn filters_restrict_and_paginate_a_listing() -> Result<()> {
    let (harness, all) = (TestHarness::new(add_rejecting_queues), Filter::all);
    let start = harness.now();
    create_dead_letters(&harness, &["a/1", "ab", "b"]);
    harness.commit_sends([make_envelope("sent")]);
    harness.run_until_idle();
    let first = harness.list_dead_letters(all()).remove(0).key;
    for (filter, expected) in [
        (all(), &["a/1", "ab", "b", "sent"][..]),
        (all().kind(QueueKind::Outbox), &["sent"]),
        (all().queue(INBOX), &["a/1", "ab", "b"]),
        (all().under(parse_id("a")), &["a/1"]),
        (all().subject("a"), &["a/1", "ab"]),
        (all().error_contains("bad b"), &["b"]),
        (all().since(start + HOUR).before(start + 2 * HOUR), &["ab"]),
        (all().queue(INBOX).since(start + HOUR).before(start + 2 * HOUR), &["ab"]),
        (all().after(first), &["ab", "b", "sent"]),
    ] {
        assert_eq!(list_ids(&harness, filter.clone()), expected, "{filter:?}");
    }
    assert_eq!(harness.discard_all(all().subject("a"))?, 2);
    assert_eq!(list_ids(&harness, all()), ["b", "sent"]);
    Ok(())
}

#[test]
fn dead_letters_are_trimmed_by_count_or_age_if_configured() {
    let by_count = TestHarness::new(|builder| add_rejecting_queues(builder).max_dead_letters(2));
    create_dead_letters(&by_count, &["a", "b", "c"]);
    assert_eq!(list_ids(&by_count, Filter::all()), ["b", "c"]);

    let by_age =
        TestHarness::new(|builder| add_rejecting_queues(builder).max_dead_letter_age(150 * MINUTE));
    create_dead_letters(&by_age, &["a", "b", "c"]);
    assert_eq!(list_ids(&by_age, Filter::all()), ["b", "c"]);
    by_age.advance(2 * HOUR);
    by_age.assert_empty();
}

#[test]
fn an_inbox_replay_is_one_commit_and_needs_no_admission() -> Result<()> {
    let harness = TestHarness::new(add_rejecting_queues);
    create_dead_letters(&harness, &["remembered"]);
    harness.advance(8 * DAY);
    create_dead_letters(&harness, &["second"]);
    harness.add_inbox(Inbox::new(INBOX).pull())?;
    for dead_letter in harness.list_dead_letters(Filter::all()) {
        let commits = harness.stats().commits;
        assert!(harness.transact(|tx| tx.replay(&dead_letter.key, Replay::AsSent))?);
        assert_eq!(harness.stats().commits, commits + 1);
        assert_eq!(harness.get_inbox_entry(dead_letter.message.id().as_str()).attempts, 0);
    }
    assert_eq!(harness.drain_inbox(), ["remembered", "second"]);
    harness.assert_empty();
    Ok(())
}

#[test]
fn replay_all_visits_each_dead_letter_once_even_if_it_is_dead_lettered_again() -> Result<()> {
    let harness = TestHarness::new(add_rejecting_queues);
    create_dead_letters(&harness, &["a", "b"]);
    assert_eq!(harness.replay_all(Filter::all(), Replay::AsSent)?, 2);
    assert_eq!((harness.stats().pending(), harness.stats().dead), (2, 0));
    harness.run_until_idle();
    assert_eq!(list_ids(&harness, Filter::all()), ["a", "b"]);
    Ok(())
}

#[test]
fn a_replayed_send_gets_a_new_retry_timeout_and_keeps_its_sent_at_unless_replayed_as_new()
-> Result<()> {
    for replay_mode in [Replay::AsSent, Replay::AsNew] {
        let (transport, earlier_reasons) = (MockTransport::failing(), SharedLog::default());
        let harness = TestHarness::new(move |builder| {
            let destination = transport.make_destination().retry_timeout(10 * MINUTE);
            builder.destination_with(destination).on_retired(move |retirement, _| {
                earlier_reasons.push(retirement.earlier.clone());
                Ok(())
            })
        });
        let first_sent_at = harness.now();
        harness.commit_sends([make_envelope("a")]);
        harness.advance(DAY);
        let sent_at = if replay_mode == Replay::AsNew { harness.now() } else { first_sent_at };
        assert_eq!(harness.replay_all(Filter::all(), replay_mode)?, 1);
        harness.advance(8 * MINUTE);
        transport.set_report(Answer::Accepted);
        harness.advance(2 * MINUTE);
        assert_eq!(
            transport.attempted.take().pop().unwrap().message,
            make_envelope("a").sent_at(sent_at)
        );
        assert_eq!(earlier_reasons.take(), [None, Some(DeadReason::RetriesExhausted)]);
        harness.assert_empty();
    }
    Ok(())
}
