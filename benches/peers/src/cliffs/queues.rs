//! Queue listings and statistics after a history of completions or discards.

use std::ops::Range;
use std::time::Duration;

use anyhow::{Result, ensure};
use onceward::{
    Answer, Engine, Envelope, Filter, Inbox, Lease, MessageId, Puller, QueueKind, Reject,
    Transaction,
};

use super::{Checkpoints, Cost, LIVE_COUNT};
use crate::support::{IdFormat, run_pipelined};
use crate::workload;

const INBOX: &str = "in";
const RECEIVE_TIMEOUT: Duration = Duration::from_secs(10);

/// Ids are sequential, so that a listing by id starts among the removed messages.
fn make_id(n: u64) -> onceward::Result<MessageId> {
    IdFormat::Sequential.make_id(n)
}

fn make_live_ids(removed_count: u64) -> onceward::Result<Vec<MessageId>> {
    (removed_count..removed_count + LIVE_COUNT).map(make_id).collect()
}

fn create_inbox(engine: &Engine) -> Result<Puller> {
    engine.add_inbox(Inbox::new(INBOX).pull().capacity(u64::MAX))?;
    Ok(engine.puller(INBOX)?)
}

fn deliver_messages(engine: &Engine, numbers: Range<u64>) -> Result<()> {
    let deliver = |n| {
        let envelope = Envelope::new(make_id(n)?, &workload::get_payload(n)[..64]);
        engine.submit_delivery(INBOX, envelope.sent_at(engine.now()))
    };
    run_pipelined(numbers, deliver, |answer| answer == Answer::Accepted)
}

/// Receives the next `count` messages, and applies `settle` to each.
fn settle_messages(
    engine: &Engine,
    puller: &Puller,
    mut count: usize,
    settle: impl Fn(&mut Transaction, &Lease) -> onceward::Result<()>,
) -> Result<()> {
    while count > 0 {
        let leases = puller.receive_batch(count, RECEIVE_TIMEOUT)?;
        ensure!(!leases.is_empty(), "{count} messages were not received in {RECEIVE_TIMEOUT:?}");
        engine.transact(|tx| leases.iter().try_for_each(|lease| settle(tx, lease)))?;
        count -= leases.len();
    }
    Ok(())
}

fn create_completion_history(
    engine: &Engine,
    completion_count: u64,
    checkpoints: Checkpoints,
) -> Result<Puller> {
    let puller = create_inbox(engine)?;
    checkpoints.create_history(
        engine,
        completion_count,
        |numbers| deliver_messages(engine, numbers),
        |numbers| settle_messages(engine, &puller, numbers.count(), Transaction::complete),
    )?;
    Ok(puller)
}

pub fn measure_queue_stats(engine: &Engine, completion_count: u64) -> Result<Cost> {
    create_completion_history(engine, completion_count, Checkpoints::Automatic)?;
    Cost::from_reads(&vec![(LIVE_COUNT, true)], || {
        Ok(engine.queues()?.iter().map(|queue| (queue.pending, queue.oldest.is_some())).collect())
    })
}

pub fn measure_engine_stats(engine: &Engine, completion_count: u64) -> Result<Cost> {
    create_completion_history(engine, completion_count, Checkpoints::Automatic)?;
    Cost::from_reads(&LIVE_COUNT, || Ok(engine.stats().pending()))
}

pub fn measure_peek(
    engine: &Engine,
    completion_count: u64,
    checkpoints: Checkpoints,
) -> Result<Cost> {
    let puller = create_completion_history(engine, completion_count, checkpoints)?;
    Cost::from_reads(&vec![make_id(completion_count)?], || {
        Ok(puller.peek(1)?.iter().map(|pending| pending.message.id().clone()).collect())
    })
}

pub fn measure_pending(
    engine: &Engine,
    completion_count: u64,
    checkpoints: Checkpoints,
) -> Result<Cost> {
    create_completion_history(engine, completion_count, checkpoints)?;
    Cost::from_reads(&make_live_ids(completion_count)?, || {
        let snapshot = engine.snapshot()?;
        let messages = snapshot.pending(QueueKind::Inbox, INBOX, None);
        messages.map(|pending| Ok(pending?.message.id().clone())).collect()
    })
}

pub fn measure_dead_letters(engine: &Engine, discard_count: u64) -> Result<Cost> {
    let puller = create_inbox(engine)?;
    let create_dead_letters = |numbers: Range<u64>| {
        deliver_messages(engine, numbers.clone())?;
        settle_messages(engine, &puller, numbers.count(), |tx, lease| {
            tx.reject(lease, Reject::new("invalid"))
        })
    };
    create_dead_letters(0..discard_count)?;
    let actual_count = engine.discard_all(Filter::all())?;
    ensure!(actual_count == discard_count, "discarded {actual_count}, expected {discard_count}");
    create_dead_letters(discard_count..discard_count + LIVE_COUNT)?;
    Cost::from_reads(&make_live_ids(discard_count)?, || {
        let snapshot = engine.snapshot()?;
        snapshot
            .dead_letters(Filter::all())
            .map(|letter| Ok(letter?.message.id().clone()))
            .collect()
    })
}
