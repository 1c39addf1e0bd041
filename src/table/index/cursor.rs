//! A position in an index, and its text form.

use std::fmt;
use std::str::FromStr;

use base64::Engine;
use base64::display::Base64Display;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;

use super::IndexDefinition;
use crate::error::{Error, Result};
use crate::message::limits;
use crate::util::encoding::Encoder;

const CHECKSUM_LENGTH: usize = 4;
/// Enough for an escaped index key, its terminator, a primary key and the checksum.
const MAX_TEXT_LENGTH: usize = 4 * (limits::KEY + 2);

/// The position of a row in an [`Index`](crate::Index), from which a query can continue.
///
/// It stays valid across writes, even of that row, and across restarts. `Display` writes it as
/// URL-safe text, and `FromStr` parses that text.
///
/// It can only narrow a query, so a forged cursor reads nothing outside the query's range. It is not
/// encrypted: it contains the row's index key and primary key.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Cursor(Box<[u8]>);

impl Cursor {
    /// `position` is the key of an entry, without the index's id.
    pub(super) fn new(definition: &IndexDefinition, position: &[u8]) -> Self {
        Self([&compute_checksum(definition, position), position].concat().into())
    }

    /// Fails if the cursor is damaged, or belongs to another index or version than `definition`.
    pub(super) fn get_position(&self, definition: &IndexDefinition) -> Result<&[u8]> {
        let (checksum, position) = self.0.split_at(CHECKSUM_LENGTH);
        if checksum == compute_checksum(definition, position) {
            return Ok(position);
        }
        let IndexDefinition { table, name, .. } = definition;
        Err(Error::InvalidCursor(format!(
            "it is damaged, or is not from this version of index {name:?} of table {table:?}"
        )))
    }
}

fn compute_checksum(definition: &IndexDefinition, position: &[u8]) -> [u8; CHECKSUM_LENGTH] {
    let mut input = Vec::new();
    input.put_field(definition.table.as_bytes());
    input.put_field(definition.name.as_bytes());
    definition.signature.encode(&mut input);
    input.extend_from_slice(position);
    crc32fast::hash(&input).to_le_bytes()
}

impl fmt::Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Base64Display::new(&self.0, &URL_SAFE_NO_PAD).fmt(f)
    }
}

impl FromStr for Cursor {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let length = text.len();
        let problem = if length > MAX_TEXT_LENGTH {
            format!("the text is {length} bytes, and the limit is {MAX_TEXT_LENGTH}")
        } else {
            match URL_SAFE_NO_PAD.decode(text) {
                Ok(bytes) if bytes.len() > CHECKSUM_LENGTH => return Ok(Self(bytes.into())),
                Ok(_) => format!("a text of {length} bytes is too short"),
                Err(cause) => format!("the text is not base64url: {cause}"),
            }
        };
        Err(Error::InvalidCursor(problem))
    }
}
