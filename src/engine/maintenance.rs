//! Verification, backup and salvage.

use std::collections::BTreeMap;
use std::path::Path;

use super::{Builder, Engine};
use crate::catalog::{CatalogFlags, make_entry_key};
use crate::error::{Error, Result};
use crate::keyspaces::{
    CATALOG, DEAD_LETTERS, DEDUP, INBOX, KEY_TYPES, OUTBOX, SCHEMA, SUBSCRIPTIONS, TABLES, TOPIC,
};
use crate::message::Timestamp;
use crate::queue::{self, QueueKind, RebuildResult};
use crate::store::{BulkLoader, KeyRange, Keyspace, LostRange, ReadOnlyStore, Txn};
use crate::table::{MigrationRecord, copy_live_schema, verify_indexes};
use crate::util::encoding::Decoder;

/// The statistics of a store that passed [`Builder::verify`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Verified {
    /// Commits since the store was created.
    pub commits: u64,
    /// The number of commits that are only in the journal.
    pub replayed: u64,
    /// Rows in the application's tables.
    pub rows: u64,
    /// Pending messages.
    pub pending: u64,
    /// Dead letters.
    pub dead: u64,
    /// Deduplication records in the index.
    pub remembered_ids: u64,
    /// The secondary indexes that the builder declares, whose keys were all computed again.
    pub recomputed_indexes: u64,
    /// The other secondary indexes. Each of their entries refers to a row, but its key is unchecked.
    pub undeclared_indexes: u64,
}

/// The result of [`Builder::salvage`]: what was recovered, and what was lost.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Salvaged {
    /// The number of commits that the copy reflects.
    pub commits: u64,
    /// The error that ended journal replay, if the journal is corrupt. Later commits may have been
    /// lost.
    pub journal_damage: Option<Error>,
    /// A description of each key range of the index that could not be read.
    pub lost: Vec<String>,
    /// The pending messages that are known by id to be lost. A lost key range may have held more.
    pub lost_messages: Vec<String>,
    /// The copy's admission floor: a new message sent at or before it is answered `Expired`. It is
    /// raised above lost deduplication records, so that their messages are never handled twice.
    pub floor: Option<Timestamp>,
}

impl Salvaged {
    /// Returns `true` if nothing was lost.
    pub fn is_whole(&self) -> bool {
        self.journal_damage.is_none() && self.lost.is_empty() && self.lost_messages.is_empty()
    }
}

impl Builder {
    /// Reads all of a closed store, and checks every checksum and cross-reference. The store is not
    /// modified.
    pub fn verify(self) -> Result<Verified> {
        let store = ReadOnlyStore::open(&self.env()?, &self.dir, self.options.sizes)?;
        store.verify(|view, commits, replayed, remembered_ids| {
            let queue::Counts { pending, dead, .. } = queue::verify_queues(view)?;
            let mut rows = view.scan(KeyRange::prefix(&TABLES.key()));
            let rows = rows.try_fold(0, |count, row| row.map(|_| count + 1))?;
            let index_counts = verify_indexes(view, &self.indexes)?;
            Ok(Verified {
                commits,
                replayed,
                rows,
                pending,
                dead,
                remembered_ids,
                recomputed_indexes: index_counts.recomputed,
                undeclared_indexes: index_counts.undeclared,
            })
        })
    }

    /// Copies the verifiable data of a closed store into a new directory, and reports what is
    /// missing. The source is not modified, and the copy passes [`verify`](Self::verify).
    ///
    /// The copy has the commits before the first corruption in the journal, without the rows on
    /// corrupt index pages. Unless [`is_whole`](Salvaged::is_whole) returns `true`, acknowledged
    /// commits may be lost, and a transaction may be partially present.
    ///
    /// It fails if the index is missing, or if one of the few root pages that locate all others is
    /// corrupt. Restore a backup in that case.
    pub fn salvage(self, into: impl AsRef<Path>) -> Result<Salvaged> {
        let (env, into, sizes) = (self.env()?, into.as_ref(), self.options.sizes);
        let mut rebuilt = RebuildResult::default();
        let result =
            ReadOnlyStore::salvage(&env, &self.dir, into, sizes, |view, lost_ranges, loader| {
                for keyspace in [TABLES, CATALOG, SUBSCRIPTIONS, KEY_TYPES] {
                    loader.copy_keyspace(view, keyspace)?;
                }
                // Secondary indexes are left out, and so the next `open` rebuilds them.
                loader.copy_range(view, MigrationRecord::make_key_range())?;
                rebuilt = queue::rebuild_queues(view, loader)?;
                let has_lost_catalog_entries =
                    lost_ranges.iter().any(|range| range.keyspace == CATALOG);
                if has_lost_catalog_entries {
                    restore_catalog_entries(view, &rebuilt, loader)
                } else {
                    Ok(())
                }
            })?;
        let lost_messages = rebuilt.lost.iter();
        Ok(Salvaged {
            commits: result.seqno.0,
            journal_damage: result.journal_corruption,
            lost: result.lost_ranges.iter().filter_map(describe_lost_range).collect(),
            lost_messages: lost_messages
                .map(|((kind, name), id)| format!("{:?} in the {kind} {name:?}", id.as_str()))
                .collect(),
            floor: Some(result.floor).filter(|&floor| floor > Timestamp::MIN),
        })
    }
}

/// Recreates the catalog entry of each name that has pending messages. Without one, the name would
/// count as removed, and its sends would be dead-lettered.
fn restore_catalog_entries(
    view: &Txn,
    rebuilt: &RebuildResult,
    loader: &mut BulkLoader<'_>,
) -> Result<()> {
    let mut kinds = BTreeMap::new();
    for ((kind, name), counts) in &rebuilt.counts {
        match kind {
            // Inboxes sort first, and take precedence because an inbox can also have an outbox.
            QueueKind::Inbox | QueueKind::Outbox if counts.pending > 0 => {
                kinds.entry(name).or_insert(*kind);
            }
            QueueKind::Inbox | QueueKind::Outbox | QueueKind::Topic => {}
        }
    }
    for (name, kind) in kinds {
        let key = make_entry_key(name);
        if !view.contains(&key)? {
            let flags = CatalogFlags {
                is_destination: kind == QueueKind::Outbox,
                ..CatalogFlags::default()
            };
            loader.put(&key, |out| out.push(flags.to_byte()))?;
        }
    }
    Ok(())
}

/// Returns `None` if the range held only rows that are rebuilt, or that are reported per message.
fn describe_lost_range(range: &LostRange) -> Option<String> {
    let row_kind = match range.keyspace {
        DEDUP => "deduplication records",
        TABLES => "table rows",
        KEY_TYPES => "key types of tables",
        SCHEMA => "records of migrations and indexes",
        CATALOG => "names of inboxes and destinations",
        INBOX => "inbox messages",
        OUTBOX => "sends",
        TOPIC => "buffered publishes",
        DEAD_LETTERS => "dead letters",
        SUBSCRIPTIONS => "subscriptions",
        _ => return None,
    };
    let format_bound = |preposition: &str, key: &Option<Vec<u8>>| {
        key.as_ref().map_or_default(|key| format!(" {preposition} {}", format_key(key)))
    };
    let (after, before) =
        (format_bound("after", &range.after), format_bound("before", &range.before));
    Some(format!("{row_kind}{after}{before}: {}", range.cause))
}

/// Formats the name of a key's table or queue and the remainder of the key, both escaped.
fn format_key(key: &[u8]) -> String {
    let keyspace = Keyspace::of(key);
    let mut remainder =
        Decoder(key.get(if keyspace == DEAD_LETTERS { 2 } else { 1 }..).unwrap_or_default());
    let name = if [CATALOG, SCHEMA].contains(&keyspace) { None } else { remainder.text() };
    let remainder = remainder.0.escape_ascii();
    name.map_or_else(|| format!("\"{remainder}\""), |name| format!("{name:?}/\"{remainder}\""))
}

impl Engine {
    /// Writes a consistent copy of the store into a new directory, without blocking commits. The
    /// copy has every commit that was acknowledged before the call, and no removed or overwritten
    /// data. The store itself is not written to. An interrupted copy cannot be opened.
    pub fn backup(&self, dir: impl AsRef<Path>) -> Result<()> {
        self.services.runtime.check_open()?;
        self.services.store.backup(dir.as_ref(), copy_live_schema)
    }
}
