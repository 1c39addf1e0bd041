//! What the inboxes' deduplication records say about an id.

use onceward::{DedupStatus, Engine, MessageId, QueueKind};
use serde::{Deserialize, Serialize};

use super::{Operation, Session};
use crate::error::Result;

/// Returns a phrase for each inbox that has a record of `id`, which is neither pending nor dead.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DescribeRecords {
    pub id: MessageId,
    /// `None` selects every inbox.
    pub inbox: Option<String>,
}

impl Operation for DescribeRecords {
    type Reply = Vec<String>;

    fn run(self, engine: &Engine, _: &mut Session) -> Result<Self::Reply> {
        let (view, mut phrases) = (engine.snapshot()?, Vec::new());
        let mut inboxes = engine.queue_summaries()?;
        inboxes.retain(|it| {
            it.kind == QueueKind::Inbox
                && self.inbox.as_deref().is_none_or(|name| name == &*it.name)
        });
        for inbox in inboxes {
            let Some(status) = view.dedup_status(&inbox.name, &self.id)? else { continue };
            let outcome = match status {
                DedupStatus::Cancelled => "was cancelled".to_owned(),
                DedupStatus::Rejected(reject) => format!("was rejected ({reject})"),
                _ => "was completed or discarded".to_owned(),
            };
            phrases.push(format!("{outcome} in inbox {:?}", inbox.name));
        }
        Ok(phrases)
    }
}
