//! An undeliverable message becomes a dead letter, and does not block later messages.

use std::io::Write;
use std::net::TcpStream;
use std::time::Duration;

use onceward::{Reject, SinkAnswer, Timestamp};
use onceward_nats::code;

use crate::harness::{
    MessageRecorder, RETENTION_POLICIES, SUBJECT, TestHarness, parse_number, read_dead_letters,
    wait_until,
};

fn publish_send(harness: &TestHarness, id: &str, sent_at: &str, payload: &str) {
    harness.publish(SUBJECT, &[("Onceward-Message", &format!("1 {sent_at} {id}"))], payload);
}

fn format_micros(time: Timestamp) -> String {
    time.as_micros().to_string()
}

fn read_codes_and_numbers(engine: &onceward::Engine) -> Vec<(u32, u32)> {
    read_dead_letters(engine).iter().map(|(code, message)| (*code, parse_number(message))).collect()
}

#[test]
#[ignore = "starts a nats-server, which must be installed"]
fn undecodable_messages_are_dead_lettered_with_their_headers() {
    let (harness, now) = (TestHarness::new(), format_micros(Timestamp::now()));
    harness.publish(SUBJECT, &[("Onceward-Message", &format!("2 {now} later"))], "0");
    harness.publish(SUBJECT, &[("Onceward-Message", &format!("1 {now}"))], "1");
    publish_send(&harness, "a//b", &now, "2");
    publish_send(&harness, "%FF", &now, "3");
    publish_send(&harness, "late", "yesterday", "4");
    harness.publish(SUBJECT, &[("Nats-Msg-Id", &"i".repeat(2000))], "5");
    harness.publish(&format!("shop.{}", "é".repeat(200)), &[], "6");
    publish_send(&harness, "good", &now, "7");

    let (engine, recorder, _) = harness.start_receiver();
    recorder.assert_numbers([7]);
    harness.wait_until_acknowledged();
    assert_eq!(
        read_codes_and_numbers(&engine),
        Vec::from_iter((0..7).map(|n| (code::UNDECODABLE, n)))
    );
    assert_eq!(
        read_dead_letters(&engine)[4].1.header("Onceward-Message"),
        Some(&b"1 yesterday late"[..])
    );
}

#[test]
#[ignore = "starts a nats-server, which must be installed"]
fn headers_that_the_client_cannot_parse_do_not_block_the_stream() {
    let block = b"NATS/1.0\r\nName: Latin-1 \xe9\r\n\r\n";
    for retention in RETENTION_POLICIES {
        let harness = TestHarness::with_retention(retention);
        harness.publish_numbers([0]);
        // Uses a raw socket, because the Rust client cannot send a header that is not UTF-8.
        let mut socket =
            TcpStream::connect(harness.broker.url.trim_start_matches("nats://")).unwrap();
        let (size, total) = (block.len(), block.len() + 1);
        write!(socket, "CONNECT {{\"headers\":true}}\r\nHPUB {SUBJECT} {size} {total}\r\n")
            .unwrap();
        socket.write_all(&[&block[..], b"1\r\n"].concat()).unwrap();
        wait_until("the message is stored", || harness.get_message_count() == 2);
        harness.publish(SUBJECT, &[("Tag", "a"), ("Tag", "b")], "2");

        let (engine, recorder, _) = harness.start_receiver();
        recorder.assert_numbers([0, 2]);
        harness.wait_for_consumer_info(|info| info.num_waiting > 0 && info.num_ack_pending == 0);
        harness.publish_numbers([3]);
        recorder.assert_numbers([0, 2, 3]);
        assert_eq!(read_codes_and_numbers(&engine), [(code::UNDECODABLE, 1)]);
        assert_eq!(
            read_dead_letters(&engine)[0].1.header("Onceward-Raw-Headers"),
            Some(&block[..])
        );
        assert_eq!(recorder.wait_for_messages(3)[1].header("Tag"), Some(&b"a, b"[..]));
    }
}

#[test]
#[ignore = "starts a nats-server, which must be installed"]
fn messages_outside_the_dedup_window_are_dead_lettered() {
    let (harness, recorder, window) =
        (TestHarness::new(), MessageRecorder::default(), Duration::from_secs(3600));
    let (now, sim) = (harness.sim.clock().now(), &harness.sim);
    // The admission floor advances when a deduplication record expires.
    let engine = sim.builder("store").window(window).open().unwrap();
    let first = onceward::MessageId::new("first").unwrap();
    engine.transact(|tx| tx.accept("other", &first, now)).unwrap();
    sim.advance(3 * window);
    assert!(engine.stats().floor >= Some(now));
    engine.close().unwrap();

    publish_send(&harness, "old", &format_micros(now), "0");
    publish_send(&harness, "early", &format_micros(now + 100 * window), "1");
    publish_send(&harness, "good", &format_micros(sim.clock().now()), "2");
    let engine =
        sim.threaded_builder("store").window(window).inbox(recorder.create_inbox()).open().unwrap();
    harness.start_consumer(&engine);
    recorder.assert_numbers([2]);
    assert_eq!(read_codes_and_numbers(&engine), [(code::EXPIRED, 0), (code::SENT_IN_FUTURE, 1)]);
}

#[test]
#[ignore = "starts a nats-server, which must be installed"]
fn receiver_with_a_slow_clock_retries_without_dead_lettering() {
    let (harness, recorder) = (TestHarness::new(), MessageRecorder::default());
    harness.sim.clock().set(Timestamp::from_micros(0));
    let engine =
        harness.sim.threaded_builder("store").inbox(recorder.create_inbox()).open().unwrap();
    harness.publish_numbers([1]);
    harness.start_consumer(&engine);
    harness.wait_for_consumer_info(|info| info.num_ack_pending == 1);
    harness.sim.clock().set(Timestamp::now());
    recorder.assert_numbers([1]);
    assert_eq!(engine.stats().dead, 0);
}

#[test]
#[ignore = "starts a nats-server, which must be installed"]
fn message_rejected_by_a_sink_is_dead_lettered_once() {
    let (harness, recorder, now) =
        (TestHarness::new(), MessageRecorder::default(), format_micros(Timestamp::now()));
    let inbox = recorder.create_inbox().sink_match(
        |message| parse_number(message) == 1,
        |_, _| Ok(SinkAnswer::DeadLettered(Reject::new("no").with_code(7))),
    );
    for number in ["1", "1", "2"] {
        publish_send(&harness, number, &now, number);
    }
    let engine = harness.store_builder("receiver").inbox(inbox).open().unwrap();
    harness.start_consumer(&engine);
    recorder.assert_numbers([2]);
    harness.wait_until_acknowledged();
    assert_eq!(read_codes_and_numbers(&engine), [(7, 1)]);
}

#[test]
#[ignore = "starts a nats-server, which must be installed"]
fn ambiguous_headers_are_undecodable() {
    let (harness, now) = (TestHarness::new(), format_micros(Timestamp::now()));
    let [first, second] = ["first", "second"].map(|id| format!("1 {now} {id}"));
    let identity = ("Onceward-Message", first.as_str());
    harness.publish(SUBJECT, &[identity, ("Onceward-Message", &second)], "0");
    harness.publish(SUBJECT, &[identity, ("Onceward-Key", "a"), ("Onceward-Key", "b")], "1");
    harness.publish(SUBJECT, &[identity, ("a", "1"), ("%61", "2")], "2");
    publish_send(&harness, "100%", &now, "3");
    publish_send(&harness, "100%25", &now, "4");

    let (engine, recorder, _) = harness.start_receiver();
    recorder.assert_numbers([4]);
    assert_eq!(
        read_codes_and_numbers(&engine),
        Vec::from_iter((0..4).map(|n| (code::UNDECODABLE, n)))
    );
}
