//! The argument and the result of an async handler.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::{Cancellation, Context, LeaseState};
use crate::error::{Error, Result};
use crate::message::{Failure, InboxMessage, MessageId};
use crate::services::Services;
use crate::transaction::View;

/// The message that an [async handler](crate::Inbox::on_async) is working on. No transaction is
/// open: the handler returns its changes as a [`Commit`].
pub struct AsyncContext {
    pub(super) services: Arc<Services>,
    pub(super) lease: Arc<LeaseState>,
}

impl AsyncContext {
    /// The message.
    pub fn message(&self) -> &InboxMessage {
        &self.lease.message
    }

    /// The message's id. Use it as the idempotency key of an external call.
    pub fn id(&self) -> &MessageId {
        self.lease.message.id()
    }

    /// The attempt number, from 1.
    pub fn attempt(&self) -> u32 {
        self.lease.get_attempt()
    }

    /// Fires when the message is cancelled or the inbox begins to stop. In the second case the
    /// handler can still return and commit. Its future is dropped only when its lease ends.
    pub fn cancellation(&self) -> &Cancellation {
        &self.lease.cancellation
    }

    /// As [`Context::set_lease_timeout`].
    pub fn set_lease_timeout(&self, timeout: Duration) {
        self.lease.set_timeout(&self.services, timeout);
    }

    /// Reads the latest state, and returns the result once that state is durable. Unlike a
    /// snapshot, it includes the commit of the previous message with this ordering key.
    ///
    /// The state can change before the handler's [`Commit`], so check there what must still hold.
    pub async fn read<T>(&self, read: impl FnOnce(&View) -> Result<T>) -> Result<T> {
        self.services.runtime.check_open()?;
        let (result, seqno) = {
            let view = View::new(&self.services, self.services.store.read_latest());
            (read(&view), view.txn.store.seqno())
        };
        self.services
            .store
            .journal()
            .await_at(self.lease.entity.inbox.make_barrier(seqno))
            .await
            .map_err(Error::not_committed)?;
        result
    }
}

impl fmt::Debug for AsyncContext {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AsyncContext")
            .field("message", &self.lease.message)
            .field("attempt", &self.lease.get_attempt())
            .finish_non_exhaustive()
    }
}

type Stage = dyn FnMut(&mut Context<'_>) -> Result<(), Failure> + Send;

/// The state changes and sends that commit with an async handler's completion.
///
/// A handler with nothing to commit returns `Ok(())`, which converts to this.
#[must_use = "return the commit from the handler"]
pub struct Commit(Box<Stage>);

impl Commit {
    /// `stage` runs as a [blocking handler](crate::Inbox::on) does, but on the async runtime, so
    /// keep it short. After a conflict only `stage` runs again. If it fails, the attempt fails.
    pub fn new(
        stage: impl FnMut(&mut Context<'_>) -> Result<(), Failure> + Send + 'static,
    ) -> Self {
        Self(Box::new(stage))
    }

    pub(super) fn stage(&mut self, context: &mut Context<'_>) -> Result<(), Failure> {
        self.0(context)
    }
}

impl From<()> for Commit {
    fn from((): ()) -> Self {
        Self::new(|_| Ok(()))
    }
}

impl fmt::Debug for Commit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Commit").finish_non_exhaustive()
    }
}
