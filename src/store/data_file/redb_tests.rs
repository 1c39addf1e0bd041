//! What this module assumes of redb's file format and I/O, checked against redb itself.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;
use redb::{
    BackendError, Database, ReadableDatabase, ReadableTable, StorageBackend, TableDefinition,
};

use super::backend::LEAF_TAG;
use super::pages::REDB_HEADER_BYTES;
use super::{DataFile, MAX_BLOCK_BYTES, WriteTxn};
use crate::env::BLOCK_SIZE;
use crate::error::Error;
use crate::journal::FORMAT_VERSION;
use crate::store::golden_tests::IDENTITY;
use crate::testing::SimDisk;

const TABLE: TableDefinition<u64, &[u8]> = TableDefinition::new("blocks");
const ROW_COUNT: u64 = 300;

/// A database file in memory, with the range of each read and write.
#[derive(Clone, Debug, Default)]
struct RecordingFile(Arc<Mutex<Recording>>);

#[derive(Debug, Default)]
struct Recording {
    bytes: Vec<u8>,
    reads: Vec<Range<usize>>,
    writes: Vec<Range<usize>>,
}

impl StorageBackend for RecordingFile {
    fn len(&self) -> Result<u64, BackendError> {
        Ok(self.0.lock().bytes.len() as u64)
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        let (file, range) = (&mut *self.0.lock(), offset as usize..offset as usize + out.len());
        out.copy_from_slice(&file.bytes[range.clone()]);
        file.reads.push(range);
        Ok(())
    }

    fn set_len(&self, length: u64) -> Result<(), BackendError> {
        self.0.lock().bytes.resize(length as usize, 0);
        Ok(())
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        Ok(())
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> Result<(), BackendError> {
        let (file, range) = (&mut *self.0.lock(), offset as usize..offset as usize + bytes.len());
        file.bytes[range.clone()].copy_from_slice(bytes);
        file.writes.push(range);
        Ok(())
    }
}

impl RecordingFile {
    fn open(&self) -> Database {
        Database::builder().set_cache_size(0).create_with_backend(self.clone()).unwrap()
    }

    /// Returns the file as a crash would leave it, with an empty recording.
    fn copy(&self) -> Self {
        let bytes = self.0.lock().bytes.clone();
        Self(Arc::new(Mutex::new(Recording { bytes, ..Recording::default() })))
    }

    /// Returns the pages that opening a copy with an integrity check reads.
    fn find_checked_pages(&self) -> BTreeSet<usize> {
        let copy = self.copy();
        let mut builder = Database::builder();
        builder.set_check_integrity_on_open(true);
        let _database = builder.create_with_backend(copy.clone()).unwrap();
        // redb also reads back the free pages that it has written.
        let Recording { reads, writes, .. } = &*copy.0.lock();
        &list_pages(reads) - &list_pages(writes)
    }
}

fn list_pages(ranges: &[Range<usize>]) -> BTreeSet<usize> {
    ranges
        .iter()
        .flat_map(|range| range.start / BLOCK_SIZE..range.end.div_ceil(BLOCK_SIZE))
        .collect()
}

fn write_rows(database: &Database, rows: Range<u64>, value: &[u8]) {
    let mut txn = database.begin_write().unwrap();
    txn.set_quick_repair(true);
    let mut table = txn.open_table(TABLE).unwrap();
    for row in rows {
        table.insert(row, value).unwrap();
    }
    drop(table);
    txn.commit().unwrap();
}

fn read_rows(database: &Database) -> Vec<(u64, Vec<u8>)> {
    let table = database.begin_read().unwrap().open_table(TABLE).unwrap();
    let rows = table.iter().unwrap().map(Result::unwrap);
    rows.map(|(key, value)| (key.value(), value.value().to_vec())).collect()
}

/// The database has free pages, because half of its rows were replaced by multi-page values.
fn create_database() -> (RecordingFile, Database) {
    let file = RecordingFile::default();
    let database = file.open();
    write_rows(&database, 0..ROW_COUNT, &[1; MAX_BLOCK_BYTES]);
    write_rows(&database, 0..ROW_COUNT / 2, &[2; 2 * BLOCK_SIZE]);
    (file, database)
}

#[test]
fn every_access_is_within_the_header_or_covers_whole_later_pages() {
    let (file, database) = create_database();
    drop(database);
    file.open().check_integrity().unwrap();
    let Recording { reads, writes, .. } = &*file.0.lock();
    for Range { start, end } in reads.iter().chain(writes) {
        let is_whole_pages =
            *start >= BLOCK_SIZE && start % BLOCK_SIZE == 0 && end % BLOCK_SIZE == 0;
        assert!(*end <= REDB_HEADER_BYTES || is_whole_pages, "{start}..{end}");
    }
}

#[test]
fn max_block_bytes_is_the_largest_value_that_fits_one_page() {
    let count_pages = |value_bytes| {
        let database = RecordingFile::default().open();
        write_rows(&database, 0..1, &vec![1; value_bytes]);
        database.begin_write().unwrap().stats().unwrap().allocated_pages()
    };
    let one_page = count_pages(1);
    assert_eq!([MAX_BLOCK_BYTES, MAX_BLOCK_BYTES + 1].map(count_pages), [one_page, one_page + 1]);
}

#[test]
fn a_page_of_the_leaf_tag_and_zeros_is_a_leaf_with_no_rows() {
    let file = RecordingFile::default();
    write_rows(&file.open(), 0..1, &[1; MAX_BLOCK_BYTES]);
    let database = file.open();
    write_rows(&database, 1..2, &[2; MAX_BLOCK_BYTES]);
    write_rows(&database, 2..3, &[3; MAX_BLOCK_BYTES]);
    for page in file.0.lock().bytes.chunks_mut(BLOCK_SIZE).filter(|page| page.ends_with(&[2; 100]))
    {
        assert_eq!(page[0], LEAF_TAG);
        page[1..].fill(0);
    }
    assert_eq!(Vec::from_iter(read_rows(&database).into_iter().map(|(key, _)| key)), [0, 2]);
}

#[test]
fn a_commit_overwrites_no_page_of_the_previous_one() {
    let (file, database) = create_database();
    for round in 0..4 {
        let used_pages = file.find_checked_pages();
        file.0.lock().writes.clear();
        write_rows(&database, 0..ROW_COUNT, &[round; 100]);
        let writes = &file.0.lock().writes;
        // What follows the last write of the header is not part of the commit.
        let commit_end = writes.iter().rposition(|range| range.start == 0).unwrap();
        assert!(list_pages(&writes[..commit_end]).is_disjoint(&used_pages), "round {round}");
    }
}

#[test]
fn only_the_pages_that_an_integrity_check_reads_or_the_last_commit_wrote_are_needed() {
    let (file, database) = create_database();
    file.0.lock().writes.clear();
    write_rows(&database, 0..1, &[4; 100]);
    let (expected, checked_pages) = (read_rows(&database), file.find_checked_pages());
    let used_pages = &checked_pages | &list_pages(&file.0.lock().writes);
    let mut erased_pages = 0;
    for (number, page) in file.0.lock().bytes.chunks_mut(BLOCK_SIZE).enumerate() {
        if !used_pages.contains(&number) && page != [0; BLOCK_SIZE] {
            page.fill(0);
            erased_pages += 1;
        }
    }
    assert!(erased_pages >= ROW_COUNT / 4);

    // Neither the running instance nor a recovery may read an erased page before rewriting it.
    let copy = file.copy();
    for (file, mut database) in [(&file, database), (&copy, copy.open())] {
        file.0.lock().reads.clear();
        file.0.lock().writes.clear();
        assert!(read_rows(&database) == expected);
        for _ in 0..3 {
            write_rows(&database, 0..ROW_COUNT, &[3; 100]);
        }
        database.check_integrity().unwrap();
        let Recording { reads, writes, .. } = &*file.0.lock();
        assert!(list_pages(reads).is_subset(&(&used_pages | &list_pages(writes))));
    }
}

#[test]
fn every_block_of_one_page_is_found_without_redb_in_each_snapshot() {
    let (disk, path) = (SimDisk::new(0), Path::new("index"));
    disk.write(path, []);
    let mut data_file =
        DataFile::create(disk.open_file(path), path, (IDENTITY, FORMAT_VERSION), 1 << 20).unwrap();
    // The names fill several leaves of the tree of tables.
    let names = Vec::from_iter((0..32).map(|index| format!("{index:0>100}")));
    let (mut rng, mut models) = (fastrand::Rng::with_seed(1), vec![BTreeMap::new(); names.len()]);
    let mut snapshots = Vec::new();
    for round in 0..6 {
        let write_tables = |txn: &WriteTxn<'_>| {
            for (index, (name, model)) in names.iter().zip(&mut models).enumerate() {
                let (first, block_count) = (round * 1000, if index == 0 { 400 } else { 3 });
                let mut writer = txn.open_blocks(name, first)?;
                for number in first..first + block_count {
                    let length = [rng.usize(..1000), MAX_BLOCK_BYTES, 5000][rng.usize(..21) / 10];
                    model.insert(number, vec![rng.u8(..); length]);
                }
                writer.append(model.range(first..).map(|(_, block)| &block[..]))?;
                let deleted = first.saturating_sub(900)..first.saturating_sub(700);
                model.retain(|number, _| !deleted.contains(number));
                writer.delete_range(deleted)?;
            }
            Ok(())
        };
        data_file.commit(write_tables).and_then(|()| data_file.sync_commit()).unwrap();
        snapshots.push((data_file.snapshot().unwrap(), models.clone()));
        // Later commits reuse the cached pages of a dropped snapshot.
        snapshots.drain(..snapshots.len().saturating_sub(2));
        for (snapshot, models) in &snapshots {
            for (name, model) in names.iter().zip(models) {
                let tree = snapshot.open_blocks(name).unwrap().tree.unwrap();
                for number in (0..=round).flat_map(|round| round * 1000..round * 1000 + 401) {
                    let expected = model.get(&number).filter(|block| block.len() < BLOCK_SIZE);
                    let block = tree.find_block(&snapshot.backend, number).unwrap();
                    assert!(block.as_deref() == expected.map(Vec::as_slice), "block {number}");
                }
            }
        }
    }

    let blocks = data_file.snapshot().unwrap().open_blocks(&names[0]).unwrap();
    data_file.close().unwrap();
    assert!(matches!(blocks.get_required(0), Err(Error::Closed)));
}
