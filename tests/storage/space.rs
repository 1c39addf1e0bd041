//! Disk use is proportional to the live data, regardless of how much has been written.

use onceward::testing::Sim;
use onceward::{Inbox, Transaction};

use crate::support::*;

#[test]
fn messages_due_next_year_pin_no_journal() {
    const LIVE_ROWS: u64 = 64;
    const VALUE_BYTES: usize = 2000;
    let sim = Sim::new(1);
    let builder = sim.builder(DIR).checkpoint_bytes(64 << 10).inbox(Inbox::new("in").pull());
    let engine = builder.open().unwrap();
    let (now, mut peak, mut peak_with_reserve) = (engine.now(), 0, 0);

    // Each commit is as large as a segment. Together they write the live rows 100 times.
    let commits = 100 * LIVE_ROWS / 8;
    for commit in 0..commits {
        let work = |tx: &mut Transaction| {
            (0..8)
                .try_for_each(|row| stage_row(tx, (commit * 8 + row) % LIVE_ROWS, VALUE_BYTES))?;
            tx.deliver("in", make_envelope(commit).with_deliver_at(now + 365 * DAY).sent_at(now))
        };
        engine.transact(work).unwrap();
        sim.run_until_idle();
        let files = sim.disk().files().into_iter().filter_map(|path| sim.disk().read(path));
        peak = peak.max(files.map(|bytes| bytes.len() as u64).sum());
        peak_with_reserve = peak_with_reserve.max(sim.disk().used());
    }

    assert_eq!(engine.stats().inbox_pending, commits);
    let live_bytes = LIVE_ROWS * VALUE_BYTES as u64 + commits * 150;
    assert!(peak < 8 * live_bytes, "{peak} bytes on disk for {live_bytes} that are live");
    assert!(peak_with_reserve < 3 * peak, "{peak_with_reserve} bytes with the reserve");
}

/// redb reuses a page two commits after it is freed, so a leak shows in hundreds of checkpoints as
/// it would in ten thousand: one page each would double the file many times over.
#[test]
fn index_size_is_bounded_for_a_fixed_set_of_rows() {
    let sim = Sim::new(1);
    let engine = open_small(&sim);
    let size_after = |checkpoints: u64| {
        for round in 0..checkpoints {
            put_row(&engine, round * 7 % 50, 500).unwrap();
            engine.checkpoint().unwrap();
        }
        sim.disk().read(INDEX).unwrap().len()
    };
    let steady_bytes = size_after(200);
    let final_bytes = size_after(800);
    assert!(
        final_bytes <= steady_bytes + 8 * BLOCK_SIZE,
        "the index grew from {steady_bytes} to {final_bytes} bytes"
    );
}
