//! The index file as `docs/format.md` describes it: a redb database in checksummed pages.

use std::io;
use std::sync::Arc;

use redb::backends::InMemoryBackend;
use redb::{BackendError, Database, StorageBackend};

use crate::journal::BLOCK;

const CHECKSUM_BYTES: usize = 4;
const REGION_PAGES: usize = 1023;
/// Offsets within the file header.
const REDB_LENGTH: usize = 28;
const FILE_LENGTH: usize = 36;
const REGION_COUNT: usize = 44;
pub const REDB_HEADER: usize = 52;
const REDB_HEADER_BYTES: usize = 1024;

/// Encodes both copies of a double-write block, with valid checksums.
pub fn encode_double_write_block(body: &[u8]) -> Vec<u8> {
    let mut block = body.to_vec();
    block.resize(BLOCK - CHECKSUM_BYTES, 0);
    block.extend(crc32fast::hash(&block).to_le_bytes());
    block.repeat(2)
}

/// Opens the database in the intact `file`, lets `edit` change it, and encodes it again.
pub fn edit_database(file: &[u8], edit: impl FnOnce(&Database)) -> Result<Vec<u8>, redb::Error> {
    let (mut header, regions) = (file[..BLOCK].to_vec(), &file[2 * BLOCK..]);
    let memory = Arc::new(InMemoryBackend::new());
    let length = header[REDB_LENGTH..].first_chunk().expect("a complete header");
    memory.set_len(u64::from_le_bytes(*length)).map_err(io::Error::other)?;
    let mut bytes = header[REDB_HEADER..][..REDB_HEADER_BYTES].to_vec();
    bytes.resize(BLOCK, 0);
    for region in regions.chunks((2 + REGION_PAGES) * BLOCK) {
        bytes.extend_from_slice(&region[2 * BLOCK..]);
    }
    bytes.truncate(u64::from_le_bytes(*length) as usize);
    memory.write(0, &bytes).map_err(io::Error::other)?;

    let database = Database::builder().create_with_backend(SharedMemory(memory.clone()))?;
    edit(&database);
    drop(database);

    bytes.resize(memory.len().map_err(io::Error::other)? as usize, 0);
    memory.read(0, &mut bytes).map_err(io::Error::other)?;
    let regions = bytes[BLOCK..].chunks(REGION_PAGES * BLOCK);
    let mut body = Vec::new();
    for pages in regions.clone() {
        let checksums = pages.chunks(BLOCK).flat_map(|page| crc32fast::hash(page).to_le_bytes());
        body.extend(encode_double_write_block(&Vec::from_iter(checksums)));
        body.extend_from_slice(pages);
    }
    let file_length = 2 * BLOCK + body.len();
    for (offset, value) in
        [(REDB_LENGTH, bytes.len()), (FILE_LENGTH, file_length), (REGION_COUNT, regions.len())]
    {
        header[offset..][..8].copy_from_slice(&(value as u64).to_le_bytes());
    }
    header[REDB_HEADER..][..REDB_HEADER_BYTES].copy_from_slice(&bytes[..REDB_HEADER_BYTES]);
    Ok([encode_double_write_block(&header), body].concat())
}

/// An in-memory backend that outlives the database that writes to it.
#[derive(Debug)]
struct SharedMemory(Arc<InMemoryBackend>);

impl StorageBackend for SharedMemory {
    fn len(&self) -> Result<u64, BackendError> {
        self.0.len()
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        self.0.read(offset, out)
    }

    fn set_len(&self, length: u64) -> Result<(), BackendError> {
        self.0.set_len(length)
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        Ok(())
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> Result<(), BackendError> {
        self.0.write(offset, bytes)
    }
}
