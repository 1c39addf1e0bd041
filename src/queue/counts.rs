//! The number of messages in a queue, in memory and as a stored row.
//!
//! ```text
//! | kind 1 | queue |  →  | pending | dead | next serial | scheduled | deferred |      varints
//! ```
//!
//! The next serial is 0 unless it exceeds the one that the sequence number implies. A row from
//! format 1 ends after `dead`, or after a next serial that is not 0.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};

use super::QueueKind;
use super::list::scan_entries;
use super::metadata::{EntryMetadata, EntryStatus};
use crate::error::{Error, Result};
use crate::keyspaces::COUNTS;
use crate::store::{KeyRange, SeqNo, Txn};
use crate::util::encoding::{Decoder, Encoder};

/// With a signed `T`, a change to the counts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Counts<T = u64> {
    pub(crate) pending: T,
    pub(crate) dead: T,
    /// The pending messages that have the status `Scheduled`, even if their time has passed.
    pub(crate) scheduled: T,
    /// The pending messages that wait to be received by id.
    pub(crate) deferred: T,
}

impl fmt::Display for Counts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { pending, dead, scheduled, deferred } = self;
        write!(f, "pending={pending} dead_letters={dead} scheduled={scheduled} deferred={deferred}")
    }
}

impl<T> Counts<T> {
    /// Combines each count with the same count of `other`.
    #[inline]
    pub(super) fn zip_with<U, R>(self, other: Counts<U>, combine: impl Fn(T, U) -> R) -> Counts<R> {
        Counts {
            pending: combine(self.pending, other.pending),
            dead: combine(self.dead, other.dead),
            scheduled: combine(self.scheduled, other.scheduled),
            deferred: combine(self.deferred, other.deferred),
        }
    }
}

impl Counts<i64> {
    pub(super) const DEAD_LETTER: Self = Self { pending: 0, dead: 1, scheduled: 0, deferred: 0 };

    /// Returns what an entry with `metadata` adds to its queue's counts.
    #[inline]
    pub(super) fn of_entry(metadata: &EntryMetadata) -> Self {
        Self {
            pending: 1,
            dead: 0,
            scheduled: (metadata.status == EntryStatus::Scheduled).into(),
            deferred: (metadata.status == EntryStatus::Deferred && !metadata.is_retiring()).into(),
        }
    }
}

impl std::ops::Sub for Counts<i64> {
    type Output = Self;

    #[inline]
    fn sub(self, other: Self) -> Self {
        self.zip_with(other, |count, subtrahend| count - subtrahend)
    }
}

impl Counts {
    #[inline]
    pub(super) fn apply_change(&mut self, change: Counts<i64>) {
        *self = self.zip_with(change, u64::saturating_add_signed);
    }

    #[inline]
    pub(super) fn encode(self, next_serial: Option<u64>, out: &mut Vec<u8>) {
        let Self { pending, dead, scheduled, deferred } = self;
        for number in [pending, dead, next_serial.unwrap_or(0), scheduled, deferred] {
            out.put_varint(number);
        }
    }
}

/// The counts as of the last applied commit. They are written only under the commit lock.
pub(super) type AtomicCounts = Counts<AtomicU64>;

impl AtomicCounts {
    #[inline]
    pub(super) fn load(&self) -> Counts {
        Counts {
            pending: self.pending.load(Ordering::SeqCst),
            dead: self.dead.load(Ordering::SeqCst),
            scheduled: self.scheduled.load(Ordering::Relaxed),
            deferred: self.deferred.load(Ordering::Relaxed),
        }
    }

    #[inline]
    pub(super) fn add(&self, change: Counts<i64>) {
        // The reverse of the order in `load`, so that a reader never misses a message that is
        // moving to the dead letters.
        for (count, change) in [
            (&self.deferred, change.deferred),
            (&self.scheduled, change.scheduled),
            (&self.dead, change.dead),
            (&self.pending, change.pending),
        ] {
            if change != 0 {
                count.fetch_add(change.cast_unsigned(), Ordering::SeqCst);
            }
        }
    }
}

/// Returns the first serial of a store opened at `seqno`, unless a row stores a higher one.
#[inline]
pub(super) fn get_implied_serial(seqno: SeqNo) -> u64 {
    seqno.next().0 << 20
}

struct CountsRow {
    queue: (QueueKind, String),
    counts: Counts,
    next_serial: u64,
    /// `false` for a row from format 1.
    has_status_counts: bool,
}

fn scan_counts(txn: &Txn) -> impl Iterator<Item = Result<CountsRow>> {
    let decode = |mut key: Decoder<'_>, mut value: Decoder<'_>| {
        let queue = (QueueKind::from_byte(key.byte()?)?, key.text()?.to_owned());
        let mut counts =
            Counts { pending: value.count()?, dead: value.count()?, ..Counts::default() };
        let next_serial = value.optional(!value.is_empty(), Decoder::varint)?.unwrap_or(0);
        let has_status_counts = !value.is_empty();
        if has_status_counts {
            (counts.scheduled, counts.deferred) = (value.count()?, value.count()?);
        }
        let row = CountsRow { queue, counts, next_serial, has_status_counts };
        (key.is_empty() && value.is_empty()).then_some(row)
    };
    txn.scan(KeyRange::prefix(&COUNTS.key())).map(move |row| {
        let row = row?;
        decode(Decoder(&row.key[1..]), Decoder(&row.value))
            .ok_or_else(|| Error::malformed_row(&row.key, row.value.len(), "a queue's counts"))
    })
}

/// Reads the counts of every queue that has a pending message or a dead letter. It scans the entries
/// of each queue whose row is still from format 1.
pub(crate) fn read_stored_counts(txn: &Txn) -> Result<BTreeMap<(QueueKind, String), Counts>> {
    let complete_row = |CountsRow { queue, mut counts, has_status_counts, .. }| {
        let scan_count = if has_status_counts { 0 } else { counts.pending as usize };
        for entry in scan_entries(txn, queue.0, &queue.1, None).take(scan_count) {
            match entry {
                Ok(it) => {
                    counts.apply_change(Counts { pending: 0, ..Counts::of_entry(&it.metadata) })
                }
                // It is reported when it is read, and must not keep the store from opening.
                Err(Error::Malformed(_)) => {}
                Err(error) => return Err(error),
            }
        }
        Ok((queue, counts))
    };
    scan_counts(txn).map(|row| complete_row(row?)).collect()
}

/// Returns a serial above all that are in use.
pub(crate) fn read_first_serial(txn: &Txn) -> Result<u64> {
    scan_counts(txn)
        .try_fold(get_implied_serial(txn.seqno()), |first, row| Ok(first.max(row?.next_serial)))
}
