//! The stored form of flows. Each key starts with `| kind 1 | queue |`.
//!
//! ```text
//! flow:      | flow 8 |                               →  | turn's sort key 16 | due at 8 |
//! turn:      | 00 | priority 1 | list 1 | sort key 16 |  →  | flow 8 | due at 8 |
//! member:    | 01 | flow 8 | list 1 | sort key 16 |      →  | schedule kind 1 | id |
//! scheduled: | 02 | ordering key | sort key 16 |         →  | id |
//! ```
//!
//! A flow has a flow row and a turn row exactly while it has members. The last kind of row lists the
//! scheduled messages of an ordering key, which may be in different flows.

use super::{FlowId, ListKind, Turn};
use crate::error::{Error, Result};
use crate::keyspaces::{FLOW_INDEXES, FLOWS};
use crate::message::MessageId;
use crate::queue::schedule::{ScheduleKey, ScheduleKind, SortKey};
use crate::queue::{EntryMetadata, Queue, QueueKind};
use crate::store::{Direction, Key, KeyParts, KeyRange, Txn};
use crate::util::encoding::{Decoder, Encoder};

const TURN_TAG: u8 = 0;
const MEMBER_TAG: u8 = 1;
const SCHEDULED_TAG: u8 = 2;

type IndexKey<'a, const N: usize> = KeyParts<'a, 1, 1, [u8; N]>;

/// Builds the keys of one queue's rows, and reads them without adding them to the read set.
#[derive(Clone, Copy)]
pub(in crate::queue) struct FlowRows<'a> {
    pub(in crate::queue) kind: QueueKind,
    pub(in crate::queue) queue: &'a str,
}

impl<'a> FlowRows<'a> {
    #[inline]
    pub(in crate::queue) fn new(queue: &'a Queue) -> Self {
        Self { kind: queue.kind, queue: &queue.name }
    }

    #[inline(always)]
    fn index_key<const N: usize>(self, suffix: [u8; N]) -> IndexKey<'a, N> {
        FLOW_INDEXES.key_of([self.kind as u8], [self.queue], suffix)
    }

    #[inline]
    pub(in crate::queue) fn flow_key(self, flow: FlowId) -> KeyParts<'a, 1, 1, [u8; 8]> {
        FLOWS.key_of([self.kind as u8], [self.queue], flow.to_bytes())
    }

    #[inline]
    pub(in crate::queue) fn turn_key(self, flow: FlowId, turn: Turn) -> IndexKey<'a, 19> {
        let mut suffix = [TURN_TAG; 19];
        suffix[1..3].copy_from_slice(&[flow.priority_index() as u8, turn.list() as u8]);
        suffix[3..].copy_from_slice(&turn.sort_key.to_bytes());
        self.index_key(suffix)
    }

    #[inline]
    pub(in crate::queue) fn member_key(self, flow: FlowId, key: ScheduleKey) -> IndexKey<'a, 26> {
        self.member_key_in(flow, ListKind::of(key), key.sort_key)
    }

    #[inline]
    fn member_key_in(self, flow: FlowId, list: ListKind, sort_key: SortKey) -> IndexKey<'a, 26> {
        let mut suffix = [MEMBER_TAG; 26];
        suffix[1..9].copy_from_slice(&flow.to_bytes());
        suffix[9] = list as u8;
        suffix[10..].copy_from_slice(&sort_key.to_bytes());
        self.index_key(suffix)
    }

    fn scheduled_prefix(self, ordering_key: &str) -> Key {
        self.index_key([SCHEDULED_TAG]).build().name(ordering_key)
    }

    /// Returns `None` unless the entry is scheduled and has an ordering key.
    pub(in crate::queue) fn scheduled_key(self, metadata: &EntryMetadata) -> Option<Key> {
        let prefix = self.scheduled_prefix(metadata.scheduled_ordering_key(self.kind)?);
        Some(prefix.bytes(&metadata.sort_key().to_bytes()))
    }

    /// Returns the stored turn of `flow`, or `None` if it has no members.
    pub(in crate::queue) fn read_turn(self, txn: &Txn, flow: FlowId) -> Result<Option<Turn>> {
        let decode = |value: &[u8]| {
            let mut decoder = Decoder(value);
            let fields = SortKey::decode(&mut decoder).zip(decoder.time());
            let (sort_key, due_at) = fields.filter(|_| decoder.is_empty()).ok_or_else(|| {
                Error::malformed_row(&self.flow_key(flow).build(), value.len(), "a flow's turn")
            })?;
            Ok(Turn { sort_key, due_at })
        };
        txn.get_untracked(self.flow_key(flow), decode)?.transpose()
    }

    /// Returns `true` if the queue has a flow with members.
    pub(super) fn has_turns(self, txn: &Txn) -> Result<bool> {
        let range = KeyRange::prefix(&self.index_key([TURN_TAG]).build());
        Ok(txn.scan(range).untracked().next().transpose()?.is_some())
    }

    /// Returns the turns of one list, from `start` on.
    pub(super) fn scan_turns(
        self,
        txn: &Txn,
        priority_index: usize,
        list: ListKind,
        start: SortKey,
    ) -> impl Iterator<Item = Result<(FlowId, Turn)>> {
        let prefix = self.index_key([TURN_TAG, priority_index as u8, list as u8]).build();
        let start = prefix.bytes(&start.to_bytes());
        scan_from(txn, start, 0, "a flow and a time", move |_, sort_key, decoder| {
            let (flow, turn) =
                (FlowId::decode(decoder)?, Turn { sort_key, due_at: decoder.time()? });
            (flow.priority_index() == priority_index && turn.list() == list).then_some((flow, turn))
        })
    }

    /// Returns the members of `flow`, from `start` in `list` to the end of its timed list.
    pub(super) fn scan_members(
        self,
        txn: &Txn,
        flow: FlowId,
        list: ListKind,
        start: SortKey,
    ) -> impl Iterator<Item = Result<(ScheduleKey, MessageId)>> {
        let start = self.member_key_in(flow, list, start).build();
        scan_from(txn, start, 1, "a schedule kind and an id", move |list, sort_key, decoder| {
            let kind = *ScheduleKind::WORK.get(usize::from(decoder.byte()?))?;
            let key = ScheduleKey { kind, sort_key, flow: Some(flow) };
            (ListKind::of(key) as u8 == list)
                .then_some((key, MessageId::from_canonical(decoder.0)?))
        })
    }

    /// Returns the earliest scheduled message with `ordering_key`.
    pub(super) fn read_first_scheduled(
        self,
        txn: &Txn,
        ordering_key: &str,
    ) -> Result<Option<(SortKey, MessageId)>> {
        let mut rows = txn.scan(KeyRange::prefix(&self.scheduled_prefix(ordering_key))).untracked();
        rows.next().map(|row| SortKey::decode_id_row(row?)).transpose()
    }

    /// Checks that the stored turn of `flow` is no later than its member `key`. Returns `true` if
    /// that is the flow's first member.
    pub(in crate::queue) fn verify_turn(
        self,
        txn: &Txn,
        flow: FlowId,
        key: ScheduleKey,
    ) -> Result<bool> {
        let is_valid = |turn: &Turn| {
            turn.list() == ListKind::Ready
                || ListKind::of(key) == ListKind::Timed && turn.sort_key <= key.sort_key
        };
        let (Self { kind, queue }, stored) = (self, self.read_turn(txn, flow)?);
        let make_error = |problem| {
            Error::Malformed(format!("{flow:?} in {kind} {queue:?} with {stored:?}: {problem}"))
        };
        let turn = stored.filter(is_valid);
        let turn = turn.ok_or_else(|| make_error(format!("expected a turn by {key:?}")))?;
        let mut members = self.scan_members(txn, flow, ListKind::Ready, SortKey::FIRST);
        if members.next().transpose()?.is_none_or(|(first, _)| first != key) {
            return Ok(false);
        }
        let mut expected = Vec::new();
        turn.encode_turn_row(flow, &mut expected);
        (txn.get(self.turn_key(flow, turn))? == Some(expected))
            .ok_or_else(|| make_error("expected a matching turn row".to_owned()))?;
        Ok(true)
    }
}

/// Scans from `start`, which ends with a list and a sort key. The scan covers that list, and the
/// next `extra_list_count`. `decode` gets the list, the sort key and the value of each row.
fn scan_from<T>(
    txn: &Txn,
    start: Key,
    extra_list_count: u8,
    expected: &'static str,
    decode: impl Fn(u8, SortKey, &mut Decoder<'_>) -> Option<T>,
) -> impl Iterator<Item = Result<T>> {
    let list_offset = start.len() - size_of::<SortKey>() - 1;
    let mut end = start[..=list_offset].to_vec();
    end[list_offset] += 1 + extra_list_count;
    let mut scan = txn.scan(KeyRange { start: start.to_vec(), end }).untracked();
    std::iter::from_fn(move || {
        scan.read_next(Direction::Forward, |key, value| {
            SortKey::decode_suffix(key)
                .filter(|_| key.len() == start.len())
                .and_then(|sort_key| decode(key[list_offset], sort_key, &mut Decoder(value)))
                .ok_or_else(|| Error::malformed_row(key, value.len(), expected))
        })
    })
}

impl Turn {
    pub(in crate::queue) fn encode_flow_row(self, out: &mut Vec<u8>) {
        self.sort_key.encode(out);
        out.put_time(self.due_at);
    }

    pub(in crate::queue) fn encode_turn_row(self, flow: FlowId, out: &mut Vec<u8>) {
        out.extend_from_slice(&flow.to_bytes());
        out.put_time(self.due_at);
    }
}

#[inline]
pub(in crate::queue) fn encode_member(key: ScheduleKey, id: &MessageId, out: &mut Vec<u8>) {
    out.push(key.kind as u8);
    out.extend_from_slice(id.as_bytes());
}
