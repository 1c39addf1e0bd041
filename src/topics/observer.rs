//! Observers: subscribers that are called from memory, and removed if they keep failing.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Deref;
use std::sync::{Arc, Weak};

use parking_lot::{Mutex, RwLock};

use super::observer_buffer::{ObserverBuffer, ObserverStep};
use super::{Grace, Removal};
use crate::error::{Result, catch_panic};
use crate::message::{Envelope, Failure, limits};
use crate::runtime::{Action, Task};
use crate::services::Services;
use crate::store::{Durability, SeqNo};
use crate::timers::Breaker;
use crate::transaction::BATCH_SIZE;

type Call = dyn Fn(Observed<'_>) -> Result<(), Failure> + Send + Sync;

/// A subscriber that lives in memory, such as a websocket.
///
/// It is called with each publish once that is durable, in commit order, one call at a time. If it
/// fails, that message and later ones are buffered for a grace period, and retried in order.
#[must_use]
pub struct Observer {
    call: Box<Call>,
    on_removed: Box<dyn Fn(Removal) + Send + Sync>,
    grace: Option<Grace>,
    breaker: Option<Breaker>,
}

impl Observer {
    /// An observer with the default grace and breaker.
    pub fn new(call: impl Fn(Observed<'_>) -> Result<(), Failure> + Send + Sync + 'static) -> Self {
        Self {
            call: Box::new(call),
            on_removed: Box::new(drop),
            grace: Some(Grace::default()),
            breaker: Some(Breaker::default()),
        }
    }

    /// Sets a callback for when the engine removes the observer.
    pub fn on_removed(self, callback: impl Fn(Removal) + Send + Sync + 'static) -> Self {
        Self { on_removed: Box::new(callback), ..self }
    }

    /// Sets the grace period. With `None`, the observer is removed at the breaker's failure
    /// threshold.
    pub fn grace(self, grace: impl Into<Option<Grace>>) -> Self {
        Self { grace: grace.into(), ..self }
    }

    /// Sets the circuit breaker. With `None`, the observer is removed after three consecutive
    /// failures.
    pub fn breaker(self, breaker: impl Into<Option<Breaker>>) -> Self {
        Self { breaker: breaker.into(), ..self }
    }
}

impl fmt::Debug for Observer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Observer")
            .field("grace", &self.grace)
            .field("breaker", &self.breaker)
            .finish_non_exhaustive()
    }
}

/// A publish, as an observer sees it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Observed<'a> {
    /// The message, with the id that it was published under.
    pub envelope: &'a Envelope,
    /// How many messages just before it were dropped, because the observer was too far behind.
    pub missed: u64,
}

impl Deref for Observed<'_> {
    type Target = Envelope;

    fn deref(&self) -> &Envelope {
        self.envelope
    }
}

/// Keeps an observer subscribed. Dropping it removes the observer, though a call may be in progress.
#[must_use = "dropping the handle removes the observer"]
pub struct ObserverHandle {
    services: Weak<Services>,
    state: Weak<ObserverState>,
}

impl ObserverHandle {
    /// Reports that the observer can take messages again, so that it need not wait for a probe.
    pub fn report_alive(&self) {
        if let Some(state) = self.state.upgrade() {
            if let Some(buffer) = &mut *state.buffer.lock() {
                buffer.clear_retry_delay();
            }
            state.wake();
        }
    }

    /// Returns `true` if the observer has not been removed.
    pub fn is_subscribed(&self) -> bool {
        self.state.upgrade().is_some_and(|state| state.buffer.lock().is_some())
    }
}

impl Drop for ObserverHandle {
    fn drop(&mut self) {
        if let Some((services, state)) = self.services.upgrade().zip(self.state.upgrade()) {
            services.catalog.observers.remove(&state);
        }
    }
}

impl fmt::Debug for ObserverHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ObserverHandle").field("is_subscribed", &self.is_subscribed()).finish()
    }
}

pub(crate) fn add_observer(
    services: &Arc<Services>,
    topic: &str,
    observer: Observer,
) -> Result<ObserverHandle> {
    limits::check_name("topic name", topic)?;
    observer.breaker.map_or(Ok(()), |breaker| breaker.validate(topic))?;
    services.runtime.check_running()?;
    let state = Arc::new_cyclic(|state| ObserverState {
        topic: topic.into(),
        buffer: Mutex::new(Some(ObserverBuffer::new(observer.grace, observer.breaker))),
        caller: services.create_task(state, call_observer),
        watchdog: services.create_task(state, check_grace_period),
        observer,
    });
    services.catalog.observers.insert(&state);
    services.catalog.wake_topic(topic);
    Ok(ObserverHandle { services: Arc::downgrade(services), state: Arc::downgrade(&state) })
}

/// A topic's observers. The list is replaced when one is added or removed.
pub(crate) type ObserverList = Arc<[Arc<ObserverState>]>;

/// The observers of each topic that has any.
#[derive(Default)]
pub(crate) struct ObserverRegistry(RwLock<BTreeMap<Arc<str>, ObserverList>>);

impl ObserverRegistry {
    pub(super) fn get(&self, topic: &str) -> Option<ObserverList> {
        self.0.read().get(topic).cloned()
    }

    pub(crate) fn clear(&self) {
        let lists = std::mem::take(&mut *self.0.write());
        for state in lists.values().flat_map(|list| list.iter()) {
            state.close();
        }
    }

    fn insert(&self, state: &Arc<ObserverState>) {
        let mut lists = self.0.write();
        let list = lists.entry(state.topic.clone()).or_default();
        *list = list.iter().chain([state]).cloned().collect();
    }

    /// Returns `true` if the observer had not been removed before.
    fn remove(&self, state: &Arc<ObserverState>) -> bool {
        let mut lists = self.0.write();
        let old = lists.remove(&state.topic).unwrap_or_default();
        let others: ObserverList =
            old.iter().filter(|other| !Arc::ptr_eq(other, state)).cloned().collect();
        if !others.is_empty() {
            lists.insert(state.topic.clone(), others);
        }
        drop(lists);
        state.close()
    }
}

pub(crate) struct ObserverState {
    topic: Arc<str>,
    observer: Observer,
    /// `None` once the observer has been removed.
    buffer: Mutex<Option<ObserverBuffer>>,
    caller: Arc<Task>,
    /// Ends the grace period even while `caller` is stuck in the observer.
    watchdog: Arc<Task>,
}

impl ObserverState {
    /// Called under the commit lock, so publishes are buffered in commit order.
    pub(crate) fn push(&self, envelope: &Arc<Envelope>, seqno: SeqNo) {
        if let Some(buffer) = &mut *self.buffer.lock() {
            buffer.push(envelope.clone(), seqno);
        }
    }

    pub(crate) fn wake(&self) {
        self.caller.schedule();
    }

    /// Returns `true` if it had not been closed before.
    fn close(&self) -> bool {
        self.buffer.lock().take().is_some()
    }
}

fn evict_observer(services: &Services, state: &Arc<ObserverState>, removal: Removal) {
    if services.catalog.observers.remove(state) {
        let _ = catch_panic(|| (state.observer.on_removed)(removal));
    }
}

fn call_observer(services: &Arc<Services>, state: &Arc<ObserverState>) {
    let (clock, task) = (&services.env.clock, &state.caller);
    for _ in 0..BATCH_SIZE {
        let durable = services.store.journal().durable_seqno();
        let poll = |buffer: &mut ObserverBuffer| {
            (buffer.get_next_step(clock.elapsed(), durable), buffer.deadline())
        };
        let Some((next, deadline)) = state.buffer.lock().as_mut().map(poll) else { return };
        if let Some(deadline) = deadline {
            state.watchdog.schedule_at(deadline);
        }
        let (envelope, missed) = match next {
            ObserverStep::Call(envelope, missed) => (envelope, missed),
            ObserverStep::Sync(seqno) => {
                return task.schedule_when_durable(seqno, Durability::Synced);
            }
            ObserverStep::Wait(Some(time)) => return task.schedule_at(time),
            ObserverStep::Wait(None) => return,
            ObserverStep::Remove(removal) => return evict_observer(services, state, removal),
        };
        let result =
            Failure::catch(|| (state.observer.call)(Observed { envelope: &envelope, missed }))
                .map_err(|failure| failure.format_message());
        if let Err(error) = &result {
            services.runtime.errors.warn(&state.topic, Action::Observe, Some(&envelope.id), error);
        }
        if let Some(buffer) = &mut *state.buffer.lock() {
            buffer.finish_call(result, clock.elapsed());
        }
    }
    task.schedule();
}

fn check_grace_period(services: &Arc<Services>, state: &Arc<ObserverState>) {
    let now = services.env.clock.elapsed();
    let status =
        state.buffer.lock().as_ref().map(|buffer| (buffer.check_removal(now), buffer.deadline()));
    match status {
        Some((Some(removal), _)) => evict_observer(services, state, removal),
        Some((None, Some(deadline))) => state.watchdog.schedule_at(deadline),
        _ => {}
    }
}
