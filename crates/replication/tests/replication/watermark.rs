//! Each way out of the engine waits for replication, as far as the mode promises.

use std::pin::pin;
use std::task::{Context, Waker};

use onceward::testing::Sim;
use onceward::{
    Builder, Commit, Durability, Engine, Envelope, Error, Inbox, Observer, QueueKind, Result,
    WaitCause,
};

use crate::fixture::*;
use crate::hooked_store::Verdict;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Mode {
    Synchronous,
    LowLatency,
}

const MODES: [Mode; 2] = [Mode::Synchronous, Mode::LowLatency];

/// An engine whose bucket is away from the start of a test.
struct Outage {
    sim: Sim,
    bucket: TestBucket,
    engine: Engine,
}

impl Outage {
    fn begin(mode: Mode, configure: impl FnOnce(Builder) -> Builder) -> Result<Self> {
        let (sim, bucket) = (Sim::new(0), TestBucket::new());
        let replication = match mode {
            Mode::Synchronous => bucket.make_replication(),
            Mode::LowLatency => bucket.make_replication().low_latency(10 * SECOND),
        };
        let engine = configure(sim.builder("store").replication(replication)).open()?;
        sim.run_until_idle();
        bucket.set_verdict(Verdict::Fail);
        Ok(Self { sim, bucket, engine })
    }

    /// Checks that `has_left` becomes true only when the outage ends, which is within the lease.
    #[track_caller]
    fn assert_waits(&self, mut has_left: impl FnMut() -> bool) {
        self.sim.advance(2 * SECOND);
        assert!(!has_left(), "it did not wait for replication");
        self.bucket.set_verdict(Verdict::Apply);
        self.sim.advance(2 * SECOND);
        assert!(has_left(), "it did not leave after replication");
    }
}

fn is_ready(future: std::pin::Pin<&mut impl Future>) -> bool {
    future.poll(&mut Context::from_waker(Waker::noop())).is_ready()
}

#[test]
fn results_and_snapshots_wait_by_default() -> Result<()> {
    let outage = Outage::begin(Mode::Synchronous, |it| it)?;
    let engine = &outage.engine;
    let ticket = engine.submit(|tx| tx.put(VALUES, &1, &1))?;
    let read = engine.submit(|tx| tx.get(VALUES, &1))?;
    let mut future = pin!(engine.transact_async(|tx| tx.put(VALUES, &2, &2)));
    assert!(!is_ready(future.as_mut()));
    outage.assert_waits(|| {
        let is_visible = !list_values(engine).unwrap().is_empty();
        let results = [ticket.is_ready(), read.is_ready(), is_ready(future.as_mut()), is_visible];
        assert_eq!(results, [is_visible; 4]);
        is_visible
    });
    Ok(())
}

#[test]
fn handlers_observers_pulls_and_incidents_wait_by_default() -> Result<()> {
    let [(handle, has_handled), (observe, has_observed), (report, has_reported)] =
        [(); 3].map(|()| make_flag());
    let failing = Inbox::new("failing").on_any(move |_, _| {
        handle();
        Err("failed".into())
    });
    let outage = Outage::begin(Mode::Synchronous, |builder| {
        builder.inbox(failing).inbox(Inbox::new("pulled").pull()).on_error(move |_| report())
    })?;
    let engine = &outage.engine;
    let _observer = engine.observe(
        "news",
        Observer::new(move |_| {
            observe();
            Ok(())
        }),
    )?;
    let _ticket = engine.submit(|tx| {
        tx.send("failing", make_envelope("first"))?;
        tx.send("pulled", make_envelope("second"))?;
        tx.publish("news", make_envelope("third"))
    })?;
    let puller = engine.puller("pulled")?;
    let mut lease = pin!(puller.receive_async());
    outage.assert_waits(|| {
        let results = [has_handled(), has_observed(), has_reported(), is_ready(lease.as_mut())];
        assert_eq!(results, [results[0]; 4]);
        results[0]
    });
    Ok(())
}

#[test]
fn a_send_waits_in_both_modes() -> Result<()> {
    for mode in MODES {
        let receiver = Receiver::default();
        let outage = Outage::begin(mode, |it| it.destination("mail", receiver.clone()))?;
        let _ticket = outage.engine.submit(|tx| tx.send("mail", make_envelope("welcome")))?;
        outage.assert_waits(|| receiver.count_attempts() > 0);
    }
    Ok(())
}

#[test]
fn a_source_reads_only_replicated_state_in_the_low_latency_mode() -> Result<()> {
    let receiver = Receiver::default();
    let outage = Outage::begin(Mode::LowLatency, |builder| {
        builder.destination("mail", receiver.clone()).source(|_, view| {
            let payload = format!("{:?}", view.get(VALUES, &1)?);
            Ok(Some(Envelope::new(make_envelope("report").id().clone(), payload)))
        })
    })?;
    let Outage { sim, bucket, engine } = &outage;
    bucket.set_verdict(Verdict::Apply);
    engine.transact(|tx| tx.send_from_source("mail", make_envelope("report")))?;
    engine.wait_replicated()?;
    bucket.set_verdict(Verdict::Fail);
    put_value(engine, 1)?;
    sim.advance(SECOND);
    assert_eq!(receiver.list_envelopes()[0].payload(), "None");
    Ok(())
}

#[test]
fn the_answer_to_a_delivery_waits_in_both_modes() -> Result<()> {
    for mode in MODES {
        let outage = Outage::begin(mode, |it| it.inbox(Inbox::new("orders").pull()))?;
        let message = make_envelope("order-1").sent_at(outage.engine.now());
        let accepted = outage.engine.submit_delivery("orders", &message)?;
        let duplicate = outage.engine.submit_delivery("orders", &message)?;
        outage.assert_waits(|| accepted.is_ready() || duplicate.is_ready());
    }
    Ok(())
}

#[test]
fn a_link_answers_its_sender_after_replication_in_both_modes() -> Result<()> {
    for mode in MODES {
        let outage = Outage::begin(mode, |it| it.inbox(Inbox::new("orders").pull()))?;
        let sender = outage
            .sim
            .builder("sender")
            .destination("shop", outage.engine.link("orders"))
            .open()?;
        sender.transact(|tx| tx.send("shop", make_envelope("order-1")))?;
        outage.assert_waits(|| sender.stats().pending() == 0);
    }
    Ok(())
}

#[test]
fn the_low_latency_mode_answers_local_callers_unless_they_ask_to_wait() -> Result<()> {
    let outage = Outage::begin(Mode::LowLatency, |it| it.inbox(Inbox::new("orders").pull()))?;
    let engine = &outage.engine;
    put_value(engine, 1)?;
    assert_eq!(list_values(engine)?, [1]);
    engine.transact(|tx| {
        tx.set_durability(Durability::Synced);
        tx.deliver("orders", make_envelope("order-1").sent_at(tx.now()))
    })?;
    let status = engine.replication_status().unwrap();
    assert_eq!(status.synced_commit, status.replicated_commit + 2);

    let ticket = engine.submit(|tx| {
        tx.set_durability(Durability::Replicated);
        tx.put(VALUES, &2, &2)
    })?;
    outage.assert_waits(|| ticket.is_ready());
    Ok(())
}

#[test]
fn an_inbox_can_make_its_consumers_wait_in_the_low_latency_mode() -> Result<()> {
    let [(run_blocking, has_run_blocking), (run_async, has_run_async)] =
        [(); 2].map(|()| make_flag());
    let make_inbox = |name| Inbox::new(name).durability(Durability::Replicated);
    let blocking = make_inbox("blocking").on_any(move |_, _| {
        run_blocking();
        Ok(())
    });
    let asynchronous = make_inbox("async").on_match_async(
        |_| true,
        move |_| {
            run_async();
            async { Ok(Commit::new(|_| Ok(()))) }
        },
    );
    let outage = Outage::begin(Mode::LowLatency, |builder| {
        builder.inbox(blocking).inbox(asynchronous).inbox(make_inbox("pulled").pull())
    })?;
    for inbox in ["blocking", "async", "pulled"] {
        outage.engine.transact(|tx| tx.send(inbox, make_envelope("job")))?;
    }
    let puller = outage.engine.puller("pulled")?;
    let mut lease = pin!(puller.receive_async());
    outage.assert_waits(|| {
        let results = [has_run_blocking(), has_run_async(), is_ready(lease.as_mut())];
        assert_eq!(results, [results[0]; 3]);
        results[0]
    });
    Ok(())
}

#[test]
fn waiting_for_replication_fails_without_a_replica() -> Result<()> {
    let engine = Sim::new(0).builder("store").open()?;
    assert!(engine.replication_status().is_none());
    assert!(matches!(engine.wait_replicated(), Err(Error::InvalidOptions(_))));
    Ok(())
}

#[test]
fn an_outage_is_the_wait_cause_of_the_queues_that_it_blocks() -> Result<()> {
    for mode in MODES {
        let Outage { sim, bucket, engine } = Outage::begin(mode, |builder| {
            builder.destination("mail", Receiver::default()).inbox(Inbox::new("orders").pull())
        })?;
        let _ticket = engine.submit(|tx| tx.send("mail", make_envelope("welcome")))?;
        sim.advance(2 * SECOND);
        let list_causes = || {
            engine.queues().map(|queues| Vec::from_iter(queues.into_iter().map(|it| it.wait_cause)))
        };
        let lag = Some(WaitCause::ReplicationLag { lag: 2 * SECOND });
        assert_eq!(
            list_causes()?,
            [lag.clone(), lag.clone().filter(|_| mode == Mode::Synchronous)]
        );
        // In the synchronous mode, no snapshot has the send yet.
        let view = engine.snapshot()?;
        let cause = view
            .diagnose(QueueKind::Outbox, "mail")?
            .find_wait_cause(make_envelope("welcome").id())?;
        assert_eq!(cause, lag.filter(|_| mode == Mode::LowLatency));
        bucket.set_verdict(Verdict::Apply);
        sim.advance(2 * SECOND);
        assert_eq!(list_causes()?, [None, None]);
    }
    Ok(())
}

#[test]
fn watches_and_reported_errors_wait_by_default() -> Result<()> {
    let (report, has_reported) = make_flag();
    let outage = Outage::begin(Mode::Synchronous, |builder| {
        builder.inbox(Inbox::new("orders").pull()).on_error(move |_| report())
    })?;
    let (envelope, mut watches) = (make_envelope("order-1"), None);
    let _ticket = outage.engine.submit(|tx| {
        let notification = tx.watch_notification("orders", make_envelope("key").id())?;
        watches = Some((tx.send_and_watch("orders", &envelope)?, notification));
        Ok(())
    })?;
    let _ticket = outage.engine.submit(|tx| {
        tx.report_error("orders", envelope.id(), "failed");
        tx.notify("orders", make_envelope("key").id(), "payload")
    })?;
    let (outcome, notification) = watches.unwrap();
    let (mut outcome, mut notification) = (pin!(outcome), pin!(notification));
    outage.assert_waits(|| {
        let results = [is_ready(outcome.as_mut()), is_ready(notification.as_mut()), has_reported()];
        assert_eq!(results, [results[0]; 3]);
        results[0]
    });
    Ok(())
}
