//! Opening a store: option validation, the directory lock, and passive mode.

use std::assert_matches;
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use onceward::testing::Sim;
use onceward::{
    Answer, Backoff, Breaker, Destination, Engine, Error, Inbox, Result, SinkAnswer, Topic,
};

use crate::fixture::*;

#[test]
fn invalid_options_fail_with_their_name_before_any_file_is_created() {
    const ZERO: Duration = Duration::ZERO;
    let sim = Sim::new(1);
    let (new_builder, inbox, destination) =
        (|| sim.builder(STORE), || Inbox::new("a"), || Destination::new("a"));
    let cases = [
        ("`window`", new_builder().window(ZERO)),
        ("`checkpoint_bytes`", new_builder().checkpoint_bytes(1)),
        ("`max_unsynced_bytes`", new_builder().max_unsynced_bytes(u64::MAX)),
        ("`max_in_flight`", new_builder().max_in_flight(0)),
        ("`max_waiting`", new_builder().topic(Topic::new("a").max_waiting(0))),
        ("named \"a\"", new_builder().inbox(inbox()).destination_with(destination())),
        ("`pull`", new_builder().inbox(inbox().pull().on_any(increment_id_counter))),
        ("`capacity`", new_builder().inbox(inbox().capacity(0))),
        ("`max_concurrent_calls`", new_builder().inbox(inbox().max_concurrent_calls(0))),
        ("`lease`", new_builder().inbox(inbox().lease(ZERO))),
        ("`max_attempts`", new_builder().inbox(inbox().max_attempts(0))),
        ("`rate_limit`", new_builder().inbox(inbox().rate_limit(0, SECOND))),
        ("`backoff`", new_builder().inbox(inbox().backoff(Backoff::new(MINUTE, SECOND)))),
        ("`attempt_timeout`", new_builder().destination_with(destination().attempt_timeout(ZERO))),
        (
            "`breaker`",
            new_builder().destination_with(
                destination().breaker(Breaker { failures: 0, ..Breaker::default() }),
            ),
        ),
        (
            "`retry_timeout` of \"a\" must be shorter than the `window`",
            new_builder()
                .destination_with(destination().transport(sim.link(INBOX)).retry_timeout(7 * DAY)),
        ),
    ];
    for (name, builder) in cases {
        let result = builder.open();
        assert_matches!(&result, Err(Error::InvalidOptions(text)) if text.contains(name), "{name}");
    }
    assert!(sim.disk().files().is_empty());
}

#[test]
fn a_store_has_one_owner_at_a_time_and_its_files_are_private() -> Result<()> {
    let parent = tempfile::tempdir().unwrap();
    let dir = parent.path().join(STORE);
    let owner = Engine::open(&dir)?;
    for second in [Engine::open(&dir), Engine::builder(&dir).open_passive()] {
        assert_matches!(second, Err(Error::InUse(path)) if path == dir);
    }
    owner.close()?;
    assert_matches!(owner.transact(|tx| increment_counter(tx, "a")), Err(Error::Closed));

    for path in dir.read_dir().unwrap().map(|file| file.unwrap().path()).chain([dir.clone()]) {
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o077, 0, "{path:?}");
    }
    Engine::open(&dir)?.close()
}

#[test]
fn a_passive_open_creates_no_store() {
    let sim = Sim::new(1);
    assert_matches!(sim.builder(STORE).open_passive(), Err(Error::NoStore(_)));
    assert!(sim.disk().files().is_empty());
}

#[test]
fn a_passive_engine_commits_transactions_and_leaves_background_work_for_the_next_open() -> Result<()>
{
    let (transport, handled) = (MockTransport::accepting(), SharedLog::default());
    let setup = move |builder: onceward::Builder| {
        let sink_inbox = Inbox::new("sink").sink_match(|_| true, |_, _| Ok(SinkAnswer::Accepted));
        builder
            .inbox(make_logging_inbox(INBOX, handled))
            .inbox(sink_inbox)
            .destination(DESTINATION, transport)
    };
    let mut harness = TestHarness::new(setup);
    harness.close()?;

    let passive = setup(harness.sim.builder(STORE)).open_passive()?;
    let (message, expires_at) =
        (make_envelope("in").sent_at(harness.now()), harness.now() + SECOND);
    assert_eq!(passive.deliver(INBOX, &message)?, Answer::Accepted);
    assert_eq!(passive.deliver("sink", &message)?, Answer::HandlerNotFound);
    passive.transact(|tx| {
        tx.send(DESTINATION, make_envelope("out"))?;
        tx.send(DESTINATION, make_envelope("stale").with_expires_at(expires_at))?;
        tx.send(INBOX, make_envelope("local"))
    })?;
    harness.advance(HOUR);
    assert_eq!(
        (passive.stats().pending(), handled.count(), transport.attempted.count()),
        (4, 0, 0)
    );
    passive.close()?;

    harness.restart();
    harness.run_until_idle();
    assert_eq!(handled.take(), ["in", "local"]);
    assert_eq!(transport.take_ids(), ["out"]);
    harness.expect_one_dead_letter("stale", onceward::DeadReason::PastExpiry);
    Ok(())
}

#[test]
fn no_task_runs_before_on_open_returns() {
    let (transport, events) = (MockTransport::accepting(), SharedLog::default());
    let sim = Sim::new(1);
    let callback_sim = sim.clone();
    let mut harness = TestHarness::with_sim(&sim, move |builder| {
        let callback_sim = callback_sim.clone();
        builder
            .inbox(make_logging_inbox(INBOX, events))
            .destination(DESTINATION, transport)
            .on_open(move |_| {
                callback_sim.advance(SECOND);
                events.push(format!("set up, after {} sends", transport.attempted.count()));
                Ok(())
            })
    });
    harness.accept_all([make_envelope("in")]);
    harness.commit_sends([make_envelope("out")]);
    events.take();
    harness.crash();
    harness.run_until_idle();
    assert_eq!(events.take(), ["set up, after 0 sends", "in"]);
    assert_eq!(transport.take_ids(), ["out"]);
}

#[test]
fn a_passive_engine_cannot_add_a_destination_whose_removal_is_pending() -> Result<()> {
    let sim = Sim::new(1);
    let engine = sim.builder(STORE).destination_with(Destination::new(DESTINATION)).open()?;
    engine.transact(|tx| tx.send(DESTINATION, make_envelope("for the first")))?;
    engine.close()?;

    let passive = sim.builder(STORE).open_passive()?;
    passive.remove_destination(DESTINATION)?;
    let added = passive.add_destination(Destination::new(DESTINATION));
    assert_matches!(added, Err(Error::InvalidOptions(_)));
    Ok(())
}
