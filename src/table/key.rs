//! Keys whose bytes sort as their values do.
//!
//! ```text
//! text, bytes        as they are
//! unsigned, bool     big-endian
//! signed, time       big-endian, with the sign bit flipped
//! tuple              its members in turn; one of varying width that is not the last has each
//!                    00 written as 00 FF, and is closed by 00 00
//! ```
//!
//! These bytes are stored, so they must never change.

use std::borrow::Cow;

use super::KeyType;
use crate::message::{HierarchicalKey, MessageId, Timestamp};

/// After a zero byte: the member ends here. It sorts before any longer member.
const TERMINATOR: u8 = 0x00;
/// After a zero byte: that zero belongs to the member.
const ESCAPED_ZERO: u8 = 0xFF;

/// The length of the zero byte and the `TERMINATOR` that close a member.
pub(super) const TERMINATOR_LENGTH: usize = 2;

/// A type that can be the key of a table.
///
/// A table is sorted by the encoded bytes, so they must sort as the values do, and `decode` must
/// undo `encode`. Text, bytes, integers, `bool`, times, ids and tuples of up to four keys are
/// covered. A newtype delegates to the type that it wraps:
///
/// ```
/// use onceward::{Key, KeyType};
///
/// struct Account(u64);
///
/// impl Key for Account {
///     type Owned = Self;
///     const WIDTH: Option<usize> = u64::WIDTH;
///
///     fn encode(&self, out: &mut Vec<u8>) {
///         self.0.encode(out);
///     }
///
///     fn decode(bytes: &[u8]) -> Option<Self> {
///         u64::decode(bytes).map(Self)
///     }
///
///     fn key_type() -> KeyType {
///         u64::key_type()
///     }
/// }
/// ```
pub trait Key {
    /// The type that a stored key decodes to: `String` for `str`, and most often `Self`.
    type Owned;

    /// The length of every encoding, if all have the same. Such a key needs no delimiter inside a
    /// tuple, so changing this changes the stored bytes.
    const WIDTH: Option<usize> = None;

    /// Appends this key's bytes to `out`.
    fn encode(&self, out: &mut Vec<u8>);

    /// The key that `bytes` encode, or `None` if they are not exactly one key of this type.
    fn decode(bytes: &[u8]) -> Option<Self::Owned>;

    /// The type that the store records for a table of these keys, and checks each use against.
    ///
    /// A newtype returns that of the type it wraps. The default identifies a type only by its
    /// [`WIDTH`](Self::WIDTH). The result must not change while a table has rows.
    fn key_type() -> KeyType {
        KeyType::Custom(Self::WIDTH)
    }
}

/// Appends `key` as a non-final tuple member.
pub(super) fn encode_leading_member<K: Key + ?Sized>(key: &K, out: &mut Vec<u8>) {
    let start = out.len();
    key.encode(out);
    if K::WIDTH.is_none() {
        escape_member(out, start);
    }
}

/// Escapes the zero bytes of `out[start..]` in place, and appends the terminator.
#[inline]
pub(super) fn escape_member(out: &mut Vec<u8>, start: usize) {
    let mut source = out.len();
    let mut zero_count = out.iter().skip(start).filter(|&&byte| byte == 0).count();
    out.resize(source + zero_count, 0);
    // Each byte moves right by the number of zeros before it.
    while zero_count > 0 {
        source -= 1;
        if out[source] == 0 {
            out[source + zero_count] = ESCAPED_ZERO;
            zero_count -= 1;
        }
        out[source + zero_count] = out[source];
    }
    out.extend([0, TERMINATOR]);
}

/// Returns the length of the escaped member at the front of `bytes`, with its terminator.
#[inline]
pub(super) fn measure_escaped_member(bytes: &[u8]) -> Option<usize> {
    let terminator_index = bytes.array_windows().position(|pair| *pair == [0, TERMINATOR])?;
    Some(terminator_index + TERMINATOR_LENGTH)
}

/// Removes a non-final tuple member from the front of `bytes`, and returns its unescaped bytes.
#[inline]
pub(super) fn split_leading_member<'a>(
    bytes: &mut &'a [u8],
    width: Option<usize>,
) -> Option<Cow<'a, [u8]>> {
    if let Some(width) = width {
        return bytes.split_off(..width).map(Cow::Borrowed);
    }
    let mut unescaped = Vec::new();
    loop {
        let chunk = bytes.split_off(..bytes.iter().position(|&byte| byte == 0)?)?;
        match bytes.split_off(..2)? {
            [_, TERMINATOR] if unescaped.is_empty() => return Some(chunk.into()),
            [_, TERMINATOR] => return Some([&unescaped, chunk].concat().into()),
            [_, ESCAPED_ZERO] => unescaped.extend(chunk.iter().chain(&[0])),
            _ => return None,
        }
    }
}

impl Key for [u8] {
    type Owned = Vec<u8>;

    fn encode(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(self);
    }

    fn decode(bytes: &[u8]) -> Option<Vec<u8>> {
        Some(bytes.to_vec())
    }

    fn key_type() -> KeyType {
        KeyType::Bytes
    }
}

impl Key for Vec<u8> {
    type Owned = Self;

    fn encode(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(self);
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        <[u8]>::decode(bytes)
    }

    fn key_type() -> KeyType {
        KeyType::Bytes
    }
}

impl<const N: usize> Key for [u8; N] {
    type Owned = Self;
    const WIDTH: Option<usize> = Some(N);

    fn encode(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(self);
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        bytes.try_into().ok()
    }

    fn key_type() -> KeyType {
        KeyType::ByteArray(N)
    }
}

impl Key for str {
    type Owned = String;

    fn encode(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(self.as_bytes());
    }

    fn decode(bytes: &[u8]) -> Option<String> {
        str::from_utf8(bytes).ok().map(str::to_owned)
    }

    fn key_type() -> KeyType {
        KeyType::Text
    }
}

impl Key for String {
    type Owned = Self;

    fn encode(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(self.as_bytes());
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        str::decode(bytes)
    }

    fn key_type() -> KeyType {
        KeyType::Text
    }
}

impl Key for bool {
    type Owned = Self;
    const WIDTH: Option<usize> = Some(1);

    fn encode(&self, out: &mut Vec<u8>) {
        out.push(u8::from(*self));
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        match bytes {
            [0] => Some(false),
            [1] => Some(true),
            _ => None,
        }
    }

    fn key_type() -> KeyType {
        KeyType::Bool
    }
}

// `MIN` is the sign bit of a signed integer, and zero for an unsigned one.
macro_rules! integer_keys {
    ($variant:ident: $($integer:ty),+) => {$(
        impl Key for $integer {
            type Owned = Self;
            const WIDTH: Option<usize> = Some(size_of::<Self>());

            fn encode(&self, out: &mut Vec<u8>) {
                out.extend_from_slice(&(self ^ Self::MIN).to_be_bytes());
            }

            fn decode(bytes: &[u8]) -> Option<Self> {
                Some(Self::from_be_bytes(bytes.try_into().ok()?) ^ Self::MIN)
            }

            fn key_type() -> KeyType {
                KeyType::$variant(size_of::<Self>())
            }
        }
    )+};
}

integer_keys!(Unsigned: u8, u16, u32, u64, u128);
integer_keys!(Signed: i8, i16, i32, i64, i128);

impl Key for Timestamp {
    type Owned = Self;
    const WIDTH: Option<usize> = Some(8);

    fn encode(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(&self.to_bytes());
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        bytes.try_into().ok().map(Self::from_bytes)
    }

    fn key_type() -> KeyType {
        KeyType::Timestamp
    }
}

impl Key for HierarchicalKey {
    type Owned = Self;

    fn encode(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(self.as_bytes());
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        Self::from_canonical(bytes).ok()
    }

    fn key_type() -> KeyType {
        KeyType::Id
    }
}

impl Key for MessageId {
    type Owned = Self;

    fn encode(&self, out: &mut Vec<u8>) {
        self.key().encode(out);
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        HierarchicalKey::decode(bytes).map(Self::from)
    }

    fn key_type() -> KeyType {
        KeyType::Id
    }
}

macro_rules! tuple_key {
    ($($Leading:ident $leading:tt),+; $Last:ident $last:tt) => {
        impl<$($Leading: Key,)+ $Last: Key> Key for ($($Leading,)+ $Last) {
            type Owned = ($($Leading::Owned,)+ $Last::Owned);

            fn encode(&self, out: &mut Vec<u8>) {
                $(encode_leading_member(&self.$leading, out);)+
                self.$last.encode(out);
            }

            fn decode(mut bytes: &[u8]) -> Option<Self::Owned> {
                Some((
                    $($Leading::decode(&split_leading_member(&mut bytes, $Leading::WIDTH)?)?,)+
                    $Last::decode(bytes)?,
                ))
            }

            fn key_type() -> KeyType {
                KeyType::Tuple(vec![$(KeyType::of_member::<$Leading>(),)+ $Last::key_type()])
            }
        }
    };
}

tuple_key!(A 0; B 1);
tuple_key!(A 0, B 1; C 2);
tuple_key!(A 0, B 1, C 2; D 3);

#[cfg(test)]
mod tests {
    use std::fmt::Debug;

    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::sample::select;
    use proptest::test_runner::TestRunner;

    use super::*;

    fn encode_key<K: Key + ?Sized>(key: &K) -> Vec<u8> {
        let mut out = Vec::new();
        key.encode(&mut out);
        out
    }

    fn make_runner() -> TestRunner {
        TestRunner::new(crate::proptest_config::config())
    }

    fn check_order_and_round_trip<K: Key<Owned = K> + Ord + Debug>(keys: impl Strategy<Value = K>) {
        let result = make_runner().run(&(&keys, &keys), |(a, b)| {
            let bytes = encode_key(&a);
            prop_assert_eq!(bytes.cmp(&encode_key(&b)), a.cmp(&b));
            prop_assert!(K::WIDTH.is_none_or(|width| width == bytes.len()));
            prop_assert_eq!(K::decode(&bytes), Some(a));
            Ok(())
        });
        result.unwrap();
    }

    /// Uses the delimiter and escape bytes, to cover each combination of them.
    fn generate_bytes(max_length: usize) -> impl Strategy<Value = Vec<u8>> {
        vec(select(&[0, 1, 0xFF][..]), 0..=max_length)
    }

    const TEXT: &str = "[\0aé]{0,2}";

    #[test]
    fn single_keys_keep_their_order_and_round_trip() {
        macro_rules! check_any {
            ($($key:ty),+) => { $(check_order_and_round_trip(any::<$key>());)+ };
        }
        check_any!(u8, u16, u32, u64, u128, i8, i16, i32, i64, i128, bool, [u8; 3]);
        check_order_and_round_trip(TEXT);
        check_order_and_round_trip(generate_bytes(3));
        check_order_and_round_trip(any::<i64>().prop_map(Timestamp::from_micros));
        check_order_and_round_trip(
            vec("[a/]{1,2}", 1..3).prop_map(|s| HierarchicalKey::from_segments(s).unwrap()),
        );
    }

    #[test]
    fn tuples_keep_their_order_and_round_trip() {
        check_order_and_round_trip((generate_bytes(2), generate_bytes(2)));
        check_order_and_round_trip((TEXT, any::<i8>()));
        check_order_and_round_trip((-1..2i32, generate_bytes(2), TEXT));
        check_order_and_round_trip((any::<bool>(), generate_bytes(1), TEXT, generate_bytes(2)));
        check_order_and_round_trip(((generate_bytes(1), generate_bytes(1)), (TEXT, any::<u8>())));
    }

    #[test]
    fn bytes_that_decode_are_the_only_encoding() {
        let result = make_runner().run(&generate_bytes(8), |bytes| {
            if let Some(key) = <(Vec<u8>, bool, Vec<u8>)>::decode(&bytes) {
                prop_assert_eq!(encode_key(&key), bytes);
            }
            Ok(())
        });
        result.unwrap();
    }

    #[test]
    fn bytes_of_another_type_are_rejected() {
        assert_eq!(u16::decode(&[1]), None);
        assert_eq!(u16::decode(&[1, 2, 3]), None);
        assert_eq!(bool::decode(&[2]), None);
        assert_eq!(str::decode(&[0xFF]), None);
        assert_eq!(HierarchicalKey::decode(b"a//b"), None);
        assert_eq!(<(u16, String)>::decode(&[1]), None);
        for bytes in [&b"a"[..], b"a\0", b"a\0\x01b", b"a\0\xff"] {
            assert_eq!(<(String, String)>::decode(bytes), None);
        }
    }

    #[test]
    fn the_stored_bytes_never_change() {
        assert_eq!(encode_key("a\0b"), b"a\0b");
        assert_eq!(encode_key(&[0u8, 7][..]), [0, 7]);
        assert_eq!(encode_key(&true), [1]);
        assert_eq!(encode_key(&0x0102u16), [1, 2]);
        assert_eq!(encode_key(&-2i16), [0x7F, 0xFE]);
        assert_eq!(encode_key(&Timestamp::from_micros(1)), [0x80, 0, 0, 0, 0, 0, 0, 1]);
        let tuple = (1u16, "a\0b".to_owned(), [0u8], "c\0".to_owned());
        assert_eq!(encode_key(&tuple), b"\0\x01a\0\xffb\0\0\0c\0");

        let id = MessageId::from(HierarchicalKey::from_segments(["a", "b/c"]).unwrap());
        assert_eq!(encode_key(&id), br"a/b\/c");
        assert_eq!(MessageId::decode(br"a/b\/c"), Some(id));
    }
}
