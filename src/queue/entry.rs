//! An entry is a pending message, keyed by its id.
//!
//! ```text
//! entry:   | queue | id |                →  | metadata | content, if it is inline |
//! content: | kind 1 | queue | serial 8 |  →  | content |
//! ```

use bytes::Bytes;

use super::metadata::{ContentLocation, EntryLayout, EntryMetadata};
use super::schedule::ScheduleKey;
use super::{EntryName, Queue, QueueKind, content};
use crate::error::Result;
use crate::keyspaces::CONTENTS;
use crate::message::{InboxMessage, MessageId};
use crate::store::{EncodeKey, HintedKey, Key, KeyParts, Txn};
use crate::util::encoding::Decoder;

const INVALID_METADATA: &str = "expected an entry that starts with valid metadata";

#[derive(Clone, Debug)]
pub(crate) struct Entry {
    pub(crate) id: MessageId,
    pub(crate) metadata: EntryMetadata,
    pub(super) layout: EntryLayout,
    /// An inline content, if it was copied from the row. Most callers need only the metadata.
    content: Option<Bytes>,
}

impl Entry {
    #[inline]
    pub(crate) fn load(
        txn: &Txn,
        kind: QueueKind,
        name: &str,
        id: &MessageId,
    ) -> Result<Option<Self>> {
        id.check_size()?;
        Self::load_row(txn, kind.name_entry(name, id), kind.entry_key(name, id))
    }

    /// Loads the entry if it still has `schedule_key`.
    #[inline]
    pub(super) fn load_if_scheduled(
        txn: &Txn,
        queue: &Queue,
        id: &MessageId,
        schedule_key: ScheduleKey,
    ) -> Result<Option<Self>> {
        let key = queue.kind.entry_key(&queue.name, id);
        let entry = schedule_key.with_position_hints(|hints| {
            Self::load_row(txn, queue.name_entry(id), HintedKey(key, hints))
        })?;
        Ok(entry.filter(|entry| entry.metadata.has_schedule_key(schedule_key)))
    }

    #[inline]
    fn load_row(txn: &Txn, name: EntryName<'_>, key: impl EncodeKey) -> Result<Option<Self>> {
        let mut entry = None;
        let exists = txn.visit(key, |value| {
            if let Some((metadata, layout)) = EntryMetadata::decode(&mut Decoder(value)) {
                entry = Some(Self { id: name.id.clone(), metadata, layout, content: None });
            }
        })?;
        if exists && entry.is_none() {
            return Err(name.malformed(INVALID_METADATA));
        }
        Ok(entry)
    }

    #[inline]
    pub(crate) fn decode(name: EntryName<'_>, value: &[u8]) -> Result<Self> {
        let mut decoder = Decoder(value);
        let Some((metadata, layout)) = EntryMetadata::decode(&mut decoder) else {
            return Err(name.malformed(INVALID_METADATA));
        };
        let content =
            (layout.content == ContentLocation::Inline).then(|| Bytes::copy_from_slice(decoder.0));
        Ok(Self { id: name.id.clone(), metadata, layout, content })
    }

    /// Returns the schedule rows that the entry has unless it waits behind the head of a key queue.
    pub(super) fn list_schedule_rows(&self, kind: QueueKind) -> impl Iterator<Item = ScheduleKey> {
        let work_key = self.metadata.due_work_key().filter(|_| self.has_work_row(kind));
        [work_key, self.metadata.expiry_key(), self.metadata.timeout_key()].into_iter().flatten()
    }

    /// Returns `true` if the work key is a schedule row, and not the entry's position in the log.
    #[inline]
    pub(super) fn has_work_row(&self, kind: QueueKind) -> bool {
        self.layout.position.is_none() || self.metadata.is_ready_in_key_queue(kind)
    }

    /// Returns `false` if the entry is deferred, or waits behind the head of a key queue.
    pub(super) fn has_work_key(&self, txn: &Txn, kind: QueueKind, name: &str) -> Result<bool> {
        match self.metadata.due_work_key() {
            Some(key) if self.metadata.is_ready_in_key_queue(kind) => {
                txn.contains(key.row_key(kind, name))
            }
            key => Ok(key.is_some()),
        }
    }

    /// Overwrites the entry's row with new `metadata` and the same content.
    pub(super) fn rewrite(
        &self,
        txn: &mut Txn,
        queue: &Queue,
        metadata: &EntryMetadata,
    ) -> Result<()> {
        let (key, location) = (queue.kind.entry_key(&queue.name, &self.id), self.layout.content);
        let inline = match location {
            ContentLocation::Inline => self.read_content(txn, queue.kind, &queue.name)?,
            ContentLocation::OutOfLine | ContentLocation::Shared(_) => Bytes::new(),
        };
        if let Some(position) = self.layout.position
            && position != metadata.log_position(queue.kind)
        {
            txn.remove_at(key, position)?;
        }
        txn.put(key, |out| {
            metadata.encode(queue.kind, location, out);
            out.extend_from_slice(&inline);
        })
    }

    /// Removes the entry's row, and its content row unless that is shared.
    #[inline]
    pub(super) fn remove(&self, txn: &mut Txn, queue: &Queue) -> Result<()> {
        let key = queue.kind.entry_key(&queue.name, &self.id);
        match self.layout.position {
            Some(position) => txn.remove_at(key, position)?,
            None => txn.remove(key)?,
        }
        if self.layout.content == ContentLocation::OutOfLine {
            txn.remove(content_key(queue.kind, &queue.name, &self.metadata))?;
        }
        Ok(())
    }

    /// Decodes the message. `txn` must be the transaction that read the entry, and must not have
    /// removed it.
    pub(crate) fn read_message(
        &self,
        txn: &Txn,
        kind: QueueKind,
        name: &str,
    ) -> Result<InboxMessage> {
        self.decode_message(self.read_content(txn, kind, name)?, kind, name)
    }

    /// Like [`read_message`](Self::read_message), but moves out any content that is already loaded.
    #[inline]
    pub(super) fn take_message(&mut self, txn: &Txn, queue: &Queue) -> Result<InboxMessage> {
        match self.content.take() {
            Some(content) => self.decode_message(content, queue.kind, &queue.name),
            None => self.read_message(txn, queue.kind, &queue.name),
        }
    }

    #[inline]
    fn decode_message(&self, content: Bytes, kind: QueueKind, name: &str) -> Result<InboxMessage> {
        let len = content.len();
        let envelope =
            content::decode(self.id.clone(), self.metadata.ordering_key.clone(), content);
        let envelope = envelope.ok_or_else(|| {
            kind.name_entry(name, &self.id)
                .malformed(format_args!("expected an envelope in its {len} bytes of content"))
        })?;
        Ok(envelope.sent_at(self.metadata.sent_at))
    }

    /// Content is immutable while its entry exists, so the read is not added to the read set.
    fn read_content(&self, txn: &Txn, kind: QueueKind, name: &str) -> Result<Bytes> {
        let entry_name = kind.name_entry(name, &self.id);
        if let Some(content) = &self.content {
            Ok(content.clone())
        } else if let Some(key) = self.get_content_row_key(kind, name) {
            txn.get_untracked(&key, Bytes::copy_from_slice)?.ok_or_else(|| {
                let key = key.escape_ascii();
                entry_name.malformed(format_args!("expected the content row \"{key}\", found none"))
            })
        } else {
            let skip_metadata = |value: &[u8]| {
                let mut decoder = Decoder(value);
                EntryMetadata::decode(&mut decoder).map(|_| Bytes::copy_from_slice(decoder.0))
            };
            let key = HintedKey(kind.entry_key(name, &self.id), self.layout.position.as_slice());
            let content = txn.get_untracked(key, skip_metadata)?.flatten();
            content.ok_or_else(|| entry_name.malformed(INVALID_METADATA))
        }
    }

    /// Returns the key of the content's row, or `None` if the content is inline.
    pub(super) fn get_content_row_key(&self, kind: QueueKind, name: &str) -> Option<Key> {
        match self.layout.content {
            ContentLocation::Inline => None,
            ContentLocation::OutOfLine => Some(content_key(kind, name, &self.metadata).build()),
            ContentLocation::Shared(id) => Some(id.content_key().build()),
        }
    }
}

pub(super) fn content_key<'a>(
    kind: QueueKind,
    name: &'a str,
    metadata: &EntryMetadata,
) -> KeyParts<'a, 1, 1, [u8; 8]> {
    CONTENTS.key_of([kind as u8], [name], metadata.serial.to_be_bytes())
}
