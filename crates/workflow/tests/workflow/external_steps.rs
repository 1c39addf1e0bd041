//! External steps: their keys, retries and timeouts.

use std::assert_matches;

use onceward::{Backoff, Failure, Reject};
use onceward_workflow::*;

use crate::fixture::*;

/// Creates a blocking step if `mode` is 0, and otherwise an async one.
fn call_in_mode(
    ctx: &Context,
    mode: u64,
    call: impl Fn(Attempt) -> Result<u64, Failure> + Clone + Send + Sync + 'static,
) -> Step<u64> {
    match mode {
        0 => ctx.call_blocking("charge", call),
        _ => ctx.call("charge", async move |attempt| call(attempt)),
    }
}

#[test]
fn attempts_share_one_key_across_errors_panics_and_crashes() -> TestResult {
    for mode in [0, 1] {
        let attempts = SharedLog::new();
        let log = attempts.clone();
        let workflows = register_main(async move |ctx, mode| {
            let charge = move |attempt: Attempt| {
                log.push((attempt.idempotency_key().clone(), attempt.number()));
                match attempt.number() {
                    1 => Err("no route".into()),
                    2 => std::panic::resume_unwind(Box::new("the client is broken")),
                    number => Ok(number.into()),
                }
            };
            Ok(call_in_mode(&ctx, mode, charge.clone()).await?
                + call_in_mode(&ctx, mode, charge).await?)
        });
        let mut harness = Harness::new(workflows.clone());
        harness.start("a", mode);
        assert_eq!(harness.get_run("a").last_error.as_deref(), Some("no route"));
        assert_eq!(harness.errors.take(), ["no route"]);
        harness.sim.crash();
        harness.reopen(workflows);
        harness.sim.advance(HOUR);

        assert_eq!((harness.get_output("a")?, harness.get_run("a").last_error), (Some(6), None));
        let (mut keys, numbers): (Vec<_>, Vec<_>) = attempts.take().into_iter().unzip();
        keys.dedup();
        assert_eq!((keys.len(), numbers), (2, vec![1, 2, 3, 1, 2, 3]));
        assert_eq!(harness.engine.stats().dead, 0);
    }
    Ok(())
}

#[test]
fn a_rejection_is_not_retried_and_the_policy_ends_other_retries() -> TestResult {
    for mode in [0, 1] {
        let attempts = SharedLog::new();
        let log = attempts.clone();
        let harness = Harness::new(register_main(async move |ctx, mode| {
            let rejected = call_in_mode(&ctx, mode, |_| Err(Reject::new("declined").into())).await;
            assert_matches!(rejected, Err(Error::Rejected { reject, .. }) if reject.reason() == "declined");
            let fail = move |attempt: Attempt| {
                log.push(attempt.number());
                Err("no route".into())
            };
            let policy = RetryPolicy::default().backoff(Backoff::new(HOUR, HOUR));
            let by_count =
                call_in_mode(&ctx.with_policy(policy.max_attempts(2)), mode, fail.clone()).await;
            assert_matches!(by_count, Err(Error::Unconfirmed { .. }));
            Ok(call_in_mode(&ctx.with_policy(policy.retry_timeout(HOUR + SECOND)), mode, fail)
                .await?)
        }));
        harness.start("a", mode);
        harness.sim.advance(HOUR / 2);
        assert_eq!(attempts.take(), [1]);
        harness.sim.advance(DAY);
        assert_eq!(attempts.take(), [2, 1, 2, 3]);
        let error = harness.get_output("a").unwrap_err().to_string();
        assert!(error.ends_with("attempt 3, the last, failed: no route"), "{error}");
    }
    Ok(())
}

#[test]
fn an_attempt_times_out_by_its_own_policy() -> TestResult {
    let mut harness = Harness::new(Workflows::new());
    let sim = harness.sim.clone();
    harness.reopen(register_main(async move |ctx, timeout_hours| {
        let policy = RetryPolicy::default().attempt_timeout(timeout_hours as u32 * HOUR);
        let call = async move |_| {
            sim.sleep(2 * HOUR).await;
            Ok(7)
        };
        Ok(ctx.with_policy(policy.max_attempts(2)).call("slow", call).await?)
    }));
    for (id, timeout_hours) in [("zero", 0), ("short", 1), ("long", 3)] {
        harness.start(id, timeout_hours);
    }
    harness.sim.advance(3 * HOUR);
    assert_eq!(harness.get_output("long")?, Some(7));
    let error = harness.get_output("short").unwrap_err().to_string();
    assert!(error.ends_with("attempt 2, the last, failed: the attempt timed out"), "{error}");
    assert!(
        harness
            .expect_suspension("zero", SuspensionCause::StepFailed)
            .contains("`attempt_timeout`")
    );
    Ok(())
}

#[test]
fn a_dropped_step_is_not_attempted_again() -> TestResult {
    let attempts = SharedLog::new();
    let log = attempts.clone();
    let harness = Harness::new(register_main(async move |ctx, mode| {
        let call = call_in_mode(&ctx, mode, move |_| {
            log.push(());
            Err("no route".into())
        });
        assert_matches!(select(call, ctx.sleep(10 * SECOND)).await, Either::Right(_));
        Ok(ctx.receive(NUMBER).await?)
    }));
    harness.start("blocking", 0);
    harness.start("async", 1);
    harness.sim.advance(11 * SECOND);
    assert_eq!((attempts.take().len(), harness.count_pending_work()), (8, 0));
    Ok(())
}

#[test]
fn an_attempt_waits_while_its_run_is_suspended_and_then_uses_the_fixed_code() -> TestResult {
    let mut harness = Harness::new(register_main(async |ctx, _| {
        Ok(ctx.call_blocking("charge", |_| Err("no route".into())).await?)
    }));
    harness.start("a", 0);
    harness.reopen(Workflows::new());
    harness.sim.advance(HOUR);
    harness.expect_suspension("a", SuspensionCause::UnknownWorkflow);
    assert_eq!(harness.count_pending_work(), 0);

    harness.reopen(register_main(async |ctx, _| {
        Ok(ctx.call("charge", async |attempt: Attempt| Ok(attempt.number().into())).await?)
    }));
    assert_eq!(harness.get_output("a")?, Some(2));
    Ok(())
}

#[test]
fn a_result_that_cannot_be_recorded_is_not_retried() -> TestResult {
    let harness = Harness::new(register_main(async |ctx, _| {
        ctx.call_blocking("nested", |_| Ok(Some(None::<u8>))).await?;
        Ok(0)
    }));
    harness.start("a", 0);
    let error = harness.get_output("a").unwrap_err().to_string();
    assert!(error.contains("its result cannot be recorded"), "{error}");
    Ok(())
}

#[test]
fn a_crash_in_the_code_after_a_call_aborts_the_run_and_keeps_the_result() -> TestResult {
    for mode in [0, 1] {
        let (mut harness, calls) = (Harness::new(Workflows::new()), SharedLog::new());
        let sim = harness.sim.clone();
        let make_workflows = |has_crash: bool| {
            let (sim, log) = (sim.clone(), calls.clone());
            register_main(async move |ctx, mode| {
                let charge = move |_| {
                    log.push(());
                    Ok(7)
                };
                let receipt = call_in_mode(&ctx, mode, charge).await?;
                if has_crash {
                    sim.kill();
                }
                Ok(receipt)
            })
        };
        harness.reopen(make_workflows(true));
        harness.start("a", mode);
        for _ in 0..12 {
            harness.reopen(make_workflows(true));
            harness.sim.advance(60 * SECOND);
        }
        harness.reopen(make_workflows(false));
        harness.expect_suspension("a", SuspensionCause::Aborted);
        harness.apply(|tx| resume_run(tx, &parse_id("a")))?;
        assert_eq!(harness.get_output("a")?, Some(7));
        // The first crash loses the commit that an async result shares with the code after it.
        assert_eq!(calls.take().len() as u64, 1 + mode);
    }
    Ok(())
}
