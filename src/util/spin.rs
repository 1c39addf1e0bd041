//! Acquires a lock whose critical sections are very short.

/// Spins for about as long as a commit holds a lock, which is less than the cost of parking and
/// waking.
const MAX_SPIN_ATTEMPTS: u32 = 48;
const PAUSES_PER_ATTEMPT: u32 = 4;

/// Spins on `try_lock` before it calls `lock`. `parking_lot` alone yields the CPU after tens of
/// nanoseconds, which is too early for these locks.
#[inline(always)]
pub(crate) fn spin_then_lock<Guard>(
    try_lock: impl Fn() -> Option<Guard>,
    lock: impl FnOnce() -> Guard,
) -> Guard {
    try_lock().unwrap_or_else(|| spin(try_lock, lock))
}

#[cold]
fn spin<Guard>(try_lock: impl Fn() -> Option<Guard>, lock: impl FnOnce() -> Guard) -> Guard {
    for _ in 0..MAX_SPIN_ATTEMPTS {
        for _ in 0..PAUSES_PER_ATTEMPT {
            std::hint::spin_loop();
        }
        if let Some(guard) = try_lock() {
            return guard;
        }
    }
    lock()
}
