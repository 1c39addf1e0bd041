//! Priorities and fairness keys. `tests/simulation/flows.rs` compares their order with a model.

use std::time::Duration;

use onceward::{
    DeadReason, Destination, Envelope, Error, Filter, Inbox, Lease, Priority, Replay, Result,
};

use crate::fixture::*;

fn make_tenant_envelope(id: &str, tenant: &str) -> Envelope {
    make_envelope(id).with_fairness_key(tenant)
}

fn make_backlog(count: usize) -> impl Iterator<Item = Envelope> {
    make_ids(count).into_iter().map(|id| make_tenant_envelope(&id, "large"))
}

fn lease_batch(harness: &TestHarness, max_count: usize) -> Vec<Lease> {
    harness.puller(INBOX).unwrap().receive_batch(max_count, Duration::ZERO).unwrap()
}

fn list_ids(leases: &[Lease]) -> Vec<&str> {
    leases.iter().map(|lease| lease.id().as_str()).collect()
}

fn make_limited_inbox(limit: usize) -> Inbox {
    Inbox::new(INBOX).pull().max_concurrent_calls_per_key(limit)
}

#[test]
fn a_high_priority_overtakes_an_old_backlog_which_gets_every_ninth_message() {
    let harness = TestHarness::with_pull_inbox();
    harness.commit_sends_to(INBOX, make_ids(100).iter().map(|id| make_envelope(id)));
    harness.advance(DAY);
    let urgent = (0..20).map(|number| make_envelope(&format!("u{number}")));
    harness.commit_sends_to(INBOX, urgent.map(|it| it.with_priority(Priority::High)));
    let initials: String = harness.drain_inbox().iter().take(24).map(|id| &id[..1]).collect();
    assert_eq!(initials, "uuuuuuuumuuuuuuuumuuuumm");
}

#[test]
fn one_message_runs_within_a_round_behind_a_ready_scheduled_or_retrying_backlog() -> Result<()> {
    for (delay, is_retrying, restarts) in [Duration::ZERO, MINUTE]
        .into_iter()
        .flat_map(|delay| [false, true].map(|is_retrying| (delay, is_retrying)))
        .flat_map(|(delay, is_retrying)| [false, true].map(|it| (delay, is_retrying, it)))
    {
        let mut harness = TestHarness::with_pull_inbox();
        let deliver_at = harness.now() + delay;
        harness.commit_sends_to(INBOX, make_backlog(600).map(|it| it.with_deliver_at(deliver_at)));
        if is_retrying {
            harness.advance(delay);
            let leases = lease_batch(&harness, usize::MAX);
            assert_eq!(leases.len(), 600, "a key with no limit may hold every lease");
            harness.transact(|tx| leases.iter().try_for_each(|it| tx.abandon(it, "not yet")))?;
        }
        let single = make_tenant_envelope("single", "small");
        harness.accept_all([single.with_deliver_at(harness.now() + 2 * delay)]);
        harness.advance(HOUR);
        if restarts {
            harness.restart();
        }
        assert!(list_ids(&lease_batch(&harness, 2)).contains(&"single"));
    }
    Ok(())
}

#[test]
fn the_limit_per_key_spans_priorities_and_exempts_messages_with_no_key() -> Result<()> {
    let harness = TestHarness::with_inbox(|| make_limited_inbox(2));
    harness.accept_all(make_backlog(3));
    harness.accept_all([make_tenant_envelope("urgent", "large").with_priority(Priority::High)]);
    harness.accept_all(["a", "b", "c"].map(|id| make_envelope(id).with_priority(Priority::Low)));
    let leases = lease_batch(&harness, 9);
    assert_eq!(list_ids(&leases), ["urgent", "m00000", "a", "b", "c"]);

    let puller = harness.puller(INBOX)?;
    harness.transact(|tx| tx.defer(&leases[0]))?;
    let next = lease_batch(&harness, 9);
    assert_eq!(list_ids(&next), ["m00001"]);
    assert!(matches!(puller.receive_deferred(leases[0].id()), Err(Error::Busy)));
    harness.transact(|tx| tx.complete(&next[0]))?;
    let deferred = puller.receive_deferred(leases[0].id())?;
    assert!(deferred.is_some() && puller.receive_deferred(leases[0].id())?.is_none());
    assert!(harness.try_lease_next().is_none());
    Ok(())
}

#[test]
fn a_consumer_that_waits_for_the_limit_per_key_is_woken_when_a_lease_ends() -> Result<()> {
    let harness = TestHarness::threaded(|builder| builder.inbox(make_limited_inbox(1)));
    harness.accept_all(make_backlog(200));
    let (puller, received) = (harness.puller(INBOX)?, SharedLog::default());
    let consume = || {
        (0..100).try_for_each(|_| {
            let lease = puller.receive_timeout(TEST_TIMEOUT)?.ok_or(Error::TimedOut)?;
            received.push(lease.id().to_string());
            harness.transact(|tx| tx.complete(&lease))
        })
    };
    std::thread::scope(|scope| {
        let other = scope.spawn(consume);
        consume().and(other.join().unwrap())
    })?;
    assert_eq!(received.take(), make_ids(200));
    Ok(())
}

#[test]
fn concurrent_senders_and_handlers_keep_the_limit_per_key_and_handle_each_message_once() {
    let running = std::sync::Arc::new([const { std::sync::Mutex::new(()) }; 40]);
    let harness = TestHarness::threaded(move |builder| {
        let running = running.clone();
        let inbox = Inbox::new(INBOX).max_concurrent_calls(6).max_concurrent_calls_per_key(1);
        builder.checkpoint_bytes(32 << 10).inbox(inbox.max_attempts(1).on_any(
            move |message, context| {
                let tenant: usize = message.fairness_key().unwrap().parse()?;
                let _guard =
                    running[tenant].try_lock().map_err(|_| "the key is already running")?;
                std::thread::yield_now();
                increment_id_counter(message, context)
            },
        ))
    });
    let (ids, harness) = (make_ids(3000), &harness);
    std::thread::scope(|scope| {
        for (seed, ids) in (0..).zip(ids.chunks(1000)) {
            let mut rng = fastrand::Rng::with_seed(seed);
            scope.spawn(move || {
                for batch in ids.chunks(5) {
                    let envelopes = batch.iter().map(|id| {
                        let envelope = make_tenant_envelope(id, &rng.usize(..40).to_string());
                        let envelope = envelope.with_priority(Priority::ALL[rng.usize(1..4)]);
                        if rng.u8(..4) == 0 {
                            envelope.with_ordering_key(&id[5..])
                        } else {
                            envelope
                        }
                    });
                    harness.commit_sends_to(INBOX, envelopes);
                }
            });
        }
    });
    harness.run_until_idle();
    harness.assert_empty();
    assert!(ids.iter().all(|id| harness.get_counter(id) == 1));
}

#[test]
fn raising_the_limit_per_key_releases_a_blocked_key() -> Result<()> {
    let harness = TestHarness::with_inbox(|| make_limited_inbox(1));
    harness.accept_all(make_backlog(5));
    let first = lease_batch(&harness, 9);
    harness.add_inbox(make_limited_inbox(3))?;
    assert_eq!((first.len(), lease_batch(&harness, 9).len()), (1, 2));
    Ok(())
}

#[test]
fn an_ordering_key_keeps_due_order_across_priorities() {
    for [earlier, later] in [
        [Priority::Low, Priority::High],
        [Priority::Low, Priority::Normal],
        [Priority::Normal, Priority::High],
    ] {
        let harness = TestHarness::with_pull_inbox();
        let scheduled = make_keyed_envelope("earlier", "k").with_deliver_at(harness.now() + SECOND);
        harness.accept_all([scheduled.with_priority(earlier)]);
        harness.advance(MINUTE);
        harness.accept_all([make_keyed_envelope("later", "k").with_priority(later)]);
        assert_eq!(harness.drain_inbox(), ["earlier", "later"]);
    }
}

#[test]
fn a_clock_that_goes_back_neither_blocks_a_ready_message_nor_starves_its_key() {
    let harness = TestHarness::with_pull_inbox();
    let start = harness.now();
    harness.accept_all([make_tenant_envelope("timer", "small").with_deliver_at(start + HOUR)]);
    harness.sim.clock().set(start + DAY);
    harness.accept_all([make_tenant_envelope("ready", "small")]);
    harness.sim.clock().set(start);
    harness.accept_all(make_backlog(3));
    assert_eq!(harness.drain_inbox(), ["ready", "m00000", "m00001", "m00002"]);
}

#[test]
fn both_fields_survive_a_topic_an_outbox_a_link_expiry_and_replay() -> Result<()> {
    let receiver = TestHarness::with_pull_inbox();
    let link = receiver.sim.link(INBOX);
    link.connect(&receiver);
    let sender = receiver
        .sim
        .builder("sender")
        .destination_with(Destination::new(DESTINATION).transport(link))
        .open()?;
    // The payload is large enough for the deliveries of a publish to share it.
    let envelope = Envelope::new(parse_id("m"), "x".repeat(200))
        .with_priority(Priority::Lowest)
        .with_fairness_key("tenant")
        .with_expires_at(receiver.now() + MINUTE);
    sender.transact(|tx| {
        tx.subscribe(TOPIC, DESTINATION)?;
        tx.publish(TOPIC, &envelope)
    })?;
    receiver.advance(HOUR);
    let [letter] = receiver.list_dead_letters(Filter::all()).try_into().unwrap();
    assert_eq!(letter.reason, DeadReason::PastExpiry);
    assert_eq!(receiver.replay_all(Filter::all(), Replay::AsSent)?, 1);
    let lease = receiver.lease_next();
    assert_eq!((lease.priority(), lease.fairness_key()), (Priority::Lowest, Some("tenant")));
    Ok(())
}

#[test]
fn an_outbox_carries_both_fields_and_keeps_commit_order() {
    let transport = MockTransport::accepting();
    let harness =
        TestHarness::new(move |builder| builder.destination_with(transport.make_destination()));
    let urgent = make_tenant_envelope("urgent", "small").with_priority(Priority::Highest);
    harness.commit_sends(make_backlog(2).chain([urgent.clone()]));
    assert_eq!(harness.get_outbox_entry("urgent").message.envelope, urgent);
    harness.run_until_idle();
    assert_eq!(transport.take_ids(), ["m00000", "m00001", "urgent"]);
}

#[test]
fn peek_and_queue_stats_include_every_priority_and_key_in_due_order() -> Result<()> {
    let mut harness = TestHarness::with_pull_inbox();
    let start = harness.now();
    for envelope in [
        make_tenant_envelope("head", "a").with_ordering_key("k"),
        make_tenant_envelope("blocked", "b").with_ordering_key("k"),
        make_tenant_envelope("scheduled", "a").with_deliver_at(start + HOUR),
        make_envelope("default"),
        make_envelope("urgent").with_priority(Priority::High),
    ] {
        harness.accept_all([envelope]);
        harness.advance(SECOND);
    }
    for _ in 0..2 {
        let peeked = harness.puller(INBOX)?.peek(9)?;
        let ids = Vec::from_iter(peeked.iter().map(|pending| pending.message.id().as_str()));
        assert_eq!(ids, ["head", "default", "urgent", "scheduled"]);
        assert_eq!(harness.get_queue_stats(INBOX).oldest, Some(start));
        harness.restart();
    }
    Ok(())
}

#[test]
fn wait_idle_waits_for_a_retry_but_not_for_a_paused_inbox_or_a_scheduled_message() -> Result<()> {
    let harness = TestHarness::with_inbox(|| {
        Inbox::new(INBOX).on_any(|message, context| match context.attempt() {
            1 => Err("not yet".into()),
            _ => increment_id_counter(message, context),
        })
    });
    harness.pause(INBOX)?;
    let scheduled = make_tenant_envelope("scheduled", "a").with_deliver_at(harness.now() + DAY);
    harness.accept_all([scheduled, make_tenant_envelope("retried", "a")]);
    harness.wait_idle(Duration::ZERO)?;
    harness.resume(INBOX)?;
    harness.run_until_idle();
    assert_eq!(harness.get_inbox_entry("retried").attempts, 1);
    assert!(matches!(harness.wait_idle(Duration::ZERO), Err(Error::TimedOut)));
    harness.advance(MINUTE);
    harness.wait_idle(Duration::ZERO)?;
    assert_eq!(["retried", "scheduled"].map(|id| harness.get_counter(id)), [1, 0]);
    harness.advance(DAY);
    harness.assert_empty();
    Ok(())
}

#[test]
fn poison_is_detected_although_each_start_serves_over_2048_other_keys_first() -> Result<()> {
    const KEY_COUNT: usize = 2100;
    let mut harness = TestHarness::with_pull_inbox();
    let ids = make_ids(8 * KEY_COUNT);
    let keys = (0..KEY_COUNT).cycle().map(|number| number.to_string());
    harness.commit_sends_to(
        INBOX,
        ids.iter().zip(keys).map(|(id, key)| make_tenant_envelope(id, &key)),
    );
    harness.accept_all([make_tenant_envelope("poison", "last")]);
    for _ in 0..7 {
        harness.advance(MINUTE);
        let leases = lease_batch(&harness, KEY_COUNT);
        harness.transact(|tx| leases.iter().try_for_each(|lease| tx.complete(lease)))?;
        let lease = harness.lease_next();
        assert_eq!(lease.id().as_str(), "poison");
        harness.crash();
    }
    harness.advance(MINUTE);
    lease_batch(&harness, KEY_COUNT + 1);
    harness.expect_one_dead_letter("poison", DeadReason::Poison);
    Ok(())
}

#[test]
fn invalid_values_are_rejected_by_name() {
    let harness = TestHarness::with_pull_inbox();
    let envelope = make_tenant_envelope("m", &"k".repeat(257));
    let errors = [
        (harness.transact(|tx| tx.send(INBOX, &envelope)), "fairness key"),
        (harness.add_inbox(make_limited_inbox(0)), "max_concurrent_calls_per_key"),
        ("urgent".parse::<Priority>().map(drop), "priority named \"urgent\""),
    ];
    for (result, expected) in errors {
        let error = result.unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
    harness.assert_empty();
}
