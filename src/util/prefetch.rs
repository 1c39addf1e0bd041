//! CPU prefetch hints. A cache miss costs as much as a thousand instructions, unless it overlaps
//! with other work or another miss.

pub(crate) const CACHE_LINE_BYTES: usize = 64;
/// The prefetch distance for sequential access to a log, in bytes.
pub(crate) const PREFETCH_DISTANCE: usize = 16 * CACHE_LINE_BYTES;

/// `address` is never dereferenced, so it need not be valid.
#[inline(always)]
pub(crate) fn prefetch<T>(address: *const T) {
    branches::prefetch_read_data::<T, 0>(address);
}

/// Prefetches the start of `bytes` before a copy. The hardware prefetcher covers the remainder.
#[inline(always)]
pub(crate) fn prefetch_start(bytes: &[u8]) {
    for offset in
        (0..bytes.len().min(PREFETCH_DISTANCE / 2) + CACHE_LINE_BYTES).step_by(CACHE_LINE_BYTES)
    {
        prefetch(bytes.as_ptr().wrapping_add(offset));
    }
}

/// Prefetches, for writing, the memory after a `log` that has just grown by `growth` bytes.
/// Otherwise the next lock operation would wait for each written cache line.
#[inline(always)]
pub(crate) fn prefetch_after(log: &[u8], growth: usize) {
    let end = log.as_ptr_range().end.wrapping_add(PREFETCH_DISTANCE);
    for batch in 0..growth.min(PREFETCH_DISTANCE).div_ceil(3 * CACHE_LINE_BYTES) {
        for line in 3 * batch..3 * batch + 3 {
            branches::prefetch_write_data::<u8, 0>(end.wrapping_sub(line * CACHE_LINE_BYTES));
        }
    }
}
