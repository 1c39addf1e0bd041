//! raft-engine, as a log-only reference.

use std::fs::{self, File};
use std::path::Path;

use anyhow::{Context, Result};
use protobuf::well_known_types::BytesValue;
use raft_engine::{Config, Engine, LogBatch, MessageExt, ReadableSize};

use super::log::{self, RECORD_LEN};
use super::peer::Peer;
use crate::system::Contents;
use crate::workload::{Id, Relay};

const GROUP: u64 = 1;

pub struct RaftEngine(Engine);

impl RaftEngine {
    fn open(dir: &Path) -> Result<Self> {
        Ok(Self(Engine::open(Config {
            dir: dir.to_str().context("the directory path is not UTF-8")?.to_owned(),
            // Zero turns compression off: the records are random bytes.
            batch_compression_threshold: ReadableSize(0),
            // Overwriting a filled file syncs faster than growing a new one.
            prefill_for_recycle: true,
            prefill_limit: Some(ReadableSize::mb(512)),
            ..Config::default()
        })?))
    }

    fn entry_count(&self) -> u64 {
        self.0.last_index(GROUP).unwrap_or(0)
    }
}

/// An entry of the log: its index, counted from one, and then a relay's record.
struct Record;

impl MessageExt for Record {
    type Entry = BytesValue;

    fn index(entry: &BytesValue) -> u64 {
        u64::from_le_bytes(std::array::from_fn(|i| entry.value[i]))
    }
}

impl Peer for RaftEngine {
    fn create(dir: &Path) -> Result<Self> {
        let log = Self::open(dir)?;
        // Leave none of the prefilling to be written back during the run.
        for file in fs::read_dir(dir)? {
            File::open(file?.path())?.sync_all()?;
        }
        Ok(log)
    }

    fn commit(&self, relays: &[Relay]) -> Result<()> {
        let entry = |(index, relay): (u64, _)| {
            let mut value = Vec::with_capacity(size_of::<u64>() + RECORD_LEN);
            value.extend_from_slice(&index.to_le_bytes());
            log::encode_record(relay, &mut value);
            BytesValue { value, ..BytesValue::default() }
        };
        let entries: Vec<_> = (self.entry_count() + 1..).zip(relays).map(entry).collect();
        let mut batch = LogBatch::default();
        batch.add_entries::<Record>(GROUP, &entries)?;
        self.0.write(&mut batch, true)?;
        Ok(())
    }

    fn read_contents(dir: &Path, _: &[Id]) -> Result<Contents> {
        Ok(Contents::Log { relays: Self::open(dir)?.entry_count() })
    }
}
