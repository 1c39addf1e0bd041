//! Copying a snapshot of a store into a new directory.

use std::io::ErrorKind;
use std::path::Path;
use std::sync::Arc;

use super::bulk_loader::BulkLoader;
use crate::env::{Directory, Env};
use crate::error::{Error, Result};
use crate::journal::Identity;
use crate::keyspaces::{DEDUP, INDEX_ENTRIES, QUEUE_LOG, SCHEMA};
use crate::store::key::Keyspace;
use crate::store::lsm::Index;
use crate::store::open::{self, PARTIAL_DATA_FILE};
use crate::store::txn::Txn;
use crate::store::{Store, StoreOptions, SyncMode};

/// The directory that `mkfs` creates at the root of a new volume.
const LOST_AND_FOUND: &str = "lost+found";

impl Store {
    /// Copies the rows of one snapshot, so the copy contains no deleted or overwritten data.
    ///
    /// The rows of `SCHEMA` and `INDEX_ENTRIES` can outlive the data that they refer to, so
    /// `copy_schema` chooses which of them to add.
    pub(crate) fn backup(
        &self,
        output_directory: &Path,
        copy_schema: impl FnOnce(&Txn, &mut BulkLoader<'_>) -> Result<()>,
    ) -> Result<()> {
        self.check_health()?;
        let snapshot = self.read_latest();
        self.journal.wait(snapshot.seqno(), SyncMode::Flusher)?;
        // Read after the snapshot is taken, so that the format covers every row in it.
        let format = self.journal.segments().format();
        write_copy(&self.env, output_directory, &snapshot, format, self.options, |loader| {
            copy_rows(&snapshot, loader, copy_schema)
        })
    }
}

/// Adds the rows of `source` other than its deduplication records. See [`Store::backup`].
pub(in crate::store) fn copy_rows(
    source: &Txn,
    loader: &mut BulkLoader<'_>,
    copy_schema: impl FnOnce(&Txn, &mut BulkLoader<'_>) -> Result<()>,
) -> Result<()> {
    for keyspace in Keyspace::all() {
        if !keyspace.is_clustered()
            && ![DEDUP, QUEUE_LOG, SCHEMA, INDEX_ENTRIES].contains(&keyspace)
        {
            loader.copy_keyspace(source, keyspace)?;
        }
    }
    copy_schema(source, loader)?;
    loader.copy_clustered_keyspaces(source)
}

/// Creates a store in `output_directory`, which must be empty or missing. It has the sequence number,
/// the floor and the deduplication records of `source`, and the rows that `load_rows` adds.
pub(super) fn write_copy(
    env: &Env,
    output_directory: &Path,
    source: &Txn,
    format: u32,
    options: StoreOptions,
    load_rows: impl FnOnce(&mut BulkLoader<'_>) -> Result<()>,
) -> Result<()> {
    let (directory, _lock) = Directory::create(&*env.disk, output_directory)?;
    if directory.list()?.iter().any(|name| name != LOST_AND_FOUND) {
        let cause = ErrorKind::DirectoryNotEmpty.into();
        return Err(Error::io("copy the store into", output_directory)(cause));
    }
    let identity = Identity::generate(env);
    open::create_store(
        &Arc::new(directory),
        PARTIAL_DATA_FILE,
        (identity, format),
        options,
        |index| fill_index(index, source, options, load_rows),
    )
}

/// Gives the empty `index` the contents that [`write_copy`] describes.
pub(in crate::store) fn fill_index(
    index: &mut Index,
    source: &Txn,
    options: StoreOptions,
    load_rows: impl FnOnce(&mut BulkLoader<'_>) -> Result<()>,
) -> Result<()> {
    let mut loader =
        BulkLoader::new(index, source.seqno(), source.floor()?, options.checkpoint_bytes)?;
    loader.copy_keyspace(source, DEDUP)?;
    load_rows(&mut loader)?;
    loader.flush()
}
