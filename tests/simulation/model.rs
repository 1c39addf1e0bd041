//! The expected contents of a store, computed from its event log without engine code.

use std::collections::{BTreeMap, BTreeSet};

use onceward::MessageId;

use crate::event_log::{Direction, Entry, Event, Nonce, SendOutcome};
use crate::messages::{NEWS, NEXT, PULL, WORK, WORKER_GROUP, make_delivery_id};

#[derive(Default)]
pub struct Model {
    pub rows: BTreeMap<u8, Vec<u8>>,
    /// Each as `topic/subscriber`.
    pub subscriptions: BTreeSet<String>,
    /// Sends that are staged and not retired.
    pub sending: BTreeSet<MessageId>,
    pub dead_sends: BTreeSet<MessageId>,
    pub delivered: BTreeSet<MessageId>,
    /// Messages that the log shows an inbox to have accepted.
    pub accepted: BTreeSet<MessageId>,
    /// Messages that have left their inbox permanently.
    pub finished: BTreeSet<MessageId>,
    /// Messages that have had their effects, in order.
    pub applied: Vec<MessageId>,
    /// Messages with an ordering key, in the order in which they were staged.
    pub keyed: Vec<(MessageId, String)>,
    /// Poison sends that were dead-lettered without a committed `on_retired`.
    pub retired_without_hook: BTreeSet<MessageId>,
    /// Dead sends that an unconfirmed `replay_all` may have made pending.
    possibly_replayed: BTreeSet<MessageId>,
    /// What has changed each message's position in its ordering key's queue.
    reorderings: BTreeMap<MessageId, Vec<Reordering>>,
    /// For each ordering key, the index in `keyed` of the last send that a removal dead-lettered.
    last_removed: BTreeMap<String, usize>,
}

#[derive(Clone, Copy)]
enum Reordering {
    /// A send ended without being delivered, and may still arrive at any time.
    Undelivered,
    Replayed,
    /// Replayed by the successful `replay_all` that the entry with this nonce confirms.
    BulkReplayed(Direction, Nonce),
}

impl Model {
    /// Panics if the entry could not follow those before it.
    pub fn apply_entry(&mut self, Entry { nonce, read, event }: Entry) {
        let [from, written, removed] = nonce.keys();
        let row = self.rows.range(from..).next().map(|(&key, value)| (key, crc32fast::hash(value)));
        assert_eq!(read, row, "not serial: {event:?} read a row that did not exist");
        self.rows.insert(written, nonce.value());
        self.rows.remove(&removed);

        match event {
            Event::Sent(id, key) => {
                self.keyed.extend(key.map(|key| (id.clone(), key)));
                self.send(id);
            }
            Event::Admitted(id, key) => {
                self.keyed.extend(key.map(|key| (id.clone(), key)));
                self.accepted.insert(id);
            }
            Event::Applied(id) => {
                self.finish(&id);
                self.applied.push(id);
            }
            Event::Retired { id, outcome, reached_local_inbox } => {
                if outcome == SendOutcome::Removed {
                    self.check_removal_order(&id);
                }
                self.accepted.extend(reached_local_inbox.then(|| id.clone()));
                if outcome == SendOutcome::Delivered {
                    self.end_send(&id);
                    self.delivered.insert(id);
                } else {
                    self.end_undelivered_send(&id);
                    self.dead_sends.insert(id);
                }
            }
            Event::Withdrawn(id) => self.end_undelivered_send(&id),
            Event::DroppedFromInbox(id) => self.finish(&id),
            Event::ReplayedInInbox(id) => self.reorder(id, Reordering::Replayed),
            Event::ReplayedSend(id) => {
                self.remove_dead_send(&id);
                self.reorder(id.clone(), Reordering::Replayed);
                self.send(id);
            }
            Event::DiscardedSend(id) => self.remove_dead_send(&id),
            Event::PoisonSendFound(id) => self.confirm_poison_send(&id),
            Event::BulkReplayStarted(direction, ids) => {
                for id in ids {
                    self.possibly_replayed
                        .extend((direction == Direction::Outbound).then(|| id.clone()));
                    self.reorder(id, Reordering::Replayed);
                }
            }
            Event::BulkReplayFinished(direction, unapplied) => {
                for id in unapplied {
                    self.reorderings.entry(id.clone()).or_default().pop();
                    self.reorder(id, Reordering::BulkReplayed(direction, nonce));
                }
                if direction == Direction::Outbound {
                    for id in self.possibly_replayed.clone() {
                        self.confirm_replay(&id);
                    }
                }
            }
            Event::RowsChanged => {}
            Event::Published(id) => self.publish(&id),
            Event::Subscribed(subscription) => _ = self.subscriptions.insert(subscription),
            Event::Unsubscribed(subscription) => _ = self.subscriptions.remove(&subscription),
        }
    }

    fn send(&mut self, id: MessageId) {
        assert!(self.sending.insert(id.clone()), "effects twice: {id} was staged again");
    }

    fn end_send(&mut self, id: &MessageId) {
        self.confirm_replay(id);
        assert!(self.sending.remove(id), "effects twice: {id} ended, and was not pending");
    }

    fn end_undelivered_send(&mut self, id: &MessageId) {
        self.end_send(id);
        self.reorder(id.clone(), Reordering::Undelivered);
    }

    fn remove_dead_send(&mut self, id: &MessageId) {
        self.possibly_replayed.remove(id);
        assert!(self.dead_sends.remove(id), "partial transaction: {id} was not a dead send");
    }

    /// Applies evidence that the send `id` is pending, if `replay_all` may have replayed it.
    pub fn confirm_replay(&mut self, id: &MessageId) {
        if self.possibly_replayed.contains(id) {
            self.remove_dead_send(id);
            self.send(id.clone());
        }
    }

    /// Applies evidence that the send `id` has a `Poison` dead letter.
    pub fn confirm_poison_send(&mut self, id: &MessageId) {
        if self.sending.contains(id) {
            self.end_undelivered_send(id);
            self.dead_sends.insert(id.clone());
            self.retired_without_hook.insert(id.clone());
        }
    }

    fn reorder(&mut self, id: MessageId, reordering: Reordering) {
        self.reorderings.entry(id).or_default().push(reordering);
    }

    fn check_removal_order(&mut self, id: &MessageId) {
        if !self.reorderings.contains_key(id)
            && let Some(index) = self.keyed.iter().rposition(|(keyed_id, _)| keyed_id == id)
            && let Some(previous) = self.last_removed.insert(self.keyed[index].1.clone(), index)
        {
            let (previous_id, key) = &self.keyed[previous];
            assert!(
                previous < index,
                "out of order: {previous_id} was removed before {id} on key {key}"
            );
        }
    }

    fn finish(&mut self, id: &MessageId) {
        assert!(self.finished.insert(id.clone()), "effects twice: {id} was finished already");
    }

    fn publish(&mut self, id: &MessageId) {
        let has = |name| self.subscriptions.contains(&format!("{NEWS}/{name}"));
        let alone = has(NEXT).then(|| format!("to:{NEXT}"));
        let group = (has(WORK) || has(PULL)).then(|| format!("group:{WORKER_GROUP}"));
        for recipient in alone.into_iter().chain(group) {
            self.send(make_delivery_id(id, NEWS, &recipient));
        }
    }
}

/// Panics unless each key's messages have taken effect in the order in which they were staged. The
/// messages of one `replay_all` keep that order among themselves. Returns how many pairs of those
/// it compared.
pub fn check_order<'a>(
    models: &[Model],
    effects: impl IntoIterator<Item = &'a MessageId>,
) -> usize {
    use Reordering::{BulkReplayed, Undelivered};

    let staged = models.iter().flat_map(|model| &model.keyed).enumerate();
    let positions: BTreeMap<_, _> = staged.map(|(index, (id, key))| (id, (key, index))).collect();
    let (mut last, mut replayed_pair_count) = (BTreeMap::new(), 0);
    for id in effects {
        let Some(&(key, index)) = positions.get(id) else { continue };
        let reorderings = models.iter().filter_map(|model| model.reorderings.get(id));
        let bulk_replay = match reorderings.flatten().copied().collect::<Vec<_>>()[..] {
            [] => None,
            [BulkReplayed(Direction::Inbound, nonce)]
            | [Undelivered, BulkReplayed(Direction::Outbound, nonce)] => Some(nonce),
            _ => continue,
        };
        if let Some((earlier_index, earlier)) = last.insert((key, bulk_replay), (index, id)) {
            assert!(earlier_index < index, "out of order: {earlier} overtook {id} on key {key}");
            replayed_pair_count += usize::from(bulk_replay.is_some());
        }
    }
    replayed_pair_count
}
