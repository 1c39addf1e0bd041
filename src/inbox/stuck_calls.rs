//! Handlers that are still running after their lease has ended.

use std::sync::Arc;

use super::lease::WorkerHandle;
use crate::message::MessageId;

/// An inbox starts no new worker while it has this many stuck handlers, or as many as its
/// concurrency if that is more.
const MIN_LIMIT: usize = 64;

/// One inbox's stuck handlers. A worker starts no other call once its lease has been revoked.
#[derive(Default)]
pub(super) struct StuckCalls(Vec<(MessageId, Arc<WorkerHandle>)>);

impl StuckCalls {
    pub(super) fn add(&mut self, id: &MessageId, worker: &Arc<WorkerHandle>) {
        self.0.push((id.clone(), worker.clone()));
    }

    pub(super) fn count(&mut self) -> usize {
        self.0.retain(|(_, worker)| worker.occupies_thread());
        self.0.len()
    }

    pub(super) fn count_for(&self, id: &MessageId) -> usize {
        self.0.iter().filter(|(other, worker)| other == id && worker.occupies_thread()).count()
    }

    pub(super) fn is_at_limit(&mut self, concurrency: usize) -> bool {
        self.count() >= MIN_LIMIT.max(concurrency)
    }
}
