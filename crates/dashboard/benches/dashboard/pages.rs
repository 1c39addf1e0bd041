//! Each page, on a store with 10 million messages in 10,000 queues.

use std::path::Path;
use std::time::Duration;

use onceward::{
    BoxError, Engine, Envelope, Failure, Inbox, MessageId, Reject, Schedule, Table, Transaction,
};
use onceward_workflow::{Context, Signal, Workflow, Workflows};

use crate::{serve_dashboard, time_page};

const QUEUE_COUNT: u64 = 10_000;
const MESSAGE_COUNT: u64 = 10_000_000;
const BATCH_SIZE: u64 = 10_000;
const REPEAT_COUNT: usize = 9;
const DAY: Duration = Duration::from_hours(24);
const ROWS: Table<u64, u64> = Table::new("rows");
const WAIT: Workflow<u64, u64> = Workflow::new("wait");

const URLS: &[&str] = &[
    "overview",
    "queues",
    "queues?order=name&after=9900",
    "queue?kind=inbox&queue=queue-0",
    "messages",
    "messages?status=due&queue=queue-0",
    "messages?status=scheduled",
    "messages?status=retrying",
    "messages?subject=none",
    "messages?id=message-9999991",
    "message?kind=inbox&queue=queue-0&id=message-4000002",
    "message?id=none",
    "message?queue=queue-1&id=none",
    "dead-letters",
    "messages?status=dead",
    "change-messages?action=replay",
    "schedules",
    "runs",
    "run?id=run-5000",
    "tables",
    "table?table=rows",
    "row?table=rows&key=0000000000000000",
];

async fn wait_for_signal(ctx: Context, _: u64) -> Result<u64, Failure> {
    Ok(ctx.receive(Signal::new("end")).await?)
}

/// Half are in one queue. A tenth are dead, three tenths scheduled, and a fifth have an ordering key.
fn add_message(tx: &mut Transaction, number: u64) -> onceward_workflow::Result<()> {
    let index = number
        .checked_sub(MESSAGE_COUNT / 2)
        .map_or(0, |it| it * QUEUE_COUNT / (MESSAGE_COUNT / 2));
    let (queue, id) = (format!("queue-{index}"), MessageId::new(format!("message-{number}"))?);
    let envelope = Envelope::new(id, format!("{number:0100}"));
    match number % 10 {
        0 => {
            tx.put(ROWS, &number, &number)?;
            let reason = Reject::new(format!("error {} for customer {number}", number % 7));
            tx.add_dead_letter(&queue, envelope.sent_at(tx.now()), reason)?;
        }
        1 | 2 => tx.send(&queue, envelope.with_ordering_key(format!("key-{}", number % 1000)))?,
        3..=5 => tx.send(&queue, envelope.with_deliver_at(tx.now() + DAY))?,
        _ => tx.send(&queue, envelope)?,
    }
    if number.is_multiple_of(1000) {
        let id = MessageId::new(format!("run-{number}"))?;
        tx.set_schedule(&queue, Envelope::new(id.clone(), ""), &Schedule::every(DAY))?;
        WAIT.start(tx, &id, &number)?;
    }
    Ok(())
}

/// Fills the store if it is new. Otherwise times each page, from `delay` after opening it.
pub fn measure_pages(dir: &Path, delay: Duration) -> Result<(), BoxError> {
    let is_new = !dir.exists();
    let inboxes =
        (0..QUEUE_COUNT).map(|it| Inbox::new(format!("queue-{it}")).pull().capacity(MESSAGE_COUNT));
    let builder = inboxes.fold(Engine::builder(dir), onceward::Builder::inbox);
    let engine = Workflows::new().register(WAIT, wait_for_signal).install(builder).open()?;
    if is_new {
        for start in (0..MESSAGE_COUNT).step_by(BATCH_SIZE as usize) {
            engine.transact_with(|tx| {
                (start..start + BATCH_SIZE).try_for_each(|it| add_message(tx, it))
            })?;
        }
        println!("Filled {}. Run this again to measure.", dir.display());
        return Ok(engine.close()?);
    }
    // Opening wakes every queue, and that work competes with the first request.
    std::thread::sleep(delay);
    let (address, stats) = (serve_dashboard(&engine), engine.stats());
    println!("{} pending, {} dead\n first  median  slowest (ms)", stats.pending(), stats.dead);
    for url in URLS {
        let mut times: [_; REPEAT_COUNT] =
            std::array::from_fn(|_| time_page(address, url).as_secs_f64() * 1e3);
        let first = times[0];
        times.sort_by(f64::total_cmp);
        println!(
            "{first:6.1}  {:6.1}  {:7.1}  {url}",
            times[REPEAT_COUNT / 2],
            times[REPEAT_COUNT - 1]
        );
    }
    Ok(engine.close()?)
}
