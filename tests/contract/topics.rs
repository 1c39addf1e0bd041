//! Publishing to subscriptions and groups, and waiting for a subscriber.

use std::assert_matches;

use onceward::{
    Acknowledgement, DeadReason, Envelope, Error, Inbox, Observer, PublishFailure, Result,
    SinkAnswer, Topic, Watch,
};

use crate::fixture::*;

/// Opens an engine with inboxes `a`, `b` and `c`, and returns it with the log of each.
fn open_with_three_inboxes() -> (TestHarness, [SharedLog<String>; 3]) {
    let [a, b, c] = [(); 3].map(|()| SharedLog::default());
    let harness = TestHarness::new(move |builder| {
        builder
            .inbox(make_logging_inbox("a", a))
            .inbox(make_logging_inbox("b", b))
            .inbox(make_logging_inbox("c", c))
    });
    (harness, [a, b, c])
}

fn publish_and_run(harness: &TestHarness, envelope: Envelope) -> usize {
    let subscriber_count = harness.transact(|tx| tx.publish(TOPIC, &envelope)).unwrap();
    harness.run_until_idle();
    subscriber_count
}

fn publish_acknowledged(harness: &TestHarness, id: &str) -> Watch<Acknowledgement> {
    harness.transact(|tx| tx.publish_acknowledged(TOPIC, make_envelope(id), HOUR)).unwrap()
}

#[test]
fn a_publish_reaches_inboxes_destinations_and_observers_with_an_id_per_subscription() -> Result<()>
{
    let (transport, observed) = (MockTransport::accepting(), SharedLog::default());
    let mut harness = TestHarness::new(move |builder| {
        builder.inbox(Inbox::new(INBOX).pull()).destination(DESTINATION, transport)
    });
    harness.transact(|tx| tx.subscribe(TOPIC, INBOX).and(tx.subscribe(TOPIC, DESTINATION)))?;
    harness.crash();
    let observer = Observer::new(move |message| {
        observed.push(message.id().to_string());
        Ok(())
    });
    let _handle = harness.observe(TOPIC, observer)?;
    assert_eq!(publish_and_run(&harness, make_envelope("m")), 3);
    assert_eq!(harness.drain_inbox(), ["m/news/to:orders"]);
    assert_eq!(transport.take_ids(), ["m/news/to:warehouse"]);
    assert_eq!(observed.take(), ["m"]);
    Ok(())
}

#[test]
fn an_id_published_twice_has_one_effect_for_each_subscriber() -> Result<()> {
    let ((mut harness, [a, b, c]), transport) =
        (open_with_three_inboxes(), MockTransport::accepting());
    harness.add_destination(transport.make_destination())?;
    harness.transact(|tx| {
        ["a", "b", DESTINATION].iter().try_for_each(|name| tx.subscribe(TOPIC, name))
    })?;
    publish_and_run(&harness, make_envelope("m"));
    harness.crash();
    harness.add_destination(transport.make_destination())?;
    harness.advance(6 * DAY);
    harness.transact(|tx| tx.subscribe(TOPIC, "c"))?;
    publish_and_run(&harness, make_envelope("m"));
    assert_eq!([a.count(), b.count(), c.count(), transport.attempted.count()], [1; 4]);
    Ok(())
}

#[test]
fn an_id_published_to_two_topics_reaches_their_common_subscriber_twice() -> Result<()> {
    let harness = TestHarness::with_pull_inbox();
    for topic in ["north", "south"] {
        harness
            .transact(|tx| tx.subscribe(topic, INBOX).and(tx.publish(topic, make_envelope("m"))))?;
    }
    assert_eq!(harness.drain_inbox(), ["m/north/to:orders", "m/south/to:orders"]);
    Ok(())
}

#[test]
fn one_member_of_a_group_gets_each_message_even_if_the_members_change() -> Result<()> {
    let (harness, [a, b, c]) = open_with_three_inboxes();
    let publish_all = || {
        for id in make_ids(30) {
            assert_eq!(publish_and_run(&harness, make_envelope(&id)), 1);
        }
    };
    harness.transact(|tx| {
        ["a", "b"].iter().try_for_each(|name| tx.subscribe_in_group(TOPIC, "g", name))
    })?;
    publish_all();
    harness
        .transact(|tx| tx.unsubscribe(TOPIC, "a").and(tx.subscribe_in_group(TOPIC, "g", "c")))?;
    publish_all();
    assert!(a.count() > 0 && b.count() > 0 && c.count() == 0);
    let mut handled = [a.take(), b.take()].concat();
    handled.sort();
    assert_eq!(
        handled,
        make_ids(30).iter().map(|id| format!("{id}/news/group:g")).collect::<Vec<_>>()
    );

    for id in make_ids(10) {
        publish_and_run(&harness, make_keyed_envelope(&format!("keyed-{id}"), "k"));
    }
    assert_matches!((b.count(), c.count()), (10, 0) | (0, 10));
    Ok(())
}

#[test]
fn subscribing_and_unsubscribing_commit_with_their_transaction() -> Result<()> {
    let harness = TestHarness::with_pull_inbox();
    assert_matches!(
        harness.transact(|tx| tx.subscribe(TOPIC, "unknown")),
        Err(Error::NotFound { .. })
    );
    assert!(
        harness.transact(|tx| tx.subscribe(TOPIC, INBOX).and(Err::<(), _>(Error::Busy))).is_err()
    );
    assert_eq!(publish_and_run(&harness, make_envelope("before")), 0);
    harness.transact(|tx| tx.subscribe(TOPIC, INBOX))?;
    assert!(
        harness.transact(|tx| tx.unsubscribe(TOPIC, INBOX).and(Err::<(), _>(Error::Busy))).is_err()
    );
    assert_eq!(publish_and_run(&harness, make_envelope("during")), 1);
    assert!(harness.transact(|tx| tx.unsubscribe(TOPIC, INBOX))?);
    assert_eq!(publish_and_run(&harness, make_envelope("after")), 0);
    assert_eq!(harness.drain_inbox(), ["during/news/to:orders"]);
    Ok(())
}

#[test]
fn a_publish_without_subscribers_is_stored_only_with_dead_letter_unreceived() {
    let harness = TestHarness::without_queues();
    let commits = harness.stats().commits;
    assert_eq!(
        (publish_and_run(&harness, make_envelope("m")), harness.stats().commits),
        (0, commits)
    );

    let harness =
        TestHarness::new(|builder| builder.topic(Topic::new(TOPIC).dead_letter_unreceived()));
    assert_eq!(publish_and_run(&harness, make_envelope("m")), 0);
    harness.expect_one_dead_letter("m", DeadReason::NoSubscriber);
}

#[test]
fn acknowledged_publishes_wait_and_are_delivered_in_order_to_the_first_subscriber() -> Result<()> {
    let harness = TestHarness::with_pull_inbox();
    let waiting = ["z", "y"].map(|id| publish_acknowledged(&harness, id));
    harness.advance(MINUTE);
    harness.transact(|tx| tx.subscribe(TOPIC, INBOX))?;
    for watch in waiting.into_iter().chain([publish_acknowledged(&harness, "x")]) {
        assert_eq!(watch.wait()?, Acknowledgement::Succeeded);
    }
    assert_eq!(harness.drain_inbox(), ["z", "y", "x"].map(|id| format!("{id}/news/to:orders")));
    assert_eq!(publish_acknowledged(&harness, "w").wait()?, Acknowledgement::Succeeded);
    Ok(())
}

#[test]
fn an_acknowledged_publish_fails_and_is_dead_lettered_at_its_timeout() -> Result<()> {
    let harness = TestHarness::without_queues();
    let watch = publish_acknowledged(&harness, "m");
    harness.advance(HOUR - MILLISECOND);
    assert_eq!(harness.stats().topic_pending, 1);
    harness.advance(MILLISECOND);
    assert_eq!(watch.wait()?, Acknowledgement::Failed(PublishFailure::Timeout));
    harness.expect_one_dead_letter("m", DeadReason::NoSubscriber);
    Ok(())
}

#[test]
fn the_oldest_waiting_publish_overflows_beyond_max_waiting() -> Result<()> {
    let harness = TestHarness::without_queues();
    let oldest = publish_acknowledged(&harness, "oldest");
    let ids = make_ids(1000);
    harness.transact(|tx| {
        ids.iter()
            .try_for_each(|id| tx.publish_acknowledged(TOPIC, make_envelope(id), HOUR).map(drop))
    })?;
    harness.run_until_idle();
    assert_eq!(oldest.wait()?, Acknowledgement::Failed(PublishFailure::Overflow));
    harness.expect_one_dead_letter("oldest", DeadReason::Overflow);
    Ok(())
}

#[test]
fn waiting_publishes_survive_a_restart_and_keep_their_order_after_a_backward_clock_jump()
-> Result<()> {
    let (mut harness, observed) = (TestHarness::without_queues(), SharedLog::default());
    let watch = publish_acknowledged(&harness, "first");
    harness.sim.clock().set(harness.now() - MINUTE);
    harness.restart();
    assert_matches!(watch.wait(), Err(Error::Closed));

    let watch = publish_acknowledged(&harness, "second");
    let observer = Observer::new(move |message| {
        observed.push(message.id().to_string());
        Ok(())
    });
    let _handle = harness.observe(TOPIC, observer)?;
    harness.run_until_idle();
    assert_eq!(watch.wait()?, Acknowledgement::Succeeded);
    assert_eq!(observed.take(), ["first", "second"]);
    Ok(())
}

#[test]
fn a_sink_that_fails_for_one_publish_dead_letters_no_other() -> Result<()> {
    let harness = TestHarness::with_inbox(|| {
        Inbox::new(INBOX).sink_match(
            |_| true,
            |message, _| {
                if message.payload() == "bad" {
                    Err("failed".into())
                } else {
                    Ok(SinkAnswer::Accepted)
                }
            },
        )
    });
    harness.transact(|tx| {
        drop(tx.publish_acknowledged(TOPIC, make_envelope("bad"), HOUR)?);
        tx.subscribe(TOPIC, INBOX)
    })?;
    harness
        .transact(|tx| tx.publish_acknowledged(TOPIC, make_envelope("good"), MINUTE).map(drop))?;
    harness.advance(2 * MINUTE);
    assert_eq!((harness.stats().dead, harness.stats().pending()), (0, 1));
    Ok(())
}
