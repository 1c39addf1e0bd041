//! The `Api` transport.

use std::io::{Read, Write};
use std::time::Duration;

use axum::http::{Method, StatusCode};
use onceward::testing::Sim;
use onceward::{
    Answer, Backoff, DeadReason, Destination, Envelope, Filter, MessageId, Outcome, Reject, Report,
};
use onceward_http::{Api, encode_text};

use crate::support::*;

fn make_api(mock: &MockServer) -> Api {
    Api::new(&make_client(), &mock.server.url()).unwrap()
}

/// Starts a server that responds with the status given as the `Idempotency-Key`.
fn serve_status_from_key() -> MockServer {
    MockServer::new(|_, request| {
        let key = request.headers["idempotency-key"].to_str().unwrap().trim_matches('"');
        let status: StatusCode = key.parse().unwrap();
        (status, [("retry-after", "7200")], "the token is swordfish")
    })
}

#[test]
fn each_attempt_has_the_same_key_and_the_body_is_the_reply() {
    let statuses = [StatusCode::BAD_GATEWAY, StatusCode::CREATED];
    let mock = MockServer::new(move |request_index, _| (statuses[request_index], "ch_1"));
    let sender =
        TestEngine::open_sender(make_api(&mock).bearer(&make_secret(b'a')).unwrap(), FAST_BACKOFF);
    let charge = make_envelope("order\n7/charge")
        .with_header("internal", "x")
        .with_header("traceparent", "00-1");

    assert_eq!(sender.send_and_wait("out", charge), Outcome::Delivered { reply: "ch_1".into() });
    assert_eq!(mock.requests().len(), 2);
    for RecordedRequest { headers, body, .. } in mock.requests() {
        assert_eq!(headers["idempotency-key"], r#""order%0A7/charge""#);
        assert_eq!(headers["authorization"], format!("Bearer {}", "a".repeat(32)));
        assert_eq!(headers["traceparent"], "00-1");
        assert_eq!((headers.get("internal"), &body[..]), (None, &b"{}"[..]));
    }
}

#[test]
fn a_client_error_is_permanent_and_its_body_is_not_in_the_dead_letter() {
    let sender = TestEngine::open_sender(make_api(&serve_status_from_key()), NO_RETRY_BACKOFF);
    let Outcome::Rejected { reject, reply } = sender.send_and_wait("out", make_envelope("402"))
    else {
        panic!()
    };
    assert_eq!((reject.code(), &reply[..]), (402, &b"the token is swordfish"[..]));

    let dead_letters: Vec<_> =
        sender.engine.snapshot().unwrap().dead_letters(Filter::all()).collect();
    assert_contains(&format!("{dead_letters:?}"), "402 Payment Required");
    assert!(!format!("{dead_letters:?}").contains("swordfish"));
}

#[test]
fn a_transient_status_is_retried_after_its_retry_after() {
    let mock = serve_status_from_key();
    for status in ["307", "401", "403", "408", "409", "413", "421", "425", "429", "500", "503"] {
        let send = TestEngine::open_sender(make_api(&mock), FAST_BACKOFF)
            .send_until_failure("out", make_envelope(status));
        assert_contains(&send.last_error.clone().unwrap(), status);
        assert_retry_delay(&send, Duration::from_hours(2));
    }
}

#[test]
fn retry_after_applies_with_a_custom_interpreter_and_with_an_oversized_body() {
    let mock = serve_status_from_key();
    let custom = make_api(&mock).interpret(|_| Report::declined("custom"));
    for api in [custom, make_api(&mock).max_response_bytes(1)] {
        for status in ["429", "503"] {
            let send = TestEngine::open_sender(api.clone(), FAST_BACKOFF)
                .send_until_failure("out", make_envelope(status));
            assert_retry_delay(&send, Duration::from_hours(2));
        }
    }
}

#[test]
fn prepare_modifies_the_request_and_interpret_maps_the_response() {
    let mock = MockServer::new(|_, _| StatusCode::CONFLICT);
    let base = mock.server.url();
    let api = make_api(&mock)
        .bare_key()
        .prepare(move |message, request| {
            *request.method_mut() = Method::PUT;
            *request.uri_mut() =
                format!("{base}/{}", encode_text(message.id().as_str())).parse()?;
            Ok(())
        })
        .interpret(|response| match response.status() {
            StatusCode::CONFLICT => Answer::Duplicate.into(),
            _ => Api::by_status(response),
        });
    assert!(
        TestEngine::open_sender(api, NO_RETRY_BACKOFF)
            .send_and_wait("out", make_envelope("../a?b"))
            .is_delivered()
    );
    assert_eq!(mock.requests()[0].line, "PUT /%2E%2E%2Fa%3Fb");
    assert_eq!(mock.requests()[0].headers["idempotency-key"], "%2E%2E/a%3Fb");
}

#[test]
fn long_ids_are_hashed_to_distinct_keys() {
    let mock = MockServer::new(|_, _| ());
    let sender = TestEngine::open_sender(make_api(&mock), NO_RETRY_BACKOFF);
    for last in ["1", "2"] {
        let id = MessageId::new("é".repeat(500) + last).unwrap();
        assert!(sender.send_and_wait("out", Envelope::new(id, "")).is_delivered());
    }
    let keys: Vec<_> =
        mock.requests().iter().map(|request| request.headers["idempotency-key"].clone()).collect();
    assert!(keys[0] != keys[1] && keys.iter().all(|key| key.len() <= 255));
}

/// Sends one message, and returns the cause of its `UnreadableReply` outcome.
fn get_reply_error(api: Api) -> String {
    match TestEngine::open_sender(api, FAST_BACKOFF).send_and_wait("out", make_envelope("a")) {
        Outcome::DeadLettered(DeadReason::UnreadableReply(cause)) => cause,
        outcome => panic!("unexpected outcome {outcome:?}"),
    }
}

#[test]
fn an_oversized_success_response_is_reported_and_not_retried() {
    let mock = MockServer::new(|_, _| vec![b'x'; 1_100_000]);
    let cause = get_reply_error(make_api(&mock));
    assert_contains(&cause, "200 OK");
    assert_contains(&cause, "length limit of 1048576 bytes");
    assert_eq!(mock.requests().len(), 1);
}

#[test]
fn a_truncated_success_response_is_reported_and_not_retried() {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let server = std::thread::spawn(move || {
        let (mut stream, _) = listener.accept().unwrap();
        stream.read_exact(&mut [0]).unwrap();
        stream.write_all(b"HTTP/1.1 201 Created\r\ncontent-length: 9\r\n\r\nch_").unwrap();
        stream.shutdown(std::net::Shutdown::Write).unwrap();
        stream
    });
    assert_contains(&get_reply_error(Api::new(&make_client(), &url).unwrap()), "incomplete");
    server.join().unwrap();
}

#[test]
fn an_oversized_client_error_is_rejected_without_a_retry() {
    let mock = serve_status_from_key();
    let sender = TestEngine::open_sender(make_api(&mock).max_response_bytes(4), FAST_BACKOFF);
    let Outcome::Rejected { reject, .. } = sender.send_and_wait("out", make_envelope("402")) else {
        panic!()
    };
    assert_contains(reject.reason(), "length limit of 4 bytes");
    assert_eq!((reject.code(), mock.requests().len()), (402, 1));
}

#[test]
fn see_other_is_delivered_without_a_second_request() {
    let mock = MockServer::new(|_, _| (StatusCode::SEE_OTHER, [("location", "/charges/1")]));
    assert!(
        TestEngine::open_sender(make_api(&mock), FAST_BACKOFF)
            .send_and_wait("out", make_envelope("a"))
            .is_delivered()
    );
    assert_eq!(mock.requests().len(), 1);
}

#[test]
fn a_gzip_response_is_decoded_within_the_length_limit() {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(&[b'x'; 1000]).unwrap();
    let body = encoder.finish().unwrap();
    let mock = MockServer::new(move |_, _| ([("content-encoding", "gzip")], body.clone()));

    let outcome = TestEngine::open_sender(make_api(&mock), NO_RETRY_BACKOFF)
        .send_and_wait("out", make_envelope("a"));
    assert_eq!(outcome, Outcome::Delivered { reply: vec![b'x'; 1000].into() });
    assert_eq!(mock.requests()[0].headers["accept-encoding"], "identity");
    assert_contains(&get_reply_error(make_api(&mock).max_response_bytes(999)), "length limit");
    let brotli = MockServer::new(|_, _| ([("content-encoding", "br")], "data"));
    assert_contains(&get_reply_error(make_api(&brotli)), "Content-Encoding");
}

#[test]
fn an_empty_payload_has_content_length_zero() {
    let mock = MockServer::new(|_, _| ());
    TestEngine::open_sender(make_api(&mock), NO_RETRY_BACKOFF)
        .send_and_wait("out", Envelope::new(make_id("a"), ""));
    assert_eq!(mock.requests()[0].headers["content-length"], "0");
}

#[test]
fn content_encoding_and_tracestate_are_forwarded() {
    let mock = MockServer::new(|_, _| ());
    let headers = [("content-encoding", "gzip"), ("traceparent", "00-1"), ("tracestate", "k=v")];
    let message = headers
        .into_iter()
        .fold(make_envelope("a"), |message, (name, value)| message.with_header(name, value));
    TestEngine::open_sender(make_api(&mock), NO_RETRY_BACKOFF).send_and_wait("out", message);
    for (name, value) in headers {
        assert_eq!(mock.requests()[0].headers[name], value);
    }
}

#[test]
fn a_reject_from_prepare_is_permanent_and_a_prepared_url_is_validated() {
    let mock = MockServer::new(|_, _| ());
    let url = format!("http://user:password@{}/", mock.server.0);
    let api = make_api(&mock).prepare(move |message, request| {
        if message.id().as_str() == "rejected" {
            return Err(Reject::new("invalid payload").into());
        }
        *request.uri_mut() = url.parse()?;
        Ok(())
    });
    let sender = TestEngine::open_sender(api, NO_RETRY_BACKOFF);
    let expected = Outcome::Rejected { reject: Reject::new("invalid payload"), reply: "".into() };
    assert_eq!(sender.send_and_wait("out", make_envelope("rejected")), expected);
    assert_contains(&sender.send_and_get_error("out", make_envelope("a")), "invalid URL");
    assert!(mock.requests().is_empty());
}

#[test]
fn the_retry_timeout_is_23_hours_unless_the_destination_sets_one() {
    let mock = MockServer::new(|_, _| StatusCode::CONFLICT);
    let backoff = Backoff::new(Duration::from_hours(1000), Duration::from_hours(1000));
    let destination = || Destination::new("out").backoff(backoff);
    let configured = destination().retry_timeout(Duration::from_hours(48));
    for (destination, hours) in [(destination(), 23), (configured, 48)] {
        let sim = Sim::new(1);
        let builder = sim.threaded_builder("sender");
        let engine =
            builder.destination_with(destination.transport(make_api(&mock))).open().unwrap();
        engine.pause("out").unwrap();
        let watch = engine.transact(|tx| tx.send_and_watch("out", make_envelope("a"))).unwrap();

        let request_count = mock.requests().len();
        sim.clock().advance(Duration::from_mins(hours * 60 - 1));
        engine.resume("out").unwrap();
        wait_until(|| (mock.requests().len() > request_count).then_some(()));
        sim.clock().advance(Duration::from_mins(1));
        let outcome = watch.wait_timeout(TEST_TIMEOUT).unwrap();
        assert_eq!(outcome, Outcome::DeadLettered(DeadReason::RetriesExhausted));
    }
}

#[test]
fn an_illegal_content_type_is_rejected_without_a_request() {
    let mock = MockServer::new(|_, _| ());
    let message = make_envelope("a").with_header("content-type", "text/plain\r\nx-admin: yes");
    let outcome =
        TestEngine::open_sender(make_api(&mock), NO_RETRY_BACKOFF).send_and_wait("out", message);
    assert!(matches!(outcome, Outcome::Rejected { .. }) && mock.requests().is_empty());
}

#[test]
fn an_unresponsive_server_times_out_with_an_error_that_omits_the_url() {
    let (server, _listener) = TestServer::listen();
    let client = make_client_builder().timeout(Duration::from_millis(50)).build().unwrap();
    let api = Api::new(&client, &format!("{}/swordfish?key=swordfish", server.url())).unwrap();
    assert!(!format!("{api:?}").contains("swordfish"));
    assert!(
        !TestEngine::open_sender(api, NO_RETRY_BACKOFF)
            .send_and_get_error("out", make_envelope("a"))
            .contains("swordfish")
    );
}
