//! The steps of one transaction, and their observations.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::time::Duration;

use arbitrary::Arbitrary;
use onceward::{Answer, ByteTable, Envelope, MessageId, Result, Table, Timestamp, Transaction};

use super::service::WINDOW;
use crate::script::generate_short_list;

pub const ROWS: ByteTable = Table::new("rows");
/// The key `true` holds the tag of the last transaction. No transaction reads it, so it causes no
/// conflict.
pub const LAST_TAG: Table<bool, u32> = Table::new("last");

pub type Row = (Vec<u8>, Vec<u8>);

#[derive(Arbitrary, Debug)]
pub enum Step {
    Put(RowKey, Value),
    Remove(RowKey),
    Get(RowKey),
    /// Reads one row for each flag: from the back if the flag is set, and otherwise from the front.
    Scan(Bound<RowKey>, Bound<RowKey>, #[arbitrary(with = generate_short_list)] Vec<bool>),
    Deliver(Message),
    Send,
}

/// One of a small set of keys, some of which are prefixes of others.
#[derive(Arbitrary, Clone, Copy, Debug)]
pub struct RowKey(u8);

impl RowKey {
    pub fn to_bytes(self) -> Vec<u8> {
        let digit = |shift: u8| [0, 1, b'k', 0xff][usize::from(self.0 >> shift & 3)];
        [digit(2), digit(4), digit(6)][..usize::from(self.0 & 3)].to_vec()
    }
}

/// A value whose length ranges from zero to more than a segment.
#[derive(Arbitrary, Clone, Copy, Debug)]
pub struct Value(u8);

impl Value {
    pub fn to_bytes(self) -> Vec<u8> {
        vec![self.0; [0, 1, 1, 8, 8, 300, 5000, 20_000][usize::from(self.0 % 8)]]
    }
}

/// The number determines every field, so a redelivery is the same message.
#[derive(Arbitrary, Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Message(pub u8);

impl Message {
    pub fn id(self) -> String {
        format!("message-{}", self.0)
    }

    /// Returns the ordering key. Scheduled messages have none.
    pub fn ordering_key(self) -> Option<&'static str> {
        [Some("one"), Some("other"), None, None][usize::from(self.0 % 4)]
    }

    pub fn fails_first_attempt(self) -> bool {
        self.0.is_multiple_of(3)
    }

    fn envelope(self, sent_at: Timestamp) -> Result<Envelope> {
        let envelope = Envelope::new(MessageId::new(self.id())?, vec![self.0; 1 << (self.0 % 13)]);
        let deliver_at = (self.0 % 4 == 2).then(|| sent_at + Duration::from_secs(self.0.into()));
        Ok(match self.ordering_key() {
            Some(ordering_key) => envelope.with_ordering_key(ordering_key),
            None => envelope.with_deliver_at(deliver_at),
        })
    }
}

/// Returns the id of the send that is made by `step` of the transaction `tag`.
pub fn make_send_id(tag: u32, step: usize) -> String {
    format!("send-{tag}-{step}")
}

#[derive(Debug, PartialEq)]
pub enum Observation {
    Nothing,
    Value(Option<Vec<u8>>),
    Rows(Vec<Option<Row>>),
    Answer { answer: Answer, is_past_window: bool },
}

/// The client's state, which survives the engine's crashes.
#[derive(Default)]
pub struct ClientState {
    last_tag: u32,
    sent_at: BTreeMap<Message, Timestamp>,
}

impl ClientState {
    /// Tags are never reused, so a lost transaction that reappears is detected.
    pub fn next_tag(&mut self) -> u32 {
        self.last_tag += 1;
        self.last_tag
    }
}

/// Reads rows from either end, as described by [`Step::Scan`].
pub fn take_rows<T>(
    mut rows: impl DoubleEndedIterator<Item = T>,
    ends: &[bool],
) -> impl Iterator<Item = Option<T>> {
    ends.iter().map(move |&is_back| if is_back { rows.next_back() } else { rows.next() })
}

pub fn stage_steps(
    tx: &mut Transaction,
    steps: &[Step],
    tag: u32,
    client: &mut ClientState,
) -> Result<Vec<Observation>> {
    tx.put(LAST_TAG, &true, &tag)?;
    let stage_step = |(index, step): (usize, &Step)| match *step {
        Step::Put(key, value) => {
            tx.put(ROWS, &key.to_bytes(), &value.to_bytes()).map(|()| Observation::Nothing)
        }
        Step::Remove(key) => tx.remove(ROWS, &key.to_bytes()).map(|()| Observation::Nothing),
        Step::Get(key) => tx.get(ROWS, &key.to_bytes()).map(Observation::Value),
        Step::Scan(start, end, ref ends) => {
            let rows = tx.range(ROWS, (start.map(RowKey::to_bytes), end.map(RowKey::to_bytes)))?;
            take_rows(rows, ends)
                .map(Option::transpose)
                .collect::<Result<_>>()
                .map(Observation::Rows)
        }
        Step::Deliver(message) => {
            let sent_at = *client.sent_at.entry(message).or_insert(tx.now());
            let answer = tx.deliver("in", message.envelope(sent_at)?.sent_at(sent_at))?;
            Ok(Observation::Answer { answer, is_past_window: sent_at + WINDOW <= tx.now() })
        }
        Step::Send => {
            let envelope = Envelope::new(MessageId::new(make_send_id(tag, index))?, "payload");
            tx.send("out", envelope.with_ordering_key("sends")).map(|()| Observation::Nothing)
        }
    };
    steps.iter().enumerate().map(stage_step).collect()
}
