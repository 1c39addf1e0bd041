//! Which input lines are valid, and their effect on the audit.

use serde_json::json;

use super::{Ledger, make_transfer, make_transfer_with, make_transfers};

#[test]
fn each_line_is_answered_without_waiting_for_the_next() {
    let ledger = Ledger::new();
    let mut process = ledger.start();
    assert_eq!(process.exchange_line(&make_transfer("t-1")), "t-1 accepted");
    assert_eq!(process.exchange_line(&make_transfer("t-1")), "t-1 duplicate");
    assert_eq!(process.exchange_line(&(make_transfer("t-2") + "\n{\"id\":")), "t-2 accepted");
    assert_eq!(
        process.exchange_line("\"t-3\",\"from\":\"ann\",\"to\":\"bo\",\"amount\":5}\n"),
        "t-3 accepted"
    );
    assert_eq!(process.wait_for_exit(), Some(0));
    ledger.assert_settled(3);
}

#[test]
fn answers_keep_the_order_of_more_lines_than_are_in_flight() {
    let ledger = Ledger::new();
    ledger.run(make_transfers(100)).expect_success();
    let answer = |n| format!("t-{n} {}", if n < 100 { "duplicate" } else { "accepted" });
    assert_eq!(
        ledger.run(make_transfers(1500)).expect_success(),
        (0..1500).map(answer).collect::<Vec<_>>()
    );
    ledger.assert_settled(1500);
}

#[test]
fn an_id_is_one_literal_segment_and_is_printed_as_given() {
    let (ledger, longest_id) = (Ledger::new(), "x".repeat(1024));
    let ids = ["a/b", r"a\/b", "/", " spaced out ", "naïve ☃", &longest_id];
    assert_eq!(
        ledger.run(ids.map(make_transfer).concat()).expect_success(),
        ids.map(|id| format!("{id} accepted"))
    );
    ledger.assert_settled(6);
}

#[test]
fn blank_lines_crlf_a_byte_order_mark_and_unknown_fields_are_accepted() {
    let ledger = Ledger::new();
    let extra = make_transfer_with("t-2", json!({ "memo": null, "note": { "deep": [1] } }));
    let input = format!(
        "\u{feff}{}\n \t\n{extra}{}",
        make_transfer("t-1"),
        make_transfer("t-3").trim_end()
    );
    let output = ledger.run(input.replace('\n', "\r\n"));
    assert_eq!(output.expect_success(), ["t-1 accepted", "t-2 accepted", "t-3 accepted"]);
    ledger.assert_settled(3);
}

#[test]
fn an_invalid_line_is_reported_with_its_number_and_later_lines_are_applied() {
    let invalid_lines = [
        ("nonsense\n".into(), "not a JSON object"),
        ("[\"x\",\"ann\",\"bo\",5,null,null,null]\n".into(), "not a JSON object"),
        ("{\"id\":\"x\"\n".into(), "at column 9"),
        ("{\"id\":\"x\"}\n".into(), "missing field `from`"),
        (make_transfer(""), "empty"),
        (make_transfer(&"x".repeat(1025)), "the limit is 1024"),
        (make_transfer("x\ny accepted"), "control character"),
        (make_transfer("\u{9b}2J"), "control character"),
        (make_transfer_with("x", json!({ "amount": 1.5 })), "expected i64"),
        (make_transfer_with("x", json!({ "amount": u64::MAX })), "expected i64"),
        (make_transfer_with("x", json!({ "amount": "\u{1b}[2J" })), "expected i64"),
        (make_transfer_with("x", json!({ "to": "o".repeat(5000) })), "account's name"),
        (make_transfer_with("x", json!({ "sent_at": "\u{1b}[2J\nline 1" })), "RFC 3339"),
        (make_transfer_with("x", json!({ "deliver_at": "2030-01-01" })), "RFC 3339"),
        (make_transfer_with("x", json!({ "sent_at": "9999-01-01T00:00:00Z" })), "ahead"),
    ];
    let invalid_lines = invalid_lines.into_iter().map(|(line, cause)| (line.into_bytes(), cause));
    let (lines, causes): (Vec<_>, Vec<_>) =
        invalid_lines.chain([(b"{\xff}\n".into(), "UTF-8")]).unzip();

    let ledger = Ledger::new();
    let [first, last] = [make_transfer("t-1") + "\n", make_transfer("x")].map(String::into_bytes);
    let output = ledger.run([first, lines.concat(), last].concat());
    assert_eq!((output.status, &*output.stdout), (Some(2), "t-1 accepted\nx accepted\n"));
    assert_eq!(output.stderr.lines().count(), causes.len(), "{}", output.stderr);
    for ((message, cause), number) in output.stderr.lines().zip(causes).zip(3..) {
        assert!(message.starts_with(&format!("line {number}: ")), "{message}");
        assert!(message.contains(cause) && !message.contains(char::is_control), "{message:?}");
    }
    ledger.assert_settled(2);
}

#[test]
fn an_amount_below_one_or_one_that_overflows_is_dead_lettered_and_changes_no_account() {
    let ledger = Ledger::new();
    let lines = [
        make_transfer_with("zero", json!({ "amount": 0 })),
        make_transfer_with("least", json!({ "amount": i64::MIN })),
        make_transfer_with("most", json!({ "amount": i64::MAX })),
        make_transfer_with("over", json!({ "from": "cy", "amount": 1 })),
        make_transfer_with("under", json!({ "to": "cy", "amount": 2 })),
        make_transfer_with("back", json!({ "from": "bo", "to": "ann", "amount": i64::MAX })),
    ];
    let output = ledger.run(lines.concat());
    assert_eq!(
        output.expect_success().iter().filter(|line| line.ends_with(" accepted")).count(),
        6
    );
    let expected = json!({
        "balances": { "ann": 0, "bo": 0 },
        "applied": 2, "receipts": 2, "receipt_total": u64::MAX - 1,
        "memo_crc": 0, "pending": 0, "dead": 4,
    });
    assert_eq!(ledger.read_audit(), expected);
}

#[test]
fn the_audit_sums_the_checksums_of_the_memos() {
    let (ledger, large) = (Ledger::new(), "{\"é\":\"☃\"}\n\0".repeat(20_000));
    let memos = [("a", "123456789"), ("b", "123456789"), ("c", ""), ("d", &large), ("a", "repeat")];
    ledger
        .run(memos.map(|(id, memo)| make_transfer_with(id, json!({ "memo": memo }))).concat())
        .expect_success();
    // The standard check value of CRC-32 is that of the nine digits.
    let expected = 2 * 0xcbf4_3926 + u64::from(crc32fast::hash(large.as_bytes()));
    assert_eq!(ledger.read_audit()["memo_crc"], expected);
}
