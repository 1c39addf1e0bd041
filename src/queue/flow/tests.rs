use std::time::Duration;

use crate::error::Result;
use crate::inbox::Inbox;
use crate::message::{Envelope, MessageId};
use crate::store::work_counter::count_examined_keys;
use crate::testing::Sim;

const SENDS_PER_COMMIT: u64 = 100;

/// Queues and handles one message for each of `flow_count` fairness keys. Returns the number of
/// store keys that this examines for each message.
fn count_keys_per_flow(flow_count: u64, delay: Duration) -> Result<u64> {
    let sim = Sim::new(1);
    let inbox = Inbox::new("jobs").on_any(|_, _| Ok(()));
    let engine = sim.builder("store").checkpoint_bytes(64 << 10).inbox(inbox).open()?;
    let send_from = |start| {
        engine.transact(|tx| {
            (start..start + SENDS_PER_COMMIT).try_for_each(|number: u64| {
                let envelope = Envelope::new(MessageId::new(number.to_string())?, "")
                    .with_fairness_key(number.to_string());
                tx.send("jobs", envelope.with_deliver_at(tx.now() + delay))
            })
        })
    };
    engine.pause("jobs")?;
    let key_count = count_examined_keys(|| {
        (0..flow_count).step_by(SENDS_PER_COMMIT as usize).try_for_each(send_from).unwrap();
        engine.resume("jobs").unwrap();
        sim.advance(delay + Duration::from_secs(1));
    });
    assert_eq!(engine.stats().pending(), 0);
    Ok(key_count / flow_count)
}

#[test]
fn the_work_for_a_message_does_not_grow_in_proportion_to_the_number_of_flows() -> Result<()> {
    for delay in [Duration::ZERO, Duration::from_secs(60)] {
        let (small, large) = (count_keys_per_flow(200, delay)?, count_keys_per_flow(2000, delay)?);
        assert!(large <= 3 * small, "delay {delay:?}: {small} keys, then {large}");
    }
    Ok(())
}
