//! The bytes of a replica's objects, and of a directory's marker. Integers are little-endian.
//!
//! ```text
//! | "ONCEWREP" | format 4 | store id 8 | CRC 4 | fields | body |
//! ```
//!
//! The CRC-32 covers the object's key, the store id, the fields and the body, so an object that is
//! moved to another key is corrupt.

use bytes::Bytes;
use zerocopy::little_endian::{I64, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::Error;

const MAGIC: [u8; 8] = *b"ONCEWREP";
/// The format of the store that the snapshots and the commits belong to.
const FORMAT_VERSION: u32 = 2;

/// The fixed-size start of one kind of object.
pub(crate) trait Fields: FromBytes + IntoBytes + Immutable {}

impl<T: FromBytes + IntoBytes + Immutable> Fields for T {}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Header {
    magic: [u8; 8],
    format: U32,
    store_id: U64,
    crc: U32,
}

/// The record of an epoch: the time of one primary. It is created once, and never deleted.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct EpochRecord {
    /// Random, so that a claimant recognizes its own record.
    pub(crate) claim_id: U64,
    /// The epoch's log starts after this commit.
    pub(crate) base_commit: U64,
    /// The last commit in the claimant's directory. The epoch shares the previous one's history up to
    /// here, and its log starts with those after `base_commit`.
    pub(crate) inherited_commit: U64,
    pub(crate) lease_micros: U64,
    pub(crate) started_at_micros: I64,
    /// 1 if the epoch starts from a snapshot of its own, and inherits nothing.
    pub(crate) is_root: u8,
}

/// The start of a log object. Its body is the data of a batch.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct LogFields {
    pub(crate) commit_count: U32,
    pub(crate) floor_micros: I64,
    /// 1 for the object that ends an epoch. It has no commit, and is never deleted.
    pub(crate) is_seal: u8,
}

impl LogFields {
    pub(crate) const SEAL: Self =
        Self { commit_count: U32::ZERO, floor_micros: I64::ZERO, is_seal: 1 };
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct SnapshotManifest {
    pub(crate) size_bytes: U64,
}

/// A verified object.
pub(crate) struct Decoded<F> {
    pub(crate) store_id: u64,
    pub(crate) fields: F,
    pub(crate) body: Bytes,
}

fn compute_crc(key: &str, store_id: U64, contents: [&[u8]; 2]) -> U32 {
    let mut hasher = crc32fast::Hasher::new();
    for bytes in [key.as_bytes(), store_id.as_bytes()].into_iter().chain(contents) {
        hasher.update(bytes);
    }
    hasher.finalize().into()
}

/// Returns the bytes that precede `body`.
pub(crate) fn encode_prefix(key: &str, store_id: u64, fields: &impl Fields, body: &[u8]) -> Bytes {
    let (store_id, fields) = (store_id.into(), fields.as_bytes());
    let crc = compute_crc(key, store_id, [fields, body]);
    let header = Header { magic: MAGIC, format: FORMAT_VERSION.into(), store_id, crc };
    [header.as_bytes(), fields].concat().into()
}

pub(crate) fn decode_object<F: Fields>(key: &str, bytes: &Bytes) -> Result<Decoded<F>, Error> {
    let corrupt = |problem| Error::CorruptObject { key: key.to_owned(), problem };
    let truncated = || corrupt(format!("it is truncated to {} bytes", bytes.len()));
    if bytes.iter().zip(MAGIC).any(|(&found, expected)| found != expected) {
        return Err(Error::ForeignObject(key.to_owned()));
    }
    let (header, contents) = Header::read_from_prefix(bytes).map_err(|_| truncated())?;
    if header.format > FORMAT_VERSION {
        return Err(Error::NewerFormat { key: key.to_owned(), version: header.format.get() });
    }
    let (fields, body) = F::read_from_prefix(contents).map_err(|_| truncated())?;
    let (crc, expected) = (compute_crc(key, header.store_id, [contents, &[]]), header.crc);
    if crc != expected {
        let size = bytes.len();
        return Err(corrupt(format!(
            "its {size} bytes have checksum {crc:08x}, expected {expected:08x}"
        )));
    }
    Ok(Decoded { store_id: header.store_id.get(), fields, body: bytes.slice_ref(body) })
}
