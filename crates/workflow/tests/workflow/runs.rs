//! Starting, awaiting and inspecting runs, and transactional steps.

use std::assert_matches;

use onceward::testing::Sim;
use onceward::{Envelope, Inbox, Reject};
use onceward_workflow::*;

use crate::fixture::*;

fn make_counting_workflows() -> Workflows {
    register_main(async |ctx, input| Ok(increment(&ctx, "runs").await? + input))
}

#[test]
fn starting_an_id_again_keeps_the_first_run() -> TestResult {
    let (harness, id) = (Harness::new(make_counting_workflows()), parse_id("a"));
    harness.start("a", 10);
    assert_eq!(harness.apply(|tx| MAIN.start(tx, &id, &20))?, StartOutcome::Duplicate);
    assert_eq!((MAIN.run(&harness.engine, &id, &30)?, MAIN.wait(&harness.engine, &id)?), (11, 11));
    assert_eq!(harness.get_counter("runs"), 1);
    let error = harness.apply(|tx| CHILD.start(tx, &id, &0)).unwrap_err();
    assert_eq!(error.to_string(), r#"run "a" belongs to the workflow "main", expected "child""#);
    Ok(())
}

#[test]
fn a_start_commits_with_the_callers_transaction_or_not_at_all() -> TestResult {
    let inbox = || {
        Inbox::new("orders").on_any(|message, ctx| {
            MAIN.start(ctx, message.id(), &0)?;
            if message.id().as_str() == "bad" { Err(Reject::new("no").into()) } else { Ok(()) }
        })
    };
    let harness = Harness::with_builder(make_counting_workflows(), move |it| it.inbox(inbox()));
    for id in ["bad", "good"] {
        harness.apply(|tx| Ok(tx.send("orders", Envelope::new(parse_id(id), ""))?))?;
    }
    assert_matches!(harness.get_output("bad"), Err(Error::RunNotFound(_)));
    assert_eq!(harness.get_output("good")?, Some(1));
    Ok(())
}

#[test]
fn a_rejected_step_undoes_its_writes_and_sends_and_is_recorded() -> TestResult {
    let workflows = register_main(async |ctx, _| {
        increment(&ctx, "kept").await?;
        let step = ctx.transact::<()>("reserve", |tx| {
            tx.put(COUNTERS, "undone", &1)?;
            tx.send("pulled", Envelope::new(ctx.id(), ""))?;
            Err(Reject::new("out of stock").with_code(409).into())
        });
        let result = step.await;
        ctx.sleep(SECOND).await?;
        Ok(result.map(|()| 0)?)
    });
    let harness = Harness::with_builder(workflows, |it| it.inbox(Inbox::new("pulled").pull()));
    harness.start("a", 0);
    harness.sim.advance(2 * SECOND);
    let Err(Error::RunFailed { reject, .. }) = harness.get_output("a") else { panic!() };
    assert_eq!(
        (reject.reason(), reject.code()),
        (r#"step "reserve" was rejected: out of stock"#, 409)
    );
    assert_eq!((harness.get_counter("kept"), harness.get_counter("undone")), (1, 0));
    assert_eq!(harness.count_pending_work(), 0);
    Ok(())
}

#[test]
fn a_step_that_fails_otherwise_is_visible_and_is_retried() -> TestResult {
    let harness = Harness::new(register_main(async |ctx, _| {
        increment(&ctx, "before").await?;
        let read = ctx.transact("read", |tx| {
            tx.update(COUNTERS, "attempts", |count| *count += 1)?;
            Ok(tx.get(COUNTERS, "rate")?.ok_or("there is no rate")?)
        });
        Ok(read.await? + ctx.receive(NUMBER).await?)
    }));
    harness.start("a", 0);
    let message = harness.expect_suspension("a", SuspensionCause::StepFailed);
    assert_eq!(message, r#"step 1, transaction "read", failed: there is no rate"#);
    assert_eq!(harness.errors.take(), [format!("the run is suspended: {message}")]);
    harness.signal("a", 2);
    harness.sim.advance(HOUR);
    assert!((10..30).contains(&harness.errors.take().len()), "the retries back off");

    harness.engine.transact(|tx| tx.put(COUNTERS, "rate", &40))?;
    harness.sim.advance(HOUR);
    assert_eq!(harness.get_output("a")?, Some(42));
    assert_eq!((harness.get_counter("before"), harness.get_counter("attempts")), (1, 1));
    Ok(())
}

#[test]
fn time_and_random_numbers_are_the_same_in_each_replay() -> TestResult {
    let seen = SharedLog::new();
    let log = seen.clone();
    let harness = Harness::new(register_main(async move |ctx, _| {
        log.push((ctx.now().await?, ctx.generate_random().await?));
        ctx.sleep(DAY).await?;
        Ok(0)
    }));
    let started_at = harness.engine.now();
    harness.start("a", 0);
    harness.sim.advance(2 * DAY);
    harness.start("b", 0);
    let [first, replayed, other] = seen.take()[..] else { panic!() };
    assert_eq!((first, first.0), (replayed, started_at));
    assert_ne!(first.1, other.1);
    Ok(())
}

#[test]
fn runs_are_listed_by_status_in_pages_and_shown_with_their_history() -> TestResult {
    let harness = Harness::new(register_main(async |ctx, _| {
        increment(&ctx, "first").await?;
        Ok(ctx.receive(NUMBER).await?)
    }));
    for id in ["d", "b", "a", "c"] {
        harness.start(id, 7);
    }
    harness.signal("b", 1);
    let view = harness.engine.snapshot()?;
    let list_ids = |status, after: Option<&str>| {
        let runs = list_runs(&view, status, after.map(parse_id).as_ref()).unwrap();
        runs.map(|run| run.unwrap().id.to_string()).collect::<String>()
    };
    assert_eq!(list_ids(None, None), "abcd");
    assert_eq!(list_ids(None, Some("b")), "cd");
    assert_eq!(list_ids(Some(RunStatus::Running), None), "acd");
    assert_eq!(list_ids(Some(RunStatus::Running), Some("a")), "cd");
    assert_eq!(list_ids(Some(RunStatus::Completed), None), "b");
    assert_eq!(list_ids(Some(RunStatus::Suspended), Some("a")), "");
    assert_eq!(harness.get_run("a").waiting_for.unwrap().to_string(), r#"signal "number""#);

    let history = read_history(&view, &parse_id("b"), 1)?.collect::<Result<Vec<_>>>()?;
    let [first, wait, signal] = &history[..] else { panic!("{history:?}") };
    assert_matches!(&first.event, Event::StepStarted { step: 0, label, .. } if label.name == "first");
    assert_matches!(&wait.event, Event::StepStarted { step: 1, completion: None, .. });
    assert_eq!(
        signal.event,
        Event::SignalReceived { name: "number".into(), value: Value::encode(&1)? }
    );
    assert_eq!(read_history(&view, &parse_id("b"), 99)?.count(), 0);
    Ok(())
}

#[test]
fn a_passive_engine_controls_runs_without_their_code() -> TestResult {
    let workflows = register_main(async |ctx, _| Ok(ctx.receive(NUMBER).await?));
    let mut harness = Harness::new(workflows.clone());
    for id in ["signalled", "cancelled", "terminated"] {
        harness.start(id, 0);
    }
    harness.engine.close()?;
    let passive = harness.sim.builder(STORE).open_passive()?;
    passive.transact_with(|tx| {
        send_signal(tx, &parse_id("signalled"), "number", &Value::encode(&5)?)?;
        cancel_run(tx, &parse_id("cancelled"))?;
        MAIN.start(tx, &parse_id("started"), &0)?;
        NUMBER.send(tx, &parse_id("started"), &6)?;
        terminate_run(tx, &parse_id("terminated"), "by hand")
    })?;
    passive.close()?;

    // This is longer than the retry timeout of a send.
    harness.sim.advance(30 * DAY);
    harness.reopen(workflows);
    assert_eq!(
        (harness.get_output("signalled")?, harness.get_output("started")?),
        (Some(5), Some(6))
    );
    assert_matches!(harness.get_output("cancelled"), Err(Error::RunCancelled(_)));
    harness.sim.advance(8 * DAY);
    assert_no_workflow_state(&harness.engine);
    Ok(())
}

#[test]
fn a_call_that_does_not_apply_fails_and_names_the_cause() -> TestResult {
    let harness = Harness::new(register_main(async |ctx, _| Ok(ctx.receive(NUMBER).await?)));
    let (waiting, done) = (parse_id("waiting"), parse_id("done"));
    harness.start("waiting", 0);
    harness.start("done", 0);
    harness.signal("done", 1);
    let large = Workflow::<String, ()>::new("large");
    let errors = harness.apply(|tx| {
        Ok([
            NUMBER.send(tx, &parse_id("nobody"), &1),
            NUMBER.send(tx, &done, &1),
            Signal::new("").send(tx, &waiting, &1),
            cancel_run(tx, &done),
            terminate_run(tx, &done, ""),
            resume_run(tx, &waiting),
            remove_run(tx, &waiting),
            MAIN.start(tx, &parse_id(&"x".repeat(513)), &0).map(drop),
            large.start(tx, &parse_id("large"), &"x".repeat(Value::MAX_SIZE)).map(drop),
        ])
    })?;
    assert_eq!(
        errors.map(|result| result.unwrap_err().to_string()),
        [
            r#"there is no run with the id "nobody""#,
            r#"cannot signal run "done", because it is completed"#,
            "the signal name is empty",
            r#"cannot cancel run "done", because it is completed"#,
            r#"cannot terminate run "done", because it is completed"#,
            r#"cannot resume run "waiting", because it is running"#,
            r#"cannot remove run "waiting", because it is running"#,
            "the run id is 513 bytes, and the limit is 512",
            "the workflow value is 4194309 bytes, and the limit is 4194304",
        ]
    );
    assert_eq!(list_runs(&harness.engine.snapshot()?, None, None)?.count(), 2);
    Ok(())
}

#[test]
fn a_store_without_workflows_starts_none() -> TestResult {
    let (engine, id) = (Sim::new(1).builder(STORE).open()?, parse_id("a"));
    let result = engine.transact(|tx| Ok(MAIN.start(tx, &id, &0)))?;
    assert_matches!(result, Err(Error::NotInstalled));
    assert_matches!(MAIN.run(&engine, &id, &0), Err(Error::NotInstalled));
    assert_no_workflow_state(&engine);
    Ok(())
}

#[test]
fn invalid_options_fail_the_open() {
    let twice = make_counting_workflows().register(MAIN, async |_, _| Ok(0));
    for (workflows, expected) in [
        (twice, r#"two workflows are named "main""#),
        (Workflows::new().max_history_events(1), "`max_history_events` is 1"),
        (Workflows::new().max_concurrent_async_steps(0), "`max_concurrent_async_steps`"),
    ] {
        let error = workflows.install(Sim::new(1).builder(STORE)).open().unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn a_step_cannot_be_created_inside_another() -> TestResult {
    let harness = Harness::new(register_main(async |ctx, _| {
        let mut inner = None;
        ctx.transact("outer", |_| Ok(inner.replace(increment(&ctx, "inner")).is_some())).await?;
        Ok(inner.unwrap().await?)
    }));
    harness.start("a", 0);
    let error = harness.get_output("a").unwrap_err().to_string();
    assert!(error.contains("inside another step"), "{error}");
    assert_eq!(harness.get_counter("inner"), 0);
    Ok(())
}

#[test]
fn a_damaged_record_is_an_error() -> TestResult {
    let harness = Harness::new(register_main(async |ctx, _| Ok(ctx.receive(NUMBER).await?)));
    harness.start("a", 0);
    let history = onceward::ByteTable::new("onceward-workflow/history");
    let (key, row) = harness.engine.snapshot()?.range(history, ..)?.next_back().unwrap()?;
    for length in 0..row.len() {
        harness.engine.transact(|tx| tx.put(history, &key, &row[..length]))?;
        let view = harness.engine.snapshot()?;
        assert!(read_history(&view, &parse_id("a"), 0)?.any(|entry| entry.is_err()));
    }
    harness.signal("a", 1);
    harness.sim.advance(HOUR);
    let message = harness.expect_suspension("a", SuspensionCause::Aborted);
    assert!(message.contains("onceward-workflow/history"), "{message}");

    harness.engine.transact(|tx| tx.put(history, &key, &row))?;
    harness.apply(|tx| resume_run(tx, &parse_id("a")))?;
    assert_eq!(harness.get_output("a")?, Some(1));
    Ok(())
}
