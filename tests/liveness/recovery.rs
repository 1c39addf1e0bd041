use onceward::Result;
use onceward::testing::Sim;

use crate::NUMBERS;

#[test]
fn a_process_that_keeps_crashing_still_frees_its_journal() -> Result<()> {
    const CHECKPOINT_BYTES: u64 = 32 << 10;
    let sim = Sim::new(1);
    for start_count in 1..=60 {
        let engine = sim.builder("store").checkpoint_bytes(CHECKPOINT_BYTES).open()?;
        assert_eq!(engine.transact(|tx| tx.update(NUMBERS, &0, |count| *count += 1))?, start_count);
        sim.run_until_idle();
        assert!(
            engine.stats().journal_bytes <= 10 * CHECKPOINT_BYTES,
            "after {start_count} starts"
        );
        sim.crash();
    }
    Ok(())
}
