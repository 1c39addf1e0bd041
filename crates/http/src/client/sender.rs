//! Transports that make one request for each attempt.

use std::sync::Arc;

use axum::http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use axum::http::{HeaderValue, Request, Uri};
use bytes::Bytes;
use onceward::{Answer, Attempt, Failure, OutboxMessage, Reject, Report};

use super::{Client, build_post_request};

/// The part of such a transport that handles one message.
pub(crate) trait RequestSender: Send + Sync + 'static {
    /// Adds the transport's headers to `request`, sends it, and maps the response to a report.
    fn send_request(
        &self,
        message: &OutboxMessage,
        request: Request<Bytes>,
    ) -> impl Future<Output = Result<Report, Failure>> + Send;
}

impl Client {
    /// Spawns a task for each attempt, which POSTs its payload to `url`.
    pub(crate) fn spawn_requests(
        &self,
        url: &Uri,
        sender: &Arc<impl RequestSender>,
        attempts: Vec<Attempt>,
    ) {
        for attempt in attempts {
            let (sender, request) = (sender.clone(), build_request(url, &attempt));
            self.spawn(async move {
                let result = async { sender.send_request(&attempt, request?).await }.await;
                attempt.report(result.unwrap_or_else(report_failure));
            });
        }
    }
}

/// Builds a POST with the headers of `message` that describe its payload: `content-type`, which
/// defaults to JSON, and `content-encoding`. Other headers are private to the application.
fn build_request(url: &Uri, message: &OutboxMessage) -> Result<Request<Bytes>, Reject> {
    let json = HeaderValue::from_static("application/json");
    let mut request = build_post_request(url, json, message.payload().clone());
    for name in [CONTENT_TYPE, CONTENT_ENCODING] {
        if let Some(value) = message.header(name.as_str()) {
            let value = HeaderValue::from_bytes(value).map_err(|_| {
                Reject::new(format!("the message's {name} header is not legal in HTTP"))
            })?;
            request.headers_mut().insert(name, value);
        }
    }
    Ok(request)
}

/// A [`Reject`] is permanent, as in every other callback. Any other failure is retried.
fn report_failure(failure: Failure) -> Report {
    match failure.into_inner().downcast::<Reject>() {
        Ok(reject) => Answer::DeadLettered(*reject).into(),
        Err(error) => Report::failure(error),
    }
}
