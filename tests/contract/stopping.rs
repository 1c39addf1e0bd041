//! Stopping an inbox, and closing the engine.

use std::assert_matches;
use std::thread;

use onceward::{Answer, Error, Inbox, Result};

use crate::fixture::*;

#[test]
fn closing_cancels_a_running_handler_and_lets_it_settle_without_counting_an_attempt() -> Result<()>
{
    for returns_error in [false, true] {
        let started = SharedLog::default();
        let harness = TestHarness::threaded(move |builder| {
            builder.inbox(Inbox::new(INBOX).on_any(move |message, context| {
                started.push(());
                assert!(context.cancellation().wait_timeout(TEST_TIMEOUT));
                if returns_error {
                    Err("interrupted".into())
                } else {
                    increment_id_counter(message, context)
                }
            }))
        });
        harness.accept_all(["a", "b"].map(make_envelope));
        started.wait_for_count(1);
        harness.close_within(TEST_TIMEOUT)?;

        let reopened = harness.sim.builder(STORE).open_passive()?;
        let view = reopened.snapshot()?;
        let pending = view.pending(onceward::QueueKind::Inbox, INBOX, None);
        let attempts: Vec<_> = pending.map(|entry| entry.unwrap().attempts).collect();
        let expected = if returns_error { (vec![0, 0], None) } else { (vec![0], Some(1)) };
        assert_eq!((attempts, view.get(COUNTERS, "a")?), expected);
        assert_eq!(started.count(), 1);
    }
    Ok(())
}

#[test]
fn closing_is_blocked_by_neither_a_stuck_handler_nor_a_full_commit_queue() -> Result<()> {
    let (calls, is_released, has_returned) =
        (SharedLog::default(), SharedCell::default(), SharedCell::default());
    let mut harness = TestHarness::threaded(move |builder| {
        let inbox = Inbox::new(INBOX).on_any(move |message, context| {
            increment_id_counter(message, context)?;
            calls.push(context.attempt());
            if calls.count() == 1 {
                is_released.wait();
                has_returned.set(true);
            }
            Ok(())
        });
        builder.max_unsynced_bytes(1).inbox(inbox)
    });
    harness.accept_all([make_envelope("a")]);
    calls.wait_for_count(1);

    let tickets = SharedLog::default();
    let submit_until_closed = || -> Result<()> {
        loop {
            tickets.push(harness.submit(|tx| increment_counter(tx, "submitted"))?);
        }
    };
    thread::scope(|scope| {
        let submitters = [(); 3].map(|()| scope.spawn(submit_until_closed));
        tickets.wait_for_count(10);
        harness.close_within(50 * MILLISECOND).unwrap();
        for submitter in submitters {
            assert_matches!(submitter.join().unwrap(), Err(Error::Closed));
        }
    });
    assert!(!has_returned.get());
    let acknowledged = tickets.count() as u64;
    tickets.take().into_iter().try_for_each(|ticket| ticket.wait())?;

    harness.restart();
    is_released.set(true);
    has_returned.wait();
    harness.run_until_idle();
    assert_eq!(
        (calls.take(), harness.get_counter("a"), harness.get_counter("submitted")),
        (vec![1, 1], 1, acknowledged)
    );
    Ok(())
}

#[test]
fn stopping_an_inbox_ends_its_leases_without_counting_an_attempt_or_stopping_others() -> Result<()>
{
    let handled = SharedLog::default();
    let harness = TestHarness::new(move |builder| {
        builder.inbox(Inbox::new(INBOX).pull()).inbox(make_logging_inbox("other", handled))
    });
    harness.accept_all([make_envelope("a")]);
    let (puller, lease) = (harness.puller(INBOX)?, harness.lease_next());
    harness.stop_inbox(INBOX, SECOND)?;
    assert!(lease.cancellation().is_cancelled());
    assert_matches!(harness.transact(|tx| tx.complete(&lease)), Err(Error::LeaseEnded));
    assert_matches!(puller.receive(), Err(Error::Closed));
    assert_eq!(harness.deliver_now(make_envelope("b")), Answer::HandlerNotFound);

    harness.commit_sends_to("other", [make_envelope("c")]);
    harness.run_until_idle();
    assert_eq!(handled.take(), ["c"]);
    harness.add_inbox(Inbox::new(INBOX).pull())?;
    assert_eq!(harness.lease_next().attempt(), 1);
    Ok(())
}
