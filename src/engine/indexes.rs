//! Opening the declared indexes, and the task that backfills them and removes dropped ones.

use std::collections::BTreeSet;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Engine;
use super::migration::Migrations;
use crate::error::{Error, Result};
use crate::message::limits;
use crate::runtime::{Action, ERROR_BACKOFF, Task, deadline_after};
use crate::services::Services;
use crate::store::{Durability, SyncMode};
use crate::table::{
    BatchLimit, Index, IndexDefinition, IndexRecord, Key, OpenIndex, Progress,
    advance_backfills_to_live_rows, reconcile_indexes, remove_dropped_entries,
};
use crate::transaction::{CommitMode, commit_change};

/// The batches of each backfill that `open` runs, so that a small table's index is ready at once.
const OPEN_BATCH_COUNT: usize = 8;
/// The longest delay before a failed batch is retried.
const MAX_RETRY_DELAY: Duration = Duration::from_secs(600);

pub(super) fn validate_indexes(definitions: &[Arc<IndexDefinition>]) -> Result<()> {
    let mut names = BTreeSet::new();
    for IndexDefinition { table, name, .. } in definitions.iter().map(Arc::as_ref) {
        limits::check_name("table name", table)?;
        limits::check_name("index name", name)?;
        if !names.insert((table, name)) {
            return Err(Error::InvalidOptions(format!(
                "two indexes of table {table:?} are named {name:?}"
            )));
        }
    }
    Ok(())
}

/// Runs `migrations`, and then makes the store's indexes those of `definitions`.
pub(super) fn update_schema(
    services: &Arc<Services>,
    migrations: Migrations,
    definitions: &[Arc<IndexDefinition>],
) -> Result<()> {
    let Services { store, indexes, .. } = &**services;
    let old_records = IndexRecord::load_all(&store.read_latest())?;
    let has_migrated = migrations.run_pending(services)?;
    commit_change(services, CommitMode::Blocking, |tx| {
        reconcile_indexes(&mut tx.view.txn.store, definitions)
    })?;
    indexes.install(&store.read_latest(), definitions)?;
    for index in indexes.list_indexes() {
        // A migration must not make an index unavailable that the application already uses.
        let IndexDefinition { table, name, .. } = &*index.definition;
        let must_finish =
            has_migrated && old_records.iter().any(|it| (&it.table, &it.name) == (table, name));
        for _ in 0..if must_finish { usize::MAX } else { OPEN_BATCH_COUNT } {
            // The background task retries a failed batch, and reports its error.
            if !matches!(backfill_batch(services, index), Ok(Progress::ResumeAt(_))) {
                break;
            }
        }
    }
    store.journal().wait(store.applied_seqno(), SyncMode::Flusher)
}

fn backfill_batch(services: &Arc<Services>, index: &OpenIndex) -> Result<Progress> {
    if index.is_ready_at(services.store.applied_seqno()) {
        return Ok(Progress::Finished);
    }
    let _backfill_guard = index.backfill_lock.lock();
    let limit = BatchLimit::new(services.options.sizes);
    let result = commit_change(services, CommitMode::Ticket, |tx| {
        index.backfill_batch(&mut tx.view.txn.store, limit)
    });
    index.record_backfill_result(&result, services.store.applied_seqno());
    result
}

/// Returns `false` if no dropped index has entries.
fn remove_dropped_batch(services: &Arc<Services>) -> Result<bool> {
    let limit = BatchLimit::new(services.options.sizes);
    commit_change(services, CommitMode::Ticket, |tx| {
        remove_dropped_entries(&mut tx.view.txn.store, limit)
    })
}

/// Removes what indexes still hold of removed rows: dropped entries, and backfill positions.
pub(super) fn purge_removed_rows(services: &Arc<Services>) -> Result<()> {
    while remove_dropped_batch(services)? {}
    commit_change(services, CommitMode::Blocking, |tx| {
        advance_backfills_to_live_rows(&mut tx.view.txn.store)
    })
}

/// The background work on indexes. It has one batch for each index in flight, so that the
/// application's commits never queue behind more than that.
pub(super) struct IndexWorker {
    pub(super) task: Arc<Task>,
    /// The monotonic time at which blocked backfills are next retried, and the delay after that.
    retry: Mutex<(Duration, Duration)>,
}

impl IndexWorker {
    pub(super) fn new(services: &Arc<Services>) -> Arc<Self> {
        Arc::new_cyclic(|worker: &Weak<Self>| Self {
            task: services.create_task(worker, |services, worker| worker.run(services)),
            retry: Mutex::new((Duration::ZERO, ERROR_BACKOFF)),
        })
    }

    fn run(&self, services: &Arc<Services>) {
        let Services { store, runtime, indexes, .. } = &**services;
        if runtime.check_running().is_err() {
            return;
        }
        let (now, (retry_at, retry_delay)) = (runtime.now().monotonic, &mut *self.retry.lock());
        let is_retry_due = now >= *retry_at;
        let (mut has_more_work, mut has_failed) = (false, false);
        for index in indexes.list_indexes() {
            if index.has_failed() && !is_retry_due {
                has_failed = true;
                continue;
            }
            match backfill_batch(services, index) {
                Ok(progress) => has_more_work |= progress != Progress::Finished,
                Err(_) if runtime.check_running().is_err() => return,
                Err(error) => {
                    let table = index.definition.table.as_str().into();
                    runtime.errors.warn(&table, Action::Backfill, None, &error.to_string());
                    has_failed = true;
                }
            }
        }
        match remove_dropped_batch(services) {
            Ok(has_removed) => has_more_work |= has_removed,
            Err(error) => {
                tracing::warn!(store = ?store.dir(), %error, "removing a dropped index failed");
                has_failed = true;
            }
        }
        if has_failed {
            if is_retry_due {
                *retry_at = now + *retry_delay;
                *retry_delay = MAX_RETRY_DELAY.min(*retry_delay * 2);
            }
            self.task.schedule_at(*retry_at);
        }
        if has_more_work {
            self.task.schedule_when_durable(store.applied_seqno(), Durability::Synced);
        }
    }
}

impl Engine {
    /// Blocks until the backfill of `index` has finished and is durable. It runs the remaining
    /// batches on this thread, so it also works in [`on_open`](crate::Builder::on_open) and in a
    /// simulation.
    ///
    /// Fails with [`Error::IndexBlocked`] if a row cannot be indexed. Change or remove that row, and
    /// call it again.
    pub fn wait_for_index<K: ?Sized, V: ?Sized, I: Key + ?Sized, C>(
        &self,
        index: Index<'_, K, V, I, C>,
        timeout: Duration,
    ) -> Result<()> {
        let (services, deadline) = (&self.services, deadline_after(timeout));
        let index = services.indexes.get_index(index)?;
        loop {
            let progress = backfill_batch(services, index);
            services.store.journal().wait(services.store.applied_seqno(), SyncMode::Flusher)?;
            if progress? == Progress::Finished {
                return Ok(());
            }
            if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                // The task may be backing off from a failure that has been repaired.
                self.schedule_index_work();
                return Err(Error::TimedOut);
            }
        }
    }
}
