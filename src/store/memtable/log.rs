//! A log of changes. A transaction's log is also its journal record. Each change is:
//!
//! ```text
//! | kind 1 | key length 2 | value length 4 | key | value |
//! ```
//!
//! The lengths are little-endian. A later change to a key replaces an earlier one.

use crate::keyspaces::{Keyspace, QUEUE_LOG};
use crate::util::encoding::Decoder;
use crate::util::prefetch;

const HEADER_BYTES: usize = 7;
/// A key contains at least its keyspace id.
const MIN_CHANGE_BYTES: usize = HEADER_BYTES + 1;

/// The start of a change in a log.
pub(in crate::store) type Offset = u32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::store) enum ChangeKind {
    Put = 1,
    /// A put of a key that is known to be absent. If the key is removed before the next checkpoint,
    /// neither change is written to the LSM tree.
    Insert = 2,
    Remove = 3,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::store) struct Change<'a> {
    pub(in crate::store) key: &'a [u8],
    /// `None` for a removal.
    pub(in crate::store) value: Option<&'a [u8]>,
}

/// A sequence of complete, well-formed changes.
#[derive(Clone, Copy)]
pub(super) struct Log<'a>(pub(super) &'a [u8]);

/// The header of a change and the first byte of its key, so that both are read as one `u64`.
#[derive(Clone, Copy)]
pub(super) struct Header(u64);

impl Header {
    #[inline(always)]
    pub(super) fn is(self, kind: ChangeKind) -> bool {
        self.0 as u8 == kind as u8
    }

    #[inline(always)]
    pub(super) fn key_length(self) -> usize {
        usize::from((self.0 >> 8) as u16)
    }

    #[inline(always)]
    fn value_length(self) -> usize {
        (self.0 >> 24) as u32 as usize
    }

    #[inline(always)]
    pub(super) fn keyspace(self) -> Keyspace {
        Keyspace::of(&self.0.to_le_bytes()[HEADER_BYTES..])
    }

    #[inline(always)]
    pub(super) fn change_size(self) -> usize {
        HEADER_BYTES + self.key_length() + self.value_length()
    }
}

impl<'a> Log<'a> {
    #[inline(always)]
    pub(super) fn end(self) -> Offset {
        self.0.len() as Offset
    }

    #[inline(always)]
    fn bytes(self, offset: Offset, skip: usize, length: usize) -> &'a [u8] {
        let start = offset as usize + skip;
        &self.0[start..start + length]
    }

    #[inline(always)]
    pub(super) fn header(self, offset: Offset) -> Header {
        Header(u64::from_le_bytes(self.bytes(offset, 0, MIN_CHANGE_BYTES).as_chunks().0[0]))
    }

    #[inline(always)]
    pub(super) fn key(self, offset: Offset) -> &'a [u8] {
        self.bytes(offset, HEADER_BYTES, self.header(offset).key_length())
    }

    /// Returns the rest of the log, from the key of the change at `offset`.
    #[inline(always)]
    pub(super) fn bytes_from_key(self, offset: Offset) -> &'a [u8] {
        &self.0[offset as usize + HEADER_BYTES..]
    }

    #[inline(always)]
    pub(super) fn value(self, offset: Offset) -> Option<&'a [u8]> {
        (!self.header(offset).is(ChangeKind::Remove)).then(|| self.payload(offset))
    }

    /// Returns the value of a put, or the position that a removal vacates, if it has one.
    #[inline(always)]
    pub(super) fn payload(self, offset: Offset) -> &'a [u8] {
        let header = self.header(offset);
        self.bytes(offset, HEADER_BYTES + header.key_length(), header.value_length())
    }

    #[inline(always)]
    pub(super) fn change(self, offset: Offset) -> Change<'a> {
        Change { key: self.key(offset), value: self.value(offset) }
    }

    /// Returns the offset of the change after the one at `offset`.
    #[inline(always)]
    pub(super) fn next_offset(self, offset: Offset) -> Offset {
        offset + self.header(offset).change_size() as Offset
    }

    /// Prefetches for a sequential pass over a large log, in which the address of each change
    /// depends on the previous header.
    #[inline(always)]
    pub(super) fn prefetch_after(self, offset: Offset) {
        let address = self.0.as_ptr().wrapping_add(offset as usize + prefetch::PREFETCH_DISTANCE);
        prefetch::prefetch(address);
        prefetch::prefetch(address.wrapping_add(prefetch::CACHE_LINE_BYTES));
    }

    /// Returns the offsets of the changes at or after `start`.
    #[inline]
    pub(super) fn offsets(self, mut start: Offset) -> impl Iterator<Item = Offset> {
        std::iter::from_fn(move || {
            (start < self.end()).then(|| {
                let next_offset = self.next_offset(start);
                std::mem::replace(&mut start, next_offset)
            })
        })
    }
}

/// A set of the changes in a log. They are at least `MIN_CHANGE_BYTES` apart, so each has its own bit.
#[derive(Default)]
pub(super) struct OffsetSet(Vec<u64>);

impl OffsetSet {
    /// Returns the word index and the bit mask for `offset`.
    #[inline(always)]
    fn locate_bit(offset: Offset) -> (usize, u64) {
        let index = offset as usize / MIN_CHANGE_BYTES;
        (index / 64, 1 << (index % 64))
    }

    /// Allocates the bits of the offsets before `end`. The other methods accept only those.
    pub(super) fn grow(&mut self, end: Offset) {
        self.0.resize(self.0.len().max(Self::locate_bit(end).0 + 1), 0);
    }

    /// Returns `true` if `offset` was not in the set.
    #[inline(always)]
    pub(super) fn insert(&mut self, offset: Offset) -> bool {
        let (index, mask) = Self::locate_bit(offset);
        let is_new = self.0[index] & mask == 0;
        self.0[index] |= mask;
        is_new
    }

    #[inline(always)]
    pub(super) fn contains(&self, offset: Offset) -> bool {
        let (index, mask) = Self::locate_bit(offset);
        self.0[index] & mask != 0
    }

    pub(super) fn clear(&mut self) {
        self.0.clear();
    }
}

/// Fills the header of a change until its lengths are known. It is not a valid header.
pub(super) const PLACEHOLDER_HEADER: [u8; HEADER_BYTES] = *b"\xf7\x9c\xe1\xb3\xd5\x8a\xc6";

/// Writes the header of the last change, which starts at `offset` and has its value at
/// `value_offset`.
#[inline(always)]
pub(super) fn write_header(log: &mut [u8], offset: usize, value_offset: usize, kind: ChangeKind) {
    let key_length = (value_offset - offset - HEADER_BYTES) as u16;
    let value_length = (log.len() - value_offset) as u32;
    let header = &mut log[offset..offset + HEADER_BYTES];
    header[0] = kind as u8;
    header[1..3].copy_from_slice(&key_length.to_le_bytes());
    header[3..].copy_from_slice(&value_length.to_le_bytes());
}

/// Returns `true` if `record`, which was read from disk, is a log that the engine could have
/// written.
pub(super) fn is_well_formed(record: &[u8]) -> bool {
    let mut fields = Decoder(record);
    while !fields.is_empty() {
        if skip_change(&mut fields).is_none() {
            return false;
        }
    }
    true
}

/// Consumes one change. Returns `None` if it is malformed.
fn skip_change(fields: &mut Decoder<'_>) -> Option<()> {
    let header = Header(u64::from_le_bytes(*fields.0.first_chunk()?));
    let (key, value) =
        fields.bytes(header.change_size())?[HEADER_BYTES..].split_at(header.key_length());
    let is_put = header.is(ChangeKind::Put) || header.is(ChangeKind::Insert);
    let is_valid =
        if usize::from(*key.first()?) >= Keyspace::COUNT || Keyspace::of(key) == QUEUE_LOG {
            false
        } else if Keyspace::of(key).expires_at_floor() {
            is_put && Decoder(value).time().is_some()
        } else {
            is_put || header.is(ChangeKind::Remove)
        };
    is_valid.then_some(())
}
