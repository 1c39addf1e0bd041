//! Engine to engine.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use axum::Router;
use axum::extract::{ConnectInfo, Request};
use axum::http::StatusCode;
use axum::middleware::map_request;
use onceward::testing::{Fault, Sim};
use onceward::{
    DeadReason, Engine, Envelope, Inbox, MessageId, Outcome, Reject, SinkAnswer, Timestamp, limits,
};
use onceward_http::{Access, Keyring, Peer, PeerRouter, Server};
use parking_lot::Mutex;

use crate::support::*;

const PATH: &str = "/onceward/deliveries";
const BATCH_CONTENT_TYPE: (&str, &str) = ("content-type", "application/vnd.onceward.batch");

fn make_router(engine: &Engine) -> Router {
    PeerRouter::new(engine, Access::anyone(), ["in"]).build()
}

fn make_peer(server: TestServer) -> Peer {
    Peer::new(&make_client(), &server.url(), "in").unwrap()
}

fn open_sender_to(receiver: &Engine) -> TestEngine {
    TestEngine::open_sender(make_peer(TestServer::serve(make_router(receiver))), NO_RETRY_BACKOFF)
}

#[test]
fn every_part_of_a_message_arrives_intact() {
    let receiver = TestEngine::open_receiver();
    let special_text = "é\r\nHost: x\0/\\%41";
    let later = Timestamp::now() + Duration::from_hours(1);
    let envelope = Envelope::new(MessageId::new(special_text).unwrap(), vec![0, 255, 13, 10])
        .with_subject(special_text)
        .with_ordering_key(special_text)
        .with_header(special_text, vec![255, 10])
        .with_header("", "")
        .with_deliver_at(later)
        .with_expires_at(later + Duration::from_hours(1));
    let sender = open_sender_to(&receiver.engine);
    let staged_at = sender.engine.transact(|tx| tx.send("out", &envelope).map(|()| tx.now()));

    sender.engine.wait_idle(TEST_TIMEOUT).unwrap();
    assert_eq!(receiver.list_received(), [envelope.clone().sent_at(staged_at.unwrap())]);
    assert!(sender.send_and_wait("out", envelope).is_delivered());
    assert_eq!(receiver.list_received().len(), 1);
}

#[test]
fn the_largest_message_is_delivered() {
    let receiver = TestEngine::open_receiver();
    let envelope = Envelope::new(make_id("large"), vec![7; limits::VALUE])
        .with_header("h", vec![7; limits::HEADERS - 1]);
    let router =
        PeerRouter::new(&receiver.engine, Access::anyone(), ["in"]).body_timeout(TEST_TIMEOUT);
    let sender =
        TestEngine::open_sender(make_peer(TestServer::serve(router.build())), FAST_BACKOFF);
    assert!(sender.send_and_wait("out", envelope.clone()).is_delivered());
    assert!(receiver.list_received()[0].envelope == envelope);
}

#[test]
fn a_sinks_rejection_backpressure_and_error_each_reach_the_sender() {
    let reject = Reject::new("no such\npen: é").with_code(u32::MAX);
    let answer = SinkAnswer::DeadLettered(reject.clone());
    let inbox = Inbox::new("in").sink_match(
        |_| true,
        move |message, _| match message.id().as_str() {
            "bad" => Ok(answer.clone()),
            "busy" => Ok(SinkAnswer::Backpressured),
            _ => Err("the password is swordfish".into()),
        },
    );
    let receiver = TestEngine::open(|builder| builder.inbox(inbox));
    let sender = open_sender_to(&receiver.engine);

    assert_eq!(
        sender.send_and_wait("out", make_envelope("bad")),
        Outcome::Rejected { reject, reply: "".into() }
    );
    assert_contains(&sender.send_and_get_error("out", make_envelope("busy")), "backpressured");
    assert_eq!(
        sender.send_and_get_error("out", make_envelope("broken")),
        "the request failed here"
    );
}

#[test]
fn a_send_older_than_the_receivers_floor_is_dead_lettered() {
    let sim = Sim::new(1);
    sim.clock().set(Timestamp::now() + Duration::from_hours(24));
    let receiver = sim.threaded_builder("receiver").inbox(Inbox::new("in").pull()).open().unwrap();
    receiver.transact(|tx| tx.accept("in", &make_id("old"), tx.now())).unwrap();
    wait_until(|| {
        sim.clock().advance(receiver.window());
        receiver.stats().floor
    });
    let outcome = open_sender_to(&receiver).send_and_wait("out", make_envelope("late"));
    assert_eq!(outcome, Outcome::DeadLettered(DeadReason::TooOld));
}

#[test]
fn an_inbox_that_the_router_does_not_name_is_not_found() {
    let receiver = TestEngine::open_receiver();
    let server =
        TestServer::serve(PeerRouter::new(&receiver.engine, Access::anyone(), ["other"]).build());
    assert_contains(
        &TestEngine::open_sender(make_peer(server), NO_RETRY_BACKOFF)
            .send_and_get_error("out", make_envelope("a")),
        "handler_not_found",
    );
    assert_eq!(receiver.list_received(), []);
}

#[test]
fn a_message_whose_sync_fails_is_not_answered_as_accepted() {
    let sim = Sim::new(1);
    sim.clock().set(Timestamp::now());
    let receiver = sim.threaded_builder("receiver").inbox(Inbox::new("in").pull()).open().unwrap();
    let sender = open_sender_to(&receiver);
    for _ in 0..8 {
        sim.disk().fail(Fault::Sync, "", 0);
    }
    assert_eq!(
        sender.send_and_get_error("out", make_envelope("a")),
        "the store cannot be written to"
    );
}

#[test]
fn a_backlog_is_batched_over_reused_connections_in_key_order() {
    let (order, requests) = (Arc::new(Mutex::new(Vec::new())), Arc::new(Mutex::new(Vec::new())));
    let (handled, clients) = (order.clone(), requests.clone());
    let inbox = Inbox::new("in").on_any(move |message, _| {
        handled.lock().push(message.id().as_str().parse::<u32>()?);
        Ok(())
    });
    let receiver = TestEngine::open(|builder| builder.inbox(inbox));
    let record_client = move |ConnectInfo(client): ConnectInfo<SocketAddr>, request: Request| {
        clients.lock().push(client);
        async { request }
    };
    let server = TestServer::serve(make_router(&receiver.engine).layer(map_request(record_client)));
    let sender = TestEngine::open_sender(make_peer(server), FAST_BACKOFF);

    let make_keyed_envelope = |number: u32| {
        make_envelope(&number.to_string()).with_ordering_key((number % 100).to_string())
    };
    sender
        .engine
        .transact(|tx| (0..2000).try_for_each(|number| tx.send("out", make_keyed_envelope(number))))
        .unwrap();
    sender.engine.wait_idle(TEST_TIMEOUT).unwrap();
    receiver.engine.wait_idle(TEST_TIMEOUT).unwrap();

    let mut order = order.lock().clone();
    order.sort_by_key(|number| number % 100);
    assert!(order.into_iter().eq((0..100).flat_map(|key| (key..2000).step_by(100))));
    let requests = requests.lock();
    assert!(requests.len() < 1000, "{} requests", requests.len());
    assert!(BTreeSet::from_iter(requests.iter()).len() < requests.len());
}

#[test]
fn an_unknown_token_stores_nothing_until_the_keyring_contains_it() {
    let (receiver, tokens) = (TestEngine::open_receiver(), Keyring::from(make_secret(b'a')));
    let access = Access::bearer(tokens.clone());
    let server = TestServer::serve(PeerRouter::new(&receiver.engine, access, ["in"]).build());
    let refusal = server.post(PATH, &[BATCH_CONTENT_TYPE], "");
    assert_eq!((refusal.status, refusal.header("www-authenticate")), (401, Some("Bearer")));

    let peer = make_peer(server).bearer(&make_secret(b'b')).unwrap();
    assert!(!format!("{peer:?}").contains("bb"));
    let sender = TestEngine::open_sender(peer, FAST_BACKOFF);
    assert_eq!(
        sender.send_and_get_error("out", make_envelope("a")),
        "the receiver answered HTTP 401 Unauthorized"
    );
    assert_eq!(receiver.list_received(), []);

    tokens.replace([make_secret(b'a'), make_secret(b'b')]);
    sender.engine.wait_idle(TEST_TIMEOUT).unwrap();
    assert_eq!(receiver.list_received().len(), 1);
}

#[test]
fn tls_works_only_with_a_certificate_that_is_trusted_and_names_the_host() {
    enum Trust {
        DefaultRoots,
        ServerCertificate,
    }
    let receiver = TestEngine::open_receiver();
    let open_sender = |name: &str, trust: Trust| {
        let certified_key = rcgen::generate_simple_self_signed([name.to_owned()]).unwrap();
        let (chain, key) = (certified_key.cert.pem(), certified_key.signing_key.serialize_pem());
        let server = Server::new(make_router(&receiver.engine)).certificate(&chain, key).unwrap();
        let url = format!("https://{}", TestServer::serve_with(server).0);
        let client = match trust {
            Trust::ServerCertificate => make_client_builder().trust_only(chain).unwrap(),
            Trust::DefaultRoots => make_client_builder(),
        };
        TestEngine::open_sender(
            Peer::new(&client.build().unwrap(), &url, "in").unwrap(),
            NO_RETRY_BACKOFF,
        )
    };
    assert_contains(
        &open_sender("127.0.0.1", Trust::DefaultRoots)
            .send_and_get_error("out", make_envelope("a")),
        "UnknownIssuer",
    );
    assert_contains(
        &open_sender("localhost", Trust::ServerCertificate)
            .send_and_get_error("out", make_envelope("a")),
        "not valid for name",
    );
    assert_eq!(receiver.list_received(), []);
    assert!(
        open_sender("127.0.0.1", Trust::ServerCertificate)
            .send_and_wait("out", make_envelope("a"))
            .is_delivered()
    );
}

#[test]
fn a_batch_that_is_malformed_or_of_another_version_stores_nothing() {
    let receiver = TestEngine::open_receiver();
    let server = TestServer::serve(make_router(&receiver.engine));
    let batch = |version, count| {
        let time = Timestamp::now().as_micros().to_be_bytes();
        [b"OWB", &[version][..], b"\0\0\0\x02in\0\0\0", &[count, 0], &time, b"\0\0\0\x01a", &[0; 8]]
            .concat()
    };
    assert_eq!(server.post(PATH, &[], batch(1, 1)).status, 415);
    assert_eq!(server.post(PATH, &[BATCH_CONTENT_TYPE], batch(1, 2)).status, 400);
    let newer = server.post(PATH, &[BATCH_CONTENT_TYPE], batch(2, 1));
    assert_eq!(newer.status, 415);
    assert_contains(&newer.body, "version 2");
    assert_eq!(receiver.list_received(), []);

    assert_eq!(server.post(PATH, &[BATCH_CONTENT_TYPE], batch(1, 1)).body, "OWA\x01\0\0\0\x01\0");
    assert_eq!(server.post(PATH, &[BATCH_CONTENT_TYPE], batch(1, 1)).body, "OWA\x01\0\0\0\x01\x01");
}

#[test]
fn a_200_with_an_invalid_body_is_not_a_delivery() {
    for (body, error) in [("<html>", "not in the wire format"), ("OWA\x01\0\0\0\0", "one answer")] {
        let sender = TestEngine::open_sender(
            make_peer(MockServer::new(move |_, _| body).server),
            NO_RETRY_BACKOFF,
        );
        assert_contains(&sender.send_and_get_error("out", make_envelope("a")), error);
    }
}

#[test]
fn a_request_that_hangs_times_out_and_is_retried() {
    let (receiver, requests) = (TestEngine::open_receiver(), Arc::new(AtomicUsize::new(0)));
    let hang_once = move |request: Request| {
        let is_first = requests.fetch_add(1, Ordering::SeqCst) == 0;
        async move { if is_first { std::future::pending().await } else { request } }
    };
    let server = TestServer::serve(make_router(&receiver.engine).layer(map_request(hang_once)));
    let client = make_client_builder().timeout(Duration::from_secs(1)).build().unwrap();
    let peer = Peer::new(&client, &server.url(), "in").unwrap().max_requests(1);
    assert!(
        TestEngine::open_sender(peer, FAST_BACKOFF)
            .send_and_wait("out", make_envelope("a"))
            .is_delivered()
    );
}

#[test]
fn retry_after_delays_the_next_attempt() {
    for status in [StatusCode::TOO_MANY_REQUESTS, StatusCode::SERVICE_UNAVAILABLE] {
        let mock = MockServer::new(move |_, _| (status, [("retry-after", "3600")]));
        let send = TestEngine::open_sender(make_peer(mock.server), FAST_BACKOFF)
            .send_until_failure("out", make_envelope("a"));
        assert_retry_delay(&send, Duration::from_hours(1));
    }
}

#[test]
fn an_inbox_name_that_no_receiver_can_have_is_an_error() {
    let url = TestServer::listen().0.url();
    for inbox in [String::new(), "n".repeat(limits::NAME + 1)] {
        assert!(Peer::new(&make_client(), &url, inbox).is_err());
    }
}
