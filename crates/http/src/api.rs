//! A transport for third-party APIs.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use axum::http::header::{AUTHORIZATION, RETRY_AFTER};
use axum::http::{HeaderMap, HeaderName, HeaderValue, Request, Response, StatusCode, Uri};
use bytes::Bytes;
use onceward::{Answer, Attempt, Failure, MessageId, OutboxMessage, Reject, Report, Transport};

use crate::client::{
    BodyError, Client, RequestSender, build_retry_report, describe_status, get_retry_delay,
    parse_url,
};
use crate::error::Result;
use crate::id_encoding::{encode_id, sha256_hex};
use crate::idempotency::{IDEMPOTENCY_KEY, MAX_KEY_LENGTH};
use crate::secret::Secret;
use crate::trace_context::inject_trace_context;

/// Providers commonly delete an idempotency key after 24 hours.
const DEFAULT_RETRY_TIMEOUT: Duration = Duration::from_hours(23);

type Prepare = dyn Fn(&OutboxMessage, &mut Request<Bytes>) -> Result<(), Failure> + Send + Sync;
type Interpret = dyn Fn(&Response<Bytes>) -> Report + Send + Sync;

/// A [`Transport`] that POSTs each payload to an API, with the message's id as `Idempotency-Key`.
///
/// The response's body is the reply passed to `on_retired`. The destination's `retry_timeout`
/// defaults to 23 hours, and must be shorter than the time for which the provider stores a key.
#[derive(Clone)]
#[must_use]
pub struct Api(Arc<Settings>);

#[derive(Clone)]
struct Settings {
    client: Client,
    url: Uri,
    headers: HeaderMap,
    quotes_key: bool,
    max_response_bytes: usize,
    prepare: Arc<Prepare>,
    interpret: Arc<Interpret>,
}

impl Api {
    /// Creates a transport to `url`.
    pub fn new(client: &Client, url: &str) -> Result<Self> {
        Ok(Self(Arc::new(Settings {
            client: client.clone(),
            url: parse_url(url)?,
            headers: HeaderMap::new(),
            quotes_key: true,
            max_response_bytes: 1 << 20,
            prepare: Arc::new(|_, _| Ok(())),
            interpret: Arc::new(Self::by_status),
        })))
    }

    /// Sends a bearer token with each request.
    pub fn bearer(self, token: &Secret) -> Result<Self> {
        Ok(self.header(AUTHORIZATION, token.to_bearer_header()?))
    }

    /// Sends a header with each request. The header is not stored, so it can hold a credential.
    pub fn header(self, name: HeaderName, mut value: HeaderValue) -> Self {
        value.set_sensitive(true);
        self.update_settings(|settings| drop(settings.headers.insert(name, value)))
    }

    /// Omits the double quotes that the IETF draft requires around the key, for a provider that
    /// rejects them. Set this before the first send: a provider may treat the two forms as
    /// different keys.
    pub fn bare_key(self) -> Self {
        self.update_settings(|settings| settings.quotes_key = false)
    }

    /// The maximum length of a response body: by default 1 MiB, and at most 32 MiB. A successful
    /// response with a longer body is not retried: the send retires as
    /// [`UnreadableReply`](onceward::DeadReason::UnreadableReply).
    pub fn max_response_bytes(self, bytes: usize) -> Self {
        self.update_settings(|settings| {
            settings.max_response_bytes = bytes.min(onceward::limits::VALUE)
        })
    }

    /// Sets a callback that modifies each request's method, URL, headers or body. Escape text from
    /// a message with [`encode_text`](crate::encode_text). An error fails the attempt, and a
    /// [`Reject`] fails the send permanently.
    pub fn prepare(
        self,
        prepare: impl Fn(&OutboxMessage, &mut Request<Bytes>) -> Result<(), Failure>
        + Send
        + Sync
        + 'static,
    ) -> Self {
        self.update_settings(|settings| settings.prepare = Arc::new(prepare))
    }

    /// Sets the callback that maps a response to a report, replacing
    /// [`by_status`](Self::by_status).
    ///
    /// The `Retry-After` of a 429 or 503 applies unless the report has its own delay. An error
    /// response whose body is too long or cannot be decoded is passed with an empty body.
    pub fn interpret(
        self,
        interpret: impl Fn(&Response<Bytes>) -> Report + Send + Sync + 'static,
    ) -> Self {
        self.update_settings(|settings| settings.interpret = Arc::new(interpret))
    }

    /// The default mapping from a response to a report. The body is the reply.
    ///
    /// A 2xx or 303 is delivered. A 4xx is rejected permanently, with the status as its code, except
    /// for the transient ones: 401, 403, 408, 409, 421, 425, 429, and 413 with `Retry-After`. Any
    /// other response is retried, no earlier than its `Retry-After`.
    pub fn by_status(response: &Response<Bytes>) -> Report {
        let status = response.status();
        let reason = || describe_response(status, response.extensions().get());
        let is_transient = match status.as_u16() {
            401 | 403 | 408 | 409 | 421 | 425 | 429 => true,
            413 => response.headers().contains_key(RETRY_AFTER),
            _ => !status.is_client_error(),
        };
        let report = if is_processed(status) {
            Answer::Accepted.into()
        } else if is_transient {
            build_retry_report(response, reason())
        } else {
            Answer::DeadLettered(Reject::new(reason()).with_code(status.as_u16().into())).into()
        };
        report.with_reply(response.body().clone())
    }

    fn update_settings(mut self, update: impl FnOnce(&mut Settings)) -> Self {
        update(Arc::make_mut(&mut self.0));
        self
    }
}

impl RequestSender for Settings {
    async fn send_request(
        &self,
        message: &OutboxMessage,
        mut request: Request<Bytes>,
    ) -> Result<Report, Failure> {
        let headers = request.headers_mut();
        headers.extend(self.headers.clone());
        headers.insert(IDEMPOTENCY_KEY, self.format_key(message.id()).try_into()?);
        inject_trace_context(message, headers);
        (self.prepare)(message, &mut request)?;
        Ok(self.interpret_response(self.client.execute(request, self.max_response_bytes).await?))
    }
}

/// Returns `true` if `status` shows that the request took effect. A 303 points to the result of a
/// request that was processed (RFC 9110, 15.4.4).
fn is_processed(status: StatusCode) -> bool {
    status.is_success() || status == StatusCode::SEE_OTHER
}

fn describe_response(status: StatusCode, body_error: Option<&BodyError>) -> String {
    match body_error {
        Some(error) => format!("{}, and {error}", describe_status(status)),
        None => describe_status(status),
    }
}

impl Settings {
    fn interpret_response(&self, response: Response<Result<Bytes, BodyError>>) -> Report {
        let (status, (mut head, body)) = (response.status(), response.into_parts());
        let body = match body {
            Ok(body) => body,
            Err(error) if is_processed(status) => {
                return Report::unreadable_reply(describe_response(status, Some(&error)));
            }
            // The next response may be complete.
            Err(error @ BodyError::Incomplete(_)) => {
                let reason = describe_response(status, Some(&error));
                return build_retry_report(&Response::from_parts(head, ()), reason);
            }
            Err(error) => {
                head.extensions.insert(error);
                Bytes::new()
            }
        };
        let response = Response::from_parts(head, body);
        let report = (self.interpret)(&response);
        if matches!(status.as_u16(), 429 | 503) && report.retry_after().is_none() {
            return report.with_retry_after(get_retry_delay(&response));
        }
        report
    }

    /// Returns the `Idempotency-Key` for `id`. An encoded id never contains `=`, so it cannot equal
    /// a digest key.
    fn format_key(&self, id: &MessageId) -> String {
        let quote = if self.quotes_key { "\"" } else { "" };
        match format!("{quote}{}{quote}", encode_id(id)) {
            key if key.len() <= MAX_KEY_LENGTH => key,
            _ => format!("{quote}sha256={}{quote}", sha256_hex(id.as_str())),
        }
    }
}

impl Transport for Api {
    fn send(&self, attempts: Vec<Attempt>) {
        self.0.client.spawn_requests(&self.0.url, &self.0, attempts);
    }

    fn default_retry_timeout(&self) -> Option<Duration> {
        Some(DEFAULT_RETRY_TIMEOUT)
    }
}

/// Includes only the host, since the URL's path and query may be secret.
impl fmt::Debug for Api {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Api").field("host", &self.0.url.host()).finish_non_exhaustive()
    }
}
