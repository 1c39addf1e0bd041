//! A group: the records that share one write and one sync.
//!
//! ```text
//! | salt 8 | position 8 | first seqno 8 | count 4 | length 4 | body CRC 4 | header CRC 4 |
//! | record length 4 | record | ... `count` times, `length` bytes in all | zeros to 4 KiB |
//! ```
//!
//! Integers are little-endian. The header's CRC-32 covers the 36 bytes before it, and the body's
//! covers the `length` bytes of records. `first seqno` is the first record's sequence number. A
//! group is written only after all earlier groups are synced, so its header confirms every earlier
//! sequence number.

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::{Position, SeqNo};
use crate::env::{BLOCK_SIZE, prefault_spare_capacity};
use crate::util::encoding::Decoder;
use crate::util::prefetch;

const HEADER_SIZE: usize = size_of::<Header>();
const LENGTH_PREFIX_SIZE: usize = size_of::<u32>();

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(super) struct Header {
    salt: U64,
    position: U64,
    first_seqno: U64,
    record_count: U32,
    length: U32,
    body_crc: U32,
    crc: U32,
}

impl Header {
    /// Returns the header at the start of `block`, if the store with `salt` wrote it at `position`.
    pub(super) fn parse(block: &[u8], salt: u64, position: Position) -> Option<Self> {
        let (header, _) = Self::read_from_prefix(block).ok()?;
        let is_expected = header.salt == salt && header.position == position;
        let is_in_range = (1..1 << 63).contains(&header.first_seqno.get());
        (is_expected && is_in_range && header.crc == header.checksum()).then_some(header)
    }

    fn checksum(&self) -> u32 {
        crc32fast::hash(&self.as_bytes()[..HEADER_SIZE - size_of::<u32>()])
    }

    pub(super) fn first_seqno(&self) -> SeqNo {
        SeqNo(self.first_seqno.get())
    }

    /// The first sequence number of the next group.
    pub(super) fn next_seqno(&self) -> SeqNo {
        SeqNo(self.first_seqno.get() + u64::from(self.record_count.get()))
    }

    /// The group's size on disk.
    pub(super) fn disk_bytes(&self) -> u64 {
        round_up_to_blocks(HEADER_SIZE + self.length.get() as usize)
    }

    /// Returns the records in `group`, the bytes that begin with this header, or `None` if the body
    /// is incomplete or invalid.
    pub(super) fn decode_records<'a>(&self, group: &'a [u8]) -> Option<Vec<&'a [u8]>> {
        let body = group.get(HEADER_SIZE..HEADER_SIZE + self.length.get() as usize)?;
        if self.body_crc != crc32fast::hash(body) {
            return None;
        }
        let mut body = Decoder(body);
        let records = (0..self.record_count.get()).map(|_| {
            let length = u32::from_le_bytes(body.array()?);
            body.bytes(length as usize)
        });
        records.collect::<Option<_>>().filter(|_| body.is_empty())
    }
}

fn round_up_to_blocks(length: usize) -> u64 {
    length.next_multiple_of(BLOCK_SIZE) as u64
}

/// Memory for a group, which was allocated and faulted in without holding a lock.
#[derive(Default)]
pub(crate) struct GroupBuffer(Vec<u8>);

impl GroupBuffer {
    pub(super) fn allocate(capacity: usize) -> Self {
        let mut bytes = Vec::new();
        prefault_spare_capacity(&mut bytes, capacity);
        Self(bytes)
    }
}

/// A group that is being filled.
pub(super) struct Group {
    bytes: Vec<u8>,
    first_seqno: SeqNo,
    record_count: u32,
}

impl Group {
    /// Creates an empty group that reuses the memory of `buffer`.
    pub(super) fn new(first_seqno: SeqNo, mut buffer: Vec<u8>) -> Self {
        buffer.clear();
        buffer.resize(HEADER_SIZE, 0);
        Self { bytes: buffer, first_seqno, record_count: 0 }
    }

    /// Exchanges memory with `buffer`, if that has more capacity.
    pub(super) fn grow_into(&mut self, GroupBuffer(buffer): &mut GroupBuffer) {
        if buffer.capacity() > self.bytes.capacity() {
            buffer.clone_from(&self.bytes);
            std::mem::swap(&mut self.bytes, buffer);
        }
    }

    pub(super) fn push(&mut self, record: &[u8]) -> SeqNo {
        self.bytes.extend_from_slice(&(record.len() as u32).to_le_bytes());
        self.bytes.extend_from_slice(record);
        prefetch::prefetch_after(&self.bytes, LENGTH_PREFIX_SIZE + record.len());
        self.record_count += 1;
        self.last_seqno()
    }

    pub(super) fn first_seqno(&self) -> SeqNo {
        self.first_seqno
    }

    /// The last record's sequence number. For an empty group, that record is in the previous group.
    pub(super) fn last_seqno(&self) -> SeqNo {
        SeqNo(self.first_seqno.0 + u64::from(self.record_count) - 1)
    }

    pub(super) fn record_count(&self) -> u32 {
        self.record_count
    }

    /// Where the length-prefixed records will be in the result of [`seal`](Self::seal).
    pub(super) fn get_record_range(&self) -> std::ops::Range<usize> {
        HEADER_SIZE..self.bytes.len()
    }

    /// The group's size on disk.
    pub(super) fn disk_bytes(&self) -> u64 {
        round_up_to_blocks(self.bytes.len())
    }

    /// The group's size on disk if `record` is added.
    pub(super) fn disk_bytes_with(&self, record: &[u8]) -> u64 {
        round_up_to_blocks(self.bytes.len() + LENGTH_PREFIX_SIZE + record.len())
    }

    /// Fills in the header, and returns the zero-padded blocks to write at `position`.
    pub(super) fn seal(mut self, salt: u64, position: Position) -> Vec<u8> {
        let (header_bytes, body) = self.bytes.split_at_mut(HEADER_SIZE);
        let mut header = Header {
            salt: salt.into(),
            position: position.into(),
            first_seqno: self.first_seqno.0.into(),
            record_count: self.record_count.into(),
            length: (body.len() as u32).into(),
            body_crc: crc32fast::hash(body).into(),
            crc: U32::ZERO,
        };
        header.crc = header.checksum().into();
        header_bytes.copy_from_slice(header.as_bytes());
        self.bytes.resize(self.disk_bytes() as usize, 0);
        self.bytes
    }
}
