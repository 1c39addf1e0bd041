//! Three nodes compete for one replica. Requests fail, succeed while they report a failure, and arrive
//! late. Nodes are paused, killed and stripped of their disks, and cleanup runs all the while.
//!
//! `ONCEWARD_FAILOVER_SEEDS=FROM..TO` selects the seeds.

mod model;
mod node;
mod scheduler;

use std::ops::{Range, RangeBounds};
use std::sync::Arc;
use std::time::Duration;

use object_store::PutPayload;
use object_store::memory::InMemory;
use object_store::path::Path;
use onceward::testing::Sim;
use onceward::{Filter, Replay, Result, Timestamp};
use onceward_replication::RestorePoint;
use parking_lot::Mutex;

use model::Model;
use node::Process;
use scheduler::{NODE_COUNT, Scheduler};

const FAILOVERS_PER_SEED: u64 = 40;

/// A fault that the simulation must catch.
#[derive(Clone, Copy, PartialEq, Eq)]
enum PlantedFault {
    /// A primary's batch counts as written although it has met a seal.
    MissingFence,
}

struct World {
    is_low_latency: bool,
    planted_fault: Option<PlantedFault>,
    started_at: Timestamp,
    objects: Arc<InMemory>,
    scheduler: Scheduler,
    /// Locked on its own, because a caller may hold `state`.
    rng: Mutex<fastrand::Rng>,
    state: Mutex<WorldState>,
}

struct WorldState {
    /// The latest time on any node's clock.
    now: Timestamp,
    late_writes: Vec<(Path, PutPayload)>,
    /// The highest epoch so far, and its node.
    last_primary: (u64, Option<usize>),
    model: Model,
    counts: Counts,
}

/// Shows that a run has exercised what it claims to.
#[derive(Clone, Copy, Debug, Default)]
struct Counts {
    failovers: u64,
    destroyed_disks: u64,
    fenced_primaries: u64,
    deletions: u64,
    acknowledgements: u64,
}

impl World {
    fn generate(&self, range: impl RangeBounds<u64>) -> u64 {
        self.rng.lock().u64(range)
    }

    /// Returns `true` once in `odds` calls.
    fn roll(&self, odds: u64) -> bool {
        self.generate(..odds) == 0
    }

    fn is_finished(&self) -> bool {
        let state = self.state.lock();
        state.counts.failovers >= FAILOVERS_PER_SEED || !state.model.violations.is_empty()
    }

    /// A failover is a later epoch on another node.
    fn record_promotion(&self, node: Option<usize>, epoch: u64) {
        let mut state = self.state.lock();
        let (last_epoch, last_node) = state.last_primary;
        if epoch > last_epoch {
            state.counts.failovers += u64::from(last_node.is_some() && last_node != node);
            state.last_primary = (epoch, node);
        }
    }

    /// Opens the store on a new machine, finishes its work, and checks the result.
    fn check_final_state(self: &Arc<Self>) -> Result<()> {
        let sim = Sim::new(self.generate(..));
        let process = Process::new(self, None, &sim);
        let engine = process.make_builder().open()?;
        // Crashes can make a message look like poison.
        for _ in 0..2 {
            engine.replay_all(Filter::all(), Replay::default())?;
            sim.advance(Duration::from_mins(10));
        }
        self.state.lock().model.check_final_state(&engine)?;
        engine.close()?;
        let (_, copy) =
            process.make_replication().rehearse(sim.builder("copy"), RestorePoint::Latest)?;
        let original = sim.builder("store").verify()?;
        assert_eq!((copy.rows, copy.pending, copy.dead), (original.rows, 0, 0));
        Ok(())
    }
}

/// Adds the seed's counts to `total`, and returns its violations.
fn run_seed(
    seed: u64,
    is_low_latency: bool,
    planted_fault: Option<PlantedFault>,
    total: &mut Counts,
) -> Vec<String> {
    let now = Sim::new(0).clock().now();
    let state = WorldState {
        now,
        late_writes: Vec::new(),
        last_primary: (0, None),
        model: Model::default(),
        counts: Counts::default(),
    };
    let world = Arc::new(World {
        is_low_latency,
        planted_fault,
        started_at: now,
        objects: Arc::default(),
        scheduler: Scheduler::new(seed),
        rng: Mutex::new(fastrand::Rng::with_seed(!seed)),
        state: Mutex::new(state),
    });
    std::thread::scope(|scope| {
        for node in 0..NODE_COUNT {
            let world = &world;
            scope.spawn(move || node::run_node(world, node));
        }
    });
    let final_error = world.check_final_state().err();
    let WorldState { model, counts, .. } = &mut *world.state.lock();
    total.failovers += counts.failovers;
    total.destroyed_disks += counts.destroyed_disks;
    total.fenced_primaries += counts.fenced_primaries;
    total.deletions += counts.deletions;
    total.acknowledgements += model.count_acknowledgements();
    model.violations.drain(..).chain(final_error.map(|it| it.to_string())).collect()
}

fn get_seeds(default: Range<u64>) -> Range<u64> {
    let Ok(text) = std::env::var("ONCEWARD_FAILOVER_SEEDS") else { return default };
    let (from, to) = text.split_once("..").expect("ONCEWARD_FAILOVER_SEEDS must be FROM..TO");
    from.parse().unwrap()..to.parse().unwrap()
}

fn check_seeds(seeds: Range<u64>, is_low_latency: bool) {
    let mut total = Counts::default();
    for seed in seeds {
        let violations = run_seed(seed, is_low_latency, None, &mut total);
        assert!(
            violations.is_empty(),
            "ONCEWARD_FAILOVER_SEEDS={seed}..{}: {violations:#?}",
            seed + 1
        );
    }
    println!("{total:?}");
    let Counts { destroyed_disks, fenced_primaries, deletions, acknowledgements, .. } = total;
    assert!(destroyed_disks.min(fenced_primaries).min(deletions).min(acknowledgements) > 0);
}

#[test]
fn failovers_lose_and_repeat_nothing_in_the_default_mode() {
    check_seeds(get_seeds(0..3), false);
}

#[test]
fn failovers_lose_and_repeat_nothing_that_has_left_in_the_low_latency_mode() {
    check_seeds(get_seeds(0..2), true);
}

#[test]
fn a_missing_fence_is_caught() {
    // In some seeds, a node stops at the damaged history before the model sees a lost commit.
    let mut violations = (0..5).flat_map(|seed| {
        run_seed(seed, false, Some(PlantedFault::MissingFence), &mut Counts::default())
    });
    assert!(violations.any(|it| it.contains("acknowledged")));
}
