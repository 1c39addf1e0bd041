//! The calls for libraries built on the engine: notifications, reports, savepoints and lease
//! timeouts.

use std::assert_matches;
use std::time::Duration;

use onceward::{Error, Inbox, Result};

use crate::fixture::*;

#[test]
fn a_notification_and_a_report_arrive_only_if_their_commit_is_durable() -> Result<()> {
    for sync_fails in [false, true] {
        let errors = SharedLog::default();
        let mut harness = TestHarness::new(move |builder| {
            builder
                .inbox(Inbox::new(INBOX).pull())
                .on_error(move |incident| errors.push(incident.error.to_owned()))
        });
        let key = parse_id("key");
        let watch = harness.transact(|tx| tx.watch_notification(INBOX, &key))?;
        harness.transact(|tx| tx.notify(INBOX, &parse_id("other"), "other"))?;
        assert_matches!(watch.wait_timeout(Duration::ZERO), Err(Error::TimedOut));
        if sync_fails {
            harness.fail_next_commit();
        }
        drop(harness.submit(|tx| {
            tx.put(COUNTERS, "done", &1)?;
            tx.report_error(INBOX, &key, "reported");
            tx.notify(INBOX, &key, "payload")
        })?);
        harness.run_until_idle();
        assert_eq!(watch.wait().ok(), (!sync_fails).then(|| "payload".into()));
        assert_eq!(errors.take().contains(&"reported".to_owned()), !sync_fails);
        harness.restart();
    }
    Ok(())
}

#[test]
fn a_failed_savepoint_undoes_its_writes_and_notifications() -> Result<()> {
    let (harness, key) = (TestHarness::with_pull_inbox(), parse_id("key"));
    let watch = harness.transact(|tx| tx.watch_notification(INBOX, &key))?;
    harness.transact(|tx| {
        tx.put(COUNTERS, "a", &1)?;
        let result: Result<()> = tx.with_savepoint(|tx| {
            tx.put(COUNTERS, "a", &2)?;
            tx.notify(INBOX, &key, "")?;
            Err(Error::Busy)
        });
        assert_matches!(result, Err(Error::Busy));
        Ok(())
    })?;
    assert_eq!(harness.snapshot()?.get(COUNTERS, "a")?, Some(1));
    assert_matches!(watch.wait_timeout(Duration::ZERO), Err(Error::TimedOut));
    Ok(())
}

#[test]
fn a_handler_can_shorten_and_extend_its_lease() {
    for timeout in [Duration::from_secs(3), HOUR] {
        let harness = TestHarness::with_inbox(move || {
            let handler = async move |context: onceward::AsyncContext| {
                context.set_lease_timeout(timeout);
                std::future::pending::<()>().await;
                Ok(())
            };
            Inbox::new(INBOX).max_attempts(1).on_match_async(|_| true, handler)
        });
        harness.accept_all([make_envelope("a")]);
        harness.advance(timeout - Duration::from_secs(1));
        assert_eq!(harness.stats().dead, 0);
        harness.advance(Duration::from_secs(2));
        assert_eq!(harness.stats().dead, 1);
    }
}
