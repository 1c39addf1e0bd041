//! The engine's external dependencies, which the test kit replaces: disk, clock, randomness and
//! threads.

mod clock;
mod directory;
mod disk;
mod memory;
mod os_disk;

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::sync::Arc;

use parking_lot::Mutex;

pub(crate) use clock::Clock;
pub(crate) use directory::Directory;
pub(crate) use disk::{Access, BLOCK_SIZE, Disk, File, LockGuard};
#[cfg(feature = "testing")]
pub(crate) use disk::{DirectoryHandle, FileId};
pub(crate) use memory::{
    HUGE_PAGE_SIZE, ZeroedBuffer, allocate_huge_pages, prefault_huge_pages, prefault_spare_capacity,
};

#[derive(Clone)]
pub(crate) struct Env {
    pub(crate) disk: Arc<dyn Disk>,
    pub(crate) clock: Arc<dyn Clock>,
    pub(crate) random: Arc<Random>,
    pub(crate) driver: Driver,
}

/// What runs the engine's background work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Driver {
    Threads,
    /// No thread is started. The caller runs the work one step at a time.
    #[cfg_attr(not(feature = "testing"), allow(dead_code))]
    Steps,
}

impl Env {
    pub(crate) fn os() -> io::Result<Self> {
        Ok(Self {
            disk: Arc::new(os_disk::OsDisk),
            clock: Arc::new(clock::OsClock::new()),
            random: Arc::new(Random::new(getrandom::u64()?)),
            driver: Driver::Threads,
        })
    }

    /// Returns a number that cannot be derived from the outputs of `random`, except in a simulation.
    pub(crate) fn generate_secret(&self) -> u64 {
        match self.driver {
            // SipHash, with a key from the operating system.
            Driver::Threads => RandomState::new().hash_one(()),
            Driver::Steps => self.random.next(),
        }
    }
}

/// The source of store ids and jitter, which a simulation seeds.
pub(crate) struct Random(Mutex<fastrand::Rng>);

impl Random {
    pub(crate) fn new(seed: u64) -> Self {
        Self(Mutex::new(fastrand::Rng::with_seed(seed)))
    }

    pub(crate) fn next(&self) -> u64 {
        self.0.lock().u64(..)
    }
}
