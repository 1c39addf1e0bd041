//! The in-memory state of a queue's flows.
//!
//! A flow is *resident* while it is being served. Its first members are then cached, and its turn
//! advances only in memory, so serving it writes no turn row. Every other flow is represented only
//! by its stored turn. Beyond a limit, the commit that settles a flow's message stores the flow's
//! turn and evicts it, so memory use does not depend on the number of flows.
//!
//! A refill holds the cache's lock. Its view can be one commit ahead of the cache but never behind
//! it, and applying that commit afterwards is idempotent. So the cache is exact whenever the commit
//! lock is acquired.

use std::collections::HashMap;
use std::hash::{BuildHasherDefault, Hasher};

use super::rows::FlowRows;
use super::window::Window;
use super::{FlowId, KeyHash, ListKind, Turn};
use crate::error::Result;
use crate::message::{MessageId, Priority, Timestamp};
use crate::queue::Queue;
use crate::queue::schedule::{ScheduleKey, ScheduleKind, SortKey};
use crate::queue::schedule_cache::MAX_REFILL_COUNT;
use crate::queue::sorted_deque::SortedDeque;
use crate::store::Txn;

/// Not counting flows with a message in progress.
pub(in crate::queue) const MAX_RESIDENT_FLOWS: usize = 4096;
/// A queue has one resident flow for this many entries of its cache quota.
const QUOTA_PER_RESIDENT_FLOW: usize = 8;

type FlowMap<K, V> = HashMap<K, V, BuildHasherDefault<FibonacciHasher>>;

pub(in crate::queue) struct FlowCache {
    /// Indexed by priority.
    pub(super) round_robins: [RoundRobin; Priority::ALL.len()],
    pub(super) resident: FlowMap<FlowId, Box<Flow>>,
    /// For each fairness key with any, the number of dequeued messages of all priorities.
    pub(super) dequeued_by_key: FlowMap<KeyHash, usize>,
    /// The sum of `dequeued_by_key`.
    pub(in crate::queue) dequeued_count: usize,
    /// The deferred messages among those, which are not members.
    pub(super) dequeued_deferred: SortedDeque<()>,
    pub(super) max_dequeued_per_key: usize,
    pub(super) position: SelectionState,
    /// The last key that was dequeued, and `position` before that.
    pub(super) last_dequeue: Option<(ScheduleKey, SelectionState)>,
    /// The serial of the turn that the last dequeue outside the default flow has ended.
    pub(super) last_turn_serial: u64,
    /// The time of the last dequeue or commit.
    pub(super) now: Timestamp,
    /// `false` until it is known whether the store has flows of this queue.
    pub(super) is_probed: bool,
}

/// What a dequeue changes besides its own flow.
#[derive(Clone, Copy)]
pub(super) struct SelectionState {
    /// For each priority, the number of its dequeues since the last one of a lower priority.
    pub(super) streaks: [u8; Priority::ALL.len()],
    pub(super) default_flow_turn: Turn,
}

/// The turns of one priority. Both arrays are indexed by `ListKind`.
pub(super) struct RoundRobin {
    /// The flows that are not resident, with the `due_at` of their turns.
    pub(super) stored: [Window<(FlowId, Timestamp)>; 2],
    pub(super) resident: [SortedDeque<(FlowId, Timestamp)>; 2],
    /// Set by a selection that finds no turn, due or not, so that the next ones skip this priority.
    pub(super) is_empty: bool,
}

pub(super) struct Flow {
    pub(super) stored_turn: Turn,
    /// `None` while all its members are dequeued, or its key is at the concurrency limit.
    pub(super) turn: Option<Turn>,
    /// Both are indexed by `ListKind`. A member leaves `dequeued` when a commit removes it.
    pub(super) waiting: [Window<(ScheduleKind, MessageId)>; 2],
    pub(super) dequeued: [SortedDeque<()>; 2],
}

/// A window that must be read from the store before a message can be chosen.
#[derive(Clone, Copy)]
pub(super) enum Refill {
    Turns { priority_index: usize, list: ListKind },
    Members { flow: FlowId, list: ListKind },
}

impl Default for FlowCache {
    fn default() -> Self {
        let make_round_robin = |_| RoundRobin {
            stored: ListKind::ALL.map(|_| Window::new(Some(SortKey::FIRST))),
            resident: Default::default(),
            is_empty: false,
        };
        let default_flow_turn = Turn::ready(0, Timestamp::MIN);
        Self {
            round_robins: Priority::ALL.map(make_round_robin),
            resident: FlowMap::default(),
            dequeued_by_key: FlowMap::default(),
            dequeued_count: 0,
            dequeued_deferred: SortedDeque::default(),
            max_dequeued_per_key: usize::MAX,
            position: SelectionState { streaks: Default::default(), default_flow_turn },
            last_dequeue: None,
            last_turn_serial: 0,
            now: Timestamp::MIN,
            is_probed: false,
        }
    }
}

impl Queue {
    pub(super) fn get_max_resident_flows(&self) -> usize {
        (self.cache_quota() / QUOTA_PER_RESIDENT_FLOW).clamp(1, MAX_RESIDENT_FLOWS)
    }
}

impl FlowCache {
    /// Returns one resident flow's share of the queue's cache quota.
    #[inline]
    pub(super) fn get_max_cached_members(&self, queue: &Queue) -> usize {
        (queue.cache_quota() / self.resident.len().max(1)).max(2)
    }

    pub(super) fn refill(&mut self, queue: &Queue, view: &Txn, refill: Refill) -> Result<()> {
        let rows = FlowRows::new(queue);
        match refill {
            Refill::Turns { priority_index, list } => {
                let window = &mut self.round_robins[priority_index].stored[list as usize];
                let Some(start) = window.get_refill_start() else { return Ok(()) };
                let turns = rows
                    .scan_turns(view, priority_index, list, start)
                    .filter(|row| !matches!(row, Ok((id, _)) if self.resident.contains_key(id)))
                    .map(|row| row.map(|(id, turn)| (turn.sort_key, (id, turn.due_at))));
                window.refill(turns, MAX_REFILL_COUNT.min(queue.cache_quota()))
            }
            Refill::Members { flow: id, list } => {
                let count = MAX_REFILL_COUNT.min(self.get_max_cached_members(queue));
                let Some(flow) = self.resident.get_mut(&id) else { return Ok(()) };
                let (window, dequeued) =
                    (&mut flow.waiting[list as usize], &flow.dequeued[list as usize]);
                let Some(start) = window.get_refill_start() else { return Ok(()) };
                let mut first_timed = None;
                let members = rows
                    .scan_members(view, id, list, start)
                    .take_while(|row| match row {
                        Ok((key, _)) if ListKind::of(*key) != list => {
                            first_timed = Some(key.sort_key);
                            false
                        }
                        _ => true,
                    })
                    .map(|row| row.map(|(key, id)| (key.sort_key, (key.kind, id))))
                    .filter(|row| !matches!(row, Ok((key, _)) if dequeued.contains(*key)));
                window.refill(members, count)?;
                // The scan has reached the timed list, which saves a second one for a small flow.
                if let [Window { upper_bound: None, .. }, timed] = &mut flow.waiting
                    && timed.upper_bound == Some(SortKey::FIRST)
                    && list == ListKind::Ready
                {
                    timed.upper_bound = first_timed;
                }
                Ok(())
            }
        }
    }

    /// Gives the flow `id` a turn for its first waiting member, if it is resident.
    pub(super) fn wake_flow(&mut self, queue: &Queue, id: FlowId) {
        if let Some(flow) = self.resident.get_mut(&id) {
            self.round_robins[id.priority_index()].wake_flow(queue, id, flow, self.now);
        }
    }

    /// Returns a lower bound on the due time of the members that can be dequeued.
    pub(in crate::queue) fn get_next_due_time(&self) -> Option<Timestamp> {
        let round_robins = self.round_robins.iter().filter(|round_robin| !round_robin.is_empty);
        round_robins.filter_map(RoundRobin::get_next_due_time).min()
    }

    pub(in crate::queue) fn is_dequeued(&self, id: FlowId, key: ScheduleKey) -> bool {
        if key.kind == ScheduleKind::Deferred {
            return self.dequeued_deferred.contains(key.sort_key);
        }
        let flow = self.resident.get(&id);
        flow.is_some_and(|flow| flow.dequeued[ListKind::of(key) as usize].contains(key.sort_key))
    }
}

impl RoundRobin {
    pub(super) fn get_next_due_time(&self) -> Option<Timestamp> {
        let stored = self.stored.iter().filter_map(Window::get_lower_bound);
        let fronts = stored.chain(self.resident.iter().filter_map(SortedDeque::first));
        fronts.map(|sort_key| sort_key.time).min()
    }

    /// Moves the resident flow `id` to `turn`.
    #[inline]
    pub(super) fn set_turn(&mut self, id: FlowId, flow: &mut Flow, turn: Option<Turn>) {
        if let Some(old) = std::mem::replace(&mut flow.turn, turn) {
            self.resident[old.list() as usize].remove(old.sort_key);
        }
        if let Some(new) = turn {
            self.is_empty = false;
            self.resident[new.list() as usize].insert(new.sort_key, (id, new.due_at));
        }
    }

    /// As [`requeue_flow`](Self::requeue_flow), but a flow keeps a due turn unless a ready member
    /// would then depend on the clock.
    #[inline]
    pub(super) fn wake_flow(&mut self, queue: &Queue, id: FlowId, flow: &mut Flow, now: Timestamp) {
        let is_kept = |turn: Turn| {
            turn.list() == ListKind::Ready
                || turn.is_due(now)
                    && flow.waiting[ListKind::Ready as usize].get_lower_bound().is_none()
        };
        if !flow.turn.is_some_and(is_kept) {
            self.requeue_flow(queue, id, flow, now);
        }
    }

    /// Moves a flow to the back if a member may be due, and otherwise to the time of its first.
    #[inline]
    pub(super) fn requeue_flow(
        &mut self,
        queue: &Queue,
        id: FlowId,
        flow: &mut Flow,
        now: Timestamp,
    ) {
        let [ready, timed] = flow.waiting.each_ref().map(Window::get_lower_bound);
        let turn = if ready.is_some() || timed.is_some_and(|first| first.time <= now) {
            Some(Turn::ready(queue.allocate_serial(), now))
        } else {
            timed.map(Turn::timed)
        };
        self.set_turn(id, flow, turn);
    }
}

impl Flow {
    /// `upper_bounds` are those of its two empty windows.
    pub(super) fn new(stored_turn: Turn, upper_bounds: [Option<SortKey>; 2]) -> Box<Self> {
        let waiting = upper_bounds.map(Window::new);
        Box::new(Self { stored_turn, turn: None, waiting, dequeued: Default::default() })
    }

    /// Returns the upper bounds of the windows of a flow of which only `stored_turn` is known.
    pub(super) fn get_initial_bounds(stored_turn: Option<Turn>) -> [Option<SortKey>; 2] {
        match stored_turn {
            Some(turn) if turn.list() == ListKind::Ready => [Some(SortKey::FIRST); 2],
            turn => [None, turn.map(|turn| turn.sort_key)],
        }
    }

    pub(super) fn count_dequeued(&self) -> usize {
        self.dequeued.iter().map(SortedDeque::len).sum()
    }
}

/// Spreads a `u64` that is already a hash, except for its top bits.
#[derive(Default)]
pub(super) struct FibonacciHasher(u64);

impl Hasher for FibonacciHasher {
    fn write(&mut self, bytes: &[u8]) {
        for &byte in bytes {
            self.write_u64(byte.into());
        }
    }

    #[inline]
    fn write_u64(&mut self, value: u64) {
        self.0 = (self.0 ^ value).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    }

    #[inline]
    fn finish(&self) -> u64 {
        self.0
    }
}
