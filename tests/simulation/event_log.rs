//! The log in which the application records each operation, in that operation's transaction.

use onceward::{MessageId, QueueKind, Raw, Result, Table, Transaction, View};
use serde::{Deserialize, Serialize};

use crate::rng::SimRng;

pub const LOG: Table<u64, Entry> = Table::new("log");
/// Business state, which each entry reads and changes.
pub const ROWS: Table<u8, [u8], Raw> = Table::new("rows");
const HEAD: Table<u8, EntryId> = Table::new("head");

/// Identifies one entry. If a crash discards the entry, the next with that `index` has another nonce.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct EntryId {
    pub index: u64,
    pub nonce: Nonce,
}

/// A random number, which also determines its entry's changes to [`ROWS`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Nonce(u64);

impl Nonce {
    /// The keys that it reads from, writes and removes.
    pub fn keys(self) -> [u8; 3] {
        [0, 8, 16].map(|shift| (self.0 >> shift) as u8 % 24)
    }

    pub fn value(self) -> Vec<u8> {
        self.0.to_le_bytes().repeat(1 + (self.0 >> 24) as usize % 48)
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Entry {
    pub nonce: Nonce,
    /// The key and the checksum of the first row that its range read found.
    pub read: Option<(u8, u32)>,
    pub event: Event,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Event {
    /// A send was staged, with this ordering key.
    Sent(MessageId, Option<String>),
    /// A delivery inside the transaction was accepted, with this ordering key.
    Admitted(MessageId, Option<String>),
    /// A handler, sink or receiver had its effect.
    Applied(MessageId),
    Retired {
        id: MessageId,
        outcome: SendOutcome,
        reached_local_inbox: bool,
    },
    Withdrawn(MessageId),
    /// It was cancelled, or its dead letter discarded.
    DroppedFromInbox(MessageId),
    ReplayedInInbox(MessageId),
    ReplayedSend(MessageId),
    DiscardedSend(MessageId),
    /// This send has a `Poison` dead letter, for which `on_retired` may have been skipped.
    PoisonSendFound(MessageId),
    /// `replay_all` is about to replay these dead letters, and may stop after any of them.
    BulkReplayStarted(Direction, Vec<MessageId>),
    /// `replay_all` has replayed every dead letter. These had not taken effect before.
    BulkReplayFinished(Direction, Vec<MessageId>),
    /// The entry only changes its rows.
    RowsChanged,
    Published(MessageId),
    Subscribed(String),
    Unsubscribed(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum SendOutcome {
    Delivered,
    /// Dead-lettered by `remove_destination`, with no failure of `on_retired` to delay it.
    Removed,
    DeadLettered,
}

/// Whether a queue is an inbox or an outbox.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Direction {
    Inbound,
    Outbound,
}

impl From<QueueKind> for Direction {
    fn from(kind: QueueKind) -> Self {
        if kind == QueueKind::Inbox { Self::Inbound } else { Self::Outbound }
    }
}

/// Returns the id of the last entry.
pub fn read_head(view: &View) -> Result<Option<EntryId>> {
    view.get(HEAD, &0)
}

/// Appends an entry, and makes its changes to the rows.
pub fn append_event(tx: &mut Transaction, rng: &SimRng, event: Event) -> Result<EntryId> {
    let nonce = Nonce(rng.gen_range(0..u64::MAX));
    let entry_id = EntryId { index: read_head(tx)?.map_or(0, |head| head.index + 1), nonce };
    let [from, written, removed] = nonce.keys();
    let read = tx.range(ROWS, from..)?.next().transpose()?;
    let read = read.map(|(key, value)| (key, crc32fast::hash(&value)));
    tx.put(ROWS, &written, &nonce.value())?;
    tx.remove(ROWS, &removed)?;
    tx.put(LOG, &entry_id.index, &Entry { nonce, read, event })?;
    tx.put(HEAD, &0, &entry_id)?;
    Ok(entry_id)
}
