//! Replaying the journal, and distinguishing a torn tail from corruption.
//!
//! A group is written only after all earlier groups are synced, so a valid header *confirms* that
//! all earlier sequence numbers were synced. Replay examines each block from the recovery point on,
//! and tracks the sequence number that it expects next:
//!
//! | The block begins with                        | Conclusion and action                      |
//! |----------------------------------------------|--------------------------------------------|
//! | no valid header for this store and position  | unused, stale or corrupt: skip the block   |
//! | a header past the expected sequence number   | a confirmed commit is missing: fail        |
//! | a group that extends into the last segment   | the newest segment is missing: fail        |
//! | a header whose records are all applied       | a copy or an empty group: skip the group   |
//! | a header, and a body that fails its checksum | torn, unless a later header confirms it    |
//! | an intact group                              | apply its new records                      |
//!
//! Nothing confirms the last group, and after a process kill or a failed sync it may exist only in
//! the page cache. So before anything depends on it, it is written again at the end of the journal,
//! never in place.

use super::group::{Group, Header};
use super::reader::Reader;
use super::segment::Segment;
use super::{Identity, Journal, RecoveryPoint, SegmentManager, SeqNo};
use crate::env::{Access, BLOCK_SIZE, Directory};
use crate::error::Result;

/// The result of replay. No file has been modified yet.
pub(crate) struct Replay {
    identity: Identity,
    segments: Vec<Segment>,
    /// The file names of the segments before the recovery point.
    obsolete_names: Vec<String>,
    /// The last applied sequence number, and the position at which writing resumes.
    end: RecoveryPoint,
    /// The last intact group, unless a later header confirms it.
    unconfirmed_group: Option<Group>,
    /// Whether the journal ends in a torn group, which later writes could complete by chance.
    has_torn_tail: bool,
}

/// Calls `apply` with each record after `start`, in order. `apply` returns `false` if the record is
/// malformed.
///
/// Even if replay fails, the records passed to `apply` are consecutive, genuine commits.
pub(crate) fn replay(
    directory: &Directory,
    identity: Identity,
    start: RecoveryPoint,
    mut apply: impl FnMut(SeqNo, &[u8]) -> bool,
) -> Result<Replay> {
    let reader = Reader::open(directory, identity.id, start.position)?;
    let (mut end, mut unconfirmed, mut has_torn_tail) = (start, None, false);
    let mut position = start.position;
    while let Some(block) = reader.read(position, BLOCK_SIZE as u64) {
        let Some(header) = Header::parse(&block, identity.salt, position) else {
            position += BLOCK_SIZE as u64;
            continue;
        };
        let (first_seqno, expected_seqno) = (header.first_seqno(), end.seqno.next());
        if first_seqno > expected_seqno {
            let problem = format!(
                "{expected_seqno} was synced but is corrupt or missing: the next valid group \
                 starts with {first_seqno}"
            );
            return Err(reader.corruption_error(end.position, problem));
        }
        let group_end = position + header.disk_bytes();
        let bytes =
            reader.read(position, header.disk_bytes()).ok_or_else(|| reader.truncation_error())?;
        match header.decode_records(&bytes) {
            Some(records) => {
                for (seqno, record) in (first_seqno.0..).map(SeqNo).zip(&records) {
                    if seqno > end.seqno {
                        if !apply(seqno, record) {
                            let length = record.len();
                            let problem =
                                format!("the {length}-byte record of {seqno} is malformed");
                            return Err(reader.corruption_error(position, problem));
                        }
                        end.seqno = seqno;
                    }
                }
                if header.next_seqno() > expected_seqno {
                    unconfirmed = Some((position, header));
                }
                (end.position, has_torn_tail) = (group_end, false);
            }
            None => (end.position, has_torn_tail) = (position, true),
        }
        unconfirmed.take_if(|(_, earlier)| first_seqno >= earlier.next_seqno());
        if group_end > reader.write_limit() {
            return Err(reader.truncation_error());
        }
        position = if has_torn_tail { position + BLOCK_SIZE as u64 } else { group_end };
    }
    reader.check_segments()?;
    let unconfirmed_group =
        unconfirmed.map(|(position, header)| reader.copy_group(position, header)).transpose()?;
    let (segments, obsolete_names) = reader.into_segments();
    Ok(Replay { identity, segments, obsolete_names, end, unconfirmed_group, has_torn_tail })
}

impl Replay {
    /// Returns a journal that ends where replay did. No file changes, and nothing may be appended.
    pub(crate) fn into_read_only(self, manager: SegmentManager) -> Result<Journal> {
        manager.open_existing(self.segments, Access::Read)?;
        Ok(Journal::new(manager, self.identity.salt, self.end, 0))
    }

    /// Makes all replayed commits durable, and opens the journal for writing after them.
    ///
    /// If the disk is too full for a segment, `with_more_space` must free space and run its argument.
    pub(crate) fn resume(
        self,
        manager: SegmentManager,
        max_unsynced_bytes: u64,
        with_more_space: impl Fn(&dyn Fn() -> Result<()>) -> Result<()>,
    ) -> Result<Journal> {
        manager.open_existing(self.segments, Access::WriteBlocks)?;
        for name in self.obsolete_names {
            manager.recycle(name);
        }
        let mut end = self.end;
        // An empty group overwrites a torn header. It also confirms the copy of the unconfirmed
        // group, so that the next recovery does not copy that again.
        let empty_group = (self.has_torn_tail || self.unconfirmed_group.is_some())
            .then(|| Group::new(end.seqno.next(), Vec::new()));
        for group in self.unconfirmed_group.into_iter().chain(empty_group) {
            let blocks = group.seal(self.identity.salt, end.position);
            let extend = || manager.extend_to(end.position + blocks.len() as u64);
            match extend() {
                Err(error) if error.is_disk_full() => with_more_space(&extend)?,
                result => result?,
            }
            manager.write_and_sync(end.position, &blocks)?;
            end.position += blocks.len() as u64;
        }
        Ok(Journal::new(manager, self.identity.salt, end, max_unsynced_bytes))
    }
}
