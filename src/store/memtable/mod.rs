//! Changes that are not in the LSM trees yet: a [`WriteBatch`] holds those of one transaction, and
//! a [`Memtable`] those of many commits.
//!
//! Both are an append-only log and an index of its keys. A snapshot is a log offset: a reader sees
//! the changes before it.
//!
//! # Invariants
//!
//! - Only the active memtable is written, and only under the store's `commit_lock`.
//! - A sealed memtable never changes, except that readers extend its lazy index.
//!
//! # Lock order
//!
//! The store's `commit_lock`, then `Memtable::mutable`, then the lazy index.

mod arena;
mod batch_memory;
mod hash_index;
mod inner;
mod key_index;
mod key_sort;
mod log;
mod offset_table;
mod partition;
mod position_index;
mod prefix_cache;
mod sorted_index;
#[cfg(test)]
mod tests;
mod write_batch;

use std::ops::Deref;
use std::sync::OnceLock;

use crossbeam_utils::CachePadded;
use parking_lot::{RwLock, RwLockReadGuard, RwLockWriteGuard};

pub(super) use batch_memory::BatchMemory;
pub(super) use inner::{CapacityHint, MemtableInner};
pub(crate) use key_index::IndexKind;
pub(super) use key_index::{LogView, Overlap};
pub(super) use log::{Change, ChangeKind, Offset};
pub(super) use write_batch::WriteBatch;

use crate::journal::SeqNo;
use crate::util::spin::spin_then_lock;

/// A [`MemtableInner`] behind a lock. Sealing moves it out, so that later reads take no lock.
pub(super) struct Memtable {
    mutable: CachePadded<RwLock<MemtableInner>>,
    sealed: OnceLock<MemtableInner>,
}

pub(super) enum MemtableReadGuard<'a> {
    Mutable(RwLockReadGuard<'a, MemtableInner>),
    Sealed(&'a MemtableInner),
}

impl Memtable {
    pub(super) fn new(inner: MemtableInner) -> Self {
        Self { mutable: RwLock::new(inner).into(), sealed: OnceLock::new() }
    }

    #[inline(always)]
    pub(super) fn read(&self) -> MemtableReadGuard<'_> {
        if let Some(sealed) = self.sealed.get() {
            return MemtableReadGuard::Sealed(sealed);
        }
        let guard = spin_then_lock(|| self.mutable.try_read(), || self.mutable.read());
        self.sealed.get().map_or(MemtableReadGuard::Mutable(guard), MemtableReadGuard::Sealed)
    }

    /// Builds the lazy index of `kind` up to `seqno`. The lock is released between steps, so that
    /// commits can proceed.
    pub(super) fn build_index(&self, kind: IndexKind, seqno: SeqNo) {
        while !self.read().as_of(seqno).build_index_step(kind) {}
    }

    /// Like [`build_index`](Self::build_index), for the partitions.
    pub(super) fn build_partitions(&self, seqno: SeqNo) {
        while !self.read().as_of(seqno).build_partitions_step() {}
    }

    #[inline]
    pub(super) fn write(&self) -> RwLockWriteGuard<'_, MemtableInner> {
        spin_then_lock(|| self.mutable.try_write(), || self.mutable.write())
    }

    #[inline]
    pub(super) fn is_sealed(&self) -> bool {
        self.sealed.get().is_some()
    }

    pub(super) fn seal(&self) {
        let mut guard = self.mutable.write();
        self.sealed.get_or_init(|| std::mem::take(&mut guard));
    }

    pub(super) fn into_inner(self) -> MemtableInner {
        self.sealed.into_inner().unwrap_or_else(|| self.mutable.into_inner().into_inner())
    }
}

impl Deref for MemtableReadGuard<'_> {
    type Target = MemtableInner;

    #[inline(always)]
    fn deref(&self) -> &MemtableInner {
        match self {
            Self::Mutable(guard) => guard,
            Self::Sealed(inner) => inner,
        }
    }
}
