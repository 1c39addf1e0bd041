//! Comparing a store with its model and with the oracle's observations.

use std::collections::{BTreeMap, BTreeSet};

use onceward::{DeadLetter, Filter, MessageId, QueueKind, Result, View};

use crate::app::App;
use crate::dead_letters::is_poison_send;
use crate::event_log::{EntryId, LOG, Nonce, ROWS, read_head};
use crate::messages::{INBOXES, OFFERS, RECEIVERS, make_offer_id};
use crate::model::Model;
use crate::oracle::Observations;

/// Panics at the first violation, and returns an error only if the store cannot be read. `view` is
/// durable, so its contents are added to the oracle.
pub fn audit(view: &View, app: &App) -> Result<Model> {
    let (mut model, mut nonces) = (Model::default(), Vec::new());
    for row in view.range(LOG, ..)? {
        let (index, entry) = row?;
        assert_eq!(index, nonces.len() as u64, "partial transaction: the log has a gap");
        nonces.push(entry.nonce);
        model.apply_entry(entry);
    }
    check_log(view, &nonces, &mut app.oracle.lock())?;
    check_state(view, &model)?;

    let dead: Vec<_> = view.dead_letters(Filter::all()).collect::<Result<_>>()?;
    dead.iter().try_for_each(|letter| app.check_dead_letter(view, letter))?;
    let observations = &mut *app.oracle.lock();
    check_sends(view, &dead, &mut model, observations)?;
    check_inboxes(view, &dead, &model, observations)?;

    let mut attempts = Vec::new();
    for (kind, queues) in [(QueueKind::Inbox, &INBOXES[..]), (QueueKind::Outbox, &RECEIVERS)] {
        for pending in queues.iter().flat_map(|queue| view.pending(kind, queue, None)) {
            attempts.push(pending.map(|it| ((kind, it.message.id().clone()), it.attempts))?);
        }
    }
    observations.crashes.record_pending(attempts);
    Ok(model)
}

fn check_log(view: &View, nonces: &[Nonce], observations: &mut Observations) -> Result<()> {
    let last = nonces.last().map(|&nonce| EntryId { index: nonces.len() as u64 - 1, nonce });
    assert_eq!(read_head(view)?, last, "partial transaction: the head is not the last entry");
    for (&index, nonce) in &observations.entries {
        assert_eq!(
            nonces.get(index as usize),
            Some(nonce),
            "lost commit: entry {index} was observed"
        );
    }
    let aborted = nonces.iter().position(|nonce| observations.aborted.contains(nonce));
    assert_eq!(aborted, None, "false abort: an entry that was not committed is in the log");
    observations.record_entry(last);
    Ok(())
}

fn check_state(view: &View, model: &Model) -> Result<()> {
    let rows: BTreeMap<_, _> = view.range(ROWS, ..)?.collect::<Result<_>>()?;
    assert!(rows == model.rows, "partial transaction: the rows differ from the log");
    let subscriptions = view.subscriptions(None)?;
    let subscriptions: BTreeSet<_> =
        subscriptions.iter().map(|it| format!("{}/{}", it.topic, it.subscriber)).collect();
    assert_eq!(subscriptions, model.subscriptions, "partial transaction: subscriptions");
    Ok(())
}

fn check_sends(
    view: &View,
    dead: &[DeadLetter],
    model: &mut Model,
    observations: &Observations,
) -> Result<()> {
    let mut sending = list_pending_ids(view, QueueKind::Outbox, &RECEIVERS)?;
    for id in &sending {
        model.confirm_replay(id);
    }
    for letter in dead.iter().filter(|it| is_poison_send(it)) {
        model.confirm_poison_send(letter.message.id());
    }
    // `on_retired` is not called for an offer while it waits in the topic.
    let offers = list_pending_ids(view, QueueKind::Topic, &[OFFERS])?;
    sending.extend(
        offers.iter().chain(&list_dead_letter_ids(dead, QueueKind::Topic)).map(make_offer_id),
    );
    for (what, mut found, expected) in [
        ("pending", sending, &model.sending),
        ("dead", list_dead_letter_ids(dead, QueueKind::Outbox), &model.dead_sends),
    ] {
        found.sort();
        let expected = Vec::from_iter(expected.iter().cloned());
        assert_eq!(found, expected, "partial transaction: the {what} sends differ from the log");
    }
    let lost = observations.delivered.difference(&model.delivered).next();
    assert_eq!(lost, None, "lost commit: a watch reported this delivery");
    Ok(())
}

/// Each accepted message is in exactly one state: pending, dead, or finished.
fn check_inboxes(
    view: &View,
    dead: &[DeadLetter],
    model: &Model,
    observations: &mut Observations,
) -> Result<()> {
    let mut known = model.finished.clone();
    for id in list_pending_ids(view, QueueKind::Inbox, &INBOXES)?
        .into_iter()
        .chain(list_dead_letter_ids(dead, QueueKind::Inbox))
    {
        assert!(known.insert(id.clone()), "effects twice: {id} is in two states");
    }
    let lost = observations.accepted.iter().chain(&model.accepted).find(|id| !known.contains(id));
    assert_eq!(lost, None, "lost message: it had been accepted");
    observations.accepted = known;
    Ok(())
}

fn list_pending_ids(view: &View, kind: QueueKind, queues: &[&str]) -> Result<Vec<MessageId>> {
    let all = queues.iter().flat_map(|queue| view.pending(kind, queue, None));
    all.map(|pending| Ok(pending?.message.id().clone())).collect()
}

fn list_dead_letter_ids(dead: &[DeadLetter], kind: QueueKind) -> Vec<MessageId> {
    dead.iter().filter(|it| it.key.kind() == kind).map(|it| it.message.id().clone()).collect()
}
