//! Kills the example's three partitions and their broker at random points.

use std::collections::BTreeMap;
use std::env;
use std::path::PathBuf;
use std::time::Duration;

use async_nats::jetstream::stream::{Config, RetentionPolicy};

use crate::cluster::{Cluster, KillTarget, generate_transfers};
use crate::harness::TestHarness;
use crate::protocol::{Account, Transfer, create_partitions};

const TRANSFERS_PER_ROUND: usize = 100;

fn find_example_executable() -> PathBuf {
    let test_executable = env::current_exe().unwrap();
    let path = test_executable
        .ancestors()
        .map(|dir| dir.join("examples/partitions"))
        .find(|path| path.is_file());
    path.expect("run `cargo build -p onceward-nats --example partitions` first")
}

fn compute_expected_accounts(transfers: &[Transfer]) -> BTreeMap<String, Account> {
    let mut accounts = BTreeMap::<_, Account>::new();
    for Transfer { id, from, to, amount } in transfers.iter().cloned() {
        accounts.entry(from.clone()).or_default().balance -= i64::from(amount);
        let payee = accounts.entry(to).or_default();
        payee.balance += i64::from(amount);
        payee.credits.entry(from).or_default().push(id);
    }
    accounts
}

/// Set `SEED` to generate other transfers and kill points.
fn run_with_random_kills(retention: RetentionPolicy) {
    let seed = env::var("SEED").map_or(1, |seed| seed.parse().unwrap());
    let (mut rng, harness) = (fastrand::Rng::with_seed(seed), TestHarness::new());
    // The minimum, so that duplicates reach the inboxes and are not dropped by the broker.
    let duplicate_window = Duration::from_millis(100);
    let config =
        Config { retention, duplicate_window, ..create_partitions().unwrap().stream_config() };
    harness.create_stream(config);
    let mut cluster = Cluster::start(find_example_executable(), harness.broker).unwrap();

    let mut kill_targets = KillTarget::ALL.repeat(3);
    rng.shuffle(&mut kill_targets);
    let transfers = generate_transfers(&mut rng, 0, kill_targets.len() * TRANSFERS_PER_ROUND);
    for (round, kill_target) in transfers.chunks(TRANSFERS_PER_ROUND).zip(kill_targets) {
        cluster.transfer_and_kill(round, kill_target, rng.usize(..=TRANSFERS_PER_ROUND)).unwrap();
    }
    let summary = cluster.wait_for_credits(transfers.len()).unwrap();
    assert_eq!(summary.accounts, compute_expected_accounts(&transfers));
    assert_eq!(summary.dead, 0);
}

#[test]
#[ignore = "starts a nats-server, which must be installed"]
fn transfers_are_applied_once_and_in_order_with_work_queue_retention() {
    run_with_random_kills(RetentionPolicy::WorkQueue);
}

#[test]
#[ignore = "starts a nats-server, which must be installed"]
fn transfers_are_applied_once_and_in_order_with_limits_retention() {
    run_with_random_kills(RetentionPolicy::Limits);
}
