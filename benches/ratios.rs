//! The effect of one stuck receiver, or of very many receivers, on the others.
//!
//! Each measurement is printed beside its baseline from the same run. The two are interleaved, so
//! that noise affects both. Under `cargo test` the sizes are too small for meaningful results.

mod support;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use crossbeam_channel::{Receiver, Sender, bounded, unbounded};
use onceward::{Answer, Blocking, Builder, Destination, Envelope, Inbox, Observer, ObserverHandle};
use rustix::time::{ClockId, clock_gettime};
use support::{TempEngine, make_id};

const PAYLOAD: &[u8] = &[b'x'; 100];

struct Scale {
    idle_inbox_count: usize,
    idle_time: Duration,
    latency_time: Duration,
    sleep_count: u64,
    subscribers: [u64; 3],
    deliveries: u64,
}

const FULL: Scale = Scale {
    idle_inbox_count: 10_000,
    idle_time: Duration::from_secs(3),
    latency_time: Duration::from_secs(7),
    sleep_count: 9_600,
    subscribers: [10, 100, 1000],
    deliveries: 50_000,
};

const SMOKE: Scale = Scale {
    idle_inbox_count: 100,
    idle_time: Duration::from_millis(50),
    latency_time: Duration::from_millis(100),
    sleep_count: 64,
    subscribers: [2, 5, 10],
    deliveries: 100,
};

fn main() {
    let scale = if env::args().any(|arg| arg == "--bench") { &FULL } else { &SMOKE };
    println!("{:<62}{:>10}{:>10}{:>7}", "", "measured", "baseline", "ratio");
    // Run first, while the process has no threads from other engines.
    bench_idle_inboxes(scale);
    for kind in [ReceiverKind::Destination, ReceiverKind::Observer] {
        bench_stuck_receiver(kind, scale);
    }
    bench_sleeping_handlers(scale);
    bench_fan_out("inboxes", subscribe_inboxes, scale);
    bench_fan_out("observers", subscribe_observers, scale);
}

fn print_row(label: &str, measured: f64, baseline: f64) {
    println!("{label:<62}{measured:>10.2}{baseline:>10.2}{:>7.2}", measured / baseline);
}

fn make_envelope(number: u64) -> Envelope {
    Envelope::new(make_id(number), PAYLOAD)
}

/// Returns the `percent`th percentile of `times`, in microseconds.
fn compute_percentile_us(mut times: Vec<Duration>, percent: usize) -> f64 {
    times.sort_unstable();
    times[(times.len() * percent).div_ceil(100) - 1].as_secs_f64() * 1e6
}

fn bench_idle_inboxes(scale: &Scale) {
    let cpu_time = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap();
    let [one, many] = [1, scale.idle_inbox_count].map(|count| {
        let inboxes = (0..count).map(|n| Inbox::new(n.to_string()).on_any(|_, _| Ok(())));
        let engine = TempEngine::open(|builder| inboxes.fold(builder, Builder::inbox));
        engine.drain();
        // Let the background work started by `open` finish.
        thread::sleep(scale.idle_time / 3);
        let before = cpu_time();
        thread::sleep(scale.idle_time);
        let load = (cpu_time() - before).div_duration_f64(scale.idle_time);
        (load * 1e6, fs::read_dir("/proc/self/task").map(|threads| threads.count() as f64))
    });
    let label = format!("{} idle inboxes against 1", scale.idle_inbox_count);
    print_row(&format!("{label}: CPU, µs a second"), many.0, one.0);
    match (many.1, one.1) {
        (Ok(many), Ok(one)) => print_row(&format!("{label}: threads"), many, one),
        _ => println!("{label}: threads can be counted only where there is a /proc"),
    }
}

#[derive(Clone, Copy)]
enum FirstReceiver {
    Stuck,
    Healthy,
}

#[derive(Clone, Copy, Debug)]
enum ReceiverKind {
    Destination,
    Observer,
}

/// 100 receivers. All except the first report the arrival time of each message.
struct ReceiverSet {
    /// The first receiver can block until this is dropped, so it is declared before `engine`.
    _release: Sender<()>,
    _observers: Vec<ObserverHandle>,
    engine: TempEngine,
    arrivals: Receiver<Instant>,
}

impl ReceiverSet {
    const SIZE: usize = 100;

    fn new(kind: ReceiverKind, first_receiver: FirstReceiver) -> Self {
        let ((release, released), (arrived, arrivals)) = (bounded(0), unbounded());
        let callbacks = (0..Self::SIZE).map(|index| {
            let (released, arrived) = (released.clone(), arrived.clone());
            move || match (index, first_receiver) {
                (0, FirstReceiver::Stuck) => _ = released.recv(),
                (0, FirstReceiver::Healthy) => {}
                _ => _ = arrived.send(Instant::now()),
            }
        });
        let (engine, mut observers) = (TempEngine::open(|builder| builder), Vec::new());
        for (index, on_message) in callbacks.enumerate() {
            match kind {
                ReceiverKind::Destination => {
                    let transport = Blocking::new(move |_| {
                        on_message();
                        Ok(Answer::Accepted)
                    });
                    let destination = Destination::new(index.to_string()).transport(transport);
                    engine.add_destination(destination).unwrap();
                    engine.transact(|tx| tx.subscribe("topic", &index.to_string())).unwrap();
                }
                ReceiverKind::Observer => observers.push(add_observer(&engine, on_message)),
            }
        }
        Self { _release: release, _observers: observers, engine, arrivals }
    }

    /// Publishes one message, and returns its latency to each receiver except the first.
    fn measure_latencies(&self, number: u64) -> Vec<Duration> {
        let started = Instant::now();
        let receiver_count =
            self.engine.transact(|tx| tx.publish("topic", make_envelope(number))).unwrap();
        assert_eq!(receiver_count, Self::SIZE);
        let arrivals = self.arrivals.iter().take(Self::SIZE - 1);
        arrivals.map(|arrival| arrival - started).collect()
    }
}

fn add_observer(
    engine: &TempEngine,
    on_message: impl Fn() + Send + Sync + 'static,
) -> ObserverHandle {
    let observer = Observer::new(move |_| {
        on_message();
        Ok(())
    });
    engine.observe("topic", observer).unwrap()
}

fn bench_stuck_receiver(kind: ReceiverKind, scale: &Scale) {
    let mut cases = [FirstReceiver::Stuck, FirstReceiver::Healthy]
        .map(|first_receiver| (ReceiverSet::new(kind, first_receiver), Vec::new()));
    let started = Instant::now();
    for number in (0..).take_while(|&n| n == 0 || started.elapsed() < scale.latency_time) {
        for (receivers, latencies) in &mut cases {
            latencies.extend(receivers.measure_latencies(number));
        }
    }
    let [stuck, normal] = cases.map(|(_, latencies)| compute_percentile_us(latencies, 99));
    let kind = format!("{kind:?}").to_lowercase();
    print_row(&format!("1 {kind} of 100 stuck against none: the others' p99, µs"), stuck, normal);
}

fn bench_sleeping_handlers(scale: &Scale) {
    const HANDLER_COUNT: usize = 16;
    const SLEEP: Duration = Duration::from_millis(5);
    let inbox = Inbox::new("in").max_concurrent_calls(HANDLER_COUNT).on_any(|_, _| {
        thread::sleep(SLEEP);
        Ok(())
    });
    let engine = TempEngine::open(|builder| builder.inbox(inbox));
    engine.pause("in").unwrap();
    engine
        .transact(|tx| (0..scale.sleep_count).try_for_each(|n| tx.send("in", make_envelope(n))))
        .unwrap();

    let started = Instant::now();
    engine.resume("in").unwrap();
    engine.drain();
    let rate = scale.sleep_count as f64 / started.elapsed().as_secs_f64();
    let ideal = HANDLER_COUNT as f64 / SLEEP.as_secs_f64();
    print_row("16 handlers that sleep 5 ms against the ideal: a second", rate, ideal);
}

/// Counts deliveries, and signals `round_done` after every `round_size` of them.
#[derive(Clone)]
struct DeliveryCounter {
    count: Arc<AtomicU64>,
    round_size: u64,
    round_done: Sender<()>,
}

impl DeliveryCounter {
    fn increment(&self) {
        if (self.count.fetch_add(1, Ordering::Relaxed) + 1).is_multiple_of(self.round_size) {
            let _ = self.round_done.send(());
        }
    }
}

/// Adds the given number of subscribers to an engine's topic.
type Subscribe = fn(&TempEngine, u64, &DeliveryCounter) -> Vec<ObserverHandle>;

fn subscribe_inboxes(
    engine: &TempEngine,
    count: u64,
    counter: &DeliveryCounter,
) -> Vec<ObserverHandle> {
    for name in (0..count).map(|number| number.to_string()) {
        let counter = counter.clone();
        let inbox = Inbox::new(&name).on_any(move |_, _| {
            counter.increment();
            Ok(())
        });
        engine.add_inbox(inbox).unwrap();
        engine.transact(|tx| tx.subscribe("topic", &name)).unwrap();
    }
    Vec::new()
}

fn subscribe_observers(
    engine: &TempEngine,
    count: u64,
    counter: &DeliveryCounter,
) -> Vec<ObserverHandle> {
    let counters = (0..count).map(|_| counter.clone());
    counters.map(|counter| add_observer(engine, move || counter.increment())).collect()
}

fn bench_fan_out(kind: &str, subscribe: Subscribe, scale: &Scale) {
    const ROUNDS: u64 = 3;
    let mut cases = scale.subscribers.map(|subscribers| {
        let (engine, (round_done, finished_rounds)) =
            (TempEngine::open(|builder| builder), unbounded());
        let counter =
            DeliveryCounter { count: Arc::default(), round_size: scale.deliveries, round_done };
        let handles = subscribe(&engine, subscribers, &counter);
        let publish_count = scale.deliveries / subscribers;
        let time_round = move |round: u64| {
            let (_subscribed, started) = (&handles, Instant::now());
            for number in round * publish_count..(round + 1) * publish_count {
                drop(engine.submit(|tx| tx.publish("topic", make_envelope(number))).unwrap());
            }
            finished_rounds.recv_timeout(Duration::from_mins(5)).unwrap();
            engine.drain();
            started.elapsed()
        };
        (time_round, Vec::new())
    });
    for round in 0..ROUNDS {
        for (time_round, times) in &mut cases {
            times.push(time_round(round));
        }
    }
    let costs = cases.map(|(_, times)| compute_percentile_us(times, 50) / scale.deliveries as f64);
    let baseline_count = scale.subscribers[0];
    for (subscribers, cost) in scale.subscribers.into_iter().zip(costs).skip(1) {
        print_row(
            &format!("{subscribers} {kind} against {baseline_count}: µs a delivery"),
            cost,
            costs[0],
        );
    }
}
