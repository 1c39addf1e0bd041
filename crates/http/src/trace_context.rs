//! W3C Trace Context headers, between HTTP requests and messages. Values are forwarded unparsed.

use axum::http::{HeaderMap, HeaderValue};
use onceward::{Envelope, limits};

use crate::headers::get_single_header;

pub(crate) const TRACE_PARENT: &str = "traceparent";
pub(crate) const TRACE_STATE: &str = "tracestate";

/// A longer value is dropped, so that tracing cannot push a message over [`limits::HEADERS`].
const MAX_VALUE_BYTES: usize = limits::HEADERS / 4;

/// Copies the trace context of a request to `envelope`. `tracestate` is meaningless without
/// exactly one `traceparent`, and may be split over several header lines.
pub(crate) fn extract_trace_context(headers: &HeaderMap, envelope: Envelope) -> Envelope {
    let is_valid_length = |length| (1..=MAX_VALUE_BYTES).contains(&length);
    let parent =
        get_single_header(headers, TRACE_PARENT).filter(|parent| is_valid_length(parent.len()));
    let Some(parent) = parent else { return envelope };
    let envelope = envelope.with_header(TRACE_PARENT, parent.to_owned());
    let lines = headers.get_all(TRACE_STATE).into_iter().map(HeaderValue::as_bytes);
    let state = lines.filter(|line| !line.is_empty()).collect::<Vec<_>>().join(&b',');
    if is_valid_length(state.len()) { envelope.with_header(TRACE_STATE, state) } else { envelope }
}

/// Copies the trace context of `envelope` to a request, omitting values that are illegal in HTTP.
pub(crate) fn inject_trace_context(envelope: &Envelope, headers: &mut HeaderMap) {
    let get_value = |name| HeaderValue::from_bytes(envelope.header(name)?).ok();
    let Some(parent) = get_value(TRACE_PARENT) else { return };
    headers.insert(TRACE_PARENT, parent);
    if let Some(state) = get_value(TRACE_STATE) {
        headers.insert(TRACE_STATE, state);
    }
}
