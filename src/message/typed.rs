//! Messages with typed payloads.

use std::fmt;
use std::marker::PhantomData;

use super::{Codec, Envelope, MessageId, MessagePack, encode_error, limits};
use crate::error::{Error, Result};

/// Binds a subject to a type and a codec.
///
/// ```
/// # use onceward::{MessageId, MessageType};
/// const RESTOCK: MessageType<(String, u64)> = MessageType::new("stock.add");
///
/// let envelope = RESTOCK.envelope(MessageId::new("delivery-1")?, &("pen".into(), 40))?;
/// assert_eq!(RESTOCK.decode(&envelope)?.1, 40);
/// # Ok::<(), onceward::Error>(())
/// ```
pub struct MessageType<T: ?Sized, C = MessagePack> {
    subject: &'static str,
    types: PhantomData<fn(&T, C)>,
}

impl<T: ?Sized, C: Codec<T>> MessageType<T, C> {
    /// Creates the message type for `subject`.
    pub const fn new(subject: &'static str) -> Self {
        Self { subject, types: PhantomData }
    }

    /// Returns the subject.
    pub const fn subject(self) -> &'static str {
        self.subject
    }

    /// Returns `true` if `envelope` has this subject.
    pub fn matches(self, envelope: &Envelope) -> bool {
        envelope.subject() == Some(self.subject)
    }

    /// Creates an envelope with this subject and the encoded `value` as its payload.
    pub fn envelope(self, id: impl Into<MessageId>, value: &T) -> Result<Envelope> {
        let mut payload = Vec::with_capacity(128);
        C::encode(value, &mut payload).map_err(|cause| encode_error(self.subject, cause))?;
        limits::check("payload", payload.len(), limits::VALUE)?;
        Ok(Envelope::new(id, payload).with_subject(self.subject))
    }

    /// Decodes the payload of `envelope`.
    pub fn decode(self, envelope: &Envelope) -> Result<C::Decoded> {
        C::decode(envelope.payload()).map_err(|cause| Error::decode(self.subject, cause))
    }
}

impl<T: ?Sized, C> Clone for MessageType<T, C> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T: ?Sized, C> Copy for MessageType<T, C> {}

impl<T: ?Sized, C> fmt::Debug for MessageType<T, C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("MessageType").field(&self.subject).finish()
    }
}
