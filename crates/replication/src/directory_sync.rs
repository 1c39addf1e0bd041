//! Repeating the directory syncs that a failed write may have skipped.
//!
//! `LocalFileSystem` syncs a directory only in the call that adds a name to it. If that sync fails,
//! for example for lack of a file descriptor, a retry finds the name and syncs nothing.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use parking_lot::Mutex;

#[derive(Default)]
pub(crate) struct UnsyncedDirectories(Mutex<BTreeSet<PathBuf>>);

impl UnsyncedDirectories {
    /// Adds each directory that a write of `key` under `root` can change.
    pub(crate) fn add_parents(&self, root: &Path, key: &str) {
        self.0.lock().extend(Path::new(key).ancestors().skip(1).map(|parent| root.join(parent)));
    }

    /// Holds the lock throughout, so that no other writer returns before these are synced.
    pub(crate) fn sync_all(&self) -> io::Result<()> {
        let mut directories = self.0.lock();
        while let Some(directory) = directories.first() {
            match File::open(directory).and_then(|file| file.sync_all()) {
                Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
                _ => directories.pop_first(),
            };
        }
        Ok(())
    }
}
