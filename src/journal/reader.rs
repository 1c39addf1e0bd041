//! Reading the journal's bytes by position, through memory-mapped segments.

use std::borrow::Cow;
use std::mem;
use std::path::{Path, PathBuf};

use super::group::{Group, Header};
use super::segment::{self, Segment};
use super::{Identity, Position, RecoveryPoint, SeqNo};
use crate::env::{BLOCK_SIZE, Directory};
use crate::error::{Error, Result};

struct MappedSegment {
    segment: Segment,
    map: Box<dyn AsRef<[u8]>>,
}

impl MappedSegment {
    /// Maps the segment that starts at `start`. The outer error is an I/O error, and the inner one
    /// means that the file is not a valid segment of this store.
    fn open(directory: &Directory, store_id: u64, start: Position) -> Result<Result<Self>> {
        let name = segment::format_file_name(start);
        let map = directory.map_file(&name)?;
        let segment = Segment::parse(&directory.path_of(&name), (*map).as_ref(), store_id, start);
        Ok(segment.map(|segment| Self { segment, map }))
    }

    /// Returns the journal's bytes in `start..end`, clamped to this segment.
    fn slice(&self, start: Position, end: Position) -> &[u8] {
        let start_offset = self.segment.file_offset(start.max(self.segment.start)) as usize;
        let end_offset = self.segment.file_offset(end.min(self.segment.end())) as usize;
        &(*self.map).as_ref()[start_offset..end_offset]
    }

    /// Returns the recovery point just before the first group that starts in this segment. A
    /// segment may begin with the end of a group, or hold only the middle of one.
    fn find_first_group(&self, salt: u64) -> Option<RecoveryPoint> {
        let (start, end) = (self.segment.start, self.segment.end());
        (start..end).step_by(BLOCK_SIZE).find_map(|position| {
            let header = Header::parse(self.slice(position, end), salt, position)?;
            Some(RecoveryPoint { seqno: SeqNo(header.first_seqno().0 - 1), position })
        })
    }
}

/// The segments from a given position on, as far as they are valid and contiguous.
pub(super) struct Reader {
    directory_path: PathBuf,
    segments: Vec<MappedSegment>,
    /// The file names of the segments before that position.
    obsolete_names: Vec<String>,
    /// Why `segments` stops before the last segment file in the directory.
    segment_error: Option<Error>,
}

impl Reader {
    /// Maps the segment that holds `position`, and its successors.
    pub(super) fn open(directory: &Directory, store_id: u64, position: Position) -> Result<Self> {
        let starts = list_segment_starts(directory)?;
        let first_index = starts.partition_point(|&start| start <= position).saturating_sub(1);
        let (obsolete_starts, live_starts) = starts.split_at(first_index);
        let mut reader = Self {
            directory_path: directory.path().to_owned(),
            segments: Vec::new(),
            obsolete_names: obsolete_starts
                .iter()
                .copied()
                .map(segment::format_file_name)
                .collect(),
            segment_error: None,
        };

        let mut expected_start = live_starts.first().map_or(position, |&start| start.min(position));
        for &start in live_starts {
            if start != expected_start {
                reader.segment_error =
                    Some(missing_segment_error(directory.path(), expected_start));
                break;
            }
            match MappedSegment::open(directory, store_id, start)? {
                Ok(mapped) => {
                    expected_start = mapped.segment.end();
                    reader.segments.push(mapped);
                }
                Err(error) => {
                    reader.segment_error = Some(error);
                    break;
                }
            }
        }
        if reader.segments.first().is_none_or(|first| first.segment.end() <= position) {
            let missing = || missing_segment_error(directory.path(), position);
            return Err(reader.segment_error.unwrap_or_else(missing));
        }
        if position > reader.write_limit() {
            reader.segment_error = Some(reader.truncation_error());
        }
        Ok(reader)
    }

    /// The position after which no group may end.
    pub(super) fn write_limit(&self) -> Position {
        match (self.segments.last(), &self.segment_error) {
            (Some(last), None) => last.segment.start,
            (Some(last), Some(_)) => last.segment.end(),
            (None, _) => 0,
        }
    }

    /// Returns `length` bytes at `position`, or `None` if they extend past the last segment.
    pub(super) fn read(&self, position: Position, length: u64) -> Option<Cow<'_, [u8]>> {
        let end = position + length;
        if end > self.end() {
            return None;
        }
        let mut chunks = (self.segments_from(position).iter())
            .take_while(|mapped| mapped.segment.start < end)
            .map(|mapped| mapped.slice(position, end));
        let mut bytes = Cow::Borrowed(chunks.next()?);
        for chunk in chunks {
            bytes.to_mut().extend_from_slice(chunk);
        }
        Some(bytes)
    }

    /// Copies the group with `header` at `position`. The copy's checksum is verified again, because
    /// the page cache may since have evicted data that a failed sync left only there.
    pub(super) fn copy_group(&self, position: Position, header: Header) -> Result<Group> {
        let bytes = self.read(position, header.disk_bytes()).unwrap_or_default().into_owned();
        let first_seqno = header.first_seqno();
        let records = header.decode_records(&bytes).ok_or_else(|| {
            let problem =
                format!("the group that starts with {first_seqno} changed during recovery");
            self.corruption_error(position, problem)
        })?;
        let mut group = Group::new(first_seqno, Vec::new());
        for record in records {
            group.push(record);
        }
        Ok(group)
    }

    /// Fails if a segment after the mapped ones is missing or invalid.
    pub(super) fn check_segments(&self) -> Result<()> {
        self.segment_error.clone().map_or(Ok(()), Err)
    }

    /// Unmaps the segments, and returns them with the file names of the obsolete ones.
    pub(super) fn into_segments(self) -> (Vec<Segment>, Vec<String>) {
        (self.segments.into_iter().map(|mapped| mapped.segment).collect(), self.obsolete_names)
    }

    /// Returns the error for a journal that should continue after the last mapped segment.
    pub(super) fn truncation_error(&self) -> Error {
        let missing = || missing_segment_error(&self.directory_path, self.end());
        self.segment_error.clone().unwrap_or_else(missing)
    }

    /// Returns a `Corrupt` error with the file and the offset of `position`.
    pub(super) fn corruption_error(&self, position: Position, problem: String) -> Error {
        match self.segments_from(position).first() {
            Some(MappedSegment { segment, .. }) => {
                Error::corrupt(&segment.path, segment.file_offset(position), problem)
            }
            None => self.truncation_error(),
        }
    }

    fn end(&self) -> Position {
        self.segments.last().map_or(0, |last| last.segment.end())
    }

    /// Returns the segment that holds `position`, and its successors.
    fn segments_from(&self, position: Position) -> &[MappedSegment] {
        &self.segments[self.segments.partition_point(|mapped| mapped.segment.end() <= position)..]
    }
}

/// Returns the earliest point before `checkpoint` from which the segments are contiguous up to it.
/// Replay from there yields the checkpointed commits whose segments have not been reused yet.
///
/// The store no longer needs these segments, so an unreadable one only ends the search.
pub(crate) fn find_earliest_recovery_point(
    directory: &Directory,
    identity: Identity,
    checkpoint: RecoveryPoint,
) -> Option<RecoveryPoint> {
    let starts = list_segment_starts(directory).ok()?;
    let (mut next_start, mut earliest) = (checkpoint.position, None);
    for start in starts.into_iter().rev().filter(|&start| start < checkpoint.position) {
        let Ok(Ok(mapped)) = MappedSegment::open(directory, identity.id, start) else { break };
        if mapped.segment.end() < mem::replace(&mut next_start, start) {
            break;
        }
        earliest = mapped.find_first_group(identity.salt).or(earliest);
    }
    earliest.filter(|point| point.seqno < checkpoint.seqno)
}

/// Returns the start position of each segment file, in ascending order.
fn list_segment_starts(directory: &Directory) -> Result<Vec<Position>> {
    Ok(directory.list()?.iter().filter_map(|name| segment::parse_file_name(name)).collect())
}

fn missing_segment_error(directory_path: &Path, position: Position) -> Error {
    let problem = format!("the segment that holds journal position {position:016x} is missing");
    Error::corrupt(&directory_path.join(segment::format_file_name(position)), 0, problem)
}
