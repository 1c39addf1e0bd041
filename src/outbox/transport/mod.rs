//! The transport interface: attempts go out, and reports come back.

mod asynchronous;
mod blocking;

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::Waker;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;

pub use asynchronous::Async;
pub use blocking::Blocking;

use crate::message::{Answer, Failure, OutboxMessage, limits};
use crate::runtime::{BoxFuture, Pool, Runtime, Spawner, ThreadQuota, await_callback};
use crate::util::notifier::Notifier;

/// Carries a destination's sends to their receiver.
///
/// A transport makes each attempt once and reports the result. It never retries: the engine does.
/// [`Blocking`] and [`Async`] make a transport from a function.
pub trait Transport: Send + Sync + 'static {
    /// Starts these attempts, each of which can be answered later from any thread.
    ///
    /// It is called for one destination by one thread at a time, and blocking delays only that
    /// destination's next batch. No two attempts in flight share an ordering key.
    fn send(&self, attempts: Vec<Attempt>);

    /// Whether the receiver is an onceward inbox. Then retries must end within the window.
    fn is_inbox(&self) -> bool {
        false
    }

    /// The deduplication window of that inbox, if the transport knows it. The default is the
    /// sender's.
    fn receiver_window(&self) -> Option<Duration> {
        None
    }

    /// The retry timeout of a destination that sets none, if the receiver deduplicates for a
    /// time that does not depend on the window.
    fn default_retry_timeout(&self) -> Option<Duration> {
        None
    }

    /// Whether the receiver holds a message back until its `deliver_at`. If not, the outbox does.
    fn honours_deliver_at(&self) -> bool {
        self.is_inbox()
    }

    /// The maximum number of attempts in flight for one destination, if the transport has a limit.
    fn max_in_flight(&self) -> Option<usize> {
        None
    }

    /// Whether the engine must have a [spawner](crate::Builder::spawner), as for [`Async`].
    fn needs_spawner(&self) -> bool {
        false
    }
}

impl<T: Transport + ?Sized> Transport for Arc<T> {
    fn send(&self, attempts: Vec<Attempt>) {
        (**self).send(attempts);
    }

    fn is_inbox(&self) -> bool {
        (**self).is_inbox()
    }

    fn receiver_window(&self) -> Option<Duration> {
        (**self).receiver_window()
    }

    fn default_retry_timeout(&self) -> Option<Duration> {
        (**self).default_retry_timeout()
    }

    fn honours_deliver_at(&self) -> bool {
        (**self).honours_deliver_at()
    }

    fn max_in_flight(&self) -> Option<usize> {
        (**self).max_in_flight()
    }

    fn needs_spawner(&self) -> bool {
        (**self).needs_spawner()
    }
}

/// The result of an attempt: an [`Answer`], or a failure to get one.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Report {
    pub(crate) answer: Result<Answer, String>,
    /// What to keep as the last error, in place of the answer's name.
    pub(crate) reason: Option<String>,
    pub(crate) reply: Bytes,
    /// Why the reply to an accepted send could not be read.
    pub(crate) reply_error: Option<String>,
    pub(crate) retry_after: Option<Duration>,
    pub(crate) pause: bool,
}

impl Report {
    /// No answer came: a timeout, a broken connection, an HTTP 5xx. It counts against the breaker.
    pub fn failure(error: impl Into<Failure>) -> Self {
        Self { answer: Err(error.into().format_message()), ..Answer::Accepted.into() }
    }

    /// The receiver responded, and did not accept the send this time, as with an HTTP 404. As for
    /// [`Answer::Backpressured`], the send is retried and the breaker counts a success, but
    /// `reason` is stored as its last error.
    pub fn declined(reason: impl Into<Failure>) -> Self {
        Self { reason: Some(reason.into().format_message()), ..Answer::Backpressured.into() }
    }

    /// The receiver reported success, but its reply cannot be read. The send is not attempted
    /// again: it retires as [`DeadReason::UnreadableReply`](crate::DeadReason::UnreadableReply).
    pub fn unreadable_reply(error: impl Into<Failure>) -> Self {
        Self { reply_error: Some(error.into().format_message()), ..Answer::Accepted.into() }
    }

    /// The delay set by [`with_retry_after`](Self::with_retry_after).
    pub fn retry_after(&self) -> Option<Duration> {
        self.retry_after
    }

    /// Adds the receiver's response, for `on_retired`. It is truncated at [`limits::VALUE`].
    pub fn with_reply(self, reply: impl Into<Bytes>) -> Self {
        let mut reply = reply.into();
        reply.truncate(limits::VALUE);
        Self { reply, ..self }
    }

    /// Asks for a delay before any further attempt. If this send is retried, it waits at least this
    /// long, and never less than its backoff. The destination's other sends wait too, for up to half
    /// its retry timeout.
    pub fn with_retry_after(self, delay: impl Into<Option<Duration>>) -> Self {
        Self { retry_after: delay.into(), ..self }
    }

    /// Pauses the destination, durably, until the application resumes it.
    pub fn and_pause(self) -> Self {
        Self { pause: true, ..self }
    }

    /// Converts the result of a transport's function, for which a `Reject` is an answer.
    fn from_call(result: Result<Self, Failure>) -> Self {
        result.unwrap_or_else(|failure| match failure.as_reject() {
            Some(reject) => Answer::DeadLettered(reject.clone()).into(),
            None => Self::failure(failure),
        })
    }

    /// Returns `true` if the send was delivered, and the report requests nothing else.
    pub(crate) fn is_plain_delivery(&self) -> bool {
        matches!(self.answer, Ok(Answer::Accepted | Answer::Duplicate))
            && !self.pause
            && self.reply_error.is_none()
    }
}

impl From<Answer> for Report {
    fn from(answer: Answer) -> Self {
        let (answer, reply) = (Ok(answer), Bytes::new());
        Self { answer, reason: None, reply, reply_error: None, retry_after: None, pause: false }
    }
}

impl<R: Into<Self>, E: Into<Failure>> From<Result<R, E>> for Report {
    fn from(result: Result<R, E>) -> Self {
        result.map_or_else(Self::failure, R::into)
    }
}

/// One attempt at one send. Dropping it without a report is a failure.
pub struct Attempt {
    pub(crate) message: OutboxMessage,
    number: u32,
    pub(crate) token: u64,
    /// `None` once it has been answered.
    results: Option<Arc<ResultQueue>>,
}

impl Attempt {
    pub(crate) fn new(
        message: OutboxMessage,
        number: u32,
        token: u64,
        results: Arc<ResultQueue>,
    ) -> Self {
        Self { message, number, token, results: Some(results) }
    }

    /// The send and its receiver.
    pub fn message(&self) -> &OutboxMessage {
        &self.message
    }

    /// The attempt number, from 1.
    pub fn number(&self) -> u32 {
        self.number
    }

    /// Reports the result to the engine, without blocking. A report that comes after the attempt
    /// has timed out is ignored.
    pub fn report(mut self, report: impl Into<Report>) {
        self.push_result(AttemptResult::Reported(report.into()));
    }

    /// Ends the attempt without a call to the transport, because no source provided the send.
    pub(crate) fn report_no_source(mut self) {
        self.push_result(AttemptResult::NoSource);
    }

    /// Returns the send to the outbox without counting an attempt.
    pub(crate) fn report_not_started(mut self) {
        self.push_result(AttemptResult::NotStarted);
    }

    /// Runs `work` on one of the sending engine's threads, and reports what it returns. If the
    /// destination's thread quota is used up, the send goes back to the outbox unattempted.
    pub(crate) fn run_blocking(self, work: impl FnOnce(&Self) -> Report + Send + 'static) {
        let Some(results) = self.results.clone() else { return };
        let Some(thread) = results.threads.try_acquire() else {
            return self.report_not_started();
        };
        results.pool.spawn(Box::new(move || {
            let report = work(&self);
            // Released first, since the report is what wakes the dispatcher.
            drop(thread);
            self.report(report);
        }));
    }

    /// Awaits `call` on the sending engine's spawner, and reports what it returns.
    fn run_async(self, call: BoxFuture<Result<Report, Failure>>) {
        let Some(results) = self.results.clone() else { return };
        let queue = results.clone();
        let task = async move {
            let is_aborted = || self.token <= queue.last_aborted_token.load(Ordering::SeqCst);
            if !is_aborted()
                && let Some(result) =
                    await_callback(call, queue.aborted.await_condition(is_aborted)).await
            {
                self.report(Report::from_call(result));
            }
        };
        results.spawner.spawn(&results.pool, Box::pin(task));
    }

    fn push_result(&mut self, result: AttemptResult) {
        if let Some(results) = self.results.take() {
            let mut reports = results.reports.lock();
            reports.push((self.token, result));
            let is_first = reports.len() == 1;
            drop(reports);
            if is_first {
                results.waker.wake_by_ref();
            }
        }
    }
}

impl Deref for Attempt {
    type Target = OutboxMessage;

    fn deref(&self) -> &OutboxMessage {
        &self.message
    }
}

impl Drop for Attempt {
    fn drop(&mut self) {
        if self.results.is_some() {
            self.push_result(AttemptResult::Reported(Report::failure(
                "the transport dropped the attempt",
            )));
        }
    }
}

impl fmt::Debug for Attempt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Attempt")
            .field("message", &self.message)
            .field("number", &self.number)
            .finish()
    }
}

/// How an attempt ended.
pub(crate) enum AttemptResult {
    Reported(Report),
    /// No source provided the send.
    NoSource,
    /// No thread was available for a blocking call.
    NotStarted,
}

/// The results of one destination's attempts, until its dispatcher commits them.
pub(crate) struct ResultQueue {
    /// By token.
    reports: Mutex<Vec<(u64, AttemptResult)>>,
    waker: Waker,
    pub(crate) threads: Arc<ThreadQuota>,
    pool: Arc<Pool>,
    spawner: Spawner,
    /// No result is needed any more for the attempts up to this token.
    last_aborted_token: AtomicU64,
    aborted: Notifier,
}

impl ResultQueue {
    pub(crate) fn new(waker: Waker, runtime: &Runtime) -> Arc<Self> {
        Arc::new(Self {
            reports: Mutex::default(),
            waker,
            threads: ThreadQuota::new(&runtime.thread_budget),
            pool: runtime.pool.clone(),
            spawner: runtime.spawner.clone(),
            last_aborted_token: AtomicU64::new(0),
            aborted: Notifier::default(),
        })
    }

    /// Drops the futures of the attempts up to `token`, which have all ended.
    pub(crate) fn abort_attempts_through(&self, token: u64) {
        self.last_aborted_token.fetch_max(token, Ordering::SeqCst);
        self.aborted.notify_all();
    }

    pub(crate) fn take_all(&self) -> Vec<(u64, AttemptResult)> {
        std::mem::take(&mut self.reports.lock())
    }
}
