//! Three nodes under randomly injected faults of every kind.

use std::collections::BTreeSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use onceward::testing::{Fault, LinkFaults};

use crate::cluster::Cluster;
use crate::messages::WINDOW;
use crate::node::{Node, Stop};
use crate::oracle::is_disk_full;
use crate::reproduce::{read_range_from_env, run_reproducibly};

const SEEDS: &str = "ONCEWARD_SEEDS";
const DEFAULT_SEEDS: std::ops::Range<u64> = 0..8;
const TICKS: u32 = 300;
const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);

/// The coverage points that the default seeds must reach.
const REQUIRED_COVERAGE: [&str; 28] = [
    "accepted",
    "duplicate",
    "expired",
    "backpressured",
    "rejected",
    "retries_exhausted",
    "no_subscriber",
    "overflow",
    "past_expiry",
    "too_old",
    "poison",
    "destination_removed",
    "no_source",
    "id_in_use",
    "id_cancelled",
    "already_accepted",
    "resend_below_floor",
    "self_reschedule",
    "retry_now",
    "replay_all_order",
    "name_conflict",
    "sent_in_future",
    "lease_ended",
    "not_committed",
    "outcome_unknown",
    "disk_full",
    "compacted",
    "crash_in_compact",
];

type FaultAction = fn(&mut Node);

const FAULT_ACTIONS: [(u64, FaultAction); 11] = [
    (10, |node| restart(node, pick_stop(node))),
    (8, |node| node.app.machine.disk().halt_after(node.app.rng.gen_range(0..30))),
    (8, arm_disk_fault),
    (2, fill_disk),
    (2, |node| node.app.machine.disk().set_capacity(None)),
    (3, set_link_faults),
    (1, |node| node.inbound.disconnect()),
    (2, step_clock),
    (2, |node| _ = node.check_error_allowed(node.audit())),
    (1, |node| _ = node.audit_backup()),
    (2, compact),
];

/// The result of one run.
#[derive(Debug, PartialEq, Eq)]
struct Summary {
    recovery_count: u64,
    applied: usize,
    coverage: BTreeSet<&'static str>,
    /// A hash of all observations and of every byte on the disks.
    fingerprint: u64,
}

fn run_seed(seed: u64) -> Summary {
    let mut cluster = Cluster::new(seed, 3);
    let rng = cluster.rng.clone();
    for node in &mut cluster.nodes {
        node.app.sends_poison = true;
    }
    // Each seed disables some fault kinds, so that they do not always mask the others.
    let mut actions = FAULT_ACTIONS;
    actions.iter_mut().skip(1).filter(|_| rng.one_in(4)).for_each(|(weight, _)| *weight = 0);
    let fault_odds = rng.pick(&[1, 2, 8]);

    for _ in 0..TICKS {
        for node in &mut cluster.nodes {
            if node.client().is_none() || node.app.machine.disk().is_halted() {
                restart(node, pick_stop(node));
            }
        }
        cluster.tick();
        let node = &mut cluster.nodes[rng.gen_range(0..3) as usize];
        if rng.one_in(fault_odds) {
            rng.pick_weighted(&actions)(node);
        }
        if rng.one_in(150) {
            cluster.sim.skip(rng.gen_duration(2 * WINDOW));
        }
    }
    let applied = cluster.drain_and_audit().iter().map(|model| model.applied.len()).sum();
    cluster.check_retention();
    let recovery_count = cluster.nodes.iter().map(|node| node.recovery_count).sum();
    let coverage =
        cluster.nodes.iter().flat_map(|node| node.app.oracle.lock().coverage.clone()).collect();
    Summary { recovery_count, applied, coverage, fingerprint: compute_fingerprint(&cluster) }
}

fn compact(node: &mut Node) {
    if let Some(client) = node.client() {
        _ = node.check_error_allowed(client.compact_and_check());
    }
}

fn pick_stop(node: &Node) -> Stop {
    // Closing does not restart a halted disk.
    let close_weight = u64::from(!node.app.machine.disk().will_halt());
    node.app.rng.pick_weighted(&[(5, Stop::PowerCut), (3, Stop::Kill), (close_weight, Stop::Close)])
}

/// Ends the process and starts another. Faults and crashes may be injected into recovery too.
fn restart(node: &mut Node, stop: Stop) {
    let (disk, rng) = (node.app.machine.disk().clone(), node.app.rng.clone());
    node.stop(stop);
    disk.clear_faults();
    node.verify();
    let has_fault = rng.one_in(3);
    match (has_fault, rng.one_in(2)) {
        (true, true) => disk.halt_after(rng.gen_range(0..16)),
        (true, false) => arm_disk_fault(node),
        (false, _) => {}
    }
    if let Err(error) = node.open() {
        let is_expected = has_fault || is_disk_full(&error) || node.is_killed();
        assert!(is_expected, "stuck: a store on a healthy disk does not open: {error}");
        disk.set_capacity(None);
        restart(node, pick_stop(node));
    }
}

fn arm_disk_fault(node: &mut Node) {
    let rng = &node.app.rng;
    let fault = rng.pick_weighted(&[
        (4, Fault::Sync),
        (2, Fault::Write),
        (2, Fault::Read),
        (1, Fault::SyncDir),
        (1, Fault::Open),
    ]);
    let path = if fault == Fault::SyncDir { "" } else { rng.pick(&["journal", "index"]) };
    node.app.machine.disk().fail(fault, path, rng.gen_range(0..4));
}

fn fill_disk(node: &mut Node) {
    let disk = node.app.machine.disk();
    disk.set_capacity(Some(disk.used() + node.app.rng.pick(&[0, 8 << 10, 32 << 10])));
}

/// Also ends a partition.
fn set_link_faults(node: &mut Node) {
    let rng = &node.app.rng;
    let [lose_request, lose_reply, repeat] = [(); 3].map(|()| rng.pick(&[0.0, 0.1, 0.3, 0.9]));
    let max_delay = rng.pick(&[Duration::ZERO, WINDOW / 60, WINDOW / 6, 3 * WINDOW]);
    node.inbound.connect(node.engine()).set_faults(LinkFaults {
        lose_request,
        lose_reply,
        repeat,
        max_delay,
    });
}

fn step_clock(node: &mut Node) {
    let (rng, clock) = (&node.app.rng, node.app.machine.clock());
    let step =
        rng.gen_duration(rng.pick_weighted(&[(8, WINDOW / 10), (6, 2 * WINDOW), (1, 10 * YEAR)]));
    let time = if rng.one_in(2) { clock.now() + step } else { clock.now() - step };
    node.app.oracle.lock().timeline.step_clock(time);
}

fn compute_fingerprint(cluster: &Cluster) -> u64 {
    let mut hasher = DefaultHasher::new();
    for Node { app, .. } in &cluster.nodes {
        let disk = app.machine.disk();
        (format!("{:?}", app.oracle.lock()), disk.operations()).hash(&mut hasher);
        disk.files().iter().for_each(|path| (path, disk.read(path)).hash(&mut hasher));
    }
    hasher.finish()
}

#[test]
fn every_guarantee_holds_under_random_faults() {
    let (mut recovery_count, mut applied, mut coverage) = (0, 0, BTreeSet::new());
    for seed in read_range_from_env(SEEDS).unwrap_or(DEFAULT_SEEDS) {
        let summary = run_reproducibly(SEEDS, seed, "under_random_faults", || run_seed(seed));
        (recovery_count, applied) =
            (recovery_count + summary.recovery_count, applied + summary.applied);
        coverage.extend(summary.coverage);
        println!(
            "through seed {seed}: {recovery_count} crash recoveries, {applied} messages applied"
        );
    }
    println!("coverage: {coverage:?}");
    let missed: Vec<_> =
        REQUIRED_COVERAGE.iter().filter(|&kind| !coverage.contains(kind)).collect();
    assert!(
        read_range_from_env(SEEDS).is_some() || missed.is_empty(),
        "the default seeds never reached {missed:?}"
    );
}

#[test]
fn the_same_seed_gives_the_same_run() {
    let first = run_seed(100);
    assert_eq!(run_seed(100), first);
    assert_ne!(run_seed(101).fingerprint, first.fingerprint);
}
