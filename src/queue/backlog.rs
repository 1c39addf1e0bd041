//! Dividing a queue's pending messages into those that are due and those that are not.
//!
//! A scheduled message keeps its status after its time has passed, until it is dequeued. The stored
//! counts include those *overdue* messages as scheduled, so they are counted here, by a bounded scan.

use super::schedule::{ScheduleKind, ScheduleList, SortKey, scan_schedule};
use super::{Counts, Queue};
use crate::error::Result;
use crate::message::Timestamp;
use crate::store::{Store, Txn};

/// The pending messages of one queue or of several, by whether they could be processed now.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Backlog {
    /// Messages whose time has come: those that are ready, in progress, retrying or retiring.
    pub due: u64,
    /// Messages whose `deliver_at` is in the future, timers included.
    pub scheduled: u64,
    /// Messages that wait to be received by id.
    pub deferred: u64,
    /// `true` if so many scheduled messages have become due that not all were counted. `due` is then
    /// a lower bound, and `scheduled` an upper bound.
    pub is_approximate: bool,
}

impl std::iter::Sum for Backlog {
    fn sum<I: Iterator<Item = Self>>(backlogs: I) -> Self {
        backlogs.fold(Self::default(), |total, backlog| Self {
            due: total.due + backlog.due,
            scheduled: total.scheduled + backlog.scheduled,
            deferred: total.deferred + backlog.deferred,
            is_approximate: total.is_approximate || backlog.is_approximate,
        })
    }
}

/// Counts the backlogs of several queues, and bounds the work for all of them.
pub(crate) struct BacklogCounter<'a> {
    store: &'a Store,
    view: Txn,
    now: Timestamp,
    /// How many more queues may be read from the store, and about how many more keys.
    queue_budget: u64,
    key_budget: u64,
    /// No scheduled message of the exactly counted queues becomes due before this time.
    pub(crate) next_due_time: Option<Timestamp>,
}

impl<'a> BacklogCounter<'a> {
    const QUEUE_BUDGET: u64 = 128;
    const KEY_BUDGET: u64 = 40_000;
    /// The keys that each queue may read, however few are left.
    const MIN_KEY_COUNT: u64 = 16;

    pub(crate) fn new(store: &'a Store, now: Timestamp) -> Self {
        Self {
            store,
            view: store.read_latest(),
            now,
            queue_budget: Self::QUEUE_BUDGET,
            key_budget: Self::KEY_BUDGET,
            next_due_time: None,
        }
    }

    /// Raises the budget by enough to count one more queue that has few overdue messages.
    pub(crate) fn add_queue_allowance(&mut self) {
        self.queue_budget += 1;
    }

    pub(crate) fn count_backlog(&mut self, queue: &Queue, counts: Counts) -> Result<Backlog> {
        let (overdue_count, is_exact) = match counts.scheduled {
            0 => (0, true),
            scheduled_count => self.count_overdue(queue, scheduled_count)?,
        };
        let scheduled = counts.scheduled.saturating_sub(overdue_count);
        Ok(Backlog {
            due: counts.pending.saturating_sub(scheduled + counts.deferred),
            scheduled,
            deferred: counts.deferred,
            is_approximate: !is_exact,
        })
    }

    /// Returns a lower bound on the number of overdue messages, and whether it is exact.
    fn count_overdue(&mut self, queue: &Queue, scheduled_count: u64) -> Result<(u64, bool)> {
        if self.has_only_future_keys(queue) {
            return Ok((0, true));
        }
        if self.queue_budget == 0 {
            return Ok((0, false));
        }
        self.queue_budget -= 1;
        // These results are kept, so later counts spend their budget on other queues.
        queue.probe_flows(self.store)?;
        if let Some(guard) = queue.try_lock_dequeue(self.store) {
            guard.cache_first_key(ScheduleKind::Scheduled)?;
        }
        if self.has_only_future_keys(queue) {
            return Ok((0, true));
        }
        // A queue gets a part of what is left, so that a large one leaves some for those after it.
        let max_count = (self.key_budget / 4).max(Self::MIN_KEY_COUNT);
        let overdue_count = self.count_keys(queue, Timestamp::MIN, self.now, max_count)?;
        if overdue_count < max_count {
            return Ok((overdue_count, true));
        }
        let future_count = self.count_keys(queue, self.now.next(), Timestamp::MAX, max_count)?;
        let is_exact = future_count < max_count;
        Ok((
            if is_exact { scheduled_count.saturating_sub(future_count) } else { max_count },
            is_exact,
        ))
    }

    /// Returns `true` if the schedule cache shows that no message is overdue.
    fn has_only_future_keys(&mut self, queue: &Queue) -> bool {
        let first_time = queue.lock_schedule_cache().get_first_time(ScheduleKind::Scheduled);
        let is_future = first_time.is_none_or(|time| time > self.now);
        if is_future {
            self.next_due_time = self.next_due_time.into_iter().chain(first_time).min();
        }
        is_future && !queue.may_have_flows()
    }

    /// Counts up to `max_count` of the `Scheduled` keys from `start` through `end`.
    fn count_keys(
        &mut self,
        queue: &Queue,
        start: Timestamp,
        end: Timestamp,
        max_count: u64,
    ) -> Result<u64> {
        let (kind, start) = (ScheduleKind::Scheduled, SortKey { time: start, ..SortKey::FIRST });
        let cached = queue.scan_keys(&self.view, kind, start).map(|row| Ok(row?.0.sort_key));
        let mut lists: Vec<Box<dyn Iterator<Item = Result<SortKey>>>> = vec![Box::new(cached)];
        if queue.probe_flows(self.store)? {
            let list = ScheduleList::in_flows(kind);
            let rows = scan_schedule(&self.view, queue.kind, &queue.name, list, start);
            lists.push(Box::new(rows.map(|row| Ok(row?.0))));
        }
        let mut count = 0;
        for list in lists {
            for key in list.take((max_count - count) as usize) {
                let time = key?.time;
                if time > self.now {
                    self.next_due_time = self.next_due_time.into_iter().chain([time]).min();
                }
                if time > end {
                    break;
                }
                count += 1;
            }
        }
        self.key_budget = self.key_budget.saturating_sub(count);
        Ok(count)
    }
}
