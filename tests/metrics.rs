//! The metrics that the engine reports to a `metrics` recorder.

#![cfg(feature = "metrics")]

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use metrics::{Counter, Gauge, Histogram, HistogramFn, Key, KeyName, Metadata, SharedString, Unit};
use onceward::replica::{
    Batch, LogWriter, Maintainer, Primary, Replica, Replicator, ShippingOptions, SnapshotSource,
};
use onceward::testing::{Fault, Sim};
use onceward::{
    Answer, Blocking, Engine, Envelope, Error, Inbox, MessageId, Reject, ReplicationMode,
};

/// Stores each series under its name and label values. For a histogram, stores the sample count.
#[derive(Default)]
struct Recorder(Mutex<BTreeMap<String, Arc<AtomicU64>>>);

struct SampleCounter(Arc<AtomicU64>);

impl HistogramFn for SampleCounter {
    fn record(&self, _: f64) {
        self.0.fetch_add(1, Ordering::SeqCst);
    }
}

impl Recorder {
    fn get_or_create_series(&self, key: &Key) -> Arc<AtomicU64> {
        let name =
            key.labels().fold(key.name().to_owned(), |name, label| name + " " + label.value());
        self.0.lock().unwrap().entry(name).or_default().clone()
    }

    fn get_counter(&self, name: &str) -> u64 {
        self.0.lock().unwrap()[&format!("onceward_{name}")].load(Ordering::SeqCst)
    }

    fn get_gauge(&self, name: &str) -> f64 {
        f64::from_bits(self.get_counter(name))
    }
}

impl metrics::Recorder for Recorder {
    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn register_counter(&self, key: &Key, _: &Metadata<'_>) -> Counter {
        Counter::from_arc(self.get_or_create_series(key))
    }

    fn register_gauge(&self, key: &Key, _: &Metadata<'_>) -> Gauge {
        Gauge::from_arc(self.get_or_create_series(key))
    }

    fn register_histogram(&self, key: &Key, _: &Metadata<'_>) -> Histogram {
        Histogram::from_arc(Arc::new(SampleCounter(self.get_or_create_series(key))))
    }
}

fn run_with_engine(test: impl FnOnce(&Sim, &Engine, &Recorder)) {
    let (sim, recorder) = (Sim::new(1), Recorder::default());
    metrics::with_local_recorder(&recorder, || {
        let orders = Inbox::new("orders").on_any(|message, ctx| {
            ctx.send("mail", &message.envelope)?;
            if message.id().as_str() == "bad" { Err(Reject::new("no").into()) } else { Ok(()) }
        });
        let mail = Blocking::new(|_| Ok(Answer::Accepted));
        test(
            &sim,
            &sim.builder("shop").inbox(orders).destination("mail", mail).open().unwrap(),
            &recorder,
        );
    });
}

fn deliver_order(engine: &Engine, id: &str) -> onceward::Result<Answer> {
    engine.deliver("orders", Envelope::new(MessageId::new(id)?, "secret").sent_at(engine.now()))
}

#[test]
fn committed_operations_are_counted_once_and_rolled_back_ones_are_not() {
    run_with_engine(|sim, engine, recorder| {
        for id in ["a", "b", "a", "bad"] {
            deliver_order(engine, id).unwrap();
            sim.advance(Duration::from_secs(2));
        }
        let expected = [
            ("deliveries_total shop accepted", 3),
            ("deliveries_total shop duplicate", 1),
            ("settlements_total shop completed", 2),
            ("settlements_total shop rejected", 1),
            ("sends_total shop", 2),
            ("retirements_total shop delivered", 2),
            ("commits_total shop", engine.stats().commits),
            ("commit_latency_seconds shop", engine.stats().syncs),
        ];
        for (series, count) in expected {
            assert_eq!(recorder.get_counter(series), count, "{series}");
        }
        assert_eq!(
            (recorder.get_gauge("dead_letters shop"), recorder.get_gauge("up shop")),
            (1.0, 1.0)
        );
        assert!(recorder.0.lock().unwrap().keys().all(|series| !series.contains("orders")));
        engine.close().unwrap();
        assert_eq!(recorder.get_gauge("up shop"), 0.0);
    });
}

#[test]
fn a_commit_whose_sync_fails_is_not_counted() {
    run_with_engine(|sim, engine, recorder| {
        sim.advance(Duration::from_secs(2));
        sim.disk().fail(Fault::Sync, "journal", 0);
        deliver_order(engine, "lost").unwrap_err();
        sim.advance(Duration::from_secs(2));
        assert_eq!(recorder.get_counter("deliveries_total shop accepted"), 0);
        assert_eq!(recorder.get_gauge("up shop"), 0.0);
    });
}

#[test]
fn a_timer_counts_as_due_from_its_time_even_if_nothing_commits() {
    run_with_engine(|sim, engine, recorder| {
        let (timer, delay) =
            (Envelope::new(MessageId::new("t").unwrap(), ""), Duration::from_secs(60));
        engine.pause("orders").unwrap();
        engine.transact(|tx| tx.set_timer("orders", &timer, tx.now() + delay)).unwrap();
        for expected in [[1.0, 0.0, 1.0], [1.0, 1.0, 0.0]] {
            for _ in 0..20 {
                sim.advance(Duration::from_secs(2));
            }
            let gauges = ["pending", "due", "scheduled"];
            assert_eq!(
                gauges.map(|name| recorder.get_gauge(&format!("{name} shop inbox"))),
                expected
            );
        }
    });
}

/// A replica that fails every request.
struct UnreachableReplica;

impl Replicator for UnreachableReplica {
    fn acquire(self: Box<Self>, _: &mut Replica) -> onceward::Result<Primary> {
        let timeout = Duration::from_hours(1);
        let mode = ReplicationMode::LowLatency { max_lag: timeout };
        Ok(Primary {
            epoch: 3,
            replicated_commit: 0,
            previous_epoch_duration: timeout,
            options: ShippingOptions {
                mode,
                lease: timeout,
                timeout,
                min_interval: Duration::ZERO,
            },
            writer: Box::new(Self),
            maintainer: Box::new(Self),
        })
    }
}

impl LogWriter for UnreachableReplica {
    fn append(&mut self, _: &Batch) -> onceward::Result<()> {
        Err(Error::TimedOut)
    }

    fn release(&mut self) -> onceward::Result<()> {
        Err(Error::TimedOut)
    }
}

impl Maintainer for UnreachableReplica {
    fn run(&mut self, _: &SnapshotSource) -> onceward::Result<()> {
        Err(Error::TimedOut)
    }

    fn interval(&self) -> Duration {
        Duration::from_mins(1)
    }
}

#[test]
fn the_replication_lag_is_published_during_an_outage() {
    let (sim, recorder) = (Sim::new(1), Recorder::default());
    metrics::with_local_recorder(&recorder, || {
        let _engine = sim.builder("shop").replication(UnreachableReplica).open().unwrap();
        sim.advance(Duration::from_secs(30));
        let get_gauge = |name| recorder.get_gauge(&format!("replication_{name} shop"));
        assert_eq!(["epoch", "has_lease", "maintenance_failing"].map(get_gauge), [3.0, 0.0, 1.0]);
        assert!((29.0..=30.0).contains(&get_gauge("lag_seconds")) && get_gauge("lag_bytes") > 0.0);
        assert!(recorder.get_counter("replication_errors_total shop") > 20);
    });
}
