//! A segment: one file of the journal, named after the position of its first block.
//!
//! ```text
//! | "ONCEWJNL" | format 4 | store id 8 | start 8 | length 8 | CRC 4 | zeros to 4 KiB |
//! | `length` bytes of the journal, from position `start` |
//! ```
//!
//! Integers are little-endian. The CRC-32 covers the 36 bytes before it.

use std::path::{Path, PathBuf};

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::Position;
use crate::env::BLOCK_SIZE;
use crate::error::{Error, Result};

/// The format version of everything on disk: the journal, the data file and the records in both.
/// Format 2 only adds to format 1, whose files are read unchanged.
pub(crate) const FORMAT_VERSION: u32 = 2;

const MAGIC: [u8; 8] = *b"ONCEWJNL";
const NAME_PREFIX: &str = "journal-";
/// The name of a new segment's file until it is complete.
pub(super) const TEMP_FILE_NAME: &str = "journal-new";

pub(crate) fn check_format(path: &Path, version: u32) -> Result<()> {
    match version {
        1..=FORMAT_VERSION => Ok(()),
        0 => {
            let problem = format!("format version is 0, expected 1 to {FORMAT_VERSION}");
            Err(Error::corrupt(path, 0, problem))
        }
        _ => Err(Error::NewerFormat { path: path.to_owned(), version }),
    }
}

pub(crate) fn is_segment_file(name: &str) -> bool {
    name == TEMP_FILE_NAME || parse_file_name(name).is_some()
}

pub(super) fn format_file_name(start: Position) -> String {
    format!("{NAME_PREFIX}{start:016x}")
}

/// Returns the start position in `name`, or `None` if that is not a segment's file name.
pub(super) fn parse_file_name(name: &str) -> Option<Position> {
    let start = Position::from_str_radix(name.strip_prefix(NAME_PREFIX)?, 16).ok()?;
    (format_file_name(start) == name && start < 1 << 63).then_some(start)
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Header {
    magic: [u8; 8],
    format: U32,
    store_id: U64,
    start: U64,
    length: U64,
    crc: U32,
}

impl Header {
    fn checksum(&self) -> u32 {
        crc32fast::hash(&self.as_bytes()[..size_of::<Self>() - size_of::<u32>()])
    }
}

/// The range of the journal that one file holds.
#[derive(Clone, Debug)]
pub(super) struct Segment {
    pub(super) path: PathBuf,
    pub(super) start: Position,
    pub(super) length: u64,
}

impl Segment {
    /// Checks that `contents` is a complete segment of store `store_id` that begins at `start`.
    pub(super) fn parse(
        path: &Path,
        contents: &[u8],
        store_id: u64,
        start: Position,
    ) -> Result<Self> {
        let corrupt = |offset, problem: String| Err(Error::corrupt(path, offset, problem));
        let file_size = contents.len() as u64;
        let truncated = |min_size: u64| {
            let sizes = format!("file size is {file_size} bytes, expected at least {min_size}");
            corrupt(file_size, format!("segment is truncated: {sizes}"))
        };
        let Ok((header, _)) = Header::read_from_prefix(contents) else {
            return truncated(size_of::<Header>() as u64);
        };
        if header.magic != MAGIC {
            let (found, expected) = (header.magic.escape_ascii(), MAGIC.escape_ascii());
            return corrupt(0, format!("segment magic is '{found}', expected '{expected}'"));
        }
        if header.crc != header.checksum() {
            let (found, expected) = (header.crc.get(), header.checksum());
            let problem = format!("segment header CRC is {found:08x}, expected {expected:08x}");
            return corrupt(0, problem);
        }
        check_format(path, header.format.get())?;
        let length = header.length.get();
        let min_size = length.saturating_add(BLOCK_SIZE as u64);
        if header.store_id != store_id {
            let ids =
                format!("store id is {:016x}, expected {store_id:016x}", header.store_id.get());
            corrupt(0, format!("segment belongs to another store: {ids}"))
        } else if header.start != start {
            let found = header.start.get();
            corrupt(0, format!("segment start position is {found:016x}, expected {start:016x}"))
        } else if length == 0 || length % BLOCK_SIZE as u64 != 0 {
            let expected = format!("a positive multiple of {BLOCK_SIZE}");
            corrupt(0, format!("segment length is {length}, expected {expected}"))
        } else if file_size < min_size {
            truncated(min_size)
        } else {
            Ok(Self { path: path.to_owned(), start, length })
        }
    }

    /// Returns the file's first block.
    pub(super) fn encode_header(&self, store_id: u64, format: u32) -> Vec<u8> {
        let mut header = Header {
            magic: MAGIC,
            format: format.into(),
            store_id: store_id.into(),
            start: self.start.into(),
            length: self.length.into(),
            crc: U32::ZERO,
        };
        header.crc = header.checksum().into();
        let mut block = header.as_bytes().to_vec();
        block.resize(BLOCK_SIZE, 0);
        block
    }

    pub(super) fn file_name(&self) -> String {
        format_file_name(self.start)
    }

    pub(super) fn end(&self) -> Position {
        self.start + self.length
    }

    /// Converts a journal `position` in this segment to an offset in its file.
    pub(super) fn file_offset(&self, position: Position) -> u64 {
        BLOCK_SIZE as u64 + (position - self.start)
    }
}
