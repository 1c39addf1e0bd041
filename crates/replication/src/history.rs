//! One store's replica: its objects, verified and typed, and its chain of epochs.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use onceward::{Result, Timestamp};

use crate::Error;
use crate::bucket::{Bucket, Listed, Object};
use crate::format::{Decoded, EpochRecord, Fields, LogFields, decode_object, encode_prefix};
use crate::keys::{self, EpochKey, Key, LogKey, MAX_NUMBER, SnapshotKey};
use crate::marker::EpochId;

#[derive(Clone)]
pub(crate) struct History {
    pub(crate) bucket: Arc<Bucket>,
    /// Random. Every object has it, and so does the marker of every directory.
    pub(crate) store_id: u64,
}

/// The time of one primary. See [`EpochRecord`].
#[derive(Clone, Copy, Debug)]
pub(crate) struct Epoch {
    pub(crate) number: u64,
    pub(crate) claim_id: u64,
    pub(crate) base_commit: u64,
    pub(crate) inherited_commit: u64,
    pub(crate) lease: Duration,
    pub(crate) started_at: Timestamp,
    pub(crate) is_root: bool,
}

impl Epoch {
    pub(crate) fn id(&self) -> EpochId {
        EpochId { number: self.number, claim_id: self.claim_id }
    }
}

pub(crate) fn make_missing_error(key: impl Key) -> onceward::Error {
    Error::MissingObject(format!("the object {:?}", key.format())).into()
}

impl History {
    /// Returns `None` if the bucket has no replica.
    pub(crate) fn open(bucket: &Arc<Bucket>) -> Result<Option<Self>> {
        let key = EpochKey(1);
        let read_history = || -> Result<_> {
            let Some(object) = bucket.get(&key.format())? else { return Ok(None) };
            let Decoded { store_id, .. } =
                decode_object::<EpochRecord>(&key.format(), &object.bytes)?;
            Ok(Some(Self { bucket: bucket.clone(), store_id }))
        };
        if let Some(history) = read_history()? {
            return Ok(Some(history));
        }
        // Only a snapshot for the first epoch is written before that epoch's record.
        let snapshots = bucket.list::<SnapshotKey>(keys::SNAPSHOTS, None)?;
        let is_unused = snapshots.iter().all(|it| it.key.epoch == 1)
            && bucket.list::<EpochKey>(keys::EPOCHS, None)?.is_empty()
            && bucket.list::<LogKey>(keys::LOG, None)?.is_empty();
        if is_unused {
            Ok(None)
        } else {
            read_history()?.ok_or_else(|| make_missing_error(key)).map(Some)
        }
    }

    /// Like [`open`](Self::open), for a replica that must exist.
    pub(crate) fn open_existing(bucket: &Arc<Bucket>) -> Result<Self> {
        Self::open(bucket)?.ok_or_else(|| Error::NoReplica(bucket.name().to_owned()).into())
    }

    pub(crate) fn decode<F: Fields>(&self, key: impl Key, object: &Object) -> Result<Decoded<F>> {
        let key = key.format();
        let decoded = decode_object(&key, &object.bytes)?;
        (decoded.store_id == self.store_id).ok_or(Error::ForeignObject(key))?;
        Ok(decoded)
    }

    pub(crate) fn read<F: Fields>(&self, key: impl Key) -> Result<Option<F>> {
        let object = self.bucket.get(&key.format())?;
        object.map(|object| Ok(self.decode(key, &object)?.fields)).transpose()
    }

    /// Creates an object, or returns the different one that exists.
    pub(crate) fn create(
        &self,
        key: impl Key,
        fields: &impl Fields,
        body: Bytes,
    ) -> Result<Option<Object>> {
        let key = key.format();
        self.bucket.create(&key, [encode_prefix(&key, self.store_id, fields, &body), body])
    }

    /// Creates an object whose key no other writer uses.
    pub(crate) fn create_unique(
        &self,
        key: impl Key,
        fields: &impl Fields,
        body: Bytes,
    ) -> Result<()> {
        let is_created = self.create(key, fields, body)?.is_none();
        is_created.ok_or_else(|| Error::ForeignObject(key.format()).into())
    }

    /// Ends an epoch at `key`, unless its primary has written that key.
    pub(crate) fn seal(&self, key: LogKey) -> Result<()> {
        self.write_if_present(|| self.create(key, &LogFields::SEAL, Bytes::new())).map(drop)
    }

    /// Fails as a request does, if the location has been emptied or unmounted.
    pub(crate) fn check_is_present(&self) -> Result<()> {
        self.read_epoch(1)?.map(drop).ok_or_else(|| {
            let (key, message) = (self.bucket.name().to_owned(), "it has disappeared".to_owned());
            Error::Request { action: "use the replica", key, message }.into()
        })
    }

    /// Runs `write`, which would also succeed in an empty location, where it meets no seal.
    pub(crate) fn write_if_present<T>(&self, write: impl FnOnce() -> Result<T>) -> Result<T> {
        self.check_is_present()?;
        let result = write()?;
        // A mount can vanish at any moment, and checking it costs no request.
        if self.bucket.is_directory() {
            self.check_is_present()?;
        }
        Ok(result)
    }

    /// Lists the log of one epoch from `start` on.
    pub(crate) fn list_log(&self, start: LogKey) -> Result<Vec<Listed<LogKey>>> {
        self.bucket.list(&LogKey::format_epoch_prefix(start.epoch), Some(start))
    }

    pub(crate) fn read_epoch(&self, number: u64) -> Result<Option<Epoch>> {
        let Some(record) = self.read::<EpochRecord>(EpochKey(number))? else { return Ok(None) };
        if record.base_commit.get() >= MAX_NUMBER {
            let problem = format!("its base commit is {}", record.base_commit);
            return Err(Error::CorruptObject { key: EpochKey(number).format(), problem }.into());
        }
        Ok(Some(Epoch {
            number,
            claim_id: record.claim_id.get(),
            base_commit: record.base_commit.get(),
            inherited_commit: record.inherited_commit.get(),
            lease: Duration::from_micros(record.lease_micros.get()),
            started_at: Timestamp::from_micros(record.started_at_micros.get()),
            is_root: record.is_root == 1,
        }))
    }

    /// Like [`read_epoch`](Self::read_epoch), for an epoch that must exist.
    pub(crate) fn require_epoch(&self, number: u64) -> Result<Epoch> {
        self.read_epoch(number)?.ok_or_else(|| make_missing_error(EpochKey(number)))
    }

    /// Returns the epoch after the sealed `epoch`, or `None` if it has not been claimed.
    pub(crate) fn read_next_epoch(&self, epoch: &Epoch) -> Result<Option<Epoch>> {
        let number = epoch.number + 1;
        match self.read_epoch(number)? {
            None if self.list_log(LogKey::after_commit(number, 0))?.is_empty() => Ok(None),
            None => self.require_epoch(number).map(Some),
            next => Ok(next),
        }
    }

    pub(crate) fn read_last_epoch(&self) -> Result<Epoch> {
        let epochs = self.bucket.list::<EpochKey>(keys::EPOCHS, None)?;
        self.require_epoch(epochs.last().map_or(1, |last| last.key.0))
    }

    /// Creates the record of `epoch`. Returns `false` if another claimant has.
    pub(crate) fn claim_epoch(&self, epoch: &Epoch) -> Result<bool> {
        let record = EpochRecord {
            claim_id: epoch.claim_id.into(),
            base_commit: epoch.base_commit.into(),
            inherited_commit: epoch.inherited_commit.into(),
            lease_micros: u64::try_from(epoch.lease.as_micros()).unwrap_or(u64::MAX).into(),
            started_at_micros: epoch.started_at.as_micros().into(),
            is_root: epoch.is_root.into(),
        };
        let create = || self.create(EpochKey(epoch.number), &record, Bytes::new());
        Ok(if epoch.number == 1 { create() } else { self.write_if_present(create) }?.is_none())
    }
}
