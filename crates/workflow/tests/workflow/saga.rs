//! The saga example, and other workflows, under `check_crashes`.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use onceward_workflow::testing::check_crashes;
use onceward_workflow::*;

use crate::fixture::*;
use crate::saga_example::*;

#[test]
fn the_examples_effects_happen_once_with_a_crash_at_every_commit() -> TestResult {
    // An order's count and price, the outage in minutes, and the expected stage, pens and funds.
    for (input, outage_minutes, expected) in [
        ((2, 30), 0, ("Confirmed", 8, 70)),
        ((1, 500), 0, ("Declined", 10, 100)),
        ((3, 45), 20, ("TimedOut", 10, 100)),
    ] {
        let crash_count = check_crashes(|test| {
            let (sim, id) = (test.sim(), parse_id("order"));
            let (machine, links) = (sim.add_machine(), [sim.link("account"), sim.link("account")]);
            let open_account = |name: &str, balance| {
                let engine = machine.builder(name).inbox(make_account_inbox()).open()?;
                engine.transact(|tx| tx.put(BALANCE, "left", &balance)).map(|()| engine)
            };
            let (warehouse, payments) = (open_account("stock", 10)?, open_account("funds", 100)?);
            links[0].connect(&warehouse);
            let workflows = Workflows::new().register(ORDER, order);
            let mut shop =
                test.open(workflows, |builder| configure_shop(builder, links.clone()))?;

            shop.transact(|tx| ORDER.start(tx, &id, &input))?;
            shop.advance(Duration::from_mins(outage_minutes))?;
            links[1].connect(&payments);
            shop.advance(Duration::from_mins(5))?;

            let stage = ORDER.get_output(&shop.engine().snapshot()?, &id)?.ok_or("unfinished")?;
            let pens = warehouse.snapshot()?.get(BALANCE, "left")?.unwrap();
            let funds = payments.snapshot()?.get(BALANCE, "left")?.unwrap();
            assert_eq!((stage.as_str(), pens, funds), expected);
            Ok(())
        })?;
        assert!(crash_count >= 10, "only {crash_count} crash points");
    }
    Ok(())
}

#[test]
fn the_check_commits_each_of_the_scenarios_own_transactions_once() -> TestResult {
    check_crashes(|test| {
        let workflows = register_main(async |ctx, _| {
            let first = ctx.receive(NUMBER).await?;
            Ok(first + ctx.receive_timeout(NUMBER, SECOND).await?.unwrap_or(0))
        });
        let (mut store, id) = (test.open(workflows, |builder| builder)?, parse_id("a"));
        assert_eq!(store.transact(|tx| MAIN.start(tx, &id, &0))?, StartOutcome::Started);
        store.transact(|tx| NUMBER.send(tx, &id, &7))?;
        store.advance(2 * SECOND)?;
        assert_eq!(MAIN.get_output(&store.engine().snapshot()?, &id)?, Some(7));
        Ok(())
    })?;
    Ok(())
}

#[test]
fn the_check_finds_a_workflow_that_is_not_deterministic() {
    let error = check_crashes(|test| {
        let counter = Arc::new(AtomicU64::new(0));
        let workflows = register_main(async move |ctx, _| {
            increment(&ctx, &format!("step-{}", counter.fetch_add(1, Ordering::Relaxed))).await?;
            Ok(increment(&ctx, "last").await?)
        });
        let mut store = test.open(workflows, |builder| builder)?;
        store.transact(|tx| MAIN.start(tx, &parse_id("a"), &0))?;
        Ok(store.advance(SECOND)?)
    });
    let error = error.unwrap_err().to_string();
    assert!(error.contains(r#"recorded as transaction "step-0", but the code runs"#), "{error}");
}

#[test]
fn the_check_finds_an_external_effect_that_ignores_its_idempotency_key() {
    let error = check_crashes(|test| {
        let charge_count = Arc::new(AtomicU64::new(0));
        let counter = charge_count.clone();
        let workflows = register_main(async move |ctx, _| {
            Ok(ctx
                .call_blocking("charge", move |_| Ok(counter.fetch_add(1, Ordering::Relaxed)))
                .await?)
        });
        let mut store = test.open(workflows, |builder| builder)?;
        store.transact(|tx| MAIN.start(tx, &parse_id("a"), &0))?;
        store.advance(SECOND)?;
        Ok((charge_count.load(Ordering::Relaxed) == 1).ok_or("charged twice")?)
    });
    assert!(error.unwrap_err().to_string().ends_with("charged twice"));
}
