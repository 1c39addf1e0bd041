//! Sleeps, signals, sends, children, `join` and `select`.

use std::assert_matches;
use std::sync::Arc;

use onceward::{Answer, Blocking, Destination, Envelope, Inbox, Reject, Report};
use onceward_workflow::*;

use crate::fixture::*;

#[test]
fn a_month_long_workflow_wakes_on_time_across_restarts() -> TestResult {
    let workflows = register_main(async |ctx, _| {
        let started_at = ctx.now().await?;
        for _ in 0..30 {
            ctx.sleep(DAY).await?;
            increment(&ctx, "days").await?;
        }
        Ok(ctx.now().await?.since(started_at).as_secs())
    });
    let mut harness = Harness::new(workflows.clone());
    harness.start("a", 0);
    harness.sim.advance(10 * DAY - HOUR);
    assert_eq!(harness.get_counter("days"), 9);
    harness.sim.crash();
    harness.reopen(workflows);
    harness.sim.advance(21 * DAY);
    assert_eq!(harness.get_output("a")?, Some((30 * DAY).as_secs()));
    assert_eq!(harness.get_counter("days"), 30);
    Ok(())
}

#[test]
fn a_sleeping_run_keeps_no_future() -> TestResult {
    let local = Arc::new(());
    let weak = Arc::downgrade(&local);
    let harness = Harness::new(register_main(async move |ctx, _| {
        let _local = weak.upgrade();
        ctx.sleep(std::time::Duration::MAX).await?;
        Ok(0)
    }));
    harness.start("a", 0);
    harness.sim.advance(DAY);
    assert_eq!((harness.get_run("a").status, Arc::strong_count(&local)), (RunStatus::Running, 1));
    Ok(())
}

#[test]
fn early_signals_are_kept_in_order_and_a_wait_can_time_out() -> TestResult {
    let harness = Harness::new(register_main(async |ctx, _| {
        ctx.sleep(HOUR).await?;
        let mut digits = 0;
        while let Some(digit) = ctx.receive_timeout(NUMBER, DAY).await? {
            digits = digits * 10 + digit;
        }
        Ok(digits)
    }));
    harness.start("a", 0);
    for digit in [3, 1, 2] {
        harness.signal("a", digit);
    }
    harness.sim.advance(DAY);
    harness.signal("a", 4);
    assert_eq!(harness.count_pending_work(), 1, "only the last timer is left");
    harness.sim.advance(DAY - SECOND);
    assert_eq!(harness.get_output("a")?, None);
    harness.sim.advance(2 * SECOND);
    assert_eq!(harness.get_output("a")?, Some(3124));
    Ok(())
}

#[test]
fn a_signal_of_the_wrong_type_is_discarded_visibly() -> TestResult {
    let harness = Harness::new(register_main(async |ctx, _| {
        Ok(ctx.receive(NUMBER).await? * 10 + ctx.receive(NUMBER).await?)
    }));
    harness.start("a", 0);
    harness.apply(|tx| Signal::new("number").send(tx, &parse_id("a"), &"seven".to_owned()))?;
    harness.signal("a", 4);
    harness.signal("a", 2);
    assert_eq!(harness.get_output("a")?, Some(42));
    assert_matches!(&harness.errors.take()[..], [error] if error.starts_with("a signal is discarded"));
    Ok(())
}

#[test]
fn select_replays_the_winner_although_both_branches_have_ended() -> TestResult {
    let harness = Harness::new(register_main(async |ctx, _| {
        let (mut slow, fast) = (ctx.sleep(2 * HOUR), ctx.sleep(HOUR));
        let winner = match select(&mut slow, fast).await {
            Either::Left(_) => 1,
            Either::Right(_) => 2,
        };
        slow.await?;
        // The wait that loses consumes no signal.
        assert_matches!(select(ctx.receive(NUMBER), ctx.sleep(HOUR)).await, Either::Right(_));
        Ok(winner * 10 + ctx.receive(NUMBER).await?)
    }));
    harness.start("a", 0);
    harness.sim.advance(DAY);
    harness.signal("a", 5);
    assert_eq!(harness.get_output("a")?, Some(25));
    Ok(())
}

#[test]
fn joined_branches_run_concurrently_and_replay_in_their_first_order() -> TestResult {
    let harness = Harness::new(register_main(async |ctx, _| {
        let branch = async |name: &str, hours| {
            ctx.sleep(hours * HOUR).await?;
            let position =
                ctx.transact(name, |tx| Ok(tx.update(COUNTERS, "order", |it| *it += 1)?));
            let position = position.await?;
            ctx.sleep(HOUR).await.map(|()| position)
        };
        let (first, others) =
            join(branch("a", 5), join_all([branch("b", 1), branch("c", 3)])).await;
        Ok(others.into_iter().try_fold(first?, |digits, it| it.map(|it| digits * 10 + it))?)
    }));
    harness.start("a", 0);
    harness.sim.advance(6 * HOUR + SECOND);
    assert_eq!(harness.get_output("a")?, Some(312));
    Ok(())
}

#[test]
fn a_parent_gets_each_childs_output_or_failure() -> TestResult {
    let workflows = register_main(async |ctx, _| {
        let start_child =
            |name: &str, input| ctx.run_child(CHILD, &ctx.id().child(name).unwrap(), &input);
        let results =
            join_all([("x", 2), ("y", 1), ("z", 0), ("x", 3)].map(|(id, it)| start_child(id, it)))
                .await;
        let [Ok(x), Ok(y), Err(failed), Err(duplicate)] = &results[..] else {
            panic!("{results:?}")
        };
        assert_eq!(failed.to_string(), r#"run "a/z" failed: the input is zero"#);
        assert!(duplicate.to_string().contains("another run has its id"));
        Ok(x + y)
    });
    let harness = Harness::new(workflows.register(CHILD, async |ctx, hours| {
        ctx.sleep(hours as u32 * HOUR).await?;
        Ok((hours > 0).then_some(hours * 10).ok_or("the input is zero")?)
    }));
    harness.start("a", 0);
    harness.sim.advance(DAY);
    assert_eq!(harness.get_output("a")?, Some(30));
    assert_eq!(harness.get_run("a/x").parent, Some(parse_id("a")));
    Ok(())
}

#[test]
fn a_send_is_awaited_for_each_outcome() -> TestResult {
    let outcomes = SharedLog::new();
    let log = outcomes.clone();
    let workflows = register_main(async move |ctx, _| {
        let sends = [
            ("remote", "ok"),
            ("remote", "no"),
            ("remote", "lost"),
            ("local", "ok"),
            ("idle", "gone"),
        ];
        let sends = sends.map(|(to, id)| ctx.send(to, Envelope::new(parse_id(id), "")));
        join_all(sends).await.into_iter().for_each(|it| log.push(it.map_err(|it| it.to_string())));
        Ok(0)
    });
    let harness = Harness::with_builder(workflows, |builder| {
        let remote = Blocking::new(|send| match send.id().as_str() {
            "ok" => Ok(Report::from(Answer::Accepted).with_reply("charge-1")),
            "no" => Ok(Answer::DeadLettered(Reject::new("declined")).into()),
            _ => Err("no route".into()),
        });
        builder
            .destination_with(
                Destination::new("remote").transport(remote).retry_timeout(60 * SECOND),
            )
            .destination_with(Destination::new("idle"))
            .inbox(Inbox::new("local").pull())
    });
    harness.start("a", 0);
    harness.sim.advance(3 * HOUR);
    assert_eq!(harness.get_output("a")?, None);
    assert!(harness.engine.transact(|tx| tx.withdraw("idle", &parse_id("gone")))?);
    harness.sim.advance(2 * HOUR);
    let unconfirmed = |to, reason| {
        Err(format!("step {to:?} is unconfirmed, and may have taken effect: {reason}"))
    };
    assert_eq!(
        outcomes.take(),
        [
            Ok("charge-1".into()),
            Err(r#"step "remote" was rejected: declined"#.into()),
            unconfirmed("remote", "the send is dead-lettered: retries_exhausted"),
            Ok("".into()),
            unconfirmed("idle", "the send has left the outbox with no outcome"),
        ]
    );
    Ok(())
}
