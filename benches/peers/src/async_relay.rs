//! The `async` command: the relay transaction from tokio tasks, compared with blocking threads.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::Args;
use tokio::runtime::Runtime;

use crate::client::Client;
use crate::mode::Mode;
use crate::report::{Row, Summary};
use crate::support::{DiskOptions, parse_seconds};
use crate::systems::onceward::Onceward;
use crate::trial::{ClientResults, Trial};

#[derive(Args)]
pub struct Options {
    /// Duration of a run
    #[arg(long, default_value = "3", value_parser = parse_seconds)]
    seconds: Duration,
    /// Rounds to take the median of
    #[arg(long, default_value = "3")]
    rounds: NonZeroUsize,
    #[command(flatten)]
    disk: DiskOptions,
}

impl Options {
    pub fn run(&self) -> Result<()> {
        println!("{}", Row::HEADING);
        let [thread, task] = self.compare_clients(Mode::Threads1)?;
        let [threads, tasks] = self.compare_clients(Mode::Threads8)?;
        println!("median latency, 1 task / 1 thread: {:.2}×", task.p50_us / thread.p50_us);
        println!("rate, 8 tasks / 8 threads: {:.2}×", tasks.tx_per_s / threads.tx_per_s);
        Ok(())
    }

    /// Prints and returns the medians of `mode`'s threads, and of the same number of tasks.
    fn compare_clients(&self, mode: Mode) -> Result<[Summary; 2]> {
        let trial = Trial { mode, duration: self.seconds, checkpoints: 0, rate: None };
        let make_row = |clients, summary| Row {
            system: "onceward",
            mode: format!("{clients}-{}", mode.client_count()),
            summary,
            log_only: false,
        };
        let (mut thread_rounds, mut task_rounds) = (Vec::new(), Vec::new());
        for round in 1..=self.rounds.get() {
            let threads = self.disk.with_temp_dir(|dir| trial.run::<Onceward>(dir))?;
            eprintln!("round {round}: {}", make_row("threads", threads));
            thread_rounds.push(threads);
            let tasks = self.disk.with_temp_dir(|dir| trial.run_with_clients(dir, run_tasks))?;
            eprintln!("round {round}: {}", make_row("tasks", tasks));
            task_rounds.push(tasks);
        }
        let (threads, tasks) = (Summary::median(&thread_rounds), Summary::median(&task_rounds));
        println!("{}\n{}", make_row("threads", threads), make_row("tasks", tasks));
        Ok([threads, tasks])
    }
}

/// Runs each client as a task on the multi-threaded runtime that `#[tokio::main]` would build.
fn run_tasks(trial: &Trial, system: &Onceward) -> Result<ClientResults> {
    let (runtime, stop) = (Runtime::new()?, Arc::new(AtomicBool::new(false)));
    let spawn_client = |index| {
        let (mode, system, stop) = (trial.mode, system.clone(), Arc::clone(&stop));
        runtime.spawn(async move {
            let mut client = Client::new(mode, index, &stop)?;
            client.run_async(&system).await?;
            anyhow::Ok(client.latencies)
        })
    };
    let start = Instant::now();
    let tasks: Vec<_> = (0..trial.mode.client_count()).map(spawn_client).collect();
    thread::sleep(trial.duration);
    stop.store(true, Ordering::Relaxed);
    let latencies = tasks.into_iter().map(|task| runtime.block_on(task)?).collect::<Result<_>>()?;
    Ok(ClientResults { start, latencies })
}
