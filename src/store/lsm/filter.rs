//! A run's blocked Bloom filter, with 16 bits per key in lines of 64 bytes.
//!
//! A hash selects one line, and one bit in each of its eight little-endian words. So a lookup costs
//! one cache miss, and the false-positive rate is about 0.1%.

use bytes::Bytes;

use crate::env::ZeroedBuffer;
use crate::util::prefetch;

const KEYS_PER_LINE: usize = 32;
/// Part of the stored format, so it does not depend on the CPU's cache line size.
const LINE_BYTES: usize = 64;

/// The bits that one hash sets.
pub(super) struct Probe {
    hash: u64,
    masks: [u64; 8],
}

impl Probe {
    #[inline]
    pub(super) fn new(hash: u64) -> Self {
        // The hashes of one line share their top bits, so the other bits are mixed in.
        let mixed = (hash ^ (hash >> 32)).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 16;
        Self { hash, masks: std::array::from_fn(|word| 1 << ((mixed >> (6 * word)) & 63)) }
    }
}

#[inline]
fn line_index(hash: u64, line_count: usize) -> usize {
    ((u128::from(hash) * line_count as u128) >> 64) as usize
}

/// The second hash that is added for a key whose value is a blob, to identify such keys.
#[inline]
pub(super) fn to_blob_hash(hash: u64) -> u64 {
    !hash
}

/// Clones share their bits. The default filter has none, and may contain every key.
#[derive(Clone, Default)]
pub(super) struct Filter(Bytes);

impl Filter {
    /// Allocates a zeroed filter for `hash_count` hashes, and calls `fill` to set its bits.
    pub(super) fn try_build<E>(
        hash_count: usize,
        fill: impl FnOnce(&mut [u8]) -> Result<(), E>,
    ) -> Result<Self, E> {
        let mut bits = ZeroedBuffer::new(Self::size_in_bytes(hash_count));
        fill(&mut bits)?;
        Ok(Self(Bytes::from_owner(bits)))
    }

    pub(super) fn size_in_bytes(hash_count: usize) -> usize {
        hash_count.div_ceil(KEYS_PER_LINE).max(1) * LINE_BYTES
    }

    pub(super) fn new(hashes: &[u64]) -> Self {
        let Ok(filter) = Self::try_build(hashes.len(), |bits| {
            let lines = bits.as_chunks_mut::<LINE_BYTES>().0;
            for probe in hashes.iter().copied().map(Probe::new) {
                let words = lines[line_index(probe.hash, lines.len())].as_chunks_mut().0;
                for (word, mask) in words.iter_mut().zip(probe.masks) {
                    *word = (u64::from_le_bytes(*word) | mask).to_le_bytes();
                }
            }
            Ok::<_, !>(())
        });
        filter
    }

    #[inline]
    pub(super) fn prefetch(&self, hash: u64) {
        let lines = self.0.as_chunks::<LINE_BYTES>().0;
        prefetch::prefetch(lines.as_ptr().wrapping_add(line_index(hash, lines.len())));
    }

    #[inline]
    pub(super) fn may_contain(&self, probe: &Probe) -> bool {
        let lines = self.0.as_chunks::<LINE_BYTES>().0;
        lines.get(line_index(probe.hash, lines.len())).is_none_or(|line| {
            let words = line.as_chunks().0.iter().zip(probe.masks);
            words.fold(0, |missing, (word, mask)| missing | (mask & !u64::from_le_bytes(*word)))
                == 0
        })
    }

    #[inline]
    pub(super) fn as_bytes(&self) -> &[u8] {
        &self.0
    }
}
