//! The maximum sizes that the engine accepts, in bytes. Each is checked before anything is staged.

use crate::error::{Error, Result};

/// A message id, in its canonical form.
pub const ID: usize = 1024;
/// A subject, an ordering key, a fairness key, or the name of an inbox, table, topic, group or
/// destination.
pub const NAME: usize = 256;
/// The total size of one message's header names and values.
pub const HEADERS: usize = 64 << 10;
/// A table's key, encoded.
pub const KEY: usize = 4 << 10;
/// A payload, a reply, or a table's value, encoded.
pub const VALUE: usize = 32 << 20;
/// The total size of one transaction's writes.
pub const TRANSACTION: usize = 64 << 20;
/// The text of a rejection or an error. Longer text is truncated, not rejected.
pub const REASON: usize = 4 << 10;

#[inline]
pub(crate) fn check(field: &'static str, size: usize, limit: usize) -> Result<()> {
    if size <= limit { Ok(()) } else { Err(Error::TooLarge { field, size, limit }) }
}

#[inline]
pub(crate) fn check_name(field: &'static str, name: &str) -> Result<()> {
    if name.is_empty() { Err(Error::Empty(field)) } else { check(field, name.len(), NAME) }
}

pub(crate) fn truncate_reason(mut reason: String) -> String {
    reason.truncate(reason.floor_char_boundary(REASON));
    reason
}
