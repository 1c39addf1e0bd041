//! Chooses the next message: first a priority, then the flow whose turn is first, then that flow's
//! earliest due member.

use std::collections::hash_map::Entry;

use super::cache::{Flow, FlowCache, Refill};
use super::{FlowId, ListKind, Turn};
use crate::message::{MessageId, Priority, Timestamp};
use crate::queue::Queue;
use crate::queue::schedule::{ScheduleKey, ScheduleKind, SortKey};

/// After this many dequeues of one priority, the lower priorities get one.
const MAX_STREAK: u8 = 8;

impl FlowCache {
    /// Returns the key to dequeue next. `default_key` is the first due key of the default flow.
    pub(super) fn select_key(
        &mut self,
        queue: &Queue,
        default_key: Option<ScheduleKey>,
        now: Timestamp,
    ) -> Result<Option<ScheduleKey>, Refill> {
        self.now = now;
        let mut selected = None;
        for priority_index in (0..Priority::ALL.len()).rev() {
            let default_key = default_key.filter(|_| priority_index == Priority::Normal as usize);
            let key = match self.round_robins[priority_index].is_empty {
                true => default_key,
                false => self.select_at_priority(queue, priority_index, default_key)?,
            };
            if key.is_some() {
                selected = key;
                if self.position.streaks[priority_index] < MAX_STREAK {
                    break;
                }
            }
        }
        Ok(selected)
    }

    #[inline]
    fn select_at_priority(
        &mut self,
        queue: &Queue,
        priority_index: usize,
        default_key: Option<ScheduleKey>,
    ) -> Result<Option<ScheduleKey>, Refill> {
        let now = self.now;
        while let Some((id, turn, residency)) = self.find_first_turn(priority_index)? {
            if default_key.is_some() && self.position.default_flow_turn.precedes(turn, now) {
                return Ok(default_key);
            }
            let is_at_limit = self.is_at_limit(id);
            let round_robin = &mut self.round_robins[priority_index];
            if residency == Residency::Stored {
                round_robin.stored[turn.list() as usize].entries.remove(turn.sort_key);
            }
            let flow = self.resident.entry(id).or_insert_with(|| {
                let mut flow = Flow::new(turn, Flow::get_initial_bounds(Some(turn)));
                round_robin.set_turn(id, &mut flow, Some(turn));
                flow
            });
            if is_at_limit {
                round_robin.set_turn(id, flow, None);
            } else if let Some(key) = flow.find_first_due(id, now)? {
                return Ok(Some(key));
            } else {
                round_robin.requeue_flow(queue, id, flow, now);
            }
        }
        let round_robin = &mut self.round_robins[priority_index];
        round_robin.is_empty = round_robin.get_next_due_time().is_none();
        Ok(default_key)
    }

    #[inline]
    fn find_first_turn(
        &self,
        priority_index: usize,
    ) -> Result<Option<(FlowId, Turn, Residency)>, Refill> {
        let round_robin = &self.round_robins[priority_index];
        let mut first: Option<(FlowId, Turn, Residency)> = None;
        for list in ListKind::ALL {
            let stored = &round_robin.stored[list as usize];
            if stored.get_refill_start().is_some() {
                return Err(Refill::Turns { priority_index, list });
            }
            let resident = &round_robin.resident[list as usize];
            for (turns, residency) in
                [(&stored.entries, Residency::Stored), (resident, Residency::Resident)]
            {
                if let Some((sort_key, &(id, due_at))) = turns.first_entry()
                    && let turn = (Turn { sort_key, due_at })
                    && turn.is_due(self.now)
                    && first.is_none_or(|(_, other, _)| turn.precedes(other, self.now))
                {
                    first = Some((id, turn, residency));
                }
            }
        }
        Ok(first)
    }

    /// Ends the turn of the flow of `key`, which [`select_key`](Self::select_key) has just returned.
    /// Unless that is the default flow, dequeues the key and returns its id.
    pub(super) fn take_turn(&mut self, queue: &Queue, key: ScheduleKey) -> Option<MessageId> {
        self.last_dequeue = Some((key, self.position));
        let priority_index = key.flow.map_or(Priority::Normal as usize, FlowId::priority_index);
        let streaks = &mut self.position.streaks;
        streaks[priority_index] = MAX_STREAK.min(streaks[priority_index] + 1);
        streaks[priority_index + 1..].fill(0);
        let Some(id) = key.flow else {
            self.position.default_flow_turn = Turn::ready(queue.allocate_serial(), self.now);
            return None;
        };
        let (flow, list) = (self.resident.get_mut(&id)?, ListKind::of(key) as usize);
        self.last_turn_serial = flow.turn?.sort_key.serial;
        let (_, message_id) = flow.waiting[list].entries.remove(key.sort_key)?;
        flow.dequeued[list].insert(key.sort_key, ());
        self.round_robins[priority_index].requeue_flow(queue, id, flow, self.now);
        self.count_dequeue(id, key);
        Some(message_id)
    }

    /// Reverts [`take_turn`](Self::take_turn). If the member is still stored, its flow gets a turn
    /// that is as old as the message, or as the turn that the last dequeue ended if that is older.
    pub(in crate::queue) fn undo_turn(
        &mut self,
        queue: &Queue,
        key: ScheduleKey,
        message_id: &MessageId,
    ) {
        let mut serial = key.sort_key.serial;
        if let Some((_, position)) = self.last_dequeue.take_if(|(last, _)| *last == key) {
            self.position = position;
            // A message that has replaced another is newer than its flow's turn.
            serial = serial.min(self.last_turn_serial);
        }
        let Some(id) = key.flow else { return };
        let (max_len, list) = (self.get_max_cached_members(queue), ListKind::of(key) as usize);
        if key.kind != ScheduleKind::Deferred
            && let Some(flow) = self.resident.get_mut(&id)
            && flow.dequeued[list].remove(key.sort_key).is_some()
        {
            flow.waiting[list].insert(key.sort_key, (key.kind, message_id.clone()), max_len);
            let turn = Turn::ready(serial, Timestamp::MIN);
            self.round_robins[id.priority_index()].set_turn(id, flow, Some(turn));
        }
        self.release_key(queue, id, key);
    }

    #[inline]
    pub(in crate::queue) fn is_at_limit(&self, id: FlowId) -> bool {
        self.max_dequeued_per_key < usize::MAX
            && id.key_hash() != 0
            && self.dequeued_by_key.get(&id.key_hash()) >= Some(&self.max_dequeued_per_key)
    }

    /// Counts a message of the flow `id` as in progress, until [`release_key`](Self::release_key).
    #[inline]
    pub(in crate::queue) fn count_dequeue(&mut self, id: FlowId, key: ScheduleKey) {
        if key.kind == ScheduleKind::Deferred {
            self.dequeued_deferred.insert(key.sort_key, ());
        }
        *self.dequeued_by_key.entry(id.key_hash()).or_default() += 1;
        self.dequeued_count += 1;
    }

    pub(in crate::queue) fn release_key(&mut self, queue: &Queue, id: FlowId, key: ScheduleKey) {
        if key.kind == ScheduleKind::Deferred {
            self.dequeued_deferred.remove(key.sort_key);
        }
        let Entry::Occupied(mut count) = self.dequeued_by_key.entry(id.key_hash()) else { return };
        let old_count = *count.get();
        self.dequeued_count -= 1;
        if old_count == 1 {
            count.remove();
        } else {
            count.insert(old_count - 1);
        }
        if old_count >= self.max_dequeued_per_key {
            for id in Priority::ALL.into_iter().filter_map(|it| FlowId::new(it, id.key_hash())) {
                self.wake_flow(queue, id);
            }
        }
    }

    pub(super) fn set_max_dequeued_per_key(&mut self, queue: &Queue, limit: usize) {
        self.max_dequeued_per_key = limit;
        for id in Vec::from_iter(self.resident.keys().copied()) {
            self.wake_flow(queue, id);
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Residency {
    Stored,
    Resident,
}

impl Flow {
    #[inline]
    fn find_first_due(&self, id: FlowId, now: Timestamp) -> Result<Option<ScheduleKey>, Refill> {
        let mut first: Option<ScheduleKey> = None;
        for (list, window) in ListKind::ALL.into_iter().zip(&self.waiting) {
            let is_first = |&sort_key: &SortKey| {
                list.is_due(sort_key, now) && first.is_none_or(|key| sort_key < key.sort_key)
            };
            if window.get_lower_bound().as_ref().is_some_and(is_first) {
                let (sort_key, &(kind, _)) =
                    window.entries.first_entry().ok_or(Refill::Members { flow: id, list })?;
                first = Some(ScheduleKey { kind, sort_key, flow: Some(id) });
            }
        }
        Ok(first)
    }
}
