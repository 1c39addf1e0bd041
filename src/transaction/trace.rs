//! W3C Trace Context propagation from a message to the sends that it causes.

use bytes::Bytes;

use crate::message::Envelope;

const TRACE_PARENT: &str = "traceparent";
const TRACE_STATE: &str = "tracestate";

/// A `traceparent` header, and the `tracestate` header that belongs to it.
#[derive(Clone)]
pub(super) struct TraceContext {
    parent: Bytes,
    state: Option<Bytes>,
}

impl TraceContext {
    #[inline]
    pub(super) fn from_envelope(envelope: &Envelope) -> Option<Self> {
        let parent = envelope.headers.get(TRACE_PARENT)?.clone();
        Some(Self { parent, state: envelope.headers.get(TRACE_STATE).cloned() })
    }

    /// Returns a copy of `envelope` with this context, or `None` if `envelope` has its own
    /// `traceparent`. A header that would exceed the size limit is omitted.
    pub(super) fn add_to(&self, envelope: &Envelope) -> Option<Envelope> {
        let try_add_header = |envelope: &Envelope, name: &str, value: &Bytes| {
            let is_absent = envelope.header(name).is_none();
            let extended = is_absent.then(|| envelope.clone().with_header(name, value.clone()));
            extended.filter(|extended| extended.validate().is_ok())
        };
        let traced = try_add_header(envelope, TRACE_PARENT, &self.parent)?;
        let state = self.state.as_ref();
        Some(state.and_then(|state| try_add_header(&traced, TRACE_STATE, state)).unwrap_or(traced))
    }
}
