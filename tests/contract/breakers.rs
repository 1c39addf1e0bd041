//! A destination's circuit breaker.

use onceward::{Answer, Blocking, Circuit, QueueKind, Reject, Report, Result};

use crate::fixture::*;

/// Opens an engine with `max_in_flight` 1 and ten pending sends.
fn open_with_backlog(transport: MockTransport) -> TestHarness {
    let harness = TestHarness::new(move |builder| {
        builder.destination_with(transport.make_destination().max_in_flight(1))
    });
    harness.commit_sends(make_ids(10).iter().map(|id| make_envelope(id)));
    harness.run_until_idle();
    harness
}

fn get_circuit(harness: &TestHarness) -> Circuit {
    harness.get_queue_stats(DESTINATION).circuit.unwrap()
}

fn report_next_attempt(harness: &TestHarness, transport: MockTransport, report: impl Into<Report>) {
    transport.unanswered.take().remove(0).report(report);
    harness.run_until_idle();
}

#[test]
fn three_failures_open_the_circuit_and_each_failed_probe_extends_the_open_period() {
    let transport = MockTransport::failing();
    let harness = open_with_backlog(transport);
    assert_eq!((transport.take_ids().len(), get_circuit(&harness)), (3, Circuit::Open));
    for open_duration in [5, 10, 20, 40, 64, 64].map(|seconds| seconds * SECOND) {
        harness.advance(open_duration - MILLISECOND);
        assert_eq!(transport.attempted.count(), 0);
        harness.advance(MILLISECOND);
        assert_eq!(transport.take_ids().len(), 1);
    }
    transport.set_report(Answer::Accepted);
    harness.advance(64 * SECOND);
    assert_eq!(get_circuit(&harness), Circuit::Closed);
    harness.assert_empty();
}

#[test]
fn any_answer_between_failures_keeps_the_circuit_closed() {
    for answer in [
        Answer::Accepted,
        Answer::Duplicate,
        Answer::Expired,
        Answer::Backpressured,
        Answer::HandlerNotFound,
        Answer::DeadLettered(Reject::new("no")),
    ] {
        let (transport, failure) = (MockTransport::unresponsive(), || Report::failure("reset"));
        let harness = open_with_backlog(transport);
        for report in [failure(), failure(), answer.into(), failure(), failure()] {
            report_next_attempt(&harness, transport, report);
            assert_eq!(get_circuit(&harness), Circuit::Closed);
        }
        report_next_attempt(&harness, transport, failure());
        assert_eq!(get_circuit(&harness), Circuit::Open);
    }
}

#[test]
fn timeouts_open_the_circuit_and_probes_then_start_once_per_second() {
    let transport = MockTransport::unresponsive();
    let harness = TestHarness::new(move |builder| {
        builder.destination_with(transport.make_destination().max_in_flight(8))
    });
    harness.commit_sends(make_ids(20).iter().map(|id| make_envelope(id)));
    harness.advance(30 * SECOND);
    assert_eq!((transport.take_ids().len(), get_circuit(&harness)), (8, Circuit::Open));
    harness.advance(4 * SECOND);
    for _ in 0..3 {
        harness.advance(SECOND);
        assert_eq!((transport.take_ids().len(), get_circuit(&harness)), (1, Circuit::Probing));
    }
}

#[test]
fn probes_rotate_so_failing_messages_cannot_keep_the_circuit_open() {
    let harness = TestHarness::new(|builder| {
        let selective = Blocking::new(|message| match message.id().as_str() {
            "good" => Ok(Answer::Accepted),
            _ => Err("internal server error".into()),
        });
        builder.destination(DESTINATION, selective)
    });
    harness.commit_sends(["a", "b", "c"].map(make_envelope));
    harness.advance(10 * MINUTE);
    assert_eq!(get_circuit(&harness), Circuit::Open);
    let watch =
        harness.transact(|tx| tx.send_and_watch(DESTINATION, make_envelope("good"))).unwrap();
    harness.advance(5 * MINUTE);
    assert!(watch.wait().unwrap().is_delivered());
}

#[test]
fn the_breaker_can_be_disabled() {
    let transport = MockTransport::failing();
    let harness = TestHarness::new(move |builder| {
        builder.destination_with(transport.make_destination().max_in_flight(1).breaker(None))
    });
    harness.commit_sends(make_ids(10).iter().map(|id| make_envelope(id)));
    harness.run_until_idle();
    assert_eq!((transport.take_ids(), get_circuit(&harness)), (make_ids(10), Circuit::Closed));
}

#[test]
fn an_open_circuit_counts_no_attempts_and_does_not_affect_other_destinations() -> Result<()> {
    let (transport, other_transport) = (MockTransport::failing(), MockTransport::accepting());
    let harness = TestHarness::new(move |builder| {
        builder
            .destination_with(transport.make_destination().max_in_flight(16))
            .destination("other", other_transport)
    });
    harness.commit_sends(make_ids(300).iter().map(|id| make_envelope(id)));
    harness.advance(100 * 64 * SECOND);
    let view = harness.snapshot()?;
    let attempts: Vec<_> = view
        .pending(QueueKind::Outbox, DESTINATION, None)
        .map(|entry| entry.unwrap().attempts)
        .collect();
    assert_eq!((attempts.len(), attempts.iter().max()), (300, Some(&1)));
    assert_eq!(attempts.iter().sum::<u32>() as usize, transport.attempted.count());
    assert!(transport.attempted.count() < 16 + 110);

    harness.commit_sends_to("other", [make_envelope("a")]);
    harness.run_until_idle();
    assert_eq!(other_transport.take_ids(), ["a"]);
    transport.set_report(Answer::Accepted);
    harness.advance(2 * MINUTE);
    harness.assert_empty();
    Ok(())
}

#[test]
fn results_in_one_batch_are_applied_in_report_order() {
    for (success_index, expected) in [(0, Circuit::Open), (3, Circuit::Closed)] {
        let transport = MockTransport::unresponsive();
        let harness = TestHarness::new(move |builder| builder.destination(DESTINATION, transport));
        harness.commit_sends(make_ids(4).iter().map(|id| make_envelope(id)));
        harness.run_until_idle();
        for (index, attempt) in transport.unanswered.take().into_iter().enumerate() {
            attempt.report(if index == success_index {
                Ok(Answer::Accepted)
            } else {
                Err("reset")
            });
        }
        harness.run_until_idle();
        assert_eq!(get_circuit(&harness), expected);
    }
}
