//! `Retry-After` delays a whole destination.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use axum::http::StatusCode;
use onceward::testing::Sim;
use onceward::{Destination, Engine};
use onceward_http::{AddressGuard, Api, Webhooks};

use crate::support::*;

const DESTINATION: &str = "webhook/acme";
const SEND_COUNT: usize = 500;
const MAX_IN_FLIGHT: usize = 16;

/// Queues [`SEND_COUNT`] sends behind a response with `status` and `Retry-After: 3600`.
/// `add_destination` is called with the engine and the server's URL.
fn check_destination_waits(status: StatusCode, add_destination: impl FnOnce(&Engine, &str)) {
    let is_recovered = Arc::new(AtomicBool::new(false));
    let mock = MockServer::new({
        let is_recovered = is_recovered.clone();
        move |_, _| {
            let status = if is_recovered.load(Ordering::SeqCst) { StatusCode::OK } else { status };
            (status, [("retry-after", "3600")])
        }
    });
    let sim = Sim::new(1);
    let engine = sim.threaded_builder("sender").open().unwrap();
    add_destination(&engine, &mock.server.url());
    let envelopes: Vec<_> =
        (0..SEND_COUNT).map(|index| make_envelope(&index.to_string())).collect();
    engine
        .transact(|tx| envelopes.iter().try_for_each(|envelope| tx.send(DESTINATION, envelope)))
        .unwrap();

    wait_until(|| mock.requests().pop());
    wait_until(|| engine.queues().unwrap().iter().all(|queue| queue.active == 0).then_some(()));
    let rejected_count = mock.requests().len();
    assert!(rejected_count <= MAX_IN_FLIGHT, "{rejected_count} requests after {status}");

    sim.clock().advance(Duration::from_mins(59));
    // Gives a premature attempt time to reach the server.
    std::thread::sleep(Duration::from_millis(200));
    assert_eq!(mock.requests().len(), rejected_count);

    is_recovered.store(true, Ordering::SeqCst);
    sim.clock().advance(Duration::from_hours(2));
    engine.wait_idle(TEST_TIMEOUT).unwrap();
    assert_eq!((mock.requests().len(), engine.stats().dead), (rejected_count + SEND_COUNT, 0));
}

#[test]
fn a_webhook_backlog_waits_for_retry_after() {
    check_destination_waits(StatusCode::TOO_MANY_REQUESTS, |engine, url| {
        let guard = AddressGuard::new(|address| address == Ipv4Addr::LOCALHOST);
        let webhooks = Webhooks::builder(&make_client()).guard(guard).open(engine).unwrap();
        webhooks.add("acme", url, &make_secret(1)).unwrap();
    });
}

#[test]
fn an_api_backlog_waits_for_retry_after() {
    for status in [StatusCode::TOO_MANY_REQUESTS, StatusCode::SERVICE_UNAVAILABLE] {
        check_destination_waits(status, |engine, url| {
            let api = Api::new(&make_client(), url).unwrap();
            let destination = Destination::new(DESTINATION).max_in_flight(MAX_IN_FLIGHT);
            engine.add_destination(destination.transport(api)).unwrap();
        });
    }
}
