//! Converting between a table's encoded keys and their text form.

use std::fmt;

use onceward::{BoxError, Key, Prefix, Timestamp};

use crate::error::{Error, ErrorKind, Result};
use crate::request::key_schema::{KeySchema, Member, MemberFormat};

/// Evaluates `$typed` with `$K` as the member's type, or `$untyped` if it is plain bytes.
macro_rules! with_type {
    ($format:expr, $K:ident => $typed:expr, bytes => $untyped:expr) => {
        with_type!($format, $K, $typed, $untyped; Text String, Bool bool, Time Timestamp, U8 u8,
            U16 u16, U32 u32, U64 u64, U128 u128, I8 i8, I16 i16, I32 i32, I64 i64, I128 i128)
    };
    ($format:expr, $K:ident, $typed:expr, $untyped:expr; $($variant:ident $type:ty),+) => {
        match $format {
            MemberFormat::Hex | MemberFormat::Bytes => $untyped,
            $(MemberFormat::$variant => {
                type $K = $type;
                $typed
            })+
        }
    };
}

impl MemberFormat {
    fn to_member(self) -> Member {
        Member { format: self, width: with_type!(self, K => K::WIDTH, bytes => None) }
    }

    fn is_untyped(self) -> bool {
        matches!(self, Self::Hex | Self::Bytes)
    }

    fn parse_member(self, text: &str) -> Result<Vec<u8>, BoxError> {
        if self == Self::Bytes && !text.starts_with("0x") {
            return Ok(text.into());
        }
        let mut bytes = Vec::new();
        with_type!(self,
            K => text.parse::<K>()?.encode(&mut bytes),
            bytes => bytes = hex::decode(text.trim_prefix("0x"))?);
        Ok(bytes)
    }

    fn format_member(self, bytes: &[u8]) -> Option<String> {
        let is_plain_text = |text: &&str| !text.contains('\0') && !text.starts_with("0x");
        if self == Self::Bytes
            && let Some(text) = str::from_utf8(bytes).ok().filter(is_plain_text)
        {
            return Some(text.to_owned());
        }
        with_type!(self,
            K => K::decode(bytes).map(|key| key.to_string()),
            bytes => Some(format!("0x{}", hex::encode(bytes))))
    }
}

impl fmt::Display for MemberFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        serde::Serialize::serialize(self, f)
    }
}

/// A tuple of one delimited member and all that follows it.
type Delimited = (Vec<u8>, Vec<u8>);

pub struct KeyFormat {
    /// Never empty.
    members: Vec<Member>,
    /// Where the members came from, as the start of a clause. `None` if the key type is unknown.
    source: Option<String>,
}

impl Default for KeyFormat {
    fn default() -> Self {
        Self { members: vec![MemberFormat::Bytes.to_member()], source: None }
    }
}

impl KeyFormat {
    /// Chooses `formats` if there are any, else the recorded schema, else plain bytes.
    pub fn resolve(formats: &[MemberFormat], recorded: Option<KeySchema>) -> Result<KeyFormat> {
        if formats.is_empty() {
            return Ok(recorded.map_or_default(|KeySchema { name, members }| KeyFormat {
                members,
                source: Some(format!("the key type {name} has")),
            }));
        }
        if let Some(KeySchema { name, members }) = recorded {
            let pairs = formats.iter().zip(members.iter().map(|member| member.format));
            let mut typed_pairs = pairs.take_while(|(a, b)| !a.is_untyped() && !b.is_untyped());
            if let Some((given, stored)) = typed_pairs.find(|(given, stored)| *given != stored) {
                return Err(ErrorKind::Invalid.with_message(format!(
                    "--key-type has {given} where the table's key type {name} has {stored}"
                )));
            }
        }
        let members = formats.iter().map(|format| format.to_member()).collect();
        Ok(KeyFormat { members, source: Some("--key-type names".to_owned()) })
    }

    pub fn list_member_formats(&self) -> impl Iterator<Item = MemberFormat> {
        self.members.iter().map(|member| member.format)
    }

    pub fn is_known(&self) -> bool {
        self.source.is_some()
    }

    pub fn parse_key(&self, texts: &[String]) -> Result<Vec<u8>> {
        if texts.len() < self.members.len() {
            return Err(self.make_count_error(texts));
        }
        self.parse_prefix(texts)
    }

    /// Returns the bytes that a key begins with if its leading members are `texts`.
    pub fn parse_prefix(&self, texts: &[String]) -> Result<Vec<u8>> {
        if texts.len() > self.members.len() {
            return Err(self.make_count_error(texts));
        }
        let mut key = Vec::new();
        for (index, (Member { format, width }, text)) in self.members.iter().zip(texts).enumerate()
        {
            let make_error = || ErrorKind::Invalid.with_context(format!("{text:?} is no {format}"));
            let bytes = format.parse_member(text).map_err(make_error())?;
            match width {
                None if index + 1 < self.members.len() => {
                    Prefix::<Delimited>::encode_prefix(&bytes[..], &mut key);
                }
                Some(width) if index + 1 < texts.len() && bytes.len() != *width => {
                    return Err(make_error()(
                        format!("{} bytes, expected {width}", bytes.len()).into(),
                    ));
                }
                _ => key.extend(bytes),
            }
        }
        Ok(key)
    }

    /// Returns the members of `key`, or the whole key as one if it does not have this format.
    pub fn format_key(&self, key: &[u8]) -> Vec<String> {
        self.split_key(key)
            .unwrap_or_else(|| Vec::from_iter(MemberFormat::Bytes.format_member(key)))
    }

    fn split_key(&self, key: &[u8]) -> Option<Vec<String>> {
        let (last, leading) = self.members.split_last()?;
        let (mut texts, mut remaining) = (Vec::new(), key.to_vec());
        for member in leading {
            let (front, back) = match member.width {
                Some(width) => {
                    remaining.split_at_checked(width).map(|(a, b)| (a.into(), b.into()))?
                }
                None => Delimited::decode(&remaining)?,
            };
            texts.push(member.format.format_member(&front)?);
            remaining = back;
        }
        texts.push(last.format.format_member(&remaining)?);
        Some(texts)
    }

    fn make_count_error(&self, texts: &[String]) -> Error {
        let (given_count, expected_count) = (texts.len(), self.members.len());
        let source = self.source.as_deref().unwrap_or("without --key-type a key has");
        ErrorKind::Invalid.with_message(format!(
            "{given_count} members of a key were given, and {source} {expected_count}"
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tuple_has_the_same_bytes_as_in_the_engine() {
        let formats = [MemberFormat::I16, MemberFormat::Text, MemberFormat::U64];
        let format = KeyFormat::resolve(&formats, None).unwrap();
        let texts = ["-3", "a\0b", "7"].map(str::to_owned);
        let mut expected = Vec::new();
        (-3_i16, "a\0b".to_owned(), 7_u64).encode(&mut expected);
        assert_eq!(format.parse_key(&texts).unwrap(), expected);
        assert_eq!(format.format_key(&expected), texts);
    }
}
