//! Escaping arbitrary bytes for a NATS header, and unescaping them.
//!
//! The percent-encoding leaves most printable ASCII unchanged, so that other subscribers can use
//! headers such as `traceparent` without decoding them.

use std::borrow::Cow;

use percent_encoding::{percent_decode_str, percent_encode_byte};

/// A hyphen after one of these is escaped anywhere, not only at the start of a name: some servers
/// search the whole header block for their own headers, including the values.
const RESERVED_PREFIXES: [&[u8]; 2] = [b"nats", b"onceward"];

/// Encodes the empty name, which a header cannot have. No other text encodes to it.
const EMPTY_NAME: &str = "%";

pub(super) fn encode_name(name: &str) -> String {
    let mut escaped = String::from(if name.is_empty() { EMPTY_NAME } else { "" });
    append_token(&mut escaped, name);
    escaped
}

/// Appends `text` with spaces and colons escaped, so that a colon can separate tokens.
pub(super) fn append_token(out: &mut String, text: &str) {
    append_escaped(out, text.as_bytes(), |_, byte| byte.is_ascii_graphic() && byte != b':');
}

pub(super) fn encode_value(value: &[u8]) -> String {
    let mut escaped = String::new();
    append_value(&mut escaped, value);
    escaped
}

/// Appends `value`. Clients trim header values, so leading and trailing spaces are escaped.
pub(super) fn append_value(out: &mut String, value: &[u8]) {
    let interior = 1..value.len().saturating_sub(1);
    append_escaped(out, value, |index, byte| {
        byte.is_ascii_graphic() || byte == b' ' && interior.contains(&index)
    });
}

pub(super) fn decode_name(escaped: &str) -> Option<String> {
    if escaped == EMPTY_NAME {
        Some(String::new())
    } else {
        decode_text(escaped).map(Cow::into_owned)
    }
}

/// Returns `None` if the text is not UTF-8, or if a `%` does not begin an escape sequence: `a%` and
/// `a%25` would otherwise be the same id.
pub(super) fn decode_text(escaped: &str) -> Option<Cow<'_, str>> {
    let text = percent_decode_str(escaped).decode_utf8().ok()?;
    // Each valid escape sequence shortens the text by two bytes.
    (text.len() + 2 * escaped.matches('%').count() == escaped.len()).then_some(text)
}

pub(super) fn decode_value(escaped: &str) -> Vec<u8> {
    percent_decode_str(escaped).collect()
}

/// Returns `true` if the header `name` belongs to the broker or to this crate.
pub(super) fn is_reserved(name: &str) -> bool {
    name.split_once('-').is_some_and(|(prefix, _)| {
        RESERVED_PREFIXES.iter().any(|reserved| prefix.as_bytes().eq_ignore_ascii_case(reserved))
    })
}

fn append_escaped(out: &mut String, bytes: &[u8], is_unescaped: impl Fn(usize, u8) -> bool) {
    out.reserve(bytes.len());
    for (index, &byte) in bytes.iter().enumerate() {
        let is_special = byte == b'%' || byte == b'-' && ends_with_reserved_prefix(&bytes[..index]);
        if is_unescaped(index, byte) && !is_special {
            out.push(byte.into());
        } else {
            out.push_str(percent_encode_byte(byte));
        }
    }
}

fn ends_with_reserved_prefix(bytes: &[u8]) -> bool {
    RESERVED_PREFIXES.iter().any(|prefix| {
        bytes[bytes.len().saturating_sub(prefix.len())..].eq_ignore_ascii_case(prefix)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_text_round_trips_and_encodes_to_no_protocol_syntax() {
        let fragments = ["Nats", "onceward", "-", ":", " ", "\r\n", "%", "41", "é", "\u{a0}", "\0"];
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..5_000 {
            let text: String =
                (0..rng.usize(0..6)).map(|_| fragments[rng.usize(..fragments.len())]).collect();
            let (name, value) = (encode_name(&text), encode_value(text.as_bytes()));
            assert_eq!(decode_name(&name).as_ref(), Some(&text));
            assert_eq!(decode_value(value.trim()), text.as_bytes());
            assert!(name.parse::<async_nats::HeaderName>().is_ok() && !name.is_empty(), "{name:?}");
            assert!(!is_reserved(&name), "{name:?}");
            assert!(!value.contains(['\r', '\n']) && !value.contains("Nats-"), "{value:?}");
        }
    }
}
