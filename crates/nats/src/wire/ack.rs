//! Parsing the broker's reply to a publish.

use std::borrow::Cow;

use async_nats::jetstream::{self, ErrorCode};
use serde::Deserialize;

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum PublishAck<'a> {
    /// The stream stored the message.
    Stored {
        stream: Cow<'a, str>,
    },
    /// The stream stored a message with this `Nats-Msg-Id` at `sequence`, and may have removed it.
    Duplicate {
        stream: Cow<'a, str>,
        sequence: u64,
    },
    /// A duplicate with sequence 0. A 2.10 cluster records an id before it replicates the message,
    /// and keeps the id if the message is then rejected, or is lost in a leader change.
    DuplicateNotStored,
    /// The stream is at a limit, and discards new messages.
    StreamFull,
    /// The stream can never store a message of this size.
    TooLarge(String),
    Failed(String),
}

/// The client's own type is an untagged enum, which serde buffers before it selects a variant.
#[derive(Deserialize)]
struct Reply<'a> {
    error: Option<jetstream::Error>,
    #[serde(borrow, default)]
    stream: Cow<'a, str>,
    seq: Option<u64>,
    #[serde(default)]
    duplicate: bool,
}

impl<'a> PublishAck<'a> {
    pub(crate) fn parse(payload: &'a [u8]) -> Self {
        // Any subscriber to the subject can reply.
        let make_invalid_reply =
            || Self::Failed("the reply is not a stream's acknowledgement".into());
        // Serde would also read a struct from an array.
        if !payload.trim_ascii_start().starts_with(b"{") {
            return make_invalid_reply();
        }
        let Ok(Reply { error, stream, seq, duplicate }) = serde_json::from_slice(payload) else {
            return make_invalid_reply();
        };
        match (error, seq, duplicate) {
            (Some(error), ..) => Self::from_error(&error),
            _ if stream.is_empty() => make_invalid_reply(),
            (None, Some(1..), false) => Self::Stored { stream },
            (None, Some(sequence @ 1..), true) => Self::Duplicate { stream, sequence },
            (None, Some(0), true) => Self::DuplicateNotStored,
            (None, Some(0), false) | (None, None, _) => make_invalid_reply(),
        }
    }

    fn from_error(error: &jetstream::Error) -> Self {
        let text = error.to_string();
        match error.error_code() {
            ErrorCode::STREAM_MESSAGE_EXCEEDS_MAXIMUM
            | ErrorCode::STREAM_HEADER_EXCEEDS_MAXIMUM => Self::TooLarge(text),
            // A stream at its limit of messages or bytes shares this code with a failing disk.
            ErrorCode::STREAM_STORE_FAILED if text.contains("maximum") => Self::StreamFull,
            _ => Self::Failed(text),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::assert_matches;

    use super::*;

    #[test]
    fn only_a_positive_sequence_in_a_named_stream_is_stored() {
        let parse = |reply: &'static str| PublishAck::parse(reply.as_bytes());
        assert_eq!(
            parse(r#"{"stream":"a\"b","seq":1}"#),
            PublishAck::Stored { stream: "a\"b".into() }
        );
        assert_eq!(
            parse(r#"{"stream":"s","seq":2,"duplicate": true}"#),
            PublishAck::Duplicate { stream: "s".into(), sequence: 2 }
        );
        assert_eq!(
            parse(r#"{"stream":"s","seq":0,"duplicate": true}"#),
            PublishAck::DuplicateNotStored
        );
        for reply in [
            r#"{"stream":"s","seq":0}"#,
            r#"{"stream":"s","duplicate":true}"#,
            r#"{"stream":"","seq":1}"#,
            r#"[null,"s",1]"#,
            r#"{"stream":7,"seq":1}"#,
            r#"{"stream":"s","seq":1} trailing"#,
            r#"{"error":{"code":503,"description":"raft: not leader"},"stream":"s","seq":1}"#,
        ] {
            assert_matches!(parse(reply), PublishAck::Failed(_), "{reply}");
        }
    }
}
