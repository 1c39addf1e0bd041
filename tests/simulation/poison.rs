//! Callbacks that kill the process, with no other cause of crashes.

use onceward::{DeadReason, Filter, MessageId, Result};

use crate::cluster::Cluster;
use crate::crashes::MAX_POISON_STARTS;
use crate::messages::{Callback, MessageSpec, RECEIVERS};
use crate::reproduce::{read_range_from_env, run_reproducibly};

const SEEDS: &str = "ONCEWARD_POISON_SEEDS";

/// Sends one poison message for each of `callbacks` among healthy messages, and drains the node.
fn run_case(seed: u64, callbacks: &[Callback]) {
    let mut cluster = Cluster::new(seed, 1);
    cluster.rng.disable_failures();
    cluster.nodes[0].app.has_high_limits = true;
    cluster.nodes[0].open().expect("a new store opens");
    let (app, engine) = (&cluster.nodes[0].app, cluster.nodes[0].engine());
    let mut poison_ids = Vec::new();
    for &callback in callbacks {
        for to in RECEIVERS {
            let spec = MessageSpec::plain(MessageSpec::random_id(&app.rng));
            engine.transact(|tx| app.send_message(tx, to, &spec)).expect("the send commits");
        }
        poison_ids
            .push(engine.transact(|tx| app.send_poison(tx, callback)).expect("the send commits"));
    }
    // The seed decides which messages are in progress at the first kill.
    while cluster.nodes[0].client().is_some() && cluster.sim.step() {
        cluster.nodes[0].poll_and_check();
    }
    let model = cluster.drain_and_audit().remove(0);

    let node = &cluster.nodes[0];
    let view = node.engine().snapshot().expect("the engine is healthy");
    let letters: Vec<_> =
        view.dead_letters(Filter::all()).collect::<Result<_>>().expect("the disk is healthy");
    let poison = letters.iter().filter(|letter| letter.reason == DeadReason::Poison);
    let mut dead_ids: Vec<MessageId> = poison.map(|letter| letter.message.id().clone()).collect();
    for (id, &callback) in poison_ids.iter().zip(callbacks) {
        let is_hook_skipped = model.retired_without_hook.contains(id);
        assert_eq!(is_hook_skipped, callback == Callback::OnRetired, "on_retired for {callback:?}");
    }
    dead_ids.sort();
    poison_ids.sort();
    assert_eq!(dead_ids, poison_ids, "the poison dead letters for {callbacks:?}, of {letters:?}");
    assert_eq!(letters.len(), poison_ids.len(), "a healthy message is dead-lettered: {letters:?}");
    let start_count = node.recovery_count as usize + 1;
    assert!(
        start_count <= MAX_POISON_STARTS * callbacks.len(),
        "{start_count} starts for {callbacks:?}"
    );
}

#[test]
fn only_messages_that_kill_the_process_are_poison() {
    for seed in read_range_from_env(SEEDS).unwrap_or(0..3) {
        run_reproducibly(SEEDS, seed, "are_poison", || {
            for callback in Callback::ALL {
                run_case(seed, &[callback]);
            }
            run_case(seed, &Callback::ALL);
        });
    }
}
