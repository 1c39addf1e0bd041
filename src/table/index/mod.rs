//! Secondary indexes.
//!
//! # Invariants
//!
//! - Each entry of an index has the key that the extractor returns for the row that it refers to.
//! - Each row before the backfill's position has its entry. So does each row whose index key has
//!   changed since the index was created.
//!
//! The set of indexes changes only while an engine opens, so no transaction predates an index.

mod cursor;
mod definition;
mod entry;
mod maintenance;
mod query;
mod registry;
mod verify;
mod write;

use std::fmt;

pub use cursor::Cursor;
pub(crate) use definition::IndexDefinition;
pub(crate) use maintenance::{
    advance_backfills_to_live_rows, copy_live_schema, reconcile_indexes, remove_dropped_entries,
};
pub use query::{IndexRows, Page};
pub(crate) use registry::{IndexRegistry, OpenIndex};
pub(crate) use verify::verify_indexes;
pub(super) use write::drop_indexes;

use super::schema::{Coverage, Uniqueness};
use super::{Key, Table};
use crate::message::MessagePack;

/// A secondary index of a [`Table`], ordered by keys of type `I` and then by primary key.
///
/// Declare it with [`Builder::index`](crate::Builder::index). Every write to the table then updates
/// it in the same transaction.
///
/// The *extractor* computes a row's index key, or `None` to leave the row out. It must depend only
/// on its arguments. If it panics, the write fails and stages nothing.
///
/// ```
/// use onceward::{Engine, Index, Table};
///
/// const EMAILS: Table<u64, String> = Table::new("emails");
/// const BY_EMAIL: Index<u64, String, str> =
///     Index::unique(EMAILS, "by_email", |_, email| Some(email.to_lowercase()));
///
/// # let dir = tempfile::tempdir()?;
/// let engine = Engine::builder(dir.path()).index(BY_EMAIL).open()?;
/// engine.transact(|tx| tx.put(EMAILS, &7, &"Ann@example.com".to_owned()))?;
/// let (id, _) = engine.snapshot()?.get_by(BY_EMAIL, "ann@example.com")?.unwrap();
/// assert_eq!(id, 7);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Index<'a, K: ?Sized, V: ?Sized, I: Key + ?Sized, C = MessagePack> {
    table: Table<'a, K, V, C>,
    name: &'a str,
    uniqueness: Uniqueness,
    coverage: Coverage,
    version: u32,
    extractor: fn(&K, &V) -> Option<I::Owned>,
}

impl<'a, K: ?Sized, V: ?Sized, I: Key + ?Sized, C> Index<'a, K, V, I, C> {
    /// Returns an index in which any number of rows may have the same key.
    pub const fn new(
        table: Table<'a, K, V, C>,
        name: &'a str,
        extractor: fn(&K, &V) -> Option<I::Owned>,
    ) -> Self {
        Self {
            table,
            name,
            uniqueness: Uniqueness::NonUnique,
            coverage: Coverage::KeysOnly,
            version: 0,
            extractor,
        }
    }

    /// Returns an index in which each key belongs to one row. A put of a second row with that key
    /// fails with [`Error::UniqueViolation`](crate::Error::UniqueViolation).
    pub const fn unique(
        table: Table<'a, K, V, C>,
        name: &'a str,
        extractor: fn(&K, &V) -> Option<I::Owned>,
    ) -> Self {
        Self { uniqueness: Uniqueness::Unique, ..Self::new(table, name, extractor) }
    }

    /// Stores a copy of each value of up to 512 bytes in the index, so that a query need not look up
    /// the row. The copies take disk space, and every change to a row rewrites them.
    #[must_use]
    pub const fn covering(self) -> Self {
        Self { coverage: Coverage::Covering, ..self }
    }

    /// Sets the version of the extractor, which is 0 by default. Change it whenever the extractor
    /// returns another key for any stored row: the next `open` then rebuilds the index.
    #[must_use]
    pub const fn version(self, version: u32) -> Self {
        Self { version, ..self }
    }

    /// The index's name, which is unique within its table.
    pub const fn name(self) -> &'a str {
        self.name
    }
}

impl<K: ?Sized, V: ?Sized, I: Key + ?Sized, C> Clone for Index<'_, K, V, I, C> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<K: ?Sized, V: ?Sized, I: Key + ?Sized, C> Copy for Index<'_, K, V, I, C> {}

impl<K: ?Sized, V: ?Sized, I: Key + ?Sized, C> fmt::Debug for Index<'_, K, V, I, C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Index").field(&self.table.name).field(&self.name).finish()
    }
}
