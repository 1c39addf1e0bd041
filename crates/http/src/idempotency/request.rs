//! A request with its key.

use std::fmt;

use aws_lc_rs::digest::{Context, SHA256};
use axum::extract::{FromRef, FromRequest, OriginalUri, Request};
use axum::http::{HeaderMap, StatusCode};
use bytes::Bytes;
use serde::de::DeserializeOwned;

use super::{IDEMPOTENCY_KEY, Idempotency, MAX_KEY_LENGTH};
use crate::headers::get_single_header;
use crate::server::Refusal;

/// A request that has an `Idempotency-Key`, with its buffered body.
///
/// This is an axum extractor for a router whose state has an [`Idempotency`]. It consumes the body,
/// so it must be the handler's last argument.
pub struct KeyedRequest {
    key: String,
    request: Request<Bytes>,
}

impl KeyedRequest {
    /// The key, unquoted.
    pub fn key(&self) -> &str {
        &self.key
    }

    /// The headers.
    pub fn headers(&self) -> &HeaderMap {
        self.request.headers()
    }

    /// The body.
    pub fn body(&self) -> &Bytes {
        self.request.body()
    }

    /// Deserializes the body as JSON. Returns a 400 error with the cause if that fails.
    pub fn json<T: DeserializeOwned>(&self) -> Result<T, Refusal> {
        serde_json::from_slice(self.body())
            .map_err(|error| Refusal::malformed(format!("invalid JSON body: {error}")))
    }

    /// Returns the table key of the request's record. It is a digest, so that neither `client` nor
    /// the key appears in the ids of sends, and through them in logs or other services.
    pub(super) fn compute_key_digest(&self, client: &str) -> String {
        hash_parts([client.as_bytes(), self.key.as_bytes()])
    }

    /// Returns a digest of the parts that a duplicate must match: method, path, query and body.
    pub(super) fn compute_fingerprint(&self) -> String {
        // A nested router sees only the end of the path.
        let original = self.request.extensions().get::<OriginalUri>();
        let url = original.map_or(self.request.uri(), |original| &original.0);
        let target = url.path_and_query().map_or("", |target| target.as_str());
        hash_parts([self.request.method().as_str().as_bytes(), target.as_bytes(), self.body()])
    }
}

impl<S: Sync> FromRequest<S> for KeyedRequest
where
    Idempotency: FromRef<S>,
{
    type Rejection = Refusal;

    async fn from_request(request: Request, state: &S) -> Result<Self, Refusal> {
        let keys = Idempotency::from_ref(state);
        let key = get_single_header(request.headers(), IDEMPOTENCY_KEY).and_then(parse_key);
        let key = key.ok_or_else(|| {
            let detail =
                format!("the request must have exactly one Idempotency-Key of 1 to {MAX_KEY_LENGTH} ASCII characters");
            keys.build_key_error(StatusCode::BAD_REQUEST, detail)
        })?;
        Ok(Self { key, request: keys.limits.read(request).await? })
    }
}

/// Omits the key, which can retrieve a stored reply.
impl fmt::Debug for KeyedRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KeyedRequest")
            .field("method", self.request.method())
            .finish_non_exhaustive()
    }
}

/// Prefixes each part with its length, so that different lists of parts never hash the same input.
fn hash_parts<const N: usize>(parts: [&[u8]; N]) -> String {
    let mut context = Context::new(&SHA256);
    for part in parts {
        context.update(&(part.len() as u64).to_be_bytes());
        context.update(part);
    }
    hex::encode(context.finish())
}

/// The IETF draft defines the key as a structured-field string, but most clients send it unquoted.
fn parse_key(value: &str) -> Option<String> {
    let key = if value.starts_with('"') { parse_string_item(value)? } else { value.to_owned() };
    let is_printable = key.bytes().all(|byte| matches!(byte, b' '..=b'~'));
    (is_printable && (1..=MAX_KEY_LENGTH).contains(&key.len())).then_some(key)
}

/// Parses a structured-field string, ignoring its parameters.
fn parse_string_item(value: &str) -> Option<String> {
    let item: sfv::Item = sfv::Parser::new(value).parse().ok()?;
    Some(item.bare_item.as_string()?.as_str().to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quoted_and_unquoted_keys_are_equal() {
        for value in [r#"a"b\c"#, r#""a\"b\\c""#, r#""a\"b\\c";x=1"#] {
            assert_eq!(parse_key(value).as_deref(), Some(r#"a"b\c"#));
        }
    }

    #[test]
    fn an_empty_oversized_or_malformed_key_is_rejected() {
        for value in [
            "",
            r#""""#,
            r#""a"#,
            r#""a"b"#,
            r#""a";x, "b""#,
            r#""a\b""#,
            "é",
            &"k".repeat(MAX_KEY_LENGTH + 1),
        ] {
            assert_eq!(parse_key(value), None, "{value:?}");
        }
    }
}
