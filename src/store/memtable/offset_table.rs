//! A hash table of offsets in a log.
//!
//! Nearly every lookup in a large table misses the CPU cache, so the layout minimizes misses. A
//! group of entries fills one cache line. One-byte tags are stored in a separate array, which stays
//! cached and excludes most absent keys. A full group overflows into the next.

use super::log::{ChangeKind, Header, Offset};
use crate::env::{HUGE_PAGE_SIZE, ZeroedBuffer, allocate_huge_pages};
use crate::util::prefetch;

const GROUP_SIZE: usize = 8;
/// The size of a group, including its tags.
const GROUP_BYTES: usize = (GROUP_SIZE + 1) * size_of::<u64>();
/// The average number of used entries in a group at which the table grows.
const MAX_GROUP_LOAD: usize = 6;
/// The average that `reserve` allocates for.
const INITIAL_GROUP_LOAD: usize = 4;

const LOW_BITS: u64 = u64::from_ne_bytes([0x01; GROUP_SIZE]);
const HIGH_BITS: u64 = u64::from_ne_bytes([0x80; GROUP_SIZE]);
/// The tag of a removed entry. Entries that were never used have tag 0, and come last in their
/// group.
const TOMBSTONE_TAG: u64 = 1;

#[derive(Default)]
pub(super) struct OffsetTable {
    /// The entries of all groups, and then one word of tags for each group, low byte first.
    memory: ZeroedBuffer,
    group_count: usize,
    /// Includes tombstones.
    used_count: usize,
}

#[derive(Clone, Copy)]
pub(super) struct HashEntry {
    pub(super) offset: Offset,
    pub(super) fingerprint: Fingerprint,
}

/// Part of a key's hash, so that a lookup seldom reads another key from the log, and rehashing
/// never reads the log. The lowest bit is a flag: whether the key's first change is an insert.
#[derive(Clone, Copy)]
pub(super) struct Fingerprint(u32);

/// The index of an entry in the table.
#[derive(Clone, Copy)]
pub(super) struct EntryIndex(usize);

/// An entry, or the tags of a group.
type Word = [u8; 8];

impl From<Word> for HashEntry {
    #[inline(always)]
    fn from(word: Word) -> Self {
        let word = u64::from_ne_bytes(word);
        Self { offset: word as Offset, fingerprint: Fingerprint((word >> 32) as u32) }
    }
}

impl From<HashEntry> for Word {
    #[inline(always)]
    fn from(HashEntry { offset, fingerprint }: HashEntry) -> Self {
        (u64::from(fingerprint.0) << 32 | u64::from(offset)).to_ne_bytes()
    }
}

impl Fingerprint {
    #[inline(always)]
    pub(super) fn of(hash: u64) -> Self {
        Self(hash as u32 & !1)
    }

    #[inline(always)]
    pub(super) fn flag_if_insert(self, header: Header) -> Self {
        Self(self.0 | u32::from(header.is(ChangeKind::Insert)))
    }

    #[inline(always)]
    pub(super) fn is_flagged(self) -> bool {
        self.0 & 1 == 1
    }

    #[inline(always)]
    fn tag(self) -> u64 {
        u64::from((self.0 >> 1) as u8).max(TOMBSTONE_TAG + 1)
    }
}

impl OffsetTable {
    pub(super) fn len(&self) -> usize {
        self.used_count
    }

    /// The number of entries at which the table grows.
    pub(super) fn capacity(&self) -> usize {
        self.group_count * MAX_GROUP_LOAD
    }

    /// Exchanges memory with `spare`, which must be empty, if that has more capacity.
    pub(super) fn grow_into(&mut self, spare: &mut Self) {
        if spare.capacity() > self.capacity() {
            std::mem::swap(self, spare);
            for entry in spare.entries() {
                self.upsert(entry, |_| false);
            }
        }
    }

    pub(super) fn clear(&mut self) {
        if std::mem::take(&mut self.used_count) > 0 {
            let tags = self.get_tag_word_index(0)..self.get_tag_word_index(self.group_count);
            self.memory.as_chunks_mut::<8>().0[tags].as_flattened_mut().fill(0);
        }
    }

    /// Allocates capacity for about `entry_count` entries in total. This can be slow.
    pub(super) fn reserve(&mut self, entry_count: usize) {
        let size = entry_count.div_ceil(INITIAL_GROUP_LOAD) * GROUP_BYTES;
        let is_large = size >= HUGE_PAGE_SIZE / 2;
        // Only a table in huge pages has a size that is a multiple of `HUGE_PAGE_SIZE`.
        let has_right_page_size = !is_large || self.memory.len().is_multiple_of(HUGE_PAGE_SIZE);
        if entry_count > self.group_count * (MAX_GROUP_LOAD - 1) || !has_right_page_size {
            let pages = is_large.then(|| allocate_huge_pages(size, size).ok()).flatten();
            self.rehash_into(pages.map_or_else(|| ZeroedBuffer::new(size), ZeroedBuffer::Mapped));
        }
    }

    /// Returns the index of the word in `memory` that holds the tags of `group`.
    #[inline(always)]
    fn get_tag_word_index(&self, group: usize) -> usize {
        self.group_count * GROUP_SIZE + group
    }

    #[inline(always)]
    fn words(&self) -> &[Word] {
        self.memory.as_chunks().0
    }

    /// Returns 0 if the table is unallocated.
    #[inline(always)]
    fn tags(&self, group: usize) -> u64 {
        self.words().get(self.get_tag_word_index(group)).map_or(0, |&word| u64::from_ne_bytes(word))
    }

    /// `entry` must have the fingerprint of the entry that it replaces, except for the flag.
    pub(super) fn set(&mut self, EntryIndex(index): EntryIndex, entry: HashEntry) {
        self.memory.as_chunks_mut().0[index] = entry.into();
    }

    /// Returns `false` if no entry has `fingerprint`.
    #[inline(always)]
    pub(super) fn may_contain(&self, fingerprint: Fingerprint) -> bool {
        let tags = self.tags(get_home_group(fingerprint, self.group_count));
        match_tag(tags, fingerprint.tag()) != 0 || is_group_full(tags)
    }

    /// Prefetches the tags that [`may_contain`](Self::may_contain) reads.
    #[inline(always)]
    pub(super) fn prefetch_tags(&self, fingerprint: Fingerprint) {
        self.prefetch_word(self.get_tag_word_index(get_home_group(fingerprint, self.group_count)));
    }

    /// Prefetches the entries that a lookup or an insertion reads.
    #[inline(always)]
    pub(super) fn prefetch_entries(&self, fingerprint: Fingerprint) {
        self.prefetch_word(get_home_group(fingerprint, self.group_count) * GROUP_SIZE);
    }

    #[inline(always)]
    fn prefetch_word(&self, word_index: usize) {
        prefetch::prefetch(self.memory.as_ptr().cast::<Word>().wrapping_add(word_index));
    }

    /// Returns the entry with `fingerprint` whose offset satisfies `is_match`.
    #[inline(always)]
    pub(super) fn find(
        &self,
        fingerprint: Fingerprint,
        is_match: impl Fn(Offset) -> bool,
    ) -> Option<(EntryIndex, HashEntry)> {
        if self.group_count == 0 {
            return None;
        }
        let (entries, tags) = self.words().split_at(self.get_tag_word_index(0));
        probe(entries, &tags[..self.group_count], fingerprint, is_match).ok()
    }

    /// Sets the offset of the entry that [`find`](Self::find) would return, and returns its old
    /// value. If there is no such entry, inserts `entry`.
    #[inline(always)]
    pub(super) fn upsert(
        &mut self,
        entry: HashEntry,
        is_match: impl Fn(Offset) -> bool,
    ) -> Option<HashEntry> {
        if self.used_count >= self.capacity() {
            self.grow();
        }
        let (entries, tags) =
            self.memory.as_chunks_mut().0.split_at_mut(self.group_count * GROUP_SIZE);
        let tags = &mut tags[..self.group_count];
        match probe(entries, tags, entry.fingerprint, is_match) {
            Ok((EntryIndex(index), old)) => {
                entries[index] = HashEntry { offset: entry.offset, ..old }.into();
                Some(old)
            }
            Err(group) => {
                let group_tags = u64::from_ne_bytes(tags[group]);
                let free_index = GROUP_SIZE - group_tags.leading_zeros() as usize / 8;
                tags[group] =
                    (group_tags | entry.fingerprint.tag() << (8 * free_index)).to_ne_bytes();
                entries[group * GROUP_SIZE + free_index] = entry.into();
                self.used_count += 1;
                None
            }
        }
    }

    pub(super) fn remove(&mut self, EntryIndex(index): EntryIndex) {
        let tag_difference = HashEntry::from(self.words()[index]).fingerprint.tag() ^ TOMBSTONE_TAG;
        let tags = self.tags(index / GROUP_SIZE) ^ tag_difference << (8 * (index % GROUP_SIZE));
        let word_index = self.get_tag_word_index(index / GROUP_SIZE);
        self.memory.as_chunks_mut().0[word_index] = tags.to_ne_bytes();
    }

    #[cold]
    fn grow(&mut self) {
        self.rehash_into(ZeroedBuffer::new(
            (self.entries().count() / (MAX_GROUP_LOAD / 2) + 1) * GROUP_BYTES,
        ));
    }

    fn rehash_into(&mut self, memory: ZeroedBuffer) {
        let empty = Self { group_count: memory.len() / GROUP_BYTES, memory, used_count: 0 };
        for entry in std::mem::replace(self, empty).entries() {
            self.upsert(entry, |_| false);
        }
    }

    fn entries(&self) -> impl Iterator<Item = HashEntry> {
        let tags = (0..self.group_count).flat_map(|group| self.tags(group).to_le_bytes());
        let occupied = tags.enumerate().filter(|&(_, tag)| u64::from(tag) > TOMBSTONE_TAG);
        occupied.map(|(index, _)| self.words()[index].into())
    }
}

#[inline(always)]
fn get_home_group(fingerprint: Fingerprint, group_count: usize) -> usize {
    ((u64::from(fingerprint.0 & !1) * group_count as u64) >> 32) as usize
}

/// Returns the entry with `fingerprint` whose offset satisfies `is_match`, or else the first group
/// on the probe sequence that has a free entry.
#[inline(always)]
fn probe(
    entries: &[Word],
    tags: &[Word],
    fingerprint: Fingerprint,
    is_match: impl Fn(Offset) -> bool,
) -> Result<(EntryIndex, HashEntry), usize> {
    let mut group = get_home_group(fingerprint, tags.len());
    loop {
        let group_tags = u64::from_ne_bytes(tags[group]);
        let mut candidates = match_tag(group_tags, fingerprint.tag());
        while candidates != 0 {
            let index = group * GROUP_SIZE + candidates.trailing_zeros() as usize / 8;
            let entry = HashEntry::from(entries[index]);
            if entry.fingerprint.0 | 1 == fingerprint.0 | 1 && is_match(entry.offset) {
                return Ok((EntryIndex(index), entry));
            }
            candidates &= candidates - 1;
        }
        if !is_group_full(group_tags) {
            return Err(group);
        }
        group = if group + 1 == tags.len() { 0 } else { group + 1 };
    }
}

/// Returns a mask with the high bit set in each byte of `tags` that equals `tag`. A byte that
/// differs from `tag` only in its lowest bit can be a false positive, but an unused entry cannot.
#[inline(always)]
fn match_tag(tags: u64, tag: u64) -> u64 {
    let differences = tags ^ (tag * LOW_BITS);
    differences.wrapping_sub(LOW_BITS) & !differences & HIGH_BITS
}

#[inline(always)]
fn is_group_full(tags: u64) -> bool {
    tags >> (8 * (GROUP_SIZE - 1)) != 0
}
