//! A notification that calls wakers under no lock.
//!
//! `event_listener` calls them under its list's lock. A waker drops its task if the executor has shut
//! down, and dropping the task's listener then takes that lock again, which deadlocks the notifier.

use std::collections::BTreeMap;
use std::mem;
use std::panic::RefUnwindSafe;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use event_listener::{Event, EventListener};
use parking_lot::Mutex;

#[derive(Default)]
pub(crate) struct Notifier {
    blocking_listeners: Event,
    async_listeners: Mutex<AsyncListeners>,
}

// The public `Cancellation` contains one, and is unwind safe.
impl RefUnwindSafe for Notifier {}

#[derive(Default)]
struct AsyncListeners {
    /// Those that have not been notified, oldest first. The waker is `None` before the first poll.
    waiting: BTreeMap<u64, Option<Waker>>,
    next_id: u64,
}

impl Notifier {
    /// Notifies every listener that exists now.
    pub(crate) fn notify_all(&self) {
        self.blocking_listeners.notify(usize::MAX);
        self.notify_all_async();
    }

    /// Notifies the oldest blocking listener and the oldest async one. A listener that is dropped
    /// before it has received that passes it on.
    pub(crate) fn notify_one(&self) {
        self.blocking_listeners.notify(1);
        let oldest = self.async_listeners.lock().waiting.pop_first();
        if let Some((_, Some(waker))) = oldest {
            waker.wake();
        }
    }

    fn notify_all_async(&self) {
        let waiting = mem::take(&mut self.async_listeners.lock().waiting);
        for waker in waiting.into_values().flatten() {
            waker.wake();
        }
    }

    /// Returns a listener for a thread to block on. It must not be awaited.
    pub(crate) fn listen_blocking(&self) -> EventListener {
        self.blocking_listeners.listen()
    }

    /// Returns a future that completes at a notification after this call, or spuriously.
    pub(crate) fn listen_async(&self) -> AsyncListener<'_> {
        let mut listeners = self.async_listeners.lock();
        let id = listeners.next_id;
        listeners.next_id += 1;
        listeners.waiting.insert(id, None);
        AsyncListener { notifier: self, id, has_completed: false }
    }

    /// Completes once `is_done` returns `true`. Whatever makes it so must then call
    /// [`notify_all`](Self::notify_all).
    pub(crate) async fn await_condition(&self, is_done: impl Fn() -> bool) {
        loop {
            let listener = self.listen_async();
            if is_done() {
                return;
            }
            listener.await;
        }
    }
}

pub(crate) struct AsyncListener<'a> {
    notifier: &'a Notifier,
    id: u64,
    has_completed: bool,
}

impl Future for AsyncListener<'_> {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        // Declared before the guard, so the waker that it replaces is dropped after the lock.
        let mut waker = Some(context.waker().clone());
        let mut listeners = self.notifier.async_listeners.lock();
        let Some(registered) = listeners.waiting.get_mut(&self.id) else {
            self.has_completed = true;
            return Poll::Ready(());
        };
        mem::swap(registered, &mut waker);
        Poll::Pending
    }
}

impl Drop for AsyncListener<'_> {
    fn drop(&mut self) {
        if self.has_completed {
            return;
        }
        // Bound, so that it is dropped after the lock is.
        let waker = self.notifier.async_listeners.lock().waiting.remove(&self.id);
        // To all, or wakers that drop their tasks would recurse once for each listener.
        if waker.is_none() {
            self.notifier.notify_all_async();
        }
    }
}
