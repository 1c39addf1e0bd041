//! Observers, and the messages buffered for them while they fail.

use onceward::{Breaker, Error, Observer, ObserverHandle, Removal, Result};

use crate::fixture::*;

/// Changes an observer's options.
type ConfigureObserver = fn(Observer) -> Observer;

/// The client behind an observer. The observer fails while `is_disconnected` is set.
#[derive(Clone, Copy, Default)]
struct MockClient {
    is_disconnected: SharedCell<bool>,
    received: SharedLog<String>,
    missed: SharedCell<u64>,
    removals: SharedLog<Removal>,
}

impl MockClient {
    fn make_observer(self) -> Observer {
        let observer = Observer::new(move |message| {
            if self.is_disconnected.get() {
                return Err("disconnected".into());
            }
            self.missed.with(|missed| *missed += message.missed);
            self.received.push(message.id().to_string());
            Ok(())
        });
        observer.on_removed(move |removal| self.removals.push(removal))
    }
}

fn publish_all(harness: &TestHarness, ids: &[String]) {
    harness
        .transact(|tx| ids.iter().try_for_each(|id| tx.publish(TOPIC, make_envelope(id)).map(drop)))
        .unwrap();
}

/// Opens an engine with an observer that has just failed on the first of two messages.
fn open_with_failing_observer(
    configure: ConfigureObserver,
) -> (TestHarness, MockClient, ObserverHandle) {
    let (harness, client) = (TestHarness::without_queues(), MockClient::default());
    client.is_disconnected.set(true);
    let handle = harness.observe(TOPIC, configure(client.make_observer())).unwrap();
    publish_all(&harness, &make_ids(2));
    harness.run_until_idle();
    (harness, client, handle)
}

#[test]
fn an_observer_receives_committed_publishes_in_order_until_its_handle_is_dropped() -> Result<()> {
    let (harness, client) = (TestHarness::without_queues(), MockClient::default());
    let handle = harness.observe(TOPIC, client.make_observer())?;
    let aborted = harness
        .transact(|tx| tx.publish(TOPIC, make_envelope("never")).and(Err::<(), _>(Error::Busy)));
    assert!(aborted.is_err());
    publish_all(&harness, &make_ids(300));
    assert_eq!(client.received.count(), 0, "the observer ran on the committing thread");
    harness.run_until_idle();
    assert_eq!(client.received.take(), make_ids(300));
    drop(handle);
    assert_eq!(harness.transact(|tx| tx.publish(TOPIC, make_envelope("unseen")))?, 0);
    Ok(())
}

#[test]
fn an_observer_never_receives_a_publish_that_was_not_made_durable() -> Result<()> {
    let (mut harness, client) = (TestHarness::without_queues(), MockClient::default());
    let _handle = harness.observe(TOPIC, client.make_observer())?;
    harness.fail_next_commit();
    let ticket = harness.submit(|tx| tx.publish(TOPIC, make_envelope("a")))?;
    harness.run_until_idle();
    assert!(ticket.wait().is_err() && client.received.count() == 0);
    harness.restart();
    Ok(())
}

#[test]
fn buffered_messages_are_replayed_before_new_ones_when_a_probe_succeeds() {
    let (harness, client, handle) = open_with_failing_observer(|observer| observer);
    harness.advance(3 * SECOND);
    client.is_disconnected.set(false);
    publish_all(&harness, &make_ids(3)[2..]);
    harness.advance(3 * SECOND);
    assert_eq!(client.received.count(), 0, "the circuit is still open");
    harness.advance(HOUR);
    assert_eq!((client.received.take(), client.missed.get()), (make_ids(3), 0));
    assert!(handle.is_subscribed());
}

#[test]
fn a_full_buffer_drops_and_counts_the_oldest_and_report_alive_replays_the_remainder() {
    let (harness, client, handle) = open_with_failing_observer(|observer| observer);
    let ids = make_ids(1005);
    publish_all(&harness, &ids[2..]);
    harness.advance(3 * SECOND);
    client.is_disconnected.set(false);
    handle.report_alive();
    harness.run_until_idle();
    assert_eq!((&client.received.take()[..], client.missed.get()), (&ids[5..], 5));
}

#[test]
fn an_observer_is_removed_after_its_grace_period_or_without_one_at_the_failure_threshold()
-> Result<()> {
    let cases: [(ConfigureObserver, u32); 4] = [
        (|observer| observer, 30),
        (|observer| observer.grace(None), 2),
        (|observer| observer.breaker(None), 2),
        (|observer| observer.grace(None).breaker(Breaker { failures: 5, ..Breaker::default() }), 4),
    ];
    for (configure, seconds) in cases {
        let (harness, client, handle) = open_with_failing_observer(configure);
        harness.advance(seconds * SECOND - MILLISECOND);
        assert!(handle.is_subscribed());
        harness.advance(MILLISECOND);
        assert!(!handle.is_subscribed());
        harness.advance(HOUR);
        let [removal] = client.removals.take().try_into().unwrap();
        assert_eq!((&*removal.last_error, removal.missed), ("disconnected", 2));
        assert_eq!(harness.transact(|tx| tx.publish(TOPIC, make_envelope("unseen")))?, 0);
    }
    Ok(())
}

#[test]
fn a_stuck_observer_delays_no_other_and_is_removed_after_its_grace_period() -> Result<()> {
    let (harness, healthy) = (TestHarness::threaded(|builder| builder), MockClient::default());
    let (is_stuck, is_released, is_removed) =
        (SharedCell::default(), SharedCell::default(), SharedCell::default());
    let stuck = Observer::new(move |_| {
        is_stuck.set(true);
        is_released.wait();
        Ok(())
    });
    let stuck = stuck.on_removed(move |_| is_removed.set(true));
    let _stuck = harness.observe(TOPIC, stuck)?;
    let handle = harness.observe(TOPIC, healthy.make_observer())?;
    publish_all(&harness, &make_ids(1));
    is_stuck.wait();
    publish_all(&harness, &make_ids(9)[1..]);
    healthy.received.wait_for_count(9);
    drop(handle);
    harness.sim.skip(31 * SECOND);
    is_removed.wait();
    is_released.set(true);
    Ok(())
}

#[test]
fn a_disk_stall_does_not_count_toward_the_grace_period() -> Result<()> {
    let (harness, client) = (TestHarness::threaded(|builder| builder), MockClient::default());
    let handle = harness.observe(TOPIC, client.make_observer())?;
    let stall = harness.sim.disk().stall_syncs("journal");
    let ticket = harness.submit(|tx| tx.publish(TOPIC, make_envelope("a")))?;
    for _ in 0..20 {
        std::thread::park_timeout(MILLISECOND);
        harness.sim.skip(MINUTE);
    }
    assert!(handle.is_subscribed());
    drop(stall);
    ticket.wait()?;
    client.received.wait_for_count(1);
    Ok(())
}
