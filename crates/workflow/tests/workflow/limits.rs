//! The cache, the history limit, continue-as-new and retention.

use std::assert_matches;
use std::sync::Arc;

use onceward_workflow::*;

use crate::fixture::*;

#[test]
fn a_long_run_is_not_replayed_at_each_step() -> TestResult {
    let replays = SharedLog::new();
    let log = replays.clone();
    let harness = Harness::new(register_main(async move |ctx, _| {
        log.push(());
        for _ in 0..200 {
            increment(&ctx, "steps").await?;
            ctx.call_blocking("call", |_| Ok(())).await?;
            ctx.sleep(SECOND).await?;
        }
        Ok(0)
    }));
    harness.start("a", 0);
    harness.sim.advance(HOUR);
    assert_eq!(harness.get_counter("steps"), 200);
    assert!(replays.take().len() < 10);
    Ok(())
}

#[test]
fn the_cache_keeps_its_bounds() -> TestResult {
    for (max_run_count, max_bytes, expected_count) in [(3, u64::MAX, 3), (100, 7000, 2), (0, 0, 0)]
    {
        let local = Arc::new(());
        let weak = Arc::downgrade(&local);
        let workflows = register_main(async move |ctx, _| {
            let _local = weak.upgrade();
            for _ in 0..40 {
                increment(&ctx, "steps").await?;
            }
            Ok(ctx.receive(NUMBER).await?)
        });
        let harness =
            Harness::new(workflows.max_cached_runs(max_run_count).max_cached_bytes(max_bytes));
        let ids = ["a", "b", "c", "d", "e"];
        ids.iter().for_each(|id| harness.start(id, 0));
        assert_eq!(Arc::strong_count(&local) - 1, expected_count);
        harness.apply(|tx| terminate_run(tx, &parse_id("e"), ""))?;
        ids[..4].iter().for_each(|id| harness.signal(id, 1));
        assert_eq!((Arc::strong_count(&local), harness.get_counter("steps")), (1, 200));
    }
    Ok(())
}

#[test]
fn a_full_history_suspends_the_run_until_the_limit_is_raised() -> TestResult {
    let workflows = register_main(async |ctx, _| {
        for _ in 0..20 {
            increment(&ctx, "steps").await?;
        }
        Ok(0)
    });
    for limited in
        [workflows.clone().max_history_events(10), workflows.clone().max_history_bytes(690)]
    {
        let mut harness = Harness::new(limited);
        harness.start("a", 0);
        let message = harness.expect_suspension("a", SuspensionCause::HistoryLimit);
        assert!(
            message.starts_with(
                r#"step 9, transaction "steps", does not fit in a history of 10 events"#
            ),
            "{message}"
        );
        assert_matches!(
            harness.apply(|tx| NUMBER.send(tx, &parse_id("a"), &1)),
            Err(Error::HistoryFull(_))
        );
        harness.reopen(workflows.clone());
        assert_eq!((harness.get_output("a")?, harness.get_counter("steps")), (Some(0), 20));
    }
    Ok(())
}

#[test]
fn steps_that_together_exceed_the_transaction_limit_still_commit() -> TestResult {
    const BLOBS: onceward::Table<u8, [u8], onceward::Raw> = onceward::Table::new("blobs");
    let harness = Harness::new(register_main(async |ctx, _| {
        for key in 0..3 {
            ctx.transact("put", |tx| Ok(tx.put(BLOBS, &key, &vec![key; 22 << 20])?)).await?;
        }
        Ok(3)
    }));
    harness.start("a", 0);
    harness.sim.advance(2 * SECOND);
    assert_eq!(harness.get_output("a")?, Some(3));
    Ok(())
}

#[test]
fn continue_as_new_keeps_the_id_the_signals_and_the_callers() -> TestResult {
    let keys = SharedLog::new();
    let log = keys.clone();
    let workflows = register_main(async move |ctx, digits| {
        let _timer = ctx.sleep(DAY);
        let log_key = move |attempt: Attempt| {
            log.push(attempt.idempotency_key().clone());
            Ok(())
        };
        ctx.call_blocking("call", log_key).await?;
        match ctx.receive(NUMBER).await? {
            0 => Ok(digits),
            digit => ctx.continue_as_new(MAIN, &(digits * 10 + digit)).await,
        }
    });
    let (harness, id) = (Harness::new(workflows.max_history_events(12)), parse_id("a"));
    let watch = harness.apply(|tx| {
        MAIN.start(tx, &id, &0)?;
        [4, 1, 3].iter().try_for_each(|digit| NUMBER.send(tx, &id, digit))?;
        MAIN.watch(tx, &id)
    })?;
    assert_eq!((harness.get_run("a").event_count, harness.count_pending_work()), (5, 1));
    [2, 5, 0].into_iter().for_each(|digit| harness.signal("a", digit));
    assert_eq!(watch.wait()?, 41325);
    assert_eq!(keys.take().into_iter().collect::<std::collections::BTreeSet<_>>().len(), 6);
    Ok(())
}

#[test]
fn a_cancellation_survives_continue_as_new() -> TestResult {
    let workflows = register_main(async |ctx, count| {
        increment(&ctx, "rounds").await?;
        if count > 0 {
            return ctx.continue_as_new(MAIN, &(count - 1)).await;
        }
        Ok(ctx.receive(NUMBER).await?)
    });
    let (harness, id) = (Harness::new(workflows.max_steps_per_commit(1)), parse_id("a"));
    harness.apply(|tx| MAIN.start(tx, &id, &3).and_then(|_| cancel_run(tx, &id)))?;
    assert_eq!(
        (harness.get_run("a").status, harness.get_counter("rounds")),
        (RunStatus::Cancelled, 4)
    );
    Ok(())
}

#[test]
fn a_finished_run_is_removed_completely_and_its_id_starts_afresh() -> TestResult {
    let keys = SharedLog::new();
    let log = keys.clone();
    let workflows = register_main(async move |ctx, _| {
        let key = ctx.call_blocking("call", |attempt| Ok(attempt.idempotency_key().clone()));
        log.push(key.await?);
        Ok(increment(&ctx, "runs").await?)
    });
    let harness = Harness::new(workflows.retention(DAY));
    harness.start("a", 0);
    harness.sim.advance(DAY - SECOND);
    assert_eq!(harness.get_output("a")?, Some(1));
    harness.sim.advance(2 * SECOND);
    assert_no_workflow_state(&harness.engine);

    harness.start("a", 0);
    assert_eq!(harness.get_output("a")?, Some(2));
    assert_matches!(&keys.take()[..], [first, second] if first != second);
    harness.apply(|tx| remove_run(tx, &parse_id("a")))?;
    assert_no_workflow_state(&harness.engine);
    Ok(())
}
