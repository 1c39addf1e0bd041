//! The pump: the workers that run an inbox's handlers.
//!
//! A worker is one unit of `max_concurrent_calls`. It leases and handles messages until none is
//! due. It runs on a pool thread (`blocking`) or as a task of the application's runtime
//! (`asynchronous`), and moves to the other when a message's handler needs that.

mod asynchronous;
mod blocking;

use std::sync::Arc;

use super::acquire::AcquireResult;
use super::batch::{Batch, BatchReadiness};
use super::lease::{Holder, WorkerHandle};
use super::routes::Route;
use super::{Consumer, Inbox, LeasedMessage};
use crate::catalog::MessagingEntity;
use crate::message::Failure;
use crate::poison::MAX_UNSYNCED_MESSAGES;
use crate::runtime::ThreadPermit;
use crate::services::Services;
use crate::store::SeqNo;
use crate::transaction::CommitMode;

/// The messages that a worker handles in one round. At most two rounds are unsynced.
const ROUND_SIZE: usize = MAX_UNSYNCED_MESSAGES as usize / 2;
/// A worker's first commits are synced at once. After this many, it is working through a burst.
const MAX_PROMPT_COMMITS: usize = 4;

/// One of an inbox's workers, counted in `ConsumerState::worker_count` until it is dropped or
/// replaced. Between jobs it holds no thread.
pub(super) struct Worker {
    services: Arc<Services>,
    entity: Arc<MessagingEntity>,
    handle: Arc<WorkerHandle>,
    /// `None` while it runs on the application's runtime.
    thread: Option<ThreadPermit>,
    /// The last sequence number applied when the previous round began, and when this one did.
    previous_round_start: SeqNo,
    round_start: SeqNo,
    /// The messages handled in this round.
    handled_count: usize,
}

/// What a worker does next.
enum Next {
    /// Route this message, once its `seqno` is durable.
    Leased(LeasedMessage),
    Batch(Batch),
    /// Ask again once this is durable.
    Unsynced(SeqNo),
    Exit,
}

/// A handler call that is ready to run.
enum Call {
    Blocking(LeasedMessage, usize),
    Sink(LeasedMessage, usize),
    Async(LeasedMessage, usize),
    Batch(Batch),
    /// No handler matches, or a predicate has panicked.
    Failed(LeasedMessage, Failure),
}

impl Worker {
    /// Starts a worker once `seqno` is durable: on the pool if it has a `thread`, or else as a task.
    pub(super) fn start(consumer: Consumer<'_>, thread: Option<ThreadPermit>, seqno: SeqNo) {
        let worker = Self {
            services: consumer.services.clone(),
            entity: consumer.entity.clone(),
            handle: Arc::default(),
            thread,
            previous_round_start: SeqNo::default(),
            round_start: consumer.services.store.applied_seqno(),
            handled_count: 0,
        };
        match worker.thread {
            Some(_) => worker.continue_on_pool(seqno, None),
            None => worker.continue_on_runtime(seqno, None),
        }
    }

    fn consumer(&self) -> Consumer<'_> {
        Consumer::new(&self.services, &self.entity)
    }

    fn is_in_burst(&self) -> bool {
        self.handled_count >= MAX_PROMPT_COMMITS
    }

    /// Starts the next round if this one is full, and returns `true` if so. The caller must then
    /// wait until `previous_round_start` is durable.
    fn end_full_round(&mut self) -> bool {
        let is_full = self.handled_count >= ROUND_SIZE;
        if is_full {
            let applied = self.services.store.applied_seqno();
            self.previous_round_start = std::mem::replace(&mut self.round_start, applied);
            self.handled_count = 0;
        }
        is_full
    }

    fn find_next(&self, mode: CommitMode) -> Next {
        let consumer = self.consumer();
        // The options may have been replaced by ones that allow fewer workers.
        let is_needed = |options: &Arc<Inbox>| {
            options.is_pumped()
                && consumer.inbox.state.lock().worker_count <= options.get_concurrency()
        };
        let Some(options) = consumer.inbox.get_options().filter(is_needed) else {
            return Next::Exit;
        };
        let take_batch = |readiness| consumer.take_batch(&options, readiness).map(Next::Batch);
        if let Some(batch) = take_batch(BatchReadiness::Overdue) {
            return batch;
        }
        match consumer.acquire(&options, mode) {
            Ok(AcquireResult::Leased(leased)) => Next::Leased(leased),
            Ok(AcquireResult::Unsynced(seqno)) => Next::Unsynced(seqno),
            Ok(AcquireResult::Empty) => take_batch(BatchReadiness::Due).unwrap_or(Next::Exit),
            // The isolated message may be waiting for these leases to end.
            Ok(AcquireResult::Blocked) => take_batch(BatchReadiness::Any).unwrap_or(Next::Exit),
            Err(error) => {
                consumer.back_off_after_error(None, &error);
                Next::Exit
            }
        }
    }

    /// Returns `None` if the message has joined a batch that is not ready.
    fn route_message(&self, leased: LeasedMessage) -> Option<Call> {
        Some(match leased.lease.options.routes.find_route(&leased.lease.message) {
            Ok(Route::Blocking(index)) => Call::Blocking(leased, index),
            Ok(Route::Sink(index)) => Call::Sink(leased, index),
            Ok(Route::Async(index)) => Call::Async(leased, index),
            Ok(Route::Batch(index)) => Call::Batch(self.consumer().add_to_batch(leased, index)?),
            Err(failure) => Call::Failed(leased, failure),
        })
    }

    /// Prepares to call the handler of `leased`. Returns `false` if it must not be called.
    fn begin_call(&self, leased: &LeasedMessage) -> bool {
        let (lease, consumer) = (&leased.lease, self.consumer());
        if let Some(error) = consumer.check_stuck_calls(leased) {
            lease.abandon(lease.make_failure(error));
            return false;
        }
        lease.timing.lock().holder = Holder::Handler(self.handle.clone());
        if lease.options.get_concurrency() > 1 {
            consumer.schedule();
        }
        !lease.cancellation.is_cancelled()
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.thread = None;
        self.handle.release_slot(&self.entity.inbox);
        self.consumer().schedule();
    }
}
