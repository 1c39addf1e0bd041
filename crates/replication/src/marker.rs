//! The marker in a store's directory, which tells whose history the directory holds.

use std::sync::Arc;

use onceward::Result;
use onceward::replica::Replica;
use zerocopy::little_endian::U64;

use crate::format::{Decoded, decode_object, encode_prefix};

/// Takes the place of an object's key in the checksum.
const NAME: &str = "replica";

/// An epoch's number, and its claim. A bucket that is rolled back can give the number to another.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct EpochId {
    pub(crate) number: u64,
    pub(crate) claim_id: u64,
}

#[derive(Clone, Copy)]
pub(crate) struct Marker {
    pub(crate) store_id: u64,
    /// The directory's commits are the first of those that this epoch's primary has inherited or
    /// made. `None` if they may be in no epoch, as during a restore.
    pub(crate) epoch: Option<EpochId>,
    /// The directory's last claim. The directory is locked, so if that claim won the current epoch,
    /// its primary is no longer running.
    pub(crate) claim_id: u64,
}

impl Marker {
    /// A marker for a directory that is in no epoch.
    pub(crate) fn detached(store_id: u64) -> Self {
        Self { store_id, epoch: None, claim_id: 0 }
    }

    pub(crate) fn read(replica: &Replica) -> Result<Option<Self>> {
        let Some(bytes) = replica.read_marker()? else { return Ok(None) };
        let Decoded { store_id, fields: [number, epoch_claim_id, claim_id], .. } =
            decode_object::<[U64; 3]>(NAME, &bytes.into()).map_err(|cause| {
                onceward::Error::Io {
                    action: "decode",
                    path: replica.dir().join(NAME),
                    cause: Arc::new(std::io::Error::other(cause)),
                }
            })?;
        let epoch =
            (number > 0).then(|| EpochId { number: number.get(), claim_id: epoch_claim_id.get() });
        Ok(Some(Self { store_id, epoch, claim_id: claim_id.get() }))
    }

    pub(crate) fn encode(self) -> bytes::Bytes {
        let epoch = self.epoch.unwrap_or(EpochId { number: 0, claim_id: 0 });
        let fields = [epoch.number, epoch.claim_id, self.claim_id].map(U64::new);
        encode_prefix(NAME, self.store_id, &fields, &[])
    }

    pub(crate) fn write(self, replica: &mut Replica) -> Result<()> {
        replica.write_marker(Some(&self.encode()))
    }
}
