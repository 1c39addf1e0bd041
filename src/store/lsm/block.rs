//! A data block: rows in key order, packed to fill one page.
//!
//! ```text
//! block: | row ... | the offset of each row 2 ... | row count 2 |
//! row:   | shared × 4 + kind | suffix length | suffix | value |      the first two are varints
//! ```
//!
//! `shared` is the length of the longest common prefix of the row's key and the block's first key,
//! and the suffix is the rest of the key. So a search compares only suffixes, and any row can be
//! decoded without those before it.

use std::cmp::Ordering;
use std::ops::Range;

use crate::util::encoding::{Decoder, Encoder};
use crate::util::prefetch;

/// The most bytes that a row takes in a block besides its key and value.
const MAX_ROW_OVERHEAD: usize = 7;
const OFFSET_BYTES: usize = size_of::<u16>();
/// About how many rows one round of a search compares.
const PROBES_PER_ROUND: usize = 8;
/// How many adjacent rows a search compares, starting at an [`InterpolationHint`].
const HINTED_PROBES: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum RowKind {
    Inline = 0,
    /// The value is in the keyspace's blob table.
    Blob = 1,
    /// The key was deleted. The row hides it in older runs.
    Tombstone = 2,
}

#[derive(Clone, Copy)]
pub(super) struct Row<'a> {
    pub(super) key: &'a [u8],
    pub(super) kind: RowKind,
    /// Empty unless `kind` is `Inline`.
    pub(super) value: &'a [u8],
}

impl Row<'_> {
    /// Its approximate size in a block, before prefix compression.
    #[inline]
    pub(super) fn logical_bytes(&self) -> u64 {
        (self.key.len() + self.value.len() + 4) as u64
    }
}

/// A row as it is stored in a block.
pub(super) struct StoredRow<'a> {
    /// The prefix that it shares with the block's first key, and its suffix.
    pub(super) key_parts: [&'a [u8]; 2],
    pub(super) kind: RowKind,
    /// Offsets in the block.
    pub(super) value_range: Range<usize>,
}

/// The position of a key in a block if the block's keys were uniformly distributed, in 65,536ths.
#[derive(Clone, Copy)]
pub(super) struct InterpolationHint(u16);

impl InterpolationHint {
    /// Takes the abbreviated keys of the block's start, the searched key and the next block's start.
    #[inline]
    pub(super) fn new(low: u64, key: u64, high: u64) -> Option<Self> {
        let step = high.checked_sub(low)?.div_ceil(1 << 16);
        key.checked_sub(low)?.checked_div(step)?.try_into().ok().map(Self)
    }

    /// Scales the position to `0..=len`.
    #[inline]
    fn to_index(self, len: usize) -> usize {
        (usize::from(self.0) * len + (1 << 15)) >> 16
    }

    /// Prefetches every cache line of `block` that a search reads if the hint is accurate.
    #[inline]
    pub(super) fn prefetch(self, block: &[u8]) {
        let Range { start, end } = block.as_ptr_range();
        prefetch::prefetch(start);
        for distance in [1, prefetch::CACHE_LINE_BYTES, 2 * prefetch::CACHE_LINE_BYTES] {
            prefetch::prefetch(end.wrapping_sub(distance));
        }
        let hinted_row = start.wrapping_add(self.to_index(block.len()));
        for line in [-2, -1, 0, 1] {
            prefetch::prefetch(
                hinted_row.wrapping_offset(line * prefetch::CACHE_LINE_BYTES as isize),
            );
        }
    }
}

/// A method that returns an `Option` returns `None` if the block is malformed.
#[derive(Clone, Copy)]
pub(super) struct Block<'a> {
    rows: &'a [u8],
    offsets: &'a [[u8; OFFSET_BYTES]],
    first_key: &'a [u8],
}

impl<'a> Block<'a> {
    #[inline]
    pub(super) fn parse(bytes: &'a [u8]) -> Option<Self> {
        let (body, row_count) = bytes.split_last_chunk()?;
        let offsets_start = body.len().checked_sub(OFFSET_BYTES * decode_u16(row_count))?;
        let (rows, offsets) = body.split_at(offsets_start);
        let (_, first_key) = decode_tag_and_suffix(&mut Decoder(rows))?;
        (!offsets.is_empty()).then_some(Self { rows, offsets: offsets.as_chunks().0, first_key })
    }

    pub(super) fn len(&self) -> usize {
        self.offsets.len()
    }

    /// Returns the row index of `key`, or else the index at which it would be inserted.
    #[inline]
    pub(super) fn search(
        &self,
        key: &[u8],
        hint: Option<InterpolationHint>,
    ) -> Result<usize, usize> {
        let shared = common_prefix_len(key, self.first_key);
        match key.get(shared).cmp(&self.first_key.get(shared)) {
            Ordering::Less => return Err(0),
            Ordering::Equal => return Ok(0),
            Ordering::Greater => {}
        }
        let compare_row = |index: usize| {
            let row = self.rows.get(decode_u16(&self.offsets[index])..);
            // A malformed row counts as a match, so that reading it reports the error.
            let Some((tag, suffix)) = row.and_then(|row| decode_tag_and_suffix(&mut Decoder(row)))
            else {
                return Ordering::Equal;
            };
            // The shorter a key's common prefix with the first key, the later it sorts.
            shared.cmp(&(tag / 4)).then_with(|| suffix.cmp(&key[shared..]))
        };
        let (mut start, mut end) = (1, self.offsets.len());
        if let Some(hinted_index) = hint.map(|hint| hint.to_index(self.len())) {
            for _ in 0..HINTED_PROBES {
                if start == end {
                    break;
                }
                let index = hinted_index.clamp(start, end - 1);
                match compare_row(index) {
                    Ordering::Less => start = index + 1,
                    Ordering::Equal => return Ok(index),
                    Ordering::Greater => end = index,
                }
            }
        }
        // The block is unlikely to be in the CPU cache, so each round prefetches all of its probes.
        while start < end {
            let stride = (end - start).div_ceil(PROBES_PER_ROUND + 1);
            let probes = (start + stride - 1..end).step_by(stride);
            for index in probes.clone() {
                prefetch::prefetch(
                    self.rows.as_ptr().wrapping_add(decode_u16(&self.offsets[index])),
                );
            }
            for index in probes {
                match compare_row(index) {
                    Ordering::Less => start = index + 1,
                    Ordering::Equal => return Ok(index),
                    Ordering::Greater => {
                        end = index;
                        break;
                    }
                }
            }
        }
        Err(start)
    }

    #[inline]
    pub(super) fn get_row(&self, index: usize) -> Option<StoredRow<'a>> {
        let end = self.offsets.get(index + 1).map_or(self.rows.len(), decode_u16);
        let mut decoder = Decoder(self.rows.get(decode_u16(self.offsets.get(index)?)..end)?);
        let (tag, suffix) = decode_tag_and_suffix(&mut decoder)?;
        let kind = *[RowKind::Inline, RowKind::Blob, RowKind::Tombstone].get(tag % 4)?;
        let key_parts = [self.first_key.get(..tag / 4)?, suffix];
        Some(StoredRow { key_parts, kind, value_range: end - decoder.0.len()..end })
    }
}

#[inline]
fn decode_u16(bytes: &[u8; 2]) -> usize {
    u16::from_le_bytes(*bytes).into()
}

/// The tag is `shared × 4 + kind`.
#[inline(always)]
fn decode_tag_and_suffix<'a>(row: &mut Decoder<'a>) -> Option<(usize, &'a [u8])> {
    // In most rows, each of the two varints is one byte.
    if let &[tag @ ..0x80, suffix_length @ ..0x80, ref rest @ ..] = row.0 {
        row.0 = rest;
        return Some((tag.into(), row.bytes(suffix_length.into())?));
    }
    Some((row.number()?, row.field()?))
}

#[inline]
pub(super) fn common_prefix_len(left: &[u8], right: &[u8]) -> usize {
    let mut length = 0;
    for (left, right) in left.as_chunks().0.iter().zip(right.as_chunks().0) {
        match u64::from_le_bytes(*left) ^ u64::from_le_bytes(*right) {
            0 => length += 8,
            difference => return length + difference.trailing_zeros() as usize / 8,
        }
    }
    length + left[length..].iter().zip(&right[length..]).take_while(|(a, b)| a == b).count()
}

#[derive(Default)]
pub(super) struct BlockBuilder {
    rows: Vec<u8>,
    offsets: Vec<[u8; OFFSET_BYTES]>,
    first_key: Vec<u8>,
}

impl BlockBuilder {
    /// Adds a row that sorts after the others. Returns `false`, and adds nothing, if the block
    /// would then exceed `max_bytes`. The first row always fits.
    #[inline]
    pub(super) fn try_add(&mut self, Row { key, kind, value }: Row<'_>, max_bytes: usize) -> bool {
        let shared = common_prefix_len(key, &self.first_key);
        let size = self.rows.len() + OFFSET_BYTES * (self.offsets.len() + 1);
        if self.offsets.is_empty() {
            self.first_key.extend_from_slice(key);
        } else if size + MAX_ROW_OVERHEAD + key.len() - shared + value.len() > max_bytes {
            return false;
        }
        self.offsets.push((self.rows.len() as u16).to_le_bytes());
        self.rows.put_varint((shared * 4 + kind as usize) as u64);
        self.rows.put_field(&key[shared..]);
        self.rows.extend_from_slice(value);
        true
    }

    /// Returns the encoded block, and resets the builder.
    pub(super) fn finish(&mut self) -> Vec<u8> {
        let row_count = (self.offsets.len() as u16).to_le_bytes();
        let block = [&self.rows, self.offsets.as_flattened(), &row_count].concat();
        self.rows.clear();
        self.offsets.clear();
        self.first_key.clear();
        block
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::{btree_set, vec};
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn rows_decode_on_both_sides_of_the_one_byte_varint_limit() {
        for shared_length in [31, 32] {
            for suffix_length in [127, 128] {
                let first_key = vec![0; shared_length];
                let suffix = vec![1; suffix_length];
                let key = [&first_key[..], &suffix].concat();
                let mut builder = BlockBuilder::default();
                for key in [&first_key, &key] {
                    builder
                        .try_add(Row { key, kind: RowKind::Inline, value: b"value" }, usize::MAX);
                }
                let bytes = builder.finish();
                let block = Block::parse(&bytes).unwrap();
                assert_eq!(block.search(&key, None), Ok(1));
                let row = block.get_row(1).unwrap();
                assert_eq!(row.key_parts, [&first_key, &suffix]);
                assert_eq!(&bytes[row.value_range], b"value");
            }
        }
    }

    proptest! {
        #![proptest_config(crate::proptest_config::config())]

        #[test]
        fn search_returns_the_same_index_as_a_binary_search(
            keys in btree_set(vec(0..3u8, 1..6), 1..80).prop_map(Vec::from_iter),
            key in vec(0..3u8, 1..6),
            hint: Option<u16>,
        ) {
            let mut builder = BlockBuilder::default();
            for key in &keys {
                builder.try_add(Row { key, kind: RowKind::Inline, value: &[] }, usize::MAX);
            }
            let bytes = builder.finish();
            let index = Block::parse(&bytes).unwrap().search(&key, hint.map(InterpolationHint));
            prop_assert_eq!(index, keys.binary_search(&key));
        }
    }
}
