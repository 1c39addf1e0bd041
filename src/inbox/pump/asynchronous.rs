//! A worker's loop on the application's runtime, for async handlers. It never blocks on a sync.

use std::future::poll_fn;
use std::pin::pin;

use tracing::Instrument;

use super::{Call, Next, Worker};
use crate::inbox::handler::run_handler;
use crate::inbox::lease::is_entry_removed;
use crate::inbox::{AsyncContext, Commit, Context, LeasedMessage};
use crate::message::Failure;
use crate::runtime::{Action, ERROR_BACKOFF, Severity, await_callback, yield_now};
use crate::store::SeqNo;
use crate::transaction::{CommitMode, run_transaction_async};

/// A task yields after this many messages, since their handlers may never have been pending.
const MESSAGES_PER_YIELD: usize = 128;

/// Holds a worker while it is a task, and detects that the runtime drops the task.
struct TaskGuard(Option<Worker>);

impl Drop for TaskGuard {
    fn drop(&mut self) {
        let Some(Worker { services, entity, .. }) = &self.0 else { return };
        // Otherwise a runtime that has shut down would be given one task after another.
        services.runtime.back_off(&entity.inbox.timer_task, ERROR_BACKOFF);
        if services.runtime.check_running().is_ok() {
            let error = "an async handler's task was dropped: the spawner has panicked, or its \
                         runtime has shut down";
            services.runtime.errors.report(
                Severity::Error,
                &entity.name,
                Action::Handle,
                None,
                error,
            );
        }
    }
}

impl Worker {
    /// Continues with `call`, if there is one, once `seqno` is durable.
    pub(super) fn continue_on_runtime(mut self, seqno: SeqNo, call: Option<Call>) {
        self.thread = None;
        let (runtime, mut guard) = (self.services.runtime.clone(), TaskGuard(Some(self)));
        runtime.spawn_future(Box::pin(async move {
            let Some(worker) = &mut guard.0 else { return };
            let handle = worker.handle.clone();
            let blocking_call = {
                let mut run = pin!(worker.run_async(seqno, call));
                poll_fn(|context| handle.run_on_current_thread(|| run.as_mut().poll(context))).await
            };
            if let (Some(worker), Some(call)) = (guard.0.take(), blocking_call) {
                worker.continue_on_pool(SeqNo::default(), Some(call));
            }
        }));
    }

    /// Handles messages until none is due. Returns the call that needs a thread, if it meets one.
    async fn run_async(&mut self, seqno: SeqNo, mut next_call: Option<Call>) -> Option<Call> {
        self.await_durable(seqno).await?;
        loop {
            let call = match next_call.take() {
                Some(call) => call,
                None => match self.find_next(CommitMode::Async) {
                    Next::Leased(leased) => {
                        self.await_durable(leased.seqno).await?;
                        let Some(call) = self.route_message(leased) else { continue };
                        call
                    }
                    Next::Batch(batch) => Call::Batch(batch),
                    Next::Unsynced(seqno) => {
                        self.await_durable(seqno).await?;
                        continue;
                    }
                    Next::Exit => return None,
                },
            };
            let Call::Async(leased, index) = call else { return Some(call) };
            if !self.begin_call(&leased) || is_entry_removed(&self.services, &leased.lease) {
                return None;
            }
            let span = tracing::debug_span!("handle", inbox = ?self.entity.name, id = ?leased.lease.message.id);
            self.await_handler(&leased, index).instrument(span).await;
            // Whatever ends an unsettled lease also aborts this worker's handle.
            if !leased.lease.is_settled() {
                return None;
            }
            drop(leased);
            self.handled_count += 1;
            if self.handled_count.is_multiple_of(MESSAGES_PER_YIELD) {
                yield_now().await;
            }
            if self.end_full_round() {
                self.await_durable(self.previous_round_start).await?;
            }
        }
    }

    /// Returns `None` if the engine has stopped.
    async fn await_durable(&self, seqno: SeqNo) -> Option<()> {
        self.services.store.journal().await_at(self.entity.inbox.make_barrier(seqno)).await.ok()
    }

    /// Awaits the handler, and commits its result. It does not wait for that to be durable.
    async fn await_handler(&self, leased: &LeasedMessage, index: usize) {
        let lease = &leased.lease;
        let context = AsyncContext { services: self.services.clone(), lease: lease.clone() };
        let result = match Failure::catch(|| Ok(lease.options.routes.asynchronous[index](context)))
        {
            Ok(handler) => await_callback(handler, self.handle.await_revocation(lease)).await,
            Err(panic) => Some(Err(panic)),
        };
        let Some(result) = result else { return };
        let mut result: Result<Commit, _> = result.map_err(|it| lease.classify_failure(&it));
        let mut stage = move |context: &mut Context<'_>| match &mut result {
            Ok(commit) => commit.stage(context),
            Err(settlement) => {
                context.settle_with(settlement.clone());
                Ok(())
            }
        };
        let mode = if self.is_in_burst() { CommitMode::AsyncDeferred } else { CommitMode::Async };
        let abort_handle = Some(&self.handle.abort_handle);
        let commit = run_transaction_async(&self.services, mode, abort_handle, |tx| {
            run_handler(tx, leased, &mut stage)
        });
        if let Err(error) = commit.await.and_then(|commit| commit.result) {
            self.consumer().abandon_after_error(lease, &error);
        }
    }
}
