//! A ring of nodes, each of which sends to the next.

use std::time::Duration;

use onceward::testing::{LinkFaults, Sim};
use onceward::{QueueKind, Result, Status, Transaction};

use crate::app::App;
use crate::config::{Config, MAX_WINDOW};
use crate::messages::{INBOXES, PULL, WORK};
use crate::model::{Model, check_order};
use crate::node::{Node, Stop};
use crate::oracle::{Observations, Oracle};
use crate::rng::SimRng;
use crate::timeline::Timeline;

const DRAIN_TIMEOUT: Duration = Duration::from_secs(600);
const MIN_TIME_STEP: Duration = Duration::from_millis(50);
const MAX_TIME_STEP: Duration = Duration::from_secs(25);
/// Shorter than a lease, because pull consumers are polled only between steps.
const MAX_TIME_STEP_WITH_LEASE: Duration = Duration::from_secs(3);

pub struct Cluster {
    pub sim: Sim,
    pub rng: SimRng,
    pub nodes: Vec<Node>,
}

impl Cluster {
    /// Creates `size` nodes, and opens none.
    pub fn new(seed: u64, size: usize) -> Self {
        let (sim, rng) = (Sim::new(seed), SimRng::new(seed));
        let config = Config::random(&rng);
        let make_endpoint = |_| {
            let machine = sim.add_machine();
            let timeline = Timeline::new(machine.clock().clone(), config.clone());
            (machine, Oracle::new(Observations::new(timeline).into()), sim.link(WORK))
        };
        let endpoints: Vec<_> = (0..size).map(make_endpoint).collect();
        let node = |index: usize| {
            let (machine, oracle, inbound) = endpoints[index].clone();
            let (_, next_oracle, link) = endpoints[(index + 1) % size].clone();
            let app = App {
                name: format!("node-{index}"),
                rng: rng.clone(),
                config: config.clone(),
                has_high_limits: false,
                oracle,
                next_oracle,
                link,
                sim: sim.clone(),
                machine,
                sends_poison: false,
                trims_dead_letters: false,
            };
            Node::new(app, inbound)
        };
        let nodes = (0..size).map(node).collect();
        Self { sim, rng, nodes }
    }

    /// Makes one call, runs up to 32 random steps, and may skip up to 3 s.
    pub fn tick(&mut self) {
        let caller = self.rng.gen_range(0..self.nodes.len() as u64) as usize;
        self.nodes[caller].make_random_call();
        for _ in 0..self.rng.pick(&[0, 1, 4, 16, 32]) {
            if !self.sim.step() {
                break;
            }
            self.nodes.iter_mut().for_each(Node::poll_and_check);
        }
        if self.rng.one_in(2) {
            self.sim.skip(self.rng.gen_duration(Duration::from_secs(3)));
        }
    }

    /// Clears every fault, and checks that every message then reaches a final state.
    pub fn drain_and_audit(&mut self) -> Vec<Model> {
        self.rng.disable_failures();
        for node in &mut self.nodes {
            clear_faults(node).expect("stuck: a store on a healthy disk does not work");
        }
        self.drain_and_audit_with_current_disks()
    }

    /// As [`drain_and_audit`](Self::drain_and_audit), but changes no disk's capacity.
    pub fn drain_and_audit_with_current_disks(&mut self) -> Vec<Model> {
        // A message that is due by a clock that has since gone back waits for that time to return.
        let is_settled = self.drain() || {
            self.sim.skip(self.nodes.iter().map(get_clock_lag).max().unwrap_or_default());
            self.drain()
        };
        let queues: Vec<_> = self.nodes.iter().map(|node| node.engine().queues()).collect();
        assert!(is_settled, "stuck: messages are still pending: {queues:#?}");

        let models = self.nodes.iter().map(Node::audit).collect::<Result<Vec<_>>>();
        let models = models.expect("stuck: a store on a healthy disk cannot be read");
        for (node, model) in self.nodes.iter().zip(&models) {
            let observations = &mut *node.app.oracle.lock();
            if check_order(&models, model.applied.iter().chain(&observations.mailed)) > 0 {
                observations.coverage.insert("replay_all_order");
            }
            assert_eq!(observations.violations.first(), None, "on {}", node.app.name);
        }
        models
    }

    /// Checks that an idle store expires every deduplication record and dead letter, and verifies after closing.
    pub fn check_retention(&mut self) {
        for node in &mut self.nodes {
            node.stop(Stop::Close);
            node.app.trims_dead_letters = true;
            node.open().expect("stuck: a store on a healthy disk does not open");
        }
        for node in &self.nodes {
            // A record's time is its `sent_at`, which may come from any node's clock.
            let latest = self
                .nodes
                .iter()
                .map(|other| other.app.machine.clock().now() + get_clock_lag(other));
            let now = node.app.machine.clock().now();
            self.sim.skip(latest.max().unwrap_or(now).since(now));
        }
        self.sim.advance(4 * MAX_WINDOW);
        for node in &mut self.nodes {
            let stats = node.engine().stats();
            assert_eq!(
                (stats.remembered_ids, stats.dead),
                (0, 0),
                "stuck: records or dead letters never expired"
            );
            node.stop(Stop::Close);
            node.verify();
        }
    }

    /// Returns `true` once every queue is empty, or `false` after `DRAIN_TIMEOUT` without progress.
    fn drain(&mut self) -> bool {
        let (mut elapsed, mut time_step) = (Duration::ZERO, MIN_TIME_STEP);
        let mut min_pending = u64::MAX;
        while elapsed < DRAIN_TIMEOUT {
            // A killed process is down for the rest of a step, which counts towards retry timeouts.
            while !self.run_until_idle() {
                time_step = MIN_TIME_STEP;
            }
            let pending = self.nodes.iter().map(|node| node.engine().stats().pending()).sum();
            if pending == 0 {
                return true;
            }
            // A pull consumer is polled only a few times in each step.
            if pending < min_pending {
                (min_pending, elapsed) = (pending, Duration::ZERO);
            }
            if self.nodes.iter().any(has_pulled_lease) {
                time_step = time_step.min(MAX_TIME_STEP_WITH_LEASE);
            }
            self.sim.advance(time_step);
            elapsed += time_step;
            let is_killed = self.nodes.iter().any(Node::is_killed);
            time_step = if is_killed { MIN_TIME_STEP } else { MAX_TIME_STEP.min(4 * time_step) };
        }
        false
    }

    /// Runs all work that needs no time to pass. Returns `false` if a callback killed a process.
    fn run_until_idle(&mut self) -> bool {
        for node in &mut self.nodes {
            reopen_while_killed(node).expect("stuck: a store on a healthy disk does not open");
            node.engine()
                .transact(recall_deferred)
                .expect("stuck: a commit fails on a healthy disk");
        }
        for _ in 0..8 {
            self.nodes.iter_mut().for_each(Node::poll_and_check);
            self.sim.run_until_idle();
        }
        !self.nodes.iter().any(Node::is_killed)
    }
}

fn has_pulled_lease(node: &Node) -> bool {
    let queues = node.engine().queues().expect("stuck: a store on a healthy disk cannot be read");
    queues.iter().any(|queue| queue.name == PULL && queue.active > 0)
}

/// Returns how far a node's clock is behind its latest reading.
fn get_clock_lag(node: &Node) -> Duration {
    node.app.oracle.lock().timeline.get_max_time().since(node.app.machine.clock().now())
}

fn clear_faults(node: &mut Node) -> Result<()> {
    let disk = node.app.machine.disk().clone();
    disk.clear_faults();
    disk.set_capacity(None);
    if node.client().is_none() || disk.will_halt() {
        reopen(node, Stop::PowerCut)?;
    }
    // Adding a removed destination calls `on_retired` for the rest of its backlog.
    loop {
        reopen_while_killed(node)?;
        node.inbound.connect(node.engine()).set_faults(LinkFaults::default());
        let restored = node.client().expect("the node was just opened").restore_queues();
        if !node.is_killed() {
            return restored;
        }
    }
}

/// Returns `Ok` also if a callback kills the new process.
fn reopen(node: &mut Node, stop: Stop) -> Result<()> {
    node.stop(stop);
    node.verify();
    node.open().or_else(|error| if node.is_killed() { Ok(()) } else { Err(error) })
}

fn reopen_while_killed(node: &mut Node) -> Result<()> {
    while node.is_killed() {
        reopen(node, Stop::Kill)?;
    }
    Ok(())
}

fn recall_deferred(tx: &mut Transaction) -> Result<()> {
    for inbox in INBOXES {
        let pending: Vec<_> = tx.pending(QueueKind::Inbox, inbox, None).collect::<Result<_>>()?;
        for deferred in pending.iter().filter(|it| it.status == Status::Deferred) {
            tx.recall(inbox, deferred.message.id())?;
        }
    }
    Ok(())
}
