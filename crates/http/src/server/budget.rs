//! A limit on the total memory of request bodies that are being received.

use tokio::sync::{Semaphore, SemaphorePermit};

/// Memory shared by concurrent request bodies.
///
/// A body reserves memory as it arrives, so a `Content-Length` alone reserves nothing. Partial
/// bodies could then exhaust the budget and deadlock, so one body at a time may exceed it.
#[derive(Debug)]
pub(crate) struct BodyBudget {
    bytes: Semaphore,
    overflow: Semaphore,
}

impl BodyBudget {
    pub(crate) const DEFAULT_BYTES: usize = 128 << 20;

    pub(crate) const fn new(bytes: usize) -> Self {
        Self { bytes: Semaphore::const_new(bytes), overflow: Semaphore::const_new(1) }
    }
}

/// One body's share of a [`BodyBudget`], released on drop.
pub(super) struct Reservation {
    budget: &'static BodyBudget,
    /// The size that is covered, including [`Self::EXEMPT_BYTES`].
    covered_bytes: usize,
    permits: Vec<SemaphorePermit<'static>>,
}

impl Reservation {
    /// A body of this size never waits, so large bodies cannot starve typical ones.
    const EXEMPT_BYTES: usize = 64 << 10;

    pub(super) fn new(budget: &'static BodyBudget) -> Self {
        Self { budget, covered_bytes: Self::EXEMPT_BYTES, permits: Vec::new() }
    }

    /// Waits until the body may occupy `size` bytes.
    pub(super) async fn grow_to(&mut self, size: usize) {
        if size <= self.covered_bytes {
            return;
        }
        let missing_bytes = u32::try_from(size - self.covered_bytes).unwrap_or(u32::MAX);
        // Neither semaphore is ever closed.
        let (permit, covered_bytes) = tokio::select! {
            biased;
            permit = self.budget.bytes.acquire_many(missing_bytes) => (permit, size),
            permit = self.budget.overflow.acquire() => (permit, usize::MAX),
        };
        self.permits.extend(permit);
        self.covered_bytes = covered_bytes;
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;
    use std::task::{Context, Waker};

    use super::*;

    fn try_grow(reservation: &mut Reservation, charged_bytes: usize) -> bool {
        let growth = pin!(reservation.grow_to(Reservation::EXEMPT_BYTES + charged_bytes));
        growth.poll(&mut Context::from_waker(Waker::noop())).is_ready()
    }

    #[test]
    fn only_one_body_exceeds_the_budget_and_small_bodies_never_wait() {
        static BUDGET: BodyBudget = BodyBudget::new(100);
        let [mut first, mut second, mut third] = [(); 3].map(|()| Reservation::new(&BUDGET));
        assert!(try_grow(&mut first, 60) && try_grow(&mut second, 40));
        assert!(try_grow(&mut second, 1000) && try_grow(&mut second, 2000));
        assert!(!try_grow(&mut first, 61) && !try_grow(&mut third, 1));
        assert!(try_grow(&mut third, 0));

        drop(second);
        assert!(try_grow(&mut first, 100) && try_grow(&mut third, 1000));
    }
}
