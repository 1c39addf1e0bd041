//! The transaction that the application and the engine's tasks both use, and how it commits.
//!
//! Table calls are defined here. [`inbox`](crate::inbox), [`outbox`](crate::outbox),
//! [`topics`](crate::topics) and [`catalog`](crate::catalog) each add their own methods.

mod commit;
mod conditional_update;
mod dead_letters;
mod events;
mod expiry;
mod hooks;
mod named_timers;
mod notifications;
mod retry_now;
mod scheduling;
mod ticket;
mod trace;
mod view;
mod watch;
mod watchdog;

use std::borrow::Cow;
use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use smallvec::SmallVec;

pub(crate) use commit::{
    CommitMode, DEAD_LETTER_EXPIRY_DELAY, PendingCommit, PostCommitAction, commit_change,
    run_transaction, run_transaction_async,
};
pub(crate) use conditional_update::{update_all_dequeued, update_dequeued};
pub use dead_letters::Replay;
pub(crate) use events::{Event, EventCounts};
pub(crate) use expiry::{BATCH_SIZE, Progress, expire_messages};
pub(crate) use hooks::{HookResult, isolate_hooks};
pub use named_timers::Debounce;
pub use ticket::Ticket;
pub use view::View;
pub use watch::Watch;
pub(crate) use watch::Watchers;
pub(crate) use watchdog::Watchdog;

use crate::catalog::MessagingEntity;
use crate::error::{Error, Result};
use crate::message::{Codec, Envelope, MessageId, Outcome};
use crate::queue::{self, Queue};
use crate::services::Services;
use crate::store::Durability;
use crate::table::{Key, Table};
use crate::util::striped::LocalArc;
use trace::TraceContext;

/// Sinks and hooks can send, which can run sinks and hooks. Deeper than this, they are in a loop.
const MAX_DEPTH: u32 = 32;

/// State changes, acceptances and sends that commit together or not at all.
///
/// It reads as a [`View`] does. A call that fails stages nothing, so the transaction can go on.
pub struct Transaction {
    pub(crate) view: View,
    actions: SmallVec<PostCommitAction, 1>,
    events: SmallVec<Event, 8>,
    /// Whether a message has ended without `NotifyWatchers`, because the engine had never had a
    /// watch.
    has_unwatched_ends: bool,
    /// The receiver of the last send.
    pub(crate) last_receiver: Option<LocalArc<MessagingEntity>>,
    /// How many sinks and hooks are running.
    depth: u32,
    /// The trace context of the message being worked on, for the sends that follow from it.
    trace: Option<TraceContext>,
    /// `None` until it is set, or a message is delivered.
    pub(crate) durability: Option<Durability>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Savepoint {
    txn: queue::Savepoint,
    actions: usize,
    events: usize,
}

impl Transaction {
    #[inline]
    fn new(view: View) -> Self {
        Self {
            view,
            actions: SmallVec::new(),
            events: SmallVec::new(),
            has_unwatched_ends: false,
            last_receiver: None,
            depth: 0,
            trace: None,
            durability: None,
        }
    }

    /// Sets what this transaction's result waits for, if the store is replicated in the low-latency
    /// mode. The default is [`Durability::Synced`], or [`Durability::Replicated`] if the transaction
    /// calls [`deliver`](Self::deliver), whose answer lets a sender forget its message.
    pub fn set_durability(&mut self, durability: Durability) {
        self.durability = Some(durability);
    }

    /// Sets the value of a key.
    pub fn put<K: Key + ?Sized, V: ?Sized, C: Codec<V>>(
        &mut self,
        table: Table<'_, K, V, C>,
        key: &K,
        value: &V,
    ) -> Result<()> {
        table.put(self.view.as_table_writer(), key, value)
    }

    /// Removes a key, if it is there.
    pub fn remove<K: Key + ?Sized, V: ?Sized, C: Codec<V>>(
        &mut self,
        table: Table<'_, K, V, C>,
        key: &K,
    ) -> Result<()> {
        table.remove(self.view.as_table_writer(), key)
    }

    /// Applies `change` to the value of `key`, or to the default if it has none. Stores and returns
    /// the result.
    pub fn update<K: Key + ?Sized, V: Default, C: Codec<V, Decoded = V>>(
        &mut self,
        table: Table<'_, K, V, C>,
        key: &K,
        change: impl FnOnce(&mut V),
    ) -> Result<V> {
        let mut value = self.get(table, key)?.unwrap_or_default();
        change(&mut value);
        self.put(table, key, &value)?;
        Ok(value)
    }

    /// Returns a random number, which the seed determines under the test kit. Do not use it as a
    /// secret.
    pub fn generate_random(&self) -> u64 {
        self.services().env.random.next()
    }

    pub(crate) fn services(&self) -> &Arc<Services> {
        &self.view.services
    }

    pub(crate) fn add_action(&mut self, action: PostCommitAction) {
        self.actions.push(action);
    }

    /// Sends `outcome` to the watchers of the message `id`, if the transaction commits.
    #[inline]
    pub(crate) fn notify_watchers(
        &mut self,
        queue: &Arc<Queue>,
        id: &MessageId,
        outcome: &Outcome,
    ) {
        if self.services().watchers.has_been_used() {
            self.add_action(PostCommitAction::NotifyWatchers(
                queue.clone(),
                id.clone(),
                outcome.clone(),
            ));
        } else {
            self.has_unwatched_ends = true;
        }
    }

    #[inline]
    pub(crate) fn count_event(&mut self, event: Event) {
        if cfg!(feature = "metrics") {
            self.events.push(event);
        }
    }

    pub(crate) fn savepoint(&mut self) -> Savepoint {
        Savepoint {
            txn: self.view.txn.savepoint(),
            actions: self.actions.len(),
            events: self.events.len(),
        }
    }

    pub(crate) fn roll_back(&mut self, savepoint: Savepoint) {
        self.view.txn.roll_back(savepoint.txn);
        self.actions.truncate(savepoint.actions);
        self.events.truncate(savepoint.events);
    }

    pub(crate) fn has_staged_since(&mut self, savepoint: Savepoint) -> bool {
        self.savepoint() != savepoint
    }

    /// Runs `work`, and undoes what it staged if it fails. The transaction can then continue.
    #[inline]
    pub fn with_savepoint<T, E>(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<T, E>,
    ) -> Result<T, E> {
        let savepoint = self.savepoint();
        work(self).inspect_err(|_| self.roll_back(savepoint))
    }

    /// Runs a sink or a hook for `message`. `call` catches its own panics.
    pub(crate) fn run_callback<T>(
        &mut self,
        what: &'static str,
        message: &Envelope,
        call: impl FnOnce(&mut Self) -> T,
    ) -> Result<T> {
        if self.depth >= MAX_DEPTH {
            return Err(Error::callback(
                what,
                format!("callbacks are nested over {MAX_DEPTH} deep"),
            ));
        }
        let outer = self.trace.clone();
        self.continue_trace(message);
        self.depth += 1;
        let result = call(self);
        (self.depth, self.trace) = (self.depth - 1, outer);
        Ok(result)
    }

    /// Returns a watch on the message `id`, which is registered if the transaction commits.
    pub(crate) fn add_watch<T>(
        &mut self,
        queue: &Arc<Queue>,
        id: &MessageId,
        convert: fn(Outcome) -> T,
    ) -> Watch<T> {
        let (watch, sender) = Watch::new(self.services(), convert);
        self.add_action(PostCommitAction::AddWatcher(queue.clone(), id.clone(), Some(sender)));
        watch
    }

    /// Returns `envelope` with the current trace, unless it has its own or no space for one.
    #[inline]
    pub(crate) fn add_trace<'a>(&self, envelope: &'a Envelope) -> Cow<'a, Envelope> {
        let traced = self.trace.as_ref().and_then(|trace| trace.add_to(envelope));
        traced.map_or(Cow::Borrowed(envelope), Cow::Owned)
    }

    /// Makes the trace of `message`, if it has one, that of the sends that follow.
    pub(crate) fn continue_trace(&mut self, message: &Envelope) {
        if let Some(trace) = TraceContext::from_envelope(message) {
            self.trace = Some(trace);
        }
    }
}

impl Deref for Transaction {
    type Target = View;

    fn deref(&self) -> &View {
        &self.view
    }
}

impl fmt::Debug for Transaction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transaction")
            .field("staged_bytes", &self.view.txn.store.staged_bytes())
            .finish_non_exhaustive()
    }
}
