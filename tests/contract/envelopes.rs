//! Ids, envelopes, limits and typed messages.

use std::assert_matches;

use onceward::{
    BoxError, ByteTable, Codec, DeadReason, Envelope, Error, Filter, HierarchicalKey, Inbox,
    MessageId, MessageType, Result, Table, Transaction, limits,
};
use serde::{Deserialize, Serialize};

use crate::fixture::*;

const BLOBS: ByteTable = Table::new("blobs");
const QUOTE: MessageType<u32> = MessageType::new("quote");

#[test]
fn a_key_has_one_canonical_form_and_ancestors_by_whole_segments() {
    let key = HierarchicalKey::from_segments(["orders", "a/b", r"c\d"]).unwrap();
    assert_eq!(key.to_string(), r"orders/a\/b/c\\d");
    assert_eq!(
        parse_id(key.as_str()).key().segments().collect::<Vec<_>>(),
        ["orders", "a/b", r"c\d"]
    );
    for text in ["", "/a", "a/", "a//b", r"a\", r"a\q"] {
        assert_matches!(text.parse::<MessageId>(), Err(Error::InvalidId(_)), "{text}");
    }
    let is_below_foo = |text| parse_id("foo").key().is_ancestor_of(parse_id(text).key());
    let candidates = ["foo", "foo/x/y", "foobar/x", r"foo\/bar/x"];
    assert_eq!(candidates.map(is_below_foo), [true, true, false, false]);
}

#[test]
fn a_reply_id_is_derived_from_the_request_id_so_a_repeat_is_deduplicated() -> Result<()> {
    let replies = SharedLog::default();
    let harness = TestHarness::new(move |builder| {
        let shop = Inbox::new(INBOX)
            .on(QUOTE, |n, context| Ok(context.reply("client", QUOTE, &(n * 2))?));
        builder.inbox(shop).inbox(Inbox::new("client").on(QUOTE, move |price, context| {
            replies.push((context.id().clone(), price));
            Ok(())
        }))
    });
    harness.accept_all([QUOTE.envelope(parse_id("q/1"), &21)?]);
    harness.run_until_idle();
    harness.transact(|tx| tx.reply_to(&parse_id("q/1"), "client", QUOTE, &99))?;
    harness.run_until_idle();
    assert_eq!(replies.take(), [(parse_id("q/1/result"), 42)]);
    Ok(())
}

#[test]
fn every_field_of_an_envelope_survives_storage() {
    for size in [0, 100, 100_000] {
        let transport = MockTransport::accepting();
        let mut harness = TestHarness::new(move |builder| {
            builder.inbox(Inbox::new(INBOX).pull()).destination(DESTINATION, transport)
        });
        let envelope = Envelope::new(parse_id(r"a\/b/é"), vec![0xff; size])
            .with_subject("")
            .with_header("empty", "")
            .with_header("binary", vec![0, 0xff, b'\n'])
            .with_deliver_at(harness.now() - HOUR)
            .with_expires_at(harness.now() + HOUR)
            .with_ordering_key("k\0");
        let expected = envelope.clone().sent_at(harness.now());
        harness.accept_all([envelope.clone()]);
        harness.commit_sends([envelope]);
        harness.crash();
        harness.run_until_idle();
        assert_eq!(harness.lease_next().message(), &expected);
        let [sent] = transport.attempted.take().try_into().unwrap();
        assert_eq!((&*sent.receiver, sent.message), (DESTINATION, expected));
    }
}

#[test]
fn each_size_limit_is_inclusive_and_its_error_names_the_field() -> Result<()> {
    type StageFn = fn(&mut Transaction, String) -> Result<()>;
    let cases: [(&str, usize, StageFn); 10] = [
        ("id", 1024, |tx, text| {
            tx.send(DESTINATION, Envelope::new(HierarchicalKey::new(text)?, ""))
        }),
        ("subject", 256, |tx, text| tx.send(DESTINATION, make_envelope("a").with_subject(text))),
        ("ordering key", 256, |tx, text| tx.send(DESTINATION, make_keyed_envelope("a", &text))),
        ("set of headers", 64 << 10, |tx, text| {
            tx.send(DESTINATION, make_envelope("a").with_header(text, ""))
        }),
        ("payload", 32 << 20, |tx, text| tx.send(DESTINATION, Envelope::new(parse_id("a"), text))),
        ("inbox name", 256, |tx, text| tx.accept(&text, &parse_id("a"), tx.now()).map(drop)),
        ("topic name", 256, |tx, text| tx.subscribe(&text, DESTINATION)),
        ("table name", 256, |tx, text| tx.put(ByteTable::new(&text), b"a", b"")),
        ("key", 4 << 10, |tx, text| tx.put(BLOBS, text.as_bytes(), b"")),
        ("value", 32 << 20, |tx, text| tx.put(BLOBS, b"a", text.as_bytes())),
    ];
    let harness =
        TestHarness::new(|builder| builder.destination(DESTINATION, MockTransport::unresponsive()));
    let commits = harness.stats().commits;
    for (field, limit, stage) in cases {
        // Abort the transaction, because the limit is checked when the write is staged.
        let at_limit =
            harness.transact(|tx| stage(tx, "x".repeat(limit)).and(Err::<(), _>(Error::Busy)));
        assert_matches!(at_limit, Err(Error::Busy), "{field}: {at_limit:?}");

        let error = harness.transact(|tx| Ok(stage(tx, "x".repeat(limit + 1)).unwrap_err()))?;
        let size = limit + 1;
        assert_eq!(
            error.to_string(),
            format!("the {field} is {size} bytes, and the limit is {limit}")
        );
    }
    assert_eq!(harness.stats().commits, commits, "a failed call staged a write");

    let long = onceward::Destination::new("x".repeat(257));
    assert_matches!(
        harness.add_destination(long),
        Err(Error::TooLarge { size: 257, limit: 256, .. })
    );
    Ok(())
}

#[test]
fn the_write_that_exceeds_the_transaction_size_limit_fails() {
    let (harness, value, mut written) =
        (TestHarness::without_queues(), vec![0; limits::TRANSACTION / 4], 0);
    let result = harness.transact(|tx| {
        (0..5).try_for_each(|key| tx.put(BLOBS, &[key], &value).inspect(|()| written += 1))
    });
    assert_matches!(result, Err(Error::TooLarge { field: "transaction", limit: 0x400_0000, .. }));
    assert_eq!(written, 3);
}

#[test]
fn a_struct_that_gains_an_optional_field_still_reads_stored_messages() -> Result<()> {
    #[derive(Serialize, Deserialize)]
    struct Before {
        count: u32,
    }
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct After {
        note: Option<String>,
        count: u32,
    }
    let harness = TestHarness::with_pull_inbox();
    harness.accept_all([
        MessageType::<Before>::new("order").envelope(parse_id("a"), &Before { count: 3 })?
    ]);
    let read = MessageType::<After>::new("order").decode(&harness.lease_next())?;
    assert_eq!(read, After { note: None, count: 3 });
    Ok(())
}

#[test]
fn a_batch_with_one_value_that_cannot_be_encoded_stages_none() -> Result<()> {
    struct Digit;
    impl Codec<u32> for Digit {
        type Decoded = u32;

        fn encode(value: &u32, out: &mut Vec<u8>) -> Result<(), BoxError> {
            out.push(char::from_digit(*value, 10).ok_or("not a digit")?.try_into()?);
            Ok(())
        }

        fn decode(bytes: &[u8]) -> Result<u32, BoxError> {
            Ok(str::from_utf8(bytes)?.parse()?)
        }
    }
    const DIGIT: MessageType<u32, Digit> = MessageType::new("digit");

    let transport = MockTransport::accepting();
    let harness = TestHarness::new(move |builder| builder.destination(DESTINATION, transport));
    harness.transact(|tx| {
        let result = tx.send_all(DESTINATION, DIGIT, [(parse_id("a"), 1), (parse_id("b"), 10)]);
        assert_matches!(result, Err(Error::Encode { name, .. }) if name == "digit");
        assert!(tx.reply_to(&parse_id("a"), DESTINATION, DIGIT, &10).is_err());
        tx.send_all(DESTINATION, DIGIT, [(parse_id("c"), 3), (parse_id("d"), 4)])
    })?;
    harness.run_until_idle();
    let sent: Result<Vec<_>> =
        transport.attempted.take().iter().map(|message| DIGIT.decode(message)).collect();
    assert_eq!(sent?, [3, 4]);
    Ok(())
}

#[test]
fn a_payload_that_cannot_be_decoded_is_dead_lettered_immediately() {
    let harness = TestHarness::with_inbox(|| {
        Inbox::new(INBOX).on(QUOTE, |_, context| Ok(increment_counter(context, "ran")?))
    });
    harness.accept_all([Envelope::new(parse_id("a"), vec![0xc1]).with_subject("quote")]);
    harness.run_until_idle();
    let [dead_letter] = harness.list_dead_letters(Filter::all()).try_into().unwrap();
    assert_matches!(dead_letter.reason, DeadReason::Rejected(reject) if reject.reason().contains("decode"));
    assert_eq!((harness.get_counter("ran"), harness.stats().pending()), (0, 0));
}

#[test]
fn the_incident_for_an_undecodable_payload_displays_no_payload_bytes() -> Result<()> {
    let lines = SharedLog::default();
    let harness = TestHarness::new(move |builder| {
        let inbox = Inbox::new(INBOX).on(MessageType::<Vec<u32>>::new("count"), |_, _| Ok(()));
        builder.inbox(inbox).on_error(move |incident| lines.push(incident.to_string()))
    });
    harness.accept_all([
        MessageType::<String>::new("count").envelope(parse_id("a"), &"hunter2".into())?
    ]);
    harness.run_until_idle();
    assert_eq!(lines.take(), [r#"Handle failed in "orders" for "a": "cannot decode a value""#]);
    assert_eq!(harness.list_dead_letters(Filter::all().error_contains("hunter2")).len(), 1);
    Ok(())
}
