//! The crashes of one node, as evidence for and against `Poison` dead letters.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use onceward::{MessageId, QueueKind};

/// A message is poison after it was in progress in this many crashes with no settlement between.
const POISON_CRASH_COUNT: usize = 6;
/// In this many of them it ran alone, so no other message can have been the cause.
const ISOLATED_CRASH_COUNT: usize = 2;
/// How long a message that must run alone waits for other work, before it runs anyway.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(10);
/// A message that kills the process is dead-lettered within this many starts.
pub const MAX_POISON_STARTS: usize = 10;

/// On a node that sends to itself, an id can be pending in an outbox and in an inbox.
pub type PendingKey = (QueueKind, MessageId);

#[derive(Debug, Default)]
pub struct CrashHistory {
    /// The message whose callback has killed the current process.
    pub killer: Option<MessageId>,
    /// The killer of each crash, or `None` for an external cause.
    crashes: Vec<Option<MessageId>>,
    /// The length of `crashes` at the last audit.
    audited_count: usize,
    unsettled: BTreeMap<PendingKey, Unsettled>,
    /// The messages that have met the conditions of `may_be_poison`.
    poison_candidates: BTreeSet<PendingKey>,
    /// How often each message has killed the process since its last failed attempt or replay.
    pub kill_counts: BTreeMap<MessageId, usize>,
}

#[derive(Clone, Copy, Debug)]
struct Unsettled {
    attempts: u32,
    /// The index in `crashes` of the first crash that may have followed the last failed attempt.
    first_crash_index: usize,
}

impl CrashHistory {
    pub fn record_crash(&mut self) {
        self.crashes.push(self.killer.take());
    }

    /// Records that the callback of `id` kills a process that has run for at least `process_age`.
    /// Returns how many of its kills the engine must have counted.
    pub fn record_kill(&mut self, id: &MessageId, process_age: Duration) -> usize {
        self.killer = Some(id.clone());
        let kill_count = self.kill_counts.entry(id.clone()).or_default();
        // A crash is no evidence against a message that had to run alone, and could not.
        let must_run_alone = *kill_count > POISON_CRASH_COUNT - ISOLATED_CRASH_COUNT;
        *kill_count += usize::from(!must_run_alone || process_age < DRAIN_TIMEOUT);
        *kill_count
    }

    /// A message's first crash leaves no mark on it. After a clean close, its next is a first again.
    pub fn record_clean_close(&mut self) {
        self.kill_counts.retain(|_, kill_count| *kill_count > 1);
    }

    /// Records the pending messages that an audit found, each with its count of failed attempts.
    pub fn record_pending(&mut self, pending: impl IntoIterator<Item = (PendingKey, u32)>) {
        let mut unsettled = BTreeMap::new();
        for (key, attempts) in pending {
            // A poison send stays pending, with more attempts, while its `on_retired` fails.
            self.may_be_poison(&key);
            if self.unsettled.get(&key).is_some_and(|it| it.attempts != attempts) {
                self.kill_counts.remove(&key.1);
            }
            let unchanged = self.unsettled.get(&key).filter(|it| it.attempts == attempts);
            let reset = Unsettled { attempts, first_crash_index: self.audited_count };
            unsettled.insert(key, unchanged.copied().unwrap_or(reset));
        }
        (self.unsettled, self.audited_count) = (unsettled, self.crashes.len());
    }

    /// Returns `true` if the message has ever been pending through enough crashes to be poison.
    /// The engine's mark precedes the callback, so a crash counts even if no callback was observed.
    pub fn may_be_poison(&mut self, key: &PendingKey) -> bool {
        let first = self.unsettled.get(key).map_or(self.audited_count, |it| it.first_crash_index);
        let crashes = &self.crashes[first..];
        let attributable =
            crashes.iter().filter(|killer| killer.as_ref().is_none_or(|id| *id == key.1));
        if crashes.len() >= POISON_CRASH_COUNT && attributable.count() >= ISOLATED_CRASH_COUNT {
            self.poison_candidates.insert(key.clone());
        }
        self.poison_candidates.contains(key)
    }
}
