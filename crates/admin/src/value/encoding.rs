//! Converting between stored bytes and their JSON form.

use std::fmt;

use onceward::BoxError;
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};

use super::json::{compact_json, convert_msgpack, find_inexact_integer, indent_json};
use crate::error::{self, ErrorKind};
use crate::request::secrets::SecretPolicy;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
#[serde(rename_all = "snake_case")]
pub enum Encoding {
    /// MessagePack, the engine's default codec, written here as JSON
    Msgpack,
    /// JSON
    Json,
    /// UTF-8 text
    Text,
    /// Any bytes, written here in hexadecimal
    Hex,
}

/// A stored value as JSON, with the encoding that decoded it.
#[derive(Serialize)]
pub struct DecodedValue {
    pub encoding: Encoding,
    value: Box<RawValue>,
    #[serde(rename = "redacted", skip_serializing_if = "std::ops::Not::not")]
    pub is_redacted: bool,
}

impl Encoding {
    /// Whether its values are written as JSON strings.
    pub fn is_string(self) -> bool {
        matches!(self, Self::Text | Self::Hex)
    }

    /// Returns the stored bytes for the value `json`.
    pub fn encode(self, json: &str) -> Result<Vec<u8>, BoxError> {
        let parse_string = || {
            serde_json::from_str::<String>(json)
                .map_err(|_| format!("the encoding {self} requires a JSON string"))
        };
        match self {
            Self::Msgpack => {
                if let Some(integer) = find_inexact_integer(json) {
                    return Err(format!("MessagePack would round the integer {integer}; write it as a float or a string, or use the encoding json").into());
                }
                let (mut reader, mut bytes) =
                    (serde_json::Deserializer::from_str(json), Vec::new());
                serde_transcode::transcode(
                    &mut reader,
                    &mut rmp_serde::Serializer::new(&mut bytes),
                )?;
                reader.end()?;
                Ok(bytes)
            }
            Self::Json => Ok(serde_json::from_str::<&RawValue>(json)?.get().into()),
            Self::Text => Ok(parse_string()?.into_bytes()),
            Self::Hex => Ok(hex::decode(parse_string()?)?),
        }
    }

    /// Returns the stored bytes for `text`, which is in the form that [`DecodedValue`] displays.
    pub fn encode_text(self, text: &str) -> error::Result<Vec<u8>> {
        let bytes = match self {
            Self::Text => Ok(text.into()),
            Self::Hex => hex::decode(text.trim().trim_prefix("0x")).map_err(Into::into),
            Self::Msgpack | Self::Json => self.encode(text),
        };
        bytes.map_err(
            ErrorKind::Invalid
                .with_context(format!("the value is not valid for the encoding {self}")),
        )
    }

    /// Returns `true` if `bytes` are both MessagePack and printable text. JSON `7` is MessagePack 55.
    pub fn is_ambiguous(bytes: &[u8]) -> bool {
        str::from_utf8(bytes).is_ok_and(|text| !text.contains(char::is_control))
            && Self::Msgpack.decode(bytes).is_some()
    }

    /// Returns the encoding in which `bytes` can be edited without loss. Check
    /// [`is_ambiguous`](Self::is_ambiguous) first.
    pub fn detect_lossless(bytes: &[u8]) -> Option<Self> {
        // JSON is also text, but the encoding text would accept a value that is not JSON.
        if Self::Json.decode(bytes).is_some() {
            return Some(Self::Json);
        }
        let decoded = DecodedValue::new(bytes, None);
        let encoded = decoded.encoding.encode_text(&decoded.to_string()).ok()?;
        (encoded == bytes).then_some(decoded.encoding)
    }

    /// Returns compact JSON if `bytes` is exactly one value in this encoding.
    fn decode(self, bytes: &[u8]) -> Option<Box<RawValue>> {
        match self {
            Self::Msgpack => RawValue::from_string(convert_msgpack(bytes)?).ok(),
            Self::Json => RawValue::from_string(compact_json(bytes)?).ok(),
            Self::Text => to_raw_value(str::from_utf8(bytes).ok()?).ok(),
            Self::Hex => to_raw_value(&hex::encode(bytes)).ok(),
        }
    }
}

impl fmt::Display for Encoding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl DecodedValue {
    /// Decodes `bytes` as `requested`, or if that is `None` in the first valid encoding, because the store does not record a value's codec. Hexadecimal is the fallback in both cases.
    pub fn new(bytes: &[u8], requested: Option<Encoding>) -> Self {
        let is_text = !bytes.contains(&0);
        let fallbacks = [Encoding::Msgpack].into_iter().chain(is_text.then_some(Encoding::Text));
        let decode = |encoding: Encoding| {
            Some(Self { encoding, value: encoding.decode(bytes)?, is_redacted: false })
        };
        let fallbacks = fallbacks.filter(|_| requested.is_none());
        let mut candidates =
            requested.into_iter().chain(fallbacks).chain([Encoding::Hex]).filter_map(decode);
        candidates.next().unwrap_or(Self {
            encoding: Encoding::Hex,
            value: Box::default(),
            is_redacted: false,
        })
    }

    /// As its `Display` form, but with JSON on several lines.
    pub fn to_indented_string(&self) -> String {
        if self.encoding.is_string() { self.to_string() } else { indent_json(self.value.get()) }
    }

    /// Decodes a table's value that has passed through [`SecretPolicy::filter_row`].
    pub fn from_row(
        table_name: &str,
        value: &[u8],
        requested: Option<Encoding>,
        secrets: SecretPolicy,
    ) -> Self {
        if secrets.redacts_table(table_name) {
            Self { is_redacted: true, ..Self::new(value, Some(Encoding::Msgpack)) }
        } else {
            Self::new(value, requested)
        }
    }
}

/// JSON as it is, and text without quotes.
impl fmt::Display for DecodedValue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.encoding, serde_json::from_str::<String>(self.value.get())) {
            (Encoding::Text, Ok(text)) => f.write_str(&text),
            (Encoding::Hex, Ok(digits)) => write!(f, "0x{digits}"),
            _ => f.write_str(self.value.get()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn json_keeps_its_values_and_its_order_through_msgpack() {
        let json = r#"{"z":[1,-2,0.5,null,true,18446744073709551615],"a":{"é":"\n"}}"#;
        let bytes = Encoding::Msgpack.encode(json).unwrap();
        assert_eq!(DecodedValue::new(&bytes, None).to_string(), json);
    }

    #[test]
    fn bytes_are_decoded_in_the_first_valid_encoding() {
        let read = |bytes: &[u8], requested| DecodedValue::new(bytes, requested).to_string();
        assert_eq!(read(b"(", None), "40");
        assert_eq!(read(b"(", Some(Encoding::Text)), "(");
        assert_eq!(read(b"two pens", None), "two pens");
        assert_eq!(read(&[0, 0, 0, 7], None), "0x00000007");
        assert_eq!(read(b"not json", Some(Encoding::Json)), "0x6e6f74206a736f6e");
    }

    #[test]
    fn too_deep_or_truncated_msgpack_is_printed_as_hex() {
        for bytes in [&[0x91; 100_000][..], &[0xdd, 0xff, 0xff, 0xff, 0xff], &[0xdb, 0xff, 0, 0, 0]]
        {
            assert_eq!(DecodedValue::new(bytes, None).encoding, Encoding::Hex);
        }
    }
}
