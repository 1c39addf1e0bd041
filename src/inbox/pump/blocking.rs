//! A worker's loop on a pool thread, for blocking handlers, batch handlers and sinks.

use super::{Call, Next, Worker};
use crate::error::Error;
use crate::inbox::batch::Batch;
use crate::inbox::handler::run_handler;
use crate::inbox::{Context, LeasedMessage};
use crate::message::Failure;
use crate::runtime::THREAD_RETRY_INTERVAL;
use crate::store::{SeqNo, SyncMode};
use crate::transaction::{CommitMode, run_transaction};

impl Worker {
    /// Continues with `call`, if there is one, once `seqno` is durable. A blocking wait would take
    /// a thread for each inbox that waits for the same sync.
    pub(super) fn continue_on_pool(mut self, seqno: SeqNo, call: Option<Call>) {
        if self.thread.is_none() {
            self.thread = self.entity.inbox.threads.try_acquire();
        }
        if self.thread.is_none() {
            return self.consumer().back_off(THREAD_RETRY_INTERVAL);
        }
        let pool = self.services.runtime.pool.clone();
        pool.spawn_when_durable(
            self.entity.inbox.make_barrier(seqno),
            Box::new(|| self.run_blocking(call)),
        );
    }

    /// Handles messages until none is due or the round is full.
    fn run_blocking(mut self, mut next_call: Option<Call>) {
        if !self.wait_until_durable(self.previous_round_start) {
            return;
        }
        while next_call.is_some() || !self.end_full_round() {
            let call = match next_call.take() {
                Some(call) => call,
                None => match self.find_next(CommitMode::Ticket) {
                    Next::Leased(leased) if self.wait_until_durable(leased.seqno) => {
                        let Some(call) = self.route_message(leased) else { continue };
                        call
                    }
                    Next::Batch(batch) => Call::Batch(batch),
                    Next::Unsynced(seqno) => return self.continue_on_pool(seqno, None),
                    Next::Leased(_) | Next::Exit => return,
                },
            };
            let is_settled = match call {
                Call::Async(..) => return self.continue_on_runtime(SeqNo::default(), Some(call)),
                Call::Batch(batch) => self.handle_batch(&batch),
                Call::Blocking(leased, index) => self.handle_message(&leased, |context| {
                    leased.lease.options.routes.blocking[index](&leased.lease.message, context)
                }),
                Call::Sink(leased, index) => self.handle_message(&leased, |context| {
                    let sink = &leased.lease.options.routes.sinks[index].1;
                    sink(&leased.lease.message, context).map(|answer| context.settle_as(answer))
                }),
                Call::Failed(leased, failure) => {
                    let settlement = leased.lease.classify_failure(&failure);
                    self.handle_message(&leased, |context| {
                        context.settle_with(settlement.clone());
                        Ok(())
                    })
                }
            };
            // Whatever ends an unsettled lease also aborts this worker's handle.
            if !is_settled {
                return;
            }
        }
        let pool = self.services.runtime.pool.clone();
        pool.push_without_wake(Box::new(|| self.run_blocking(None)));
    }

    fn wait_until_durable(&self, seqno: SeqNo) -> bool {
        let barrier = self.entity.inbox.make_barrier(seqno);
        self.services.store.journal().wait_at(barrier, SyncMode::Flusher).is_ok()
    }

    fn get_commit_mode(&self) -> CommitMode {
        if self.is_in_burst() { CommitMode::Deferred } else { CommitMode::Ticket }
    }

    /// Returns `true` if the lease is settled. It does not wait for the commit to be durable.
    #[inline]
    fn handle_message(
        &mut self,
        leased: &LeasedMessage,
        handler: impl Fn(&mut Context<'_>) -> Result<(), Failure>,
    ) -> bool {
        let lease = &leased.lease;
        if !self.begin_call(leased) {
            return false;
        }
        let _span =
            tracing::debug_span!("handle", inbox = ?self.entity.name, id = ?lease.message.id)
                .entered();
        let (mode, abort_handle) = (self.get_commit_mode(), Some(&self.handle.abort_handle));
        let commit = self.handle.run_on_current_thread(|| {
            run_transaction(&self.services, mode, abort_handle, |tx| {
                (!lease.cancellation.is_cancelled()).ok_or(Error::LeaseEnded)?;
                run_handler(tx, leased, &handler)
            })
        });
        if let Err(error) = commit.and_then(|commit| commit.result) {
            self.consumer().abandon_after_error(lease, &error);
        }
        self.handled_count += 1;
        lease.is_settled()
    }

    /// Returns `false` if a call has lost or abandoned a lease.
    fn handle_batch(&mut self, batch: &Batch) -> bool {
        let _span =
            tracing::debug_span!("handle", inbox = ?self.entity.name, messages = batch.len())
                .entered();
        let (consumer, mode) = (self.consumer(), self.get_commit_mode());
        let is_settled =
            self.handle.run_on_current_thread(|| consumer.run_batch(batch, &self.handle, mode));
        self.handled_count += batch.len();
        is_settled
    }
}
