//! The description of a key type that the store records for each table.

use std::fmt;

use super::key::{Key, split_leading_member};
use crate::message::{HierarchicalKey, Timestamp};
use crate::util::encoding::{Decoder, Encoder};

/// Bounds the recursion over a stored description.
const MAX_TUPLE_DEPTH: usize = 128;

/// The type of a table's keys, as the store records it.
///
/// It describes the encoding and holds no Rust name, so a key type can be renamed or moved.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum KeyType {
    /// `[u8]` or `Vec<u8>`.
    Bytes,
    /// `[u8; N]`, with its length.
    ByteArray(usize),
    /// `str` or `String`.
    Text,
    /// `bool`.
    Bool,
    /// An unsigned integer, with its width in bytes.
    Unsigned(usize),
    /// A signed integer, with its width in bytes.
    Signed(usize),
    /// [`Timestamp`].
    Timestamp,
    /// [`MessageId`](crate::MessageId) or [`HierarchicalKey`].
    Id,
    /// A tuple, with the types of its members.
    Tuple(Vec<KeyType>),
    /// A type of the application's that does not override [`Key::key_type`], with its
    /// [`Key::WIDTH`].
    Custom(Option<usize>),
}

impl KeyType {
    /// The length of every encoded key, if tuples store this type without a delimiter.
    pub fn width(&self) -> Option<usize> {
        match *self {
            Self::ByteArray(width) | Self::Unsigned(width) | Self::Signed(width) => Some(width),
            Self::Bool => bool::WIDTH,
            Self::Timestamp => Timestamp::WIDTH,
            Self::Custom(width) => width,
            Self::Bytes | Self::Text | Self::Id | Self::Tuple(_) => None,
        }
    }

    /// Returns the type of `K` as a member of a tuple, whose layout follows `K::WIDTH`.
    pub(super) fn of_member<K: Key>() -> Self {
        let key_type = K::key_type();
        if key_type.width() == K::WIDTH { key_type } else { Self::Custom(K::WIDTH) }
    }

    /// Returns `true` if only the application's code can tell whether a key is valid.
    pub(super) fn has_custom_member(&self) -> bool {
        match self {
            Self::Tuple(members) => members.iter().any(Self::has_custom_member),
            other => matches!(other, Self::Custom(_)),
        }
    }

    /// Returns `true` if `key` is a valid encoding. For a custom type, only the width is known.
    pub(super) fn accepts_key(&self, mut key: &[u8]) -> bool {
        match self {
            Self::Text => str::from_utf8(key).is_ok(),
            Self::Bool => bool::decode(key).is_some(),
            Self::Id => HierarchicalKey::decode(key).is_some(),
            Self::Tuple(members) => members.split_last().is_some_and(|(last, leading)| {
                leading.iter().all(|member| {
                    split_leading_member(&mut key, member.width())
                        .is_some_and(|bytes| member.accepts_key(&bytes))
                }) && last.accepts_key(key)
            }),
            other => other.width().is_none_or(|width| width == key.len()),
        }
    }

    /// Formats an encoded key for an error message, with any text quoted and escaped.
    pub(super) fn format_key(&self, key: &[u8]) -> String {
        self.try_format_key(key).unwrap_or_else(|| format!("b\"{}\"", key.escape_ascii()))
    }

    fn try_format_key(&self, mut key: &[u8]) -> Option<String> {
        let decode_unsigned = |width: usize| {
            (key.len() == width && (1..=16).contains(&width))
                .then(|| key.iter().fold(0, |number, &byte| number << 8 | u128::from(byte)))
        };
        Some(match *self {
            Self::Text | Self::Id => format!("{:?}", str::from_utf8(key).ok()?),
            Self::Bool => bool::decode(key)?.to_string(),
            Self::Timestamp => Timestamp::decode(key)?.to_string(),
            Self::Unsigned(width) => decode_unsigned(width)?.to_string(),
            Self::Signed(width) => {
                decode_unsigned(width)?.wrapping_sub(1 << (8 * width - 1)).cast_signed().to_string()
            }
            Self::Tuple(ref members) => {
                let (last, leading) = members.split_last()?;
                let mut texts = Vec::new();
                for member in leading {
                    texts.push(member.format_key(&split_leading_member(&mut key, member.width())?));
                }
                texts.push(last.format_key(key));
                format!("({})", texts.join(", "))
            }
            Self::Bytes | Self::ByteArray(_) | Self::Custom(_) => return None,
        })
    }

    pub(super) fn encode(&self, out: &mut Vec<u8>) {
        let (tag, size) = match *self {
            Self::Bytes => (0, None),
            Self::ByteArray(length) => (1, Some(length)),
            Self::Text => (2, None),
            Self::Bool => (3, None),
            Self::Unsigned(width) => (4, Some(width)),
            Self::Signed(width) => (5, Some(width)),
            Self::Timestamp => (6, None),
            Self::Id => (7, None),
            Self::Tuple(ref members) => (8, Some(members.len())),
            Self::Custom(None) => (9, None),
            Self::Custom(width @ Some(_)) => (10, width),
        };
        out.push(tag);
        if let Some(size) = size {
            out.put_varint(size as u64);
        }
        if let Self::Tuple(members) = self {
            for member in members {
                member.encode(out);
            }
        }
    }

    pub(super) fn decode(bytes: &[u8]) -> Option<Self> {
        let mut fields = Decoder(bytes);
        Self::decode_nested(&mut fields, 0).filter(|_| fields.is_empty())
    }

    pub(super) fn decode_nested(fields: &mut Decoder<'_>, depth: usize) -> Option<Self> {
        Some(match fields.byte()? {
            0 => Self::Bytes,
            1 => Self::ByteArray(fields.number()?),
            2 => Self::Text,
            3 => Self::Bool,
            4 => Self::Unsigned(fields.number()?),
            5 => Self::Signed(fields.number()?),
            6 => Self::Timestamp,
            7 => Self::Id,
            8 if depth < MAX_TUPLE_DEPTH => {
                let members = (0..fields.varint()?).map(|_| Self::decode_nested(fields, depth + 1));
                Self::Tuple(members.collect::<Option<_>>()?)
            }
            9 => Self::Custom(None),
            10 => Self::Custom(Some(fields.number()?)),
            _ => return None,
        })
    }
}

impl fmt::Display for KeyType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bytes => f.write_str("[u8]"),
            Self::ByteArray(length) => write!(f, "[u8; {length}]"),
            Self::Text => f.write_str("str"),
            Self::Bool => f.write_str("bool"),
            Self::Unsigned(width) => write!(f, "u{}", width.saturating_mul(8)),
            Self::Signed(width) => write!(f, "i{}", width.saturating_mul(8)),
            Self::Timestamp => f.write_str("Timestamp"),
            Self::Id => f.write_str("MessageId"),
            Self::Tuple(members) => {
                let names: Vec<_> = members.iter().map(Self::to_string).collect();
                write!(f, "({})", names.join(", "))
            }
            Self::Custom(None) => f.write_str("custom"),
            Self::Custom(Some(width)) => write!(f, "custom[{width}]"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::message::MessageId;

    #[test]
    fn stored_descriptions_never_change() {
        let cases: [(KeyType, &[u8], &str); 9] = [
            (Vec::<u8>::key_type(), &[0], "[u8]"),
            (<[u8; 300]>::key_type(), &[1, 0xac, 2], "[u8; 300]"),
            (String::key_type(), &[2], "str"),
            (u32::key_type(), &[4, 4], "u32"),
            (i128::key_type(), &[5, 16], "i128"),
            (MessageId::key_type(), &[7], "MessageId"),
            (
                <((bool, u8), Timestamp)>::key_type(),
                &[8, 2, 8, 2, 3, 4, 1, 6],
                "((bool, u8), Timestamp)",
            ),
            (KeyType::Custom(None), &[9], "custom"),
            (KeyType::Custom(Some(8)), &[10, 8], "custom[8]"),
        ];
        for (key_type, stored, name) in cases {
            let mut encoded = Vec::new();
            key_type.encode(&mut encoded);
            assert_eq!((&encoded[..], &key_type.to_string()[..]), (stored, name));
            assert_eq!(KeyType::decode(stored), Some(key_type));
        }
    }

    #[test]
    fn keys_are_formatted_as_rust_literals() {
        fn format_key<K: Key>(key: K) -> String {
            let mut encoded = Vec::new();
            key.encode(&mut encoded);
            K::key_type().format_key(&encoded)
        }
        assert_eq!(format_key((i128::MIN, u128::MAX)), format!("{:?}", (i128::MIN, u128::MAX)));
        let key = ("a\n\0".to_owned(), -3i16, true, vec![0xFF, b'"']);
        assert_eq!(format_key(key), r#"("a\n\0", -3, true, b"\xff\"")"#);
        assert_eq!(u16::key_type().format_key(&[1]), r#"b"\x01""#);
    }

    #[test]
    fn malformed_descriptions_are_rejected() {
        for stored in [&[][..], &[11], &[2, 2], &[4], &[8, 2, 2], &[8, 1].repeat(100_000)] {
            assert_eq!(KeyType::decode(stored), None);
        }
    }

    proptest::proptest! {
        #![proptest_config(crate::proptest_config::config())]

        #[test]
        fn a_description_accepts_the_keys_that_its_type_decodes(
            key in proptest::collection::vec(proptest::sample::select(&[0, 1, 0xFF][..]), 0..8),
        ) {
            type Tuple = (String, bool, (u8, Vec<u8>));
            assert_eq!(Tuple::key_type().accepts_key(&key), Tuple::decode(&key).is_some());
        }
    }
}
