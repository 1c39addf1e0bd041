//! Bulk operations keep queue order, whatever the order of the ids.

use onceward::{Answer, Destination, Envelope, Filter, Replay, Report, Result};

use crate::fixture::*;

const IDS: [&str; 4] = ["z", "m", "y", "a"];

#[test]
fn removal_and_replay_keep_commit_order() -> Result<()> {
    let constructors: [fn(&str) -> Envelope; 2] =
        [make_envelope, |id| make_keyed_envelope(id, "k")];
    for make_message in constructors {
        let (retired, transport) = (SharedLog::default(), MockTransport::unresponsive());
        let harness = TestHarness::new(move |builder| {
            builder.destination_with(transport.make_destination().max_in_flight(2)).on_retired(
                move |retirement, _| {
                    retired.push(retirement.message.id().to_string());
                    Ok(())
                },
            )
        });
        for id in IDS {
            harness.commit_sends([make_message(id)]);
        }
        harness.run_until_idle();
        harness.remove_destination(DESTINATION)?;
        assert_eq!(retired.take(), IDS);

        let replacement = MockTransport::accepting();
        harness.add_destination(replacement.make_destination())?;
        assert_eq!(harness.replay_all(Filter::all(), Replay::AsSent)?, 4);
        harness.run_until_idle();
        assert_eq!(replacement.take_ids(), IDS);
    }
    Ok(())
}

#[test]
fn replay_keeps_commit_order_when_the_dead_letter_order_differs() -> Result<()> {
    let transport = MockTransport::with_report(Report::declined("not yet"));
    let harness =
        TestHarness::new(move |builder| builder.destination_with(transport.make_destination()));
    // The first is retried, which changes its due time, and expires last.
    for (id, hours) in IDS.into_iter().zip([4, 3, 2, 1]) {
        harness.commit_sends([
            make_keyed_envelope(id, "k").with_expires_at(harness.now() + hours * HOUR)
        ]);
        harness.advance(SECOND);
    }
    harness.advance(5 * HOUR);
    transport.set_report(Answer::Accepted);
    transport.attempted.take();
    assert_eq!(harness.replay_all(Filter::all(), Replay::AsSent)?, 4);
    harness.run_until_idle();
    assert_eq!(transport.take_ids(), IDS);
    Ok(())
}

#[test]
fn replay_keeps_commit_order_after_a_backward_clock_jump_between_removals() -> Result<()> {
    let transport = MockTransport::accepting();
    let harness = TestHarness::new(|builder| builder);
    for id in IDS {
        harness.add_destination(transport.make_destination())?;
        harness.commit_sends([make_keyed_envelope(id, "k")]);
        harness.remove_destination(DESTINATION)?;
        harness.sim.clock().set(harness.now() - HOUR);
    }
    harness.add_destination(transport.make_destination())?;
    assert_eq!(harness.replay_all(Filter::all(), Replay::AsSent)?, 4);
    harness.run_until_idle();
    assert_eq!(transport.take_ids(), IDS);
    Ok(())
}

#[test]
fn replay_all_keeps_key_order_when_a_hook_fails_for_the_first_send() -> Result<()> {
    let (transport, is_failing) = (MockTransport::accepting(), SharedCell::new(true));
    let harness = TestHarness::new(move |builder| {
        builder.destination_with(Destination::new(DESTINATION)).on_retired(move |retirement, _| {
            let fails = is_failing.get() && retirement.message.id().as_str() == "a";
            if fails { Err("failed".into()) } else { Ok(()) }
        })
    });
    harness.commit_sends([make_keyed_envelope("a", "key"), make_keyed_envelope("b", "key")]);
    harness.remove_destination(DESTINATION)?;
    is_failing.set(false);
    harness.advance(MINUTE);
    harness.add_destination(transport.make_destination())?;
    harness.replay_all(Filter::all(), Replay::AsSent)?;
    harness.run_until_idle();
    assert_eq!(transport.take_ids(), ["a", "b"]);
    Ok(())
}

#[test]
fn replay_keeps_key_order_when_the_clock_goes_back_while_a_send_waits_for_its_hook() -> Result<()> {
    let (transport, is_failing) = (MockTransport::accepting(), SharedCell::new(true));
    let harness = TestHarness::new(move |builder| {
        builder.on_retired(move |_, _| if is_failing.get() { Err("failed".into()) } else { Ok(()) })
    });
    for id in IDS {
        harness.add_destination(Destination::new(DESTINATION))?;
        harness.commit_sends([make_keyed_envelope(id, "k")]);
        harness.remove_destination(DESTINATION)?;
        harness.sim.clock().set(harness.now() - MINUTE);
    }
    is_failing.set(false);
    harness.advance(HOUR);
    harness.add_destination(transport.make_destination())?;
    assert_eq!(harness.replay_all(Filter::all(), Replay::AsSent)?, 4);
    harness.run_until_idle();
    assert_eq!(transport.take_ids(), IDS);
    Ok(())
}
