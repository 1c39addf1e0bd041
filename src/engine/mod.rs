//! The public handle and the engine's life cycle. The messaging logic is in lower layers.

mod admin;
mod builder;
mod commit;
mod compact;
mod diagnostics;
mod dump;
mod in_process;
mod indexes;
mod lifecycle;
mod maintenance;
#[cfg(feature = "metrics")]
mod metrics;
mod migration;
mod queue_stats;
mod replication;
mod retention;
mod stats;

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use builder::Builder;
pub use diagnostics::Diagnosis;
pub use dump::{JournalChange, JournalRecord};
pub use in_process::Link;
pub use maintenance::{Salvaged, Verified};
pub use migration::Migration;
pub use queue_stats::{QueueStats, QueueSummary, is_internal_name};
pub use replication::Replicator;
pub use stats::Stats;

use crate::error::Result;
use crate::inbox::{EngineRef, Puller};
use crate::message::Timestamp;
use crate::services::Services;
use crate::topics::{Observer, ObserverHandle, add_observer};
use crate::transaction::View;
use lifecycle::CloseGuard;

/// An open store, with its inboxes and its outbox.
///
/// It is cheap to clone, and can be used from any thread. Dropping the last clone closes it.
#[derive(Clone)]
pub struct Engine {
    pub(crate) services: Arc<Services>,
    close_guard: Arc<CloseGuard>,
}

impl Engine {
    /// Returns a builder for an engine whose store is in the directory `dir`.
    pub fn builder(dir: impl Into<PathBuf>) -> Builder {
        Builder::new(dir.into())
    }

    /// Opens or creates a store with the default options, and no inbox or destination.
    pub fn open(dir: impl Into<PathBuf>) -> Result<Self> {
        Self::builder(dir).open()
    }

    /// Returns a handle that does not keep the engine open, for use in its callbacks and in helper
    /// threads.
    pub fn downgrade(&self) -> WeakEngine {
        WeakEngine(Arc::downgrade(&self.close_guard))
    }

    /// Returns the store's directory.
    pub fn dir(&self) -> &Path {
        self.services.store.dir()
    }

    /// Returns the wall-clock time of the engine's clock.
    pub fn now(&self) -> Timestamp {
        self.services.env.clock.now()
    }

    /// Returns the deduplication window: how long after its `sent_at` an id is recognized as a
    /// duplicate.
    pub fn window(&self) -> std::time::Duration {
        self.services.options.window
    }

    /// Returns `true` if the engine was [opened passively](Builder::open_passive).
    pub fn is_passive(&self) -> bool {
        self.services.options.is_passive
    }

    /// Fails with the cause if the engine has stopped or been closed.
    pub fn health(&self) -> Result<()> {
        self.services.store.check_health()?;
        self.services.runtime.check_open()
    }

    /// Returns a consistent view of the durable state. It blocks no writer, but retains memory and
    /// disk space until it is dropped.
    pub fn snapshot(&self) -> Result<View> {
        self.services.runtime.check_open()?;
        Ok(View::new(&self.services, self.services.store.snapshot()))
    }

    /// Returns a pull consumer for an inbox that is declared with
    /// [`Inbox::pull`](crate::Inbox::pull).
    pub fn puller(&self, inbox: &str) -> Result<Puller> {
        let engine =
            EngineRef { services: self.services.clone(), _close_guard: self.close_guard.clone() };
        Puller::new(engine, inbox)
    }

    /// Subscribes `observer` to all later publishes to `topic`.
    pub fn observe(&self, topic: &str, observer: Observer) -> Result<ObserverHandle> {
        add_observer(&self.services, topic, observer)
    }
}

/// A handle that does not keep its engine open. The default one has no engine.
#[derive(Clone, Debug, Default)]
pub struct WeakEngine(std::sync::Weak<CloseGuard>);

impl WeakEngine {
    /// Returns the engine, or `None` if its last handle has been dropped.
    pub fn upgrade(&self) -> Option<Engine> {
        self.0
            .upgrade()
            .map(|close_guard| Engine { services: close_guard.0.services.clone(), close_guard })
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Engine").field("dir", &self.dir()).finish_non_exhaustive()
    }
}
