//! Group-commit statistics since the journal was opened.

use std::time::Duration;

use crate::util::histogram::{Histogram, Latencies};

/// Counts only groups that are durable.
#[derive(Clone, Copy, Default)]
pub(crate) struct JournalStats {
    pub(crate) groups: u64,
    pub(crate) commits: u64,
    pub(crate) sync_time: Duration,
    pub(crate) group_sizes: Histogram,
    /// For each group, the time from its first append until it was durable.
    pub(crate) latencies: Latencies,
}

impl JournalStats {
    pub(super) fn record_group(
        &mut self,
        commit_count: u32,
        sync_time: Duration,
        latency: Duration,
    ) {
        self.groups += 1;
        self.commits += u64::from(commit_count);
        self.sync_time += sync_time;
        self.group_sizes.record(commit_count.into());
        self.latencies.record(latency);
    }
}
