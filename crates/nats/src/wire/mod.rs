//! Encodes a message's metadata as NATS headers, and decodes it. The payload is not transformed.
//!
//! ```text
//! Nats-Msg-Id: subject:receiver:id                   for the broker's own deduplication
//! Onceward-Message: 1 1700000000000000 order-7/ship  the version, `sent_at` and the canonical id
//! Onceward-Subject, Onceward-Key, Onceward-Deliver-At, Onceward-Expires-At   if it has them
//! Onceward-Priority, Onceward-Fairness-Key                                   likewise
//! traceparent: ...                                   the envelope's headers, by name
//! ```
//!
//! Times are microseconds since the Unix epoch. The mandatory fields share one header, because each
//! header costs the client several allocations at both ends. A message without that header comes
//! from another publisher.

mod ack;
mod escape;
mod header_block;

use std::borrow::Cow;
use std::fmt::Write as _;

use async_nats::header::NATS_MESSAGE_ID;
use async_nats::{HeaderMap, HeaderName, HeaderValue, Subject};
use onceward::{
    BoxError, Bytes, Envelope, InboxMessage, MessageId, OutboxMessage, Priority, Timestamp, limits,
};

pub(crate) use self::ack::PublishAck;
pub(crate) use self::header_block::parse_header_block;

const VERSION: &str = "1";
/// The maximum length of the text before the id in [`MESSAGE_HEADER`].
const MAX_ID_PREFIX_BYTES: usize = "1 -9223372036854775808 ".len();

const MESSAGE_HEADER: &str = "Onceward-Message";
const SUBJECT_HEADER: &str = "Onceward-Subject";
const KEY_HEADER: &str = "Onceward-Key";
const DELIVER_AT_HEADER: &str = "Onceward-Deliver-At";
const EXPIRES_AT_HEADER: &str = "Onceward-Expires-At";
const PRIORITY_HEADER: &str = "Onceward-Priority";
const FAIRNESS_KEY_HEADER: &str = "Onceward-Fairness-Key";
const SINGLE_VALUE_HEADERS: [&str; 7] = [
    MESSAGE_HEADER,
    SUBJECT_HEADER,
    KEY_HEADER,
    DELIVER_AT_HEADER,
    EXPIRES_AT_HEADER,
    PRIORITY_HEADER,
    FAIRNESS_KEY_HEADER,
];

/// Returns the headers with which `send` is published to `subject`.
pub(crate) fn encode_headers(subject: &str, send: &OutboxMessage) -> HeaderMap {
    let mut headers = encode_headers_without_broker_id(send);
    headers.insert(NATS_MESSAGE_ID, encode_broker_id(subject, send));
    headers
}

/// Returns the headers of a send that the broker must not deduplicate.
pub(crate) fn encode_headers_without_broker_id(send: &OutboxMessage) -> HeaderMap {
    let encode_text = |text: &str| escape::encode_value(text.as_bytes());
    let encode_time = |time: Timestamp| time.as_micros().to_string();
    let priority = Some(send.priority()).filter(|&priority| priority != Priority::Normal);
    let mut headers = HeaderMap::new();
    for (name, value) in [
        (MESSAGE_HEADER, Some(encode_identity(send))),
        (SUBJECT_HEADER, send.subject().map(encode_text)),
        (KEY_HEADER, send.ordering_key().map(encode_text)),
        (DELIVER_AT_HEADER, send.deliver_at().map(encode_time)),
        (EXPIRES_AT_HEADER, send.expires_at().map(encode_time)),
        (PRIORITY_HEADER, priority.map(|priority| priority.to_string())),
        (FAIRNESS_KEY_HEADER, send.fairness_key().map(encode_text)),
    ] {
        if let Some(value) = value {
            headers.insert(HeaderName::from_static(name), value);
        }
    }
    for (name, value) in send.headers() {
        headers.insert(escape::encode_name(name), escape::encode_value(value));
    }
    headers
}

/// Returns the `Nats-Msg-Id`. The broker deduplicates per stream, which receivers can share.
fn encode_broker_id(subject: &str, send: &OutboxMessage) -> String {
    let parts = [subject, &send.receiver, send.id().as_str()];
    let mut joined = String::with_capacity(parts.iter().map(|part| part.len() + 1).sum());
    for part in parts {
        escape::append_token(&mut joined, part);
        joined.push(':');
    }
    joined.pop();
    joined
}

/// Returns the value of [`MESSAGE_HEADER`].
fn encode_identity(send: &OutboxMessage) -> String {
    let id = send.id().as_str();
    let mut value = String::with_capacity(MAX_ID_PREFIX_BYTES + id.len());
    let _ = write!(value, "{VERSION} {} ", send.sent_at.as_micros());
    escape::append_value(&mut value, id.as_bytes());
    value
}

/// A message as it is stored in a stream.
pub(crate) struct StoredMessage<'a> {
    pub(crate) stream: &'a str,
    pub(crate) sequence: u64,
    /// The time at which the broker stored the message, by the broker's clock.
    pub(crate) time: Timestamp,
    pub(crate) subject: &'a Subject,
    pub(crate) headers: Headers<'a>,
    pub(crate) payload: &'a Bytes,
}

#[derive(Clone, Copy)]
pub(crate) enum Headers<'a> {
    Parsed(Option<&'a HeaderMap>),
    /// A header block that the client cannot parse.
    Malformed(&'a [u8]),
}

impl StoredMessage<'_> {
    /// Returns the message to deliver. An error never includes a header's value.
    pub(crate) fn decode(&self) -> Result<InboxMessage, BoxError> {
        let message = match (self.headers, self.get_header(MESSAGE_HEADER)) {
            (Headers::Malformed(_), _) => return Err("the header block is malformed".into()),
            (_, None) => self.decode_plain()?,
            (_, Some(identity)) => self.decode_send(identity)?,
        };
        message.validate()?;
        Ok(message)
    }

    /// Returns an id that is unique to this entry. The time is included because a broker can reuse
    /// a sequence number.
    pub(crate) fn build_entry_id(&self) -> onceward::Result<MessageId> {
        MessageId::new(self.stream)?
            .child(self.sequence.to_string())?
            .child(self.time.as_micros().to_string())
    }

    /// Returns the parts of an undecodable message that fit the engine's limits, for a dead letter.
    pub(crate) fn to_partial_message(&self) -> onceward::Result<InboxMessage> {
        let payload = self.payload.slice(..self.payload.len().min(limits::VALUE));
        let subject = &self.subject.as_str()[..self.subject.floor_char_boundary(limits::NAME)];
        let without_headers =
            Envelope::new(self.build_entry_id()?, payload).with_subject(subject.to_owned());
        let with_headers = match self.headers {
            Headers::Parsed(_) => self.copy_raw_headers(without_headers.clone()),
            Headers::Malformed(block) => {
                without_headers.clone().with_header("Onceward-Raw-Headers", block.to_owned())
            }
        };
        Ok(if with_headers.validate().is_ok() { with_headers } else { without_headers }
            .sent_at(self.time))
    }

    fn decode_send(&self, identity: &str) -> Result<InboxMessage, BoxError> {
        let is_repeated = |(name, values): &(&str, &[HeaderValue])| {
            values.len() > 1 && SINGLE_VALUE_HEADERS.contains(name)
        };
        if let Some((name, values)) = self.iter_headers().find(is_repeated) {
            return Err(format!("header {name} has {} values, expected 1", values.len()).into());
        }
        let (id, sent_at) = decode_identity(identity)?;
        let mut envelope = Envelope::new(id, self.payload.clone())
            .with_deliver_at(self.decode_time_header(DELIVER_AT_HEADER)?)
            .with_expires_at(self.decode_time_header(EXPIRES_AT_HEADER)?);
        if let Some(subject) = self.decode_text_header(SUBJECT_HEADER)? {
            envelope = envelope.with_subject(subject.into_owned());
        }
        if let Some(key) = self.decode_text_header(KEY_HEADER)? {
            envelope = envelope.with_ordering_key(key);
        }
        if let Some(key) = self.decode_text_header(FAIRNESS_KEY_HEADER)? {
            envelope = envelope.with_fairness_key(key);
        }
        if let Some(name) = self.get_header(PRIORITY_HEADER) {
            let make_error = |_| format!("header {PRIORITY_HEADER} is not the name of a priority");
            envelope = envelope.with_priority(name.parse().map_err(make_error)?);
        }
        for (name, values) in self.iter_headers().filter(|(name, _)| !escape::is_reserved(name)) {
            let name = escape::decode_name(name)
                .ok_or_else(|| format!("header name {name:?} is not percent-encoded UTF-8"))?;
            if envelope.header(&name).is_some() {
                return Err(format!("two header names decode to {name:?}").into());
            }
            envelope = envelope.with_header(name, escape::decode_value(&join_values(values)));
        }
        Ok(envelope.sent_at(sent_at))
    }

    fn decode_plain(&self) -> Result<InboxMessage, BoxError> {
        let id = match self.get_header(NATS_MESSAGE_ID.as_ref()).filter(|id| !id.is_empty()) {
            // A `Nats-Msg-Id` is unique only within its stream.
            Some(id) => MessageId::new(self.stream)?.child(id)?,
            None => self.build_entry_id()?,
        };
        let envelope =
            Envelope::new(id, self.payload.clone()).with_subject(self.subject.to_string());
        Ok(self.copy_raw_headers(envelope).sent_at(self.time))
    }

    fn copy_raw_headers(&self, envelope: Envelope) -> Envelope {
        self.iter_headers().fold(envelope, |envelope, (name, values)| {
            envelope.with_header(name, join_values(values))
        })
    }

    fn header_map(&self) -> Option<&HeaderMap> {
        match self.headers {
            Headers::Parsed(map) => map,
            Headers::Malformed(_) => None,
        }
    }

    fn iter_headers(&self) -> impl Iterator<Item = (&str, &[HeaderValue])> {
        let headers = self.header_map().into_iter().flat_map(HeaderMap::iter);
        headers.map(|(name, values)| (name.as_ref(), values.as_slice()))
    }

    fn get_header(&self, name: &str) -> Option<&str> {
        // A message has few headers, and a map lookup would allocate and hash the name.
        let (_, values) = self.iter_headers().find(|(candidate, _)| *candidate == name)?;
        values.first().map(HeaderValue::as_str)
    }

    fn decode_text_header(&self, name: &str) -> Result<Option<Cow<'_, str>>, String> {
        let decode = |text| {
            escape::decode_text(text)
                .ok_or_else(|| format!("header {name} is not percent-encoded UTF-8"))
        };
        self.get_header(name).map(decode).transpose()
    }

    fn decode_time_header(&self, name: &str) -> Result<Option<Timestamp>, String> {
        let micros = self.get_header(name).map(str::parse).transpose();
        Ok(micros
            .map_err(|_| format!("header {name} is not a 64-bit integer"))?
            .map(Timestamp::from_micros))
    }
}

fn decode_identity(value: &str) -> Result<(MessageId, Timestamp), BoxError> {
    let mut parts = value.splitn(3, ' ');
    if parts.next() != Some(VERSION) {
        return Err(format!("header {MESSAGE_HEADER} does not begin with version {VERSION}").into());
    }
    let describe_invalid_part = |part| format!("header {MESSAGE_HEADER} has no valid {part}");
    let micros = parts
        .next()
        .and_then(|text| text.parse().ok())
        .ok_or_else(|| describe_invalid_part("time"))?;
    let id =
        parts.next().and_then(escape::decode_text).ok_or_else(|| describe_invalid_part("id"))?;
    Ok((id.parse()?, Timestamp::from_micros(micros)))
}

/// An envelope has one value for each name, so repeated values are joined as in HTTP.
fn join_values(values: &[HeaderValue]) -> String {
    values.iter().map(HeaderValue::as_str).collect::<Vec<_>>().join(", ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn send_headers_match_the_golden_encoding() {
        let envelope = Envelope::new("order 7/ship".parse::<MessageId>().unwrap(), "")
            .with_subject("order.*")
            .with_ordering_key("zoë")
            .with_fairness_key("tenant\n")
            .with_priority(Priority::High)
            .with_deliver_at(Timestamp::from_micros(-2))
            .with_expires_at(Timestamp::from_micros(3))
            .with_header("content-type", "text/plain; q=1")
            .with_header("Nats-Rollup", " all\r\n");
        let message = envelope.sent_at(Timestamp::from_micros(5));
        let headers = encode_headers("shop.in", &OutboxMessage::new("a:b", message.clone()));
        let mut lines: Vec<_> = headers
            .iter()
            .map(|(name, values)| format!("{name}: {}", join_values(values)))
            .collect();
        lines.sort();
        let expected = [
            "Nats%2DRollup: %20all%0D%0A",
            "Nats-Msg-Id: shop.in:a%3Ab:order%207/ship",
            "Onceward-Deliver-At: -2",
            "Onceward-Expires-At: 3",
            "Onceward-Fairness-Key: tenant%0A",
            "Onceward-Key: zo%C3%AB",
            "Onceward-Message: 1 5 order 7/ship",
            "Onceward-Priority: high",
            "Onceward-Subject: order.*",
            "content-type: text/plain; q=1",
        ];
        assert_eq!(lines, expected);

        let stored = StoredMessage {
            stream: "shop",
            sequence: 1,
            time: Timestamp::from_micros(0),
            subject: &"shop.in".into(),
            headers: Headers::Parsed(Some(&headers)),
            payload: message.payload(),
        };
        assert_eq!(stored.decode().unwrap(), message);
    }
}
