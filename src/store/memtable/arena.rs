//! The memory of a memtable's log. A large log is read at random offsets, so it uses huge pages:
//! with small pages nearly every read would also miss the TLB.

use std::ops::Deref;

use memmap2::MmapMut;

use crate::env::{HUGE_PAGE_SIZE, allocate_huge_pages, prefault_huge_pages};

/// A shorter log is on the heap.
const MIN_MAPPED_BYTES: usize = 2 * HUGE_PAGE_SIZE;
/// A mapping that is this many times the expected size is freed, to release memory after a burst.
const MAX_OVERSIZE_FACTOR: usize = 8;

pub(super) enum Arena {
    Heap(Vec<u8>),
    Mapped {
        pages: MmapMut,
        len: usize,
        /// The length of the prefix of `pages` that was faulted in before this log began.
        resident_bytes: usize,
    },
}

impl Default for Arena {
    fn default() -> Self {
        Self::Heap(Vec::new())
    }
}

impl Arena {
    pub(super) fn capacity(&self) -> usize {
        match self {
            Self::Heap(bytes) => bytes.capacity(),
            Self::Mapped { pages, .. } => pages.len(),
        }
    }

    /// Removes the contents, and keeps the memory.
    pub(super) fn clear(&mut self) {
        match self {
            Self::Heap(bytes) => bytes.clear(),
            Self::Mapped { len, resident_bytes, .. } => {
                *resident_bytes = std::mem::take(len).max(*resident_bytes);
            }
        }
    }

    /// Returns `true` if [`reserve`](Self::reserve) would allocate little or nothing.
    pub(super) fn is_reusable_for(&self, expected_bytes: usize) -> bool {
        match *self {
            Self::Heap(ref bytes) => {
                expected_bytes < MIN_MAPPED_BYTES && expected_bytes <= bytes.capacity()
            }
            Self::Mapped { len, resident_bytes, .. } => {
                let resident_bytes = resident_bytes.max(len);
                (resident_bytes / MAX_OVERSIZE_FACTOR..=resident_bytes + resident_bytes / 8)
                    .contains(&expected_bytes)
            }
        }
    }

    /// Allocates `expected_bytes` in an empty arena, with capacity for up to `max_bytes`. Unused
    /// capacity costs only address space. A mapping grows in place, because the kernel has to zero
    /// each new page.
    pub(super) fn reserve(&mut self, expected_bytes: usize, max_bytes: usize) {
        if let Self::Mapped { pages, resident_bytes, .. } = self
            && expected_bytes >= *resident_bytes / MAX_OVERSIZE_FACTOR
        {
            if expected_bytes > *resident_bytes {
                *resident_bytes = prefault_huge_pages(pages, *resident_bytes..expected_bytes);
            }
            return;
        }
        if !self.is_reusable_for(expected_bytes) {
            // Freed first, so that the new mapping can reuse its pages.
            *self = Self::default();
        }
        let Self::Heap(bytes) = self else { return };
        if expected_bytes < MIN_MAPPED_BYTES {
            bytes.reserve(max_bytes.min(4 * expected_bytes));
        } else if let Ok(mut pages) = allocate_huge_pages(0, max_bytes) {
            let resident_bytes = prefault_huge_pages(&mut pages, 0..expected_bytes);
            *self = Self::Mapped { pages, len: 0, resident_bytes };
        }
    }

    /// Like [`extend`](Self::extend), but moves the log into the buffer of `record`. Returns the
    /// previous memory.
    pub(super) fn prepend_to(&mut self, mut record: Vec<u8>) -> Self {
        let record_bytes = record.len();
        record.resize(record_bytes + self.len(), 0);
        record.copy_within(..record_bytes, self.len());
        record[..self.len()].copy_from_slice(self);
        std::mem::replace(self, Self::Heap(record))
    }

    #[inline(always)]
    pub(super) fn extend(&mut self, record: &[u8]) {
        match self {
            Self::Heap(bytes) => bytes.extend_from_slice(record),
            Self::Mapped { pages, len, .. } => match pages.get_mut(*len..*len + record.len()) {
                Some(destination) => {
                    destination.copy_from_slice(record);
                    *len += record.len();
                }
                None => *self = Self::Heap([&pages[..*len], record].concat()),
            },
        }
    }
}

impl Deref for Arena {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        match self {
            Self::Heap(bytes) => bytes,
            Self::Mapped { pages, len, .. } => &pages[..*len],
        }
    }
}
