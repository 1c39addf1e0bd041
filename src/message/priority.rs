//! The priority of a message in its inbox.

use std::fmt;
use std::str::FromStr;

use crate::error::{Error, Result};

/// Decides which of an inbox's due messages is handled first.
///
/// A higher priority goes first, but after 8 of its messages the lower priorities get one, so none
/// is starved.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Priority {
    /// Below [`Low`](Self::Low).
    Lowest = 0,
    /// Below [`Normal`](Self::Normal).
    Low = 1,
    /// The default.
    #[default]
    Normal = 2,
    /// Above [`Normal`](Self::Normal).
    High = 3,
    /// Above [`High`](Self::High).
    Highest = 4,
}

impl Priority {
    /// All priorities, from the lowest.
    pub const ALL: [Self; 5] = [Self::Lowest, Self::Low, Self::Normal, Self::High, Self::Highest];

    /// Returns the priority as one lower-case word, which [`str::parse`] accepts.
    pub fn name(self) -> &'static str {
        ["lowest", "low", "normal", "high", "highest"][self as usize]
    }
}

impl fmt::Display for Priority {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// Serializes as its [`name`](Priority::name).
#[cfg(feature = "serde")]
impl serde::Serialize for Priority {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}

#[cfg(feature = "serde")]
impl<'de> serde::Deserialize<'de> for Priority {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}

impl FromStr for Priority {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let priority = Self::ALL.into_iter().find(|priority| priority.name() == text);
        priority.ok_or_else(|| Error::not_found("priority", text))
    }
}
