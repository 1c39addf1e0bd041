//! The argument of a batch handler.

use std::borrow::Borrow;
use std::fmt;
use std::ops::{Deref, DerefMut};

use crate::error::Result;
use crate::inbox::context::stage_directly;
use crate::inbox::{Cancellation, LeasedMessage, Settlement};
use crate::message::{Codec, Envelope, Failure, InboxMessage};
use crate::table::{Key, Table};
use crate::transaction::Transaction;

/// A [batch handler](crate::Inbox::on_batch)'s [`Transaction`], and the messages that it handles.
///
/// A message's index is that of its value in the handler's first argument. A method that is given
/// another index panics, which fails the call.
pub struct BatchContext<'a> {
    pub(super) tx: &'a mut Transaction,
    /// The messages of this call, each with its index in the whole batch.
    pub(super) messages: Vec<(usize, &'a LeasedMessage)>,
    /// The results other than completion, by index in the whole batch.
    pub(super) settlements: &'a mut [Option<Settlement>],
    /// Whether the handler has settled a message for which it may have staged changes.
    pub(super) has_exclusions: bool,
}

impl<'a> BatchContext<'a> {
    /// The message at `index`.
    pub fn message(&self, index: usize) -> &'a InboxMessage {
        &self.messages[index].1.lease.message
    }

    /// The attempt number of the message at `index`, from 1.
    pub fn attempt(&self, index: usize) -> u32 {
        self.messages[index].1.lease.get_attempt()
    }

    /// Fires when the batch's leases end, its only message is removed or the inbox stops. Long work
    /// should watch it.
    pub fn cancellation(&self) -> &'a Cancellation {
        &self.messages[0].1.lease.cancellation
    }

    /// Fails the message at `index` as a single handler's error would: a [`Reject`](crate::Reject)
    /// dead-letters it, and any other error retries it.
    ///
    /// If the call has staged anything, that is undone, and the handler is called again without the
    /// failed messages. So a failed message leaves no effect, even in a total.
    pub fn fail(&mut self, index: usize, error: impl Into<Failure>) {
        self.exclude(index, self.messages[index].1.lease.classify_failure(&error.into()));
    }

    /// [Defers](crate::Context::defer) the message at `index`. The rest of the batch is treated as
    /// after [`fail`](Self::fail).
    pub fn defer(&mut self, index: usize) {
        self.exclude(index, Settlement::Defer);
    }

    fn exclude(&mut self, index: usize, settlement: Settlement) {
        self.settlements[self.messages[index].0] = Some(settlement);
        self.has_exclusions = true;
    }

    /// Returns the value of each message. One that cannot be decoded fails, and leaves this call.
    pub(in crate::inbox) fn decode_all<T>(
        &mut self,
        decode: impl Fn(&InboxMessage) -> Result<T, Failure>,
    ) -> Vec<T> {
        let mut values = Vec::with_capacity(self.messages.len());
        self.messages.retain(|&(index, leased)| {
            let decoded =
                Failure::catch(|| decode(&leased.lease.message)).map(|it| values.push(it));
            self.settlements[index] = decoded.err().map(|it| leased.lease.classify_failure(&it));
            self.settlements[index].is_none()
        });
        values
    }
}

stage_directly!(BatchContext<'_>);

impl Deref for BatchContext<'_> {
    type Target = Transaction;

    fn deref(&self) -> &Transaction {
        self.tx
    }
}

impl DerefMut for BatchContext<'_> {
    fn deref_mut(&mut self) -> &mut Transaction {
        self.tx
    }
}

impl fmt::Debug for BatchContext<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BatchContext").field("len", &self.messages.len()).finish_non_exhaustive()
    }
}
