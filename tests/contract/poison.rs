//! A message whose handler kills the process.

use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::Command;

use onceward::{DeadReason, Engine, Filter, Inbox, Result};

use crate::fixture::*;

/// The environment variable that holds the store directory in a child process.
const CHILD_STORE_VAR: &str = "ONCEWARD_POISONED_STORE";
const SIGABRT: i32 = 6;

fn serve_store(dir: &Path, concurrency: usize) -> Result<()> {
    let inbox = Inbox::new(INBOX).max_concurrent_calls(concurrency);
    let inbox =
        inbox.on_match(|message| message.payload() == "poison", |_, _| std::process::abort());
    let engine = Engine::builder(dir).inbox(inbox.on_any(increment_id_counter)).open()?;
    engine.wait_idle(TEST_TIMEOUT)?;
    engine.close()
}

/// Reruns `test_name` in child processes that serve the store, until one exits without aborting.
fn assert_only_poison_is_dead_lettered(test_name: &str, concurrency: usize) -> Result<()> {
    if let Some(dir) = std::env::var_os(CHILD_STORE_VAR) {
        return serve_store(dir.as_ref(), concurrency);
    }
    let temp_dir = tempfile::tempdir().unwrap();
    let (dir, healthy) = (temp_dir.path().join(STORE), make_ids(20));
    let mut queued = healthy.clone();
    queued.insert(10, "poison".to_owned());
    let setup_engine = Engine::builder(&dir).inbox(Inbox::new(INBOX).pull()).open()?;
    setup_engine
        .transact(|tx| queued.iter().try_for_each(|id| tx.send(INBOX, make_envelope(id))))?;
    setup_engine.close()?;

    let mut child = Command::new(std::env::current_exe().unwrap());
    child.args(["--exact", test_name]).env(CHILD_STORE_VAR, &dir).current_dir(temp_dir.path());
    let mut outputs = (0..10).map(|_| child.output().unwrap());
    assert_eq!(outputs.next().unwrap().status.signal(), Some(SIGABRT));
    let last = outputs
        .find(|output| output.status.signal() != Some(SIGABRT))
        .expect("the child aborted on all ten starts");
    assert!(last.status.success(), "{last:?}");

    let verified = Engine::builder(&dir).verify()?;
    assert_eq!((verified.pending, verified.dead), (0, 1));
    let engine = Engine::builder(&dir).open_passive()?;
    let view = engine.snapshot()?;
    let dead_letter = view.dead_letters(Filter::all()).next().unwrap()?;
    assert_eq!(
        (dead_letter.message.id(), &dead_letter.reason),
        (&parse_id("poison"), &DeadReason::Poison)
    );
    let expected_counters: Vec<_> = healthy.into_iter().map(|id| (id, 1)).collect();
    assert_eq!(view.range(COUNTERS, ..)?.collect::<Result<Vec<_>>>()?, expected_counters);
    Ok(())
}

#[test]
fn only_the_poison_message_is_dead_lettered_within_ten_starts() -> Result<()> {
    assert_only_poison_is_dead_lettered(
        "poison::only_the_poison_message_is_dead_lettered_within_ten_starts",
        1,
    )
}

#[test]
fn messages_handled_concurrently_with_poison_are_not_dead_lettered() -> Result<()> {
    assert_only_poison_is_dead_lettered(
        "poison::messages_handled_concurrently_with_poison_are_not_dead_lettered",
        8,
    )
}

#[test]
fn poison_detection_adds_no_commit_or_sync_without_a_crash() {
    let mut harness = TestHarness::with_inbox(|| Inbox::new(INBOX).on_any(increment_id_counter));
    harness.commit_sends_to(INBOX, make_ids(50).iter().map(|id| make_envelope(id)));
    harness.pause(INBOX).unwrap();
    harness.restart();
    harness.resume(INBOX).unwrap();
    let before = harness.stats();
    harness.run_until_idle();
    assert_eq!(
        (harness.stats().commits - before.commits, harness.stats().syncs - before.syncs),
        (50, 1)
    );
}

#[test]
fn a_message_that_is_settled_between_crashes_is_not_classified_as_poison() -> Result<()> {
    let mut harness = TestHarness::with_pull_inbox();
    harness.accept_all([make_envelope("a")]);
    for _ in 0..12 {
        harness.crash();
        harness.advance(2 * MINUTE);
        let lease = harness.lease_next();
        harness.transact(|tx| tx.abandon(&lease, "not yet"))?;
    }
    assert_eq!(harness.get_inbox_entry("a").attempts, 12);
    Ok(())
}
