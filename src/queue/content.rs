//! The stored form of an envelope, without its id and ordering key.
//!
//! ```text
//! | flags 1 | subject | deliver_at 8 | expires_at 8 | priority 1 | fairness key |
//! | header count | name, value ... | payload |
//! ```
//!
//! The flags select the five fields that follow them. The payload is the remainder.

use bytes::{Buf, Bytes};
use smol_str::SmolStr;

use crate::message::{Envelope, MessageId, Priority};
use crate::util::encoding::{Decoder, Encoder, flags};

#[inline]
pub(super) fn encode(envelope: &Envelope, out: &mut Vec<u8>) {
    let Envelope {
        subject, deliver_at, expires_at, headers, payload, priority, fairness_key, ..
    } = envelope;
    let has_priority = *priority != Priority::Normal;
    out.push(flags([
        subject.is_some(),
        deliver_at.is_some(),
        expires_at.is_some(),
        has_priority,
        fairness_key.is_some(),
    ]));
    if let Some(subject) = subject {
        out.put_field(subject.as_bytes());
    }
    if let Some(time) = deliver_at {
        out.put_time(*time);
    }
    if let Some(time) = expires_at {
        out.put_time(*time);
    }
    if has_priority {
        out.push(*priority as u8);
    }
    if let Some(key) = fairness_key {
        out.put_field(key.as_bytes());
    }
    out.put_varint(headers.len() as u64);
    for (name, value) in headers {
        out.put_field(name.as_bytes());
        out.put_field(value);
    }
    out.extend_from_slice(payload);
}

/// Returns the approximate number of bytes that [`encode`] writes.
#[inline]
pub(super) fn estimate_size(envelope: &Envelope) -> usize {
    envelope.header_bytes() + 2 * envelope.headers.len() + envelope.payload.len()
}

/// Returns `true` if both have the same content, with the payload at the same address.
pub(super) fn is_same(left: &Envelope, right: &Envelope) -> bool {
    std::ptr::eq(&*left.payload, &*right.payload)
        && (&left.subject, left.deliver_at, left.expires_at, &left.headers)
            == (&right.subject, right.deliver_at, right.expires_at, &right.headers)
        && (left.priority, &left.fairness_key) == (right.priority, &right.fairness_key)
}

/// Returns `None` if `bytes` is malformed. The payload and header values are slices of `bytes`.
#[inline]
pub(super) fn decode(
    id: MessageId,
    ordering_key: Option<SmolStr>,
    mut bytes: Bytes,
) -> Option<Envelope> {
    let mut envelope = Envelope::new(id, Bytes::new());
    let mut decoder = Decoder(&bytes);
    let mut decode = || {
        let [has_subject, is_scheduled, has_expiry, has_priority, has_fairness_key] =
            decoder.flags()?;
        envelope.subject =
            decoder.optional(has_subject, Decoder::text)?.map(|text| text.to_owned().into());
        envelope.deliver_at = decoder.optional(is_scheduled, Decoder::time)?;
        envelope.expires_at = decoder.optional(has_expiry, Decoder::time)?;
        if has_priority {
            envelope.priority = *Priority::ALL.get(usize::from(decoder.byte()?))?;
        }
        if has_fairness_key {
            envelope.fairness_key = Some(SmolStr::new(decoder.text()?));
        }
        for _ in 0..decoder.varint()? {
            envelope.headers.insert(decoder.text()?.to_owned(), bytes.slice_ref(decoder.field()?));
        }
        Some(bytes.len() - decoder.0.len())
    };
    let payload_offset = decode()?;
    bytes.advance(payload_offset);
    (envelope.payload, envelope.ordering_key) = (bytes, ordering_key);
    Some(envelope)
}
