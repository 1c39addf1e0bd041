//! Reporting background errors to the log and to `on_error`.
//!
//! Most errors describe a commit that is not durable yet, such as a failed attempt. Each is queued
//! until that commit is durable, so the thread that reports it never waits.

use std::cell::Cell;
use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;

use super::{Pool, Task};
use crate::env::Clock;
use crate::error::{catch_panic, redact_codec_error};
use crate::message::MessageId;
use crate::store::{Durability, SeqNo, Store};
use crate::timers::TimerDriver;

/// Past this many, the queues that they come from start no new work until `on_error` has caught up, unless that is stuck.
const BACKPRESSURE_THRESHOLD: usize = 4096;
const BACKPRESSURE_DELAY: Duration = Duration::from_millis(5);
/// A call of `on_error` that takes longer than this no longer holds up work.
const STUCK_CALLBACK_TIMEOUT: Duration = Duration::from_secs(1);
/// Past this many, the oldest are logged and not passed to `on_error`.
const MAX_QUEUED: usize = 64 << 10;

thread_local!(static IS_IN_CALLBACK: Cell<bool> = const { Cell::new(false) });

/// What the engine was doing when something failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Action {
    /// Running a handler, or waiting for the holder of a lease.
    Handle,
    /// Attempting a send.
    Send,
    /// Running `on_retired` or `on_dead_letter`.
    Retire,
    /// Fanning a publish out to its subscribers.
    Publish,
    /// Calling an observer.
    Observe,
    /// Committing the result of one of the others. The message is unchanged.
    Commit,
    /// Backfilling an index. The incident's `queue` is the table.
    Backfill,
}

/// A background error, for [`Builder::on_error`](crate::Builder::on_error).
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Incident<'a> {
    /// The store's directory.
    pub store: &'a Path,
    /// The inbox, destination or topic.
    pub queue: &'a str,
    /// What was being done.
    pub action: Action,
    /// The message, if the error concerns one.
    pub id: Option<&'a MessageId>,
    /// The error's text. If a codec failed, this may quote its input.
    pub error: &'a str,
}

/// One line, with all text quoted, and none of a payload, so that it is safe to log.
impl fmt::Display for Incident<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} failed in {:?}", self.action, self.queue)?;
        self.id.map_or(Ok(()), |id| write!(f, " for {id:?}"))?;
        write!(f, ": {:?}", redact_codec_error(self.error))
    }
}

pub(crate) type ErrorCallback = Box<dyn Fn(&Incident<'_>) + Send + Sync>;

/// The level at which an error is logged.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Severity {
    Warning,
    /// Retrying will not resolve it.
    Error,
}

struct QueuedError {
    /// The error may be reported once this is durable.
    seqno: SeqNo,
    severity: Severity,
    queue: Arc<str>,
    action: Action,
    id: Option<MessageId>,
    text: String,
}

pub(crate) struct ErrorReporter {
    store: Arc<Store>,
    clock: Arc<dyn Clock>,
    callbacks: Mutex<Arc<[ErrorCallback]>>,
    queued: Mutex<VecDeque<QueuedError>>,
    /// The errors that are queued or being dispatched.
    unfinished_count: AtomicUsize,
    /// How many of those each queue has.
    unfinished_by_queue: Mutex<BTreeMap<Arc<str>, usize>>,
    /// When the running call of `on_error` began, by the monotonic clock.
    call_started_at: Mutex<Option<Duration>>,
    task: Arc<Task>,
}

impl ErrorReporter {
    pub(super) fn new(
        store: &Arc<Store>,
        clock: &Arc<dyn Clock>,
        pool: &Arc<Pool>,
        timers: &Arc<TimerDriver>,
        callbacks: Vec<ErrorCallback>,
    ) -> Arc<Self> {
        Arc::new_cyclic(|reporter: &Weak<Self>| {
            let reporter = reporter.clone();
            Self {
                store: store.clone(),
                clock: clock.clone(),
                callbacks: Mutex::new(callbacks.into()),
                queued: Mutex::default(),
                unfinished_count: AtomicUsize::new(0),
                unfinished_by_queue: Mutex::default(),
                call_started_at: Mutex::default(),
                task: Task::new(pool, timers, move |_| {
                    if let Some(reporter) = reporter.upgrade() {
                        reporter.drain_errors();
                    }
                }),
            }
        })
    }

    pub(crate) fn warn(
        &self,
        queue: &Arc<str>,
        action: Action,
        id: Option<&MessageId>,
        text: &str,
    ) {
        self.report(Severity::Warning, queue, action, id, text);
    }

    /// Reports an error once every commit so far is durable, and never if one of them is lost.
    pub(crate) fn report(
        &self,
        severity: Severity,
        queue: &Arc<str>,
        action: Action,
        id: Option<&MessageId>,
        text: &str,
    ) {
        let (queue, id, text) = (queue.clone(), id.cloned(), text.to_owned());
        self.unfinished_count.fetch_add(1, Ordering::SeqCst);
        *self.unfinished_by_queue.lock().entry(queue.clone()).or_default() += 1;
        let mut queued = self.queued.lock();
        queued.push_back(QueuedError {
            seqno: self.store.applied_seqno(),
            severity,
            queue,
            action,
            id,
            text,
        });
        let (is_full, journal) = (queued.len() > MAX_QUEUED, self.store.journal());
        let overflow =
            queued.pop_front_if(|oldest| is_full && journal.is_outcome_known(oldest.seqno));
        drop(queued);
        self.task.schedule();
        if let Some(oldest) = overflow {
            self.dispatch_error(&oldest, &[]);
        }
    }

    /// Returns the time until which `queue` should start no new work, if `on_error` is behind with its
    /// errors. Timeouts and lease expiry go on regardless.
    #[inline]
    pub(crate) fn get_backpressure(&self, queue: &str) -> Option<Duration> {
        if self.unfinished_count.load(Ordering::Relaxed) <= BACKPRESSURE_THRESHOLD
            || !self.unfinished_by_queue.lock().contains_key(queue)
        {
            return None;
        }
        let (now, started_at) = (self.clock.elapsed(), *self.call_started_at.lock());
        let is_stuck = started_at.is_some_and(|time| now >= time + STUCK_CALLBACK_TIMEOUT);
        (!is_stuck).then(|| now + BACKPRESSURE_DELAY)
    }

    /// Returns `true` if there is nothing to wait for. `on_error` cannot wait for itself.
    pub(crate) fn is_drained(&self) -> bool {
        self.unfinished_count.load(Ordering::SeqCst) == 0 || IS_IN_CALLBACK.get()
    }

    /// Drops the callbacks, and logs the errors that they had no time for.
    pub(crate) fn close(&self) {
        // Bound, so that they are dropped after the lock is.
        let _callbacks = std::mem::take(&mut *self.callbacks.lock());
        self.drain_errors();
    }

    /// Dispatches the queued errors, up to the first whose commit is still being synced.
    fn drain_errors(&self) {
        loop {
            let mut queued = self.queued.lock();
            let Some(seqno) = queued.front().map(|first| first.seqno) else { return };
            let error = queued.pop_front_if(|_| self.store.journal().is_outcome_known(seqno));
            drop(queued);
            let Some(error) = error else {
                return self.task.schedule_when_durable(seqno, Durability::Synced);
            };
            let callbacks = self.callbacks.lock().clone();
            *self.call_started_at.lock() = Some(self.clock.elapsed());
            self.dispatch_error(&error, &callbacks);
            *self.call_started_at.lock() = None;
        }
    }

    fn dispatch_error(&self, error: &QueuedError, callbacks: &[ErrorCallback]) {
        if error.seqno <= self.store.journal().durable_seqno() {
            let QueuedError { queue, action, id, text, .. } = error;
            let incident = Incident {
                store: self.store.dir(),
                queue,
                action: *action,
                id: id.as_ref(),
                error: text,
            };
            let was_in_callback = IS_IN_CALLBACK.replace(true);
            // The `tracing` subscriber is application code too.
            let _ = catch_panic(|| log_incident(error.severity, &incident));
            for callback in callbacks {
                let _ = catch_panic(|| callback(&incident));
            }
            IS_IN_CALLBACK.set(was_in_callback);
        }
        if let Entry::Occupied(mut count) =
            self.unfinished_by_queue.lock().entry(error.queue.clone())
        {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
        self.unfinished_count.fetch_sub(1, Ordering::SeqCst);
    }
}

fn log_incident(severity: Severity, &Incident { store, queue, action, id, error }: &Incident<'_>) {
    let error = redact_codec_error(error);
    match severity {
        Severity::Warning => {
            tracing::warn!(?store, ?queue, ?action, ?id, ?error, "a message failed")
        }
        Severity::Error => {
            tracing::error!(?store, ?queue, ?action, ?id, ?error, "a message failed")
        }
    }
}
