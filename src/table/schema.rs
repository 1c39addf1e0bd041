//! The rows of the `SCHEMA` keyspace: indexes, dropped indexes and migrations.

use super::KeyType;
use super::batch::Progress;
use crate::error::{Error, Result};
use crate::keyspaces::{INDEX_ENTRIES, SCHEMA};
use crate::store::{BulkLoader, Key, KeyRange, Row, Txn};
use crate::util::encoding::{Decoder, Encoder, flags};

/// The second byte of each key.
#[derive(Clone, Copy)]
enum RecordKind {
    Index = 0,
    DroppedIndex = 1,
    Migration = 2,
}

impl RecordKind {
    fn make_prefix(self) -> Key {
        SCHEMA.key().bytes(&[self as u8])
    }

    /// Decodes every record of this kind. `decode` receives the rest of the key, and the value.
    fn load_all<T>(
        self,
        txn: &Txn,
        decode: fn(Decoder<'_>, Decoder<'_>) -> Option<T>,
    ) -> Result<Vec<T>> {
        let decode_row = |row: Result<Row>| {
            let Row { key, value } = row?;
            decode(Decoder(&key[2..]), Decoder(&value))
                .ok_or_else(|| Error::malformed_row(&key, value.len(), self.get_description()))
        };
        txn.scan(KeyRange::prefix(&self.make_prefix())).map(decode_row).collect()
    }

    fn get_description(self) -> &'static str {
        match self {
            Self::Index => "the record of an index",
            Self::DroppedIndex => "the record of a dropped index",
            Self::Migration => "the record of a migration",
        }
    }
}

/// The prefix of one index's entries. It holds no name, so renaming a table moves no entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct IndexId(pub(super) [u8; 4]);

impl IndexId {
    /// The length of [`make_prefix`](Self::make_prefix).
    pub(super) const PREFIX_LENGTH: usize = 1 + size_of::<Self>();

    pub(super) fn make_prefix(self) -> Key {
        INDEX_ENTRIES.key().bytes(&self.0)
    }

    /// Returns the ids that have entries or may get some.
    pub(super) fn list_used(txn: &Txn) -> Result<Vec<Self>> {
        let live_ids = IndexRecord::load_all(txn)?.into_iter().map(|record| record.id);
        Ok(live_ids.chain(DroppedIndex::load_all(txn)?.iter().map(|index| index.id)).collect())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Uniqueness {
    Unique,
    NonUnique,
}

/// Whether an index's entries hold copies of their rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Coverage {
    KeysOnly,
    Covering,
}

impl Coverage {
    /// Longer values would leave few entries in a block, and gain little from a copy.
    const MAX_COPY_LENGTH: usize = 512;

    /// Returns the copy of a row's `value` that its entry holds, if any.
    pub(super) fn select_row_copy(self, value: &[u8]) -> Option<&[u8]> {
        (self == Self::Covering && value.len() <= Self::MAX_COPY_LENGTH).then_some(value)
    }
}

/// The stored part of an index's declaration. The index is rebuilt when it changes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct IndexSignature {
    pub(super) uniqueness: Uniqueness,
    pub(super) coverage: Coverage,
    pub(super) version: u32,
    pub(super) key_type: KeyType,
}

impl IndexSignature {
    pub(super) fn encode(&self, out: &mut Vec<u8>) {
        out.push(flags([
            self.uniqueness == Uniqueness::Unique,
            self.coverage == Coverage::Covering,
        ]));
        out.put_varint(self.version.into());
        self.key_type.encode(out);
    }

    fn decode(fields: &mut Decoder<'_>) -> Option<Self> {
        let [is_unique, is_covering] = fields.flags()?;
        Some(Self {
            uniqueness: if is_unique { Uniqueness::Unique } else { Uniqueness::NonUnique },
            coverage: if is_covering { Coverage::Covering } else { Coverage::KeysOnly },
            version: fields.number()?,
            key_type: KeyType::decode_nested(fields, 0)?,
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct IndexRecord {
    pub(crate) table: String,
    pub(crate) name: String,
    pub(super) id: IndexId,
    pub(super) signature: IndexSignature,
    pub(super) backfill: Progress,
}

impl IndexRecord {
    pub(crate) fn load_all(txn: &Txn) -> Result<Vec<Self>> {
        RecordKind::Index.load_all(txn, Self::decode)
    }

    pub(super) fn load_for_table(txn: &Txn, table: &str) -> Result<Vec<Self>> {
        let mut records = Self::load_all(txn)?;
        records.retain(|record| record.table == table);
        Ok(records)
    }

    /// Loads a record that must exist.
    pub(super) fn load(txn: &Txn, table: &str, name: &str) -> Result<Self> {
        let key = Self::make_key(table, name);
        let value = txn.get(&key)?.unwrap_or_default();
        Self::decode(Decoder(&key[2..]), Decoder(&value)).ok_or_else(|| {
            Error::malformed_row(&key, value.len(), RecordKind::Index.get_description())
        })
    }

    fn make_key(table: &str, name: &str) -> Key {
        RecordKind::Index.make_prefix().name(table).name(name)
    }

    fn decode(mut key: Decoder<'_>, mut value: Decoder<'_>) -> Option<Self> {
        let (table, name) = (key.text()?.to_owned(), key.text()?.to_owned());
        let (id, signature) = (IndexId(value.array()?), IndexSignature::decode(&mut value)?);
        let [is_ready] = value.flags()?;
        let backfill =
            if is_ready { Progress::Finished } else { Progress::ResumeAt(value.0.into()) };
        key.is_empty().then_some(Self { table, name, id, signature, backfill })
    }

    pub(super) fn save(&self, txn: &mut Txn) -> Result<()> {
        txn.put(&Self::make_key(&self.table, &self.name), |out| self.encode_value(out))
    }

    /// Adds the record to a copy of the store.
    pub(super) fn copy_to(&self, loader: &mut BulkLoader<'_>) -> Result<()> {
        loader.put(&Self::make_key(&self.table, &self.name), |out| self.encode_value(out))
    }

    fn encode_value(&self, out: &mut Vec<u8>) {
        out.extend(self.id.0);
        self.signature.encode(out);
        out.push(flags([self.backfill == Progress::Finished]));
        if let Progress::ResumeAt(start) = &self.backfill {
            out.extend(start);
        }
    }

    pub(super) fn move_to_table(self, txn: &mut Txn, table: &str) -> Result<()> {
        txn.remove(&Self::make_key(&self.table, &self.name))?;
        Self { table: table.to_owned(), ..self }.save(txn)
    }

    /// Drops the index. Its entries are removed later, in batches.
    pub(super) fn mark_dropped(&self, txn: &mut Txn) -> Result<()> {
        txn.remove(&Self::make_key(&self.table, &self.name))?;
        DroppedIndex::save(txn, self.id, &Progress::START)
    }
}

/// An index whose entries are still to be removed.
pub(super) struct DroppedIndex {
    pub(super) id: IndexId,
    pub(super) resume_at: Vec<u8>,
}

impl DroppedIndex {
    pub(super) fn load_all(txn: &Txn) -> Result<Vec<Self>> {
        RecordKind::DroppedIndex.load_all(txn, |key, value| {
            Some(Self { id: IndexId(key.0.try_into().ok()?), resume_at: value.0.into() })
        })
    }

    /// Removes the record if `progress` is `Finished`.
    pub(super) fn save(txn: &mut Txn, id: IndexId, progress: &Progress) -> Result<()> {
        let key = RecordKind::DroppedIndex.make_prefix().bytes(&id.0);
        match progress {
            Progress::ResumeAt(start) => txn.put(&key, |out| out.extend(start)),
            Progress::Finished => txn.remove(&key),
        }
    }
}

/// A migration that has committed at least once.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct MigrationRecord {
    pub(crate) name: String,
    pub(crate) progress: Progress,
    /// The tables that it has partly changed. Empty once it has finished.
    pub(crate) tables: Vec<String>,
}

impl MigrationRecord {
    pub(crate) fn load_all(txn: &Txn) -> Result<Vec<Self>> {
        RecordKind::Migration.load_all(txn, |key, mut value| {
            let name = str::from_utf8(key.0).ok()?.to_owned();
            if value.is_empty() {
                return Some(Self { name, progress: Progress::Finished, tables: Vec::new() });
            }
            let tables = (0..value.varint()?).map(|_| value.text().map(str::to_owned));
            let tables = tables.collect::<Option<_>>()?;
            Some(Self { name, progress: Progress::ResumeAt(value.0.into()), tables })
        })
    }

    pub(crate) fn save(
        txn: &mut Txn,
        name: &str,
        tables: &[String],
        progress: &Progress,
    ) -> Result<()> {
        txn.put(&RecordKind::Migration.make_prefix().bytes(name.as_bytes()), |out| {
            if let Progress::ResumeAt(start) = progress {
                out.put_varint(tables.len() as u64);
                for table in tables {
                    out.put_field(table.as_bytes());
                }
                out.extend(start);
            }
        })
    }

    /// The range of all migration records.
    pub(crate) fn make_key_range() -> KeyRange {
        KeyRange::prefix(&RecordKind::Migration.make_prefix())
    }
}
