//! Checking each use of a table against the key type that the store has recorded for it.
//!
//! | The table has | A read or a removal | A put |
//! |---|---|---|
//! | a record of this type | proceeds | proceeds |
//! | no rows | proceeds | records this type |
//! | a record of another type | fails | fails |
//! | no record, and only keys of this type | adopts this type in memory | records this type |
//! | no record, and some other key | fails | fails |
//!
//! A `ByteTable` has no key type. It records none, and its puts need a key of the recorded type.

use std::collections::BTreeMap;

use parking_lot::Mutex;

use super::type_cache::{CacheKey, CheckResult, Epoch, TypeCache};
use super::{Key, KeyType, make_table_prefix};
use crate::error::{Error, Result};
use crate::keyspaces::KEY_TYPES;
use crate::message::{encode_error, limits};
use crate::store::{KeyParts, KeyRange, Savepoint, Txn};

/// One engine's state for key type checks.
#[derive(Default)]
pub(crate) struct TypeChecker {
    cache: TypeCache,
    /// The types that reads have chosen for tables with rows and no record. A read cannot stage a
    /// record, so the first put or [`record_adopted_types`](Self::record_adopted_types) does.
    adopted_types: Mutex<BTreeMap<String, KeyType>>,
}

/// What one transaction's checks relied on, outside its read set.
pub(crate) struct Assumptions {
    pub(super) epoch: Epoch,
    /// The tables that it creates. They are validated by value, so that transactions that create
    /// one table with one type do not conflict.
    created_tables: Vec<(String, KeyType)>,
}

/// A Rust key type, erased so that the checks are not generic.
#[derive(Clone, Copy)]
pub(super) struct RequestedType {
    get_key_type: fn() -> KeyType,
    can_decode: fn(&[u8]) -> bool,
}

impl RequestedType {
    #[inline(always)]
    pub(super) fn of<K: Key + ?Sized>() -> Self {
        Self { get_key_type: K::key_type, can_decode: |key| K::decode(key).is_some() }
    }
}

/// Whether a check's reads enter the transaction's read set.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Access {
    /// They do not: a read conflicts only on the rows that it returns.
    Read,
    Write,
}

impl TypeChecker {
    /// A view calls this after it has chosen its version.
    #[inline]
    pub(crate) fn begin_checks(&self) -> Assumptions {
        Assumptions { epoch: self.cache.epoch(), created_tables: Vec::new() }
    }

    /// Discards the results of earlier checks, after a migration. No transaction may be running.
    pub(crate) fn reset(&self) {
        self.cache.reset();
        self.adopted_types.lock().clear();
    }

    /// Returns `true` if `assumptions` still hold. Runs under the commit lock, on the latest state.
    #[inline]
    pub(crate) fn validate_assumptions(
        &self,
        assumptions: &Assumptions,
        txn: &Txn,
    ) -> Result<bool> {
        Ok(assumptions.epoch == self.cache.epoch()
            && (assumptions.created_tables.is_empty()
                || assumptions.validate_created_tables(txn)?))
    }

    /// Checks a read or a removal.
    #[inline(always)]
    pub(super) fn check_access(
        &self,
        txn: &Txn,
        cache_key: CacheKey<'_>,
        requested: RequestedType,
        access: Access,
    ) -> Result<()> {
        match self.cache.get(cache_key) {
            Some(CheckResult::Recorded { since, .. }) if since <= txn.seqno() => Ok(()),
            cached => self.check_access_uncached(txn, cache_key, requested, access, cached),
        }
    }

    #[cold]
    fn check_access_uncached(
        &self,
        txn: &Txn,
        cache_key: CacheKey<'_>,
        requested: RequestedType,
        access: Access,
        cached: Option<CheckResult>,
    ) -> Result<()> {
        let table = StoredTable::new(txn, cache_key.table_name, access)?;
        match table.load_key_type()? {
            Some(recorded) => self.check_recorded(table, cache_key, requested, &recorded).map(drop),
            None if matches!(cached, Some(CheckResult::Unrecorded)) => Ok(()),
            None => {
                self.adopt_type(StoredTable { access: Access::Read, ..table }, requested)?;
                self.cache.insert(cache_key, CheckResult::Unrecorded);
                Ok(())
            }
        }
    }

    /// Checks a put of `key`. Returns the change that the table's record needs, if any.
    #[inline(always)]
    pub(super) fn check_put(
        &self,
        txn: &Txn,
        cache_key: CacheKey<'_>,
        requested: RequestedType,
        key: &[u8],
    ) -> Result<Option<RecordChange>> {
        match self.cache.get(cache_key) {
            Some(CheckResult::Recorded { since, has_custom_member })
                if since <= txn.seqno() && (!has_custom_member || (requested.can_decode)(key)) =>
            {
                Ok(None)
            }
            _ => self.check_put_uncached(txn, cache_key, requested, key),
        }
    }

    #[cold]
    fn check_put_uncached(
        &self,
        txn: &Txn,
        cache_key: CacheKey<'_>,
        requested: RequestedType,
        key: &[u8],
    ) -> Result<Option<RecordChange>> {
        let table = StoredTable::new(txn, cache_key.table_name, Access::Write)?;
        if !(requested.can_decode)(key) {
            let length = key.len();
            let cause =
                format!("`Key::decode` rejects the {length} bytes that `Key::encode` wrote");
            return Err(encode_error(table.name, cause.into()));
        }
        let key_type = (requested.get_key_type)();
        if table.is_new()? {
            return Ok(Some(RecordChange::Create(key_type)));
        }
        let Some(recorded) = table.load_key_type()? else {
            if table.has_rows()? {
                self.check_adopted(table, &key_type)?;
                table.check_all_keys(&key_type, requested.can_decode)?;
            }
            return Ok(Some(RecordChange::Adopt(key_type)));
        };
        let is_match = self.check_recorded(table, cache_key, requested, &recorded)?;
        Ok((!is_match).then_some(RecordChange::Replace(key_type)))
    }

    /// Returns `true` if the types match, and `false` if they differ and the table is empty.
    fn check_recorded(
        &self,
        table: StoredTable<'_>,
        cache_key: CacheKey<'_>,
        requested: RequestedType,
        recorded: &KeyType,
    ) -> Result<bool> {
        let key_type = (requested.get_key_type)();
        if key_type != *recorded {
            return table.check_empty(recorded, &key_type).map(|()| false);
        }
        // An uncommitted record may be rolled back, so it is not cached. The put that staged it has
        // checked the keys, and a scan for each later use would make the transaction quadratic.
        if table.txn.has_staged(make_record_key(table.name)) {
            return Ok(true);
        }
        let has_custom_member = key_type.has_custom_member();
        if has_custom_member {
            StoredTable { access: Access::Read, ..table }.check_end_keys(&key_type, requested)?;
        }
        let since = table.txn.seqno();
        self.cache.insert(cache_key, CheckResult::Recorded { since, has_custom_member });
        Ok(true)
    }

    fn adopt_type(&self, table: StoredTable<'_>, requested: RequestedType) -> Result<()> {
        if !table.has_rows()? {
            return Ok(());
        }
        let key_type = (requested.get_key_type)();
        if self.check_adopted(table, &key_type)? {
            return table.check_end_keys(&key_type, requested);
        }
        table.check_all_keys(&key_type, requested.can_decode)?;
        self.adopted_types.lock().entry(table.name.to_owned()).or_insert_with(|| key_type.clone());
        // Another thread may have adopted another type during the scan.
        self.check_adopted(table, &key_type).map(drop)
    }

    /// Returns `true` if the table has adopted `key_type`, and fails if it has adopted another.
    fn check_adopted(&self, table: StoredTable<'_>, key_type: &KeyType) -> Result<bool> {
        match self.adopted_types.lock().get(table.name) {
            Some(adopted) if adopted != key_type => Err(table.make_mismatch(adopted, key_type)),
            adopted => Ok(adopted.is_some()),
        }
    }

    /// Checks a put through a `ByteTable`. An empty table loses a record that rejects `key`.
    pub(super) fn check_raw_put(
        &self,
        txn: &Txn,
        table_name: &str,
        key: &[u8],
    ) -> Result<Option<RecordChange>> {
        let table = StoredTable::new(txn, table_name, Access::Write)?;
        match table.load_key_type()? {
            Some(recorded) if !recorded.accepts_key(key) => {
                table.check_empty(&recorded, &KeyType::Bytes).map(|()| Some(RecordChange::Remove))
            }
            _ => Ok(None),
        }
    }

    /// Stages `change`, and returns the savepoint that undoes it.
    #[cold]
    pub(super) fn stage_record(
        &self,
        txn: &mut Txn,
        assumptions: &mut Assumptions,
        table_name: &str,
        change: &RecordChange,
    ) -> Result<Savepoint> {
        match change {
            RecordChange::Create(key_type) => {
                assumptions.created_tables.push((table_name.to_owned(), key_type.clone()));
            }
            RecordChange::Adopt(_) => {}
            RecordChange::Replace(_) | RecordChange::Remove => {
                self.cache.invalidate_table(table_name, &mut assumptions.epoch);
            }
        }
        let savepoint = txn.savepoint();
        match change {
            RecordChange::Create(key_type)
            | RecordChange::Adopt(key_type)
            | RecordChange::Replace(key_type) => {
                txn.put(make_record_key(table_name), |out| key_type.encode(out))?;
            }
            RecordChange::Remove => txn.remove(make_record_key(table_name))?,
        }
        Ok(savepoint)
    }

    /// Stages a record for each table that only reads have adopted a type for.
    pub(crate) fn record_adopted_types(&self, txn: &mut Txn) -> Result<()> {
        let adopted_types = self.adopted_types.lock().clone();
        for (table_name, key_type) in adopted_types {
            let table = StoredTable::new(txn, &table_name, Access::Write)?;
            // A `ByteTable` may have written other keys since.
            if table.load_key_type()?.is_none()
                && table.check_all_keys(&key_type, |key| key_type.accepts_key(key)).is_ok()
            {
                txn.put(make_record_key(&table_name), |out| key_type.encode(out))?;
            }
        }
        Ok(())
    }
}

impl Assumptions {
    #[cold]
    fn validate_created_tables(&self, txn: &Txn) -> Result<bool> {
        let committed = txn.to_committed_view()?;
        for (name, key_type) in &self.created_tables {
            let table = StoredTable::new(&committed, name, Access::Read)?;
            let is_valid = match table.load_key_type()? {
                Some(recorded) => recorded == *key_type,
                None => !table.has_rows()?,
            };
            if !is_valid {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

/// A change to a table's record that must commit together with a put.
pub(super) enum RecordChange {
    /// The table has neither a record nor rows.
    Create(KeyType),
    /// The table has had rows without a record.
    Adopt(KeyType),
    Replace(KeyType),
    Remove,
}

/// Returns the recorded key type of a table that has rows.
pub(crate) fn load_key_type(txn: &Txn, table_name: &str) -> Result<Option<KeyType>> {
    let table = StoredTable::new(txn, table_name, Access::Write)?;
    if table.has_rows()? { table.load_key_type() } else { Ok(None) }
}

/// Fails if the table has rows, and a record of another type than `key_type`.
pub(super) fn check_recorded_key_type(
    txn: &Txn,
    table_name: &str,
    key_type: &KeyType,
) -> Result<()> {
    let table = StoredTable::new(txn, table_name, Access::Write)?;
    match table.load_key_type()? {
        Some(recorded) if recorded != *key_type => table.check_empty(&recorded, key_type),
        _ => Ok(()),
    }
}

pub(super) fn has_rows(txn: &Txn, table_name: &str) -> Result<bool> {
    StoredTable::new(txn, table_name, Access::Write)?.has_rows()
}

/// Removes the record of a table, and makes it that of `new_name`, if given. The caller must
/// [reset](TypeChecker::reset) the checker after the commit.
pub(super) fn move_key_type(txn: &mut Txn, table_name: &str, new_name: Option<&str>) -> Result<()> {
    match (new_name, txn.get(make_record_key(table_name))?) {
        (Some(new_name), Some(record)) => {
            txn.put(make_record_key(new_name), |out| out.extend(record))?
        }
        (Some(new_name), None) => txn.remove(make_record_key(new_name))?,
        (None, _) => {}
    }
    txn.remove(make_record_key(table_name))
}

#[inline]
fn make_record_key(table_name: &str) -> KeyParts<'_, 0, 1, [u8; 0]> {
    KEY_TYPES.key_of([], [table_name], [])
}

/// The record and the keys of one table, as one transaction sees them.
#[derive(Clone, Copy)]
struct StoredTable<'a> {
    txn: &'a Txn,
    name: &'a str,
    access: Access,
}

impl<'a> StoredTable<'a> {
    fn new(txn: &'a Txn, name: &'a str, access: Access) -> Result<Self> {
        limits::check_name("table name", name).map(|()| Self { txn, name, access })
    }

    fn load_key_type(self) -> Result<Option<KeyType>> {
        let key = make_record_key(self.name);
        let record = match self.access {
            Access::Read => self.txn.get_untracked(key, KeyType::decode)?,
            Access::Write => self.txn.read(key, KeyType::decode)?,
        };
        let make_error = || {
            Error::Malformed(format!(
                "key type record of table {:?}: expected a type description",
                self.name
            ))
        };
        record.map(|key_type| key_type.ok_or_else(make_error)).transpose()
    }

    fn scan_keys(self) -> impl DoubleEndedIterator<Item = Result<Vec<u8>>> {
        let prefix = make_table_prefix(self.name);
        let scan = self.txn.scan(KeyRange::prefix(&prefix));
        let scan = if self.access == Access::Read { scan.untracked() } else { scan };
        scan.map(move |row| Ok(row?.key.split_off(prefix.len())))
    }

    fn has_rows(self) -> Result<bool> {
        Ok(self.scan_keys().next().transpose()?.is_some())
    }

    /// Returns `true` if the table has no record and no rows, both before the transaction's own
    /// writes and after them. Adds nothing to the read set.
    fn is_new(self) -> Result<bool> {
        let is_absent = |txn: &Txn| {
            let table = StoredTable { txn, name: self.name, access: Access::Read };
            Ok::<_, Error>(table.load_key_type()?.is_none() && !table.has_rows()?)
        };
        Ok(is_absent(self.txn)? && is_absent(&self.txn.to_committed_view()?)?)
    }

    fn check_empty(self, recorded: &KeyType, requested: &KeyType) -> Result<()> {
        if self.has_rows()? { Err(self.make_mismatch(recorded, requested)) } else { Ok(()) }
    }

    fn check_all_keys(self, key_type: &KeyType, is_valid: impl Fn(&[u8]) -> bool) -> Result<()> {
        self.scan_keys().try_for_each(|key| match key? {
            key if is_valid(&key) => Ok(()),
            key => Err(self.make_key_mismatch("unknown", &key, key_type)),
        })
    }

    /// Two custom types can have one description. Fails if `requested` decodes neither the first
    /// key nor the last; one is enough, so that a type can drop a variant that an old row has.
    fn check_end_keys(self, key_type: &KeyType, requested: RequestedType) -> Result<()> {
        let mut keys = self.scan_keys();
        let Some(first) = keys.next().transpose()? else { return Ok(()) };
        let last = keys.next_back().transpose()?;
        if std::iter::once(&first).chain(&last).any(|key| (requested.can_decode)(key)) {
            return Ok(());
        }
        Err(self.make_key_mismatch(&key_type.to_string(), &first, key_type))
    }

    fn make_key_mismatch(self, stored: &str, key: &[u8], requested: &KeyType) -> Error {
        let length = key.len();
        self.make_mismatch(
            format!("{stored} (a stored key of {length} bytes does not decode)"),
            requested,
        )
    }

    fn make_mismatch(self, stored: impl ToString, requested: &KeyType) -> Error {
        Error::KeyTypeMismatch {
            table: self.name.to_owned(),
            stored: stored.to_string(),
            requested: requested.to_string(),
        }
    }
}
