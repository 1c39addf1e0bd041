//! The final results of messages.

use std::fmt;

use bytes::Bytes;

use super::Reject;
use crate::util::encoding::{Decoder, Encoder};

/// The final result of a send, with which it is removed from the outbox.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The receiver accepted the message.
    Delivered {
        /// The receiver's reply, such as a charge id. It is empty if there was none.
        reply: Bytes,
    },
    /// The receiver permanently rejected the message. It is kept as a dead letter.
    Rejected {
        /// The receiver's reason and code.
        reject: Reject,
        /// The body of the receiver's reply.
        reply: Bytes,
    },
    /// The engine stopped retrying. **The receiver may have accepted the message.** It is kept as a
    /// dead letter.
    DeadLettered(DeadReason),
    /// The application withdrew the send. An attempt in flight may still be delivered.
    Withdrawn,
}

impl Outcome {
    /// Returns `true` if the receiver is known to have accepted the message.
    pub fn is_delivered(&self) -> bool {
        matches!(self, Self::Delivered { .. })
    }

    pub(crate) fn dead_reason(&self) -> Option<DeadReason> {
        match self {
            Self::Rejected { reject, .. } => Some(DeadReason::Rejected(reject.clone())),
            Self::DeadLettered(reason) => Some(reason.clone()),
            Self::Delivered { .. } | Self::Withdrawn => None,
        }
    }

    pub(crate) fn encode(&self, out: &mut Vec<u8>) {
        match self {
            Self::Delivered { reply } => {
                out.push(0);
                out.put_field(reply);
            }
            Self::Rejected { reject, reply } => {
                out.push(1);
                reject.encode(out);
                out.put_field(reply);
            }
            Self::DeadLettered(reason) => {
                out.push(2);
                reason.encode(out);
            }
            Self::Withdrawn => out.push(3),
        }
    }

    pub(crate) fn decode(decoder: &mut Decoder<'_>) -> Option<Self> {
        let reply = |decoder: &mut Decoder<'_>| decoder.field().map(Bytes::copy_from_slice);
        match decoder.byte()? {
            0 => Some(Self::Delivered { reply: reply(decoder)? }),
            1 => Some(Self::Rejected { reject: Reject::decode(decoder)?, reply: reply(decoder)? }),
            2 => DeadReason::decode(decoder).map(Self::DeadLettered),
            3 => Some(Self::Withdrawn),
            _ => None,
        }
    }
}

/// Why a message became a dead letter.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeadReason {
    /// A handler, a sink or the receiver rejected it, or its payload could not be decoded.
    Rejected(Reject),
    /// Its retry timeout or its attempt limit was reached. A send may have been accepted.
    RetriesExhausted,
    /// It was still pending at its `expires_at`. A send may have been accepted.
    PastExpiry,
    /// It is older than the receiver's deduplication window. It may have been accepted.
    TooOld,
    /// The process crashed repeatedly while handling it.
    Poison,
    /// Its destination was removed. It may have been accepted.
    DestinationRemoved,
    /// No source provided its envelope. An earlier attempt may have been accepted.
    NoSource,
    /// It was published, but the topic had no subscriber before its timeout.
    NoSubscriber,
    /// It was the oldest publish in a topic's buffer when that overflowed.
    Overflow,
    /// The receiver reported success, but its reply could not be read, for the given cause.
    /// A replay repeats the request.
    UnreadableReply(String),
}

impl DeadReason {
    const UNREADABLE_REPLY_CODE: u8 = 128;

    /// The variants without fields, in the order of their stored codes, from 1.
    const UNIT_VARIANTS: [Self; 8] = [
        Self::RetriesExhausted,
        Self::PastExpiry,
        Self::TooOld,
        Self::Poison,
        Self::DestinationRemoved,
        Self::NoSource,
        Self::NoSubscriber,
        Self::Overflow,
    ];

    /// Returns the reason as one lower-case word, such as `rejected` or `retries_exhausted`.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Rejected(_) => "rejected",
            Self::RetriesExhausted => "retries_exhausted",
            Self::PastExpiry => "past_expiry",
            Self::TooOld => "too_old",
            Self::Poison => "poison",
            Self::DestinationRemoved => "destination_removed",
            Self::NoSource => "no_source",
            Self::NoSubscriber => "no_subscriber",
            Self::Overflow => "overflow",
            Self::UnreadableReply(_) => "unreadable_reply",
        }
    }

    pub(crate) fn encode(&self, out: &mut Vec<u8>) {
        if let Self::UnreadableReply(cause) = self {
            out.push(Self::UNREADABLE_REPLY_CODE);
            return out.put_field(cause.as_bytes());
        }
        out.push(
            Self::UNIT_VARIANTS
                .iter()
                .position(|variant| variant == self)
                .map_or(0, |index| index as u8 + 1),
        );
        if let Self::Rejected(reject) = self {
            reject.encode(out);
        }
    }

    pub(crate) fn decode(decoder: &mut Decoder<'_>) -> Option<Self> {
        match decoder.byte()? {
            0 => Reject::decode(decoder).map(Self::Rejected),
            Self::UNREADABLE_REPLY_CODE => Some(Self::UnreadableReply(decoder.text()?.to_owned())),
            code => Self::UNIT_VARIANTS.get(usize::from(code) - 1).cloned(),
        }
    }
}

impl fmt::Display for DeadReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Rejected(reject) => write!(f, "rejected: {reject}"),
            Self::UnreadableReply(cause) => write!(f, "{}: {cause}", self.name()),
            variant => f.write_str(variant.name()),
        }
    }
}
