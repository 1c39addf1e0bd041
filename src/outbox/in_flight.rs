//! One destination's attempts in flight.

use std::collections::VecDeque;
use std::time::Duration;

use crate::message::MessageId;
use crate::poison::IsolationPermit;
use crate::queue::ScheduleKey;

/// No more attempts start while this many bytes are in flight.
const MAX_BYTES: usize = 64 << 20;

pub(crate) struct InFlightAttempt {
    pub(crate) id: MessageId,
    pub(crate) schedule_key: ScheduleKey,
    pub(crate) bytes: usize,
    /// When the attempt times out, by the monotonic clock.
    pub(crate) deadline: Duration,
    /// Held until its result is committed, if its send is suspected of crashing the process.
    pub(crate) _isolation_permit: Option<IsolationPermit>,
}

#[derive(Default)]
pub(crate) struct InFlightAttempts {
    /// Sorted by token, which is also the order in which they started and time out.
    attempts: VecDeque<(u64, InFlightAttempt)>,
    next_token: u64,
    bytes: usize,
}

impl InFlightAttempts {
    pub(crate) fn len(&self) -> usize {
        self.attempts.len()
    }

    pub(crate) fn has_capacity(&self, limit: usize) -> bool {
        self.len() < limit && self.bytes < MAX_BYTES
    }

    pub(crate) fn insert(&mut self, attempt: InFlightAttempt) -> u64 {
        self.next_token += 1;
        self.bytes += attempt.bytes;
        self.attempts.push_back((self.next_token, attempt));
        self.next_token
    }

    /// `None` if that attempt has ended already.
    pub(crate) fn remove(&mut self, token: u64) -> Option<InFlightAttempt> {
        let (_, attempt) = self.attempts.remove(self.find(token)?)?;
        self.bytes -= attempt.bytes;
        Some(attempt)
    }

    pub(crate) fn get(&self, token: u64) -> Option<&InFlightAttempt> {
        Some(&self.attempts[self.find(token)?].1)
    }

    /// A token gives the index directly, unless attempts have ended out of order.
    fn find(&self, token: u64) -> Option<usize> {
        let expected_index = token.checked_sub(self.attempts.front()?.0)? as usize;
        match self.attempts.get(expected_index) {
            Some(&(found, _)) if found == token => Some(expected_index),
            _ => self.attempts.binary_search_by_key(&token, |&(token, _)| token).ok(),
        }
    }

    /// The token and the deadline of the attempt that started first.
    pub(crate) fn oldest(&self) -> Option<(u64, Duration)> {
        self.attempts.front().map(|(token, attempt)| (*token, attempt.deadline))
    }
}
