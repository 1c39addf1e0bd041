//! The second watermark: which synced commits are also replicated, and who waits for that.
//!
//! Each group's leader adds it to the backlog after its sync. The `shipper` passes the backlog to a
//! [`LogWriter`], one batch at a time, and advances the watermark.
//!
//! Invariants:
//! - Only synced commits are replicated, so the local journal is never behind its own replica.
//! - A batch is written again, unchanged, until it succeeds or the journal fails.
//! - `writer` is locked before `state`. Neither is held during a call to a waker.

mod backlog;
mod batch;
mod shipper;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::SeqNo;
use super::sync_state::WakerList;
use crate::env::{Clock, Driver, Env};
use crate::error::{Error, Result};
use crate::message::Timestamp;
use backlog::{Backlog, ClockReading};
pub use batch::Batch;
pub(crate) use batch::BatchRecord;

/// New commits stall while the backlog is at least this large.
const MAX_BACKLOG_BYTES: usize = 64 << 20;

/// Writes one epoch's commits to the replica. The engine makes one call at a time.
pub trait LogWriter: Send + 'static {
    /// Makes `batch` durable in the replica. Success also shows that no other primary had taken
    /// over when the batch was first attempted.
    ///
    /// [`Error::Fenced`] stops the engine. After any other error, the next call has the same batch.
    fn append(&mut self, batch: &Batch) -> Result<()>;

    /// Ends the epoch after the last batch, so that another primary need not wait for the lease.
    fn release(&mut self) -> Result<()>;
}

/// What a caller's commit waits for in a replicated store.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ReplicationMode {
    /// Nothing leaves the engine before the commits that it depends on are replicated.
    Synchronous,
    /// Only sends, and transactions with [`Durability::Replicated`](crate::Durability), wait for
    /// replication.
    LowLatency {
        /// New commits stall while an unreplicated commit is this old.
        max_lag: Duration,
    },
}

/// How the engine drives a [`LogWriter`].
#[derive(Clone, Copy, Debug)]
pub struct ShippingOptions {
    /// What commits wait for.
    pub mode: ReplicationMode,
    /// How long after the start of a successful write no other primary takes over. An idle engine
    /// writes an empty batch after a third of it.
    pub lease: Duration,
    /// The lag at which waiting callers and new commits fail.
    pub timeout: Duration,
    /// The minimum time between the starts of two writes.
    pub min_interval: Duration,
}

/// The state of a primary's replication, from
/// [`Engine::replication_status`](crate::Engine::replication_status).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ReplicationStatus {
    /// The number of this primary's epoch. Each open begins a new one.
    pub epoch: u64,
    /// What commits wait for.
    pub mode: ReplicationMode,
    /// The number of the last commit that is synced on this machine.
    pub synced_commit: u64,
    /// The number of the last replicated commit.
    pub replicated_commit: u64,
    /// The age of the oldest commit that is synced and not replicated, or zero.
    pub lag: Duration,
    /// The size of those commits.
    pub lag_bytes: u64,
    /// Whether this engine holds the lease. Sends wait while it does not.
    pub has_lease: bool,
    /// The number of batches written since the engine opened, empty ones included.
    pub batch_count: u64,
    /// The number of writes that have failed since the engine opened.
    pub error_count: u64,
    /// Why the last write failed, unless one has succeeded since.
    pub last_error: Option<Error>,
    /// Why the last snapshot or cleanup failed, unless one has succeeded since.
    pub maintenance_error: Option<Error>,
}

pub(crate) struct Replication {
    epoch: u64,
    options: ShippingOptions,
    clock: Arc<dyn Clock>,
    driver: Driver,
    /// Modified only while `state` is held, as is `stall_at`.
    replicated_seqno: AtomicU64,
    /// The monotonic time from which new commits stall, in nanoseconds.
    stall_at: AtomicU64,
    writer: Mutex<Box<dyn LogWriter>>,
    state: Mutex<State>,
    work_available: Condvar,
    progress: Condvar,
}

struct State {
    backlog: Backlog,
    phase: Phase,
    lease_start: Option<ClockReading>,
    /// No write starts before this monotonic time.
    next_write_at: Duration,
    /// The next write waits for this commit, until this monotonic time.
    gather_target: Option<(SeqNo, Duration)>,
    consecutive_error_count: u32,
    /// Woken only by replication, or by a failure of the journal.
    wakers: WakerList,
    /// Also woken when the lag reaches the timeout.
    timed_wakers: WakerList,
    batch_count: u64,
    error_count: u64,
    last_error: Option<Error>,
    maintenance_error: Option<Error>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Running,
    /// The epoch ends once the backlog is empty.
    Closing,
    Ended,
}

impl Replication {
    pub(crate) fn new(
        env: &Env,
        (epoch, replicated_seqno): (u64, SeqNo),
        options: ShippingOptions,
        writer: Box<dyn LogWriter>,
    ) -> Self {
        let state = State {
            backlog: Backlog::new(replicated_seqno),
            phase: Phase::Running,
            lease_start: None,
            next_write_at: Duration::ZERO,
            gather_target: None,
            consecutive_error_count: 0,
            wakers: WakerList::default(),
            timed_wakers: WakerList::default(),
            batch_count: 0,
            error_count: 0,
            last_error: None,
            maintenance_error: None,
        };
        Self {
            epoch,
            options,
            clock: env.clock.clone(),
            driver: env.driver,
            replicated_seqno: AtomicU64::new(replicated_seqno.0),
            stall_at: AtomicU64::new(u64::MAX),
            writer: Mutex::new(writer),
            state: Mutex::new(state),
            work_available: Condvar::new(),
            progress: Condvar::new(),
        }
    }

    #[inline]
    pub(crate) fn replicated_seqno(&self) -> SeqNo {
        SeqNo(self.replicated_seqno.load(Ordering::Acquire))
    }

    #[inline]
    pub(super) fn is_synchronous(&self) -> bool {
        self.options.mode == ReplicationMode::Synchronous
    }

    fn read_clock(&self) -> ClockReading {
        ClockReading { monotonic: self.clock.elapsed(), wall: self.clock.now() }
    }

    /// Adds a synced group: `record_count` records, each with its length prefix.
    pub(super) fn push_group(&self, records: &[u8], record_count: u32) {
        let (now, mut state) = (self.read_clock(), self.state.lock());
        state.backlog.push_group(records, record_count, now);
        self.update_stall_time(&state);
        drop(state);
        self.work_available.notify_one();
    }

    /// Adds a commit that recovery has found, unless it is replicated already.
    pub(crate) fn push_recovered(&self, seqno: SeqNo, record: &[u8]) {
        if seqno > self.replicated_seqno() {
            self.push_group(&[&(record.len() as u32).to_le_bytes(), record].concat(), 1);
        }
    }

    /// Sets the admission floor that later batches carry.
    pub(crate) fn set_floor(&self, floor: Timestamp) {
        self.state.lock().backlog.floor = floor;
    }

    pub(crate) fn set_maintenance_error(&self, error: Option<Error>) {
        self.state.lock().maintenance_error = error;
    }

    fn update_stall_time(&self, state: &State) {
        let max_lag = match self.options.mode {
            _ if state.backlog.size_bytes() >= MAX_BACKLOG_BYTES => Duration::ZERO,
            ReplicationMode::Synchronous => self.options.timeout,
            ReplicationMode::LowLatency { max_lag } => max_lag,
        };
        let oldest = state.backlog.get_oldest_sync_time();
        let stall_at = oldest.map_or(Duration::MAX, |time| time.saturating_add(max_lag));
        self.stall_at.store(stall_at.as_nanos().try_into().unwrap_or(u64::MAX), Ordering::Relaxed);
    }

    /// Returns the commit whose replication a new commit must wait for, if the lag is at its bound.
    #[inline]
    pub(crate) fn find_stall(&self) -> Option<SeqNo> {
        let seqno = self.replicated_seqno().next();
        let stall_at = Duration::from_nanos(self.stall_at.load(Ordering::Relaxed));
        (self.clock.elapsed() >= stall_at).then_some(seqno)
    }

    fn get_lag(&self, state: &State) -> Duration {
        let oldest = state.backlog.get_oldest_sync_time();
        oldest.map_or_default(|time| self.clock.elapsed().saturating_sub(time))
    }

    /// Fails if the lag has reached the timeout.
    pub(crate) fn check_available(&self) -> Result<()> {
        self.check_lag(&self.state.lock())
    }

    fn check_lag(&self, state: &State) -> Result<()> {
        let lag = self.get_lag(state);
        (lag < self.options.timeout).ok_or_else(|| state.make_unavailable_error(lag))
    }

    /// Fails if the lag has reached the timeout, and then wakes the async callers that wait.
    pub(crate) fn expire_waiters(&self) -> Result<()> {
        let mut state = self.state.lock();
        self.check_lag(&state).inspect_err(move |_| {
            let wakers = std::mem::take(&mut state.timed_wakers);
            drop(state);
            wakers.wake_all();
        })
    }

    /// Returns `false` if another primary may have taken over.
    pub(crate) fn has_lease(&self) -> bool {
        let has_lease = self.get_lease_age(&self.state.lock()) < self.options.lease;
        if !has_lease {
            self.work_available.notify_one();
        }
        has_lease
    }

    /// The monotonic clock stops while the machine is suspended, so the wall clock counts too.
    fn get_lease_age(&self, state: &State) -> Duration {
        let now = self.read_clock();
        state.lease_start.map_or(Duration::MAX, |start| {
            now.monotonic.saturating_sub(start.monotonic).max(now.wall.since(start.wall))
        })
    }

    /// Wakes every waiter, after the journal has failed.
    pub(super) fn wake_all(&self) {
        self.wake_waiters(self.state.lock(), SeqNo(u64::MAX));
        self.work_available.notify_one();
    }

    /// Unlocks `state`, and wakes the waiters for the commits up to `seqno`.
    fn wake_waiters(&self, mut state: MutexGuard<'_, State>, seqno: SeqNo) {
        let ready = [state.wakers.take_until(seqno), state.timed_wakers.take_until(seqno)];
        drop(state);
        self.progress.notify_all();
        for wakers in ready {
            wakers.wake_all();
        }
    }

    pub(super) fn get_status(&self, synced_seqno: SeqNo) -> ReplicationStatus {
        let state = self.state.lock();
        let replicated_commit = self.replicated_seqno().0;
        ReplicationStatus {
            epoch: self.epoch,
            mode: self.options.mode,
            synced_commit: synced_seqno.0.max(replicated_commit),
            replicated_commit,
            lag: self.get_lag(&state),
            lag_bytes: state.backlog.size_bytes() as u64,
            has_lease: state.phase != Phase::Ended
                && self.get_lease_age(&state) < self.options.lease,
            batch_count: state.batch_count,
            error_count: state.error_count,
            last_error: state.last_error.clone(),
            maintenance_error: state.maintenance_error.clone(),
        }
    }
}

impl State {
    fn make_unavailable_error(&self, lag: Duration) -> Error {
        let cause = self.last_error.clone().unwrap_or(Error::TimedOut);
        Error::ReplicationUnavailable { lag, cause: Arc::new(cause) }
    }
}
