//! The `handlers` command: async and batch handlers beside blocking ones, timers, and schedules.

use std::num::{NonZeroU64, NonZeroUsize};
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::Args;
use onceward::{
    Batching, Debounce, Engine, Envelope, Inbox, MessageId, MessageType, Raw, Schedule, Transaction,
};
use tokio::runtime::Runtime;

use crate::support::{DiskOptions, compute_median, measure_rate, read_proc_value, run_pipelined};

const INBOX: &str = "jobs";
const JOB: MessageType<[u8], Raw> = MessageType::new("job");
const MESSAGES_PER_COMMIT: u64 = 1000;
const TIMEOUT: Duration = Duration::from_secs(600);
const HOUR: Duration = Duration::from_secs(3600);

const SLEEPER_COUNT: usize = 10_000;
const SLEEP: Duration = Duration::from_millis(50);
const SCHEDULE_COUNT: u64 = 100_000;
const IDLE_PERIOD: Duration = Duration::from_secs(3);

type MakeInbox = fn() -> Inbox;
type Stage = fn(&mut Transaction, Envelope) -> onceward::Result<()>;

const HANDLERS: [(&str, MakeInbox); 4] = [
    ("blocking", || Inbox::new(INBOX).on(JOB, |_, _| Ok(()))),
    ("async", || Inbox::new(INBOX).on_async(JOB, async |_, _| Ok(()))),
    ("batches of 100", || {
        Inbox::new(INBOX).on_batch(JOB, Batching::new(100, Duration::ZERO), |_, _| Ok(()))
    }),
    ("async, 10,000 × 50 ms", || {
        Inbox::new(INBOX).max_concurrent_calls(SLEEPER_COUNT).on_async(JOB, async |_, _| {
            tokio::time::sleep(SLEEP).await;
            Ok(())
        })
    }),
];

const TIMERS: [(&str, Stage); 3] = [
    ("reschedule", |tx, envelope| {
        let time = tx.now() + HOUR;
        if tx.reschedule(INBOX, envelope.id(), time)? {
            Ok(())
        } else {
            tx.send(INBOX, envelope.with_deliver_at(time))
        }
    }),
    ("set_timer", |tx, envelope| tx.set_timer(INBOX, envelope, tx.now() + HOUR)),
    ("debounce", |tx, envelope| tx.debounce(INBOX, envelope, Debounce::new(HOUR, HOUR))),
];

#[derive(Args)]
pub struct Options {
    /// Messages in each run
    #[arg(long, default_value = "500000")]
    messages: NonZeroU64,
    /// Rounds to take the median of
    #[arg(long, default_value = "3")]
    rounds: NonZeroUsize,
    #[command(flatten)]
    disk: DiskOptions,
}

fn make_job(number: u64) -> onceward::Result<Envelope> {
    JOB.envelope(MessageId::new(format!("{number:012}"))?, &[0; 100])
}

/// Calls `stage` with `count` jobs, in large commits.
fn stage_jobs(engine: &Engine, count: u64, stage: Stage) -> Result<()> {
    let stage_from = |first: u64| {
        let numbers = first..count.min(first + MESSAGES_PER_COMMIT);
        engine.submit(|tx| numbers.clone().try_for_each(|number| stage(tx, make_job(number)?)))
    };
    run_pipelined((0..count).step_by(MESSAGES_PER_COMMIT as usize), stage_from, |()| true)
}

impl Options {
    pub fn run(&self) -> Result<()> {
        self.compare_handlers()?;
        self.compare_timers()?;
        self.disk.with_temp_dir(measure_schedules)
    }

    fn compare_handlers(&self) -> Result<()> {
        let runtime = Runtime::new()?;
        let (mut rates, mut thread_counts) = (HANDLERS.map(|_| Vec::new()), HANDLERS.map(|_| 0));
        for _ in 0..self.rounds.get() {
            for (index, (_, make_inbox)) in HANDLERS.into_iter().enumerate() {
                let (rate, thread_count) = self
                    .disk
                    .with_temp_dir(|dir| self.drain_backlog(dir, &runtime, make_inbox()))?;
                rates[index].push(rate);
                thread_counts[index] = thread_count.max(thread_counts[index]);
            }
        }
        let rates = rates.map(compute_median);
        let ideal_rate = SLEEPER_COUNT as f64 / SLEEP.as_secs_f64();
        println!("handler                  messages/s  threads  ratio");
        for (index, (name, _)) in HANDLERS.into_iter().enumerate() {
            let is_sleeping = index == HANDLERS.len() - 1;
            let (baseline, label) =
                if is_sleeping { (ideal_rate, "ideal") } else { (rates[0], "blocking") };
            let (rate, thread_count) = (rates[index], thread_counts[index]);
            println!("{name:<24}{rate:>11.0}{thread_count:>9}  {:.2}× {label}", rate / baseline);
        }
        Ok(())
    }

    /// Returns the messages handled per second, and the process's threads at the end.
    fn drain_backlog(&self, dir: &Path, runtime: &Runtime, inbox: Inbox) -> Result<(f64, u64)> {
        let handle = runtime.handle().clone();
        let engine =
            Engine::builder(dir).spawner(move |task| handle.spawn(task)).inbox(inbox).open()?;
        engine.pause(INBOX)?;
        stage_jobs(&engine, self.messages.get(), |tx, job| tx.send(INBOX, job))?;
        engine.checkpoint()?;
        let rate = measure_rate(self.messages.get(), || {
            engine.resume(INBOX)?;
            Ok(engine.wait_idle(TIMEOUT)?)
        })?;
        ensure!(engine.stats().pending() + engine.stats().dead == 0, "a message was not completed");
        Ok((rate, read_proc_value("/proc/self/status", "Threads:")?))
    }

    fn compare_timers(&self) -> Result<()> {
        println!("\ncall          commits/s with 100 names, and with 100,000");
        for (name, stage) in TIMERS {
            let measure = |name_count| {
                self.disk.with_temp_dir(|dir| self.move_timers(dir, stage, name_count))
            };
            println!("{name:<12}{:>11.0}{:>11.0}", measure(100)?, measure(100_000)?);
        }
        Ok(())
    }

    /// Returns the rate of pipelined commits that each move a random one of `name_count` timers.
    fn move_timers(&self, dir: &Path, stage: Stage, name_count: u64) -> Result<f64> {
        let engine = Engine::builder(dir).inbox(Inbox::new(INBOX).pull()).open()?;
        stage_jobs(&engine, name_count, stage)?;
        engine.checkpoint()?;
        let (count, mut rng) = (self.messages.get().div_ceil(4), fastrand::Rng::with_seed(1));
        let rate = measure_rate(count, || {
            let submit = |_| {
                let number = rng.u64(0..name_count);
                engine.submit(|tx| stage(tx, make_job(number)?))
            };
            run_pipelined(0..count, submit, |()| true)
        })?;
        ensure!(engine.stats().pending() == name_count, "a name has no timer, or several");
        Ok(rate)
    }
}

fn measure_schedules(dir: &Path) -> Result<()> {
    let open = || Engine::builder(dir).inbox(Inbox::new(INBOX).on(JOB, |_, _| Ok(()))).open();
    let engine = open()?;
    let without_schedules = measure_idle_cpu()?;
    let set_rate = measure_rate(SCHEDULE_COUNT, || {
        stage_jobs(&engine, SCHEDULE_COUNT, |tx, job| {
            tx.set_schedule(INBOX, job, &Schedule::cron("0 9 29 2 *").time_zone("Europe/Oslo"))
        })
    })?;
    engine.close()?;
    let start = Instant::now();
    let engine = open()?;
    println!(
        "\n{SCHEDULE_COUNT} schedules: {set_rate:.0} set/s, opened in {:.1?}",
        start.elapsed()
    );
    println!(
        "idle CPU in {IDLE_PERIOD:?}: {:.1?}, and {without_schedules:.1?} with none",
        measure_idle_cpu()?
    );

    // All then tick at one time, which is in the past once they have been set.
    engine.pause(INBOX)?;
    engine.pause("onceward/schedules")?;
    stage_jobs(&engine, SCHEDULE_COUNT, |tx, job| {
        tx.set_schedule(
            INBOX,
            job,
            &Schedule::every(HOUR).starting_at(tx.now() + Duration::from_millis(1)),
        )
    })?;
    let tick_rate = measure_rate(SCHEDULE_COUNT, || {
        engine.resume(INBOX)?;
        engine.resume("onceward/schedules")?;
        Ok(engine.wait_idle(TIMEOUT)?)
    })?;
    let view = engine.snapshot()?;
    ensure!(
        view.schedules(None).all(|it| it.is_ok_and(|it| it.last_tick.is_some())),
        "a tick is missing"
    );
    println!("all due at once: {tick_rate:.0} ticks/s, sent and handled");
    Ok(())
}

/// Lets background work finish, and returns the process's CPU time during `IDLE_PERIOD`.
fn measure_idle_cpu() -> Result<Duration> {
    let read_cpu_time = || nix::time::ClockId::CLOCK_PROCESS_CPUTIME_ID.now().map(Duration::from);
    thread::sleep(IDLE_PERIOD);
    let start = read_cpu_time()?;
    thread::sleep(IDLE_PERIOD);
    Ok(read_cpu_time()? - start)
}
