//! okaywal, as a log-only reference.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{fs, io};

use anyhow::Result;
use okaywal::{
    Configuration, Entry, EntryId, LogManager, ReadChunkResult, SegmentReader, WriteAheadLog,
};

use super::log::{self, RECORD_LEN};
use super::peer::Peer;
use crate::system::Contents;
use crate::workload::{Id, Relay};

/// The default of 1 MiB would change segments every third full batch.
const SEGMENT_BYTES: u32 = 16 << 20;
const BUFFER_BYTES: usize = 1 << 20;

pub struct OkayWal {
    wal: WriteAheadLog,
    counter: RecordCounter,
}

/// Counts the records that are read back. A checkpoint recycles its segment, so only the count
/// remains to be checked.
#[derive(Clone, Debug, Default)]
struct RecordCounter {
    checkpointed: Arc<AtomicU64>,
    recovered: Arc<AtomicU64>,
    file: PathBuf,
}

impl OkayWal {
    fn open(dir: &Path) -> Result<Self> {
        let counter = RecordCounter { file: dir.join("checkpointed"), ..RecordCounter::default() };
        let wal = Configuration::default_for(dir.join("wal"))
            .preallocate_bytes(SEGMENT_BYTES)
            .checkpoint_after_bytes(u64::from(SEGMENT_BYTES) - BUFFER_BYTES as u64)
            .buffer_bytes(BUFFER_BYTES)
            .open(counter.clone())?;
        Ok(Self { wal, counter })
    }
}

impl Peer for OkayWal {
    fn create(dir: &Path) -> Result<Self> {
        Self::open(dir)
    }

    fn commit(&self, relays: &[Relay]) -> Result<()> {
        let mut records = Vec::with_capacity(relays.len() * RECORD_LEN);
        for relay in relays {
            log::encode_record(relay, &mut records);
        }
        let mut entry = self.wal.begin_entry()?;
        entry.write_chunk(&records)?;
        entry.commit()?;
        Ok(())
    }

    fn close(self) -> Result<()> {
        self.wal.shutdown()?;
        Ok(fs::write(
            self.counter.file,
            self.counter.checkpointed.load(Ordering::Relaxed).to_string(),
        )?)
    }

    fn read_contents(dir: &Path, _: &[Id]) -> Result<Contents> {
        let Self { wal, counter } = Self::open(dir)?;
        wal.shutdown()?;
        let checkpointed: u64 = fs::read_to_string(counter.file)?.parse()?;
        Ok(Contents::Log { relays: checkpointed + counter.recovered.load(Ordering::Relaxed) })
    }
}

impl LogManager for RecordCounter {
    fn recover(&mut self, entry: &mut Entry<'_>) -> io::Result<()> {
        count_records(entry, &self.recovered)
    }

    fn checkpoint_to(
        &mut self,
        _: EntryId,
        segment: &mut SegmentReader,
        _: &WriteAheadLog,
    ) -> io::Result<()> {
        while let Some(mut entry) = segment.read_entry()? {
            count_records(&mut entry, &self.checkpointed)?;
        }
        Ok(())
    }
}

fn count_records(entry: &mut Entry<'_>, count: &AtomicU64) -> io::Result<()> {
    while let ReadChunkResult::Chunk(mut chunk) = entry.read_chunk()? {
        let len = io::copy(&mut chunk, &mut io::sink())?;
        if chunk.check_crc()? {
            count.fetch_add(len / RECORD_LEN as u64, Ordering::Relaxed);
        }
    }
    Ok(())
}
