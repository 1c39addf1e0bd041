//! Helpers for fjall and RocksDB. Both commit plain write batches: with a single writer those are
//! serializable, and cheaper than either store's transactions.

use std::collections::hash_map::Entry;

use anyhow::{Context, Result, ensure};
use foldhash::{HashMap, HashMapExt, HashSet, HashSetExt};

use crate::workload::{self, Id, Relay, Value, increment_counter, read_counter};

/// The preloaded ids in order, which loads faster and leaves the same tables.
pub fn sorted_ids() -> Vec<Id> {
    let mut ids: Vec<_> = workload::preloaded_ids().collect();
    ids.sort_unstable();
    ids
}

/// Checks that the ids of `relays` are new, and returns the values to write. A write batch cannot
/// be read, so updates of one key within the batch are merged here.
pub fn compute_updates<V: AsRef<[u8]>>(
    relays: &[Relay],
    is_recorded: impl Fn(&Id) -> Result<bool>,
    read: impl Fn(u32) -> Result<Option<V>>,
) -> Result<HashMap<u32, Value>> {
    let mut ids = HashSet::with_capacity(relays.len());
    let mut values = HashMap::with_capacity(relays.len());
    for relay in relays {
        ensure!(ids.insert(&relay.id) && !is_recorded(&relay.id)?, "duplicate id");
        let value = match values.entry(relay.key) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                entry.insert(read(relay.key)?.context("missing value")?.as_ref().try_into()?)
            }
        };
        *value = increment_counter(*value);
    }
    Ok(values)
}

pub fn decode_counter(value: &[u8]) -> Result<u64> {
    Ok(read_counter(value.try_into()?))
}

pub fn decode_send(key: &[u8]) -> Result<u64> {
    Ok(u64::from_be_bytes(key.try_into()?))
}
