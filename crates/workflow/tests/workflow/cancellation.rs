//! Cancellation and termination.

use std::assert_matches;

use onceward::Failure;
use onceward_workflow::*;

use crate::fixture::*;

/// Waits for a child, if `depth` is above 0, and for a timer. Compensates if that fails.
async fn wait_and_compensate(ctx: Context, depth: u64) -> Result<u64, Failure> {
    let child = async {
        if depth == 0 {
            return Ok(0);
        }
        ctx.run_child(MAIN, &ctx.id().child("child")?, &(depth - 1)).await
    };
    let (child, sleep) = join(child, ctx.sleep(30 * DAY)).await;
    if sleep.is_err() {
        ctx.run_child(CHILD, &ctx.id().child("refund")?, &0).await?;
    }
    Ok(sleep.and(child)?)
}

fn open_family() -> Harness {
    let harness =
        Harness::new(register_main(wait_and_compensate).register(CHILD, async |ctx, _| {
            ctx.sleep(HOUR).await?;
            Ok(increment(&ctx, "refunds").await?)
        }));
    harness.start("a", 2);
    harness
}

#[test]
fn cancellation_interrupts_every_wait_once_and_passes_to_children() -> TestResult {
    let harness = open_family();
    harness.cancel("a");
    assert_eq!(
        (harness.get_run("a").status, harness.get_run("a").is_cancel_requested),
        (RunStatus::Running, true)
    );
    harness.cancel("a");
    harness.sim.advance(2 * HOUR);
    for id in ["a", "a/child", "a/child/child"] {
        assert_matches!(harness.get_output(id), Err(Error::RunCancelled(_)));
    }
    assert_eq!((harness.get_counter("refunds"), harness.count_pending_work()), (3, 0));
    Ok(())
}

#[test]
fn termination_runs_no_more_code_and_ends_the_descendants() -> TestResult {
    let (harness, id) = (open_family(), parse_id("a"));
    let watch = harness.apply(|tx| MAIN.watch(tx, &id))?;
    harness.apply(|tx| terminate_run(tx, &id, "by hand"))?;
    assert_eq!(watch.wait().unwrap_err().to_string(), r#"run "a" was terminated: by hand"#);
    assert_eq!(harness.get_run("a/child/child").status, RunStatus::Terminated);
    assert_eq!(harness.count_pending_work(), 0);
    harness.sim.advance(8 * DAY);
    assert_eq!(harness.get_counter("refunds"), 0);
    assert_no_workflow_state(&harness.engine);
    Ok(())
}

#[test]
fn a_parent_sees_that_its_child_alone_was_cancelled_or_terminated() -> TestResult {
    let parent =
        register_main(async |ctx, _| Ok(ctx.run_child(CHILD, &ctx.id().child("c")?, &0).await?));
    let harness =
        Harness::new(parent.register(CHILD, async |ctx, _| Ok(ctx.receive(NUMBER).await?)));
    harness.start("a", 0);
    harness.start("b", 0);
    harness.cancel("a/c");
    harness.apply(|tx| terminate_run(tx, &parse_id("b/c"), "stuck"))?;
    assert_eq!(
        ["a", "b"].map(|id| harness.get_output(id).unwrap_err().to_string()),
        [
            r#"run "a" failed: run "a/c" was cancelled"#,
            r#"run "b" failed: run "b/c" was terminated: stuck"#
        ]
    );
    Ok(())
}

#[test]
fn cancellation_skips_transactional_steps_and_an_interrupted_step_can_be_awaited_again()
-> TestResult {
    let workflows = register_main(async |ctx, _| {
        for _ in 0..5 {
            increment(&ctx, "steps").await?;
        }
        let mut signal = ctx.receive(NUMBER);
        assert_matches!((&mut signal).await, Err(Error::Cancelled));
        Ok(signal.await?)
    });
    let (harness, id) = (Harness::new(workflows.max_steps_per_commit(1)), parse_id("a"));
    harness.apply(|tx| MAIN.start(tx, &id, &0).and_then(|_| cancel_run(tx, &id)))?;
    harness.signal("a", 3);
    assert_eq!((harness.get_output("a")?, harness.get_counter("steps")), (Some(3), 5));
    Ok(())
}

#[test]
fn a_run_that_terminates_itself_stops_at_that_step() -> TestResult {
    let harness = Harness::new(register_main(async |ctx, _| {
        let _timer = ctx.sleep(DAY);
        ctx.transact("stop", |tx| Ok(terminate_run(tx, ctx.id(), "done")?)).await?;
        Ok(increment(&ctx, "after").await?)
    }));
    harness.start("a", 0);
    assert_eq!(
        (harness.get_run("a").status, harness.get_counter("after")),
        (RunStatus::Terminated, 0)
    );
    harness.sim.advance(8 * DAY);
    assert_no_workflow_state(&harness.engine);
    Ok(())
}

#[test]
fn a_run_that_replaces_itself_leaves_the_new_run_intact() -> TestResult {
    let harness = Harness::new(register_main(async |ctx, input| {
        if input == 0 {
            let replace = ctx.transact("replace", |tx| {
                terminate_run(tx, ctx.id(), "replaced")?;
                remove_run(tx, ctx.id())?;
                Ok(MAIN.start(tx, ctx.id(), &7).map(drop)?)
            });
            replace.await?;
        }
        increment(&ctx, "after").await?;
        Ok(input)
    }));
    harness.start("a", 0);
    assert_eq!((harness.get_output("a")?, harness.get_counter("after")), (Some(7), 1));
    harness.sim.advance(8 * DAY);
    assert_no_workflow_state(&harness.engine);
    Ok(())
}
