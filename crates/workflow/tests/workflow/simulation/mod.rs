//! Random programs under crashes, conflicts, errors and changing options, against a model.

mod model;
mod program;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fastrand::Rng;
use onceward::testing::Sim;
use onceward::{Answer, Blocking, Engine, MessageId, Report, Transaction};
use onceward_workflow::*;

use crate::fixture::*;
use model::{ModelRun, check_final_state, check_recovery};
use program::*;

const SEEDS_VARIABLE: &str = "ONCEWARD_WORKFLOW_SEEDS";
const ACTION_COUNT: u32 = 120;

struct Simulation {
    sim: Sim,
    rng: Rng,
    environment: SharedEnvironment,
    engine: Engine,
    runs: BTreeMap<MessageId, ModelRun>,
    watches: Vec<(MessageId, RunWatch<Vec<u64>>)>,
    /// The number of the last client transaction, which that transaction also stores.
    call_count: u64,
    crash_count: u64,
}

fn open_engine(sim: &Sim, rng: &mut Rng, environment: &SharedEnvironment) -> Engine {
    let shared = environment.clone();
    let workflows = Workflows::new()
        .register(PROGRAM, move |ctx, input| interpret(shared, ctx, input))
        .max_cached_runs([0, 2, 100, 100][rng.usize(..4)])
        .max_steps_per_commit([1, 2, 64][rng.usize(..3)]);
    let echo =
        Blocking::new(|send| Ok(Report::from(Answer::Accepted).with_reply(send.payload().clone())));
    let builder = sim.builder(STORE).inbox(make_receiving_inbox()).destination("echo", echo);
    let engine = workflows.install(builder).open().unwrap();
    environment.lock().unwrap().engine = engine.downgrade();
    engine
}

impl Simulation {
    fn new(seed: u64) -> Self {
        let (sim, mut rng) = (Sim::new(seed), Rng::with_seed(seed));
        let environment = Arc::new(Mutex::new(Environment {
            rng: rng.fork(),
            has_faults: true,
            engine: Default::default(),
            calls: BTreeMap::new(),
            conflict_count: 0,
        }));
        let engine = open_engine(&sim, &mut rng, &environment);
        let (runs, watches) = (BTreeMap::new(), Vec::new());
        Self { sim, rng, environment, engine, runs, watches, call_count: 0, crash_count: 0 }
    }

    fn crash_and_recover(&mut self) {
        if self.rng.bool() {
            self.sim.crash()
        } else {
            self.sim.kill()
        }
        self.crash_count += 1;
        self.watches.clear();
        let _ = self.engine.close_within(Duration::ZERO);
        self.engine = open_engine(&self.sim, &mut self.rng, &self.environment);
        check_recovery(
            &self.engine.snapshot().unwrap(),
            &self.runs,
            &self.environment.lock().unwrap(),
        );
    }

    /// Returns `true` if `work` has committed, which after a crash only the store can tell.
    fn commit(&mut self, mut work: impl FnMut(&mut Transaction) -> Result<()>) -> bool {
        self.call_count += 1;
        let result = self.engine.transact_with(|tx| {
            tx.put(COUNTERS, "calls", &self.call_count)?;
            work(tx)
        });
        match result {
            Ok(()) => return true,
            Err(Error::WrongStatus { .. }) => return false,
            Err(error) => assert!(self.sim.disk().is_halted(), "unexpected error: {error}"),
        }
        self.crash_and_recover();
        self.engine.snapshot().unwrap().get(COUNTERS, "calls").unwrap() == Some(self.call_count)
    }

    fn start_run(&mut self) {
        let id = parse_id(&format!("run-{}", self.call_count));
        let (input, mut watch) = ((generate_program(&mut self.rng, false), Vec::new()), None);
        let is_started = self.commit(|tx| {
            PROGRAM.start(tx, &id, &input)?;
            PROGRAM.watch(tx, &id).map(|it| watch = Some(it))
        });
        if is_started {
            self.watches.extend(watch.map(|watch| (id.clone(), watch)));
            let run = ModelRun {
                program: input.0,
                signal_count: 0,
                is_cancelled: false,
                is_terminated: false,
                acknowledged: None,
            };
            self.runs.insert(id, run);
        }
    }

    fn send_signal(&mut self, id: &MessageId) {
        let value = self.runs[id].signal_count;
        let is_sent = self.commit(|tx| NUMBER.send(tx, id, &value));
        self.runs.get_mut(id).unwrap().signal_count += u64::from(is_sent);
    }

    fn act_randomly(&mut self) {
        let id = self.rng.choice(self.runs.keys()).cloned();
        match (self.rng.u8(..40), id) {
            (0..6, _) | (_, None) => self.start_run(),
            (6..14, Some(id)) => self.send_signal(&id),
            (14..16, Some(id)) => {
                let is_cancelled = self.commit(|tx| cancel_run(tx, &id));
                self.runs.get_mut(&id).unwrap().is_cancelled |= is_cancelled;
            }
            (16, Some(id)) => {
                let is_terminated = self.commit(|tx| terminate_run(tx, &id, "a test"));
                self.runs.get_mut(&id).unwrap().is_terminated |= is_terminated;
            }
            (17..20, _) => self.sim.disk().halt_after(self.rng.u64(..12)),
            (20, _) => self.crash_and_recover(),
            (21..25, _) => self.sim.skip(self.rng.u32(..15) * SECOND),
            _ => (0..self.rng.u32(..20)).for_each(|_| _ = self.sim.step()),
        }
        self.collect_results();
        if self.sim.disk().is_halted() {
            self.crash_and_recover();
        }
    }

    /// Polls the watches, without running any of the engine's work.
    fn collect_results(&mut self) {
        let mut context = std::task::Context::from_waker(std::task::Waker::noop());
        self.watches.retain_mut(|(id, watch)| {
            let std::task::Poll::Ready(result) = std::pin::Pin::new(watch).poll(&mut context)
            else {
                return true;
            };
            self.runs.get_mut(id).unwrap().acknowledged = result.ok();
            false
        });
    }

    fn finish(&mut self) {
        self.environment.lock().unwrap().has_faults = false;
        self.crash_and_recover();
        for id in self.runs.keys().cloned().collect::<Vec<_>>() {
            let wait_count = self.runs[&id]
                .program
                .iter()
                .filter(|it| matches!(it, Instruction::Receive | Instruction::ReceiveTimeout));
            (0..wait_count.count()).for_each(|_| self.send_signal(&id));
        }
        self.sim.advance(HOUR);
        let view = self.engine.snapshot().unwrap();
        check_recovery(&view, &self.runs, &self.environment.lock().unwrap());
        check_final_state(&view, &self.runs, &self.environment.lock().unwrap());
        drop(view);
        self.sim.skip(8 * DAY);
        self.sim.run_until_idle();
        assert_no_workflow_state(&self.engine);
    }
}

#[test]
fn random_programs_match_the_model_under_faults() {
    let seeds = std::env::var(SEEDS_VARIABLE).unwrap_or("0..10".into());
    let parse_seed = |text: &str| text.parse::<u64>().expect("expected `N` or `FROM..TO`");
    let seeds = match seeds.split_once("..") {
        Some((start, end)) => parse_seed(start)..parse_seed(end),
        None => parse_seed(&seeds)..parse_seed(&seeds) + 1,
    };
    let (mut run_count, mut crash_count, mut conflict_count) = (0, 0, 0);
    for seed in seeds {
        println!("{SEEDS_VARIABLE}={seed}");
        let mut simulation = Simulation::new(seed);
        (0..ACTION_COUNT).for_each(|_| simulation.act_randomly());
        simulation.finish();
        run_count += simulation.runs.len();
        crash_count += simulation.crash_count;
        conflict_count += simulation.environment.lock().unwrap().conflict_count;
    }
    println!("{run_count} runs, {crash_count} crashes, {conflict_count} conflicts");
}
