//! GitHub's webhooks.

use axum::http::{HeaderMap, Request};
use bytes::Bytes;
use onceward::{InboxMessage, MessageId, Timestamp, limits};

use super::{Scheme, build_envelope};
use crate::headers::get_single_header;
use crate::secret::{Keyring, Secret};
use crate::server::Refusal;

const SIGNATURE_HEADER: &str = "X-Hub-Signature-256";
const DELIVERY_HEADER: &str = "X-GitHub-Delivery";
const EVENT_HEADER: &str = "X-GitHub-Event";

/// GitHub's scheme. The id is `X-GitHub-Delivery`, the subject is `X-GitHub-Event`, and `sent_at` is
/// the time of receipt.
///
/// GitHub signs only the body, without a timestamp. A captured request can be replayed with another
/// id or event type, so serve this over TLS.
#[derive(Clone, Debug)]
pub struct GitHub(Keyring);

impl GitHub {
    /// Accepts requests signed with the given secret, or with any secret of the given keyring.
    pub fn new(secrets: impl Into<Keyring>) -> Self {
        Self(secrets.into())
    }
}

impl Scheme for GitHub {
    fn screen(&self, headers: &HeaderMap, _: Timestamp) -> Result<(), Refusal> {
        get_single_header(headers, SIGNATURE_HEADER).map(drop).ok_or_else(signature_error)
    }

    fn verify(&self, request: &Request<Bytes>, now: Timestamp) -> Result<InboxMessage, Refusal> {
        let get_header = |name| get_single_header(request.headers(), name);
        let sign = |secret: &Secret| {
            format!("sha256={}", hex::encode(secret.hmac_sha256(&[request.body()])))
        };
        if !self.0.verifies(get_header(SIGNATURE_HEADER).as_slice(), sign) {
            return Err(signature_error());
        }
        let (Some(delivery), Some(event)) = (get_header(DELIVERY_HEADER), get_header(EVENT_HEADER))
        else {
            return Err(Refusal::malformed(format!(
                "the request must have exactly one {DELIVERY_HEADER} and one {EVENT_HEADER} header"
            )));
        };
        Ok(build_envelope(MessageId::new(delivery)?, request)
            .with_subject(event.to_owned())
            .sent_at(now))
    }

    /// GitHub sends up to 25 MB, and does not retry a failed delivery.
    fn default_max_body_bytes(&self) -> usize {
        limits::VALUE
    }
}

fn signature_error() -> Refusal {
    Refusal::unauthenticated(SIGNATURE_HEADER, format!("{SIGNATURE_HEADER} is missing or invalid"))
}
