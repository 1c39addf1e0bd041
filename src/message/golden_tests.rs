//! The stored bytes of outcomes and dead-letter reasons.

use super::{DeadReason, Outcome, Reject};
use crate::golden_tests::{bytes, encoded};
use crate::util::encoding::Decoder;

fn make_reject() -> Reject {
    Reject::new("no").with_code(402)
}

#[test]
fn outcome_bytes_are_stable() {
    let outcomes = [
        ("00 02 'ok'", Outcome::Delivered { reply: "ok".into() }),
        (
            "01 9203 02 'no' 03 'why'",
            Outcome::Rejected { reject: make_reject(), reply: "why".into() },
        ),
        ("02 01", Outcome::DeadLettered(DeadReason::RetriesExhausted)),
        ("03", Outcome::Withdrawn),
    ];
    for (stored, outcome) in outcomes {
        assert_eq!(encoded(|out| outcome.encode(out)), bytes(stored));
        assert_eq!(Outcome::decode(&mut Decoder(&bytes(stored))), Some(outcome));
    }
}

#[test]
fn dead_reason_bytes_are_stable() {
    let reasons = [
        ("00 9203 02 'no'", DeadReason::Rejected(make_reject())),
        ("01", DeadReason::RetriesExhausted),
        ("02", DeadReason::PastExpiry),
        ("03", DeadReason::TooOld),
        ("04", DeadReason::Poison),
        ("05", DeadReason::DestinationRemoved),
        ("06", DeadReason::NoSource),
        ("07", DeadReason::NoSubscriber),
        ("08", DeadReason::Overflow),
        ("80 02 'no'", DeadReason::UnreadableReply("no".into())),
    ];
    for (stored, reason) in reasons {
        assert_eq!(encoded(|out| reason.encode(out)), bytes(stored));
        assert_eq!(DeadReason::decode(&mut Decoder(&bytes(stored))), Some(reason));
    }
}
