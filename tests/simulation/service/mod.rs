//! One service with async and batch handlers, hooks, timers, debouncing and schedules, under crashes,
//! disk faults and clock jumps.

mod app;
mod model;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use onceward::testing::{Fault, Sim};
use onceward::{
    DeadReason, Debounce, Engine, Filter, MessageId, MissedTicks, Overlap, QueueKind, Result,
    Schedule, Timestamp, Transaction, View,
};

use crate::node::STORE;
use crate::reproduce::{read_range_from_env, run_reproducibly};
use crate::rng::SimRng;
use app::{
    ASYNC_JOB, App, BATCH_JOB, DEBOUNCED, JOBS, LOG, REMOTE, TICK, TIMED, TIMER, append_event,
};
use model::{Event, Model};

const SEEDS: &str = "ONCEWARD_SERVICE_SEEDS";
const CALL_COUNT: u32 = 250;
const MINUTE: Duration = Duration::from_secs(60);
const DEBOUNCE: Debounce = Debounce::new(Duration::from_secs(2), Duration::from_secs(8));
/// Every schedule ticks at each minute. Only the first is never paused, and misses no tick.
const POLICIES: [(MissedTicks, Overlap); 3] = [
    (MissedTicks::SendAll, Overlap::Queue),
    (MissedTicks::SendLatest, Overlap::Allow),
    (MissedTicks::Skip, Overlap::Skip),
];
const REQUIRED_COVERAGE: [&str; 9] = [
    "batch",
    "dead_letter",
    "debounce_during_run",
    "debounce_replaced",
    "handled",
    "prefix_cancelled",
    "tick_after_backward_jump",
    "timer_fired",
    "timer_replaced",
];

struct Run {
    app: App,
    engine: Engine,
    /// The events that a result or a snapshot has shown to be durable, by index.
    observed: BTreeMap<u64, Event>,
    /// The latest time that the clock has had.
    max_time: Timestamp,
}

fn make_id(kind: &str, number: u64) -> Result<MessageId> {
    MessageId::new(kind)?.child(number.to_string())
}

fn set_schedule(tx: &mut Transaction, index: u64) -> Result<()> {
    let (missed_ticks, overlap) = POLICIES[index as usize];
    let schedule = if index == 1 { Schedule::every(MINUTE) } else { Schedule::cron("* * * * *") };
    let envelope = TICK.envelope(make_id("schedule", index)?, &index)?;
    tx.set_schedule(TIMED, envelope, &schedule.missed_ticks(missed_ticks).overlap(overlap))
}

/// Makes one random call, and returns the event for it.
fn make_call(tx: &mut Transaction, rng: &SimRng) -> Result<Option<Event>> {
    let (number, nonce) = (rng.gen_range(0..3), rng.gen_range(0..u64::MAX));
    let time = tx.now() + rng.gen_duration(MINUTE / 6);
    Ok(Some(match rng.gen_range(0..20) {
        0..9 => {
            let id = make_id("tenant", number)?.child(nonce.to_string())?;
            let mut envelope = rng.pick(&[ASYNC_JOB, BATCH_JOB, BATCH_JOB]).envelope(&id, &())?;
            envelope = envelope.with_expires_at(rng.one_in(6).then_some(time));
            if rng.one_in(4) {
                envelope = envelope.with_ordering_key(number.to_string());
            }
            tx.send(rng.pick(&[JOBS, JOBS, JOBS, REMOTE]), envelope)?;
            Event::Submitted(id)
        }
        9 => {
            let prefix = make_id("tenant", number)?;
            let count = tx.cancel_prefix(JOBS, &prefix)? + tx.withdraw_prefix(REMOTE, &prefix)?;
            Event::PrefixCancelled { prefix, count }
        }
        10..13 => {
            tx.set_timer(
                TIMED,
                TIMER.envelope(make_id("timer", number)?, &(number, nonce))?,
                time,
            )?;
            Event::TimerSet { name: number, nonce }
        }
        13 => {
            let was_pending = tx.cancel_timer(TIMED, &make_id("timer", number)?)?;
            Event::TimerCancelled { name: number, was_pending }
        }
        14..19 => {
            let key = number % 2;
            tx.debounce(TIMED, DEBOUNCED.envelope(make_id("key", key)?, &(key, nonce))?, DEBOUNCE)?;
            Event::Debounced { key, nonce }
        }
        _ => {
            let name = make_id("schedule", 2)?;
            match rng.gen_range(0..4) {
                0 => _ = tx.pause_schedule(&name)?,
                1 => _ = tx.resume_schedule(&name)?,
                2 => _ = tx.remove_schedule(&name)?,
                _ => set_schedule(tx, number)?,
            }
            return Ok(None);
        }
    }))
}

impl Run {
    fn new(seed: u64) -> Result<Self> {
        let app = App { sim: Sim::new(seed), rng: SimRng::new(seed) };
        let engine = app.open_engine()?;
        engine.transact(|tx| (0..3).try_for_each(|index| set_schedule(tx, index)))?;
        Ok(Self { max_time: engine.now(), app, engine, observed: BTreeMap::new() })
    }

    fn run_step(&mut self) {
        let App { sim, rng } = &self.app.clone();
        let logged = self.engine.transact(|tx| {
            make_call(tx, rng)?.map(|event| Ok((append_event(tx, &event)?, event))).transpose()
        });
        self.observed.extend(logged.ok().flatten());
        for _ in 0..rng.pick(&[0, 2, 8, 32]) {
            sim.step();
        }
        sim.skip(rng.gen_duration(MINUTE / 30));
        self.max_time = self.max_time.max(sim.clock().now());
        match rng.gen_range(0..100) {
            0..3 => sim.crash(),
            3 => sim.kill(),
            4 => _ = self.engine.close(),
            5 => sim.disk().fail(Fault::Sync, rng.pick(&["journal", "index"]), rng.gen_range(0..4)),
            6 => sim.disk().halt_after(rng.gen_range(0..20)),
            7 | 8 => sim.clock().set(sim.clock().now() + rng.gen_duration(10 * MINUTE)),
            9 | 10 => sim.clock().set(sim.clock().now() - rng.gen_duration(10 * MINUTE)),
            _ => {}
        }
        if self.engine.health().is_err() {
            self.restart();
        }
    }

    fn restart(&mut self) {
        let sim = &self.app.sim;
        _ = self.engine.close();
        sim.crash();
        sim.disk().clear_faults();
        sim.builder(STORE).verify().expect("corruption: the store does not verify");
        self.engine = self.app.open_engine().expect("stuck: the store does not open");
        self.audit().expect("stuck: the store cannot be read");
    }

    fn audit(&mut self) -> Result<Model> {
        let (view, mut model) = (self.engine.snapshot()?, Model::default());
        let log: BTreeMap<_, _> = view.range(LOG, ..)?.collect::<Result<_>>()?;
        for (index, event) in &self.observed {
            assert_eq!(log.get(index), Some(event), "lost commit: event {index} was observed");
        }
        log.values().for_each(|event| model.apply_event(event.clone()));
        self.observed = log;
        check_queues(&view, &model)?;
        Ok(model)
    }

    /// Clears every fault, and checks that all work then finishes.
    fn drain_and_audit(&mut self, start: Timestamp) -> Result<Model> {
        self.app.rng.disable_failures();
        self.restart();
        let sim = self.app.sim.clone();
        let end = self.max_time.max(sim.clock().now()) + 15 * MINUTE;
        sim.advance(end.since(sim.clock().now()));
        let model = self.audit()?;
        let is_debounce_idle = model.debounced.values().all(Vec::is_empty);
        assert!(
            model.pending_jobs.is_empty() && model.timers.is_empty() && is_debounce_idle,
            "stuck: work is pending"
        );

        let all_ticks = (1..).map(|count| start + count * MINUTE).take_while(|&tick| tick <= end);
        let all_ticks: Vec<_> = all_ticks.collect();
        let mut sent_ticks = model.ticks[&0].clone();
        sent_ticks.sort();
        assert_eq!(sent_ticks, all_ticks, "lost message: a tick of `SendAll`");
        assert!(
            model.ticks.values().flatten().all(|tick| tick.as_micros() % 60_000_000 == 0),
            "wrong tick"
        );
        assert_eq!(model.ticks[&1].last(), all_ticks.last(), "stuck: `SendLatest` has stopped");
        Ok(model)
    }
}

fn check_queues(view: &View, model: &Model) -> Result<()> {
    let pending = view.pending(QueueKind::Inbox, JOBS, None).chain(view.pending(
        QueueKind::Outbox,
        REMOTE,
        None,
    ));
    let pending =
        pending.map(|it| Ok(it?.message.id().clone())).collect::<Result<BTreeSet<_>>>()?;
    assert_eq!(pending, model.pending_jobs, "partial transaction: the pending jobs");
    let letters = view.dead_letters(Filter::all()).collect::<Result<Vec<_>>>()?;
    assert!(
        letters.iter().all(|it| it.reason != DeadReason::Poison),
        "wrong dead letter: {letters:?}"
    );
    let dead: BTreeSet<_> = letters.iter().map(|it| it.message.id().clone()).collect();
    assert_eq!(dead, model.dead_jobs, "partial transaction: the dead letters");

    let timed = view.pending(QueueKind::Inbox, TIMED, None).collect::<Result<Vec<_>>>()?;
    let timers = timed.iter().filter(|it| TIMER.matches(&it.message));
    let timers = timers.map(|it| TIMER.decode(&it.message)).collect::<Result<Vec<_>>>()?;
    assert_eq!(timers, Vec::from_iter(model.timers.clone()), "partial transaction: the timers");
    Ok(())
}

#[test]
fn handlers_hooks_timers_and_schedules_take_effect_once() {
    let mut coverage = BTreeSet::new();
    for seed in read_range_from_env(SEEDS).unwrap_or(0..8) {
        let model = run_reproducibly(SEEDS, seed, "take_effect_once", || {
            let mut run = Run::new(seed).expect("a new store opens");
            let start = run.max_time;
            for _ in 0..CALL_COUNT {
                run.run_step();
            }
            run.drain_and_audit(start).expect("stuck: the store cannot be read")
        });
        coverage.extend(model.coverage);
    }
    assert!(
        read_range_from_env(SEEDS).is_some() || coverage == REQUIRED_COVERAGE.into(),
        "{coverage:?}"
    );
}
