//! Engine configuration.

use std::borrow::Borrow;
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use super::Engine;
use super::indexes::validate_indexes;
use super::migration::{Migration, Migrations};
use super::replication::Replicator;
use crate::env::Env;
use crate::error::{Error, Result, require_option};
use crate::inbox::Inbox;
use crate::message::{Codec, Envelope, Failure, OutboxMessage};
use crate::outbox::{Destination, Retirement, Transport};
use crate::runtime::{ErrorCallback, Incident, Spawn, Spawner};
use crate::services::{Options, OutboxCallbacks};
use crate::store::StoreOptions;
use crate::table::{Index, IndexDefinition, Key};
use crate::topics::Topic;
use crate::transaction::{Transaction, View};

const MIB: u64 = 1 << 20;

/// Configures an engine's inboxes, destinations, hooks and options. Nothing runs until it is
/// opened.
#[must_use]
pub struct Builder {
    pub(super) dir: PathBuf,
    /// `None` selects the operating system's disk, clock and randomness.
    pub(crate) env: Option<Env>,
    pub(super) options: Options,
    pub(super) callbacks: OutboxCallbacks,
    pub(super) on_error: Vec<ErrorCallback>,
    pub(crate) spawner: Spawner,
    pub(super) inboxes: Vec<Inbox>,
    pub(super) destinations: Vec<Destination>,
    pub(super) topics: Vec<Topic>,
    pub(super) indexes: Vec<Arc<IndexDefinition>>,
    pub(super) migrations: Migrations,
    pub(crate) on_open: Vec<OnOpen>,
    pub(super) replicator: Option<Box<dyn Replicator>>,
}

type OnOpen = Box<dyn FnOnce(&Engine) -> Result<()> + Send>;

impl Builder {
    pub(super) fn new(dir: PathBuf) -> Self {
        let options = Options {
            window: Duration::from_secs(7 * 24 * 3600),
            sizes: StoreOptions {
                checkpoint_bytes: 16 * MIB,
                cache_bytes: 24 * MIB,
                max_unsynced_bytes: 8 * MIB,
            },
            max_in_flight: 16_384,
            close_timeout: Duration::from_secs(10),
            max_dead_letter_age: None,
            max_dead_letters: None,
            is_passive: false,
        };
        Self {
            dir,
            env: None,
            options,
            callbacks: OutboxCallbacks::default(),
            on_error: Vec::new(),
            spawner: Spawner::default(),
            inboxes: Vec::new(),
            destinations: Vec::new(),
            topics: Vec::new(),
            indexes: Vec::new(),
            migrations: Migrations::default(),
            on_open: Vec::new(),
            replicator: None,
        }
    }

    /// Adds an inbox.
    pub fn inbox(mut self, inbox: Inbox) -> Self {
        self.inboxes.push(inbox);
        self
    }

    /// Adds a destination with the default options.
    pub fn destination(self, name: impl Into<String>, transport: impl Transport) -> Self {
        self.destination_with(Destination::new(name).transport(transport))
    }

    /// Adds a destination with custom options.
    pub fn destination_with(mut self, destination: Destination) -> Self {
        self.destinations.push(destination);
        self
    }

    /// Declares a secondary index. `open` drops each stored index that is not declared.
    ///
    /// A new or changed index is backfilled from the table's rows: before `open` returns if the
    /// table is small, and otherwise in the background. See [`Engine::wait_for_index`].
    pub fn index<K, V, I, C>(mut self, index: Index<'_, K, V, I, C>) -> Self
    where
        K: Key<Owned: Borrow<K>> + ?Sized + 'static,
        V: ?Sized + 'static,
        I: Key<Owned: Borrow<I>> + ?Sized + 'static,
        C: Codec<V, Decoded: Borrow<V>> + 'static,
    {
        self.indexes.push(Arc::new(IndexDefinition::new(index)));
        self
    }

    /// Adds a migration. `open` runs those that the store has not run, in the order in which they
    /// were added, before any `on_open` callback, handler or send.
    ///
    /// The store records `name`, and every later `open` must declare it. So an older build cannot
    /// open a store whose rows it would misread.
    pub fn migration(mut self, name: impl Into<String>, migration: Migration) -> Self {
        self.migrations.0.push((name.into(), migration));
        self
    }

    /// Sets the async runtime for [async handlers](Inbox::on_async) and [`Async`](crate::Async)
    /// transports. The test kit's builders have a deterministic one already.
    pub fn spawner(mut self, spawner: impl Spawn) -> Self {
        self.spawner = Spawner::Application(Arc::new(spawner));
        self
    }

    /// [Sets](Transaction::set_schedule) a schedule when the engine opens. Like any schedule, it is
    /// stored until it is [removed](Transaction::remove_schedule).
    #[cfg(feature = "schedules")]
    pub fn schedule(
        self,
        to: impl Into<String>,
        envelope: Envelope,
        schedule: crate::schedules::Schedule,
    ) -> Self {
        let to = to.into();
        self.on_open(move |engine| {
            if engine.services.options.is_passive {
                return Ok(());
            }
            engine.transact(|tx| tx.set_schedule(&to, &envelope, &schedule))
        })
    }

    /// Sets a topic's options. A topic with the default options need not be declared.
    pub fn topic(mut self, topic: Topic) -> Self {
        self.topics.push(topic);
        self
    }

    /// Adds a hook that runs in the transaction that retires each send (removes it from the outbox
    /// with its final outcome). The hook's changes commit with the outcome, exactly once. If the
    /// hook fails, it is retried after a backoff. It makes each send retire in a commit of its own,
    /// so prefer [`Destination::on_retired`] if only some receivers need it.
    pub fn on_retired(
        mut self,
        hook: impl Fn(&Retirement, &mut Transaction) -> Result<(), Failure> + Send + Sync + 'static,
    ) -> Self {
        self.callbacks.on_retired.push(Arc::new(hook));
        self
    }

    /// Adds a source for sends staged with [`Transaction::send_from_source`]. At each attempt, it
    /// is called with the staged message. It returns the envelope to send, or `None` if it does not
    /// provide that message.
    pub fn source(
        mut self,
        source: impl Fn(&OutboxMessage, &View) -> Result<Option<Envelope>, Failure>
        + Send
        + Sync
        + 'static,
    ) -> Self {
        self.callbacks.sources.push(Box::new(source));
        self
    }

    /// Adds a callback that is called with each background failure, once that is durable. The
    /// callback cannot stop the engine.
    pub fn on_error(mut self, callback: impl Fn(&Incident<'_>) + Send + Sync + 'static) -> Self {
        self.on_error.push(Box::new(callback));
        self
    }

    /// Adds a callback that runs after the store is opened and before any handler or send, for
    /// example to seed state. If it fails, opening fails.
    pub fn on_open(
        mut self,
        callback: impl FnOnce(&Engine) -> Result<()> + Send + 'static,
    ) -> Self {
        self.on_open.push(Box::new(callback));
        self
    }

    /// Sets the deduplication window: how long after its `sent_at` an id is recognized as a
    /// duplicate. The default is 7 days.
    pub fn window(mut self, window: Duration) -> Self {
        self.options.window = window;
        self
    }

    /// Sets the size of the live changes in the memtable that triggers a checkpoint, from 16 KiB to
    /// 256 MiB. Memory use is two or three times this, and up to nine times if most writes are
    /// soon overwritten or removed. A larger transaction adds up to five times its size until it is
    /// checkpointed. The default is 16 MiB.
    pub fn checkpoint_bytes(mut self, bytes: u64) -> Self {
        self.options.sizes.checkpoint_bytes = bytes;
        self
    }

    /// Sets the size of the index's page cache. The default is 24 MiB. In addition, Bloom filters
    /// use up to three bytes for each id, message or row, and locating the index's blocks takes
    /// about 40 bytes and one key for each 4 KiB of the index.
    pub fn cache_bytes(mut self, bytes: u64) -> Self {
        self.options.sizes.cache_bytes = bytes;
        self
    }

    /// Sets the size of the unsynced commits at which committers block, up to 1 GiB. The default is
    /// 8 MiB.
    pub fn max_unsynced_bytes(mut self, bytes: u64) -> Self {
        self.options.sizes.max_unsynced_bytes = bytes;
        self
    }

    /// Sets the maximum number of attempts in flight across all destinations. The default is
    /// 16,384.
    pub fn max_in_flight(mut self, attempts: usize) -> Self {
        self.options.max_in_flight = attempts;
        self
    }

    /// Sets how long closing waits for running handlers. The default is 10 seconds.
    pub fn close_timeout(mut self, timeout: Duration) -> Self {
        self.options.close_timeout = timeout;
        self
    }

    /// Discards dead letters that are older than `age`. By default they are kept.
    pub fn max_dead_letter_age(mut self, age: Duration) -> Self {
        self.options.max_dead_letter_age = Some(age);
        self
    }

    /// Discards the oldest dead letters of a queue that has more than `count`. By default they are
    /// kept.
    pub fn max_dead_letters(mut self, count: u64) -> Self {
        self.options.max_dead_letters = Some(count);
        self
    }

    pub(super) fn validate(&self) -> Result<()> {
        let Options { window, sizes, max_in_flight, .. } = self.options;
        require_option(window >= Duration::from_millis(1), || {
            format!("`window` must be at least 1 ms, found {window:?}")
        })?;
        require_option((16 << 10..=1 << 28).contains(&sizes.checkpoint_bytes), || {
            format!(
                "`checkpoint_bytes` must be from 16 KiB to 256 MiB, found {} bytes",
                sizes.checkpoint_bytes
            )
        })?;
        require_option(sizes.max_unsynced_bytes <= 1 << 30, || {
            format!(
                "`max_unsynced_bytes` must be at most 1 GiB, found {} bytes",
                sizes.max_unsynced_bytes
            )
        })?;
        require_option(max_in_flight > 0, || "`max_in_flight` must not be zero".into())?;
        for inbox in &self.inboxes {
            inbox.validate(&self.spawner)?;
        }
        for destination in &self.destinations {
            destination.validate(window, &self.spawner)?;
        }
        for topic in &self.topics {
            topic.validate()?;
        }
        validate_indexes(&self.indexes)?;
        self.migrations.validate()?;

        let inboxes = self.inboxes.iter().map(|inbox| &inbox.name);
        let mut names: Vec<_> =
            inboxes.chain(self.destinations.iter().map(|destination| &destination.name)).collect();
        names.sort();
        match names.windows(2).find(|pair| pair[0] == pair[1]) {
            Some(pair) => Err(Error::InvalidOptions(format!(
                "two inboxes or destinations are named {:?}",
                pair[0]
            ))),
            None => Ok(()),
        }
    }

    pub(super) fn env(&self) -> Result<Env> {
        self.env
            .clone()
            .map_or_else(|| Env::os().map_err(Error::io("get randomness for", &self.dir)), Ok)
    }
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder")
            .field("dir", &self.dir)
            .field("options", &self.options)
            .finish_non_exhaustive()
    }
}
