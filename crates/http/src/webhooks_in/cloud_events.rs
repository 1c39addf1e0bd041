//! CloudEvents 1.0 over HTTP, in binary mode and in structured mode with JSON.

use std::collections::BTreeMap;
use std::fmt;

use axum::http::header::{ALLOW, CONTENT_TYPE};
use axum::http::request::Parts;
use axum::http::{HeaderMap, HeaderValue, Request, StatusCode};
use base64::Engine as _;
use bytes::Bytes;
use onceward::{Envelope, InboxMessage, MessageId, Timestamp};
use percent_encoding::percent_decode_str;
use serde::de::{self, Deserializer as _, MapAccess, Visitor};
use serde_json::Value;
use serde_json::value::RawValue;

use super::Scheme;
use crate::headers::{get_media_type, get_single_header, parse_media_type};
use crate::secret::LENIENT_BASE64;
use crate::server::{Access, Refusal};
use crate::trace_context::{TRACE_PARENT, TRACE_STATE, extract_trace_context};

const HEADER_PREFIX: &str = "ce-";
const DATA_CONTENT_TYPE: &str = "datacontenttype";

/// CloudEvents 1.0. Both content modes produce the same message.
///
/// The id's two segments are the event's `source` and `id`, the subject is its `type`, and the
/// payload is its data. Each attribute is a header, named as in binary mode: `ce-time`,
/// `content-type`. `time` is when the event occurred, which may be long before it was sent, so
/// `sent_at` is the time of receipt.
#[derive(Clone, Debug)]
pub struct CloudEvents(Access);

impl CloudEvents {
    /// CloudEvents has no signatures of its own, so `access` authenticates senders. A bearer token is
    /// accepted in `Authorization` or in the `access_token` query parameter.
    pub fn new(access: Access) -> Self {
        Self(access)
    }
}

impl Scheme for CloudEvents {
    fn screen_head(&self, head: &Parts, _: Timestamp) -> Result<(), Refusal> {
        self.0.check_header_or_query(&head.headers, &head.uri)
    }

    fn verify(&self, request: &Request<Bytes>, now: Timestamp) -> Result<InboxMessage, Refusal> {
        self.0.check_header_or_query(request.headers(), request.uri())?;
        let event = match get_media_type(request.headers()).as_str() {
            "application/cloudevents+json" => Event::parse_structured(request.body())?,
            other if other.starts_with("application/cloudevents") => {
                let detail = format!(
                    "unsupported content type {other:?}: send one event, in binary mode or as JSON"
                );
                return Err(Refusal::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, detail));
            }
            _ => Event::parse_binary(request)?,
        };
        let mut envelope = event.into_envelope()?;
        if envelope.header(TRACE_PARENT).is_none() {
            envelope = extract_trace_context(request.headers(), envelope);
        }
        Ok(envelope.sent_at(now))
    }

    fn options_handler(&self) -> Option<fn(&HeaderMap) -> HeaderMap> {
        Some(answer_handshake)
    }
}

/// Answers the abuse-protection handshake of the CloudEvents webhook specification (section 4). It
/// states that events are expected, and grants no access, so it requires no token.
fn answer_handshake(request_headers: &HeaderMap) -> HeaderMap {
    let mut headers = HeaderMap::from_iter([(ALLOW, HeaderValue::from_static("POST, OPTIONS"))]);
    if let Some(origin) = request_headers.get("webhook-request-origin") {
        headers.insert("webhook-allowed-origin", origin.clone());
        headers.insert("webhook-allowed-rate", HeaderValue::from_static("*"));
    }
    headers
}

/// Reads a JSON object's members as raw JSON, so that data keeps its exact bytes and its numbers
/// their precision. Fails on a repeated name, where serde would keep only the last value.
struct MembersVisitor;

impl<'de> Visitor<'de> for MembersVisitor {
    type Value = BTreeMap<String, &'de RawValue>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a JSON object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut members = BTreeMap::new();
        while let Some((name, value)) = map.next_entry::<String, _>()? {
            if members.contains_key(&name) {
                return Err(de::Error::custom(format_args!("duplicate member {name:?}")));
            }
            members.insert(name, value);
        }
        Ok(members)
    }
}

struct Event {
    /// Attribute values in their canonical string encoding.
    attributes: BTreeMap<String, String>,
    data: Bytes,
}

impl Event {
    fn parse_binary(request: &Request<Bytes>) -> Result<Self, Refusal> {
        let headers = request.headers();
        let mut attributes = BTreeMap::new();
        for header in headers.keys() {
            let Some(name) = header.as_str().strip_prefix(HEADER_PREFIX) else { continue };
            let value = get_single_header(headers, header).and_then(decode_header);
            attributes.insert(name.to_owned(), value.ok_or_else(|| attribute_error(name))?);
        }
        if attributes.contains_key(DATA_CONTENT_TYPE) {
            return Err(Refusal::malformed(
                "ce-datacontenttype is not allowed in binary mode; use Content-Type",
            ));
        }
        let data_type = get_single_header(headers, CONTENT_TYPE);
        attributes.extend(data_type.map(|value| (DATA_CONTENT_TYPE.to_owned(), value.to_owned())));
        Ok(Self { attributes, data: request.body().clone() })
    }

    fn parse_structured(body: &[u8]) -> Result<Self, Refusal> {
        let mut deserializer = serde_json::Deserializer::from_slice(body);
        let mut members = (deserializer.deserialize_map(MembersVisitor))
            .and_then(|members| deserializer.end().map(|()| members))
            .map_err(|error| Refusal::malformed(format!("invalid JSON event: {error}")))?;
        let data = members.remove("data").map(RawValue::get);
        let base64 =
            members.remove("data_base64").map(RawValue::get).filter(|json| *json != "null");
        let mut attributes = BTreeMap::new();
        for (name, value) in members {
            match serde_json::from_str(value.get()) {
                Ok(Value::Null) => None,
                Ok(Value::String(text)) => attributes.insert(name, text),
                Ok(Value::Bool(_) | Value::Number(_)) => {
                    attributes.insert(name, value.get().into())
                }
                _ => return Err(attribute_error(&name)),
            };
        }
        let parse_string = |json| serde_json::from_str::<String>(json).ok();
        let data = match (data, base64) {
            (None, None) => Some(Vec::new()),
            (None | Some("null"), Some(json)) => {
                parse_string(json).and_then(|text| LENIENT_BASE64.decode(text).ok())
            }
            (Some(json), None) => {
                let data_type =
                    attributes.entry(DATA_CONTENT_TYPE.into()).or_insert("application/json".into());
                let data_type = parse_media_type(data_type);
                let is_json = data_type.ends_with("/json") || data_type.ends_with("+json");
                match json {
                    _ if is_json => Some(json.into()),
                    "null" => Some(Vec::new()),
                    _ => parse_string(json).map(String::into_bytes),
                }
            }
            (Some(_), Some(_)) => {
                return Err(Refusal::malformed("the event has both data and data_base64"));
            }
        };
        Ok(Self { attributes, data: data.ok_or_else(|| attribute_error("data"))?.into() })
    }

    fn into_envelope(self) -> Result<Envelope, Refusal> {
        let get_required = |name| {
            self.attributes
                .get(name)
                .filter(|value| !value.is_empty())
                .ok_or_else(|| attribute_error(name))
        };
        let version = get_required("specversion")?;
        if version != "1.0" {
            return Err(Refusal::malformed(format!(
                "specversion is {version:?}, expected \"1.0\""
            )));
        }
        let id = MessageId::new(get_required("source")?)?.child(get_required("id")?)?;
        let mut envelope = Envelope::new(id, self.data).with_subject(get_required("type")?.clone());
        if self.attributes.contains_key(TRACE_PARENT)
            && let Some(state) = self.attributes.get(TRACE_STATE)
        {
            envelope = envelope.with_header(TRACE_STATE, state.clone());
        }
        Ok(self.attributes.into_iter().fold(envelope, |envelope, (name, value)| {
            match name.as_str() {
                DATA_CONTENT_TYPE => envelope.with_header(CONTENT_TYPE.as_str(), value),
                TRACE_PARENT => envelope.with_header(TRACE_PARENT, value),
                _ => envelope.with_header([HEADER_PREFIX, &name].concat(), value),
            }
        }))
    }
}

fn attribute_error(name: &str) -> Refusal {
    Refusal::malformed(format!("the event's {name:?} is missing or invalid"))
}

/// Removes double quotes and the backslash escapes inside them, then percent-decodes once.
fn decode_header(value: &str) -> Option<String> {
    let (mut text, mut is_quoted) = (String::with_capacity(value.len()), false);
    let mut characters = value.chars();
    while let Some(character) = characters.next() {
        match character {
            '"' => is_quoted = !is_quoted,
            '\\' if is_quoted => text.push(characters.next()?),
            other => text.push(other),
        }
    }
    percent_decode_str(&text).decode_utf8().ok().filter(|_| !is_quoted).map(Into::into)
}
