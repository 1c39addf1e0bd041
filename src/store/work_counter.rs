//! Counts the keys that a thread examines, so that tests can bound work without measuring time.

#[cfg(test)]
thread_local!(static KEY_COUNT: std::cell::Cell<u64> = const { std::cell::Cell::new(0) });

/// Does nothing outside of unit tests.
#[inline(always)]
pub(super) fn count_key() {
    #[cfg(test)]
    KEY_COUNT.set(KEY_COUNT.get() + 1);
}

/// Returns the number of keys that `operation` examines on this thread.
#[cfg(test)]
pub(crate) fn count_examined_keys(operation: impl FnOnce()) -> u64 {
    let initial_count = KEY_COUNT.get();
    operation();
    KEY_COUNT.get() - initial_count
}
