//! Decodes the journal's commits for inspection.

use std::ops::ControlFlow;

use super::Builder;
use crate::catalog::{CatalogEntry, CatalogFlags, decode_crash_history, is_start_or_stop};
use crate::error::Result;
use crate::inbox::dedup::decode_record;
use crate::keyspaces;
use crate::message::{MessageId, Timestamp};
use crate::queue::{DeadLetter, DeadLetterKey, Entry, QueueKind, Status, StoredDeadLetter};
use crate::store::{self, Keyspace, Row};
use crate::util::encoding::Decoder;

/// One commit, as read by [`Builder::read_journal`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct JournalRecord {
    /// The sequence number. A store's first commit is 1.
    pub commit: u64,
    /// Whether the index also contains the commit, so that recovery no longer needs it.
    pub is_checkpointed: bool,
    /// The size of the record in the journal.
    pub bytes: usize,
    /// The commit's last change to each key.
    pub changes: Vec<JournalChange>,
}

/// One change in a commit. It is intended for diagnostics: the changes that a commit makes may
/// differ between releases.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum JournalChange {
    /// A row of one of the application's tables was set or removed.
    Row {
        /// The table.
        table: String,
        /// The encoded key.
        key: Vec<u8>,
        /// The encoded value, or `None` for a removal.
        value: Option<Vec<u8>>,
    },
    /// A deduplication record was written.
    Remembered {
        /// The inbox that accepted it.
        inbox: String,
        /// The id.
        id: MessageId,
        /// The start of its deduplication window.
        sent_at: Timestamp,
    },
    /// A pending message was inserted, updated or removed.
    Message {
        /// The kind of its queue.
        kind: QueueKind,
        /// The name of its queue.
        queue: String,
        /// Its id.
        id: MessageId,
        /// Its new status, or `None` if it was removed.
        status: Option<Status>,
        /// The error of its last failed attempt.
        last_error: Option<String>,
    },
    /// A dead letter was added.
    DeadLettered(Box<DeadLetter>),
    /// A dead letter was replayed or discarded.
    DeadLetterRemoved(DeadLetterKey),
    /// An inbox or a destination was added, changed, paused or resumed.
    Listed {
        /// Its name.
        name: String,
        /// Whether it is a destination.
        is_destination: bool,
        /// Whether it is paused now.
        is_paused: bool,
    },
    /// The destination with this name was removed.
    Unlisted(String),
    /// An inbox or a destination subscribed to a topic, or unsubscribed.
    Subscription {
        /// The topic.
        topic: String,
        /// The inbox or destination.
        subscriber: String,
        /// Whether it is subscribed now.
        is_subscribed: bool,
    },
    /// An engine started.
    Started,
    /// An engine closed cleanly.
    Stopped,
    /// An internal row in its stored form, such as a count or a schedule key.
    Internal {
        /// The key, whose first byte is its keyspace.
        key: Vec<u8>,
        /// The value, or `None` for a removal.
        value: Option<Vec<u8>>,
    },
}

impl Builder {
    /// Calls `visit` with each commit in a closed store's journal, oldest first, until it returns
    /// `Break`. The store is not modified.
    ///
    /// The journal has all commits since the last checkpoint, and earlier ones in segments that
    /// have not been recycled. If it is corrupt, the commits before the corruption are visited, and
    /// then the error is returned.
    pub fn read_journal(
        self,
        mut visit: impl FnMut(JournalRecord) -> ControlFlow<()>,
    ) -> Result<()> {
        store::dump_journal(&self.env()?, &self.dir, self.options.sizes, |record| {
            visit(JournalRecord {
                commit: record.seqno.0,
                is_checkpointed: record.is_checkpointed,
                bytes: record.size(),
                changes: record.changes().map(|(key, value)| decode_change(key, value)).collect(),
            })
        })
    }
}

fn decode_change(key: &[u8], value: Option<&[u8]>) -> JournalChange {
    try_decode_change(key, value)
        .unwrap_or_else(|| JournalChange::Internal { key: key.into(), value: value.map(Vec::from) })
}

fn try_decode_change(key: &[u8], value: Option<&[u8]>) -> Option<JournalChange> {
    let mut decoder = Decoder(&key[1..]);
    let to_string = |bytes: &[u8]| str::from_utf8(bytes).ok().map(str::to_owned);
    Some(match (Keyspace::of(key), value) {
        (keyspaces::TABLES, _) => JournalChange::Row {
            table: decoder.text()?.to_owned(),
            key: decoder.0.into(),
            value: value.map(Vec::from),
        },
        (keyspaces::DEDUP, Some(value)) => {
            let (inbox, id, sent_at) = decode_record(key, value)?;
            JournalChange::Remembered { inbox: inbox.to_owned(), id, sent_at }
        }
        (keyspaces::INBOX, _) => decode_message(QueueKind::Inbox, decoder, value)?,
        (keyspaces::OUTBOX, _) => decode_message(QueueKind::Outbox, decoder, value)?,
        (keyspaces::TOPIC, _) => decode_message(QueueKind::Topic, decoder, value)?,
        (keyspaces::DEAD_LETTERS, Some(value)) => {
            let stored =
                StoredDeadLetter::decode(Row { key: key.into(), value: value.into() }).ok()?;
            JournalChange::DeadLettered(Box::new(stored.letter))
        }
        (keyspaces::DEAD_LETTERS, None) => {
            JournalChange::DeadLetterRemoved(DeadLetterKey::decode(key)?)
        }
        (keyspaces::CATALOG, Some(value)) if decoder.is_empty() => {
            let is_running =
                decode_crash_history(value).filter(|_| is_start_or_stop(value))?.is_recovering;
            if is_running { JournalChange::Started } else { JournalChange::Stopped }
        }
        (keyspaces::CATALOG, None) if decoder.is_empty() => JournalChange::Stopped,
        (keyspaces::CATALOG, Some(value)) => {
            let CatalogFlags { is_destination, is_paused, .. } = CatalogEntry::decode(value)?.flags;
            JournalChange::Listed { name: to_string(decoder.0)?, is_destination, is_paused }
        }
        (keyspaces::CATALOG, None) => JournalChange::Unlisted(to_string(decoder.0)?),
        (keyspaces::SUBSCRIPTIONS, _) => JournalChange::Subscription {
            topic: decoder.text()?.to_owned(),
            subscriber: to_string(decoder.0)?,
            is_subscribed: value.is_some(),
        },
        _ => return None,
    })
}

fn decode_message(
    kind: QueueKind,
    mut key: Decoder<'_>,
    value: Option<&[u8]>,
) -> Option<JournalChange> {
    let (queue, id) = (key.text()?.to_owned(), MessageId::from_canonical(key.0)?);
    let entry =
        value.map(|value| Entry::decode(kind.name_entry(&queue, &id), value)).transpose().ok()?;
    let metadata = entry.as_ref().map(|entry| &entry.metadata);
    Some(JournalChange::Message {
        kind,
        queue,
        id,
        status: metadata.map(Status::of),
        last_error: metadata
            .and_then(|metadata| metadata.first_and_last_failure())
            .map(|(_, error)| error.clone()),
    })
}
