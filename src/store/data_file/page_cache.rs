//! A cache of pages whose checksums have been verified.
//!
//! It is set-associative, with CLOCK replacement in each set, so a hit takes one lock that few
//! pages share. Page numbers are dense, so a cache as large as the file has no conflict misses. A
//! new page is unreferenced, so one that a scan or a compaction reads only once is evicted first.

use std::sync::{Arc, OnceLock};

use crossbeam_utils::CachePadded;
use parking_lot::Mutex;

use crate::env::BLOCK_SIZE;
use crate::util::prefetch::{CACHE_LINE_BYTES, prefetch};

const WAY_COUNT: usize = 8;
/// Sets are allocated on first use, this many at a time.
const SETS_PER_CHUNK: usize = 256;
/// Bounds the size of `PageCache::chunks`.
const MAX_CAPACITY_BYTES: u64 = 1 << 40;
/// The cache lines at the end of a page that hold the row offsets of a typical block.
const TRAILER_LINE_COUNT: usize = 4;

pub(super) type Page = [u8; BLOCK_SIZE];
/// A page's offset in redb's address space, divided by the page size.
pub(super) type PageNumber = u64;

type Chunk = Box<[CachePadded<Mutex<Set>>]>;

pub(super) struct PageCache {
    chunks: Box<[OnceLock<Chunk>]>,
    set_count: usize,
}

#[derive(Default)]
struct Set {
    /// Zero for an empty way. Page 0 is redb's header, which is never cached.
    numbers: [PageNumber; WAY_COUNT],
    pages: [Option<Arc<Page>>; WAY_COUNT],
    /// Whether each page has had a hit since `hand` last passed it.
    is_referenced: [bool; WAY_COUNT],
    hand: u8,
}

impl PageCache {
    /// `capacity_bytes` includes the overhead of the sets.
    pub(super) fn new(capacity_bytes: usize) -> Self {
        let set_bytes = WAY_COUNT * BLOCK_SIZE + size_of::<CachePadded<Mutex<Set>>>();
        let set_count = (capacity_bytes as u64).min(MAX_CAPACITY_BYTES) as usize / set_bytes;
        let chunks = (0..set_count.div_ceil(SETS_PER_CHUNK)).map(|_| OnceLock::new()).collect();
        Self { chunks, set_count }
    }

    /// Returns `None` if the cache has no capacity.
    #[inline]
    fn get_set(&self, number: PageNumber) -> Option<&Mutex<Set>> {
        let index = number.checked_rem(self.set_count as u64)? as usize;
        let allocate = || (0..SETS_PER_CHUNK.min(self.set_count)).map(|_| <_>::default()).collect();
        Some(&self.chunks[index / SETS_PER_CHUNK].get_or_init(allocate)[index % SETS_PER_CHUNK])
    }

    /// Returns the page, and delays its eviction.
    #[inline]
    pub(super) fn get(&self, number: PageNumber) -> Option<Arc<Page>> {
        let mut set = self.get_set(number)?.lock();
        let way = set.find_way(number)?;
        prefetch_page(set.pages[way].as_ref()?);
        set.is_referenced[way] = true;
        set.pages[way].clone()
    }

    /// Returns the page without delaying its eviction.
    pub(super) fn peek(&self, number: PageNumber) -> Option<Arc<Page>> {
        let set = self.get_set(number)?.lock();
        set.pages[set.find_way(number)?].clone()
    }

    /// Caches and returns the page that `fill` writes. No lock is held while it runs.
    pub(super) fn insert_with<E>(
        &self,
        number: PageNumber,
        fill: impl FnOnce(&mut Page) -> Result<(), E>,
    ) -> Result<Arc<Page>, E> {
        let set = self.get_set(number);
        let evicted = set.and_then(|set| set.lock().evict(number).1);
        let mut page = evicted.unwrap_or_else(|| Arc::new([0; _]));
        // This reuses the evicted buffer, unless a reader still holds it.
        fill(Arc::make_mut(&mut page))?;
        if let Some(set) = set {
            let mut set = set.lock();
            let (way, _) = set.evict(number);
            (set.numbers[way], set.pages[way]) = (number, Some(page.clone()));
        }
        Ok(page)
    }

    /// Caches a copy of `page`, in place of any earlier contents.
    pub(super) fn insert(&self, number: PageNumber, page: &Page) {
        if self.set_count > 0 {
            let Ok(_) = self.insert_with(number, |cached| {
                *cached = *page;
                Ok::<_, !>(())
            });
        }
    }

    pub(super) fn clear(&self) {
        for set in self.chunks.iter().filter_map(OnceLock::get).flatten() {
            *set.lock() = Set::default();
        }
    }
}

/// Prefetches the reference counts, which precede `page`, and the end of `page`, which a reader of
/// a block needs first. Otherwise the atomic increment would serialize the two CPU cache misses.
#[inline]
fn prefetch_page(page: &Arc<Page>) {
    prefetch(page.as_ptr().wrapping_sub(2 * size_of::<usize>()));
    for line in 0..TRAILER_LINE_COUNT {
        prefetch(page.as_ptr().wrapping_add(BLOCK_SIZE - 1 - line * CACHE_LINE_BYTES));
    }
}

impl Set {
    #[inline]
    fn find_way(&self, number: PageNumber) -> Option<usize> {
        self.numbers.iter().position(|&cached| cached == number)
    }

    /// Empties a way for page `number`. Returns its index and its buffer.
    fn evict(&mut self, number: PageNumber) -> (usize, Option<Arc<Page>>) {
        let way = self.find_way(number).or_else(|| self.find_way(0)).unwrap_or_else(|| {
            loop {
                let way = usize::from(self.hand);
                self.hand = (self.hand + 1) % WAY_COUNT as u8;
                if !std::mem::take(&mut self.is_referenced[way]) {
                    break way;
                }
            }
        });
        (self.numbers[way], self.is_referenced[way]) = (0, false);
        (way, self.pages[way].take())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn insert_page(cache: &PageCache, number: PageNumber) -> Arc<Page> {
        let Ok(page) = cache.insert_with(number, |page| {
            page.fill(number as u8);
            Ok::<_, !>(())
        });
        page
    }

    #[test]
    fn cached_pages_never_exceed_the_capacity() {
        for capacity_pages in [0, 7, 9, 100, 3000] {
            let cache = PageCache::new(capacity_pages * BLOCK_SIZE);
            for number in 1..5000 {
                assert_eq!(insert_page(&cache, number)[0], number as u8);
            }
            let cached_count = (1..5000).filter_map(|number| cache.peek(number)).count();
            let min_count = (capacity_pages - capacity_pages / 100).saturating_sub(WAY_COUNT);
            assert!((min_count..=capacity_pages).contains(&cached_count), "{cached_count}");
        }
    }

    #[test]
    fn a_scan_does_not_evict_a_page_that_is_hit() {
        let cache = PageCache::new(10 * BLOCK_SIZE);
        insert_page(&cache, 1);
        for number in 2..100 {
            assert!(cache.get(1).is_some(), "evicted before page {number}");
            insert_page(&cache, number);
        }
    }

    #[test]
    fn an_evicted_page_is_unchanged_for_its_reader() {
        let cache = PageCache::new(10 * BLOCK_SIZE);
        let page = insert_page(&cache, 1);
        for number in 2..100 {
            insert_page(&cache, number);
        }
        assert!(cache.get(1).is_none() && *page == [1; BLOCK_SIZE]);
    }

    #[test]
    fn an_insertion_replaces_the_page_and_a_failed_one_leaves_none() {
        let cache = PageCache::new(usize::MAX);
        insert_page(&cache, 1);
        cache.insert(1, &[9; _]);
        assert!(cache.insert_with(2, |_| Err(())).is_err());
        assert!(*cache.get(1).unwrap() == [9; _] && cache.get(2).is_none());
    }
}
