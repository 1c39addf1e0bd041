//! Enqueues and runs no-op jobs from 64 async tasks, each of which awaits its own acknowledgement.
//!
//! onceward syncs before it acknowledges. effectum runs SQLite with `synchronous=NORMAL`, and does not.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use effectum::{Job, JobRunner, Queue, RunningJob, Worker};
use onceward::{Answer, Engine, Envelope, Inbox, MessageId};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;

const TASK_COUNT: u32 = 64;
const JOB_COUNT: u32 = 64_000;
const ROUNDS: usize = 3;

async fn enqueue_all<F: Future<Output = Result<()>> + Send>(
    enqueue: impl Fn(u32) -> F + Clone + Send + 'static,
) -> Result<()> {
    let mut tasks = JoinSet::new();
    for task in 0..TASK_COUNT {
        let enqueue = enqueue.clone();
        tasks.spawn(async move {
            for job in (task..JOB_COUNT).step_by(TASK_COUNT as usize) {
                enqueue(job).await?;
            }
            Ok(())
        });
    }
    tasks.join_all().await.into_iter().collect()
}

async fn bench_onceward(dir: &Path) -> Result<Duration> {
    let engine = Engine::builder(dir).inbox(Inbox::new("jobs").on_any(|_, _| Ok(()))).open()?;
    let (start, sender) = (Instant::now(), engine.clone());
    enqueue_all(move |job| {
        let engine = sender.clone();
        async move {
            let message = Envelope::new(MessageId::new(job.to_string())?, "").sent_at(engine.now());
            ensure!(
                engine.deliver_async("jobs", message).await? == Answer::Accepted,
                "job {job} was not accepted"
            );
            Ok(())
        }
    })
    .await?;
    engine.wait_idle(Duration::MAX)?;
    ensure!(
        (engine.stats().pending(), engine.stats().dead) == (0, 0),
        "jobs remain pending or dead-lettered"
    );
    Ok(start.elapsed())
}

async fn bench_effectum(dir: &Path) -> Result<Duration> {
    async fn run_job(_: RunningJob, completed: Arc<Semaphore>) -> Result<(), String> {
        completed.add_permits(1);
        Ok(())
    }

    let (queue, completed) =
        (Arc::new(Queue::new(&dir.join("jobs.db")).await?), Arc::new(Semaphore::new(0)));
    let runner = JobRunner::builder("job", run_job).build();
    let _worker = Worker::builder(&queue, completed.clone())
        .min_concurrency(128)
        .max_concurrency(256)
        .jobs([runner])
        .build()
        .await?;
    let (start, sender) = (Instant::now(), queue.clone());
    enqueue_all(move |_| {
        let queue = sender.clone();
        async move { Ok(Job::builder("job").add_to(&queue).await.map(drop)?) }
    })
    .await?;
    completed.acquire_many(JOB_COUNT).await?.forget();
    let elapsed = start.elapsed();
    queue.close(Duration::from_secs(10)).await?;
    Ok(elapsed)
}

fn main() -> Result<()> {
    let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().build()?;
    let dir = || tempfile::tempdir_in(env!("CARGO_MANIFEST_DIR"));
    let (mut onceward_times, mut effectum_times) = (Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        onceward_times.push(runtime.block_on(bench_onceward(dir()?.path()))?);
        effectum_times.push(runtime.block_on(bench_effectum(dir()?.path()))?);
    }
    for (name, mut times) in [("onceward", onceward_times), ("effectum", effectum_times)] {
        times.sort();
        println!(
            "{name:<10}{:>9.0} jobs/s",
            f64::from(JOB_COUNT) / times[ROUNDS / 2].as_secs_f64()
        );
    }
    Ok(())
}
