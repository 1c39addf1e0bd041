//! Tables of business state: typed keys and values over ordered bytes. No I/O.

mod batch;
mod buffer;
mod bulk_change;
#[cfg(test)]
mod golden_tests;
mod index;
mod key;
mod key_type;
mod range;
mod schema;
mod type_cache;
mod type_check;

use std::any::TypeId;
use std::fmt;
use std::marker::PhantomData;
use std::ops::Bound;

pub(crate) use batch::{BatchLimit, Progress};
pub(crate) use bulk_change::BulkChange;
pub use index::{Cursor, Index, IndexRows, Page};
pub(crate) use index::{
    IndexDefinition, IndexRegistry, OpenIndex, advance_backfills_to_live_rows, copy_live_schema,
    reconcile_indexes, remove_dropped_entries, verify_indexes,
};
pub use key::Key;
pub use key_type::KeyType;
pub(crate) use range::Endpoint;
pub use range::{KeyRange, Prefix};
pub(crate) use schema::{IndexRecord, MigrationRecord};
pub(crate) use type_check::{Assumptions, TypeChecker, load_key_type};

use crate::error::{Error, Result};
use crate::keyspaces::TABLES;
use crate::message::{Codec, MessagePack, Raw, encode_error, limits};
use crate::store::{self, Direction, KeyParts, Scan, Txn};
use crate::util::encoding::Decoder;
use buffer::{EncodedKey, EncodedValue, ValueCopy};
use type_cache::{CacheKey, Epoch};
use type_check::{Access, RequestedType, check_recorded_key_type};

/// A named table of ordered keys. It exists as soon as it has a row.
///
/// The first put records the [`KeyType`]. While the table has rows, a use with another key type
/// fails with [`Error::KeyTypeMismatch`].
///
/// ```
/// use onceward::{ByteTable, Table};
///
/// const STOCK: Table<str, u64> = Table::new("stock");
/// const LINES: Table<(u64, String), Vec<u32>> = Table::new("lines");
/// const BLOBS: ByteTable = Table::new("blobs");
/// ```
pub struct Table<'a, K: ?Sized, V: ?Sized, C = MessagePack> {
    name: &'a str,
    types: PhantomData<fn(&K, &V, C)>,
}

/// A table of plain bytes. Any table can be read as one, and have rows removed.
///
/// It records no key type. If the table has one, a put requires a valid key of that type.
pub type ByteTable<'a> = Table<'a, [u8], [u8], Raw>;

impl<'a, K: Key + ?Sized, V: ?Sized, C: Codec<V>> Table<'a, K, V, C> {
    /// The table of this name.
    pub const fn new(name: &'a str) -> Self {
        Self { name, types: PhantomData }
    }

    /// The table's name.
    pub const fn name(self) -> &'a str {
        self.name
    }

    pub(crate) fn get(self, reader: Reader<'_>, key: &K) -> Result<Option<C::Decoded>> {
        self.check_key_type(reader, Access::Read)?;
        let mut value = <ValueCopy>::new();
        let is_found =
            value.load(reader.txn, make_row_key(self.name, self.encode_key(key)?.as_bytes()))?;
        is_found.then(|| self.decode_value(value.as_bytes())).transpose()
    }

    pub(crate) fn contains(self, reader: Reader<'_>, key: &K) -> Result<bool> {
        self.check_key_type(reader, Access::Read)?;
        reader.txn.contains(make_row_key(self.name, self.encode_key(key)?.as_bytes()))
    }

    pub(crate) fn put(self, writer: Writer<'_>, key: &K, value: &V) -> Result<()> {
        let Writer { txn, checker, assumptions, indexes } = writer;
        let key = self.encode_key(key)?;
        let value =
            EncodedValue::new::<V, C>(value).map_err(|cause| encode_error(self.name, cause))?;
        limits::check("value", value.as_bytes().len(), limits::VALUE)?;
        let new_record = if Self::is_byte_table() {
            checker.check_raw_put(txn, self.name, key.as_bytes())?
        } else {
            let cache_key = self.make_cache_key(assumptions.epoch);
            checker.check_put(txn, cache_key, RequestedType::of::<K>(), key.as_bytes())?
        };
        let rollback_point = match new_record {
            Some(record) => Some(checker.stage_record(txn, assumptions, self.name, &record)?),
            None => None,
        };
        let result = self.stage_write(txn, indexes, &key, Some(value.as_bytes()));
        if let (Err(_), Some(savepoint)) = (&result, rollback_point) {
            txn.roll_back(savepoint);
        }
        result
    }

    pub(crate) fn remove(self, writer: Writer<'_>, key: &K) -> Result<()> {
        let Writer { txn, checker, assumptions, indexes } = writer;
        self.check_key_type(Reader { txn, checker, assumptions, indexes }, Access::Write)?;
        self.stage_write(txn, indexes, &self.encode_key(key)?, None)
    }

    /// Every put and removal of a transaction is staged here.
    #[inline(always)]
    fn stage_write(
        self,
        txn: &mut Txn,
        indexes: &IndexRegistry,
        key: &EncodedKey,
        value: Option<&[u8]>,
    ) -> Result<()> {
        if indexes.intercepts_writes(self.name) {
            indexes.stage_write(txn, self.name, key.as_bytes(), value)
        } else {
            stage_row(txn, self.name, key.as_bytes(), value)
        }
    }

    pub(crate) fn range<'t>(
        self,
        reader: Reader<'t>,
        range: impl KeyRange<K>,
    ) -> Result<Rows<'t, K, V, C>>
    where
        'a: 't,
    {
        let table = self.begin_scan(reader)?;
        let to_row_key = |key: Vec<u8>| [&table[..], &key].concat();
        let (start, end) = range.encode_bounds();
        let range = store::KeyRange::prefix(&table);
        let range = match start.map(to_row_key) {
            Bound::Included(key) => range.starting_at(key),
            Bound::Excluded(key) => range.starting_at(store::KeyRange::successor(&key)),
            Bound::Unbounded => range,
        };
        let range = match end.map(to_row_key) {
            Bound::Included(key) => range.ending_before(store::KeyRange::successor(&key)),
            Bound::Excluded(key) => range.ending_before(key),
            Bound::Unbounded => range,
        };
        Ok(Rows { table: self, prefix_length: table.len(), scan: reader.txn.scan(range) })
    }

    pub(crate) fn prefix<'t>(
        self,
        reader: Reader<'t>,
        prefix: &(impl Prefix<K> + ?Sized),
    ) -> Result<Rows<'t, K, V, C>>
    where
        'a: 't,
    {
        let table = self.begin_scan(reader)?;
        let prefix_length = table.len();
        let prefix = EncodedKey::new(self.name, |out| prefix.encode_prefix(out))?;
        let range = store::KeyRange::prefix(&table.bytes(prefix.as_bytes()));
        Ok(Rows { table: self, prefix_length, scan: reader.txn.scan(range) })
    }

    /// Checks the name and the key type, and returns the prefix of all the table's rows.
    #[inline]
    fn begin_scan(self, reader: Reader<'_>) -> Result<store::Key> {
        limits::check_name("table name", self.name)?;
        self.check_key_type(reader, Access::Read)?;
        Ok(make_table_prefix(self.name))
    }

    #[inline(always)]
    fn is_byte_table() -> bool {
        typeid::of::<Self>() == TypeId::of::<ByteTable<'static>>()
    }

    #[inline(always)]
    fn check_key_type(self, reader: Reader<'_>, access: Access) -> Result<()> {
        if Self::is_byte_table() {
            return Ok(());
        }
        let cache_key = self.make_cache_key(reader.assumptions.epoch);
        reader.checker.check_access(reader.txn, cache_key, RequestedType::of::<K>(), access)
    }

    #[inline(always)]
    fn make_cache_key(self, epoch: Epoch) -> CacheKey<'a> {
        CacheKey { epoch, table_name: self.name, type_id: typeid::of::<K>() }
    }

    #[inline(always)]
    fn encode_key(self, key: &K) -> Result<EncodedKey> {
        limits::check_name("table name", self.name)?;
        let key = EncodedKey::new(self.name, |out| key.encode(out))?;
        limits::check("key", key.as_bytes().len(), limits::KEY).map(|()| key)
    }

    #[inline]
    fn decode_row(self, key: &[u8], value: &[u8]) -> Result<(K::Owned, C::Decoded)> {
        let key = K::decode(key).ok_or_else(|| {
            let (length, type_name) = (key.len(), std::any::type_name::<K>());
            Error::decode(self.name, format!("a key of {length} bytes is not a `{type_name}`"))
        })?;
        Ok((key, self.decode_value(value)?))
    }

    fn decode_value(self, value: &[u8]) -> Result<C::Decoded> {
        C::decode(value).map_err(|cause| Error::decode(self.name, cause))
    }
}

/// A transaction, with the state that checks its key types and maintains its indexes.
#[derive(Clone, Copy)]
pub(crate) struct Reader<'a> {
    pub(crate) txn: &'a Txn,
    pub(crate) checker: &'a TypeChecker,
    pub(crate) assumptions: &'a Assumptions,
    pub(crate) indexes: &'a IndexRegistry,
}

/// The mutable counterpart of [`Reader`].
pub(crate) struct Writer<'a> {
    pub(crate) txn: &'a mut Txn,
    pub(crate) checker: &'a TypeChecker,
    pub(crate) assumptions: &'a mut Assumptions,
    pub(crate) indexes: &'a IndexRegistry,
}

#[inline(always)]
fn make_row_key<'a>(table_name: &'a str, key: &'a [u8]) -> KeyParts<'a, 0, 1, &'a [u8]> {
    TABLES.key_of([], [table_name], key)
}

/// Stages a put of `value`, or a removal if it is `None`, without updating any index.
#[inline(always)]
fn stage_row(txn: &mut Txn, table_name: &str, key: &[u8], value: Option<&[u8]>) -> Result<()> {
    match value {
        Some(value) => txn.put(make_row_key(table_name, key), |out| out.extend_from_slice(value)),
        None => txn.remove(make_row_key(table_name, key)),
    }
}

fn make_table_prefix(table_name: &str) -> store::Key {
    TABLES.key().name(table_name)
}

/// Returns the sorted names of the tables that have rows.
pub(crate) fn list_names(txn: &Txn) -> Result<Vec<String>> {
    let (mut names, mut remaining) = (Vec::new(), store::KeyRange::prefix(&TABLES.key()));
    while let Some(row) = txn.scan(remaining.clone()).next().transpose()? {
        let name = Decoder(&row.key[1..]).text().ok_or_else(|| {
            Error::malformed_row(&row.key, row.value.len(), "a key that starts with a table name")
        })?;
        remaining = remaining.starting_at(store::KeyRange::prefix(&make_table_prefix(name)).end);
        names.push(name.to_owned());
    }
    names.sort();
    Ok(names)
}

impl<K: ?Sized, V: ?Sized, C> Clone for Table<'_, K, V, C> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<K: ?Sized, V: ?Sized, C> Copy for Table<'_, K, V, C> {}

impl<K: ?Sized, V: ?Sized, C> fmt::Debug for Table<'_, K, V, C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Table").field(&self.name).finish()
    }
}

/// A table's keys and values in key order, from either end.
///
/// A transaction conflicts only with changes to the part that it has consumed.
pub struct Rows<'a, K: ?Sized, V: ?Sized, C> {
    table: Table<'a, K, V, C>,
    /// The length of the table's own prefix on each stored key.
    prefix_length: usize,
    scan: Scan<'a>,
}

impl<K: Key + ?Sized, V: ?Sized, C: Codec<V>> Rows<'_, K, V, C> {
    fn decode_next(&mut self, direction: Direction) -> Option<Result<(K::Owned, C::Decoded)>> {
        let Self { table, prefix_length, scan } = self;
        scan.read_next(direction, |key, value| table.decode_row(&key[*prefix_length..], value))
    }
}

impl<K: Key + ?Sized, V: ?Sized, C: Codec<V>> Iterator for Rows<'_, K, V, C> {
    type Item = Result<(K::Owned, C::Decoded)>;

    fn next(&mut self) -> Option<Self::Item> {
        self.decode_next(Direction::Forward)
    }
}

impl<K: Key + ?Sized, V: ?Sized, C: Codec<V>> DoubleEndedIterator for Rows<'_, K, V, C> {
    fn next_back(&mut self) -> Option<Self::Item> {
        self.decode_next(Direction::Reverse)
    }
}

impl<K: ?Sized, V: ?Sized, C> fmt::Debug for Rows<'_, K, V, C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Rows").field("table", &self.table.name).finish_non_exhaustive()
    }
}
