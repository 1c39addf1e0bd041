//! The receiver of peer batches.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::Request;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use onceward::{Answer, Engine, InboxMessage};

use super::wire::{self, DeliveryResult, WireError};
use crate::headers::get_media_type;
use crate::server::{Access, BodyBudget, BodyLimits, Refusal};

/// Separate from the webhooks' budget, so that unauthenticated requests cannot delay peers.
static BATCH_BUDGET: BodyBudget = BodyBudget::new(BodyBudget::DEFAULT_BYTES);

/// Receives batches from [`Peer`](crate::Peer)s at `/onceward/deliveries`, and responds once they
/// are durable.
///
/// Sinks run on the runtime's threads, so they should not block.
#[derive(Debug)]
#[must_use]
pub struct PeerRouter {
    engine: Engine,
    access: Access,
    inboxes: BTreeSet<String>,
    limits: BodyLimits,
}

impl PeerRouter {
    /// Exposes only `inboxes`, to clients that satisfy `access`.
    pub fn new(
        engine: &Engine,
        access: Access,
        inboxes: impl IntoIterator<Item = impl Into<String>>,
    ) -> Self {
        Self {
            engine: engine.clone(),
            access,
            inboxes: inboxes.into_iter().map(Into::into).collect(),
            limits: BodyLimits {
                max_bytes: wire::MAX_BODY_BYTES,
                budget: &BATCH_BUDGET,
                ..BodyLimits::default()
            },
        }
    }

    /// The timeout for receiving a batch. The default is 10 seconds.
    pub fn body_timeout(mut self, timeout: Duration) -> Self {
        self.limits.timeout = timeout;
        self
    }

    /// Returns a router to serve, or to merge into another.
    pub fn build<S: Clone + Send + Sync + 'static>(self) -> Router<S> {
        let router = Arc::new(self);
        Router::new()
            .route(wire::PATH, post(|request| async move { router.receive_batch(request).await }))
    }

    async fn receive_batch(&self, request: Request) -> Result<Response, Refusal> {
        self.access.check(request.headers())?;
        let unsupported = |detail| Refusal::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, detail);
        if get_media_type(request.headers()) != wire::BATCH_TYPE {
            return Err(unsupported(format!("the content type must be {}", wire::BATCH_TYPE)));
        }
        let body = self.limits.read(request).await?.into_body();
        let (inbox, messages) = wire::decode_batch(body).map_err(|error| match error {
            WireError::Version(_) => unsupported(error.to_string()),
            WireError::Malformed => Refusal::malformed(error.to_string()),
        })?;
        let results = if self.inboxes.contains(&inbox) {
            self.deliver_batch(&inbox, &messages).await
        } else {
            vec![Ok(Answer::HandlerNotFound); messages.len()]
        };
        Ok(([(CONTENT_TYPE, wire::ANSWERS_TYPE)], wire::encode_answers(&results)).into_response())
    }

    /// Submits all `messages` before awaiting any, so that they share a sync. Each has its own
    /// transaction, so that a conflict reruns only one sink.
    async fn deliver_batch(&self, inbox: &str, messages: &[InboxMessage]) -> Vec<DeliveryResult> {
        let mut tickets = Vec::with_capacity(messages.len());
        for message in messages {
            tickets.push(self.engine.submit_async(|tx| tx.deliver(inbox, message)).await);
        }
        let mut results = Vec::with_capacity(messages.len());
        for ticket in tickets {
            let answer = async { ticket?.await }.await;
            results.push(answer.map_err(|error| Refusal::from(error).to_string()));
        }
        results
    }
}
