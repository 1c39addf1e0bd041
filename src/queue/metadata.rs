//! The stored metadata of a pending message.
//!
//! ```text
//! metadata:     | position 17 | flags 1 | sent_at 8 | shared content id 16 | flow 8 |
//!               | ordering key | expiry 8 | timeout start 8 | failure info |
//! position:     | 80 + subqueue | time 8 | serial 8 |
//! failure info: | flags 1 | failure count | crash count | first failure 8 | last error |
//!               | earlier reason | outcome | crash mark | queued at 8 | end serial |
//! ```
//!
//! Metadata flags, from the lowest bit: ordering key, expiry, timeout start, failure info, content
//! out of line, content from a source, shared content, flow. Failure info flags: first failure and
//! last error, earlier reason, outcome, crash mark, queued at, end serial.
//!
//! In format 1 the metadata starts with `| flags 1 | status 1 | time 8 | serial 8 | sent_at 8 |`.

use smol_str::SmolStr;

use super::QueueKind;
use super::flow::FlowId;
use super::schedule::{KEY_QUEUE_SUBQUEUE, ScheduleKey, ScheduleKind, SortKey};
use super::shared_content::SharedContentId;
use crate::message::{DeadReason, Outcome, Timestamp};
use crate::store::LogPosition;
use crate::util::encoding::{Decoder, Encoder, flags};

/// The state of an entry in its queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum EntryStatus {
    /// Waiting for a worker, or for earlier messages with its ordering key.
    Ready = 0,
    Retry = 1,
    Scheduled = 2,
    /// Waiting to be received by id or, if it holds an outcome, for its hook.
    Deferred = 3,
}

/// Where a send's envelope comes from when it is attempted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Origin {
    Stored,
    Source,
}

/// Where an entry's content is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ContentLocation {
    Inline,
    /// In a content row of its own.
    OutOfLine,
    Shared(SharedContentId),
}

/// How an entry is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct EntryLayout {
    /// `None` for an entry from format 1, whose work key is a schedule row.
    pub(super) position: Option<LogPosition>,
    pub(super) content: ContentLocation,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct EntryMetadata {
    pub(crate) status: EntryStatus,
    /// The time at which the entry became ready, or will become ready.
    pub(crate) time: Timestamp,
    /// Assigned when the entry is staged, and constant while it is pending.
    pub(crate) serial: u64,
    pub(crate) sent_at: Timestamp,
    pub(crate) ordering_key: Option<SmolStr>,
    /// Assigned when the entry is staged. `None` in the default flow, and outside an inbox.
    pub(crate) flow: Option<FlowId>,
    /// When the message expires, or if it holds an outcome, when its hook runs.
    pub(crate) expiry: Option<Timestamp>,
    /// The start of a send's retry timeout, if that differs from `time`.
    pub(crate) timeout_start: Option<Timestamp>,
    pub(crate) origin: Origin,
    /// `None` until the first failure.
    pub(crate) failure_info: Option<Box<FailureInfo>>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct FailureInfo {
    pub(crate) failure_count: u32,
    /// Crashes during which a callback was working on the message, not counting `crash_mark`.
    pub(crate) crash_count: u32,
    /// The store's crash count when an unfinished callback was started on the message.
    pub(crate) crash_mark: Option<u64>,
    /// The entry's `time` before a retry overwrote that, so that replay can restore queue order.
    /// While it is scheduled: a later time in its key queue, which it must not overtake.
    pub(crate) queued_at: Option<Timestamp>,
    /// The time of the first failure, and the error of the last.
    pub(crate) first_and_last_failure: Option<(Timestamp, String)>,
    /// For a replayed message, the reason for which it was dead-lettered.
    pub(crate) earlier_reason: Option<DeadReason>,
    /// The outcome of a message that waits for its hook.
    pub(crate) outcome: Option<Outcome>,
    /// Assigned with `outcome`, when the send leaves its key queue, so that replay can tell which
    /// messages were queued after that.
    pub(crate) end_serial: Option<u64>,
}

impl EntryMetadata {
    /// Returns the metadata of a new message: `Scheduled` if `hold_until` is after `now`, and
    /// otherwise `Ready`.
    #[inline]
    pub(crate) fn new(
        envelope: &crate::message::Envelope,
        sent_at: Timestamp,
        now: Timestamp,
        hold_until: Option<Timestamp>,
    ) -> Self {
        let scheduled = hold_until.filter(|&time| time > now);
        Self {
            status: if scheduled.is_some() { EntryStatus::Scheduled } else { EntryStatus::Ready },
            time: scheduled.unwrap_or(now),
            serial: 0,
            sent_at,
            ordering_key: envelope.ordering_key.clone(),
            flow: None,
            expiry: envelope.expires_at,
            timeout_start: None,
            origin: Origin::Stored,
            failure_info: None,
        }
    }

    /// Returns this metadata at a new position in its queue.
    pub(crate) fn moved_to(mut self, status: EntryStatus, time: Timestamp) -> Self {
        if let Some(failure_info) = &mut self.failure_info {
            failure_info.queued_at = None;
        }
        Self { status, time, ..self }
    }

    /// Returns this metadata with the status and the queue position of `other`, which has no retry.
    pub(super) fn moved_to_position_of(self, other: &Self) -> Self {
        self.moved_to(other.status, other.time).with_predecessor_time(other.get_predecessor_time())
    }

    /// Returns the time in its key queue that a scheduled entry must not overtake, if there is one.
    pub(super) fn get_predecessor_time(&self) -> Option<Timestamp> {
        self.failure_info.as_ref()?.queued_at.filter(|_| self.status == EntryStatus::Scheduled)
    }

    /// `None` changes nothing.
    #[inline]
    pub(super) fn with_predecessor_time(mut self, time: Option<Timestamp>) -> Self {
        if time.is_some() {
            self.failure_info_mut().queued_at = time;
        }
        self
    }

    pub(crate) fn with_origin(self, origin: Origin) -> Self {
        Self { origin, ..self }
    }

    pub(crate) fn failure_count(&self) -> u32 {
        self.failure_info.as_ref().map_or(0, |failure_info| failure_info.failure_count)
    }

    /// Returns the number of consecutive crashes during which the message was in progress.
    #[inline]
    pub(crate) fn crash_count(&self, store_crash_count: u64) -> u32 {
        self.failure_info.as_ref().map_or(0, |failure_info| {
            let has_crashed = failure_info.crash_mark.is_some_and(|mark| mark < store_crash_count);
            failure_info.crash_count.saturating_add(has_crashed.into())
        })
    }

    pub(crate) fn has_crash_history(&self) -> bool {
        self.failure_info
            .as_ref()
            .is_some_and(|info| info.crash_count > 0 || info.crash_mark.is_some())
    }

    /// Returns this metadata after a callback has returned, which shows that the message causes no
    /// crash.
    pub(crate) fn without_crash_history(mut self) -> Self {
        if let Some(failure_info) = &mut self.failure_info {
            (failure_info.crash_count, failure_info.crash_mark) = (0, None);
        }
        self
    }

    pub(crate) fn first_and_last_failure(&self) -> Option<&(Timestamp, String)> {
        self.failure_info.as_ref()?.first_and_last_failure.as_ref()
    }

    pub(crate) fn failure_info_mut(&mut self) -> &mut FailureInfo {
        self.failure_info.get_or_insert_default()
    }

    /// Returns this metadata with one more failure.
    pub(crate) fn with_failure(&self, now: Timestamp, error: &str) -> Self {
        let first = self.first_and_last_failure().map_or(now, |&(first, _)| first.min(now));
        let mut metadata = self.clone().without_crash_history();
        let failure_info = metadata.failure_info_mut();
        failure_info.failure_count = failure_info.failure_count.saturating_add(1);
        failure_info.first_and_last_failure = Some((first, error.to_owned()));
        metadata
    }

    /// Returns this metadata with a retry at `time`. The entry stays at the head of its key queue.
    pub(crate) fn retrying_at(mut self, time: Timestamp) -> Self {
        self.failure_info_mut().queued_at = Some(self.queue_position().time);
        // The new schedule key must differ from the one that is still dequeued.
        let time = if time == self.time { time.next() } else { time };
        Self { status: EntryStatus::Retry, time, ..self }
    }

    /// Returns the entry's position in queue order, which retries do not change.
    pub(crate) fn queue_position(&self) -> SortKey {
        let queued_at = self.failure_info.as_ref().and_then(|failure_info| failure_info.queued_at);
        let time = match (queued_at, self.status) {
            (Some(time), _) => time,
            // Format 1 has no `queued_at`, and `time` is that of the last retry.
            (None, EntryStatus::Retry) => self.sent_at.min(self.time),
            (None, _) => self.time,
        };
        SortKey { time, serial: self.serial }
    }

    pub(super) fn sort_key(&self) -> SortKey {
        SortKey { time: self.time, serial: self.serial }
    }

    /// Returns the schedule key under which a worker dequeues the entry.
    #[inline]
    pub(crate) fn work_key(&self) -> ScheduleKey {
        let kind = [
            ScheduleKind::Ready,
            ScheduleKind::Retry,
            ScheduleKind::Scheduled,
            ScheduleKind::Deferred,
        ][self.status as usize];
        ScheduleKey { kind, sort_key: self.sort_key(), flow: self.flow }
    }

    /// Returns the entry's position in the queue log. It equals its work key, except that a ready
    /// entry in a key queue is in a subqueue that is never scanned.
    #[inline]
    pub(super) fn log_position(&self, kind: QueueKind) -> LogPosition {
        let subqueue = if self.is_ready_in_key_queue(kind) {
            KEY_QUEUE_SUBQUEUE
        } else if self.flow.is_some()
            && let Some(key) = self.due_work_key()
        {
            key.list().0
        } else {
            self.status as u8
        };
        self.sort_key().to_position(subqueue)
    }

    /// Returns `true` if the entry has a `Ready` key only while it is the head of its key queue.
    #[inline]
    pub(super) fn is_ready_in_key_queue(&self, kind: QueueKind) -> bool {
        self.status == EntryStatus::Ready && self.key_queue_key(kind).is_some()
    }

    /// Returns [`work_key`](Self::work_key), or `None` for a deferred entry, which is never due.
    #[inline]
    pub(super) fn due_work_key(&self) -> Option<ScheduleKey> {
        (self.status != EntryStatus::Deferred).then(|| self.work_key())
    }

    #[inline]
    pub(super) fn expiry_key(&self) -> Option<ScheduleKey> {
        self.expiry
            .map(|time| ScheduleKey::new(ScheduleKind::Expiry, SortKey { time, ..self.sort_key() }))
    }

    #[inline]
    pub(super) fn timeout_key(&self) -> Option<ScheduleKey> {
        self.timeout_start.map(|time| {
            ScheduleKey::new(ScheduleKind::Timeout, SortKey { time, ..self.sort_key() })
        })
    }

    #[inline]
    pub(crate) fn has_schedule_key(&self, schedule_key: ScheduleKey) -> bool {
        self.work_key() == schedule_key
            || [self.expiry_key(), self.timeout_key()].contains(&Some(schedule_key))
    }

    /// Returns the ordering key if the entry is in a key queue, which it enters when it becomes
    /// due.
    #[inline]
    pub(super) fn key_queue_key(&self, kind: QueueKind) -> Option<&SmolStr> {
        let is_due = matches!(self.status, EntryStatus::Ready | EntryStatus::Retry);
        self.ordering_key.as_ref().filter(|_| is_due && kind != QueueKind::Topic)
    }

    /// Returns the ordering key if the entry is scheduled. It is then dequeued only to join that key
    /// queue.
    #[inline]
    pub(crate) fn awaited_ordering_key(&self) -> Option<&SmolStr> {
        self.ordering_key.as_ref().filter(|_| self.status == EntryStatus::Scheduled)
    }

    /// As [`awaited_ordering_key`](Self::awaited_ordering_key), but `None` outside an inbox.
    #[inline]
    pub(super) fn scheduled_ordering_key(&self, kind: QueueKind) -> Option<&SmolStr> {
        self.awaited_ordering_key().filter(|_| kind == QueueKind::Inbox)
    }

    #[inline]
    pub(super) fn encode(&self, kind: QueueKind, location: ContentLocation, out: &mut Vec<u8>) {
        let Self { ordering_key, expiry, timeout_start, failure_info, .. } = self;
        out.extend_from_slice(self.log_position(kind).as_bytes());
        out.push(flags([
            ordering_key.is_some(),
            expiry.is_some(),
            timeout_start.is_some(),
            failure_info.is_some(),
            location == ContentLocation::OutOfLine,
            self.origin == Origin::Source,
            matches!(location, ContentLocation::Shared(_)),
            self.flow.is_some(),
        ]));
        out.put_time(self.sent_at);
        if let ContentLocation::Shared(id) = location {
            out.extend_from_slice(&id.0);
        }
        if let Some(flow) = self.flow {
            out.extend_from_slice(&flow.to_bytes());
        }
        if let Some(key) = ordering_key {
            out.put_field(key.as_bytes());
        }
        if let Some(time) = expiry {
            out.put_time(*time);
        }
        if let Some(time) = timeout_start {
            out.put_time(*time);
        }
        if let Some(failure_info) = failure_info {
            failure_info.encode(out);
        }
    }

    /// Returns `None` if the bytes are malformed.
    #[inline]
    pub(super) fn decode(decoder: &mut Decoder<'_>) -> Option<(Self, EntryLayout)> {
        let (position, flags, status, SortKey { time, serial }) =
            if let Some((position, rest)) = LogPosition::split_from(decoder.0) {
                decoder.0 = rest;
                let status = position.subqueue() % KEY_QUEUE_SUBQUEUE;
                (Some(position), decoder.flags()?, status, SortKey::from_position(position))
            } else {
                (None, decoder.flags()?, decoder.byte()?, SortKey::decode(decoder)?)
            };
        let [
            has_key,
            has_expiry,
            has_timeout,
            has_failure_info,
            is_out_of_line,
            is_sourced,
            is_shared,
            has_flow,
        ] = flags;
        let statuses =
            [EntryStatus::Ready, EntryStatus::Retry, EntryStatus::Scheduled, EntryStatus::Deferred];
        let (status, sent_at) = (*statuses.get(usize::from(status))?, decoder.time()?);
        let content = match (is_out_of_line, is_shared) {
            (false, false) => ContentLocation::Inline,
            (true, false) => ContentLocation::OutOfLine,
            (false, true) => ContentLocation::Shared(SharedContentId(decoder.array()?)),
            (true, true) => return None,
        };
        let metadata = Self {
            status,
            time,
            serial,
            sent_at,
            flow: decoder.optional(has_flow, FlowId::decode)?,
            ordering_key: decoder.optional(has_key, Decoder::text)?.map(SmolStr::new),
            expiry: decoder.optional(has_expiry, Decoder::time)?,
            timeout_start: decoder.optional(has_timeout, Decoder::time)?,
            origin: if is_sourced { Origin::Source } else { Origin::Stored },
            failure_info: decoder
                .optional(has_failure_info, |decoder| FailureInfo::decode(decoder).map(Box::new))?,
        };
        Some((metadata, EntryLayout { position, content }))
    }
}

impl FailureInfo {
    fn encode(&self, out: &mut Vec<u8>) {
        out.push(flags([
            self.first_and_last_failure.is_some(),
            self.earlier_reason.is_some(),
            self.outcome.is_some(),
            self.crash_mark.is_some(),
            self.queued_at.is_some(),
            self.end_serial.is_some(),
        ]));
        out.put_varint(self.failure_count.into());
        out.put_varint(self.crash_count.into());
        if let Some((first, last_error)) = &self.first_and_last_failure {
            out.put_time(*first);
            out.put_field(last_error.as_bytes());
        }
        if let Some(reason) = &self.earlier_reason {
            reason.encode(out);
        }
        if let Some(outcome) = &self.outcome {
            outcome.encode(out);
        }
        if let Some(mark) = self.crash_mark {
            out.put_varint(mark);
        }
        if let Some(time) = self.queued_at {
            out.put_time(time);
        }
        if let Some(serial) = self.end_serial {
            out.put_varint(serial);
        }
    }

    #[cold]
    fn decode(decoder: &mut Decoder<'_>) -> Option<Self> {
        let [has_failed, is_replay, has_outcome, has_crash_mark, has_queued_at, has_end_serial] =
            decoder.flags()?;
        Some(Self {
            failure_count: decoder.number()?,
            crash_count: decoder.number()?,
            first_and_last_failure: decoder.optional(has_failed, |decoder| {
                Some((decoder.time()?, decoder.text()?.to_owned()))
            })?,
            earlier_reason: decoder.optional(is_replay, DeadReason::decode)?,
            outcome: decoder.optional(has_outcome, Outcome::decode)?,
            crash_mark: decoder.optional(has_crash_mark, Decoder::count)?,
            queued_at: decoder.optional(has_queued_at, Decoder::time)?,
            end_serial: decoder.optional(has_end_serial, Decoder::varint)?,
        })
    }
}
