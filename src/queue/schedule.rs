//! The schedule: a key for each time at which a message must be processed.
//!
//! An entry's *work key* says when a handler or a transport gets it. That key is normally the
//! entry's position in the queue log, and has no row. The other keys are *schedule rows*: expiries,
//! timeouts, the heads of key queues, and the work keys of entries from format 1.
//!
//! ```text
//! | kind 1 | queue | schedule kind 1 | time 8 | serial 8 |  →  | id |
//! ```

use super::QueueKind;
use super::flow::FlowId;
use crate::error::{Error, Result};
use crate::keyspaces::SCHEDULE;
use crate::message::{MessageId, Timestamp};
use crate::store::{KeyParts, KeyRange, LogPosition, Row, Txn};
use crate::util::encoding::Decoder;
use crate::util::merge::merge_sorted;

/// The subqueue of the queue log for ready entries in key queues. Each other subqueue has the
/// number of an `EntryStatus`, or of a [`ScheduleList`].
pub(super) const KEY_QUEUE_SUBQUEUE: u8 = 4;
/// Added to the number of a `ScheduleKind` for the work keys of all flows but the default one.
const FLOW_LIST_OFFSET: u8 = 8;

/// The reason for a schedule key. Each kind is ordered separately.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum ScheduleKind {
    /// Can be dequeued regardless of the clock. The time is when the entry became ready.
    Ready = 0,
    Retry = 1,
    Scheduled = 2,
    Expiry = 3,
    /// The time is the start of a send's retry timeout. A ready send that was never retried needs
    /// no such key, since its `Ready` key has the same time.
    Timeout = 4,
    /// Never stored. It identifies a deferred message while that is leased.
    Deferred = 5,
}

impl ScheduleKind {
    pub(super) const COUNT: usize = 6;
    /// The kinds under which a message waits for a handler or a transport.
    pub(crate) const WORK: [Self; 3] = [Self::Ready, Self::Retry, Self::Scheduled];
}

/// The keys of a queue that are stored in one sequence. Its number is in each of their schedule
/// rows, and is their subqueue in the queue log.
#[derive(Clone, Copy)]
pub(super) struct ScheduleList(pub(super) u8);

impl ScheduleList {
    /// The keys of `kind` that the schedule cache serves.
    #[inline]
    pub(super) fn cached(kind: ScheduleKind) -> Self {
        Self(kind as u8)
    }

    /// The work keys of `kind` in all flows but the default one. They are read only for inspection.
    #[inline]
    pub(super) fn in_flows(kind: ScheduleKind) -> Self {
        Self(kind as u8 + FLOW_LIST_OFFSET)
    }

    #[inline(always)]
    fn row_key(
        self,
        kind: QueueKind,
        name: &str,
        sort_key: SortKey,
    ) -> KeyParts<'_, 1, 1, [u8; 17]> {
        let mut suffix = [self.0; 17];
        suffix[1..].copy_from_slice(&sort_key.to_bytes());
        SCHEDULE.key_of([kind as u8], [name], suffix)
    }
}

/// Orders messages by time, and then by the serial that was assigned when they were staged.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct SortKey {
    pub(crate) time: Timestamp,
    pub(super) serial: u64,
}

impl SortKey {
    pub(super) const FIRST: Self = Self { time: Timestamp::MIN, serial: 0 };

    /// Returns the smallest greater key, if there is one.
    pub(super) fn successor(self) -> Option<Self> {
        Some(Self { serial: self.serial.checked_add(1)?, ..self })
    }

    #[inline]
    pub(super) fn to_position(self, subqueue: u8) -> LogPosition {
        LogPosition::new(subqueue, self.to_bytes())
    }

    #[inline]
    pub(super) fn from_position(position: LogPosition) -> Self {
        Self::from_bytes(position.offset())
    }

    #[inline]
    fn from_bytes(bytes: [u8; 16]) -> Self {
        let number = u128::from_be_bytes(bytes);
        let time = Timestamp::from_bytes(((number >> u64::BITS) as u64).to_be_bytes());
        Self { time, serial: number as u64 }
    }

    #[inline]
    pub(super) fn to_bytes(self) -> [u8; 16] {
        let mut bytes = [0; 16];
        bytes[..8].copy_from_slice(&self.time.to_bytes());
        bytes[8..].copy_from_slice(&self.serial.to_be_bytes());
        bytes
    }

    #[inline]
    pub(super) fn encode(self, out: &mut Vec<u8>) {
        out.extend_from_slice(&self.to_bytes());
    }

    #[inline]
    pub(super) fn decode(decoder: &mut Decoder<'_>) -> Option<Self> {
        decoder.array().map(Self::from_bytes)
    }

    /// Decodes the sort key at the end of `key`.
    pub(super) fn decode_suffix(key: &[u8]) -> Option<Self> {
        key.last_chunk().copied().map(Self::from_bytes)
    }

    /// Decodes a row whose key ends with a sort key, and whose value is a message id.
    pub(super) fn decode_id_row(row: Row) -> Result<(Self, MessageId)> {
        Self::decode_suffix(&row.key).zip(MessageId::from_canonical(&row.value)).ok_or_else(|| {
            Error::malformed_row(&row.key, row.value.len(), "a sort key and a message id")
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ScheduleKey {
    pub(crate) kind: ScheduleKind,
    pub(crate) sort_key: SortKey,
    /// `None` in the default flow, and for a key that is not a work key.
    pub(super) flow: Option<FlowId>,
}

impl ScheduleKey {
    /// Returns a key that the schedule cache serves.
    #[inline]
    pub(super) fn new(kind: ScheduleKind, sort_key: SortKey) -> Self {
        Self { kind, sort_key, flow: None }
    }

    /// Returns `true` if this work key can be dequeued at `now`.
    #[inline]
    pub(super) fn is_due(self, now: Timestamp) -> bool {
        self.kind == ScheduleKind::Ready || self.sort_key.time <= now
    }

    #[inline]
    pub(super) fn list(self) -> ScheduleList {
        match self.flow {
            None => ScheduleList::cached(self.kind),
            Some(_) => ScheduleList::in_flows(self.kind),
        }
    }

    #[inline(always)]
    pub(super) fn row_key(self, kind: QueueKind, name: &str) -> KeyParts<'_, 1, 1, [u8; 17]> {
        self.list().row_key(kind, name, self.sort_key)
    }

    /// Calls `read` with the positions in the queue log at which an entry with this key can be.
    #[inline(always)]
    pub(super) fn with_position_hints<T>(self, read: impl FnOnce(&[LogPosition]) -> T) -> T {
        let hint_count = match self.kind {
            ScheduleKind::Ready => 2,
            ScheduleKind::Retry | ScheduleKind::Scheduled => 1,
            ScheduleKind::Expiry | ScheduleKind::Timeout | ScheduleKind::Deferred => 0,
        };
        let subqueues = [self.list().0, KEY_QUEUE_SUBQUEUE];
        read(&subqueues.map(|subqueue| self.sort_key.to_position(subqueue))[..hint_count])
    }
}

/// Returns the keys of `list` that `view` has committed, from `start` on, with their ids.
pub(super) fn scan_schedule<'a>(
    view: &'a Txn,
    kind: QueueKind,
    name: &str,
    list: ScheduleList,
    start: SortKey,
) -> impl Iterator<Item = Result<(SortKey, MessageId)>> + use<'a> {
    let row_prefix = kind.key_prefix(SCHEDULE, name).bytes(&[list.0]);
    let start_key = list.row_key(kind, name, start);
    let rows = view.scan(KeyRange::prefix(&row_prefix).starting_at(start_key.build().to_vec()));
    let mut sources: Vec<Box<dyn Iterator<Item = _>>> =
        vec![Box::new(rows.map(|row| SortKey::decode_id_row(row?)))];
    if list.0 % FLOW_LIST_OFFSET <= ScheduleKind::Scheduled as u8 {
        let prefix = kind.entry_prefix(name);
        let entries = view.scan_log(&prefix, start.to_position(list.0));
        sources.push(Box::new(entries.map(move |entry| {
            let (position, key) = entry?;
            Ok((SortKey::from_position(position), decode_entry_id(&key, prefix.len())?))
        })));
    }
    merge_sorted(sources, |&(sort_key, _)| sort_key)
}

/// Returns the work keys of `schedule_kind` in every flow, as [`scan_schedule`] does.
pub(super) fn scan_all_flows<'a>(
    view: &'a Txn,
    kind: QueueKind,
    name: &str,
    schedule_kind: ScheduleKind,
    start: SortKey,
) -> impl Iterator<Item = Result<(SortKey, MessageId)>> + use<'a> {
    let lists = [ScheduleList::cached(schedule_kind), ScheduleList::in_flows(schedule_kind)];
    merge_sorted(lists.map(|list| scan_schedule(view, kind, name, list, start)), |&(key, _)| key)
}

/// Decodes the id at the end of an entry's key.
pub(super) fn decode_entry_id(key: &[u8], prefix_len: usize) -> Result<MessageId> {
    key.get(prefix_len..).and_then(MessageId::from_canonical).ok_or_else(|| {
        let key = key.escape_ascii();
        Error::Malformed(format!("key \"{key}\": expected a queue name and a message id"))
    })
}
