//! The JSON codec reads back an equal value, or fails to encode.

use std::collections::BTreeMap;
use std::fmt::Debug;

use onceward::{Codec, Json};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

fn encode<T: Serialize + DeserializeOwned>(value: &T) -> Result<String, String> {
    let mut out = Vec::new();
    let result = Json::encode(value, &mut out).map_err(|error| error.to_string());
    assert!(result.is_ok() || out.is_empty());
    result.map(|()| String::from_utf8(out).unwrap())
}

fn decode<T: Serialize + DeserializeOwned>(text: &str) -> Result<T, String> {
    Json::decode(text.as_bytes()).map_err(|error| error.to_string())
}

#[track_caller]
fn assert_encodes_as<T: Serialize + DeserializeOwned + PartialEq + Debug>(value: T, text: &str) {
    assert_eq!(encode(&value).as_deref(), Ok(text));
    assert_eq!(decode(text), Ok(value));
}

#[track_caller]
fn assert_error_contains<T: Debug>(result: Result<T, String>, expected: &str) {
    let error = result.unwrap_err();
    assert!(error.contains(expected), "{error}");
}

#[test]
fn values_are_plain_json() {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    enum Shape {
        #[serde(rename = "a \"circle\"")]
        Circle { radius: f32 },
    }
    assert_encodes_as(Shape::Circle { radius: 0.1 }, r#"{"a \"circle\"":{"radius":0.1}}"#);
    assert_encodes_as((u128::MAX, i128::MIN), &format!("[{},{}]", u128::MAX, i128::MIN));
    assert_encodes_as(BTreeMap::from([(u128::MAX, true)]), &format!("{{\"{}\":true}}", u128::MAX));
    assert_encodes_as(serde_json::json!({ "a": [1, null] }), r#"{"a":[1,null]}"#);
}

#[test]
fn finite_floats_are_exact() {
    let mut rng = fastrand::Rng::with_seed(1);
    let random = std::iter::repeat_with(|| f64::from_bits(rng.u64(..))).take(10_000);
    for float in random.chain([-0.0, f64::MAX, 5e-324]).filter(|float| float.is_finite()) {
        assert_eq!(decode(&encode(&float).unwrap()).map(f64::to_bits), Ok(float.to_bits()));
    }
}

#[test]
fn values_that_json_cannot_represent_are_rejected() {
    for float in [f64::NAN, f64::INFINITY, f64::NEG_INFINITY] {
        assert_error_contains(encode(&float), "null, expected f64");
        assert_error_contains(encode(&vec![Some(float)]), "a float that is not finite");
    }
    assert_error_contains(encode(&BTreeMap::from([((1, 2), 3)])), "key must be a string");
    assert_error_contains(encode(&Some(None::<u8>)), "a different value");
}

#[test]
fn depth_is_limited_in_both_directions() {
    #[derive(Debug, Serialize, Deserialize)]
    struct Tree(Vec<Tree>);
    #[derive(Debug, Serialize, Deserialize)]
    struct Chain(Option<Box<Chain>>);
    let make_tree = |depth| (1..depth).fold(Tree(Vec::new()), |tree, _| Tree(vec![tree]));
    assert!(encode(&make_tree(127)).is_ok());
    assert_error_contains(encode(&make_tree(128)), "recursion limit");
    assert_error_contains(encode(&make_tree(1000)), "depth limit");
    assert_error_contains(decode::<Tree>(&"[".repeat(1 << 20)), "recursion limit");
    // Each level consumes no input, so only the codec's own limit ends this recursion.
    assert_error_contains(decode::<Chain>("1"), "depth limit");
}

#[test]
fn trailing_input_is_rejected() {
    assert_error_contains(decode::<u8>("1 2"), "trailing characters");
}
