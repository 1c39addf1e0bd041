//! The JSON codec, which verifies that each value round-trips.

use std::any::type_name;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Codec;
use super::checked::{Checked, Format};
use super::round_trip::{RoundTrip, encode_or_truncate};
use crate::error::BoxError;

/// A codec for compact JSON, through serde. It requires the `json` feature.
///
/// As with [`MessagePack`](crate::MessagePack), encoding fails unless the value reads back equal.
/// So it rejects NaN and the infinities, which JSON writes as `null`, and a map whose keys are
/// tuples or structs. Integers of up to 128 bits and finite floats are exact. Values may nest 127
/// deep.
///
/// ```
/// use onceward::{Codec, Json, Table};
///
/// const PRICES: Table<str, Option<f64>, Json> = Table::new("prices");
///
/// let mut encoded = Vec::new();
/// Json::encode(&Some(0.1), &mut encoded).unwrap();
/// assert_eq!(encoded, b"0.1");
/// assert!(Json::encode(&Some(f64::NAN), &mut encoded).is_err());
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Json;

impl<T: Serialize + DeserializeOwned> Codec<T> for Json {
    type Decoded = T;

    fn encode(value: &T, out: &mut Vec<u8>) -> Result<(), BoxError> {
        encode_or_truncate::<T>(out, |out| {
            let (round_trip, start) = (RoundTrip::<T, Self>::new(value)?, out.len());
            serde_json::to_writer(&mut *out, value)?;
            round_trip.verify(&out[start..])
        })
    }

    fn decode(bytes: &[u8]) -> Result<T, BoxError> {
        let mut deserializer = serde_json::Deserializer::from_slice(bytes);
        let result = T::deserialize(Checked::new(&mut deserializer, Format::Json));
        result.and_then(|value| deserializer.end().map(|()| value)).map_err(|cause| {
            format!("{} bytes are not a JSON `{}`: {cause}", bytes.len(), type_name::<T>()).into()
        })
    }
}
