//! The time per message or commit on each path through the engine, on the real disk.
//!
//! | Group | Measures | Compare |
//! |---|---|---|
//! | `inbox` | a delivery and its handling | `typed` minus the codec, `sink` and `ordered` with `plain` |
//! | `codec` | encoding and decoding the typed payload | |
//! | `outbox` | a row, and a send of it up to its retirement | `source` with `add_destination` |
//! | `store` | commits and reads | |

mod support;

use std::cell::LazyCell;
use std::collections::VecDeque;
use std::hint::black_box;
use std::time::{Duration, Instant};

use criterion::measurement::WallTime;
use criterion::{BenchmarkGroup, Criterion, SamplingMode, criterion_group, criterion_main};
use onceward::{
    Answer, Attempt, Builder, Bytes, Envelope, Failure, Inbox, MessageType, Raw, Result,
    SinkAnswer, Table, Transaction, Transport,
};
use serde::{Deserialize, Serialize};
use support::{TempEngine, make_id};

const PAYLOAD_SIZES: [(&str, usize); 2] = [("100 B", 100), ("100 KiB", 100 << 10)];
const MAX_IN_FLIGHT: usize = 1024;
const ORDERING_KEY_COUNT: u64 = 64;

const NOTE: MessageType<Note> = MessageType::new("note");
const ROWS: Table<u64, [u8], Raw> = Table::new("rows");

#[derive(Serialize, Deserialize)]
struct Note {
    number: u64,
    text: String,
}

type Group<'a> = BenchmarkGroup<'a, WallTime>;

fn make_group<'a>(criterion: &'a mut Criterion, name: &str) -> Group<'a> {
    let mut group = criterion.benchmark_group(name);
    group.sampling_mode(SamplingMode::Flat);
    group
}

/// Measures numbered commits from one thread with up to `MAX_IN_FLIGHT` in flight, including the
/// background work that they cause. The store is opened only if the case is run.
fn bench_pipelined(
    group: &mut Group,
    name: &str,
    configure: impl FnOnce(Builder) -> Builder,
    commit: impl Fn(&mut Transaction, u64) -> Result<()>,
) {
    let (engine, mut numbers) = (LazyCell::new(|| TempEngine::open(configure)), 0..);
    group.bench_function(name, |bencher| {
        let engine = &*engine;
        bencher.iter_custom(|count| {
            let (mut tickets, started) = (VecDeque::with_capacity(MAX_IN_FLIGHT), Instant::now());
            for number in numbers.by_ref().take(count as usize) {
                tickets.push_back(engine.submit(|tx| commit(tx, number)).unwrap());
                if tickets.len() == MAX_IN_FLIGHT {
                    tickets.pop_front().unwrap().wait().unwrap();
                }
            }
            for ticket in tickets {
                ticket.wait().unwrap();
            }
            engine.drain();
            started.elapsed()
        });
    });
}

fn bench_deliveries(
    group: &mut Group,
    name: &str,
    inbox: Inbox,
    envelope: impl Fn(u64) -> Envelope,
) {
    let deliver = |tx: &mut Transaction, number| {
        assert_eq!(tx.deliver("in", envelope(number).sent_at(tx.now()))?, Answer::Accepted);
        Ok(())
    };
    bench_pipelined(group, name, |builder| builder.inbox(inbox), deliver);
}

fn consume_value<T, R>(value: T, answer: R) -> Result<R, Failure> {
    black_box(value);
    Ok(answer)
}

fn bench_inbox(criterion: &mut Criterion) {
    for (label, size) in PAYLOAD_SIZES {
        let group = &mut make_group(criterion, &format!("inbox/{label}"));
        let note = Note { number: 7, text: "x".repeat(size) };
        let payload = Bytes::from(note.text.clone());
        let plain = |number| Envelope::new(make_id(number), payload.clone());
        let handler = || Inbox::new("in").on_any(|message, _| consume_value(message, ()));

        bench_deliveries(group, "plain", handler(), plain);
        let typed = Inbox::new("in").on(NOTE, |note, _| consume_value(note, ()));
        bench_deliveries(group, "typed", typed, |number| {
            NOTE.envelope(make_id(number), &note).unwrap()
        });
        let sink = Inbox::new("in")
            .sink_match(|_| true, |message, _| consume_value(message, SinkAnswer::Accepted));
        bench_deliveries(group, "sink", sink, plain);
        bench_deliveries(group, "ordered", handler(), |number| {
            plain(number).with_ordering_key((number % ORDERING_KEY_COUNT).to_string())
        });
    }
}

fn bench_codec(criterion: &mut Criterion) {
    let mut group = make_group(criterion, "codec");
    group.measurement_time(Duration::from_secs(1));
    for (label, size) in PAYLOAD_SIZES {
        let (id, note) = (make_id(7), Note { number: 7, text: "x".repeat(size) });
        group.bench_function(label, |bencher| {
            bencher.iter(|| NOTE.decode(&NOTE.envelope(&id, black_box(&note)).unwrap()).unwrap());
        });
    }
}

/// A transport that does no I/O, and checks that each payload has the expected length.
struct LengthCheckingTransport(usize);

impl Transport for LengthCheckingTransport {
    fn send(&self, attempts: Vec<Attempt>) {
        for attempt in attempts {
            // A panic would only be retried. `Expired` creates a dead letter, which fails `drain`.
            let has_expected_len = attempt.payload().len() == self.0;
            attempt.report(if has_expected_len { Answer::Accepted } else { Answer::Expired });
        }
    }
}

fn bench_outbox(criterion: &mut Criterion) {
    /// Rows are overwritten, so that the store's size is independent of the run's duration.
    const ROW_COUNT: u64 = 1024;
    for (label, size) in PAYLOAD_SIZES {
        let group = &mut make_group(criterion, &format!("outbox/{label}"));
        let payload = Bytes::from(vec![b'x'; size]);
        let add_destination =
            |builder: Builder| builder.destination("out", LengthCheckingTransport(size));
        bench_pipelined(group, "stored", add_destination, |tx, number| {
            tx.put(ROWS, &(number % ROW_COUNT), &payload)?;
            tx.send("out", Envelope::new(make_id(number), payload.clone()))
        });

        let add_source = |builder| {
            add_destination(builder).source(|stub, view| {
                let key = u64::from_le_bytes(stub.payload()[..].try_into()?);
                Ok(view.get(ROWS, &key)?.map(|row| Envelope::new(stub.id(), row)))
            })
        };
        bench_pipelined(group, "source", add_source, |tx, number| {
            let key = number % ROW_COUNT;
            tx.put(ROWS, &key, &payload)?;
            tx.send_from_source("out", Envelope::new(make_id(number), key.to_le_bytes().to_vec()))
        });
    }
}

fn bench_store(criterion: &mut Criterion) {
    const KEY_COUNT: u64 = 100_000;
    const VALUE: [u8; 100] = [b'x'; 100];
    let group = &mut make_group(criterion, "store");
    bench_pipelined(
        group,
        "ticket",
        |builder| builder,
        |tx, n| tx.put(ROWS, &(n % KEY_COUNT), &VALUE),
    );

    // Checkpoint, so that reads come from the LSM tree and not from the memtable.
    let engine = LazyCell::new(|| {
        let engine = TempEngine::open(|builder| builder);
        engine
            .transact(|tx| (0..KEY_COUNT).try_for_each(|key| tx.put(ROWS, &key, &VALUE)))
            .unwrap();
        engine.checkpoint().unwrap();
        engine
    });
    let mut rng = fastrand::Rng::with_seed(1);
    group.bench_function("get", |bencher| {
        let view = engine.snapshot().unwrap();
        bencher.iter(|| view.get(ROWS, &rng.u64(..KEY_COUNT)).unwrap().unwrap());
    });
    group.bench_function("scan of 100", |bencher| {
        let view = engine.snapshot().unwrap();
        bencher.iter(|| {
            let start = rng.u64(..KEY_COUNT - 100);
            assert_eq!(
                view.range(ROWS, start..start + 100).unwrap().map(Result::unwrap).count(),
                100
            );
        });
    });
    group.bench_function("blocking commit", |bencher| {
        let engine = &*engine;
        bencher.iter(|| engine.transact(|tx| tx.put(ROWS, &rng.u64(..KEY_COUNT), &VALUE)).unwrap());
    });
}

criterion_group! {
    name = benches;
    config = Criterion::default()
        .warm_up_time(Duration::from_millis(700))
        .measurement_time(Duration::from_millis(3500))
        .sample_size(10)
        .nresamples(10_000);
    targets = bench_inbox, bench_codec, bench_outbox, bench_store
}
criterion_main!(benches);
