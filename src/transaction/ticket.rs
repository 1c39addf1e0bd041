//! A commit that has been applied, and may not be durable yet.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use super::{CommitMode, PendingCommit, Transaction, run_transaction};
use crate::error::{Error, Result};
use crate::journal::{Journal, SyncMode};
use crate::services::Services;

/// The result of a transaction, once it is durable. [`wait`](Self::wait) for it, or `.await` it on
/// any runtime. Dropping the ticket does not cancel the commit.
#[must_use = "the commit goes on, but only the ticket tells whether it succeeded"]
pub struct Ticket<T> {
    journal: Arc<Journal>,
    /// `None` once the future has returned it. An error is boxed, as callers hold thousands of
    /// tickets.
    commit: Option<PendingCommit<T, Box<Error>>>,
}

impl<T> Ticket<T> {
    pub(crate) fn new(journal: &Arc<Journal>, commit: PendingCommit<T, Error>) -> Self {
        Self { journal: journal.clone(), commit: Some(commit.map_err(Box::new)) }
    }

    /// Commits `work`, and leaves the sync to the flusher.
    #[inline]
    pub(crate) fn submit(
        services: &Arc<Services>,
        work: impl FnMut(&mut Transaction) -> Result<T>,
    ) -> Result<Self> {
        let commit = run_transaction(services, CommitMode::Ticket, None, work)?;
        Ok(Self::new(services.store.journal(), commit))
    }

    /// Blocks until the commit is durable, or has failed.
    pub fn wait(self) -> Result<T> {
        self.commit
            .ok_or(Error::Closed)?
            .map_err(|error| *error)
            .wait(&self.journal, SyncMode::Flusher)
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_ready(&self) -> bool {
        let poll = |commit: &PendingCommit<_, _>| self.journal.poll_at(commit.get_barrier(), None);
        self.commit.as_ref().is_none_or(|commit| poll(commit).is_ready())
    }
}

/// The value is never pinned.
impl<T> Unpin for Ticket<T> {}

impl<T> Future for Ticket<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        let barrier = self.commit.as_ref().ok_or(Error::Closed)?.get_barrier();
        let durable = std::task::ready!(self.journal.poll_at(barrier, Some(context.waker())));
        let commit = self.commit.take().ok_or(Error::Closed)?;
        Poll::Ready(commit.map_err(|error| *error).into_result(durable))
    }
}

impl<T> fmt::Debug for Ticket<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Ticket").field("is_ready", &self.is_ready()).finish()
    }
}
