//! Batch handlers and pulled batches.

use std::time::Duration;

use onceward::testing::Sim;
use onceward::{
    BatchContext, Batching, DeadReason, Envelope, Error, Failure, Inbox, MessageType, Reject,
    Result, Status,
};

use crate::fixture::*;

const NUMBER: MessageType<u64> = MessageType::new("number");

fn make_number(number: u64) -> Envelope {
    NUMBER.envelope(parse_id(&number.to_string()), &number).unwrap()
}

fn add_to_sum(numbers: &[u64], batch: &mut BatchContext<'_>) -> Result<(), Failure> {
    batch.update(COUNTERS, "sum", |sum| *sum += numbers.iter().sum::<u64>())?;
    Ok(())
}

/// Returns an engine whose handler adds each batch to the counter `sum` and then calls `finish`,
/// with the log of its calls.
fn open_summing(
    batching: Batching,
    finish: fn(&[u64], &mut BatchContext<'_>) -> Result<(), Failure>,
) -> (TestHarness, SharedLog<Vec<u64>>) {
    let calls = SharedLog::default();
    let harness = TestHarness::with_inbox(move || {
        let inbox = Inbox::new(INBOX).on_batch(NUMBER, batching, move |numbers, batch| {
            calls.push(numbers.clone());
            add_to_sum(&numbers, batch)?;
            finish(&numbers, batch)
        });
        inbox.on_any(increment_id_counter)
    });
    (harness, calls)
}

#[test]
fn a_batch_runs_at_its_size_or_after_its_wait_in_one_commit() {
    let (harness, calls) = open_summing(Batching::new(3, HOUR), |_, _| Ok(()));
    harness.accept_all((1..=7).map(make_number));
    let commit_count = harness.stats().commits;
    harness.run_until_idle();
    assert_eq!(calls.take(), [[1, 2, 3], [4, 5, 6]]);
    assert_eq!(harness.stats().commits, commit_count + 2);

    harness.advance(HOUR - SECOND);
    harness.accept_all([make_number(8), make_envelope("single")]);
    harness.run_until_idle();
    assert_eq!((calls.count(), harness.get_counter("single")), (0, 1));
    harness.advance(SECOND + MILLISECOND);
    assert_eq!((calls.take(), harness.get_counter("sum")), (vec![vec![7, 8]], 36));
}

#[test]
fn a_backlog_fills_batches_and_does_not_wait_again() -> Result<()> {
    let (harness, calls) = open_summing(Batching::new(4, MINUTE), |_, _| Ok(()));
    harness.pause(INBOX)?;
    harness.accept_all((1..=3).map(make_number));
    harness.accept_all((4..=6).map(|number| make_number(number).with_ordering_key("key")));
    harness.advance(HOUR);
    harness.resume(INBOX)?;
    harness.run_until_idle();
    assert_eq!(calls.take(), [vec![1, 2, 3, 4], vec![5], vec![6]]);
    Ok(())
}

#[test]
fn a_failed_message_leaves_no_effect_in_the_batchs_total() {
    let (harness, calls) = open_summing(Batching::new(5, HOUR), |numbers, batch| {
        for (index, number) in numbers.iter().enumerate() {
            match number {
                10 => batch.fail(index, Reject::new("too large")),
                100 => batch.fail(index, "later"),
                1000 => batch.defer(index),
                _ => {}
            }
        }
        Ok(())
    });
    harness.accept_all([1, 10, 100, 1000, 2].map(make_number));
    harness.run_until_idle();
    assert_eq!(calls.take(), [vec![1, 10, 100, 1000, 2], vec![1, 2]]);
    assert_eq!(harness.get_counter("sum"), 3);
    harness.expect_one_dead_letter("10", DeadReason::Rejected(Reject::new("too large")));
    assert_eq!(harness.get_inbox_entry("100").last_error.as_deref(), Some("later"));
    assert_eq!(harness.get_inbox_entry("1000").status, Status::Deferred);
}

#[test]
fn a_call_that_stages_nothing_is_not_repeated_for_a_failed_message() {
    let call_count = SharedCell::new(0);
    let harness = TestHarness::with_inbox(move || {
        Inbox::new(INBOX).on_batch(NUMBER, Batching::new(3, HOUR), move |_, batch| {
            call_count.with(|count| *count += 1);
            batch.fail(1, "later");
            Ok(())
        })
    });
    harness.accept_all((0..3).map(make_number));
    harness.run_until_idle();
    assert_eq!((call_count.get(), harness.stats().inbox_pending), (1, 1));
    assert_eq!(harness.get_inbox_entry("1").attempts, 1);
}

#[test]
fn only_the_message_that_makes_a_call_fail_is_charged() {
    let (harness, calls) = open_summing(Batching::new(64, HOUR), |numbers, _| {
        assert!(!numbers.contains(&40), "cannot handle 40");
        if numbers.contains(&7) { Err("cannot handle 7".into()) } else { Ok(()) }
    });
    harness.accept_all((0..63).map(make_number));
    harness.accept_all([make_envelope("undecodable").with_subject("number")]);
    harness.run_until_idle();
    assert_eq!(harness.get_counter("sum"), (0..63).sum::<u64>() - 47);
    assert_eq!(["7", "40"].map(|id| harness.get_inbox_entry(id).attempts), [1, 1]);
    assert_eq!((harness.stats().inbox_pending, harness.stats().dead), (2, 1));
    assert!(calls.count() <= 25, "{} calls", calls.count());
}

#[test]
fn a_batch_whose_commit_is_too_large_is_split() {
    let (harness, _) = open_summing(Batching::new(4, HOUR), |numbers, batch| {
        for number in numbers {
            batch.put(
                onceward::ByteTable::new("blobs"),
                &number.to_be_bytes(),
                &vec![0; 17 << 20],
            )?;
        }
        Ok(())
    });
    harness.accept_all((1..=4).map(make_number));
    harness.run_until_idle();
    assert_eq!(harness.get_counter("sum"), 10);
}

#[test]
fn a_message_that_is_cancelled_while_its_batch_waits_is_left_out() -> Result<()> {
    let (harness, calls) = open_summing(Batching::new(9, SECOND), |_, _| Ok(()));
    harness.accept_all((1..=3).map(make_number));
    harness.run_until_idle();
    assert!(harness.transact(|tx| tx.cancel(INBOX, &parse_id("2")))?);
    harness.advance(2 * SECOND);
    assert_eq!((calls.take(), harness.get_queue_stats(INBOX).active), (vec![vec![1, 3]], 0));
    harness.assert_empty();
    Ok(())
}

#[test]
fn a_handler_can_reschedule_and_cancel_messages_of_its_batch() {
    let (harness, _) = open_summing(Batching::new(3, HOUR), |_, batch| {
        let (first, second, later) = (batch.message(0), batch.message(1), batch.now() + DAY);
        batch.reschedule(INBOX, first.id(), later)?;
        batch.cancel(INBOX, second.id())?;
        Ok(())
    });
    harness.accept_all((1..=3).map(make_number));
    harness.run_until_idle();
    assert_eq!((harness.get_counter("sum"), harness.stats().inbox_pending), (6, 1));
    assert_eq!(harness.get_inbox_entry("1").status, Status::Scheduled);
}

#[test]
fn only_the_message_that_makes_a_batch_outlive_its_lease_is_charged() {
    let sim = Sim::new(1);
    let harness = TestHarness::with_sim(&sim.clone(), move |builder| {
        let sim = sim.clone();
        let handler = move |numbers: Vec<u64>, batch: &mut BatchContext<'_>| {
            if numbers.contains(&2) {
                sim.advance(5 * MINUTE + MILLISECOND);
            }
            add_to_sum(&numbers, batch)
        };
        builder.inbox(Inbox::new(INBOX).max_attempts(1).on_batch(
            NUMBER,
            Batching::new(3, HOUR),
            handler,
        ))
    });
    harness.accept_all((1..=3).map(make_number));
    harness.run_until_idle();
    harness.expect_one_dead_letter("2", DeadReason::RetriesExhausted);
    assert_eq!(harness.get_counter("sum"), 4);
}

#[test]
fn each_call_of_a_split_batch_has_the_whole_lease_duration() {
    let sim = Sim::new(1);
    let harness = TestHarness::with_sim(&sim.clone(), move |builder| {
        let sim = sim.clone();
        let handler = move |numbers: Vec<u64>, batch: &mut BatchContext<'_>| {
            sim.advance(2 * MINUTE);
            if numbers.contains(&2) {
                return Err("cannot handle 2".into());
            }
            add_to_sum(&numbers, batch)
        };
        let batching = Batching::new(4, Duration::ZERO);
        builder.inbox(Inbox::new(INBOX).max_attempts(1).on_batch(NUMBER, batching, handler))
    });
    harness.accept_all((1..=4).map(make_number));
    harness.run_until_idle();
    let letter = harness.expect_one_dead_letter("2", DeadReason::RetriesExhausted);
    assert_eq!(letter.last_error.as_deref(), Some("cannot handle 2"));
    assert_eq!(harness.get_counter("sum"), 8);
}

#[test]
fn a_waiting_batch_is_released_without_an_attempt_by_pausing_replacing_and_closing() -> Result<()> {
    let (mut harness, calls) = open_summing(Batching::new(9, MINUTE), |_, _| Ok(()));
    let interruptions: [fn(&mut TestHarness); 3] = [
        |harness| harness.pause(INBOX).unwrap(),
        |harness| harness.add_inbox(Inbox::new(INBOX).pull()).unwrap(),
        |harness| harness.stop_inbox(INBOX, TEST_TIMEOUT).unwrap(),
    ];
    for (number, interrupt) in (1..).zip(interruptions) {
        harness.accept_all([make_number(number)]);
        harness.run_until_idle();
        assert_eq!(harness.get_queue_stats(INBOX).active, 1);
        interrupt(&mut harness);
        harness.advance(2 * MINUTE);
        let attempts = harness.get_inbox_entry(&number.to_string()).attempts;
        assert_eq!((calls.count(), harness.get_queue_stats(INBOX).active, attempts), (0, 0, 0));
        harness.resume(INBOX)?;
        harness.restart();
        harness.run_until_idle();
        assert_eq!(calls.take(), [[number]]);
    }
    Ok(())
}

#[test]
fn only_the_poison_message_of_a_batch_is_dead_lettered() {
    let sim = Sim::new(1);
    let mut harness = TestHarness::with_sim(&sim.clone(), move |builder| {
        let sim = sim.clone();
        builder.inbox(Inbox::new(INBOX).on_batch(
            NUMBER,
            Batching::new(9, SECOND),
            move |numbers, batch| {
                if numbers.contains(&3) {
                    sim.kill();
                }
                add_to_sum(&numbers, batch)
            },
        ))
    });
    harness.accept_all((1..=5).map(make_number));
    for _ in 0..7 {
        harness.advance(MINUTE);
        harness.restart();
    }
    harness.advance(MINUTE);
    harness.expect_one_dead_letter("3", DeadReason::Poison);
    assert_eq!(harness.get_counter("sum"), 12);
}

#[test]
fn contradictory_batch_options_are_rejected() {
    let harness = TestHarness::without_queues();
    let make_inbox =
        |size| Inbox::new(INBOX).on_batch(NUMBER, Batching::new(size, HOUR), |_, _| Ok(()));
    for (inbox, option) in
        [(make_inbox(0), "max_size"), (make_inbox(1).auto_complete(false), "auto_complete")]
    {
        let error = harness.add_inbox(inbox).unwrap_err();
        assert!(matches!(&error, Error::InvalidOptions(text) if text.contains(option)), "{error}");
    }
}

#[test]
fn a_pulled_batch_commits_without_its_failed_cancelled_and_expired_messages() -> Result<()> {
    let harness = TestHarness::with_pull_inbox();
    let ids = ["ok", "fails", "rejected", "cancelled", "expires", "last"];
    harness.accept_all(ids.map(make_envelope));
    let leases = harness.puller(INBOX)?.receive_batch(9, Duration::ZERO)?;
    harness.transact(|tx| tx.cancel(INBOX, &parse_id("cancelled")))?;
    harness.advance(59 * SECOND);
    for lease in leases.iter().filter(|lease| lease.id().as_str() != "expires") {
        lease.renew()?;
    }
    let mut run_count = 0;
    let handled_count = harness.transact(|tx| {
        let handled_count = tx.handle_each(&leases, |message, context| {
            increment_id_counter(message, context)?;
            match message.id().as_str() {
                "fails" => Err("later".into()),
                "rejected" => Err(Reject::new("never").into()),
                _ => Ok(()),
            }
        });
        // One lease ends between its check and the commit.
        run_count += 1;
        harness.advance(2 * SECOND);
        handled_count
    })?;
    assert_eq!((handled_count, run_count), (2, 2));
    assert_eq!(ids.map(|id| harness.get_counter(id)), [1, 0, 0, 0, 0, 1]);
    assert_eq!(["fails", "expires"].map(|id| harness.get_inbox_entry(id).attempts), [1, 1]);
    harness.expect_one_dead_letter("rejected", DeadReason::Rejected(Reject::new("never")));
    Ok(())
}
