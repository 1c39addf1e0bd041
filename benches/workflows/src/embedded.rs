//! The three-step workflow on onceward, in four forms.

use std::path::Path;

use anyhow::Result;
use onceward::{Engine, Failure, MessageId, Table};
use onceward_workflow::{Context, Workflow, Workflows};

use crate::load::{STEP_NAMES, System};

const TRANSACTIONAL: Workflow<u64, u64> = Workflow::new("transactional");
const EXTERNAL: Workflow<u64, u64> = Workflow::new("external");
const PROGRESS: Table<MessageId, u64> = Table::new("progress");

async fn run_transactional_steps(ctx: Context, mut value: u64) -> Result<u64, Failure> {
    for name in STEP_NAMES {
        let step =
            ctx.transact(name, |tx| Ok(tx.put(PROGRESS, ctx.id(), &value).map(|()| value + 1)?));
        value = step.await?;
    }
    Ok(value)
}

async fn run_external_steps(ctx: Context, mut value: u64) -> Result<u64, Failure> {
    for name in STEP_NAMES {
        value = ctx.call(name, async move |_| Ok(value + 1)).await?;
    }
    Ok(value)
}

/// Opens a store for each form, so that none has another's data.
pub fn open_systems(directory: &Path) -> Result<Vec<System>> {
    let open = |name: &str, workflows: Workflows| {
        let workflows = workflows
            .register(TRANSACTIONAL, run_transactional_steps)
            .register(EXTERNAL, run_external_steps);
        let runtime = tokio::runtime::Handle::current();
        workflows
            .install(Engine::builder(directory.join(name)))
            .spawner(move |task| runtime.spawn(task))
            .open()
    };
    let make_system = |name, workflow: Workflow<u64, u64>, workflows| {
        let engine = open(name, workflows)?;
        anyhow::Ok(System::new(name, async move |id, input| {
            Ok(workflow.run_async(&engine, &MessageId::new(id)?, &input).await?)
        }))
    };
    let engine = open("start", Workflows::new())?;
    let start_and_watch = async move |id, input| {
        let id = MessageId::new(id)?;
        let watch = engine.transact_with_async(|tx| {
            TRANSACTIONAL.start(tx, &id, &input)?;
            TRANSACTIONAL.watch(tx, &id)
        });
        Ok(watch.await?.await?)
    };
    Ok(vec![
        make_system("onceward, transactional steps", TRANSACTIONAL, Workflows::new())?,
        System::new("onceward, the same with start and watch", start_and_watch),
        make_system(
            "onceward, the same with one step per commit",
            TRANSACTIONAL,
            Workflows::new().max_steps_per_commit(1),
        )?,
        make_system("onceward, external steps", EXTERNAL, Workflows::new())?,
    ])
}
