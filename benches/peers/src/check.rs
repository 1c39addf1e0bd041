//! The check after reopening: the store contains exactly what was acknowledged.

use anyhow::{Result, ensure};

use crate::system::Contents;
use crate::workload::{Id, PENDING_SENDS, Relay, preloaded_ids};

/// One id in this many is looked up, since a run records millions.
const SAMPLE_STEP: usize = 101;

pub struct Expected {
    /// Ids to look up: the first `recorded_count` must be present, and the others absent.
    pub ids: Vec<Id>,
    recorded_count: usize,
    relay_count: u64,
    sends: Vec<u64>,
}

impl Expected {
    /// The state after each client `i` has committed `commit_counts[i]` relays.
    pub fn from_commit_counts(commit_counts: &[u64]) -> Self {
        let client_count = commit_counts.len() as u64;
        let mut ids: Vec<_> = preloaded_ids().step_by(SAMPLE_STEP).collect();
        let (mut unused_ids, mut sends) = (Vec::new(), Vec::new());
        for (client, &commit_count) in (0..).zip(commit_counts) {
            let relay = |index| Relay::new(client + index * client_count, 1);
            // Sample from the newest, because the last acknowledged relay is the most likely to be
            // lost.
            ids.extend((0..commit_count).rev().step_by(SAMPLE_STEP).map(|index| relay(index).id));
            unused_ids.push(relay(commit_count).id);
            sends.extend(
                (commit_count..commit_count + PENDING_SENDS / client_count)
                    .map(|index| relay(index).older_send),
            );
        }
        let recorded_count = ids.len();
        ids.append(&mut unused_ids);
        sends.sort_unstable();
        Self { ids, recorded_count, relay_count: commit_counts.iter().sum(), sends }
    }

    pub fn check(&self, contents: Contents) -> Result<()> {
        let applied = match contents {
            Contents::Store { known, counter_sum, mut sends } => {
                ensure!(
                    known.len() == self.ids.len(),
                    "{} ids were looked up, expected {}",
                    known.len(),
                    self.ids.len()
                );
                let (recorded, unused) = known.split_at(self.recorded_count);
                ensure!(!recorded.contains(&false), "a recorded id is missing");
                ensure!(!unused.contains(&true), "an id that was never used is known");
                sends.sort_unstable();
                ensure!(sends == self.sends, "the {} sends are not those expected", sends.len());
                counter_sum
            }
            #[cfg(any(feature = "okaywal", feature = "raft-engine"))]
            Contents::Log { relays } => relays,
        };
        ensure!(
            applied == self.relay_count,
            "{applied} relays applied, {} acknowledged",
            self.relay_count
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn only_the_acknowledged_state_passes() {
        // Of two clients, the first committed relays 0, 2 and 4, and the second relay 1.
        let expected = Expected::from_commit_counts(&[3, 1]);
        let preloaded: HashSet<_> = preloaded_ids().collect();
        let passes = |ids: &[u64], counter_sum, sends: &[u64]| {
            let ids: Vec<_> = ids.iter().map(|&n| Relay::new(n, 1).id).collect();
            let is_known = |id| preloaded.contains(id) || ids.contains(id);
            let known = expected.ids.iter().map(is_known).collect();
            let sends = (0..PENDING_SENDS)
                .map(|n| n + PENDING_SENDS * u64::from(sends.contains(&n)))
                .collect();
            expected.check(Contents::Store { known, counter_sum, sends }).is_ok()
        };
        let all = [0, 1, 2, 4];
        assert!(passes(&all, 4, &all));
        assert!(!passes(&[0, 1, 2], 4, &all), "a lost id");
        assert!(!passes(&[0, 1, 2, 3, 4], 4, &all), "an id that was never committed");
        assert!(!passes(&all, 3, &all), "a lost update");
        assert!(!passes(&all, 5, &all), "a repeated update");
        assert!(!passes(&all, 4, &[0, 1, 2]), "a send that was not replaced");
    }
}
