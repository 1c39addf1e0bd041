//! The key prefixes and key ranges that a scan accepts.

use std::ops::{
    Bound, Range, RangeBounds, RangeFrom, RangeFull, RangeInclusive, RangeTo, RangeToInclusive,
};

use super::key::{Key, encode_leading_member};

/// What keys of type `K` can start with.
///
/// | Key | Prefix |
/// |---|---|
/// | text | any text |
/// | bytes | any bytes |
/// | a tuple | its first member, or a tuple of its first two or three |
///
/// A tuple's members must match completely: `"ann"` finds `("ann", 1)` and not `("anna", 1)`. A `str`
/// can stand for a `String` that comes first.
pub trait Prefix<K: ?Sized> {
    /// Appends the bytes that every matching key starts with, and no other key does.
    fn encode_prefix(&self, out: &mut Vec<u8>);
}

macro_rules! plain_prefixes {
    ($([$($generics:tt)*] $Prefix:ty => $Key:ty;)+) => {$(
        impl<$($generics)*> Prefix<$Key> for $Prefix {
            fn encode_prefix(&self, out: &mut Vec<u8>) {
                self.encode(out);
            }
        }
    )+};
}

plain_prefixes! {
    [] str => str;
    [] str => String;
    [] String => str;
    [] String => String;
    [] [u8] => [u8];
    [] [u8] => Vec<u8>;
    [const N: usize] [u8] => [u8; N];
    [] Vec<u8> => [u8];
    [] Vec<u8> => Vec<u8>;
    [const N: usize] Vec<u8> => [u8; N];
    [const M: usize] [u8; M] => [u8];
    [const M: usize] [u8; M] => Vec<u8>;
    [const M: usize, const N: usize] [u8; M] => [u8; N];
}

macro_rules! first_member_prefixes {
    ($($Rest:ident),+) => {
        first_member_prefixes!([A, $($Rest),+] A => (A, $($Rest),+));
        first_member_prefixes!([$($Rest),+] str => (String, $($Rest),+));
        first_member_prefixes!([$($Rest),+] [u8] => (Vec<u8>, $($Rest),+));
    };
    ([$($Member:ident),+] $Prefix:ty => $Key:ty) => {
        impl<$($Member: Key),+> Prefix<$Key> for $Prefix {
            fn encode_prefix(&self, out: &mut Vec<u8>) {
                encode_leading_member(self, out);
            }
        }
    };
}

first_member_prefixes!(B);
first_member_prefixes!(B, C);
first_member_prefixes!(B, C, D);

macro_rules! tuple_prefixes {
    ($($Next:ident $next:tt),+; $($Rest:ident),+) => {
        impl<A: Key, $($Next: Key,)+ $($Rest: Key),+> Prefix<(A, $($Next,)+ $($Rest),+)>
            for (A, $($Next),+)
        {
            fn encode_prefix(&self, out: &mut Vec<u8>) {
                encode_leading_member(&self.0, out);
                $(encode_leading_member(&self.$next, out);)+
            }
        }

        impl<$($Next: Key,)+ $($Rest: Key),+> Prefix<(String, $($Next,)+ $($Rest),+)>
            for (&str, $($Next),+)
        {
            fn encode_prefix(&self, out: &mut Vec<u8>) {
                encode_leading_member(self.0, out);
                $(encode_leading_member(&self.$next, out);)+
            }
        }
    };
}

tuple_prefixes!(B 1; C);
tuple_prefixes!(B 1; C, D);
tuple_prefixes!(B 1, C 2; D);

/// A range of keys of type `K`: `..`, `"a".."b"`, `1..=5`, `&key..` or a pair of [`Bound`]s.
///
/// Its ends are keys or references to keys. Any form of text can bound a text key, and any form
/// of bytes a byte key.
pub trait KeyRange<K: ?Sized> {
    /// The start and the end, as stored bytes.
    fn encode_bounds(&self) -> (Bound<Vec<u8>>, Bound<Vec<u8>>);
}

impl<K: Key + ?Sized> KeyRange<K> for RangeFull {
    fn encode_bounds(&self) -> (Bound<Vec<u8>>, Bound<Vec<u8>>) {
        (Bound::Unbounded, Bound::Unbounded)
    }
}

// One impl for each range type, because one over `RangeBounds<E>` would leave `E` to be annotated.
macro_rules! key_ranges {
    ($($Range:ty),+) => {$(
        impl<K: Key + ?Sized, E: Endpoint<K>> KeyRange<K> for $Range {
            fn encode_bounds(&self) -> (Bound<Vec<u8>>, Bound<Vec<u8>>) {
                (self.start_bound().map(E::to_bytes), self.end_bound().map(E::to_bytes))
            }
        }
    )+};
}

key_ranges!(
    Range<E>,
    RangeFrom<E>,
    RangeInclusive<E>,
    RangeTo<E>,
    RangeToInclusive<E>,
    (Bound<E>, Bound<E>)
);

/// One end of a range of keys of type `K`. It is not exported, so the set of these is closed.
pub trait Endpoint<K: ?Sized> {
    /// Appends the encoded key of this endpoint.
    fn encode_endpoint(&self, out: &mut Vec<u8>);

    /// Returns the encoded key of this endpoint.
    fn to_bytes(&self) -> Vec<u8> {
        let mut out = Vec::new();
        self.encode_endpoint(&mut out);
        out
    }
}

macro_rules! endpoints {
    ($([$($generics:tt)*] $Endpoint:ty => $Key:ty;)+) => {$(
        impl<$($generics)*> Endpoint<$Key> for $Endpoint {
            fn encode_endpoint(&self, out: &mut Vec<u8>) {
                self.encode(out);
            }
        }
    )+};
}

endpoints! {
    [K: Key] K => K;
    [K: Key + ?Sized] &K => K;
    [] &str => String;
    [] String => str;
    [] &String => str;
    [] &[u8] => Vec<u8>;
    [] Vec<u8> => [u8];
    [] &Vec<u8> => [u8];
    [const N: usize] [u8; N] => [u8];
    [const N: usize] [u8; N] => Vec<u8>;
    [const N: usize] &[u8; N] => [u8];
    [const N: usize] &[u8; N] => Vec<u8>;
}

#[cfg(test)]
mod tests {
    use std::ops::Bound::{Excluded, Included, Unbounded};

    use proptest::prelude::*;

    use super::*;

    fn encode_range<K: ?Sized>(range: impl KeyRange<K>) -> (Bound<Vec<u8>>, Bound<Vec<u8>>) {
        range.encode_bounds()
    }

    fn starts_with<K: Key + ?Sized>(key: &K, prefix: &(impl Prefix<K> + ?Sized)) -> bool {
        let (mut key_bytes, mut prefix_bytes) = (Vec::new(), Vec::new());
        key.encode(&mut key_bytes);
        prefix.encode_prefix(&mut prefix_bytes);
        key_bytes.starts_with(&prefix_bytes)
    }

    #[test]
    fn no_range_type_needs_an_annotation() {
        assert_eq!(encode_range::<u16>(..), (Unbounded, Unbounded));
        assert_eq!(encode_range::<u16>(1..=5), (Included(vec![0, 1]), Included(vec![0, 5])));
        assert_eq!(encode_range::<u16>(&1..), (Included(vec![0, 1]), Unbounded));
        assert_eq!(encode_range::<i8>(..-1), (Unbounded, Excluded(vec![0x7F])));
        assert_eq!(encode_range::<(u8, u8)>(..=(1, 2)), (Unbounded, Included(vec![1, 2])));
        assert_eq!(encode_range::<u8>((Excluded(1), Unbounded)), (Excluded(vec![1]), Unbounded));
    }

    #[test]
    fn any_form_of_text_or_bytes_bounds_a_range() {
        let expected = (Included(b"a".to_vec()), Excluded(b"b".to_vec()));
        let (a, b) = ("a".to_owned(), "b".to_owned());
        assert_eq!(encode_range::<str>("a".."b"), expected);
        assert_eq!(encode_range::<str>(&a..&b), expected);
        assert_eq!(encode_range::<str>((Included("a"), Excluded("b"))), expected);
        assert_eq!(encode_range::<String>("a".."b"), expected);
        assert_eq!(encode_range::<String>(&a..&b), expected);
        assert_eq!(encode_range::<[u8]>(b"a"..b"b"), expected);
        assert_eq!(encode_range::<Vec<u8>>(a.as_bytes()..b.as_bytes()), expected);
    }

    #[test]
    fn text_and_bytes_match_any_prefix() {
        assert!(starts_with("anna", "ann"));
        assert!(starts_with(&"anna".to_owned(), ""));
        assert!(starts_with(&b"anna"[..], b"ann"));
        assert!(starts_with(b"anna", &b"ann"[..]));
        assert!(!starts_with("an", "ann"));
    }

    #[test]
    fn a_literal_takes_the_type_of_the_member() {
        assert!(starts_with(&(7u64, true), &7));
        assert!(starts_with(&("ann".to_owned(), 7u64, true), &("ann", 7)));
    }

    const TEXT: &str = "[\0a]{0,2}";

    proptest! {
        #![proptest_config(crate::proptest_config::config())]

        #[test]
        fn tuple_prefixes_match_complete_members(
            key in (TEXT, 0..2u8, TEXT, TEXT),
            (a, b, c) in (TEXT, 0..2u8, TEXT),
        ) {
            prop_assert_eq!(starts_with(&key, a.as_str()), key.0 == a);
            prop_assert_eq!(starts_with(&key, &a), key.0 == a);
            prop_assert_eq!(starts_with(&key, &(a.as_str(), b)), key.0 == a && key.1 == b);
            let three = (key.0.clone(), b, c);
            prop_assert_eq!(starts_with(&key, &three), key.1 == b && key.2 == three.2);
        }
    }
}
