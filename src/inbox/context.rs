//! The arguments of a handler and of a sink.

use std::borrow::Borrow;
use std::fmt;
use std::ops::{Deref, DerefMut};
use std::time::Duration;

use super::{Cancellation, LeaseState, Settlement};
use crate::error::Result;
use crate::message::{Answer, Codec, Envelope, InboxMessage, MessageId, MessageType, Reject};
use crate::table::{Key, Table};
use crate::transaction::Transaction;

/// A transaction and the message that it is for. A sink receives this, and a handler a [`Context`].
#[derive(Debug)]
pub struct MessageContext<'a> {
    pub(super) tx: &'a mut Transaction,
    pub(super) message: &'a InboxMessage,
}

impl<'a> MessageContext<'a> {
    /// The message.
    pub fn message(&self) -> &'a InboxMessage {
        self.message
    }

    /// The message's id. Derive the ids of sends from it, so that they are deduplicated too.
    pub fn id(&self) -> &'a MessageId {
        self.message.id()
    }

    /// Sends the reply to this message. Its id is this one's plus `result`.
    pub fn reply<T: ?Sized, C: Codec<T>>(
        &mut self,
        to: &str,
        kind: MessageType<T, C>,
        value: &T,
    ) -> Result<()> {
        self.tx.reply_to(self.message.id(), to, kind, value)
    }
}

impl Deref for MessageContext<'_> {
    type Target = Transaction;

    fn deref(&self) -> &Transaction {
        self.tx
    }
}

impl DerefMut for MessageContext<'_> {
    fn deref_mut(&mut self) -> &mut Transaction {
        self.tx
    }
}

/// Defines these methods on the context itself. Through `DerefMut`, their arguments could not
/// borrow it.
macro_rules! stage_directly {
    ($Context:ty) => {
        impl $Context {
            /// As [`Transaction::send`].
            pub fn send(&mut self, to: &str, envelope: impl Borrow<Envelope>) -> Result<()> {
                Transaction::send(self, to, envelope)
            }

            /// As [`Transaction::put`].
            pub fn put<K: Key + ?Sized, V: ?Sized, C: Codec<V>>(
                &mut self,
                table: Table<'_, K, V, C>,
                key: &K,
                value: &V,
            ) -> Result<()> {
                Transaction::put(self, table, key, value)
            }
        }
    };
}

pub(super) use stage_directly;

stage_directly!(MessageContext<'_>);
stage_directly!(Context<'_>);

/// A sink's result for a message.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SinkAnswer {
    /// The sink's writes commit, and the id is recorded.
    Accepted,
    /// The sink has processed the message before. Its writes are undone.
    Duplicate,
    /// The sink cannot process the message now. Its writes are undone.
    Backpressured,
    /// The sink's writes commit, the message is dead-lettered, and every duplicate gets this answer
    /// too. To undo the writes instead, fail with the [`Reject`].
    DeadLettered(Reject),
}

impl From<SinkAnswer> for Answer {
    fn from(answer: SinkAnswer) -> Self {
        match answer {
            SinkAnswer::Accepted => Self::Accepted,
            SinkAnswer::Duplicate => Self::Duplicate,
            SinkAnswer::Backpressured => Self::Backpressured,
            SinkAnswer::DeadLettered(reject) => Self::DeadLettered(reject),
        }
    }
}

/// What happens to the writes of a handler that has returned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum HandlerWrites {
    Commit,
    Discard,
}

/// A handler's [`Transaction`], and the message that it is handling.
///
/// It is borrowed for the call, so nothing can be staged after the handler has returned:
///
/// ```compile_fail,E0521
/// # use onceward::{Envelope, Inbox};
/// Inbox::new("orders").on_any(|message, context| {
///     let envelope = message.envelope.clone();
///     std::thread::spawn(move || context.send("audit", envelope));
///     Ok(())
/// });
/// ```
pub struct Context<'a> {
    pub(super) inner: MessageContext<'a>,
    pub(super) attempt: u32,
    pub(super) lease: &'a LeaseState,
    /// The settlement that the handler has chosen, if any.
    pub(super) settled: Option<(Settlement, HandlerWrites)>,
}

impl<'a> Context<'a> {
    /// The attempt number, from 1. A conflict runs the handler again as the same attempt.
    pub fn attempt(&self) -> u32 {
        self.attempt
    }

    /// Fires when the lease ends or the inbox stops. Long work should watch it.
    pub fn cancellation(&self) -> &'a Cancellation {
        &self.lease.cancellation
    }

    /// Makes this call's lease end `timeout` from now, which may be earlier or later than the
    /// inbox's options would.
    pub fn set_lease_timeout(&self, timeout: Duration) {
        self.lease.set_timeout(self.services(), timeout);
    }

    /// Completes the message when the handler returns `Ok`. Needed only without `auto_complete`.
    pub fn complete(&mut self) {
        self.settled = Some((Settlement::Complete, HandlerWrites::Commit));
    }

    /// Defers the message when the handler returns `Ok`: it stays pending and is not handled until
    /// it is [recalled](Transaction::recall). The handler's writes are undone.
    pub fn defer(&mut self) {
        self.settled = Some((Settlement::Defer, HandlerWrites::Discard));
    }

    pub(super) fn settle_as(&mut self, answer: SinkAnswer) {
        self.settled = Some(match answer {
            SinkAnswer::Accepted => (Settlement::Complete, HandlerWrites::Commit),
            SinkAnswer::Duplicate => (Settlement::Complete, HandlerWrites::Discard),
            SinkAnswer::Backpressured => (Settlement::RetryUncounted, HandlerWrites::Discard),
            SinkAnswer::DeadLettered(reject) => (Settlement::Reject(reject), HandlerWrites::Commit),
        });
    }

    /// Ends a call that has failed before its transaction began.
    pub(super) fn settle_with(&mut self, settlement: Settlement) {
        self.settled = Some((settlement, HandlerWrites::Discard));
    }
}

impl fmt::Debug for Context<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context")
            .field("inner", &self.inner)
            .field("attempt", &self.attempt)
            .finish_non_exhaustive()
    }
}

impl<'a> Deref for Context<'a> {
    type Target = MessageContext<'a>;

    fn deref(&self) -> &MessageContext<'a> {
        &self.inner
    }
}

impl DerefMut for Context<'_> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.inner
    }
}
