//! Large inbox backlogs and large tables.

use std::path::Path;
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use onceward::{Answer, Engine, Envelope, Inbox, MessageId, Raw, Table};

use super::Size;
use crate::support::{measure_disk_usage, measure_rate, read_memory_mib, run_pipelined};
use crate::workload;

const PAYLOAD_LEN: usize = 64;
const ROWS: Table<MessageId, [u8], Raw> = Table::new("rows");

/// When the messages of a backlog are due.
#[derive(Clone, Copy, PartialEq)]
pub enum Schedule {
    Immediate,
    Delayed,
}

fn print_result(
    Size { count, ids }: Size,
    fill_rate: f64,
    disk: u64,
    drain_rate: f64,
) -> Result<()> {
    let (memory, disk) = (read_memory_mib("VmHWM:")?, disk >> 20);
    println!(
        "{count} with {ids:?} ids: filled {fill_rate:.0}/s, drained {drain_rate:.0}/s, peak {memory} MiB, disk {disk} MiB"
    );
    Ok(())
}

pub fn bench_messages(dir: &Path, size: Size, schedule: Schedule) -> Result<()> {
    let is_scheduled = schedule == Schedule::Delayed;
    let engine = Engine::builder(dir)
        .inbox(Inbox::new("in").capacity(u64::MAX).on_any(|_, _| Ok(())))
        .open()?;
    engine.pause("in")?;
    // Each message is due after a random delay, so due order differs from acceptance order.
    let (mut rng, max_delay) = (fastrand::Rng::with_seed(1), Duration::from_secs(3));
    let deliver = |n| {
        let due = is_scheduled.then(|| engine.now() + max_delay.mul_f64(0.5 + rng.f64() / 2.0));
        let envelope =
            Envelope::new(size.ids.make_id(n)?, &workload::get_payload(n)[..PAYLOAD_LEN])
                .with_deliver_at(due);
        engine.submit_delivery("in", envelope.sent_at(engine.now()))
    };
    let fill_rate = measure_rate(size.count, || {
        run_pipelined(0..size.count, deliver, |answer| answer == Answer::Accepted)
    })?;
    engine.checkpoint()?;
    thread::sleep(if is_scheduled { max_delay } else { Duration::ZERO });
    let disk = measure_disk_usage(dir)?;
    let drain_rate = measure_rate(size.count, || {
        engine.resume("in")?;
        engine.wait_idle(Duration::MAX)?;
        Ok(engine.checkpoint()?)
    })?;
    ensure!(
        (engine.stats().pending(), engine.stats().dead) == (0, 0),
        "messages remain pending or dead-lettered"
    );
    print_result(size, fill_rate, disk, drain_rate)
}

pub fn bench_state(dir: &Path, size: Size) -> Result<()> {
    let engine = Engine::open(dir)?;
    let put = |n| {
        engine.submit(|tx| {
            tx.put(ROWS, &size.ids.make_id(n)?, &workload::get_payload(n)[..PAYLOAD_LEN])
        })
    };
    let fill_rate = measure_rate(size.count, || run_pipelined(0..size.count, put, |()| true))?;
    engine.checkpoint()?;
    let disk = measure_disk_usage(dir)?;
    let get_and_remove = |n| {
        let key = size.ids.make_id(n)?;
        engine.submit(|tx| {
            let is_expected =
                tx.get(ROWS, &key)?.as_deref() == Some(&workload::get_payload(n)[..PAYLOAD_LEN]);
            tx.remove(ROWS, &key).map(|()| is_expected)
        })
    };
    let drain_rate = measure_rate(size.count, || {
        run_pipelined(0..size.count, get_and_remove, |is_expected| is_expected)?;
        Ok(engine.checkpoint()?)
    })?;
    print_result(size, fill_rate, disk, drain_rate)
}
