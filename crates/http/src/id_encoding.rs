//! Percent-encoding of message ids and other text for headers and URLs.

use aws_lc_rs::digest::{SHA256, digest};
use onceward::MessageId;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};

/// Includes `.`, which separates the parts of the content that Standard Webhooks signs.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'~');
const ESCAPED_IN_IDS: &AsciiSet = &ESCAPED.remove(b'/');

/// Percent-encodes every byte except ASCII letters, digits, `-`, `_` and `~`, so that `text` is
/// valid in a header, a query or a path segment.
///
/// ```
/// assert_eq!(onceward_http::encode_text("a/b?\n"), "a%2Fb%3F%0A");
/// ```
pub fn encode_text(text: &str) -> String {
    utf8_percent_encode(text, ESCAPED).to_string()
}

/// Encodes `id` as a header value. The mapping is injective.
pub(crate) fn encode_id(id: &MessageId) -> String {
    utf8_percent_encode(id.as_str(), ESCAPED_IN_IDS).to_string()
}

/// Inverts [`encode_id`]. Text that it cannot have produced becomes one literal segment.
pub(crate) fn decode_id(text: &str) -> onceward::Result<MessageId> {
    let decoded = percent_decode_str(text).decode_utf8().ok().and_then(|text| text.parse().ok());
    decoded.filter(|id| encode_id(id) == text).map_or_else(|| MessageId::new(text), Ok)
}

pub(crate) fn sha256_hex(bytes: impl AsRef<[u8]>) -> String {
    hex::encode(digest(&SHA256, bytes.as_ref()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn encode_id_preserves_segments_and_escapes_protocol_characters() {
        let id = MessageId::new("é.\r\n").and_then(|id| id.child("a/b 100%")).unwrap();
        assert_eq!(encode_id(&id), "%C3%A9%2E%0D%0A/a%5C/b%20100%25");
        assert_eq!(decode_id(&encode_id(&id)).unwrap(), id);
    }

    #[test]
    fn decode_id_treats_non_canonical_text_as_a_literal() {
        for text in ["msg_2K", "a%41", "a//b", "a.b/c", "%FF", "100%"] {
            assert_eq!(decode_id(text).unwrap(), MessageId::new(text).unwrap());
        }
    }
}
