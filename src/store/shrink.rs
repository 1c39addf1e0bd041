//! Deciding when to rewrite the data file, so that it shrinks after data is deleted.
//!
//! A rewrite starts once the file is some multiple of the live data's estimated size, so its cost
//! is proportional to the space that it frees. A store under load gets a higher multiple, because
//! it soon reuses its free pages.
//!
//! The checkpoint thread polls the policy while a decision is pending, and not otherwise.

use std::sync::{Arc, Weak};
use std::time::Duration;

use super::lsm::{Index, TreeVersion, Urgency};
use super::rewrite::RewriteId;
use super::{SeqNo, Store};
use crate::error::{Error, Result};

/// A store is *idle* this long after its last commit.
const IDLE_DELAY: Duration = Duration::from_secs(5);
/// The longest that commits wait for a checkpoint, before which their removals free nothing. A
/// store is *busy* if its memtable has filled within this time, and it is not idle.
const MAX_CHECKPOINT_DELAY: Duration = Duration::from_secs(30);
/// The minimum time between two estimates, unless the store is idle.
const ESTIMATE_INTERVAL: Duration = Duration::from_secs(10);
const RETRY_DELAY: Duration = Duration::from_secs(300);
/// After a rewrite, a store that is not idle waits this many times as long as it took.
const REWRITE_INTERVAL_FACTOR: u32 = 10;

/// The ratio of the file's size to the live data's, above which a rewrite starts.
const MAX_SPACE_AMPLIFICATION: f64 = 1.5;
const MAX_SPACE_AMPLIFICATION_WHILE_BUSY: f64 = 3.0;
/// A rewrite must free `checkpoint_bytes` divided by this, and at least `MIN_FREED_BYTES`.
const MIN_FREED_DIVISOR: u64 = 16;
const MIN_FREED_BYTES: u64 = 128 << 10;
/// While the store is busy, it must free this many times `checkpoint_bytes`.
const MIN_FREED_CHECKPOINTS_WHILE_BUSY: u64 = 8;
/// A file's length counts at this fraction of its value. redb doubles its address space, and soon
/// uses pages at the end, so a new file can be 1.7 times as long as its allocated blocks.
const LENGTH_WEIGHT: f64 = 0.75;
/// A file is rewritten only if it is this many times the size that the last rewrite predicts.
const MIN_GROWTH_FACTOR: f64 = 1.15;
/// Bounds a measured ratio when it is applied to more data than it was measured on, because the
/// fixed size of a nearly empty file inflates it.
const MAX_EXTRAPOLATED_AMPLIFICATION: f64 = 1.6;

/// Used only under the `index` lock. Times are by the monotonic clock.
#[derive(Default)]
pub(super) struct ShrinkPolicy {
    /// `None` for a passive engine, which never shrinks its store.
    checkpoint_bytes: Option<u64>,
    last_commit: SeqNoAge,
    /// Of the last checkpoint, from when it was followed by a commit.
    dirty_checkpoint: SeqNoAge,
    busy_until: Duration,
    next_estimate: Duration,
    /// No rewrite starts before this.
    retry_at: Duration,
    last_live_bytes: u64,
    /// The last tree version that was found to need no rewrite, while the store was not busy.
    checked_version: Weak<TreeVersion>,
    calibration: Calibration,
    /// The rewrite that this policy has started, and when.
    started: Option<(RewriteId, Duration)>,
    /// What to release once the store is neither busy nor due for a rewrite.
    spare_space: Option<SpareSpace>,
}

/// The result of the last rewrite. Rows that fill redb's pages badly take more than their estimate.
#[derive(Default)]
struct Calibration {
    estimated_bytes: u64,
    /// The size of the file, divided by `estimated_bytes`.
    amplification: f64,
}

impl Calibration {
    /// Predicts the size of the file that a rewrite of `live_bytes` would produce.
    fn predict_file_bytes(&self, live_bytes: u64) -> f64 {
        let measured_bytes = live_bytes.min(self.estimated_bytes) as f64 * self.amplification;
        let amplification = self.amplification.min(MAX_EXTRAPOLATED_AMPLIFICATION);
        measured_bytes.max(live_bytes as f64 * amplification)
    }
}

/// The last sequence number that was observed, and when it first was.
#[derive(Default)]
struct SeqNoAge(Option<(SeqNo, Duration)>);

impl SeqNoAge {
    /// Returns the time since `seqno` was first observed.
    fn observe(&mut self, seqno: SeqNo, now: Duration) -> Duration {
        self.0.take_if(|(observed, _)| *observed != seqno);
        now.saturating_sub(self.0.get_or_insert((seqno, now)).1)
    }
}

/// Disk space that is kept for a load that may have ended.
#[derive(Clone, Copy)]
enum SpareSpace {
    Reserve,
    /// Only after a rewrite, because the next burst of commits has to zero-fill new segments.
    ReserveAndSegments,
}

/// The outcome of one step of shrinking.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ShrinkStep {
    Progressed,
    /// Time alone, or the end of a snapshot, may make work due.
    Pending,
    /// Nothing will be due before the next commit or checkpoint.
    Settled,
}

/// What the policy has found to be due.
enum Decision {
    Checkpoint,
    Rewrite { live_bytes: u64 },
    Release(SpareSpace),
    Wait(ShrinkStep),
}

/// The commits and the readers that a decision is based on.
#[derive(Clone, Copy)]
struct Activity {
    applied_seqno: SeqNo,
    /// The size of those that await a checkpoint.
    dirty_bytes: u64,
    /// Whether a snapshot still reads a file that a rewrite has replaced. That file takes disk
    /// space, so no other rewrite starts.
    has_replaced_file: bool,
}

impl ShrinkPolicy {
    pub(super) fn enable(&mut self, checkpoint_bytes: u64, now: Duration) {
        self.checkpoint_bytes = Some(checkpoint_bytes);
        self.next_estimate = now + ESTIMATE_INTERVAL;
    }

    pub(super) fn record_full_memtable(&mut self, now: Duration) {
        self.busy_until = now + MAX_CHECKPOINT_DELAY;
    }

    /// Calibrates the estimates with an `index` that has just been rewritten and has no obsolete
    /// rows, so it needs no rewrite whatever its size.
    pub(super) fn record_overhead(&mut self, index: &Index) {
        let estimated_bytes = index.estimate_stored_bytes().max(1);
        let amplification = measure_file(index) / estimated_bytes as f64;
        self.calibration = Calibration { estimated_bytes, amplification };
        self.checked_version = Arc::downgrade(&index.tree_version());
    }

    fn decide(&mut self, index: &Index, activity: Activity, now: Duration) -> Result<Decision> {
        let (file_bytes, checkpointed_seqno) =
            (index.tree_version().file_bytes, index.recovery_point().seqno);
        let Some(checkpoint_bytes) = self.checkpoint_bytes else {
            return Ok(Decision::Wait(ShrinkStep::Settled));
        };
        let min_freed_bytes = (checkpoint_bytes / MIN_FREED_DIVISOR).max(MIN_FREED_BYTES);
        let is_dirty = activity.applied_seqno > checkpointed_seqno;
        let is_checked = self.checked_version.ptr_eq(&Arc::downgrade(&index.tree_version()));
        if (is_dirty || !is_checked) && file_bytes.max(activity.dirty_bytes) > min_freed_bytes {
            self.spare_space.get_or_insert(SpareSpace::Reserve);
        }
        let Some(spare_space) = self.spare_space else {
            return Ok(Decision::Wait(ShrinkStep::Settled));
        };

        let is_idle = self.last_commit.observe(activity.applied_seqno, now) >= IDLE_DELAY;
        if is_dirty
            && (self.dirty_checkpoint.observe(checkpointed_seqno, now) >= MAX_CHECKPOINT_DELAY
                || is_idle)
        {
            return Ok(Decision::Checkpoint);
        }
        let is_busy = !is_idle && now < self.busy_until;
        let (max_amplification, min_freed_bytes) = if is_busy {
            (
                MAX_SPACE_AMPLIFICATION_WHILE_BUSY,
                MIN_FREED_CHECKPOINTS_WHILE_BUSY * checkpoint_bytes,
            )
        } else {
            (MAX_SPACE_AMPLIFICATION, min_freed_bytes)
        };
        if !is_checked && file_bytes > min_freed_bytes {
            let is_too_soon = now < self.retry_at || !is_idle && now < self.next_estimate;
            if is_too_soon || activity.has_replaced_file {
                return Ok(Decision::Wait(ShrinkStep::Pending));
            }
            self.next_estimate = now + ESTIMATE_INTERVAL;
            let live_bytes = index.estimate_live_bytes()?;
            // A backlog that is draining would be copied just before it is deleted.
            let previous_bytes = std::mem::replace(&mut self.last_live_bytes, live_bytes);
            let is_draining = is_busy && live_bytes < previous_bytes - previous_bytes / 4;
            let max_bytes = (live_bytes as f64 * max_amplification)
                .max(self.calibration.predict_file_bytes(live_bytes) * MIN_GROWTH_FACTOR)
                .max(live_bytes.saturating_add(min_freed_bytes) as f64);
            if measure_file(index) > max_bytes && !is_draining {
                return Ok(Decision::Rewrite { live_bytes });
            }
        }
        if is_busy || is_checked && is_dirty && matches!(spare_space, SpareSpace::Reserve) {
            return Ok(Decision::Wait(ShrinkStep::Pending));
        }
        self.checked_version = Arc::downgrade(&index.tree_version());
        self.spare_space = None;
        Ok(Decision::Release(spare_space))
    }
}

/// Returns one size for the data file that reflects both its allocated blocks and its length.
fn measure_file(index: &Index) -> f64 {
    let length = index.tree_version().file_bytes;
    let allocated_bytes = index.allocated_bytes().unwrap_or(length);
    (allocated_bytes as f64).max(length as f64 * LENGTH_WEIGHT)
}

impl Store {
    /// No rewrite may be running.
    pub(super) fn run_shrink_step(&self, index: &mut Index) -> Result<ShrinkStep> {
        self.finish_automatic_rewrite(index)?;
        let activity = Activity {
            has_replaced_file: !self.close_replaced_files(),
            applied_seqno: self.applied_seqno(),
            dirty_bytes: self.write_controller.dirty_bytes(),
        };
        let now = self.env.clock.elapsed();
        let decision = self.shrink_policy.lock().decide(index, activity, now)?;
        match decision {
            Decision::Checkpoint => self.flush_memtable(index, None)?,
            Decision::Rewrite { live_bytes } => {
                let id = self.rewrites.lock().next_id();
                self.shrink_policy.lock().started = Some((id, now));
                self.start_rewrite(index, live_bytes);
            }
            Decision::Release(spare_space) => {
                if let SpareSpace::ReserveAndSegments = spare_space {
                    self.journal.segments().remove_recyclable();
                }
                self.shrink_reserve();
            }
            Decision::Wait(_) if activity.has_replaced_file => return Ok(ShrinkStep::Pending),
            Decision::Wait(step) => return Ok(step),
        }
        Ok(ShrinkStep::Progressed)
    }

    /// Handles the result of the rewrite that the policy started, if there was one.
    fn finish_automatic_rewrite(&self, index: &mut Index) -> Result<()> {
        let (mut policy, now) = (self.shrink_policy.lock(), self.env.clock.elapsed());
        let Some((id, started_at)) = policy.started.take() else { return Ok(()) };
        let result = self.rewrites.lock().get_result(id);
        if let Some(Err(error)) = result {
            policy.retry_at = now + RETRY_DELAY;
            tracing::warn!(store = ?self.dir(), %error, "cannot shrink the index");
            if error.is_disk_full() {
                let result = self.release_free_pages(index, Urgency::RateLimited);
                return result.or_else(Error::ignore_disk_full);
            }
        } else {
            policy.next_estimate = now + (now - started_at) * REWRITE_INTERVAL_FACTOR;
            policy.spare_space = Some(SpareSpace::ReserveAndSegments);
        }
        Ok(())
    }
}
