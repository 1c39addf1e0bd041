//! The stored bytes of contents, entries, schedule keys, key queues, counts and dead letters.

use std::sync::Arc;

use super::metadata::{ContentLocation, EntryLayout, FailureInfo};
use super::*;
use crate::golden_tests::{Rows, assert_rows, bytes, encoded, id, time, with_rows};
use crate::keyspaces::{
    CONTENTS, COUNTS, DEAD_LETTERS, FLOW_INDEXES, FLOWS, INBOX, KEY_QUEUE_HEADS, KEY_QUEUE_MEMBERS,
    KEY_QUEUE_TAILS, OUTBOX, SCHEDULE,
};
use crate::message::{DeadReason, Envelope, Outcome, Priority};
use crate::util::encoding::Decoder;

/// Returns a queue whose first message gets the serial `0x100000`.
fn make_queue(kind: QueueKind) -> Arc<Queue> {
    Queue::new(&SharedQueueState::new(1 << 20, 1 << 20), kind, "q".into(), Counts::default())
}

fn make_envelope(name: &str) -> Envelope {
    Envelope::new(id(name), "hi")
}

/// Returns metadata that is ready since `time(2)`, and was sent at `time(1)`.
fn make_metadata(envelope: &Envelope) -> EntryMetadata {
    EntryMetadata::new(envelope, time(1), time(2), None)
}

fn prepare_commit(queue_txn: &mut QueueTxn) {
    assert!(queue_txn.changes.as_mut().unwrap().prepare(&mut queue_txn.store).is_ok());
}

#[test]
fn content_bytes_are_stable() {
    let full = make_envelope("m").with_subject("s").with_header("name", "value");
    let full = full.with_deliver_at(time(3)).with_expires_at(time(4));
    let contents = [
        ("00 00 'hi'", make_envelope("m")),
        ("01 01 's' 00 'hi'", make_envelope("m").with_subject("s")),
        ("02 T3 00 'hi'", make_envelope("m").with_deliver_at(time(3))),
        (
            "18 03 01 'k' 00 'hi'",
            make_envelope("m").with_priority(Priority::High).with_fairness_key("k"),
        ),
        ("07 01 's' T3 T4 01 04 'name' 05 'value' 'hi'", full),
    ];
    for (stored, envelope) in contents {
        assert_eq!(encoded(|out| content::encode(&envelope, out)), bytes(stored));
        assert_eq!(content::decode(id("m"), None, bytes(stored).into()).unwrap(), envelope);
    }
}

/// Asserts the bytes of `metadata` in an inbox, and that its bytes in format 1 decode equally.
#[track_caller]
fn assert_metadata_bytes(flags_and_status: &str, optional_fields: &str, metadata: EntryMetadata) {
    let metadata = EntryMetadata { serial: 5, ..metadata };
    let (flags, status) = flags_and_status.split_once(" 0").unwrap();
    let subqueue = if metadata.ordering_key.is_some() { "4" } else { status };
    let stored = bytes(&format!("8{subqueue} T2 0000000000000005 {flags} T1 {optional_fields}"));
    let format_1 = bytes(&format!("{flags_and_status} T2 0000000000000005 T1 {optional_fields}"));
    let (kind, content) = (QueueKind::Inbox, ContentLocation::Inline);
    assert_eq!(encoded(|out| metadata.encode(kind, content, out)), stored);
    for (stored, position) in [(stored, Some(metadata.log_position(kind))), (format_1, None)] {
        let expected = (metadata.clone(), EntryLayout { position, content });
        assert_eq!(EntryMetadata::decode(&mut Decoder(&stored)), Some(expected));
    }
}

#[test]
fn metadata_bytes_are_stable_for_each_status_and_field() {
    let minimal = || make_metadata(&make_envelope("m"));
    assert_metadata_bytes("00 00", "", minimal());
    assert_metadata_bytes("00 01", "", EntryMetadata { status: EntryStatus::Retry, ..minimal() });
    assert_metadata_bytes(
        "00 02",
        "",
        EntryMetadata { status: EntryStatus::Scheduled, ..minimal() },
    );
    assert_metadata_bytes(
        "00 03",
        "",
        EntryMetadata { status: EntryStatus::Deferred, ..minimal() },
    );
    assert_metadata_bytes("02 00", "T3", EntryMetadata { expiry: Some(time(3)), ..minimal() });
    assert_metadata_bytes("20 00", "", EntryMetadata { origin: Origin::Source, ..minimal() });
    let full = EntryMetadata {
        ordering_key: Some("k".into()),
        expiry: Some(time(3)),
        timeout_start: Some(time(4)),
        failure_info: Some(Box::default()),
        ..minimal()
    };
    assert_metadata_bytes("0f 00", "01 'k' T3 T4 00 00 00", full);
}

#[test]
fn failure_info_bytes_are_stable() {
    let first_and_last_failure = Some((time(3), "oops".to_owned()));
    let failed = FailureInfo {
        failure_count: 300,
        crash_count: 2,
        first_and_last_failure,
        ..FailureInfo::default()
    };
    let replayed = FailureInfo { earlier_reason: Some(DeadReason::Poison), ..failed.clone() };
    let ended = FailureInfo { outcome: Some(Outcome::Withdrawn), ..replayed.clone() };
    let marked = FailureInfo { crash_mark: Some(5), queued_at: Some(time(4)), ..ended.clone() };
    let held = FailureInfo { end_serial: Some(6), ..marked.clone() };
    let cases = [
        ("3f ac02 02 T3 04 'oops' 04 03 05 T4 06", held),
        ("1f ac02 02 T3 04 'oops' 04 03 05 T4", marked),
        ("01 ac02 02 T3 04 'oops'", failed),
        ("03 ac02 02 T3 04 'oops' 04", replayed),
        ("07 ac02 02 T3 04 'oops' 04 03", ended),
    ];
    for (stored, failure_info) in cases {
        let failure_info = Some(Box::new(failure_info));
        assert_metadata_bytes(
            "08 00",
            stored,
            EntryMetadata { failure_info, ..make_metadata(&make_envelope("m")) },
        );
    }
}

#[test]
fn a_retried_entry_from_format_1_keeps_its_queue_position() {
    let metadata = make_metadata(&make_envelope("m")).moved_to(EntryStatus::Retry, time(9));
    assert_eq!(metadata.queue_position().time, time(1));
}

#[test]
fn key_queue_rows_are_stable() {
    const STORED: Rows<'_> = &[
        ("03 00 01 'q'", "02 00 00 00 00"),
        ("04 01 'q' 'a'", "84 T2 0000000000100000 01 T1 01 'k' 00 00 'hi'"),
        ("04 01 'q' 'b'", "84 T2 0000000000100001 01 T1 01 'k' 00 00 'hi'"),
        ("07 00 01 'q' 00 T2 0000000000100000", "'a'"),
        ("09 00 01 'q' 01 'k'", "T2 0000000000100001 01"),
        ("0a 00 01 'q' 01 'k' T2 0000000000100001", "'b'"),
        ("0d 00 01 'q' 01 'k'", "T2 0000000000100000"),
    ];
    let envelopes = ["a", "b"].map(|name| make_envelope(name).with_ordering_key("k"));
    with_rows(&[], |queue_txn| {
        let queue = make_queue(QueueKind::Inbox);
        for envelope in &envelopes {
            queue_txn.push(&queue, envelope, make_metadata(envelope)).unwrap();
        }
        prepare_commit(queue_txn);
        assert_rows(
            &queue_txn.store,
            &[COUNTS, INBOX, SCHEDULE, KEY_QUEUE_TAILS, KEY_QUEUE_MEMBERS, KEY_QUEUE_HEADS],
            STORED,
        );
    });
    with_rows(STORED, |QueueTxn { store: txn, .. }| {
        assert_eq!(
            verify_queues(txn).unwrap(),
            Counts { pending: 2, dead: 0, ..Counts::default() }
        );
        let found =
            list_pending(txn, QueueKind::Inbox, "q", None).map(|pending| pending.unwrap().message);
        assert_eq!(Vec::from_iter(found), envelopes.map(|envelope| envelope.sent_at(time(1))));
    });
}

#[test]
fn flow_rows_are_stable() {
    const FLOW: &str = "8000000000000000";
    const TURN: &str = "0000000000000000 0000000000100003";
    let stored: Rows<'_> = &[
        ("03 00 01 'q'", "03 00 00 01 00"),
        ("04 01 'q' 'a'", &format!("84 T2 0000000000100000 81 T1 {FLOW} 01 'k' 08 03 00 'hi'")),
        ("04 01 'q' 'b'", &format!("84 T2 0000000000100001 81 T1 {FLOW} 01 'k' 08 03 00 'hi'")),
        ("04 01 'q' 'c'", &format!("8a T3 0000000000100002 81 T1 {FLOW} 01 'k' 08 03 00 'hi'")),
        ("07 00 01 'q' 08 T2 0000000000100000", "'a'"),
        ("09 00 01 'q' 01 'k'", &format!("T2 0000000000100001 01 {FLOW}")),
        (&format!("0a 00 01 'q' 01 'k' T2 0000000000100001 {FLOW}"), "'b'"),
        ("0d 00 01 'q' 01 'k'", &format!("T2 0000000000100000 {FLOW}")),
        (&format!("12 00 01 'q' {FLOW}"), &format!("{TURN} T9")),
        (&format!("13 00 01 'q' 00 03 00 {TURN}"), &format!("{FLOW} T9")),
        (&format!("13 00 01 'q' 01 {FLOW} 00 T2 0000000000100000"), "00 'a'"),
        (&format!("13 00 01 'q' 01 {FLOW} 01 T3 0000000000100002"), "02 'c'"),
        ("13 00 01 'q' 02 01 'k' T3 0000000000100002", "'c'"),
    ];
    with_rows(&[], |queue_txn| {
        let queue = make_queue(QueueKind::Inbox);
        for (name, hold_until) in [("a", None), ("b", None), ("c", Some(time(3)))] {
            let envelope = make_envelope(name).with_ordering_key("k").with_priority(Priority::High);
            let metadata = EntryMetadata::new(&envelope, time(1), time(2), hold_until);
            queue_txn.push(&queue, &envelope, metadata).unwrap();
        }
        prepare_commit(queue_txn);
        let keyspaces = [
            COUNTS,
            INBOX,
            SCHEDULE,
            KEY_QUEUE_TAILS,
            KEY_QUEUE_MEMBERS,
            KEY_QUEUE_HEADS,
            FLOWS,
            FLOW_INDEXES,
        ];
        assert_rows(&queue_txn.store, &keyspaces, stored);
    });
    with_rows(stored, |QueueTxn { store: txn, .. }| {
        assert_eq!(
            verify_queues(txn).unwrap(),
            Counts { pending: 3, scheduled: 1, ..Counts::default() }
        );
    });
    for missing_index in stored.len() - 5..stored.len() {
        let mut rows = stored.to_vec();
        rows.remove(missing_index);
        with_rows(&rows, |QueueTxn { store: txn, .. }| assert!(verify_queues(txn).is_err()));
    }
}

#[test]
fn the_hash_of_a_fairness_key_is_stable() {
    let flow = flow::FlowId::of(QueueKind::Inbox, &make_envelope("m").with_fairness_key(""));
    // XXH3-64 of the empty string is 2d06800538d394c2.
    assert_eq!(flow.unwrap().to_bytes().to_vec(), bytes("65a0d000a71a7298"));
}

#[test]
fn out_of_line_content_and_timed_schedule_rows_are_stable() {
    let payload = "x".repeat(600);
    let envelope = Envelope::new(id("m"), payload.clone());
    let body = format!("00 00 '{payload}'");
    for (status, code) in [(EntryStatus::Retry, "81"), (EntryStatus::Scheduled, "82")] {
        let scheduled = u64::from(status == EntryStatus::Scheduled);
        let stored: Rows<'_> = &[
            ("03 01 01 'q'", &format!("01 00 00 {scheduled:02} 00")),
            ("05 01 'q' 'm'", &format!("{code} T2 0000000000100000 16 T1 T3 T4")),
            ("07 01 01 'q' 03 T3 0000000000100000", "'m'"),
            ("07 01 01 'q' 04 T4 0000000000100000", "'m'"),
            ("08 01 01 'q' 0000000000100000", &body),
        ];
        with_rows(&[], |queue_txn| {
            let (expiry, timeout_start) = (Some(time(3)), Some(time(4)));
            let metadata =
                EntryMetadata { status, expiry, timeout_start, ..make_metadata(&envelope) };
            queue_txn.push(&make_queue(QueueKind::Outbox), &envelope, metadata).unwrap();
            prepare_commit(queue_txn);
            assert_rows(&queue_txn.store, &[COUNTS, OUTBOX, SCHEDULE, CONTENTS], stored);
        });
        with_rows(stored, |QueueTxn { store: txn, .. }| {
            assert_eq!(
                verify_queues(txn).unwrap(),
                Counts { pending: 1, scheduled, ..Counts::default() }
            );
            let due = list_pending(txn, QueueKind::Outbox, "q", None).next().unwrap().unwrap();
            assert_eq!(due.message.envelope, envelope);
        });
    }
}

#[test]
fn shared_content_rows_are_stable() {
    const ID: &str = "0000000000000001 0000000000000000";
    let payload = "x".repeat(200);
    let stored: Rows<'_> = &[
        ("03 00 01 'q'", "02 00 00 00 00"),
        ("04 01 'q' 'a'", &format!("80 T2 0000000000100000 40 T1 {ID}")),
        ("04 01 'q' 'b'", &format!("80 T2 0000000000100001 40 T1 {ID}")),
        (&format!("08 03 {ID}"), &format!("00 00 '{payload}'")),
        (&format!("08 04 {ID}"), "02"),
    ];
    let envelope = Envelope::new(id("m"), payload);
    with_rows(&[], |queue_txn| {
        let queue = make_queue(QueueKind::Inbox);
        let outer = queue_txn.begin_sharing(&queue.shared, &envelope);
        for name in ["a", "b"] {
            let copy = Envelope { id: id(name), ..envelope.clone() };
            queue_txn.push(&queue, &copy, make_metadata(&copy)).unwrap();
        }
        queue_txn.end_sharing(outer);
        prepare_commit(queue_txn);
        assert_rows(&queue_txn.store, &[COUNTS, INBOX, SCHEDULE, CONTENTS], stored);
    });
    with_rows(stored, |QueueTxn { store: txn, .. }| {
        assert_eq!(
            verify_queues(txn).unwrap(),
            Counts { pending: 2, dead: 0, ..Counts::default() }
        );
        let pending = Pending::load(txn, QueueKind::Inbox, "q", &id("b")).unwrap().unwrap();
        assert_eq!(pending.message.payload, envelope.payload);
    });
}

#[test]
fn rewriting_an_entry_from_format_1_moves_its_work_key_to_the_queue_log() {
    const FORMAT_1: Rows<'_> = &[
        ("04 01 'q' 'm'", "00 00 T2 0000000000000005 T1 00 00 'hi'"),
        ("07 00 01 'q' 00 T2 0000000000000005", "'m'"),
    ];
    with_rows(FORMAT_1, |queue_txn| {
        let queue = make_queue(QueueKind::Inbox);
        let entry = queue_txn.load(&queue, &id("m")).unwrap().unwrap();
        queue_txn.update(&queue, &entry, &entry.metadata).unwrap();
        let expected = [("04 01 'q' 'm'", "80 T2 0000000000000005 00 T1 00 00 'hi'")];
        assert_rows(&queue_txn.store, &[INBOX, SCHEDULE], &expected);
    });
}

#[test]
fn dead_letter_rows_are_stable() {
    const STORED: Rows<'_> = &[
        ("03 02 01 'q'", "00 01 00 00 00"),
        (
            "0b 02 01 'q' T9 0000000000100000",
            "01 'm' 08  80 T2 0000000000000000 08 T1 01 01 00 T3 04 'oops'  00 00 'hi'",
        ),
    ];
    let envelope = make_envelope("m");
    with_rows(&[], |queue_txn| {
        let metadata = make_metadata(&envelope).with_failure(time(3), "oops");
        queue_txn
            .insert_dead_letter(
                &make_queue(QueueKind::Topic),
                &envelope,
                &metadata,
                &DeadReason::Overflow,
            )
            .unwrap();
        prepare_commit(queue_txn);
        assert_rows(&queue_txn.store, &[COUNTS, DEAD_LETTERS], STORED);
    });
    with_rows(STORED, |QueueTxn { store: txn, .. }| {
        assert_eq!(
            verify_queues(txn).unwrap(),
            Counts { pending: 0, dead: 1, ..Counts::default() }
        );
        let expected = DeadLetter {
            key: "topic:9-100000:q".parse().unwrap(),
            message: envelope.sent_at(time(1)),
            reason: DeadReason::Overflow,
            attempts: 1,
            first_failed_at: Some(time(3)),
            last_error: Some("oops".into()),
        };
        assert_eq!(list_dead_letters(txn, Filter::all()).next().unwrap().unwrap(), expected);
    });
}

#[test]
fn the_status_counts_of_a_row_from_format_1_are_found_by_a_scan() {
    const FORMAT_1: Rows<'_> = &[
        ("03 00 01 'q'", "02 00"),
        ("04 01 'q' 'a'", "00 02 T2 0000000000000005 T1 00 00 'hi'"),
        ("04 01 'q' 'b'", "00 03 T2 0000000000000006 T1 00 00 'hi'"),
    ];
    with_rows(FORMAT_1, |QueueTxn { store: txn, .. }| {
        let counts = Vec::from_iter(read_stored_counts(txn).unwrap().into_values());
        assert_eq!(counts, [Counts { pending: 2, dead: 0, scheduled: 1, deferred: 1 }]);
    });
}
