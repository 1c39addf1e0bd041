//! Retiring a send: hooks, watches, sources and withdrawal.

use std::assert_matches;

use onceward::{
    Answer, Builder, DeadReason, Destination, Envelope, Error, Outcome, Raw, Report, Result,
    Status, Table,
};

use crate::fixture::*;

const DOCUMENTS: Table<str, str, Raw> = Table::new("documents");

/// Adds a hook that increments the counter of each retired id, then fails if `is_failing` is set.
fn add_counting_hook(builder: Builder, is_failing: SharedCell<bool>) -> Builder {
    builder.on_retired(move |retirement, tx| {
        increment_counter(tx, retirement.message.id().as_str())?;
        if is_failing.get() { Err("the hook is broken".into()) } else { Ok(()) }
    })
}

fn open_with_source(transport: MockTransport) -> TestHarness {
    TestHarness::new(move |builder| {
        builder.destination(DESTINATION, transport).source(|_, _| Ok(None)).source(|send, view| {
            let document = view.get(DOCUMENTS, send.id().as_str())?;
            Ok(document.map(|text| Envelope::new(send.id(), text)))
        })
    })
}

#[test]
fn a_hook_receives_the_reply_and_its_writes_commit_with_the_retirement() -> Result<()> {
    let transport = MockTransport::unresponsive();
    let harness = TestHarness::new(move |builder| {
        builder.destination(DESTINATION, transport).on_retired(|retirement, tx| {
            let Outcome::Delivered { reply } = &retirement.outcome else { panic!("not delivered") };
            tx.put(DOCUMENTS, retirement.message.id().as_str(), str::from_utf8(reply)?)?;
            Ok(tx.send(DESTINATION, make_envelope("receipt"))?)
        })
    });
    harness.commit_sends([make_envelope("charge")]);
    harness.run_until_idle();
    let commits = harness.stats().commits;
    transport.report_attempt("charge", Report::from(Answer::Accepted).with_reply("ch_1"));
    harness.run_until_idle();
    assert_eq!(harness.stats().commits, commits + 1);
    assert_eq!(harness.snapshot()?.get(DOCUMENTS, "charge")?.as_deref(), Some("ch_1"));
    assert_eq!(transport.take_ids(), ["charge", "receipt"]);
    Ok(())
}

#[test]
fn a_hook_that_runs_again_after_a_crash_takes_effect_once() {
    let (transport, calls) = (MockTransport::accepting(), SharedLog::default());
    let mut harness = TestHarness::new(move |builder| {
        add_counting_hook(builder, SharedCell::default())
            .destination(DESTINATION, transport)
            .on_retired(move |_, _| {
                calls.push(());
                Ok(())
            })
    });
    harness.commit_sends([make_envelope("a")]);
    harness.sim.disk().halt_after(0);
    harness.run_until_idle();
    harness.crash();
    harness.run_until_idle();
    assert_eq!((calls.count(), transport.attempted.count(), harness.get_counter("a")), (2, 2, 1));
}

#[test]
fn a_failing_hook_is_retried_without_resending_or_blocking_the_key() -> Result<()> {
    let (transport, is_failing) = (MockTransport::accepting(), SharedCell::new(true));
    let mut harness = TestHarness::new(move |builder| {
        add_counting_hook(builder, is_failing).destination(DESTINATION, transport)
    });
    harness.commit_sends([make_keyed_envelope("a", "k"), make_keyed_envelope("b", "k")]);
    harness.advance(MINUTE);
    assert_eq!(
        (harness.get_outbox_entry("a").status, harness.get_counter("a")),
        (Status::Retiring, 0)
    );

    harness.crash();
    is_failing.set(false);
    let watch = harness.transact(|tx| tx.watch(DESTINATION, &parse_id("a")))?.unwrap();
    harness.advance(2 * MINUTE);
    assert!(watch.wait()?.is_delivered());
    assert_eq!((harness.get_counter("a"), harness.get_counter("b")), (1, 1));
    assert_eq!(transport.take_ids(), ["a", "b"]);
    harness.assert_empty();
    Ok(())
}

#[test]
fn a_watch_fails_if_the_engine_closes_first() -> Result<()> {
    let harness =
        TestHarness::new(|builder| builder.destination(DESTINATION, MockTransport::unresponsive()));
    assert!(harness.transact(|tx| tx.watch(DESTINATION, &parse_id("a")))?.is_none());
    let watch = harness.transact(|tx| tx.send_and_watch(DESTINATION, make_envelope("a")))?;
    assert_matches!(watch.wait_timeout(MILLISECOND), Err(Error::TimedOut));
    harness.close()?;
    assert_matches!(watch.wait(), Err(Error::Closed));
    Ok(())
}

#[test]
fn a_source_is_called_for_the_payload_at_each_attempt() -> Result<()> {
    let transport = MockTransport::failing();
    let harness = open_with_source(transport);
    harness.transact(|tx| {
        tx.put(DOCUMENTS, "a", "draft")?;
        tx.send_from_source(DESTINATION, Envelope::new(parse_id("a"), ""))
    })?;
    harness.run_until_idle();
    assert_eq!(harness.get_outbox_entry("a").message.payload(), "");
    harness.transact(|tx| tx.put(DOCUMENTS, "a", "final"))?;
    transport.set_report(Answer::Accepted);
    harness.advance(MINUTE);
    let payloads: Vec<_> =
        transport.attempted.take().iter().map(|message| message.payload().clone()).collect();
    assert_eq!(payloads, ["draft", "final"]);
    harness.assert_empty();
    Ok(())
}

#[test]
fn a_send_that_no_source_provides_is_dead_lettered_and_reported() -> Result<()> {
    let (transport, errors) = (MockTransport::accepting(), SharedLog::default());
    let harness = TestHarness::new(move |builder| {
        let builder = builder.destination(DESTINATION, transport).source(|_, _| Ok(None));
        builder.on_error(move |incident| errors.push(incident.error.to_owned()))
    });
    harness.transact(|tx| tx.send_from_source(DESTINATION, make_envelope("a")))?;
    harness.run_until_idle();
    harness.expect_one_dead_letter("a", DeadReason::NoSource);
    assert_eq!(
        (transport.attempted.count(), errors.take()),
        (0, vec!["no source provides it".to_owned()])
    );
    Ok(())
}

#[test]
fn a_withdrawn_send_runs_no_hook_even_if_its_attempt_succeeds() -> Result<()> {
    let transport = MockTransport::unresponsive();
    let harness = TestHarness::new(move |builder| {
        add_counting_hook(builder, SharedCell::default()).destination(DESTINATION, transport)
    });
    let watch = harness.transact(|tx| tx.send_and_watch(DESTINATION, make_envelope("a")))?;
    harness.run_until_idle();
    let withdraw = || harness.transact(|tx| tx.withdraw(DESTINATION, &parse_id("a")));
    assert_eq!((withdraw()?, withdraw()?, watch.wait()?), (true, false, Outcome::Withdrawn));

    // The old attempt's answer must not apply to a new send with the same id.
    harness.commit_sends([Envelope::new(parse_id("a"), "new")]);
    transport.report_attempt("a", Answer::Accepted);
    harness.run_until_idle();
    assert_eq!((harness.get_counter("a"), harness.get_outbox_entry("a").attempts), (0, 0));
    Ok(())
}

#[test]
fn the_first_watch_is_notified_of_a_withdrawal_that_was_staged_before_it() -> Result<()> {
    let harness =
        TestHarness::new(|builder| builder.destination_with(Destination::new(DESTINATION)));
    harness.commit_sends([make_envelope("a")]);
    let mut watch = None;
    harness.transact(|tx| {
        assert!(tx.withdraw(DESTINATION, &parse_id("a"))?);
        if watch.is_none() {
            watch = harness.transact(|other| other.watch(DESTINATION, &parse_id("a")))?;
        }
        Ok(())
    })?;
    assert_eq!(watch.unwrap().wait()?, Outcome::Withdrawn);
    Ok(())
}
