//! The read methods that a snapshot and a transaction share.

use std::borrow::Borrow;
use std::fmt;
use std::sync::Arc;

use crate::error::Result;
use crate::inbox::dedup::{self, DedupStatus};
use crate::message::{Codec, MessageId, Timestamp, limits};
use crate::queue::{
    self, DeadLetter, DeadLetterKey, DueCursor, Filter, Pending, QueueKind, QueueTxn, ScheduleKind,
    StoredDeadLetter,
};
use crate::services::Services;
use crate::store::Txn;
use crate::table::{self, Endpoint, Index, IndexRows, Key, KeyRange, KeyType, Prefix, Rows, Table};
use crate::topics::{self, Subscription};
use crate::util::striped::LocalArc;

/// One consistent state of the store: a [snapshot](crate::Engine::snapshot), or what a
/// [`Transaction`](crate::Transaction) sees, its own writes included.
pub struct View {
    pub(crate) services: LocalArc<Services>,
    pub(crate) txn: QueueTxn,
    pub(super) key_type_assumptions: table::Assumptions,
}

impl View {
    #[inline]
    pub(crate) fn new(services: &Arc<Services>, txn: Txn) -> Self {
        Self {
            services: services.catalog.handles.get_services(services),
            txn: QueueTxn::new(txn, services.env.clock.now()),
            key_type_assumptions: services.key_types.begin_checks(),
        }
    }

    #[inline]
    fn as_table_reader(&self) -> table::Reader<'_> {
        let (txn, checker) = (&self.txn.store, &self.services.key_types);
        let indexes = &self.services.indexes;
        table::Reader { txn, checker, assumptions: &self.key_type_assumptions, indexes }
    }

    #[inline]
    pub(super) fn as_table_writer(&mut self) -> table::Writer<'_> {
        let (txn, checker) = (&mut self.txn.store, &self.services.key_types);
        let indexes = &self.services.indexes;
        table::Writer { txn, checker, assumptions: &mut self.key_type_assumptions, indexes }
    }

    /// When the view was taken, by the engine's clock.
    pub fn now(&self) -> Timestamp {
        self.txn.now
    }

    /// The value of a key.
    pub fn get<K: Key + ?Sized, V: ?Sized, C: Codec<V>>(
        &self,
        table: Table<'_, K, V, C>,
        key: &K,
    ) -> Result<Option<C::Decoded>> {
        table.get(self.as_table_reader(), key)
    }

    /// Whether a key has a value.
    pub fn contains<K: Key + ?Sized, V: ?Sized, C: Codec<V>>(
        &self,
        table: Table<'_, K, V, C>,
        key: &K,
    ) -> Result<bool> {
        table.contains(self.as_table_reader(), key)
    }

    /// The rows whose keys are in a range, such as `..` or `"a".."n"`.
    pub fn range<'a, K: Key + ?Sized, V: ?Sized, C: Codec<V>>(
        &'a self,
        table: Table<'a, K, V, C>,
        range: impl KeyRange<K>,
    ) -> Result<Rows<'a, K, V, C>> {
        table.range(self.as_table_reader(), range)
    }

    /// The rows whose keys begin with some text or bytes, or with a tuple's leading members.
    pub fn prefix<'a, K: Key + ?Sized, V: ?Sized, C: Codec<V>>(
        &'a self,
        table: Table<'a, K, V, C>,
        prefix: &(impl Prefix<K> + ?Sized),
    ) -> Result<Rows<'a, K, V, C>> {
        table.prefix(self.as_table_reader(), prefix)
    }

    /// Returns the primary key and the value of the row that has `key` in a unique index.
    ///
    /// Like every index query, it fails with [`Error::IndexNotReady`](crate::Error::IndexNotReady)
    /// until the index's backfill has finished.
    pub fn get_by<K, V, I, C>(
        &self,
        index: Index<'_, K, V, I, C>,
        key: impl Endpoint<I>,
    ) -> Result<Option<(K::Owned, C::Decoded)>>
    where
        K: Key<Owned: Borrow<K>> + ?Sized,
        V: ?Sized,
        I: Key<Owned: Borrow<I>> + ?Sized,
        C: Codec<V, Decoded: Borrow<V>>,
    {
        index.get(self.as_table_reader(), key)
    }

    /// Returns the rows whose index keys are in `range`. `key..=key` selects those with one key.
    pub fn index_range<'a, K, V, I, C>(
        &'a self,
        index: Index<'a, K, V, I, C>,
        range: impl KeyRange<I>,
    ) -> Result<IndexRows<'a, K, V, I, C>>
    where
        K: Key<Owned: Borrow<K>> + ?Sized,
        V: ?Sized,
        I: Key<Owned: Borrow<I>> + ?Sized,
        C: Codec<V, Decoded: Borrow<V>>,
    {
        index.range(self.as_table_reader(), range)
    }

    /// Returns the rows whose index keys begin with some text or bytes, or with a tuple's leading
    /// members.
    pub fn index_prefix<'a, K, V, I, C>(
        &'a self,
        index: Index<'a, K, V, I, C>,
        prefix: &(impl Prefix<I> + ?Sized),
    ) -> Result<IndexRows<'a, K, V, I, C>>
    where
        K: Key<Owned: Borrow<K>> + ?Sized,
        V: ?Sized,
        I: Key<Owned: Borrow<I>> + ?Sized,
        C: Codec<V, Decoded: Borrow<V>>,
    {
        index.prefix(self.as_table_reader(), prefix)
    }

    /// The names of the tables that have rows.
    pub fn tables(&self) -> Result<Vec<String>> {
        table::list_names(&self.txn.store)
    }

    /// The recorded key type of a table. `None` if the table has no rows, or has only been written
    /// as a [`ByteTable`](crate::ByteTable) or in format 1.
    pub fn key_type(&self, table_name: &str) -> Result<Option<KeyType>> {
        table::load_key_type(&self.txn.store, table_name)
    }

    /// A queue's pending messages in order of id, from the one after `after`.
    pub fn pending<'a>(
        &'a self,
        kind: QueueKind,
        queue: &'a str,
        after: Option<&'a MessageId>,
    ) -> impl Iterator<Item = Result<Pending>> {
        queue::list_pending(&self.txn.store, kind, queue, after)
    }

    /// A queue's retrying messages in order of their next attempt, from the one after `after`. It reads
    /// no other message. In a transaction it is not serializable, and omits the transaction's own.
    pub fn retrying<'a>(
        &'a self,
        kind: QueueKind,
        queue: &'a str,
        after: Option<DueCursor>,
    ) -> impl Iterator<Item = Result<(DueCursor, Pending)>> {
        queue::list_by_time(&self.txn.store, kind, queue, ScheduleKind::Retry, after)
    }

    /// Returns `true` if a committed message of the queue is [`Retiring`](crate::Status::Retiring). It
    /// reads only those and the deferred ones. In a transaction it is not serializable.
    pub fn has_retiring(&self, kind: QueueKind, queue: &str) -> Result<bool> {
        limits::check_name("queue name", queue)?;
        queue::has_held_outcome(&self.txn.store, kind, queue)
    }

    /// As [`retrying`](Self::retrying), for scheduled messages.
    pub fn scheduled<'a>(
        &'a self,
        kind: QueueKind,
        queue: &'a str,
        after: Option<DueCursor>,
    ) -> impl Iterator<Item = Result<(DueCursor, Pending)>> {
        queue::list_by_time(&self.txn.store, kind, queue, ScheduleKind::Scheduled, after)
    }

    /// What the deduplication record of `id` in `inbox` says, if there is one.
    pub fn dedup_status(&self, inbox: &str, id: &MessageId) -> Result<Option<DedupStatus>> {
        limits::check_name("inbox name", inbox)?;
        id.check_size()?;
        dedup::load_status(&self.txn.store, inbox, id)
    }

    /// The pending message with this id.
    pub fn find_pending(
        &self,
        kind: QueueKind,
        queue: &str,
        id: &MessageId,
    ) -> Result<Option<Pending>> {
        limits::check_name("queue name", queue)?;
        Pending::load(&self.txn.store, kind, queue, id)
    }

    /// The dead letters that pass a filter, queue by queue and oldest first. They are read as they
    /// are needed: `take` a page, and ask for the next with [`Filter::after`].
    pub fn dead_letters(&self, filter: Filter) -> impl Iterator<Item = Result<DeadLetter>> {
        queue::list_dead_letters(&self.txn.store, filter)
    }

    /// The keys of the dead letters that pass a filter, in the order in which
    /// [`Engine::replay_all`](crate::Engine::replay_all) replays them: the order of their queues.
    pub fn dead_letter_keys_in_queue_order(
        &self,
        filter: Filter,
    ) -> Result<impl Iterator<Item = DeadLetterKey> + use<>> {
        queue::list_in_queue_order(&self.txn.store, filter)
    }

    /// Returns the dead letter with `key`, if it exists.
    pub fn dead_letter(&self, key: &DeadLetterKey) -> Result<Option<DeadLetter>> {
        Ok(StoredDeadLetter::load(&self.txn.store, key)?.map(|stored| stored.letter))
    }

    /// The durable subscriptions to one topic, or to all.
    pub fn subscriptions(&self, topic: Option<&str>) -> Result<Vec<Subscription>> {
        topics::list_subscriptions(&self.txn.store, topic)
    }
}

impl fmt::Debug for View {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("View").field("store", &self.services.store.dir()).finish_non_exhaustive()
    }
}
