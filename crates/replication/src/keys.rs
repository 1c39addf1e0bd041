//! The names of a replica's objects. Numbers are 16 hexadecimal digits, so names sort by them.
//!
//! ```text
//! probe
//! epochs/EPOCH
//! log/EPOCH/SHARD/FIRST_COMMIT-RENEWALS
//! snapshots/EPOCH-COMMIT-TIME-CLAIM
//! parts/EPOCH-COMMIT-TIME-CLAIM/INDEX
//! ```

use onceward::Timestamp;

pub(crate) const PROBE: &str = "probe";
pub(crate) const EPOCHS: &str = "epochs";
pub(crate) const LOG: &str = "log";
pub(crate) const SNAPSHOTS: &str = "snapshots";
pub(crate) const PARTS: &str = "parts";

/// A shard keeps a directory's listings short. It spans 2 to the power of this many commits.
const SHARD_BITS: u32 = 14;
/// No commit or epoch reaches this, so arithmetic on a smaller one cannot overflow.
pub(crate) const MAX_NUMBER: u64 = 1 << 62;

/// A name that can be formatted and parsed.
pub(crate) trait Key: Copy + Ord {
    fn format(self) -> String;

    /// Builds a key from the numbers in its name.
    fn from_numbers(numbers: &[u64]) -> Option<Self>;

    /// Returns `None` unless `name` is exactly what [`format`](Self::format) returns.
    fn parse(name: &str) -> Option<Self> {
        let numbers = name.split(['/', '-']).skip(1).map(|it| u64::from_str_radix(it, 16).ok());
        Self::from_numbers(&numbers.collect::<Option<Vec<_>>>()?).filter(|key| key.format() == name)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct EpochKey(pub(crate) u64);

impl Key for EpochKey {
    fn format(self) -> String {
        format!("{EPOCHS}/{:016x}", self.0)
    }

    fn from_numbers(numbers: &[u64]) -> Option<Self> {
        let &[epoch @ 1..MAX_NUMBER] = numbers else { return None };
        Some(Self(epoch))
    }
}

/// The name of a batch or a seal. Each follows from the previous object, so the primary's next write
/// and a standby's seal compete for one name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct LogKey {
    pub(crate) epoch: u64,
    pub(crate) first_commit: u64,
    /// How many empty batches have the same `first_commit` and precede this object.
    pub(crate) renewal_count: u64,
}

impl LogKey {
    /// The lowest key of `epoch` for an object that follows `last_commit`.
    pub(crate) fn after_commit(epoch: u64, last_commit: u64) -> Self {
        Self { epoch, first_commit: last_commit + 1, renewal_count: 0 }
    }

    /// The key that follows this one, if its batch has `commit_count` commits.
    pub(crate) fn get_successor(self, commit_count: u64) -> Self {
        match commit_count {
            0 => Self { renewal_count: self.renewal_count + 1, ..self },
            _ => Self::after_commit(self.epoch, self.first_commit + commit_count - 1),
        }
    }

    pub(crate) fn format_epoch_prefix(epoch: u64) -> String {
        format!("{LOG}/{epoch:016x}")
    }
}

impl Key for LogKey {
    fn format(self) -> String {
        let Self { epoch, first_commit, renewal_count } = self;
        let (prefix, shard) = (Self::format_epoch_prefix(epoch), first_commit >> SHARD_BITS);
        format!("{prefix}/{shard:016x}/{first_commit:016x}-{renewal_count:016x}")
    }

    fn from_numbers(numbers: &[u64]) -> Option<Self> {
        let &[epoch, _, first_commit @ 1..MAX_NUMBER, renewal_count @ ..MAX_NUMBER] = numbers
        else {
            return None;
        };
        Some(Self { epoch, first_commit, renewal_count })
    }
}

/// The name of a snapshot's manifest, which is written after its parts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct SnapshotKey {
    pub(crate) epoch: u64,
    pub(crate) commit: u64,
    pub(crate) time: Timestamp,
    /// The snapshot is valid only if this claim won the epoch.
    pub(crate) claim_id: u64,
}

impl SnapshotKey {
    fn format_numbers(self) -> String {
        let Self { epoch, commit, time, claim_id } = self;
        format!("{epoch:016x}-{commit:016x}-{:016x}-{claim_id:016x}", time.as_micros())
    }
}

impl Key for SnapshotKey {
    fn format(self) -> String {
        format!("{SNAPSHOTS}/{}", self.format_numbers())
    }

    fn from_numbers(numbers: &[u64]) -> Option<Self> {
        let &[epoch, commit @ ..MAX_NUMBER, time, claim_id] = numbers else { return None };
        Some(Self { epoch, commit, time: Timestamp::from_micros(time.cast_signed()), claim_id })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct PartKey {
    pub(crate) snapshot: SnapshotKey,
    pub(crate) index: u64,
}

impl Key for PartKey {
    fn format(self) -> String {
        format!("{PARTS}/{}/{:016x}", self.snapshot.format_numbers(), self.index)
    }

    fn from_numbers(numbers: &[u64]) -> Option<Self> {
        let (&index, numbers) = numbers.split_last()?;
        Some(Self { snapshot: SnapshotKey::from_numbers(numbers)?, index })
    }
}
