//! Large buffers that are mapped outside the heap, in huge pages where the system supports them.

use std::io;
use std::ops::{Deref, DerefMut, Range};

use memmap2::MmapMut;
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub(crate) const HUGE_PAGE_SIZE: usize = 2 << 20;
const MIN_PAGE_SIZE: usize = 4 << 10;
/// A larger long-lived buffer would fragment the heap.
const MAX_HEAP_BYTES: usize = 16 << 10;

/// Maps at least `size` zeroed bytes, and faults in the first `prefault_bytes` as huge pages. The
/// kernel or a hypervisor may take milliseconds to find a huge page, so the remainder uses small
/// pages, which are faulted in on first access.
pub(crate) fn allocate_huge_pages(prefault_bytes: usize, size: usize) -> io::Result<MmapMut> {
    let mut pages = MmapMut::map_anon(size.next_multiple_of(HUGE_PAGE_SIZE))?;
    #[cfg(target_os = "linux")]
    let _ = pages.advise(memmap2::Advice::NoHugePage);
    prefault_huge_pages(&mut pages, 0..prefault_bytes);
    Ok(pages)
}

/// Faults in the unused `range` of `pages` as huge pages, and returns the end of the last one.
pub(crate) fn prefault_huge_pages(pages: &mut MmapMut, range: Range<usize>) -> usize {
    let [start, end] = [range.start, range.end]
        .map(|offset| offset.next_multiple_of(HUGE_PAGE_SIZE).min(pages.len()));
    #[cfg(target_os = "linux")]
    let _ = pages.advise_range(memmap2::Advice::HugePage, start, end - start);
    // Every small page is touched, because the range may start in one, or get no huge pages.
    for byte in pages[range.start..end].iter_mut().step_by(MIN_PAGE_SIZE) {
        *byte = 0;
    }
    end
}

/// Reserves `extra_bytes` of capacity in `buffer`, and faults in their pages.
pub(crate) fn prefault_spare_capacity(buffer: &mut Vec<u8>, extra_bytes: usize) {
    let len = buffer.len();
    buffer.reserve_exact(extra_bytes);
    // Not zeros, which the compiler may obtain from `calloc` without touching a page.
    buffer.resize(len + extra_bytes, 1);
    std::hint::black_box(&mut *buffer).truncate(len);
}

/// A fixed-size, zero-initialized buffer that is aligned to a cache line.
pub(crate) enum ZeroedBuffer {
    Heap(Box<[CacheLine]>),
    Mapped(MmapMut),
}

#[derive(Clone, FromBytes, IntoBytes, Immutable)]
#[repr(C, align(64))]
pub(crate) struct CacheLine([u8; 64]);

impl ZeroedBuffer {
    /// Allocates `size` bytes, possibly rounded up to a whole cache line.
    pub(crate) fn new(size: usize) -> Self {
        let mapped = (size > MAX_HEAP_BYTES).then(|| MmapMut::map_anon(size).ok()).flatten();
        let lines = || vec![CacheLine([0; _]); size.div_ceil(size_of::<CacheLine>())];
        mapped.map_or_else(|| Self::Heap(lines().into()), Self::Mapped)
    }
}

impl Default for ZeroedBuffer {
    fn default() -> Self {
        Self::Heap(Box::default())
    }
}

impl Deref for ZeroedBuffer {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        match self {
            Self::Heap(lines) => lines.as_bytes(),
            Self::Mapped(bytes) => bytes,
        }
    }
}

impl AsRef<[u8]> for ZeroedBuffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl DerefMut for ZeroedBuffer {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [u8] {
        match self {
            Self::Heap(lines) => lines.as_mut_bytes(),
            Self::Mapped(bytes) => bytes,
        }
    }
}
