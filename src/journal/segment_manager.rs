//! Segment files: preallocated ahead of the writer, and recycled behind the checkpoint.
//!
//! The last segment is never written. Every segment that holds data therefore has a successor on
//! disk, so recovery cannot mistake the loss of the newest data for the end of the journal.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use parking_lot::Mutex;

use super::Position;
use super::segment::{self, Segment, TEMP_FILE_NAME};
use crate::env::{Access, BLOCK_SIZE, Directory, File};
use crate::error::{Error, Result};

/// The size of each zero-fill write. Small, so that a commit's write never queues long behind one.
const ZERO_FILL_CHUNK_BYTES: usize = 256 << 10;
/// A new segment takes at most the volume's free space divided by this.
const FREE_SPACE_DIVISOR: u64 = 16;

/// Segments start at `min_bytes`, so that a new store opens quickly, and double up to `max_bytes`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SegmentSizes {
    pub(crate) min_bytes: u64,
    pub(crate) max_bytes: u64,
    /// The maximum number of obsolete segments that are kept for reuse.
    pub(crate) max_recyclable: usize,
}

impl SegmentSizes {
    /// Returns the valid length of a segment that is nearest to `bytes`.
    fn clamp(&self, bytes: u64) -> u64 {
        bytes.next_multiple_of(BLOCK_SIZE as u64).clamp(self.min_bytes, self.max_bytes)
    }
}

/// The length of the segments that follow [`SegmentManager::stop_recycling`].
#[derive(Clone, Copy)]
pub(crate) enum SegmentGrowth {
    /// From `min_bytes` again.
    Restart,
    /// From the length of the first open segment.
    Continue,
}

pub(crate) struct SegmentManager {
    directory: Arc<Directory>,
    store_id: u64,
    /// The format version of new segments.
    format: AtomicU32,
    sizes: SegmentSizes,
    /// A segment is as long as the journal from this position to its start, within `sizes`.
    growth_origin: AtomicU64,
    /// A segment that starts before this position is deleted instead of recycled.
    min_recyclable_start: AtomicU64,
    /// Contiguous, in order of position.
    open_segments: Mutex<VecDeque<Arc<OpenSegment>>>,
    /// The start of the last segment.
    write_limit: AtomicU64,
    /// The file names of the obsolete segments that are kept for reuse.
    recyclable: Mutex<Vec<String>>,
    /// Held while a segment is added.
    extend_lock: Mutex<()>,
}

struct OpenSegment {
    segment: Segment,
    file: Box<dyn File>,
}

/// A file with all its blocks allocated, which does not have its segment's header and name yet.
struct AllocatedFile {
    name: String,
    file: Box<dyn File>,
    /// Excludes the header block.
    length: u64,
}

impl SegmentManager {
    pub(crate) fn new(
        directory: Arc<Directory>,
        store_id: u64,
        format: u32,
        sizes: SegmentSizes,
    ) -> Self {
        Self {
            directory,
            store_id,
            format: AtomicU32::new(format),
            sizes,
            growth_origin: AtomicU64::new(0),
            min_recyclable_start: AtomicU64::new(0),
            open_segments: Mutex::default(),
            write_limit: AtomicU64::new(0),
            recyclable: Mutex::default(),
            extend_lock: Mutex::default(),
        }
    }

    /// Writes the first segments of a new store, replacing any that an interrupted creation left.
    pub(crate) fn create_first_segments(self) -> Result<()> {
        for name in self.directory.list()? {
            if segment::parse_file_name(&name).is_some() {
                self.directory.remove_file(&name)?;
            }
        }
        self.extend_to(1)
    }

    /// Opens the segments that recovery found.
    pub(super) fn open_existing(&self, segments: Vec<Segment>, access: Access) -> Result<()> {
        if let Some(last) = segments.last() {
            self.growth_origin.store(last.start.saturating_sub(last.length), Ordering::Relaxed);
        }
        for segment in segments {
            let file = self.directory.open_file(&segment.file_name(), access)?;
            self.push(OpenSegment { segment, file });
        }
        Ok(())
    }

    /// The store's format version, which is durable in the data file before it is set here.
    pub(crate) fn format(&self) -> u32 {
        self.format.load(Ordering::Acquire)
    }

    pub(crate) fn set_format(&self, format: u32) {
        self.format.store(format, Ordering::Release);
    }

    /// The position up to which the journal may be written.
    pub(super) fn write_limit(&self) -> Position {
        self.write_limit.load(Ordering::Acquire)
    }

    /// Returns the length of a segment that starts at `position`.
    #[inline]
    pub(super) fn size_at(&self, position: Position) -> u64 {
        self.sizes.clamp(position.saturating_sub(self.growth_origin.load(Ordering::Relaxed)))
    }

    fn get_end(&self) -> Position {
        self.open_segments.lock().back().map_or(0, |last| last.segment.end())
    }

    /// Adds segments until the journal may be written up to `end`.
    pub(super) fn extend_to(&self, end: Position) -> Result<()> {
        while self.write_limit() < end {
            let _guard = self.extend_lock.lock();
            if self.write_limit() < end {
                self.push(self.create_segment(self.get_end())?);
            }
        }
        Ok(())
    }

    fn push(&self, open_segment: OpenSegment) {
        let start = open_segment.segment.start;
        self.open_segments.lock().push_back(Arc::new(open_segment));
        self.write_limit.store(start, Ordering::Release);
    }

    /// The file is renamed last, so a file that has a segment's name is complete.
    fn create_segment(&self, start: Position) -> Result<OpenSegment> {
        self.directory.check_files()?;
        let recyclable_name = self.recyclable.lock().pop();
        let AllocatedFile { name: old_name, file, length } =
            match recyclable_name.and_then(|name| self.open_recyclable(name)) {
                Some(recycled) => recycled,
                None => self.create_zero_filled(self.choose_length(start)?)?,
            };
        let (name, old_path) =
            (segment::format_file_name(start), self.directory.path_of(&old_name));
        let segment = Segment { path: self.directory.path_of(&name), start, length };
        let header = segment.encode_header(self.store_id, self.format());
        file.write_at(0, &header).map_err(Error::io("write", &old_path))?;
        file.sync().map_err(Error::io("sync", &old_path))?;
        self.directory.rename_file(&old_name, &name)?;
        self.directory.sync()?;
        Ok(OpenSegment { segment, file })
    }

    /// On a volume that is nearly full, segments are small, so that the journal pins little space.
    fn choose_length(&self, start: Position) -> Result<u64> {
        let max_length = self.directory.available_bytes()? / FREE_SPACE_DIVISOR;
        Ok(self.sizes.clamp(self.size_at(start).min(max_length)))
    }

    /// Opens an obsolete segment for reuse, or deletes it if it is unusable. Its stale groups are
    /// harmless, because each header holds the position at which it was written.
    fn open_recyclable(&self, name: String) -> Option<AllocatedFile> {
        let length = self.sizes.max_bytes;
        if let Ok(file) = self.directory.open_file(&name, Access::WriteBlocks)
            && file.len().is_ok_and(|file_size| file_size == BLOCK_SIZE as u64 + length)
        {
            return Some(AllocatedFile { name, file, length });
        }
        self.remove_obsolete(&name);
        None
    }

    /// Overwriting allocated blocks syncs twice as fast as appending, and cannot run out of space.
    fn create_zero_filled(&self, length: u64) -> Result<AllocatedFile> {
        let file = self.directory.create_file(TEMP_FILE_NAME, Access::WriteBlocks)?;
        let file_size = BLOCK_SIZE as u64 + length;
        let zeros = vec![0; ZERO_FILL_CHUNK_BYTES.min(file_size as usize)];
        for offset in (0..file_size).step_by(zeros.len()) {
            let chunk = &zeros[..zeros.len().min((file_size - offset) as usize)];
            if let Err(error) = file.write_at(offset, chunk) {
                // Free the space, which the checkpoint may need more urgently.
                self.remove_obsolete(TEMP_FILE_NAME);
                return Err(Error::io("write", &self.directory.path_of(TEMP_FILE_NAME))(error));
            }
        }
        Ok(AllocatedFile { name: TEMP_FILE_NAME.to_owned(), file, length })
    }

    /// Writes and syncs whole `blocks` at `position`. They must end at or before the write limit.
    pub(super) fn write_and_sync(&self, mut position: Position, mut blocks: &[u8]) -> Result<()> {
        while !blocks.is_empty() {
            let open_segment = {
                let segments = self.open_segments.lock();
                segments[segments.partition_point(|open| open.segment.end() <= position)].clone()
            };
            let OpenSegment { segment, file } = &*open_segment;
            let (chunk, remaining) =
                blocks.split_at(blocks.len().min((segment.end() - position) as usize));
            let offset = segment.file_offset(position);
            file.write_at(offset, chunk).map_err(Error::io("write", &segment.path))?;
            file.sync().map_err(Error::io("sync", &segment.path))?;
            (position, blocks) = (position + chunk.len() as u64, remaining);
        }
        Ok(())
    }

    /// Recycles or deletes the segments that end at or before `position`, which a durable
    /// checkpoint must cover.
    pub(super) fn release_before(&self, position: Position) {
        loop {
            let obsolete =
                self.open_segments.lock().pop_front_if(|open| open.segment.end() <= position);
            let Some(OpenSegment { segment, .. }) = obsolete.as_deref() else { return };
            if segment.length == self.sizes.max_bytes
                && segment.start >= self.min_recyclable_start.load(Ordering::Relaxed)
            {
                self.recycle(segment.file_name());
            } else {
                self.remove_obsolete(&segment.file_name());
            }
        }
    }

    /// Keeps the obsolete segment `name` for reuse, or deletes it if enough are kept already.
    pub(super) fn recycle(&self, name: String) {
        self.directory.untrack_file(&name);
        let mut recyclable = self.recyclable.lock();
        if recyclable.len() < self.sizes.max_recyclable {
            recyclable.push(name);
        } else {
            drop(recyclable);
            self.remove_obsolete(&name);
        }
    }

    pub(crate) fn has_recyclable(&self) -> bool {
        !self.recyclable.lock().is_empty()
    }

    /// Deletes the segments that are kept for reuse. Returns `true` if there were any.
    pub(crate) fn remove_recyclable(&self) -> bool {
        let names = std::mem::take(&mut *self.recyclable.lock());
        for name in &names {
            self.remove_obsolete(name);
        }
        !names.is_empty()
    }

    /// Ensures that no existing file is reused. Returns the position at which they end, so later
    /// segments hold nothing that was written before this call. It must not run concurrently with
    /// [`release_before`](Self::release_before).
    pub(crate) fn stop_recycling(&self, growth: SegmentGrowth) -> Position {
        let _guard = self.extend_lock.lock();
        let end = self.get_end();
        let first_length = match (growth, self.open_segments.lock().front()) {
            (SegmentGrowth::Continue, Some(first)) => first.segment.length,
            _ => 0,
        };
        self.growth_origin.store(end - first_length, Ordering::Relaxed);
        self.min_recyclable_start.store(end, Ordering::Relaxed);
        self.remove_recyclable();
        end
    }

    /// Durably deletes every segment file before `position`, including any that an earlier call
    /// failed to delete. All must have been released, and none may be recyclable.
    pub(crate) fn remove_before(&self, position: Position) -> Result<()> {
        for name in self.directory.list()? {
            if segment::parse_file_name(&name).is_some_and(|start| start < position) {
                self.directory.remove_file(&name)?;
            }
        }
        self.directory.sync()
    }

    /// A failure is only logged: the file wastes space, and the next open finds it again.
    fn remove_obsolete(&self, name: &str) {
        if let Err(error) = self.directory.remove_file(name) {
            tracing::warn!(%error, "cannot remove an obsolete journal segment");
        }
    }

    /// The total length of the open and the recyclable segments.
    pub(super) fn disk_bytes(&self) -> u64 {
        let open_bytes: u64 =
            self.open_segments.lock().iter().map(|open| open.segment.length).sum();
        open_bytes + self.recyclable.lock().len() as u64 * self.sizes.max_bytes
    }

    /// Closes every file. A later `extend_to` does nothing.
    pub(super) fn close(&self) {
        let _guard = self.extend_lock.lock();
        self.write_limit.store(Position::MAX, Ordering::Release);
        self.open_segments.lock().clear();
    }
}
