//! `send`.

use onceward::{Codec, Inbox, MessagePack, QueueKind, SinkAnswer, Transaction, limits};
use onceward_cli::ControlSocket;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::fixture::{TestStore, make_builder, run_command, seed_nothing, test_running_and_closed};

const CLEAN: &str = "{\"id\":\"a\",\"payload\":\"é\"}\n{\"id\":\"b\",\"subject\":\"s\"}\n";

#[test]
fn a_payload_is_what_a_typed_handler_decodes() {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Order {
        sku: String,
        count: u32,
    }
    test_running_and_closed(seed_nothing, |store| {
        let arguments = r#"send orders --id o/1 -p {"sku":"pen","count":2} --subject place"#;
        let arguments = format!("{arguments} --header a=b=c --ordering-key k --deliver-at 1day");
        let arguments = format!("{arguments} --priority high --fairness-key tenant");
        store.run(&arguments).assert_success().assert_printed("1 accepted");
        store.run(&arguments).assert_success().assert_printed("1 duplicate");

        let (engine, id) = (store.engine(), "o/1".parse().unwrap());
        let found = engine.snapshot().unwrap().find_pending(QueueKind::Inbox, "orders", &id);
        let message = found.unwrap().unwrap().message;
        let order = <MessagePack as Codec<Order>>::decode(message.payload()).unwrap();
        assert_eq!(order, Order { sku: "pen".to_owned(), count: 2 });
        assert_eq!((message.subject(), message.ordering_key()), (Some("place"), Some("k")));
        assert_eq!((message.priority().name(), message.fairness_key()), ("high", Some("tenant")));
        assert_eq!(message.header("a"), Some(&b"b=c"[..]));
        assert!(message.deliver_at() > Some(engine.now()));
    });
}

#[test]
fn each_encoding_stores_its_own_bytes() {
    let store = TestStore::open_running(seed_nothing);
    for (encoding, stored) in [("msgpack", "0a"), ("json", "3130"), ("text", "3130"), ("hex", "10")]
    {
        store
            .run(&format!("send bank --id {encoding} -e {encoding} -p 10"))
            .assert_printed("1 queued");
        assert_eq!(
            store.run_json(&format!("show {encoding} -e hex"))[0]["payload"]["value"],
            stored
        );
    }
}

#[test]
fn input_formatting_does_not_change_the_messages() {
    let utf16 = format!("\u{feff}{CLEAN}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let texts = [
        format!("\u{feff}{CLEAN}"),
        CLEAN.replace('\n', "\r\n"),
        format!("\n \n{}", CLEAN.replace('\n', "\n\t\r\n")),
        CLEAN.trim_end().to_owned(),
        CLEAN.replace(',', ",\n  "),
    ];
    let store = TestStore::open_running(seed_nothing);
    for input in texts.map(String::into_bytes).into_iter().chain([utf16]) {
        run_command(store.make_command("send bank -"), &input)
            .assert_success()
            .assert_printed("2 queued");
        assert_eq!(store.run_json("show a")[0]["payload"]["value"], "é");
        assert_eq!(store.run_for_ids("cancel --all --yes"), ["a", "b"]);
    }
}

#[test]
fn a_bad_line_is_named_and_nothing_is_sent() {
    let store = TestStore::open_running(seed_nothing);
    let too_long = format!(r#"{{"id":"c","subject":"{}"}}"#, "s".repeat(257));
    for (line, expected_error) in [
        (&br#"{"id":"c""#[..], "EOF"),
        (br#"{"id":"c","subjet":"s"}"#, "unknown field `subjet`"),
        (br#"{"payload":1}"#, "missing field `id`"),
        (br#"["c"]"#, "expected an object"),
        (br#"{"id":"c","deliver_at":"2030-01-01"}"#, "not an RFC 3339 time"),
        (br#"{"id":"c","encoding":"text","payload":1}"#, "invalid payload"),
        (b"{\"id\":\"\xe9\"}", "the text is not UTF-8"),
        (too_long.as_bytes(), "the subject is 257 bytes"),
    ] {
        let input = [CLEAN.as_bytes(), b"\r\n", line].concat();
        run_command(store.make_command("send orders -"), &input)
            .assert_failure(2, &format!("line 4: {expected_error}"));
    }
    assert!(store.run_for_ids("list").is_empty());
}

#[test]
fn a_refused_line_is_named_and_the_rest_are_sent() {
    test_running_and_closed(seed_nothing, |store| {
        store.run("send bank --id a -p 1").assert_success();
        let file = store.make_sibling_path("messages.jsonl");
        std::fs::write(&file, CLEAN).unwrap();
        let output = store.run(&format!("send bank {file}")).assert_failure(6, "refused 1 of 2");
        assert!(
            output
                .assert_printed("1 queued, 1 refused")
                .stdout
                .starts_with("line 1: a was refused")
        );
        assert_eq!(store.run_for_ids("list"), ["a", "b"]);
    });
}

#[test]
fn a_dry_run_checks_the_name_and_sends_nothing() {
    test_running_and_closed(seed_nothing, |store| {
        assert_eq!(store.run_for_ids("send orders --id a --dry-run"), ["a"]);
        store.run("send ordres --id a --dry-run").assert_failure(3, "\"ordres\"");
        assert!(store.run_for_ids("list").is_empty());
    });
}

#[test]
fn a_publish_reaches_the_subscribers_or_is_refused() {
    test_running_and_closed(
        |tx: &mut Transaction| tx.subscribe("news", "bank"),
        |store| {
            assert_eq!(store.run_json("send news --topic --id a")[0]["result"], json!("published"));
            assert_eq!(store.run_for_ids("list --queue bank --under a").len(), 1);
            store.run("send nwes --topic --id a").assert_failure(6, "refused");
        },
    );
}

#[test]
fn a_sink_is_never_bypassed() {
    let till = Inbox::new("till").sink_match(|_| true, |_, _| Ok(SinkAnswer::Accepted));
    let mut store = TestStore::open("store", |dir| make_builder(dir).inbox(till).control_socket());
    store.run("send till --id a").assert_success().assert_printed("1 accepted");
    store.engine = None;
    let output = store.run("send till --id b").assert_failure(6, "refused 1 of 1");
    assert!(output.stdout.contains("sinks run only in the service"));
}

#[test]
fn the_largest_payload_crosses_the_socket() {
    let store = TestStore::open_running(seed_nothing);
    let line = format!(r#"{{"id":"a","payload":"{}"}}"#, "x".repeat(limits::VALUE));
    run_command(store.make_command("send bank - -e text --timeout 1h"), line.as_bytes())
        .assert_success();
    assert_eq!(store.run_json("list")[0]["payload_bytes"], limits::VALUE);
}
