//! Converting MessagePack and JSON values to compact JSON text without loss.

use std::fmt::{self, Write};

use serde::de::{DeserializeSeed, Deserializer, Error, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

/// One more than the depth limit of the engine's default codec, as `rmp_serde` counts it.
const MAX_DEPTH: usize = 129;

/// Returns the characters of valid JSON, each with whether it is part of a string.
fn classify_characters(json: &str) -> impl Iterator<Item = (char, bool)> {
    let (mut is_in_string, mut is_escaped) = (false, false);
    json.chars().map(move |character| {
        let was_in_string = is_in_string;
        is_in_string ^= character == '"' && !is_escaped;
        is_escaped = character == '\\' && !is_escaped;
        (character, was_in_string || is_in_string)
    })
}

/// Removes whitespace and leaves numbers as they are. Returns `None` unless `bytes` is one value.
pub(super) fn compact_json(bytes: &[u8]) -> Option<String> {
    let characters = classify_characters(serde_json::from_slice::<&RawValue>(bytes).ok()?.get());
    let kept = characters.filter(|&(it, is_in_string)| is_in_string || !it.is_ascii_whitespace());
    Some(kept.map(|(character, _)| character).collect())
}

/// Puts each element of compact `json` on its own line, and leaves numbers as they are.
pub(super) fn indent_json(json: &str) -> String {
    /// Deeper levels are not indented further, so that the output is linear in the input.
    const MAX_INDENT_DEPTH: usize = 16;
    let (mut output, mut depth, mut previous) = (String::new(), 0_usize, None);
    for (character, is_in_string) in classify_characters(json) {
        let punctuation = (!is_in_string).then_some(character);
        let (is_after_opening, is_closing) =
            (matches!(previous, Some('[' | '{')), matches!(punctuation, Some(']' | '}')));
        depth = (depth + usize::from(is_after_opening)).saturating_sub(is_closing.into());
        if is_after_opening != is_closing || previous == Some(',') {
            output.extend(["\n", &"  ".repeat(depth.min(MAX_INDENT_DEPTH))]);
        } else if previous == Some(':') {
            output.push(' ');
        }
        output.push(character);
        previous = punctuation;
    }
    output
}

/// Returns the first integer in `json` that neither a 64-bit integer nor a float holds exactly.
pub(super) fn find_inexact_integer(json: &str) -> Option<String> {
    let outside_strings: String = classify_characters(json)
        .filter_map(|(character, is_in_string)| (!is_in_string).then_some(character))
        .collect();
    let mut tokens = outside_strings.split(|it: char| "[]{}:,".contains(it)).map(str::trim);
    let is_inexact = |token: &&str| {
        token.trim_prefix('-').bytes().all(|byte| byte.is_ascii_digit())
            && token.parse::<u64>().is_err()
            && token.parse::<i64>().is_err()
            && token.parse::<f64>().is_ok_and(|float| format!("{float:.0}") != *token)
    };
    tokens.find(is_inexact).map(str::to_owned)
}

/// Returns `None` unless `bytes` is exactly one value, and every map key is a scalar.
///
/// What JSON cannot represent becomes an object whose first key begins with `$`.
pub(super) fn convert_msgpack(mut bytes: &[u8]) -> Option<String> {
    let (mut json, mut deserializer) = (String::new(), rmp_serde::Deserializer::new(&mut bytes));
    deserializer.set_max_depth(MAX_DEPTH);
    JsonWriter(&mut json).deserialize(&mut deserializer).ok()?;
    bytes.is_empty().then_some(json)
}

/// Appends the value that it deserializes.
struct JsonWriter<'a>(&'a mut String);

impl JsonWriter<'_> {
    fn write_text<E: Error>(self, text: impl fmt::Display) -> Result<(), E> {
        write!(self.0, "{text}").map_err(E::custom)
    }

    fn write_scalar<E: Error>(self, scalar: impl serde::Serialize) -> Result<(), E> {
        self.write_text(serde_json::to_string(&scalar).map_err(E::custom)?)
    }

    fn write_float<E: Error>(
        self,
        float: impl serde::Serialize + Into<f64> + Copy,
    ) -> Result<(), E> {
        match float.into() {
            finite if finite.is_finite() => self.write_scalar(float),
            other => self.write_text(format_args!(r#"{{"$float":"{other}"}}"#)),
        }
    }

    /// Replaces the comma after the last element, if there is one.
    fn close_container<E: Error>(self, bracket: char) -> Result<(), E> {
        self.0.truncate(self.0.trim_suffix(',').len());
        self.write_text(bracket)
    }
}

impl<'de> DeserializeSeed<'de> for JsonWriter<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

macro_rules! visit_scalars {
    ($($method:ident($type:ty) => $write:ident;)+) => {$(
        fn $method<E: Error>(self, value: $type) -> Result<(), E> {
            self.$write(value)
        }
    )+};
}

impl<'de> Visitor<'de> for JsonWriter<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a MessagePack value")
    }

    visit_scalars! {
        visit_bool(bool) => write_text;
        visit_i64(i64) => write_text;
        visit_u64(u64) => write_text;
        visit_f32(f32) => write_float;
        visit_f64(f64) => write_float;
        visit_str(&str) => write_scalar;
    }

    fn visit_unit<E: Error>(self) -> Result<(), E> {
        self.write_text("null")
    }

    /// A 128-bit integer is stored as 16 bytes, as a UUID is, so both readings are shown.
    fn visit_bytes<E: Error>(self, bytes: &[u8]) -> Result<(), E> {
        let integers = match bytes.try_into().map(i128::from_be_bytes) {
            Ok(signed @ ..0) => format!(r#","u128":{},"i128":{signed}"#, signed.cast_unsigned()),
            Ok(unsigned) => format!(r#","u128":{unsigned}"#),
            Err(_) => String::new(),
        };
        self.write_text(format_args!(r#"{{"$bytes":"{}"{integers}}}"#, hex::encode(bytes)))
    }

    /// An extension value, which `rmp_serde` presents as its type and its data.
    fn visit_newtype_struct<D: Deserializer<'de>>(self, extension: D) -> Result<(), D::Error> {
        self.0.push_str(r#"{"$ext":"#);
        JsonWriter(self.0).deserialize(extension)?;
        self.write_text('}')
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut elements: A) -> Result<(), A::Error> {
        self.0.push('[');
        while elements.next_element_seed(JsonWriter(self.0))?.is_some() {
            self.0.push(',');
        }
        self.close_container(']')
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        self.0.push('{');
        let mut key = String::new();
        while entries.next_key_seed(JsonWriter(&mut key))?.is_some() {
            match key.as_bytes() {
                [b'[' | b'{', ..] => return Err(Error::custom("a map key is not a scalar")),
                [b'"', ..] => self.0.push_str(&key),
                _ => self.0.extend(["\"", &key, "\""]),
            }
            key.clear();
            self.0.push(':');
            entries.next_value_seed(JsonWriter(self.0))?;
            self.0.push(',');
        }
        self.close_container('}')
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn indenting_changes_only_whitespace_outside_strings() {
        let expected = "{\n  \"a,{\": [\n    1.10,\n    {}\n  ]\n}";
        assert_eq!(indent_json(r#"{"a,{":[1.10,{}]}"#), expected);
    }

    #[test]
    fn compacting_keeps_strings_and_numbers() {
        let json = br#" { "a \" \\" : [ 1.10 , 1e999 ] , " " : 123456789012345678901234 } "#;
        let expected = r#"{"a \" \\":[1.10,1e999]," ":123456789012345678901234}"#;
        assert_eq!(compact_json(json).as_deref(), Some(expected));
    }

    #[test]
    fn only_integers_that_would_be_rounded_are_inexact() {
        let exact = r#"["123456789012345678901234", 18446744073709551615, 100000000000000000000, 1.5e30, -0]"#;
        assert_eq!(find_inexact_integer(exact), None);
        let inexact = "-9223372036854775809";
        assert_eq!(find_inexact_integer(&format!(r#"{{"a": {inexact}}}"#)).unwrap(), inexact);
    }

    #[test]
    fn extensions_and_scalar_keys_are_converted() {
        let json = convert_msgpack(b"\x82\x01\xd4\x05\x07\xc3\x90");
        assert_eq!(json.unwrap(), r#"{"1":{"$ext":[5,{"$bytes":"07"}]},"true":[]}"#);
        assert_eq!(convert_msgpack(b"\x81\x90\x01"), None);
    }
}
