//! Reading and writing the application's tables, as bytes.

use std::ops::Bound;

use onceward::{ByteTable, Engine, is_internal_name};
use serde::{Deserialize, Serialize};

use super::json_types::HexBytes;
use super::key_schema::KeySchema;
use super::secrets::SecretPolicy;
use super::{Budget, Operation, Page, Session};
use crate::error::{ErrorKind, Result};

/// Returns the names of the tables that have rows.
#[derive(Serialize, Deserialize)]
pub struct ListTables;

impl Operation for ListTables {
    type Reply = Vec<String>;

    fn run(self, engine: &Engine, _: &mut Session) -> Result<Self::Reply> {
        Ok(engine.snapshot()?.tables()?)
    }
}

/// Returns the schema of a table's keys, if the store has recorded their type.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct GetKeySchema {
    pub table: String,
}

impl Operation for GetKeySchema {
    type Reply = Option<KeySchema>;

    fn run(self, engine: &Engine, _: &mut Session) -> Result<Self::Reply> {
        Ok(engine.snapshot()?.key_type(&self.table)?.as_ref().map(KeySchema::from))
    }
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Get {
    pub table: String,
    pub key: HexBytes,
    #[serde(default)]
    pub secrets: SecretPolicy,
}

impl Operation for Get {
    type Reply = Option<HexBytes>;

    fn run(self, engine: &Engine, _: &mut Session) -> Result<Self::Reply> {
        let value = engine.snapshot()?.get(ByteTable::new(&self.table), &self.key.0)?;
        Ok(value.map(|value| HexBytes(self.secrets.filter_row(&self.table, value))))
    }
}

/// Returns a page of the keys that begin with `prefix`, and their values.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Scan {
    pub table: String,
    pub prefix: HexBytes,
    pub after: Option<HexBytes>,
    #[serde(default)]
    pub secrets: SecretPolicy,
}

impl Operation for Scan {
    type Reply = Page<(HexBytes, HexBytes), HexBytes>;

    fn run(self, engine: &Engine, _: &mut Session) -> Result<Self::Reply> {
        let (view, table) = (engine.snapshot()?, ByteTable::new(&self.table));
        if self.after.is_none() && view.range(table, ..)?.next().is_none() {
            let message = format!("there is no table {:?}, or it has no rows", self.table);
            return Err(ErrorKind::NotFound.with_message(message));
        }
        let HexBytes(prefix) = &self.prefix;
        let start = match &self.after {
            Some(HexBytes(key)) => Bound::Excluded(&key[..]),
            None => Bound::Included(&prefix[..]),
        };
        let (mut items, mut budget) = (Vec::new(), Budget::default());
        for row in view.range(table, (start, Bound::Unbounded))? {
            let (key, value) = row?;
            if !key.starts_with(prefix) {
                break;
            }
            let next = budget.add_item(key.len() + value.len()).then(|| HexBytes(key.clone()));
            items.push((HexBytes(key), HexBytes(self.secrets.filter_row(&self.table, value))));
            if next.is_some() {
                return Ok(Page { items, next });
            }
        }
        Ok(Page { items, next: None })
    }
}

/// Stores `value` under `key`, or with no value deletes the row, if the row is still `expected`.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SetRow {
    pub table: String,
    pub key: HexBytes,
    pub expected: Option<HexBytes>,
    pub value: Option<HexBytes>,
}

/// The rows of an internal table must agree with its crate's messages and other rows.
pub fn check_table_is_editable(table: &str) -> Result<()> {
    if is_internal_name(table) {
        let message = format!("the table {table:?} is internal; change it through its crate's API");
        return Err(ErrorKind::Invalid.with_message(message));
    }
    Ok(())
}

impl Operation for SetRow {
    type Reply = ();

    fn run(self, engine: &Engine, _: &mut Session) -> Result<()> {
        check_table_is_editable(&self.table)?;
        let (table, HexBytes(key)) = (ByteTable::new(&self.table), &self.key);
        engine.transact(|tx| {
            if tx.get(table, key)?.map(HexBytes) != self.expected {
                let message = match self.expected {
                    Some(_) => "the row has changed since it was read, so it was not written",
                    None => "a row with that key exists, so none was added",
                };
                return Ok(Err(ErrorKind::Refused.with_message(message)));
            }
            match &self.value {
                Some(HexBytes(value)) => tx.put(table, key, value).map(Ok),
                None => tx.remove(table, key).map(|_| Ok(())),
            }
        })?
    }
}
