//! Priorities and fairness keys.
//!
//! A *flow* is the messages of one inbox that have the same priority and fairness key. The *default
//! flow* has normal priority and no key. It is served from the schedule cache, and an inbox with no
//! other flow runs none of this module.
//!
//! Every other flow has an index of its own work keys, its *members*, so that no flow is read to
//! reach another. It also has one [`Turn`], its position in the round robin of its priority.
//!
//! | Part | File |
//! |---|---|
//! | The stored rows | `rows` |
//! | Keeping them consistent, under the commit lock | `operations` |
//! | The earliest turns, and the flows that are being served | `cache`, `window` |
//! | Choosing the next message | `selection`, `dequeue` |

mod cache;
mod dequeue;
mod operations;
mod rows;
mod selection;
#[cfg(test)]
mod tests;
mod window;

use std::num::NonZeroU64;

use xxhash_rust::xxh3::xxh3_64;

pub(super) use cache::{FlowCache, MAX_RESIDENT_FLOWS};
pub(super) use operations::FlowChanges;
pub(super) use rows::{FlowRows, encode_member};

use super::QueueKind;
use super::schedule::{ScheduleKey, ScheduleKind, SortKey};
use crate::message::{Envelope, Priority, Timestamp};
use crate::util::encoding::Decoder;

/// Identifies a flow other than the default one: 3 bits for its priority, and a [`KeyHash`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct FlowId(NonZeroU64);

/// 61 bits of the hash of a fairness key. It is never 0, which stands for no key.
type KeyHash = u64;

impl FlowId {
    const HASH_BITS: u32 = 61;
    pub(super) const MAX: Self = Self(NonZeroU64::MAX);

    /// Returns `None` for the default flow, which is the only one outside an inbox.
    #[inline]
    pub(super) fn of(kind: QueueKind, envelope: &Envelope) -> Option<Self> {
        if envelope.priority == Priority::Normal && envelope.fairness_key.is_none()
            || kind != QueueKind::Inbox
        {
            return None;
        }
        let hash_key = |key: &str| (xxh3_64(key.as_bytes()) >> (64 - Self::HASH_BITS)).max(1);
        Self::new(envelope.priority, envelope.fairness_key().map_or(0, hash_key))
    }

    fn new(priority: Priority, key_hash: KeyHash) -> Option<Self> {
        NonZeroU64::new((priority as u64 + 1) << Self::HASH_BITS | key_hash).map(Self)
    }

    /// Returns the index of the priority in [`Priority::ALL`].
    #[inline]
    pub(super) fn priority_index(self) -> usize {
        (self.0.get() >> Self::HASH_BITS).wrapping_sub(1) as usize
    }

    #[inline]
    fn key_hash(self) -> KeyHash {
        self.0.get() & ((1 << Self::HASH_BITS) - 1)
    }

    #[inline]
    pub(super) fn to_bytes(self) -> [u8; 8] {
        self.0.get().to_be_bytes()
    }

    pub(super) fn decode(decoder: &mut Decoder<'_>) -> Option<Self> {
        let id = Self(NonZeroU64::new(u64::from_be_bytes(decoder.array()?))?);
        (id.priority_index() < Priority::ALL.len()).then_some(id)
    }
}

/// Members and turns are each kept in two lists, so that a clock that goes back blocks no ready one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum ListKind {
    /// Due regardless of the clock.
    Ready = 0,
    /// Due at the time of its sort key.
    Timed = 1,
}

impl ListKind {
    const ALL: [Self; 2] = [Self::Ready, Self::Timed];

    /// Returns the list of the member with the work key `key`.
    #[inline]
    fn of(key: ScheduleKey) -> Self {
        if key.kind == ScheduleKind::Ready { Self::Ready } else { Self::Timed }
    }

    #[inline]
    fn is_due(self, sort_key: SortKey, now: Timestamp) -> bool {
        self == Self::Ready || sort_key.time <= now
    }
}

/// A flow's position in the round robin of its priority.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Turn {
    /// In the ready list its time is `Timestamp::MIN`, so that the order is independent of the
    /// clock. In the timed list it is the sort key of the flow's first member.
    sort_key: SortKey,
    /// When the turn became due, or will. It orders the fronts of the two lists.
    due_at: Timestamp,
}

impl Turn {
    #[inline]
    fn ready(serial: u64, due_at: Timestamp) -> Self {
        Self { sort_key: SortKey { serial, ..SortKey::FIRST }, due_at }
    }

    #[inline]
    fn timed(sort_key: SortKey) -> Self {
        Self { sort_key, due_at: sort_key.time }
    }

    /// Returns the turn of a flow whose only member is `key`.
    pub(super) fn for_member(key: ScheduleKey) -> Self {
        match ListKind::of(key) {
            ListKind::Ready => Self::ready(key.sort_key.serial, key.sort_key.time),
            ListKind::Timed => Self::timed(key.sort_key),
        }
    }

    #[inline]
    fn list(self) -> ListKind {
        if self.sort_key.time == Timestamp::MIN { ListKind::Ready } else { ListKind::Timed }
    }

    #[inline]
    fn is_due(self, now: Timestamp) -> bool {
        self.sort_key.time <= now
    }

    /// Returns `true` if this due turn is served before `other`.
    #[inline]
    fn precedes(self, other: Self, now: Timestamp) -> bool {
        // A ready turn from before the clock went back must not wait for the clock to catch up.
        let is_timed_first =
            |timed: Self, ready: Self| (timed.due_at..=now).contains(&ready.due_at);
        match (self.list(), other.list()) {
            (ListKind::Timed, ListKind::Ready) => is_timed_first(self, other),
            (ListKind::Ready, ListKind::Timed) => !is_timed_first(other, self),
            _ => self.sort_key < other.sort_key,
        }
    }
}
