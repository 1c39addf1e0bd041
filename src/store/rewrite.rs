//! Replacing the data file with a new one that holds only its live rows.
//!
//! redb can neither shorten a file that has readers nor erase what it has freed, so a *rewrite*
//! copies the rows instead. Each step holds the `index` lock for one batch, and any thread may take
//! the next. The last step renames the copy over the data file. Both have the same recovery point
//! then, so a crash may leave either.
//!
//! A replaced file has no name, but stays open until its last reader has finished.

use std::io::{self, ErrorKind};

use super::lsm::{CopyStatus, Index, IndexCopy};
use super::open::{DATA_FILE, REWRITTEN_DATA_FILE};
use super::{BackgroundJob, Store};
use crate::env::{Access, Driver, LockGuard};
use crate::error::{Error, Result};

/// A batch is `checkpoint_bytes` divided by this, which bounds how long a checkpoint waits for it.
const BATCH_SIZE_DIVISOR: u64 = 4;

/// Identifies a rewrite. They are numbered from 1, in the order in which they start.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct RewriteId(u64);

/// Rewrites start and end only under the `index` lock.
#[derive(Default)]
pub(super) struct Rewrites {
    last_id: RewriteId,
    /// `Some` exactly while the index has a copy.
    running: Option<RunningRewrite>,
    last_result: Option<(RewriteId, Result<()>)>,
    /// The indexes that rewrites have replaced, and that may still have readers.
    replaced: Vec<Index>,
}

struct RunningRewrite {
    file_lock: LockGuard,
    /// The estimated size of the live rows when it started.
    total_bytes: u64,
}

impl Rewrites {
    /// The id that the next rewrite will have.
    pub(super) fn next_id(&self) -> RewriteId {
        RewriteId(self.last_id.0 + 1)
    }

    /// Returns the result of the last rewrite, if that was `id` or a later one.
    pub(super) fn get_result(&self, id: RewriteId) -> Option<Result<()>> {
        self.last_result.clone().filter(|(ended_id, _)| *ended_id >= id).map(|(_, result)| result)
    }

    /// The estimated size of the running rewrite's file, when it is complete.
    pub(super) fn total_bytes(&self) -> Option<u64> {
        self.running.as_ref().map(|running| running.total_bytes)
    }

    fn record_result(&mut self, result: Result<()>) {
        self.last_result = Some((self.last_id, result));
    }
}

impl Store {
    /// Starts a rewrite of about `live_bytes`. None may be running. A failure does not affect the
    /// store, and becomes the rewrite's result.
    pub(super) fn start_rewrite(&self, index: &mut Index, live_bytes: u64) {
        let mut rewrites = self.rewrites.lock();
        rewrites.last_id = rewrites.next_id();
        match self.create_copy(index, live_bytes) {
            Ok((copy, file_lock)) => {
                index.copy = Some(Box::new(copy));
                rewrites.running = Some(RunningRewrite { file_lock, total_bytes: live_bytes });
            }
            Err(error) => self.record_failure(&mut rewrites, error),
        }
    }

    fn create_copy(&self, source: &Index, live_bytes: u64) -> Result<(IndexCopy, LockGuard)> {
        self.check_not_closing()?;
        if self.directory.available_bytes()? < live_bytes {
            self.journal.segments().remove_recyclable();
        }
        let available_bytes = self.directory.available_bytes()?;
        if available_bytes < live_bytes {
            return Err(self.make_rewrite_space_error(format!(
                "a copy of its live data needs about {live_bytes} bytes, and the volume has \
                 {available_bytes} free"
            )));
        }
        let file = self.directory.create_file(REWRITTEN_DATA_FILE, Access::Write)?;
        let file_lock = self.directory.lock_file(REWRITTEN_DATA_FILE, &*file)?;
        let path = self.directory.path_of(DATA_FILE);
        let target = Index::create(file, &path, (self.identity, source.format()), self.options)?;
        if self.env.driver == Driver::Threads {
            target.set_throttle(&self.write_controller.throttle);
        }
        let batch_bytes = self.options.checkpoint_bytes / BATCH_SIZE_DIVISOR;
        Ok((IndexCopy::new(target, batch_bytes as usize), file_lock))
    }

    fn make_rewrite_space_error(&self, problem: String) -> Error {
        let cause = io::Error::new(ErrorKind::StorageFull, problem);
        Error::io("rewrite", &self.directory.path_of(DATA_FILE))(cause)
    }

    /// Copies one batch of the running rewrite, and replaces the data file after the last. Returns
    /// `false` if none is running. An error stops the store.
    pub(super) fn run_rewrite_step(&self, index: &mut Index) -> Result<bool> {
        let Some(mut copy) = index.copy.take() else { return Ok(false) };
        let result = match copy.copy_batch(index) {
            Ok(CopyStatus::Complete) => self.rename_copy().map(|()| CopyStatus::Complete),
            result => result,
        };
        match result {
            Ok(CopyStatus::Partial) => index.copy = Some(copy),
            Ok(CopyStatus::Complete) => self.install_copy(index, *copy)?,
            Err(error) => self.discard_copy(*copy, error),
        }
        self.check_health().map(|()| true)
    }

    /// Gives the copy the data file's name, and moves its lock to `file_locks`.
    fn rename_copy(&self) -> Result<()> {
        self.directory.check_files()?;
        let mut rewrites = self.rewrites.lock();
        let mut file_locks = self.file_locks.lock();
        let [index_lock, _] = file_locks.as_mut().ok_or(Error::Closed)?;
        self.directory.rename_file(REWRITTEN_DATA_FILE, DATA_FILE)?;
        if let Some(running) = rewrites.running.take() {
            *index_lock = running.file_lock;
        }
        Ok(())
    }

    fn install_copy(&self, index: &mut Index, copy: IndexCopy) -> Result<()> {
        // Any failure from here on is fatal, even on a full disk: until the directory is synced, a
        // crash may restore the previous file, so no checkpoint may release journal segments.
        let fail_journal = |error: &Error| self.journal.fail(error.clone());
        self.directory.sync().inspect_err(fail_journal)?;
        let has_only_live_rows = !copy.has_mirrored_changes();
        let target = copy.finish(index).inspect_err(fail_journal)?;
        target.fail_journal_on_error(&self.journal);
        let replaced = std::mem::replace(index, target);
        replaced.stop_writes();
        self.update_super_version(|super_version| {
            super_version.tree_version = index.tree_version();
        });
        self.refresh_reserve();
        if has_only_live_rows {
            self.shrink_policy.lock().record_overhead(index);
        }
        let mut rewrites = self.rewrites.lock();
        rewrites.replaced.push(replaced);
        rewrites.record_result(Ok(()));
        self.background.wake(BackgroundJob::Checkpoint);
        Ok(())
    }

    /// Ends the running rewrite, if there is one, with `error`, and deletes its file.
    pub(super) fn cancel_rewrite(&self, index: &mut Index, error: Error) {
        if let Some(copy) = index.copy.take() {
            self.discard_copy(*copy, error);
        }
    }

    fn discard_copy(&self, copy: IndexCopy, error: Error) {
        copy.target().stop_writes();
        drop(copy);
        self.record_failure(&mut self.rewrites.lock(), error);
    }

    /// Cancels the running rewrite, if there is one, because commits need its disk space.
    pub(super) fn cancel_rewrite_for_space(&self, index: &mut Index) {
        let problem = "the volume has no space for both the copy and new commits".to_owned();
        self.cancel_rewrite(index, self.make_rewrite_space_error(problem));
    }

    fn record_failure(&self, rewrites: &mut Rewrites, error: Error) {
        rewrites.running = None;
        rewrites.record_result(Err(error));
        // A file that remains is replaced by the next rewrite, or deleted by the next open.
        let _ = self.directory.remove_file(REWRITTEN_DATA_FILE);
        self.directory.untrack_file(REWRITTEN_DATA_FILE);
    }

    /// Closes the replaced data files that have no readers, which frees their disk space. Returns
    /// `true` if none is left.
    pub(super) fn close_replaced_files(&self) -> bool {
        let replaced = &mut self.rewrites.lock().replaced;
        replaced.retain(Index::has_readers);
        replaced.is_empty()
    }

    /// Cancels the running rewrite, and closes every replaced data file.
    pub(super) fn close_rewrites(&self, index: &mut Index) {
        self.cancel_rewrite(index, Error::Closed);
        self.rewrites.lock().replaced.clear();
    }
}
