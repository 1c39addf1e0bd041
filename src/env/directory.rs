//! A store's directory: opened once, locked, and from then on used only through its descriptor.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use parking_lot::Mutex;

use super::disk::{Access, DirectoryHandle, Disk, File, FileId, LockGuard};
use crate::error::{Error, Result};

pub(crate) struct Directory {
    /// The path that the caller passed. Used only in messages, since it may name another directory
    /// by now.
    path: PathBuf,
    handle: Box<dyn DirectoryHandle>,
    /// The files that were opened for writing, by their current names. Locked while a name changes.
    tracked_files: Mutex<BTreeMap<String, FileId>>,
}

impl Directory {
    /// Opens a directory, and locks it against other engines on this host.
    pub(crate) fn open(disk: &dyn Disk, path: &Path) -> Result<(Self, LockGuard)> {
        let handle = disk.open_directory(path).map_err(|error| match error.kind() {
            ErrorKind::NotFound => Error::NoStore(path.to_owned()),
            _ => Error::io("open", path)(error),
        })?;
        let directory = Self { path: path.to_owned(), handle, tracked_files: Mutex::default() };
        let lock = directory.handle.lock().map_err(directory.map_lock_error("lock", path))?;
        Ok((directory, lock))
    }

    /// Like [`open`](Self::open), but creates the directory if it is missing.
    pub(crate) fn create(disk: &dyn Disk, path: &Path) -> Result<(Self, LockGuard)> {
        disk.create_directory(path).map_err(Error::io("create", path))?;
        Self::open(disk, path)
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    /// The path by which messages refer to a file.
    pub(crate) fn path_of(&self, name: &str) -> PathBuf {
        self.path.join(name)
    }

    /// Returns the names in the directory, sorted.
    pub(crate) fn list(&self) -> Result<Vec<String>> {
        self.handle.list().map_err(Error::io("list", &self.path))
    }

    pub(crate) fn contains(&self, name: &str) -> Result<bool> {
        Ok(self.list()?.iter().any(|other| other == name))
    }

    /// Makes creations, renames and removals durable.
    pub(crate) fn sync(&self) -> Result<()> {
        self.handle.sync().map_err(Error::io("sync", &self.path))
    }

    /// Creates an empty file, or truncates the existing one.
    pub(crate) fn create_file(&self, name: &str, access: Access) -> Result<Box<dyn File>> {
        let file = self.handle.create(name, access).and_then(|file| self.track_file(name, file));
        file.map_err(self.map_lock_error("create", &self.path_of(name)))
    }

    pub(crate) fn open_file(&self, name: &str, access: Access) -> Result<Box<dyn File>> {
        let file = self.handle.open(name, access).and_then(|file| match access {
            Access::Read => Ok(file),
            Access::Write | Access::WriteBlocks => self.track_file(name, file),
        });
        file.map_err(Error::io("open", &self.path_of(name)))
    }

    /// Locks `file`, which is open as `name`, against engines on any host.
    pub(crate) fn lock_file(&self, name: &str, file: &dyn File) -> Result<LockGuard> {
        let lock = file.lock().and_then(|lock| {
            // The previous holder of the lock may have replaced the file since it was opened.
            let is_current = self.handle.file_id(name)? == file.id()?;
            if is_current { Ok(lock) } else { Err(ErrorKind::WouldBlock.into()) }
        });
        lock.map_err(self.map_lock_error("lock", &self.path_of(name)))
    }

    /// Maps a file's contents. The caller must drop the mapping before the file changes.
    pub(crate) fn map_file(&self, name: &str) -> Result<Box<dyn AsRef<[u8]>>> {
        let map = self.handle.open(name, Access::Read).and_then(|file| file.map());
        map.map_err(Error::io("read", &self.path_of(name)))
    }

    pub(crate) fn rename_file(&self, from: &str, to: &str) -> Result<()> {
        let mut tracked_files = self.tracked_files.lock();
        self.handle.rename(from, to).map_err(Error::io("rename", &self.path_of(from)))?;
        if let Some(id) = tracked_files.remove(from) {
            tracked_files.insert(to.to_owned(), id);
        }
        Ok(())
    }

    pub(crate) fn remove_file(&self, name: &str) -> Result<()> {
        let mut tracked_files = self.tracked_files.lock();
        self.handle.remove(name).map_err(Error::io("remove", &self.path_of(name)))?;
        tracked_files.remove(name);
        Ok(())
    }

    pub(crate) fn remove_file_if_present(&self, name: &str) -> Result<()> {
        if self.contains(name)? { self.remove_file(name) } else { Ok(()) }
    }

    /// Excludes a file that holds no data from [`check_files`](Self::check_files).
    pub(crate) fn untrack_file(&self, name: &str) {
        self.tracked_files.lock().remove(name);
    }

    /// Fails with `Corrupt` if a file that was opened for writing has been deleted or replaced.
    /// Writes to such a file still succeed, but no recovery would find them.
    pub(crate) fn check_files(&self) -> Result<()> {
        for (name, expected) in &*self.tracked_files.lock() {
            let change = match self.handle.file_id(name) {
                Ok(id) if id == *expected => continue,
                Ok(_) => "replaced",
                Err(error) if error.kind() == ErrorKind::NotFound => "deleted",
                Err(error) => return Err(Error::io("stat", &self.path_of(name))(error)),
            };
            let problem = format!("the file was {change} while the store was open");
            return Err(Error::corrupt(&self.path_of(name), 0, problem));
        }
        Ok(())
    }

    /// Returns `true` if the directory itself and each of `names` are writable.
    pub(crate) fn is_writable<'a>(&self, names: impl IntoIterator<Item = &'a str>) -> Result<bool> {
        for name in names.into_iter().chain(["."]) {
            if !self.handle.is_writable(name).map_err(Error::io("stat", &self.path_of(name)))? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The free space on the volume.
    pub(crate) fn available_bytes(&self) -> Result<u64> {
        self.handle.available_bytes().map_err(Error::io("stat", &self.path))
    }

    fn track_file(&self, name: &str, file: Box<dyn File>) -> io::Result<Box<dyn File>> {
        self.tracked_files.lock().insert(name.to_owned(), file.id()?);
        Ok(file)
    }

    fn map_lock_error(&self, action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Error {
        move |error| match error.kind() {
            ErrorKind::WouldBlock => Error::InUse(self.path.clone()),
            _ => Error::io(action, path)(error),
        }
    }
}
