//! A table's key type, flattened into the members that the command parses and prints.

use onceward::KeyType;
use serde::{Deserialize, Serialize};

/// The text form of one member of a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
#[serde(rename_all = "snake_case")]
pub enum MemberFormat {
    Text,
    Hex,
    Bool,
    Time,
    U8,
    U16,
    U32,
    U64,
    U128,
    I8,
    I16,
    I32,
    I64,
    I128,
    // Text, or hexadecimal after `0x`.
    #[cfg_attr(feature = "clap", value(skip))]
    Bytes,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    pub format: MemberFormat,
    /// `None` if the member is delimited when another follows it.
    pub width: Option<usize>,
}

#[derive(Serialize, Deserialize)]
pub struct KeySchema {
    /// The key type, for error messages.
    pub name: String,
    pub members: Vec<Member>,
}

impl From<&KeyType> for KeySchema {
    fn from(key_type: &KeyType) -> Self {
        let (mut members, mut last) = (Vec::new(), key_type);
        // A tuple in the last position is stored as if its members belonged to the outer tuple.
        while let KeyType::Tuple(types) = last
            && let [leading @ .., tail] = &types[..]
        {
            members.extend(leading.iter().map(Member::from));
            last = tail;
        }
        members.push(last.into());
        Self { name: key_type.to_string(), members }
    }
}

impl From<&KeyType> for Member {
    fn from(key_type: &KeyType) -> Self {
        let format = match key_type {
            KeyType::Text | KeyType::Id => MemberFormat::Text,
            KeyType::Bool => MemberFormat::Bool,
            KeyType::Timestamp => MemberFormat::Time,
            KeyType::Unsigned(1) => MemberFormat::U8,
            KeyType::Unsigned(2) => MemberFormat::U16,
            KeyType::Unsigned(4) => MemberFormat::U32,
            KeyType::Unsigned(8) => MemberFormat::U64,
            KeyType::Unsigned(16) => MemberFormat::U128,
            KeyType::Signed(1) => MemberFormat::I8,
            KeyType::Signed(2) => MemberFormat::I16,
            KeyType::Signed(4) => MemberFormat::I32,
            KeyType::Signed(8) => MemberFormat::I64,
            KeyType::Signed(16) => MemberFormat::I128,
            _ => MemberFormat::Bytes,
        };
        Self { format, width: key_type.width() }
    }
}
