//! Waiting for a send or a publish to end.

use std::collections::BTreeMap;
use std::fmt;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Wake, Waker, ready};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::error::{Error, Result};
use crate::message::{MessageId, Outcome};
use crate::queue::{Queue, QueueKind};
use crate::runtime::deadline_after;
use crate::services::Services;
use crate::store::SeqNo;
use crate::util::notifier::Notifier;

/// A future for the outcome of a message, once that is durable. [`wait`](Self::wait) for it, or
/// `.await` it.
///
/// If the engine closes first, or the transaction that made it does not commit, it fails with
/// [`Error::Closed`]. Dropping it changes nothing.
#[must_use]
pub struct Watch<T> {
    services: Arc<Services>,
    state: Arc<WatchState>,
    /// Completes when `state` has a result. `None` until a poll finds none.
    completion: Option<Pin<Box<dyn Future<Output = ()> + Send + Sync>>>,
    convert: fn(Outcome) -> T,
}

#[derive(Default)]
struct WatchState {
    result: OnceLock<Result<(Outcome, SeqNo)>>,
    completed: Notifier,
}

impl Wake for WatchState {
    fn wake(self: Arc<Self>) {
        self.completed.notify_all();
    }
}

/// The sending half of a watch. It wakes the watcher when it is dropped.
pub(crate) struct WatchSender(Arc<WatchState>);

impl Drop for WatchSender {
    fn drop(&mut self) {
        let _ = self.0.result.set(Err(Error::Closed));
        self.0.completed.notify_all();
    }
}

impl<T> Watch<T> {
    pub(crate) fn new(services: &Arc<Services>, convert: fn(Outcome) -> T) -> (Self, WatchSender) {
        if !services.watchers.has_been_used() {
            services.watchers.has_been_used.store(true, Ordering::Relaxed);
        }
        let state = Arc::<WatchState>::default();
        (
            Self { services: services.clone(), state: state.clone(), completion: None, convert },
            WatchSender(state),
        )
    }

    /// Blocks until the message has an outcome.
    pub fn wait(self) -> Result<T> {
        self.wait_until(None)
    }

    /// As [`wait`](Self::wait), but fails with [`Error::TimedOut`] after `timeout`. It can be
    /// called again.
    pub fn wait_timeout(&self, timeout: Duration) -> Result<T> {
        self.wait_until(deadline_after(timeout))
    }

    /// If there is an outcome that is not durable yet, `waker` is woken when it is.
    fn poll_result(&self, waker: &Waker) -> Poll<Result<T>> {
        let Some(result) = self.state.result.get() else { return Poll::Pending };
        let (outcome, seqno) = result.clone()?;
        self.services.store.journal().poll(seqno, waker).map_ok(|()| (self.convert)(outcome))
    }

    fn wait_until(&self, deadline: Option<Instant>) -> Result<T> {
        loop {
            let listener = self.state.completed.listen_blocking();
            if let Poll::Ready(result) = self.poll_result(&self.state.clone().into()) {
                return result;
            }
            self.services.runtime.block_on(listener, deadline)?;
        }
    }
}

impl<T> Future for Watch<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        if self.state.result.get().is_none() {
            let state = self.state.clone();
            let completion = self.completion.get_or_insert_with(|| {
                Box::pin(async move {
                    state.completed.await_condition(|| state.result.get().is_some()).await;
                })
            });
            ready!(completion.as_mut().poll(context));
        }
        self.poll_result(context.waker())
    }
}

impl<T> fmt::Debug for Watch<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Watch").finish_non_exhaustive()
    }
}

type WatchKey = (QueueKind, Arc<str>, MessageId);

/// Senders are added and completed under the commit lock, so no watch can miss its outcome.
#[derive(Default)]
pub(crate) struct Watchers {
    senders: Mutex<BTreeMap<WatchKey, Vec<WatchSender>>>,
    is_in_use: AtomicBool,
    has_been_used: AtomicBool,
    failure: OnceLock<Error>,
}

impl Watchers {
    /// Returns `true` if a watch has ever been created, even by a transaction that has not
    /// committed.
    #[inline]
    pub(crate) fn has_been_used(&self) -> bool {
        self.has_been_used.load(Ordering::Relaxed)
    }

    /// Senders that are no longer needed go to `done`, to be dropped under no lock.
    pub(crate) fn add(
        &self,
        queue: &Queue,
        id: &MessageId,
        sender: WatchSender,
        done: &mut Vec<WatchSender>,
    ) {
        let mut senders = self.senders.lock();
        if let Some(failure) = self.failure.get() {
            let _ = sender.0.result.set(Err(failure.clone()));
            return done.push(sender);
        }
        let waiting = senders.entry((queue.kind, queue.name.clone(), id.clone())).or_default();
        done.extend(waiting.extract_if(.., |sender| Arc::strong_count(&sender.0) == 1));
        waiting.push(sender);
        self.is_in_use.store(true, Ordering::Relaxed);
    }

    #[inline]
    pub(crate) fn send_outcome(
        &self,
        queue: &Queue,
        id: &MessageId,
        outcome: &Outcome,
        seqno: SeqNo,
        done: &mut Vec<WatchSender>,
    ) {
        if self.is_in_use.load(Ordering::Relaxed) {
            let mut senders = self.senders.lock();
            for sender in
                senders.remove(&(queue.kind, queue.name.clone(), id.clone())).unwrap_or_default()
            {
                let _ = sender.0.result.set(Ok((outcome.clone(), seqno)));
                done.push(sender);
            }
            self.is_in_use.store(!senders.is_empty(), Ordering::Relaxed);
        }
    }

    pub(crate) fn fail_all(&self, failure: Error) {
        let failure = self.failure.get_or_init(|| failure);
        let senders = std::mem::take(&mut *self.senders.lock());
        for sender in senders.into_values().flatten() {
            let _ = sender.0.result.set(Err(failure.clone()));
        }
    }
}
