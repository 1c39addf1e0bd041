//! The synchronization primitives of group commit. The model check substitutes loom's.

pub(super) use std::sync::OnceLock;
pub(super) use std::sync::atomic::{AtomicU32, AtomicU64};

pub(super) use parking_lot::{Condvar, Mutex, MutexGuard};
