//! The samples behind the charts. They are taken only when the overview is requested.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use onceward_admin::error::Result;
use onceward_admin::request::status::{GetOverview, Status};
use onceward_admin::store::Store;

const MAX_SAMPLE_AGE: Duration = Duration::from_mins(5);
const MAX_SAMPLE_COUNT: usize = 600;
/// The number of queues on the overview.
const QUEUE_COUNT: usize = 8;

#[derive(Clone, Copy)]
pub(crate) struct Sample {
    pub(crate) taken_at: Instant,
    pub(crate) commit_rate: f64,
    pub(crate) p99_latency_seconds: f64,
    pub(crate) due_count: f64,
}

#[derive(Default)]
pub(crate) struct History {
    /// Kept between requests, because rates are measured from a connection's previous request.
    connection: Option<Store>,
    pub(crate) samples: VecDeque<Sample>,
}

impl History {
    /// Returns the current status, and whether the service is running, or `None` if `connect` does.
    pub(crate) fn take_sample(
        &mut self,
        connect: impl FnOnce() -> Result<Option<Store>>,
    ) -> Result<Option<(Status, bool)>> {
        let read_status =
            |mut store: Store| Ok((store.call(GetOverview { queue_count: QUEUE_COUNT })?, store));
        // The service may have restarted since the previous request.
        let result: Result<_> = match self.connection.take().map(read_status) {
            Some(Ok(result)) => Ok(result),
            _ => match connect()? {
                Some(store) => read_status(store),
                None => return Ok(None),
            },
        };
        let ((status, store), taken_at) = (result?, Instant::now());
        self.samples.extend(status.activity.as_ref().map(|activity| Sample {
            taken_at,
            commit_rate: activity.compute_rate(activity.commits as f64),
            p99_latency_seconds: activity.p99_latency_seconds.unwrap_or_default(),
            due_count: status.backlog.map_or(status.pending, |backlog| backlog.due) as f64,
        }));
        self.samples.retain(|sample| taken_at - sample.taken_at <= MAX_SAMPLE_AGE);
        self.samples.drain(..self.samples.len().saturating_sub(MAX_SAMPLE_COUNT));
        // Keeping a closed store open would prevent its service from starting.
        self.connection = Some(store).filter(Store::is_running);
        Ok(Some((status, self.connection.is_some())))
    }
}
