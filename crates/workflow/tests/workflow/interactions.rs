//! Features that meet: limits and signals, reused ids, nested runs, cancellation between commits.

use std::sync::{Arc, Barrier, mpsc};
use std::time::Duration;

use onceward::{Backoff, Engine};
use onceward_workflow::*;

use crate::fixture::*;

#[test]
fn a_wait_for_a_signal_that_cannot_fit_suspends_the_run() -> TestResult {
    let workflows =
        register_main(async |ctx, _| Ok(ctx.receive(NUMBER).await? + ctx.receive(NUMBER).await?));
    let mut harness = Harness::new(workflows.clone().max_history_events(4));
    harness.start("a", 0);
    harness.signal("a", 1);
    harness.expect_suspension("a", SuspensionCause::HistoryLimit);
    harness.reopen(workflows);
    harness.signal("a", 2);
    assert_eq!(harness.get_output("a")?, Some(3));
    Ok(())
}

#[test]
fn removing_a_run_leaves_one_whose_id_is_its_idempotency_key() -> TestResult {
    let keys = SharedLog::new();
    let log = keys.clone();
    let harness = Harness::new(register_main(async move |ctx, days| {
        ctx.sleep(DAY * days as u32).await?;
        let record_key = move |attempt: Attempt| {
            log.push(attempt.idempotency_key().to_string());
            Ok(days)
        };
        Ok(ctx.call_blocking("record", record_key).await?)
    }));
    harness.start("a", 0);
    let key = keys.take().remove(0);
    harness.start(&key, 1);
    harness.apply(|tx| remove_run(tx, &parse_id("a")))?;
    harness.sim.advance(DAY + SECOND);
    assert_eq!(harness.get_output(&key)?, Some(1));
    Ok(())
}

#[test]
fn a_derived_id_differs_after_an_id_is_reused_or_a_run_continues() -> TestResult {
    let workflows = register_main(async |ctx, remaining| {
        ctx.run_child(CHILD, &ctx.derive_id("child")?, &0).await?;
        if remaining == 0 { Ok(0) } else { ctx.continue_as_new(MAIN, &(remaining - 1)).await }
    });
    let harness = Harness::new(
        workflows.register(CHILD, async |ctx, _| Ok(increment(&ctx, "children").await?)),
    );
    for _ in 0..2 {
        harness.start("a", 1);
        harness.apply(|tx| remove_run(tx, &parse_id("a")))?;
    }
    assert_eq!(harness.get_counter("children"), 4);
    Ok(())
}

#[test]
fn a_cancellation_reaches_a_branch_that_is_between_two_commits() -> TestResult {
    let workflows = register_main(async |ctx, _| {
        let busy_branch = async {
            for _ in 0..5 {
                increment(&ctx, "steps").await?;
            }
            ctx.sleep(DAY).await
        };
        let (first, second) = join(ctx.sleep(DAY), busy_branch).await;
        Ok(u64::from(first.is_err()) + u64::from(second.is_err()))
    });
    let harness = Harness::new(workflows.max_steps_per_commit(1));
    harness.apply(|tx| {
        MAIN.start(tx, &parse_id("a"), &0)?;
        cancel_run(tx, &parse_id("a"))
    })?;
    assert_eq!(harness.get_output("a")?, Some(2));
    Ok(())
}

#[test]
fn a_run_that_cancels_itself_is_interrupted_only_once() -> TestResult {
    let harness = Harness::new(register_main(async |ctx, _| {
        ctx.transact("cancel", |tx| Ok(cancel_run(tx, ctx.id())?)).await?;
        ctx.sleep(DAY).await.unwrap_err();
        Ok(u64::from(ctx.sleep(SECOND).await.is_ok()))
    }));
    let id = parse_id("a");
    harness.engine.transact_with(|tx| MAIN.start(tx, &id, &0))?;
    while harness.get_run("a").waiting_for.is_none() {
        harness.sim.step();
    }
    harness.cancel("a");
    harness.sim.advance(2 * SECOND);
    assert_eq!(harness.get_output("a")?, Some(1));
    Ok(())
}

#[test]
fn a_marker_keeps_its_answer_for_the_whole_run() -> TestResult {
    let mut harness = Harness::new(register_main(async |ctx, _| Ok(ctx.receive(NUMBER).await?)));
    harness.start("a", 0);
    harness.reopen(register_main(async |ctx, _| {
        let before = ctx.is_patched("change").await?;
        ctx.receive(NUMBER).await?;
        Ok(u64::from(before) + u64::from(ctx.is_patched("change").await?))
    }));
    harness.signal("a", 0);
    assert_eq!(harness.get_output("a")?, Some(0));
    Ok(())
}

#[test]
fn a_blocking_step_that_never_returns_takes_three_threads() -> TestResult {
    const MILLISECOND: Duration = Duration::from_millis(1);
    let (root, release) = (tempfile::tempdir()?, Arc::new(Barrier::new(4)));
    let (barrier, (call_sender, calls)) = (release.clone(), mpsc::channel());
    let workflows = register_main(async move |ctx, _| {
        let policy = RetryPolicy::default()
            .attempt_timeout(50 * MILLISECOND)
            .backoff(Backoff::new(MILLISECOND, MILLISECOND))
            .max_attempts(20);
        let hang = move |_| {
            call_sender.send(())?;
            barrier.wait();
            Ok(0)
        };
        Ok(ctx.with_policy(policy).call_blocking("hang", hang).await?)
    });
    let engine = workflows.install(Engine::builder(root.path())).open()?;
    let error = MAIN.run(&engine, &parse_id("a"), &0).unwrap_err();
    // An attempt can time out before its thread has entered the closure.
    for _ in 0..3 {
        calls.recv_timeout(TEST_TIMEOUT)?;
    }
    assert_eq!(calls.try_iter().count(), 0, "{error}");
    release.wait();
    Ok(())
}

#[test]
fn a_child_has_the_same_idempotency_keys_in_a_restored_copy() -> TestResult {
    let keys = SharedLog::new();
    let log = keys.clone();
    let workflows = register_main(async |ctx, _| {
        ctx.sleep(SECOND).await?;
        Ok(ctx.run_child(CHILD, &ctx.derive_id("child")?, &0).await?)
    });
    let workflows = workflows.register(CHILD, async move |ctx, _| {
        let record_key = move |attempt: Attempt| {
            log.push(attempt.idempotency_key().clone());
            Ok(0)
        };
        Ok(ctx.call_blocking("record", record_key).await?)
    });
    let harness = Harness::new(workflows.clone());
    harness.start("a", 0);
    harness.engine.backup("copy")?;
    let _copy = workflows.install(harness.sim.builder("copy")).open()?;
    harness.sim.advance(2 * SECOND);
    let keys = keys.take();
    assert_eq!(keys, [keys[0].clone(), keys[0].clone()]);
    Ok(())
}

#[test]
fn a_discarded_signal_that_fills_the_history_suspends_the_run() -> TestResult {
    let workflows = register_main(async |ctx, _| Ok(ctx.receive(NUMBER).await?));
    let mut harness = Harness::new(workflows.clone().max_history_events(4));
    harness.start("a", 0);
    harness.apply(|tx| Signal::new("number").send(tx, &parse_id("a"), &"seven".to_owned()))?;
    harness.expect_suspension("a", SuspensionCause::HistoryLimit);
    harness.reopen(workflows);
    harness.signal("a", 7);
    assert_eq!(harness.get_output("a")?, Some(7));
    Ok(())
}

#[test]
fn a_step_that_is_dropped_before_a_suspension_ends() -> TestResult {
    let harness = Harness::new(register_main(async |ctx, _| {
        let call = ctx.call("hang", async |_| std::future::pending::<Result<(), _>>().await);
        let kept_timer = ctx.sleep(HOUR);
        select(join(call, ctx.sleep(DAY)), ctx.sleep(SECOND)).await;
        increment(&ctx, "steps").await?;
        ctx.transact("read", |tx| Ok(tx.get(COUNTERS, "rate")?.ok_or("there is no rate")?)).await?;
        kept_timer.await?;
        Ok(0)
    }));
    harness.start("a", 0);
    harness.sim.advance(2 * SECOND);
    harness.expect_suspension("a", SuspensionCause::StepFailed);
    harness.apply(|tx| Ok(tx.put(COUNTERS, "rate", &1)?))?;
    harness.sim.advance(10 * SECOND);
    assert_eq!(
        (harness.get_run("a").status, harness.count_pending_work()),
        (RunStatus::Running, 1)
    );
    harness.sim.advance(HOUR);
    assert_eq!(harness.get_output("a")?, Some(0));
    Ok(())
}
