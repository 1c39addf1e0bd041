//! The state of queues, and listing a few of many.

use std::cmp::Reverse;

use onceward::{Backlog, Circuit, Engine, QueueStats, QueueSummary, is_internal_name};
use serde::{Deserialize, Serialize};

use super::json_types::{JsonQueueKind, JsonTimestamp};
use super::wait::Wait;
use super::{Operation, Session};
use crate::error::Result;

#[derive(Serialize, Deserialize)]
pub struct QueueStatus {
    pub kind: JsonQueueKind,
    pub name: String,
    pub pending: u64,
    /// `None` from a service of release 0.1.0.
    #[serde(flatten)]
    pub backlog: Option<BacklogCounts>,
    pub active: usize,
    pub dead: u64,
    pub oldest: Option<JsonTimestamp>,
    pub paused: bool,
    pub attached: bool,
    pub breaker: Option<String>,
    /// Whether it runs messages one at a time, to find one that crashes the process.
    #[serde(default)]
    pub isolating: bool,
    /// Callbacks that are still running after their timeout.
    #[serde(default)]
    pub stuck_calls: usize,
    pub wait_cause: Option<Wait>,
}

/// A [`Backlog`].
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct BacklogCounts {
    pub due: u64,
    pub scheduled: u64,
    pub deferred: u64,
    pub approximate: bool,
}

impl From<Backlog> for BacklogCounts {
    fn from(Backlog { due, scheduled, deferred, is_approximate, .. }: Backlog) -> Self {
        Self { due, scheduled, deferred, approximate: is_approximate }
    }
}

#[cfg(feature = "client")]
impl BacklogCounts {
    /// Returns the due count and the scheduled count, each marked if it is only a bound.
    pub fn format_counts(&self) -> [String; 2] {
        [("≥", self.due), ("≤", self.scheduled)].map(|(sign, count)| {
            format!(
                "{}{}",
                if self.approximate { sign } else { "" },
                crate::text::format_count(count)
            )
        })
    }
}

impl From<QueueStats> for QueueStatus {
    fn from(queue: QueueStats) -> Self {
        let breaker = queue.circuit.map(|circuit| match circuit {
            Circuit::Closed => "closed",
            Circuit::Open => "open",
            Circuit::Probing => "probing",
        });
        Self {
            kind: queue.kind.into(),
            name: queue.name,
            pending: queue.pending,
            backlog: Some(queue.backlog.into()),
            active: queue.active,
            dead: queue.dead,
            oldest: queue.oldest.map(JsonTimestamp),
            paused: queue.is_paused,
            attached: queue.is_attached,
            isolating: queue.is_isolating,
            stuck_calls: queue.stuck_calls,
            breaker: breaker.map(str::to_owned),
            wait_cause: queue.wait_cause.map(Wait::from),
        }
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum QueueOrder {
    /// Blocked queues with due messages first, and then by due messages and dead letters.
    #[default]
    Attention,
    Name,
    Due,
    Scheduled,
    Dead,
}

/// Returns `limit` queues from `offset` on. Only those are read from the store.
#[derive(Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ListQueues {
    pub name_part: String,
    pub with_internal: bool,
    pub order: QueueOrder,
    pub offset: usize,
    pub limit: usize,
}

#[derive(Serialize, Deserialize)]
pub struct QueuePage {
    pub queues: Vec<QueueStatus>,
    pub match_count: usize,
}

impl ListQueues {
    pub(super) fn select_from(
        &self,
        engine: &Engine,
        mut queues: Vec<QueueSummary>,
    ) -> Result<QueuePage> {
        queues.retain(|it| {
            it.name.contains(&self.name_part) && (self.with_internal || !is_internal_name(&it.name))
        });
        // The sort is stable, so ties stay in order of name.
        queues.sort_by_key(|&QueueSummary { backlog, dead, is_blocked, .. }| {
            Reverse(match self.order {
                QueueOrder::Attention => (is_blocked && backlog.due > 0, backlog.due, dead),
                QueueOrder::Name => (false, 0, 0),
                QueueOrder::Due => (false, backlog.due, 0),
                QueueOrder::Scheduled => (false, backlog.scheduled, 0),
                QueueOrder::Dead => (false, dead, 0),
            })
        });
        let page = queues.iter().skip(self.offset).take(self.limit);
        let stats = engine.select_queues(page.map(|queue| (queue.kind, &*queue.name)))?;
        Ok(QueuePage {
            queues: stats.into_iter().map(Into::into).collect(),
            match_count: queues.len(),
        })
    }
}

impl Operation for ListQueues {
    type Reply = QueuePage;

    fn run(self, engine: &Engine, _: &mut Session) -> Result<QueuePage> {
        self.select_from(engine, engine.queue_summaries()?)
    }
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct GetQueue {
    pub kind: JsonQueueKind,
    pub name: String,
}

impl Operation for GetQueue {
    type Reply = Option<QueueStatus>;

    fn run(self, engine: &Engine, _: &mut Session) -> Result<Self::Reply> {
        Ok(engine.select_queues([(self.kind.into(), &*self.name)])?.pop().map(Into::into))
    }
}
