//! The expected output of the examples that read no input.

use serde_json::{Value, json};

use crate::program::{CommandOutput, make_example_command};

#[test]
fn the_saga_compensates_for_every_order_that_it_does_not_confirm() {
    assert_eq!(
        CommandOutput::capture(&mut make_example_command("saga"), "").expect_success(),
        [
            "all-is-well: Confirmed; 8 pens are left, and ann has 70",
            "too-many-pens: OutOfStock; 8 pens are left, and ann has 70",
            "too-dear: Declined; 8 pens are left, and ann has 70",
            "charged-late: TimedOut; 8 pens are left, and ann has 70",
            "never-answered: TimedOut; 8 pens are left, and ann has 70",
            "to reconcile: never-answered/payment.charge: ask payments whether it arrived",
        ]
    );
}

#[test]
fn each_kind_of_subscriber_receives_each_sale_once() {
    assert_eq!(
        CommandOutput::capture(&mut make_example_command("pubsub"), "").expect_success(),
        [
            "publishes waiting for a subscriber: 1",
            "sale-1: Succeeded",
            "sale-2 reaches 3 listeners",
            "sale-3 reaches 3 listeners",
            "sale-4 reaches 3 listeners",
            "the dashboard shows sale-2",
            "the dashboard shows sale-3",
            "the dashboard shows sale-4",
            "ann owes 42",
            "bo owes 5",
            "cy owes 8",
            "east packed 2 for ann",
            "east packed 1 for cy",
            "west packed 1 for bo",
        ]
    );
}

#[test]
fn async_workers_complete_retry_and_reject() {
    assert_eq!(
        CommandOutput::capture(&mut make_example_command("async_worker"), "").expect_success(),
        [
            "home accepted",
            "news accepted",
            "gone accepted",
            "about accepted",
            "home duplicate",
            "about: ABOUT (attempt 1)",
            "home: HOME (attempt 1)",
            "news: NEWS (attempt 2)",
            "gone: rejected: no such page",
        ]
    );
}

#[test]
fn subscriptions_renew_through_downtime_and_a_customer_is_erased() {
    assert_eq!(
        CommandOutput::capture(&mut make_example_command("subscriptions"), "").expect_success(),
        [
            r#"c4/music: unique index "by_email" of table "emails" already has key "cy@example.com", in row "c3""#,
            r#"c5/music: invalid schedule: time zone "Europe/Atlantis": expected an IANA name such as "Europe/Oslo""#,
            "c1/music renews at 2030-01-01T08:00:00Z",
            "c1/video renews at 2030-01-01T08:00:00Z",
            "c2/music renews at 2030-01-01T14:00:00Z",
            "c3/music renews at 2030-02-01T00:00:00Z",
            "  mail to bo@example.com: decline 1 of 3",
            "  mail to bo@example.com: decline 2 of 3",
            "2030-01-06T00:00:00Z: 1800 cents in 1 batches",
            r#"  Active: ["c1/music", "c1/video", "c3/music"]"#,
            r#"  PastDue: ["c2/music"]"#,
            "  mail to bo@example.com: decline 3 of 3",
            "2030-01-11T00:00:00Z: 1800 cents in 1 batches",
            r#"  Active: ["c3/music"]"#,
            r#"  Cancelling: ["c1/music", "c1/video"]"#,
            r#"  Ended: ["c2/music"]"#,
            "2030-04-11T00:00:00Z: 7200 cents in 3 batches",
            r#"  Active: ["c1/music", "c3/music"]"#,
            r#"  Ended: ["c1/video", "c2/music"]"#,
            "c1's address is on disk: true",
            "c1's address is on disk: false",
            "2030-04-11T00:00:00Z: 7200 cents in 3 batches",
            r#"  Active: ["c3/music"]"#,
            r#"  Ended: ["c2/music"]"#,
        ]
    );
}

#[test]
fn the_ledgers_demonstration_applies_each_transfer_once_and_leaves_no_file() {
    let temp = tempfile::tempdir().unwrap();
    let output =
        CommandOutput::capture(make_example_command("ledger").env("TMPDIR", temp.path()), "");
    let [first, second, audit, rate] = output.expect_success()[..] else { panic!("{output:?}") };
    assert_eq!(
        [first, second],
        ["20000 accepted, 0 duplicates", "10000 accepted, 10000 duplicates"]
    );

    let audit: Value = serde_json::from_str(audit).unwrap();
    let counts = ["applied", "receipts", "pending", "dead"].map(|name| &audit[name]);
    assert_eq!(json!(counts), json!([30_000, 30_000, 0, 0]));
    assert!(rate.contains("transfers a second"));
    assert_eq!(temp.path().read_dir().unwrap().count(), 0);
}
