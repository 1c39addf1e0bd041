//! The NATS wire format: headers, their escaping, and publish acknowledgements.

#![no_main]

// The module is private to its crate, and imports nothing else from that crate.
#[path = "../../crates/nats/src/wire/mod.rs"]
mod wire;

use arbitrary::Arbitrary;
use async_nats::HeaderMap;
use onceward::{Bytes, Envelope, InboxMessage, MessageId, OutboxMessage, Timestamp};
use serde_json::Value;

use crate::wire::{Headers, PublishAck, StoredMessage};

#[derive(Arbitrary, Debug)]
enum Input<'a> {
    /// A send, and the subject, receiver and id of a second one.
    Send(SendFields<'a>, [&'a str; 3]),
    /// Whether the block begins with a valid `Onceward-Message`, and its remaining bytes.
    HeaderBlock(bool, &'a [u8]),
    Ack(&'a [u8]),
}

#[derive(Arbitrary, Debug)]
struct SendFields<'a> {
    /// The NATS subject, the receiver and the id.
    route: [&'a str; 3],
    subject: Option<&'a str>,
    ordering_key: Option<&'a str>,
    sent_at: i64,
    deliver_at: Option<i64>,
    expires_at: Option<i64>,
    headers: Vec<(&'a str, &'a [u8])>,
}

impl SendFields<'_> {
    fn to_message(&self, id: &str) -> Option<InboxMessage> {
        let mut envelope = Envelope::new(id.parse::<MessageId>().ok()?, Bytes::new())
            .with_deliver_at(self.deliver_at.map(Timestamp::from_micros))
            .with_expires_at(self.expires_at.map(Timestamp::from_micros));
        if let Some(subject) = self.subject {
            envelope = envelope.with_subject(subject.to_owned());
        }
        if let Some(key) = self.ordering_key {
            envelope = envelope.with_ordering_key(key);
        }
        for &(name, value) in &self.headers {
            envelope = envelope.with_header(name, value.to_vec());
        }
        envelope.validate().ok()?;
        Some(envelope.sent_at(Timestamp::from_micros(self.sent_at)))
    }

    fn encode(&self, [subject, receiver, id]: [&str; 3]) -> Option<HeaderMap> {
        Some(wire::encode_headers(subject, &OutboxMessage::new(receiver, self.to_message(id)?)))
    }
}

/// Serializes headers as the client does.
fn serialize_headers(headers: &HeaderMap) -> String {
    let mut block = String::from("NATS/1.0\r\n");
    for (name, values) in headers.iter() {
        for value in values {
            block += &format!("{name}: {value}\r\n");
        }
    }
    block + "\r\n"
}

/// Decodes a block. For any content, the result or its dead letter is within the engine's limits.
fn decode_block(block: &[u8]) -> Option<InboxMessage> {
    let parsed = wire::parse_header_block(block);
    let stored = StoredMessage {
        stream: "stream",
        sequence: 1,
        time: Timestamp::from_micros(0),
        subject: &"subject".into(),
        headers: parsed
            .as_ref()
            .map_or(Headers::Malformed(block), |map| Headers::Parsed(Some(map))),
        payload: &Bytes::new(),
    };
    stored.to_partial_message().unwrap().validate().unwrap();
    let message = stored.decode().ok()?;
    message.validate().unwrap();
    Some(message)
}

fn check_send(send: &SendFields<'_>, other_route: [&str; 3]) {
    let Some(headers) = send.encode(send.route) else { return };
    let block = serialize_headers(&headers);
    assert_eq!(decode_block(block.as_bytes()), send.to_message(send.route[2]));
    // Some servers search the whole block for their own headers.
    assert_eq!(block.to_ascii_lowercase().matches("nats-").count(), 1, "{block}");

    if let Some(other) = send.encode(other_route) {
        let is_same_id = headers.get("Nats-Msg-Id") == other.get("Nats-Msg-Id");
        assert_eq!(is_same_id, send.route == other_route);
    }
}

/// A decoded message is unchanged when it is forwarded.
fn check_header_block(block: &[u8]) {
    if let Some(message) = decode_block(block) {
        let headers =
            wire::encode_headers("subject", &OutboxMessage::new("receiver", message.clone()));
        assert_eq!(decode_block(serialize_headers(&headers).as_bytes()), Some(message));
    }
}

/// A send is retired only by a reply that has a stream, a positive sequence and no error.
fn check_ack(payload: &[u8]) {
    if let PublishAck::Stored { stream } | PublishAck::Duplicate { stream, .. } =
        PublishAck::parse(payload)
        // The parser skips unknown fields, which may exceed the depth or range of a `Value`.
        && let Ok(reply) = serde_json::from_slice::<Value>(payload)
    {
        assert!(!stream.is_empty() && reply["stream"] == *stream, "{reply}");
        assert!(reply["seq"].as_u64() > Some(0) && reply["error"].is_null(), "{reply}");
    }
}

libfuzzer_sys::fuzz_target!(|input: Input<'_>| match input {
    Input::Send(send, other_route) => check_send(&send, other_route),
    Input::HeaderBlock(false, block) => check_header_block(block),
    Input::HeaderBlock(true, lines) => {
        check_header_block(&[b"NATS/1.0\r\nOnceward-Message: 1 0 id", lines].concat());
    }
    Input::Ack(payload) => {
        check_ack(payload);
        check_ack(&[br#"{"stream":"s","seq":"#, payload].concat());
    }
});
