//! The queue log: the rows of *clustered* keyspaces, stored in the order in which they are consumed.
//!
//! Such a row is keyed by a name and an id, and its value starts with a [`LogPosition`]. In the
//! journal and the memtables it is one change, like any other row. A checkpoint splits it in two:
//!
//! ```text
//! locator: | keyspace 1 | name | id |                   →  | position 17 |
//! log row: | 15 | keyspace 1 | name | position 17 |  →  | id length | id | rest of the value |
//! ```
//!
//! Draining a backlog therefore reads and deletes adjacent log rows, and compacting the randomly
//! ordered ids rewrites no content. Lookups and scans by id join the two rows again, so a
//! transaction sees the same value before and after a checkpoint.
//!
//! # Invariant
//!
//! A row is removed, or moved to another position, only by [`Txn::remove_at`](super::Txn::remove_at).
//! That tells the checkpoint which log row to delete, without a read of the locator.

use crate::keyspaces::QUEUE_LOG;
use crate::util::encoding::{Decoder, Encoder};

/// The position of a row among those with its name: a subqueue, and 16 bytes that are unique
/// within that subqueue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct LogPosition([u8; Self::LEN]);

impl LogPosition {
    pub(super) const LEN: usize = 17;
    /// Set in the first byte. A value without it is from format 1, and is stored under its id.
    const MARKER: u8 = 0x80;

    /// `subqueue` must be below 128.
    #[inline]
    pub(crate) fn new(subqueue: u8, offset: [u8; 16]) -> Self {
        let mut bytes = [Self::MARKER | subqueue; Self::LEN];
        bytes[1..].copy_from_slice(&offset);
        Self(bytes)
    }

    /// Returns the position at the start of `value`, if there is one, and the rest of the value.
    #[inline]
    pub(crate) fn split_from(value: &[u8]) -> Option<(Self, &[u8])> {
        let (&bytes, rest) = value.split_first_chunk()?;
        (bytes[0] & Self::MARKER != 0).then_some((Self(bytes), rest))
    }

    #[inline]
    pub(crate) fn subqueue(self) -> u8 {
        self.0[0] & !Self::MARKER
    }

    #[inline]
    pub(crate) fn offset(self) -> [u8; 16] {
        let [_, offset @ ..] = self.0;
        offset
    }

    #[inline]
    pub(crate) fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    /// Returns the position that a locator holds, or `None` if `value` is a whole row.
    #[inline]
    pub(super) fn from_locator(value: &[u8]) -> Option<Self> {
        Self::split_from(value).and_then(|(position, rest)| rest.is_empty().then_some(position))
    }
}

/// A key with the positions at which its row probably is. If it is at one of them, a lookup reads
/// no locator, which would be a random read.
pub(crate) struct HintedKey<'a, K>(pub(crate) K, pub(crate) &'a [LogPosition]);

/// The key of a row in a clustered keyspace.
#[derive(Clone, Copy)]
pub(super) struct ClusteredKey<'a> {
    /// The keyspace and the name.
    pub(super) prefix: &'a [u8],
    pub(super) id: &'a [u8],
}

impl<'a> ClusteredKey<'a> {
    #[inline]
    pub(super) fn parse(key: &'a [u8]) -> Option<Self> {
        let mut decoder = Decoder(key.get(1..)?);
        decoder.field()?;
        Some(Self { prefix: &key[..key.len() - decoder.0.len()], id: decoder.0 })
    }

    #[inline]
    pub(super) fn encode_log_value(self, rest: &[u8], out: &mut Vec<u8>) {
        out.put_field(self.id);
        out.extend_from_slice(rest);
    }
}

#[inline]
pub(super) fn encode_log_key(prefix: &[u8], position: LogPosition, out: &mut Vec<u8>) {
    out.push(QUEUE_LOG.byte());
    out.extend_from_slice(prefix);
    out.extend_from_slice(position.as_bytes());
}

/// A decoded log row.
pub(super) struct LogRow<'a> {
    pub(super) key: ClusteredKey<'a>,
    pub(super) position: LogPosition,
    /// The value after its position.
    rest: &'a [u8],
}

impl<'a> LogRow<'a> {
    #[inline]
    pub(super) fn decode(log_key: &'a [u8], log_value: &'a [u8]) -> Option<Self> {
        let ClusteredKey { prefix, id: position } = ClusteredKey::parse(log_key.get(1..)?)?;
        let mut decoder = Decoder(log_value);
        let key = ClusteredKey { prefix, id: decoder.field()? };
        Some(Self { key, position: LogPosition::from_locator(position)?, rest: decoder.0 })
    }

    pub(super) fn join_key(&self) -> Vec<u8> {
        [self.key.prefix, self.key.id].concat()
    }

    pub(super) fn join_value(&self) -> Vec<u8> {
        [self.position.as_bytes(), self.rest].concat()
    }
}
