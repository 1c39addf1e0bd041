//! A commit whose sync fails has no externally visible effect.

use std::assert_matches;
use std::time::Duration;

use onceward::{
    Acknowledgement, Action, Answer, Async, Batching, Builder, Error, Failure, Inbox, Index,
    MessageType, QueueKind, Result, Schedule, Transaction, WaitCause,
};

use crate::fixture::*;

#[test]
fn a_handler_is_not_called_for_a_message_that_was_not_made_durable() -> Result<()> {
    let handled = SharedLog::default();
    let mut harness = TestHarness::with_inbox(move || make_logging_inbox(INBOX, handled));
    harness.accept_all([make_envelope("kept")]);
    harness.run_until_idle();
    harness.fail_next_commit();
    let ticket = harness.submit_delivery(INBOX, make_envelope("lost").sent_at(harness.now()))?;
    harness.run_until_idle();
    assert!(ticket.wait().is_err());
    assert_eq!(handled.take(), ["kept"]);
    harness.restart();
    Ok(())
}

#[test]
fn no_lease_is_granted_on_a_message_that_was_not_made_durable() -> Result<()> {
    let mut harness = TestHarness::with_pull_inbox();
    let puller = harness.puller(INBOX)?;
    harness.fail_next_commit();
    let ticket = harness.submit_delivery(INBOX, make_envelope("lost").sent_at(harness.now()))?;
    assert!(puller.receive_timeout(Duration::ZERO).is_err());
    assert!(ticket.wait().is_err());
    harness.restart();
    Ok(())
}

#[test]
fn a_publish_is_not_acknowledged_before_its_delivery_is_durable() -> Result<()> {
    for sync_fails in [false, true] {
        let mut harness = TestHarness::with_pull_inbox();
        let watch =
            harness.transact(|tx| tx.publish_acknowledged(TOPIC, make_envelope("a"), HOUR))?;
        if sync_fails {
            harness.fail_next_commit();
        }
        drop(harness.submit(|tx| tx.subscribe(TOPIC, INBOX))?);
        harness.run_until_idle();
        assert_eq!(watch.wait().ok(), (!sync_fails).then_some(Acknowledgement::Succeeded));
        harness.restart();
    }
    Ok(())
}

/// Opens an engine with a pull inbox, and returns it with a log of the errors passed to `on_error`.
fn open_with_error_log() -> (TestHarness, SharedLog<String>) {
    let errors = SharedLog::default();
    let harness = TestHarness::new(move |builder| {
        builder
            .inbox(Inbox::new(INBOX).pull())
            .on_error(move |incident| errors.push(incident.error.to_owned()))
    });
    (harness, errors)
}

#[test]
fn the_error_callback_is_not_called_for_a_failure_that_was_not_made_durable() -> Result<()> {
    for sync_fails in [false, true] {
        let (mut harness, errors) = open_with_error_log();
        harness.accept_all([make_envelope("a")]);
        let lease = harness.lease_next();
        if sync_fails {
            harness.fail_next_commit();
        }
        let ticket = harness.submit(|tx| tx.abandon(&lease, "failed"))?;
        assert_eq!(errors.count(), 0);
        harness.run_until_idle();
        assert_eq!(ticket.wait().is_err(), sync_fails);
        drop(lease);
        harness.restart();
        assert_eq!(errors.take(), if sync_fails { vec![] } else { vec!["failed"] });
    }
    Ok(())
}

#[test]
fn queued_errors_wait_for_their_sync_and_are_reported_in_order_before_close_returns() -> Result<()>
{
    let (harness, errors) = open_with_error_log();
    let ids = make_ids(5000);
    harness.accept_all(ids.iter().map(|id| make_envelope(id)));
    let leases = harness.puller(INBOX)?.receive_batch(ids.len(), Duration::ZERO)?;
    let abandon_all = |tx: &mut Transaction| {
        leases.iter().try_for_each(|lease| tx.abandon(lease, lease.id().to_string()))
    };
    drop(harness.submit(abandon_all)?);
    assert_eq!(errors.count(), 0);
    harness.close()?;
    assert_eq!(errors.take(), ids);
    Ok(())
}

#[test]
fn a_watch_on_a_passive_engine_fails_when_the_journal_fails() -> Result<()> {
    let mut harness =
        TestHarness::new(|builder| builder.destination(DESTINATION, MockTransport::unresponsive()));
    harness.close()?;
    let passive = harness.sim.builder(STORE).open_passive()?;
    let watch = ManualFuture::expect_pending(
        passive.transact(|tx| tx.send_and_watch(DESTINATION, make_envelope("a")))?,
    );
    harness.fail_next_commit();
    assert!(passive.transact(|tx| increment_counter(tx, "a")).is_err());
    assert_matches!(watch.expect_ready(), Err(Error::Io { .. }));
    drop(passive);
    harness.restart();
    Ok(())
}

#[test]
fn closing_waits_for_a_slow_error_callback() -> Result<()> {
    let error_calls = SharedLog::default();
    let harness = TestHarness::threaded(move |builder| {
        builder.inbox(Inbox::new(INBOX).pull()).on_error(move |_| {
            std::thread::sleep(400 * MILLISECOND);
            error_calls.push(());
        })
    });
    harness.accept_all(make_ids(4).iter().map(|id| make_envelope(id)));
    let leases = harness.puller(INBOX)?.receive_batch(4, Duration::ZERO)?;
    harness.transact(|tx| leases.iter().try_for_each(|lease| tx.abandon(lease, "failed")))?;
    harness.close_within(TEST_TIMEOUT)?;
    assert_eq!(error_calls.count(), 4);
    Ok(())
}

/// Asserts that the callback that `setup` adds pushes to its log once after `start_commit`, and
/// never if the sync of that commit fails. `run_until_idle` runs every ready task before a sync.
#[track_caller]
fn assert_waits_for_sync(
    setup: impl Fn(Builder, SharedLog<()>) -> Builder + Copy + Sync + 'static,
    prepare: impl Fn(&TestHarness),
    start_commit: impl Fn(&TestHarness),
) {
    for sync_fails in [false, true] {
        let calls = SharedLog::default();
        let mut harness = TestHarness::new(move |builder| setup(builder, calls));
        prepare(&harness);
        harness.run_until_idle();
        if sync_fails {
            harness.fail_next_commit();
        }
        start_commit(&harness);
        harness.run_until_idle();
        assert_eq!(
            (calls.count(), harness.health().is_err()),
            (usize::from(!sync_fails), sync_fails),
            "call count and engine failure"
        );
        harness.restart();
    }
}

const NUMBER: MessageType<u64> = MessageType::new("number");

fn submit_number(harness: &TestHarness, receiver: &str, number: u64) {
    let envelope = NUMBER.envelope(parse_id(&number.to_string()), &number).unwrap();
    drop(harness.submit(|tx| tx.send(receiver, &envelope)).unwrap());
}

fn add_async_destination(builder: Builder, calls: SharedLog<()>) -> Builder {
    let transport = Async::new(async move |_| {
        calls.push(());
        Ok(Answer::Accepted)
    });
    builder.destination(DESTINATION, transport)
}

#[test]
fn an_async_handler_waits_for_the_sync_of_its_message() {
    // With a blocking handler beside it, the worker starts on the pool.
    for is_mixed in [false, true] {
        let setup = move |builder: Builder, calls: SharedLog<()>| {
            let inbox = Inbox::new(INBOX).on_async(NUMBER, async move |_, _| {
                calls.push(());
                Ok(())
            });
            builder.inbox(if is_mixed { inbox.on_any(increment_id_counter) } else { inbox })
        };
        assert_waits_for_sync(setup, |_| {}, |harness| submit_number(harness, INBOX, 1));
    }
}

#[test]
fn a_running_async_worker_waits_for_the_sync_of_its_next_message() {
    static FIRST_MAY_RETURN: tokio::sync::Notify = tokio::sync::Notify::const_new();
    let setup = |builder: Builder, calls: SharedLog<()>| {
        builder.inbox(Inbox::new(INBOX).on_async(NUMBER, async move |number, _| {
            match number {
                1 => FIRST_MAY_RETURN.notified().await,
                _ => calls.push(()),
            }
            Ok(())
        }))
    };
    assert_waits_for_sync(
        setup,
        |harness| submit_number(harness, INBOX, 1),
        |harness| {
            submit_number(harness, INBOX, 2);
            FIRST_MAY_RETURN.notify_waiters();
        },
    );
}

#[test]
fn a_batch_handler_waits_for_the_sync_of_its_last_message() {
    let setup = |builder: Builder, calls: SharedLog<()>| {
        builder.inbox(Inbox::new(INBOX).on_batch(NUMBER, Batching::new(2, HOUR), move |_, _| {
            calls.push(());
            Ok(())
        }))
    };
    assert_waits_for_sync(
        setup,
        |harness| submit_number(harness, INBOX, 1),
        |harness| submit_number(harness, INBOX, 2),
    );
}

#[test]
fn an_async_transport_waits_for_the_sync_of_its_send() {
    assert_waits_for_sync(add_async_destination, |_| {}, |it| submit_number(it, DESTINATION, 1));
}

#[test]
fn a_tick_waits_for_the_sync_that_advances_its_schedule() {
    for receiver in [INBOX, DESTINATION] {
        let setup = move |builder, calls: SharedLog<()>| {
            let inbox = Inbox::new(INBOX).on_any(move |_, _| {
                calls.push(());
                Ok(())
            });
            add_async_destination(builder, calls).inbox(inbox)
        };
        let set_schedule = |harness: &TestHarness| {
            let schedule = Schedule::every(HOUR).starting_at(harness.now() + SECOND);
            harness
                .transact(|tx| tx.set_schedule(receiver, make_envelope("s"), &schedule))
                .unwrap();
        };
        assert_waits_for_sync(setup, set_schedule, |harness| harness.sim.skip(2 * SECOND));
    }
}

/// A hook runs inside a transaction, so it may see unsynced commits. What it causes must wait.
#[test]
fn the_send_and_the_reported_failure_of_a_hook_wait_for_its_sync() {
    for (receiver, hook_fails) in
        [INBOX, "other"].into_iter().flat_map(|it| [(it, false), (it, true)])
    {
        let setup = move |builder, calls: SharedLog<()>| {
            let hook = move |tx: &mut Transaction| -> Result<(), Failure> {
                tx.send(DESTINATION, make_envelope("compensation"))?;
                if hook_fails { Err("failed".into()) } else { Ok(()) }
            };
            let destination = onceward::Destination::new("other")
                .transport(MockTransport::unresponsive())
                .on_retired(move |_, tx| hook(tx));
            add_async_destination(builder, calls)
                .inbox(Inbox::new(INBOX).pull().on_dead_letter(move |_, tx| hook(tx)))
                .destination_with(destination)
                .on_error(move |incident| {
                    if incident.action == Action::Retire {
                        calls.push(());
                    }
                })
        };
        let send_expiring = |harness: &TestHarness| {
            harness.pause(receiver).unwrap();
            let envelope = make_envelope("a").with_expires_at(harness.now() + SECOND);
            harness.commit_sends_to(receiver, [envelope]);
        };
        assert_waits_for_sync(setup, send_expiring, |harness| harness.sim.skip(2 * SECOND));
    }
}

#[test]
fn receive_async_waits_for_the_sync_of_its_message() -> Result<()> {
    for sync_fails in [false, true] {
        let mut harness = TestHarness::with_pull_inbox();
        let puller = harness.puller(INBOX)?;
        if sync_fails {
            harness.fail_next_commit();
        }
        submit_number(&harness, INBOX, 1);
        let receive = ManualFuture::expect_pending(puller.receive_async());
        harness.run_until_idle();
        assert_eq!(receive.expect_ready().is_err(), sync_fails);
        harness.restart();
    }
    Ok(())
}

#[test]
fn the_result_of_an_index_query_waits_for_the_sync_of_its_row() -> Result<()> {
    const BY_COUNT: Index<str, u64, u64> = Index::unique(COUNTERS, "by_count", |_, it| Some(*it));
    for sync_fails in [false, true] {
        let mut harness = TestHarness::new(|builder| builder.index(BY_COUNT));
        if sync_fails {
            harness.fail_next_commit();
        }
        drop(harness.submit(|tx| increment_counter(tx, "a"))?);
        assert!(harness.snapshot()?.get_by(BY_COUNT, 1)?.is_none());
        let query = ManualFuture::expect_pending(harness.submit(|tx| tx.get_by(BY_COUNT, 1))?);
        let duplicate =
            ManualFuture::expect_pending(harness.submit(|tx| increment_counter(tx, "b"))?);
        harness.run_until_idle();
        assert_eq!(
            query.expect_ready().ok().map(|row| row.is_some()),
            (!sync_fails).then_some(true)
        );
        let error = duplicate.expect_ready().unwrap_err();
        assert_eq!(matches!(error, Error::NotCommitted(_)), sync_fails, "{error}");
        harness.restart();
    }
    Ok(())
}

#[test]
fn a_notification_waits_for_the_sync_of_its_transaction() -> Result<()> {
    for sync_fails in [false, true] {
        let (mut harness, key) = (TestHarness::with_pull_inbox(), parse_id("key"));
        let watch = harness.transact(|tx| tx.watch_notification(INBOX, &key))?;
        if sync_fails {
            harness.fail_next_commit();
        }
        drop(harness.submit(|tx| {
            increment_counter(tx, "a")?;
            tx.notify(INBOX, &key, "payload")
        })?);
        let watch = ManualFuture::expect_pending(watch);
        harness.run_until_idle();
        assert_eq!(watch.expect_ready().is_err(), sync_fails);
        harness.restart();
    }
    Ok(())
}

#[test]
fn a_reported_error_waits_for_the_sync_of_its_transaction() {
    let setup = |builder: Builder, calls: SharedLog<()>| builder.on_error(move |_| calls.push(()));
    let report_error = |harness: &TestHarness| {
        let ticket = harness.submit(|tx| {
            tx.report_error(INBOX, &parse_id("a"), "failed");
            increment_counter(tx, "a")
        });
        drop(ticket.unwrap());
    };
    assert_waits_for_sync(setup, |_| {}, report_error);
}

#[test]
fn a_diagnosis_has_only_synced_messages_and_failures() -> Result<()> {
    let harness = TestHarness::with_pull_inbox();
    harness.accept_all([make_envelope("a")]);
    let lease = harness.lease_next();
    let find_cause =
        |id| harness.snapshot()?.diagnose(QueueKind::Inbox, INBOX)?.find_wait_cause(&parse_id(id));
    drop(harness.submit(|tx| {
        tx.abandon(&lease, "failed")?;
        tx.send(INBOX, make_envelope("b"))
    })?);
    assert_matches!(find_cause("a")?, Some(cause) if !matches!(cause, WaitCause::Backoff { .. }));
    assert_eq!(find_cause("b")?, None);
    harness.run_until_idle();
    assert_matches!(find_cause("a")?, Some(WaitCause::Backoff { .. }));
    assert_matches!(find_cause("b")?, Some(_));
    Ok(())
}
