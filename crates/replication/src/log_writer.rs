//! Writing a primary's batches to its epoch's log.
//!
//! Each batch is created under the key that follows the previous one. Whoever takes over first
//! creates a seal under that key, and seals are never deleted. So one request both stores a batch and
//! proves that its writer is still the primary, however long that was paused.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use onceward::Result;
use onceward::replica::{Batch, LogWriter};

use crate::Error;
use crate::format::LogFields;
use crate::history::History;
use crate::keys::{Key, LogKey};
use crate::maintenance::{SharedState, estimate_replay_cost};

pub(crate) struct EpochWriter {
    pub(crate) history: History,
    pub(crate) next_key: LogKey,
    pub(crate) shared: Arc<SharedState>,
}

impl LogWriter for EpochWriter {
    fn append(&mut self, batch: &Batch) -> Result<()> {
        let (key, commit_count) = (self.next_key, batch.commits.end - batch.commits.start);
        let fields = LogFields {
            commit_count: (commit_count as u32).into(),
            floor_micros: batch.floor.as_micros().into(),
            is_seal: 0,
        };
        let create = || self.history.create(key, &fields, batch.data.clone());
        let must_check = self.history.bucket.is_directory()
            || self.shared.is_replica_missing.load(Ordering::Relaxed);
        if let Some(existing) =
            if must_check { self.history.write_if_present(create) } else { create() }?
        {
            return Err(match self.history.decode::<LogFields>(key, &existing)?.fields.is_seal {
                0 => Error::ForeignObject(key.format()).into(),
                _ => onceward::Error::Fenced { epoch: key.epoch },
            });
        }
        self.next_key = key.get_successor(commit_count);
        if commit_count > 0 {
            self.shared
                .replay_cost
                .fetch_add(estimate_replay_cost(batch.data.len() as u64), Ordering::Relaxed);
        }
        Ok(())
    }

    fn release(&mut self) -> Result<()> {
        self.history.seal(self.next_key)
    }
}
