//! Reading rows through an index.

use std::borrow::Borrow;
use std::fmt;

use super::entry::{Entry, EntryKey, encode_index_key, make_prefix_range, make_range};
use super::{Cursor, Index, OpenIndex};
use crate::error::{Error, Result, catch_panic, require_option};
use crate::message::Codec;
use crate::store::{self, Direction, Scan, Txn};
use crate::table::buffer::{EncodedKey, ValueCopy};
use crate::table::range::Endpoint;
use crate::table::schema::{IndexId, Uniqueness};
use crate::table::type_check::Access;
use crate::table::{Key, KeyRange, Prefix, Reader, make_row_key};

impl<'a, K, V, I, C> Index<'a, K, V, I, C>
where
    K: Key<Owned: Borrow<K>> + ?Sized,
    V: ?Sized,
    I: Key<Owned: Borrow<I>> + ?Sized,
    C: Codec<V, Decoded: Borrow<V>>,
{
    pub(crate) fn get(
        self,
        reader: Reader<'_>,
        key: impl Endpoint<I>,
    ) -> Result<Option<(K::Owned, C::Decoded)>> {
        require_option(self.uniqueness == Uniqueness::Unique, || {
            format!("`get_by` requires a unique index, and index {:?} is not unique", self.name)
        })?;
        let open_index = self.begin_query(reader)?;
        let index_key = encode_index_key(self.table.name, |out| key.encode_endpoint(out))?;
        let mut value = ValueCopy::<320>::new();
        if !value.load(reader.txn, EntryKey::new_unique(open_index.id, index_key.as_bytes()))? {
            return Ok(None);
        }
        let entry = open_index.decode_unique_entry(index_key.as_bytes(), value.as_bytes())?;
        self.load_row(reader.txn, open_index, entry).map(Some)
    }

    pub(crate) fn range(
        self,
        reader: Reader<'a>,
        range: impl KeyRange<I>,
    ) -> Result<IndexRows<'a, K, V, I, C>> {
        self.scan(reader, |id| make_range(id, range.encode_bounds()))
    }

    pub(crate) fn prefix(
        self,
        reader: Reader<'a>,
        prefix: &(impl Prefix<I> + ?Sized),
    ) -> Result<IndexRows<'a, K, V, I, C>> {
        let prefix = EncodedKey::new(self.table.name, |out| prefix.encode_prefix(out))?;
        self.scan(reader, |id| make_prefix_range(id, prefix.as_bytes()))
    }

    fn scan(
        self,
        reader: Reader<'a>,
        get_range: impl FnOnce(IndexId) -> store::KeyRange,
    ) -> Result<IndexRows<'a, K, V, I, C>> {
        let (txn, open_index) = (reader.txn, self.begin_query(reader)?);
        Ok(IndexRows { index: self, open_index, txn, scan: txn.scan(get_range(open_index.id)) })
    }

    #[inline]
    fn begin_query<'r>(self, reader: Reader<'r>) -> Result<&'r OpenIndex> {
        let open_index = reader.indexes.get_index(self)?;
        open_index.check_ready(reader.txn)?;
        self.table.check_key_type(reader, Access::Read).map(|()| open_index)
    }

    /// Returns the row that `entry` refers to. Its index key is computed again, so an extractor
    /// that has changed without a new version causes an error instead of a wrong row.
    fn load_row(
        self,
        txn: &Txn,
        OpenIndex { definition, .. }: &OpenIndex,
        Entry { index_key, primary_key, row_copy }: Entry<'_>,
    ) -> Result<(K::Owned, C::Decoded)> {
        let (table, make_mismatch) = (self.table, || definition.make_mismatch_error(primary_key));
        let (key, value) = match row_copy {
            Some(value) => table.decode_row(primary_key, value)?,
            None => {
                let value = txn.get(make_row_key(table.name, primary_key))?;
                table.decode_row(primary_key, &value.ok_or_else(make_mismatch)?)?
            }
        };
        let expected = catch_panic(|| (self.extractor)(key.borrow(), value.borrow()))
            .map_err(|panic| definition.make_panic_error(&panic))?
            .ok_or_else(make_mismatch)?;
        let expected = encode_index_key(table.name, |out| I::encode(expected.borrow(), out))?;
        if expected.as_bytes() == index_key { Ok((key, value)) } else { Err(make_mismatch()) }
    }
}

/// The primary keys and values of a table in the order of an [`Index`], from either end.
///
/// A transaction conflicts only with changes to the part that it has consumed.
pub struct IndexRows<'a, K: ?Sized, V: ?Sized, I: Key + ?Sized, C> {
    index: Index<'a, K, V, I, C>,
    open_index: &'a OpenIndex,
    txn: &'a Txn,
    scan: Scan<'a>,
}

/// One page of an index query.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Page<K, V> {
    /// The primary keys and values, in the order in which they were read.
    pub rows: Vec<(K, V)>,
    /// The position of the last of `rows`, or `None` if no row follows it.
    pub next: Option<Cursor>,
}

impl<K, V, I, C> IndexRows<'_, K, V, I, C>
where
    K: Key<Owned: Borrow<K>> + ?Sized,
    V: ?Sized,
    I: Key<Owned: Borrow<I>> + ?Sized,
    C: Codec<V, Decoded: Borrow<V>>,
{
    /// Returns up to `limit` rows in ascending order, from the one after `cursor`. `limit` must not
    /// be zero.
    pub fn page(self, cursor: Option<&Cursor>, limit: usize) -> Result<Page<K::Owned, C::Decoded>> {
        self.read_page(cursor, limit, Direction::Forward)
    }

    /// Like [`page`](Self::page), but in descending order, from the row before `cursor`.
    pub fn page_back(
        self,
        cursor: Option<&Cursor>,
        limit: usize,
    ) -> Result<Page<K::Owned, C::Decoded>> {
        self.read_page(cursor, limit, Direction::Reverse)
    }

    fn read_page(
        self,
        cursor: Option<&Cursor>,
        limit: usize,
        direction: Direction,
    ) -> Result<Page<K::Owned, C::Decoded>> {
        require_option(limit > 0, || "the `limit` of a page must not be zero".into())?;
        let Self { index, open_index, txn, scan } = self;
        let mut range = scan.into_remaining_range();
        if let Some(cursor) = cursor {
            let position = cursor.get_position(&open_index.definition)?;
            let key = open_index.id.make_prefix().bytes(position);
            range = match direction {
                Direction::Forward => range.starting_at(store::KeyRange::successor(&key)),
                Direction::Reverse => range.ending_before(key.to_vec()),
            };
        }
        let mut scan = txn.scan(range).with_batch_size(limit.saturating_add(1));
        let mut page = Page { rows: Vec::new(), next: None };
        while page.next.is_none()
            && let Some(result) = scan.read_next(direction, |key, value| {
                page.rows.push(index.load_row(
                    txn,
                    open_index,
                    open_index.decode_entry(key, value)?,
                )?);
                page.next = (page.rows.len() == limit)
                    .then(|| Cursor::new(&open_index.definition, &key[IndexId::PREFIX_LENGTH..]));
                Ok::<_, Error>(())
            })
        {
            result?;
        }
        if scan.read_next(direction, |_, _| Ok(())).transpose()?.is_none() {
            page.next = None;
        }
        Ok(page)
    }

    fn read_next(&mut self, direction: Direction) -> Option<Result<(K::Owned, C::Decoded)>> {
        let Self { index, open_index, txn, scan } = self;
        scan.read_next(direction, |key, value| {
            index.load_row(txn, open_index, open_index.decode_entry(key, value)?)
        })
    }
}

impl<K, V, I, C> Iterator for IndexRows<'_, K, V, I, C>
where
    K: Key<Owned: Borrow<K>> + ?Sized,
    V: ?Sized,
    I: Key<Owned: Borrow<I>> + ?Sized,
    C: Codec<V, Decoded: Borrow<V>>,
{
    type Item = Result<(K::Owned, C::Decoded)>;

    fn next(&mut self) -> Option<Self::Item> {
        self.read_next(Direction::Forward)
    }
}

impl<K, V, I, C> DoubleEndedIterator for IndexRows<'_, K, V, I, C>
where
    K: Key<Owned: Borrow<K>> + ?Sized,
    V: ?Sized,
    I: Key<Owned: Borrow<I>> + ?Sized,
    C: Codec<V, Decoded: Borrow<V>>,
{
    fn next_back(&mut self) -> Option<Self::Item> {
        self.read_next(Direction::Reverse)
    }
}

impl<K: ?Sized, V: ?Sized, I: Key + ?Sized, C> fmt::Debug for IndexRows<'_, K, V, I, C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("IndexRows").field("index", &self.index).finish_non_exhaustive()
    }
}
