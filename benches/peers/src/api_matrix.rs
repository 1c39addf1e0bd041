//! The `width` command: the throughput of each onceward API with each payload size and id format.

use std::path::{Path, PathBuf};
use std::pin::pin;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Args;
use futures_lite::future::block_on;
use onceward::{
    Answer, Bytes, Engine, Envelope, Filter, Inbox, InboxMessage, MessageId, MessageType, Raw,
    Reject, Replay, Table,
};

use crate::support::{DiskOptions, IdFormat, measure_rate, run_pipelined};

const ROWS: Table<MessageId, [u8], Raw> = Table::new("rows");
const TEXT: MessageType<String> = MessageType::new("text");
/// A measurement ends at `MAX_MESSAGES` or `MAX_BYTES`, whichever is reached first.
const MAX_MESSAGES: u64 = 100_000;
const MAX_BYTES: u64 = 128 << 20;
/// The message limit for the APIs that sync once per message.
const MAX_SYNCS: u64 = 3000;

#[derive(Args)]
pub struct Options {
    /// A file with one payload per line, measured as an additional column
    #[arg(long)]
    payloads: Option<PathBuf>,
    #[command(flatten)]
    disk: DiskOptions,
}

struct Workload {
    name: &'static str,
    ids: IdFormat,
    payloads: Vec<Bytes>,
    count: u64,
}

impl Workload {
    fn new(name: &'static str, ids: IdFormat, payloads: Vec<Bytes>) -> Self {
        let mean_size = payloads.iter().map(Bytes::len).sum::<usize>() / payloads.len().max(1);
        Self { name, ids, payloads, count: MAX_MESSAGES.min(MAX_BYTES / mean_size.max(1) as u64) }
    }

    fn make_envelope(&self, n: u64) -> onceward::Result<Envelope> {
        Ok(Envelope::new(
            self.ids.make_id(n)?,
            self.payloads[n as usize % self.payloads.len()].clone(),
        ))
    }

    fn make_message(&self, engine: &Engine, n: u64) -> onceward::Result<InboxMessage> {
        Ok(self.make_envelope(n)?.sent_at(engine.now()))
    }

    fn deliver_all(&self, engine: &Engine) -> Result<()> {
        let deliver = |n| engine.submit_delivery("in", self.make_message(engine, n)?);
        run_pipelined(0..self.count, deliver, |answer| answer == Answer::Accepted)
    }

    fn put_all(&self, engine: &Engine) -> Result<()> {
        let put = |n| {
            self.make_envelope(n)
                .and_then(|row| engine.submit(|tx| tx.put(ROWS, row.id(), row.payload())))
        };
        run_pipelined(0..self.count, put, |()| true)?;
        Ok(engine.checkpoint()?)
    }
}

fn open_engine(dir: &Path, inbox: Inbox) -> Result<Engine> {
    Ok(Engine::builder(dir.join("store")).inbox(inbox).open()?)
}

fn make_no_op_inbox(name: &str) -> Inbox {
    Inbox::new(name).on_any(|_, _| Ok(()))
}

/// Returns operations per second for `work`, including the handling and the checkpoint that follow
/// it.
fn measure_until_idle(
    engine: &Engine,
    count: u64,
    work: impl FnOnce() -> Result<()>,
) -> Result<f64> {
    measure_rate(count, || {
        work()?;
        engine.wait_idle(Duration::MAX)?;
        ensure!(
            (engine.stats().pending(), engine.stats().dead) == (0, 0),
            "messages remain pending or dead-lettered"
        );
        Ok(engine.checkpoint()?)
    })
}

fn bench_serial(
    dir: &Path,
    workload: &Workload,
    deliver: fn(&Engine, InboxMessage) -> onceward::Result<Answer>,
) -> Result<f64> {
    let (engine, count) =
        (open_engine(dir, make_no_op_inbox("in"))?, workload.count.min(MAX_SYNCS));
    let deliver = |n| {
        ensure!(
            deliver(&engine, workload.make_message(&engine, n)?)? == Answer::Accepted,
            "message {n} was not accepted"
        );
        Ok(())
    };
    measure_until_idle(&engine, count, || (0..count).try_for_each(deliver))
}

fn bench_tickets(dir: &Path, workload: &Workload) -> Result<f64> {
    let engine = open_engine(dir, make_no_op_inbox("in"))?;
    measure_until_idle(&engine, workload.count, || workload.deliver_all(&engine))
}

fn bench_typed(dir: &Path, workload: &Workload) -> Result<f64> {
    let engine = open_engine(dir, Inbox::new("in").on(TEXT, |_, _| Ok(())))?;
    let texts = workload
        .payloads
        .iter()
        .map(|bytes| String::from_utf8(bytes.to_vec()))
        .collect::<Result<Vec<_>, _>>()?;
    let deliver = |n| {
        let envelope = TEXT.envelope(workload.ids.make_id(n)?, &texts[n as usize % texts.len()])?;
        engine.submit_delivery("in", envelope.sent_at(engine.now()))
    };
    measure_until_idle(&engine, workload.count, || {
        run_pipelined(0..workload.count, deliver, |answer| answer == Answer::Accepted)
    })
}

fn bench_pull(dir: &Path, workload: &Workload) -> Result<f64> {
    let engine = open_engine(dir, Inbox::new("in").pull())?;
    let puller = engine.puller("in")?;
    workload.deliver_all(&engine)?;
    measure_until_idle(&engine, workload.count, || {
        loop {
            let leases = puller.receive_batch(256, Duration::ZERO)?;
            if leases.is_empty() {
                return Ok(());
            }
            engine.transact(|tx| leases.iter().try_for_each(|lease| tx.complete(lease)))?;
        }
    })
}

fn bench_topic(dir: &Path, workload: &Workload) -> Result<f64> {
    const SUBSCRIBERS: u64 = 4;
    let (engine, count) = (Engine::open(dir)?, workload.count / SUBSCRIBERS);
    for name in (0..SUBSCRIBERS).map(|n| format!("in-{n}")) {
        engine.add_inbox(make_no_op_inbox(&name))?;
        engine.transact(|tx| tx.subscribe("news", &name))?;
    }
    let publish = |n| {
        workload
            .make_envelope(n)
            .and_then(|envelope| engine.submit(|tx| tx.publish("news", &envelope)))
    };
    measure_until_idle(&engine, count * SUBSCRIBERS, || {
        run_pipelined(0..count, publish, |subscriber_count| subscriber_count as u64 == SUBSCRIBERS)
    })
}

fn bench_scan(dir: &Path, workload: &Workload) -> Result<f64> {
    let engine = Engine::open(dir)?;
    workload.put_all(&engine)?;
    measure_rate(workload.count, || {
        let rows =
            engine.snapshot()?.range(ROWS, ..)?.try_fold(0, |rows, row| row.map(|_| rows + 1))?;
        ensure!(rows == workload.count, "scanned {rows} rows, expected {}", workload.count);
        Ok(())
    })
}

fn bench_replay(dir: &Path, workload: &Workload) -> Result<f64> {
    let engine =
        open_engine(dir, Inbox::new("in").on_any(|_, _| Err(Reject::new("not yet").into())))?;
    workload.deliver_all(&engine)?;
    engine.wait_idle(Duration::MAX)?;
    engine.checkpoint()?;
    engine.add_inbox(make_no_op_inbox("in"))?;
    measure_until_idle(&engine, workload.count, || {
        ensure!(
            engine.replay_all(Filter::all(), Replay::AsSent)? == workload.count,
            "expected to replay {} dead letters",
            workload.count
        );
        Ok(())
    })
}

fn bench_backup(dir: &Path, workload: &Workload) -> Result<f64> {
    let engine = Engine::open(dir.join("store"))?;
    workload.put_all(&engine)?;
    let rate = measure_rate(workload.count, || Ok(engine.backup(dir.join("copy"))?))?;
    ensure!(
        Engine::builder(dir.join("copy")).verify()?.rows == workload.count,
        "the backup does not have {} rows",
        workload.count
    );
    Ok(rate)
}

impl Options {
    pub fn run(&self) -> Result<()> {
        let make_payloads = |size| {
            let mut rng = fastrand::Rng::with_seed(0);
            vec![(0..size).map(|_| rng.alphanumeric()).collect::<String>().into()]
        };
        let mut workloads = vec![
            Workload::new("16 B seq", IdFormat::Sequential, make_payloads(16)),
            Workload::new("16 B", IdFormat::Random, make_payloads(16)),
            Workload::new("16 B long", IdFormat::Long, make_payloads(16)),
            Workload::new("4 KiB", IdFormat::Random, make_payloads(4 << 10)),
            Workload::new("1 MiB", IdFormat::Random, make_payloads(1 << 20)),
        ];
        if let Some(file) = &self.payloads {
            let lines: Vec<_> =
                std::fs::read_to_string(file)?.lines().map(|line| line.to_owned().into()).collect();
            ensure!(!lines.is_empty(), "{} is empty", file.display());
            workloads.push(Workload::new("file", IdFormat::Random, lines));
        }
        type Benchmark = fn(&Path, &Workload) -> Result<f64>;
        let apis: [(&str, Benchmark); 9] = [
            ("blocking", |dir, workload| {
                bench_serial(dir, workload, |engine, message| engine.deliver("in", message))
            }),
            ("awaited", |dir, workload| {
                bench_serial(dir, workload, |engine, message| {
                    block_on(pin!(engine.deliver_async("in", message)))
                })
            }),
            ("tickets", bench_tickets),
            ("typed", bench_typed),
            ("pull", bench_pull),
            ("topic", bench_topic),
            ("scan", bench_scan),
            ("replay", bench_replay),
            ("backup", bench_backup),
        ];
        println!(
            "{:<10}{}",
            "a second",
            workloads.iter().map(|workload| format!("{:>11}", workload.name)).collect::<String>()
        );
        for (name, benchmark) in apis {
            let cells = workloads.iter().map(|workload| {
                Ok(format!("{:>11.0}", self.disk.with_temp_dir(|dir| benchmark(dir, workload))?))
            });
            println!("{name:<10}{}", cells.collect::<Result<String>>()?);
        }
        Ok(())
    }
}
