//! Limiting the callbacks that are still running after their attempts have timed out.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use slab::Slab;

use super::Attempt;
use crate::message::MessageId;
use crate::runtime::MAX_STUCK_CALLS_PER_MESSAGE;

/// The ids of the calls that have not returned, by destination.
#[derive(Clone, Default)]
pub(super) struct RunningCalls(Arc<Mutex<BTreeMap<Arc<str>, Slab<MessageId>>>>);

/// An entry in [`RunningCalls`], which is removed on drop.
pub(super) struct RunningCall {
    calls: RunningCalls,
    destination: Arc<str>,
    index: usize,
}

impl RunningCalls {
    /// Returns `true` if a call for an earlier attempt at this message has not returned.
    pub(super) fn has_stuck_call(&self, attempt: &Attempt) -> bool {
        let has_id = |ids: &Slab<MessageId>| ids.iter().any(|(_, id)| id == attempt.id());
        attempt.number() > 1 && self.0.lock().get(&attempt.receiver).is_some_and(has_id)
    }

    /// Returns the text of a failed attempt if the destination has `limit` calls, or if too many
    /// calls for this message are stuck.
    pub(super) fn register(&self, attempt: &Attempt, limit: usize) -> Result<RunningCall, String> {
        let (mut calls, destination) = (self.0.lock(), attempt.receiver.clone());
        let ids = calls.entry(destination.clone()).or_default();
        if ids.len() >= limit {
            return Err(format!("{} earlier calls have not returned", ids.len()));
        }
        let count_stuck = || ids.iter().filter(|(_, id)| *id == attempt.id()).count();
        if attempt.number() > 1 && count_stuck() >= MAX_STUCK_CALLS_PER_MESSAGE {
            return Err(format!(
                "{MAX_STUCK_CALLS_PER_MESSAGE} earlier calls for this message have not returned"
            ));
        }
        Ok(RunningCall {
            calls: self.clone(),
            destination,
            index: ids.insert(attempt.id().clone()),
        })
    }
}

impl Drop for RunningCall {
    fn drop(&mut self) {
        if let Some(ids) = self.calls.0.lock().get_mut(&self.destination) {
            ids.remove(self.index);
        }
    }
}
