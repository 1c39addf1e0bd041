//! The types of `journal/sync.rs`, implemented with loom's primitives.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering;
use std::time::Instant;

use loom::sync::atomic::AtomicBool;
pub(super) use loom::sync::atomic::{AtomicU32, AtomicU64};

#[derive(Default)]
pub(super) struct Mutex<T>(loom::sync::Mutex<T>);

pub(super) struct MutexGuard<'a, T> {
    mutex: &'a Mutex<T>,
    /// `None` while the mutex is unlocked.
    inner: Option<loom::sync::MutexGuard<'a, T>>,
}

impl<T> Mutex<T> {
    pub(super) fn new(value: T) -> Self {
        Self(loom::sync::Mutex::new(value))
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, T> {
        MutexGuard { mutex: self, inner: self.0.lock().ok() }
    }
}

impl<T> MutexGuard<'_, T> {
    pub(super) fn unlocked<U>(guard: &mut Self, action: impl FnOnce() -> U) -> U {
        guard.inner = None;
        let result = action();
        *guard = guard.mutex.lock();
        result
    }
}

impl<T> Deref for MutexGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.inner.as_ref().unwrap()
    }
}

impl<T> DerefMut for MutexGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        self.inner.as_mut().unwrap()
    }
}

#[derive(Default)]
pub(super) struct Condvar(loom::sync::Condvar);

impl Condvar {
    pub(super) fn new() -> Self {
        Self::default()
    }

    pub(super) fn wait<T>(&self, guard: &mut MutexGuard<'_, T>) {
        guard.inner = self.0.wait(guard.inner.take().unwrap()).ok();
    }

    /// Times out after other threads have had a chance to run.
    pub(super) fn wait_until<T>(&self, guard: &mut MutexGuard<'_, T>, _: Instant) -> TimedOut {
        MutexGuard::unlocked(guard, || ());
        TimedOut
    }

    pub(super) fn notify_one(&self) {
        self.0.notify_one();
    }

    pub(super) fn notify_all(&self) {
        self.0.notify_all();
    }
}

pub(super) struct TimedOut;

impl TimedOut {
    pub(super) fn timed_out(self) -> bool {
        true
    }
}

/// Loom does not track `value`, so `get` exposes it only after an acquire load of `is_set`.
pub(super) struct OnceLock<T> {
    value: std::sync::OnceLock<T>,
    is_set: AtomicBool,
    set_lock: Mutex<()>,
    was_set: Condvar,
}

impl<T> Default for OnceLock<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T> OnceLock<T> {
    pub(super) fn new() -> Self {
        Self {
            value: std::sync::OnceLock::new(),
            is_set: AtomicBool::new(false),
            set_lock: Mutex::default(),
            was_set: Condvar::new(),
        }
    }

    pub(super) fn get(&self) -> Option<&T> {
        self.is_set.load(Ordering::Acquire).then(|| self.value.get()).flatten()
    }

    pub(super) fn set(&self, value: T) -> Result<(), T> {
        let _set_lock = self.set_lock.lock();
        self.value.set(value)?;
        self.is_set.store(true, Ordering::Release);
        self.was_set.notify_all();
        Ok(())
    }

    pub(super) fn wait(&self) -> &T {
        let mut set_lock = self.set_lock.lock();
        loop {
            match self.value.get() {
                Some(value) => return value,
                None => self.was_set.wait(&mut set_lock),
            }
        }
    }
}
