//! Codecs, which convert typed values to and from bytes.

#[cfg(feature = "serde")]
mod checked;
#[cfg(feature = "serde")]
mod depth;
#[cfg(feature = "serde")]
mod fingerprint;
#[cfg(feature = "json")]
mod json;
#[cfg(feature = "serde")]
mod message_pack;
#[cfg(feature = "serde")]
mod round_trip;

#[cfg(feature = "json")]
pub use json::Json;

use crate::error::{BoxError, Error};

/// Encodes and decodes values of `T`, for a [`Table`](crate::Table) or a
/// [`MessageType`](crate::MessageType).
///
/// ```
/// use onceward::{BoxError, Codec, MessageType};
///
/// struct BigEndian;
///
/// impl Codec<u64> for BigEndian {
///     type Decoded = u64;
///
///     fn encode(value: &u64, out: &mut Vec<u8>) -> Result<(), BoxError> {
///         out.extend(value.to_be_bytes());
///         Ok(())
///     }
///
///     fn decode(bytes: &[u8]) -> Result<u64, BoxError> {
///         Ok(u64::from_be_bytes(bytes.try_into()?))
///     }
/// }
///
/// const READING: MessageType<u64, BigEndian> = MessageType::new("reading");
/// ```
pub trait Codec<T: ?Sized> {
    /// The type that a read returns: `T`, or its owned form.
    type Decoded;

    /// Appends `value` to `out`. The engine passes an empty buffer that holds nothing else.
    fn encode(value: &T, out: &mut Vec<u8>) -> Result<(), BoxError>;

    /// Decodes what [`encode`](Self::encode) appended. It must fail if `bytes` has anything more.
    fn decode(bytes: &[u8]) -> Result<Self::Decoded, BoxError>;

    /// Returns the encoding of `value` if `value` already holds it, which saves a put one copy.
    #[doc(hidden)]
    #[inline]
    fn as_encoded(_value: &T) -> Option<&[u8]> {
        None
    }
}

/// The default codec: MessagePack with field names, through serde.
///
/// The format is self-describing, so a struct that gains an optional field still reads what is
/// stored. Values may nest 128 deep, and decoding fails on trailing bytes.
///
/// Encoding decodes its own output, and fails if the result differs from the value, as
/// `Some(None)` would. It compares what `Serialize` exposes. It therefore cannot detect a field
/// that is never serialized, such as one with `#[serde(skip)]`, or two variants of a nested untagged
/// enum that hold the same types.
#[derive(Clone, Copy, Debug)]
pub struct MessagePack;

/// Stores a byte slice, a byte array or a string without any encoding.
///
/// ```
/// use onceward::{Codec, Raw};
///
/// assert_eq!(<Raw as Codec<[u8; 2]>>::decode(b"ok").unwrap(), *b"ok");
/// assert!(<Raw as Codec<[u8; 2]>>::decode(b"long").is_err());
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Raw;

impl Codec<[u8]> for Raw {
    type Decoded = Vec<u8>;

    #[inline]
    fn encode(value: &[u8], out: &mut Vec<u8>) -> Result<(), BoxError> {
        super::limits::check("value", value.len(), super::limits::VALUE)?;
        out.extend_from_slice(value);
        Ok(())
    }

    fn decode(bytes: &[u8]) -> Result<Vec<u8>, BoxError> {
        Ok(bytes.to_vec())
    }

    #[inline]
    fn as_encoded(value: &[u8]) -> Option<&[u8]> {
        Some(value)
    }
}

/// Decoding an array does not allocate.
impl<const N: usize> Codec<[u8; N]> for Raw {
    type Decoded = [u8; N];

    fn encode(value: &[u8; N], out: &mut Vec<u8>) -> Result<(), BoxError> {
        <Self as Codec<[u8]>>::encode(value, out)
    }

    fn decode(bytes: &[u8]) -> Result<[u8; N], BoxError> {
        bytes
            .try_into()
            .map_err(|_| format!("the value has {} bytes, expected {N}", bytes.len()).into())
    }

    #[inline]
    fn as_encoded(value: &[u8; N]) -> Option<&[u8]> {
        Some(value)
    }
}

impl Codec<str> for Raw {
    type Decoded = String;

    fn encode(value: &str, out: &mut Vec<u8>) -> Result<(), BoxError> {
        <Self as Codec<[u8]>>::encode(value.as_bytes(), out)
    }

    fn decode(bytes: &[u8]) -> Result<String, BoxError> {
        Ok(str::from_utf8(bytes)?.to_owned())
    }

    #[inline]
    fn as_encoded(value: &str) -> Option<&[u8]> {
        Some(value.as_bytes())
    }
}

/// Converts a codec's error for the table or subject `name`.
pub(crate) fn encode_error(name: &str, cause: BoxError) -> Error {
    match cause.downcast() {
        Ok(error) => *error,
        Err(cause) => Error::Encode { name: name.to_owned(), cause: cause.into() },
    }
}
