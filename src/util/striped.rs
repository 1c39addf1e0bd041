//! Per-thread values, which keep threads from contending for cache lines.
//!
//! Fetching a cache line that another core has written costs as much as a thousand instructions,
//! and even cloning an `Arc` or taking a read lock writes one. The state that every transaction
//! needs is therefore reached through per-thread handles.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use crossbeam_utils::CachePadded;
use parking_lot::{Mutex, MutexGuard};

/// Threads are assigned stripes round-robin, permanently. Sharing a stripe is slower, but correct.
const STRIPE_COUNT: usize = 64;

static NEXT_STRIPE_INDEX: AtomicUsize = AtomicUsize::new(0);
thread_local! {
    static STRIPE_INDEX: usize = NEXT_STRIPE_INDEX.fetch_add(1, Ordering::Relaxed) % STRIPE_COUNT;
}

/// In a `repr(C)` struct, the fields after this start on a new cache line.
pub(crate) type CacheLineBoundary = CachePadded<()>;

/// A mutex-guarded value for each stripe of threads. Unlike a thread-local, all values can be
/// cleared from any thread.
///
/// The `thread_local` crate does not fit: it panics if it is used from a thread-local destructor
/// that runs after its own, which would abort a program that drops an engine there.
pub(crate) struct Striped<T>(Box<[CachePadded<Mutex<T>>; STRIPE_COUNT]>);

impl<T: Default> Default for Striped<T> {
    fn default() -> Self {
        Self(Box::new(std::array::from_fn(|_| CachePadded::default())))
    }
}

impl<T: Default> Striped<T> {
    #[inline]
    pub(crate) fn lock_current(&self) -> MutexGuard<'_, T> {
        self.0[STRIPE_INDEX.with(|index| *index) % STRIPE_COUNT].lock()
    }

    pub(crate) fn clear(&self) {
        for stripe in &*self.0 {
            // Bound to a variable, so that it is dropped after the mutex is unlocked.
            let _old = std::mem::take(&mut *stripe.lock());
        }
    }
}

/// An `Arc` that may be wrapped in a second, thread-local `Arc`, so that cloning it does not write
/// the shared reference count.
pub(crate) enum LocalArc<T> {
    Own(Arc<CachePadded<Arc<T>>>),
    Shared(Arc<T>),
}

impl<T> LocalArc<T> {
    pub(crate) fn new_local(shared: Arc<T>) -> Self {
        Self::Own(Arc::new(CachePadded::new(shared)))
    }
}

impl<T> From<Arc<T>> for LocalArc<T> {
    fn from(shared: Arc<T>) -> Self {
        Self::Shared(shared)
    }
}

impl<T> Clone for LocalArc<T> {
    #[inline]
    fn clone(&self) -> Self {
        match self {
            Self::Own(own) => Self::Own(own.clone()),
            Self::Shared(shared) => Self::Shared(shared.clone()),
        }
    }
}

impl<T> Deref for LocalArc<T> {
    type Target = Arc<T>;

    #[inline]
    fn deref(&self) -> &Arc<T> {
        match self {
            Self::Own(own) => own,
            Self::Shared(shared) => shared,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[test]
    fn a_thread_local_destructor_can_use_its_stripe() {
        struct IncrementOnDrop(Arc<Striped<u32>>);
        impl Drop for IncrementOnDrop {
            fn drop(&mut self) {
                *self.0.lock_current() += 1;
            }
        }
        thread_local!(static GUARD: Cell<Option<IncrementOnDrop>> = const { Cell::new(None) });

        let counts = Arc::new(Striped::default());
        let shared = counts.clone();
        let thread = std::thread::spawn(move || {
            // Registered before the first use of a stripe, so that it is destroyed last.
            GUARD.set(Some(IncrementOnDrop(shared.clone())));
            *shared.lock_current() += 1;
        });
        thread.join().unwrap();
        assert_eq!(counts.0.iter().map(|stripe| *stripe.lock()).sum::<u32>(), 2);
    }
}
