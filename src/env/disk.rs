//! The engine's interface to the file system.

use std::io;
use std::ops::Range;
use std::path::Path;

/// The unit of file layout. A torn write cannot corrupt data in another block.
pub(crate) const BLOCK_SIZE: usize = 4096;

/// How a file will be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    /// Reads only.
    Read,
    /// Reads and writes of any size.
    Write,
    /// Writes of whole, aligned blocks that are not read back, and so need no cache.
    WriteBlocks,
}

/// Identifies a file, whatever its name, for as long as it is open.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct FileId {
    pub(crate) device: u64,
    pub(crate) inode: u64,
}

/// Releases a lock when it is dropped.
pub(crate) type LockGuard = Box<dyn Send + Sync>;

/// The only operations that resolve a path.
pub(crate) trait Disk: Send + Sync {
    /// Creates a directory and its missing parents, durably and private to their owner.
    fn create_directory(&self, path: &Path) -> io::Result<()>;

    fn open_directory(&self, path: &Path) -> io::Result<Box<dyn DirectoryHandle>>;
}

/// An open directory, which stays the same one whatever happens to its path. A change to a name is
/// durable only after [`sync`](Self::sync).
pub(crate) trait DirectoryHandle: Send + Sync {
    /// Takes an exclusive lock, which may be local to this host. Fails with `WouldBlock` if it is
    /// held.
    fn lock(&self) -> io::Result<LockGuard>;

    /// Returns the names in the directory, sorted.
    fn list(&self) -> io::Result<Vec<String>>;

    /// Makes creations, renames and removals durable.
    fn sync(&self) -> io::Result<()>;

    /// Creates an empty private file, or truncates the existing one. With [`Access::Write`], fails
    /// with `WouldBlock` and truncates nothing if that file is [locked](File::lock).
    fn create(&self, name: &str, access: Access) -> io::Result<Box<dyn File>>;

    /// Opens an existing file.
    fn open(&self, name: &str, access: Access) -> io::Result<Box<dyn File>>;

    /// Renames a file atomically, replacing any file of the new name.
    fn rename(&self, from: &str, to: &str) -> io::Result<()>;

    /// Removes a name. Open handles keep working.
    fn remove(&self, name: &str) -> io::Result<()>;

    /// Returns the id of the file that `name` currently refers to.
    fn file_id(&self, name: &str) -> io::Result<FileId>;

    /// Returns `true` if the mount and the permissions allow writing to `name`, which may be `.`.
    fn is_writable(&self, name: &str) -> io::Result<bool>;

    /// The free space on the volume. A quota may allow less.
    fn available_bytes(&self) -> io::Result<u64>;
}

/// An open file. A write is durable only after [`File::sync`].
pub(crate) trait File: Send + Sync {
    fn id(&self) -> io::Result<FileId>;

    /// Takes a lock that other hosts see: shared with [`Access::Read`], and otherwise exclusive.
    /// Fails with `WouldBlock` if a conflicting one is held.
    fn lock(&self) -> io::Result<LockGuard>;

    fn len(&self) -> io::Result<u64>;

    /// The disk space that the file occupies, which excludes holes and includes preallocation.
    fn allocated_bytes(&self) -> io::Result<u64>;

    /// Allocates disk space for the first `bytes` of an empty file, whose length stays 0. Fails
    /// with `Unsupported` if the file system cannot.
    fn preallocate(&self, bytes: u64) -> io::Result<()>;

    /// Frees the disk space of a range of whole blocks, which then read as zeros. Fails with
    /// `Unsupported` if the file system cannot.
    fn punch_hole(&self, range: Range<u64>) -> io::Result<()>;

    /// Fills `buffer`, or fails with `UnexpectedEof`.
    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()>;

    /// Writes all of `bytes`, extending the file if necessary. A failure may leave a partial write.
    fn write_at(&self, offset: u64, bytes: &[u8]) -> io::Result<()>;

    /// Makes the contents and the length durable. After a failure, the written data may still be
    /// readable from the page cache and yet never reach the disk.
    fn sync(&self) -> io::Result<()>;

    /// Maps the whole file. The caller must hold the store's lock, and must drop the mapping before
    /// the file changes.
    fn map(&self) -> io::Result<Box<dyn AsRef<[u8]>>>;
}
