//! Lists pending messages by id, without dequeueing them.

use super::QueueKind;
use super::entry::Entry;
use super::metadata::{EntryMetadata, EntryStatus};
use super::schedule::decode_entry_id;
use crate::error::Result;
use crate::message::{InboxMessage, MessageId, Timestamp};
use crate::store::{KeyRange, Txn};

/// A message in an inbox, an outbox or a topic's buffer.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Pending {
    /// The message.
    pub message: InboxMessage,
    /// Its state in the queue.
    pub status: Status,
    /// The time at which it became ready, or will become ready.
    pub due_at: Timestamp,
    /// The number of failed attempts.
    pub attempts: u32,
    /// The error of the last failed attempt.
    pub last_error: Option<String>,
}

/// The state of a pending message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Status {
    /// Due. It waits for a worker or for earlier messages with its ordering key, or is in progress.
    Ready,
    /// Waiting for its next attempt.
    Retrying,
    /// Waiting for its `deliver_at`.
    Scheduled,
    /// Waiting to be received by id.
    Deferred,
    /// It has ended, and waits for its `on_retired` or `on_dead_letter` hook to succeed.
    Retiring,
}

impl Status {
    pub(crate) fn of(metadata: &EntryMetadata) -> Self {
        match metadata.status {
            EntryStatus::Ready => Self::Ready,
            EntryStatus::Retry => Self::Retrying,
            EntryStatus::Scheduled => Self::Scheduled,
            EntryStatus::Deferred if metadata.is_retiring() => Self::Retiring,
            EntryStatus::Deferred => Self::Deferred,
        }
    }

    /// Returns the status as one lower-case word.
    pub fn name(self) -> &'static str {
        ["ready", "retrying", "scheduled", "deferred", "retiring"][self as usize]
    }
}

impl Pending {
    pub(crate) fn load(
        txn: &Txn,
        kind: QueueKind,
        name: &str,
        id: &MessageId,
    ) -> Result<Option<Self>> {
        Entry::load(txn, kind, name, id)?
            .map(|entry| Self::new(txn, kind, name, &entry))
            .transpose()
    }

    pub(super) fn new(txn: &Txn, kind: QueueKind, name: &str, entry: &Entry) -> Result<Self> {
        let metadata = &entry.metadata;
        Ok(Self {
            message: entry.read_message(txn, kind, name)?,
            status: Status::of(metadata),
            due_at: metadata.time,
            attempts: metadata.failure_count(),
            last_error: metadata.first_and_last_failure().map(|(_, error)| error.clone()),
        })
    }
}

pub(crate) fn scan_entries<'a>(
    txn: &'a Txn,
    kind: QueueKind,
    name: &'a str,
    after: Option<&MessageId>,
) -> impl Iterator<Item = Result<Entry>> + use<'a> {
    scan_entry_range(txn, kind, name, KeyRange::prefix(&kind.entry_prefix(name)), after)
}

pub(super) fn scan_entry_range<'a>(
    txn: &'a Txn,
    kind: QueueKind,
    name: &'a str,
    mut range: KeyRange,
    after: Option<&MessageId>,
) -> impl Iterator<Item = Result<Entry>> + use<'a> {
    if let Some(id) = after {
        range = range.starting_at(KeyRange::successor(&kind.entry_key(name, id).build()));
    }
    let prefix_len = kind.entry_prefix(name).len();
    txn.scan(range).map(move |row| {
        let row = row?;
        let id = decode_entry_id(&row.key, prefix_len)?;
        Entry::decode(kind.name_entry(name, &id), &row.value)
    })
}

/// Lists a queue's messages in order of id.
pub(crate) fn list_pending<'a>(
    txn: &'a Txn,
    kind: QueueKind,
    name: &'a str,
    after: Option<&'a MessageId>,
) -> impl Iterator<Item = Result<Pending>> {
    scan_entries(txn, kind, name, after).map(move |entry| Pending::new(txn, kind, name, &entry?))
}
