//! Expiry of deduplication records, and the admission floor that rejects a repeat after expiry.

use onceward::{Answer, Inbox, InboxMessage, Result};

use crate::fixture::*;

/// Opens an engine, and returns it after it has handled one message.
fn open_and_handle_one_message() -> (TestHarness, InboxMessage) {
    let harness = TestHarness::with_inbox(|| Inbox::new(INBOX).on_any(increment_id_counter));
    let message = make_envelope("a").sent_at(harness.now());
    harness.accept_all([make_envelope("a")]);
    harness.run_until_idle();
    (harness, message)
}

#[test]
fn a_record_is_kept_for_the_window_and_removed_soon_after_on_an_idle_store() -> Result<()> {
    let (harness, message) = open_and_handle_one_message();
    // The window plus its margin of 1/128.
    harness.advance(7 * DAY + 7 * DAY / 128 - SECOND);
    assert_eq!(harness.deliver(INBOX, &message)?, Answer::Duplicate);
    harness.advance(2 * MINUTE);
    assert_eq!(harness.stats().remembered_ids, 0);
    assert_eq!(harness.deliver(INBOX, &message)?, Answer::Expired);
    harness.run_until_idle();
    assert_eq!(harness.get_counter("a"), 1);
    Ok(())
}

#[test]
fn a_later_sent_at_extends_a_record() -> Result<()> {
    let (harness, first) = open_and_handle_one_message();
    harness.advance(5 * DAY);
    let repeat = make_envelope("a").sent_at(harness.now());
    assert_eq!(harness.deliver(INBOX, &repeat)?, Answer::Duplicate);
    assert_eq!(harness.deliver(INBOX, &first)?, Answer::Duplicate);
    harness.advance(6 * DAY);
    assert_eq!(harness.deliver(INBOX, &repeat)?, Answer::Duplicate);
    harness.advance(2 * DAY);
    assert_eq!(harness.deliver(INBOX, &repeat)?, Answer::Expired);
    Ok(())
}

#[test]
fn a_pending_message_is_tracked_for_longer_than_the_window() -> Result<()> {
    let harness = TestHarness::with_pull_inbox();
    let message = make_envelope("a").sent_at(harness.now());
    harness.deliver(INBOX, &message)?;
    harness.advance(30 * DAY);
    assert_eq!(harness.deliver(INBOX, &message)?, Answer::Duplicate);
    assert_eq!(harness.drain_inbox(), ["a"]);
    assert_eq!(harness.deliver(INBOX, &message)?, Answer::Duplicate);
    harness.advance(8 * DAY);
    assert_eq!(harness.deliver(INBOX, &message)?, Answer::Expired);
    Ok(())
}

#[test]
fn the_floor_survives_a_backward_clock_jump_a_crash_and_a_backup() -> Result<()> {
    let (mut harness, message) = open_and_handle_one_message();
    harness.advance(8 * DAY);
    harness.sim.clock().set(message.sent_at - DAY);
    harness.crash();
    harness.advance(HOUR);
    harness.backup("copy")?;
    let copy = harness.sim.builder("copy").open_passive()?;
    for engine in [&*harness, &copy] {
        assert_eq!(engine.stats().floor, Some(message.sent_at));
        assert_eq!(engine.deliver(INBOX, &message)?, Answer::Expired);
    }
    Ok(())
}

#[test]
fn opening_with_the_clock_years_ahead_does_not_advance_the_floor_to_that_time() -> Result<()> {
    let (mut harness, message) = open_and_handle_one_message();
    harness.close()?;
    harness.sim.clock().set(harness.now() + 3650 * DAY);
    harness.restart();
    harness.advance(HOUR);
    assert_eq!(harness.stats().floor, Some(message.sent_at));

    harness.sim.clock().set(message.sent_at + HOUR);
    assert_eq!(harness.deliver(INBOX, &message)?, Answer::Expired);
    harness.accept_all([make_envelope("b")]);
    Ok(())
}

#[test]
fn a_forward_clock_jump_does_not_expire_a_record_early() -> Result<()> {
    let (harness, message) = open_and_handle_one_message();
    harness.sim.clock().set(harness.now() + 365 * DAY);
    harness.advance(7 * DAY - MINUTE);
    assert_eq!(
        (harness.deliver(INBOX, &message)?, harness.stats().floor),
        (Answer::Duplicate, None)
    );
    harness.advance(HOUR);
    assert_eq!(harness.deliver(INBOX, &message)?, Answer::Expired);
    Ok(())
}

/// Records expire one run at a time, and 10,000 records fill several runs.
#[test]
fn records_that_expire_together_are_all_removed_while_commits_continue() -> Result<()> {
    let harness = TestHarness::new(|builder| builder.window(HOUR).checkpoint_bytes(128 << 10));
    for batch in make_ids(10_000).chunks(500) {
        harness.transact(|tx| {
            batch.iter().try_for_each(|id| tx.accept(INBOX, &parse_id(id), tx.now()).map(drop))
        })?;
        harness.run_until_idle();
    }
    assert_eq!(harness.stats().remembered_ids, 10_000);

    harness.sim.skip(HOUR + HOUR / 128 + SECOND);
    let mut commits = 0;
    while harness.sim.step() {
        commits += 1;
        let id = parse_id(&format!("fresh-{commits}"));
        assert_eq!(harness.transact(|tx| tx.accept(INBOX, &id, tx.now()))?, Answer::Accepted);
    }
    assert_eq!(harness.stats().remembered_ids, commits);
    harness.advance(2 * HOUR);
    assert_eq!(harness.stats().remembered_ids, 0);
    Ok(())
}
