//! Loading rows into the index of a new store, in batches of bounded size.

use crate::error::{Error, Result};
use crate::message::Timestamp;
use crate::store::SeqNo;
use crate::store::key::{Direction, KeyRange, Keyspace};
use crate::store::lsm::{DedupRetention, Index, LogChanges, Manifest};
use crate::store::queue_log::LogPosition;
use crate::store::row_buffer::RowBuffer;
use crate::store::txn::Txn;

/// Writes the rows of a copy. They may be added in any order, but their keys must be unique.
pub(crate) struct BulkLoader<'a> {
    index: &'a mut Index,
    /// The rows that are not in the index yet.
    rows: RowBuffer,
    max_batch_bytes: usize,
    /// Reused for each row.
    value_buffer: Vec<u8>,
}

impl<'a> BulkLoader<'a> {
    /// Starts a copy that represents the commits up to `seqno`.
    pub(super) fn new(
        index: &'a mut Index,
        seqno: SeqNo,
        floor: Timestamp,
        max_batch_bytes: u64,
    ) -> Result<Self> {
        index.install_manifest(Manifest::for_copy(seqno, DedupRetention::with_floor(floor)))?;
        Ok(Self {
            index,
            rows: RowBuffer::default(),
            max_batch_bytes: max_batch_bytes as usize,
            value_buffer: Vec::new(),
        })
    }

    /// Adds a row. `write_value` is called with an empty buffer.
    pub(crate) fn put(&mut self, key: &[u8], write_value: impl FnOnce(&mut Vec<u8>)) -> Result<()> {
        self.value_buffer.clear();
        write_value(&mut self.value_buffer);
        self.rows.push(key, &self.value_buffer);
        if self.rows.memory_bytes() < self.max_batch_bytes { Ok(()) } else { self.flush() }
    }

    /// Adds every row that `source` has in `keyspace`. Expired deduplication records are dropped as
    /// their batch is written.
    pub(crate) fn copy_keyspace(&mut self, source: &Txn, keyspace: Keyspace) -> Result<()> {
        self.copy_range(source, KeyRange::prefix(&keyspace.key()))
    }

    pub(crate) fn copy_range(&mut self, source: &Txn, range: KeyRange) -> Result<()> {
        for row in source.scan(range) {
            let row = row?;
            self.put(&row.key, |out| *out = row.value)?;
        }
        Ok(())
    }

    /// Adds every row of the clustered keyspaces. Those in the queue log are copied in its order,
    /// because following their locators would read and write it at random.
    pub(super) fn copy_clustered_keyspaces(&mut self, source: &Txn) -> Result<()> {
        let (mut log_row_count, mut locator_count) = (0_u64, 0_u64);
        for row in source.scan_checkpointed_log() {
            let row = row?;
            self.put(&row.key, |out| *out = row.value)?;
            log_row_count += 1;
        }
        let mut copy_unless_locator = |key: &[u8], value: &[u8]| {
            let is_locator = LogPosition::from_locator(value).is_some();
            locator_count += u64::from(is_locator);
            if is_locator { Ok(()) } else { self.put(key, |out| out.extend_from_slice(value)) }
        };
        for keyspace in Keyspace::all().filter(|keyspace| keyspace.is_clustered()) {
            let mut scan = source.scan(KeyRange::prefix(&keyspace.key()));
            while let Some(result) = scan.read_next(Direction::Forward, &mut copy_unless_locator) {
                result?;
            }
        }
        (log_row_count == locator_count).ok_or_else(|| {
            Error::Malformed(format!(
                "a scan found {log_row_count} queue log rows, expected {locator_count}"
            ))
        })
    }

    pub(super) fn flush(&mut self) -> Result<()> {
        let changes = self.rows.changes();
        self.index.checkpoint(changes, LogChanges::default(), self.index.recovery_point(), None)?;
        self.rows.clear();
        self.index.sync_commit().map(drop)
    }
}
