//! The layout of the data file: redb's pages, each with a checksum.
//!
//! redb verifies nothing on an ordinary read, so a corrupt page could make it panic, or miss a key
//! that exists. Every page is therefore checked here before redb receives it.
//!
//! ```text
//! file:       | superblock × 2 | region | region | ...                       blocks of 4 KiB
//! region:     | checksums × 2 | 1,023 pages |
//! superblock: | "ONCEWIDX" | format 4 | store id 8 | salt 8 | redb's length 8 | file length 8 |
//!             | region count 8 | the first 1 KiB of redb's page 0 | zeros | CRC 4 |
//! checksums:  | the CRC-32 of each page of the region, 4 each | CRC 4 |
//! ```
//!
//! Integers are little-endian. redb never overwrites a page in use, but the superblock and the
//! checksums are overwritten in place, so each is a [`DoubleWriteBlock`].

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use parking_lot::Mutex;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use super::double_write::{BODY_BYTES, DoubleWriteBlock};
use super::write_back::WriteBackFile;
use crate::env::BLOCK_SIZE;
use crate::error::{Error, Result};
use crate::journal::{Identity, check_format};

const MAGIC: [u8; 8] = *b"ONCEWIDX";
const PAGE_BYTES: u64 = BLOCK_SIZE as u64;
/// The part of its first page that redb uses, rounded up.
pub(super) const REDB_HEADER_BYTES: usize = 1024;
/// redb grows by doubling, or by up to two of its own 4 GiB regions. This is far more than it can
/// have allocated without writing.
const MAX_UNWRITTEN_BYTES: u64 = 64 << 30;
const PAGES_PER_REGION: u64 = (BODY_BYTES / size_of::<u32>()) as u64;

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Superblock {
    magic: [u8; 8],
    format: U32,
    store_id: U64,
    salt: U64,
    redb_length: U64,
    file_length: U64,
    region_count: U64,
    redb_header: [u8; REDB_HEADER_BYTES],
}

pub(super) struct Pages {
    pub(super) file: WriteBackFile,
    state: Mutex<State>,
}

struct State {
    superblock: Superblock,
    /// The superblock as of the last sync.
    stored_superblock: DoubleWriteBlock,
    /// By region, loaded on first use.
    checksums: BTreeMap<u64, DoubleWriteBlock>,
    dirty_regions: BTreeSet<u64>,
    /// The offsets of the pages written since the last sync. During a commit, redb reads back each
    /// page that it evicted from its cache, and writes it again unchanged.
    unsynced_pages: BTreeSet<u64>,
    /// redb's header when all writes were last durable.
    durable_redb_header: [u8; REDB_HEADER_BYTES],
    /// The offsets of the pages written since the last durable commit, and of those written for
    /// that commit. redb follows a commit with a non-durable one, so it may need any of them
    /// although no durable root refers to it.
    recent_pages: [BTreeSet<u64>; 2],
    /// For each block of the file, whether a page was read from it. Empty unless reads are
    /// recorded.
    read_blocks: Vec<bool>,
}

fn region_offset(region: u64) -> u64 {
    (2 + region * (2 + PAGES_PER_REGION)) * PAGE_BYTES
}

/// The location of a page in the file.
#[derive(Clone, Copy)]
struct PageAddress {
    region: u64,
    /// The index of the page within the region.
    index: usize,
}

impl PageAddress {
    fn file_offset(self) -> u64 {
        region_offset(self.region) + (2 + self.index as u64) * PAGE_BYTES
    }
}

/// Pages that are contiguous in the file.
struct PageExtent {
    first_page: PageAddress,
    /// Their bytes in the caller's buffer.
    buffer_range: Range<usize>,
}

impl PageExtent {
    fn addresses(&self) -> impl Iterator<Item = PageAddress> + use<> {
        let PageAddress { region, index } = self.first_page;
        (index..).map(move |index| PageAddress { region, index })
    }
}

impl Pages {
    pub(super) fn create(file: WriteBackFile, identity: Identity, format: u32) -> Self {
        let mut superblock = Superblock::new_zeroed();
        (superblock.magic, superblock.format) = (MAGIC, format.into());
        (superblock.store_id, superblock.salt) = (identity.id.into(), identity.salt.into());
        Self::new(file, superblock, DoubleWriteBlock::zeroed(0))
    }

    pub(super) fn open(file: WriteBackFile) -> Result<Self> {
        let file_bytes = file.len()?;
        let check_length = |expected_bytes: u64| {
            (file_bytes >= expected_bytes).ok_or_else(|| {
                let problem = format!(
                    "index is truncated: file size is {file_bytes} bytes, expected at least \
                     {expected_bytes}"
                );
                Error::corrupt(&file.path, file_bytes, problem)
            })
        };
        check_length(2 * PAGE_BYTES)?;
        let stored = DoubleWriteBlock::read(&file, 0)?;
        let superblock = match Superblock::read_from_prefix(&stored.body[..]) {
            Ok((superblock, _)) if superblock.magic == MAGIC => superblock,
            _ => {
                let problem = format!(
                    "the file is not an index: magic number is \"{}\", expected \"{}\"",
                    stored.body[..MAGIC.len()].escape_ascii(),
                    MAGIC.escape_ascii()
                );
                return Err(Error::corrupt(&file.path, 0, problem));
            }
        };
        check_format(&file.path, superblock.format.get())?;
        check_length(superblock.file_length.get())?;
        // redb builds an allocator for its whole length.
        let redb_length = superblock.redb_length.get();
        let limit = 2 * file_bytes + MAX_UNWRITTEN_BYTES;
        if redb_length > limit {
            let problem = format!("database length is {redb_length}, expected at most {limit}");
            return Err(Error::corrupt(&file.path, 0, problem));
        }
        Ok(Self::new(file, superblock, stored))
    }

    fn new(file: WriteBackFile, superblock: Superblock, stored: DoubleWriteBlock) -> Self {
        let state = State {
            durable_redb_header: superblock.redb_header,
            superblock,
            stored_superblock: stored,
            checksums: BTreeMap::new(),
            dirty_regions: BTreeSet::new(),
            unsynced_pages: BTreeSet::new(),
            recent_pages: Default::default(),
            read_blocks: Vec::new(),
        };
        Self { file, state: Mutex::new(state) }
    }

    pub(super) fn identity(&self) -> Identity {
        let superblock = &self.state.lock().superblock;
        Identity { id: superblock.store_id.get(), salt: superblock.salt.get() }
    }

    pub(super) fn format(&self) -> u32 {
        self.state.lock().superblock.format.get()
    }

    /// Takes effect at the next sync.
    pub(super) fn set_format(&self, format: u32) {
        self.state.lock().superblock.format = format.into();
    }

    /// Fails if the superblock in the file is not the one that was last stored.
    pub(super) fn check_superblock(&self) -> Result<()> {
        let is_intact = self.file.len()? >= 2 * PAGE_BYTES
            && DoubleWriteBlock::read(&self.file, 0)?.body
                == self.state.lock().stored_superblock.body;
        let problem = "the file was overwritten while the store was open";
        is_intact.ok_or_else(|| Error::corrupt(&self.file.path, 0, problem))
    }

    pub(super) fn redb_header(&self) -> [u8; REDB_HEADER_BYTES] {
        self.state.lock().superblock.redb_header
    }

    pub(super) fn file_bytes(&self) -> u64 {
        self.state.lock().superblock.file_length.get()
    }

    /// The length of the database as redb sees it.
    pub(super) fn len(&self) -> u64 {
        self.state.lock().superblock.redb_length.get()
    }

    /// The file itself grows only as pages are written.
    pub(super) fn set_len(&self, length: u64) {
        self.state.lock().superblock.redb_length = length.into();
    }

    /// Reads at redb's `offset`, and verifies the checksum of each page.
    pub(super) fn read(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let range = to_byte_range(offset, out.len());
        if let Some(header) = self.state.lock().superblock.redb_header.get(range) {
            out.copy_from_slice(header);
            return Ok(());
        }
        for extent in self.split_into_extents(offset, out.len())? {
            let pages = &mut out[extent.buffer_range.clone()];
            self.file.read(extent.first_page.file_offset(), pages)?;
            for (address, page) in extent.addresses().zip(pages.chunks(BLOCK_SIZE)) {
                self.verify_page(address, page)?;
            }
        }
        Ok(())
    }

    fn verify_page(&self, address: PageAddress, page: &[u8]) -> Result<()> {
        let (checksum, offset) = (crc32fast::hash(page), address.file_offset());
        let mut state = self.state.lock();
        if let Some(is_read) = state.read_blocks.get_mut((offset / PAGE_BYTES) as usize) {
            *is_read = true;
        }
        let expected = u32::from_le_bytes(*self.load_checksum(&mut state, address)?);
        (checksum == expected).ok_or_else(|| {
            let problem = format!("page checksum is {checksum:08x}, expected {expected:08x}");
            Error::corrupt(&self.file.path, offset, problem)
        })
    }

    /// Writes at redb's `offset`.
    pub(super) fn write(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        let range = to_byte_range(offset, bytes.len());
        if let Some(header) = self.state.lock().superblock.redb_header.get_mut(range) {
            header.copy_from_slice(bytes);
            return Ok(());
        }
        for extent in self.split_into_extents(offset, bytes.len())? {
            for (address, page) in
                extent.addresses().zip(bytes[extent.buffer_range].chunks(BLOCK_SIZE))
            {
                self.write_page(address, page)?;
            }
        }
        Ok(())
    }

    /// Returns `true` if the page at redb's `offset` has been written since the last sync.
    pub(super) fn is_unsynced(&self, offset: u64) -> bool {
        let mut extents = self.split_into_extents(offset, BLOCK_SIZE).into_iter().flatten();
        extents.any(|extent| {
            self.state.lock().unsynced_pages.contains(&extent.first_page.file_offset())
        })
    }

    fn write_page(&self, address: PageAddress, page: &[u8]) -> Result<()> {
        self.file.yield_if_due();
        let (checksum, offset) = (crc32fast::hash(page).to_le_bytes(), address.file_offset());
        let is_rewrite = !self.state.lock().unsynced_pages.insert(offset);
        if is_rewrite && *self.load_checksum(&mut self.state.lock(), address)? == checksum {
            let mut previous = [0; BLOCK_SIZE];
            self.file.read(offset, &mut previous)?;
            if previous == page {
                return Ok(());
            }
        }
        self.file.write(offset, page)?;
        let mut state = self.state.lock();
        state.recent_pages[0].insert(offset);
        state.add_regions_through(address.region);
        *self.load_checksum(&mut state, address)? = checksum;
        state.dirty_regions.insert(address.region);
        let file_length = &mut state.superblock.file_length;
        file_length.set(file_length.get().max(offset + PAGE_BYTES));
        Ok(())
    }

    /// Pages and their checksums become durable before the superblock that refers to them.
    pub(super) fn sync(&self) -> Result<()> {
        let mut state = self.state.lock();
        let State {
            superblock, stored_superblock, checksums, dirty_regions, unsynced_pages, ..
        } = &mut *state;
        unsynced_pages.clear();
        let dirty_checksums: Vec<_> = std::mem::take(dirty_regions)
            .iter()
            .filter_map(|region| checksums.get_mut(region).map(DoubleWriteBlock::prepare_write))
            .collect();
        stored_superblock.body[..size_of::<Superblock>()].copy_from_slice(superblock.as_bytes());
        let superblock = stored_superblock.prepare_write();
        drop(state);
        if !dirty_checksums.is_empty() {
            DoubleWriteBlock::write_all(&self.file, &dirty_checksums)?;
        }
        DoubleWriteBlock::write_all(&self.file, &[superblock])
    }

    /// Records that every write so far is durable.
    pub(super) fn mark_durable(&self) {
        let state = &mut *self.state.lock();
        state.durable_redb_header = state.superblock.redb_header;
    }

    /// Records that a new commit is durable, with all that the previous one left in memory.
    pub(super) fn rotate_recent_pages(&self) {
        let [current, previous] = &mut self.state.lock().recent_pages;
        *previous = std::mem::take(current);
    }

    /// Opens the file again in its last durable state, recording reads and buffering all writes.
    /// Returns `None` if an unsynced commit has already changed the superblock on disk.
    pub(super) fn open_durable_state(&self) -> Result<Option<Self>> {
        let mut pages = Self::open(self.file.reopen())?;
        let state = pages.state.get_mut();
        state.read_blocks = vec![false; (state.superblock.file_length.get() / PAGE_BYTES) as usize];
        let is_durable = state.superblock.redb_header == self.state.lock().durable_redb_header;
        Ok(is_durable.then_some(pages))
    }

    /// Punches a hole in each page that `scanned` has not read, unless it is in `recent_pages`.
    pub(super) fn punch_pages_unread_by(&self, scanned: &Self) -> Result<()> {
        let mut is_used = std::mem::take(&mut scanned.state.lock().read_blocks);
        for offset in self.state.lock().recent_pages.iter().flatten() {
            if let Some(is_used) = is_used.get_mut((offset / PAGE_BYTES) as usize) {
                *is_used = true;
            }
        }
        let region_count = is_used.chunks(2 + PAGES_PER_REGION as usize).len() as u64;
        for region in 0..region_count {
            let mut offset = PageAddress { region, index: 0 }.file_offset();
            let pages = is_used.get((offset / PAGE_BYTES) as usize..).unwrap_or_default();
            for extent in pages[..pages.len().min(PAGES_PER_REGION as usize)].chunk_by(bool::eq) {
                let end = offset + extent.len() as u64 * PAGE_BYTES;
                if !extent[0] {
                    self.file.punch_hole(offset..end)?;
                }
                offset = end;
            }
        }
        Ok(())
    }

    fn load_checksum<'a>(
        &self,
        state: &'a mut State,
        PageAddress { region, index }: PageAddress,
    ) -> Result<&'a mut [u8; 4]> {
        let checksums = match state.checksums.entry(region) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                entry.insert(DoubleWriteBlock::read(&self.file, region_offset(region))?)
            }
        };
        Ok(&mut checksums.body.as_chunks_mut().0[index])
    }

    /// Maps `length` bytes at redb's `offset` to the file, with one extent for each region.
    fn split_into_extents(
        &self,
        offset: u64,
        length: usize,
    ) -> Result<impl Iterator<Item = PageExtent> + use<>> {
        if offset < PAGE_BYTES
            || !offset.is_multiple_of(PAGE_BYTES)
            || !length.is_multiple_of(BLOCK_SIZE)
        {
            let problem = format!(
                "redb accessed {length} bytes at offset {offset}, expected whole {PAGE_BYTES}-byte \
                 pages after the first"
            );
            return Err(Error::corrupt(&self.file.path, 0, problem));
        }
        let mut start = 0;
        Ok(std::iter::from_fn(move || {
            let page = (offset + start as u64) / PAGE_BYTES - 1;
            let (region, index) = (page / PAGES_PER_REGION, (page % PAGES_PER_REGION) as usize);
            let buffer_range =
                start..length.min(start + (PAGES_PER_REGION as usize - index) * BLOCK_SIZE);
            start = buffer_range.end;
            let first_page = PageAddress { region, index };
            (!buffer_range.is_empty()).then_some(PageExtent { first_page, buffer_range })
        }))
    }
}

impl State {
    fn add_regions_through(&mut self, last_region: u64) {
        for region in self.superblock.region_count.get()..=last_region {
            self.checksums.insert(region, DoubleWriteBlock::zeroed(region_offset(region)));
            self.dirty_regions.insert(region);
            self.superblock.region_count = (region + 1).into();
        }
    }
}

fn to_byte_range(offset: u64, length: usize) -> Range<usize> {
    offset as usize..(offset as usize).saturating_add(length)
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;
    use crate::journal::FORMAT_VERSION;
    use crate::store::golden_tests::IDENTITY;
    use crate::testing::SimDisk;

    #[test]
    fn a_page_is_rewritten_only_after_a_change_or_a_sync() {
        let (disk, path) = (SimDisk::new(0), Path::new("index"));
        disk.write(path, []);
        let file = disk.open_file(path);
        let pages = Pages::create(WriteBackFile::new(file, path), IDENTITY, FORMAT_VERSION);
        let is_written = |byte| {
            let operations_before = disk.operations();
            pages.write(PAGE_BYTES, &[byte; BLOCK_SIZE]).unwrap();
            // Not a sync by redb: this is what happens when a batch reaches its maximum size.
            pages.file.sync().and_then(|()| pages.file.flush()).unwrap();
            disk.operations() > operations_before + 1
        };
        assert_eq!([1, 1, 2, 1].map(is_written), [true, false, true, true]);
        pages.sync().unwrap();
        assert!(is_written(1));
    }
}
