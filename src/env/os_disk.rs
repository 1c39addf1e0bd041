//! The real file system.

use std::fs::{self, DirBuilder};
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use memmap2::MmapMut;
use parking_lot::Mutex;
use rustix::fs::{AtFlags, Mode, OFlags};
use rustix::io::Errno;

use super::disk::{Access, DirectoryHandle, Disk, File, FileId, LockGuard};
use super::{HUGE_PAGE_SIZE, allocate_huge_pages};

/// The maximum number of aligned buffers that are kept for reuse, by all stores in the process.
const MAX_SPARE_BUFFERS: usize = 16;
/// Linux sizes a page cache folio by the write that creates it, and later treats the whole folio as
/// dirty if one block of it is overwritten. So the data file is written in aligned parts this long.
const MAX_FOLIO_BYTES: u64 = 16 << 10;
/// The unit of `st_blocks`.
const STAT_BLOCK_SIZE: u64 = 512;
const DIRECT_IO: OFlags = std::cfg_select! {
    target_os = "linux" => OFlags::DIRECT,
    _ => OFlags::empty(),
};

pub(crate) struct OsDisk;

impl Disk for OsDisk {
    fn create_directory(&self, path: &Path) -> io::Result<()> {
        let path = std::path::absolute(path)?;
        let missing_count = path.ancestors().take_while(|ancestor| !ancestor.exists()).count();
        DirBuilder::new().recursive(true).mode(0o700).create(&path)?;
        // A directory that exists may have been created a moment ago, and not be durable yet.
        for parent in path.ancestors().skip(1).take(missing_count.max(1)) {
            match self.open_directory(parent).and_then(|parent| parent.sync()) {
                Err(error) if missing_count == 0 && is_write_denied(&error) => {}
                result => result?,
            }
        }
        Ok(())
    }

    fn open_directory(&self, path: &Path) -> io::Result<Box<dyn DirectoryHandle>> {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        Ok(Box::new(OsDirectory(rustix::fs::open(path, flags, Mode::empty())?.into())))
    }
}

fn is_write_denied(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem)
}

struct OsDirectory(fs::File);

impl OsDirectory {
    fn open_file(&self, name: &str, access: Access, flags: OFlags) -> io::Result<OsFile> {
        let mode = if access == Access::Read { OFlags::RDONLY } else { OFlags::RDWR };
        let flags = flags | mode | OFlags::CLOEXEC;
        let open = || rustix::fs::openat(&self.0, name, flags, Mode::RUSR | Mode::WUSR);
        let file = fs::File::from(rustix::io::retry_on_intr(open)?);
        // A file system without direct I/O rejects the flag, either here or at the first write.
        let is_direct = access == Access::WriteBlocks
            && !DIRECT_IO.is_empty()
            && rustix::fs::fcntl_setfl(&file, DIRECT_IO).is_ok();
        Ok(OsFile { file, access, is_direct: is_direct.into() })
    }
}

impl DirectoryHandle for OsDirectory {
    fn lock(&self) -> io::Result<LockGuard> {
        FileLock::acquire(&self.0, fs::File::try_lock)
    }

    fn list(&self) -> io::Result<Vec<String>> {
        let mut names = rustix::fs::Dir::read_from(&self.0)?
            .map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()))
            .collect::<io::Result<Vec<_>>>()?;
        names.retain(|name| name != "." && name != "..");
        names.sort();
        Ok(names)
    }

    fn sync(&self) -> io::Result<()> {
        self.0.sync_all()
    }

    fn create(&self, name: &str, access: Access) -> io::Result<Box<dyn File>> {
        let file = self.open_file(name, access, OFlags::CREATE)?;
        let lock = (access == Access::Write).then(|| file.lock()).transpose()?;
        // The previous holder of the lock may have renamed the file since it was opened here.
        if lock.is_some() && self.file_id(name)? != file.id()? {
            return Err(ErrorKind::WouldBlock.into());
        }
        file.file.set_len(0)?;
        Ok(Box::new(file))
    }

    fn open(&self, name: &str, access: Access) -> io::Result<Box<dyn File>> {
        Ok(Box::new(self.open_file(name, access, OFlags::empty())?))
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        Ok(rustix::fs::renameat(&self.0, from, &self.0, to)?)
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        Ok(rustix::fs::unlinkat(&self.0, name, AtFlags::empty())?)
    }

    fn file_id(&self, name: &str) -> io::Result<FileId> {
        Ok(rustix::fs::statat(&self.0, name, AtFlags::empty())?.into())
    }

    fn is_writable(&self, name: &str) -> io::Result<bool> {
        let write = rustix::fs::Access::WRITE_OK;
        match rustix::fs::accessat(&self.0, name, write, AtFlags::EACCESS).map_err(io::Error::from)
        {
            Err(error) if is_write_denied(&error) => Ok(false),
            result => result.map(|()| true),
        }
    }

    fn available_bytes(&self) -> io::Result<u64> {
        let volume = rustix::fs::fstatvfs(&self.0)?;
        // A volume with no fixed size, such as an unlimited tmpfs, reports no blocks at all.
        let blocks = if volume.f_blocks == 0 { u64::MAX } else { volume.f_bavail };
        Ok(blocks.saturating_mul(volume.f_frsize))
    }
}

impl From<rustix::fs::Stat> for FileId {
    #[allow(clippy::unnecessary_cast, reason = "the field types depend on the platform")]
    fn from(stat: rustix::fs::Stat) -> Self {
        Self { device: stat.st_dev as u64, inode: stat.st_ino as u64 }
    }
}

/// An `flock`. On NFS, one on a regular file reaches the server, and one on a directory does not.
struct FileLock(fs::File);

impl FileLock {
    fn acquire(
        file: &fs::File,
        try_lock: fn(&fs::File) -> Result<(), fs::TryLockError>,
    ) -> io::Result<LockGuard> {
        let file = file.try_clone()?;
        try_lock(&file)?;
        Ok(Box::new(Self(file)))
    }
}

impl Drop for FileLock {
    fn drop(&mut self) {
        // Closing is not enough: the descriptor is a duplicate, and a forked child has another.
        let _ = self.0.unlock();
    }
}

struct OsFile {
    file: fs::File,
    access: Access,
    is_direct: AtomicBool,
}

enum AllocationChange {
    Allocate,
    Free,
}

impl OsFile {
    #[cfg(target_os = "linux")]
    fn change_allocation(&self, change: AllocationChange, range: Range<u64>) -> io::Result<()> {
        use rustix::fs::{FallocateFlags, fallocate};

        let flags = match change {
            AllocationChange::Allocate => FallocateFlags::KEEP_SIZE,
            AllocationChange::Free => FallocateFlags::KEEP_SIZE | FallocateFlags::PUNCH_HOLE,
        };
        let change = || fallocate(&self.file, flags, range.start, range.end - range.start);
        match rustix::io::retry_on_intr(change) {
            Err(Errno::OPNOTSUPP | Errno::NOSYS) => Err(ErrorKind::Unsupported.into()),
            result => Ok(result?),
        }
    }

    #[cfg(not(target_os = "linux"))]
    fn change_allocation(&self, _: AllocationChange, _: Range<u64>) -> io::Result<()> {
        Err(ErrorKind::Unsupported.into())
    }

    fn write_small_folios(&self, mut offset: u64, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let length = bytes.len().min((MAX_FOLIO_BYTES - offset % MAX_FOLIO_BYTES) as usize);
            self.file.write_all_at(&bytes[..length], offset)?;
            (offset, bytes) = (offset + length as u64, &bytes[length..]);
        }
        Ok(())
    }

    /// Direct I/O needs aligned memory, so `bytes` is copied through an aligned buffer. That buffer
    /// is a huge page, which the device receives as one contiguous range instead of one for each 4
    /// KiB.
    fn write_aligned(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        static BUFFERS: Mutex<Vec<MmapMut>> = Mutex::new(Vec::new());

        let spare = BUFFERS.lock().pop();
        let mut buffer =
            spare.map_or_else(|| allocate_huge_pages(HUGE_PAGE_SIZE, HUGE_PAGE_SIZE), Ok)?;
        for (offset, chunk) in (offset..).step_by(HUGE_PAGE_SIZE).zip(bytes.chunks(HUGE_PAGE_SIZE))
        {
            buffer[..chunk.len()].copy_from_slice(chunk);
            self.file.write_all_at(&buffer[..chunk.len()], offset)?;
        }
        let mut spares = BUFFERS.lock();
        if spares.len() < MAX_SPARE_BUFFERS {
            spares.push(buffer);
        }
        Ok(())
    }
}

impl File for OsFile {
    fn id(&self) -> io::Result<FileId> {
        Ok(rustix::fs::fstat(&self.file)?.into())
    }

    fn lock(&self) -> io::Result<LockGuard> {
        match self.access {
            Access::Read => FileLock::acquire(&self.file, fs::File::try_lock_shared),
            Access::Write | Access::WriteBlocks => {
                FileLock::acquire(&self.file, fs::File::try_lock)
            }
        }
    }

    fn allocated_bytes(&self) -> io::Result<u64> {
        Ok(self.file.metadata()?.blocks() * STAT_BLOCK_SIZE)
    }

    fn preallocate(&self, bytes: u64) -> io::Result<()> {
        self.change_allocation(AllocationChange::Allocate, 0..bytes)
    }

    fn punch_hole(&self, range: Range<u64>) -> io::Result<()> {
        self.change_allocation(AllocationChange::Free, range)
    }

    fn len(&self) -> io::Result<u64> {
        Ok(self.file.metadata()?.len())
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.file.read_exact_at(buffer, offset)
    }

    fn write_at(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        if self.access == Access::Write {
            return self.write_small_folios(offset, bytes);
        }
        if self.is_direct.load(Ordering::Relaxed) {
            match self.write_aligned(offset, bytes) {
                // Only a real write shows whether the file system accepts this alignment. ZFS with
                // 64 KiB pages does not. The file then uses the page cache, from this write on.
                Err(error) if Errno::from_io_error(&error) == Some(Errno::INVAL) => {
                    rustix::fs::fcntl_setfl(&self.file, OFlags::empty())?;
                    self.is_direct.store(false, Ordering::Relaxed);
                }
                result => return result,
            }
        }
        self.file.write_all_at(bytes, offset)
    }

    fn sync(&self) -> io::Result<()> {
        self.file.sync_data()
    }

    #[allow(unsafe_code)]
    fn map(&self) -> io::Result<Box<dyn AsRef<[u8]>>> {
        // SAFETY: the file is private and the caller holds the store's lock, so no other engine
        // changes it, and the caller drops the mapping before its own engine does.
        Ok(Box::new(unsafe { memmap2::Mmap::map(&self.file) }?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::env::BLOCK_SIZE;

    /// An unaligned write gets the same `EINVAL` as a 4 KiB one does where pages are larger.
    #[test]
    fn write_rejected_by_direct_io_falls_back_to_the_page_cache() {
        let root = tempfile::tempdir().unwrap();
        let directory = OsDisk.open_directory(root.path()).unwrap();
        let file = directory.create("segment", Access::WriteBlocks).unwrap();
        file.write_at(0, &[1; BLOCK_SIZE]).unwrap();
        file.write_at(1, &[2; 2]).unwrap();
        file.sync().unwrap();
        assert_eq!(fs::read(root.path().join("segment")).unwrap()[..4], [1, 2, 2, 1]);
    }

    #[test]
    fn unaligned_write_of_several_folios_reads_back_equal() {
        let root = tempfile::tempdir().unwrap();
        let file = OsDisk.open_directory(root.path()).unwrap().create("index", Access::Write);
        let bytes = Vec::from_iter((0..3 * MAX_FOLIO_BYTES).map(|index| (index % 251) as u8));
        file.unwrap().write_at(5, &bytes).unwrap();
        assert!(fs::read(root.path().join("index")).unwrap()[5..] == bytes);
    }

    #[test]
    fn locked_file_is_not_truncated() {
        let root = tempfile::tempdir().unwrap();
        let directory = OsDisk.open_directory(root.path()).unwrap();
        let file = directory.create("index", Access::Write).unwrap();
        let _lock = file.lock().unwrap();
        file.write_at(0, b"data").unwrap();
        let error = directory.create("index", Access::Write).err().unwrap();
        assert_eq!((error.kind(), file.len().unwrap()), (ErrorKind::WouldBlock, 4));
    }
}
