//! Why messages and queues wait, how they are counted, and ending a wait early.

use std::assert_matches;

use onceward::{
    Answer, Backoff, Circuit, DedupStatus, Destination, DueCursor, Error, Filter, Inbox, Priority,
    QueueKind, Reject, Report, Result, Status, WaitCause,
};

use crate::fixture::*;

fn find_cause(harness: &TestHarness, queue: &str, id: &str) -> Option<WaitCause> {
    let kind = if queue == INBOX { QueueKind::Inbox } else { QueueKind::Outbox };
    let view = harness.snapshot().unwrap();
    view.diagnose(kind, queue).unwrap().find_wait_cause(&parse_id(id)).unwrap()
}

/// Asserts the cause of the message `id`, and that its queue has the same one.
#[track_caller]
fn assert_queue_cause(harness: &TestHarness, queue: &str, id: &str, expected: WaitCause) {
    assert!(WaitCause::NAMES.contains(&expected.name()));
    assert_eq!(find_cause(harness, queue, id).as_ref(), Some(&expected));
    assert_eq!(harness.get_queue_stats(queue).wait_cause, Some(expected));
}

fn get_backlog(harness: &TestHarness) -> [u64; 3] {
    let backlog = harness.get_queue_stats(INBOX).backlog;
    assert_eq!(harness.queue_summaries().unwrap()[0].backlog, backlog);
    assert!(!backlog.is_approximate);
    [backlog.due, backlog.scheduled, backlog.deferred]
}

fn open_pull_inbox(configure: fn(Inbox) -> Inbox) -> TestHarness {
    TestHarness::with_inbox(move || {
        configure(Inbox::new(INBOX).pull().backoff(Backoff::new(HOUR, HOUR)))
    })
}

fn fail_next_message(harness: &TestHarness) {
    let lease = harness.lease_next();
    harness.transact(|tx| tx.abandon(&lease, "failed")).unwrap();
}

fn retry_now(harness: &TestHarness, id: &str) -> Result<bool> {
    harness.transact(|tx| tx.retry_now(QueueKind::Inbox, INBOX, &parse_id(id)))
}

fn list_by_time(
    harness: &TestHarness,
    after: Option<DueCursor>,
) -> Result<Vec<(DueCursor, String)>> {
    let view = harness.snapshot()?;
    let messages = view.retrying(QueueKind::Inbox, INBOX, after).chain(view.scheduled(
        QueueKind::Inbox,
        INBOX,
        after,
    ));
    messages.map(|row| row.map(|(cursor, it)| (cursor, it.message.id().to_string()))).collect()
}

#[test]
fn scheduled_messages_are_listed_by_time_across_flows_and_pages() -> Result<()> {
    let harness = open_pull_inbox(|inbox| inbox);
    let schedule = |id, delay| make_envelope(id).with_deliver_at(harness.now() + delay);
    harness.accept_all([schedule("a", DAY), schedule("c", HOUR), make_envelope("ready")]);
    harness.checkpoint()?;
    harness.accept_all([schedule("b", HOUR).with_fairness_key("tenant")]);
    let all = list_by_time(&harness, None)?;
    assert_eq!(Vec::from_iter(all.iter().map(|(_, id)| id)), ["c", "b", "a"]);
    assert_eq!(list_by_time(&harness, Some(all[0].0.to_string().parse()?))?, all[1..]);
    Ok(())
}

#[test]
fn a_blocked_message_names_the_head_of_its_key_which_can_be_retried_now() -> Result<()> {
    for priority in [Priority::Normal, Priority::High] {
        let mut harness = open_pull_inbox(|inbox| inbox);
        harness.accept_all(
            ["a", "b", "c"].map(|id| make_keyed_envelope(id, "k").with_priority(priority)),
        );
        let behind_a = Some(WaitCause::OrderingKey { behind: Some(parse_id("a")) });
        assert_queue_cause(&harness, INBOX, "a", WaitCause::AwaitingPull);
        assert_eq!(find_cause(&harness, INBOX, "c"), behind_a);

        fail_next_message(&harness);
        harness.restart();
        let until = harness.get_inbox_entry("a").due_at;
        assert_queue_cause(&harness, INBOX, "a", WaitCause::Backoff { until });
        assert_eq!(find_cause(&harness, INBOX, "c"), behind_a);

        assert!(!retry_now(&harness, "b")? && !retry_now(&harness, "unknown")?);
        assert!(retry_now(&harness, "a")? && !retry_now(&harness, "a")?);
        harness.crash();
        assert_eq!(harness.get_inbox_entry("a").attempts, 1);
        assert_eq!(harness.drain_inbox(), ["a", "b", "c"]);
        assert_eq!(find_cause(&harness, INBOX, "a"), None);
    }
    Ok(())
}

#[test]
fn a_message_can_be_retried_repeatedly_at_one_instant() -> Result<()> {
    let harness = open_pull_inbox(|inbox| inbox);
    harness.accept_all([make_envelope("a")]);
    for _ in 0..3 {
        fail_next_message(&harness);
        assert!(retry_now(&harness, "a")?);
    }
    assert_eq!(harness.get_inbox_entry("a").attempts, 3);
    assert_eq!(harness.drain_inbox(), ["a"]);
    Ok(())
}

#[test]
fn retry_now_does_not_move_a_message_that_is_leased_before_it_commits() -> Result<()> {
    let harness = open_pull_inbox(|inbox| inbox);
    harness.accept_all([make_envelope("a")]);
    fail_next_message(&harness);
    let mut leases = Vec::new();
    let is_moved = harness.transact(|tx| {
        let is_moved = tx.retry_now(QueueKind::Inbox, INBOX, &parse_id("a"))?;
        if leases.is_empty() {
            assert!(is_moved);
            harness.sim.clock().advance(2 * HOUR);
            leases.push(harness.lease_next());
        }
        Ok(is_moved)
    })?;
    assert!(!is_moved);
    harness.transact(|tx| tx.complete(&leases[0]))?;
    assert!(harness.drain_inbox().is_empty());
    Ok(())
}

#[test]
fn a_passive_engine_is_named_instead_of_a_backoff() -> Result<()> {
    let mut harness = open_pull_inbox(|inbox| inbox);
    harness.accept_all([make_envelope("a")]);
    fail_next_message(&harness);
    harness.close()?;
    let passive = harness.sim.builder(STORE).open_passive()?;
    let cause =
        passive.snapshot()?.diagnose(QueueKind::Inbox, INBOX)?.find_wait_cause(&parse_id("a"))?;
    assert_eq!(cause, Some(WaitCause::NotRunning));
    drop(passive);
    harness.restart();
    Ok(())
}

#[test]
fn a_failed_hook_is_named_and_can_be_retried_now() -> Result<()> {
    let is_broken = SharedCell::new(true);
    let harness = TestHarness::with_inbox(move || {
        let inbox = Inbox::new(INBOX).on_any(|_, _| Err(Reject::new("no").into()));
        inbox
            .on_dead_letter(move |_, _| if is_broken.get() { Err("broken".into()) } else { Ok(()) })
    });
    harness.accept_all([make_envelope("a")]);
    harness.run_until_idle();
    let entry = harness.get_inbox_entry("a");
    assert_eq!((entry.status, get_backlog(&harness)), (Status::Retiring, [1, 0, 0]));
    assert_queue_cause(&harness, INBOX, "a", WaitCause::Hook { until: entry.due_at });
    is_broken.set(false);
    assert!(retry_now(&harness, "a")?);
    harness.run_until_idle();
    assert_eq!(harness.list_dead_letters(Filter::all()).len(), 1);
    Ok(())
}

#[test]
fn each_limit_of_an_inbox_is_named() -> Result<()> {
    let check = |configure: fn(Inbox) -> Inbox, get_expected: fn(&TestHarness) -> WaitCause| {
        let harness = open_pull_inbox(configure);
        harness.accept_all(["a", "b"].map(|id| make_envelope(id).with_fairness_key("tenant")));
        let _lease = harness.lease_next();
        assert_eq!(find_cause(&harness, INBOX, "a"), Some(WaitCause::InProgress));
        assert_eq!(find_cause(&harness, INBOX, "b"), Some(get_expected(&harness)));
    };
    check(|it| it.max_concurrent_calls(1), |_| WaitCause::ConcurrencyLimit { active: 1 });
    check(|it| it.max_concurrent_calls_per_key(1), |_| WaitCause::KeyConcurrencyLimit);
    check(|it| it.rate_limit(1, MINUTE), |it| WaitCause::RateLimit { until: it.now() + MINUTE });
    Ok(())
}

#[test]
fn a_missing_consumer_a_full_inbox_and_a_passive_engine_are_named() -> Result<()> {
    let mut harness = TestHarness::new(|builder| {
        builder
            .inbox(Inbox::new(INBOX).pull().capacity(1))
            .destination_with(Destination::new(DESTINATION))
    });
    harness.commit_sends([make_envelope("a")]);
    assert_queue_cause(&harness, DESTINATION, "a", WaitCause::NoTransport);
    harness.commit_sends_to(INBOX, ["b", "c"].map(make_envelope));
    harness.run_until_idle();
    let local_sends =
        harness.select_queues([(QueueKind::Outbox, INBOX), (QueueKind::Topic, INBOX)])?;
    assert_eq!(
        Vec::from_iter(local_sends.into_iter().map(|it| it.wait_cause)),
        [Some(WaitCause::InboxFull)]
    );
    harness.stop_inbox(INBOX, SECOND)?;
    assert_eq!(find_cause(&harness, INBOX, "b"), Some(WaitCause::NoHandler));
    assert!(harness.queue_summaries()?.iter().all(|queue| queue.is_blocked));

    harness.close()?;
    let passive = harness.sim.builder(STORE).open_passive()?;
    assert!(passive.queues()?.iter().all(|queue| queue.wait_cause == Some(WaitCause::NotRunning)));
    drop(passive);
    harness.restart();
    Ok(())
}

#[test]
fn an_open_breaker_names_its_next_probe_and_can_be_reset() -> Result<()> {
    let transport = MockTransport::failing();
    let harness = TestHarness::new(move |builder| {
        builder.destination_with(transport.make_destination().max_in_flight(1))
    });
    harness.commit_sends(["a", "b", "c", "d"].map(make_envelope));
    harness.run_until_idle();
    let expected = WaitCause::BreakerOpen { until: harness.now() + 5 * SECOND };
    assert_queue_cause(&harness, DESTINATION, "d", expected.clone());
    assert_queue_cause(&harness, DESTINATION, "a", expected);

    transport.set_report(Answer::Accepted);
    assert_eq!(transport.take_ids(), ["a", "b", "c"]);
    harness.reset_breaker(DESTINATION)?;
    harness.transact(|tx| tx.retry_now(QueueKind::Outbox, DESTINATION, &parse_id("b")))?;
    harness.run_until_idle();
    assert_eq!(harness.get_queue_stats(DESTINATION).circuit, Some(Circuit::Closed));
    assert_eq!(transport.take_ids(), ["b", "d"]);
    assert_matches!(harness.reset_breaker("unknown"), Err(Error::NotFound { .. }));
    Ok(())
}

#[test]
fn a_delay_that_the_receiver_asks_for_is_named() {
    let transport =
        MockTransport::with_report(Report::from(Answer::Backpressured).with_retry_after(MINUTE));
    let harness = TestHarness::new(move |builder| builder.destination(DESTINATION, transport));
    harness.commit_sends([make_envelope("a")]);
    harness.run_until_idle();
    harness.commit_sends([make_envelope("b")]);
    let until = harness.now() + MINUTE;
    assert_queue_cause(&harness, DESTINATION, "b", WaitCause::ReceiverDelay { until });
}

#[test]
fn a_diagnosis_shows_a_pause_and_a_retry_only_once_they_are_durable() -> Result<()> {
    let mut harness = open_pull_inbox(|inbox| inbox);
    harness.accept_all([make_envelope("a")]);
    fail_next_message(&harness);
    let backoff = WaitCause::Backoff { until: harness.get_inbox_entry("a").due_at };
    drop(harness.submit(|tx| {
        tx.retry_now(QueueKind::Inbox, INBOX, &parse_id("a"))?;
        tx.deliver(INBOX, make_envelope("b").sent_at(tx.now()))
    })?);
    assert_eq!(find_cause(&harness, INBOX, "a"), Some(backoff));
    assert_eq!(find_cause(&harness, INBOX, "b"), None);
    assert_eq!(list_by_time(&harness, None)?.len(), 1);
    assert_eq!(harness.snapshot()?.dedup_status(INBOX, &parse_id("b"))?, None);
    harness.pause(INBOX)?;
    assert_queue_cause(&harness, INBOX, "b", WaitCause::Paused);
    assert_eq!(
        harness.snapshot()?.dedup_status(INBOX, &parse_id("b"))?,
        Some(DedupStatus::Accepted)
    );

    harness.fail_next_commit();
    assert!(harness.resume(INBOX).is_err());
    assert!(harness.get_queue_stats(INBOX).is_paused);
    harness.restart();
    Ok(())
}

#[test]
fn a_scheduled_message_counts_as_due_once_its_time_has_passed() -> Result<()> {
    let mut harness = open_pull_inbox(|inbox| inbox);
    let schedule = |id, delay| make_envelope(id).with_deliver_at(harness.now() + delay);
    harness.accept_all([
        make_envelope("deferred"),
        make_envelope("ready"),
        schedule("soon", MINUTE),
        schedule("soon-in-flow", MINUTE).with_priority(Priority::Low),
        schedule("later", DAY),
    ]);
    let lease = harness.lease_next();
    harness.transact(|tx| tx.defer(&lease))?;
    drop(lease);
    assert_eq!(get_backlog(&harness), [1, 3, 1]);
    assert_eq!(find_cause(&harness, INBOX, "deferred"), Some(WaitCause::Deferred));
    let until = harness.now() + DAY;
    assert_eq!(find_cause(&harness, INBOX, "later"), Some(WaitCause::Scheduled { until }));

    harness.advance(HOUR);
    assert_eq!(get_backlog(&harness), [3, 1, 1]);
    harness.crash();
    assert_eq!(get_backlog(&harness), [3, 1, 1]);
    assert_eq!(harness.drain_inbox().len(), 3);
    assert_eq!(get_backlog(&harness), [0, 1, 1]);
    assert_eq!(harness.get_queue_stats(INBOX).wait_cause, None);
    Ok(())
}

#[test]
fn the_due_count_is_a_lower_bound_only_if_many_messages_are_overdue_and_many_are_not() -> Result<()>
{
    const HALF_COUNT: u64 = 10_200;
    let harness = open_pull_inbox(|inbox| inbox);
    harness.transact(|tx| {
        (0..2 * HALF_COUNT).try_for_each(|number| {
            let time = tx.now() + [MINUTE, HOUR][number as usize % 2];
            tx.send(INBOX, make_envelope(&number.to_string()).with_deliver_at(time))
        })
    })?;
    assert_eq!(get_backlog(&harness), [0, 2 * HALF_COUNT, 0]);
    harness.advance(MINUTE);
    let backlog = harness.get_queue_stats(INBOX).backlog;
    assert!(backlog.is_approximate && (10_000..HALF_COUNT).contains(&backlog.due), "{backlog:?}");
    harness.advance(HOUR);
    assert_eq!(get_backlog(&harness), [2 * HALF_COUNT, 0, 0]);
    Ok(())
}

#[test]
fn the_counts_of_many_queues_with_timers_become_exact_after_a_restart() -> Result<()> {
    const QUEUE_COUNT: u64 = 200;
    let mut harness = TestHarness::new(|builder| {
        (0..QUEUE_COUNT)
            .map(|number| Inbox::new(number.to_string()).pull())
            .fold(builder, onceward::Builder::inbox)
    });
    let timer = make_envelope("timer").with_deliver_at(harness.now() + HOUR);
    harness.transact(|tx| {
        (0..QUEUE_COUNT).try_for_each(|number| tx.send(&number.to_string(), &timer))
    })?;
    harness.restart();
    let sum_backlogs = || {
        harness
            .queue_summaries()
            .map(|queues| queues.iter().map(|it| it.backlog).sum::<onceward::Backlog>())
    };
    let (first, second) = (sum_backlogs()?, sum_backlogs()?);
    assert_eq!(
        (first.is_approximate, second.is_approximate, second.scheduled),
        (true, false, QUEUE_COUNT)
    );
    Ok(())
}

#[test]
fn dead_letters_are_selected_and_excluded_by_exact_reason() -> Result<()> {
    let harness = TestHarness::with_pull_inbox();
    for (id, reason) in [("a", "declined"), ("b", "declined twice"), ("c", "no c"), ("d", "no d")] {
        let message = make_envelope(id).sent_at(harness.now());
        harness.transact(|tx| tx.add_dead_letter(INBOX, &message, Reject::new(reason)))?;
    }
    let list_ids = |filter| -> String {
        harness.list_dead_letters(filter).iter().map(|it| it.message.id().to_string()).collect()
    };
    assert_eq!(list_ids(Filter::all().reason("declined")), "a");
    assert_eq!(list_ids(Filter::all().reason("rejected: no {id}").reason("declined")), "acd");
    assert_eq!(list_ids(Filter::all().reason("rejected").exclude_reason("declined")), "bcd");
    assert_eq!(list_ids(Filter::all().reason("reject")), "");
    Ok(())
}
