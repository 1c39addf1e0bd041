//! A hash of a value in serde's data model, to compare values that need not implement `PartialEq`.
//!
//! The hash covers what MessagePack drops: `Some`, integer widths and the names of types. It
//! ignores the order within sequences and maps, because equal hash sets iterate in different orders.

use std::cell::Cell;

use serde::ser::{self, Serialize, Serializer};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::depth::{Depth, DepthExceeded};

#[derive(Debug, thiserror::Error)]
pub(super) enum Error {
    #[error(transparent)]
    Depth(#[from] DepthExceeded),
    #[error("{0}")]
    Custom(Box<str>),
}

impl ser::Error for Error {
    fn custom<T: std::fmt::Display>(message: T) -> Self {
        Self::Custom(message.to_string().into())
    }
}

type Result<T = u64> = std::result::Result<T, Error>;

/// Fails if `value` exceeds the depth limit, or if its `Serialize` implementation fails.
#[inline]
pub(super) fn compute_fingerprint<T: Serialize>(value: &T) -> Result {
    let hash_form = |form: &Form| value.serialize(Hasher { depth: Depth::default(), form });
    let compact = Form { is_human_readable: false, was_queried: Cell::new(false) };
    let compact_hash = hash_form(&compact)?;
    if !compact.was_queried.get() {
        return Ok(compact_hash);
    }
    // Only the compact form distinguishes an `IpAddr` from a `String`, and only the human-readable
    // form has the scope id of a `SocketAddrV6`. A type need not support the second.
    let human_readable_hash = hash_form(&Form { is_human_readable: true, ..compact });
    Ok(combine_hashes(compact_hash, human_readable_hash.unwrap_or_default()))
}

/// Which of its two representations a type is asked for.
struct Form {
    is_human_readable: bool,
    /// Whether any part of the value has two representations.
    was_queried: Cell<bool>,
}

/// Distinguishes the types of the data model.
#[derive(Clone, Copy)]
#[rustfmt::skip]
enum Tag {
    Bool, Char, I8, I16, I32, I64, I128, U8, U16, U32, U64, U128, F32, F64, Str, Bytes,
    None, Some, Unit, UnitStruct, Newtype, Variant, Sequence, Tuple, Map, Struct,
}

impl Tag {
    /// Multiples of 2⁶⁴/φ, so that two tags do not differ in only the bits of a small integer.
    #[inline]
    fn to_seed(self) -> u64 {
        (self as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15)
    }

    #[inline]
    fn hash_bytes(self, bytes: &[u8]) -> u64 {
        xxh3_64_with_seed(bytes, self.to_seed())
    }

    /// Names are short literals, so this usually compiles to a constant.
    #[inline(always)]
    fn hash_name(self, name: &str) -> u64 {
        let add_byte =
            |hash: u64, byte| hash.wrapping_mul(0x0100_0000_01b3).wrapping_add(u64::from(byte));
        name.bytes().fold(self.to_seed(), add_byte)
    }

    #[inline]
    fn hash_word(self, word: u64) -> u64 {
        combine_hashes(self.to_seed(), word)
    }
}

/// A folded multiplication. It depends on the order of its arguments.
#[inline]
fn combine_hashes(first: u64, second: u64) -> u64 {
    let product = u128::from(first.rotate_left(23) ^ second) * 0xa076_1d64_78bd_642f;
    (product >> 64) as u64 ^ product as u64
}

#[inline]
fn hash_variant(enum_name: &str, variant_index: u32) -> u64 {
    combine_hashes(Tag::Variant.hash_name(enum_name), variant_index.into())
}

#[derive(Clone, Copy)]
struct Hasher<'a> {
    depth: Depth,
    form: &'a Form,
}

impl<'a> Hasher<'a> {
    #[inline]
    fn enter_container(self) -> Result<Self> {
        Ok(Self { depth: self.depth.enter_container()?, ..self })
    }

    #[inline]
    fn begin_compound(self, hash: u64) -> Result<CompoundHasher<'a>> {
        Ok(CompoundHasher { element_hasher: self.enter_container()?, hash, key_hash: 0 })
    }

    #[inline]
    fn hash_wrapped<T: Serialize + ?Sized>(self, wrapper_hash: u64, value: &T) -> Result {
        Ok(combine_hashes(
            wrapper_hash,
            value.serialize(Self { depth: self.depth.enter_wrapper()?, ..self })?,
        ))
    }
}

macro_rules! hash_scalars {
    ($($method:ident($value:ident: $type:ty) => $hash:expr;)+) => {$(
        #[inline]
        fn $method(self, $value: $type) -> Result {
            Ok($hash)
        }
    )+};
}

impl<'a> Serializer for Hasher<'a> {
    type Ok = u64;
    type Error = Error;
    type SerializeSeq = CompoundHasher<'a>;
    type SerializeTuple = CompoundHasher<'a>;
    type SerializeTupleStruct = CompoundHasher<'a>;
    type SerializeTupleVariant = CompoundHasher<'a>;
    type SerializeMap = CompoundHasher<'a>;
    type SerializeStruct = CompoundHasher<'a>;
    type SerializeStructVariant = CompoundHasher<'a>;

    hash_scalars! {
        serialize_bool(value: bool) => Tag::Bool.hash_word(value.into());
        serialize_char(value: char) => Tag::Char.hash_word(value.into());
        serialize_i8(value: i8) => Tag::I8.hash_word(value as u64);
        serialize_i16(value: i16) => Tag::I16.hash_word(value as u64);
        serialize_i32(value: i32) => Tag::I32.hash_word(value as u64);
        serialize_i64(value: i64) => Tag::I64.hash_word(value as u64);
        serialize_i128(value: i128) => Tag::I128.hash_bytes(&value.to_le_bytes());
        serialize_u8(value: u8) => Tag::U8.hash_word(value.into());
        serialize_u16(value: u16) => Tag::U16.hash_word(value.into());
        serialize_u32(value: u32) => Tag::U32.hash_word(value.into());
        serialize_u64(value: u64) => Tag::U64.hash_word(value);
        serialize_u128(value: u128) => Tag::U128.hash_bytes(&value.to_le_bytes());
        serialize_f32(value: f32) => Tag::F32.hash_word(value.to_bits().into());
        serialize_f64(value: f64) => Tag::F64.hash_word(value.to_bits());
        serialize_str(value: &str) => Tag::Str.hash_bytes(value.as_bytes());
        serialize_bytes(value: &[u8]) => Tag::Bytes.hash_bytes(value);
        serialize_unit_struct(name: &'static str) => Tag::UnitStruct.hash_name(name);
    }

    #[inline]
    fn serialize_none(self) -> Result {
        Ok(Tag::None.hash_word(0))
    }

    #[inline]
    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result {
        self.hash_wrapped(Tag::Some.to_seed(), value)
    }

    #[inline]
    fn serialize_unit(self) -> Result {
        Ok(Tag::Unit.hash_word(0))
    }

    #[inline]
    fn serialize_unit_variant(self, name: &'static str, index: u32, _: &'static str) -> Result {
        Ok(hash_variant(name, index))
    }

    #[inline]
    fn serialize_newtype_struct<T: Serialize + ?Sized>(
        self,
        name: &'static str,
        value: &T,
    ) -> Result {
        self.hash_wrapped(Tag::Newtype.hash_name(name), value)
    }

    #[inline]
    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        name: &'static str,
        index: u32,
        _: &'static str,
        value: &T,
    ) -> Result {
        Ok(combine_hashes(hash_variant(name, index), value.serialize(self.enter_container()?)?))
    }

    #[inline]
    fn serialize_seq(self, _: Option<usize>) -> Result<CompoundHasher<'a>> {
        self.begin_compound(Tag::Sequence.to_seed())
    }

    #[inline]
    fn serialize_tuple(self, _: usize) -> Result<CompoundHasher<'a>> {
        self.begin_compound(Tag::Tuple.to_seed())
    }

    #[inline]
    fn serialize_tuple_struct(self, name: &'static str, _: usize) -> Result<CompoundHasher<'a>> {
        self.begin_compound(Tag::Tuple.hash_name(name))
    }

    #[inline]
    fn serialize_tuple_variant(
        self,
        name: &'static str,
        index: u32,
        _: &'static str,
        _: usize,
    ) -> Result<CompoundHasher<'a>> {
        self.enter_container()?.begin_compound(hash_variant(name, index))
    }

    #[inline]
    fn serialize_map(self, _: Option<usize>) -> Result<CompoundHasher<'a>> {
        self.begin_compound(Tag::Map.to_seed())
    }

    #[inline]
    fn serialize_struct(self, name: &'static str, _: usize) -> Result<CompoundHasher<'a>> {
        self.begin_compound(Tag::Struct.hash_name(name))
    }

    #[inline]
    fn serialize_struct_variant(
        self,
        name: &'static str,
        index: u32,
        variant: &'static str,
        length: usize,
    ) -> Result<CompoundHasher<'a>> {
        self.serialize_tuple_variant(name, index, variant, length)
    }

    #[inline]
    fn is_human_readable(&self) -> bool {
        self.form.was_queried.set(true);
        self.form.is_human_readable
    }
}

struct CompoundHasher<'a> {
    element_hasher: Hasher<'a>,
    hash: u64,
    /// The hash of the map key whose value comes next.
    key_hash: u64,
}

impl CompoundHasher<'_> {
    #[inline]
    fn add_ordered<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<()> {
        self.hash = combine_hashes(self.hash, value.serialize(self.element_hasher)?);
        Ok(())
    }

    #[inline]
    fn add_unordered<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<()> {
        let entry_hash = combine_hashes(self.key_hash, value.serialize(self.element_hasher)?);
        self.hash = self.hash.wrapping_add(entry_hash);
        Ok(())
    }

    #[inline]
    fn add_field<T: Serialize + ?Sized>(&mut self, name: &str, value: &T) -> Result<()> {
        self.hash ^= Tag::Str.hash_name(name);
        self.add_ordered(value)
    }
}

macro_rules! impl_compounds {
    ($($Trait:ident::$method:ident($($name:ident)?) => $add:ident;)+) => {$(
        impl ser::$Trait for CompoundHasher<'_> {
            type Ok = u64;
            type Error = Error;

            #[inline]
            fn $method<T: Serialize + ?Sized>(
                &mut self,
                $($name: &'static str,)?
                value: &T,
            ) -> Result<()> {
                self.$add($($name,)? value)
            }

            #[inline]
            fn end(self) -> Result {
                Ok(self.hash)
            }
        }
    )+};
}

impl_compounds! {
    SerializeSeq::serialize_element() => add_unordered;
    SerializeTuple::serialize_element() => add_ordered;
    SerializeTupleStruct::serialize_field() => add_ordered;
    SerializeTupleVariant::serialize_field() => add_ordered;
    SerializeStruct::serialize_field(name) => add_field;
    SerializeStructVariant::serialize_field(name) => add_field;
}

impl ser::SerializeMap for CompoundHasher<'_> {
    type Ok = u64;
    type Error = Error;

    #[inline]
    fn serialize_key<T: Serialize + ?Sized>(&mut self, key: &T) -> Result<()> {
        self.key_hash = key.serialize(self.element_hasher)?;
        Ok(())
    }

    #[inline]
    fn serialize_value<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<()> {
        self.add_unordered(value)
    }

    #[inline]
    fn end(self) -> Result {
        Ok(self.hash)
    }
}
