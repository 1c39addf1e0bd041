//! A mock `SegmentManager` that records the order of writes, and can fail one of them.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use loom::sync::atomic::AtomicBool;

use super::{Position, SALT, SeqNo};
use crate::error::{Error, Result};
use crate::journal::group::Header;

pub(super) struct SegmentManager {
    log: SharedWriteLog,
    /// The index of the write that fails.
    failing_write: Option<u32>,
    /// A loom atomic, so that other threads can run during a write. Accesses are relaxed, so that
    /// they add no synchronization.
    is_busy: AtomicBool,
}

/// The mutex is not loom's, so that reading the log does not affect the schedule.
pub(super) type SharedWriteLog = Arc<parking_lot::Mutex<WriteLog>>;

#[derive(Default)]
pub(super) struct WriteLog {
    /// The last sequence number whose write has started.
    pub(super) started: SeqNo,
    /// The last sequence number whose write has succeeded.
    pub(super) synced: SeqNo,
    write_count: u32,
    end: Position,
}

impl SegmentManager {
    pub(super) fn new(log: &SharedWriteLog, failing_write: Option<u32>) -> Self {
        Self { log: log.clone(), failing_write, is_busy: AtomicBool::new(false) }
    }

    pub(super) fn write_and_sync(&self, position: Position, blocks: &[u8]) -> Result<()> {
        let was_busy = self.is_busy.swap(true, Ordering::Relaxed);
        assert!(!was_busy, "write at {position} during another write or after close");
        let header = Header::parse(blocks, SALT, position).expect("a valid group header");
        let mut log = self.log.lock();
        assert_eq!(log.started, log.synced, "write after a failed write");
        assert_eq!((position, header.first_seqno()), (log.end, log.synced.next()), "out of order");
        let should_fail = self.failing_write == Some(log.write_count);
        log.started = SeqNo(header.next_seqno().0 - 1);
        (log.write_count, log.end) = (log.write_count + 1, position + header.disk_bytes());
        drop(log);

        self.is_busy.swap(false, Ordering::Relaxed);
        if should_fail {
            return Err(Error::io("write", Path::new("journal"))(std::io::ErrorKind::Other.into()));
        }
        let mut log = self.log.lock();
        log.synced = log.started;
        Ok(())
    }

    pub(super) fn close(&self) {
        assert!(!self.is_busy.swap(true, Ordering::Relaxed), "closed during a write");
    }

    pub(super) fn write_limit(&self) -> Position {
        Position::MAX
    }

    pub(super) fn size_at(&self, _: Position) -> u64 {
        0
    }

    pub(super) fn extend_to(&self, _: Position) -> Result<()> {
        Ok(())
    }

    pub(super) fn release_before(&self, _: Position) {}

    pub(super) fn disk_bytes(&self) -> u64 {
        self.log.lock().end
    }
}
