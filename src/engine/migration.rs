//! Migrations: named changes to the tables that run once, while the engine opens.

use std::fmt;
use std::sync::Arc;

use crate::error::{BoxError, Error, Result};
use crate::message::{Codec, Failure, limits};
use crate::services::Services;
use crate::store::{SyncMode, Txn};
use crate::table::{BatchLimit, BulkChange, Key, MigrationRecord, Progress, Table};
use crate::transaction::{CommitMode, Transaction, run_transaction};

/// A change to the tables that runs once for each store: see
/// [`Builder::migration`](crate::Builder::migration).
///
/// Except for [`transaction`](Self::transaction), each kind commits in batches, so its memory use
/// does not depend on the table's size. After a crash, the next `open` resumes it.
pub struct Migration(Operation);

type TransactionBody = dyn Fn(&mut Transaction) -> Result<(), Failure> + Send;

enum Operation {
    Transaction(Box<TransactionBody>),
    Bulk(BulkChange),
}

impl Migration {
    /// Runs `work` in one transaction. It cannot query indexes, and those of the tables that it
    /// writes are rebuilt.
    pub fn transaction(
        work: impl Fn(&mut Transaction) -> Result<(), Failure> + Send + 'static,
    ) -> Self {
        Self(Operation::Transaction(Box::new(work)))
    }

    /// Converts each value of a table from the type and codec of `old` to those of `new`, which must
    /// have the same name. If `convert` returns `None`, the row is removed. The table's indexes are
    /// rebuilt.
    ///
    /// All rows are converted once before any is written, so a row that cannot be converted leaves
    /// the table unchanged. `convert` should therefore have no side effects.
    pub fn rewrite<K, Old, New, OldCodec, NewCodec>(
        old: Table<'_, K, Old, OldCodec>,
        new: Table<'_, K, New, NewCodec>,
        convert: impl Fn(K::Owned, OldCodec::Decoded) -> Result<Option<New>, Failure> + Send + 'static,
    ) -> Self
    where
        K: Key + ?Sized,
        Old: ?Sized,
        OldCodec: Codec<Old>,
        NewCodec: Codec<New>,
    {
        Self(Operation::Bulk(BulkChange::new_rewrite(old, new, convert)))
    }

    /// Moves the rows, the key type and the indexes of `table` to the name `new_table`, which must
    /// have no rows.
    pub fn rename_table(table: impl Into<String>, new_table: impl Into<String>) -> Self {
        Self(Operation::Bulk(BulkChange::Rename {
            table: table.into(),
            new_table: new_table.into(),
        }))
    }

    /// Removes the rows, the key type and the indexes of `table`.
    pub fn drop_table(table: impl Into<String>) -> Self {
        Self(Operation::Bulk(BulkChange::Drop { table: table.into() }))
    }

    fn list_tables(&self) -> Vec<String> {
        match &self.0 {
            Operation::Transaction(_) => Vec::new(),
            Operation::Bulk(change) => change.list_tables(),
        }
    }

    /// Commits the rest of the migration. `progress` is `None` if it has not committed before.
    fn run(
        &self,
        services: &Arc<Services>,
        name: &str,
        progress: Option<Progress>,
    ) -> Result<(), BoxError> {
        if let (Operation::Bulk(change), None) = (&self.0, &progress) {
            change.check_preconditions(&services.store.read_latest())?;
        }
        let (tables, limit) = (self.list_tables(), BatchLimit::new(services.options.sizes));
        let mut progress = progress.unwrap_or(Progress::START);
        while let Progress::ResumeAt(start) = &progress {
            let commit = run_transaction(services, CommitMode::Ticket, None, |tx| {
                let progress = match &self.0 {
                    Operation::Transaction(work) => {
                        Failure::catch(|| work(tx)).map_err(Failure::into_inner)?;
                        Progress::Finished
                    }
                    Operation::Bulk(change) => {
                        change.stage_batch(&mut tx.view.txn.store, start, limit)?
                    }
                };
                MigrationRecord::save(&mut tx.view.txn.store, name, &tables, &progress)?;
                Ok::<_, BoxError>(progress)
            })?;
            progress = commit.result?;
        }
        services.key_types.reset();
        Ok(services.store.journal().wait(services.store.applied_seqno(), SyncMode::Flusher)?)
    }
}

impl fmt::Debug for Migration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Migration").field("tables", &self.list_tables()).finish_non_exhaustive()
    }
}

/// The declared migrations with their names, in order.
#[derive(Default)]
pub(super) struct Migrations(pub(super) Vec<(String, Migration)>);

impl Migrations {
    pub(super) fn validate(&self) -> Result<()> {
        for (position, (name, migration)) in self.0.iter().enumerate() {
            limits::check_name("migration name", name)?;
            if self.0[..position].iter().any(|(other, _)| other == name) {
                return Err(Error::InvalidOptions(format!("two migrations are named {name:?}")));
            }
            if let Operation::Bulk(change) = &migration.0 {
                change.validate(name)?;
            }
        }
        Ok(())
    }

    /// Fails if the store has a migration that is not declared, or that cannot be resumed.
    pub(super) fn check_store(&self, view: &Txn) -> Result<()> {
        for MigrationRecord { name, progress, tables } in MigrationRecord::load_all(view)? {
            let Some((_, migration)) = self.0.iter().find(|(declared, _)| *declared == name) else {
                return Err(Error::UnknownMigration(name));
            };
            if progress != Progress::Finished && migration.list_tables() != tables {
                return Err(Error::MigrationUnfinished(name));
            }
        }
        Ok(())
    }

    /// Runs the migrations that have not finished. Returns `true` if there were any.
    pub(super) fn run_pending(self, services: &Arc<Services>) -> Result<bool> {
        let records = MigrationRecord::load_all(&services.store.read_latest())?;
        let mut pending = Vec::new();
        for (name, migration) in self.0 {
            let record = records.iter().find(|record| record.name == name);
            let progress = record.map(|record| record.progress.clone());
            if progress != Some(Progress::Finished) {
                pending.push((name, migration, progress));
            }
        }
        // An interrupted migration goes first, so that no other sees a partly changed table.
        pending.sort_by_key(|(.., progress)| progress.is_none());
        let has_pending = !pending.is_empty();
        for (name, migration, progress) in pending {
            tracing::info!(store = ?services.store.dir(), migration = ?name, "running a migration");
            if let Err(cause) = migration.run(services, &name, progress) {
                return Err(Error::MigrationFailed { name, cause: cause.into() });
            }
        }
        Ok(has_pending)
    }
}
