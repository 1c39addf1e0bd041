//! Tables of blocks, by block number, and of blobs, by key. Each is a redb table.

use std::fmt;
use std::ops::{Bound, Range};
use std::sync::Arc;

use redb::{Key, ReadableTable, ReadableTableMetadata, TableDefinition, TableError};

use super::backend::{Backend, MapRedbError};
use super::btree::{BlockRef, BlockTree, LEAF_HEADER_BYTES, TableDirectory};
use crate::env::BLOCK_SIZE;
use crate::error::{Error, Result};

/// The largest block that fits in one page, with its number and redb's page header.
pub(in crate::store) const MAX_BLOCK_BYTES: usize = BLOCK_SIZE - 16;

/// What redb stores in a leaf for each row, which for a block includes its number.
const ROW_OVERHEAD_BYTES: usize = 12;

/// Estimates the share of redb's pages that a row of `row_bytes` takes, among others of its size.
/// A row that does not fit in one page gets a power of two of them.
pub(in crate::store) fn estimate_disk_bytes(row_bytes: usize) -> u64 {
    let stored_bytes = row_bytes + ROW_OVERHEAD_BYTES;
    match (BLOCK_SIZE - LEAF_HEADER_BYTES) / stored_bytes {
        0 => (stored_bytes + LEAF_HEADER_BYTES).next_power_of_two() as u64,
        rows_per_page => (BLOCK_SIZE / rows_per_page) as u64,
    }
}

type Bytes = &'static [u8];

pub(in crate::store) type BlobTable = Table<Bytes>;

/// One committed state of the data file. A table that does not exist reads as empty.
pub(in crate::store) struct Snapshot {
    pub(super) txn: redb::ReadTransaction,
    pub(super) directory: Option<TableDirectory>,
    pub(super) backend: Arc<Backend>,
}

impl Snapshot {
    pub(in crate::store) fn open_blocks(&self, table_name: &str) -> Result<BlockTable> {
        let table = self.open_table(table_name)?;
        let directory = self.directory.filter(|_| table.len > 0);
        let find_tree = |directory: TableDirectory| directory.find_table(&self.backend, table_name);
        Ok(BlockTable { tree: directory.map_or(Ok(None), find_tree)?, table })
    }

    pub(in crate::store) fn open_blobs(&self, table_name: &str) -> Result<BlobTable> {
        self.open_table(table_name)
    }

    /// The current length of the file.
    pub(in crate::store) fn file_bytes(&self) -> u64 {
        self.backend.pages.file_bytes()
    }

    fn open_table<K: Key>(&self, table_name: &str) -> Result<Table<K>> {
        let table = match self.txn.open_table(TableDefinition::new(table_name)) {
            Err(TableError::TableDoesNotExist(_)) => None,
            table => Some(table.map_redb_error(&self.backend)?),
        };
        let len =
            table.as_ref().map_or(Ok(0), |table| table.len()).map_redb_error(&self.backend)?;
        let root_corruption = self.backend.take_corruption();
        Ok(Table {
            name: table_name.into(),
            table,
            len,
            root_corruption,
            backend: self.backend.clone(),
        })
    }
}

/// A read-only table of a [`Snapshot`].
pub(in crate::store) struct Table<K: Key + 'static> {
    name: Box<str>,
    table: Option<redb::ReadOnlyTable<K, Bytes>>,
    len: u64,
    /// The error of the table's root page, if that page was skipped as corrupt.
    root_corruption: Option<Error>,
    backend: Arc<Backend>,
}

impl<K: Key> Table<K> {
    pub(in crate::store) fn len(&self) -> u64 {
        self.len
    }

    pub(in crate::store) fn check_row_count(&self, expected: u64) -> Result<()> {
        let found = self.len;
        (found == expected)
            .ok_or_else(|| self.malformed(format_args!("found {found} rows, expected {expected}")))
    }

    /// Reports `problem` in this table.
    #[cold]
    pub(in crate::store) fn malformed(&self, problem: fmt::Arguments<'_>) -> Error {
        Error::Malformed(format!("index table {:?}: {problem}", self.name))
    }

    /// Calls `read` with the value of `key`, if there is one.
    #[inline]
    pub(in crate::store) fn get<T>(
        &self,
        key: K::SelfType<'_>,
        read: impl FnOnce(&[u8]) -> T,
    ) -> Result<Option<T>> {
        let Some(table) = &self.table else { return Ok(None) };
        Ok(table.get(key).map_redb_error(&self.backend)?.map(|value| read(value.value())))
    }

    /// Reads a row that must exist. Returns `None` only if a corrupt page has been skipped.
    #[inline]
    pub(in crate::store) fn get_required<T>(
        &self,
        key: K::SelfType<'_>,
        read: impl FnOnce(&[u8]) -> T,
    ) -> Result<Option<T>>
    where
        for<'a> K::SelfType<'a>: Copy,
    {
        match self.get(key, read)? {
            None if self.backend.last_corruption().is_none() => {
                Err(self.malformed(format_args!("row {key:?} is listed, but is missing")))
            }
            found => Ok(found),
        }
    }

    /// The reason why [`get_required`](Self::get_required) has just returned `None`.
    pub(in crate::store) fn last_corruption(&self) -> Error {
        self.root_corruption
            .clone()
            .or_else(|| self.backend.last_corruption())
            .unwrap_or_else(|| self.malformed(format_args!("a listed row is missing")))
    }
}

/// A read-only table of blocks.
pub(in crate::store) struct BlockTable {
    pub(in crate::store) table: Table<u64>,
    /// The same B-tree, which is read without redb.
    pub(super) tree: Option<BlockTree>,
}

impl BlockTable {
    /// Reads a block that must exist. Returns `None` only if a corrupt page has been skipped.
    #[inline]
    pub(in crate::store) fn get_required(&self, number: u64) -> Result<Option<BlockRef>> {
        if let Some(tree) = &self.tree
            && let Some(block) = tree.find_block(&self.table.backend, number)?
        {
            return Ok(Some(block));
        }
        self.read_through_redb(number)
    }

    #[cold]
    fn read_through_redb(&self, number: u64) -> Result<Option<BlockRef>> {
        self.table.get_required(number, |bytes| bytes.into())
    }

    /// Reports that block `number` does not hold what is `expected`.
    #[cold]
    pub(in crate::store) fn malformed(&self, number: u64, expected: &str) -> Error {
        self.table.malformed(format_args!("block {number}: expected {expected}"))
    }
}

/// The changes of one [`DataFile::commit`](super::DataFile::commit).
pub(in crate::store) struct WriteTxn<'a> {
    pub(super) txn: redb::WriteTransaction,
    pub(super) backend: &'a Backend,
}

impl WriteTxn<'_> {
    /// Opens a block table, all of whose block numbers are below `next_number`.
    pub(in crate::store) fn open_blocks(
        &self,
        table_name: &str,
        next_number: u64,
    ) -> Result<BlockWriter<'_>> {
        Ok(BlockWriter { table: self.open_table(table_name)?, next_number, backend: self.backend })
    }

    /// Puts each blob that has a value, and deletes each that has `None`. The keys must be sorted
    /// and unique. Returns the change in the table's estimated disk space.
    pub(in crate::store) fn write_blobs<'a>(
        &self,
        table_name: &str,
        changes: impl IntoIterator<Item = (&'a [u8], Option<&'a [u8]>)>,
    ) -> Result<i64> {
        let estimate_size =
            |key: &[u8], value: &[u8]| estimate_disk_bytes(key.len() + value.len()).cast_signed();
        let (mut added_bytes, mut removed_bytes) = (0, 0);
        let changes = changes.into_iter().inspect(|(key, value)| {
            added_bytes += value.map_or(0, |value| estimate_size(key, value));
        });
        let mut changes = changes.peekable();
        if changes.peek().is_none() {
            return Ok(0);
        }
        let mut table = self.open_table::<Bytes>(table_name)?;
        let last_key =
            table.last().map_redb_error(self.backend)?.map(|(key, _)| key.value().to_vec());
        while let Some((key, value)) = changes.next_if(|(key, _)| Some(*key) <= last_key.as_deref())
        {
            let previous = match value {
                Some(value) => table.insert(key, value),
                None => table.remove(key),
            };
            let previous = previous.map_redb_error(self.backend)?;
            removed_bytes += previous.map_or(0, |value| estimate_size(key, value.value()));
        }
        let new_rows = changes.filter_map(|(key, value)| Some((key, value?)));
        append_rows(&mut table, new_rows).map_redb_error(self.backend)?;
        Ok(added_bytes - removed_bytes)
    }

    fn open_table<K: Key>(&self, table_name: &str) -> Result<redb::Table<'_, K, Bytes>> {
        self.txn.open_table(TableDefinition::new(table_name)).map_redb_error(self.backend)
    }
}

/// A writable block table, which numbers blocks consecutively as they are appended.
pub(in crate::store) struct BlockWriter<'a> {
    table: redb::Table<'a, u64, Bytes>,
    next_number: u64,
    backend: &'a Backend,
}

impl BlockWriter<'_> {
    pub(in crate::store) fn next_number(&self) -> u64 {
        self.next_number
    }

    pub(in crate::store) fn yield_if_due(&self) {
        self.backend.pages.file.yield_if_due();
    }

    pub(in crate::store) fn append<'a>(
        &mut self,
        blocks: impl Iterator<Item = &'a [u8]>,
    ) -> Result<()> {
        let rows = blocks.map(|block| {
            let number = self.next_number;
            self.next_number += 1;
            (number, block)
        });
        append_rows(&mut self.table, rows).map_redb_error(self.backend)
    }

    pub(in crate::store) fn delete_range(&mut self, numbers: Range<u64>) -> Result<()> {
        let should_retain = |_, _: &_| {
            self.backend.pages.file.yield_if_due();
            false
        };
        self.table.retain_in(numbers, should_retain).map_redb_error(self.backend)
    }
}

/// Adds `rows` after the last key, which is faster than inserting them and fills each page.
fn append_rows<'a, K: Key>(
    table: &mut redb::Table<'_, K, Bytes>,
    rows: impl Iterator<Item = (K::SelfType<'a>, &'a [u8])>,
) -> Result<(), redb::Error> {
    let mut cursor = seek_to_end(table)?;
    for (key, value) in rows {
        cursor.insert_before(key, value)?;
    }
    Ok(cursor.close()?)
}

fn seek_to_end<'a, K: Key>(
    table: &'a mut redb::Table<'_, K, Bytes>,
) -> redb::Result<redb::CursorMut<'a, K, Bytes>> {
    table.upper_bound_mut(Bound::<K::SelfType<'_>>::Unbounded)
}
