//! A per-thread cache of successful key type checks, so that a check needs no lookup and no lock.
//!
//! A committed record changes only when an empty table takes another key type. Before staging
//! that change, a transaction [invalidates](TypeCache::invalidate_table) the cache: the table is
//! never cached again, and the epoch advances. A transaction cannot commit in a later epoch than
//! it began in, so no write that relied on the old record is ordered after the new one.

use std::any::TypeId;
use std::cell::RefCell;
use std::collections::HashSet;
use std::sync::atomic::{AtomicU64, Ordering};

use crossbeam_utils::CachePadded;
use hashbrown::HashTable;
use parking_lot::Mutex;
use smol_str::SmolStr;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::store::SeqNo;

/// A thread's cache is cleared when it reaches this many entries.
const MAX_ENTRY_COUNT: usize = 4096;

/// Epochs are unique in the process, so an epoch also identifies its engine.
static NEXT_EPOCH: AtomicU64 = AtomicU64::new(0);

thread_local!(static ENTRIES: RefCell<HashTable<Entry>> = const { RefCell::new(HashTable::new()) });

/// A period in which no cached check of one engine was invalidated.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Epoch(u64);

/// What a check established about one table and one Rust type.
#[derive(Clone, Copy)]
pub(super) enum CheckResult {
    /// The table's record matches the type in every view from `since` on.
    Recorded { since: SeqNo, has_custom_member: bool },
    /// The table had no record, and its rows agreed with the type.
    Unrecorded,
}

#[derive(Clone, Copy)]
pub(super) struct CacheKey<'a> {
    pub(super) epoch: Epoch,
    pub(super) table_name: &'a str,
    pub(super) type_id: TypeId,
}

struct Entry {
    hash: u64,
    epoch: Epoch,
    table_name: SmolStr,
    type_id: TypeId,
    result: CheckResult,
}

impl CacheKey<'_> {
    #[inline]
    fn compute_hash(self) -> u64 {
        xxh3_64_with_seed(self.table_name.as_bytes(), self.epoch.0)
    }

    #[inline]
    fn matches_entry(self, entry: &Entry) -> bool {
        entry.epoch == self.epoch
            && entry.type_id == self.type_id
            && entry.table_name == self.table_name
    }
}

pub(super) struct TypeCache {
    epoch: CachePadded<AtomicU64>,
    invalidated_tables: Mutex<HashSet<String>>,
}

impl Default for TypeCache {
    fn default() -> Self {
        let epoch = AtomicU64::new(NEXT_EPOCH.fetch_add(1, Ordering::Relaxed));
        Self { epoch: epoch.into(), invalidated_tables: Mutex::default() }
    }
}

impl TypeCache {
    #[inline]
    pub(super) fn epoch(&self) -> Epoch {
        Epoch(self.epoch.load(Ordering::SeqCst))
    }

    /// Not inlined: with a copy for each table type, a commit's code would outgrow the CPU cache.
    #[inline(never)]
    pub(super) fn get(&self, key: CacheKey<'_>) -> Option<CheckResult> {
        let find_result = |entries: &RefCell<HashTable<Entry>>| {
            Some(entries.borrow().find(key.compute_hash(), |it| key.matches_entry(it))?.result)
        };
        ENTRIES.try_with(find_result).ok()?
    }

    pub(super) fn insert(&self, key: CacheKey<'_>, result: CheckResult) {
        if self.invalidated_tables.lock().contains(key.table_name) {
            return;
        }
        let CacheKey { epoch, table_name, type_id } = key;
        let hash = key.compute_hash();
        let entry = Entry { hash, epoch, table_name: table_name.into(), type_id, result };
        let _ = ENTRIES.try_with(|entries| {
            let mut entries = entries.borrow_mut();
            if entries.len() >= MAX_ENTRY_COUNT {
                entries.clear();
            }
            entries.entry(hash, |it| key.matches_entry(it), |it| it.hash).insert(entry);
        });
    }

    /// Discards every cached check. No transaction may be running.
    pub(super) fn reset(&self) {
        self.invalidated_tables.lock().clear();
        self.epoch.store(NEXT_EPOCH.fetch_add(1, Ordering::Relaxed), Ordering::SeqCst);
    }

    /// Moves `caller_epoch` to the new epoch too, unless it was out of date already.
    pub(super) fn invalidate_table(&self, table_name: &str, caller_epoch: &mut Epoch) {
        let mut tables = self.invalidated_tables.lock();
        if tables.insert(table_name.to_owned()) {
            let new_epoch = NEXT_EPOCH.fetch_add(1, Ordering::Relaxed);
            if self.epoch.swap(new_epoch, Ordering::SeqCst) == caller_epoch.0 {
                *caller_epoch = Epoch(new_epoch);
            }
        }
    }
}
