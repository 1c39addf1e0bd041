//! The default codec, which verifies that each value round-trips.

use std::any::{TypeId, type_name};

use rmp_serde::config::SerializerConfig;
use rmp_serde::decode::{self, ReadRefReader};
use rmp_serde::{Deserializer, Serializer};
use serde::Serialize;
use serde::de::{DeserializeOwned, IgnoredAny};

use super::checked::{Checked, Format};
use super::round_trip::{RoundTrip, encode_or_truncate};
use super::{Codec, MessagePack};
use crate::error::BoxError;

impl<T: Serialize + DeserializeOwned> Codec<T> for MessagePack {
    type Decoded = T;

    #[inline]
    fn encode(value: &T, out: &mut Vec<u8>) -> Result<(), BoxError> {
        if always_round_trips::<T>() {
            return Ok(rmp_serde::encode::write_named(out, value)?);
        }
        encode_or_truncate::<T>(out, |out| encode_verified(value, out))
    }

    #[inline]
    fn decode(bytes: &[u8]) -> Result<T, BoxError> {
        decode_exact(Deserializer::from_read_ref(bytes))
            .or_else(|compact_error| decode_human_readable(bytes, compact_error))
    }
}

/// Returns `true` for the standard types that need no verification. It compiles to a constant.
#[inline(always)]
fn always_round_trips<T>() -> bool {
    let id = typeid::of::<T>();
    macro_rules! is_any_of {
        ($($type:ty),+) => {
            $(id == TypeId::of::<$type>()
                || id == TypeId::of::<Option<$type>>()
                || id == TypeId::of::<Vec<$type>>())||+
        };
    }
    id == TypeId::of::<()>()
        || is_any_of!(u8, u16, u32, u64, u128, usize, i8, i16, i32, i64, i128, isize)
        || is_any_of!(bool, char, f32, f64, String)
}

/// Appends the compact form of `value` if that round-trips, or else the human-readable form.
///
/// Serde buffers the contents of tagged, untagged and flattened types and always deserializes that
/// buffer as human-readable, so an `IpAddr` inside one can only be read from its text form.
fn encode_verified<T: Serialize + DeserializeOwned>(
    value: &T,
    out: &mut Vec<u8>,
) -> Result<(), BoxError> {
    let round_trip = RoundTrip::<T, MessagePack>::new(value)?;
    let start = out.len();
    value.serialize(&mut Serializer::new(&mut *out).with_struct_map())?;
    if round_trip.compare(&out[start..]).is_ok() {
        return Ok(());
    }
    out.truncate(start);
    value.serialize(&mut Serializer::new(&mut *out).with_struct_map().with_human_readable())?;
    round_trip.verify(&out[start..])
}

#[inline]
fn decode_exact<T: DeserializeOwned>(
    mut deserializer: Deserializer<ReadRefReader<'_, [u8]>, impl SerializerConfig>,
) -> Result<T, BoxError> {
    let value = T::deserialize(Checked::new(&mut deserializer, Format::MessagePack))?;
    // The reader does not expose its position. Reading a scalar fails on the marker only at the end.
    match serde::Deserializer::deserialize_bool(&mut deserializer, IgnoredAny) {
        Err(decode::Error::InvalidMarkerRead(_)) => Ok(value),
        _ => Err("trailing bytes follow the MessagePack value".into()),
    }
}

#[cold]
fn decode_human_readable<T: DeserializeOwned>(
    bytes: &[u8],
    compact_error: BoxError,
) -> Result<T, BoxError> {
    decode_exact(Deserializer::from_read_ref(bytes).with_human_readable()).map_err(|_| {
        let hint = if looks_like_json(bytes) { "; the bytes look like JSON" } else { "" };
        let (length, type_name) = (bytes.len(), type_name::<T>());
        format!("{length} bytes are not a MessagePack `{type_name}`: {compact_error}{hint}").into()
    })
}

fn looks_like_json(bytes: &[u8]) -> bool {
    match bytes.trim_prefix("\u{feff}".as_bytes()).trim_ascii() {
        [b'{', .., b'}'] | [b'[', .., b']'] | [b'"', .., b'"'] => true,
        b"true" | b"false" | b"null" => true,
        number @ [b'-' | b'0'..=b'9', ..] => {
            str::from_utf8(number).is_ok_and(|number| number.parse::<f64>().is_ok())
        }
        _ => false,
    }
}
