//! Changes to every row of a table, which a migration commits in batches.

use super::batch::{BatchLimit, Progress, process_batch};
use super::buffer::EncodedValue;
use super::index::drop_indexes;
use super::schema::IndexRecord;
use super::type_check::{check_recorded_key_type, has_rows, move_key_type};
use super::{Key, KeyType, Table, make_row_key, make_table_prefix, stage_row};
use crate::error::{BoxError, Result, require_option};
use crate::message::{Codec, Failure, encode_error, limits};
use crate::store::{Direction, KeyRange, Txn};

/// Takes a row's key and old value. Returns its new value, or `None` to remove it.
type ConvertRow = dyn Fn(&[u8], &[u8]) -> Result<Option<Vec<u8>>, Failure> + Send;

pub(crate) enum BulkChange {
    Rewrite { table: String, new_table: String, key_type: KeyType, convert: Box<ConvertRow> },
    Rename { table: String, new_table: String },
    Drop { table: String },
}

impl BulkChange {
    pub(crate) fn new_rewrite<K, Old, New, OldCodec, NewCodec>(
        old: Table<'_, K, Old, OldCodec>,
        new: Table<'_, K, New, NewCodec>,
        convert: impl Fn(K::Owned, OldCodec::Decoded) -> Result<Option<New>, Failure> + Send + 'static,
    ) -> Self
    where
        K: Key + ?Sized,
        Old: ?Sized,
        OldCodec: Codec<Old>,
        NewCodec: Codec<New>,
    {
        let table = old.name.to_owned();
        let convert = move |key: &[u8], value: &[u8]| {
            let (key, value) = Table::<K, Old, OldCodec>::new(&table).decode_row(key, value)?;
            let Some(value) = convert(key, value)? else { return Ok(None) };
            let value = EncodedValue::new::<New, NewCodec>(&value)
                .map_err(|cause| encode_error(&table, cause))?;
            limits::check("value", value.as_bytes().len(), limits::VALUE)?;
            Ok(Some(value.as_bytes().to_vec()))
        };
        Self::Rewrite {
            table: old.name.to_owned(),
            new_table: new.name.to_owned(),
            key_type: K::key_type(),
            convert: Box::new(convert),
        }
    }

    /// Returns the tables that it changes, starting with the one that it reads.
    pub(crate) fn list_tables(&self) -> Vec<String> {
        match self {
            Self::Rewrite { table, .. } | Self::Drop { table } => vec![table.clone()],
            Self::Rename { table, new_table } => vec![table.clone(), new_table.clone()],
        }
    }

    pub(crate) fn validate(&self, migration: &str) -> Result<()> {
        for table in self.list_tables() {
            limits::check_name("table name", &table)?;
        }
        match self {
            Self::Rewrite { table, new_table, .. } => require_option(table == new_table, || {
                format!(
                    "migration {migration:?} must rewrite one table, but names {table:?} and \
                     {new_table:?}"
                )
            }),
            Self::Rename { table, new_table } => require_option(table != new_table, || {
                format!("migration {migration:?} renames table {table:?} to itself")
            }),
            Self::Drop { .. } => Ok(()),
        }
    }

    /// Fails if a batch would fail for the data in `txn`, so that such a migration changes nothing.
    pub(crate) fn check_preconditions(&self, txn: &Txn) -> Result<(), BoxError> {
        match self {
            Self::Rewrite { table, key_type, convert, .. } => {
                check_recorded_key_type(txn, table, key_type)?;
                let prefix = make_table_prefix(table);
                let mut scan = txn.scan(KeyRange::prefix(&prefix));
                let try_convert = |key: &[u8], value: &[u8]| {
                    Ok(convert_row(convert, key_type, &key[prefix.len()..], value))
                };
                while let Some(result) = scan.read_next(Direction::Forward, try_convert) {
                    result??;
                }
                Ok(())
            }
            Self::Rename { new_table, .. } if has_rows(txn, new_table)? => {
                Err(format!("table {new_table:?} already has rows").into())
            }
            Self::Rename { .. } | Self::Drop { .. } => Ok(()),
        }
    }

    /// Stages the changes to the batch of rows that begins at `start`.
    pub(crate) fn stage_batch(
        &self,
        txn: &mut Txn,
        start: &[u8],
        limit: BatchLimit,
    ) -> Result<Progress, BoxError> {
        let (Self::Rewrite { table, .. } | Self::Rename { table, .. } | Self::Drop { table }) =
            self;
        match self {
            Self::Rewrite { .. } | Self::Drop { .. } => drop_indexes(txn, table)?,
            Self::Rename { new_table, .. } => drop_indexes(txn, new_table)?,
        }
        let stage_change = |txn: &mut Txn, key: &[u8], value: &[u8]| match self {
            Self::Rewrite { key_type, convert, .. } => {
                match convert_row(convert, key_type, key, value)? {
                    Some(new_value) if new_value == value => Ok(()),
                    new_value => Ok(stage_row(txn, table, key, new_value.as_deref())?),
                }
            }
            Self::Rename { new_table, .. } => {
                stage_row(txn, new_table, key, Some(value))?;
                Ok(txn.remove(make_row_key(table, key))?)
            }
            Self::Drop { .. } => Ok::<_, BoxError>(txn.remove(make_row_key(table, key))?),
        };
        let progress = process_batch(txn, &make_table_prefix(table), start, limit, stage_change)?;
        match (self, &progress) {
            (Self::Rename { new_table, .. }, Progress::Finished) => {
                move_key_type(txn, table, Some(new_table))?;
                for record in IndexRecord::load_for_table(txn, table)? {
                    record.move_to_table(txn, new_table)?;
                }
            }
            (Self::Drop { .. }, Progress::Finished) => move_key_type(txn, table, None)?,
            (Self::Rewrite { .. }, _) | (_, Progress::ResumeAt(_)) => {}
        }
        Ok(progress)
    }
}

/// Calls `convert`, and adds the row's key to its error or panic.
fn convert_row(
    convert: &ConvertRow,
    key_type: &KeyType,
    key: &[u8],
    value: &[u8],
) -> Result<Option<Vec<u8>>, BoxError> {
    Failure::catch(|| convert(key, value)).map_err(|failure| {
        format!("row {}: {}", key_type.format_key(key), failure.format_message()).into()
    })
}
