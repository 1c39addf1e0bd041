//! Priority for transactions that conflict repeatedly, so that a hot key starves none of them.
//!
//! Such a transaction reserves its read set. A commit that writes a reserved key waits for the
//! reservation, unless it holds an older one. A commit that waits repeatedly also takes a
//! reservation: otherwise one that reads nothing, and so never conflicts, could wait forever.
//!
//! # Invariants
//!
//! - A transaction waits only for an older reservation, so waits form no cycle.
//! - The oldest holder can conflict only on a key that it has not reserved yet.
//!
//! # Lock order
//!
//! The store's `commit_lock`, then `Reservations::queue`, then `Reservation::scope`. None is held
//! during a wait.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread::{self, ThreadId};

use parking_lot::Mutex;

use super::{AbortHandle, Txn};
use crate::error::{Error, Result};
use crate::store::key::KeyRange;

/// After the first conflict, running again is cheaper than queueing.
const MAX_UNRESERVED_CONFLICTS: u32 = 1;
/// Within this many waits, a transaction that reads what it writes has conflicted twice and has a
/// reservation already.
const MAX_UNRESERVED_WAITS: u32 = 2;

#[derive(Default)]
pub(in crate::store) struct Reservations {
    /// Oldest first.
    queue: Mutex<Vec<Arc<Reservation>>>,
    /// The length of `queue`, so that a commit need not lock it when it is empty.
    count: AtomicUsize,
}

pub(crate) struct Reservation {
    owner: ThreadId,
    scope: Mutex<Scope>,
    released: OnceLock<()>,
}

/// The keys and ranges that a reservation covers.
#[derive(Clone, Default)]
struct Scope {
    /// Sorted.
    key_hashes: Vec<u64>,
    /// Merged.
    ranges: Vec<KeyRange>,
}

impl Scope {
    fn overlaps(&self, other: &Self) -> bool {
        let overlaps_range = |range| self.ranges.iter().any(|own| own.overlaps(range));
        other.key_hashes.iter().any(|hash| self.key_hashes.binary_search(hash).is_ok())
            || other.ranges.iter().any(overlaps_range)
    }

    fn is_changed_by(&self, txn: &Txn) -> bool {
        txn.write_batch().is_some_and(|batch| {
            batch.hashes().any(|hash| self.key_hashes.binary_search(&hash).is_ok())
                || batch.keys().any(|key| KeyRange::any_contains(&self.ranges, key))
        })
    }
}

impl Reservation {
    pub(super) fn release(&self) {
        let _ = self.released.set(());
    }

    /// Blocks until the reservation is released.
    pub(in crate::store) fn wait(&self) {
        self.released.wait();
    }

    fn is_owned_by_current_thread(&self) -> bool {
        self.owner == thread::current().id()
    }
}

/// The retry state of one transaction, across all runs of its closure.
pub(crate) struct ConflictTracker<'a> {
    reservations: &'a Reservations,
    abort_handle: Option<&'a AbortHandle>,
    conflict_count: u32,
    wait_count: u32,
    reservation: Option<Arc<Reservation>>,
}

impl<'a> ConflictTracker<'a> {
    pub(in crate::store) fn new(
        reservations: &'a Reservations,
        abort_handle: Option<&'a AbortHandle>,
    ) -> Self {
        Self { reservations, abort_handle, conflict_count: 0, wait_count: 0, reservation: None }
    }

    /// Records that `txn` conflicted. Returns the reservation to wait for before the next run.
    pub(in crate::store) fn record_conflict(&mut self, txn: &Txn) -> Option<Arc<Reservation>> {
        self.conflict_count += 1;
        if self.conflict_count <= MAX_UNRESERVED_CONFLICTS {
            return None;
        }
        let scope = self.reserve_read_set(txn);
        // A reservation of this thread blocks the transaction only if it writes a reserved key.
        self.find_older(|other| other.overlaps(&scope))
            .filter(|other| !other.is_owned_by_current_thread())
    }

    /// Records that `txn` must wait for the result of [`find_blocker`](Self::find_blocker).
    pub(in crate::store) fn record_wait(&mut self, txn: &Txn) {
        self.wait_count += 1;
        if self.wait_count > MAX_UNRESERVED_WAITS {
            self.reserve_read_set(txn);
        }
    }

    /// Adds the read set of `txn` to the reservation, which is queued on the first call. Returns
    /// the reservation's whole scope.
    fn reserve_read_set(&mut self, txn: &Txn) -> Scope {
        let reservation = self.reservation.get_or_insert_with(|| {
            let reservation = Arc::new(Reservation {
                owner: thread::current().id(),
                scope: Mutex::default(),
                released: OnceLock::new(),
            });
            self.reservations.queue.lock().push(reservation.clone());
            self.reservations.count.fetch_add(1, Ordering::SeqCst);
            if let Some(handle) = self.abort_handle {
                handle.set_reservation(&reservation);
            }
            reservation
        });
        let mut scope = reservation.scope.lock().clone();
        txn.with_read_set(|read_set| {
            scope.key_hashes.extend(read_set.hashes());
            scope.ranges.extend_from_slice(&read_set.ranges);
        });
        scope.key_hashes.sort_unstable();
        scope.key_hashes.dedup();
        KeyRange::merge(&mut scope.ranges);
        reservation.scope.lock().clone_from(&scope);
        scope
    }

    /// Returns a reservation that `txn` must wait for before it commits. Fails if this thread owns
    /// that reservation, because the wait would deadlock.
    #[inline]
    pub(in crate::store) fn find_blocker(&self, txn: &Txn) -> Result<Option<Arc<Reservation>>> {
        if self.reservations.count.load(Ordering::SeqCst) == 0 {
            return Ok(None);
        }
        match self.find_older(|scope| scope.is_changed_by(txn)) {
            Some(blocker) if blocker.is_owned_by_current_thread() => Err(Error::SelfConflict),
            blocker => Ok(blocker),
        }
    }

    /// Returns the newest of the older reservations that match `predicate`, so that waiters form a
    /// chain and wake one at a time. A commit that is nested in a holder's closure has the queue
    /// position of that holder.
    fn find_older(&self, predicate: impl Fn(&Scope) -> bool) -> Option<Arc<Reservation>> {
        let thread = thread::current().id();
        let is_own = |other: &Arc<Reservation>| {
            self.reservation.as_ref().is_some_and(|own| Arc::ptr_eq(own, other))
        };
        let queue = self.reservations.queue.lock();
        let own_index = queue.iter().position(|other| other.owner == thread);
        let older = &queue[..own_index.map_or(queue.len(), |index| index + 1)];
        let mut unreleased =
            older.iter().rev().filter(|other| !is_own(other) && other.released.get().is_none());
        unreleased.find(|other| predicate(&other.scope.lock())).cloned()
    }
}

impl Drop for ConflictTracker<'_> {
    fn drop(&mut self) {
        if let Some(reservation) = &self.reservation {
            self.reservations.queue.lock().retain(|other| !Arc::ptr_eq(other, reservation));
            self.reservations.count.fetch_sub(1, Ordering::SeqCst);
            reservation.release();
        }
    }
}
