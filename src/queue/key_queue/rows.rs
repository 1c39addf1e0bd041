//! The stored form of a key queue.
//!
//! ```text
//! tail:    | kind 1 | queue | key |                         →  | last sort key 16 | has head row 1 | flow 8 |
//! head:    | kind 1 | queue | key |                         →  | sort key 16 | flow 8 |
//! member:  | kind 1 | queue | key | sort key 16 | flow 8 |  →  | id |
//! ```
//!
//! The default flow is omitted.
//!
//! An insertion writes the tail row. A removal writes the head row, and seldom reads either, so a
//! producer and a consumer do not move one row's cache lines between their cores.

use arrayvec::ArrayVec;

use super::MemberKey;
use crate::error::{Error, Result};
use crate::keyspaces::{KEY_QUEUE_HEADS, KEY_QUEUE_MEMBERS, KEY_QUEUE_TAILS};
use crate::message::Timestamp;
use crate::queue::flow::FlowId;
use crate::queue::metadata::EntryMetadata;
use crate::queue::queue_txn::QueueTxn;
use crate::queue::schedule::SortKey;
use crate::queue::{Queue, QueueKind};
use crate::store::{Key, KeyParts, Keyspace, Txn};
use crate::util::encoding::{Decoder, flags};

impl MemberKey {
    #[inline]
    fn to_bytes(self) -> ArrayVec<u8, 24> {
        let mut bytes = [0; 24];
        bytes[..16].copy_from_slice(&self.sort_key.to_bytes());
        bytes[16..].copy_from_slice(&self.flow.map_or_default(FlowId::to_bytes));
        let mut bytes = ArrayVec::from(bytes);
        bytes.truncate(if self.flow.is_some() { 24 } else { 16 });
        bytes
    }

    #[inline]
    pub(in crate::queue) fn encode(self, out: &mut Vec<u8>) {
        out.extend_from_slice(&self.to_bytes());
    }

    pub(super) fn decode(bytes: &[u8]) -> Option<Self> {
        let mut decoder = Decoder(bytes);
        Some(Self { sort_key: SortKey::decode(&mut decoder)?, flow: decode_last_flow(decoder)? })
    }
}

/// Decodes the optional flow that ends a key or a value.
#[inline]
fn decode_last_flow(mut decoder: Decoder<'_>) -> Option<Option<FlowId>> {
    decoder.optional(!decoder.is_empty(), FlowId::decode).filter(|_| decoder.is_empty())
}

pub(in crate::queue) struct TailRow {
    /// An upper bound on the sort keys in the key queue.
    pub(in crate::queue) last: MemberKey,
    /// Whether the key queue has ever held two messages. Until then, `last` is its head.
    pub(in crate::queue) has_head_row: bool,
}

impl TailRow {
    fn decode(value: &[u8]) -> Option<Self> {
        let mut decoder = Decoder(value);
        let (sort_key, [has_head_row]) = (SortKey::decode(&mut decoder)?, decoder.flags()?);
        Some(Self { last: MemberKey { sort_key, flow: decode_last_flow(decoder)? }, has_head_row })
    }

    /// Reads the row without adding it to the read set.
    pub(in crate::queue) fn load(txn: &Txn, name: KeyQueueName<'_>) -> Result<Option<Self>> {
        let make_error = || name.malformed("expected a sort key and flags in its tail row");
        txn.get_untracked(name.tail_key(), Self::decode)?
            .map(|row| row.ok_or_else(make_error))
            .transpose()
    }

    pub(in crate::queue) fn encode(&self, out: &mut Vec<u8>) {
        self.last.sort_key.encode(out);
        out.push(flags([self.has_head_row]));
        if let Some(flow) = self.last.flow {
            out.extend_from_slice(&flow.to_bytes());
        }
    }

    /// Returns the key with which the head was inserted.
    pub(in crate::queue) fn read_head(
        &self,
        txn: &Txn,
        name: KeyQueueName<'_>,
    ) -> Result<MemberKey> {
        if !self.has_head_row {
            return Ok(self.last);
        }
        txn.get_untracked(name.head_key(), MemberKey::decode)?
            .flatten()
            .ok_or_else(|| name.malformed("expected a head row that holds one sort key"))
    }
}

/// Identifies a key queue, and builds the keys of its rows.
#[derive(Clone, Copy)]
pub(in crate::queue) struct KeyQueueName<'a> {
    pub(in crate::queue) kind: QueueKind,
    pub(in crate::queue) queue: &'a str,
    pub(in crate::queue) ordering_key: &'a str,
}

impl<'a> KeyQueueName<'a> {
    pub(in crate::queue) fn new(queue: &'a Queue, ordering_key: &'a str) -> Self {
        Self { kind: queue.kind, queue: &queue.name, ordering_key }
    }

    #[cold]
    pub(in crate::queue) fn malformed(self, problem: impl std::fmt::Display) -> Error {
        let Self { kind, queue, ordering_key } = self;
        Error::Malformed(format!("ordering key {ordering_key:?} in {kind} {queue:?}: {problem}"))
    }

    #[inline(always)]
    fn row_key<Suffix>(self, keyspace: Keyspace, suffix: Suffix) -> KeyParts<'a, 1, 2, Suffix> {
        keyspace.key_of([self.kind as u8], [self.queue, self.ordering_key], suffix)
    }

    #[inline(always)]
    pub(in crate::queue) fn tail_key(self) -> KeyParts<'a, 1, 2, [u8; 0]> {
        self.row_key(KEY_QUEUE_TAILS, [])
    }

    #[inline(always)]
    pub(in crate::queue) fn head_key(self) -> KeyParts<'a, 1, 2, [u8; 0]> {
        self.row_key(KEY_QUEUE_HEADS, [])
    }

    #[inline(always)]
    pub(in crate::queue) fn member_key(
        self,
        key: MemberKey,
    ) -> KeyParts<'a, 1, 2, ArrayVec<u8, 24>> {
        self.row_key(KEY_QUEUE_MEMBERS, key.to_bytes())
    }

    pub(super) fn member_prefix(self) -> Key {
        self.row_key(KEY_QUEUE_MEMBERS, []).build()
    }
}

impl QueueTxn {
    /// Returns the last time in the key queue that a scheduled message will join, if the clock is
    /// behind it and the message would overtake it. Once the clock has caught up, nothing else shows
    /// which came due first.
    #[inline]
    pub(in crate::queue) fn find_predecessor_time(
        &self,
        queue: &Queue,
        metadata: &EntryMetadata,
    ) -> Result<Option<Timestamp>> {
        let Some(ordering_key) = metadata.awaited_ordering_key() else { return Ok(None) };
        let tail = TailRow::load(&self.store, KeyQueueName::new(queue, ordering_key))?;
        let last_time = tail.map(|tail| tail.last.sort_key.time);
        Ok(last_time.filter(|&time| time > metadata.queue_position().time.max(self.now)))
    }

    /// Returns `true` if a due message of `queue` has `ordering_key`.
    pub(crate) fn has_key_queue(&self, queue: &Queue, ordering_key: &str) -> Result<bool> {
        let key = KeyQueueName::new(queue, ordering_key).tail_key();
        // Only absence is added to the read set, since an existing row changes with every
        // insertion.
        Ok(self.store.get_untracked(key, |_| ())?.is_some() || self.store.contains(key)?)
    }
}
