//! Inbound webhooks: verify the request, deliver it to an inbox, and respond once it is durable.

mod cloud_events;
mod github;
pub(crate) mod standard;
mod webhook_id;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::Request;
use axum::http::header::CONTENT_TYPE;
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode};
use axum::routing::{MethodRouter, post};
use bytes::Bytes;
use onceward::{Answer, Engine, Envelope, InboxMessage, MessageId, Timestamp, Transaction};

pub use cloud_events::CloudEvents;
pub use github::GitHub;
pub use standard::StandardWebhooks;

use crate::headers::get_single_header;
use crate::server::{BodyLimits, Refusal};
use crate::trace_context::extract_trace_context;

/// Authenticates one kind of sender's requests, and converts them to messages.
pub trait Scheme: Send + Sync + 'static {
    /// Rejects a request by its headers, before the body is read. This is only an optimization:
    /// [`verify`](Self::verify) must not rely on it.
    fn screen(&self, _headers: &HeaderMap, _now: Timestamp) -> Result<(), Refusal> {
        Ok(())
    }

    /// Like [`screen`](Self::screen), which it calls by default, with access to the URL too.
    fn screen_head(&self, head: &Parts, now: Timestamp) -> Result<(), Refusal> {
        self.screen(&head.headers, now)
    }

    /// Verifies `request`, and returns its message.
    ///
    /// `now` is the time of receipt. Use it as `sent_at`, unless the request has a timestamp that
    /// is the same in every attempt. Do not copy credentials into the message: a dead letter would
    /// store them.
    fn verify(&self, request: &Request<Bytes>, now: Timestamp) -> Result<InboxMessage, Refusal>;

    /// Delivers the `message` that [`verify`](Self::verify) returned for a request with `headers`.
    /// A scheme that wraps another must forward this call.
    fn deliver(
        &self,
        tx: &mut Transaction,
        inbox: &str,
        message: &InboxMessage,
        _headers: &HeaderMap,
    ) -> onceward::Result<Answer> {
        tx.deliver(inbox, message)
    }

    /// The default for [`WebhookRoute::max_body_bytes`]: 1 MiB unless overridden.
    fn default_max_body_bytes(&self) -> usize {
        BodyLimits::default().max_bytes
    }

    /// If the sender validates an endpoint with `OPTIONS`, returns the function that maps the
    /// request's headers to the response's.
    fn options_handler(&self) -> Option<fn(&HeaderMap) -> HeaderMap> {
        None
    }
}

/// Delivers one sender's webhooks to an inbox.
///
/// The route responds with 202 for a new message and 200 for a duplicate, in both cases once the
/// message is durable. A full inbox gives 429, and a sink's rejection 422. Sinks run on the
/// runtime's threads, so they should not block.
#[must_use]
pub struct WebhookRoute {
    engine: Engine,
    inbox: String,
    scheme: Box<dyn Scheme>,
    limits: BodyLimits,
}

impl WebhookRoute {
    /// Creates a route to `inbox`. Senders choose their own ids, so use a separate inbox for each
    /// sender.
    pub fn new(engine: &Engine, inbox: impl Into<String>, scheme: impl Scheme) -> Self {
        let (engine, scheme) = (engine.clone(), Box::new(scheme));
        let limits =
            BodyLimits { max_bytes: scheme.default_max_body_bytes(), ..BodyLimits::default() };
        Self { engine, inbox: inbox.into(), scheme, limits }
    }

    /// The maximum body size; a larger body gets 413. The default is 32 MiB for [`GitHub`], and otherwise 1 MiB.
    pub fn max_body_bytes(mut self, bytes: usize) -> Self {
        self.limits.max_bytes = bytes;
        self
    }

    /// The timeout for receiving the body, after which the request gets 408. The default is 10
    /// seconds.
    pub fn body_timeout(mut self, timeout: Duration) -> Self {
        self.limits.timeout = timeout;
        self
    }

    /// A handler of POST requests, and of the scheme's `OPTIONS` handshake, for any path.
    pub fn build<S: Clone + Send + Sync + 'static>(self) -> MethodRouter<S> {
        let options_handler = self.scheme.options_handler();
        let route = Arc::new(self);
        let router = post(|request| async move { route.receive(request).await });
        match options_handler {
            Some(handler) => {
                router.options(move |headers: HeaderMap| async move { handler(&headers) })
            }
            None => router,
        }
    }

    /// Handles one POST request. Call this from a custom handler, such as one that looks up the
    /// sender first.
    pub async fn receive(&self, request: Request) -> Result<StatusCode, Refusal> {
        let (head, body) = request.into_parts();
        self.scheme.screen_head(&head, self.engine.now())?;
        let request = self.limits.read(Request::from_parts(head, body)).await?;
        let message = self.scheme.verify(&request, self.engine.now())?;
        // Never respond with 410, which makes a sender disable the endpoint permanently.
        let unprocessable = |detail: String| Refusal::new(StatusCode::UNPROCESSABLE_ENTITY, detail);
        let deliver = |tx: &mut Transaction| {
            self.scheme.deliver(tx, &self.inbox, &message, request.headers())
        };
        match self.engine.transact_async(deliver).await? {
            Answer::Accepted => Ok(StatusCode::ACCEPTED),
            Answer::Duplicate => Ok(StatusCode::OK),
            Answer::Backpressured => Err(Refusal::backpressured()),
            Answer::HandlerNotFound => {
                tracing::error!(inbox = ?self.inbox, "the webhook inbox is missing or has no handler");
                Err(Refusal::unavailable("no handler is registered for this message"))
            }
            Answer::Expired => Err(unprocessable(
                "the message's sent_at is older than the deduplication window".into(),
            )),
            Answer::DeadLettered(reject) => Err(unprocessable(reject.to_string())),
        }
    }
}

impl fmt::Debug for WebhookRoute {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WebhookRoute").field("inbox", &self.inbox).finish_non_exhaustive()
    }
}

/// Builds an envelope from the request body and the only headers that are known to contain no
/// secret: `Content-Type` and the trace context.
fn build_envelope(id: MessageId, request: &Request<Bytes>) -> Envelope {
    let mut envelope = Envelope::new(id, request.body().clone());
    if let Some(content_type) = get_single_header(request.headers(), CONTENT_TYPE) {
        envelope = envelope.with_header(CONTENT_TYPE.as_str(), content_type.to_owned());
    }
    extract_trace_context(request.headers(), envelope)
}
