//! Message ids.

use std::fmt;
use std::str::FromStr;

use smol_str::SmolStr;
use xxhash_rust::xxh3::xxh3_128;

use super::{HierarchicalKey, KeyError, limits};
use crate::error::{Error, Result};

/// The last segment of a reply's id.
const REPLY_SEGMENT: &str = "result";

/// The deduplication key of a message, which the application chooses.
///
/// Derive it from the business event, never from a random value, so that a retry has the same id.
///
/// ```
/// # use onceward::MessageId;
/// let order = MessageId::new("order-7")?;
/// assert_eq!(order.child("ship")?.as_str(), "order-7/ship");
/// assert_eq!(order.reply()?.as_str(), "order-7/result");
/// assert_eq!(order.reply()?.request().as_ref(), Some(&order));
/// assert_eq!(order.child("no/result")?.request(), None);
/// # Ok::<(), onceward::Error>(())
/// ```
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct MessageId(HierarchicalKey);

impl MessageId {
    /// Creates an id of one literal segment. To parse a path such as `a/b`, use [`str::parse`].
    pub fn new(segment: impl AsRef<str>) -> Result<Self> {
        Self::build(segment.as_ref(), HierarchicalKey::new)
    }

    /// Returns this id with one more literal segment.
    pub fn child(&self, segment: impl AsRef<str>) -> Result<Self> {
        Self::build(segment.as_ref(), |segment| self.0.child(segment))
    }

    /// Returns the id of the reply to this message: this id plus the segment `result`.
    pub fn reply(&self) -> Result<Self> {
        self.child(REPLY_SEGMENT)
    }

    /// Returns the id of the request, if this is the id of a [reply](Self::reply).
    pub fn request(&self) -> Option<Self> {
        self.0
            .parent()
            .filter(|_| self.0.segments().last().as_deref() == Some(REPLY_SEGMENT))
            .map(Self)
    }

    /// Returns the underlying key, which exposes the segments and ancestry.
    pub fn key(&self) -> &HierarchicalKey {
        &self.0
    }

    /// Returns the canonical text form.
    pub fn as_str(&self) -> &str {
        self.0.as_str()
    }

    #[inline]
    pub(crate) fn as_bytes(&self) -> &[u8] {
        self.0.as_bytes()
    }

    /// Returns an ordering key that stands for this id: its text, or a hash if that is too long.
    pub(crate) fn to_ordering_key(&self) -> SmolStr {
        if self.as_bytes().len() <= limits::NAME {
            return SmolStr::new(self.as_str());
        }
        smol_str::format_smolstr!("{:032x}", xxh3_128(self.as_bytes()))
    }

    pub(crate) fn from_canonical(bytes: &[u8]) -> Option<Self> {
        HierarchicalKey::from_canonical(bytes).ok().map(Self)
    }

    #[inline]
    pub(crate) fn check_size(&self) -> Result<()> {
        limits::check("id", self.as_bytes().len(), limits::ID)
    }

    #[inline]
    fn build<'a>(
        text: &'a str,
        make_key: impl FnOnce(&'a str) -> Result<HierarchicalKey, KeyError>,
    ) -> Result<Self> {
        limits::check("id", text.len(), limits::ID)?;
        let id = Self(make_key(text)?);
        id.check_size()?;
        Ok(id)
    }
}

impl From<HierarchicalKey> for MessageId {
    fn from(key: HierarchicalKey) -> Self {
        Self(key)
    }
}

impl From<&Self> for MessageId {
    fn from(id: &Self) -> Self {
        id.clone()
    }
}

impl FromStr for MessageId {
    type Err = Error;

    fn from_str(canonical: &str) -> Result<Self> {
        Self::build(canonical, str::parse)
    }
}

impl fmt::Display for MessageId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.0, f)
    }
}

impl fmt::Debug for MessageId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.0, f)
    }
}

#[cfg(feature = "serde")]
impl serde::Serialize for MessageId {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.serialize(serializer)
    }
}

#[cfg(feature = "serde")]
impl<'de> serde::Deserialize<'de> for MessageId {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        HierarchicalKey::deserialize(deserializer).map(Self)
    }
}
