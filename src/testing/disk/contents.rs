//! The bytes of one file: the page cache's image, and the image that a power failure would leave.
//!
//! The two images differ only in the ranges that are recorded here, so neither a sync nor a crash
//! scans the rest of the file.

use std::collections::BTreeSet;
use std::mem;
use std::ops::Range;
use std::sync::Arc;

use fastrand::Rng;

use super::faults::PersistenceModel;
use crate::env::BLOCK_SIZE;

pub(super) const SECTOR_SIZE: usize = 512;

#[derive(Default)]
pub(super) struct Contents {
    /// Shared with mappings, and copied only if one outlives a change.
    cache: Arc<Vec<u8>>,
    durable: Vec<u8>,
    /// The ranges written since the last sync.
    dirty: Vec<Range<usize>>,
    /// The ranges that a failed sync marked clean, although they may not be durable.
    marked_clean: Vec<Range<usize>>,
    /// Whether the file was truncated to zero length after `durable` was last updated.
    is_truncated: bool,
    /// The indexes of the blocks within the file's length that occupy no disk space.
    holes: BTreeSet<usize>,
    /// Disk space that is allocated regardless of the file's length.
    preallocated_bytes: u64,
}

impl Contents {
    pub(super) fn from_synced_bytes(bytes: &[u8]) -> Self {
        Self { cache: Arc::new(bytes.to_vec()), durable: bytes.to_vec(), ..Self::default() }
    }

    pub(super) fn len(&self) -> u64 {
        self.cache.len() as u64
    }

    pub(super) fn bytes(&self) -> &Arc<Vec<u8>> {
        &self.cache
    }

    pub(super) fn allocated_bytes(&self) -> u64 {
        self.preallocated_bytes.max(self.len() - (self.holes.len() * BLOCK_SIZE) as u64)
    }

    /// The additional disk space that a write to `range` needs.
    pub(super) fn allocation_for(&self, range: Range<usize>) -> u64 {
        let length = self.cache.len();
        let new_holes = (length.div_ceil(BLOCK_SIZE)..range.start / BLOCK_SIZE).len();
        let filled_holes = self.holes.range(block_indexes(&range)).count();
        (range.end.saturating_sub(length) + filled_holes * BLOCK_SIZE - new_holes * BLOCK_SIZE)
            as u64
    }

    pub(super) fn preallocate(&mut self, bytes: u64) {
        self.preallocated_bytes = self.preallocated_bytes.max(bytes);
    }

    /// The zeros are durable at once, which is the worst case for data that was still needed.
    pub(super) fn punch_hole(&mut self, range: Range<usize>) {
        for block in range.start.div_ceil(BLOCK_SIZE)..range.end.min(self.cache.len()) / BLOCK_SIZE
        {
            if self.holes.insert(block) {
                for image in [Arc::make_mut(&mut self.cache), &mut self.durable] {
                    copy_range(
                        &[0; BLOCK_SIZE],
                        image.get_mut(block * BLOCK_SIZE..).unwrap_or_default(),
                        0..BLOCK_SIZE,
                    );
                }
            }
        }
    }

    pub(super) fn write(&mut self, offset: usize, bytes: &[u8]) {
        if bytes.is_empty() {
            return;
        }
        let range = offset..offset + bytes.len();
        self.holes.extend(self.cache.len().div_ceil(BLOCK_SIZE)..offset / BLOCK_SIZE);
        self.holes.extract_if(block_indexes(&range), |_| true).for_each(drop);
        let cache = Arc::make_mut(&mut self.cache);
        set_len(cache, range.end.max(cache.len()));
        cache[range.clone()].copy_from_slice(bytes);
        self.dirty.push(range);
    }

    pub(super) fn truncate(&mut self) {
        *self =
            Self { durable: mem::take(&mut self.durable), is_truncated: true, ..Self::default() };
    }

    pub(super) fn sync(&mut self) {
        if mem::take(&mut self.is_truncated) {
            self.durable.clear();
        }
        set_len(&mut self.durable, self.cache.len());
        for range in merge_ranges(mem::take(&mut self.dirty)) {
            copy_range(&self.cache, &mut self.durable, align_to_sectors(&range));
        }
    }

    pub(super) fn fail_sync(&mut self, rng: &mut Rng) {
        let model = PersistenceModel::choose(rng);
        self.persist_length(model, rng);
        for (sector, _) in self.mark_clean() {
            if model.should_persist(rng) {
                copy_range(&self.cache, &mut self.durable, sector);
            }
        }
    }

    pub(super) fn crash(&mut self, model: PersistenceModel, rng: &mut Rng) {
        let model = model.choose_variant(rng);
        // Some crashes garble nothing, so that a lost sector can be the only sign of a torn write.
        let should_garble = model.is_mixed() && rng.bool();
        self.persist_length(model, rng);
        for (sector, written_bytes) in self.mark_clean() {
            if model.should_persist(rng) {
                copy_range(&self.cache, &mut self.durable, sector);
            } else if should_garble && rng.bool() {
                self.garble_sector(sector, written_bytes, rng);
            }
        }
        self.reload_cache();
        self.holes.split_off(&(self.cache.len() / BLOCK_SIZE));
    }

    /// Decides how much of an unsynced truncation and of unsynced growth reaches the disk.
    fn persist_length(&mut self, model: PersistenceModel, rng: &mut Rng) {
        if self.is_truncated && model.should_persist(rng) {
            self.is_truncated = false;
            self.durable.clear();
        }
        let (old, new) = (self.durable.len(), self.cache.len());
        if new <= old {
            return;
        }
        if model.should_persist(rng) {
            set_len(&mut self.durable, new);
        } else if model.is_mixed() && rng.bool() {
            set_len(&mut self.durable, old.max(rng.usize(old..new) / SECTOR_SIZE * SECTOR_SIZE));
        }
    }

    /// Marks the dirty sectors clean. Returns each with the number of its bytes that were written.
    fn mark_clean(&mut self) -> Vec<(Range<usize>, usize)> {
        let mut sectors: Vec<(Range<usize>, usize)> = Vec::new();
        for range in merge_ranges(mem::take(&mut self.dirty)) {
            for start in align_to_sectors(&range).step_by(SECTOR_SIZE) {
                let written_bytes = range.end.min(start + SECTOR_SIZE) - range.start.max(start);
                match sectors.last_mut() {
                    Some((last, total)) if last.start == start => *total += written_bytes,
                    _ => sectors.push((start..start + SECTOR_SIZE, written_bytes)),
                }
            }
            self.marked_clean.push(align_to_sectors(&range));
        }
        sectors
    }

    /// Only a fully written sector can become random bytes. Any other is torn, because storage
    /// engines rely on a small write, such as that of a header, changing no byte to a third value.
    fn garble_sector(&mut self, sector: Range<usize>, written_bytes: usize, rng: &mut Rng) {
        let end = sector.end.min(self.cache.len()).min(self.durable.len());
        let Some(durable) = self.durable.get_mut(sector.start..end) else { return };
        if written_bytes == SECTOR_SIZE && rng.bool() {
            rng.fill(durable);
        } else {
            let split_offset = rng.usize(..=durable.len());
            let kept = if rng.bool() { 0..split_offset } else { split_offset..durable.len() };
            copy_range(&self.cache[sector.start..end], durable, kept);
        }
    }

    /// Resets the cache to the durable image.
    fn reload_cache(&mut self) {
        let marked_clean = mem::take(&mut self.marked_clean);
        if mem::take(&mut self.is_truncated) {
            self.cache = Arc::new(self.durable.clone());
        } else if !marked_clean.is_empty() {
            let cache = Arc::make_mut(&mut self.cache);
            cache.truncate(self.durable.len());
            for range in marked_clean {
                copy_range(&self.durable, cache, range);
            }
        }
    }
}

/// Copies as much of `range` as both images have.
fn copy_range(from: &[u8], to: &mut [u8], range: Range<usize>) {
    let range = range.start..range.end.min(from.len()).min(to.len());
    if !range.is_empty() {
        to[range.clone()].copy_from_slice(&from[range]);
    }
}

/// `Vec::resize` writes byte by byte in the unoptimized builds that tests run in.
fn set_len(image: &mut Vec<u8>, len: usize) {
    static ZEROS: [u8; 1 << 16] = [0; _];
    image.truncate(len);
    image.reserve(len - image.len());
    while image.len() < len {
        image.extend_from_slice(&ZEROS[..ZEROS.len().min(len - image.len())]);
    }
}

fn block_indexes(range: &Range<usize>) -> Range<usize> {
    range.start / BLOCK_SIZE..range.end.div_ceil(BLOCK_SIZE)
}

fn align_to_sectors(range: &Range<usize>) -> Range<usize> {
    range.start / SECTOR_SIZE * SECTOR_SIZE..range.end.next_multiple_of(SECTOR_SIZE)
}

/// Sorts ranges, and merges those that overlap or are adjacent.
fn merge_ranges(mut ranges: Vec<Range<usize>>) -> Vec<Range<usize>> {
    ranges.sort_unstable_by_key(|range| range.start);
    ranges.dedup_by(|next, kept| {
        let is_contiguous = next.start <= kept.end;
        if is_contiguous {
            kept.end = kept.end.max(next.end);
        }
        is_contiguous
    });
    ranges
}
