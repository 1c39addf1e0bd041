//! The work that a large commit does before it takes `commit_lock`, so that other commits do not
//! wait for it: validating against the immutable memtable, allocating, and faulting in pages.
//!
//! All of it affects only latency and memory use. The steps under the lock are correct without it.

use std::sync::atomic::Ordering;

use super::commit::{CommitError, is_unchanged};
use super::memtable::{BatchMemory, Memtable, MemtableInner};
use super::txn::Txn;
use super::{BackgroundJob, Store};
use crate::error::Error;
use crate::journal::{GroupBuffer, SeqNo, is_waking};

/// A commit is large if its record is at least this long.
const LARGE_RECORD_BYTES: usize = 128 << 10;
/// A commit is oversized if it adds this much to the memtable's effective size, and makes a
/// checkpoint due.
const OVERSIZED_BYTES: u64 = 64 << 20;

/// The memory that was allocated for one large commit. After the commit it holds the memory that
/// was replaced, so it must be dropped outside `commit_lock`.
pub(super) struct LargeCommit {
    pub(super) group_buffer: GroupBuffer,
    pub(super) memory: BatchMemory,
}

impl Store {
    /// Returns the most that `txn` adds to the memtable's effective size, or 0 if it is not large.
    ///
    /// No commit in a waker is large. Its thread may be running the checkpoint that it would wait for.
    #[inline]
    pub(super) fn estimate_large_size(txn: &Txn) -> u64 {
        let is_large = txn.staged_bytes() >= LARGE_RECORD_BYTES && !is_waking();
        let batch = txn.write_batch().filter(|_| is_large);
        batch.map_or(0, MemtableInner::estimate_effective_size)
    }

    /// Prepares to commit `txn`, for which `estimate_large_size` returned `size`. The ranges of its
    /// read set must be merged.
    #[cold]
    pub(super) fn prepare_large_commit(
        &self,
        txn: &mut Txn,
        size: u64,
    ) -> Result<LargeCommit, CommitError> {
        let (super_version, seqno) = self.load_latest();
        let active = super_version.active.clone();
        match is_unchanged(&super_version, txn)? {
            // This also unpins older memtables, before more memory is allocated.
            Some(true) => txn.advance_snapshot(Some(super_version), seqno),
            Some(false) => return Err(CommitError::Conflict),
            None => {}
        }
        // Otherwise the next commit would have to grow the reserve for this one.
        if !self.reserve.is_short() {
            self.replenish_reserve(size).map_err(Error::not_committed)?;
        }
        let usage = active.read().get_usage();
        Ok(LargeCommit {
            group_buffer: self.journal.allocate_group_buffer(txn.staged_bytes()),
            memory: BatchMemory::allocate(txn.write_batch_mut(), usage),
        })
    }

    /// Runs under `commit_lock`, after a large commit of `size` has been applied as `seqno`.
    pub(super) fn record_large_commit(&self, seqno: SeqNo, size: u64) {
        let excess_bytes = self.write_controller.exempt_excess();
        if size >= OVERSIZED_BYTES && excess_bytes > 0 {
            self.oversized_seqno.store(seqno.0, Ordering::Relaxed);
        }
    }

    /// Runs after `commit_lock` is released. `memtable` holds the large commit `seqno`.
    pub(super) fn finish_large_commit(&self, memtable: &Memtable, seqno: SeqNo) {
        if self.write_controller.is_checkpoint_due() {
            self.background.wake(BackgroundJob::Checkpoint);
        }
        memtable.build_partitions(seqno);
    }

    /// Blocks until commit `seqno` is checkpointed, if it is oversized. Staging such a transaction
    /// takes as much memory as its checkpoint, so a caller that loads data must not overlap them.
    #[inline]
    pub(crate) fn wait_if_oversized(&self, seqno: SeqNo) {
        let is_checkpointed =
            || self.super_version.read().tree_version.recovery_point.seqno >= seqno;
        if self.oversized_seqno.load(Ordering::Relaxed) == seqno.0 {
            // The commit does not depend on its checkpoint. Later commits report a failure.
            let _ = self.wait_for_checkpoint(is_checkpointed);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::task::{Wake, Waker};

    use super::LARGE_RECORD_BYTES;
    use crate::engine::Engine;
    use crate::error::Result;
    use crate::inbox::Inbox;
    use crate::message::{Answer, Envelope, MessageId};
    use crate::testing::Sim;
    use crate::transaction::Transaction;

    fn deliver_large_message(tx: &mut Transaction, id: &str) -> Result<Answer> {
        let envelope = Envelope::new(MessageId::new(id)?, vec![0; LARGE_RECORD_BYTES]);
        tx.deliver("orders", envelope.sent_at(tx.now()))
    }

    struct CommittingWaker(Engine);

    impl Wake for CommittingWaker {
        fn wake(self: Arc<Self>) {
            self.0.transact(|tx| deliver_large_message(tx, "second")).unwrap();
        }
    }

    #[test]
    fn a_large_commit_in_a_waker_does_not_wait_for_the_checkpoint_on_its_thread() -> Result<()> {
        let builder = Sim::new(0).builder("store").checkpoint_bytes(16 << 10);
        let engine = builder.inbox(Inbox::new("orders").pull()).open()?;
        let _ticket = engine.submit(|tx| deliver_large_message(tx, "first"))?;
        let store = &engine.services.store;
        let waker = Waker::from(Arc::new(CommittingWaker(engine.clone())));
        assert!(store.journal().poll(store.applied_seqno(), &waker).is_pending());

        store.checkpoint()?;
        assert_eq!(engine.queues()?[0].pending, 2);
        Ok(())
    }
}
