//! RocksDB, with a synced write-ahead log.
//!
//! It has a group commit, but concurrent clients measured slower with it than through the writer
//! thread, even without the locks that their reads would need.

use std::path::Path;

use anyhow::Result;
use rocksdb::{
    BlockBasedOptions, Cache, ColumnFamily, DB, DBCompressionType, DataBlockIndexType,
    IteratorMode, Options, WaitForCompactOptions, WriteBatch, WriteOptions,
};

use super::lsm;
use super::peer::{CACHE_BYTES, Peer};
use crate::system::Contents;
use crate::workload::{self, Id, Relay, get_payload};

const FAMILIES: [&str; 3] = ["ids", "state", "sends"];

pub struct RocksDb(DB);

impl RocksDb {
    fn open(dir: &Path) -> Result<Self> {
        let mut table = BlockBasedOptions::default();
        table.set_block_cache(&Cache::new_hyper_clock_cache(CACHE_BYTES, 0));
        table.set_bloom_filter(10.0, false);
        table.set_data_block_index_type(DataBlockIndexType::BinaryAndHash);

        let mut options = Options::default();
        options.create_if_missing(true);
        options.create_missing_column_families(true);
        options.increase_parallelism(std::thread::available_parallelism()?.get().try_into()?);
        options.set_block_based_table_factory(&table);
        options.set_compression_type(DBCompressionType::None);
        options.set_max_write_buffer_number(4);
        // Most lookups are for new ids, and the filter lets them skip the memtable search.
        options.set_memtable_whole_key_filtering(true);
        options.set_memtable_prefix_bloom_ratio(0.02);
        // Overwriting an old log syncs faster than growing a new one.
        options.set_recycle_log_file_num(4);

        let families = FAMILIES.map(|name| (name, options.clone()));
        Ok(Self(DB::open_cf_with_opts(&options, dir, families)?))
    }

    fn families(&self) -> [&ColumnFamily; 3] {
        FAMILIES.map(|name| self.0.cf_handle(name).expect("opened with every family"))
    }

    fn write(&self, batch: WriteBatch) -> Result<()> {
        let mut options = WriteOptions::default();
        options.set_sync(true);
        Ok(self.0.write_opt(batch, &options)?)
    }

    fn is_recorded(&self, ids: &ColumnFamily, id: &Id) -> Result<bool> {
        Ok(self.0.get_pinned_cf(ids, id)?.is_some())
    }
}

impl Peer for RocksDb {
    fn create(dir: &Path) -> Result<Self> {
        let store = Self::open(dir)?;
        let [ids, state, sends] = store.families();
        let mut batch = WriteBatch::default();
        for id in lsm::sorted_ids() {
            batch.put_cf(ids, id, []);
        }
        store.write(batch)?;
        // Flushing twice leaves the ids' log file ready for reuse, as in the steady state.
        store.drain()?;

        let mut batch = WriteBatch::default();
        for (key, value) in workload::preloaded_values() {
            batch.put_cf(state, key.to_be_bytes(), value);
        }
        for (send, payload) in workload::preloaded_sends() {
            batch.put_cf(sends, send.to_be_bytes(), payload);
        }
        store.write(batch)?;
        store.0.wait_for_compact(&WaitForCompactOptions::default())?;
        Ok(store)
    }

    fn commit(&self, relays: &[Relay]) -> Result<()> {
        let [ids, state, sends] = self.families();
        let values = lsm::compute_updates(
            relays,
            |id| self.is_recorded(ids, id),
            |key| Ok(self.0.get_pinned_cf(state, key.to_be_bytes())?),
        )?;
        let mut batch = WriteBatch::default();
        for (key, value) in values {
            batch.put_cf(state, key.to_be_bytes(), value);
        }
        for relay in relays {
            batch.put_cf(ids, relay.id, []);
            batch.put_cf(sends, relay.send.to_be_bytes(), get_payload(relay.send));
            // A send is written once, so compaction can drop its tombstone together with it.
            batch.single_delete_cf(&sends, relay.older_send.to_be_bytes());
        }
        self.write(batch)
    }

    fn drain(&self) -> Result<()> {
        Ok(self.0.flush_cfs_opt(&self.families(), &Default::default())?)
    }

    fn read_contents(dir: &Path, ids: &[Id]) -> Result<Contents> {
        let store = Self::open(dir)?;
        let [recorded, state, sends] = store.families();
        let rows = |family| store.0.iterator_cf(family, IteratorMode::Start);
        Ok(Contents::Store {
            known: ids.iter().map(|id| store.is_recorded(recorded, id)).collect::<Result<_>>()?,
            counter_sum: rows(state).map(|row| lsm::decode_counter(&row?.1)).sum::<Result<_>>()?,
            sends: rows(sends).map(|row| lsm::decode_send(&row?.0)).collect::<Result<_>>()?,
        })
    }
}
