//! A key queue is the FIFO of due messages that share an ordering key. Only its head has a schedule
//! key, so the messages behind a blocked head cost nothing.
//!
//! A transaction records each change as a [`KeyQueueOp`], which is applied under the commit lock.
//! Key queues are therefore in commit order, and a contended key causes no conflict that would run
//! a handler or a sender twice.

mod operations;
mod rows;
mod successor_cache;

use smol_str::SmolStr;

pub(super) use operations::apply_key_queue_ops;
pub(super) use rows::{KeyQueueName, TailRow};
pub(super) use successor_cache::SuccessorCache;

use super::flow::FlowId;
use super::metadata::EntryMetadata;
use super::schedule::{ScheduleKey, ScheduleKind, SortKey};
use crate::message::{MessageId, Timestamp};

/// A message's position in its key queue, and the flow that it joins when it becomes the head.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct MemberKey {
    pub(super) sort_key: SortKey,
    pub(super) flow: Option<FlowId>,
}

impl MemberKey {
    #[inline]
    pub(super) fn of(metadata: &EntryMetadata) -> Self {
        Self { sort_key: metadata.sort_key(), flow: metadata.flow }
    }

    #[inline]
    pub(super) fn to_ready_key(self) -> ScheduleKey {
        ScheduleKey { kind: ScheduleKind::Ready, sort_key: self.sort_key, flow: self.flow }
    }
}

/// A staged insertion into a key queue, or removal from one.
pub(super) struct KeyQueueOp {
    pub(super) queue_index: usize,
    pub(super) ordering_key: SmolStr,
    pub(super) key: MemberKey,
    pub(super) action: KeyQueueAction,
}

pub(super) enum KeyQueueAction {
    Insert { id: MessageId, position: InsertPosition },
    Remove,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum InsertPosition {
    Back,
    /// For a scheduled message that has come due: ahead of those that came due later.
    ByTime,
    /// For one that was scheduled while the clock was behind its key queue, which then ended at
    /// this time. The messages up to there came due first, although their times are later.
    After(Timestamp),
}

impl InsertPosition {
    /// Returns the position for a message that came due at the time in `metadata`.
    pub(super) fn by_due_time(metadata: &EntryMetadata) -> Self {
        metadata.get_predecessor_time().map_or(Self::ByTime, Self::After)
    }
}
