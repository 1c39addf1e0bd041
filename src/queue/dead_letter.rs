//! Dead letters, ordered by the time at which they were dead-lettered.
//!
//! ```text
//! | kind 1 | queue | time 8 | serial 8 |  →  | id | reason | entry metadata | content |
//! ```

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use bytes::Bytes;

use super::entry::Entry;
use super::error_pattern::generalize_error;
use super::metadata::{ContentLocation, EntryMetadata, Origin};
use super::queue_txn::QueueTxn;
use super::schedule::SortKey;
use super::{Counts, Queue, QueueKind, content};
use crate::error::{Error, Result};
use crate::keyspaces::DEAD_LETTERS;
use crate::message::{DeadReason, Envelope, InboxMessage, MessageId, Timestamp};
use crate::store::{Key, KeyRange, Row, Txn};
use crate::util::encoding::{Decoder, Encoder};

/// A message that the engine no longer processes. It is kept until it is replayed or discarded.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeadLetter {
    /// Its queue, and the time at which it was dead-lettered.
    pub key: DeadLetterKey,
    /// The message.
    pub message: InboxMessage,
    /// Why it was dead-lettered.
    pub reason: DeadReason,
    /// The number of failed attempts.
    pub attempts: u32,
    /// The time of the first failed attempt.
    pub first_failed_at: Option<Timestamp>,
    /// The error of the last failed attempt.
    pub last_error: Option<String>,
}

impl DeadLetter {
    /// Returns the text of its rejection or of its unreadable reply, or else its last error.
    pub fn error(&self) -> Option<&str> {
        match &self.reason {
            DeadReason::Rejected(reject) => Some(reject.reason()),
            DeadReason::UnreadableReply(cause) => Some(cause),
            _ => self.last_error.as_deref(),
        }
    }

    /// Returns a text that dead letters with the same cause share, such as `rejected: no order {id}`.
    ///
    /// It is the name of the reason and the [`error`](Self::error), in which `{id}` replaces the
    /// message's id, and `#` replaces each word that has four or more digits.
    pub fn cause(&self) -> String {
        let name = self.reason.name();
        self.error().map_or_else(
            || name.to_owned(),
            |error| format!("{name}: {}", generalize_error(error, self.message.id.as_str())),
        )
    }

    fn has_reason(&self, text: &str) -> bool {
        let name = self.reason.name();
        text == name || self.error() == Some(text) || text.starts_with(name) && text == self.cause()
    }
}

/// Identifies one dead letter. A message id does not, since it can be dead-lettered repeatedly.
///
/// Its text form, `kind:time-serial:queue`, can be parsed back.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct DeadLetterKey {
    kind: QueueKind,
    queue: String,
    died_at: Timestamp,
    serial: u64,
}

impl DeadLetterKey {
    /// Returns the kind of the queue that held the message.
    pub fn kind(&self) -> QueueKind {
        self.kind
    }

    /// Returns the name of the inbox, destination or topic.
    pub fn queue(&self) -> &str {
        &self.queue
    }

    /// Returns the time at which the message was dead-lettered.
    pub fn died_at(&self) -> Timestamp {
        self.died_at
    }

    pub(crate) fn decode(stored: &[u8]) -> Option<Self> {
        let mut decoder = Decoder(stored.get(1..)?);
        let (kind, queue) = (QueueKind::from_byte(decoder.byte()?)?, decoder.text()?.to_owned());
        let SortKey { time: died_at, serial } = SortKey::decode(&mut decoder)?;
        decoder.is_empty().then_some(Self { kind, queue, died_at, serial })
    }

    fn to_row_key(&self) -> Key {
        self.kind
            .key_prefix(DEAD_LETTERS, &self.queue)
            .bytes(&SortKey { time: self.died_at, serial: self.serial }.to_bytes())
    }
}

impl fmt::Display for DeadLetterKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{:x}-{:x}:{}", self.kind, self.died_at.as_micros(), self.serial, self.queue)
    }
}

impl FromStr for DeadLetterKey {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parse = || {
            let (kind, remainder) = text.split_once(':')?;
            let (time, remainder) = remainder.split_once('-')?;
            let (serial, queue) = remainder
                .split_once(':')
                .filter(|(_, queue)| queue.len() <= crate::message::limits::NAME)?;
            Some(Self {
                kind: QueueKind::ALL.into_iter().find(|candidate| candidate.name() == kind)?,
                queue: queue.to_owned(),
                died_at: Timestamp::from_micros(u64::from_str_radix(time, 16).ok()?.cast_signed()),
                serial: u64::from_str_radix(serial, 16).ok()?,
            })
        };
        parse().ok_or_else(|| Error::not_found("dead letter", text))
    }
}

/// Selects dead letters. The default matches all of them, and each method adds a condition.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Filter {
    kind: Option<QueueKind>,
    queue: Option<String>,
    id: Option<MessageId>,
    subject: Option<String>,
    error_part: Option<String>,
    ordering_key: Option<String>,
    reasons: Vec<String>,
    excluded_reasons: Vec<String>,
    since: Option<Timestamp>,
    before: Option<Timestamp>,
    after: Option<DeadLetterKey>,
}

impl Filter {
    /// Matches all dead letters.
    pub fn all() -> Self {
        Self::default()
    }

    /// Matches only queues of this kind.
    pub fn kind(self, kind: QueueKind) -> Self {
        Self { kind: Some(kind), ..self }
    }

    /// Matches only the inbox, destination or topic with this name.
    pub fn queue(self, name: impl Into<String>) -> Self {
        Self { queue: Some(name.into()), ..self }
    }

    /// Matches only this id and its descendants.
    pub fn under(self, id: impl Into<MessageId>) -> Self {
        Self { id: Some(id.into()), ..self }
    }

    /// Matches only this subject.
    pub fn subject(self, subject: impl Into<String>) -> Self {
        Self { subject: Some(subject.into()), ..self }
    }

    /// Matches only a reason or last error that contains `text`.
    pub fn error_contains(self, text: impl Into<String>) -> Self {
        Self { error_part: Some(text.into()), ..self }
    }

    /// Matches only this ordering key.
    pub fn ordering_key(self, key: impl Into<String>) -> Self {
        Self { ordering_key: Some(key.into()), ..self }
    }

    /// Matches only if `text` equals the [name](DeadReason::name) of the reason, the
    /// [error](DeadLetter::error) or the [cause](DeadLetter::cause). Each further call adds an
    /// alternative.
    pub fn reason(mut self, text: impl Into<String>) -> Self {
        self.reasons.push(text.into());
        self
    }

    /// Matches only what [`reason`](Self::reason) would not match with this `text`.
    pub fn exclude_reason(mut self, text: impl Into<String>) -> Self {
        self.excluded_reasons.push(text.into());
        self
    }

    /// Matches only messages that were dead-lettered at or after `time`.
    pub fn since(self, time: Timestamp) -> Self {
        Self { since: Some(time), ..self }
    }

    /// Matches only messages that were dead-lettered before `time`.
    pub fn before(self, time: Timestamp) -> Self {
        Self { before: Some(time), ..self }
    }

    /// Matches only dead letters that are listed after `key`, for pagination.
    pub fn after(self, key: DeadLetterKey) -> Self {
        Self { after: Some(key), ..self }
    }

    fn to_key_range(&self, kind: QueueKind) -> KeyRange {
        let mut range = match &self.queue {
            None => KeyRange::prefix(&DEAD_LETTERS.key().bytes(&[kind as u8])),
            Some(name) => {
                let key_at = |time| kind.key_prefix(DEAD_LETTERS, name).time(time).to_vec();
                let range = KeyRange::prefix(&kind.key_prefix(DEAD_LETTERS, name))
                    .starting_at(key_at(self.since.unwrap_or(Timestamp::MIN)));
                match self.before {
                    Some(time) => range.ending_before(key_at(time)),
                    None => range,
                }
            }
        };
        if let Some(key) = &self.after {
            range = range.starting_at(KeyRange::successor(&key.to_row_key()));
        }
        range
    }

    /// Returns `true` if a dead letter passes this filter.
    pub fn matches(&self, letter: &DeadLetter) -> bool {
        let DeadLetter { key, message, reason, last_error, .. } = letter;
        let errors = std::iter::once_with(|| reason.to_string()).chain(last_error.clone());
        self.after.as_ref().is_none_or(|after| key.to_row_key() > after.to_row_key())
            && self.matches_fields(key.kind, &key.queue, message, key.died_at, errors)
            && self.matches_reasons(|text| letter.has_reason(text))
    }

    /// Returns `true` if a pending message of `queue` passes this filter. The time bounds apply to
    /// its `sent_at`, reasons to its last error, and [`after`](Self::after) does not apply.
    pub fn matches_pending(&self, kind: QueueKind, queue: &str, pending: &super::Pending) -> bool {
        let (message, errors) = (&pending.message, pending.last_error.iter());
        self.matches_fields(kind, queue, message, message.sent_at, errors)
            && self.matches_reasons(|text| pending.last_error.as_deref() == Some(text))
    }

    fn matches_reasons(&self, has_reason: impl Fn(&str) -> bool) -> bool {
        (self.reasons.is_empty() || self.reasons.iter().any(|text| has_reason(text)))
            && !self.excluded_reasons.iter().any(|text| has_reason(text))
    }

    fn matches_fields(
        &self,
        kind: QueueKind,
        queue: &str,
        message: &InboxMessage,
        time: Timestamp,
        mut errors: impl Iterator<Item = impl AsRef<str>>,
    ) -> bool {
        self.kind.is_none_or(|expected| expected == kind)
            && self.queue.as_ref().is_none_or(|expected| expected == queue)
            && self.id.as_ref().is_none_or(|id| id.key().is_ancestor_of(message.id.key()))
            && self.ordering_key.as_deref().is_none_or(|key| message.ordering_key() == Some(key))
            && self.subject.as_deref().is_none_or(|subject| message.subject() == Some(subject))
            && self
                .error_part
                .as_ref()
                .is_none_or(|text| errors.any(|error| error.as_ref().contains(text)))
            && self.since.is_none_or(|since| time >= since)
            && self.before.is_none_or(|before| time < before)
    }
}

/// Lists the matching dead letters by kind, then by queue, then oldest first.
pub(crate) fn list_dead_letters(
    txn: &Txn,
    filter: Filter,
) -> impl Iterator<Item = Result<DeadLetter>> {
    scan_dead_letters(txn, filter).map(|stored| Ok(stored?.letter))
}

fn scan_dead_letters(txn: &Txn, filter: Filter) -> impl Iterator<Item = Result<StoredDeadLetter>> {
    let kinds = QueueKind::ALL
        .into_iter()
        .filter(|&kind| filter.kind.is_none_or(|expected| expected == kind));
    let ranges: Vec<_> = kinds.map(|kind| filter.to_key_range(kind)).collect();
    let letters = ranges
        .into_iter()
        .flat_map(|range| txn.scan(range))
        .map(|row| StoredDeadLetter::decode(row?));
    letters
        .filter(move |stored| stored.as_ref().map_or(true, |stored| filter.matches(&stored.letter)))
}

/// What decides the order in which a dead letter is replayed.
#[derive(Clone, Copy)]
struct ReplayOrder {
    queue_position: SortKey,
    /// Assigned when the message stopped being due, by the counter that assigns its own serial.
    end_serial: u64,
    dead_key: SortKey,
}

/// Sorts by queue position. A message that was queued after another had ended follows it, even if
/// the clock went back in between.
fn sort_by_queue_position(letters: &mut [ReplayOrder]) {
    letters.sort_unstable_by_key(|letter| letter.end_serial);
    // For each prefix of `letters`, the latest time of a queue position.
    let mut latest_times = Vec::with_capacity(letters.len() + 1);
    latest_times.push(Timestamp::MIN);
    for index in 0..letters.len() {
        let SortKey { time, serial } = letters[index].queue_position;
        let ended_count = letters[..index].partition_point(|letter| letter.end_serial < serial);
        letters[index].queue_position.time = time.max(latest_times[ended_count]);
        latest_times.push(time.max(latest_times[index]));
    }
    letters.sort_unstable_by_key(|letter| (letter.queue_position, letter.dead_key));
}

/// Returns the keys of the matching dead letters, each queue's in the order in which its messages
/// were queued. Expiry, a failing hook or a clock jump can dead-letter them in another order.
/// It takes 48 bytes of memory for each.
pub(crate) fn list_in_queue_order(
    txn: &Txn,
    filter: Filter,
) -> Result<impl Iterator<Item = DeadLetterKey> + use<>> {
    // For each queue: its first key, and its letters.
    let mut queues: Vec<(DeadLetterKey, Vec<ReplayOrder>)> = Vec::new();
    for stored in scan_dead_letters(txn, filter) {
        let StoredDeadLetter { letter: DeadLetter { key, .. }, replay_order: letter, .. } = stored?;
        match queues.last_mut() {
            Some((first, letters)) if first.kind == key.kind && first.queue == key.queue => {
                letters.push(letter);
            }
            _ => queues.push((key, vec![letter])),
        }
    }
    Ok(queues.into_iter().flat_map(|(first, mut letters)| {
        sort_by_queue_position(&mut letters);
        letters.into_iter().map(
            move |ReplayOrder { dead_key: SortKey { time, serial }, .. }| DeadLetterKey {
                died_at: time,
                serial,
                ..first.clone()
            },
        )
    }))
}

/// A dead letter, with the metadata that a replay needs.
pub(crate) struct StoredDeadLetter {
    pub(crate) letter: DeadLetter,
    pub(crate) origin: Origin,
    replay_order: ReplayOrder,
}

impl StoredDeadLetter {
    pub(crate) fn load(txn: &Txn, key: &DeadLetterKey) -> Result<Option<Self>> {
        let key = key.to_row_key();
        txn.get(&key)?.map(|value| Self::decode(Row { key: key.to_vec(), value })).transpose()
    }

    pub(crate) fn decode(row: Row) -> Result<Self> {
        let value = Bytes::from(row.value);
        let mut decoder = Decoder(&value);
        let mut decode = || {
            let key = DeadLetterKey::decode(&row.key)?;
            let id = MessageId::from_canonical(decoder.field()?)?;
            Some((
                key,
                id,
                DeadReason::decode(&mut decoder)?,
                EntryMetadata::decode(&mut decoder)?.0,
            ))
        };
        let make_error = |expected| Error::malformed_row(&row.key, value.len(), expected);
        let (key, id, reason, metadata) =
            decode().ok_or_else(|| make_error("a dead letter's key, id, reason and metadata"))?;
        let message =
            content::decode(id, metadata.ordering_key.clone(), value.slice_ref(decoder.0))
                .ok_or_else(|| make_error("a dead letter's content"))?
                .sent_at(metadata.sent_at);
        let (first_failed_at, last_error) = metadata.first_and_last_failure().cloned().unzip();
        let held_serial = metadata.failure_info.as_ref().and_then(|info| info.end_serial);
        let replay_order = ReplayOrder {
            queue_position: metadata.queue_position(),
            end_serial: held_serial.unwrap_or(key.serial),
            dead_key: SortKey { time: key.died_at, serial: key.serial },
        };
        let letter = DeadLetter {
            key,
            message,
            reason,
            attempts: metadata.failure_count(),
            first_failed_at,
            last_error,
        };
        Ok(Self { letter, origin: metadata.origin, replay_order })
    }
}

impl QueueTxn {
    /// Stores a message as a dead letter.
    pub(crate) fn insert_dead_letter(
        &mut self,
        queue: &Arc<Queue>,
        envelope: &Envelope,
        metadata: &EntryMetadata,
        reason: &DeadReason,
    ) -> Result<DeadLetterKey> {
        let (kind, serial) = (queue.kind, queue.allocate_serial());
        let key = DeadLetterKey { kind, queue: queue.name.to_string(), died_at: self.now, serial };
        self.store.insert(&key.to_row_key(), |out| {
            out.put_field(envelope.id.as_bytes());
            reason.encode(out);
            metadata.encode(queue.kind, ContentLocation::Inline, out);
            content::encode(envelope, out);
        })?;
        self.edit_queue(queue).add_counts(Counts::DEAD_LETTER);
        Ok(key)
    }

    /// Replaces a pending entry with a dead letter that has `metadata`.
    pub(crate) fn move_to_dead_letters(
        &mut self,
        queue: &Arc<Queue>,
        entry: &Entry,
        metadata: &EntryMetadata,
        reason: &DeadReason,
    ) -> Result<DeadLetterKey> {
        let message = self.read_message(queue, entry)?;
        self.remove(queue, entry)?;
        self.insert_dead_letter(queue, &message, metadata, reason)
    }

    /// Removes a dead letter that this transaction has read.
    pub(crate) fn delete_dead_letter(
        &mut self,
        queue: &Arc<Queue>,
        key: &DeadLetterKey,
    ) -> Result<()> {
        self.store.remove(&key.to_row_key())?;
        self.edit_queue(queue).add_counts(Counts::default() - Counts::DEAD_LETTER);
        Ok(())
    }
}
