//! The engine's statistics.

use std::time::{Duration, Instant};

use onceward::{
    Backlog, Engine, QueueSummary, ReplicationMode, ReplicationStatus, Stats, is_internal_name,
};
use rustix::fs::{fstatvfs, statvfs};
use serde::{Deserialize, Serialize};

use super::json_types::JsonTimestamp;
use super::queues::{BacklogCounts, ListQueues, QueueStatus};
use super::{Operation, Session};
use crate::error::Result;

/// Returns the status with every queue.
#[derive(Serialize, Deserialize)]
pub struct GetStatus;

/// Returns the status with only the `queue_count` queues that most need attention.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct GetOverview {
    pub queue_count: usize,
}

#[derive(Serialize, Deserialize)]
pub struct Status {
    pub now: JsonTimestamp,
    /// Why the engine has stopped, if it has.
    pub failure: Option<String>,
    pub pending: u64,
    /// The total of the queues that are not internal. `None` from a service of release 0.1.0.
    #[serde(flatten)]
    pub backlog: Option<BacklogCounts>,
    /// `None` if there is no internal queue.
    pub internal: Option<InternalTotals>,
    pub dead: u64,
    pub remembered_ids: u64,
    pub floor: Option<JsonTimestamp>,
    pub commits: u64,
    pub journal_bytes: u64,
    pub index_bytes: u64,
    pub free_bytes: Option<u64>,
    /// `None` if the engine does not replicate.
    pub replication: Option<ReplicationState>,
    pub queues: Vec<QueueStatus>,
    /// The activity since this client's previous request.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub activity: Option<Activity>,
}

/// A [`ReplicationStatus`].
#[derive(Serialize, Deserialize)]
pub struct ReplicationState {
    pub epoch: u64,
    pub synchronous: bool,
    pub lag_seconds: f64,
    pub lag_bytes: u64,
    pub has_lease: bool,
    /// Why the last write, snapshot or cleanup failed, unless one has succeeded since.
    pub error: Option<String>,
}

impl From<ReplicationStatus> for ReplicationState {
    fn from(status: ReplicationStatus) -> Self {
        Self {
            epoch: status.epoch,
            synchronous: status.mode == ReplicationMode::Synchronous,
            lag_seconds: status.lag.as_secs_f64(),
            lag_bytes: status.lag_bytes,
            has_lease: status.has_lease,
            error: status.last_error.or(status.maintenance_error).map(|error| error.to_string()),
        }
    }
}

#[cfg(feature = "client")]
impl ReplicationState {
    /// Such as `0.12s, 4.00 KiB`.
    pub fn describe_lag(&self) -> String {
        format!("{:.2}s, {}", self.lag_seconds, crate::text::format_bytes(self.lag_bytes))
    }
}

/// The totals of the internal queues.
#[derive(Serialize, Deserialize)]
pub struct InternalTotals {
    pub queue_count: usize,
    #[serde(flatten)]
    pub backlog: BacklogCounts,
    pub dead: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Activity {
    pub seconds: f64,
    pub commits: u64,
    pub syncs: u64,
    pub sync_seconds: f64,
    pub checkpoints: u64,
    pub median_latency_seconds: Option<f64>,
    pub p99_latency_seconds: Option<f64>,
}

impl Activity {
    pub fn compute_rate(&self, total: f64) -> f64 {
        total / self.seconds.max(f64::EPSILON)
    }
}

pub(super) struct Sample {
    taken_at: Instant,
    stats: Stats,
}

impl Operation for GetStatus {
    type Reply = Status;

    fn run(self, engine: &Engine, session: &mut Session) -> Result<Status> {
        // Read before the totals, whose count is then exact for more queues.
        let queues = engine.queues();
        Status::collect(engine, session, |_| Ok(queues?.into_iter().map(Into::into).collect()))
    }
}

impl Operation for GetOverview {
    type Reply = Status;

    fn run(self, engine: &Engine, session: &mut Session) -> Result<Status> {
        let request = ListQueues { limit: self.queue_count, ..ListQueues::default() };
        Status::collect(engine, session, |summaries| {
            Ok(request.select_from(engine, summaries)?.queues)
        })
    }
}

/// Returns the total backlog of the application's queues, and the totals of the internal ones.
fn sum_queues(queues: &[QueueSummary]) -> (Option<BacklogCounts>, Option<InternalTotals>) {
    let (internal, visible): (Vec<_>, Vec<_>) =
        queues.iter().partition(|it| is_internal_name(&it.name));
    let sum_backlogs =
        |queues: &[&QueueSummary]| queues.iter().map(|it| it.backlog).sum::<Backlog>().into();
    let totals = (!internal.is_empty()).then(|| InternalTotals {
        queue_count: internal.len(),
        backlog: sum_backlogs(&internal),
        dead: internal.iter().map(|queue| queue.dead).sum(),
    });
    (Some(sum_backlogs(&visible)), totals)
}

impl Status {
    fn collect(
        engine: &Engine,
        session: &mut Session,
        select_queues: impl FnOnce(Vec<QueueSummary>) -> Result<Vec<QueueStatus>>,
    ) -> Result<Self> {
        let sample = Sample { taken_at: Instant::now(), stats: engine.stats() };
        let failure = match engine.health() {
            Err(closed @ onceward::Error::Closed) => return Err(closed.into()),
            health => health.err().map(|cause| cause.to_string()),
        };
        let summaries = engine.queue_summaries().map_err(Into::into);
        let read_result: Result<_> =
            summaries.and_then(|it| Ok((sum_queues(&it), select_queues(it)?)));
        let ((backlog, internal), queues) = match read_result {
            // Report the engine's failure even if it prevents listing the queues.
            Err(_) if failure.is_some() => Default::default(),
            result => result?,
        };
        let disk =
            session.directory.as_deref().map_or_else(|| statvfs(engine.dir()), fstatvfs).ok();
        let stats = &sample.stats;
        let status = Status {
            now: JsonTimestamp(engine.now()),
            failure,
            replication: engine.replication_status().map(Into::into),
            pending: stats.pending(),
            dead: stats.dead,
            remembered_ids: stats.remembered_ids,
            floor: stats.floor.map(JsonTimestamp),
            commits: stats.commits,
            journal_bytes: stats.journal_bytes,
            index_bytes: stats.index_bytes,
            free_bytes: disk.map(|disk| disk.f_bavail.saturating_mul(disk.f_frsize)),
            backlog,
            internal,
            queues,
            activity: session
                .last_sample
                .as_ref()
                .map(|previous_sample| sample.compute_activity(previous_sample)),
        };
        session.last_sample = Some(sample);
        Ok(status)
    }
}

impl Sample {
    fn compute_activity(&self, previous_sample: &Self) -> Activity {
        let (now, previous) = (&self.stats, &previous_sample.stats);
        let latencies = now.commit_latency.since(&previous.commit_latency);
        let latency = |quantile| latencies.quantile(quantile).as_ref().map(Duration::as_secs_f64);
        Activity {
            seconds: (self.taken_at - previous_sample.taken_at).as_secs_f64(),
            commits: now.commits.saturating_sub(previous.commits),
            syncs: now.syncs.saturating_sub(previous.syncs),
            sync_seconds: now.sync_time.saturating_sub(previous.sync_time).as_secs_f64(),
            checkpoints: now.checkpoints.saturating_sub(previous.checkpoints),
            median_latency_seconds: latency(0.5),
            p99_latency_seconds: latency(0.99),
        }
    }
}
