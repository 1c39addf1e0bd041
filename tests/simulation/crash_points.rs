//! One mixed workload, crashed at each of its I/O operations in a separate run.

use std::path::PathBuf;

use onceward::testing::SimDisk;

use crate::cluster::Cluster;
use crate::messages::WINDOW;
use crate::node::{Node, STORE, Stop};
use crate::reproduce::{read_range_from_env, run_reproducibly};

const SEED: u64 = 1;
const CRASH_POINTS: &str = "ONCEWARD_CRASH_POINTS";
/// How many calls each process makes, and how it ends.
const PROCESS_RUNS: [(u32, Stop); 3] = [(33, Stop::Kill), (4, Stop::PowerCut), (3, Stop::Close)];

/// The size of a segment's header.
const HEADER_SIZE: usize = 4096;

/// Runs the workload for `crash_point` disk operations, and calls `inspect` after each call.
fn run_workload(cluster: &mut Cluster, crash_point: u64, mut inspect: impl FnMut(&Node)) {
    let disk = cluster.nodes[0].app.machine.disk().clone();
    for (call_count, stop) in PROCESS_RUNS {
        disk.halt_after(crash_point - disk.operations());
        let opened = cluster.nodes[0].open();
        assert!(opened.is_ok() || disk.is_halted(), "the store does not open: {opened:?}");
        for call_index in 0..call_count {
            if disk.is_halted() {
                return;
            }
            cluster.tick();
            if call_index % 8 == 7 {
                _ = cluster.nodes[0].engine().checkpoint();
                cluster.sim.skip(WINDOW / 2);
            }
            inspect(&cluster.nodes[0]);
        }
        if !disk.is_halted() {
            cluster.nodes[0].stop(stop);
        }
        if disk.is_halted() {
            return;
        }
    }
}

/// The last segment is preallocated and not yet written. So its body is zeros if the file is new,
/// and holds old groups if the file is recycled.
fn is_last_segment_recycled(disk: &SimDisk) -> bool {
    let is_segment = |path: &PathBuf| {
        let suffix = path.to_str().and_then(|path| path.strip_prefix(&format!("{STORE}/journal-")));
        suffix.is_some_and(|position| u64::from_str_radix(position, 16).is_ok())
    };
    let last = disk.files().into_iter().rfind(is_segment).and_then(|path| disk.read(path));
    last.expect("an open store has a segment")[HEADER_SIZE..].iter().any(|&byte| byte != 0)
}

/// Runs the workload without a crash, checks what it covers, and returns its disk operation count.
fn count_operations() -> u64 {
    let mut cluster = Cluster::new(SEED, 1);
    let (mut stats, mut recycled) = (Vec::new(), Vec::new());
    run_workload(&mut cluster, u64::MAX, |node| {
        stats.push(node.engine().stats());
        recycled.push(is_last_segment_recycled(node.app.machine.disk()));
    });
    assert!(
        stats.iter().any(|it| it.checkpoints > 3 && it.merges > 0 && it.floor.is_some()),
        "{stats:?}"
    );
    assert!(!recycled[0], "the last segment of a new store holds groups");
    assert!(recycled.contains(&true), "no segment was recycled");
    cluster.nodes[0].app.machine.disk().operations()
}

#[test]
fn a_crash_at_any_io_leaves_what_the_model_expects() {
    let operation_count = count_operations();
    for crash_point in read_range_from_env(CRASH_POINTS).unwrap_or(0..operation_count + 1) {
        run_reproducibly(CRASH_POINTS, crash_point, "a_crash_at_any_io", || {
            let mut cluster = Cluster::new(SEED, 1);
            run_workload(&mut cluster, crash_point, |_| {});
            let node = &mut cluster.nodes[0];
            node.app.machine.disk().reseed(crash_point);
            if crash_point % 3 == 0 {
                // Data that a recovery finds only in the page cache must survive a later power cut.
                node.stop(Stop::Kill);
                node.open().expect("the store opens after a kill");
            }
            node.stop(Stop::PowerCut);
            cluster.drain_and_audit();
        });
    }
    println!("crashed at each of {operation_count} operations");
}
