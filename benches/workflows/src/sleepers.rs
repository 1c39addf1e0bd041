//! The memory that sleeping runs use, and the time to reopen their store.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};
use onceward::{Engine, MessageId};
use onceward_workflow::{RunStatus, StepKind, Workflow, Workflows, list_runs};

use crate::load::{find_median, make_run_id};

const SLEEP: Workflow<u64, u64> = Workflow::new("sleep");
const RUNS_PER_TRANSACTION: usize = 100;
const REOPEN_COUNT: usize = 9;

fn open_engine(directory: &Path) -> Result<Engine> {
    let workflows = Workflows::new().register(SLEEP, async |ctx, seconds| {
        ctx.sleep(Duration::from_secs(seconds)).await?;
        Ok(seconds)
    });
    Ok(workflows.install(Engine::builder(directory)).open()?)
}

pub fn measure_sleepers(run_count: u64) -> Result<()> {
    let directory = crate::create_store_directory()?;
    let (engine, started_at) = (open_engine(directory.path())?, Instant::now());
    let month = Duration::from_hours(30 * 24).as_secs();
    for first in (0..run_count).step_by(RUNS_PER_TRANSACTION) {
        engine.transact_with(|tx| {
            (first..run_count).take(RUNS_PER_TRANSACTION).try_for_each(|number| {
                SLEEP.start(tx, &MessageId::new(make_run_id(number))?, &month).map(drop)
            })
        })?;
    }
    engine.wait_idle(Duration::MAX)?;
    println!("{run_count} runs were asleep after {:.1?}", started_at.elapsed());
    println!(
        "resident memory: {} MiB, at most {} MiB",
        read_memory_mib("VmRSS")?,
        read_memory_mib("VmHWM")?
    );
    engine.close()?;

    let (mut open_times, mut first_run_times) = (Vec::new(), Vec::new());
    for index in 0..REOPEN_COUNT {
        let started_at = Instant::now();
        let engine = open_engine(directory.path())?;
        open_times.push(started_at.elapsed().as_secs_f64() * 1000.0);
        SLEEP.run(&engine, &MessageId::new(format!("probe-{index}"))?, &0)?;
        first_run_times.push(started_at.elapsed().as_secs_f64() * 1000.0);
        engine.close()?;
    }
    let [open, first_run] = [open_times, first_run_times].map(find_median);
    println!("reopening: {open:.1} ms, and {first_run:.1} ms until a new run has finished");

    let (engine, mut sleeping_count) = (open_engine(directory.path())?, 0);
    for run in list_runs(&engine.snapshot()?, Some(RunStatus::Running), None)? {
        sleeping_count += u64::from(run?.waiting_for.is_some_and(|it| it.kind == StepKind::Sleep));
    }
    ensure!(sleeping_count == run_count, "{sleeping_count} runs are asleep, expected {run_count}");
    Ok(())
}

fn read_memory_mib(field: &str) -> Result<u64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let line = status.lines().find(|line| line.starts_with(field));
    let kib = line.and_then(|line| line.split_whitespace().nth(1));
    Ok(kib.with_context(|| format!("/proc/self/status has no {field}"))?.parse::<u64>()? / 1024)
}
