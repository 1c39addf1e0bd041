//! The stored bytes of a deduplication record.

use super::dedup::{DedupEntry, DedupStatus, MaxClockSkew, put_dedup_record};
use crate::golden_tests::{bytes, id, time, with_rows};
use crate::message::{Answer, Reject};

#[test]
fn a_record_with_each_status() {
    const KEY: &str = "00 02 'in' 'm'";
    let reject = Reject::new("no").with_code(7);
    for (stored, status, expected) in [
        ("T1", DedupStatus::Accepted, Answer::Duplicate),
        ("T1 01", DedupStatus::Cancelled, Answer::Duplicate),
        ("T1 07 02 'no'", DedupStatus::Rejected(reject.clone()), Answer::DeadLettered(reject)),
    ] {
        with_rows(&[], |txn| {
            put_dedup_record(txn, "in", &id("m"), time(1), &status).unwrap();
            assert_eq!(txn.store.get(&bytes(KEY)).unwrap(), Some(bytes(stored)));
        });
        with_rows(&[(KEY, stored)], |txn| {
            let answer = DedupEntry::check(txn, "in", &id("m"), time(1), MaxClockSkew::Unlimited);
            assert_eq!(answer.unwrap(), Some(expected.clone()));
        });
    }
}
