//! Signing and posting to one endpoint.

use std::sync::Arc;

use axum::http::{Request, StatusCode, Uri};
use bytes::Bytes;
use onceward::{Answer, Attempt, Failure, OutboxMessage, Report, Timestamp, Transport};

use super::Endpoint;
use crate::client::{Client, RequestSender, build_retry_report, describe_status};
use crate::id_encoding::encode_id;
use crate::webhooks_in::standard::{
    ID_HEADER, SIGNATURE_HEADER, TIMESTAMP_HEADER, compute_signature,
};

/// The response body is read only so that the connection can be reused.
const MAX_RESPONSE_BYTES: usize = 64 << 10;

pub(super) struct WebhookSender {
    pub(super) client: Client,
    pub(super) url: Uri,
    pub(super) endpoint: Endpoint,
}

pub(super) struct WebhookTransport(pub(super) Arc<WebhookSender>);

impl Transport for WebhookTransport {
    fn send(&self, attempts: Vec<Attempt>) {
        self.0.client.spawn_requests(&self.0.url, &self.0, attempts);
    }
}

impl RequestSender for WebhookSender {
    async fn send_request(
        &self,
        message: &OutboxMessage,
        mut request: Request<Bytes>,
    ) -> Result<Report, Failure> {
        // Uses the system clock, not the engine's, since the receiver compares the timestamp with
        // its own.
        let now = Timestamp::now();
        let (id, timestamp) = (encode_id(message.id()), (now.as_micros() / 1_000_000).to_string());
        let signatures: Vec<_> = (self.endpoint.list_signing_secrets(now))
            .map(|secret| compute_signature(secret, &id, &timestamp, message.payload()))
            .collect();
        for (name, value) in [
            (ID_HEADER, id),
            (TIMESTAMP_HEADER, timestamp),
            (SIGNATURE_HEADER, signatures.join(" ")),
        ] {
            request.headers_mut().insert(name, value.try_into()?);
        }

        let response = self.client.execute(request, MAX_RESPONSE_BYTES).await?;
        Ok(match response.status() {
            status if status.is_success() => Answer::Accepted.into(),
            status @ StatusCode::GONE => {
                build_retry_report(&response, describe_status(status)).and_pause()
            }
            status => build_retry_report(&response, describe_status(status)),
        })
    }
}
