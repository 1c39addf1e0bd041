//! Group commit.
//!
//! Records are appended to the *open* group. The first thread to wait for that group becomes its
//! *leader*: it waits for the previous group's write to finish, takes the open group, and writes
//! and syncs it. All other waiters block on the group's latch. A ticket has no thread of its own,
//! so the flusher thread waits on its behalf. The flusher also leads when many callers are waiting,
//! because it can start the next write as soon as it has released the latch.
//!
//! Invariants:
//! - At most one group is being written, and all earlier groups are synced.
//! - Segments are allocated for the open group, and for the copy that recovery makes of it.
//! - Every latch is released: when its group is written, or when the journal fails.
//! - No group is written after a failure.
//! - `state` is never held during I/O, a wait or a call to a waker.

use std::mem;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use super::commit_delay::CommitDelay;
use super::group::{Group, GroupBuffer};
use super::replication::Replication;
use super::sync::{AtomicU32, Condvar, Mutex, MutexGuard};
use super::sync_state::{SyncLatch, SyncState, WakerList, WriteStatus, is_waking};
use super::{JournalStats, Position, RecoveryPoint, SegmentManager, SeqNo};
use crate::env::BLOCK_SIZE;
use crate::error::{Error, Result, catch_panic};
use crate::util::striped::CacheLineBoundary;

/// A group's buffer is reused if its capacity is at most this.
const MAX_REUSED_BUFFER_BYTES: usize = 4 << 20;
/// For the records that are appended between the allocation of a `GroupBuffer` and its use.
const GROUP_BUFFER_MARGIN_BYTES: usize = 1 << 20;

/// The longest that the flusher leaves a deferred record unwritten.
const MAX_DEFERRAL: Duration = Duration::from_millis(1);

/// Which thread waits for a record to become synced.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum SyncMode {
    /// The thread that appended the record, which may append another soon afterwards.
    Caller,
    /// The flusher, on behalf of an async caller. Like a blocking caller, that may append another
    /// record soon afterwards.
    Task,
    /// The engine, on behalf of a ticket or a background task.
    Flusher,
    /// Nobody yet. The engine expects to append more, so the flusher waits up to `MAX_DEFERRAL` for
    /// a record that is not deferred.
    Deferred,
}

/// Why a record was not appended.
pub(crate) enum AppendError {
    /// The limit on unsynced bytes is exceeded. Retry once this sequence number is synced.
    UnsyncedLimit(SeqNo),
    /// Segments must first be allocated up to this position.
    NotAllocated(Position),
    /// The journal has failed or is closed.
    Stopped(Error),
}

/// The fields are grouped into cache lines by how often they are written.
#[repr(C)]
pub(crate) struct Journal {
    segments: SegmentManager,
    salt: u64,
    max_unsynced_bytes: u64,
    replication: Option<Box<Replication>>,
    /// Modified only while `state` is held.
    sync_state: SyncState,
    flush_requested: Condvar,
    /// Wakes the next leader before the latch's waiters, so that the disk does not sit idle.
    write_finished: Condvar,
    _written_per_record: CacheLineBoundary,
    /// The number of callers that wait for the open group. Modified only while `state` is held.
    waiting_callers: AtomicU32,
    state: Mutex<State>,
}

/// The fields that change with every record come first, on the mutex's cache line.
#[repr(C)]
struct State {
    open_group: Group,
    /// Where the open group will be written.
    position: Position,
    /// The open group's latch.
    latch: Arc<SyncLatch>,
    has_leader: bool,
    /// Whether the open group holds a record that no caller will write.
    needs_flusher: bool,
    has_deferred_record: bool,
    /// Whether an async caller has appended since the flusher last looked.
    has_task: bool,
    has_flusher: bool,
    is_closed: bool,
    in_flight: Option<InFlightGroup>,
    wakers: WakerList,
    spare_buffer: Vec<u8>,
    commit_delay: CommitDelay,
    /// When the open group's first record was appended.
    first_append_at: Instant,
    stats: JournalStats,
}

/// The group that is being written.
#[derive(Clone)]
struct InFlightGroup {
    latch: Arc<SyncLatch>,
    disk_bytes: u64,
}

impl State {
    /// Returns how far the write of `seqno` has progressed, assuming that it is not synced.
    fn write_status(&self, seqno: SeqNo) -> WriteStatus {
        if seqno >= self.open_group.first_seqno() {
            WriteStatus::NotStarted
        } else if self.in_flight.is_some() {
            WriteStatus::InFlight
        } else {
            WriteStatus::Finished
        }
    }
}

impl Journal {
    pub(super) fn new(
        segments: SegmentManager,
        salt: u64,
        end: RecoveryPoint,
        max_unsynced_bytes: u64,
    ) -> Self {
        let state = State {
            open_group: Group::new(end.seqno.next(), Vec::new()),
            position: end.position,
            latch: Arc::default(),
            has_leader: false,
            needs_flusher: false,
            has_deferred_record: false,
            has_task: false,
            has_flusher: false,
            is_closed: false,
            in_flight: None,
            wakers: WakerList::default(),
            spare_buffer: Vec::new(),
            commit_delay: CommitDelay::default(),
            first_append_at: Instant::now(),
            stats: JournalStats::default(),
        };
        Self {
            segments,
            salt,
            max_unsynced_bytes,
            replication: None,
            sync_state: SyncState::new(end.seqno),
            flush_requested: Condvar::new(),
            write_finished: Condvar::new(),
            _written_per_record: CacheLineBoundary::default(),
            waiting_callers: AtomicU32::new(0),
            state: Mutex::new(state),
        }
    }

    /// Passes each group that is synced from now on to `replication`.
    pub(crate) fn set_replication(&mut self, replication: Replication) {
        self.replication = Some(Box::new(replication));
    }

    #[inline]
    pub(crate) fn replication(&self) -> Option<&Replication> {
        self.replication.as_deref()
    }

    /// Appends `record` to the open group, and returns its sequence number and the group's
    /// position. From then on the record can be lost only if the journal stops. A large record
    /// should come with a `buffer` from [`allocate_group_buffer`](Self::allocate_group_buffer).
    pub(crate) fn append(
        &self,
        record: &[u8],
        sync_mode: SyncMode,
        buffer: Option<&mut GroupBuffer>,
    ) -> Result<RecoveryPoint, AppendError> {
        let mut state = self.state.lock();
        if let Some(cause) = self.failure() {
            return Err(AppendError::Stopped(cause.clone().not_committed()));
        }
        if state.is_closed {
            return Err(AppendError::Stopped(Error::Closed));
        }
        let open_group = &state.open_group;
        let in_flight_bytes = state.in_flight.as_ref().map_or(0, |group| group.disk_bytes);
        let unsynced_bytes = open_group.disk_bytes() + in_flight_bytes;
        if open_group.record_count() > 0 && unsynced_bytes > self.max_unsynced_bytes {
            // A record of the oldest unsynced group.
            let seqno = open_group.first_seqno().0 - u64::from(state.in_flight.is_some());
            return Err(AppendError::UnsyncedLimit(SeqNo(seqno)));
        }
        self.check_allocated(state.position, open_group.disk_bytes_with(record))
            .map_err(AppendError::NotAllocated)?;
        if open_group.record_count() == 0 {
            state.first_append_at = Instant::now();
        }
        if let Some(buffer) = buffer {
            state.open_group.grow_into(buffer);
        }
        let point =
            RecoveryPoint { seqno: state.open_group.push(record), position: state.position };
        if sync_mode == SyncMode::Task {
            self.waiting_callers.fetch_add(1, Ordering::Relaxed);
            state.has_task = true;
        }
        let is_first_request = match sync_mode {
            SyncMode::Caller => false,
            SyncMode::Task | SyncMode::Flusher => !mem::replace(&mut state.needs_flusher, true),
            SyncMode::Deferred => !mem::replace(&mut state.has_deferred_record, true),
        };
        if is_first_request {
            drop(state);
            self.flush_requested.notify_one();
        }
        Ok(point)
    }

    /// Fails with the position up to which segments must first be allocated, unless a group of
    /// `group_bytes` may be written at `position`.
    #[inline]
    fn check_allocated(&self, position: Position, group_bytes: u64) -> Result<(), Position> {
        // The group, recovery's copy of it, and the empty group that confirms the copy.
        let required_end = position + 2 * group_bytes + BLOCK_SIZE as u64;
        self.is_allocated_to(required_end).ok_or(required_end)
    }

    /// Moves the open group forward to `position`, unless it is there already, and returns the
    /// bytes skipped. Recovery ignores them, like any blocks without a valid header. Fails with the
    /// position up to which segments must first be allocated.
    pub(crate) fn skip_to(&self, position: Position) -> Result<u64, Position> {
        let mut state = self.state.lock();
        let position = position.max(state.position);
        self.check_allocated(position, state.open_group.disk_bytes())?;
        Ok(position - mem::replace(&mut state.position, position))
    }

    /// Allocates memory for the open group with a record of `record_bytes`, unless the reused
    /// buffers can hold that record.
    pub(crate) fn allocate_group_buffer(&self, record_bytes: usize) -> GroupBuffer {
        if record_bytes <= MAX_REUSED_BUFFER_BYTES {
            return GroupBuffer::default();
        }
        let group_bytes = self.state.lock().open_group.disk_bytes() as usize;
        GroupBuffer::allocate(group_bytes + record_bytes + GROUP_BUFFER_MARGIN_BYTES)
    }

    /// Returns the last appended sequence number, and a position at or before the next record's
    /// group.
    pub(crate) fn recovery_point(&self) -> RecoveryPoint {
        let state = self.state.lock();
        RecoveryPoint { seqno: state.open_group.last_seqno(), position: state.position }
    }

    pub(crate) fn synced_seqno(&self) -> SeqNo {
        self.sync_state.synced_seqno()
    }

    /// Blocks until `seqno` is synced, and writes its group if no other thread will.
    pub(crate) fn wait_synced(&self, seqno: SeqNo, sync_mode: SyncMode) -> Result<()> {
        let is_caller = sync_mode == SyncMode::Caller;
        while self.synced_seqno() < seqno {
            let mut state = self.state.lock();
            if let Poll::Ready(outcome) = self.poll_outcome(&state, seqno) {
                return outcome;
            }
            let latch = match &state.in_flight {
                Some(group) if seqno < state.open_group.first_seqno() => group.latch.clone(),
                _ => {
                    self.waiting_callers.fetch_add(u32::from(is_caller), Ordering::Relaxed);
                    let has_many_waiters = is_caller && state.commit_delay.has_many_waiters();
                    // A waker may be running on the flusher's thread, which cannot wait for itself.
                    if has_many_waiters && state.has_flusher && !is_waking() {
                        if !mem::replace(&mut state.needs_flusher, true) {
                            self.flush_requested.notify_one();
                        }
                    } else if !mem::replace(&mut state.has_leader, true) {
                        self.write_open_group(state);
                        continue;
                    }
                    state.latch.clone()
                }
            };
            drop(state);
            latch.wait();
        }
        Ok(())
    }

    /// The non-blocking form of [`wait_synced`](Self::wait_synced).
    pub(super) fn poll_synced(&self, seqno: SeqNo, waker: Option<&Waker>) -> Poll<Result<()>> {
        if self.synced_seqno() >= seqno {
            return Poll::Ready(Ok(()));
        }
        if waker.is_none() && self.failure().is_none() {
            return Poll::Pending;
        }
        // Cloning and dropping a waker run application code, so both happen outside the lock.
        let mut waker = waker.cloned();
        let mut state = self.state.lock();
        let outcome = self.poll_outcome(&state, seqno);
        if outcome.is_pending()
            && let Some(waker) = waker.take_if(|waker| !state.wakers.has_recent(seqno, waker))
        {
            state.wakers.push(seqno, waker);
        }
        outcome
    }

    fn poll_outcome(&self, state: &State, seqno: SeqNo) -> Poll<Result<()>> {
        self.sync_state.poll_outcome(seqno, state.write_status(seqno))
    }

    /// The leader's work: waits for the previous write and for the commit delay, writes and syncs
    /// the open group, and wakes its waiters.
    fn write_open_group(&self, mut state: MutexGuard<'_, State>) {
        while state.in_flight.is_some() {
            self.write_finished.wait(&mut state);
        }
        let (commit_delay, record_count) = (state.commit_delay, state.open_group.record_count());
        let target_count = MutexGuard::unlocked(&mut state, || {
            commit_delay.wait_for_records(record_count, &self.waiting_callers)
        });
        if self.failure().is_some() {
            return;
        }

        let next_seqno = state.open_group.last_seqno().next();
        let next_group = Group::new(next_seqno, mem::take(&mut state.spare_buffer));
        let group = mem::replace(&mut state.open_group, next_group);
        let latch = mem::take(&mut state.latch);
        let (position, first_append_at) = (state.position, state.first_append_at);
        let (last_seqno, record_count) = (group.last_seqno(), group.record_count());
        let caller_count = self.waiting_callers.swap(0, Ordering::Relaxed);
        let disk_bytes = group.disk_bytes();
        state.position += disk_bytes;
        state.in_flight = Some(InFlightGroup { latch: latch.clone(), disk_bytes });
        (state.has_leader, state.needs_flusher, state.has_deferred_record) = (false, false, false);
        drop(state);

        let started_at = Instant::now();
        let record_range = group.get_record_range();
        let blocks = group.seal(self.salt, position);
        let result = catch_panic(|| self.segments.write_and_sync(position, &blocks));
        let sync_time = started_at.elapsed();
        // While the group is still in flight, so that groups arrive in order.
        if let (Some(replication), Ok(Ok(()))) = (self.replication(), &result) {
            replication.push_group(&blocks[record_range], record_count);
        }

        let mut state = self.state.lock();
        state.in_flight = None;
        let caller_count = caller_count + self.waiting_callers.load(Ordering::Relaxed);
        state.commit_delay.record_sync(caller_count, sync_time);
        state.commit_delay.update_backoff(target_count, record_count);
        if blocks.capacity() <= MAX_REUSED_BUFFER_BYTES {
            state.spare_buffer = blocks;
        }
        match result.unwrap_or_else(|panic| Err(Error::Panicked(panic))) {
            Ok(()) => {
                self.sync_state.advance_to(last_seqno);
                let latency = started_at - first_append_at + sync_time;
                state.stats.record_group(record_count, sync_time, latency);
            }
            Err(cause) => self.sync_state.set_failure(cause),
        }
        self.notify_waiters(state, Some(&latch));
    }

    /// Unlocks `state` and wakes every waiter whose outcome is now known. `written_latch` is the
    /// latch of the group whose write has just finished, if there is one.
    fn notify_waiters(&self, mut state: MutexGuard<'_, State>, written_latch: Option<&SyncLatch>) {
        let last_known_seqno = self.failure().map_or(self.synced_seqno(), |_| SeqNo(u64::MAX));
        let ready_wakers = state.wakers.take_until(last_known_seqno);
        // After a failure, the open group will never be written.
        let abandoned_latch = self.failure().map(|_| state.latch.clone());
        drop(state);
        self.write_finished.notify_one();
        if let Some(latch) = written_latch {
            latch.release();
        }
        if let Some(latch) = abandoned_latch {
            latch.release();
            self.flush_requested.notify_all();
            if let Some(replication) = self.replication() {
                replication.wake_all();
            }
        }
        ready_wakers.wake_all();
    }

    /// Stops the journal permanently. Only the first `cause` is kept.
    pub(crate) fn fail(&self, cause: Error) {
        let state = self.state.lock();
        self.sync_state.set_failure(cause);
        self.notify_waiters(state, None);
    }

    pub(crate) fn failure(&self) -> Option<&Error> {
        self.sync_state.failure()
    }

    /// The flusher thread's loop. Returns when the journal has failed or is closed.
    pub(crate) fn run_flusher(&self) {
        loop {
            let mut state = self.state.lock();
            state.has_flusher = true;
            if mem::take(&mut state.has_task) && !state.needs_flusher {
                let commit_delay = state.commit_delay;
                let has_arrived = MutexGuard::unlocked(&mut state, || {
                    commit_delay.poll_for_caller(&self.waiting_callers)
                });
                state.commit_delay.update_poll_backoff(has_arrived);
            }
            while !state.is_closed && self.failure().is_none() && !state.needs_flusher {
                if state.has_deferred_record {
                    let deadline = state.first_append_at + MAX_DEFERRAL;
                    if self.flush_requested.wait_until(&mut state, deadline).timed_out() {
                        break;
                    }
                } else {
                    self.flush_requested.wait(&mut state);
                }
            }
            let (last_seqno, is_closed) = (state.open_group.last_seqno(), state.is_closed);
            drop(state);
            if self.failure().is_some()
                || self.wait_synced(last_seqno, SyncMode::Flusher).is_err()
                || is_closed
            {
                return;
            }
        }
    }

    /// Rejects further appends, and makes all appended records synced.
    pub(crate) fn drain(&self) -> Result<()> {
        self.state.lock().is_closed = true;
        self.flush_requested.notify_all();
        let result = self.wait_synced(self.recovery_point().seqno, SyncMode::Flusher);
        // If another component has failed the journal, a write may still be in flight.
        let in_flight = self.state.lock().in_flight.clone();
        if let Some(group) = in_flight {
            group.latch.wait();
        }
        result
    }

    /// Closes the files of a drained journal.
    pub(crate) fn close(&self) {
        self.segments.close();
    }

    /// Returns the position up to which segments should be allocated while the journal is written
    /// at `position`, or `None` if they already are.
    pub(crate) fn preallocation_target(&self, position: Position) -> Option<Position> {
        let target = position + 2 * self.segments.size_at(position);
        (!self.is_allocated_to(target)).then_some(target)
    }

    pub(crate) fn is_allocated_to(&self, end: Position) -> bool {
        self.segments.write_limit() >= end
    }

    /// Allocates segments up to `end`. Fails the journal if a file of the store has been deleted or
    /// replaced.
    pub(crate) fn extend(&self, end: Position) -> Result<()> {
        let result = self.segments.extend_to(end);
        if let Err(error @ Error::Corrupt { .. }) = &result {
            self.fail(error.clone());
        }
        result
    }

    pub(crate) fn segments(&self) -> &SegmentManager {
        &self.segments
    }

    /// Recycles the segments before `position`, which a synced checkpoint must cover.
    pub(crate) fn release_before(&self, position: Position) {
        self.segments.release_before(position);
    }

    pub(crate) fn get_stats(&self) -> JournalStats {
        self.state.lock().stats
    }

    pub(crate) fn disk_bytes(&self) -> u64 {
        self.segments.disk_bytes()
    }
}
