//! An index without its Rust types, which computes index keys from stored bytes.
//!
//! Keys are extracted from the decoded bytes, never from the value that a put was given. So a typed
//! put, a `ByteTable` put, a removal and a backfill all compute the same key.

use std::any::{Any, TypeId};
use std::borrow::Borrow;

use super::Index;
use super::entry::encode_index_key;
use crate::error::{Error, Result, catch_panic};
use crate::message::Codec;
use crate::table::buffer::EncodedKey;
use crate::table::schema::{IndexRecord, IndexSignature};
use crate::table::{Key, KeyType, Table};

type DecodeRow = fn(table: &str, key: &[u8], value: &[u8]) -> Result<Box<dyn Any>>;
type ExtractKey = dyn Fn(&str, &dyn Any) -> Result<Option<EncodedKey>> + Send + Sync;

pub(crate) struct IndexDefinition {
    pub(crate) table: String,
    pub(crate) name: String,
    pub(super) signature: IndexSignature,
    pub(super) primary_key_type: KeyType,
    /// The type of the `Index`.
    pub(super) index_type: TypeId,
    /// The type of the `Table`. Indexes with the same one share a decoded row.
    table_type: TypeId,
    decode_row: DecodeRow,
    extract_key: Box<ExtractKey>,
}

/// A row's stored bytes, which are decoded on first use.
pub(super) struct LazyRow<'a> {
    pub(super) key: &'a [u8],
    value: &'a [u8],
    decoded: Option<(TypeId, Box<dyn Any>)>,
}

impl<'a> LazyRow<'a> {
    pub(super) fn new(key: &'a [u8], value: &'a [u8]) -> Self {
        Self { key, value, decoded: None }
    }
}

impl IndexDefinition {
    pub(crate) fn new<K, V, I, C>(index: Index<'_, K, V, I, C>) -> Self
    where
        K: Key<Owned: Borrow<K>> + ?Sized + 'static,
        V: ?Sized + 'static,
        I: Key<Owned: Borrow<I>> + ?Sized + 'static,
        C: Codec<V, Decoded: Borrow<V>> + 'static,
    {
        let Index { table, name, uniqueness, coverage, version, extractor } = index;
        Self {
            table: table.name.to_owned(),
            name: name.to_owned(),
            signature: IndexSignature { uniqueness, coverage, version, key_type: I::key_type() },
            primary_key_type: K::key_type(),
            index_type: typeid::of::<Index<'_, K, V, I, C>>(),
            table_type: typeid::of::<Table<'_, K, V, C>>(),
            decode_row: |table, key, value| {
                Ok(Box::new(Table::<K, V, C>::new(table).decode_row(key, value)?))
            },
            extract_key: Box::new(move |table, row| {
                let (key, value): &(K::Owned, C::Decoded) =
                    row.downcast_ref().expect("`table_type` determines the type of a decoded row");
                let encode = |index_key: I::Owned| {
                    encode_index_key(table, |out| I::encode(index_key.borrow(), out))
                };
                extractor(key.borrow(), value.borrow()).map(encode).transpose()
            }),
        }
    }

    /// Returns `true` if `record` describes this index as it is now declared.
    pub(super) fn matches_record(&self, record: &IndexRecord) -> bool {
        (&self.table, &self.name, &self.signature)
            == (&record.table, &record.name, &record.signature)
    }

    /// Returns the index key of `row`, or `None` if the index leaves the row out.
    pub(super) fn compute_key(&self, row: &mut LazyRow<'_>) -> Result<Option<EncodedKey>> {
        let extract = || {
            let (_, decoded) = match &mut row.decoded {
                Some(decoded) if decoded.0 == self.table_type => decoded,
                stale => {
                    let decoded = (self.decode_row)(&self.table, row.key, row.value);
                    stale.insert((self.table_type, decoded.map_err(|it| self.add_name(it))?))
                }
            };
            (self.extract_key)(&self.table, &**decoded)
        };
        catch_panic(extract).map_err(|panic| self.make_panic_error(&panic))?
    }

    /// Names this index in a decoding error, since its declared value type may be the cause.
    #[cold]
    fn add_name(&self, error: Error) -> Error {
        let Error::Decode { name, cause } = error else { return error };
        Error::decode(&name, format!("as the value type of index {:?}: {cause}", self.name))
    }

    #[cold]
    pub(super) fn make_panic_error(&self, panic: &str) -> Error {
        let Self { table, name, .. } = self;
        Error::callback(
            "an extractor",
            format!("index {name:?} of table {table:?} panicked: {panic}"),
        )
    }

    /// Reports that the index and the row with `primary_key` disagree.
    #[cold]
    pub(super) fn make_mismatch_error(&self, primary_key: &[u8]) -> Error {
        let (Self { table, name, .. }, row) = (self, self.primary_key_type.format_key(primary_key));
        Error::Malformed(format!(
            "index {name:?} of table {table:?} does not match row {row}; \
             change the index's `version` to rebuild it"
        ))
    }
}
