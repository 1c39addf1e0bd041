//! Injected faults, and the random model of which unsynced data survives a crash.

use std::path::Path;

use fastrand::Rng;

/// A failure that [`SimDisk::fail`](super::SimDisk::fail) can arm.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fault {
    /// Reading or mapping a file fails.
    Read,
    /// A write fails after writing a prefix of its bytes.
    Write,
    /// A sync fails after persisting some of the file's unsynced sectors. As on Linux, the rest are
    /// marked clean: they stay readable, but no later sync persists them and a crash loses them.
    Sync,
    /// Syncing a directory fails, and its changes stay unsynced.
    SyncDir,
    /// Creating or opening a file fails, with too many open files.
    Open,
    /// Syncing a file panics. The disk stays usable.
    Panic,
}

#[derive(Default)]
pub(super) struct Faults(Vec<ArmedFault>);

struct ArmedFault {
    fault: Fault,
    pattern: String,
    skip: u64,
}

impl Faults {
    pub(super) fn arm(&mut self, fault: Fault, pattern: &str, skip: u64) {
        self.0.push(ArmedFault { fault, pattern: pattern.to_owned(), skip });
    }

    /// Counts a call on `path` to which `fault` applies. Returns `true` if the fault triggers.
    pub(super) fn should_inject(&mut self, fault: Fault, path: &Path) -> bool {
        let mut has_triggered = false;
        self.0.retain_mut(|armed| {
            if armed.fault != fault || !path_matches(path, &armed.pattern) {
                return true;
            }
            let triggers = armed.skip == 0 && !has_triggered;
            armed.skip = armed.skip.saturating_sub(1);
            has_triggered |= triggers;
            !triggers
        });
        has_triggered
    }
}

pub(super) fn path_matches(path: &Path, pattern: &str) -> bool {
    path.to_string_lossy().contains(pattern)
}

/// The probability that unsynced data reaches the disk.
///
/// A fixed probability of 1/2 for each sector would almost never keep all of a large write, or all
/// but one sector of it, and those cases are the hardest for recovery. So the probability is itself
/// random.
#[derive(Clone, Copy)]
pub(super) enum PersistenceModel {
    KeepAll,
    LoseAll,
    LoseOneIn(u32),
    KeepOneIn(u32),
}

impl PersistenceModel {
    pub(super) fn choose(rng: &mut Rng) -> Self {
        match rng.u8(..6) {
            0 => Self::KeepAll,
            1 => Self::LoseAll,
            2 => Self::KeepOneIn(8),
            3 => Self::LoseOneIn(1 << rng.u32(2..8)),
            _ => Self::LoseOneIn(2),
        }
    }

    /// Returns the model for one file or directory. Each is written back independently, so its
    /// model may differ from the disk's.
    pub(super) fn choose_variant(self, rng: &mut Rng) -> Self {
        if self.is_mixed() && rng.bool() { Self::choose(rng) } else { self }
    }

    pub(super) fn is_mixed(self) -> bool {
        !matches!(self, Self::KeepAll | Self::LoseAll)
    }

    pub(super) fn should_persist(self, rng: &mut Rng) -> bool {
        match self {
            Self::KeepAll => true,
            Self::LoseAll => false,
            Self::LoseOneIn(odds) => rng.u32(..odds) != 0,
            Self::KeepOneIn(odds) => rng.u32(..odds) == 0,
        }
    }
}
