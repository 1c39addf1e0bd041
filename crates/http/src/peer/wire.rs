//! The wire format, version 1. `docs/http.md` describes it for other implementers.
//!
//! ```text
//! batch:   | "OWB" | version 1 | inbox | count 4 | message ... |
//! message: | flags 1 | sent_at 8 | id | subject? | ordering key? | deliver_at 8? | expires_at 8? |
//!          | count 4 | name, value ... | payload |
//! answers: | "OWA" | version 1 | count 4 | answer ... |
//! answer:  | kind 1 |   or   | 5 | code 4 | reason |   or   | 6 | error |
//! ```
//!
//! An item without a size is a [field](crate::encoding). The flag bits, from the lowest, mark the
//! optional parts that are present. The priority and the fairness key are sent as headers, because
//! a receiver rejects flags that it does not know.

use std::collections::BTreeMap;

use bytes::{BufMut, Bytes};
use onceward::{Answer, Envelope, InboxMessage, MessageId, Priority, Reject, Timestamp, limits};

use crate::encoding::{Decoder, Encoder};

pub(super) const PATH: &str = "/onceward/deliveries";
pub(super) const BATCH_TYPE: &str = "application/vnd.onceward.batch";
pub(super) const ANSWERS_TYPE: &str = "application/vnd.onceward.answers";

pub(super) const MAX_MESSAGES: usize = 1024;
/// Fits the largest valid message, even if every byte of its headers is a separate header.
pub(super) const MAX_BODY_BYTES: usize = limits::VALUE + (1 << 20);

const VERSION: u8 = 1;
const BATCH_MAGIC: [u8; 3] = *b"OWB";
const ANSWERS_MAGIC: [u8; 3] = *b"OWA";

const PRIORITY_HEADER: &str = "onceward:priority";
const FAIRNESS_KEY_HEADER: &str = "onceward:fairness-key";

/// The answers without data, indexed by their kind byte.
const UNIT_ANSWERS: [Answer; 5] = [
    Answer::Accepted,
    Answer::Duplicate,
    Answer::Expired,
    Answer::Backpressured,
    Answer::HandlerNotFound,
];
const DEAD_LETTERED: u8 = 5;
const FAILED: u8 = 6;

/// An inbox's answer, or the error that prevented one.
pub(super) type DeliveryResult = Result<Answer, String>;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum WireError {
    #[error("unsupported wire format version {0}, expected {VERSION}")]
    Version(u8),
    #[error("the body is not in the wire format")]
    Malformed,
}

/// Returns the size of a batch with no messages.
pub(super) fn empty_batch_size(inbox: &str) -> usize {
    12 + inbox.len()
}

/// Returns the headers of `message`, and those that stand for its priority and fairness key.
fn list_headers(message: &InboxMessage) -> impl Iterator<Item = (&str, &[u8])> {
    let priority = Some(message.priority()).filter(|&priority| priority != Priority::Normal);
    let fields = [
        (FAIRNESS_KEY_HEADER, message.fairness_key()),
        (PRIORITY_HEADER, priority.map(Priority::name)),
    ];
    let fields = fields.into_iter().filter_map(|(name, value)| Some((name, value?.as_bytes())));
    let overrides = fields.clone();
    let is_overridden = move |name: &str| overrides.clone().any(|(other, _)| other == name);
    message.headers().filter(move |(name, _)| !is_overridden(name)).chain(fields)
}

/// Sets the header `name`, or the field that it stands for.
fn apply_header(envelope: Envelope, (name, value): (String, Bytes)) -> Envelope {
    match name.as_str() {
        PRIORITY_HEADER if let Ok(Ok(priority)) = str::from_utf8(&value).map(str::parse) => {
            envelope.with_priority(priority)
        }
        FAIRNESS_KEY_HEADER if let Ok(key) = str::from_utf8(&value) => {
            envelope.with_fairness_key(key)
        }
        _ => envelope.with_header(name, value),
    }
}

/// Returns an upper bound on the encoded size of `message`.
pub(super) fn max_encoded_size(message: &InboxMessage) -> usize {
    const FIXED_BYTES: usize = 45;
    let texts = [Some(message.id().as_str()), message.subject(), message.ordering_key()];
    let headers = list_headers(message).map(|(name, value)| 8 + name.len() + value.len());
    let lengths = texts.into_iter().flatten().map(str::len).chain(headers);
    FIXED_BYTES + lengths.sum::<usize>() + message.payload().len()
}

pub(super) fn encode_batch<'a>(
    inbox: &str,
    messages: impl ExactSizeIterator<Item = &'a InboxMessage> + Clone,
) -> Bytes {
    let size = empty_batch_size(inbox) + messages.clone().map(max_encoded_size).sum::<usize>();
    let mut out = encode_header(BATCH_MAGIC, size);
    out.put_field(inbox);
    out.put_count(messages.len());
    for message in messages {
        encode_message(message, &mut out);
    }
    out.into()
}

fn encode_message(message: &InboxMessage, out: &mut Vec<u8>) {
    let texts = [message.subject(), message.ordering_key()];
    let times = [message.deliver_at(), message.expires_at()];
    let present = texts.iter().map(Option::is_some).chain(times.iter().map(Option::is_some));
    out.put_u8(present.enumerate().map(|(bit, is_present)| u8::from(is_present) << bit).sum());
    out.put_i64(message.sent_at.as_micros());
    out.put_field(message.id().as_str());
    for text in texts.into_iter().flatten() {
        out.put_field(text);
    }
    for time in times.into_iter().flatten() {
        out.put_i64(time.as_micros());
    }
    out.put_count(list_headers(message).count());
    for (name, value) in list_headers(message) {
        out.put_field(name);
        out.put_field(value);
    }
    out.put_field(message.payload());
}

/// Returns the inbox name and the messages.
pub(super) fn decode_batch(body: Bytes) -> Result<(String, Vec<InboxMessage>), WireError> {
    decode_body(body, BATCH_MAGIC, |decoder| {
        Some((decoder.read_string()?, decode_list(decoder, decode_message)?))
    })
}

fn decode_message(decoder: &mut Decoder) -> Option<InboxMessage> {
    let read_time = |decoder: &mut Decoder| {
        Some(Timestamp::from_micros(i64::from_be_bytes(decoder.read_array()?)))
    };
    let flags = decoder.read_u8().filter(|flags| flags >> 4 == 0)?;
    let sent_at = read_time(decoder)?;
    let id: MessageId = str::from_utf8(&decoder.read_field()?).ok()?.parse().ok()?;
    let has_flag = |bit: u8| flags >> bit & 1 == 1;
    let subject = if has_flag(0) { Some(decoder.read_string()?) } else { None };
    let ordering_key = if has_flag(1) { Some(decoder.read_string()?) } else { None };
    let deliver_at = if has_flag(2) { Some(read_time(decoder)?) } else { None };
    let expires_at = if has_flag(3) { Some(read_time(decoder)?) } else { None };
    let header_count = decoder.read_count(limits::HEADERS)?;
    let headers: BTreeMap<_, _> = (0..header_count)
        .map(|_| Some((decoder.read_string()?, decoder.read_field()?)))
        .collect::<Option<_>>()?;
    // A repeated name would silently lose a value.
    if headers.len() != header_count {
        return None;
    }

    let envelope = Envelope::new(id, decoder.read_field()?);
    let envelope = subject.into_iter().fold(envelope, Envelope::with_subject);
    let envelope = ordering_key.into_iter().fold(envelope, Envelope::with_ordering_key);
    let envelope = headers.into_iter().fold(envelope, apply_header);
    Some(envelope.with_deliver_at(deliver_at).with_expires_at(expires_at).sent_at(sent_at))
}

pub(super) fn encode_answers(results: &[DeliveryResult]) -> Bytes {
    let mut out = encode_header(ANSWERS_MAGIC, 8 + results.len());
    out.put_count(results.len());
    for result in results {
        match result {
            Ok(Answer::DeadLettered(reject)) => {
                out.put_u8(DEAD_LETTERED);
                out.put_u32(reject.code());
                out.put_field(reject.reason());
            }
            Ok(answer) => {
                out.extend(
                    (0..)
                        .zip(&UNIT_ANSWERS)
                        .find(|(_, unit)| *unit == answer)
                        .map(|(kind, _): (u8, _)| kind),
                );
            }
            Err(error) => {
                out.put_u8(FAILED);
                out.put_field(error);
            }
        }
    }
    out.into()
}

pub(super) fn decode_answers(body: Bytes) -> Result<Vec<DeliveryResult>, WireError> {
    decode_body(body, ANSWERS_MAGIC, |decoder| decode_list(decoder, decode_result))
}

fn decode_result(decoder: &mut Decoder) -> Option<DeliveryResult> {
    match decoder.read_u8()? {
        DEAD_LETTERED => {
            let code = u32::from_be_bytes(decoder.read_array()?);
            Some(Ok(Answer::DeadLettered(Reject::new(decoder.read_string()?).with_code(code))))
        }
        FAILED => decoder.read_string().map(Err),
        kind => UNIT_ANSWERS.get(usize::from(kind)).cloned().map(Ok),
    }
}

fn encode_header(magic: [u8; 3], capacity: usize) -> Vec<u8> {
    let mut out = Vec::with_capacity(capacity);
    out.put_slice(&magic);
    out.put_u8(VERSION);
    out
}

/// Checks the magic number and the version, then calls `decode_content`, which must consume all
/// remaining input.
fn decode_body<T>(
    body: Bytes,
    magic: [u8; 3],
    decode_content: impl FnOnce(&mut Decoder) -> Option<T>,
) -> Result<T, WireError> {
    let mut decoder = Decoder(body);
    match (decoder.read_array() == Some(magic), decoder.read_u8()) {
        (true, Some(VERSION)) => {
            decode_content(&mut decoder).filter(|_| decoder.is_empty()).ok_or(WireError::Malformed)
        }
        (true, Some(version)) => Err(WireError::Version(version)),
        _ => Err(WireError::Malformed),
    }
}

fn decode_list<T>(
    decoder: &mut Decoder,
    decode_item: fn(&mut Decoder) -> Option<T>,
) -> Option<Vec<T>> {
    (0..decoder.read_count(MAX_MESSAGES)?).map(|_| decode_item(decoder)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const BATCH: &[u8] = b"OWB\x01\0\0\0\x02in\0\0\0\x02\
        \0\0\0\0\0\0\0\0\x07\0\0\0\x01a\0\0\0\0\0\0\0\0\
        \x0f\xff\xff\xff\xff\xff\xff\xff\xff\0\0\0\x03b/c\0\0\0\x01s\0\0\0\x01k\
        \0\0\0\0\0\0\x01\0\0\0\0\0\0\0\x02\0\0\0\0\x01\0\0\0\x01h\0\0\0\x01v\0\0\0\x02hi";

    const ANSWERS: &[u8] =
        b"OWA\x01\0\0\0\x07\0\x01\x02\x03\x04\x05\0\0\x01\x92\0\0\0\x02no\x06\0\0\0\x04oops";

    #[test]
    fn a_batch_matches_its_golden_bytes() {
        let from_micros = Timestamp::from_micros;
        let envelope = |id: &str, payload| Envelope::new(id.parse::<MessageId>().unwrap(), payload);
        let full =
            envelope("b/c", "hi").with_subject("s").with_ordering_key("k").with_header("h", "v");
        let full = full.with_deliver_at(from_micros(256)).with_expires_at(from_micros(512));
        let messages =
            vec![envelope("a", "").sent_at(from_micros(7)), full.sent_at(from_micros(-1))];

        assert_eq!(encode_batch("in", messages.iter()), BATCH);
        let single_batch = encode_batch("in", messages[1..].iter());
        assert_eq!(single_batch.len(), empty_batch_size("in") + max_encoded_size(&messages[1]));
        assert_eq!(decode_batch(BATCH.into()), Ok(("in".into(), messages)));
    }

    #[test]
    fn the_priority_and_the_fairness_key_are_encoded_as_version_1_headers() {
        let envelope = Envelope::new(MessageId::new("m").unwrap(), "");
        let with_fields = envelope.clone().with_priority(Priority::High).with_fairness_key("zoë");
        let with_headers = envelope
            .with_header("onceward:priority", "high")
            .with_header("onceward:fairness-key", "zoë");
        let messages = [with_fields, with_headers].map(|it| it.sent_at(Timestamp::from_micros(0)));
        let [body, expected_body] =
            messages.each_ref().map(|it| encode_batch("in", [it].into_iter()));
        assert_eq!(body, expected_body);
        assert!(body.len() <= empty_batch_size("in") + max_encoded_size(&messages[0]));
        assert_eq!(decode_batch(body), Ok(("in".into(), messages[..1].to_vec())));
    }

    #[test]
    fn every_answer_matches_its_golden_bytes() {
        let results = vec![
            Ok(Answer::Accepted),
            Ok(Answer::Duplicate),
            Ok(Answer::Expired),
            Ok(Answer::Backpressured),
            Ok(Answer::HandlerNotFound),
            Ok(Answer::DeadLettered(Reject::new("no").with_code(402))),
            Err("oops".into()),
        ];
        assert_eq!(encode_answers(&results), ANSWERS);
        assert_eq!(decode_answers(ANSWERS.into()), Ok(results));
    }

    #[test]
    fn a_truncated_body_or_trailing_input_is_malformed() {
        for length in 0..BATCH.len() {
            assert_eq!(decode_batch(BATCH[..length].into()), Err(WireError::Malformed));
        }
        assert_eq!(decode_batch([BATCH, b"\0"].concat().into()), Err(WireError::Malformed));
    }

    #[test]
    fn a_repeated_header_name_is_malformed() {
        let envelope = Envelope::new(MessageId::new("m").unwrap(), "");
        let message =
            envelope.with_header("x", "1").with_header("y", "2").sent_at(Timestamp::from_micros(0));
        let body = encode_batch("in", [message].iter());
        let body: Bytes = body.iter().map(|&byte| if byte == b'y' { b'x' } else { byte }).collect();
        assert_eq!(decode_batch(body), Err(WireError::Malformed));
    }

    #[test]
    fn a_mutated_batch_is_rejected_or_round_trips() {
        for (index, byte) in
            (0..BATCH.len()).flat_map(|index| (0..=255).map(move |byte| (index, byte)))
        {
            let mut body = BATCH.to_vec();
            body[index] = byte;
            if let Ok((inbox, messages)) = decode_batch(body.clone().into()) {
                assert_eq!(encode_batch(&inbox, messages.iter()), body);
            }
        }
    }
}
