//! Timer lateness, a long steady run, and an idle engine.

use std::path::Path;
use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Result, ensure};
use hdrhistogram::Histogram;
use onceward::{Answer, Attempt, Engine, Envelope, Inbox, Table, Timestamp, Transport};

use crate::support::{
    IdFormat, measure_disk_usage, read_memory_mib, read_proc_value, run_pipelined,
};
use crate::workload;

fn make_envelope(n: u64) -> onceward::Result<Envelope> {
    Ok(Envelope::new(IdFormat::Random.make_id(n)?, workload::get_payload(n)))
}

pub fn bench_timers(dir: &Path, scheduled_count: u64) -> Result<()> {
    const PROBE_COUNT: u32 = 2000;
    const PROBE_INTERVAL: Duration = Duration::from_micros(2300);
    let (lateness_sender, lateness_receiver) = mpsc::channel();
    let inbox = Inbox::new("in").capacity(u64::MAX).on_any(move |message, _| {
        Ok(lateness_sender.send(
            Timestamp::now().as_micros() - message.deliver_at().map_or(0, Timestamp::as_micros),
        )?)
    });
    let engine = Engine::builder(dir).inbox(inbox).open()?;
    let schedule = |n, due: Timestamp| {
        engine.submit_delivery("in", make_envelope(n)?.with_deliver_at(due).sent_at(engine.now()))
    };
    let is_accepted = |answer| answer == Answer::Accepted;
    run_pipelined(
        0..scheduled_count,
        |n| schedule(n, engine.now() + Duration::from_secs(3600 + n)),
        is_accepted,
    )?;
    engine.checkpoint()?;

    let start = Timestamp::now() + Duration::from_secs(1);
    run_pipelined(
        0..PROBE_COUNT.into(),
        |n| schedule(scheduled_count + n, start + PROBE_INTERVAL * n as u32),
        is_accepted,
    )?;
    let sleep = |n| {
        let due = start + PROBE_INTERVAL * n + PROBE_INTERVAL / 2;
        thread::sleep(due.since(Timestamp::now()));
        Timestamp::now().as_micros() - due.as_micros()
    };
    let sleep_lateness: Vec<_> = (0..PROBE_COUNT).map(sleep).collect();
    for (name, mut lateness) in [
        ("a sleeping thread", sleep_lateness),
        ("onceward", lateness_receiver.iter().take(PROBE_COUNT as usize).collect()),
    ] {
        lateness.sort_unstable();
        let [min, median, p99] =
            [0, 50, 99].map(|percent| lateness[lateness.len() * percent / 100]);
        println!("{name} is late by: least {min} µs, median {median} µs, p99 {p99} µs");
        ensure!(min >= 0, "{name} was early");
    }
    Ok(())
}

struct AcceptingTransport;

impl Transport for AcceptingTransport {
    fn send(&self, attempts: Vec<Attempt>) {
        for attempt in attempts {
            attempt.report(Answer::Accepted);
        }
    }
}

fn open_forwarding_engine(dir: &Path, window: Duration) -> Result<Engine> {
    const COUNTS: Table<u32, u64> = Table::new("counts");
    let inbox = Inbox::new("in").on_any(|message, ctx| {
        ctx.update(COUNTS, &workload::key_for_id(message.id().as_str().as_bytes()), |count| {
            *count += 1
        })?;
        Ok(ctx.send("out", &message.envelope)?)
    });
    Ok(Engine::builder(dir)
        .window(window)
        .inbox(inbox)
        .destination("out", AcceptingTransport)
        .open()?)
}

pub fn bench_churn(dir: &Path, seconds: u64, rate: u64) -> Result<()> {
    const REPORT_COUNT: u64 = 10;
    const BURST_SIZE: u64 = 20;
    let engine = open_forwarding_engine(dir, Duration::from_secs(10))?;
    let (start, bursts_per_report) = (Instant::now(), seconds * rate / BURST_SIZE / REPORT_COUNT);
    println!("seconds  memory MiB  disk MiB  remembered  p50 µs  p99 µs");
    for report in 0..REPORT_COUNT {
        let mut latencies = Histogram::<u64>::new(3)?;
        for first in (report * bursts_per_report..(report + 1) * bursts_per_report)
            .map(|burst| burst * BURST_SIZE)
        {
            let due = start + Duration::from_secs_f64(first as f64 / rate as f64);
            thread::sleep(due.saturating_duration_since(Instant::now()));
            let deliver = |n| engine.submit_delivery("in", make_envelope(n)?.sent_at(engine.now()));
            run_pipelined(first..first + BURST_SIZE, deliver, |answer| answer == Answer::Accepted)?;
            latencies.record(due.elapsed().as_micros() as u64)?;
        }
        let (memory, disk, ids) = (
            read_memory_mib("VmRSS:")?,
            measure_disk_usage(dir)? >> 20,
            engine.stats().remembered_ids,
        );
        let [p50, p99] = [0.5, 0.99].map(|quantile| latencies.value_at_quantile(quantile));
        println!("{:>7}{memory:>12}{disk:>10}{ids:>12}{p50:>8}{p99:>8}", start.elapsed().as_secs());
    }
    Ok(())
}

pub fn bench_idle(dir: &Path) -> Result<()> {
    const IDLE_DURATION: Duration = Duration::from_secs(10);
    let engine = open_forwarding_engine(dir, Duration::from_secs(86_400))?;
    engine.deliver("in", make_envelope(0)?.sent_at(engine.now()))?;
    engine.wait_idle(Duration::MAX)?;
    // Wait until the idle worker threads have exited.
    thread::sleep(Duration::from_secs(11));
    let read_counters = || -> Result<[u64; 2]> {
        let threads = fs::read_dir("/proc/self/task")?
            .map(|thread| Ok(thread?.path()))
            .collect::<Result<Vec<_>>>()?;
        let engine_threads =
            threads.iter().filter(|thread| !thread.ends_with(std::process::id().to_string()));
        let wake_ups = engine_threads
            .map(|thread| read_proc_value(thread.join("status"), "voluntary_ctxt_switches:"))
            .sum::<Result<_>>()?;
        Ok([read_proc_value("/proc/self/io", "syscw:")?, wake_ups])
    };
    let before = read_counters()?;
    thread::sleep(IDLE_DURATION);
    let after = read_counters()?;
    println!(
        "in {IDLE_DURATION:?} idle: {} writes, {} wake-ups",
        after[0] - before[0],
        after[1] - before[1]
    );
    Ok(())
}
