//! A disk that the store itself fills, and whose capacity never grows.

use onceward::{Error, QueueKind, Result};

use crate::cluster::Cluster;
use crate::messages::{MAIL, MessageSpec, PULL, RECEIVERS, WORK};
use crate::node::{Node, Stop};
use crate::oracle::is_disk_full;
use crate::reproduce::{read_range_from_env, run_reproducibly};

const SEEDS: &str = "ONCEWARD_DISK_FULL_SEEDS";

/// Sends to paused queues until the disk is full. Returns how many sends committed.
fn fill_disk(cluster: &mut Cluster) -> usize {
    let node = &mut cluster.nodes[0];
    for name in RECEIVERS {
        node.engine().pause(name).expect("the disk has free space");
    }
    let mut send_count = 0;
    loop {
        let mut spec = MessageSpec::plain(MessageSpec::random_id(&cluster.rng));
        spec.padding = cluster.rng.pick(&[2000, 9000]);
        let to = cluster.rng.pick(&[WORK, PULL, PULL, MAIL]);
        match node.engine().transact(|tx| node.app.send_message(tx, to, &spec)) {
            Ok(()) => send_count += 1,
            Err(Error::Backpressured(_)) => {}
            Err(error) if is_disk_full(&error) => return send_count,
            Err(error) => panic!("stuck: a send fails with {error}, expected a full disk"),
        }
        cluster.sim.run_until_idle();
        node.poll_and_check();
    }
}

fn cancel_some_messages(node: &Node) -> Result<()> {
    let view = node.engine().snapshot()?;
    let pending: Vec<_> =
        view.pending(QueueKind::Inbox, PULL, None).take(3).collect::<Result<_>>()?;
    drop(view);
    pending.iter().try_for_each(|it| {
        node.engine().transact(|tx| node.app.drop_message(tx, PULL, &it.message))
    })
}

fn run_seed(seed: u64) {
    let mut cluster = Cluster::new(seed, 1);
    let rng = cluster.rng.clone();
    rng.disable_failures();
    let node = &mut cluster.nodes[0];
    node.open().expect("a new store opens");
    let disk = node.app.machine.disk().clone();
    disk.set_capacity(Some(disk.used() + rng.gen_range(1200 << 10..2000 << 10)));
    // The second round shows that the first one's space is reusable.
    for _ in 0..2 {
        let send_count = fill_disk(&mut cluster);
        assert!(send_count >= 10, "stuck: the disk is full after only {send_count} sends");
        let node = &mut cluster.nodes[0];
        if let Some(stop) =
            rng.pick(&[None, Some(Stop::PowerCut), Some(Stop::Kill), Some(Stop::Close)])
        {
            node.stop(stop);
            node.verify();
            node.open().expect("stuck: a store on a full disk does not open");
        }
        cancel_some_messages(node).expect("stuck: cancel fails on a full disk");
        for name in RECEIVERS {
            node.engine().resume(name).expect("stuck: resume fails on a full disk");
        }
        cluster.drain_and_audit_with_current_disks();
    }
}

#[test]
fn a_store_that_fills_its_disk_drains() {
    for seed in read_range_from_env(SEEDS).unwrap_or(10..14) {
        run_reproducibly(SEEDS, seed, "fills_its_disk", || run_seed(seed));
    }
}
