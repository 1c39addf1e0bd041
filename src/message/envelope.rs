//! The envelope, and the inbox and outbox messages that wrap it.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use bytes::Bytes;
use smol_str::SmolStr;

use super::{MessageId, Priority, Timestamp, limits};
use crate::error::{Result, require_option};

/// A message's id, payload and delivery options.
///
/// ```
/// # use onceward::{Envelope, MessageId};
/// let envelope = Envelope::new(MessageId::new("order-7")?, "two pens")
///     .with_subject("order.place")
///     .with_ordering_key("customer-3");
/// assert_eq!(envelope.subject(), Some("order.place"));
/// # Ok::<(), onceward::Error>(())
/// ```
#[derive(Clone, PartialEq, Eq)]
#[must_use]
pub struct Envelope {
    pub(crate) id: MessageId,
    pub(crate) payload: Bytes,
    pub(crate) subject: Option<Cow<'static, str>>,
    pub(crate) headers: BTreeMap<String, Bytes>,
    pub(crate) deliver_at: Option<Timestamp>,
    pub(crate) expires_at: Option<Timestamp>,
    pub(crate) ordering_key: Option<SmolStr>,
    pub(crate) fairness_key: Option<SmolStr>,
    pub(crate) priority: Priority,
}

impl Envelope {
    /// Creates an envelope with only an id and a payload.
    pub fn new(id: impl Into<MessageId>, payload: impl Into<Bytes>) -> Self {
        Self {
            id: id.into(),
            payload: payload.into(),
            subject: None,
            headers: BTreeMap::new(),
            deliver_at: None,
            expires_at: None,
            ordering_key: None,
            fairness_key: None,
            priority: Priority::Normal,
        }
    }

    /// Sets the subject: the message type, which selects the handler.
    pub fn with_subject(mut self, subject: impl Into<Cow<'static, str>>) -> Self {
        self.subject = Some(subject.into());
        self
    }

    /// Sets a header, replacing any with the same name.
    pub fn with_header(mut self, name: impl Into<String>, value: impl Into<Bytes>) -> Self {
        self.headers.insert(name.into(), value.into());
        self
    }

    /// Schedules the message: it is not handled before `time`.
    pub fn with_deliver_at(mut self, time: impl Into<Option<Timestamp>>) -> Self {
        self.deliver_at = time.into();
        self
    }

    /// Dead-letters the message if it is still pending at this time.
    pub fn with_expires_at(mut self, time: impl Into<Option<Timestamp>>) -> Self {
        self.expires_at = time.into();
        self
    }

    /// Sets the ordering key. Messages that share one are handled, or sent, one at a time and in
    /// order.
    pub fn with_ordering_key(mut self, key: impl AsRef<str>) -> Self {
        self.ordering_key = Some(SmolStr::new(key));
        self
    }

    /// Sets the priority in the inbox that receives the message. An outbox only carries it.
    pub fn with_priority(mut self, priority: Priority) -> Self {
        self.priority = priority;
        self
    }

    /// Sets the fairness key, such as a tenant. An inbox takes one message from each key in turn, so
    /// one key's backlog does not delay the others. An outbox only carries it.
    pub fn with_fairness_key(mut self, key: impl AsRef<str>) -> Self {
        self.fairness_key = Some(SmolStr::new(key));
        self
    }

    /// Converts this to a message for an inbox. Use the same `sent_at` for every redelivery.
    pub fn sent_at(self, sent_at: Timestamp) -> InboxMessage {
        InboxMessage { envelope: self, sent_at }
    }

    /// Returns the id.
    pub fn id(&self) -> &MessageId {
        &self.id
    }

    /// Returns the payload, which is opaque to the engine.
    pub fn payload(&self) -> &Bytes {
        &self.payload
    }

    /// Returns the subject: the message type.
    pub fn subject(&self) -> Option<&str> {
        self.subject.as_deref()
    }

    /// Returns the value of the header `name`, which is case-sensitive.
    pub fn header(&self, name: &str) -> Option<&[u8]> {
        self.headers.get(name).map(Bytes::as_ref)
    }

    /// Returns all headers, sorted by name.
    pub fn headers(&self) -> impl ExactSizeIterator<Item = (&str, &[u8])> {
        self.headers.iter().map(|(name, value)| (name.as_str(), value.as_ref()))
    }

    /// Returns the time for which the message is scheduled, if any.
    pub fn deliver_at(&self) -> Option<Timestamp> {
        self.deliver_at
    }

    /// Returns the time at which the message is dead-lettered if it is still pending.
    pub fn expires_at(&self) -> Option<Timestamp> {
        self.expires_at
    }

    /// Returns the ordering key.
    pub fn ordering_key(&self) -> Option<&str> {
        self.ordering_key.as_deref()
    }

    /// Returns the priority.
    pub fn priority(&self) -> Priority {
        self.priority
    }

    /// Returns the fairness key.
    pub fn fairness_key(&self) -> Option<&str> {
        self.fairness_key.as_deref()
    }

    /// Checks the envelope against the [`limits`], as the engine does before it stages one.
    #[inline]
    pub fn validate(&self) -> Result<()> {
        self.id.check_size()?;
        limits::check("payload", self.payload.len(), limits::VALUE)?;
        limits::check("subject", self.subject().map_or(0, str::len), limits::NAME)?;
        limits::check("ordering key", self.ordering_key().map_or(0, str::len), limits::NAME)?;
        limits::check("fairness key", self.fairness_key().map_or(0, str::len), limits::NAME)?;
        limits::check("set of headers", self.header_bytes(), limits::HEADERS)
    }

    /// Fails if it has a `deliver_at`, which the method `caller` would otherwise ignore.
    pub(crate) fn check_unscheduled(&self, caller: &str) -> Result<()> {
        require_option(self.deliver_at.is_none(), || {
            format!("the envelope {:?} has a `deliver_at`, which `{caller}` sets itself", self.id)
        })
    }

    /// Returns the total size of the header names and values.
    #[inline]
    pub(crate) fn header_bytes(&self) -> usize {
        let size = || self.headers().map(|(name, value)| name.len() + value.len()).sum();
        if self.headers.is_empty() { 0 } else { size() }
    }
}

/// Omits the payload and the header values, which may be secret.
impl fmt::Debug for Envelope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Envelope")
            .field("id", &self.id)
            .field("subject", &self.subject)
            .field("payload", &format_args!("{} bytes", self.payload.len()))
            .field("headers", &self.headers.keys())
            .field("deliver_at", &self.deliver_at)
            .field("expires_at", &self.expires_at)
            .field("ordering_key", &self.ordering_key)
            .field("fairness_key", &self.fairness_key)
            .field("priority", &self.priority)
            .finish()
    }
}

/// An envelope with its send time, as delivered to an inbox. [`Envelope::sent_at`] creates one.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct InboxMessage {
    /// The message.
    pub envelope: Envelope,
    /// The time of the first send. The id is deduplicated for one window from this time.
    pub sent_at: Timestamp,
}

impl Deref for InboxMessage {
    type Target = Envelope;

    fn deref(&self) -> &Envelope {
        &self.envelope
    }
}

/// An outgoing message, with its receiver.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct OutboxMessage {
    /// The name of the destination or inbox.
    pub receiver: Arc<str>,
    /// The message to deliver. Its `sent_at` is the same for every attempt.
    pub message: InboxMessage,
}

impl OutboxMessage {
    /// Creates a message for `receiver`, for example to test a transport.
    pub fn new(receiver: impl Into<Arc<str>>, message: InboxMessage) -> Self {
        Self { receiver: receiver.into(), message }
    }
}

impl Deref for OutboxMessage {
    type Target = InboxMessage;

    fn deref(&self) -> &InboxMessage {
        &self.message
    }
}
