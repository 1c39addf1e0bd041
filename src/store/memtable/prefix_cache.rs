//! Finds the partition of a change with one masked comparison, if a recent change had its prefix.

use super::log::{Log, Offset};

const WINDOW_BYTES: usize = 32;
const SLOT_BITS: u32 = 6;
/// The cache is not allocated for a shorter log, such as that of most write batches.
const MIN_LOG_BYTES: Offset = 4096;

/// The bytes of a log from the start of a key. They may extend past its end.
type Window = [u8; WINDOW_BYTES];

/// Direct-mapped by the first three bytes of a key.
#[derive(Default)]
pub(super) struct PrefixCache {
    slots: Vec<Slot>,
}

#[derive(Clone)]
struct Slot {
    /// Zero after the prefix, as is `mask`.
    prefix: Window,
    mask: Window,
    prefix_len: usize,
    partition_index: usize,
}

impl Slot {
    /// No key is long enough to match it.
    const EMPTY: Self =
        Self { prefix: [0; _], mask: [0; _], prefix_len: usize::MAX, partition_index: 0 };
}

impl PrefixCache {
    /// Returns the partition index of the change at `offset`, if its prefix is cached.
    #[inline(always)]
    pub(super) fn get(&self, log: Log<'_>, offset: Offset) -> Option<usize> {
        let window: &Window = log.bytes_from_key(offset).first_chunk()?;
        let slot = self.slots.get(get_slot_index(window))?;
        let load_word =
            |bytes: &Window, index: usize| u128::from_ne_bytes(bytes.as_chunks().0[index]);
        let get_difference = |index| {
            load_word(window, index) & load_word(&slot.mask, index) ^ load_word(&slot.prefix, index)
        };
        (get_difference(0) | get_difference(1) == 0
            && log.header(offset).key_length() >= slot.prefix_len)
            .then_some(slot.partition_index)
    }

    /// Records that the first `prefix_len` bytes of the key at `offset` are those of a partition.
    pub(super) fn insert(
        &mut self,
        log: Log<'_>,
        offset: Offset,
        prefix_len: usize,
        partition_index: usize,
    ) {
        // A prefix that is a whole key may be cut short, and longer keys then have another.
        if offset >= MIN_LOG_BYTES
            && prefix_len < log.key(offset).len()
            && prefix_len <= WINDOW_BYTES
            && let Some(window) = log.bytes_from_key(offset).first_chunk()
        {
            self.slots.resize(1 << SLOT_BITS, Slot::EMPTY);
            let slot = &mut self.slots[get_slot_index(window)];
            *slot = Slot { prefix_len, partition_index, ..Slot::EMPTY };
            slot.prefix[..prefix_len].copy_from_slice(&window[..prefix_len]);
            slot.mask[..prefix_len].fill(u8::MAX);
        }
    }

    pub(super) fn clear(&mut self) {
        self.slots.clear();
    }
}

#[inline(always)]
fn get_slot_index(window: &Window) -> usize {
    let first_bytes = u32::from_le_bytes(window.as_chunks().0[0]) & 0x00ff_ffff;
    (first_bytes.wrapping_mul(0x9e37_79b9) >> (u32::BITS - SLOT_BITS)) as usize
}
