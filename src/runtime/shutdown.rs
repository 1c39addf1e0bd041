//! The two phases of closing an engine.

use std::sync::atomic::{AtomicBool, Ordering};

#[derive(Default)]
pub(crate) struct Shutdown {
    /// No more messages are dequeued. Transactions still commit.
    has_begun: AtomicBool,
    /// No more transactions begin.
    is_closed: AtomicBool,
}

impl Shutdown {
    /// Returns `true` for the first caller only.
    pub(crate) fn begin(&self) -> bool {
        !self.has_begun.swap(true, Ordering::SeqCst)
    }

    pub(crate) fn finish(&self) {
        self.is_closed.store(true, Ordering::SeqCst);
    }

    #[inline]
    pub(crate) fn has_begun(&self) -> bool {
        self.has_begun.load(Ordering::SeqCst)
    }

    #[inline]
    pub(crate) fn is_closed(&self) -> bool {
        self.is_closed.load(Ordering::SeqCst)
    }
}
