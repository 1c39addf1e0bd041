//! A backlog that outgrows the schedule cache and outlives checkpoints, compared with a model.

use std::collections::BTreeMap;
use std::time::Duration;

use onceward::{Envelope, Inbox, Lease, QueueKind, Result, Status, Timestamp};

use crate::fixture::*;

/// Small enough for a schedule cache of a few dozen keys.
const CHECKPOINT_BYTES: u64 = 16 << 10;

/// The due time of each pending message, by id. Ids ascend in the order of delivery.
type Model = BTreeMap<String, Timestamp>;

fn list_in_due_order(model: &Model) -> Vec<&str> {
    let mut entries = Vec::from_iter(model.iter().map(|(id, &time)| (time, id.as_str())));
    entries.sort();
    entries.into_iter().map(|(_, id)| id).collect()
}

/// The payload is derived from the id, and is out of line for some.
fn make_message(id: &str) -> Envelope {
    Envelope::new(parse_id(id), id.repeat(if id.ends_with('7') { 200 } else { 3 }))
}

#[track_caller]
fn assert_matches_model(harness: &TestHarness, model: &Model, max_count: usize) -> Result<()> {
    let peeked = harness.puller(INBOX)?.peek(max_count)?;
    let expected = list_in_due_order(model).into_iter().take(max_count).map(make_message);
    let found = peeked.into_iter().map(|pending| pending.message.envelope.with_deliver_at(None));
    assert_eq!(Vec::from_iter(found), Vec::from_iter(expected));

    let view = harness.snapshot()?;
    let pending = view.pending(QueueKind::Inbox, INBOX, None).take(max_count);
    let found = pending.map(|pending| pending.map(|it| (it.message.id().to_string(), it.due_at)));
    assert_eq!(
        found.collect::<Result<Vec<_>>>()?,
        Vec::from_iter(model.clone().into_iter().take(max_count))
    );
    Ok(())
}

fn run_random_operations(seed: u64) -> Result<()> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut harness = TestHarness::new(|builder| {
        builder.checkpoint_bytes(CHECKPOINT_BYTES).inbox(Inbox::new(INBOX).pull().lease(DAY))
    });
    let (mut model, mut leases) = (Model::new(), Vec::<Lease>::new());
    let mut new_ids = make_ids(20_000).into_iter();
    for _ in 0..300 {
        harness.advance(MILLISECOND);
        let now = harness.now();
        match rng.u8(..16) {
            0..4 => {
                let deliver_at = rng.bool().then(|| now + rng.u32(1..50) * MILLISECOND);
                let ids = Vec::from_iter(new_ids.by_ref().take(rng.usize(1..40)));
                harness
                    .accept_all(ids.iter().map(|id| make_message(id).with_deliver_at(deliver_at)));
                model.extend(ids.into_iter().map(|id| (id, deliver_at.unwrap_or(now))));
            }
            4..8 => {
                let is_leased = |id: &&str| leases.iter().any(|lease| lease.id().as_str() == *id);
                let due = list_in_due_order(&model).into_iter().filter(|id| model[*id] <= now);
                let count = rng.usize(1..30);
                let expected = Vec::from_iter(due.filter(|id| !is_leased(id)).take(count));
                let batch = harness.puller(INBOX)?.receive_batch(count, Duration::ZERO)?;
                assert_eq!(Vec::from_iter(batch.iter().map(|lease| lease.id().as_str())), expected);
                leases.extend(batch);
            }
            8..12 => {
                for lease in leases.extract_if(.., |_| rng.u8(..8) > 0) {
                    harness.transact(|tx| tx.complete(&lease))?;
                    model.remove(lease.id().as_str());
                }
            }
            12 | 13 => {
                let is_leased = |id: &str| leases.iter().any(|lease| lease.id().as_str() == id);
                let skipped_count = rng.usize(..=model.len() / 2);
                let ids = model.keys().skip(skipped_count).filter(|id| !is_leased(id)).take(20);
                for id in Vec::from_iter(ids.cloned()) {
                    assert!(harness.transact(|tx| tx.cancel(INBOX, &parse_id(&id)))?);
                    model.remove(&id);
                }
            }
            14 => harness.checkpoint()?,
            _ if rng.u8(..3) > 0 => {}
            _ => {
                harness.restart();
                leases.clear();
            }
        }
        assert_matches_model(&harness, &model, rng.usize(..100))?;
    }
    assert!(harness.stats().pending() > 100, "the backlog must exceed the cache");
    assert_matches_model(&harness, &model, usize::MAX)
}

#[test]
fn a_backlog_is_listed_and_leased_in_due_order() -> Result<()> {
    (0..3).try_for_each(run_random_operations)
}

#[test]
fn a_checkpointed_message_keeps_its_content_when_it_is_retried_deferred_and_recalled() -> Result<()>
{
    let mut harness = TestHarness::with_pull_inbox();
    harness.accept_all([make_message("a")]);
    for status in [Status::Retrying, Status::Deferred, Status::Ready] {
        harness.checkpoint()?;
        harness.advance(MINUTE);
        let lease = harness.try_lease_next();
        harness.transact(|tx| match (&lease, status) {
            (Some(lease), Status::Retrying) => tx.abandon(lease, "not yet"),
            (Some(lease), _) => tx.defer(lease),
            (None, _) => tx.recall(INBOX, &parse_id("a")).map(drop),
        })?;
        harness.crash();
        let entry = harness.get_inbox_entry("a");
        assert_eq!((entry.status, entry.message.envelope), (status, make_message("a")));
    }
    assert_eq!(harness.drain_inbox(), ["a"]);
    Ok(())
}

#[test]
fn peek_shows_no_effect_of_a_commit_that_is_not_durable() -> Result<()> {
    let harness = TestHarness::with_pull_inbox();
    harness.accept_all(["completed", "abandoned", "cancelled"].map(make_envelope));
    harness.accept_all(["head", "next"].map(|id| make_keyed_envelope(id, "key")));
    let (completed, abandoned) = (harness.lease_next(), harness.lease_next());
    let puller = harness.puller(INBOX)?;
    let before = puller.peek(9)?;
    assert_eq!(before.len(), 4);

    let ticket = harness.submit(|tx| {
        tx.complete(&completed)?;
        tx.abandon(&abandoned, "not yet")?;
        tx.cancel(INBOX, &parse_id("cancelled"))?;
        tx.cancel(INBOX, &parse_id("head"))?;
        tx.deliver(INBOX, make_envelope("new").sent_at(tx.now()))
    })?;
    assert_eq!(puller.peek(9)?, before);
    assert_eq!(puller.peek(1)?, before[..1]);
    ticket.wait()?;
    let after = puller.peek(9)?.into_iter().map(|pending| pending.message.id().to_string());
    assert_eq!(Vec::from_iter(after), ["next", "new", "abandoned"]);
    Ok(())
}
