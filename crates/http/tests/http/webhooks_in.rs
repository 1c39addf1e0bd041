//! Inbound webhooks, signed by the `standardwebhooks` crate or in GitHub's format.

use std::io::Read;
use std::time::Duration;

use axum::Router;
use axum::http::Request;
use bytes::Bytes;
use onceward::testing::{Fault, Sim};
use onceward::{Engine, Inbox, InboxMessage, Reject, SinkAnswer, Timestamp};
use onceward_http::{GitHub, Keyring, Refusal, Scheme, Secret, StandardWebhooks, WebhookRoute};

use crate::support::*;

const BODY: &str = r#"{"type": "invoice.paid", "data": {}}"#;

pub fn serve_scheme(engine: &Engine, scheme: impl Scheme) -> TestServer {
    TestServer::serve(Router::new().route("/", WebhookRoute::new(engine, "in", scheme).build()))
}

fn serve_standard(engine: &Engine) -> TestServer {
    serve_scheme(engine, StandardWebhooks::new(make_secret(1)))
}

/// The inputs of a signature. Each test varies one of them.
#[derive(Clone, Copy)]
struct Webhook {
    id: &'static str,
    key: u8,
    age_seconds: i64,
    body: &'static str,
}

const WEBHOOK: Webhook = Webhook { id: "msg_1", key: 1, age_seconds: 0, body: BODY };

impl Webhook {
    /// Posts [`BODY`], regardless of the body that was signed.
    fn post(self, server: TestServer) -> TestResponse {
        let time = Timestamp::now().as_micros() / 1_000_000 - self.age_seconds;
        let oracle = standardwebhooks::Webhook::new(&make_secret(self.key).to_whsec()).unwrap();
        let signature = oracle.sign(self.id, time, self.body.as_bytes()).unwrap();
        let headers = [
            ("webhook-id", self.id),
            ("webhook-timestamp", &time.to_string()),
            ("webhook-signature", &format!("v1a,AAAA v1,AAAA {signature}")),
            ("content-type", "application/json"),
            ("authorization", "Basic swordfish"),
        ];
        server.post("/", &headers, BODY)
    }
}

#[test]
fn a_signed_webhook_is_stored_once_with_its_time_of_receipt_and_no_secret() {
    let store = TestEngine::open_receiver();
    let (server, started_at) = (serve_standard(&store.engine), Timestamp::now());
    assert_eq!(Webhook { age_seconds: 60, ..WEBHOOK }.post(server).status, 202);
    assert_eq!(WEBHOOK.post(server).status, 200);

    let [message] = &store.list_received()[..] else { panic!() };
    let expected = onceward::Envelope::new(make_id("msg_1"), BODY).with_subject("invoice.paid");
    assert_eq!(message.envelope, expected.with_header("content-type", "application/json"));
    assert!(message.sent_at >= started_at);
}

#[test]
fn a_forged_altered_stale_or_unsigned_webhook_stores_nothing() {
    let store = TestEngine::open_receiver();
    let server = serve_standard(&store.engine);
    let invalid_webhooks = [
        Webhook { key: 2, ..WEBHOOK },
        Webhook { body: "{}", ..WEBHOOK },
        Webhook { age_seconds: 301, ..WEBHOOK },
        Webhook { age_seconds: -3600, ..WEBHOOK },
        Webhook { age_seconds: i64::MAX, ..WEBHOOK },
    ];
    assert_eq!(invalid_webhooks.map(|webhook| webhook.post(server).status), [401; 5]);
    assert_eq!(server.post("/", &[], BODY).status, 401);
    assert_eq!((store.list_received(), store.engine.stats().remembered_ids), (vec![], 0));
}

#[test]
fn keys_rotate_while_the_route_is_served() {
    let (store, keys) = (TestEngine::open_receiver(), Keyring::from(make_secret(1)));
    let server = serve_scheme(&store.engine, StandardWebhooks::new(keys.clone()));
    let check_accepted = || [1, 2].map(|key| Webhook { key, ..WEBHOOK }.post(server).status < 300);
    assert_eq!(check_accepted(), [true, false]);
    keys.replace([make_secret(1), make_secret(2)]);
    assert_eq!(check_accepted(), [true, true]);
    keys.replace([make_secret(2)]);
    assert_eq!(check_accepted(), [false, true]);
    keys.replace([]);
    assert_eq!(check_accepted(), [false, false]);
}

#[test]
fn a_full_inbox_is_429_with_retry_after_and_a_duplicate_is_still_200() {
    let store = TestEngine::open(|builder| builder.inbox(Inbox::new("in").pull().capacity(1)));
    let server = serve_standard(&store.engine);
    assert_eq!(WEBHOOK.post(server).status, 202);
    let full = Webhook { id: "msg_2", ..WEBHOOK }.post(server);
    assert_eq!((full.status, full.header("retry-after")), (429, Some("5")));
    assert_eq!(WEBHOOK.post(server).status, 200);
}

#[test]
fn a_missing_inbox_is_503_and_a_sinks_rejection_is_422() {
    let store = TestEngine::open(|builder| builder);
    let server = serve_standard(&store.engine);
    assert_eq!(WEBHOOK.post(server).status, 503);

    let reject = |_: &_, _: &mut onceward::MessageContext<'_>| {
        Ok(SinkAnswer::DeadLettered(Reject::new("unpaid")))
    };
    store.engine.add_inbox(Inbox::new("in").sink_match(|_| true, reject)).unwrap();
    let refusal = WEBHOOK.post(server);
    assert_eq!(
        (refusal.status, refusal.header("content-type")),
        (422, Some("application/problem+json"))
    );
    assert_contains(&refusal.body, "unpaid");
}

/// A custom scheme that accepts every request.
pub struct UnsignedScheme;

impl Scheme for UnsignedScheme {
    fn verify(&self, _: &Request<Bytes>, now: Timestamp) -> Result<InboxMessage, Refusal> {
        Ok(make_envelope("a").sent_at(now))
    }
}

#[test]
fn the_response_waits_for_the_sync_and_a_failed_sync_is_503() {
    let sim = Sim::new(1);
    let engine = sim.threaded_builder("receiver").inbox(Inbox::new("in").pull()).open().unwrap();
    let server = serve_scheme(&engine, UnsignedScheme);
    let stall = sim.disk().stall_syncs("");
    let mut stream = server.send_raw(format_request_head("POST /", ""));
    stall.wait_until_blocked();
    stream.set_read_timeout(Some(Duration::from_millis(200))).unwrap();
    assert!(stream.read(&mut [0]).is_err());

    for _ in 0..8 {
        sim.disk().fail(Fault::Sync, "", 0);
    }
    drop(stall);
    stream.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
    assert_eq!(TestResponse::read(stream).unwrap().status, 503);
}

#[test]
fn githubs_published_example_is_accepted_and_no_other_body_is() {
    let store = TestEngine::open_receiver();
    let server = serve_scheme(
        &store.engine,
        GitHub::new(Secret::new("It's a Secret to Everybody").unwrap()),
    );
    let signature = "sha256=757107ea0eb2509fc211221cce984b8a37570b6d7586c22c46f4379c8b043e17";
    let headers = [
        ("X-Hub-Signature-256", signature),
        ("X-GitHub-Delivery", "d-1"),
        ("X-GitHub-Event", "ping"),
    ];

    assert_eq!(server.post("/", &headers, "Hello, World?").status, 401);
    assert_eq!(server.post("/", &headers[1..], "Hello, World!").status, 401);
    assert_eq!(server.post("/", &headers[..2], "Hello, World!").status, 400);
    assert_eq!(store.list_received(), []);
    assert_eq!(server.post("/", &headers, "Hello, World!").status, 202);
    let expected = onceward::Envelope::new(make_id("d-1"), "Hello, World!").with_subject("ping");
    assert_eq!(store.list_received()[0].envelope, expected);
}

#[test]
fn github_events_of_2_and_24_megabytes_are_accepted_by_default() {
    let store = TestEngine::open_receiver();
    let route = WebhookRoute::new(&store.engine, "in", GitHub::new(make_secret(1)));
    let server =
        TestServer::serve(Router::new().route("/", route.body_timeout(TEST_TIMEOUT).build()));
    let sizes = [2_000_000, 24_000_000];
    for size in sizes {
        let body = vec![b' '; size];
        let signature = format!("sha256={}", hex::encode(make_secret(1).hmac_sha256(&[&body])));
        let headers = [
            ("X-Hub-Signature-256", &*signature),
            ("X-GitHub-Delivery", &size.to_string()),
            ("X-GitHub-Event", "push"),
        ];
        assert_eq!(server.post("/", &headers, body).status, 202);
    }
    assert!(store.list_received().iter().map(|message| message.payload().len()).eq(sizes));
}

#[test]
fn a_compressed_body_is_415() {
    let store = TestEngine::open_receiver();
    let server = serve_scheme(&store.engine, UnsignedScheme);
    for headers in [
        "content-encoding: gzip\r\n",
        "content-encoding: identity, BR\r\n",
        "transfer-encoding: gzip, chunked\r\n",
    ] {
        let response =
            TestResponse::read(server.send_raw(format_request_head("POST /", headers))).unwrap();
        assert_eq!((response.status, response.header("accept-encoding")), (415, Some("identity")));
    }
    assert_eq!(store.list_received(), []);
    assert_eq!(server.post("/", &[("content-encoding", "Identity")], "").status, 202);
}

fn post_ids<const N: usize>(server: TestServer, ids: [&'static str; N]) -> [u16; N] {
    ids.map(|id| Webhook { id, ..WEBHOOK }.post(server).status)
}

#[test]
fn ids_that_decode_to_the_same_text_are_distinct_messages() {
    for [first, second] in
        [["a.b", "a%2Eb"], ["a%2Eb", "a.b"], ["a%41", "a%2541"], ["a//b", "a%5C/%5C/b"]]
    {
        let store = TestEngine::open_receiver();
        let statuses =
            post_ids(serve_standard(&store.engine), [first, first, second, second, first]);
        assert_eq!(statuses, [202, 200, 202, 200, 200], "{first} then {second}");
        assert_eq!(store.list_received().len(), 2);
    }
}

#[test]
fn an_alias_does_not_collide_with_a_senders_id() {
    let store = TestEngine::open_receiver();
    let server = serve_standard(&store.engine);
    assert_eq!(post_ids(server, ["a.b", "a%2Eb"]), [202; 2]);
    let [original, aliased] = &store.list_received()[..] else { panic!() };
    assert_eq!((original.id(), aliased.subject()), (&make_id("a.b"), Some("invoice.paid")));
    let alias = aliased.id().to_string().leak();
    assert_eq!(post_ids(server, [alias, alias]), [202, 200]);
}

#[test]
fn an_id_recorded_without_an_alias_deduplicates_both_of_its_encodings() {
    let store = TestEngine::open_receiver();
    store.engine.deliver("in", make_envelope("a.b").sent_at(Timestamp::now())).unwrap();
    let statuses = post_ids(serve_standard(&store.engine), ["a.b", "a%2Eb", "a.b", "a%2Eb"]);
    assert_eq!((statuses, store.list_received().len()), ([200; 4], 1));
}

#[test]
fn tracestate_is_combined_and_stored_only_with_a_traceparent() {
    let store = TestEngine::open_receiver();
    let server = serve_scheme(&store.engine, GitHub::new(make_secret(1)));
    let signature = format!("sha256={}", hex::encode(make_secret(1).hmac_sha256(&[])));
    let oversized = "x".repeat(70_000);
    let cases: [(&[_], Option<&[u8]>); 3] = [
        (&[("traceparent", "p"), ("tracestate", "a=1"), ("tracestate", "b=2")], Some(b"a=1,b=2")),
        (&[("tracestate", "a=1")], None),
        (&[("traceparent", "p"), ("tracestate", &*oversized)], None),
    ];
    for (index, (trace_headers, expected)) in cases.into_iter().enumerate() {
        let headers = [
            ("X-Hub-Signature-256", &*signature),
            ("X-GitHub-Delivery", &index.to_string()),
            ("X-GitHub-Event", "ping"),
        ];
        assert_eq!(server.post("/", &[&headers, trace_headers].concat(), "").status, 202);
        assert_eq!(store.list_received()[index].header("tracestate"), expected);
    }
}
