//! An in-memory disk that loses unsynced data in the ways that a real disk can.
//!
//! One mutex guards the whole disk, so each call is atomic. Each file also has a mutex, only so
//! that names and handles can share the file. That mutex is taken after the disk's.

mod contents;
mod directory;
mod faults;
mod mount;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use fastrand::Rng;
use parking_lot::{Condvar, Mutex, MutexGuard};

use self::contents::Contents;
use self::directory::{Inode, SimDirectory};
pub use self::faults::Fault;
use self::faults::{Faults, PersistenceModel, path_matches};
use self::mount::Mount;
use crate::env::Disk;

/// A simulated disk that can lose power, fill up, stall and fail. Clones share the same disk.
///
/// The same seed and the same calls always give the same result. Paths are not normalized, and
/// never touch the real file system.
#[derive(Clone)]
pub struct SimDisk(Arc<Shared>);

struct Shared {
    state: Mutex<State>,
    /// Signalled when a sync blocks, and when a blocked sync may be able to continue.
    changed: Condvar,
}

struct State {
    rng: Rng,
    directories: BTreeMap<PathBuf, SimDirectory>,
    /// Counts crashes and kills. A mount works only in the epoch in which it was created.
    epoch: u64,
    locks: BTreeSet<PathBuf>,
    operations: u64,
    syncs: u64,
    /// The operation count at which the disk halts.
    halt_at: Option<u64>,
    capacity: Option<u64>,
    read_only_paths: Vec<PathBuf>,
    faults: Faults,
    /// The pattern of each live [`Stall`].
    stall_patterns: Vec<String>,
    /// The path of each sync that a stall is blocking.
    blocked_syncs: Vec<PathBuf>,
}

impl SimDisk {
    /// Creates an empty disk of unlimited size, on which `seed` decides every random choice.
    pub fn new(seed: u64) -> Self {
        let state = State {
            rng: Rng::with_seed(seed),
            directories: BTreeMap::new(),
            epoch: 0,
            locks: BTreeSet::new(),
            operations: 0,
            syncs: 0,
            halt_at: None,
            capacity: None,
            read_only_paths: Vec::new(),
            faults: Faults::default(),
            stall_patterns: Vec::new(),
            blocked_syncs: Vec::new(),
        };
        Self(Arc::new(Shared { state: Mutex::new(state), changed: Condvar::new() }))
    }

    /// Makes `seed` decide every later random choice. A test that repeats one run and crashes it at
    /// each step needs this, or every crash would make the same choices.
    pub fn reseed(&self, seed: u64) {
        self.lock_state().rng.seed(seed);
    }

    /// Returns one process's view of the disk, which is valid until the next crash or kill.
    pub(crate) fn mount(&self) -> Arc<dyn Disk> {
        Arc::new(Mount::new(self))
    }

    /// Opens an existing file for writing.
    #[cfg(test)]
    pub(crate) fn open_file(&self, path: impl AsRef<Path>) -> Box<dyn crate::env::File> {
        let path = path.as_ref();
        let directory = self.mount().open_directory(parent_directory(path)).unwrap();
        let name = path.file_name().unwrap().to_str().unwrap();
        directory.open(name, crate::env::Access::Write).unwrap()
    }

    /// Simulates a power failure: does what [`kill`](Self::kill) does, and may lose any unsynced
    /// data.
    ///
    /// Each unsynced 512-byte sector is kept, lost or garbled. A garbled sector is a mix of its
    /// old and new bytes, or may be random bytes if all of it was written. Each unsynced change to
    /// a length or a name is kept or lost, and a renamed file has exactly one of its names.
    pub fn crash(&self) {
        let state = &mut *self.lock_state();
        self.end_process(state);
        let model = PersistenceModel::choose(&mut state.rng);
        for directory in state.directories.values_mut() {
            directory.crash(model, &mut state.rng);
        }
    }

    /// Ends the process, but not the machine. Engines that had the disk open get only errors from
    /// it and lose their locks. Their unsynced writes stay readable, and stay unsynced.
    pub fn kill(&self) {
        self.end_process(&mut self.lock_state());
    }

    /// The number of calls that have tried to change the disk: writes, syncs of files and
    /// directories, creations, renames and removals. Those of a halted or dead process do not
    /// count.
    pub fn operations(&self) -> u64 {
        self.lock_state().operations
    }

    /// The number of [`operations`](Self::operations) that were syncs of a file.
    pub fn syncs(&self) -> u64 {
        self.lock_state().syncs
    }

    /// Allows this many more [`operations`](Self::operations). After that every call fails and
    /// changes nothing, until a [`crash`](Self::crash) or a [`kill`](Self::kill).
    pub fn halt_after(&self, operations: u64) {
        let mut state = self.lock_state();
        if !state.is_halted() {
            state.halt_at = Some(state.operations.saturating_add(operations));
        }
    }

    /// Returns `true` if the operations that [`halt_after`](Self::halt_after) allowed are used up.
    pub fn is_halted(&self) -> bool {
        self.lock_state().is_halted()
    }

    /// Returns `true` if the disk has halted, or if [`halt_after`](Self::halt_after) has set a
    /// limit.
    pub fn will_halt(&self) -> bool {
        self.lock_state().halt_at.is_some()
    }

    /// Arms `fault` to trigger once, on a path that contains `path_contains`, after `skip` matching
    /// calls have succeeded. It stays armed across a crash.
    pub fn fail(&self, fault: Fault, path_contains: &str, skip: u64) {
        self.lock_state().faults.arm(fault, path_contains, skip);
    }

    /// Disarms the faults that have not triggered.
    pub fn clear_faults(&self) {
        self.lock_state().faults = Faults::default();
    }

    /// Limits the bytes [`used`](Self::used). A write that would grow them past the limit fails
    /// entirely, with [`StorageFull`](std::io::ErrorKind::StorageFull); overwriting needs no space.
    /// Space that a store frees becomes available again, so a store can fill the disk by itself.
    pub fn set_capacity(&self, bytes: Option<u64>) {
        self.lock_state().capacity = bytes;
    }

    /// Makes `path` and everything under it behave as a read-only mount for engines that open it
    /// from now on.
    pub fn set_read_only(&self, path: impl AsRef<Path>) {
        self.lock_state().read_only_paths.push(path.as_ref().to_owned());
    }

    /// The disk space of the files that have a name: their lengths, less holes, plus preallocation.
    pub fn used(&self) -> u64 {
        self.lock_state().used_bytes()
    }

    /// Blocks each sync of a file whose path contains `path_contains`, until the guard drops or
    /// the process ends. Other calls proceed, and a fault armed meanwhile triggers afterwards.
    pub fn stall_syncs(&self, path_contains: &str) -> Stall {
        self.lock_state().stall_patterns.push(path_contains.to_owned());
        Stall { disk: self.clone(), pattern: path_contains.to_owned() }
    }

    /// Returns the path of every file, sorted.
    pub fn files(&self) -> Vec<PathBuf> {
        let state = self.lock_state();
        let mut paths: Vec<_> = state.files().map(|(path, _)| path.clone()).collect();
        paths.sort();
        paths
    }

    /// Returns a file's current contents, synced or not.
    pub fn read(&self, path: impl AsRef<Path>) -> Option<Vec<u8>> {
        let path = path.as_ref();
        let state = self.lock_state();
        Some(
            state
                .directories
                .get(parent_directory(path))?
                .get(path)?
                .lock()
                .contents
                .bytes()
                .to_vec(),
        )
    }

    /// Replaces or creates a file, and syncs it and its directory. No fault or limit applies.
    pub fn write(&self, path: impl AsRef<Path>, bytes: impl AsRef<[u8]>) {
        let path = path.as_ref();
        let contents = Contents::from_synced_bytes(bytes.as_ref());
        let mut state = self.lock_state();
        let directory = state.create_directory(parent_directory(path));
        directory.get_or_create(path).lock().contents = contents;
        directory.sync();
    }

    /// Removes a file, if it exists, and syncs its directory. No fault applies.
    pub fn delete(&self, path: impl AsRef<Path>) {
        let path = path.as_ref();
        if let Some(directory) = self.lock_state().directories.get_mut(parent_directory(path))
            && directory.remove(path).is_ok()
        {
            directory.sync();
        }
    }

    fn lock_state(&self) -> MutexGuard<'_, State> {
        self.0.state.lock()
    }

    fn end_process(&self, state: &mut State) {
        state.epoch += 1;
        state.locks.clear();
        state.blocked_syncs.clear();
        state.halt_at = None;
        self.0.changed.notify_all();
    }
}

impl fmt::Debug for SimDisk {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SimDisk").field("files", &self.files()).finish_non_exhaustive()
    }
}

impl State {
    fn is_halted(&self) -> bool {
        self.halt_at.is_some_and(|limit| self.operations >= limit)
    }

    fn is_stalled(&self, path: &Path) -> bool {
        self.stall_patterns.iter().any(|pattern| path_matches(path, pattern))
    }

    fn files(&self) -> impl Iterator<Item = (&PathBuf, &Inode)> {
        self.directories.values().flat_map(SimDirectory::files)
    }

    fn used_bytes(&self) -> u64 {
        self.files().map(|(_, file)| file.lock().contents.allocated_bytes()).sum()
    }

    fn create_directory(&mut self, path: &Path) -> &mut SimDirectory {
        for ancestor in path.ancestors().skip(1) {
            self.directories.entry(ancestor.to_owned()).or_default();
        }
        self.directories.entry(path.to_owned()).or_default()
    }
}

/// Blocks syncs until it is dropped. See [`SimDisk::stall_syncs`].
#[derive(Debug)]
#[must_use = "syncs continue as soon as this is dropped"]
pub struct Stall {
    disk: SimDisk,
    pattern: String,
}

impl Stall {
    /// Waits until this stall is blocking a sync.
    pub fn wait_until_blocked(&self) {
        let mut state = self.disk.lock_state();
        while !state.blocked_syncs.iter().any(|path| path_matches(path, &self.pattern)) {
            self.disk.0.changed.wait(&mut state);
        }
    }
}

impl Drop for Stall {
    fn drop(&mut self) {
        remove_one(&mut self.disk.lock_state().stall_patterns, &self.pattern);
        self.disk.0.changed.notify_all();
    }
}

fn parent_directory(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

fn remove_one<T: PartialEq>(items: &mut Vec<T>, item: &T) {
    if let Some(index) = items.iter().position(|other| other == item) {
        items.swap_remove(index);
    }
}
