//! Scheduled transfers, and the window.

use std::thread;
use std::time::Duration;

use onceward::{Engine, MessageId, MessageType, Timestamp};
use serde_json::{Value, json};

use super::{Ledger, make_transfer, make_transfer_with};

const SHORT_WINDOW: &[&str] = &["--window", "1"];

/// Calls `get_answer` every 100 ms until it returns `expected`, for at most two minutes.
fn wait_for_answer(mut get_answer: impl FnMut() -> String, expected: &str) {
    let mut answers = (0..1200).map(|_| {
        thread::sleep(Duration::from_millis(100));
        get_answer()
    });
    assert!(answers.any(|answer| answer == expected), "the answer never became {expected:?}");
}

#[test]
fn a_transfer_scheduled_for_later_stays_pending_and_one_that_is_due_is_applied() {
    let ledger = Ledger::new();
    let make_scheduled = |id, time| make_transfer_with(id, json!({ "deliver_at": time }));
    let input = make_scheduled("later", "9999-12-31T23:59:59Z")
        + &make_scheduled("due", "2001-02-03T04:05:06+01:00");
    assert_eq!(ledger.run(input).expect_success(), ["later accepted", "due accepted"]);
    let audit = ledger.read_audit();
    assert_eq!([&audit["applied"], &audit["receipts"], &audit["pending"]], [1, 1, 1]);
}

#[test]
fn a_transfer_that_became_due_between_runs_is_applied_by_the_next_and_not_by_an_audit() {
    let ledger = Ledger::new();
    ledger
        .run(make_transfer_with("t-1", json!({ "deliver_at": "9999-01-01T00:00:00Z" })))
        .expect_success();
    let bank = Engine::builder(ledger.dir().join("bank")).open_passive().unwrap();
    let due_at = bank.now() + Duration::from_millis(200);
    assert!(
        bank.transact(|tx| tx.reschedule("transfers", &MessageId::new("t-1")?, due_at)).unwrap()
    );
    bank.close().unwrap();
    thread::sleep(due_at.since(Timestamp::now()));

    for audit in [ledger.read_audit(), ledger.read_audit()] {
        assert_eq!([&audit["applied"], &audit["pending"]], [0, 1]);
    }
    assert!(ledger.run("").expect_success().is_empty());
    ledger.assert_settled(1);
}

#[test]
fn a_repeat_after_the_window_is_expired_if_it_keeps_its_sent_at_and_new_if_not() {
    let ledger = Ledger::with_options(SHORT_WINDOW);
    let mut process = ledger.start();
    let with_sent_at = make_transfer_with("t-1", json!({ "sent_at": Timestamp::now() }));
    assert_eq!(process.exchange_line(&with_sent_at), "t-1 accepted");
    wait_for_answer(|| process.exchange_line(&with_sent_at), "t-1 expired");
    assert_eq!(process.exchange_line(&make_transfer("t-1")), "t-1 accepted");
    assert_eq!(process.wait_for_exit(), Some(0));
    ledger.assert_settled(2);
}

#[test]
fn a_receipt_survives_an_outage_that_is_longer_than_the_window() {
    const RECEIPT: MessageType<Value> = MessageType::new("receipt");
    let ledger = Ledger::with_options(SHORT_WINDOW);
    ledger.run("").expect_success();
    // Recreate the state after a crash between applying a transfer and delivering its receipt.
    let bank = Engine::builder(ledger.dir().join("bank")).open_passive().unwrap();
    let receipt = RECEIPT.envelope(MessageId::new("1").unwrap(), &json!({ "amount": 5 })).unwrap();
    bank.transact(|tx| tx.send("receipts", &receipt)).unwrap();
    bank.close().unwrap();
    thread::sleep(Duration::from_millis(1500));

    ledger.run("").expect_success();
    let audit = ledger.read_audit();
    assert_eq!([&audit["receipts"], &audit["pending"], &audit["dead"]], [1, 0, 0]);
}
