//! A published payload is stored once, and for as long as a subscriber needs it.

use std::ops::ControlFlow;

use onceward::{Envelope, Error, Inbox, QueueKind, Reject, Result};

use crate::fixture::*;

const PAYLOAD_BYTES: usize = 1 << 20;

fn make_subscriber_names(count: usize) -> Vec<String> {
    (0..count).map(|number| format!("subscriber-{number}")).collect()
}

fn open_with_subscribers(count: usize, is_hooked: bool) -> TestHarness {
    TestHarness::new(move |builder| {
        let inboxes = make_subscriber_names(count).into_iter().map(|name| Inbox::new(name).pull());
        let builder = inboxes.fold(builder, onceward::Builder::inbox);
        if is_hooked { builder.on_retired(|_, _| Ok(())) } else { builder }
    })
}

fn subscribe_all(harness: &TestHarness, names: &[String]) -> Result<()> {
    harness.transact(|tx| names.iter().try_for_each(|name| tx.subscribe(TOPIC, name)))
}

fn make_publish(id: &str) -> Envelope {
    Envelope::new(parse_id(id), id.repeat(PAYLOAD_BYTES)).with_header("language", "en")
}

/// Crashes, and returns the size of the records in the journal.
fn measure_journal(harness: &mut TestHarness) -> Result<usize> {
    let mut journal_bytes = 0;
    harness.sim.crash();
    harness.sim.builder(STORE).read_journal(|record| {
        journal_bytes += record.bytes;
        ControlFlow::Continue(())
    })?;
    harness.restart();
    Ok(journal_bytes)
}

/// Completes the first message of `inbox`, which must have the content of `expected`.
#[track_caller]
fn assert_receives(harness: &TestHarness, inbox: &str, expected: &Envelope) -> Result<()> {
    let lease = harness.puller(inbox)?.receive()?;
    assert!(lease.payload() == expected.payload());
    assert_eq!(lease.header("language"), expected.header("language"));
    harness.transact(|tx| tx.complete(&lease))
}

#[test]
fn a_publish_to_100_subscribers_writes_its_payload_once() -> Result<()> {
    let (mut harness, names) = (open_with_subscribers(100, false), make_subscriber_names(100));
    subscribe_all(&harness, &names)?;
    let envelope = make_publish("a");
    assert_eq!(harness.transact(|tx| tx.publish(TOPIC, &envelope))?, 100);
    assert!((PAYLOAD_BYTES..PAYLOAD_BYTES * 11 / 10).contains(&measure_journal(&mut harness)?));

    for (index, name) in names.iter().enumerate() {
        assert_receives(&harness, name, &envelope)?;
        if index == 50 {
            harness.restart();
        }
    }
    harness.assert_empty();
    Ok(())
}

#[test]
fn a_buffered_publish_is_shared_on_its_way_through_the_outboxes() -> Result<()> {
    let (mut harness, names) = (open_with_subscribers(10, true), make_subscriber_names(10));
    let envelope = make_publish("a");
    drop(harness.transact(|tx| tx.publish_acknowledged(TOPIC, &envelope, HOUR))?);
    subscribe_all(&harness, &names)?;
    harness.run_until_idle();
    assert_eq!(harness.stats().inbox_pending, 10);
    // The topic's buffer had a copy of its own.
    assert!(measure_journal(&mut harness)? < PAYLOAD_BYTES * 21 / 10);
    names.iter().try_for_each(|name| assert_receives(&harness, name, &envelope))
}

#[test]
fn one_subscriber_can_cancel_reject_or_reschedule_without_affecting_another() -> Result<()> {
    let (mut harness, names) = (open_with_subscribers(4, false), make_subscriber_names(4));
    subscribe_all(&harness, &names)?;
    let [first, second] = ["a", "b"].map(make_publish);
    harness.transact(|tx| tx.publish(TOPIC, &first))?;
    harness.crash();
    harness.transact(|tx| tx.publish(TOPIC, &second))?;

    let view = harness.snapshot()?;
    let get_first_id = |name: &str| {
        Ok::<_, Error>(
            view.pending(QueueKind::Inbox, name, None).next().unwrap()?.message.id().clone(),
        )
    };
    let lease = harness.puller(&names[0])?.receive()?;
    harness.transact(|tx| {
        tx.reject(&lease, Reject::new("no"))?;
        tx.cancel(&names[1], &get_first_id(&names[1])?)?;
        tx.reschedule(&names[2], &get_first_id(&names[2])?, tx.now() + HOUR)
    })?;
    drop(view);
    assert_receives(&harness, &names[3], &first)?;
    for name in &names {
        assert_receives(&harness, name, &second)?;
    }
    harness.advance(HOUR);
    assert_receives(&harness, &names[2], &first)?;
    assert!(harness.list_dead_letters(Default::default())[0].message.payload() == first.payload());
    Ok(())
}

#[test]
fn a_copy_of_the_store_keeps_a_shared_payload() -> Result<()> {
    let (harness, names) = (open_with_subscribers(3, false), make_subscriber_names(3));
    subscribe_all(&harness, &names)?;
    harness.transact(|tx| tx.publish(TOPIC, make_publish("a")))?;
    harness.backup("backup")?;
    assert!(harness.sim.builder("backup").salvage("salvaged")?.is_whole());
    for directory in ["backup", "salvaged"] {
        assert_eq!(harness.sim.builder(directory).verify()?.pending, 3);
    }
    Ok(())
}

#[test]
fn a_publish_that_is_cancelled_in_its_own_transaction_leaves_no_payload() -> Result<()> {
    let (harness, names) = (open_with_subscribers(2, false), make_subscriber_names(2));
    subscribe_all(&harness, &names)?;
    harness.transact(|tx| {
        tx.publish(TOPIC, make_publish("a"))?;
        for name in &names {
            let pending = tx.pending(QueueKind::Inbox, name, None).next().unwrap()?;
            tx.cancel(name, pending.message.id())?;
        }
        Ok(())
    })?;
    // Dropping the harness verifies that no content row is left.
    harness.assert_empty();
    Ok(())
}
