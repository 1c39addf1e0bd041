//! Callbacks that do not return.

use std::sync::Arc;

use onceward::{Action, Answer, Backoff, Blocking, Destination, Inbox, Result, SinkAnswer};

use crate::fixture::*;

/// Releases the stuck callbacks on drop, so also when the test panics.
struct ReleaseGuard(SharedCell<bool>);

impl Drop for ReleaseGuard {
    fn drop(&mut self) {
        self.0.set(true);
    }
}

/// Advances the clock by `step` at a time until `condition` returns `true`.
#[track_caller]
fn advance_until(harness: &TestHarness, step: std::time::Duration, condition: impl Fn() -> bool) {
    wait_until(|| {
        let is_met = condition();
        if !is_met {
            harness.sim.skip(step);
        }
        is_met
    });
}

#[test]
fn hundreds_of_hung_destinations_stop_neither_healthy_work_nor_timeouts_nor_reports() -> Result<()>
{
    let (is_released, timeouts) = (SharedCell::new(false), SharedLog::default());
    let harness = TestHarness::threaded(move |mut builder| {
        for name in make_ids(520) {
            builder = builder.destination(
                name,
                Blocking::new(move |_| {
                    is_released.wait();
                    Ok(Answer::Accepted)
                })
                .concurrency(16),
            );
        }
        builder
            .inbox(Inbox::new(INBOX).on_any(increment_id_counter))
            .destination(DESTINATION, Blocking::new(|_| Ok(Answer::Accepted)))
            .on_error(move |incident| timeouts.push(incident.queue.to_owned()))
    });
    let _guard = ReleaseGuard(is_released);
    for name in make_ids(520) {
        harness.commit_sends_to(&name, make_ids(16).iter().map(|id| make_envelope(id)));
    }
    let count_stuck_queues =
        || harness.queues().unwrap().iter().filter(|queue| queue.stuck_calls > 0).count();
    advance_until(&harness, 31 * SECOND, || count_stuck_queues() == 520);
    timeouts.wait_for_count(520);

    harness.accept_all([make_envelope("a")]);
    harness.commit_sends(make_ids(20).iter().map(|id| make_envelope(id)));
    wait_until(|| {
        harness.get_counter("a") == 1 && harness.get_queue_stats(DESTINATION).pending == 0
    });
    let stuck_calls: usize = harness.queues()?.iter().map(|queue| queue.stuck_calls).sum();
    assert!(stuck_calls <= 4096 + 520, "{stuck_calls}");
    Ok(())
}

#[test]
fn a_message_that_always_hangs_holds_three_threads_and_does_not_block_others() {
    let (is_released, call_count) = (SharedCell::new(false), SharedCell::new(0));
    let hang_if = move |is_hanging: bool| {
        if is_hanging {
            call_count.with(|count| *count += 1);
            is_released.wait();
        }
    };
    let harness = TestHarness::threaded(move |builder| {
        let inbox = Inbox::new(INBOX).retry_timeout(1000 * DAY).on_any(move |message, context| {
            hang_if(message.payload() == "hangs");
            increment_id_counter(message, context)
        });
        let blocking = Blocking::new(move |message| {
            hang_if(message.payload() == "hangs");
            Ok(Answer::Accepted)
        });
        let destination = Destination::new(DESTINATION).transport(blocking.concurrency(1));
        builder.inbox(inbox).destination_with(destination.retry_timeout(1000 * DAY).breaker(None))
    });
    let _guard = ReleaseGuard(is_released);
    harness.accept_all([make_envelope("hangs")]);
    harness.commit_sends([make_envelope("hangs")]);
    advance_until(&harness, MINUTE, || {
        let attempts = harness
            .get_inbox_entry("hangs")
            .attempts
            .min(harness.get_outbox_entry("hangs").attempts);
        attempts >= 10 && call_count.get() >= 6
    });
    harness.accept_all([make_envelope("a")]);
    harness.commit_sends([make_envelope("a")]);
    advance_until(&harness, SECOND, || {
        harness.get_counter("a") == 1 && harness.get_queue_stats(DESTINATION).pending == 1
    });
    assert_eq!(call_count.get(), 6);
}

#[test]
fn an_inbox_stops_starting_handlers_at_64_stuck_ones_and_reports_that() {
    let (is_released, reports) = (SharedCell::new(false), SharedLog::default());
    let harness = TestHarness::threaded(move |builder| {
        let inbox = Inbox::new(INBOX).backoff(Backoff::new(1000 * DAY, 1000 * DAY));
        let inbox = inbox.on_any(move |message, context| {
            is_released.wait();
            increment_id_counter(message, context)
        });
        builder.inbox(inbox).on_error(move |incident| {
            if incident.id.is_none() {
                reports.push(incident.error.to_owned());
            }
        })
    });
    let guard = ReleaseGuard(is_released);
    harness.commit_sends_to(INBOX, make_ids(200).iter().map(|id| make_envelope(id)));
    advance_until(&harness, 6 * MINUTE, || reports.count() > 0);
    assert!(reports.take()[0].starts_with("64 handlers"));
    assert_eq!(harness.get_queue_stats(INBOX).stuck_calls, 64);
    assert_eq!(harness.get_queue_stats(INBOX).wait_cause, Some(onceward::WaitCause::StuckCalls));
    let (view, kind) = (harness.snapshot().unwrap(), onceward::QueueKind::Inbox);
    let (_, retrying) = view.retrying(kind, INBOX, None).next().unwrap().unwrap();
    let cause = view.diagnose(kind, INBOX).unwrap().find_wait_cause(retrying.message.id()).unwrap();
    assert_eq!(cause, Some(onceward::WaitCause::StuckCalls));
    drop(view);
    drop(guard);
    advance_until(&harness, SECOND, || harness.get_counter("m00199") == 1);
}

#[test]
fn a_call_that_has_returned_is_not_stuck_although_its_context_is_retained() {
    let (is_released, contexts) = (SharedCell::new(false), SharedLog::default());
    let harness = TestHarness::threaded(move |builder| {
        let handler = async move |context: onceward::AsyncContext| {
            contexts.push(context);
            is_released.wait();
            Ok(())
        };
        builder.inbox(Inbox::new(INBOX).max_attempts(1).on_match_async(|_| true, handler))
    });
    let guard = ReleaseGuard(is_released);
    harness.accept_all([make_envelope("a")]);
    contexts.wait_for_count(1);
    advance_until(&harness, MINUTE, || harness.get_queue_stats(INBOX).stuck_calls == 1);
    drop(guard);
    wait_until(|| harness.get_queue_stats(INBOX).stuck_calls == 0);
    drop(contexts.take());
}

#[test]
fn a_hung_hook_is_reported() {
    let (is_released, actions) = (SharedCell::new(false), SharedLog::default());
    let harness = TestHarness::threaded(move |builder| {
        builder
            .destination_with(MockTransport::accepting().make_destination().attempt_timeout(HOUR))
            .on_error(move |incident| actions.push(incident.action))
            .on_retired(move |_, _| {
                is_released.wait();
                Ok(())
            })
    });
    let _guard = ReleaseGuard(is_released);
    harness.commit_sends([make_envelope("a")]);
    advance_until(&harness, 10 * MINUTE, || actions.get().contains(&Action::Retire));
    assert_eq!(harness.get_queue_stats(DESTINATION).stuck_calls, 1);
}

#[test]
fn a_hung_dead_letter_hook_is_reported_once() {
    let (is_released, errors) = (SharedCell::new(false), SharedLog::default());
    let harness = TestHarness::threaded(move |builder| {
        let inbox = Inbox::new(INBOX).pull().on_dead_letter(move |_, _| {
            is_released.wait();
            Ok(())
        });
        builder.inbox(inbox).on_error(move |it| errors.push((it.action, it.error.to_owned())))
    });
    let guard = ReleaseGuard(is_released);
    harness.accept_all([make_envelope("a").with_expires_at(harness.now() + SECOND)]);
    advance_until(&harness, MINUTE, || errors.count() > 0);
    assert_eq!(harness.get_queue_stats(INBOX).stuck_calls, 1);
    drop(guard);
    wait_until(|| harness.get_queue_stats(INBOX).stuck_calls == 0);
    let expected = "expiries have waited 60s for an `on_dead_letter` hook";
    assert_eq!(errors.take(), [(Action::Retire, expected.to_owned())]);
}

#[test]
fn a_hung_error_callback_does_not_stop_the_engine() {
    let (is_released, call_count) = (SharedCell::new(false), SharedCell::new(0));
    let harness = TestHarness::threaded(move |builder| {
        let inbox = Inbox::new(INBOX).max_attempts(1).on_any(|_, _| Err("failed".into()));
        builder.inbox(inbox).on_error(move |_| {
            call_count.with(|count| *count += 1);
            is_released.wait();
        })
    });
    let _guard = ReleaseGuard(is_released);
    harness.commit_sends_to(INBOX, make_ids(5000).iter().map(|id| make_envelope(id)));
    advance_until(&harness, MILLISECOND, || harness.stats().dead == 5000);
    assert_eq!(call_count.get(), 1);
}

#[test]
fn a_blocking_transport_shared_by_destinations_fails_no_healthy_attempt() {
    let (is_released, errors, calls) =
        (SharedCell::new(false), SharedLog::default(), SharedLog::default());
    let harness = TestHarness::threaded(move |mut builder| {
        let transport = Arc::new(Blocking::new(move |_| {
            calls.push(());
            is_released.wait();
            Ok(Answer::Accepted)
        }));
        for name in make_ids(3) {
            builder = builder.destination(name, transport.clone());
        }
        builder.on_error(move |incident| errors.push(incident.error.to_owned()))
    });
    for name in make_ids(3) {
        harness.commit_sends_to(&name, make_ids(8).iter().map(|name| make_envelope(name)));
    }
    wait_until(|| calls.count() + errors.count() >= 24);
    is_released.set(true);
    assert_eq!(errors.get(), Vec::<String>::new());
}

#[test]
fn a_source_or_a_sink_that_hangs_blocks_no_stored_send_and_no_topic() -> Result<()> {
    let (is_released, call_count) = (SharedCell::new(false), SharedCell::new(0));
    let hang = move || {
        call_count.with(|count| *count += 1);
        is_released.wait();
    };
    let transport = MockTransport::accepting();
    let harness = TestHarness::threaded(move |builder| {
        let inbox = Inbox::new(INBOX).sink_match(
            |_| true,
            move |_, _| {
                hang();
                Ok(SinkAnswer::Accepted)
            },
        );
        builder.inbox(inbox).destination_with(transport.make_destination()).source(
            move |send, _| {
                hang();
                Ok(Some(send.envelope.clone()))
            },
        )
    });
    let _guard = ReleaseGuard(is_released);
    harness.transact(|tx| {
        tx.send_from_source(DESTINATION, make_envelope("hangs"))?;
        for name in ["a", "b"] {
            drop(tx.publish_acknowledged(TOPIC, make_envelope(name), MINUTE)?);
        }
        tx.subscribe(TOPIC, INBOX)
    })?;
    wait_until(|| call_count.get() == 2 && harness.stats().topic_pending == 0);
    harness.commit_sends([make_envelope("stored")]);
    transport.attempted.wait_for_count(1);
    assert_eq!(transport.take_ids(), ["stored"]);
    Ok(())
}

fn open_with_hung_source(
    transport: MockTransport,
    is_released: SharedCell<bool>,
    hung_count: SharedCell<usize>,
) -> TestHarness {
    TestHarness::threaded(move |builder| {
        builder.destination_with(transport.make_destination().max_in_flight(4096)).source(
            move |send, _| {
                if send.id().as_str().starts_with("hangs") {
                    hung_count.with(|count| *count += 1);
                    is_released.wait();
                }
                Ok(Some(send.envelope.clone()))
            },
        )
    })
}

#[test]
fn a_hung_source_call_delays_only_the_first_attempt_of_later_sends_in_its_batch() -> Result<()> {
    let (transport, is_released, hung_count) =
        (MockTransport::accepting(), SharedCell::new(false), SharedCell::new(0));
    let harness = open_with_hung_source(transport, is_released, hung_count);
    let _guard = ReleaseGuard(is_released);
    harness.transact(|tx| {
        ["a", "b", "hangs", "c"]
            .into_iter()
            .try_for_each(|id| tx.send_from_source(DESTINATION, make_envelope(id)))
    })?;
    wait_until(|| hung_count.get() == 1 && harness.stats().pending() <= 2);
    wait_until(|| {
        harness.advance(SECOND);
        transport.attempted.count() >= 3
    });
    Ok(())
}

#[test]
fn at_most_512_source_calls_run_for_one_destination() -> Result<()> {
    let (transport, is_released, hung_count) =
        (MockTransport::accepting(), SharedCell::new(false), SharedCell::new(0));
    let harness = open_with_hung_source(transport, is_released, hung_count);
    let _guard = ReleaseGuard(is_released);
    for index in 0..=512 {
        wait_until(|| hung_count.get() == index);
        let stub = make_envelope(&format!("hangs-{index}"));
        harness.transact(|tx| tx.send_from_source(DESTINATION, &stub))?;
    }
    wait_until(|| {
        let snapshot = harness.snapshot().unwrap();
        let mut sends = snapshot.pending(onceward::QueueKind::Outbox, DESTINATION, None);
        sends.any(|send| send.unwrap().last_error.is_some())
    });
    harness.commit_sends([make_envelope("stored")]);
    wait_until(|| transport.attempted.count() == 1);
    assert_eq!(hung_count.get(), 512);
    Ok(())
}
