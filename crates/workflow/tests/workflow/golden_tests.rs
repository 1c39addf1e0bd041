//! The stored bytes of every kind of row and message.
//!
//! `golden_records.txt` has the state of one scenario. It must be written exactly so, and a store
//! that is loaded from it must finish the scenario's runs. Never change a released line of it.

use std::fmt::Write;

use onceward::{Backoff, ByteTable, Destination, Envelope, QueueKind, Reject};
use onceward_workflow::*;

use crate::fixture::*;

const GOLDEN_RECORDS: &str = include_str!("golden_records.txt");

fn make_workflows() -> Workflows {
    let main = register_main(async |ctx, input| match input {
        0 => {
            ctx.is_patched("change").await?;
            increment(&ctx, "step").await?;
            ctx.now().await?;
            ctx.generate_random().await?;
            let policy = RetryPolicy::default().backoff(Backoff::new(DAY, DAY));
            let fail = |_| Err::<(), _>("no route".into());
            let _ = ctx.with_policy(policy.max_attempts(1)).call_blocking("exhausted", fail).await;
            let retried = ctx.with_policy(policy).call("retried", async |attempt: Attempt| {
                Ok((attempt.number() > 1).ok_or("no route")?)
            });
            let _send = ctx.send("remote", Envelope::new(parse_id("send"), ""));
            let child = ctx.run_child(CHILD, &parse_id("child"), &0);
            ctx.sleep(std::time::Duration::ZERO).await?;
            let number = ctx.receive(NUMBER).await?;
            retried.await?;
            Ok(number + child.await?)
        }
        1 => Ok(1),
        2 => Err(Reject::new("declined").with_code(402).into()),
        3 => Ok(ctx.transact("failing", |_| Err("no rate".into())).await?),
        _ => Ok(ctx.receive(NUMBER).await?),
    });
    main.register(CHILD, async |ctx, _| Ok(ctx.sleep(HOUR).await.map(|()| 40)?))
}

fn open_harness() -> Harness {
    Harness::with_builder(make_workflows(), |builder| {
        builder.destination_with(Destination::new("remote"))
    })
}

fn encode_hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn decode_hex(text: &str) -> Vec<u8> {
    (0..text.len())
        .step_by(2)
        .map(|offset| u8::from_str_radix(&text[offset..offset + 2], 16).unwrap())
        .collect()
}

/// Returns a store with the rows and messages of `GOLDEN_RECORDS`.
fn load_golden_store() -> Harness {
    let harness = open_harness();
    let load = harness.engine.transact(|tx| {
        for line in GOLDEN_RECORDS.lines() {
            match line.split(' ').collect::<Vec<_>>()[..] {
                ["row", table, key, value] => {
                    tx.put(ByteTable::new(table), &decode_hex(key), &decode_hex(value))?
                }
                ["message", inbox, id, due, payload] => {
                    let envelope = Envelope::new(parse_id(id), decode_hex(payload));
                    tx.send(
                        inbox,
                        envelope.with_deliver_at(due.parse::<onceward::Timestamp>().ok()),
                    )?;
                }
                _ => panic!("unexpected line: {line}"),
            }
        }
        Ok(())
    });
    load.map(|()| harness).unwrap()
}

fn dump_records(harness: &Harness) -> Result<String, onceward::BoxError> {
    let (view, mut text) = (harness.engine.snapshot()?, String::new());
    for table in view.tables()?.iter().filter(|name| name.starts_with("onceward-workflow/")) {
        for row in view.range(ByteTable::new(table), ..)? {
            let (key, value) = row?;
            writeln!(text, "row {table} {} {}", encode_hex(&key), encode_hex(&value))?;
        }
    }
    for queue in harness.engine.queues()?.iter().filter(|queue| queue.kind == QueueKind::Inbox) {
        for pending in view.pending(QueueKind::Inbox, &queue.name, None) {
            let message = pending?.message;
            let due = message.deliver_at().map_or("now".into(), |time| time.to_string());
            writeln!(
                text,
                "message {} {} {due} {}",
                queue.name,
                message.id(),
                encode_hex(message.payload())
            )?;
        }
    }
    Ok(text)
}

fn run_scenario() -> Result<Harness, onceward::BoxError> {
    let harness = open_harness();
    for (input, id) in
        ["main", "completed", "failed", "suspended", "cancelled", "terminated", "late"]
            .into_iter()
            .enumerate()
    {
        harness.start(id, input as u64);
    }
    harness.apply(|tx| Signal::new("number").send(tx, &parse_id("main"), &"text".to_owned()))?;
    harness.cancel("cancelled");
    harness.apply(|tx| terminate_run(tx, &parse_id("terminated"), "by hand"))?;
    harness.engine.transact_with(|tx| {
        NUMBER.send(tx, &parse_id("main"), &2)?;
        MAIN.start(tx, &parse_id("new"), &1)?;
        cancel_run(tx, &parse_id("late"))
    })?;
    Ok(harness)
}

/// Replaces the parts of a dump that the engine's random numbers determine, and sorts its lines.
fn mask_random_numbers(dump: &str) -> Vec<String> {
    let mask_line = |line: &str| {
        let fields: Vec<_> = line.split(' ').collect();
        let (mut payload, mut masked) = (*fields.last().unwrap(), String::new());
        while let Some((byte, rest)) = payload.split_at_checked(2) {
            masked += byte;
            // A MessagePack integer of 64 bits is random, unless it is a time in the year 2030.
            let is_random = byte == "cf" && !rest.starts_with("0006ba");
            payload = if is_random { &rest[16..] } else { rest };
        }
        format!("{} {} {masked}", fields[0], fields[1])
    };
    let mut lines: Vec<_> = dump.lines().map(mask_line).collect();
    lines.sort();
    lines
}

#[test]
fn records_are_written_with_the_released_bytes() -> TestResult {
    let dump = dump_records(&run_scenario()?)?;
    assert_eq!(
        mask_random_numbers(&dump),
        mask_random_numbers(GOLDEN_RECORDS),
        "the records are:\n{dump}"
    );
    Ok(())
}

#[test]
fn released_records_are_read_and_their_runs_finish() -> TestResult {
    let harness = load_golden_store();
    harness.sim.advance(2 * DAY);
    let view = harness.engine.snapshot()?;
    let statuses = RunStatus::ALL.map(|status| {
        let runs = list_runs(&view, Some(status), None).unwrap();
        runs.map(|run| run.unwrap().id.to_string()).collect::<Vec<_>>().join(" ")
    });
    assert_eq!(
        statuses,
        ["", "suspended", "child completed main new", "failed", "cancelled late", "terminated"]
    );
    assert_eq!(harness.get_output("main")?, Some(42));
    harness.apply(|tx| terminate_run(tx, &parse_id("suspended"), ""))?;
    harness.sim.advance(8 * DAY);
    assert_no_workflow_state(&harness.engine);
    Ok(())
}
