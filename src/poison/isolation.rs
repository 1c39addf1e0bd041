//! Deciding which callbacks may run concurrently while messages are suspected of crashing the process.
//!
//! There is one permit, which queues get in the order in which they asked. No caller waits here: one
//! that is refused asks again after [`Isolation::RETRY_INTERVAL`].

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;

use crate::message::MessageId;
use crate::queue::QueueKind;

/// How long new work is held back for an exclusive message while earlier work finishes.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a permit at each level may keep other work waiting.
const SUSPECT_TIME_LIMIT: Duration = Duration::from_secs(10);
const EXCLUSIVE_TIME_LIMIT: Duration = Duration::from_secs(300);
/// A request that is not repeated within this time blocks nobody, as when its message is cancelled.
const REQUEST_ACTIVE_TIME: Duration = Duration::from_millis(250);
/// Until then it keeps its position, for a pull consumer that polls slowly.
const REQUEST_LIFETIME: Duration = Duration::from_secs(60);

/// What may run concurrently with a suspect message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum IsolationLevel {
    /// Only messages that are not suspect.
    Suspect,
    /// Nothing, so a crash can be attributed to it.
    Exclusive,
}

/// A message that holds or asks for the permit.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct SuspectMessage {
    pub(crate) kind: QueueKind,
    pub(crate) queue: Arc<str>,
    pub(crate) id: MessageId,
    pub(crate) level: IsolationLevel,
}

/// One engine's isolation state.
#[derive(Default)]
pub(crate) struct Isolation {
    /// `true` while an exclusive message runs, waits to, or is expected. Changed only under `state`.
    blocks_normal_work: AtomicBool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The message that holds the permit, and since when.
    holder: Option<(SuspectMessage, Duration)>,
    /// Counts permits, so that dropping one that was revoked does not release its successor.
    generation: u64,
    /// At most one for each queue, oldest first.
    requests: Vec<Request>,
    /// Until then, nothing starts before an exclusive message has.
    startup_deadline: Option<Duration>,
    /// The queue that last got the permit, and when.
    last_grant: Option<(Arc<str>, Duration)>,
}

struct Request {
    message: SuspectMessage,
    /// When it began to wait for other work to finish.
    draining_since: Option<Duration>,
    repeated_at: Duration,
}

/// Permission to run a suspect message, until it is dropped.
pub(crate) struct IsolationPermit {
    isolation: Arc<Isolation>,
    generation: u64,
    pub(crate) level: IsolationLevel,
}

impl Isolation {
    pub(crate) const RETRY_INTERVAL: Duration = Duration::from_millis(25);

    /// Holds all other work back until an exclusive message starts, for at most `DRAIN_TIMEOUT`. Without
    /// this, long work that starts first could deny that message its isolation at every start.
    pub(crate) fn expect_exclusive_message(&self, now: Duration) {
        self.state.lock().startup_deadline = Some(now + DRAIN_TIMEOUT);
        self.blocks_normal_work.store(true, Ordering::SeqCst);
    }

    /// Ends the wait that [`expect_exclusive_message`](Self::expect_exclusive_message) began.
    pub(crate) fn end_startup(&self) {
        self.state.lock().startup_deadline = None;
    }

    /// Returns `true` if a message that is not suspect may start. The caller has dequeued it already,
    /// so an exclusive message that is requested after this call waits for it.
    #[inline]
    pub(crate) fn allows_normal_work(&self, now: impl FnOnce() -> Duration) -> bool {
        !self.blocks_normal_work.load(Ordering::SeqCst)
            || !self.refresh(&mut self.state.lock(), now())
    }

    /// Returns a permit for `message`, or `None` if it must wait. If other work outlasts
    /// `DRAIN_TIMEOUT`, an exclusive message gets a permit at the suspect level.
    pub(crate) fn try_acquire(
        self: &Arc<Self>,
        mut message: SuspectMessage,
        now: Duration,
        is_drained: impl FnOnce() -> bool,
    ) -> Option<IsolationPermit> {
        let mut state = self.state.lock();
        let index = state.add_request(&message, now);
        self.refresh(&mut state, now);
        if state.holder.is_some() || state.find_next_request(now) != Some(index) {
            return None;
        }
        if message.level == IsolationLevel::Exclusive && !is_drained() {
            let draining_since = *state.requests[index].draining_since.get_or_insert(now);
            if now.saturating_sub(draining_since) < DRAIN_TIMEOUT {
                return None;
            }
            message.level = IsolationLevel::Suspect;
        }
        let level = message.level;
        state.requests.remove(index);
        state.generation += 1;
        state.last_grant = Some((message.queue.clone(), now));
        (state.holder, state.startup_deadline) = (Some((message, now)), None);
        self.refresh(&mut state, now);
        Some(IsolationPermit { isolation: self.clone(), generation: state.generation, level })
    }

    /// Returns the message that has held the permit beyond its time limit, and the permit's
    /// generation.
    pub(crate) fn find_overdue_holder(&self, now: Duration) -> Option<(SuspectMessage, u64)> {
        let state = self.state.lock();
        let (message, granted_at) = state.holder.as_ref()?;
        let time_limit = match message.level {
            IsolationLevel::Suspect => SUSPECT_TIME_LIMIT,
            IsolationLevel::Exclusive => EXCLUSIVE_TIME_LIMIT,
        };
        (now >= *granted_at + time_limit).then(|| (message.clone(), state.generation))
    }

    /// Releases the permit of `generation`, unless that has been released already.
    pub(crate) fn release_permit(&self, generation: u64) {
        let mut state = self.state.lock();
        if state.generation == generation {
            // The next caller updates `blocks_normal_work`, since that takes the time.
            state.holder = None;
        }
    }

    /// Returns `true` if no message holds the permit or waits for it.
    pub(crate) fn is_idle(&self, now: Duration) -> bool {
        let state = self.state.lock();
        state.holder.is_none() && !state.requests.iter().any(|it| it.is_active(now))
    }

    /// Returns `true` if a message of `queue` holds the permit, waits for it, or has just had it.
    pub(crate) fn is_isolating(&self, queue: &str, now: Duration) -> bool {
        let state = self.state.lock();
        state.holder.as_ref().is_some_and(|(message, _)| *message.queue == *queue)
            || state.requests.iter().any(|it| it.is_active(now) && *it.message.queue == *queue)
            || state
                .last_grant
                .as_ref()
                .is_some_and(|(name, time)| **name == *queue && now <= *time + REQUEST_ACTIVE_TIME)
    }

    /// Updates `blocks_normal_work`, and returns its new value.
    fn refresh(&self, state: &mut State, now: Duration) -> bool {
        state.startup_deadline.take_if(|deadline| now >= *deadline);
        let next = state.find_next_request(now).map(|index| &state.requests[index].message);
        let first = state.holder.as_ref().map(|(message, _)| message).or(next);
        let blocks = state.startup_deadline.is_some()
            || first.is_some_and(|it| it.level == IsolationLevel::Exclusive);
        self.blocks_normal_work.store(blocks, Ordering::SeqCst);
        blocks
    }
}

impl State {
    /// Adds or repeats the request of `message`'s queue, and returns its index.
    fn add_request(&mut self, message: &SuspectMessage, now: Duration) -> usize {
        self.requests.retain(|request| now <= request.repeated_at + REQUEST_LIFETIME);
        let is_same_queue =
            |it: &Request| it.message.kind == message.kind && it.message.queue == message.queue;
        let index = self.requests.iter().position(is_same_queue).unwrap_or_else(|| {
            self.requests.push(Request {
                message: message.clone(),
                draining_since: None,
                repeated_at: now,
            });
            self.requests.len() - 1
        });
        let request = &mut self.requests[index];
        (request.message, request.repeated_at) = (message.clone(), now);
        index
    }

    fn find_next_request(&self, now: Duration) -> Option<usize> {
        self.requests.iter().position(|request| {
            request.is_active(now)
                && (self.startup_deadline.is_none()
                    || request.message.level == IsolationLevel::Exclusive)
        })
    }
}

impl Request {
    fn is_active(&self, now: Duration) -> bool {
        now <= self.repeated_at + REQUEST_ACTIVE_TIME
    }
}

impl Drop for IsolationPermit {
    fn drop(&mut self) {
        self.isolation.release_permit(self.generation);
    }
}

#[cfg(test)]
mod tests {
    use super::IsolationLevel::{Exclusive, Suspect};
    use super::*;

    const START: Duration = Duration::ZERO;

    fn make_suspect(queue: &str, level: IsolationLevel) -> SuspectMessage {
        SuspectMessage {
            kind: QueueKind::Inbox,
            queue: queue.into(),
            id: MessageId::new("m").unwrap(),
            level,
        }
    }

    #[test]
    fn a_suspect_excludes_other_suspects_and_an_exclusive_message_excludes_everything() {
        for (level, allows_normal_work) in [(Suspect, true), (Exclusive, false)] {
            let isolation = Arc::<Isolation>::default();
            let permit = isolation.try_acquire(make_suspect("a", level), START, || true).unwrap();
            assert!(isolation.try_acquire(make_suspect("b", Suspect), START, || true).is_none());
            assert_eq!(isolation.allows_normal_work(|| DRAIN_TIMEOUT), allows_normal_work);
            drop(permit);
            assert!(isolation.allows_normal_work(|| START));
        }
    }

    #[test]
    fn queues_get_the_permit_in_order_and_a_revoked_permit_releases_nothing() {
        let isolation = Arc::<Isolation>::default();
        let request =
            |queue, now| isolation.try_acquire(make_suspect(queue, Suspect), now, || true);
        let first = request("a", START).unwrap();
        assert_eq!(isolation.find_overdue_holder(SUSPECT_TIME_LIMIT / 2), None);
        assert!(request("b", SUSPECT_TIME_LIMIT).is_none());
        let (holder, generation) = isolation.find_overdue_holder(SUSPECT_TIME_LIMIT).unwrap();
        assert_eq!(holder, make_suspect("a", Suspect));
        isolation.release_permit(generation);
        assert!(request("a", SUSPECT_TIME_LIMIT).is_none());
        let _second = request("b", SUSPECT_TIME_LIMIT).unwrap();
        drop(first);
        assert!(request("a", SUSPECT_TIME_LIMIT).is_none());
    }

    #[test]
    fn normal_work_resumes_when_a_request_is_abandoned_or_draining_times_out() {
        let isolation = Arc::<Isolation>::default();
        let request = |now| isolation.try_acquire(make_suspect("a", Exclusive), now, || false);
        assert!(request(START).is_none());
        assert!(!isolation.allows_normal_work(|| START));
        assert!(isolation.allows_normal_work(|| 2 * REQUEST_ACTIVE_TIME));

        let mut times = (1..).map(Duration::from_secs);
        let (now, permit) = times.find_map(|now| Some((now, request(now)?))).unwrap();
        assert_eq!((now, permit.level), (DRAIN_TIMEOUT, Suspect));
        assert!(isolation.allows_normal_work(|| now));
    }
}
