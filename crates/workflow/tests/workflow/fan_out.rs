//! `join_all` over many branches, of which it polls only those that can continue.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use fastrand::Rng;
use onceward::BoxFuture;
use onceward_workflow::*;

use crate::fixture::*;

#[test]
fn the_polls_of_join_all_are_linear_in_its_branches() -> TestResult {
    const BRANCH_COUNT: u64 = 500;
    let poll_count = Arc::new(AtomicU64::new(0));
    let counter = poll_count.clone();
    let workflows = register_main(async move |ctx, _| {
        let branch = async |index: u64| {
            // The timers elapse in an order that differs from that of the branches.
            let mut sleep = pin!(ctx.sleep((1 + index * 7 % BRANCH_COUNT) as u32 * SECOND));
            let counted = poll_fn(|context| {
                counter.fetch_add(1, Ordering::Relaxed);
                sleep.as_mut().poll(context)
            });
            counted.await.map(|()| index)
        };
        let outputs = join_all((0..BRANCH_COUNT).map(branch)).await;
        assert!(outputs.into_iter().flatten().eq(0..BRANCH_COUNT));
        Ok(ctx.receive(NUMBER).await?)
    });
    let mut harness = Harness::new(workflows.clone());
    harness.start("a", 0);
    harness.sim.advance(HOUR);
    let first_count = poll_count.swap(0, Ordering::Relaxed);
    harness.reopen(workflows);
    harness.signal("a", 1);
    assert_eq!(harness.get_output("a")?, Some(1));
    let counts = [first_count, poll_count.load(Ordering::Relaxed)];
    assert!(counts.iter().all(|count| *count <= 3 * BRANCH_COUNT), "{counts:?} polls");
    Ok(())
}

#[test]
fn nested_branches_continue_in_the_order_of_their_results() -> TestResult {
    let workflows = register_main(async |ctx, _| {
        let branch = async |hours: u32| {
            for _ in 0..2 {
                ctx.sleep(hours * HOUR).await?;
            }
            increment(&ctx, "order").await
        };
        let groups = [[17, 3, 11], [5, 19, 2], [13, 7, 23]];
        let positions = join_all(groups.map(|group| join_all(group.map(branch)))).await;
        Ok(positions.into_iter().flatten().flatten().fold(0, |digits, it| digits * 10 + it))
    });
    for max_cached_runs in [0, 1] {
        let harness = Harness::new(workflows.clone().max_cached_runs(max_cached_runs));
        harness.start("a", 0);
        harness.sim.advance(2 * DAY);
        assert_eq!(harness.get_output("a")?, Some(725_381_649));
    }
    Ok(())
}

#[test]
fn join_all_sees_the_results_that_arrived_while_it_was_not_awaited() -> TestResult {
    let harness = Harness::new(register_main(async |ctx, _| {
        let branch = async |hours: u32| {
            ctx.sleep(hours * HOUR).await?;
            increment(&ctx, "branches").await
        };
        let mut all = pin!(join_all([5, 1, 2].map(branch)));
        select(&mut all, ctx.sleep(SECOND)).await;
        ctx.sleep(3 * HOUR).await?;
        Ok(all.await.len() as u64)
    }));
    harness.start("a", 0);
    harness.sim.advance(4 * HOUR);
    assert_eq!(harness.get_counter("branches"), 2);
    harness.sim.advance(2 * HOUR);
    assert_eq!(harness.get_output("a")?, Some(3));
    Ok(())
}

#[test]
fn a_cancellation_interrupts_the_branches_that_the_last_result_did_not_poll() -> TestResult {
    let workflows = register_main(async |ctx, _| {
        let branch = async |step_count| {
            for _ in 0..step_count {
                increment(&ctx, "steps").await?;
            }
            ctx.sleep(DAY).await
        };
        let results = join_all([0, 0, 5, 0, 2].map(branch)).await;
        Ok(results.iter().filter(|it| matches!(it, Err(Error::Cancelled))).count() as u64)
    });
    let (harness, id) = (Harness::new(workflows.max_steps_per_commit(1)), parse_id("a"));
    harness.apply(|tx| MAIN.start(tx, &id, &0).and_then(|_| cancel_run(tx, &id)))?;
    assert_eq!((harness.get_output("a")?, harness.get_counter("steps")), (Some(5), 7));
    Ok(())
}

#[test]
fn a_branch_that_waits_for_a_signal_suspends_the_run_when_a_result_fills_the_history() {
    let workflows = register_main(async |ctx, _| {
        let branch = async |hours: u32| match hours {
            0 => ctx.receive(NUMBER).await.map(drop),
            _ => ctx.sleep(hours * HOUR).await,
        };
        Ok(join_all([2, 1, 0].map(branch)).await.len() as u64)
    });
    let harness = Harness::new(workflows.max_history_events(5));
    harness.start("a", 0);
    harness.sim.advance(HOUR + SECOND);
    harness.expect_suspension("a", SuspensionCause::HistoryLimit);
}

#[test]
fn a_join_all_that_is_already_waiting_can_become_a_branch_of_another() -> TestResult {
    let harness = Harness::new(register_main(async |ctx, _| {
        let branch = async |hours: u32| {
            ctx.sleep(hours * HOUR).await?;
            increment(&ctx, "branches").await
        };
        let mut inner = pin!(join_all([3, 1].map(branch)));
        select(ctx.sleep(SECOND), &mut inner).await;
        let mut other = pin!(join_all([4, 5].map(branch)));
        Ok(join_all([&mut other, &mut inner]).await.len() as u64)
    }));
    harness.start("a", 0);
    harness.sim.advance(2 * HOUR);
    assert_eq!(harness.get_counter("branches"), 1);
    harness.sim.advance(4 * HOUR);
    assert_eq!(harness.get_output("a")?, Some(2));
    Ok(())
}

/// Runs a random tree of steps, and returns whether all succeeded. `join_all` polls its inner nodes,
/// or nested `join`s if `is_reference`, which poll every branch.
fn run_tree(ctx: Context, seed: u64, depth: u32, is_reference: bool) -> BoxFuture<bool> {
    Box::pin(async move {
        let (mut rng, mut is_ok) = (Rng::with_seed(seed), true);
        for _ in 0..2 {
            let (choice, delay) = (rng.u8(depth as u8 * 2..5 + depth as u8 * 2), rng.u32(1..100));
            let mut make_child = || run_tree(ctx.clone(), rng.u64(..), depth - 1, is_reference);
            is_ok &= match choice {
                0 => ctx.receive_timeout(NUMBER, delay * SECOND).await.is_ok(),
                1 | 2 => increment(&ctx, &delay.to_string()).await.is_ok(),
                3 | 4 => ctx.sleep(delay * SECOND).await.is_ok(),
                5 => matches!(select(make_child(), make_child()).await, Either::Left(true)),
                _ if is_reference => {
                    let outputs = join(make_child(), join(make_child(), make_child())).await;
                    outputs == (true, (true, true))
                }
                _ => join_all([make_child(), make_child(), make_child()]).await == [true; 3],
            };
        }
        is_ok
    })
}

#[test]
fn join_all_records_the_history_that_polling_every_branch_records() -> TestResult {
    for seed in 0..16 {
        let [history, expected] = [false, true].map(|is_reference| {
            let workflows = register_main(async move |ctx, seed| {
                Ok(run_tree(ctx, seed, 2, is_reference).await.into())
            });
            let workflows = workflows.max_steps_per_commit([1, 64][seed as usize % 2]);
            let (harness, id) = (Harness::new(workflows), parse_id("a"));
            harness.start("a", seed);
            for round in 0..8 {
                harness.sim.advance(10 * SECOND);
                if harness.get_run("a").status.is_finished() {
                    break;
                }
                if round == seed % 8 { harness.cancel("a") } else { harness.signal("a", 0) }
            }
            harness.sim.advance(HOUR);
            assert_eq!(harness.get_run("a").status, RunStatus::Completed);
            let view = harness.engine.snapshot().unwrap();
            read_history(&view, &id, 0).unwrap().collect::<Result<Vec<_>>>().unwrap()
        });
        assert_eq!(history, expected, "seed {seed}");
    }
    Ok(())
}
