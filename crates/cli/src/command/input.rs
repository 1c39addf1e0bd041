//! Reading messages from JSON Lines.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read};
use std::ops::Range;

use encoding_rs::{Decoder, DecoderResult};
use onceward::{BoxError, MessageId, Priority, Timestamp};
use onceward_admin::error::{Error, ErrorKind, Result};
use onceward_admin::request::json_types::{HexBytes, JsonTimestamp};
use onceward_admin::request::message::Content;
use onceward_admin::request::send::NewMessage;
use onceward_admin::value::encoding::Encoding;
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

/// One object of the input. An unknown field is probably a typo, so it is an error.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct InputMessage<'a> {
    pub(super) id: MessageId,
    pub(super) subject: Option<String>,
    pub(super) ordering_key: Option<String>,
    pub(super) fairness_key: Option<String>,
    pub(super) priority: Option<Priority>,
    pub(super) deliver_at: Option<Timestamp>,
    pub(super) expires_at: Option<Timestamp>,
    pub(super) sent_at: Option<Timestamp>,
    pub(super) headers: Option<BTreeMap<String, String>>,
    pub(super) encoding: Option<Encoding>,
    /// Raw JSON. A missing field is an empty payload, unlike `null`.
    #[serde(borrow, default, deserialize_with = "deserialize_raw_json")]
    pub(super) payload: Option<&'a str>,
}

fn deserialize_raw_json<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<&'de str>, D::Error> {
    <&RawValue>::deserialize(deserializer).map(|json| Some(json.get()))
}

impl InputMessage<'_> {
    /// Encodes the payload, and checks the message against the engine's limits.
    pub(super) fn into_message(self, encoding: Encoding) -> Result<NewMessage, BoxError> {
        let encoding = self.encoding.unwrap_or(encoding);
        let payload = self.payload.map(|json| encoding.encode(json)).transpose();
        let payload = payload.map_err(|error| format!("invalid payload: {error}"))?;
        let headers = self.headers.into_iter().flatten();
        let message = NewMessage {
            id: self.id,
            subject: self.subject,
            ordering_key: self.ordering_key,
            fairness_key: self.fairness_key,
            priority: self.priority,
            deliver_at: self.deliver_at.map(JsonTimestamp),
            expires_at: self.expires_at.map(JsonTimestamp),
            sent_at: self.sent_at.map(JsonTimestamp),
            content: Content {
                headers: headers.map(|(name, value)| (name, HexBytes(value.into()))).collect(),
                payload: HexBytes(payload.unwrap_or_default()),
            },
        };
        message.envelope().validate()?;
        Ok(message)
    }
}

/// The limit on a line, and on an object that spans lines, in bytes of UTF-8. It fits the largest
/// payload with every non-ASCII character escaped.
const MAX_LINE_BYTES: usize = 100 << 20;
const READ_BUFFER_BYTES: usize = 64 << 10;

/// Yields each message with the number of the line that it begins on.
pub(super) struct MessageReader<R> {
    input: BufReader<R>,
    decoder: Decoder,
    is_at_end: bool,
    default_encoding: Encoding,
    /// Decoded input. `unparsed` is the range of whole lines that has not been consumed.
    text: String,
    unparsed: Range<usize>,
    /// The line on which `unparsed` begins.
    line_number: usize,
}

impl<R: Read> MessageReader<R> {
    pub(super) fn new(input: R, default_encoding: Encoding) -> Self {
        Self {
            input: BufReader::with_capacity(READ_BUFFER_BYTES, input),
            decoder: encoding_rs::UTF_8.new_decoder(),
            is_at_end: false,
            default_encoding,
            text: String::new(),
            unparsed: 0..0,
            line_number: 1,
        }
    }

    fn read_message(&mut self) -> Result<Option<(usize, NewMessage)>> {
        loop {
            // Each of several concatenated files may have a byte-order mark.
            let is_blank = |it: char| it.is_whitespace() || it == '\u{feff}';
            let trimmed_length =
                self.text[self.unparsed.clone()].trim_start_matches(is_blank).len();
            self.consume_text(self.unparsed.len() - trimmed_length);

            let (text, line_number) = (&self.text[self.unparsed.clone()], self.line_number);
            if !text.is_empty() && !text.starts_with('{') {
                return Err(
                    self.make_error(r#"expected an object, such as {"id": "a", "payload": 1}"#)
                );
            }
            let mut objects =
                serde_json::Deserializer::from_str(text).into_iter::<InputMessage<'_>>();
            match objects.next() {
                Some(Ok(object)) => {
                    let message = object.into_message(self.default_encoding);
                    let message = message.map_err(|error| self.make_error(error))?;
                    self.consume_text(objects.byte_offset());
                    return Ok(Some((line_number, message)));
                }
                Some(Err(error)) if self.is_at_end || !error.is_eof() => {
                    // This position is relative to the object, and would contradict `line_number`.
                    let position = format!(" at line {} column {}", error.line(), error.column());
                    return Err(self.make_error(error.to_string().trim_suffix(&position)));
                }
                None if self.is_at_end => return Ok(None),
                _ => self.read_lines()?,
            }
        }
    }

    fn consume_text(&mut self, length: usize) {
        self.line_number += self.text[self.unparsed.start..][..length].matches('\n').count();
        self.unparsed.start += length;
    }

    /// Doubles `unparsed`, so that repeated attempts to parse a long object take linear time.
    fn read_lines(&mut self) -> Result<()> {
        self.text.drain(..self.unparsed.start);
        let old_length = self.unparsed.len();
        self.unparsed = 0..old_length;
        while self.unparsed.end <= 2 * old_length && !self.is_at_end {
            if self.text.len() > MAX_LINE_BYTES {
                break;
            }
            self.decode_chunk()?;
        }
        if self.unparsed.end == old_length && !self.is_at_end {
            let limit = MAX_LINE_BYTES >> 20;
            return Err(
                self.make_error(format!("the line or object exceeds the limit of {limit} MiB"))
            );
        }
        Ok(())
    }

    fn decode_chunk(&mut self) -> Result<()> {
        let chunk = self
            .input
            .fill_buf()
            .map_err(ErrorKind::Invalid.with_context("cannot read the input"))?;
        self.is_at_end = chunk.is_empty();
        // Not into `text`, since the decoder touches every page of its output's spare capacity.
        let capacity = self.decoder.max_utf8_buffer_length_without_replacement(chunk.len());
        let mut decoded = String::with_capacity(capacity.unwrap_or(READ_BUFFER_BYTES));
        let (result, read_length) =
            self.decoder.decode_to_string_without_replacement(chunk, &mut decoded, self.is_at_end);
        self.input.consume(read_length);
        if self.is_at_end || decoded.contains('\n') {
            let line_end = decoded.rfind('\n').filter(|_| !self.is_at_end);
            self.unparsed.end = self.text.len() + line_end.map_or(decoded.len(), |index| index + 1);
        }
        self.text += &decoded;
        if let DecoderResult::Malformed(..) = result {
            self.line_number += self.text.matches('\n').count();
            return Err(
                self.make_error(format!("the text is not {}", self.decoder.encoding().name()))
            );
        }
        Ok(())
    }

    fn make_error(&self, cause: impl std::fmt::Display) -> Error {
        ErrorKind::Invalid
            .with_message(format!("line {}: {cause}; nothing was sent", self.line_number))
    }
}

impl<R: Read> Iterator for MessageReader<R> {
    type Item = Result<(usize, NewMessage)>;

    fn next(&mut self) -> Option<Self::Item> {
        self.read_message().transpose()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_endless_line_fails_at_the_limit() {
        let input = b"{\"id\":\"a\"}\n{\"id\":\"".chain(std::io::repeat(b'x'));
        let error = MessageReader::new(input, Encoding::Text).find_map(Result::err).unwrap();
        assert!(
            error.message.starts_with("line 2: the line or object exceeds the limit of 100 MiB")
        );
    }

    #[test]
    fn objects_may_span_reads_and_the_buffer_stays_small() {
        const OBJECT_COUNT: usize = 20_000;
        let input = "{\"id\": \"é\",\n \"payload\": -1.5}\n".repeat(OBJECT_COUNT);
        let mut reader = MessageReader::new(input.as_bytes(), Encoding::Msgpack);
        let line_numbers = reader.by_ref().map(|message| message.unwrap().0);
        assert!(line_numbers.eq((1..).step_by(2).take(OBJECT_COUNT)));
        assert!(reader.text.capacity() <= 4 * READ_BUFFER_BYTES);
    }
}
