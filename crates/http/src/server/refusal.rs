//! Error responses.

use std::borrow::Cow;
use std::time::Duration;

use axum::http::header::{CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE};
use axum::http::{HeaderName, HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use onceward::Error;

/// The `Retry-After` value for a service that is overloaded or unavailable.
const RETRY_AFTER_DELAY: Duration = Duration::from_secs(5);

/// An HTTP error response. Its body is an RFC 9457 problem with `title`, `status` and `detail`.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{detail}")]
pub struct Refusal {
    status: StatusCode,
    detail: Cow<'static, str>,
    headers: Vec<(HeaderName, HeaderValue)>,
}

impl Refusal {
    /// Creates an error response with `status`. The client receives `detail`.
    pub fn new(status: StatusCode, detail: impl Into<Cow<'static, str>>) -> Self {
        Self { status, detail: detail.into(), headers: Vec::new() }
    }

    /// 400: the request is malformed.
    pub fn malformed(detail: impl Into<Cow<'static, str>>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, detail)
    }

    /// 401: the request is not authenticated. `scheme` is the required scheme, such as `Bearer`.
    pub fn unauthenticated(scheme: &'static str, detail: impl Into<Cow<'static, str>>) -> Self {
        let header = scheme.parse().ok().map(|challenge| (WWW_AUTHENTICATE, challenge));
        Self { headers: Vec::from_iter(header), ..Self::new(StatusCode::UNAUTHORIZED, detail) }
    }

    /// Sets `Retry-After` to `delay`, rounded up to whole seconds.
    #[must_use]
    pub fn with_retry_after(self, delay: Duration) -> Self {
        let seconds = delay.as_secs().saturating_add((delay.subsec_nanos() > 0).into());
        self.with_header(RETRY_AFTER, seconds.into())
    }

    /// Sets a response header, replacing any with the same name.
    #[must_use]
    pub fn with_header(mut self, name: HeaderName, value: HeaderValue) -> Self {
        self.headers.retain(|(existing_name, _)| *existing_name != name);
        self.headers.push((name, value));
        self
    }

    /// The response status.
    pub fn status(&self) -> StatusCode {
        self.status
    }

    pub(crate) fn backpressured() -> Self {
        Self::new(StatusCode::TOO_MANY_REQUESTS, "the queue is at capacity")
            .with_retry_after(RETRY_AFTER_DELAY)
    }

    pub(crate) fn unavailable(detail: &'static str) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, detail).with_retry_after(RETRY_AFTER_DELAY)
    }
}

/// Errors in the request are returned to the client. Server-side errors are logged instead.
impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        match error {
            Error::TooLarge { .. } => Self::new(StatusCode::PAYLOAD_TOO_LARGE, error.to_string()),
            Error::Empty(_) | Error::InvalidId(_) | Error::SentInFuture { .. } => {
                Self::malformed(error.to_string())
            }
            Error::Backpressured(_) | Error::Busy => Self::backpressured(),
            Error::Closed => Self::unavailable("the service is shutting down"),
            _ => {
                tracing::error!(error = ?redact_error(&error), "a request failed");
                match error {
                    Error::NotCommitted(_) | Error::OutcomeUnknown(_) => {
                        Self::unavailable("the store cannot be written to")
                    }
                    _ => Self::new(StatusCode::INTERNAL_SERVER_ERROR, "the request failed here"),
                }
            }
        }
    }
}

/// Formats `error` for the log, without a codec's message, which may quote a payload or a value.
fn redact_error(error: &Error) -> String {
    const DECODE_PREFIX: &str = "cannot decode a value";
    match error {
        Error::Decode { name, .. } => format!("{DECODE_PREFIX} of {name:?}"),
        Error::Encode { name, .. } => format!("cannot encode a value for {name:?}"),
        // A callback's error holds the text of the error that it propagated.
        _ => {
            let mut text = error.to_string();
            if let Some(start) = text.find(DECODE_PREFIX) {
                text.truncate(start + DECODE_PREFIX.len());
            }
            text
        }
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let problem = serde_json::json!({
            "title": self.status.canonical_reason().unwrap_or_default(),
            "status": self.status.as_u16(),
            "detail": self.detail,
        });
        let content_type = [(CONTENT_TYPE, "application/problem+json")];
        let mut response = (self.status, content_type, problem.to_string()).into_response();
        response.headers_mut().extend(self.headers);
        response
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_logged_error_does_not_quote_stored_data() {
        let cause = onceward::BoxError::from("invalid type: string swordfish");
        let direct = Error::Decode { name: "users".into(), cause: cause.into() };
        let nested = Error::Callback { callback: "a sink", error: direct.to_string() };
        assert_eq!(redact_error(&direct), r#"cannot decode a value of "users""#);
        assert_eq!(redact_error(&nested), "a sink failed: cannot decode a value");
    }

    #[test]
    fn retry_after_is_rounded_up_and_replaces_only_the_previous_retry_after() {
        let refusal = Refusal::unauthenticated("Bearer", "").with_retry_after(RETRY_AFTER_DELAY);
        let response = refusal.with_retry_after(Duration::from_millis(1001)).into_response();
        assert_eq!(Vec::from_iter(response.headers().get_all(RETRY_AFTER)), ["2"]);
        assert_eq!(response.headers()[WWW_AUTHENTICATE], "Bearer");
    }
}
