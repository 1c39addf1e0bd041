//! Runs that meet other code than they started with.

use std::future::poll_fn;
use std::task::Poll;

use onceward_workflow::*;

use crate::fixture::*;

fn make_original() -> Workflows {
    register_main(async |ctx, _| {
        increment(&ctx, "reserve").await?;
        let number = ctx.receive(NUMBER).await?;
        increment(&ctx, "ship").await?;
        Ok(number + ctx.receive(NUMBER).await?)
    })
}

/// Asserts that `changed` suspends a run with `message`, and that the original code finishes it.
#[track_caller]
fn check_suspension(changed: Workflows, cause: SuspensionCause, message: &str) {
    let mut harness = Harness::new(make_original());
    harness.start("a", 0);
    harness.signal("a", 1);
    harness.reopen(changed);
    harness.signal("a", 2);
    assert_eq!(harness.expect_suspension("a", cause), message);
    assert_eq!(harness.errors.take(), [format!("the run is suspended: {message}")]);
    harness.apply(|tx| resume_run(tx, &parse_id("a"))).unwrap();
    assert_eq!(harness.expect_suspension("a", cause), message);

    harness.reopen(make_original());
    assert_eq!(harness.get_output("a").unwrap(), Some(3));
    assert_eq!(["reserve", "ship", "hold"].map(|name| harness.get_counter(name)), [1, 1, 0]);
}

#[test]
fn another_name_or_kind_suspends_the_run_and_names_both_steps() {
    check_suspension(
        register_main(async |ctx, _| Ok(increment(&ctx, "hold").await?)),
        SuspensionCause::Mismatch,
        r#"step 0 is recorded as transaction "reserve", but the code runs transaction "hold""#,
    );
    check_suspension(
        register_main(async |ctx, _| Ok(ctx.call_blocking("reserve", |_| Ok(0)).await?)),
        SuspensionCause::Mismatch,
        r#"step 0 is recorded as transaction "reserve", but the code runs external "reserve""#,
    );
}

#[test]
fn a_missing_step_suspends_the_run() {
    check_suspension(
        register_main(async |ctx, _| Ok(increment(&ctx, "reserve").await?)),
        SuspensionCause::Mismatch,
        r#"step 1 is recorded as signal "number", but the code returns"#,
    );
    let mut harness = Harness::new(register_main(async |ctx, _| {
        Ok(join(ctx.sleep(DAY), ctx.receive(NUMBER)).await.1?)
    }));
    harness.start("a", 0);
    harness.reopen(register_main(async |ctx, _| {
        ctx.sleep(DAY).await?;
        Ok(ctx.receive(NUMBER).await?)
    }));
    harness.signal("a", 1);
    assert_eq!(
        harness.expect_suspension("a", SuspensionCause::Mismatch),
        r#"step 1 is recorded as signal "number", but the code still waits for sleep"#
    );
}

#[test]
fn a_foreign_future_suspends_the_run_even_beside_a_step() {
    check_suspension(
        register_main(async |ctx, _| {
            increment(&ctx, "reserve").await?;
            std::future::pending().await
        }),
        SuspensionCause::ForeignFuture,
        "the code awaits a future that is not a step, after step 0, transaction \"reserve\", \
         where step 1 is recorded as signal \"number\"",
    );
    check_suspension(
        register_main(async |ctx, _| {
            increment(&ctx, "reserve").await?;
            let mut waker = None;
            let timer = poll_fn(|context| {
                waker = Some(context.waker().clone());
                Poll::<()>::Pending
            });
            select(ctx.receive(NUMBER), timer).await;
            Ok(0)
        }),
        SuspensionCause::ForeignFuture,
        "the code awaits a future that is not a step, after step 1, signal \"number\", \
         where step 2 is recorded as transaction \"ship\"",
    );
}

#[test]
fn a_panic_or_a_missing_workflow_suspends_the_run() {
    check_suspension(
        register_main(async |_, _| std::panic::resume_unwind(Box::new("a bug"))),
        SuspensionCause::Panic,
        r#"before its first step, where step 0 is recorded as transaction "reserve", the code panicked: a bug"#,
    );
    check_suspension(
        Workflows::new(),
        SuspensionCause::UnknownWorkflow,
        r#"this engine has no workflow named "main""#,
    );
}

#[test]
fn a_changed_type_suspends_the_run() -> TestResult {
    let changed_result = register_main(async |ctx, _| {
        Ok(ctx.transact("reserve", |_| Ok(String::new())).await?.len() as u64)
    });
    let changed_signal = register_main(async |ctx, _| {
        increment(&ctx, "reserve").await?;
        Ok(ctx.receive(Signal::<String>::new("number")).await?.len() as u64)
    });
    let changed_input =
        Workflows::new().register(Workflow::<String, ()>::new("main"), async |_, _| Ok(()));
    for (changed, prefix) in
        [(changed_result, "step 0"), (changed_signal, "step 1"), (changed_input, "the input")]
    {
        let mut harness = Harness::new(make_original());
        harness.start("a", 0);
        harness.signal("a", 1);
        harness.reopen(changed);
        harness.signal("a", 2);
        assert!(harness.expect_suspension("a", SuspensionCause::Codec).starts_with(prefix));
        harness.reopen(make_original());
        assert_eq!(harness.get_output("a")?, Some(3));
    }
    Ok(())
}

#[test]
fn a_marker_keeps_the_old_branch_only_for_runs_that_have_passed_it() -> TestResult {
    let mut harness = Harness::new(make_original());
    harness.start("passed", 0);
    harness.signal("passed", 1);
    harness.start("not-yet", 0);
    harness.reopen(register_main(async |ctx, _| {
        increment(&ctx, "reserve").await?;
        ctx.receive(NUMBER).await?;
        let is_new = ctx.is_patched("express").await?;
        increment(&ctx, if is_new { "express" } else { "ship" }).await?;
        ctx.receive(NUMBER).await?;
        Ok(is_new.into())
    }));
    harness.start("new", 0);
    for id in ["not-yet", "new", "passed", "not-yet", "new"] {
        harness.signal(id, 1);
    }
    assert_eq!(
        ["passed", "not-yet", "new"].map(|id| harness.get_output(id).unwrap()),
        [0, 1, 1].map(Some)
    );
    assert_eq!((harness.get_counter("ship"), harness.get_counter("express")), (1, 2));
    Ok(())
}

#[test]
fn a_marker_is_removed_in_two_releases() -> TestResult {
    let make_release = |release| {
        register_main(async move |ctx, _| {
            match release {
                1 => assert!(ctx.is_patched("express").await?),
                2 => ctx.deprecate_patch("express").await?,
                _ => {}
            }
            Ok(ctx.receive(NUMBER).await?)
        })
    };
    let mut harness = Harness::new(make_release(1));
    harness.start("first", 0);
    harness.reopen(make_release(2));
    harness.start("second", 0);
    harness.signal("first", 1);
    harness.reopen(make_release(3));
    harness.signal("second", 2);
    assert_eq!((harness.get_output("first")?, harness.get_output("second")?), (Some(1), Some(2)));
    Ok(())
}

#[test]
fn an_open_resumes_more_suspended_runs_than_one_batch_has() -> TestResult {
    let mut harness = Harness::new(Workflows::new());
    harness.apply(|tx| {
        (0..300).try_for_each(|index| MAIN.start(tx, &parse_id(&format!("{index}")), &0).map(drop))
    })?;
    harness.reopen(register_main(async |ctx, _| Ok(increment(&ctx, "runs").await?)));
    assert_eq!(harness.get_counter("runs"), 300);
    Ok(())
}

#[test]
fn a_run_that_crashes_the_process_is_suspended_until_it_is_resumed_by_hand() -> TestResult {
    let mut harness = Harness::new(Workflows::new());
    let (sim, crashes) = (harness.sim.clone(), SharedLog::new());
    let log = crashes.clone();
    let crashing = register_main(async move |_, _| {
        log.push(());
        sim.kill();
        Ok(0)
    });
    harness.reopen(crashing.clone());
    harness.start("a", 0);
    for _ in 0..12 {
        harness.reopen(crashing.clone());
        harness.sim.advance(60 * SECOND);
    }
    assert!(crashes.take().len() <= 8);
    harness.reopen(register_main(async |_, _| Ok(1)));
    assert!(harness.expect_suspension("a", SuspensionCause::Aborted).ends_with("poison"));
    harness.apply(|tx| resume_run(tx, &parse_id("a")))?;
    assert_eq!(harness.get_output("a")?, Some(1));
    Ok(())
}
