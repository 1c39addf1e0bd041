//! Closed-loop clients, each of which starts a run and awaits its result.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use onceward::BoxFuture;
use tokio::task::JoinSet;

/// Each step adds 1 to the result of the previous one.
pub const STEP_NAMES: [&str; 3] = ["first", "second", "third"];
const CLIENT_COUNTS: [usize; 3] = [1, 64, 256];
const ROUND_COUNT: usize = 3;
const TRIAL_DURATION: Duration = Duration::from_millis(1500);

static NEXT_RUN_NUMBER: AtomicU64 = AtomicU64::new(0);

pub struct System {
    name: &'static str,
    run_workflow: Arc<dyn Fn(String, u64) -> BoxFuture<Result<u64>> + Send + Sync>,
}

impl System {
    /// `run_workflow` gets a new id and an input, and returns the output once that is durable.
    pub fn new<F: Future<Output = Result<u64>> + Send + 'static>(
        name: &'static str,
        run_workflow: impl FnOnce(String, u64) -> F + Clone + Send + Sync + 'static,
    ) -> Self {
        Self {
            name,
            run_workflow: Arc::new(move |id, input| Box::pin(run_workflow.clone()(id, input))),
        }
    }

    /// Returns the runs per second, and the median latency in milliseconds.
    async fn run_trial(&self, client_count: usize) -> Result<[f64; 2]> {
        let (started_at, mut clients) = (Instant::now(), JoinSet::new());
        for _ in 0..client_count {
            let run_workflow = self.run_workflow.clone();
            clients.spawn(async move {
                let mut latencies = Vec::new();
                while started_at.elapsed() < TRIAL_DURATION {
                    let (input, run_started_at) =
                        (NEXT_RUN_NUMBER.fetch_add(1, Ordering::Relaxed), Instant::now());
                    let output = run_workflow(make_run_id(input), input).await?;
                    latencies.push(run_started_at.elapsed().as_secs_f64() * 1000.0);
                    ensure!(
                        output == input + STEP_NAMES.len() as u64,
                        "run {input} returned {output}"
                    );
                }
                Ok(latencies)
            });
        }
        let latencies = clients.join_all().await.into_iter().collect::<Result<Vec<_>>>()?.concat();
        Ok([latencies.len() as f64 / started_at.elapsed().as_secs_f64(), find_median(latencies)])
    }
}

/// Returns a unique id. Consecutive numbers give ids in no order, as UUIDs would.
pub fn make_run_id(number: u64) -> String {
    format!("{:016x}", number.wrapping_mul(0x9e37_79b9_7f4a_7c15))
}

pub fn find_median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

pub async fn print_comparison(systems: &[System]) -> Result<()> {
    for system in systems {
        // This fills the connection pools and the caches.
        system.run_trial(64).await?;
    }
    for client_count in CLIENT_COUNTS {
        let mut trials = vec![Vec::new(); systems.len()];
        for _ in 0..ROUND_COUNT {
            for (system, trials) in systems.iter().zip(&mut trials) {
                trials.push(system.run_trial(client_count).await?);
            }
        }
        println!("{client_count} clients");
        for (System { name, .. }, trials) in systems.iter().zip(trials) {
            let [rate, latency] =
                [0, 1].map(|index| find_median(trials.iter().map(|it| it[index]).collect()));
            let rates: Vec<_> = trials.iter().map(|[rate, _]| rate.round() as u64).collect();
            println!("  {name:<44}{rate:>8.0} runs/s{latency:>9.2} ms   {rates:?}");
        }
    }
    Ok(())
}
