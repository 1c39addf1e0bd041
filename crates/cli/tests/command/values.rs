//! Key types, exact values and secrets in `get`, `scan`, `show` and `journal`.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;

use onceward::{ByteTable, Raw, Table, Transaction};
use serde_json::{Value, json};

use crate::fixture::{TestStore, deliver_order, make_envelope, test_running_and_closed};

#[test]
fn keys_are_parsed_and_printed_by_their_recorded_type() {
    type Nested = (String, [u8; 2], (i32, bool));
    let seed = |tx: &mut Transaction| {
        tx.put(Table::<u32, u8>::new("counts"), &7, &100)?;
        tx.put(Table::<Nested, u8>::new("lines"), &("ann".into(), [0, 1], (-1, true)), &1)?;
        tx.put(Table::<Nested, u8>::new("lines"), &("anna".into(), *b"ab", (2, false)), &2)?;
        tx.put(ByteTable::new("untyped"), &[0, 7], &[3])
    };
    test_running_and_closed(seed, |store| {
        assert_eq!(store.run("get counts 7").stdout, "100\n");
        assert_eq!(store.run("get counts 00000007 -k hex").stdout, "100\n");
        assert_eq!(store.run("get lines anna ab 2 false").stdout, "2\n");
        assert_eq!(store.run("scan lines ann").lines()[1..], ["ann 0x0001 -1 true msgpack 1"]);
        assert_eq!(store.run("get untyped 0x0007").stdout, "3\n");
        assert_eq!(store.run("get untyped 7 -k u16").stdout, "3\n");
        store.run("get untyped 7").assert_failure(3, "--key-type");
        store.run("get counts 7 -k i32").assert_failure(2, "i32 where the table's key type u32");
        store.run("get lines ann").assert_failure(2, "(str, [u8; 2], (i32, bool)) has 4");
        store.run("get lines ann abc 2 false").assert_failure(2, "3 bytes, expected 2");
    });
}

#[test]
fn values_are_exact_or_marked() {
    const LARGE_INTEGER: &str = "123456789012345678901234";
    let store = TestStore::open_running(|tx| {
        tx.put(Table::<str, str, Raw>::new("values"), "json", LARGE_INTEGER)?;
        tx.put(Table::<str, _>::new("values"), "floats", &(f64::NEG_INFINITY, f32::NAN, 0.1_f32))?;
        tx.put(Table::<str, u128>::new("values"), "unsigned", &300)?;
        tx.put(Table::<str, i128>::new("values"), "signed", &-1)
    });
    let floats = r#"[{"$float":"-inf"},{"$float":"NaN"},0.1]"#;
    let unsigned = r#"{"$bytes":"0000000000000000000000000000012c","u128":300}"#;
    let signed = format!(r#"{{"$bytes":"{}","u128":{},"i128":-1}}"#, "f".repeat(32), u128::MAX);
    for (key, expected) in [
        ("json -e json", LARGE_INTEGER),
        ("floats", floats),
        ("unsigned", unsigned),
        ("signed", &signed),
    ] {
        store.run(&format!("get values {key}")).assert_printed(expected);
        let json = store.run(&format!("get values {key} --json")).stdout;
        assert!(json.contains(&format!(r#""value":{expected}"#)), "{json}");
    }
    store.run(&format!("send bank --id a -p [{LARGE_INTEGER}]")).assert_failure(2, LARGE_INTEGER);
}

const SECRET: &str = "whsec_c2VjcmV0";

fn seed_secrets(tx: &mut Transaction) -> onceward::Result<()> {
    let url = format!("https://user:{SECRET}@acme.example:8443/{SECRET}?token={SECRET}");
    let endpoint = json!({ "url": url, "secret": SECRET, "outgoing": [[SECRET, "2030"]] });
    tx.put(Table::<str, Value>::new("onceward-http/endpoints"), "acme", &endpoint)?;
    tx.put(Table::<str, str, Raw>::new("onceward-http/keys"), "key", SECRET)?;
    deliver_order(tx, make_envelope("a").with_header("Authorization", SECRET.repeat(100)))
}

#[track_caller]
fn assert_redacted_by_default(store: &TestStore, arguments: &str) {
    let reveals_secret = |arguments: String| {
        let stdout = store.run(&arguments).assert_success().stdout;
        stdout.contains(SECRET) || stdout.contains(&hex::encode(SECRET))
    };
    assert!(!reveals_secret(arguments.to_owned()), "{arguments}");
    assert!(!reveals_secret(format!("{arguments} --json")), "{arguments}");
    assert!(reveals_secret(format!("{arguments} --json --show-secrets")), "{arguments}");
}

#[test]
fn secrets_are_redacted_unless_requested() {
    test_running_and_closed(seed_secrets, |store| {
        for arguments in [
            "scan onceward-http/endpoints",
            "scan onceward-http/endpoints -e hex",
            "get onceward-http/endpoints acme",
            "scan onceward-http/keys",
            "get onceward-http/keys key -e text",
            "show a",
        ] {
            assert_redacted_by_default(store, arguments);
        }
        let row = &store.run_json("scan onceward-http/endpoints")[0];
        assert_eq!(row["value"]["url"], "https://acme.example:8443/[redacted]");
        assert_eq!(row["redacted"], true);
    });
    let store = TestStore::create_closed(seed_secrets);
    assert_redacted_by_default(&store, "journal");
    assert_redacted_by_default(&store, "journal --internal");
}

#[test]
fn the_socket_redacts_secrets_for_a_client_that_does_not_ask() {
    let store = TestStore::open_running(seed_secrets);
    let mut client = UnixStream::connect(store.dir.join("control.sock")).unwrap();
    writeln!(client, r#"{{"scan":{{"table":"onceward-http/endpoints","prefix":""}}}}"#).unwrap();
    let reply = BufReader::new(client).lines().next().unwrap().unwrap();
    assert!(reply.contains(&hex::encode("[redacted]")) && !reply.contains(&hex::encode(SECRET)));
}

#[test]
fn put_requires_an_encoding_for_an_ambiguous_sample_and_detects_json_before_text() {
    const COUNTS: Table<str, str, Raw> = Table::new("counts");
    let store = TestStore::open_running(|tx| tx.put(COUNTS, "a", "7"));
    for key in ["a", "new"] {
        store.run(&format!("put counts {key} --value 50 --yes")).assert_failure(2, "is ambiguous");
    }
    store.run("put counts a --value 50 --encoding json --yes").assert_success();
    store.run("get counts a -e hex").assert_printed("0x3530");
    store.run("put counts a --value pen --yes").assert_failure(2, "for the encoding json");
}
