//! A snapshot of a store's files on a simulated disk, which tests compare, corrupt and reopen.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use onceward::Error;
use onceward::testing::Sim;

use crate::support::{BLOCK_SIZE, DIR, INDEX, RESERVE, row_label};

#[derive(Clone, PartialEq, Eq)]
pub struct Image(pub BTreeMap<PathBuf, Vec<u8>>);

impl Image {
    /// Copies the store's files. If the store is open, they are as a process kill would leave them.
    pub fn capture(sim: &Sim) -> Self {
        let paths = sim.disk().files().into_iter().filter(|path| path.starts_with(DIR));
        // The reserve has no contents, and a store opens without it.
        let paths = paths.filter(|path| path != RESERVE);
        Self(paths.map(|path| (path.clone(), sim.disk().read(path).unwrap())).collect())
    }

    /// Returns a new simulation whose disk holds these files.
    pub fn boot(&self) -> Sim {
        let sim = Sim::new(0);
        for (path, bytes) in &self.0 {
            sim.disk().write(path, bytes);
        }
        sim
    }

    pub fn file_mut(&mut self, path: impl AsRef<Path>) -> &mut Vec<u8> {
        self.0.get_mut(path.as_ref()).unwrap()
    }

    /// Returns a copy with one bit flipped in the byte at `offset` of `path`.
    pub fn with_flipped_bit(&self, path: impl AsRef<Path>, offset: usize) -> Self {
        let mut copy = self.clone();
        copy.file_mut(path)[offset] ^= 0x10;
        copy
    }

    pub fn index_block_count(&self) -> usize {
        self.0[Path::new(INDEX)].len() / BLOCK_SIZE
    }

    /// Returns the paths of the journal's segments, in order.
    pub fn segment_paths(&self) -> Vec<PathBuf> {
        let is_segment = |path: &&PathBuf| path.to_string_lossy().contains("journal-0");
        self.0.keys().filter(is_segment).cloned().collect()
    }

    /// Returns the offset of the first occurrence of `needle` in `path`.
    pub fn find(&self, path: impl AsRef<Path>, needle: &[u8]) -> Option<usize> {
        self.0[path.as_ref()].windows(needle.len()).position(|bytes| bytes == needle)
    }

    /// Returns the segment and the offset of the group whose first commit wrote `row`.
    pub fn find_group(&self, row: u64) -> (PathBuf, usize) {
        let find_in_segment = |path: PathBuf| {
            let offset = self.find(&path, &row_label(row))?;
            Some((path, offset / BLOCK_SIZE * BLOCK_SIZE))
        };
        self.segment_paths().into_iter().find_map(find_in_segment).unwrap()
    }

    /// Returns the error with which opening fails. Asserts that `verify` fails with the same error,
    /// and that neither changes a file.
    #[track_caller]
    pub fn expect_open_error(&self) -> Error {
        let sim = self.boot();
        let error = sim.builder(DIR).open().expect_err("the store opened");
        assert_eq!(sim.builder(DIR).verify().unwrap_err().to_string(), error.to_string());
        assert!(Self::capture(&sim) == *self, "a file changed although opening failed: {error}");
        error
    }
}
