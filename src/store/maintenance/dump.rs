//! Reading a closed store's journal, commit by commit.

use std::ops::ControlFlow;
use std::path::Path;

use crate::env::{Access, Env};
use crate::error::Result;
use crate::journal;
use crate::store::lsm::OnCorruption;
use crate::store::memtable::WriteBatch;
use crate::store::{SeqNo, StoreOptions, open};

/// One commit, as it is stored in the journal.
pub(crate) struct JournalRecord<'a> {
    pub(crate) seqno: SeqNo,
    pub(crate) is_checkpointed: bool,
    batch: &'a WriteBatch,
}

impl JournalRecord<'_> {
    /// In bytes.
    pub(crate) fn size(&self) -> usize {
        self.batch.as_record().len()
    }

    /// Each key that the commit changed, with its new value, or `None` for a deletion.
    pub(crate) fn changes(&self) -> impl Iterator<Item = (&[u8], Option<&[u8]>)> {
        self.batch.changes().net_changes().map(|change| (change.key, change.value))
    }
}

/// Calls `visit` with every commit that is still in the journal, oldest first. Modifies no file.
pub(crate) fn dump_journal(
    env: &Env,
    path: &Path,
    options: StoreOptions,
    mut visit: impl FnMut(JournalRecord<'_>) -> ControlFlow<()>,
) -> Result<()> {
    let (directory, _directory_lock) = open::open_existing(env, path)?;
    let (index, _index_lock) =
        open::open_index(&directory, Access::Read, options, OnCorruption::Fail)?;
    let (identity, checkpoint) = (index.identity(), index.recovery_point());

    let (mut batch, mut is_stopped) = (WriteBatch::default(), false);
    let mut visit_record = |seqno, record: &[u8]| {
        if is_stopped || !batch.load(record, identity.salt) {
            return false;
        }
        let is_checkpointed = seqno <= checkpoint.seqno;
        is_stopped = visit(JournalRecord { seqno, is_checkpointed, batch: &batch }).is_break();
        true
    };
    if let Some(earliest) = journal::find_earliest_recovery_point(&directory, identity, checkpoint)
    {
        // Corruption before the checkpoint does not affect the store, and must not hide later
        // commits.
        let _ = journal::replay(&directory, identity, earliest, |seqno, record| {
            seqno <= checkpoint.seqno && visit_record(seqno, record)
        });
    }
    let replay = journal::replay(&directory, identity, checkpoint, visit_record);
    if is_stopped { Ok(()) } else { replay.map(drop) }
}
