//! Deriving a checkpoint's changes to the queue log.

use std::ops::Range;

use crate::store::memtable::Change;
use crate::store::queue_log::{ClusteredKey, LogPosition, encode_log_key};

#[derive(Default)]
pub(in crate::store) struct LogChanges {
    buffer: Vec<u8>,
    changes: Vec<BufferedChange>,
}

/// Ranges of `LogChanges::buffer`. The value of a deletion is empty.
struct BufferedChange {
    key: Range<usize>,
    value: Range<usize>,
}

impl LogChanges {
    /// Deletes the log row at each position from which a key was removed.
    pub(in crate::store) fn delete<'a>(
        vacated: impl Iterator<Item = (&'a [u8], LogPosition)>,
    ) -> Self {
        let mut changes = Self::default();
        for (key, position) in vacated {
            if let Some(key) = ClusteredKey::parse(key) {
                changes.push(key, position, |_| ());
            }
        }
        changes
    }

    /// If `change`, of a clustered keyspace, has a position, adds its log row and returns its
    /// locator. Returns any other change as it is.
    #[inline]
    pub(super) fn split<'a>(&mut self, change: Change<'a>) -> Change<'a> {
        if let Some(value) = change.value
            && let Some((position, rest)) = LogPosition::split_from(value)
            && let Some(key) = ClusteredKey::parse(change.key)
        {
            self.push(key, position, |out| key.encode_log_value(rest, out));
            return Change { value: Some(&value[..LogPosition::LEN]), ..change };
        }
        change
    }

    #[inline]
    fn push(
        &mut self,
        key: ClusteredKey<'_>,
        position: LogPosition,
        encode_value: impl FnOnce(&mut Vec<u8>),
    ) {
        let key_start = self.buffer.len();
        encode_log_key(key.prefix, position, &mut self.buffer);
        let value_start = self.buffer.len();
        encode_value(&mut self.buffer);
        let (key, value) = (key_start..value_start, value_start..self.buffer.len());
        self.changes.push(BufferedChange { key, value });
    }

    /// Returns one change for each key. A row that returned to a position replaces its deletion.
    pub(super) fn net_changes(&mut self) -> impl Iterator<Item = Change<'_>> {
        let (buffer, changes) = (&self.buffer, &mut self.changes);
        let get_key = move |change: &BufferedChange| &buffer[change.key.clone()];
        // The sort is stable, and deletions are added first.
        changes.sort_by(|left, right| get_key(left).cmp(get_key(right)));
        let groups = changes.chunk_by(move |left, right| get_key(left) == get_key(right));
        groups.filter_map(<[_]>::last).map(move |change| Change {
            key: get_key(change),
            value: Some(&buffer[change.value.clone()]).filter(|value| !value.is_empty()),
        })
    }
}
