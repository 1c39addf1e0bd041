//! Deduplication records, which decide whether an id is new.
//!
//! ```text
//! record: | inbox | id |  →  | time 8 | 01 if cancelled, or a sink's rejection: code, reason |
//! ```
//!
//! A record is written on acceptance. A message can stay pending for longer than its record is kept,
//! so an id is tracked if it has either. The record is renewed when its message leaves the inbox.

use std::time::Duration;

use crate::error::{Error, Result};
use crate::keyspaces::DEDUP;
use crate::message::{Answer, MessageId, Reject, Timestamp};
use crate::queue::{Entry, QueueKind, QueueTxn};
use crate::store::{EncodeKey, Txn};
use crate::util::encoding::{Decoder, Encoder};

#[cold]
fn make_malformed_error(inbox: &str, id: &MessageId) -> Error {
    Error::Malformed(format!(
        "deduplication record {id:?} of inbox {inbox:?}: expected a time and an optional status"
    ))
}

/// How far ahead of the clock a `sent_at` may be.
#[derive(Clone, Copy)]
pub(crate) enum MaxClockSkew {
    Window(Duration),
    /// For a `sent_at` that the engine assigned itself.
    Unlimited,
}

/// What an inbox's deduplication record says about its id.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DedupStatus {
    /// The message was accepted. It may be pending, completed or dead-lettered.
    Accepted,
    /// The message was accepted, and then cancelled.
    Cancelled,
    /// A sink rejected the message.
    Rejected(Reject),
}

/// The whole suffix of a cancelled id's record. A rejection takes at least two bytes.
const CANCELLED: [u8; 1] = [1];

/// A decoded record, or its equivalent for a pending message whose record has expired.
pub(crate) struct DedupEntry {
    sent_at: Timestamp,
    status: DedupStatus,
}

/// Returns how long records are kept beyond `window`. A message that leaves its inbox within this
/// margin of its `sent_at` needs no new record, which saves most completions a read and a write.
pub(crate) fn get_retention_margin(window: Duration) -> Duration {
    window / 128
}

#[inline(always)]
fn make_record_key(inbox: &str, id: &MessageId) -> impl EncodeKey {
    DEDUP.key_of([], [inbox], id.as_bytes())
}

impl DedupEntry {
    /// Returns the answer for an id that is known or too old, or `None` if the message is new.
    #[inline]
    pub(crate) fn check(
        txn: &mut QueueTxn,
        inbox: &str,
        id: &MessageId,
        sent_at: Timestamp,
        max_skew: MaxClockSkew,
    ) -> Result<Option<Answer>> {
        let entry = Self::load(txn, inbox, id)?;
        let is_later = entry.as_ref().is_none_or(|entry| sent_at > entry.sent_at);
        if is_later
            && matches!(max_skew, MaxClockSkew::Window(window) if sent_at > txn.now + window)
        {
            return Err(Error::SentInFuture { sent_at, now: txn.now });
        }
        match entry {
            Some(Self { status, .. }) => {
                if is_later {
                    put_dedup_record(txn, inbox, id, sent_at, &status)?;
                }
                Ok(Some(match status {
                    DedupStatus::Accepted | DedupStatus::Cancelled => Answer::Duplicate,
                    DedupStatus::Rejected(reject) => Answer::DeadLettered(reject),
                }))
            }
            None if sent_at <= txn.store.floor()? => Ok(Some(Answer::Expired)),
            None => {
                txn.store.depend_on_floor_below(sent_at);
                Ok(None)
            }
        }
    }

    #[inline]
    pub(crate) fn load(txn: &mut QueueTxn, inbox: &str, id: &MessageId) -> Result<Option<Self>> {
        let pending = |txn: &Txn| {
            let entry = Entry::load(txn, QueueKind::Inbox, inbox, id)?;
            Ok(entry.map(|entry| {
                Some(Self { sent_at: entry.metadata.sent_at, status: DedupStatus::Accepted })
            }))
        };
        let entry = txn.store.read_or(make_record_key(inbox, id), Self::decode, pending)?;
        entry.map(|entry| entry.ok_or_else(|| make_malformed_error(inbox, id))).transpose()
    }

    /// Reads the record alone, without looking for a pending message.
    fn load_record(txn: &Txn, inbox: &str, id: &MessageId) -> Result<Option<Self>> {
        let entry = txn.read(make_record_key(inbox, id), Self::decode)?;
        entry.map(|entry| entry.ok_or_else(|| make_malformed_error(inbox, id))).transpose()
    }

    fn decode(value: &[u8]) -> Option<Self> {
        let mut fields = Decoder(value);
        let sent_at = fields.time()?;
        let status = match fields.0 {
            [] => DedupStatus::Accepted,
            suffix if suffix == CANCELLED => DedupStatus::Cancelled,
            _ => DedupStatus::Rejected(Reject::decode(&mut fields).filter(|_| fields.is_empty())?),
        };
        Some(Self { sent_at, status })
    }
}

pub(crate) fn load_status(txn: &Txn, inbox: &str, id: &MessageId) -> Result<Option<DedupStatus>> {
    Ok(DedupEntry::load_record(txn, inbox, id)?.map(|record| record.status))
}

pub(crate) fn is_cancelled(txn: &Txn, inbox: &str, id: &MessageId) -> Result<bool> {
    Ok(load_status(txn, inbox, id)? == Some(DedupStatus::Cancelled))
}

/// Records an id for one window from `sent_at`.
#[inline]
pub(crate) fn put_dedup_record(
    txn: &mut QueueTxn,
    inbox: &str,
    id: &MessageId,
    sent_at: Timestamp,
    status: &DedupStatus,
) -> Result<()> {
    txn.store.put(make_record_key(inbox, id), |out| {
        out.put_time(sent_at);
        match status {
            DedupStatus::Accepted => {}
            DedupStatus::Cancelled => out.extend_from_slice(&CANCELLED),
            DedupStatus::Rejected(reject) => reject.encode(out),
        }
    })
}

/// Keeps the record of `entry`, which is leaving its inbox, for one `window` from now.
#[inline]
pub(crate) fn renew_record(
    txn: &mut QueueTxn,
    inbox: &str,
    entry: &Entry,
    window: Duration,
) -> Result<()> {
    if txn.now.since(entry.metadata.sent_at) <= get_retention_margin(window) {
        return Ok(());
    }
    rewrite_record(txn, inbox, entry, None)
}

/// Records that `entry` is cancelled, for one window from now.
pub(crate) fn record_cancellation(txn: &mut QueueTxn, inbox: &str, entry: &Entry) -> Result<()> {
    rewrite_record(txn, inbox, entry, Some(DedupStatus::Cancelled))
}

/// Never moves the record's time back. A `status` of `None` keeps the record's own.
fn rewrite_record(
    txn: &mut QueueTxn,
    inbox: &str,
    entry: &Entry,
    status: Option<DedupStatus>,
) -> Result<()> {
    let old = DedupEntry::load_record(&txn.store, inbox, &entry.id)?
        .unwrap_or(DedupEntry { sent_at: entry.metadata.sent_at, status: DedupStatus::Accepted });
    let time = txn.now.max(old.sent_at).max(txn.store.floor()?.next());
    put_dedup_record(txn, inbox, &entry.id, time, &status.unwrap_or(old.status))
}

/// Records the id of a topic delivery for one window, and returns `true` if it is new. These records
/// belong to the empty inbox name, which no inbox can have.
pub(crate) fn record_delivery(txn: &mut QueueTxn, id: &MessageId) -> Result<bool> {
    if txn.store.contains(make_record_key("", id))? {
        return Ok(false);
    }
    let time = txn.now.max(txn.store.floor()?.next());
    put_dedup_record(txn, "", id, time, &DedupStatus::Accepted).map(|()| true)
}

/// Returns the inbox, the id and the time of a stored record.
pub(crate) fn decode_record<'a>(
    key: &'a [u8],
    value: &[u8],
) -> Option<(&'a str, MessageId, Timestamp)> {
    let mut fields = Decoder(key.get(1..)?);
    Some((fields.text()?, MessageId::from_canonical(fields.0)?, DedupEntry::decode(value)?.sent_at))
}
