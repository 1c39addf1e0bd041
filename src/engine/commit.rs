//! The commit entry points: blocking, pipelined, non-blocking and async.

use std::borrow::Borrow;

use super::Engine;
use crate::error::{Error, Result};
use crate::message::{Answer, InboxMessage};
use crate::store::SyncMode;
use crate::transaction::{CommitMode, Ticket, Transaction, run_transaction, run_transaction_async};

impl Engine {
    /// Runs a transaction, and returns its result once that is durable.
    ///
    /// If `work` fails or panics, its changes are discarded. If it conflicts with another commit,
    /// it is run again, so it should have no side effects. To bound memory use, a transaction of
    /// tens of MiB may also wait for its checkpoint.
    pub fn transact<T>(&self, work: impl FnMut(&mut Transaction) -> Result<T>) -> Result<T> {
        self.transact_with(work)
    }

    /// Like [`transact`](Self::transact), but with the application's error type.
    pub fn transact_with<T, E: From<Error>>(
        &self,
        work: impl FnMut(&mut Transaction) -> Result<T, E>,
    ) -> Result<T, E> {
        let store = &self.services.store;
        let commit = run_transaction(&self.services, CommitMode::Blocking, None, work)?;
        if commit.has_written {
            store.wait_if_oversized(commit.seqno);
        }
        commit.wait(store.journal(), SyncMode::Caller)
    }

    /// Runs a transaction without waiting for the sync, and returns a [`Ticket`] (a future) for its
    /// result. It blocks only during a write stall, when too much data is waiting to be written.
    pub fn submit<T>(&self, work: impl FnMut(&mut Transaction) -> Result<T>) -> Result<Ticket<T>> {
        Ticket::submit(&self.services, work)
    }

    /// Like [`submit`](Self::submit), but fails with [`Error::Busy`] instead of blocking.
    pub fn try_submit<T>(
        &self,
        work: impl FnMut(&mut Transaction) -> Result<T>,
    ) -> Result<Ticket<T>> {
        Ok(Ticket::new(
            self.services.store.journal(),
            run_transaction(&self.services, CommitMode::Try, None, work)?,
        ))
    }

    /// Like [`submit`](Self::submit), but awaits the end of a write stall instead of blocking.
    pub async fn submit_async<T>(
        &self,
        work: impl FnMut(&mut Transaction) -> Result<T>,
    ) -> Result<Ticket<T>> {
        let commit = run_transaction_async(&self.services, CommitMode::Async, None, work).await?;
        Ok(Ticket::new(self.services.store.journal(), commit))
    }

    /// Like [`transact_with`](Self::transact_with), but awaits the sync instead of blocking. If the
    /// future is dropped, the transaction commits either fully or not at all.
    pub async fn transact_with_async<T, E: From<Error>>(
        &self,
        work: impl FnMut(&mut Transaction) -> Result<T, E>,
    ) -> Result<T, E> {
        let commit = run_transaction_async(&self.services, CommitMode::Awaited, None, work).await?;
        let barrier = commit.get_barrier();
        commit.into_result(self.services.store.journal().await_at(barrier).await)
    }

    /// Like [`transact`](Self::transact), but awaits the sync instead of blocking. If the future is
    /// dropped, the transaction commits either fully or not at all.
    pub async fn transact_async<T>(
        &self,
        work: impl FnMut(&mut Transaction) -> Result<T>,
    ) -> Result<T> {
        self.transact_with_async(work).await
    }

    /// Delivers `message` to `inbox`, and returns the answer once that is durable. It does not run
    /// a handler. After an error, it is always safe to deliver the same message again.
    pub fn deliver(&self, inbox: &str, message: impl Borrow<InboxMessage>) -> Result<Answer> {
        self.transact(|tx| tx.deliver(inbox, message.borrow()))
    }

    /// Like [`deliver`](Self::deliver), but returns a [`Ticket`] without waiting for the sync.
    pub fn submit_delivery(
        &self,
        inbox: &str,
        message: impl Borrow<InboxMessage>,
    ) -> Result<Ticket<Answer>> {
        self.submit(|tx| tx.deliver(inbox, message.borrow()))
    }

    /// Like [`deliver`](Self::deliver), but awaits the sync instead of blocking.
    pub async fn deliver_async(
        &self,
        inbox: &str,
        message: impl Borrow<InboxMessage>,
    ) -> Result<Answer> {
        self.transact_async(move |tx| tx.deliver(inbox, message.borrow())).await
    }

    /// Writes all commits from the journal to the index now. The engine checkpoints automatically;
    /// call this to shorten the next recovery, or to measure a checkpoint.
    pub fn checkpoint(&self) -> Result<()> {
        self.services.store.checkpoint()
    }
}
