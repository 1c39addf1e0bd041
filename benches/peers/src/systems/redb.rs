//! redb with its default commit: durable at once, one phase, one sync.
//!
//! It has one writer and no group commit, so concurrent clients go through the writer thread.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use redb::{Database, ReadableDatabase, ReadableTable, TableDefinition};

use super::peer::{CACHE_BYTES, Peer};
use crate::system::Contents;
use crate::workload::{self, Id, Relay, Value, get_payload, increment_counter, read_counter};

// Fixed-width types need no offsets in a page, and references to arrays compare as plain bytes.
const IDS: TableDefinition<&Id, ()> = TableDefinition::new("ids");
const STATE: TableDefinition<u32, &Value> = TableDefinition::new("state");
const SENDS: TableDefinition<u64, &[u8]> = TableDefinition::new("sends");

const FILE: &str = "redb";

pub struct Redb(Database);

impl Peer for Redb {
    const COMMITS_PAGES: bool = true;

    fn create(dir: &Path) -> Result<Self> {
        let db = Database::builder().set_cache_size(CACHE_BYTES).create(dir.join(FILE))?;
        let tx = db.begin_write()?;
        {
            let (mut ids, mut state, mut sends) =
                (tx.open_table(IDS)?, tx.open_table(STATE)?, tx.open_table(SENDS)?);
            for id in workload::preloaded_ids() {
                ids.insert(&id, ())?;
            }
            for (key, value) in workload::preloaded_values() {
                state.insert(key, &value)?;
            }
            for (send, payload) in workload::preloaded_sends() {
                sends.insert(send, payload)?;
            }
        }
        tx.commit()?;
        Ok(Self(db))
    }

    fn commit(&self, relays: &[Relay]) -> Result<()> {
        let tx = self.0.begin_write()?;
        {
            let (mut ids, mut state, mut sends) =
                (tx.open_table(IDS)?, tx.open_table(STATE)?, tx.open_table(SENDS)?);
            for relay in relays {
                ensure!(ids.insert(&relay.id, ())?.is_none(), "duplicate id");
                let mut value = state.get_mut(relay.key)?.context("missing value")?;
                value.insert(&increment_counter(*value.value()))?;
                sends.insert(relay.send, get_payload(relay.send))?;
                ensure!(sends.remove(relay.older_send)?.is_some(), "missing send");
            }
        }
        Ok(tx.commit()?)
    }

    fn close(self) -> Result<()> {
        Ok(self.0.close()?)
    }

    fn read_contents(dir: &Path, ids: &[Id]) -> Result<Contents> {
        let db = Database::open(dir.join(FILE))?;
        let tx = db.begin_read()?;
        let (recorded, state, sends) =
            (tx.open_table(IDS)?, tx.open_table(STATE)?, tx.open_table(SENDS)?);
        Ok(Contents::Store {
            known: ids.iter().map(|id| Ok(recorded.get(id)?.is_some())).collect::<Result<_>>()?,
            counter_sum: state
                .iter()?
                .map(|row| Ok(read_counter(row?.1.value())))
                .sum::<Result<_>>()?,
            sends: sends.iter()?.map(|row| Ok(row?.0.value())).collect::<Result<_>>()?,
        })
    }
}
