//! The stored form of an index's entries.
//!
//! ```text
//! unique:     | index id | index key | 00 00 |               → | primary key | row copy |
//! non-unique: | index id | index key | 00 00 | primary key | → | row copy |
//! row copy:   | 01 | the row's value | in a covering index, or nothing
//! ```
//!
//! The index key is escaped as the leading member of a tuple is. Outside range bounds, an
//! `index_key` is always in that form, with its terminator.

use std::ops::Bound;

use crate::error::{Error, Result};
use crate::keyspaces::INDEX_ENTRIES;
use crate::message::limits;
use crate::store::{EncodeKey, KeyRange, Keyspace};
use crate::table::buffer::EncodedKey;
use crate::table::key::{TERMINATOR_LENGTH, escape_member, measure_escaped_member};
use crate::table::schema::{IndexId, Uniqueness};
use crate::util::encoding::{Decoder, Encoder};

/// Precedes a row copy, which may be empty.
const COPY_TAG: u8 = 1;

/// Returns the escaped form of the index key that `encode` appends.
#[inline]
pub(super) fn encode_index_key(
    table: &str,
    encode: impl FnOnce(&mut Vec<u8>),
) -> Result<EncodedKey> {
    let mut key = EncodedKey::new(table, encode)?;
    limits::check("index key", key.as_bytes().len(), limits::KEY)?;
    key.escape();
    Ok(key)
}

/// The key of one entry.
#[derive(Clone, Copy)]
pub(super) struct EntryKey<'a> {
    id: IndexId,
    index_key: &'a [u8],
    /// The primary key, or nothing in a unique index.
    suffix: &'a [u8],
}

impl<'a> EntryKey<'a> {
    pub(super) fn new_unique(id: IndexId, index_key: &'a [u8]) -> Self {
        Self { id, index_key, suffix: &[] }
    }
}

impl EncodeKey for EntryKey<'_> {
    fn keyspace(&self) -> Keyspace {
        INDEX_ENTRIES
    }

    fn encode_key(&self, out: &mut Vec<u8>) {
        out.push(INDEX_ENTRIES.byte());
        out.extend_from_slice(&self.id.0);
        out.extend_from_slice(self.index_key);
        out.extend_from_slice(self.suffix);
    }
}

/// A row's entry in one index.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Entry<'a> {
    pub(super) index_key: &'a [u8],
    pub(super) primary_key: &'a [u8],
    pub(super) row_copy: Option<&'a [u8]>,
}

impl<'a> Entry<'a> {
    pub(super) fn make_key(self, id: IndexId, uniqueness: Uniqueness) -> EntryKey<'a> {
        let key = EntryKey::new_unique(id, self.index_key);
        match uniqueness {
            Uniqueness::Unique => key,
            Uniqueness::NonUnique => EntryKey { suffix: self.primary_key, ..key },
        }
    }

    pub(super) fn encode_value(self, uniqueness: Uniqueness, out: &mut Vec<u8>) {
        if uniqueness == Uniqueness::Unique {
            out.put_field(self.primary_key);
        }
        if let Some(value) = self.row_copy {
            out.push(COPY_TAG);
            out.extend_from_slice(value);
        }
    }

    #[inline]
    pub(super) fn decode(uniqueness: Uniqueness, key: &'a [u8], value: &'a [u8]) -> Result<Self> {
        let decode = || {
            let key = key.get(IndexId::PREFIX_LENGTH..)?;
            let (index_key, suffix) = key.split_at(measure_escaped_member(key)?);
            match uniqueness {
                Uniqueness::Unique if suffix.is_empty() => Self::decode_unique(index_key, value),
                Uniqueness::Unique => None,
                Uniqueness::NonUnique => Self::decode_row_copy(index_key, suffix, value),
            }
        };
        decode().ok_or_else(|| Error::malformed_row(key, value.len(), "an index entry"))
    }

    /// Decodes the `value` that a unique index has for `index_key`.
    #[inline]
    pub(super) fn decode_unique(index_key: &'a [u8], value: &'a [u8]) -> Option<Self> {
        let mut fields = Decoder(value);
        Self::decode_row_copy(index_key, fields.field()?, fields.0)
    }

    #[inline]
    fn decode_row_copy(
        index_key: &'a [u8],
        primary_key: &'a [u8],
        bytes: &'a [u8],
    ) -> Option<Self> {
        let row_copy = match bytes {
            [] => None,
            [COPY_TAG, value @ ..] => Some(value),
            _ => return None,
        };
        Some(Self { index_key, primary_key, row_copy })
    }
}

/// Returns the bytes that all entries start with whose unescaped index key is `key`.
fn encode_common_prefix(id: IndexId, key: &[u8]) -> Vec<u8> {
    let mut prefix = Vec::with_capacity(IndexId::PREFIX_LENGTH + 2 * key.len() + TERMINATOR_LENGTH);
    EntryKey::new_unique(id, key).encode_key(&mut prefix);
    escape_member(&mut prefix, IndexId::PREFIX_LENGTH);
    prefix
}

/// Returns the range of the entries whose index keys start with `prefix`.
pub(super) fn make_prefix_range(id: IndexId, prefix: &[u8]) -> KeyRange {
    let terminated = encode_common_prefix(id, prefix);
    KeyRange::prefix(&terminated[..terminated.len() - TERMINATOR_LENGTH])
}

/// Returns the range of the entries whose index keys are between `start` and `end`.
pub(super) fn make_range(id: IndexId, (start, end): (Bound<Vec<u8>>, Bound<Vec<u8>>)) -> KeyRange {
    let to_entries = |key: Vec<u8>| KeyRange::prefix(&encode_common_prefix(id, &key));
    KeyRange {
        start: match start.map(to_entries) {
            Bound::Included(entries) => entries.start,
            Bound::Excluded(entries) => entries.end,
            Bound::Unbounded => id.make_prefix().to_vec(),
        },
        end: match end.map(to_entries) {
            Bound::Included(entries) => entries.end,
            Bound::Excluded(entries) => entries.start,
            Bound::Unbounded => KeyRange::prefix(&id.make_prefix()).end,
        },
    }
}
