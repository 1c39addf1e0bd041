//! Inbound CloudEvents.

use onceward::{Envelope, MessageId};
use onceward_http::{Access, CloudEvents};

use crate::support::*;
use crate::webhooks_in::{UnsignedScheme, serve_scheme};

const STRUCTURED_HEADERS: [(&str, &str); 1] =
    [("content-type", "Application/CloudEvents+JSON; charset=utf-8")];
const BINARY_HEADERS: [(&str, &str); 4] =
    [("ce-specversion", "1.0"), ("ce-type", "t"), ("ce-source", "s"), ("ce-id", "1")];

fn start_receiver() -> (TestEngine, TestServer) {
    let store = TestEngine::open_receiver();
    let server = serve_scheme(&store.engine, CloudEvents::new(Access::anyone()));
    (store, server)
}

fn format_event(source: &str, id: &str, members: &str) -> String {
    format!(r#"{{"specversion": "1.0", "type": "t", "source": "{source}", "id": "{id}"{members}}}"#)
}

#[test]
fn both_modes_produce_the_same_message() {
    let data = r#"{"n": 12345678901234567890.10}"#;
    let [(binary, binary_server), (structured, structured_server)] =
        [start_receiver(), start_receiver()];
    let headers = [
        ("ce-specversion", "1.0"),
        ("CE-Type", "t"),
        ("ce-source", "/a/b"),
        ("ce-id", r#""%e2%82%AC \"%2541""#),
        ("ce-time", "2001-02-03T04:05:06Z"),
        ("ce-rank", "5"),
        ("content-type", "application/json"),
    ];
    assert_eq!(binary_server.post("/", &headers, data).status, 202);
    let members =
        format!(r#", "time": "2001-02-03T04:05:06Z", "rank": 5, "no": null, "data": {data}"#);
    let body = format_event("/a/b", r#"€ \"%41"#, &members);
    assert_eq!(structured_server.post("/", &STRUCTURED_HEADERS, &body).status, 202);

    let message = binary.list_received().remove(0).envelope;
    assert_eq!(message, structured.list_received()[0].envelope);
    assert_eq!(message.id(), &MessageId::new("/a/b").unwrap().child("€ \"%41").unwrap());
    assert_eq!((message.subject(), &message.payload()[..]), (Some("t"), data.as_bytes()));
    assert_eq!(message.header("ce-rank"), Some(&b"5"[..]));
    assert_eq!(binary_server.post("/", &STRUCTURED_HEADERS, &body).status, 200);
}

#[test]
fn an_event_is_identified_by_source_and_id_together() {
    let (_store, server) = start_receiver();
    let events = [("a", "b/c"), ("a/b", "c"), ("a", "c"), ("a", "b/c")];
    let statuses = events.map(|(source, id)| {
        server.post("/", &STRUCTURED_HEADERS, format_event(source, id, "")).status
    });
    assert_eq!(statuses, [202, 202, 202, 200]);
}

#[test]
fn structured_data_is_decoded_by_its_content_type() {
    let (store, server) = start_receiver();
    let cases: [(_, &[u8]); 7] = [
        (r#", "data_base64": "AP8=""#, &[0, 255]),
        (r#", "datacontenttype": "text/xml", "data": "<a b=\"c\"/>""#, br#"<a b="c"/>"#),
        (r#", "datacontenttype": "application/ld+json; v=1", "data": "text""#, br#""text""#),
        (r#", "data": null"#, b"null"),
        ("", b""),
        (r#", "data_base64": "AP8""#, &[0, 255]),
        (r#", "datacontenttype": "text/plain", "data": null"#, b""),
    ];
    for (index, (members, _)) in cases.iter().enumerate() {
        assert_eq!(
            server
                .post("/", &STRUCTURED_HEADERS, format_event("s", &index.to_string(), members))
                .status,
            202
        );
    }
    let received = store.list_received();
    let payloads = received.iter().map(|message| &Envelope::payload(message)[..]);
    assert!(payloads.eq(cases.map(|(_, payload)| payload)));
}

#[test]
fn an_invalid_event_stores_nothing() {
    let (store, server) = start_receiver();
    let bodies = [
        "[]".to_owned(),
        "{}".to_owned(),
        format_event("s", "", ""),
        format_event("s", "1", "") + "{}",
        format_event("s", "1", r#", "id": "2""#),
        format_event("s", "1", &format!(r#", "deep": {}"#, "[".repeat(500_000))),
        format_event("s", "1", "").replace("1.0", "0.3"),
        format_event("s", "1", r#", "nested": {}"#),
        format_event("s", "1", r#", "data": 1, "data_base64": "AA==""#),
        format_event("s", "1", r#", "data_base64": "!""#),
    ];
    for body in bodies {
        assert_eq!(server.post("/", &STRUCTURED_HEADERS, &body).status, 400, "{body}");
    }
    for extra in
        [("ce-a", "%C0%A0"), ("ce-a", "\"b"), ("ce-id", "2"), ("ce-datacontenttype", "a/b")]
    {
        assert_eq!(
            server.post("/", &[&BINARY_HEADERS[..], &[extra]].concat(), "").status,
            400,
            "{extra:?}"
        );
    }
    assert_eq!(server.post("/", &BINARY_HEADERS[..3], "").status, 400);
    assert_eq!(
        server.post("/", &STRUCTURED_HEADERS, format_event("s", &"i".repeat(1024), "")).status,
        413
    );
    let batch = [("content-type", "application/cloudevents-batch+json")];
    assert_eq!(server.post("/", &batch, "[]").status, 415);
    assert_eq!(store.list_received(), []);
}

#[test]
fn a_bearer_token_can_be_required() {
    let store = TestEngine::open_receiver();
    let server = serve_scheme(&store.engine, CloudEvents::new(Access::bearer(make_secret(b'a'))));
    let post = |value: &str| {
        server.post("/", &[&BINARY_HEADERS[..], &[("authorization", value)]].concat(), "")
    };
    assert_eq!(post("Bearer a").status, 401);
    assert_eq!(post(&format!("bearer {}", "a".repeat(32))).status, 202);
}

#[test]
fn a_bearer_token_is_accepted_in_the_query() {
    let store = TestEngine::open_receiver();
    let server = serve_scheme(&store.engine, CloudEvents::new(Access::bearer(make_secret(b'+'))));
    let parameter = format!("access_token={}", "%2B".repeat(32));
    assert_eq!(server.post("/?access_token=wrong", &BINARY_HEADERS, "").status, 401);
    assert_eq!(
        server.post(&format!("/?{parameter}&access_token=b"), &BINARY_HEADERS, "").status,
        401
    );
    assert_eq!(server.post(&format!("/?p=q&{parameter}"), &BINARY_HEADERS, "").status, 202);
}

#[test]
fn the_options_handshake_allows_the_requested_origin() {
    let store = TestEngine::open_receiver();
    let send_options = |server: TestServer| {
        let headers =
            [("WebHook-Request-Origin", "events.example"), ("WebHook-Request-Rate", "120")];
        server.try_request("OPTIONS /", &headers, b"").unwrap()
    };
    let response = send_options(serve_scheme(
        &store.engine,
        CloudEvents::new(Access::bearer(make_secret(b'a'))),
    ));
    assert_eq!((response.status, response.header("allow")), (200, Some("POST, OPTIONS")));
    assert_eq!(response.header("webhook-allowed-origin"), Some("events.example"));
    assert_eq!(response.header("webhook-allowed-rate"), Some("*"));
    assert_eq!(send_options(serve_scheme(&store.engine, UnsignedScheme)).status, 405);
    assert_eq!(store.list_received(), []);
}

#[test]
fn the_trace_context_comes_from_the_event_or_else_from_the_request() {
    let request_trace = [("traceparent", "hop"), ("tracestate", "k=hop")];
    let event_trace = r#", "traceparent": "origin", "tracestate": "k=origin""#;
    let cases = [
        (&BINARY_HEADERS[..], String::new(), "hop", Some("k=hop")),
        (&STRUCTURED_HEADERS, format_event("s", "1", ""), "hop", Some("k=hop")),
        (&STRUCTURED_HEADERS, format_event("s", "1", event_trace), "origin", Some("k=origin")),
        (
            &STRUCTURED_HEADERS,
            format_event("s", "1", r#", "traceparent": "origin""#),
            "origin",
            None,
        ),
    ];
    for (headers, body, parent, state) in cases {
        let (store, server) = start_receiver();
        assert_eq!(server.post("/", &[headers, &request_trace].concat(), body).status, 202);
        let message = &store.list_received()[0];
        assert_eq!(message.header("traceparent"), Some(parent.as_bytes()));
        assert_eq!(message.header("tracestate"), state.map(str::as_bytes));
    }
}
