//! Processing the rows under a prefix in transactions of bounded size.

use crate::error::{Error, Result};
use crate::store::{KeyRange, Row, StoreOptions, Txn};

const MAX_ROW_COUNT: usize = 1024;

/// The bytes that one batch may read, and that it may stage. The last row may exceed it.
#[derive(Clone, Copy)]
pub(crate) struct BatchLimit(usize);

/// Where the next batch starts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Progress {
    /// The rows before this key, which excludes the prefix, have been processed.
    ResumeAt(Vec<u8>),
    Finished,
}

impl Progress {
    pub(crate) const START: Self = Self::ResumeAt(Vec::new());

    /// Returns `true` if the row with `key` has been processed.
    pub(super) fn covers(&self, key: &[u8]) -> bool {
        match self {
            Self::ResumeAt(start) => key < &start[..],
            Self::Finished => true,
        }
    }
}

impl BatchLimit {
    pub(crate) fn new(options: StoreOptions) -> Self {
        Self((options.checkpoint_bytes / 4).min(1 << 20) as usize)
    }
}

/// Calls `process` with the key (without `prefix`) and the value of each row of one batch.
pub(super) fn process_batch<E: From<Error>>(
    txn: &mut Txn,
    prefix: &[u8],
    start: &[u8],
    BatchLimit(max_bytes): BatchLimit,
    mut process: impl FnMut(&mut Txn, &[u8], &[u8]) -> Result<(), E>,
) -> Result<Progress, E> {
    let range = KeyRange::prefix(prefix).starting_at([prefix, start].concat());
    let mut scan = txn.scan(range).with_batch_size(MAX_ROW_COUNT);
    let (mut rows, mut read_bytes, mut progress) = (Vec::new(), 0, Progress::Finished);
    let resume_at = |row: &Row| Progress::ResumeAt(row.key[prefix.len()..].to_vec());
    while let Some(row) = scan.next().transpose()? {
        if rows.len() == MAX_ROW_COUNT || read_bytes >= max_bytes {
            progress = resume_at(&row);
            break;
        }
        read_bytes += row.key.len() + row.value.len();
        rows.push(row);
    }
    drop(scan);
    let max_staged_bytes = txn.staged_bytes() + max_bytes;
    for row in rows {
        if txn.staged_bytes() >= max_staged_bytes {
            return Ok(resume_at(&row));
        }
        process(txn, &row.key[prefix.len()..], &row.value)?;
    }
    Ok(progress)
}
