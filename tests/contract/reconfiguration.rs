//! Restarts with a configuration that is late, different or missing.

use std::assert_matches;

use onceward::{Action, DeadReason, Destination, Error, Inbox, JournalChange, Result};

use crate::fixture::*;

#[test]
fn the_stored_retry_timeout_applies_until_the_destination_is_configured_again() -> Result<()> {
    let mut harness = TestHarness::new(|builder| builder.window(HOUR));
    harness.add_destination(Destination::new(DESTINATION).retry_timeout(5 * DAY))?;
    harness.commit_sends([make_envelope("a")]);
    harness.advance(2 * HOUR);
    harness.restart();
    harness.advance(DAY);
    harness.add_destination(Destination::new(DESTINATION))?;
    harness.advance(3 * DAY);
    assert_eq!(harness.get_outbox_entry("a").attempts, 0);
    harness.advance(DAY);
    harness.expect_one_dead_letter("a", DeadReason::RetriesExhausted);

    harness.commit_sends([make_envelope("b")]);
    harness.add_destination(MockTransport::failing().make_destination())?;
    harness.advance(HOUR);
    assert_eq!(harness.stats().dead, 2);
    Ok(())
}

#[test]
fn a_name_with_a_backlog_cannot_change_between_inbox_and_destination() -> Result<()> {
    let harness = TestHarness::with_pull_inbox();
    harness.add_destination(Destination::new(DESTINATION))?;
    harness.commit_sends([make_envelope("a")]);
    let added = harness.add_inbox(Inbox::new(DESTINATION).pull());
    assert_matches!(added, Err(Error::InvalidOptions(text)) if text.contains(DESTINATION));

    // This send waits in the outbox of the stopped inbox.
    harness.stop_inbox(INBOX, SECOND)?;
    harness.commit_sends_to(INBOX, [make_envelope("b")]);
    let added = harness.add_destination(Destination::new(INBOX));
    assert_matches!(added, Err(Error::InvalidOptions(text)) if text.contains(INBOX));

    harness.transact(|tx| tx.withdraw(DESTINATION, &parse_id("a")))?;
    harness.add_inbox(Inbox::new(DESTINATION).pull())
}

#[test]
fn due_messages_for_a_name_that_is_not_configured_are_reported_once() -> Result<()> {
    let incidents = SharedLog::default();
    let mut harness = TestHarness::new(move |builder| {
        builder
            .on_error(move |incident| incidents.push((incident.queue.to_owned(), incident.action)))
    });
    for name in ["renamed", "timers", "late", "paused", "empty"] {
        harness.add_inbox(Inbox::new(name).pull())?;
    }
    harness.add_destination(Destination::new(DESTINATION))?;
    for name in ["renamed", "late", "paused", DESTINATION] {
        harness.commit_sends_to(name, [make_envelope("a")]);
    }
    harness.commit_sends_to("timers", [make_envelope("a").with_deliver_at(harness.now() + DAY)]);
    harness.pause("paused")?;
    harness.restart();
    harness.advance(SECOND);
    harness.add_inbox(Inbox::new("late").pull())?;
    harness.advance(5 * SECOND);
    let mut reported = incidents.take();
    reported.sort_by_key(|(name, _)| name.clone());
    assert_eq!(reported, [("renamed".into(), Action::Handle), (DESTINATION.into(), Action::Send)]);

    harness.commit_sends_to("empty", [make_envelope("a")]);
    harness.advance(2 * DAY);
    assert_eq!(
        incidents.take(),
        [("empty".into(), Action::Send), ("timers".into(), Action::Handle)]
    );
    Ok(())
}

#[test]
fn a_rate_limit_holds_across_restarts_crashes_and_replacement() -> Result<()> {
    let handled = SharedLog::default();
    let make_inbox = move || make_logging_inbox(INBOX, handled).rate_limit(1, HOUR);
    let mut harness = TestHarness::with_inbox(make_inbox);
    harness.commit_sends_to(INBOX, make_ids(10).iter().map(|id| make_envelope(id)));
    for _ in 0..3 {
        harness.advance(SECOND);
        harness.restart();
        harness.advance(SECOND);
        harness.crash();
        harness.advance(SECOND);
        harness.add_inbox(make_inbox())?;
    }
    harness.advance(HOUR - 10 * SECOND);
    assert_eq!(handled.count(), 1);
    harness.advance(2 * SECOND);
    assert_eq!(handled.count(), 2);
    Ok(())
}

#[test]
fn a_rate_limited_handler_is_not_called_before_its_token_is_durable() -> Result<()> {
    let handled = SharedLog::default();
    let mut harness =
        TestHarness::with_inbox(move || make_logging_inbox(INBOX, handled).rate_limit(1, HOUR));
    harness.commit_sends_to(INBOX, ["a", "b"].map(make_envelope));
    harness.fail_next_commit();
    harness.advance(2 * HOUR);
    assert_eq!(handled.take(), ["a"]);
    harness.restart();
    Ok(())
}

#[test]
fn a_pull_inbox_limits_its_leases_only_if_max_concurrent_calls_is_set() -> Result<()> {
    for (limit, expected) in [(Some(2), 2), (None, 50)] {
        let harness = TestHarness::with_inbox(move || {
            limit.into_iter().fold(Inbox::new(INBOX).pull(), Inbox::max_concurrent_calls)
        });
        harness.commit_sends_to(INBOX, make_ids(50).iter().map(|id| make_envelope(id)));
        assert_eq!(harness.puller(INBOX)?.receive_batch(100, SECOND)?.len(), expected);
    }
    Ok(())
}

#[test]
fn a_consumer_at_the_lease_limit_is_woken_when_a_lease_ends() -> Result<()> {
    let harness = TestHarness::with_inbox(|| Inbox::new(INBOX).pull().max_concurrent_calls(1));
    harness.accept_all(["deferred", "a", "b"].map(make_envelope));
    let (puller, deferred) = (harness.puller(INBOX)?, harness.lease_next());
    harness.transact(|tx| tx.defer(&deferred))?;
    let first = harness.lease_next();
    assert_matches!(puller.receive_deferred(deferred.id()), Err(Error::Busy));
    let second = ManualFuture::expect_pending(puller.receive_async());
    harness.transact(|tx| tx.complete(&first))?;
    assert_eq!(second.expect_ready()?.id(), &parse_id("b"));
    Ok(())
}

#[test]
fn the_journal_records_starts_stops_and_destinations() -> Result<()> {
    let harness =
        TestHarness::new(|builder| builder.destination(DESTINATION, MockTransport::accepting()));
    harness.close()?;
    let mut changes = Vec::new();
    harness.sim.builder(STORE).read_journal(|record| {
        changes.extend(record.changes);
        std::ops::ControlFlow::Continue(())
    })?;
    let listed =
        JournalChange::Listed { name: DESTINATION.into(), is_destination: true, is_paused: false };
    assert_eq!(changes, [JournalChange::Started, listed, JournalChange::Stopped]);
    Ok(())
}
