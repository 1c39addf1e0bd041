//! One process's view of the simulated disk.

use std::io::{self, ErrorKind};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::MutexGuard;

use super::directory::{Inode, SimDirectory};
use super::{Fault, SimDisk, State, remove_one};
use crate::env::{Access, BLOCK_SIZE, DirectoryHandle, Disk, File, FileId, LockGuard};

/// Files are stored contiguously in memory, so a huge offset must fail before it exhausts memory.
const MAX_FILE_LEN: u64 = 1 << 31;

#[derive(Clone)]
pub(super) struct Mount {
    disk: SimDisk,
    epoch: u64,
}

impl Mount {
    pub(super) fn new(disk: &SimDisk) -> Self {
        Self { disk: disk.clone(), epoch: disk.lock_state().epoch }
    }

    fn check_running(&self, state: &State) -> io::Result<()> {
        if state.epoch != self.epoch {
            Err(io::Error::other("the simulated process has ended"))
        } else if state.is_halted() {
            Err(io::Error::other("the simulated disk has halted"))
        } else {
            Ok(())
        }
    }

    /// Begins a call that changes nothing on the disk.
    fn begin_read(&self) -> io::Result<MutexGuard<'_, State>> {
        let state = self.disk.lock_state();
        self.check_running(&state)?;
        Ok(state)
    }

    /// Begins a call that counts as an operation.
    fn begin_operation(&self) -> io::Result<MutexGuard<'_, State>> {
        let mut state = self.begin_read()?;
        state.operations += 1;
        Ok(state)
    }

    fn open_handle(&self, file: Inode, access: Access) -> Box<dyn File> {
        Box::new(OpenFile { mount: self.clone(), file, access })
    }
}

impl State {
    fn get_directory(&mut self, path: &Path) -> io::Result<&mut SimDirectory> {
        Ok(self.directories.get_mut(path).ok_or(ErrorKind::NotFound)?)
    }

    fn inject_fault(&mut self, fault: Fault, path: &Path) -> io::Result<()> {
        if !self.faults.should_inject(fault, path) {
            return Ok(());
        }
        let code = if fault == Fault::Open { libc::EMFILE } else { libc::EIO };
        Err(io::Error::from_raw_os_error(code))
    }

    fn available_bytes(&self) -> u64 {
        self.capacity.map_or(u64::MAX, |capacity| capacity.saturating_sub(self.used_bytes()))
    }

    fn check_capacity(&self, growth: u64) -> io::Result<()> {
        Ok((growth == 0 || growth <= self.available_bytes()).ok_or(ErrorKind::StorageFull)?)
    }

    fn check_writable(&self, path: &Path) -> io::Result<()> {
        let is_read_only = self.read_only_paths.iter().any(|prefix| path.starts_with(prefix));
        Ok((!is_read_only).ok_or(ErrorKind::ReadOnlyFilesystem)?)
    }
}

impl Disk for Mount {
    fn create_directory(&self, path: &Path) -> io::Result<()> {
        let mut state = self.begin_operation()?;
        if state.files().any(|(file, _)| path.starts_with(file)) {
            return Err(ErrorKind::NotADirectory.into());
        }
        if !state.directories.contains_key(path) {
            state.check_writable(path)?;
        }
        state.create_directory(path);
        Ok(())
    }

    fn open_directory(&self, path: &Path) -> io::Result<Box<dyn DirectoryHandle>> {
        self.begin_read()?.get_directory(path)?;
        Ok(Box::new(OpenDirectory { mount: self.clone(), path: path.to_owned() }))
    }
}

/// A simulated directory cannot be renamed, so its path identifies it.
struct OpenDirectory {
    mount: Mount,
    path: PathBuf,
}

impl OpenDirectory {
    fn begin_change(&self) -> io::Result<MutexGuard<'_, State>> {
        let state = self.mount.begin_operation()?;
        state.check_writable(&self.path)?;
        Ok(state)
    }

    fn find_file(&self, state: &mut State, name: &str) -> io::Result<Inode> {
        let file = state.get_directory(&self.path)?.get(&self.path.join(name));
        Ok(file.ok_or(ErrorKind::NotFound)?.clone())
    }
}

impl DirectoryHandle for OpenDirectory {
    fn lock(&self) -> io::Result<LockGuard> {
        if !self.mount.begin_read()?.locks.insert(self.path.clone()) {
            return Err(ErrorKind::WouldBlock.into());
        }
        Ok(Box::new(DirectoryLock { mount: self.mount.clone(), path: self.path.clone() }))
    }

    fn list(&self) -> io::Result<Vec<String>> {
        let state = self.mount.begin_read()?;
        let files = state.directories.get(&self.path).ok_or(ErrorKind::NotFound)?.files();
        let directories = state.directories.keys().filter(|path| path.parent() == Some(&self.path));
        let paths = files.map(|(path, _)| path).chain(directories);
        let mut names: Vec<_> =
            paths.filter_map(|path| Some(path.file_name()?.display().to_string())).collect();
        names.sort();
        Ok(names)
    }

    fn sync(&self) -> io::Result<()> {
        let mut state = self.begin_change()?;
        state.inject_fault(Fault::SyncDir, &self.path)?;
        state.get_directory(&self.path)?.sync();
        Ok(())
    }

    fn create(&self, name: &str, access: Access) -> io::Result<Box<dyn File>> {
        let (mut state, path) = (self.begin_change()?, self.path.join(name));
        state.inject_fault(Fault::Open, &path)?;
        if state.directories.contains_key(&path) {
            return Err(ErrorKind::IsADirectory.into());
        }
        let file = state.get_directory(&self.path)?.get_or_create(&path);
        file.lock().contents.truncate();
        Ok(self.mount.open_handle(file, access))
    }

    fn open(&self, name: &str, access: Access) -> io::Result<Box<dyn File>> {
        let (mut state, path) = (self.mount.begin_read()?, self.path.join(name));
        state.inject_fault(Fault::Open, &path)?;
        if access != Access::Read {
            state.check_writable(&path)?;
        }
        Ok(self.mount.open_handle(self.find_file(&mut state, name)?, access))
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        self.begin_change()?
            .get_directory(&self.path)?
            .rename(&self.path.join(from), &self.path.join(to))
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        self.begin_change()?.get_directory(&self.path)?.remove(&self.path.join(name))
    }

    fn file_id(&self, name: &str) -> io::Result<FileId> {
        Ok(get_file_id(&self.find_file(&mut *self.mount.begin_read()?, name)?))
    }

    fn is_writable(&self, name: &str) -> io::Result<bool> {
        Ok(self.mount.begin_read()?.check_writable(&self.path.join(name)).is_ok())
    }

    fn available_bytes(&self) -> io::Result<u64> {
        Ok(self.mount.begin_read()?.available_bytes())
    }
}

fn get_file_id(file: &Inode) -> FileId {
    FileId { device: 0, inode: Arc::as_ptr(file).addr() as u64 }
}

struct DirectoryLock {
    mount: Mount,
    path: PathBuf,
}

impl Drop for DirectoryLock {
    fn drop(&mut self) {
        let mut state = self.mount.disk.lock_state();
        // Otherwise this lock ended with its process, and the directory may have a new owner.
        if state.epoch == self.mount.epoch {
            state.locks.remove(&self.path);
        }
    }
}

struct OpenFile {
    mount: Mount,
    file: Inode,
    access: Access,
}

impl OpenFile {
    /// Rejects the writes that the operating system would reject. Returns the write's end offset.
    fn check_write(&self, offset: u64, len: usize) -> io::Result<u64> {
        let is_aligned = offset.is_multiple_of(BLOCK_SIZE as u64) && len.is_multiple_of(BLOCK_SIZE);
        match (self.access, offset.saturating_add(len as u64)) {
            (Access::Read, _) => Err(ErrorKind::PermissionDenied.into()),
            (Access::WriteBlocks, _) if !is_aligned => Err(ErrorKind::InvalidInput.into()),
            (_, MAX_FILE_LEN..) => Err(ErrorKind::FileTooLarge.into()),
            (_, end) => Ok(end),
        }
    }

    fn wait_while_stalled(&self, state: &mut MutexGuard<'_, State>) {
        let path = self.file.lock().path.clone();
        if !state.is_stalled(&path) {
            return;
        }
        let changed = &self.mount.disk.0.changed;
        state.blocked_syncs.push(path.clone());
        changed.notify_all();
        changed
            .wait_while(state, |state| state.epoch == self.mount.epoch && state.is_stalled(&path));
        // The end of a process clears the list, and any later entries belong to the next process.
        if state.epoch == self.mount.epoch {
            remove_one(&mut state.blocked_syncs, &path);
        }
    }
}

impl File for OpenFile {
    fn id(&self) -> io::Result<FileId> {
        Ok(get_file_id(&self.file))
    }

    /// The disk has one host, where the lock on the directory already excludes other engines.
    fn lock(&self) -> io::Result<LockGuard> {
        Ok(Box::new(()))
    }

    fn allocated_bytes(&self) -> io::Result<u64> {
        let _state = self.mount.begin_read()?;
        Ok(self.file.lock().contents.allocated_bytes())
    }

    fn preallocate(&self, bytes: u64) -> io::Result<()> {
        let state = self.mount.begin_operation()?;
        let growth = bytes.saturating_sub(self.file.lock().contents.allocated_bytes());
        state.check_capacity(growth)?;
        self.file.lock().contents.preallocate(bytes);
        Ok(())
    }

    fn punch_hole(&self, range: Range<u64>) -> io::Result<()> {
        let _state = self.mount.begin_operation()?;
        self.check_write(range.start, 0)?;
        self.file.lock().contents.punch_hole(range.start as usize..range.end as usize);
        Ok(())
    }

    fn len(&self) -> io::Result<u64> {
        let _state = self.mount.begin_read()?;
        Ok(self.file.lock().contents.len())
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        let mut state = self.mount.begin_read()?;
        let file = self.file.lock();
        state.inject_fault(Fault::Read, &file.path)?;
        let remaining = &file.contents.bytes()[offset.min(file.contents.len()) as usize..];
        buffer.copy_from_slice(remaining.get(..buffer.len()).ok_or(ErrorKind::UnexpectedEof)?);
        Ok(())
    }

    fn write_at(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let mut state = self.mount.begin_operation()?;
        let end = self.check_write(offset, bytes.len())?;
        if bytes.is_empty() {
            return Ok(());
        }
        let growth = self.file.lock().contents.allocation_for(offset as usize..end as usize);
        state.check_capacity(growth)?;
        let mut file = self.file.lock();
        let result = state.inject_fault(Fault::Write, &file.path);
        let written = if result.is_ok() { bytes.len() } else { state.rng.usize(..bytes.len()) };
        file.contents.write(offset as usize, &bytes[..written]);
        result
    }

    fn sync(&self) -> io::Result<()> {
        let mut state = self.mount.begin_read()?;
        self.wait_while_stalled(&mut state);
        self.mount.check_running(&state)?;
        state.operations += 1;
        state.syncs += 1;
        let mut file = self.file.lock();
        if state.faults.should_inject(Fault::Panic, &file.path) {
            // A panic hook runs before unwinding would release these.
            drop((file, state));
            panic!("injected panic in a sync of the simulated disk");
        }
        let result = state.inject_fault(Fault::Sync, &file.path);
        match result {
            Ok(()) => file.contents.sync(),
            Err(_) => file.contents.fail_sync(&mut state.rng),
        }
        result
    }

    fn map(&self) -> io::Result<Box<dyn AsRef<[u8]>>> {
        let mut state = self.mount.begin_read()?;
        let file = self.file.lock();
        state.inject_fault(Fault::Read, &file.path)?;
        Ok(Box::new(Mapping(file.contents.bytes().clone())))
    }
}

struct Mapping(Arc<Vec<u8>>);

impl AsRef<[u8]> for Mapping {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}
