//! The engine's side of replication. Storing the replica is a [`Replicator`]'s work.

use std::sync::Arc;

use parking_lot::Mutex;

use super::{Builder, Engine};
use crate::catalog::pause_all_entries;
use crate::error::{Error, Result};
use crate::journal::ReplicationStatus;
use crate::runtime::Task;
use crate::services::Services;
use crate::store::{Maintainer, Primary, Replica, SnapshotSource};

/// Keeps a store's commits outside its machine. `onceward_replication::Replication` is one.
pub trait Replicator: Send + 'static {
    /// Gives `replica` every replicated commit and no diverged one, and fences the previous primary.
    /// [`Builder::open`] calls it before it opens the store.
    fn acquire(self: Box<Self>, replica: &mut Replica) -> Result<Primary>;
}

impl Builder {
    /// Replicates the store, so that it survives the loss of this machine. `open` then restores an
    /// empty or stale directory from the replica.
    pub fn replication(mut self, replicator: impl Replicator) -> Self {
        self.replicator = Some(Box::new(replicator));
        self
    }

    /// Locks the directory, which is created if it is missing, for a restore.
    pub fn open_replica(&self) -> Result<Replica> {
        self.validate()?;
        Replica::open(self.env()?, &self.dir, self.options.sizes)
    }
}

impl Replica {
    /// Pauses every inbox and destination, in a commit of its own.
    pub fn pause_all(&mut self) -> Result<()> {
        self.commit(pause_all_entries)
    }
}

impl Engine {
    /// Returns the state of replication, or `None` if this engine does not replicate.
    pub fn replication_status(&self) -> Option<ReplicationStatus> {
        self.services.store.journal().get_replication_status()
    }

    /// Blocks until every commit made so far is replicated. To wait for one commit in any calling
    /// style, use [`Transaction::set_durability`](crate::Transaction::set_durability).
    pub fn wait_replicated(&self) -> Result<()> {
        let store = &self.services.store;
        store.journal().replication().ok_or_else(|| {
            Error::InvalidOptions("`wait_replicated` requires `Builder::replication`".to_owned())
        })?;
        store.wait_for_replica()
    }
}

/// Returns a task that runs `maintainer`, and schedules its own next run.
pub(super) fn create_maintenance_task(
    services: &Arc<Services>,
    maintainer: Box<dyn Maintainer>,
) -> Arc<Task> {
    let (weak_services, maintainer) = (Arc::downgrade(services), Mutex::new(maintainer));
    services.runtime.create_task(move |task| {
        let Some(services) = weak_services.upgrade() else { return };
        let (Services { store, runtime, env, .. }, mut maintainer) = (&*services, maintainer.lock());
        let error = maintainer.run(&SnapshotSource::new(store)).err();
        if runtime.check_running().is_ok()
            && let Some(replication) = store.journal().replication()
        {
            if let Some(error) = &error {
                tracing::warn!(store = ?store.dir(), %error, "a snapshot or a cleanup of the replica failed");
            }
            replication.set_maintenance_error(error);
            task.schedule_at(env.clock.elapsed() + maintainer.interval());
        }
    })
}
