//! The sender of peer batches.
//!
//! Attempts are queued, and up to `max_requests` tasks each post one batch from the queue at a
//! time. A single attempt is sent immediately, and batches grow with the load, without a timer.
//! Requests may be reordered, which is safe because no two attempts in flight share an ordering
//! key.

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::http::header::AUTHORIZATION;
use axum::http::{HeaderValue, StatusCode, Uri};
use onceward::{Attempt, Report, Transport, limits};
use parking_lot::Mutex;

use super::wire::{self, DeliveryResult};
use crate::client::{Client, build_post_request, describe_status, get_retry_delay, parse_url};
use crate::error::{Error, Result};
use crate::secret::Secret;

/// The size limit of a batch of several messages, chosen to pass common proxy limits.
const MAX_BATCH_BYTES: usize = 1 << 20;

/// A [`Transport`] to an inbox of an engine that serves a [`PeerRouter`](crate::PeerRouter).
#[must_use]
pub struct Peer {
    target: Arc<Target>,
    max_requests: usize,
    window: Option<Duration>,
    queue: Arc<Mutex<Queue>>,
}

#[derive(Clone)]
struct Target {
    client: Client,
    url: Uri,
    inbox: String,
    authorization: Option<HeaderValue>,
}

#[derive(Default)]
struct Queue {
    /// Each attempt with the time at which it was queued.
    attempts: VecDeque<(Attempt, Instant)>,
    /// The number of [`BatchSender`] tasks. At least 1 while `attempts` is not empty.
    sender_count: usize,
}

impl Peer {
    /// Creates a transport to `inbox`, at the router that is served under `base_url`.
    pub fn new(client: &Client, base_url: &str, inbox: impl Into<String>) -> Result<Self> {
        if base_url.contains(['?', '#']) {
            return Err(Error::InvalidUrl("base_url must not have a query or a fragment"));
        }
        let base = parse_url(base_url)?.to_string();
        let url = parse_url(&[base.trim_end_matches('/'), wire::PATH].concat())?;
        let inbox = inbox.into();
        let (field, size, limit) = ("inbox name", inbox.len(), limits::NAME);
        if size == 0 {
            return Err(onceward::Error::Empty(field).into());
        } else if size > limit {
            return Err(onceward::Error::TooLarge { field, size, limit }.into());
        }
        let target = Target { client: client.clone(), url, inbox, authorization: None };
        Ok(Self { target: Arc::new(target), max_requests: 4, window: None, queue: Arc::default() })
    }

    /// Sends a bearer token with each request.
    pub fn bearer(mut self, token: &Secret) -> Result<Self> {
        Arc::make_mut(&mut self.target).authorization = Some(token.to_bearer_header()?);
        Ok(self)
    }

    /// The receiving engine's deduplication window, within which retries must end. The default is
    /// the sender's window.
    pub fn window(self, window: Duration) -> Self {
        Self { window: Some(window), ..self }
    }

    /// The maximum number of requests in flight, at least 1. Each uses one connection. The default
    /// is 4.
    pub fn max_requests(self, requests: usize) -> Self {
        Self { max_requests: requests.max(1), ..self }
    }
}

impl Transport for Peer {
    fn send(&self, attempts: Vec<Attempt>) {
        let (mut queue, now) = (self.queue.lock(), Instant::now());
        queue.attempts.extend(attempts.into_iter().map(|attempt| (attempt, now)));
        if queue.sender_count < self.max_requests {
            queue.sender_count += 1;
            drop(queue);
            let sender =
                BatchSender { target: self.target.clone(), queue: Some(self.queue.clone()) };
            self.target.client.spawn(sender.run());
        }
    }

    fn is_inbox(&self) -> bool {
        true
    }

    fn receiver_window(&self) -> Option<Duration> {
        self.window
    }
}

impl fmt::Debug for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Target { url, inbox, .. } = &*self.target;
        f.debug_struct("Peer")
            .field("host", &url.host())
            .field("inbox", inbox)
            .finish_non_exhaustive()
    }
}

/// A task that posts batches, counted in `Queue::sender_count`.
struct BatchSender {
    target: Arc<Target>,
    /// `None` once this task has been subtracted from `sender_count`.
    queue: Option<Arc<Mutex<Queue>>>,
}

impl BatchSender {
    async fn run(mut self) {
        while let Some(batch) = self.take_next_batch() {
            match self.target.post_batch(&batch).await {
                Ok(results) => {
                    for (attempt, result) in batch.into_iter().zip(results) {
                        attempt.report(result);
                    }
                }
                Err(report) => {
                    for attempt in batch {
                        attempt.report(Report::clone(&report));
                    }
                }
            }
        }
    }

    /// Returns `None` if the queue is empty, and then decrements `sender_count` under the same
    /// lock, so that no attempt is left without a sender.
    fn take_next_batch(&mut self) -> Option<Vec<Attempt>> {
        let shared = self.queue.take()?;
        let mut queue = shared.lock();
        // Without this, the engine's retries would accumulate while the receiver is unresponsive.
        let timeout = self.target.client.timeout();
        while let Some((attempt, _)) =
            queue.attempts.pop_front_if(|(_, queued_at)| queued_at.elapsed() > timeout)
        {
            attempt.report(Report::failure(format!(
                "no connection became available within {timeout:?}"
            )));
        }
        let mut size = wire::empty_batch_size(&self.target.inbox);
        let within_limit =
            queue.attempts.iter().take(wire::MAX_MESSAGES).take_while(|(attempt, _)| {
                size += wire::max_encoded_size(attempt);
                size <= MAX_BATCH_BYTES
            });
        let count = within_limit.count().max(1);
        if queue.attempts.is_empty() {
            queue.sender_count -= 1;
            return None;
        }
        self.queue = Some(shared.clone());
        Some(queue.attempts.drain(..count).map(|(attempt, _)| attempt).collect())
    }
}

/// Has an effect only if the runtime shuts down during the task. Dropping the queued attempts
/// reports them as failed.
impl Drop for BatchSender {
    fn drop(&mut self) {
        if let Some(queue) = self.queue.take() {
            let mut queue = queue.lock();
            queue.sender_count -= 1;
            queue.attempts.clear();
        }
    }
}

impl Target {
    /// Returns a result for each attempt, or one failure for the whole batch.
    async fn post_batch(&self, batch: &[Attempt]) -> Result<Vec<DeliveryResult>, Box<Report>> {
        let body =
            wire::encode_batch(&self.inbox, batch.iter().map(|attempt| &attempt.message().message));
        let mut request =
            build_post_request(&self.url, HeaderValue::from_static(wire::BATCH_TYPE), body);
        request
            .headers_mut()
            .extend(self.authorization.clone().map(|value| (AUTHORIZATION, value)));
        let response =
            self.client.execute(request, wire::MAX_BODY_BYTES).await.map_err(Report::failure)?;
        if response.status() != StatusCode::OK {
            let delay = get_retry_delay(&response);
            let report = Report::failure(describe_status(response.status()));
            return Err(report.with_retry_after(delay).into());
        }
        let body = response.into_body().map_err(Report::failure)?;
        let results = wire::decode_answers(body).map_err(Report::failure)?;
        if results.len() != batch.len() {
            return Err(Report::failure(format!(
                "expected one answer for each of {} messages, got {}",
                batch.len(),
                results.len()
            ))
            .into());
        }
        Ok(results)
    }
}
