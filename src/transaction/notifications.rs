//! In-memory effects of a commit that the application requests: notifications and incidents.

use bytes::Bytes;

use super::{PostCommitAction, Transaction, Watch};
use crate::error::Result;
use crate::message::{MessageId, Outcome, limits};
use crate::runtime::Action;

impl Transaction {
    /// Returns a [`Watch`] for the payload of the next [`notify`](Self::notify) with this `inbox`
    /// and `key`. Read the awaited state in the same transaction, so that no change is missed.
    pub fn watch_notification(&mut self, inbox: &str, key: &MessageId) -> Result<Watch<Bytes>> {
        let entity = self.services().catalog.get_inbox(inbox)?;
        Ok(self.add_watch(&entity.inbox.queue, key, |outcome| match outcome {
            Outcome::Delivered { reply } => reply,
            _ => Bytes::new(),
        }))
    }

    /// Passes `payload` to the [watches](Self::watch_notification) of `inbox` and `key`, once this
    /// transaction is durable. Nothing is stored, and `inbox` only scopes the key.
    pub fn notify(
        &mut self,
        inbox: &str,
        key: &MessageId,
        payload: impl Into<Bytes>,
    ) -> Result<()> {
        let entity = self.services().catalog.get_inbox(inbox)?;
        let outcome = Outcome::Delivered { reply: payload.into() };
        self.notify_watchers(&entity.inbox.queue, key, &outcome);
        Ok(())
    }

    /// Logs `error` and passes it to [`on_error`](crate::Builder::on_error), once this transaction
    /// is durable. It is for a handler that records a failure and still commits.
    pub fn report_error(&mut self, inbox: &str, id: &MessageId, error: impl Into<String>) {
        let error = limits::truncate_reason(error.into());
        self.add_action(PostCommitAction::ReportError(
            inbox.into(),
            Action::Handle,
            id.clone(),
            error,
        ));
    }
}
