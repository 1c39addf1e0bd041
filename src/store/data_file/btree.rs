//! Reading a block straight from redb's B-tree pages.
//!
//! A lookup through redb takes a lock and a reference count at each level, and allocates and zeroes
//! a buffer for each page that it reads. Here each branch is decoded once for a snapshot, so a
//! lookup touches only its leaf. The snapshot's read transaction keeps redb from reusing the pages.
//!
//! ```text
//! header: | magic 9 | flags 1 | 6 | region header pages 4 | region data pages 4 | 40 | slot × 2 |
//! slot:   | version 1 | has root 1 | 6 | the root of the tree of tables 8 | 112 |
//! table:  | type 1 | row count 8 | has root 1 | root 8 | ...
//! branch: | 02 | 1 | key count 2 | 4 | checksum 16 ... | child 8 ... | key ... |
//! leaf:   | 01 | 1 | row count 2 | key end 4 ... | value end 4 ... | key ... | value ... |
//! ```
//!
//! Integers are little-endian. A leaf with fixed-width keys has no key ends. A function returns
//! `None` for anything unexpected, such as a multi-page leaf, and the caller then asks redb.

use std::ops::{Deref, Range};
use std::sync::{Arc, OnceLock};

use super::backend::{Backend, LEAF_TAG};
use super::page_cache::{Page, PageNumber};
use crate::error::Result;

const BRANCH_TAG: u8 = 2;
pub(super) const LEAF_HEADER_BYTES: usize = 4;
const BRANCH_HEADER_BYTES: usize = 8;
const CHECKSUM_BYTES: usize = 16;
/// Ends a descent through a cycle in a corrupt tree.
const MAX_DEPTH: usize = 12;

/// A block, which shares the buffer of a cached page.
#[derive(Clone, Default)]
pub(in crate::store) struct BlockRef {
    buffer: Arc<[u8]>,
    range: Range<usize>,
}

impl From<&[u8]> for BlockRef {
    fn from(bytes: &[u8]) -> Self {
        Self { buffer: bytes.into(), range: 0..bytes.len() }
    }
}

impl Deref for BlockRef {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.buffer[self.range.clone()]
    }
}

/// The sizes of each of redb's regions, in pages.
#[derive(Clone, Copy)]
struct RegionLayout {
    header_pages: u64,
    data_pages: u64,
}

impl RegionLayout {
    /// A pointer has 20 bits of page index, 20 of region, and the base-2 logarithm of its page
    /// count in the top 5. Returns `None` unless that count is one.
    fn decode_pointer(self, pointer: [u8; 8]) -> Option<PageNumber> {
        let pointer = u64::from_le_bytes(pointer);
        let (region, index) = (pointer >> 20, pointer % (1 << 20));
        let region_pages = self.header_pages + self.data_pages;
        (region < 1 << 20).then(|| 1 + region * region_pages + self.header_pages + index)
    }
}

/// The root of the tree that maps each table's name to its root.
#[derive(Clone, Copy)]
pub(super) struct TableDirectory {
    layout: RegionLayout,
    root: PageNumber,
}

impl TableDirectory {
    /// Returns the directory of the last commit in redb's `header`.
    pub(super) fn decode(header: &[u8]) -> Option<Self> {
        let read_u32 = |offset| read_array(header, offset).map(u32::from_le_bytes).map(u64::from);
        let layout = RegionLayout { header_pages: read_u32(16)?, data_pages: read_u32(20)? };
        let slot = header.get(64 + 128 * usize::from(header.get(9)? & 1)..)?;
        let root = layout.decode_pointer(read_array(slot, 8)?)?;
        (slot[1] != 0).then_some(Self { layout, root })
    }

    /// Finds a table whose keys are `u64`.
    pub(super) fn find_table(self, backend: &Backend, name: &str) -> Result<Option<BlockTree>> {
        // There are few tables, so every leaf is searched.
        let mut unread = vec![self.root];
        for _ in 0..MAX_DEPTH {
            let Some(number) = unread.pop() else { break };
            let page = backend.read_page(number)?;
            if let Some((pointers, _)) = split_branch(&page) {
                unread.extend(pointers.iter().filter_map(|&it| self.layout.decode_pointer(it)));
            } else if let Some(table) = find_named_value(&page, name) {
                let root = read_array(table, 10).filter(|_| table[9] != 0);
                return Ok(root.map(|root| BlockTree {
                    layout: self.layout,
                    root: Branch::new([(u64::MAX, root)].into()),
                }));
            }
        }
        Ok(None)
    }
}

/// The B-tree of a block table in one snapshot. Its decoded branches take 16 bytes for each block.
pub(super) struct BlockTree {
    layout: RegionLayout,
    /// Its only child is the root page.
    root: Branch,
}

impl BlockTree {
    #[inline]
    pub(super) fn find_block(&self, backend: &Backend, key: u64) -> Result<Option<BlockRef>> {
        let mut branch = &self.root;
        for _ in 0..MAX_DEPTH {
            let index = branch.find_child(key);
            if let Some(child) = branch.decoded_children.get().and_then(|all| all[index].get()) {
                branch = child;
                continue;
            }
            let Some(number) = self.layout.decode_pointer(branch.children[index].1) else { break };
            let page = backend.read_page(number)?;
            if let Some(range) = find_numbered_value(&page, key) {
                return Ok(Some(BlockRef { buffer: page, range }));
            }
            let Some(child) = branch.decode_child(index, &page) else { break };
            branch = child;
        }
        Ok(None)
    }
}

struct Branch {
    /// An inclusive upper bound on the keys of each child, and its pointer. Never empty.
    children: Box<[(u64, [u8; 8])]>,
    /// Unset if the children are leaves.
    decoded_children: OnceLock<Box<[OnceLock<Branch>]>>,
    /// A copy of the first child's bound, which saves a CPU cache miss.
    first_bound: u64,
}

impl Branch {
    fn new(children: Box<[(u64, [u8; 8])]>) -> Self {
        Self { first_bound: children[0].0, children, decoded_children: OnceLock::new() }
    }

    #[inline]
    fn find_child(&self, key: u64) -> usize {
        // Most leaves hold one block, and most block numbers are consecutive.
        let guess = key.wrapping_sub(self.first_bound) as usize;
        if self.children.get(guess).is_some_and(|&(bound, _)| bound == key) {
            return guess;
        }
        self.children[..self.children.len() - 1].partition_point(|&(bound, _)| bound < key)
    }

    #[cold]
    fn decode_child(&self, index: usize, page: &Page) -> Option<&Self> {
        let (pointers, keys) = split_branch(page)?;
        let keys = keys.as_chunks().0.get(..pointers.len() - 1)?;
        let bounds = keys.iter().copied().map(u64::from_le_bytes).chain([u64::MAX]);
        let allocate = || self.children.iter().map(|_| OnceLock::new()).collect();
        let child = &self.decoded_children.get_or_init(allocate)[index];
        Some(child.get_or_init(|| Self::new(bounds.zip(pointers.iter().copied()).collect())))
    }
}

#[inline]
fn read_array<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..)?.first_chunk().copied()
}

/// Returns the key count of a page, if its tag is `expected_tag`.
#[inline]
fn count_keys(page: &Page, expected_tag: u8) -> Option<usize> {
    (page[0] == expected_tag).then(|| u16::from_le_bytes([page[2], page[3]]).into())
}

/// Returns a branch's child pointers, and the bytes after them.
fn split_branch(page: &Page) -> Option<(&[[u8; 8]], &[u8])> {
    let child_count = count_keys(page, BRANCH_TAG)? + 1;
    let rest = page.get(BRANCH_HEADER_BYTES + CHECKSUM_BYTES * child_count..)?;
    let (pointers, keys) = rest.split_at_checked(size_of::<u64>() * child_count)?;
    Some((pointers.as_chunks().0, keys))
}

/// Returns the range of item `index` of a leaf, whose first item starts at `first_start`.
#[inline]
fn get_item_range(page: &Page, first_start: usize, index: usize) -> Option<Range<usize>> {
    let read_end = |index: usize| {
        let end = read_array(page, LEAF_HEADER_BYTES + size_of::<u32>() * index)?;
        Some(u32::from_le_bytes(end) as usize)
    };
    let range = index.checked_sub(1).map_or(Some(first_start), read_end)?..read_end(index)?;
    page.get(range.clone()).map(|_| range)
}

/// Searches a leaf whose keys are `u64`.
#[inline]
fn find_numbered_value(page: &Page, key: u64) -> Option<Range<usize>> {
    let row_count = count_keys(page, LEAF_TAG)?;
    let keys_start = LEAF_HEADER_BYTES + size_of::<u32>() * row_count;
    let keys_end = keys_start + size_of::<u64>() * row_count;
    let keys = page.get(keys_start..keys_end)?.as_chunks().0;
    get_item_range(page, keys_end, keys.iter().position(|&found| found == key.to_le_bytes())?)
}

/// Searches a leaf whose keys are text. Its items are its keys and then its values.
fn find_named_value<'a>(page: &'a Page, name: &str) -> Option<&'a [u8]> {
    let row_count = count_keys(page, LEAF_TAG)?;
    let keys_start = LEAF_HEADER_BYTES + 2 * size_of::<u32>() * row_count;
    let get_item = |index| page.get(get_item_range(page, keys_start, index)?);
    get_item(row_count + (0..row_count).find(|&index| get_item(index) == Some(name.as_bytes()))?)
}
