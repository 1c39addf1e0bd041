//! A content that several entries refer to, so that a publish writes it once.
//!
//! ```text
//! content:         | 03 | shared content id 16 |  →  | content |
//! reference count: | 04 | shared content id 16 |  →  | count |
//! ```
//!
//! The counts change under the commit lock, so subscribers that finish together do not conflict.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};

use super::content;
use crate::error::{Error, Result};
use crate::keyspaces::CONTENTS;
use crate::message::Envelope;
use crate::store::{KeyParts, SeqNo, Txn};
use crate::util::encoding::{Decoder, Encoder};

/// Counting the references to a smaller content would write about as much as copying it.
const MIN_SHARED_BYTES: usize = 128;

/// These follow the values of `QueueKind`, which start the keys of the other contents.
const CONTENT_TAG: u8 = 3;
const COUNT_TAG: u8 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct SharedContentId(pub(super) [u8; 16]);

impl SharedContentId {
    /// The counter makes the id unique in this engine. `snapshot` makes it unique across restarts:
    /// if its transaction commits, every snapshot of a later engine is newer.
    fn allocate(snapshot: SeqNo, counter: &AtomicU64) -> Self {
        let number = counter.fetch_add(1, Ordering::Relaxed);
        Self((u128::from(snapshot.0) << u64::BITS | u128::from(number)).to_be_bytes())
    }

    pub(super) fn content_key(self) -> KeyParts<'static, 1, 0, [u8; 16]> {
        CONTENTS.key_of([CONTENT_TAG], [], self.0)
    }

    pub(super) fn count_key(self) -> KeyParts<'static, 1, 0, [u8; 16]> {
        CONTENTS.key_of([COUNT_TAG], [], self.0)
    }

    /// Reads the reference count without adding it to the read set.
    pub(super) fn read_count(self, txn: &Txn) -> Result<Option<u64>> {
        let decode = |value: &[u8]| {
            Decoder(value).count().ok_or_else(|| {
                Error::malformed_row(&self.count_key().build(), value.len(), "a reference count")
            })
        };
        txn.get_untracked(self.count_key(), decode)?.transpose()
    }
}

/// The content that a transaction's new entries refer to, if theirs is equal.
pub(super) struct SharedContent {
    id: SharedContentId,
    envelope: Envelope,
    /// Whether the content's row is written with the first reference.
    is_new: bool,
}

impl SharedContent {
    /// Returns `None` if the content of `envelope` is too small to share.
    pub(super) fn new(envelope: &Envelope, txn: &Txn, counter: &AtomicU64) -> Option<Self> {
        (content::estimate_size(envelope) >= MIN_SHARED_BYTES).then(|| Self {
            id: SharedContentId::allocate(txn.seqno(), counter),
            envelope: envelope.clone(),
            is_new: true,
        })
    }

    /// The transaction must have read an entry that refers to `id`, which keeps the row alive.
    pub(super) fn stored(id: SharedContentId, envelope: &Envelope) -> Self {
        Self { id, envelope: envelope.clone(), is_new: false }
    }

    /// If `envelope` has this content, makes sure that its row exists, and returns its id.
    pub(super) fn stage_if_equal(
        &self,
        txn: &mut Txn,
        envelope: &Envelope,
    ) -> Result<Option<SharedContentId>> {
        if !content::is_same(&self.envelope, envelope) {
            return Ok(None);
        }
        // A rollback to a savepoint may have undone the first reference.
        if self.is_new && !txn.has_staged(self.id.content_key()) {
            txn.insert(self.id.content_key(), |out| content::encode(envelope, out))?;
        }
        Ok(Some(self.id))
    }
}

/// Applies a transaction's changes to reference counts, and removes each content with none left.
#[cold]
pub(super) fn apply_reference_changes(
    txn: &mut Txn,
    changes: &[(SharedContentId, i64)],
) -> Result<()> {
    let mut totals = BTreeMap::<_, i64>::new();
    for &(id, change) in changes {
        *totals.entry(id).or_default() += change;
    }
    for (id, change) in totals {
        let old_count = id.read_count(txn)?;
        let count = old_count.unwrap_or(0).checked_add_signed(change).ok_or_else(|| {
            Error::Malformed(format!(
                "{id:?}: cannot add {change} to a reference count of {old_count:?}"
            ))
        })?;
        match (old_count, count) {
            (None, 1..) => txn.insert(id.count_key(), |out| out.put_varint(count))?,
            (Some(_), 1..) => txn.put(id.count_key(), |out| out.put_varint(count))?,
            (None, 0) => txn.remove(id.content_key())?,
            (Some(_), 0) => {
                txn.remove(id.count_key())?;
                txn.remove(id.content_key())?;
            }
        }
    }
    Ok(())
}
