use std::assert_matches;
use std::time::Duration;

use async_nats::jetstream::stream::{Config, DiscardPolicy};
use async_nats::{Subject, Subscriber};
use futures_util::StreamExt;
use onceward::{Backoff, Destination, Engine, MessageId, Outcome, QueueKind, Timestamp, Transport};
use onceward_nats::{Error, Publisher, code};

use crate::harness::{
    SUBJECT, TestHarness, make_envelope, send_and_wait, wait_for_send_error, wait_until,
};

const UNSTORED_SUBJECT: &str = "elsewhere";
const VALID_ACK: &str = r#"{"stream":"shop","seq":1}"#;

#[test]
#[ignore = "starts a nats-server, which must be installed"]
fn special_characters_round_trip_without_protocol_injection() {
    let harness = TestHarness::with_config("", Config { allow_rollup: true, ..Config::default() });
    let (sender, (_receiver, recorder, _)) = (harness.open_sender(), harness.start_receiver());
    let texts = [
        "two\r\nlines",
        "\r\n\r\nPUB shop.orders 0\r\n\r\n",
        " spaces\tall round ",
        "shop.*.>",
        "zoë 🦀\u{a0}",
        "100%25 a/b\\c:\0",
        "Nats-Rollup",
        "Nats-Expected-Stream: other",
        "Nats-Msg-Id",
        "Onceward-Message",
    ];
    let now = Timestamp::now();
    let sent = texts.map(|text| {
        make_envelope(text, text)
            .with_subject(text)
            .with_ordering_key(text)
            .with_header(text, "all")
            .with_header("text", text)
            .with_header("", Vec::from_iter(0..=u8::MAX))
            .with_header("empty", "")
            .with_deliver_at(now - Duration::from_secs(1))
            .with_expires_at(Timestamp::MAX)
    });
    assert!(sent.iter().all(|envelope| send_and_wait(&sender, "out", envelope).is_delivered()));

    let received = recorder.wait_for_messages(texts.len());
    assert_eq!(Vec::from_iter(received.into_iter().map(|message| message.envelope)), sent);
    assert_eq!(harness.get_message_count(), texts.len() as u64);
}

#[test]
#[ignore = "starts a nats-server, which must be installed"]
fn send_is_retried_across_a_broker_outage_with_its_original_sent_at() {
    let mut harness = TestHarness::new();
    // The first attempt times out if it starts before the client has noticed the disconnection.
    harness.jetstream.set_timeout(Duration::from_secs(2));
    let (sender, (_receiver, recorder, _)) = (harness.open_sender(), harness.start_receiver());
    harness.kill_broker();
    let order = make_envelope("order", "1");
    sender.transact(|tx| tx.send("out", &order)).unwrap();
    let pending = || sender.snapshot().unwrap().find_pending(QueueKind::Outbox, "out", order.id());
    wait_until("an attempt fails", || pending().unwrap().unwrap().attempts > 0);
    let sent_at = pending().unwrap().unwrap().message.sent_at;

    harness.restart_broker();
    assert_eq!(recorder.wait_for_messages(1), [order.sent_at(sent_at)]);
}

#[test]
#[ignore = "starts a nats-server, which must be installed"]
fn broker_deduplicates_an_id_per_subject_and_destination() {
    let harness = TestHarness::with_config(
        "",
        Config { duplicate_window: Duration::from_secs(3600), ..Config::default() },
    );
    let open = |name, subject| {
        let store = harness.store_builder(name).destination("a", harness.create_publisher(subject));
        store.destination("b", harness.create_publisher(subject)).open().unwrap()
    };
    let (first, second) = (open("one", SUBJECT), open("other", "shop.returns"));
    for (engine, destination, stored) in
        [(&first, "a", 1), (&first, "a", 1), (&first, "b", 2), (&second, "a", 3)]
    {
        assert!(send_and_wait(engine, destination, &make_envelope("same", "")).is_delivered());
        assert_eq!(harness.get_message_count(), stored);
    }
}

#[test]
#[ignore = "starts a nats-server, which must be installed"]
fn oversized_send_is_rejected_permanently() {
    let make_envelope_of_size = |size| make_envelope("large", vec![0; size]);
    let oversized_after_escaping =
        make_envelope("large", "").with_header("lines", vec![b'\n'; 30_000]);
    for (server, max_message_size, oversized) in [
        ("max_payload: 4096", -1, make_envelope_of_size(4097)),
        // Headers count toward `max_payload`.
        ("max_payload: 4096", -1, make_envelope_of_size(4090)),
        ("", 1024, make_envelope_of_size(1025)),
        ("", -1, oversized_after_escaping),
        // The server would acknowledge it, and then fail to read it.
        ("max_payload: 64MB", -1, make_envelope_of_size(onceward::limits::VALUE)),
    ] {
        let harness =
            TestHarness::with_config(server, Config { max_message_size, ..Config::default() });
        let sender = harness.open_sender();
        let outcome = send_and_wait(&sender, "out", &oversized);
        let Outcome::Rejected { reject, .. } = outcome else { panic!("{outcome:?}") };
        assert_eq!(reject.code(), code::TOO_LARGE);
        assert!(send_and_wait(&sender, "out", &make_envelope("small", "")).is_delivered());
        assert_eq!((harness.get_message_count(), sender.stats().dead), (1, 1));
    }
}

#[test]
#[ignore = "starts a nats-server, which must be installed"]
fn full_stream_applies_backpressure_without_loss() {
    let harness = TestHarness::with_config(
        "",
        Config { max_messages: 1, discard: DiscardPolicy::New, ..Config::default() },
    );
    let (sender, second) = (harness.open_sender(), make_envelope("second", "2"));
    harness.publish_numbers([1]);
    sender.transact(|tx| tx.send("out", &second)).unwrap();
    wait_until("the send has been backpressured twice", || {
        let snapshot = sender.snapshot().unwrap();
        let pending =
            snapshot.find_pending(QueueKind::Outbox, "out", second.id()).unwrap().unwrap();
        pending.attempts > 1
            && pending.last_error.is_some_and(|error| error.contains("backpressured"))
    });

    harness.runtime.block_on(harness.get_stream().purge().into_future()).unwrap();
    harness.start_receiver().1.assert_numbers([2]);
}

/// Opens a sender to a subject that no stream stores, and sends `ids` with one attempt each.
fn open_sender_without_stream(harness: &TestHarness, ids: &[&str]) -> Engine {
    let no_retry_backoff = Backoff::new(Duration::from_hours(1), Duration::from_hours(1));
    // The only attempt must not depend on the time that a check of the stream takes.
    let publisher = harness.create_publisher(UNSTORED_SUBJECT).allow_message_loss();
    let destination = Destination::new("out").transport(publisher).backoff(no_retry_backoff);
    let destination = destination.breaker(None).attempt_timeout(Duration::from_hours(1));
    let sender = harness.store_builder("sender").destination_with(destination).open().unwrap();
    for id in ids {
        commit_send(&sender, id);
    }
    sender
}

fn commit_send(sender: &Engine, id: &str) {
    sender.transact(|tx| tx.send("out", make_envelope(id, id.to_owned()))).unwrap();
}

/// Waits for the attempt of the send `id` to end. Returns its error, or `None` if it was retired.
fn wait_for_attempt_error(sender: &Engine, id: &str) -> Option<String> {
    let id = MessageId::new(id).unwrap();
    let pending =
        || sender.snapshot().unwrap().find_pending(QueueKind::Outbox, "out", &id).unwrap();
    wait_until("the attempt ends", || pending().is_none_or(|send| send.last_error.is_some()));
    pending()?.last_error
}

/// A core NATS subscriber that replies instead of a stream.
struct MockStream<'a>(&'a TestHarness, Subscriber);

impl<'a> MockStream<'a> {
    fn new(harness: &'a TestHarness) -> Self {
        Self(
            harness,
            harness
                .runtime
                .block_on(harness.jetstream.client().subscribe(UNSTORED_SUBJECT))
                .unwrap(),
        )
    }

    /// Receives the next publish, and returns its reply subject.
    fn receive_reply_subject(&mut self) -> Subject {
        self.0.runtime.block_on(self.1.next()).unwrap().reply.unwrap()
    }

    fn reply(&self, subject: Subject, body: &'static str) {
        self.0.runtime.block_on(self.0.jetstream.client().publish(subject, body.into())).unwrap();
    }
}

#[test]
#[ignore = "starts a nats-server, which must be installed"]
fn subject_without_a_stream_fails_the_attempt() {
    let harness = TestHarness::new();
    let sender = open_sender_without_stream(&harness, &["lost"]);
    assert_eq!(wait_for_attempt_error(&sender, "lost").unwrap(), "no stream takes the subject");
}

#[test]
#[ignore = "starts a nats-server, which must be installed"]
fn only_its_own_acknowledgement_retires_a_send() {
    let harness = TestHarness::new();
    let mut mock_stream = MockStream::new(&harness);
    let sender = open_sender_without_stream(&harness, &["first", "second", "third"]);
    let [first, second, third] = [(); 3].map(|()| mock_stream.receive_reply_subject());
    mock_stream.reply(second.clone(), VALID_ACK);
    assert_eq!(wait_for_attempt_error(&sender, "second"), None);

    commit_send(&sender, "fourth");
    let fourth = mock_stream.receive_reply_subject();
    mock_stream.reply(second, VALID_ACK);
    for (id, subject, body) in
        [("third", third, "{}"), ("first", first, "ok"), ("fourth", fourth, r#"{"seq":1}"#)]
    {
        mock_stream.reply(subject, body);
        assert_eq!(
            wait_for_attempt_error(&sender, id).unwrap(),
            "the reply is not a stream's acknowledgement"
        );
    }
}

#[test]
#[ignore = "starts a nats-server, which must be installed"]
fn missing_ack_fails_the_attempt_after_the_context_timeout() {
    let mut harness = TestHarness::new();
    harness.jetstream.set_timeout(Duration::from_millis(100));
    let _unresponsive_stream = MockStream::new(&harness);
    let sender = open_sender_without_stream(&harness, &[]);
    for id in ["first", "second"] {
        commit_send(&sender, id);
        assert!(wait_for_attempt_error(&sender, id).unwrap().ends_with("in time"));
    }
}

#[test]
#[ignore = "starts a nats-server, which must be installed"]
fn only_an_inbox_publisher_honours_deliver_at() {
    let harness = TestHarness::new();
    assert!(harness.create_publisher(SUBJECT).honours_deliver_at());
    assert!(!harness.create_publisher(SUBJECT).for_other_consumers().honours_deliver_at());
}

#[test]
#[ignore = "starts a nats-server, which must be installed"]
fn publisher_needs_a_literal_subject_and_a_runtime() {
    let harness = TestHarness::new();
    assert_matches!(Publisher::new(&harness.jetstream, "shop.*"), Err(Error::InvalidName { .. }));
    assert_matches!(Publisher::new(&harness.jetstream, SUBJECT), Err(Error::NoRuntime));
}

#[test]
#[ignore = "starts a nats-server, which must be installed"]
fn send_that_is_repeated_after_a_purge_is_stored_again() {
    let harness = TestHarness::with_config(
        "",
        Config { duplicate_window: Duration::from_hours(1), ..Config::default() },
    );
    let (sender, order) = (harness.open_sender(), make_envelope("order", "1"));
    assert!(send_and_wait(&sender, "out", &order).is_delivered());
    harness.runtime.block_on(harness.get_stream().purge().into_future()).unwrap();
    assert!(send_and_wait(&sender, "out", &order).is_delivered());
    assert_eq!(harness.get_message_count(), 1);
    harness.start_receiver().1.assert_numbers([1]);
}

#[test]
#[ignore = "starts a nats-server, which must be installed"]
fn send_to_other_consumers_stays_pending_after_a_duplicate_with_sequence_zero() {
    let harness = TestHarness::new();
    let MockStream(_, mut subscriber) = MockStream::new(&harness);
    let publisher = harness.create_publisher(UNSTORED_SUBJECT).for_other_consumers();
    let sender = harness.open_sender_with(publisher);
    commit_send(&sender, "order");
    let responder = harness.runtime.spawn({
        let client = harness.jetstream.client();
        async move {
            while let Some(message) = subscriber.next().await {
                assert!(
                    message.headers.unwrap().get(async_nats::header::NATS_MESSAGE_ID).is_some()
                );
                let ack = r#"{"stream":"shop","seq":0,"duplicate":true}"#;
                client.publish(message.reply.unwrap(), ack.into()).await.unwrap();
            }
        }
    });
    wait_for_send_error(&sender, "order", "sequence 0");
    assert!(!responder.is_finished());
}

#[test]
#[ignore = "starts a nats-server, which must be installed"]
fn the_largest_payloads_arrive_intact() {
    let mut harness = TestHarness::with_config("max_payload: 64MB", Config::default());
    harness.jetstream.set_timeout(Duration::from_secs(25));
    let (sender, payload) = (harness.open_sender(), onceward::Bytes::from(vec![7; 31 << 20]));
    for id in ["first", "second", "third"] {
        assert!(send_and_wait(&sender, "out", &make_envelope(id, payload.clone())).is_delivered());
    }
    assert!(
        harness
            .start_receiver()
            .1
            .wait_for_messages(3)
            .iter()
            .all(|message| *message.payload() == payload)
    );
}
