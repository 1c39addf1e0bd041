//! Reading a request body within limits on its size, its duration and total memory.

use std::sync::Arc;
use std::time::Duration;

use axum::body::HttpBody;
use axum::extract::Request;
use axum::http::header::ACCEPT_ENCODING;
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use bytes::Bytes;
use http_body_util::BodyExt;
use tokio::time::{Instant, timeout};

use super::Refusal;
use super::budget::{BodyBudget, Reservation};
use crate::headers::list_codings;

/// Shared by the process's routes that authenticate a request only after reading its body.
static UNVERIFIED_BUDGET: BodyBudget = BodyBudget::new(BodyBudget::DEFAULT_BYTES);

/// The limits on a request body.
#[derive(Clone, Copy, Debug)]
pub(crate) struct BodyLimits {
    pub(crate) max_bytes: usize,
    pub(crate) timeout: Duration,
    pub(crate) budget: &'static BodyBudget,
}

impl Default for BodyLimits {
    fn default() -> Self {
        Self { max_bytes: 1 << 20, timeout: Duration::from_secs(10), budget: &UNVERIFIED_BUDGET }
    }
}

impl BodyLimits {
    /// Buffers the body, which counts against `budget` until the returned request is dropped.
    /// Fails without reading if the headers declare a coding or an excessive length.
    pub(crate) async fn read(self, request: Request) -> Result<Request<Bytes>, Refusal> {
        let (mut head, mut body) = request.into_parts();
        check_codings(&head.headers)?;
        if body.size_hint().lower() > self.max_bytes as u64 {
            return Err(self.size_error());
        }
        let declared_size = body.size_hint().upper().and_then(|size| usize::try_from(size).ok());
        let max_capacity = declared_size.unwrap_or(usize::MAX).min(self.max_bytes);

        let started = Instant::now();
        let time_left = || self.timeout.saturating_sub(started.elapsed());
        // Frames are copied, since each would otherwise keep a whole read buffer allocated.
        let (mut buffer, mut reservation) = (Vec::new(), Reservation::new(self.budget));
        while let Some(frame) =
            timeout(time_left(), body.frame()).await.map_err(|_| self.timeout_error())?
        {
            let frame = frame.map_err(|_| {
                Refusal::malformed("the request body is truncated or has invalid framing")
            })?;
            let Some(data) = frame.data_ref() else { continue };
            let size = buffer.len() + data.len();
            if size > self.max_bytes {
                return Err(self.size_error());
            }
            if size > buffer.capacity() {
                let capacity = size.next_power_of_two().min(max_capacity).max(size);
                timeout(time_left(), reservation.grow_to(capacity)).await.map_err(|_| {
                    Refusal::unavailable("too many large request bodies are being received")
                })?;
                buffer.reserve_exact(capacity - buffer.len());
            }
            buffer.extend_from_slice(data);
        }
        head.extensions.insert(Arc::new(reservation));
        Ok(Request::from_parts(head, buffer.into()))
    }

    fn size_error(self) -> Refusal {
        let detail = format!("the request body exceeds {} bytes", self.max_bytes);
        Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, detail)
    }

    fn timeout_error(self) -> Refusal {
        let detail = format!("the request body did not arrive within {:?}", self.timeout);
        Refusal::new(StatusCode::REQUEST_TIMEOUT, detail)
    }
}

/// Rejects a compressed body, as in RFC 9110 (12.5.3). Webhook specifications do not say whether a
/// signature covers the encoded or the decoded bytes.
fn check_codings(headers: &HeaderMap) -> Result<(), Refusal> {
    let Some(coding) = list_codings(headers).pop() else { return Ok(()) };
    let detail = format!("the request body has the coding {coding:?}; send it uncompressed");
    let refusal = Refusal::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, detail);
    Err(refusal.with_header(ACCEPT_ENCODING, HeaderValue::from_static("identity")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_buffered_body_holds_its_reservation_until_the_request_is_dropped() {
        static BUDGET: BodyBudget = BodyBudget::new(0);
        let timeout = Duration::from_millis(20);
        let limits = BodyLimits { timeout, budget: &BUDGET, ..BodyLimits::default() };
        let read_body = |size| limits.read(Request::new(vec![0; size].into()));

        let first = read_body(1 << 20).await.unwrap();
        assert_eq!(read_body(1 << 20).await.unwrap_err().status(), StatusCode::SERVICE_UNAVAILABLE);
        assert!(read_body(1 << 10).await.is_ok());
        drop(first);
        assert!(read_body(1 << 20).await.is_ok());
    }
}
