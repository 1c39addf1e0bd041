//! Standard Webhooks' symmetric signatures.

use std::time::Duration;

use axum::http::{HeaderMap, Request};
use base64::prelude::{BASE64_STANDARD, Engine as _};
use bytes::Bytes;
use onceward::{Answer, Envelope, InboxMessage, Timestamp, Transaction, limits};

use super::{Scheme, build_envelope, webhook_id};
use crate::headers::get_single_header;
use crate::id_encoding::decode_id;
use crate::secret::{Keyring, Secret};
use crate::server::Refusal;

pub(crate) const ID_HEADER: &str = "webhook-id";
pub(crate) const TIMESTAMP_HEADER: &str = "webhook-timestamp";
pub(crate) const SIGNATURE_HEADER: &str = "webhook-signature";

/// Returns one entry of the `webhook-signature` header.
pub(crate) fn compute_signature(secret: &Secret, id: &str, timestamp: &str, body: &[u8]) -> String {
    let mac = secret.hmac_sha256(&[id.as_bytes(), b".", timestamp.as_bytes(), b".", body]);
    format!("v1,{}", BASE64_STANDARD.encode(mac))
}

/// The [Standard Webhooks](https://www.standardwebhooks.com) scheme, with `v1` signatures.
///
/// The id is `webhook-id`, and the subject is the JSON body's `type`, if it has one. The timestamp
/// changes with each attempt, so `sent_at` is the time of receipt.
#[derive(Clone, Debug)]
#[must_use]
pub struct StandardWebhooks {
    secrets: Keyring,
    tolerance: Duration,
}

struct SignatureHeaders<'a> {
    id: &'a str,
    timestamp: &'a str,
    signatures: &'a str,
}

impl StandardWebhooks {
    /// Accepts requests signed with the given secret, or with any secret of the given keyring.
    pub fn new(secrets: impl Into<Keyring>) -> Self {
        Self { secrets: secrets.into(), tolerance: Duration::from_mins(5) }
    }

    /// The maximum difference between `webhook-timestamp` and the clock, in either direction. Keep
    /// it below half the engine's window, so that a replayed request is still deduplicated. The
    /// default is 5 minutes.
    pub fn tolerance(self, tolerance: Duration) -> Self {
        Self { tolerance, ..self }
    }

    /// Returns the three webhook headers. Fails if one is missing, or if the timestamp is outside
    /// `tolerance`.
    fn parse_headers<'a>(
        &self,
        headers: &'a HeaderMap,
        now: Timestamp,
    ) -> Result<SignatureHeaders<'a>, Refusal> {
        let get_header = |name| {
            get_single_header(headers, name).ok_or_else(|| {
                signature_error(format!("the request must have exactly one {name} header"))
            })
        };
        let signed = SignatureHeaders {
            id: get_header(ID_HEADER)?,
            timestamp: get_header(TIMESTAMP_HEADER)?,
            signatures: get_header(SIGNATURE_HEADER)?,
        };
        let seconds: i64 = signed.timestamp.parse().map_err(|_| {
            signature_error(format!("{TIMESTAMP_HEADER} {:?} is not an integer", signed.timestamp))
        })?;
        let signed_at = Timestamp::from_micros(seconds.saturating_mul(1_000_000));
        if now.since(signed_at).max(signed_at.since(now)) > self.tolerance {
            return Err(signature_error(format!(
                "{TIMESTAMP_HEADER} {seconds} differs from the current time by more than {:?}",
                self.tolerance
            )));
        }
        Ok(signed)
    }
}

impl Scheme for StandardWebhooks {
    fn screen(&self, headers: &HeaderMap, now: Timestamp) -> Result<(), Refusal> {
        self.parse_headers(headers, now).map(drop)
    }

    fn verify(&self, request: &Request<Bytes>, now: Timestamp) -> Result<InboxMessage, Refusal> {
        let SignatureHeaders { id, timestamp, signatures } =
            self.parse_headers(request.headers(), now)?;
        let offered: Vec<_> =
            signatures.split(' ').filter(|entry| entry.starts_with("v1,")).collect();
        if !self
            .secrets
            .verifies(&offered, |secret| compute_signature(secret, id, timestamp, request.body()))
        {
            return Err(signature_error("no signature matches".into()));
        }
        let envelope = build_envelope(decode_id(id)?, request);
        Ok(parse_event_type(request.body())
            .into_iter()
            .fold(envelope, Envelope::with_subject)
            .sent_at(now))
    }

    fn deliver(
        &self,
        tx: &mut Transaction,
        inbox: &str,
        message: &InboxMessage,
        headers: &HeaderMap,
    ) -> onceward::Result<Answer> {
        match get_single_header(headers, ID_HEADER) {
            Some(header_value) => webhook_id::deliver(tx, inbox, message, header_value),
            None => tx.deliver(inbox, message),
        }
    }
}

fn signature_error(detail: String) -> Refusal {
    Refusal::unauthenticated("Webhook-Signature", detail)
}

/// Returns the body's `type` member. The specification only recommends that format, so any other
/// body is accepted without a subject.
fn parse_event_type(body: &[u8]) -> Option<String> {
    #[derive(serde::Deserialize)]
    struct Event {
        r#type: String,
    }
    let event: Event = serde_json::from_slice(body).ok()?;
    let is_object = body.trim_ascii_start().starts_with(b"{");
    Some(event.r#type).filter(|name| is_object && name.len() <= limits::NAME)
}
