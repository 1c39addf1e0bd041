//! Priorities and fairness keys with async and batch handlers, timers, schedules and hooks.

use std::time::Duration;

use onceward::testing::Sim;
use onceward::{
    AsyncContext, Batching, Commit, Debounce, Envelope, Filter, Inbox, MessageType, Priority,
    Reject, Result, Schedule, Status,
};

use crate::fixture::*;

const NUMBER: MessageType<usize> = MessageType::new("number");
const NO_DELAY: Debounce = Debounce::new(Duration::ZERO, Duration::ZERO);

fn make_tenant_envelope(id: &str, tenant: impl ToString) -> Envelope {
    make_envelope(id).with_fairness_key(tenant.to_string())
}

fn make_backlog(count: usize) -> impl Iterator<Item = Envelope> {
    make_ids(count).into_iter().map(|id| make_tenant_envelope(&id, "large"))
}

/// Returns the index of each of `ids` that is not from `make_ids`.
fn find_other_ids(ids: &[String]) -> Vec<usize> {
    Vec::from_iter((0..ids.len()).filter(|&index| !ids[index].starts_with('m')))
}

#[test]
fn thousands_of_async_calls_reach_the_limit_per_key_and_never_exceed_it() {
    const KEY_COUNT: usize = 1000;
    const LIMIT: usize = 2;
    let (sim, running) = (Sim::new(1), SharedCell::new([0; KEY_COUNT]));
    let harness = TestHarness::with_sim(&sim.clone(), move |builder| {
        let sim = sim.clone();
        let handler = async move |context: AsyncContext| {
            let tenant: usize = context.message().fairness_key().unwrap().parse()?;
            running.with(|counts| counts[tenant] += 1);
            sim.sleep(SECOND).await;
            running.with(|counts| counts[tenant] -= 1);
            if context.attempt() == 1 && tenant.is_multiple_of(7) {
                return Err("not yet".into());
            }
            Ok(Commit::new(move |ctx| increment_id_counter(context.message(), ctx)))
        };
        let inbox = Inbox::new(INBOX).max_concurrent_calls(10_000);
        let inbox = inbox.max_concurrent_calls_per_key(LIMIT).on_match_async(|_| true, handler);
        // The caches then hold fewer flows than there are keys.
        builder.checkpoint_bytes(256 << 10).inbox(inbox)
    });
    let ids = make_ids(3 * LIMIT * KEY_COUNT);
    let envelopes = ids.iter().enumerate().map(|(index, id)| {
        make_tenant_envelope(id, index % KEY_COUNT).with_priority(Priority::ALL[index % 3])
    });
    harness.commit_sends_to(INBOX, envelopes);
    harness.advance(SECOND / 2);
    for _ in 0..3 {
        assert_eq!(running.get(), [LIMIT; KEY_COUNT]);
        assert_eq!(harness.get_queue_stats(INBOX).active, LIMIT * KEY_COUNT);
        harness.advance(SECOND);
    }
    harness.advance(MINUTE);
    harness.assert_empty();
    assert!(ids.iter().all(|id| harness.get_counter(id) == 1));
}

#[test]
fn an_async_call_that_outlives_its_lease_releases_its_key() {
    let harness = TestHarness::with_inbox(|| {
        Inbox::new(INBOX)
            .max_concurrent_calls(4)
            .max_concurrent_calls_per_key(1)
            .max_attempts(1)
            .on_match_async(
                |it| it.payload() == "hangs",
                |_| std::future::pending::<Result<(), _>>(),
            )
            .on_any(increment_id_counter)
    });
    harness.accept_all(["hangs", "next"].map(|id| make_tenant_envelope(id, "tenant")));
    harness.advance(MINUTE);
    assert_eq!(harness.get_counter("next"), 0);
    harness.advance(HOUR);
    assert_eq!((harness.get_counter("next"), harness.stats().dead), (1, 1));
}

#[test]
fn a_batch_has_at_most_the_limit_of_each_key_and_failures_release_it() -> Result<()> {
    const KEY_COUNT: usize = 5;
    let calls = SharedLog::<Vec<usize>>::default();
    let harness = TestHarness::with_inbox(move || {
        let inbox = Inbox::new(INBOX).max_concurrent_calls(3).max_concurrent_calls_per_key(2);
        inbox.max_attempts(2).on_batch(NUMBER, Batching::new(64, SECOND), move |numbers, batch| {
            calls.push(numbers.clone());
            if numbers.contains(&13) {
                return Err("the whole call fails".into());
            }
            for (index, number) in numbers.into_iter().enumerate() {
                match number {
                    27 => batch.fail(index, Reject::new("rejected")),
                    _ => increment_counter(batch, &number.to_string())?,
                }
            }
            Ok(())
        })
    });
    let envelopes = (0..100).map(|number| {
        let envelope = NUMBER.envelope(parse_id(&number.to_string()), &number).unwrap();
        envelope.with_fairness_key((number % KEY_COUNT).to_string())
    });
    harness.commit_sends_to(INBOX, envelopes);
    harness.advance(MINUTE);

    let calls = calls.take();
    assert_eq!(calls[0].len(), 2 * KEY_COUNT);
    for (numbers, tenant) in calls.iter().flat_map(|it| (0..KEY_COUNT).map(move |key| (it, key))) {
        let count = numbers.iter().filter(|&number| number % KEY_COUNT == tenant).count();
        assert!(count <= 2, "{numbers:?}");
    }
    for number in 0..100 {
        let expected = u64::from(![13, 27].contains(&number));
        assert_eq!(harness.get_counter(&number.to_string()), expected, "{number}");
    }
    assert_eq!((harness.stats().pending(), harness.stats().dead), (0, 2));
    Ok(())
}

#[test]
fn a_replaced_timer_counts_towards_its_key_until_its_lease_ends() -> Result<()> {
    let harness =
        TestHarness::with_inbox(|| Inbox::new(INBOX).pull().max_concurrent_calls_per_key(1));
    let set_timer = |priority| {
        let envelope = make_tenant_envelope("timer", "tenant").with_priority(priority);
        harness.transact(|tx| tx.set_timer(INBOX, &envelope, tx.now() + SECOND))?;
        harness.advance(2 * SECOND);
        Result::<()>::Ok(())
    };
    set_timer(Priority::Low)?;
    let replaced = harness.lease_next();
    set_timer(Priority::High)?;
    assert!(harness.try_lease_next().is_none());
    assert!(harness.transact(|tx| tx.complete(&replaced)).is_err());
    drop(replaced);
    harness.run_until_idle();
    let lease = harness.lease_next();
    assert_eq!((lease.priority(), lease.attempt()), (Priority::High, 1));
    harness.transact(|tx| tx.complete(&lease))?;
    harness.assert_empty();
    Ok(())
}

#[test]
fn a_debounced_message_runs_although_it_is_replaced_in_every_round() -> Result<()> {
    let harness = TestHarness::with_pull_inbox();
    harness.commit_sends_to(INBOX, make_backlog(20));
    let ids = (0..6).map(|_| {
        let envelope = make_tenant_envelope("summary", "small");
        harness.transact(|tx| tx.debounce(INBOX, &envelope, NO_DELAY))?;
        let lease = harness.lease_next();
        harness.transact(|tx| tx.complete(&lease)).map(|()| lease.id().to_string())
    });
    // One turn joins the queue of its ordering key, and the next one runs it.
    assert_eq!(find_other_ids(&ids.collect::<Result<Vec<_>>>()?), [2, 5]);
    Ok(())
}

#[test]
fn a_replaced_debounced_message_keeps_its_position_in_its_ordering_key() -> Result<()> {
    let harness = TestHarness::with_pull_inbox();
    let debounce = || {
        let envelope = make_tenant_envelope("summary", "small").with_ordering_key("key");
        harness.transact(|tx| tx.debounce(INBOX, &envelope, NO_DELAY))
    };
    harness.accept_all([make_keyed_envelope("m0", "key")]);
    let first = harness.lease_next();
    debounce()?;
    assert!(harness.try_lease_next().is_none());
    harness.advance(SECOND);
    harness.accept_all([make_keyed_envelope("m1", "key").with_priority(Priority::High)]);
    debounce()?;
    harness.transact(|tx| tx.complete(&first))?;
    debounce()?;
    let ids = harness.drain_inbox();
    assert_eq!((ids.len(), find_other_ids(&ids)), (2, vec![0]));
    Ok(())
}

#[test]
fn a_key_keeps_its_turn_while_its_message_is_not_durable() {
    let handled = SharedLog::default();
    let harness = TestHarness::with_inbox(move || {
        Inbox::new(INBOX).on_any(move |message, context| {
            handled.push(message.id().to_string());
            if message.fairness_key() == Some("large") {
                context.debounce(INBOX, make_tenant_envelope("summary", "small"), NO_DELAY)?;
            }
            Ok(())
        })
    });
    harness.commit_sends_to(INBOX, make_backlog(30));
    harness.run_until_idle();
    let indexes = find_other_ids(&handled.take());
    assert!(indexes.len() >= 10 && indexes[0] <= 3, "{indexes:?}");
    harness.assert_empty();
}

#[test]
fn a_tick_keeps_both_fields_and_runs_within_two_rounds() {
    let mut harness = TestHarness::new(|builder| {
        let envelope = make_tenant_envelope("report", "small").with_priority(Priority::Low);
        builder.inbox(Inbox::new(INBOX).pull()).schedule(INBOX, envelope, Schedule::every(HOUR))
    });
    harness.commit_sends_to(INBOX, make_backlog(20).map(|it| it.with_priority(Priority::Low)));
    harness.crash();
    harness.advance(HOUR + SECOND);
    let leases = [(); 3].map(|()| harness.lease_next());
    let ticks = Vec::from_iter(leases.iter().filter(|it| it.fairness_key() == Some("small")));
    assert!(matches!(ticks[..], [tick] if tick.priority() == Priority::Low), "{leases:?}");
}

#[test]
fn a_held_outcome_blocks_neither_its_fairness_key_nor_its_ordering_key() {
    let is_hook_failing = SharedCell::new(true);
    let mut harness = TestHarness::with_inbox(move || {
        let inbox = Inbox::new(INBOX).max_concurrent_calls(4).max_concurrent_calls_per_key(1);
        inbox
            .on_match(|it| it.payload() == "rejected", |_, _| Err(Reject::new("no").into()))
            .on_any(increment_id_counter)
            .on_dead_letter(move |letter, tx| {
                increment_counter(tx, letter.message.id().as_str())?;
                if is_hook_failing.get() { Err("the hook fails".into()) } else { Ok(()) }
            })
    });
    let make = |id| make_tenant_envelope(id, "tenant").with_ordering_key("key");
    let expired = make("expired").with_expires_at(harness.now());
    harness.accept_all([make("rejected"), expired, make("next").with_priority(Priority::High)]);
    harness.advance(MINUTE);
    assert_eq!(["rejected", "expired", "next"].map(|id| harness.get_counter(id)), [0, 0, 1]);
    for id in ["rejected", "expired"] {
        assert_eq!(harness.get_inbox_entry(id).status, Status::Retiring);
    }

    harness.crash();
    is_hook_failing.set(false);
    harness.advance(HOUR);
    assert_eq!(["rejected", "expired", "next"].map(|id| harness.get_counter(id)), [1; 3]);
    let letters = harness.list_dead_letters(Filter::all());
    let keys = Vec::from_iter(letters.iter().map(|letter| letter.message.fairness_key()));
    assert_eq!(keys, [Some("tenant"); 2]);
}
