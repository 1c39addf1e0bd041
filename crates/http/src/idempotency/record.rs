//! The stored record of an idempotency key.
//!
//! ```text
//! | key digest |  →  | version 1 | claim | fingerprint | reply, once there is one |
//! reply:             | status 2 | count 4 | name, value ... | body |
//! ```
//!
//! An item without a size is a [field](crate::encoding).

use axum::body::Body;
use axum::http::header::CONTENT_TYPE;
use axum::http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use bytes::{BufMut, Bytes};
use onceward::{BoxError, Codec, Error};
use serde::Serialize;

use crate::encoding::{Decoder, Encoder};

const VERSION: u8 = 1;

/// A response that can be stored and replayed.
#[derive(Clone, PartialEq, Eq)]
#[must_use]
pub struct Reply {
    status: StatusCode,
    headers: HeaderMap,
    body: Bytes,
}

impl Reply {
    /// Creates a reply with no headers.
    pub fn new(status: StatusCode, body: impl Into<Bytes>) -> Self {
        Self { status, headers: HeaderMap::new(), body: body.into() }
    }

    /// Creates a reply whose body is `value` serialized as JSON.
    pub fn json(status: StatusCode, value: &impl Serialize) -> onceward::Result<Self> {
        let body = serde_json::to_vec(value).map_err(|cause| Error::Encode {
            name: "a reply".into(),
            cause: BoxError::from(cause).into(),
        })?;
        let json = HeaderValue::from_static("application/json");
        Ok(Self::new(status, body).with_header(CONTENT_TYPE, json))
    }

    /// Appends a header, keeping any with the same name.
    pub fn with_header(mut self, name: HeaderName, value: HeaderValue) -> Self {
        self.headers.append(name, value);
        self
    }

    fn encode(&self, out: &mut Vec<u8>) {
        out.put_u16(self.status.as_u16());
        out.put_count(self.headers.len());
        for (name, value) in &self.headers {
            out.put_field(name);
            out.put_field(value);
        }
        out.put_field(&self.body);
    }

    fn decode(decoder: &mut Decoder) -> Option<Self> {
        let status = StatusCode::from_u16(u16::from_be_bytes(decoder.read_array()?)).ok()?;
        let mut headers = HeaderMap::new();
        for _ in 0..decoder.read_count(usize::MAX)? {
            let name = HeaderName::from_bytes(&decoder.read_field()?).ok()?;
            headers.try_append(name, HeaderValue::from_bytes(&decoder.read_field()?).ok()?).ok()?;
        }
        Some(Self { status, headers, body: decoder.read_field()? })
    }
}

impl IntoResponse for Reply {
    fn into_response(self) -> Response {
        (self.status, self.headers, Body::from(self.body)).into_response()
    }
}

/// Includes only the status, since the headers and the body may be secret.
impl std::fmt::Debug for Reply {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Reply").field("status", &self.status).finish_non_exhaustive()
    }
}

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Record {
    /// The id of this use of the key, which distinguishes it from uses before or after an expiry.
    pub(super) claim: String,
    pub(super) fingerprint: String,
    /// `None` while the request is in progress.
    pub(super) reply: Option<Reply>,
}

/// The type is its own codec.
impl Codec<Self> for Record {
    type Decoded = Self;

    fn encode(record: &Self, out: &mut Vec<u8>) -> Result<(), BoxError> {
        out.put_u8(VERSION);
        out.put_field(&record.claim);
        out.put_field(&record.fingerprint);
        if let Some(reply) = &record.reply {
            reply.encode(out);
        }
        Ok(())
    }

    fn decode(bytes: &[u8]) -> Result<Self, BoxError> {
        let read_record = |decoder: &mut Decoder| {
            decoder.read_u8().filter(|&version| version == VERSION)?;
            let (claim, fingerprint) = (decoder.read_string()?, decoder.read_string()?);
            let reply = if decoder.is_empty() { None } else { Some(Reply::decode(decoder)?) };
            decoder.is_empty().then_some(Self { claim, fingerprint, reply })
        };
        let record = read_record(&mut Decoder(Bytes::copy_from_slice(bytes)));
        record.ok_or_else(|| {
            format!(
                "the {}-byte idempotency record is not valid in format version {VERSION}",
                bytes.len()
            )
            .into()
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_matches_its_golden_bytes() {
        let stored =
            b"\x01\0\0\0\x01c\0\0\0\x01f\0\xc9\0\0\0\x01\0\0\0\x01h\0\0\0\x017\0\0\0\x02ok";
        let reply = Reply::new(StatusCode::CREATED, "ok")
            .with_header(HeaderName::from_static("h"), 7.into());
        let record = Record { claim: "c".into(), fingerprint: "f".into(), reply: Some(reply) };
        let mut out = Vec::new();
        Record::encode(&record, &mut out).unwrap();
        assert_eq!(out, stored);
        assert_eq!(Record::decode(stored).unwrap(), record);
        assert!(Record::decode(&[&stored[..], b"\0"].concat()).is_err());
    }
}
