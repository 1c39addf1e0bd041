//! Workflows on real threads and an async runtime.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use onceward::{Backoff, Engine};
use onceward_workflow::*;

use crate::fixture::*;

#[tokio::test]
async fn a_result_is_awaited_and_async_steps_use_the_runtime() -> TestResult {
    let workflows = register_main(async |ctx, input| {
        if input == 0 {
            tokio::time::sleep(SECOND).await;
        }
        let double = |number: u64| {
            ctx.call("double", async move |_| {
                tokio::time::sleep(Duration::from_millis(1)).await;
                Ok(number * 2)
            })
        };
        let (left, right) = join(double(input), double(1)).await;
        Ok(double(left? + right?).await?)
    });
    let (directory, runtime) = (tempfile::tempdir()?, tokio::runtime::Handle::current());
    let builder = workflows.install(Engine::builder(directory.path()));
    let engine = builder.spawner(move |task| runtime.spawn(task)).open()?;
    assert_eq!(MAIN.run_async(&engine, &parse_id("a"), &10).await?, 44);
    assert_eq!(MAIN.wait_async(&engine, &parse_id("a")).await?, 44);

    let foreign = parse_id("foreign");
    let run = MAIN.run_async(&engine, &foreign, &0);
    assert!(tokio::time::timeout(Duration::from_millis(1), run).await.is_err());
    let run = engine.transact_with_async(|tx| get_run(tx, &foreign)).await?.unwrap();
    assert_eq!(run.suspension.unwrap().cause, SuspensionCause::ForeignFuture);
    Ok(tokio::task::spawn_blocking(move || engine.close()).await??)
}

#[test]
fn an_async_step_without_a_spawner_suspends_its_run() -> TestResult {
    let workflows = register_main(async |ctx, _| Ok(ctx.call("call", async |_| Ok(1)).await?));
    let (directory, id) = (tempfile::tempdir()?, parse_id("a"));
    let engine = workflows.install(Engine::builder(directory.path())).open()?;
    let watch =
        engine.transact_with(|tx| MAIN.start(tx, &id, &0).and_then(|_| MAIN.watch(tx, &id)))?;
    engine.wait_idle(TEST_TIMEOUT)?;
    let suspension = get_run(&engine.snapshot()?, &id)?.unwrap().suspension.unwrap();
    assert!(suspension.message.contains("needs a `spawner`"), "{suspension:?}");
    engine.close()?;
    assert!(matches!(watch.wait(), Err(Error::Engine(onceward::Error::Closed))));
    Ok(())
}

#[test]
fn the_late_result_of_a_blocking_attempt_is_ignored() -> TestResult {
    let workflows = register_main(async |ctx, _| {
        let backoff = Backoff::new(Duration::from_millis(1), SECOND);
        let policy =
            RetryPolicy::default().attempt_timeout(Duration::from_millis(100)).backoff(backoff);
        let call = ctx.with_policy(policy).call_blocking("slow", |attempt| {
            if attempt.number() == 1 {
                assert!(attempt.cancellation().wait_timeout(TEST_TIMEOUT));
            }
            Ok(attempt.number().into())
        });
        Ok(call.await?)
    });
    let directory = tempfile::tempdir()?;
    let engine = workflows.install(Engine::builder(directory.path())).open()?;
    assert!(MAIN.run(&engine, &parse_id("a"), &0)? >= 2);
    Ok(())
}

#[test]
fn contended_runs_commit_each_step_once_and_call_each_external_step_once() -> TestResult {
    let call_count = Arc::new(AtomicU64::new(0));
    let counter = call_count.clone();
    let workflows = register_main(async move |ctx, _| {
        let branch = async |_| {
            let counter = counter.clone();
            ctx.call_blocking("call", move |_| Ok(counter.fetch_add(1, Ordering::Relaxed))).await?;
            increment(&ctx, "hot").await
        };
        join_all((0..20).map(branch)).await.into_iter().collect::<Result<Vec<_>>>()?;
        Ok(0)
    });
    let directory = tempfile::tempdir()?;
    let engine = workflows.install(Engine::builder(directory.path())).open()?;
    std::thread::scope(|scope| {
        for index in 0..8 {
            // Two callers share each id.
            let (engine, id) = (&engine, parse_id(&format!("run-{}", index / 2)));
            scope.spawn(move || MAIN.run(engine, &id, &0).unwrap());
        }
    });
    assert_eq!(
        (engine.snapshot()?.get(COUNTERS, "hot")?, call_count.load(Ordering::Relaxed)),
        (Some(80), 80)
    );
    Ok(())
}

#[test]
fn signals_that_arrive_during_activations_cause_no_replay() -> TestResult {
    let replay_count = Arc::new(AtomicU64::new(0));
    let counter = replay_count.clone();
    let workflows = register_main(async move |ctx, count| {
        counter.fetch_add(1, Ordering::Relaxed);
        for expected in 0..count {
            assert_eq!(ctx.receive(NUMBER).await?, expected);
        }
        Ok(count)
    });
    let (directory, id) = (tempfile::tempdir()?, parse_id("a"));
    let engine = workflows.install(Engine::builder(directory.path())).open()?;
    engine.transact_with(|tx| MAIN.start(tx, &id, &1000))?;
    for number in 0..1000 {
        drop(engine.submit(|tx| Ok(NUMBER.send(tx, &id, &number)))?);
    }
    assert_eq!(engine.transact_with(|tx| MAIN.watch(tx, &id))?.wait_timeout(TEST_TIMEOUT)?, 1000);
    let replay_count = replay_count.load(Ordering::Relaxed);
    assert!(replay_count < 30, "{replay_count} replays");
    Ok(())
}
