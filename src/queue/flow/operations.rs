//! Applies a transaction's changes to flows under the commit lock, so that they cause no conflicts.

use std::collections::hash_map::Entry;

use super::cache::{Flow, FlowCache};
use super::rows::{FlowRows, encode_member};
use super::{FlowId, ListKind, Turn};
use crate::keyspaces::FLOW_INDEXES;
use crate::message::Timestamp;
use crate::queue::Queue;
use crate::queue::changes::{QueueDelta, ScheduleChange};
use crate::queue::schedule::SortKey;
use crate::queue::schedule_cache::MAX_REFILL_COUNT;
use crate::store::{CommitError, IndexKind, Txn};

/// A transaction's changes to the members of flows.
pub(in crate::queue) struct FlowChanges {
    /// In the order in which they were staged.
    pub(in crate::queue) log: Vec<ScheduleChange>,
    /// Set by `prepare`: the last change to each member, sorted by [`get_member_order`].
    net_changes: Vec<ScheduleChange>,
    /// Set by `prepare`: one for each flow in `net_changes`.
    turn_changes: Vec<TurnChange>,
    /// The time of the transaction.
    pub(in crate::queue) now: Timestamp,
}

impl Default for FlowChanges {
    fn default() -> Self {
        Self {
            log: Vec::new(),
            net_changes: Vec::new(),
            turn_changes: Vec::new(),
            now: Timestamp::MIN,
        }
    }
}

/// What a commit does to the stored turn of one flow.
#[derive(Clone, Copy)]
struct TurnChange {
    flow: FlowId,
    old: Option<Turn>,
    new: Option<Turn>,
    /// Whether `new` is stored so that the flow can be evicted.
    evicts: bool,
}

fn get_member_order(change: &ScheduleChange) -> (usize, Option<FlowId>, ListKind, SortKey) {
    let key = change.schedule_key;
    (change.queue_index, key.flow, ListKind::of(key), key.sort_key)
}

fn is_same_flow(left: &ScheduleChange, right: &ScheduleChange) -> bool {
    (left.queue_index, left.schedule_key.flow) == (right.queue_index, right.schedule_key.flow)
}

impl FlowChanges {
    /// Writes the member rows, and the turns that must change.
    #[inline(never)]
    pub(in crate::queue) fn prepare(
        &mut self,
        txn: &mut Txn,
        queues: &[QueueDelta],
    ) -> Result<(), CommitError> {
        for ScheduleChange { queue_index, schedule_key: key, id } in &self.log {
            let Some(flow) = key.flow else { continue };
            let row_key = FlowRows::new(&queues[*queue_index].queue).member_key(flow, *key);
            match id {
                Some(id) => txn.insert(row_key, |out| encode_member(*key, id, out))?,
                None => txn.remove(row_key)?,
            }
        }
        self.net_changes.clear();
        self.net_changes.extend(self.log.iter().rev().cloned());
        self.net_changes.sort_by_key(get_member_order);
        self.net_changes.dedup_by_key(|change| get_member_order(change));
        self.turn_changes.clear();
        for changes in self.net_changes.chunk_by(is_same_flow) {
            let Some(id) = changes[0].schedule_key.flow else { continue };
            let queue = &*queues[changes[0].queue_index].queue;
            let change = FlowEditor { txn, queue, id, changes, now: self.now }.choose_turn()?;
            change.write(txn, FlowRows::new(queue))?;
            self.turn_changes.push(change);
        }
        Ok(())
    }

    /// Updates the flow caches after [`prepare`](Self::prepare) and the commit.
    #[inline(never)]
    pub(in crate::queue) fn apply(&mut self, queues: &mut [QueueDelta]) {
        for (changes, &turn_change) in
            self.net_changes.chunk_by_mut(is_same_flow).zip(&self.turn_changes)
        {
            let QueueDelta { queue, inserted_kinds, .. } = &mut queues[changes[0].queue_index];
            for change in changes.iter().filter(|change| change.id.is_some()) {
                *inserted_kinds |= 1 << change.schedule_key.kind as u8;
            }
            let mut cache = queue.enable_flows();
            cache.now = self.now;
            cache.apply_changes(queue, changes, turn_change);
        }
    }

    pub(in crate::queue) fn capacity(&self) -> usize {
        self.log.capacity()
    }
}

impl TurnChange {
    fn write(self, txn: &mut Txn, rows: FlowRows<'_>) -> Result<(), CommitError> {
        let Self { flow, old, new, .. } = self;
        if old == new {
            return Ok(());
        }
        if let Some(old) = old {
            txn.remove(rows.turn_key(flow, old))?;
        }
        let Some(new) = new else { return Ok(txn.remove(rows.flow_key(flow))?) };
        txn.insert(rows.turn_key(flow, new), |out| new.encode_turn_row(flow, out))?;
        match old {
            Some(_) => txn.put(rows.flow_key(flow), |out| new.encode_flow_row(out))?,
            None => txn.insert(rows.flow_key(flow), |out| new.encode_flow_row(out))?,
        }
        Ok(())
    }
}

/// One flow in a transaction whose member rows are written.
struct FlowEditor<'a> {
    txn: &'a mut Txn,
    queue: &'a Queue,
    id: FlowId,
    /// The net changes to the flow.
    changes: &'a [ScheduleChange],
    now: Timestamp,
}

impl FlowEditor<'_> {
    /// A flow with a due member gets a ready turn, which stays unchanged until it has none or is
    /// evicted. Any other flow's turn is at its first member.
    fn choose_turn(mut self) -> Result<TurnChange, CommitError> {
        let (queue, id, now) = (self.queue, self.id, self.now);
        let cache = queue.lock_flow_cache();
        let flow = cache.resident.get(&id).map(|flow| &**flow);
        let old = match flow {
            Some(flow) => Some(flow.stored_turn),
            None => FlowRows::new(queue).read_turn(self.txn, id)?,
        };
        let old_ready = old.filter(|turn| turn.list() == ListKind::Ready);
        let removal_count = self.changes.iter().filter(|change| change.id.is_none()).count();
        let unchanged = TurnChange { flow: id, old, new: old, evicts: false };
        if removal_count == 0 && old_ready.is_some() {
            return Ok(unchanged);
        }
        if self.find_member(flow, old, ListKind::Ready)?.is_none() {
            let first = self.find_member(flow, old, ListKind::Timed)?;
            if first.is_none_or(|first| first.time > now) {
                return Ok(TurnChange { new: first.map(Turn::timed), ..unchanged });
            }
        }
        let evicts = flow.is_some_and(|flow| {
            cache.resident.len() > queue.get_max_resident_flows()
                && flow.count_dequeued() <= removal_count
        });
        let current = match flow {
            Some(flow) if evicts || old_ready.is_none() => flow.turn,
            _ => old,
        };
        let current = current.filter(|turn| turn.list() == ListKind::Ready);
        let new = current.unwrap_or_else(|| Turn::ready(queue.allocate_serial(), now));
        Ok(TurnChange { new: Some(new), evicts, ..unchanged })
    }

    /// Returns a member that `list` has after the commit. In the timed list it is the first.
    fn find_member(
        &mut self,
        flow: Option<&Flow>,
        stored_turn: Option<Turn>,
        list: ListKind,
    ) -> Result<Option<SortKey>, CommitError> {
        let timed_start =
            self.changes.partition_point(|it| ListKind::of(it.schedule_key) == ListKind::Ready);
        let changes = <[_; 2]>::from(self.changes.split_at(timed_start))[list as usize];
        let is_unchanged = |key: SortKey| {
            changes.binary_search_by_key(&key, |change| change.schedule_key.sort_key).is_err()
        };
        let inserted = changes.iter().find(|change| change.id.is_some());
        let (known, upper_bound) = match flow {
            Some(Flow { waiting, dequeued, .. }) => {
                let window = &waiting[list as usize];
                let dequeued = dequeued[list as usize].find_first(is_unchanged);
                ([window.entries.find_first(is_unchanged), dequeued], window.upper_bound)
            }
            None => ([None; 2], Flow::get_initial_bounds(stored_turn)[list as usize]),
        };
        let timed_turn =
            stored_turn.filter(|turn| (turn.list(), list) == (ListKind::Timed, ListKind::Timed));
        let stored_first = timed_turn.map(|turn| turn.sort_key).filter(|&key| is_unchanged(key));
        let candidates = [inserted.map(|change| change.schedule_key.sort_key), stored_first];
        let first = candidates.into_iter().chain(known).flatten().min();
        let is_conclusive =
            |bound| first.is_some_and(|first| list == ListKind::Ready || first <= bound);
        let Some(start) = upper_bound.filter(|&bound| !is_conclusive(bound)) else {
            return Ok(first);
        };
        self.txn.try_prepare_indexes(IndexKind::Sorted(FLOW_INDEXES))?;
        let mut members = FlowRows::new(self.queue).scan_members(self.txn, self.id, list, start);
        let first = members.next().transpose()?.filter(|(key, _)| ListKind::of(*key) == list);
        Ok(first.map(|(key, _)| key.sort_key))
    }
}

impl FlowCache {
    fn apply_changes(&mut self, queue: &Queue, changes: &mut [ScheduleChange], turns: TurnChange) {
        let (TurnChange { flow: id, old, new, evicts }, now) = (turns, self.now);
        let max_len = self.get_max_cached_members(queue);
        let has_capacity = self.resident.len() < queue.get_max_resident_flows();
        let round_robin = &mut self.round_robins[id.priority_index()];
        // A refill may already have read the new turn.
        for turn in [old, new].into_iter().flatten().filter(|_| old != new) {
            round_robin.stored[turn.list() as usize].entries.remove(turn.sort_key);
        }
        let is_ready = |turn: &Turn| turn.list() == ListKind::Ready;
        let flow = match (self.resident.entry(id), new) {
            (Entry::Occupied(flow), _) => Some(flow.into_mut()),
            // All its ready members are in `changes`, so none will have to be read back.
            (Entry::Vacant(vacant), Some(new))
                if has_capacity && old != Some(new) && is_ready(&new) =>
            {
                let flow = vacant.insert(Flow::new(new, Flow::get_initial_bounds(old)));
                round_robin.set_turn(id, flow, Some(new));
                Some(flow)
            }
            (Entry::Vacant(_), _) if old == new => return,
            (Entry::Vacant(_), _) => None,
        };
        if let Some(flow) = flow {
            let mut has_inserted = false;
            for ScheduleChange { schedule_key: key, id: message_id, .. } in changes {
                let list = ListKind::of(*key) as usize;
                let (waiting, dequeued) = (&mut flow.waiting[list], &mut flow.dequeued[list]);
                if let Some(message_id) = message_id.take() {
                    if !dequeued.contains(key.sort_key) {
                        waiting.insert(key.sort_key, (key.kind, message_id), max_len);
                        has_inserted = true;
                    }
                } else if dequeued.remove(key.sort_key).is_none() {
                    waiting.entries.remove(key.sort_key);
                }
            }
            if let Some(new) = new
                && (is_ready(&new) && !evicts || flow.count_dequeued() > 0)
            {
                flow.stored_turn = new;
                if has_inserted {
                    round_robin.wake_flow(queue, id, flow, now);
                }
                return;
            }
            round_robin.set_turn(id, flow, None);
            self.resident.remove(&id);
        }
        if let Some(new) = new {
            let max_len = MAX_REFILL_COUNT.min(queue.cache_quota());
            round_robin.is_empty = false;
            round_robin.stored[new.list() as usize].insert(new.sort_key, (id, new.due_at), max_len);
        }
    }
}
