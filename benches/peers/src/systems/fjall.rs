//! fjall, with `fdatasync` on every batch.
//!
//! It syncs while holding its journal's lock, so concurrent clients share no sync unless they go
//! through the writer thread.

use std::path::Path;
use std::thread;
use std::time::Duration;

use anyhow::Result;
use fjall::config::{CompressionPolicy, HashRatioPolicy, PinningPolicy};
use fjall::{
    CompressionType, Database, Keyspace, KeyspaceCreateOptions, OwnedWriteBatch, PersistMode,
};

use super::lsm;
use super::peer::{CACHE_BYTES, Peer};
use crate::system::Contents;
use crate::workload::{self, Id, Relay, get_payload};

pub struct Fjall {
    db: Database,
    ids: Keyspace,
    state: Keyspace,
    sends: Keyspace,
}

impl Fjall {
    fn open(dir: &Path) -> Result<Self> {
        let db = Database::builder(dir).cache_size(CACHE_BYTES as u64).open()?;
        let options = || {
            KeyspaceCreateOptions::default()
                .data_block_compression_policy(CompressionPolicy::all(CompressionType::None))
                .filter_block_pinning_policy(PinningPolicy::all(true))
                .index_block_pinning_policy(PinningPolicy::all(true))
        };
        // Every read of a value is a point read that hits.
        let state_options = || {
            options()
                .expect_point_read_hits(true)
                .data_block_hash_ratio_policy(HashRatioPolicy::all(1.33))
        };
        Ok(Self {
            ids: db.keyspace("ids", options)?,
            state: db.keyspace("state", state_options)?,
            sends: db.keyspace("sends", options)?,
            db,
        })
    }

    fn batch(&self) -> OwnedWriteBatch {
        self.db.batch().durability(Some(PersistMode::SyncData))
    }
}

impl Peer for Fjall {
    fn create(dir: &Path) -> Result<Self> {
        let store = Self::open(dir)?;
        // Ingestion writes finished tables, so the run starts with no pending compaction.
        let mut ingestion = store.ids.start_ingestion()?;
        lsm::sorted_ids().into_iter().try_for_each(|id| ingestion.write(id, []))?;
        ingestion.finish()?;

        let mut batch = store.batch();
        for (key, value) in workload::preloaded_values() {
            batch.insert(&store.state, key.to_be_bytes(), value);
        }
        for (send, payload) in workload::preloaded_sends() {
            batch.insert(&store.sends, send.to_be_bytes(), payload);
        }
        batch.commit()?;
        Ok(store)
    }

    fn commit(&self, relays: &[Relay]) -> Result<()> {
        let values = lsm::compute_updates(
            relays,
            |id| Ok(self.ids.contains_key(id)?),
            |key| Ok(self.state.get(key.to_be_bytes())?),
        )?;
        let mut batch = self.batch();
        for (key, value) in values {
            batch.insert(&self.state, key.to_be_bytes(), value);
        }
        for relay in relays {
            batch.insert(&self.ids, relay.id, []);
            batch.insert(&self.sends, relay.send.to_be_bytes(), get_payload(relay.send));
            // A send is written once, so compaction can drop its tombstone together with it.
            batch.remove_weak(&self.sends, relay.older_send.to_be_bytes());
        }
        Ok(batch.commit()?)
    }

    fn drain(&self) -> Result<()> {
        let keyspaces = [&self.ids, &self.state, &self.sends];
        // Seal them all before waiting for any, so that they are flushed concurrently.
        for keyspace in keyspaces {
            keyspace.rotate_memtable()?;
        }
        while keyspaces.iter().any(|keyspace| keyspace.sealed_memtable_count() > 0) {
            self.db.persist(PersistMode::Buffer)?; // Fails if a flush has poisoned the store.
            thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    }

    fn read_contents(dir: &Path, ids: &[Id]) -> Result<Contents> {
        let store = Self::open(dir)?;
        Ok(Contents::Store {
            known: ids.iter().map(|id| store.ids.contains_key(id)).collect::<Result<_, _>>()?,
            counter_sum: store
                .state
                .iter()
                .map(|row| lsm::decode_counter(&row.value()?))
                .sum::<Result<_>>()?,
            sends: store
                .sends
                .iter()
                .map(|row| lsm::decode_send(&row.key()?))
                .collect::<Result<_>>()?,
        })
    }
}
