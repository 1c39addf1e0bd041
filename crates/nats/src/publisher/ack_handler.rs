//! Converting the broker's reply to a publish into the result of the attempt.

use std::sync::Arc;

use async_nats::client::{PublishError, PublishErrorKind};
use async_nats::jetstream::context::traits::TimeoutProvider;
use async_nats::{Message, Request, StatusCode};
use onceward::{Answer, Attempt, BoxError, OutboxMessage, Reject, Report};
use tokio::time::timeout;

use super::{Options, Target};
use crate::error::code;
use crate::stream::{self, LossPolicy};
use crate::wire::{self, PublishAck};

/// Interprets the replies to one batch.
#[derive(Clone)]
pub(super) struct AckHandler {
    pub(super) target: Arc<Target>,
    pub(super) options: Options,
    /// The stream that was verified before the batch was published.
    pub(super) verified_stream: Option<Arc<str>>,
}

impl AckHandler {
    /// Reports the result of `attempt`, from a new task if that needs further requests.
    pub(super) fn handle_reply(&self, attempt: Attempt, reply: Message) {
        match parse_reply(&reply) {
            PublishAck::Stored { stream } if self.is_verified(&stream) => {
                attempt.report(Answer::Accepted);
            }
            _ => {
                let handler = self.clone();
                tokio::spawn(async move {
                    let result = handler.resolve_ack(&attempt, parse_reply(&reply)).await;
                    attempt
                        .report(result.unwrap_or_else(|error| Report::failure(error.to_string())));
                });
            }
        }
    }

    async fn resolve_ack(
        &self,
        send: &OutboxMessage,
        ack: PublishAck<'_>,
    ) -> Result<Report, BoxError> {
        // The broker drops each repeat of an id for its duplicate window, even if it has no copy.
        // An inbox deduplicates by itself, so it is safe to bypass the broker's deduplication.
        if !self.options.is_inbox || !self.is_duplicate_without_copy(&ack).await {
            return self.convert_to_report(ack).await;
        }
        let Target { jetstream, subject, .. } = &*self.target;
        let request = Request::new()
            .headers(wire::encode_headers_without_broker_id(send))
            .payload(send.payload().clone())
            .timeout(Some(jetstream.timeout()));
        let reply = jetstream.client().send_request(subject.clone(), request).await?;
        self.convert_to_report(parse_reply(&reply)).await
    }

    /// Returns `true` if `ack` reports a duplicate, unless the stream is known to hold the
    /// original.
    async fn is_duplicate_without_copy(&self, ack: &PublishAck<'_>) -> bool {
        let PublishAck::Duplicate { stream, sequence } = ack else {
            return *ack == PublishAck::DuplicateNotStored;
        };
        let original = stream::fetch_next_message(&self.target.jetstream, stream, ">", *sequence);
        !matches!(original.await, Ok(Some(original)) if original.sequence == *sequence)
    }

    async fn convert_to_report(&self, ack: PublishAck<'_>) -> Result<Report, BoxError> {
        let (stream, answer) = match ack {
            PublishAck::Stored { stream } => (stream, Answer::Accepted),
            PublishAck::Duplicate { stream, .. } => (stream, Answer::Duplicate),
            PublishAck::DuplicateNotStored => {
                return Ok(Report::declined(
                    "the broker reports a duplicate with sequence 0, which is not stored",
                ));
            }
            PublishAck::StreamFull => return Ok(Answer::Backpressured.into()),
            PublishAck::TooLarge(reason) => return Ok(reject_as_too_large(reason)),
            PublishAck::Failed(reason) => return Err(reason.into()),
        };
        if !self.is_verified(&stream) {
            let Target { jetstream, verifier, .. } = &*self.target;
            let verification = timeout(jetstream.timeout(), verifier.verify_stream(&stream));
            verification.await.map_err(|_| format!("`STREAM.INFO` for {stream:?} timed out"))??;
        }
        Ok(answer.into())
    }

    fn is_verified(&self, stream: &str) -> bool {
        self.options.loss_policy == LossPolicy::Allow
            || self.verified_stream.as_deref() == Some(stream)
    }
}

fn parse_reply(reply: &Message) -> PublishAck<'_> {
    if reply.status == Some(StatusCode::NO_RESPONDERS) {
        return PublishAck::Failed("no stream takes the subject".into());
    }
    PublishAck::parse(&reply.payload)
}

/// Returns the result of an attempt that the client did not publish.
pub(super) fn convert_publish_error(error: &PublishError) -> Report {
    match error.kind() {
        PublishErrorKind::MaxPayloadExceeded => reject_as_too_large(error.to_string()),
        _ => Report::failure(error.to_string()),
    }
}

pub(super) fn reject_as_too_large(reason: String) -> Report {
    Answer::DeadLettered(Reject::new(reason).with_code(code::TOO_LARGE)).into()
}
