//! The HTTP wire formats: peer batches and answers, CloudEvents, signature headers, `Retry-After`,
//! and stored idempotency records.

#![no_main]

use std::collections::BTreeSet;
use std::sync::{LazyLock, Mutex};
use std::time::Duration;

use arbitrary::Arbitrary;
use base64::prelude::{BASE64_STANDARD, Engine as _};
use onceward::testing::Sim;
use onceward::{
    Engine, Envelope, Inbox, InboxMessage, MessageId, Outcome, QueueKind, Raw, Table, Timestamp,
};
use onceward_http::axum::Router;
use onceward_http::axum::body::{Body, to_bytes};
use onceward_http::axum::extract::{FromRequest, Request};
use onceward_http::axum::http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use onceward_http::axum::response::IntoResponse;
use onceward_http::{
    Access, Client, CloudEvents, GitHub, Idempotency, KeyedRequest, Peer, PeerRouter, Progress,
    Reply, Scheme, Secret, Server, StandardWebhooks, WebhookRoute,
};
use tokio::net::TcpListener;
use tokio::runtime::Runtime;
use tower_service::Service;

const INBOX: &str = "in";
const NOW: Timestamp = Timestamp::from_micros(1_893_456_000_000_000);

/// Two messages, the second with every optional part.
const BATCH: &[u8] = b"OWB\x01\0\0\0\x02in\0\0\0\x02\
    \0\0\x06\xba\0\0\0\0\0\0\0\0\x01a\0\0\0\0\0\0\0\0\
    \x0f\0\x06\xba\0\0\0\0\0\0\0\0\x03b/c\0\0\0\x01s\0\0\0\x01k\
    \0\x06\xbb\0\0\0\0\0\0\x06\xbc\0\0\0\0\0\0\0\0\x01\0\0\0\x01h\0\0\0\x01v\0\0\0\x02hi";
/// One rejection.
const ANSWERS: &[u8] = b"OWA\x01\0\0\0\x01\x05\0\0\x01\x92\0\0\0\x02no";
const EVENT: &[u8] =
    br#"{"specversion":"1.0","type":"t","source":"s","id":"1","n":5,"data":{"a":[1]}}"#;
const HEADER_NAMES: [&str; 16] = [
    "ce-datacontenttype",
    "ce-id",
    "ce-source",
    "ce-specversion",
    "ce-traceparent",
    "ce-type",
    "content-encoding",
    "content-type",
    "traceparent",
    "tracestate",
    "webhook-id",
    "webhook-signature",
    "webhook-timestamp",
    "x-github-delivery",
    "x-github-event",
    "x-hub-signature-256",
];

static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());
static SECRET: LazyLock<Secret> = LazyLock::new(|| Secret::new([7; 32]).unwrap());
static CLIENT: LazyLock<Client> =
    LazyLock::new(|| Client::builder().runtime(RUNTIME.handle().clone()).build().unwrap());

/// The response of the server at [`MOCK_URL`].
static MOCK_RESPONSE: LazyLock<Mutex<(StatusCode, HeaderMap, Vec<u8>)>> =
    LazyLock::new(Mutex::default);
static MOCK_URL: LazyLock<String> = LazyLock::new(|| {
    let listener = RUNTIME.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let router = Router::new().fallback(|| async { MOCK_RESPONSE.lock().unwrap().clone() });
    RUNTIME.spawn(Server::new(router).serve(listener));
    url
});

#[derive(Arbitrary, Debug)]
enum Input {
    Batch(Vec<Splice>),
    Answers { is_rate_limited: bool, retry_after: Vec<u8>, body: Vec<Splice> },
    StructuredEvent(Vec<Splice>),
    Headers(Vec<HeaderEdit>, Vec<u8>),
    WebhookIds([Vec<IdToken>; 3]),
    IdempotencyRecord { key: Vec<u8>, record: Vec<Splice> },
}

/// Replaces a range of a valid input, so that most mutations pass the first checks.
#[derive(Arbitrary, Debug)]
struct Splice {
    offset: u8,
    removed_length: u8,
    inserted: Vec<u8>,
}

fn apply_splices(original: &[u8], splices: &[Splice]) -> Vec<u8> {
    let mut bytes = original.to_vec();
    for Splice { offset, removed_length, inserted } in splices {
        let start = usize::from(*offset).min(bytes.len());
        let end = (start + usize::from(*removed_length)).min(bytes.len());
        bytes.splice(start..end, inserted.iter().copied());
    }
    bytes
}

#[derive(Arbitrary, Debug)]
struct HeaderEdit {
    name_index: u8,
    /// Adds a header line instead of replacing the existing one.
    is_appended: bool,
    splices: Vec<Splice>,
}

/// Parts of a `webhook-id` that are likely to produce two encodings of one id.
#[derive(Arbitrary, Debug)]
struct IdToken(u8);

impl IdToken {
    fn as_str(&self) -> &'static str {
        const TOKENS: [&str; 9] = ["a", ".", "%2E", "%", "%25", "2E", "/", "\\", "%5C"];
        TOKENS[usize::from(self.0) % TOKENS.len()]
    }
}

fn open_engine() -> Engine {
    let sim = Sim::new(1);
    sim.clock().set(NOW);
    sim.threaded_builder("store").inbox(Inbox::new(INBOX).pull()).open().unwrap()
}

fn list_received(engine: &Engine) -> Vec<InboxMessage> {
    let view = engine.snapshot().unwrap();
    view.pending(QueueKind::Inbox, INBOX, None).map(|pending| pending.unwrap().message).collect()
}

fn build_request(headers: &[(&str, &str)], body: impl Into<Body>) -> Request {
    let mut builder = Request::post("/onceward/deliveries");
    for (name, value) in headers {
        builder = builder.header(*name, *value);
    }
    builder.body(body.into()).unwrap()
}

/// Returns the Standard Webhooks headers for a body sent at [`NOW`].
fn sign_webhook(id: &str, body: &[u8]) -> [(&'static str, String); 3] {
    let timestamp = (NOW.as_micros() / 1_000_000).to_string();
    let mac = SECRET.hmac_sha256(&[format!("{id}.{timestamp}.").as_bytes(), body]);
    let signature = format!("v1,{}", BASE64_STANDARD.encode(mac));
    [("webhook-id", id.into()), ("webhook-timestamp", timestamp), ("webhook-signature", signature)]
}

/// A rejected batch stores nothing, and a repeated batch stores nothing more.
async fn check_batch(body: Vec<u8>) {
    let engine = open_engine();
    let mut router: Router = PeerRouter::new(&engine, Access::anyone(), [INBOX]).build();
    let mut post_batch = async || {
        let headers = [("content-type", "application/vnd.onceward.batch")];
        router.call(build_request(&headers, body.clone())).await.unwrap().status()
    };
    let status = post_batch().await;
    let received = list_received(&engine);
    assert!(status.is_success() || (status.is_client_error() && received.is_empty()), "{status}");
    assert!(body != BATCH || received.len() == 2);
    assert_eq!(post_batch().await, status);
    // Messages can expire meanwhile.
    assert!(list_received(&engine).iter().all(|message| received.contains(message)));
    engine.close().unwrap();
}

/// A send is delivered only by a 200 with exactly one `Accepted` or `Duplicate` answer.
fn check_answers(status: StatusCode, retry_after: &[u8], body: Vec<u8>) {
    let expects_delivery =
        status == StatusCode::OK && matches!(body.strip_prefix(&ANSWERS[..8]), Some([0 | 1]));
    let mut headers = HeaderMap::new();
    if let Ok(value) = HeaderValue::from_bytes(retry_after) {
        headers.insert("retry-after", value);
    }
    *MOCK_RESPONSE.lock().unwrap() = (status, headers, body);

    let peer = Peer::new(&CLIENT, &MOCK_URL, INBOX).unwrap();
    let engine = Sim::new(1).threaded_builder("store").destination("out", peer).open().unwrap();
    let envelope = Envelope::new(MessageId::new("a").unwrap(), "");
    let watch = engine.transact(|tx| tx.send_and_watch("out", &envelope)).unwrap();
    // The simulated clock does not advance, so there is exactly one attempt.
    let outcome = loop {
        let view = engine.snapshot().unwrap();
        match view.find_pending(QueueKind::Outbox, "out", envelope.id()).unwrap() {
            None => break Some(watch.wait().unwrap()),
            Some(send) if send.last_error.is_some() => break None,
            Some(_) => std::thread::sleep(Duration::from_micros(100)),
        }
    };
    assert_eq!(outcome.as_ref().is_some_and(Outcome::is_delivered), expects_delivery);
    engine.close().unwrap();
}

/// An accepted event is a JSON object, and its id comes from `source` and `id`.
fn check_structured_event(body: Vec<u8>) {
    let request = build_request(&[("content-type", "application/cloudevents+json")], ());
    let request = request.map(|_| body.clone().into());
    match CloudEvents::new(Access::anyone()).verify(&request, NOW) {
        Ok(message) => {
            let attributes = ["ce-source", "ce-id"].map(|name| message.header(name).unwrap());
            let segments: Vec<_> = message.id().key().segments().collect();
            assert!(segments.iter().map(|segment| segment.as_bytes()).eq(attributes));
            assert!(body.trim_ascii().starts_with(b"{") && body.trim_ascii().ends_with(b"}"));
        }
        Err(refusal) => assert!(refusal.status().is_client_error() && body != EVENT),
    }
}

/// No edit of a validly signed request makes a scheme accept different signed content.
fn check_headers(edits: &[HeaderEdit], body: Vec<u8>) {
    let github_signature = format!("sha256={}", hex::encode(SECRET.hmac_sha256(&[&body])));
    let mut headers = vec![
        ("x-hub-signature-256", &*github_signature),
        ("x-github-delivery", "d"),
        ("x-github-event", "push"),
        ("ce-specversion", "1.0"),
        ("ce-type", "t"),
        ("ce-source", "s"),
        ("ce-id", "1"),
    ];
    let standard_headers = sign_webhook("msg_1", &body);
    headers.extend(standard_headers.iter().map(|(name, value)| (*name, value.as_str())));
    let mut request = build_request(&headers, ()).map(|_| body.into());
    for HeaderEdit { name_index, is_appended, splices } in edits {
        let name =
            HeaderName::from_static(HEADER_NAMES[usize::from(*name_index) % HEADER_NAMES.len()]);
        let original = request.headers().get(&name).map_or(&[][..], HeaderValue::as_bytes);
        let Ok(value) = HeaderValue::from_bytes(&apply_splices(original, splices)) else {
            continue;
        };
        if *is_appended {
            request.headers_mut().append(name, value);
        } else {
            request.headers_mut().insert(name, value);
        }
    }

    let standard = StandardWebhooks::new(SECRET.clone()).verify(&request, NOW);
    let github = GitHub::new(SECRET.clone()).verify(&request, NOW);
    if let Ok(message) = &standard {
        assert_eq!(message.id().as_str(), "msg_1");
    }
    if github.is_ok() {
        assert_eq!(request.headers()["x-hub-signature-256"], github_signature);
    }
    for result in [standard, github, CloudEvents::new(Access::anyone()).verify(&request, NOW)] {
        match result {
            Ok(message) => assert_eq!(message.payload(), request.body()),
            Err(refusal) => assert!(refusal.status().is_client_error() && !edits.is_empty()),
        }
    }
}

/// Each distinct `webhook-id` is accepted exactly once.
async fn check_webhook_ids(ids: &[Vec<IdToken>]) {
    let engine = open_engine();
    let route = WebhookRoute::new(&engine, INBOX, StandardWebhooks::new(SECRET.clone()));
    let mut seen_ids = BTreeSet::new();
    for tokens in ids.iter().chain(ids).filter(|tokens| !tokens.is_empty()) {
        let id: String = tokens.iter().take(64).map(IdToken::as_str).collect();
        let headers = sign_webhook(&id, b"");
        let headers = headers.each_ref().map(|(name, value)| (*name, value.as_str()));
        let expected = if seen_ids.insert(id) { StatusCode::ACCEPTED } else { StatusCode::OK };
        assert_eq!(route.receive(build_request(&headers, ())).await, Ok(expected));
    }
    assert_eq!(list_received(&engine).len(), seen_ids.len());
    engine.close().unwrap();
}

/// The work of a key does not run again, whatever its stored record contains.
async fn check_idempotency_record(key: &[u8], splices: &[Splice]) {
    const RECORDS: Table<str, [u8], Raw> = Table::new("onceward-http/keys");
    let Ok(key) = HeaderValue::from_bytes(key) else { return };
    let engine = open_engine();
    let keys = Idempotency::open(&engine).unwrap().max_wait(Duration::ZERO);
    let mut request = build_request(&[], ());
    request.headers_mut().insert("idempotency-key", key);
    if let Ok(request) = KeyedRequest::from_request(request, &keys).await {
        let reply = Reply::json(StatusCode::CREATED, &7).unwrap();
        let first = keys.run("client", &request, |_, _| Ok(Progress::Done(reply.clone()))).await;
        assert_eq!(first, Ok(reply));

        let row = engine.snapshot().unwrap().range(RECORDS, ..).unwrap().next();
        let (key_digest, original) = row.unwrap().unwrap();
        let record = apply_splices(&original, splices);
        engine.transact(|tx| tx.put(RECORDS, &key_digest, &record)).unwrap();
        let repeat = keys.run("client", &request, |_, _| panic!("the work ran twice")).await;
        let body = to_bytes(repeat.into_response().into_body(), usize::MAX).await.unwrap();
        assert!(record != original || body == "7");
    }
    engine.close().unwrap();
}

libfuzzer_sys::fuzz_target!(|input: Input| match input {
    Input::Batch(splices) => RUNTIME.block_on(check_batch(apply_splices(BATCH, &splices))),
    Input::Answers { is_rate_limited, retry_after, body } => {
        let status = if is_rate_limited { StatusCode::TOO_MANY_REQUESTS } else { StatusCode::OK };
        check_answers(status, &retry_after, apply_splices(ANSWERS, &body));
    }
    Input::StructuredEvent(splices) => check_structured_event(apply_splices(EVENT, &splices)),
    Input::Headers(edits, body) => check_headers(&edits, body),
    Input::WebhookIds(ids) => RUNTIME.block_on(check_webhook_ids(&ids)),
    Input::IdempotencyRecord { key, record } => {
        RUNTIME.block_on(check_idempotency_record(&key, &record));
    }
});
