//! Hierarchical keys.

use std::borrow::Cow;
use std::str::FromStr;
use std::{fmt, iter};

use super::text::Text;

const SEPARATOR: u8 = b'/';
const ESCAPE: u8 = b'\\';

/// A path of one or more non-empty segments, such as `orders/42/ship`.
///
/// In its text form `/` separates and `\` escapes. Only those two are ever escaped, so a list of
/// segments has exactly one encoding, and keys compare, sort and hash as its bytes. Clones are
/// cheap.
///
/// ```
/// use onceward::HierarchicalKey;
///
/// let orders = HierarchicalKey::new("orders")?;
/// let order = orders.child("2031/42")?;
/// assert_eq!(order.as_str(), r"orders/2031\/42");
/// assert_eq!(order, r"orders/2031\/42".parse()?);
/// assert!(orders.is_parent_of(&order));
/// # Ok::<(), onceward::KeyError>(())
/// ```
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct HierarchicalKey(Text);

/// The reason that a [`HierarchicalKey`] is invalid. Offsets are in bytes of the text form.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum KeyError {
    /// There was no text to parse, or no segment to join.
    #[error("a key needs at least one segment")]
    Empty,
    /// A segment was empty, as in `/a`, `a/` or `a//b`.
    #[error("the key has an empty segment at byte {offset}")]
    EmptySegment {
        /// The offset at which the segment would start.
        offset: usize,
    },
    /// A `\` was followed by neither `/` nor `\`. To take text literally, use
    /// [`HierarchicalKey::new`] instead of parsing it.
    #[error(r"the key has a `\` at byte {offset} that is followed by neither `/` nor `\`")]
    InvalidEscape {
        /// The offset of the `\`.
        offset: usize,
    },
    /// Stored or received bytes are not valid UTF-8.
    #[error("the key is not UTF-8 at byte {offset}")]
    NotUtf8 {
        /// The offset of the first invalid byte.
        offset: usize,
    },
}

impl HierarchicalKey {
    /// Creates a key of one literal segment, in which `/` is not a separator.
    ///
    /// Fails if the segment is empty.
    pub fn new(segment: impl AsRef<str>) -> Result<Self, KeyError> {
        let segment = segment.as_ref();
        let is_plain = !segment.is_empty() && !contains_byte_to_escape(segment.as_bytes());
        if is_plain { Ok(Self(segment.into())) } else { Self::from_segments([segment]) }
    }

    /// Creates a key of literal `segments`.
    ///
    /// Fails if there are no segments, or if one is empty.
    pub fn from_segments(
        segments: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Self, KeyError> {
        let mut text = String::new();
        for segment in segments {
            push_segment(&mut text, segment.as_ref())?;
        }
        if text.is_empty() { Err(KeyError::Empty) } else { Ok(Self(text.into())) }
    }

    /// Parses `bytes` as the text form of a key.
    pub(crate) fn from_canonical(bytes: &[u8]) -> Result<Self, KeyError> {
        let text = str::from_utf8(bytes)
            .map_err(|error| KeyError::NotUtf8 { offset: error.valid_up_to() })?;
        text.parse()
    }

    /// Returns this key with one more literal segment.
    ///
    /// Fails if the segment is empty.
    pub fn child(&self, segment: impl AsRef<str>) -> Result<Self, KeyError> {
        let segment = segment.as_ref();
        let mut text = String::with_capacity(self.0.len() + 1 + segment.len());
        text.push_str(&self.0);
        push_segment(&mut text, segment)?;
        Ok(Self(text.into()))
    }

    /// Returns this key followed by all the segments of `other`.
    #[must_use]
    pub fn append(&self, other: &Self) -> Self {
        Self([self.as_str(), other.as_str()].join("/").into())
    }

    /// Returns this key without its last segment, or `None` if it has only one.
    pub fn parent(&self) -> Option<Self> {
        find_separators(self.as_bytes()).last().map(|end| Self(self.0[..end].into()))
    }

    /// Returns the unescaped segments in order. Only a segment that contains `/` or `\` is copied.
    pub fn segments(&self) -> impl Iterator<Item = Cow<'_, str>> {
        let text = self.as_str();
        let mut start = 0;
        find_separators(self.as_bytes()).chain([text.len()]).map(move |end| {
            let segment = &text[start..end];
            start = end + 1;
            unescape(segment)
        })
    }

    /// Returns `true` if `other` is this key with exactly one more segment.
    pub fn is_parent_of(&self, other: &Self) -> bool {
        self.strip_prefix_from(other).is_some_and(|suffix| find_separators(suffix).next().is_none())
    }

    /// Returns `true` if `other` starts with all the segments of this key. A key is its own
    /// ancestor.
    pub fn is_ancestor_of(&self, other: &Self) -> bool {
        self == other || self.strip_prefix_from(other).is_some()
    }

    /// Returns the text form.
    #[inline]
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Returns the text form as UTF-8 bytes.
    #[inline]
    pub fn as_bytes(&self) -> &[u8] {
        self.0.as_bytes()
    }

    /// Returns the segments that `descendant` adds to this key, if it is a proper descendant.
    fn strip_prefix_from<'a>(&self, descendant: &'a Self) -> Option<&'a [u8]> {
        // No key ends inside an escape sequence, so a `/` immediately after a key is a separator.
        descendant.as_bytes().strip_prefix(self.as_bytes())?.strip_prefix(&[SEPARATOR])
    }
}

#[inline]
fn needs_escape(byte: u8) -> bool {
    matches!(byte, SEPARATOR | ESCAPE)
}

/// Tests 16 bytes at a time, so that the loop is vectorized.
#[inline]
fn contains_byte_to_escape(text: &[u8]) -> bool {
    let chunk_needs_escape =
        |chunk: &[u8; 16]| chunk.iter().fold(false, |found, &byte| found | needs_escape(byte));
    match text.last_chunk() {
        Some(last) => text.as_chunks().0.iter().any(chunk_needs_escape) || chunk_needs_escape(last),
        None => text.iter().copied().any(needs_escape),
    }
}

fn push_segment(text: &mut String, segment: &str) -> Result<(), KeyError> {
    if !text.is_empty() {
        text.push(SEPARATOR.into());
    }
    if segment.is_empty() {
        return Err(KeyError::EmptySegment { offset: text.len() });
    }
    let mut start = 0;
    for (offset, _) in segment.bytes().enumerate().filter(|&(_, byte)| needs_escape(byte)) {
        text.push_str(&segment[start..offset]);
        text.push(ESCAPE.into());
        start = offset;
    }
    text.push_str(&segment[start..]);
    Ok(())
}

fn unescape(segment: &str) -> Cow<'_, str> {
    let escape = char::from(ESCAPE);
    if !segment.contains(escape) {
        return Cow::Borrowed(segment);
    }
    let mut chars = segment.chars();
    iter::from_fn(|| chars.next().and_then(|c| if c == escape { chars.next() } else { Some(c) }))
        .collect()
}

/// Returns the offset of each unescaped `/`.
fn find_separators(text: &[u8]) -> impl Iterator<Item = usize> {
    let mut escaped = false;
    text.iter().enumerate().filter_map(move |(offset, &byte)| {
        let is_separator = byte == SEPARATOR && !escaped;
        escaped = byte == ESCAPE && !escaped;
        is_separator.then_some(offset)
    })
}

fn validate(text: &str) -> Result<(), KeyError> {
    if text.is_empty() {
        return Err(KeyError::Empty);
    }
    let mut start = 0;
    let mut bytes = text.bytes().enumerate();
    while let Some((offset, byte)) = bytes.next() {
        match byte {
            SEPARATOR if offset == start => return Err(KeyError::EmptySegment { offset }),
            SEPARATOR => start = offset + 1,
            ESCAPE => match bytes.next() {
                Some((_, escaped)) if needs_escape(escaped) => {}
                _ => return Err(KeyError::InvalidEscape { offset }),
            },
            _ => {}
        }
    }
    if start == text.len() { Err(KeyError::EmptySegment { offset: start }) } else { Ok(()) }
}

impl FromStr for HierarchicalKey {
    type Err = KeyError;

    fn from_str(text: &str) -> Result<Self, KeyError> {
        validate(text)?;
        Ok(Self(text.into()))
    }
}

impl fmt::Display for HierarchicalKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

impl fmt::Debug for HierarchicalKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self.as_str(), f)
    }
}

#[cfg(feature = "serde")]
impl serde::Serialize for HierarchicalKey {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.as_str())
    }
}

#[cfg(feature = "serde")]
impl<'de> serde::Deserialize<'de> for HierarchicalKey {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        text.parse().map_err(serde::de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    fn parse(text: &str) -> HierarchicalKey {
        text.parse().unwrap()
    }

    fn build(segments: &[String]) -> HierarchicalKey {
        HierarchicalKey::from_segments(segments).unwrap()
    }

    #[test]
    fn only_the_separator_and_the_escape_are_escaped() {
        let key = HierarchicalKey::from_segments(["orders", "a/b", r"c\d"]).unwrap();
        assert_eq!(key.to_string(), r"orders/a\/b/c\\d");
        assert_eq!(HierarchicalKey::new("é \n%.").unwrap().as_str(), "é \n%.");
        assert_eq!(format!("{:?}", parse("a/\n")), r#""a/\n""#);
    }

    #[test]
    fn parse_errors_have_the_cause_and_the_offset() {
        for (text, error) in [
            ("", KeyError::Empty),
            ("/a", KeyError::EmptySegment { offset: 0 }),
            ("a/", KeyError::EmptySegment { offset: 2 }),
            ("a//b", KeyError::EmptySegment { offset: 2 }),
            (r"a\", KeyError::InvalidEscape { offset: 1 }),
            (r"a\q", KeyError::InvalidEscape { offset: 1 }),
        ] {
            assert_eq!(text.parse::<HierarchicalKey>(), Err(error.clone()));
            assert_eq!(HierarchicalKey::from_canonical(text.as_bytes()), Err(error));
        }
        let bytes = b"a\xff";
        assert_eq!(HierarchicalKey::from_canonical(bytes), Err(KeyError::NotUtf8 { offset: 1 }));
    }

    #[test]
    fn empty_segments_are_rejected() {
        let empty_at = |offset| Err(KeyError::EmptySegment { offset });
        assert_eq!(HierarchicalKey::new(""), empty_at(0));
        assert_eq!(parse("a").child(""), empty_at(2));
        assert_eq!(HierarchicalKey::from_segments(["a", "", "b"]), empty_at(2));
        assert_eq!(HierarchicalKey::from_segments([""; 0]), Err(KeyError::Empty));
    }

    #[test]
    fn ancestry_follows_whole_segments() {
        let key = parse("foo");
        assert!(key.is_ancestor_of(&key) && !key.is_parent_of(&key));
        assert!(key.is_ancestor_of(&parse("foo/bar/x")));
        assert!(!key.is_ancestor_of(&parse("foobar/x")));
        assert!(!key.is_ancestor_of(&parse(r"foo\/bar/x")));
    }

    #[cfg(feature = "serde")]
    #[test]
    fn deserialization_rejects_an_invalid_key() {
        assert!(serde_json::from_str::<HierarchicalKey>(r#""a//b""#).is_err());
    }

    /// Generates short segments from a small alphabet, so that similar keys are common.
    fn segments() -> impl Strategy<Value = Vec<String>> {
        vec(r"[aé/\\]{1,2}", 1..4)
    }

    proptest! {
        #![proptest_config(crate::proptest_config::config())]

        #[test]
        fn segments_round_trip_through_text(list in segments()) {
            let key = build(&list);
            let escaped = list.iter().map(|s| s.replace('\\', r"\\").replace('/', r"\/"));
            prop_assert_eq!(key.as_str(), escaped.collect::<Vec<_>>().join("/"));
            let parsed = parse(key.as_str());
            prop_assert_eq!(parsed.segments().collect::<Vec<_>>(), list);
        }

        #[cfg(feature = "serde")]
        #[test]
        fn serde_round_trips_as_a_string(list in segments()) {
            let key = build(&list);
            let json = serde_json::to_value(&key).unwrap();
            prop_assert_eq!(json.as_str(), Some(key.as_str()));
            prop_assert_eq!(serde_json::from_value::<HierarchicalKey>(json).unwrap(), key);
        }

        #[test]
        fn text_that_parses_is_canonical(text in r"[aé/\\]{0,6}") {
            if let Ok(key) = text.parse::<HierarchicalKey>() {
                prop_assert_eq!(HierarchicalKey::from_segments(key.segments()), Ok(key.clone()));
            }
        }

        #[test]
        fn keys_relate_as_their_segments_do(a in segments(), b in segments()) {
            let both = [&a[..], &b[..]].concat();
            let single_segment = vec![a.join("/")];
            for (x, y) in [(&a, &b), (&a, &both), (&both, &a), (&a, &single_segment), (&single_segment, &both)] {
                let (left, right) = (build(x), build(y));
                prop_assert_eq!(left == right, x == y);
                prop_assert_eq!(left.cmp(&right), left.as_str().cmp(right.as_str()));
                prop_assert_eq!(left.is_ancestor_of(&right), y.starts_with(x));
                prop_assert_eq!(left.is_parent_of(&right), y[..y.len() - 1] == x[..]);
            }
            prop_assert_eq!(build(&a).append(&build(&b)), build(&both));
        }

        #[test]
        fn parent_undoes_child(list in segments()) {
            let mut key = HierarchicalKey::new(&list[0]).unwrap();
            prop_assert_eq!(key.parent(), None);
            for segment in &list[1..] {
                let child = key.child(segment).unwrap();
                prop_assert_eq!(child.parent(), Some(key));
                key = child;
            }
            prop_assert_eq!(key, build(&list));
        }
    }
}
