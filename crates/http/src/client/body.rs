//! Decoding a response body.

use std::io::Read;

use axum::http::HeaderMap;
use axum::http::header::{CONTENT_ENCODING, CONTENT_LENGTH};
use bytes::Bytes;
use flate2::bufread::MultiGzDecoder;

use crate::headers::list_codings;

/// Why a response body is unavailable. No message quotes the response.
#[derive(Clone, Debug, thiserror::Error)]
pub(crate) enum BodyError {
    #[error("the response body exceeds the length limit of {0} bytes")]
    TooLarge(usize),
    #[error("the response body is incomplete: {0}")]
    Incomplete(String),
    #[error("the response body has a Content-Encoding other than gzip")]
    UnsupportedCoding,
    #[error("the response body is not valid gzip: {0}")]
    InvalidGzip(String),
}

/// Decompresses the body of a server that ignores `Accept-Encoding: identity`, to at most
/// `max_bytes`, and removes the headers that described the compressed form.
pub(super) fn decode_body(
    headers: &mut HeaderMap,
    body: Bytes,
    max_bytes: usize,
) -> Result<Bytes, BodyError> {
    let codings = list_codings(headers);
    if codings.is_empty() || body.is_empty() {
        return Ok(body);
    }
    if codings != ["gzip"] && codings != ["x-gzip"] {
        return Err(BodyError::UnsupportedCoding);
    }
    let mut decoded = Vec::new();
    let mut decoder = MultiGzDecoder::new(&body[..]).take(max_bytes as u64 + 1);
    decoder.read_to_end(&mut decoded).map_err(|error| BodyError::InvalidGzip(error.to_string()))?;
    if decoded.len() > max_bytes {
        return Err(BodyError::TooLarge(max_bytes));
    }
    headers.remove(CONTENT_ENCODING);
    headers.remove(CONTENT_LENGTH);
    Ok(decoded.into())
}
