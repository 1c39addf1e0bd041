//! The last stream entry that a consumer has committed, for each filter that it has used.
//!
//! ```text
//! | stream.consumer.filter |  →  | sequence 8 | entry's time 8 | stream's creation time 8 |
//! ```
//!
//! Times are the broker's, in microseconds. Version 0.1.0 wrote neither the filter nor the creation
//! time.

use onceward::{BoxError, Codec, Result, Table, Timestamp, Transaction};

use super::Consumer;
use crate::names;

const POSITIONS: Table<str, Position, BigEndian> = Table::new("onceward-nats/positions");

/// Identifies an entry of a stream.
///
/// The sequence alone does not: a stream that was recreated, or was truncated by a power failure,
/// assigns the same numbers to new messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Position {
    pub(super) sequence: u64,
    pub(super) time: Timestamp,
    /// `None` in a row that version 0.1.0 wrote.
    pub(super) stream_created: Option<Timestamp>,
}

impl Position {
    /// Returns `true` if `entry` is in the same stream, at or before this position.
    pub(super) fn covers(self, entry: Self) -> bool {
        self.stream_created.is_none_or(|created| Some(created) == entry.stream_created)
            && entry.sequence <= self.sequence
            && entry.time <= self.time
    }
}

/// A consumer's positions. Each applies only to the entries that its filter matches.
pub(super) struct Positions {
    key: String,
    /// The durable position of the current filter.
    pub(super) current: Option<Position>,
    other_filters: Vec<(String, Position)>,
}

impl Positions {
    pub(super) fn load(tx: &mut Transaction, consumer: &Consumer) -> Result<Self> {
        // Neither name can contain a dot.
        let legacy_key = format!("{}.{}", consumer.stream, consumer.name);
        let prefix = format!("{legacy_key}.");
        let key = format!("{prefix}{}", consumer.filter_or_wildcard());
        if let Some(position) = tx.get(POSITIONS, &legacy_key)? {
            tx.remove(POSITIONS, &legacy_key)?;
            tx.put(POSITIONS, &key, &position)?;
        }
        let mut positions = Self { key, current: None, other_filters: Vec::new() };
        for row in tx.prefix(POSITIONS, prefix.as_str())? {
            let (key, position) = row?;
            if key == positions.key {
                positions.current = Some(position);
            } else {
                positions.other_filters.push((key[prefix.len()..].to_owned(), position));
            }
        }
        Ok(positions)
    }

    pub(super) fn stage_current(&self, tx: &mut Transaction, position: Position) -> Result<()> {
        tx.put(POSITIONS, &self.key, &position)
    }

    /// Ignores the rows of version 0.1.0, whose filter is only assumed.
    pub(super) fn discard_legacy(&mut self) {
        self.current.take_if(|position| position.stream_created.is_none());
        self.other_filters.retain(|(_, position)| position.stream_created.is_some());
    }

    /// Returns `true` if the consumer committed `entry`, which has `subject`, under another filter.
    pub(super) fn is_covered_by_other_filter(&self, entry: Position, subject: &str) -> bool {
        self.other_filters.iter().any(|(filter, position)| {
            position.covers(entry) && names::matches_filter(filter, subject)
        })
    }
}

struct BigEndian;

impl Codec<Position> for BigEndian {
    type Decoded = Position;

    fn encode(position: &Position, out: &mut Vec<u8>) -> Result<(), BoxError> {
        out.extend(position.sequence.to_be_bytes());
        for time in std::iter::once(position.time).chain(position.stream_created) {
            out.extend(time.as_micros().to_be_bytes());
        }
        Ok(())
    }

    fn decode(bytes: &[u8]) -> Result<Position, BoxError> {
        let decode_time = |bytes| Timestamp::from_micros(i64::from_be_bytes(bytes));
        let (sequence, time, stream_created) = match bytes.as_chunks() {
            (&[sequence, time], []) => (sequence, time, None),
            (&[sequence, time, created], []) => (sequence, time, Some(decode_time(created))),
            _ => return Err(format!("position is {} bytes, expected 16 or 24", bytes.len()).into()),
        };
        let (sequence, time) = (u64::from_be_bytes(sequence), decode_time(time));
        Ok(Position { sequence, time, stream_created })
    }
}
