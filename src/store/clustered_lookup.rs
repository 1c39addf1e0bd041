//! Reading a checkpointed row of a clustered keyspace by its id. See [`queue_log`](super::queue_log).

use super::key::hash_key;
use super::queue_log::{ClusteredKey, LogPosition, LogRow, encode_log_key};
use super::super_version::SuperVersion;
use crate::error::Result;
use crate::keyspaces::QUEUE_LOG;

impl SuperVersion {
    /// Returns the checkpointed value of `key`, which is in a clustered keyspace.
    pub(super) fn get_clustered(
        &self,
        hash: u64,
        key: &[u8],
        position_hints: &[LogPosition],
    ) -> Result<Option<Vec<u8>>> {
        for &position in position_hints {
            if let Some(value) = self.get_at_position(key, position)? {
                return Ok(Some(value));
            }
        }
        let value = self.tree_version.get(hash, key, <[u8]>::to_vec)?;
        value.map(|value| self.resolve_locator(key, value)).transpose()
    }

    /// Returns the whole value if `value` is a locator, and otherwise `value`. A locator whose log
    /// row is missing is returned too, so that the caller, which can name the row, finds it malformed.
    pub(super) fn resolve_locator(&self, key: &[u8], value: Vec<u8>) -> Result<Vec<u8>> {
        let Some(position) = LogPosition::from_locator(&value) else { return Ok(value) };
        Ok(self.get_at_position(key, position)?.unwrap_or(value))
    }

    /// Returns the value of `key` if its log row is at `position`.
    fn get_at_position(&self, key: &[u8], position: LogPosition) -> Result<Option<Vec<u8>>> {
        let is_log_empty = self.tree_version.trees[QUEUE_LOG.index()].is_empty();
        let Some(key) = ClusteredKey::parse(key).filter(|_| !is_log_empty) else { return Ok(None) };
        let mut log_key = Vec::with_capacity(1 + key.prefix.len() + LogPosition::LEN);
        encode_log_key(key.prefix, position, &mut log_key);
        let join = |log_value: &[u8]| {
            let row = LogRow::decode(&log_key, log_value).filter(|row| row.key.id == key.id)?;
            Some(row.join_value())
        };
        Ok(self.tree_version.get(hash_key(&log_key, self.seed), &log_key, join)?.flatten())
    }
}
