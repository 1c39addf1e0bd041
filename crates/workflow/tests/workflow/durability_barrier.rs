//! Nothing of a run leaves the engine before its commit is durable.

use std::assert_matches;
use std::time::Duration;

use onceward::testing::{Fault, Sim};
use onceward_workflow::*;

use crate::fixture::*;

#[test]
fn no_result_reaches_a_caller_if_its_sync_fails() -> TestResult {
    let workflows = register_main(async |ctx, hours| {
        if hours > 0 {
            ctx.sleep(HOUR).await?;
        }
        Ok(increment(&ctx, "runs").await?)
    });
    let mut harness = Harness::new(workflows.clone());
    harness.start("watched", 1);
    let watch = harness.apply(|tx| MAIN.watch(tx, &parse_id("watched")))?;
    harness.sim.advance(HOUR - SECOND);
    harness.sim.disk().fail(Fault::Sync, "journal", 0);
    harness.sim.advance(2 * SECOND);
    assert_matches!(watch.wait(), Err(Error::Engine(_)));

    harness.reopen(workflows);
    harness.sim.disk().fail(Fault::Sync, "journal", 0);
    let result = MAIN.run(&harness.engine, &parse_id("inline"), &0);
    assert_matches!(result, Err(Error::Engine(onceward::Error::OutcomeUnknown(_))));
    Ok(())
}

#[test]
fn a_result_and_an_external_step_wait_for_the_sync() -> TestResult {
    let calls = SharedLog::new();
    let log = calls.clone();
    let workflows = register_main(async move |ctx, has_call| {
        let number = ctx.receive(NUMBER).await?;
        if has_call == 1 {
            ctx.call_blocking("call", move |_| {
                log.push(());
                Ok(())
            })
            .await?;
        }
        Ok(number)
    });
    let (sim, plain, calling) = (Sim::new(1), parse_id("plain"), parse_id("calling"));
    let engine = workflows.install(sim.threaded_builder(STORE)).open()?;
    let [plain_watch, calling_watch] = engine.transact_with(|tx| {
        MAIN.start(tx, &plain, &0)?;
        MAIN.start(tx, &calling, &1)?;
        Ok::<_, Error>([MAIN.watch(tx, &plain)?, MAIN.watch(tx, &calling)?])
    })?;
    engine.wait_idle(TEST_TIMEOUT)?;

    // The signals are durable before the stall, so the commits that they cause are the stalled ones.
    engine.pause("onceward-workflow/runs")?;
    engine.transact_with(|tx| NUMBER.send(tx, &plain, &1).and(NUMBER.send(tx, &calling, &2)))?;
    let stall = sim.disk().stall_syncs("journal");
    std::thread::scope(|scope| {
        scope.spawn(|| engine.resume("onceward-workflow/runs").unwrap());
        // A transaction reads commits that are not durable yet.
        let read_unsynced = |id| {
            let mut run = None;
            drop(engine.submit(|tx| Ok(run.replace(get_run(tx, id).unwrap().unwrap()))).unwrap());
            run.unwrap()
        };
        let deadline = std::time::Instant::now() + TEST_TIMEOUT;
        while !read_unsynced(&plain).status.is_finished() || read_unsynced(&calling).event_count < 4
        {
            assert!(std::time::Instant::now() < deadline, "the runs did not advance");
            std::thread::yield_now();
        }
        let early = plain_watch.wait_timeout(Duration::from_millis(50));
        assert_matches!(early, Err(Error::Engine(onceward::Error::TimedOut)));
        assert_eq!(MAIN.get_output(&engine.snapshot().unwrap(), &plain).unwrap(), None);
        assert_eq!(calls.take().len(), 0);
        drop(stall);
    });
    assert_eq!((plain_watch.wait()?, calling_watch.wait()?, calls.take().len()), (1, 2, 1));
    Ok(())
}
