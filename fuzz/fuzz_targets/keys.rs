//! Everything that is parsed from application input: ids, times, table keys and payloads.

#![no_main]

use std::fmt::{Debug, Display};
use std::str::FromStr;

use onceward::{
    Codec, DeadLetterKey, HierarchicalKey, Key, MessageId, MessagePack, Timestamp, limits,
};

/// A type that covers most of serde's data model.
type Payload = std::collections::BTreeMap<String, Vec<Option<(MessageId, Timestamp, i64)>>>;

/// A reference parser. Returns the segments of `text`, or `None` if it is not a valid key.
fn parse_segments(text: &str) -> Option<Vec<String>> {
    let (mut segments, mut chars) = (vec![String::new()], text.chars());
    while let Some(char) = chars.next() {
        match char {
            '/' => segments.push(String::new()),
            '\\' => segments
                .last_mut()?
                .push(chars.next().filter(|escaped| matches!(escaped, '/' | '\\'))?),
            _ => segments.last_mut()?.push(char),
        }
    }
    segments.iter().all(|segment| !segment.is_empty()).then_some(segments)
}

fn parse_key(text: &str) -> Option<(HierarchicalKey, Vec<String>)> {
    let (key, segments) = (text.parse::<HierarchicalKey>().ok(), parse_segments(text));
    assert_eq!(key.is_some(), segments.is_some());
    assert_eq!(text.parse::<MessageId>().is_ok(), key.is_some() && text.len() <= limits::ID);
    let (key, segments) = key.zip(segments)?;
    assert_eq!(key.as_str(), text);
    assert_eq!(key.segments().collect::<Vec<_>>(), segments);
    assert_eq!(HierarchicalKey::from_segments(&segments).as_ref(), Ok(&key));
    assert_eq!(key.parent(), HierarchicalKey::from_segments(&segments[..segments.len() - 1]).ok());
    Some((key, segments))
}

fn check_relations(texts: [&str; 2]) {
    let [Some((left, left_segments)), Some((right, right_segments))] = texts.map(parse_key) else {
        return;
    };
    assert_eq!(left.is_ancestor_of(&right), right_segments.starts_with(&left_segments));
    assert_eq!(
        left.is_parent_of(&right),
        right_segments[..right_segments.len() - 1] == left_segments
    );
    assert_eq!(
        Ok(left.append(&right)),
        right_segments.iter().try_fold(left, |key, segment| key.child(segment))
    );
}

fn check_text_form<T: FromStr + Display + PartialEq + Debug>(text: &str) {
    if let Ok(value) = text.parse::<T>() {
        assert_eq!(value.to_string().parse().ok(), Some(value));
    }
}

/// Each key has one encoding, and encodings sort as the keys do.
fn check_table_key<K: Key<Owned = K> + Ord>(stored: [&[u8]; 2]) {
    let keys = stored.map(|bytes| {
        let key = K::decode(bytes)?;
        let mut encoded = Vec::new();
        key.encode(&mut encoded);
        assert_eq!(encoded, bytes);
        Some(key)
    });
    if let [Some(left), Some(right)] = keys {
        assert_eq!(left.cmp(&right), stored[0].cmp(stored[1]));
    }
}

fn check_payload(bytes: &[u8]) {
    let decode = <MessagePack as Codec<Payload>>::decode;
    if let Ok(value) = decode(bytes) {
        let mut encoded = Vec::new();
        MessagePack::encode(&value, &mut encoded).expect("a decoded value can be encoded");
        assert_eq!(decode(&encoded).ok(), Some(value));
    }
}

libfuzzer_sys::fuzz_target!(|input: (&[u8], &[u8])| {
    let bytes = <[&[u8]; 2]>::from(input);
    if let [Ok(left), Ok(right)] = bytes.map(str::from_utf8) {
        check_relations([left, right]);
        check_text_form::<DeadLetterKey>(right);
        check_text_form::<Timestamp>(right);
    }
    check_table_key::<(String, i16, Vec<u8>, MessageId)>(bytes);
    check_table_key::<(Vec<u8>, bool, Timestamp)>(bytes);
    check_table_key::<((Vec<u8>, String), HierarchicalKey, [u8; 2])>(bytes);
    check_payload(bytes[1]);
});
