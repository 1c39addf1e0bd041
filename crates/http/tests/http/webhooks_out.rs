//! Outbound webhooks, verified by the `standardwebhooks` crate.

use std::assert_matches;
use std::net::Ipv4Addr;
use std::time::Duration;

use axum::Router;
use axum::http::StatusCode;
use onceward::{
    Backoff, Circuit, DeadReason, Filter, Inbox, MessageId, QueueStats, Table, Timestamp,
};
use onceward_http::{AddressGuard, Error, Secret, StandardWebhooks, WebhookRoute, Webhooks};

use crate::support::*;

const DESTINATION: &str = "webhook/acme";

fn open_webhooks(store: &TestEngine, backoff: Backoff) -> Webhooks {
    Webhooks::builder(&make_client())
        .guard(AddressGuard::new(|address| address == Ipv4Addr::LOCALHOST))
        .configure(move |destination| destination.backoff(backoff))
        .open(&store.engine)
        .unwrap()
}

fn open_sender_to(server: TestServer, backoff: Backoff) -> (TestEngine, Webhooks) {
    let store = TestEngine::open(|builder| builder);
    let webhooks = open_webhooks(&store, backoff);
    webhooks.add("acme", &server.url(), &make_secret(1)).unwrap();
    (store, webhooks)
}

fn is_signed_by(request: &RecordedRequest, secret: &Secret) -> bool {
    let oracle = standardwebhooks::Webhook::new(&secret.to_whsec()).unwrap();
    oracle.verify(&request.body, &request.headers).is_ok()
}

fn get_queue_stats(store: &TestEngine) -> QueueStats {
    store.engine.queues().unwrap().into_iter().find(|queue| queue.name == DESTINATION).unwrap()
}

#[test]
fn a_retry_has_the_same_encoded_id_and_a_new_signature() {
    let statuses = [StatusCode::SERVICE_UNAVAILABLE, StatusCode::NO_CONTENT];
    let mock =
        MockServer::new(move |request_index, _| (statuses[request_index], [("retry-after", "1")]));
    let (store, _) = open_sender_to(mock.server, FAST_BACKOFF);
    assert!(store.send_and_wait(DESTINATION, make_envelope("v1.2/é\n")).is_delivered());

    let [first, second] = &mock.requests()[..] else { panic!() };
    for request in [first, second] {
        assert_eq!(request.headers["webhook-id"], "v1%2E2/%C3%A9%0A");
        assert_eq!(request.headers["content-type"], "application/json");
        assert!(is_signed_by(request, &make_secret(1)) && !is_signed_by(request, &make_secret(2)));
    }
    assert!(first.headers["webhook-timestamp"] < second.headers["webhook-timestamp"]);
}

#[test]
fn an_id_with_any_text_arrives_intact_at_a_webhook_route() {
    let receiver = TestEngine::open_receiver();
    let route = WebhookRoute::new(&receiver.engine, "in", StandardWebhooks::new(make_secret(1)));
    let (store, _) = open_sender_to(
        TestServer::serve(Router::new().route("/", route.build())),
        NO_RETRY_BACKOFF,
    );
    let id = MessageId::new("é.\r\n/%41").unwrap().child(" ").unwrap();
    assert!(store.send_and_wait(DESTINATION, make_envelope(id.as_str())).is_delivered());
    assert_eq!(receiver.list_received()[0].id(), &id);
}

#[test]
fn a_redirect_is_not_followed_and_fails_the_attempt() {
    let mock =
        MockServer::new(|_, _| (StatusCode::TEMPORARY_REDIRECT, [("location", "/elsewhere")]));
    assert_contains(
        &open_sender_to(mock.server, NO_RETRY_BACKOFF)
            .0
            .send_and_get_error(DESTINATION, make_envelope("a")),
        "307",
    );
    assert_eq!(mock.requests().len(), 1);
}

#[test]
fn a_success_with_an_oversized_body_is_delivered() {
    let mock = MockServer::new(|_, _| vec![0; 1 << 20]);
    assert!(
        open_sender_to(mock.server, NO_RETRY_BACKOFF)
            .0
            .send_and_wait(DESTINATION, make_envelope("a"))
            .is_delivered()
    );
}

#[test]
fn only_server_errors_open_the_breaker() {
    for (status, is_closed) in [(StatusCode::NOT_FOUND, true), (StatusCode::BAD_GATEWAY, false)] {
        let (store, _) =
            open_sender_to(MockServer::new(move |_, _| status).server, NO_RETRY_BACKOFF);
        for name in ["a", "b", "c"] {
            assert_contains(
                &store.send_and_get_error(DESTINATION, make_envelope(name)),
                status.as_str(),
            );
        }
        assert_eq!(get_queue_stats(&store).circuit == Some(Circuit::Closed), is_closed);
    }
}

#[test]
fn status_410_pauses_the_endpoint_across_a_restart_until_it_is_resumed() {
    let mock = MockServer::new(
        |request_index, _| if request_index == 0 { StatusCode::GONE } else { StatusCode::OK },
    );
    let (store, _) = open_sender_to(mock.server, FAST_BACKOFF);
    assert_contains(&store.send_and_get_error(DESTINATION, make_envelope("a")), "410");

    let store = store.reopen();
    open_webhooks(&store, FAST_BACKOFF);
    store.engine.wait_idle(TEST_TIMEOUT).unwrap();
    assert_eq!((get_queue_stats(&store).is_paused, mock.requests().len()), (true, 1));

    store.engine.resume(DESTINATION).unwrap();
    store.engine.wait_idle(TEST_TIMEOUT).unwrap();
    assert_eq!((get_queue_stats(&store).pending, mock.requests().len()), (0, 2));
}

#[test]
fn the_default_retry_timeout_is_five_days() {
    let sim = onceward::testing::Sim::new(1);
    let engine = sim.threaded_builder("sender").open().unwrap();
    let mock = MockServer::new(|_, _| StatusCode::NOT_FOUND);
    let guard = AddressGuard::new(|address| address == Ipv4Addr::LOCALHOST);
    let webhooks = Webhooks::builder(&make_client()).guard(guard).open(&engine).unwrap();
    webhooks.add("acme", &mock.server.url(), &make_secret(1)).unwrap();
    engine.pause(DESTINATION).unwrap();
    let watch = engine.transact(|tx| tx.send_and_watch(DESTINATION, make_envelope("a"))).unwrap();

    sim.clock().advance(Duration::from_hours(5 * 24 - 1));
    engine.resume(DESTINATION).unwrap();
    wait_until(|| mock.requests().pop());
    sim.clock().advance(Duration::from_hours(1));
    let outcome = watch.wait_timeout(TEST_TIMEOUT).unwrap();
    assert_eq!(outcome, onceward::Outcome::DeadLettered(DeadReason::RetriesExhausted));
}

#[test]
fn a_rotation_and_a_new_url_survive_a_restart() {
    let (old, new) = (MockServer::new(|_, _| ()), MockServer::new(|_, _| ()));
    let (store, webhooks) = open_sender_to(old.server, NO_RETRY_BACKOFF);
    webhooks.rotate("acme", &make_secret(2), Duration::from_hours(24)).unwrap();
    webhooks.set_url("acme", &new.server.url()).unwrap();

    let store = store.reopen();
    let webhooks = open_webhooks(&store, NO_RETRY_BACKOFF);
    assert!(store.send_and_wait(DESTINATION, make_envelope("a")).is_delivered());
    webhooks.rotate("acme", &make_secret(3), Duration::ZERO).unwrap();
    assert!(store.send_and_wait(DESTINATION, make_envelope("b")).is_delivered());

    let check_signers = |request| [1, 2, 3].map(|byte| is_signed_by(request, &make_secret(byte)));
    let requests = new.requests();
    assert_eq!(
        [check_signers(&requests[0]), check_signers(&requests[1])],
        [[true, true, false], [false, false, true]]
    );
    assert!(old.requests().is_empty());
    assert_eq!(webhooks.get("acme").unwrap().unwrap().secret(), &make_secret(3));
}

#[test]
fn removing_an_endpoint_dead_letters_its_backlog_and_frees_its_name() {
    let mock = MockServer::new(|_, _| StatusCode::NOT_FOUND);
    let (store, webhooks) = open_sender_to(mock.server, NO_RETRY_BACKOFF);
    let add = |webhooks: &Webhooks| webhooks.add("acme", &mock.server.url(), &make_secret(2));
    assert_matches!(add(&webhooks), Err(Error::EndpointExists(_)));
    store.send_until_failure(DESTINATION, make_envelope("a"));
    webhooks.remove("acme").unwrap();
    assert_matches!(webhooks.remove("acme"), Err(Error::NoEndpoint(_)));

    let store = store.reopen();
    let webhooks = open_webhooks(&store, NO_RETRY_BACKOFF);
    assert_eq!(webhooks.list().unwrap(), []);
    let dead_letter = store.engine.snapshot().unwrap().dead_letters(Filter::all()).next();
    assert_eq!(dead_letter.unwrap().unwrap().reason, DeadReason::DestinationRemoved);
    add(&webhooks).unwrap();
}

#[test]
fn a_removal_that_a_crash_interrupts_is_finished_at_the_next_open() {
    let (store, _) = open_sender_to(MockServer::new(|_, _| ()).server, NO_RETRY_BACKOFF);
    let rows: Table<str, Option<Timestamp>> = Table::new("onceward-http/endpoints");
    store.engine.transact(|tx| tx.put(rows, "acme", &None)).unwrap();

    let store = store.reopen();
    open_webhooks(&store, NO_RETRY_BACKOFF);
    let sent = store.engine.transact(|tx| tx.send(DESTINATION, make_envelope("a")));
    assert_matches!(sent, Err(onceward::Error::NotFound { .. }));
    assert_eq!(store.engine.snapshot().unwrap().tables().unwrap(), [""; 0]);
}

#[test]
fn an_endpoint_whose_destination_is_rejected_is_not_stored() {
    let store = TestEngine::open(|builder| builder.inbox(Inbox::new(DESTINATION).pull()));
    store.engine.deliver(DESTINATION, make_envelope("pending").sent_at(Timestamp::now())).unwrap();
    let webhooks = open_webhooks(&store, NO_RETRY_BACKOFF);
    let result = webhooks.add("acme", &MockServer::new(|_, _| ()).server.url(), &make_secret(1));
    assert_matches!(result, Err(Error::Engine(_)));
    assert_eq!(open_webhooks(&store, NO_RETRY_BACKOFF).list().unwrap(), []);
}

#[test]
fn a_short_secret_or_a_long_name_stores_nothing() {
    let (store, url) =
        (TestEngine::open(|builder| builder), MockServer::new(|_, _| ()).server.url());
    let webhooks = open_webhooks(&store, NO_RETRY_BACKOFF);
    let short = webhooks.add("acme", &url, &Secret::new("short").unwrap());
    assert_matches!(short, Err(Error::InvalidSecret(_)));
    let long = webhooks.add(&"n".repeat(249), &url, &make_secret(1));
    assert_matches!(long, Err(Error::Engine(onceward::Error::TooLarge { .. })));
    assert_eq!(webhooks.list().unwrap(), []);
}

#[test]
fn by_default_loopback_is_denied_as_an_ip_literal_and_as_a_host_name() {
    let mock = MockServer::new(|_, _| ());
    let (store, _) = open_sender_to(mock.server, NO_RETRY_BACKOFF);
    let store = store.reopen();
    let webhooks = Webhooks::builder(&make_client()).open(&store.engine).unwrap();
    assert_eq!(
        store.send_and_get_error(DESTINATION, make_envelope("a")),
        "127.0.0.1 is not a public address"
    );

    let url = |host| format!("http://{host}:{}", mock.server.0.port());
    for host in ["127.0.0.1", "[::ffff:127.0.0.1]"] {
        assert_matches!(
            webhooks.add("other", &url(host), &make_secret(1)),
            Err(Error::NotPublic(_))
        );
    }
    webhooks.add("named", &url("localhost"), &make_secret(1)).unwrap();
    assert_contains(
        &store.send_and_get_error("webhook/named", make_envelope("a")),
        "is not a public address",
    );
    assert!(mock.requests().is_empty());

    open_webhooks(&store, NO_RETRY_BACKOFF);
    assert!(store.send_and_wait("webhook/named", make_envelope("b")).is_delivered());
}
