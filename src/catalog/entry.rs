//! The stored form of an inbox's or a destination's catalog entry.
//!
//! ```text
//! | name |  →  | flags 1 | retry timeout | last token 8 |
//! ```
//!
//! The flags, from bit 0: destination, paused, honours `deliver_at`, has sinks, has a retry timeout
//! (in nanoseconds), has a last token, has hooks.

use std::time::Duration;

use crate::error::{Error, Result};
use crate::keyspaces::CATALOG;
use crate::message::Timestamp;
use crate::store::{Key, KeyRange, Txn};
use crate::util::encoding::{Decoder, Encoder, flags};

/// The flags of a name's entry in the catalog.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct CatalogFlags {
    pub(crate) is_destination: bool,
    pub(crate) is_paused: bool,
    pub(crate) honours_deliver_at: bool,
    pub(crate) has_sinks: bool,
    /// It has `on_dead_letter` or its own `on_retired`, which must not be skipped while it is not added.
    pub(crate) has_hooks: bool,
}

/// The bits of an entry's first byte that select its optional fields.
const HAS_RETRY_TIMEOUT: u8 = 1 << 4;
const HAS_LAST_TOKEN: u8 = 1 << 5;

impl CatalogFlags {
    pub(crate) fn to_byte(self) -> u8 {
        let Self { is_destination, is_paused, honours_deliver_at, has_sinks, has_hooks } = self;
        flags([is_destination, is_paused, honours_deliver_at, has_sinks, false, false, has_hooks])
    }

    pub(crate) fn decode(bytes: &[u8]) -> Option<Self> {
        let [is_destination, is_paused, honours_deliver_at, has_sinks, _, _, has_hooks] =
            Decoder(bytes).flags()?;
        Some(Self { is_destination, is_paused, honours_deliver_at, has_sinks, has_hooks })
    }
}

/// A name's entry in the catalog.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct CatalogEntry {
    pub(crate) flags: CatalogFlags,
    /// A destination's retry timeout as last configured. Format 1 did not store it.
    pub(crate) retry_timeout: Option<Duration>,
    /// An inbox's rate limit has given out no token after this time.
    pub(crate) last_token_at: Option<Timestamp>,
}

impl CatalogEntry {
    pub(crate) fn encode(&self, out: &mut Vec<u8>) {
        out.push(
            self.flags.to_byte()
                | self.retry_timeout.map_or(0, |_| HAS_RETRY_TIMEOUT)
                | self.last_token_at.map_or(0, |_| HAS_LAST_TOKEN),
        );
        if let Some(timeout) = self.retry_timeout {
            out.put_varint(timeout.as_nanos().try_into().unwrap_or(u64::MAX));
        }
        if let Some(time) = self.last_token_at {
            out.put_time(time);
        }
    }

    pub(crate) fn decode(bytes: &[u8]) -> Option<Self> {
        let mut fields = Decoder(bytes);
        let flags = fields.byte()?;
        let entry = Self {
            flags: CatalogFlags::decode(&[flags])?,
            retry_timeout: fields
                .optional(flags & HAS_RETRY_TIMEOUT != 0, Decoder::varint)?
                .map(Duration::from_nanos),
            last_token_at: fields.optional(flags & HAS_LAST_TOKEN != 0, Decoder::time)?,
        };
        fields.is_empty().then_some(entry)
    }
}

#[cold]
fn make_malformed_error(name: &str) -> Error {
    Error::Malformed(format!(
        "catalog entry {name:?}: expected flags and the fields that they select"
    ))
}

pub(crate) fn make_entry_key(name: &str) -> Key {
    CATALOG.key().bytes(name.as_bytes())
}

pub(super) fn load_entry(txn: &Txn, name: &str) -> Result<Option<CatalogEntry>> {
    let entry = txn.read(&make_entry_key(name), CatalogEntry::decode)?;
    entry.map(|entry| entry.ok_or_else(|| make_malformed_error(name))).transpose()
}

pub(crate) fn is_paused_in(view: &Txn, name: &str) -> Result<bool> {
    Ok(load_entry(view, name)?.is_some_and(|entry| entry.flags.is_paused))
}

pub(super) fn scan_entries(view: &Txn) -> impl Iterator<Item = Result<(String, CatalogEntry)>> {
    let names = KeyRange::prefix(&CATALOG.key()).starting_at(KeyRange::successor(&CATALOG.key()));
    view.scan(names).map(|row| {
        let row = row?;
        let name = str::from_utf8(&row.key[1..]).map_err(|_| {
            Error::malformed_row(&row.key, row.value.len(), "a catalog entry with a UTF-8 name")
        })?;
        let entry = CatalogEntry::decode(&row.value).ok_or_else(|| make_malformed_error(name))?;
        Ok((name.to_owned(), entry))
    })
}

/// Pauses every inbox and destination of a store that no engine has open.
pub(crate) fn pause_all_entries(txn: &mut Txn) -> Result<()> {
    let entries: Vec<_> = scan_entries(txn).collect::<Result<_>>()?;
    for (name, mut entry) in entries {
        entry.flags.is_paused = true;
        txn.put(&make_entry_key(&name), |out| entry.encode(out))?;
    }
    Ok(())
}
