//! The entries of one directory: the visible ones, and those that a power failure would leave.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use fastrand::Rng;
use parking_lot::Mutex;

use super::contents::Contents;
use super::faults::PersistenceModel;

/// A file, which lives for as long as a name or a handle refers to it.
pub(super) type Inode = Arc<Mutex<FileNode>>;

pub(super) struct FileNode {
    /// The file's latest name, so that faults follow an open file through a rename.
    pub(super) path: PathBuf,
    pub(super) contents: Contents,
}

type Names = BTreeMap<PathBuf, Inode>;

#[derive(Default)]
pub(super) struct SimDirectory {
    names: Names,
    durable: Names,
    unsynced: Vec<Change>,
}

enum Change {
    /// A creation or a rename: `path` becomes the file's only name.
    SetName {
        path: PathBuf,
        file: Inode,
        replaced: Option<Inode>,
    },
    Remove {
        path: PathBuf,
        file: Inode,
    },
}

impl SimDirectory {
    pub(super) fn files(&self) -> impl Iterator<Item = (&PathBuf, &Inode)> {
        self.names.iter()
    }

    pub(super) fn get(&self, path: &Path) -> Option<&Inode> {
        self.names.get(path)
    }

    pub(super) fn get_or_create(&mut self, path: &Path) -> Inode {
        self.get(path).cloned().unwrap_or_else(|| {
            let node = FileNode { path: PathBuf::new(), contents: Contents::default() };
            let file = Arc::new(Mutex::new(node));
            self.set_name(path, file.clone());
            file
        })
    }

    pub(super) fn rename(&mut self, from: &Path, to: &Path) -> io::Result<()> {
        let file = self.names.remove(from).ok_or(ErrorKind::NotFound)?;
        self.set_name(to, file);
        Ok(())
    }

    pub(super) fn remove(&mut self, path: &Path) -> io::Result<()> {
        let (path, file) = self.names.remove_entry(path).ok_or(ErrorKind::NotFound)?;
        self.unsynced.push(Change::Remove { path, file });
        Ok(())
    }

    pub(super) fn sync(&mut self) {
        for change in self.unsynced.drain(..) {
            change.apply(&mut self.durable);
        }
    }

    pub(super) fn crash(&mut self, model: PersistenceModel, rng: &mut Rng) {
        if !self.unsynced.is_empty() {
            let model = model.choose_variant(rng);
            self.unsynced.retain(|_| model.should_persist(rng));
            self.sync();
            self.names.clone_from(&self.durable);
        }
        for (path, file) in &self.names {
            let mut file = file.lock();
            file.path.clone_from(path);
            file.contents.crash(model, rng);
        }
    }

    fn set_name(&mut self, path: &Path, file: Inode) {
        file.lock().path = path.to_owned();
        let replaced = self.names.insert(path.to_owned(), file.clone());
        self.unsynced.push(Change::SetName { path: path.to_owned(), file, replaced });
    }
}

impl Change {
    /// If an earlier change was lost, the name may belong to a file that this change did not
    /// target. In that case this change is lost too.
    fn apply(self, names: &mut Names) {
        match self {
            Self::SetName { path, file, replaced } => {
                let is_replaced =
                    |existing| replaced.is_some_and(|old| Arc::ptr_eq(existing, &old));
                if names.get(&path).is_none_or(is_replaced) {
                    names.retain(|_, other| !Arc::ptr_eq(other, &file));
                    names.insert(path, file);
                }
            }
            Self::Remove { path, file } => {
                if names.get(&path).is_some_and(|existing| Arc::ptr_eq(existing, &file)) {
                    names.remove(&path);
                }
            }
        }
    }
}
