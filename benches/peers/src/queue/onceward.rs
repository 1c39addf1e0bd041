//! Two linked engines, with their default options.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use onceward::{Answer, Engine, Envelope, Inbox, Raw, Table};

use super::{MAX_IN_TRANSIT, Outcome};
use crate::support::{IdFormat, measure_rate, run_pipelined};
use crate::workload::{self, Value};

const VALUES: Table<u32, [u8], Raw> = Table::new("values");
const RECEIVED: Table<u32, u64> = Table::new("received");

pub fn run(dir: &Path, message_count: u64) -> Result<Outcome> {
    let (dirs, received_count) =
        ([dir.join("first"), dir.join("second")], Arc::new(AtomicU64::new(0)));
    let progress = received_count.clone();
    let count = Inbox::new("in").on_any(move |_, ctx| {
        progress.store(ctx.update(RECEIVED, &0, |count| *count += 1)?, Ordering::Relaxed);
        Ok(())
    });
    let second = Engine::builder(&dirs[1]).inbox(count).open()?;
    let forward = Inbox::new("in").on_any(|message, ctx| {
        let key = workload::key_for_id(message.id().as_str().as_bytes());
        let value = Value::try_from(ctx.get(VALUES, &key)?.unwrap_or_default())
            .map_err(|_| "a value is missing")?;
        ctx.put(VALUES, &key, &workload::increment_counter(value))?;
        Ok(ctx.send("out", &message.envelope)?)
    });
    let first =
        Engine::builder(&dirs[0]).inbox(forward).destination("out", second.link("in")).open()?;
    first.transact(|tx| {
        workload::preloaded_values().try_for_each(|(key, value)| tx.put(VALUES, &key, &value))
    })?;
    first.checkpoint()?;

    let rate = measure_rate(message_count, || {
        let deliver = |n| {
            while n - received_count.load(Ordering::Relaxed) >= MAX_IN_TRANSIT {
                thread::sleep(Duration::from_millis(1));
            }
            first.submit_delivery(
                "in",
                Envelope::new(IdFormat::Random.make_id(n)?, workload::get_payload(n))
                    .sent_at(first.now()),
            )
        };
        run_pipelined(0..message_count, deliver, |answer| answer == Answer::Accepted)?;
        [&first, &second].into_iter().try_for_each(|engine| {
            Ok(engine.wait_idle(Duration::MAX).and_then(|()| engine.close())?)
        })
    })?;

    let (first, second) =
        (Engine::builder(&dirs[0]).open_passive()?, Engine::builder(&dirs[1]).open_passive()?);
    let read_counter =
        |value: Vec<u8>| Value::try_from(value).map_or(0, |value| workload::read_counter(&value));
    let counter_sum = first
        .snapshot()?
        .range(VALUES, ..)?
        .map(|row| Ok(read_counter(row?.1)))
        .sum::<Result<_>>()?;
    let received = second.snapshot()?.get(RECEIVED, &0)?.unwrap_or(0);
    Ok(Outcome {
        rate,
        counter_sum,
        received,
        pending: first.stats().pending() + second.stats().pending(),
    })
}
