//! Timestamps, bytes and queue kinds, in forms that JSON carries without loss.

use onceward::{QueueKind, Timestamp};
use serde::{Deserialize, Serialize};

/// Any bytes, written as hexadecimal.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct HexBytes(#[serde(with = "hex")] pub Vec<u8>);

/// A time, written as RFC 3339. One beyond the year 9999, such as a `deliver_at` that means
/// "never", is written as a number of microseconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "TimestampRepr", into = "TimestampRepr")]
pub struct JsonTimestamp(pub Timestamp);

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum TimestampRepr {
    Text(Timestamp),
    Micros(i64),
}

impl From<JsonTimestamp> for TimestampRepr {
    fn from(JsonTimestamp(time): JsonTimestamp) -> Self {
        time.to_string().parse().map_or(Self::Micros(time.as_micros()), Self::Text)
    }
}

impl From<TimestampRepr> for JsonTimestamp {
    fn from(repr: TimestampRepr) -> Self {
        match repr {
            TimestampRepr::Text(time) => Self(time),
            TimestampRepr::Micros(micros) => Self(Timestamp::from_micros(micros)),
        }
    }
}

/// A [`QueueKind`] that implements serde's and clap's traits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
#[serde(rename_all = "snake_case")]
pub enum JsonQueueKind {
    Inbox,
    Outbox,
    Topic,
}

impl From<QueueKind> for JsonQueueKind {
    fn from(kind: QueueKind) -> Self {
        match kind {
            QueueKind::Inbox => Self::Inbox,
            QueueKind::Outbox => Self::Outbox,
            QueueKind::Topic => Self::Topic,
        }
    }
}

impl From<JsonQueueKind> for QueueKind {
    fn from(kind: JsonQueueKind) -> Self {
        match kind {
            JsonQueueKind::Inbox => Self::Inbox,
            JsonQueueKind::Outbox => Self::Outbox,
            JsonQueueKind::Topic => Self::Topic,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_timestamp_round_trips_through_json() {
        for time in [Timestamp::MIN, Timestamp::from_micros(1), Timestamp::MAX] {
            let json = serde_json::to_string(&JsonTimestamp(time)).unwrap();
            assert_eq!(serde_json::from_str::<JsonTimestamp>(&json).unwrap(), JsonTimestamp(time));
        }
    }
}
