//! Early rejection of requests, and the server's limits.

use std::io::Read;
use std::net::Shutdown;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::routing::post;
use onceward_http::{Access, PeerRouter, Server, WebhookRoute};
use tokio::sync::{Notify, oneshot};

use crate::support::*;
use crate::webhooks_in::UnsignedScheme;

const SHORT_TIMEOUT: Duration = Duration::from_millis(50);

/// Sends a request, keeps the connection open without sending more, and returns the response
/// status.
fn get_status(server: TestServer, line: &str, headers: &str, body: &str) -> u16 {
    TestResponse::read(server.send_raw(format_request_head(line, headers) + body)).unwrap().status
}

#[test]
fn an_oversized_slow_or_malformed_body_is_rejected_and_not_stored() {
    let store = TestEngine::open_receiver();
    let route = |timeout| {
        let route = WebhookRoute::new(&store.engine, "in", UnsignedScheme);
        route.max_body_bytes(4).body_timeout(timeout).build()
    };
    let server = TestServer::serve(
        Router::new().route("/", route(TEST_TIMEOUT)).route("/short-timeout", route(SHORT_TIMEOUT)),
    );
    let chunked = "transfer-encoding: chunked\r\n";

    assert_eq!(get_status(server, "POST /", "content-length: 5\r\n", ""), 413);
    assert_eq!(get_status(server, "POST /", chunked, "3\r\nabc\r\n2\r\nde\r\n"), 413);
    assert_eq!(get_status(server, "POST /", chunked, "z\r\n"), 400);
    assert_eq!(get_status(server, "POST /short-timeout", "content-length: 4\r\n", "abc"), 408);
    assert_eq!(get_status(server, "GET /", "", ""), 405);
    let truncated = server.send_raw(format_request_head("POST /", "content-length: 4\r\n") + "abc");
    truncated.shutdown(Shutdown::Write).unwrap();
    assert_eq!(TestResponse::read(truncated).unwrap().status, 400);
    assert_eq!(store.list_received(), []);

    assert_eq!(get_status(server, "POST /", "content-length: 4\r\n", "abcd"), 202);
}

#[test]
fn an_unauthenticated_request_is_rejected_before_its_body_arrives() {
    let store = TestEngine::open_receiver();
    let router = PeerRouter::new(&store.engine, Access::bearer(make_secret(b'a')), ["in"]);
    let server = TestServer::serve(router.body_timeout(TEST_TIMEOUT).build());
    assert_eq!(get_status(server, "POST /onceward/deliveries", "content-length: 100\r\n", ""), 401);
}

#[test]
fn an_incomplete_head_or_handshake_times_out() {
    let certified_key = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
    let plain = Server::new(Router::new()).head_timeout(SHORT_TIMEOUT);
    let tls = plain
        .clone()
        .certificate(certified_key.cert.pem(), certified_key.signing_key.serialize_pem());
    for (server, partial_input) in [(plain, "POST / HTTP/1.1\r\nhost"), (tls.unwrap(), "\x16\x03")]
    {
        assert_eq!(
            TestServer::serve_with(server).send_raw(partial_input).read(&mut [0]).unwrap(),
            0
        );
    }
}

#[test]
fn a_connection_over_the_limit_waits_for_another_to_close() {
    let server = TestServer::serve_with(
        Server::new(Router::new()).max_connections(1).head_timeout(TEST_TIMEOUT),
    );
    let first = server.send_raw("");
    let mut second = server.send_raw(format_request_head("GET /", ""));
    second.set_read_timeout(Some(4 * SHORT_TIMEOUT)).unwrap();
    assert!(second.read(&mut [0]).is_err());

    drop(first);
    second.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
    assert_eq!(TestResponse::read(second).unwrap().status, 404);
}

#[test]
fn shutdown_lets_a_request_in_progress_finish() {
    let (request_started, (shutdown_sender, shutdown_receiver)) =
        (Arc::new(Notify::new()), oneshot::channel());
    let (release_handler, (server, listener)) = (Arc::new(Notify::new()), TestServer::listen());
    let signals = (request_started.clone(), release_handler.clone());
    let slow_handler = post(|| async move {
        signals.0.notify_one();
        signals.1.notified().await;
    });
    let http_server =
        Server::new(Router::new().route("/", slow_handler)).shutdown_timeout(TEST_TIMEOUT);
    let server_task = RUNTIME.spawn(http_server.serve_until(listener, async move {
        request_started.notified().await;
        shutdown_sender.send(()).unwrap();
    }));

    let request = server.send_raw(format_request_head("POST /", ""));
    shutdown_receiver.blocking_recv().unwrap();
    release_handler.notify_one();
    assert_eq!(TestResponse::read(request).unwrap().status, 200);
    RUNTIME.block_on(server_task).unwrap();
}
