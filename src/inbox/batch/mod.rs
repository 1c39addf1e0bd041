//! Batch handlers: gathering leased messages into batches, and running one in a transaction.
//!
//! A batch that is not ready waits in its inbox's state, and occupies no worker.

mod context;
mod run;

use std::sync::Arc;
use std::time::Duration;

pub use context::BatchContext;

use super::{Consumer, Inbox, LeasedMessage};

/// A batch ends once its payloads are this large.
pub(super) const MAX_BATCH_BYTES: usize = 64 << 20;
/// While more messages are due, a batch gathers for at least this long, even with no `max_wait`.
const MIN_GATHER_TIME: Duration = Duration::from_millis(10);

/// When a [batch handler](Inbox::on_batch) runs: with `max_size` messages, or with fewer once the
/// oldest has been due for `max_wait`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Batching {
    pub(super) max_size: usize,
    max_wait: Duration,
}

impl Batching {
    /// With a zero `max_wait`, a batch holds the messages that are due when a worker is free.
    pub const fn new(max_size: usize, max_wait: Duration) -> Self {
        Self { max_size, max_wait }
    }
}

/// The messages for one call of a batch handler.
pub(super) struct Batch {
    /// The index of the handler in its inbox's routes.
    handler_index: usize,
    messages: Vec<LeasedMessage>,
    payload_bytes: usize,
    /// The monotonic time at which it runs if no further message is due, and at which it runs anyway.
    due_at: Duration,
    overdue_at: Duration,
}

impl Batch {
    fn new(handler_index: usize, overdue_at: Duration) -> Self {
        Self {
            handler_index,
            messages: Vec::new(),
            payload_bytes: 0,
            due_at: overdue_at,
            overdue_at,
        }
    }

    pub(super) fn len(&self) -> usize {
        self.messages.len()
    }
}

/// Which of the waiting batches a worker takes.
#[derive(Clone, Copy)]
pub(super) enum BatchReadiness {
    Overdue,
    Due,
    Any,
}

/// An inbox's batches that are not ready, at most one for each handler of its current options.
#[derive(Default)]
pub(super) struct WaitingBatches {
    batches: Vec<Batch>,
    /// The number of messages that run alone next, because their batch has outlived its lease.
    pub(super) unbatched_count: usize,
}

impl WaitingBatches {
    pub(super) fn get_due_time(&self) -> Option<Duration> {
        self.batches.iter().map(|batch| batch.due_at).min()
    }

    /// Dropping the result releases the messages.
    pub(super) fn take_all(&mut self) -> Vec<Batch> {
        std::mem::take(&mut self.batches)
    }
}

impl Consumer<'_> {
    /// Adds `leased` to the batch of its handler. Returns that batch if it is now complete.
    pub(super) fn add_to_batch(self, leased: LeasedMessage, handler_index: usize) -> Option<Batch> {
        let (lease, clock) = (&leased.lease, &self.services.env.clock);
        let Batching { max_size, max_wait } = lease.options.routes.batch[handler_index].0;
        let (now, waited) =
            (clock.elapsed(), clock.now().since(lease.dequeued.entry.metadata.time));
        if !max_wait.is_zero() {
            let deadline = &mut lease.timing.lock().deadline;
            *deadline = deadline.saturating_add(max_wait);
        }
        let mut state = self.inbox.state.lock();
        let options = self.inbox.options.read();
        // Stopping and new options have released the waiting batches, and would miss this message.
        let is_current = options.as_ref().is_some_and(|it| Arc::ptr_eq(it, &lease.options));
        if !is_current || lease.cancellation.is_cancelled() {
            drop((options, state));
            return None;
        }
        let WaitingBatches { batches, unbatched_count } = &mut state.batches;
        if *unbatched_count > 0 || lease.is_isolated() {
            *unbatched_count = unbatched_count.saturating_sub(1);
            return Some(Batch { messages: vec![leased], ..Batch::new(handler_index, now) });
        }
        let index = batches.iter().position(|batch| batch.handler_index == handler_index);
        let index = index.unwrap_or_else(|| {
            batches
                .push(Batch::new(handler_index, now.saturating_add(max_wait.max(MIN_GATHER_TIME))));
            batches.len() - 1
        });
        let batch = &mut batches[index];
        batch.due_at = batch.due_at.min(now.saturating_add(max_wait.saturating_sub(waited)));
        batch.payload_bytes += leased.lease.message.payload.len();
        batch.messages.push(leased);
        let is_complete = batch.len() >= max_size || batch.payload_bytes >= MAX_BATCH_BYTES;
        is_complete.then(|| batches.swap_remove(index))
    }

    #[inline]
    pub(super) fn take_batch(self, options: &Inbox, readiness: BatchReadiness) -> Option<Batch> {
        if options.routes.batch.is_empty() || self.entity.is_paused() {
            return None;
        }
        let now = self.services.env.clock.elapsed();
        let batches = &mut self.inbox.state.lock().batches.batches;
        let index = batches.iter().position(|batch| match readiness {
            BatchReadiness::Overdue => batch.overdue_at <= now,
            BatchReadiness::Due => batch.due_at <= now,
            BatchReadiness::Any => true,
        })?;
        Some(batches.swap_remove(index))
    }
}
