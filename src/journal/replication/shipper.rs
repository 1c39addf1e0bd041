//! Writing the backlog to the replica, renewing the lease, and waiting for both.
//!
//! The shipper thread does the writes. Without threads, and inside a waker that may be running on
//! that thread, a waiter does them itself.

use std::sync::atomic::Ordering;
use std::task::{Poll, Waker};
use std::time::Duration;

use super::{Phase, Replication, State};
use crate::env::Driver;
use crate::error::{Error, Result, catch_panic};
use crate::journal::barrier::{Barrier, OnOutage};
use crate::journal::{Journal, SeqNo, is_waking};

/// The delay after a failed write, which doubles up to `MAX_RETRY_DELAY`.
const MIN_RETRY_DELAY: Duration = Duration::from_millis(20);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(1);
/// Callers that commit in a loop append again just after their batch. Writing at once would split
/// them into two groups that wait for each other, so a write waits up to this fraction of the last.
const GATHER_DIVISOR: u32 = 4;
/// The callers of a stalled write may never return, and the wait also delays the lease's renewal.
const MAX_GATHER_DELAY: Duration = Duration::from_millis(25);
/// How often a blocked waiter compares the lag with the timeout.
const TIMEOUT_CHECK_INTERVAL: Duration = Duration::from_millis(100);

/// What the shipper does next.
enum Step {
    Append,
    Release,
    /// There is a batch to write after this delay.
    Delay(Duration),
    /// There is nothing to do until a commit arrives, or this time has passed.
    Idle(Duration),
    Exit,
}

/// A store that fails to open has no shipper, and must not keep a standby waiting.
impl Drop for Replication {
    fn drop(&mut self) {
        let State { phase, batch_count, error_count, .. } = *self.state.get_mut();
        if phase == Phase::Running && batch_count + error_count == 0 {
            // After a failure the lease expires instead.
            let _ = catch_panic(|| self.writer.get_mut().release());
        }
    }
}

impl Replication {
    fn choose_step(&self, state: &State, journal: &Journal) -> Step {
        let (is_empty, has_failed) = (state.backlog.is_empty(), journal.failure().is_some());
        let until_renewal = (self.options.lease / 3).saturating_sub(self.get_lease_age(state));
        let delay = state.next_write_at.saturating_sub(self.clock.elapsed());
        match state.phase {
            Phase::Ended => Step::Exit,
            Phase::Closing if is_empty => Step::Release,
            // An engine whose disk has failed hands over at once.
            _ if has_failed && is_empty => Step::Release,
            _ if has_failed && state.consecutive_error_count > 0 => Step::Exit,
            _ if is_empty && !until_renewal.is_zero() => Step::Idle(until_renewal),
            _ if !delay.is_zero() => Step::Delay(delay),
            _ if let Some(timeout) = self.get_gather_timeout(state) => Step::Idle(timeout),
            _ => Step::Append,
        }
    }

    /// Returns how much longer the next batch waits for the callers that the last one released.
    fn get_gather_timeout(&self, state: &State) -> Option<Duration> {
        let (expected_seqno, deadline) = state.gather_target?;
        let timeout = deadline.saturating_sub(self.clock.elapsed());
        (!timeout.is_zero() && state.backlog.last_seqno() < expected_seqno).then_some(timeout)
    }

    /// Makes one write if one is due, and returns the step that it chose.
    fn run_step(&self, journal: &Journal) -> Step {
        let mut writer = self.writer.lock();
        let mut state = self.state.lock();
        let (step, now) = (self.choose_step(&state, journal), self.read_clock());
        match step {
            Step::Append => {
                let batch = state.backlog.peek_batch(now);
                drop(state);
                let result = catch_panic(|| writer.append(&batch));
                let result = result.unwrap_or_else(|panic| Err(Error::Panicked(panic)));
                let mut state = self.state.lock();
                drop(writer);
                match result {
                    Ok(()) => {
                        let seqno = SeqNo(batch.commits.end - 1);
                        self.record_success(&mut state, seqno, now.monotonic);
                        self.wake_waiters(state, seqno);
                    }
                    Err(error @ (Error::Fenced { .. } | Error::Panicked(_))) => {
                        (state.phase, state.last_error) = (Phase::Ended, Some(error.clone()));
                        drop(state);
                        journal.fail(error);
                    }
                    Err(error) => {
                        let is_first = state.consecutive_error_count == 0;
                        self.record_failure(&mut state, error.clone());
                        drop(state);
                        if is_first {
                            tracing::warn!(%error, "replication failed, and will be retried");
                        }
                    }
                }
            }
            Step::Release => {
                // From here on, another primary may take over.
                state.lease_start = None;
                drop(state);
                if let Ok(Err(error)) = catch_panic(|| writer.release()) {
                    tracing::warn!(%error, "cannot release the lease, so it will expire instead");
                }
                self.state.lock().phase = Phase::Ended;
                self.progress.notify_all();
            }
            Step::Delay(_) | Step::Idle(_) | Step::Exit => {}
        }
        step
    }

    fn record_success(&self, state: &mut State, seqno: SeqNo, started_at: Duration) {
        let commit_count = seqno.0 - self.replicated_seqno().0;
        state.lease_start = state.backlog.pop_batch();
        (state.consecutive_error_count, state.last_error) = (0, None);
        state.batch_count += 1;
        // A simulation's time does not pass while it has work.
        if self.driver == Driver::Threads {
            state.next_write_at = started_at + self.options.min_interval;
            let (now, last_seqno) = (self.clock.elapsed(), state.backlog.last_seqno());
            let deadline = now + MAX_GATHER_DELAY.min((now - started_at) / GATHER_DIVISOR);
            let is_gathering = self.is_synchronous() && !state.backlog.has_sealed_batch();
            state.gather_target =
                is_gathering.then_some((SeqNo(last_seqno.0 + commit_count), deadline));
        }
        self.update_stall_time(state);
        self.replicated_seqno.store(seqno.0, Ordering::Release);
    }

    fn record_failure(&self, state: &mut State, error: Error) {
        let factor = 2_u32.saturating_pow(state.consecutive_error_count);
        let delay = MIN_RETRY_DELAY.saturating_mul(factor).min(MAX_RETRY_DELAY);
        state.next_write_at = self.clock.elapsed() + delay.max(self.options.min_interval);
        state.consecutive_error_count = state.consecutive_error_count.saturating_add(1);
        state.error_count += 1;
        state.last_error = Some(error);
    }

    /// The shipper thread's loop. Returns when the epoch has ended or the journal has failed.
    pub(crate) fn run_shipper(&self, journal: &Journal) {
        loop {
            match self.run_step(journal) {
                Step::Append | Step::Release => {}
                Step::Delay(delay) => self.clock.sleep(delay),
                Step::Idle(_) => {
                    let mut state = self.state.lock();
                    if let Step::Idle(timeout) = self.choose_step(&state, journal) {
                        self.work_available.wait_for(&mut state, timeout);
                    }
                }
                Step::Exit => return,
            }
        }
    }

    /// One iteration of the shipper, for an engine without threads. Returns `true` if it wrote.
    pub(crate) fn step_shipper(&self, journal: &Journal) -> bool {
        matches!(self.run_step(journal), Step::Append | Step::Release)
    }

    /// Blocks until `poll` is ready. It is called under the state's lock, after each change.
    fn block_until(
        &self,
        journal: &Journal,
        poll: impl Fn(&State) -> Poll<Result<()>>,
    ) -> Result<()> {
        loop {
            let mut state = self.state.lock();
            if let Poll::Ready(result) = poll(&state) {
                return result;
            }
            if self.driver == Driver::Threads && !is_waking() {
                self.progress.wait_for(&mut state, TIMEOUT_CHECK_INTERVAL);
            } else {
                drop(state);
                if let Step::Delay(delay) = self.run_step(journal) {
                    self.clock.sleep(delay);
                }
            }
        }
    }

    /// Returns the result of waiting at `barrier`, if it is known. An error is the cause alone.
    fn poll_state(&self, state: &State, journal: &Journal, barrier: Barrier) -> Poll<Result<()>> {
        if self.replicated_seqno() >= barrier.seqno {
            Poll::Ready(Ok(()))
        } else if let Some(cause) = journal.failure() {
            Poll::Ready(Err(cause.clone()))
        } else if barrier.on_outage == OnOutage::Fail
            && let Err(cause) = self.check_lag(state)
        {
            Poll::Ready(Err(cause))
        } else {
            Poll::Pending
        }
    }

    /// Blocks until the barrier's commit, which must be synced, is replicated.
    pub(in crate::journal) fn wait(&self, journal: &Journal, mut barrier: Barrier) -> Result<()> {
        // Without threads, nothing else could end the outage.
        if self.driver == Driver::Steps {
            barrier.on_outage = OnOutage::Fail;
        }
        self.block_until(journal, |state| self.poll_state(state, journal, barrier))
    }

    /// The non-blocking form of [`wait`](Self::wait), for any commit.
    pub(in crate::journal) fn poll(
        &self,
        journal: &Journal,
        barrier: Barrier,
        waker: Option<&Waker>,
    ) -> Poll<Result<()>> {
        // Cloning and dropping a waker run application code, so both happen outside the lock.
        let mut waker = waker.cloned();
        let mut state = self.state.lock();
        let result = self.poll_state(&state, journal, barrier);
        let wakers = match barrier.on_outage {
            OnOutage::Fail => &mut state.timed_wakers,
            OnOutage::Wait => &mut state.wakers,
        };
        let is_new = |waker: &mut Waker| !wakers.has_recent(barrier.seqno, waker);
        if result.is_pending()
            && let Some(waker) = waker.take_if(is_new)
        {
            wakers.push(barrier.seqno, waker);
        }
        result
    }

    /// Replicates the backlog of a drained journal and ends the epoch. If the backlog cannot be
    /// replicated within the timeout, fails the journal, and so every waiter.
    pub(crate) fn close(&self, journal: &Journal) -> Result<()> {
        let mut state = self.state.lock();
        if state.phase == Phase::Running {
            state.phase = Phase::Closing;
        }
        drop(state);
        self.work_available.notify_one();
        let deadline = self.clock.elapsed().saturating_add(self.options.timeout);
        let result = self.block_until(journal, |state| {
            let lag = self.get_lag(state);
            if matches!(self.choose_step(state, journal), Step::Exit) {
                Poll::Ready(Ok(()))
            } else if lag >= self.options.timeout || self.clock.elapsed() >= deadline {
                let is_replicated = state.backlog.get_oldest_sync_time().is_none();
                Poll::Ready(is_replicated.ok_or_else(|| state.make_unavailable_error(lag)))
            } else {
                Poll::Pending
            }
        });
        self.state.lock().phase = Phase::Ended;
        if let Err(error) = result {
            journal.fail(error);
        }
        journal.failure().cloned().map_or(Ok(()), Err)
    }
}
