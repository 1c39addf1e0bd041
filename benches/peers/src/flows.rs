//! The `flows` command: what priorities and fairness keys cost, and how long one message waits
//! behind another key's backlog.

use std::num::{NonZeroU64, NonZeroUsize};
use std::path::Path;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::Args;
use onceward::{Engine, Envelope, Inbox, MessageId, Priority};

use crate::support::{DiskOptions, compute_median, measure_rate};

const INBOX: &str = "jobs";
const PAYLOAD: &[u8] = &[0; 100];
const MESSAGES_PER_COMMIT: u64 = 1000;
const TIMEOUT: Duration = Duration::from_secs(600);

/// Sets the priority and the fairness key of the message with a given number.
type AssignFields = fn(Envelope, u64) -> Envelope;

const CASES: [(&str, AssignFields); 5] = [
    ("neither", |envelope, _| envelope),
    ("5 priorities", |envelope, number| envelope.with_priority(Priority::ALL[number as usize % 5])),
    ("1 key", |envelope, _| envelope.with_fairness_key("tenant")),
    ("100 keys", |envelope, number| envelope.with_fairness_key((number % 100).to_string())),
    ("a key each", |envelope, number| envelope.with_fairness_key(number.to_string())),
];

#[derive(Args)]
pub struct Options {
    /// Messages in each throughput run
    #[arg(long, default_value = "100000")]
    messages: NonZeroU64,
    /// Messages of the key that another key's message waits behind
    #[arg(long, default_value = "1000000")]
    backlog: NonZeroU64,
    /// Rounds to take the median of
    #[arg(long, default_value = "3")]
    rounds: NonZeroUsize,
    #[command(flatten)]
    disk: DiskOptions,
}

#[derive(Clone, Copy)]
enum Load {
    /// The handler runs while messages are sent.
    Steady,
    /// The handler starts once all are sent.
    Backlog,
}

impl Options {
    pub fn run(&self) -> Result<()> {
        println!("load     fields         messages/s    cost");
        for (load_name, load) in [("steady", Load::Steady), ("backlog", Load::Backlog)] {
            let mut rates = CASES.map(|_| Vec::new());
            for _ in 0..self.rounds.get() {
                for ((_, assign), rates) in CASES.into_iter().zip(&mut rates) {
                    let measure =
                        |dir: &Path| measure_throughput(dir, self.messages.get(), load, assign);
                    rates.push(self.disk.with_temp_dir(measure)?);
                }
            }
            let rates = rates.map(compute_median);
            for ((name, _), rate) in CASES.into_iter().zip(rates) {
                println!("{load_name:<9}{name:<14}{rate:>11.0}{:>7.2}×", rates[0] / rate);
            }
        }
        self.disk.with_temp_dir(|dir| measure_delay(dir, self.backlog.get()))
    }
}

fn make_envelope(number: u64) -> onceward::Result<Envelope> {
    Ok(Envelope::new(
        MessageId::new(format!("{:016x}", number.wrapping_mul(0x9e37_79b9_7f4a_7c15)))?,
        PAYLOAD,
    ))
}

/// Sends each message in a commit of its own, and returns the rate until all are handled.
fn measure_throughput(dir: &Path, count: u64, load: Load, assign: AssignFields) -> Result<f64> {
    let inbox = Inbox::new(INBOX).capacity(count).on_any(|_, _| Ok(()));
    let engine = Engine::builder(dir).inbox(inbox).open()?;
    if let Load::Backlog = load {
        engine.pause(INBOX)?;
    }
    let rate = measure_rate(count, || {
        for number in 0..count {
            let envelope = assign(make_envelope(number)?, number);
            drop(engine.submit(|tx| tx.send(INBOX, &envelope))?);
        }
        engine.resume(INBOX)?;
        Ok(engine.wait_idle(TIMEOUT)?)
    })?;
    let stats = engine.stats();
    ensure!(stats.pending() + stats.dead == 0, "not every message was handled: {stats:?}");
    engine.close()?;
    Ok(rate)
}

/// Reopens a store with a backlog, and times single messages from their send to their handler.
fn measure_delay(dir: &Path, backlog: u64) -> Result<()> {
    let make_inbox = || Inbox::new(INBOX).capacity(u64::MAX);
    let engine = Engine::builder(dir).inbox(make_inbox().pull()).open()?;
    for start in (0..backlog).step_by(MESSAGES_PER_COMMIT as usize) {
        engine.transact(|tx| {
            (start..backlog.min(start + MESSAGES_PER_COMMIT)).try_for_each(|number| {
                tx.send(INBOX, make_envelope(number)?.with_fairness_key("large"))
            })
        })?;
    }
    engine.close()?;

    let (sender, receiver) = mpsc::channel();
    let inbox = make_inbox().on_any(move |message, _| match message.subject() {
        Some(_) => Ok(sender.send(Instant::now())?),
        None => Ok(()),
    });
    let engine = Engine::builder(dir).inbox(inbox).open()?;
    let mut numbers = backlog..;
    for (name, key, priority) in
        [("another key", "small", Priority::Normal), ("a higher priority", "large", Priority::High)]
    {
        let mut delays = Vec::new();
        for number in numbers.by_ref().take(21) {
            let envelope = make_envelope(number)?
                .with_subject("probe")
                .with_fairness_key(key)
                .with_priority(priority);
            let start = Instant::now();
            engine.transact(|tx| tx.send(INBOX, &envelope))?;
            delays.push((receiver.recv_timeout(TIMEOUT)? - start).as_secs_f64() * 1e3);
        }
        let (max_delay, pending) =
            (delays.iter().copied().fold(0.0, f64::max), engine.stats().pending());
        println!(
            "{name}, behind {pending} messages: median {:.2} ms, maximum {max_delay:.2} ms",
            compute_median(delays)
        );
    }
    Ok(engine.close()?)
}
