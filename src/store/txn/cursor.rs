//! Iterating in one direction over the rows that a transaction sees.
//!
//! Each log is merged with everything older: the immutable memtable with the LSM tree, then the
//! active memtable, then the write batch. A cursor holds no lock and no snapshot between calls.

use std::cmp::Ordering;

use super::Txn;
use crate::error::Result;
use crate::store::key::{Direction, KeyRange};
use crate::store::lsm::{LsmTree, TreeCursor};
use crate::store::memtable::{Change, LogView, Memtable, Overlap};
use crate::store::skip_cache::DeletedRows;
use crate::store::super_version::SuperVersion;

/// Puts are copied out of a log in batches. The first is small, for callers that need one row, and
/// each later one doubles in size.
pub(super) const MIN_BATCH_ROWS: usize = 2;
pub(super) const MAX_BATCH_ROWS: usize = 512;
const MAX_BATCH_BYTES: usize = 1 << 20;

/// What a cursor reads. Each call on one cursor must receive the same sources.
pub(super) struct Sources<'a> {
    pub(super) txn: &'a Txn,
    pub(super) super_version: &'a SuperVersion,
    pub(super) tree: &'a LsmTree,
}

#[derive(Clone, Copy)]
enum LogId {
    Immutable,
    Active,
    WriteBatch,
}

impl Sources<'_> {
    /// Returns `None` if the log does not exist. A memtable is locked while `read` runs.
    fn read_log<T>(&self, id: LogId, read: impl FnOnce(LogView<'_>) -> T) -> Option<T> {
        let memtable: &Memtable = match id {
            LogId::Immutable => self.super_version.immutable.as_ref()?,
            LogId::Active => &self.super_version.active,
            LogId::WriteBatch => return Some(read(self.txn.write_batch()?.changes())),
        };
        Some(read(memtable.read().as_of(self.txn.seqno())))
    }

    /// Returns the logs that are not in the LSM tree, oldest first.
    fn list_logs(&self) -> impl Iterator<Item = LogId> {
        let memtable_count = self.super_version.dirty_memtables().count();
        let memtables = [LogId::Active, LogId::Immutable].into_iter().take(memtable_count).rev();
        memtables.chain(self.txn.has_writes().then_some(LogId::WriteBatch))
    }
}

/// It has no current row until the first [`advance`](Self::advance).
pub(super) enum Cursor {
    Tree(TreeCursor),
    Log(Box<LogCursor>),
}

impl Cursor {
    /// `range` must not be empty. `batch_size` is that of the first batch from each log.
    pub(super) fn new(
        sources: &Sources<'_>,
        range: &KeyRange,
        direction: Direction,
        batch_size: usize,
    ) -> Self {
        let mut cursor = Self::Tree(TreeCursor::new(sources.tree, range.clone(), direction));
        for log_id in sources.list_logs() {
            let overlap = sources.read_log(log_id, |log| {
                if let LogId::WriteBatch = log_id {
                    log.set_base_snapshot(sources.txn.seqno());
                }
                log.find_overlap(range)
            });
            if let Some(overlap @ (Overlap::Puts | Overlap::PutsAndRemovals)) = overlap {
                cursor = Self::Log(Box::new(LogCursor {
                    log_id,
                    overlap,
                    direction,
                    older: cursor,
                    order: Ordering::Equal,
                    puts: PutBatch::default(),
                    unfetched: range.clone(),
                    is_fetched: false,
                    batch_size,
                }));
            }
        }
        cursor
    }

    #[inline]
    pub(super) fn advance(&mut self, sources: &Sources<'_>) -> Result<()> {
        match self {
            Self::Tree(cursor) => cursor.advance(sources.tree),
            Self::Log(cursor) => cursor.advance(sources),
        }
    }

    /// Makes the next row the first one from `bound`. See [`KeyRange::set_near_bound`].
    fn skip_to(&mut self, sources: &Sources<'_>, bound: &[u8]) {
        match self {
            Self::Tree(cursor) => cursor.skip_to(sources.tree, bound),
            Self::Log(cursor) => {
                cursor.older.skip_to(sources, bound);
                cursor.puts.clear();
                cursor.unfetched.set_near_bound(bound, cursor.direction);
                (cursor.order, cursor.is_fetched) = (Ordering::Equal, false);
            }
        }
    }

    /// Returns the innermost cursor that has the current row.
    #[inline]
    fn find_current(&self) -> &Self {
        let mut current = self;
        while let Self::Log(cursor) = current
            && cursor.order.is_gt()
        {
            current = &cursor.older;
        }
        current
    }

    #[inline]
    pub(super) fn key(&self) -> Option<&[u8]> {
        match self.find_current() {
            Self::Tree(cursor) => cursor.key(),
            Self::Log(cursor) => cursor.puts.current().map(|(key, _)| key),
        }
    }

    /// See [`TreeCursor::read_row`].
    #[inline]
    pub(super) fn read_row<'a>(
        &'a self,
        sources: &Sources<'_>,
        buffer: &'a mut Vec<u8>,
    ) -> Result<Option<(&'a [u8], &'a [u8])>> {
        match self.find_current() {
            Self::Tree(cursor) => cursor.read_row(sources.tree, buffer),
            Self::Log(cursor) => Ok(cursor.puts.current()),
        }
    }
}

/// Merges the live puts of one log with the older rows that the log has not removed.
pub(super) struct LogCursor {
    log_id: LogId,
    overlap: Overlap,
    direction: Direction,
    older: Cursor,
    /// How the current put compares with the current row of `older`, in scan order.
    order: Ordering,
    puts: PutBatch,
    unfetched: KeyRange,
    /// Whether `unfetched` is known to have no put.
    is_fetched: bool,
    batch_size: usize,
}

impl LogCursor {
    fn advance(&mut self, sources: &Sources<'_>) -> Result<()> {
        if self.order.is_ge() {
            self.older.advance(sources)?;
            if self.overlap == Overlap::PutsAndRemovals {
                self.skip_removed_rows(sources)?;
            }
        }
        if self.order.is_le() {
            self.puts.current_index += 1;
            while self.puts.current().is_none() && !self.is_fetched {
                self.fetch_puts(sources);
            }
        }
        self.order = match (self.puts.current(), self.older.key()) {
            (None, _) => Ordering::Greater,
            (Some(_), None) => Ordering::Less,
            (Some((key, _)), Some(older_key)) => self.direction.compare(key, older_key),
        };
        Ok(())
    }

    /// Advances `older` to a row that this log has not removed.
    fn skip_removed_rows(&mut self, sources: &Sources<'_>) -> Result<()> {
        let (log_id, direction, mut deleted) =
            (self.log_id, self.direction, DeletedRows::default());
        while let Some(key) = self.older.key() {
            match sources.read_log(log_id, |log| log.try_is_removed(key)) {
                Some(None) => continue,
                Some(Some(true)) => {}
                Some(Some(false)) | None => break,
            }
            let search =
                || sources.read_log(log_id, |log| log.find_resume_bound(key, direction))?;
            if let Some(bound) = deleted.push(key).then(search).flatten() {
                self.older.skip_to(sources, &bound);
            }
            self.older.advance(sources)?;
        }
        if let Some(range) = deleted.finish(self.older.key(), &self.unfetched, direction) {
            sources.read_log(log_id, |log| log.cache_removed_range(range));
        }
        Ok(())
    }

    /// Replaces `puts` with the next batch, which is empty if the log is still being indexed.
    fn fetch_puts(&mut self, sources: &Sources<'_>) {
        let Self { puts, unfetched, .. } = self;
        puts.clear();
        let add_put = |Change { key, value }: Change<'_>| {
            puts.push(key, value.unwrap_or_default());
            puts.row_bounds.len() < self.batch_size && puts.bytes.len() < MAX_BATCH_BYTES
        };
        self.is_fetched = sources
            .read_log(self.log_id, |log| log.visit_puts(unfetched, self.direction, add_put))
            .unwrap_or(true);
        self.batch_size = self.batch_size.max(2 * puts.row_bounds.len()).min(MAX_BATCH_ROWS);
    }
}

/// Keys and values in one buffer.
#[derive(Default)]
struct PutBatch {
    bytes: Vec<u8>,
    /// For each row, the offsets in `bytes` of its key, its value and its end.
    row_bounds: Vec<[usize; 3]>,
    current_index: usize,
}

impl PutBatch {
    fn clear(&mut self) {
        self.bytes.clear();
        self.row_bounds.clear();
        self.current_index = 0;
    }

    fn push(&mut self, key: &[u8], value: &[u8]) {
        let start = self.bytes.len();
        self.bytes.reserve(key.len() + value.len());
        self.bytes.extend_from_slice(key);
        self.bytes.extend_from_slice(value);
        self.row_bounds.push([start, start + key.len(), self.bytes.len()]);
    }

    #[inline]
    fn current(&self) -> Option<(&[u8], &[u8])> {
        let &[start, value_start, end] = self.row_bounds.get(self.current_index)?;
        Some((&self.bytes[start..value_start], &self.bytes[value_start..end]))
    }
}
