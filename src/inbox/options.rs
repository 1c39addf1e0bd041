//! An inbox's handlers, sinks and options.

use std::fmt;
use std::time::Duration;

use super::retry::RetryPolicy;
use super::routes::Routes;
use super::{AsyncContext, BatchContext, Batching, Commit, Context, MessageContext, SinkAnswer};
use crate::error::{Result, require_nonzero_options, require_option};
use crate::message::{Codec, Failure, InboxMessage, MessageType, Reject, Timestamp, limits};
use crate::queue::DeadLetter;
use crate::runtime::Spawner;
use crate::store::Durability;
use crate::timers::{Backoff, Now, RateLimit};
use crate::transaction::Transaction;

pub(super) const DEFAULT_CAPACITY: u64 = 1_000_000;

type DeadLetterHook =
    Box<dyn Fn(&DeadLetter, &mut Transaction) -> Result<(), Failure> + Send + Sync>;

/// A named inbox, with its handlers, sinks and options.
///
/// A handler's state changes and sends commit with its message's completion. If it fails or panics
/// they are undone and it is tried again; if it fails with a [`Reject`], the message is a dead letter.
/// A handler may run more than once, so effects outside the store belong in a send.
#[must_use]
pub struct Inbox {
    pub(crate) name: String,
    pub(super) routes: Routes,
    pub(super) dead_letter_hooks: Vec<DeadLetterHook>,
    pub(crate) is_pulled: bool,
    pub(crate) retry_policy: RetryPolicy,
    pub(super) capacity: u64,
    max_concurrent_calls: Option<usize>,
    pub(super) max_concurrent_calls_per_key: Option<usize>,
    pub(super) auto_complete: bool,
    pub(super) durability: Durability,
    pub(super) lease: Duration,
    pub(super) max_lease_renewal: Duration,
    rate_limit: Option<(u32, Duration)>,
}

impl Inbox {
    /// An inbox with no handler yet.
    pub fn new(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            routes: Routes::default(),
            dead_letter_hooks: Vec::new(),
            is_pulled: false,
            retry_policy: RetryPolicy::default(),
            capacity: DEFAULT_CAPACITY,
            max_concurrent_calls: None,
            max_concurrent_calls_per_key: None,
            auto_complete: true,
            durability: Durability::Synced,
            lease: Duration::from_secs(60),
            max_lease_renewal: Duration::from_secs(300),
            rate_limit: None,
        }
    }

    /// Handles the messages of a type. One whose payload cannot be decoded is dead-lettered.
    pub fn on<T: ?Sized + 'static, C: Codec<T> + 'static>(
        self,
        kind: MessageType<T, C>,
        handler: impl Fn(C::Decoded, &mut Context<'_>) -> Result<(), Failure> + Send + Sync + 'static,
    ) -> Self {
        self.on_match(
            move |message| kind.matches(message),
            move |message, context| handler(decode(kind, message)?, context),
        )
    }

    /// Handles the messages for which `predicate` returns `true`. Only the first matching handler
    /// runs.
    pub fn on_match(
        mut self,
        predicate: impl Fn(&InboxMessage) -> bool + Send + Sync + 'static,
        handler: impl Fn(&InboxMessage, &mut Context<'_>) -> Result<(), Failure> + Send + Sync + 'static,
    ) -> Self {
        self.routes.add_blocking(Box::new(predicate), Box::new(handler));
        self
    }

    /// Handles the messages that no earlier handler matches.
    pub fn on_any(
        self,
        handler: impl Fn(&InboxMessage, &mut Context<'_>) -> Result<(), Failure> + Send + Sync + 'static,
    ) -> Self {
        self.on_match(|_| true, handler)
    }

    /// As [`on`](Self::on), for a handler that awaits on the engine's
    /// [spawner](crate::Builder::spawner), outside any transaction. It returns a [`Commit`] with the
    /// changes that commit with the message's completion, or `()` if it has none.
    ///
    /// `handler` is cloned for each call, so it can be an `async move` closure. A call counts
    /// towards [`max_concurrent_calls`](Self::max_concurrent_calls) and holds no thread. Its future
    /// is dropped when its lease ends.
    pub fn on_async<T: ?Sized + 'static, C: Codec<T> + 'static, F, R>(
        self,
        kind: MessageType<T, C>,
        handler: impl FnOnce(C::Decoded, AsyncContext) -> F + Clone + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<R, Failure>> + Send + 'static,
        R: Into<Commit>,
    {
        self.on_match_async(
            move |message| kind.matches(message),
            move |context| {
                let call = decode(kind, context.message()).map(|value| handler(value, context));
                async move { call?.await }
            },
        )
    }

    /// As [`on_async`](Self::on_async), for the messages for which `predicate` returns `true`.
    pub fn on_match_async<F, R>(
        mut self,
        predicate: impl Fn(&InboxMessage) -> bool + Send + Sync + 'static,
        handler: impl FnOnce(AsyncContext) -> F + Clone + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<R, Failure>> + Send + 'static,
        R: Into<Commit>,
    {
        self.routes.add_async(
            Box::new(predicate),
            Box::new(move |context| {
                let call = handler.clone()(context);
                Box::pin(async move { call.await.map(R::into) })
            }),
        );
        self
    }

    /// Handles the messages of a type in batches. Each batch is one transaction, and one call
    /// towards [`max_concurrent_calls`](Self::max_concurrent_calls).
    ///
    /// Returning `Ok` completes every message that the handler has not [failed](BatchContext::fail).
    /// After an error or a panic, it is called with smaller batches until the message that causes
    /// that is alone, and only that message is charged an attempt. A batch holds at most one
    /// message for each ordering key.
    pub fn on_batch<T: ?Sized + 'static, C: Codec<T> + 'static>(
        mut self,
        kind: MessageType<T, C>,
        batching: Batching,
        handler: impl Fn(Vec<C::Decoded>, &mut BatchContext<'_>) -> Result<(), Failure>
        + Send
        + Sync
        + 'static,
    ) -> Self {
        self.routes.add_batch(
            Box::new(move |message| kind.matches(message)),
            batching,
            Box::new(move |context| {
                let values = context.decode_all(|message| Ok(decode(kind, message)?));
                if values.is_empty() { Ok(()) } else { handler(values, context) }
            }),
        );
        self
    }

    /// Processes the messages of a type inside the transaction that accepts them, on the delivering
    /// thread, so that they are never pending. A sink is called for a scheduled message at once.
    pub fn sink<T: ?Sized + 'static, C: Codec<T> + 'static>(
        self,
        kind: MessageType<T, C>,
        sink: impl Fn(C::Decoded, &mut MessageContext<'_>) -> Result<SinkAnswer, Failure>
        + Send
        + Sync
        + 'static,
    ) -> Self {
        self.sink_match(
            move |message| kind.matches(message),
            move |message, context| sink(decode(kind, message)?, context),
        )
    }

    /// As [`sink`](Self::sink), for the messages for which `predicate` returns `true`.
    pub fn sink_match(
        mut self,
        predicate: impl Fn(&InboxMessage) -> bool + Send + Sync + 'static,
        sink: impl Fn(&InboxMessage, &mut MessageContext<'_>) -> Result<SinkAnswer, Failure>
        + Send
        + Sync
        + 'static,
    ) -> Self {
        self.routes.sinks.push((Box::new(predicate), Box::new(sink)));
        self
    }

    /// Adds a hook that runs in the transaction that dead-letters one of this inbox's messages, for
    /// any reason, so that its compensation commits exactly once.
    ///
    /// If the hook fails, the message is not handled again: it stays pending as
    /// [`Retiring`](crate::Status::Retiring), and the hook is retried after a backoff. The hook can
    /// [mark](DeadLetter::mark_handled) the dead letter as handled, so that none remains.
    pub fn on_dead_letter(
        mut self,
        hook: impl Fn(&DeadLetter, &mut Transaction) -> Result<(), Failure> + Send + Sync + 'static,
    ) -> Self {
        self.dead_letter_hooks.push(Box::new(hook));
        self
    }

    /// Makes this a pull inbox: the application [receives](crate::Engine::puller) its messages, and
    /// no handler runs.
    pub fn pull(self) -> Self {
        Self { is_pulled: true, ..self }
    }

    /// The maximum number of pending messages, scheduled ones included. The default is a million.
    pub fn capacity(self, capacity: u64) -> Self {
        Self { capacity, ..self }
    }

    /// The maximum number of concurrent handler calls, by default 1. For a [pulled](Self::pull)
    /// inbox it is the maximum number of leases, by default unlimited.
    pub fn max_concurrent_calls(self, max_concurrent_calls: usize) -> Self {
        Self { max_concurrent_calls: Some(max_concurrent_calls), ..self }
    }

    /// The maximum number of messages with one [fairness key](crate::Envelope::with_fairness_key)
    /// that are handled or leased at a time, by default unlimited. It does not apply to messages
    /// with no fairness key.
    pub fn max_concurrent_calls_per_key(self, limit: usize) -> Self {
        Self { max_concurrent_calls_per_key: Some(limit), ..self }
    }

    /// Whether a handler that returns `Ok` has completed its message. If not, it must settle through
    /// its [`Context`], and fails otherwise. The default is `true`.
    pub fn auto_complete(self, auto_complete: bool) -> Self {
        Self { auto_complete, ..self }
    }

    /// What a message waits for before it is handled or pulled, if the store is replicated in the
    /// low-latency mode. Use [`Durability::Replicated`] if its consumer has effects outside the
    /// store. The default is [`Durability::Synced`].
    pub fn durability(self, durability: Durability) -> Self {
        Self { durability, ..self }
    }

    /// Leases at most `messages` in each `period`, evenly spaced, across restarts too. Sinks are
    /// not limited.
    pub fn rate_limit(self, messages: u32, period: Duration) -> Self {
        Self { rate_limit: Some((messages, period)), ..self }
    }

    /// How long a lease lasts unless it is renewed. The default is 60 seconds.
    pub fn lease(self, lease: Duration) -> Self {
        Self { lease, ..self }
    }

    /// How long a handler's lease lasts, if that is longer than [`lease`](Self::lease). The default
    /// is 5 minutes.
    pub fn max_lease_renewal(self, max_lease_renewal: Duration) -> Self {
        Self { max_lease_renewal, ..self }
    }

    /// The delays between attempts. The default is 1 second, doubling to 64.
    pub fn backoff(mut self, backoff: Backoff) -> Self {
        self.retry_policy.backoff = backoff;
        self
    }

    /// How long a message is retried after its first failure. The default is 6 hours.
    pub fn retry_timeout(mut self, timeout: Duration) -> Self {
        self.retry_policy.timeout = timeout;
        self
    }

    /// The maximum number of attempts for one message. By default only the retry timeout applies.
    pub fn max_attempts(mut self, attempts: u32) -> Self {
        self.retry_policy.max_attempts = Some(attempts);
        self
    }

    pub(crate) fn validate(&self, spawner: &Spawner) -> Result<()> {
        let name = &self.name;
        limits::check_name("inbox name", name)?;
        self.retry_policy.backoff.validate(name)?;
        require_option(!self.is_pulled || !self.has_handlers(), || {
            format!("{name:?} has both handlers and `pull`")
        })?;
        require_option(self.auto_complete || self.routes.batch.is_empty(), || {
            format!("{name:?} has a batch handler, which needs `auto_complete`")
        })?;
        spawner.check_present(name, !self.routes.asynchronous.is_empty())?;
        let zeros = [
            ("capacity", self.capacity == 0),
            ("max_concurrent_calls", self.max_concurrent_calls == Some(0)),
            ("max_concurrent_calls_per_key", self.max_concurrent_calls_per_key == Some(0)),
            ("max_size", self.routes.batch.iter().any(|(batching, _)| batching.max_size == 0)),
            ("lease", self.lease.is_zero()),
            ("max_attempts", self.retry_policy.max_attempts == Some(0)),
            (
                "rate_limit",
                self.rate_limit.is_some_and(|(messages, period)| messages == 0 || period.is_zero()),
            ),
        ];
        require_nonzero_options(name, &zeros)
    }

    pub(crate) fn create_rate_limit(
        &self,
        last_token_at: Option<Timestamp>,
        now: &Now,
    ) -> Option<RateLimit> {
        let interval = self.rate_limit.map(|(messages, period)| period / messages)?;
        Some(
            last_token_at
                .map_or(RateLimit::new(interval), |it| RateLimit::resume(interval, it, now)),
        )
    }

    /// Returns the most handlers, or for a pulled inbox the most leases, at one time.
    pub(super) fn get_concurrency(&self) -> usize {
        self.max_concurrent_calls.unwrap_or(if self.is_pulled { usize::MAX } else { 1 })
    }

    /// The pump does not renew leases: a handler gets one of the longest length.
    pub(super) fn get_lease_duration(&self) -> Duration {
        if self.is_pulled { self.lease } else { self.lease.max(self.max_lease_renewal) }
    }

    pub(crate) fn has_handlers(&self) -> bool {
        self.routes.has_handlers()
    }

    pub(crate) fn has_sinks(&self) -> bool {
        !self.routes.sinks.is_empty()
    }

    pub(crate) fn has_hooks(&self) -> bool {
        !self.dead_letter_hooks.is_empty()
    }

    pub(crate) fn has_consumer(&self) -> bool {
        self.is_pumped() || self.is_pulled
    }

    /// Also `true` for an inbox with only sinks, since their dead letters can be replayed.
    pub(crate) fn is_pumped(&self) -> bool {
        !self.is_pulled && (self.has_handlers() || self.has_sinks())
    }
}

fn decode<T: ?Sized, C: Codec<T>>(
    kind: MessageType<T, C>,
    message: &InboxMessage,
) -> Result<C::Decoded, Reject> {
    kind.decode(message).map_err(|error| Reject::new(error.to_string()))
}

impl fmt::Debug for Inbox {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Inbox").field("name", &self.name).finish_non_exhaustive()
    }
}
