//! Admitting commits against the reserve, and freeing disk space when it is too small for them.
//!
//! A blocking commit frees space itself, under the `index` lock. A non-blocking commit records
//! a request for the checkpoint thread. Neither holds `commit_lock` meanwhile.

use std::io::{self, ErrorKind};
use std::sync::atomic::{AtomicU64, Ordering};

use super::commit::CommitError;
use super::key::Keyspace;
use super::lsm::{Index, Urgency};
use super::reserve::{CommitClass, Headroom};
use super::stall::{BlockingPolicy, StallReason};
use super::txn::Txn;
use super::{BackgroundJob, Store};
use crate::error::{Error, Result};
use crate::journal::Position;
use crate::keyspaces::KeyspaceRole;

/// The most that a `Removal` may write besides deduplication records. A removal is admitted without
/// reserved space, and what it replaces is freed only after what it writes has been checkpointed.
const MAX_REMOVAL_WRITE_BYTES: usize = 4 << 10;

/// A commit that the reserve must cover.
#[derive(Clone, Copy)]
pub(crate) struct SpaceRequest {
    pub(super) class: CommitClass,
    pub(super) bytes: u64,
}

/// The requests of non-blocking commits to the checkpoint thread. Each element is a size in bytes,
/// indexed by `CommitClass`, or 0 if there is no request.
#[derive(Default)]
pub(super) struct SpaceRequests {
    pending: [AtomicU64; CommitClass::ALL.len()],
    /// The last request for which no space was found.
    rejected: [AtomicU64; CommitClass::ALL.len()],
}

impl SpaceRequests {
    pub(super) fn was_rejected(&self, request: SpaceRequest) -> bool {
        (1..=request.bytes).contains(&self.rejected[request.class as usize].load(Ordering::SeqCst))
    }

    fn take_pending(&self) -> Option<SpaceRequest> {
        CommitClass::ALL.into_iter().rev().find_map(|class| {
            let bytes = self.pending[class as usize].swap(0, Ordering::SeqCst);
            (bytes > 0).then_some(SpaceRequest { class, bytes })
        })
    }
}

impl Store {
    /// Whether the reserve covers `request` and all commits that await a checkpoint.
    #[inline]
    pub(super) fn is_covered(&self, request: SpaceRequest) -> bool {
        self.write_controller.dirty_bytes() + request.bytes
            <= self.reserve.dirty_limit(request.class)
    }

    /// Whether the reserve should grow now, so that no commit has to wait for it.
    #[inline]
    pub(super) fn is_replenishment_due(&self) -> bool {
        let limit = self.reserve.dirty_limit(CommitClass::Growth);
        limit > 0
            && self.write_controller.dirty_bytes() > limit - limit / 4
            && !self.reserve.is_short()
    }

    /// Handles a commit that the reserve did not cover. Returns the request to try it again with,
    /// or `None` if it is exempt: a removal is attempted even when no space is left to reserve.
    #[cold]
    pub(super) fn admit_commit(
        &self,
        txn: &mut Txn,
        bytes: u64,
        policy: BlockingPolicy,
    ) -> Result<Option<SpaceRequest>, CommitError> {
        let request = SpaceRequest { class: self.classify_commit(txn)?, bytes };
        let is_removal = request.class == CommitClass::Removal;
        let is_blocking = policy == BlockingPolicy::Always;
        // With free space on the volume, growing the reserve is one call that waits for no sync.
        let may_replenish = is_blocking || !self.reserve.is_short();
        if self.is_covered(request)
            || may_replenish && self.try_cover(request).map_err(Error::not_committed)?
        {
            return Ok(Some(request));
        }
        let was_rejected = self.space_requests.was_rejected(request);
        if is_blocking && !(is_removal && was_rejected) {
            // Its snapshot would pin the pages that are about to be freed, so it must run again.
            txn.release_snapshot();
            let is_covered = self.make_space(request).map_err(Error::not_committed)?;
            return Err(if is_covered || is_removal {
                CommitError::Conflict
            } else {
                self.make_disk_full_error(bytes)
            });
        }
        self.check_health().map_err(Error::not_committed)?;
        self.request_space(request);
        match (was_rejected, is_removal) {
            (true, true) => Ok(None),
            (true, false) => Err(self.make_disk_full_error(bytes)),
            (false, _) => Err(CommitError::Stalled(StallReason::DiskSpace(request))),
        }
    }

    fn make_disk_full_error(&self, bytes: u64) -> CommitError {
        let problem = format!(
            "the volume is too full for a commit of {bytes} bytes that adds data; the remaining \
             space is reserved for handling, cancelling and discarding messages and removing rows"
        );
        let cause = io::Error::new(ErrorKind::StorageFull, problem);
        Error::io("reserve space in", self.dir())(cause).not_committed().into()
    }

    /// Classifies `txn` by comparing each row that it changes with the row that it replaces.
    fn classify_commit(&self, txn: &Txn) -> Result<CommitClass> {
        let committed_view = txn.to_committed_view()?;
        let (mut old_bytes, mut new_bytes, mut changes_message) = (0, 0, false);
        let mut written_bytes = 0;
        for change in txn.write_batch().into_iter().flat_map(|batch| batch.changes().net_changes())
        {
            let keyspace = Keyspace::of(change.key);
            let role = keyspace.role();
            if role != KeyspaceRole::Metadata {
                let row_bytes = |value: &[u8]| change.key.len() + value.len();
                let old_row_bytes = committed_view.read(change.key, row_bytes)?;
                changes_message |= role == KeyspaceRole::Messages && old_row_bytes.is_some();
                old_bytes += old_row_bytes.unwrap_or(0);
                let new_row_bytes = change.value.map_or(0, row_bytes);
                new_bytes += new_row_bytes;
                if !keyspace.expires_at_floor() {
                    written_bytes += new_row_bytes;
                }
            }
        }
        let is_shrinking = new_bytes == 0 || new_bytes < old_bytes;
        Ok(if is_shrinking && written_bytes <= MAX_REMOVAL_WRITE_BYTES {
            CommitClass::Removal
        } else if is_shrinking || changes_message {
            CommitClass::Progress
        } else {
            CommitClass::Growth
        })
    }

    /// Asks the checkpoint thread to make space for `request`.
    pub(super) fn request_space(&self, request: SpaceRequest) {
        let pending = &self.space_requests.pending[request.class as usize];
        pending.fetch_max(request.bytes, Ordering::SeqCst);
        self.background.wake(BackgroundJob::Checkpoint);
    }

    /// Serves one request of a non-blocking commit. Returns `true` if there was one.
    pub(super) fn serve_space_request(&self) -> Result<bool> {
        let Some(request) = self.space_requests.take_pending() else { return Ok(false) };
        self.make_space(request).map(|_| true)
    }

    /// Returns whether the reserve covers `request` afterwards.
    fn make_space(&self, request: SpaceRequest) -> Result<bool> {
        let compact = || self.with_index(|index| self.compact_until_covered(index, request));
        let result = match self.try_cover(request) {
            Ok(false) => self.write_controller.throttle.run_unthrottled(compact),
            result => result,
        };
        let is_covered = matches!(result, Ok(true));
        let rejected = &self.space_requests.rejected[request.class as usize];
        rejected.store(if is_covered { 0 } else { request.bytes }, Ordering::SeqCst);
        result.map(drop).or_else(Error::ignore_disk_full).map(|()| is_covered)
    }

    /// Grows the reserve for `request`, at the expense of recyclable segments if necessary.
    fn try_cover(&self, request: SpaceRequest) -> Result<bool> {
        self.check_health()?;
        self.replenish_reserve(request.bytes)?;
        if !self.is_covered(request) && self.journal.segments().remove_recyclable() {
            self.replenish_reserve(request.bytes)?;
        }
        Ok(self.is_covered(request))
    }

    fn compact_until_covered(&self, index: &mut Index, request: SpaceRequest) -> Result<bool> {
        self.cancel_rewrite_for_space(index);
        self.close_replaced_files();
        // Another caller may also have made space while this one waited for the lock.
        if self.try_cover(request)? {
            return Ok(true);
        }
        self.flush_memtable(index, None)?;
        while !self.try_cover(request)? {
            if self.merge_garbage(index)? {
                continue;
            }
            let urgency = match request.class {
                CommitClass::Removal => Urgency::Immediate,
                CommitClass::Growth | CommitClass::Progress => Urgency::RateLimited,
            };
            self.release_free_pages(index, urgency)?;
            return self.try_cover(request);
        }
        Ok(true)
    }

    /// Runs one compaction if any is due, and if no older reader would keep its input from being
    /// freed. Returns `true` if it did.
    pub(super) fn merge_garbage(&self, index: &mut Index) -> Result<bool> {
        if !(index.needs_compaction() && index.wait_for_older_readers(self.env.driver)) {
            return Ok(false);
        }
        index.compact(None)?;
        self.publish_tree_version(index).map(|()| true)
    }

    /// Frees the disk space of the data file's free pages, and of any other copy of that file.
    pub(super) fn release_free_pages(&self, index: &mut Index, urgency: Urgency) -> Result<()> {
        self.cancel_rewrite_for_space(index);
        self.close_replaced_files();
        index.release_free_pages(&self.env, urgency)
    }

    /// Returns the reserve to the size that the commits awaiting a checkpoint need.
    pub(super) fn shrink_reserve(&self) {
        if self.is_ready_to_commit.load(Ordering::Acquire) {
            self.refresh_reserve();
            self.reserve.release_if_oversized();
            self.refresh_reserve();
        }
    }

    /// Grows the reserve for the commits that await a checkpoint, and `extra_bytes` more.
    pub(super) fn replenish_reserve(&self, extra_bytes: u64) -> Result<()> {
        let tree_version = self.super_version.read().tree_version.clone();
        let headroom = Headroom::new(&tree_version, self.options);
        self.reserve.replenish(headroom, self.write_controller.dirty_bytes() + extra_bytes)
    }

    /// Resizes the reserve after the journal or the data file has changed size. After a failure,
    /// the next commit that it does not cover tries again.
    pub(super) fn refresh_reserve(&self) {
        for rejected in &self.space_requests.rejected {
            rejected.store(0, Ordering::SeqCst);
        }
        if self.check_health().is_ok()
            && self.is_ready_to_commit.load(Ordering::Acquire)
            && let Err(error) = self.replenish_reserve(0)
        {
            tracing::warn!(store = ?self.dir(), %error, "cannot resize the reserve");
        }
    }

    /// Runs `operation`, and if the disk is full, runs it again with the reserve released.
    fn retry_with_reserve<T>(&self, mut operation: impl FnMut() -> Result<T>) -> Result<T> {
        match operation() {
            Err(error) if error.is_disk_full() => {
                self.journal.segments().remove_recyclable();
                let result = self.reserve.release_for(operation);
                // Rejected requests stay rejected, because this has freed no space.
                let _ = self.replenish_reserve(0);
                result
            }
            result => result,
        }
    }

    /// Runs `operation`. On a full disk it uses the reserve, and then the space that
    /// `release_free_pages` frees.
    pub(super) fn retry_with_free_pages<S, T>(
        &self,
        state: &mut S,
        operation: impl Fn(&mut S) -> Result<T>,
        release_free_pages: impl FnOnce(&mut S) -> Result<()>,
    ) -> Result<T> {
        let operation = |state: &mut S| self.retry_with_reserve(|| operation(state));
        retry_if_disk_full(state, operation, release_free_pages)
    }

    /// Allocates journal segments up to `end` for a commit that has been admitted.
    pub(super) fn extend_for_commit(&self, end: Position) -> Result<()> {
        let release = |_: &mut ()| {
            self.with_index(|index| self.release_free_pages(index, Urgency::Immediate))
        };
        self.retry_io(|| self.retry_with_free_pages(&mut (), |_| self.journal.extend(end), release))
    }
}

/// Runs `operation`, and if the disk is full, runs `free_space` and then `operation` again. `state`
/// is what both need to borrow mutably.
pub(super) fn retry_if_disk_full<S: ?Sized, T>(
    state: &mut S,
    operation: impl Fn(&mut S) -> Result<T>,
    free_space: impl FnOnce(&mut S) -> Result<()>,
) -> Result<T> {
    match operation(state) {
        Err(error) if error.is_disk_full() => free_space(state).and_then(|()| operation(state)),
        result => result,
    }
}
