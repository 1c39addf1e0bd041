//! The encodings of the application's values, and of this crate's own records.

use std::fmt;

use onceward::{BoxError, Codec, MessagePack};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize, Serializer};

use crate::error::{Result, check_size};

/// An encoded input, output, step result or signal, in the engine's default codec.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Value(#[serde(with = "serde_bytes")] Vec<u8>);

impl Value {
    /// The maximum size of a value, in bytes.
    pub const MAX_SIZE: usize = 4 << 20;

    /// Encodes `value`. Fails if it is too large, or would not decode to an equal value.
    pub fn encode<T: Serialize + DeserializeOwned>(value: &T) -> Result<Self> {
        let mut bytes = Vec::new();
        MessagePack::encode(value, &mut bytes).map_err(|cause| onceward::Error::Encode {
            name: std::any::type_name::<T>().to_owned(),
            cause: cause.into(),
        })?;
        check_size("workflow value", bytes.len(), Self::MAX_SIZE).map(|()| Self(bytes))
    }

    /// Decodes the value as a `T`.
    pub fn decode<T: Serialize + DeserializeOwned>(&self) -> Result<T> {
        Ok(MessagePack::decode(&self.0).map_err(|cause| onceward::Error::Decode {
            name: std::any::type_name::<T>().to_owned(),
            cause: cause.into(),
        })?)
    }

    /// Wraps MessagePack `bytes` that were encoded elsewhere. Fails if they are too large, or are not
    /// exactly one value.
    pub fn from_bytes(bytes: Vec<u8>) -> Result<Self> {
        check_size("workflow value", bytes.len(), Self::MAX_SIZE)?;
        let value = Self(bytes);
        value.decode::<AnyValue>().map(|_| value)
    }

    /// Returns the MessagePack bytes.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    /// Encodes `bytes` as a MessagePack binary, which has no size limit of its own.
    pub(crate) fn from_binary(bytes: &[u8]) -> Self {
        // Writing to a vector fails only above 4 GiB, and a reply has at most 32 MiB.
        Self(rmp_serde::to_vec(serde_bytes::Bytes::new(bytes)).unwrap_or_default())
    }
}

/// Decodes from any one value.
#[derive(Serialize, Deserialize)]
#[serde(transparent)]
struct AnyValue(#[serde(serialize_with = "serialize_unit")] IgnoredAny);

fn serialize_unit<S: Serializer>(_: &IgnoredAny, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_unit()
}

/// Omits the content, which may be personal data.
impl fmt::Debug for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Value({} bytes)", self.0.len())
    }
}

/// The codec of this crate's records: MessagePack without field names. A field can only be added
/// at the end, with a default.
pub(crate) struct Positional;

impl<T: Serialize + DeserializeOwned> Codec<T> for Positional {
    type Decoded = T;

    fn encode(record: &T, out: &mut Vec<u8>) -> Result<(), BoxError> {
        Ok(rmp_serde::encode::write(out, record)?)
    }

    fn decode(mut bytes: &[u8]) -> Result<T, BoxError> {
        let record = rmp_serde::from_read(&mut bytes)?;
        match bytes.len() {
            0 => Ok(record),
            count => Err(format!("the record has {count} trailing bytes").into()),
        }
    }
}

pub(crate) fn encode_record<T: Serialize + DeserializeOwned>(record: &T) -> Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(128);
    Positional::encode(record, &mut bytes).map_err(|cause| onceward::Error::Encode {
        name: std::any::type_name::<T>().to_owned(),
        cause: cause.into(),
    })?;
    Ok(bytes)
}

pub(crate) fn decode_record<T: Serialize + DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    Positional::decode(bytes).map_err(|cause| {
        onceward::Error::Malformed(format!("{}: {cause}", std::any::type_name::<T>())).into()
    })
}

/// A timestamp in a record. `Timestamp` itself serializes as text, which not every time has.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct StoredTime(i64);

impl From<onceward::Timestamp> for StoredTime {
    fn from(time: onceward::Timestamp) -> Self {
        Self(time.as_micros())
    }
}

impl From<StoredTime> for onceward::Timestamp {
    fn from(time: StoredTime) -> Self {
        Self::from_micros(time.0)
    }
}
