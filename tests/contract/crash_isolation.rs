//! Callbacks of every kind that kill the simulated process while healthy work is in progress.

use std::time::Duration;

use onceward::testing::{Fault, Sim};
use onceward::{
    Answer, Blocking, DeadReason, Destination, Envelope, Filter, Inbox, Result, SinkAnswer,
};

use crate::fixture::*;

const TARGET: &str = "target";
const HEALTHY: [&str; 3] = ["healthy-1", "healthy-2", "healthy-3"];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Callback {
    Handler,
    Transport,
    Source,
    SinkOfSend,
    SinkOfPublish,
    HookOfDelivery,
    HookOfExpiry,
    HookOfRemoval,
}

/// Returns an engine in which `callback` kills the process for each id that starts with `poison`.
fn open_engine(
    callback: Callback,
    transport: MockTransport,
    is_kill_enabled: SharedCell<bool>,
) -> TestHarness {
    let sim = Sim::new(1);
    TestHarness::with_sim(&sim.clone(), move |builder| {
        let sim = sim.clone();
        let kill_if = move |kinds: &[Callback], message: &Envelope| {
            if kinds.contains(&callback)
                && message.id().as_str().starts_with("poison")
                && is_kill_enabled.get()
            {
                sim.kill();
            }
        };
        let [in_handler, in_sink, in_transport, in_source, in_hook] = std::array::repeat(kill_if);
        let builder = builder
            .destination_with(transport.make_destination())
            .source(move |send, _| {
                in_source(&[Callback::Source], send);
                Ok(Some(send.envelope.clone()))
            })
            .on_retired(move |retirement, _| {
                let hooks =
                    [Callback::HookOfDelivery, Callback::HookOfExpiry, Callback::HookOfRemoval];
                in_hook(&hooks, &retirement.message);
                Ok(())
            });
        match callback {
            Callback::Handler => builder.inbox(Inbox::new(TARGET).on_any(move |message, _| {
                in_handler(&[callback], message);
                Ok(())
            })),
            Callback::SinkOfSend | Callback::SinkOfPublish => {
                builder.inbox(Inbox::new(TARGET).sink_match(
                    |_| true,
                    move |message, _| {
                        in_sink(&[callback], message);
                        Ok(SinkAnswer::Accepted)
                    },
                ))
            }
            Callback::HookOfExpiry => builder.destination_with(Destination::new(TARGET)),
            Callback::HookOfRemoval => builder,
            _ => builder.destination(
                TARGET,
                Blocking::new(move |message| {
                    in_transport(&[Callback::Transport], message);
                    Ok(Answer::Accepted)
                }),
            ),
        }
    })
}

/// Starts the engine until it survives, and returns the number of starts.
fn count_starts(callback: Callback, poison_count: usize) -> Result<usize> {
    let (transport, is_kill_enabled) = (MockTransport::unresponsive(), SharedCell::new(false));
    let mut harness = open_engine(callback, transport, is_kill_enabled);
    if callback == Callback::HookOfRemoval {
        harness.add_destination(Destination::new(TARGET))?;
    }
    harness.commit_sends(HEALTHY.map(make_envelope));
    harness.transact(|tx| {
        for index in 0..poison_count {
            let poison = make_envelope(&format!("poison-{index}"));
            match callback {
                Callback::SinkOfPublish => drop(tx.publish_acknowledged(TOPIC, poison, DAY)?),
                Callback::HookOfExpiry => tx.send(TARGET, poison.with_expires_at(tx.now()))?,
                _ => tx.send_from_source(TARGET, poison)?,
            }
        }
        if callback == Callback::SinkOfPublish { tx.subscribe(TOPIC, TARGET) } else { Ok(()) }
    })?;
    is_kill_enabled.set(true);
    if callback == Callback::HookOfRemoval {
        assert!(harness.remove_destination(TARGET).is_err());
    }

    let mut start_count = 1;
    while harness.health().is_err() || harness.stats().pending() > 0 {
        if harness.health().is_err() {
            start_count += 1;
            assert!(start_count <= 10 * poison_count, "{callback:?} keeps killing the process");
            harness.restart();
        }
        // A healthy attempt takes a second, so it is in progress whenever the process is killed.
        harness.advance(SECOND);
        for attempt in transport.unanswered.take() {
            attempt.report(Answer::Accepted);
        }
        harness.run_until_idle();
    }
    let dead_letters = harness.list_dead_letters(Filter::all());
    assert_eq!(dead_letters.len(), poison_count, "{callback:?}: {dead_letters:?}");
    for dead_letter in dead_letters {
        assert!(
            dead_letter.message.id().as_str().starts_with("poison"),
            "{callback:?}: {dead_letter:?}"
        );
        assert_eq!(dead_letter.reason, DeadReason::Poison, "{callback:?}");
    }
    Ok(start_count)
}

#[test]
fn only_the_messages_that_kill_the_process_are_dead_lettered() -> Result<()> {
    use Callback::*;
    for callback in [
        Handler,
        Transport,
        Source,
        SinkOfSend,
        SinkOfPublish,
        HookOfDelivery,
        HookOfExpiry,
        HookOfRemoval,
    ] {
        let runs_hook = matches!(callback, HookOfDelivery | HookOfExpiry | HookOfRemoval);
        assert_eq!(count_starts(callback, 1)?, if runs_hook { 9 } else { 8 }, "{callback:?}");
        count_starts(callback, 12)?;
    }
    Ok(())
}

#[test]
fn unrelated_crashes_reduce_concurrency_only_from_the_fourth_and_set_is_isolating() -> Result<()> {
    let mut harness = TestHarness::with_pull_inbox();
    harness.commit_sends_to(INBOX, make_ids(64).iter().map(|id| make_envelope(id)));
    for expected in [64, 64, 64, 64, 1] {
        let leases = harness.puller(INBOX)?.receive_batch(64, Duration::ZERO)?;
        assert_eq!(
            (leases.len(), harness.get_queue_stats(INBOX).is_isolating),
            (expected, expected == 1)
        );
        let cause = harness.get_queue_stats(INBOX).wait_cause;
        assert_eq!(cause, (expected == 1).then_some(onceward::WaitCause::CrashIsolation));
        harness.crash();
    }
    Ok(())
}

#[test]
fn clean_restarts_during_an_attempt_do_not_count_as_crashes() {
    let transport = MockTransport::unresponsive();
    let mut harness =
        TestHarness::new(move |builder| builder.destination_with(transport.make_destination()));
    harness.commit_sends([make_envelope("a")]);
    harness.crash();
    for _ in 0..12 {
        harness.run_until_idle();
        harness.restart();
    }
    assert_eq!((transport.attempted.count(), harness.stats().dead), (12, 0));
}

#[test]
fn after_a_crash_no_send_is_attempted_before_its_crash_count_is_durable() -> Result<()> {
    let transport = MockTransport::unresponsive();
    let mut harness =
        TestHarness::new(move |builder| builder.destination_with(transport.make_destination()));
    harness
        .transact(|tx| tx.send(DESTINATION, make_envelope("a").with_deliver_at(tx.now() + HOUR)))?;
    harness.crash();
    harness.run_until_idle();
    // The next sync is that of the mark.
    harness.sim.disk().fail(Fault::Sync, "journal", 0);
    harness.advance(2 * HOUR);
    assert_eq!((harness.health().is_err(), transport.attempted.count()), (true, 0));
    harness.restart();
    Ok(())
}

fn list_dead_reasons(harness: &TestHarness) -> Vec<(String, DeadReason)> {
    harness
        .list_dead_letters(Filter::all())
        .into_iter()
        .map(|it| (it.message.id().to_string(), it.reason))
        .collect()
}

fn make_poison_inbox(name: &str, sim: &Sim) -> Inbox {
    let sim = sim.clone();
    Inbox::new(name).on_any(move |message, _| {
        if message.id().as_str().starts_with("poison") {
            sim.kill();
        }
        Ok(())
    })
}

#[test]
fn a_publish_that_waits_for_a_full_subscriber_is_not_poison() -> Result<()> {
    let sim = Sim::new(1);
    let mut harness = TestHarness::with_sim(&sim.clone(), move |builder| {
        builder
            .inbox(make_poison_inbox(INBOX, &sim))
            .inbox(Inbox::new("full").sink_match(|_| true, |_, _| Ok(SinkAnswer::Backpressured)))
    });
    harness.transact(|tx| {
        drop(tx.publish_acknowledged(TOPIC, make_envelope("innocent"), DAY)?);
        tx.subscribe(TOPIC, "full")
    })?;
    // Two poison messages, each of which is due after the topic's task has run.
    for name in ["poison-1", "poison-2"] {
        harness.accept_all([make_envelope(name)]);
        for _ in 0..12 {
            harness.advance(2 * SECOND);
            if harness.health().is_err() {
                harness.restart();
            }
        }
    }
    let dead_letters = list_dead_reasons(&harness);
    assert!(dead_letters.iter().all(|(id, _)| id != "innocent"), "{dead_letters:?}");
    Ok(())
}

#[test]
fn a_publish_whose_sink_returned_is_not_charged_with_later_crashes() -> Result<()> {
    let mut harness = TestHarness::with_inbox(|| {
        Inbox::new("full").sink_match(|_| true, |_, _| Ok(SinkAnswer::Backpressured))
    });
    harness.transact(|tx| {
        drop(tx.publish_acknowledged(TOPIC, make_envelope("innocent"), DAY)?);
        tx.subscribe(TOPIC, "full")
    })?;
    for _ in 0..8 {
        // No callback is running at the crash.
        harness.advance(10 * SECOND + 500 * MILLISECOND);
        harness.crash();
    }
    harness.run_until_idle();
    assert_eq!(list_dead_reasons(&harness), []);
    Ok(())
}

#[test]
fn poison_beside_an_unresponsive_destination_is_found_on_the_eighth_start() -> Result<()> {
    let mut results = Vec::new();
    for (inbox, backlog) in [("a", 20), ("z", 20), ("a", 1000), ("z", 1000)] {
        let (sim, transport) = (Sim::new(1), MockTransport::unresponsive());
        let mut harness = TestHarness::with_sim(&sim.clone(), move |builder| {
            builder
                .destination_with(transport.make_destination())
                .inbox(make_poison_inbox(inbox, &sim))
        });
        harness.commit_sends(make_ids(backlog).iter().map(|name| make_envelope(name)));
        harness.run_until_idle();
        harness.commit_sends_to(inbox, [make_envelope("poison"), make_envelope("healthy")]);
        let (mut start_count, mut seconds) = (1, 0);
        while start_count < 40 && seconds < 1500 {
            harness.advance(SECOND);
            seconds += 1;
            if harness.health().is_err() {
                start_count += 1;
                harness.restart();
            } else if harness.get_queue_stats(inbox).pending == 0 {
                break;
            }
        }
        results.push((inbox, backlog, start_count, seconds, list_dead_reasons(&harness)));
    }
    assert!(results.iter().all(|it| it.2 == 8 && it.3 < 120), "{results:?}");
    Ok(())
}

#[test]
fn an_exclusive_lease_that_is_renewed_does_not_stop_the_engine_without_limit() -> Result<()> {
    let transport = MockTransport::accepting();
    let mut harness = TestHarness::new(move |builder| {
        builder.inbox(Inbox::new(INBOX).pull()).destination_with(transport.make_destination())
    });
    harness.accept_all([make_envelope("long-job")]);
    for _ in 0..5 {
        let _lease = harness.lease_next();
        harness.crash();
    }
    let lease = harness.lease_next();
    harness.commit_sends([make_envelope("a")]);
    for _ in 0..20 {
        harness.advance(30 * SECOND);
        lease.renew()?;
    }
    assert_eq!(transport.attempted.count(), 1, "no send was attempted in 10 minutes");
    Ok(())
}

#[test]
fn a_puller_that_polls_each_second_gets_its_exclusive_message_after_the_drain_timeout() {
    let transport = MockTransport::unresponsive();
    let mut harness = TestHarness::new(move |builder| {
        let destination = transport.make_destination().attempt_timeout(HOUR);
        builder.inbox(Inbox::new(INBOX).pull()).destination_with(destination)
    });
    harness.accept_all([make_envelope("a")]);
    for _ in 0..5 {
        let _lease = harness.lease_next();
        harness.crash();
    }
    harness.accept_all([make_envelope("b")]);
    harness.commit_sends([make_envelope("slow")]);
    let mut polls = (0..600).map(|_| {
        harness.advance(SECOND);
        harness.try_lease_next()
    });
    assert!(polls.any(|lease| lease.is_some()), "no lease in 10 minutes");
}

#[test]
fn a_delivered_send_is_not_reported_as_poison_when_its_hook_crashes_on_the_reply() {
    let (sim, transport, outcomes) =
        (Sim::new(1), MockTransport::accepting(), SharedLog::default());
    let mut harness = TestHarness::with_sim(&sim.clone(), move |builder| {
        let sim = sim.clone();
        builder.destination_with(transport.make_destination()).on_retired(move |retirement, _| {
            if retirement.outcome.is_delivered() {
                sim.kill();
            } else {
                outcomes.push(retirement.outcome.clone());
            }
            Ok(())
        })
    });
    harness.commit_sends([make_envelope("charge")]);
    for _ in 0..12 {
        harness.advance(SECOND);
        if harness.health().is_err() {
            harness.restart();
        }
    }
    assert_eq!(outcomes.get(), [], "accepted {} times", transport.attempted.count());
}

#[test]
fn a_suspect_lease_that_is_renewed_blocks_no_other_queue_without_limit() -> Result<()> {
    let transport = MockTransport::unresponsive();
    let mut harness = TestHarness::new(move |builder| {
        builder.inbox(Inbox::new(INBOX).pull()).destination_with(transport.make_destination())
    });
    harness.accept_all([make_envelope("long-job")]);
    harness.commit_sends([make_envelope("a")]);
    for _ in 0..4 {
        let _lease = harness.lease_next();
        harness.run_until_idle();
        harness.crash();
    }
    let lease = harness.lease_next();
    transport.set_report(Answer::Accepted);
    harness.commit_sends([make_envelope("b")]);
    for _ in 0..20 {
        harness.advance(30 * SECOND);
        lease.renew()?;
    }
    assert_eq!(harness.get_queue_stats(DESTINATION).pending, 0, "after 10 minutes");
    Ok(())
}

#[test]
fn poison_is_found_although_each_start_begins_a_new_long_job() -> Result<()> {
    let sim = Sim::new(1);
    let mut harness = TestHarness::with_sim(&sim.clone(), move |builder| {
        builder.inbox(Inbox::new(INBOX).pull()).inbox(make_poison_inbox("target", &sim))
    });
    harness.commit_sends_to("target", [make_envelope("poison")]);
    for name in make_ids(30) {
        harness.accept_all([make_envelope(&name)]);
        let _lease = harness.puller(INBOX)?.receive_batch(1, Duration::ZERO);
        harness.advance(15 * SECOND);
        if harness.health().is_ok() {
            assert_eq!(list_dead_reasons(&harness), [("poison".to_owned(), DeadReason::Poison)]);
            return Ok(());
        }
        harness.restart();
        harness.transact(|tx| tx.cancel(INBOX, &parse_id(&name)))?;
    }
    panic!("30 starts, and dead letters are {:?}", list_dead_reasons(&harness));
}

#[test]
fn a_crash_long_after_isolation_has_ended_delays_no_work() {
    let mut harness = TestHarness::with_pull_inbox();
    harness.accept_all([make_envelope("suspect")]);
    for _ in 0..4 {
        let _lease = harness.lease_next();
        harness.crash();
    }
    assert_eq!(harness.drain_inbox(), ["suspect"]);
    harness.advance(DAY);
    harness.accept_all([make_envelope("new")]);
    harness.crash();
    let leases = harness.puller(INBOX).unwrap().receive_batch(1, Duration::ZERO).unwrap();
    assert_eq!(leases.len(), 1);
}

#[test]
fn a_crash_after_the_isolation_time_limit_is_not_counted() -> Result<()> {
    let mut harness = TestHarness::with_pull_inbox();
    harness.accept_all([make_envelope("long-job")]);
    for _ in 0..8 {
        let Some(lease) = harness.try_lease_next() else { break };
        for _ in 0..40 {
            harness.advance(30 * SECOND);
            lease.renew()?;
        }
        harness.crash();
    }
    assert_eq!(list_dead_reasons(&harness), []);
    Ok(())
}
