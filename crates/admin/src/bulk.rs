//! The steps of a change to many messages, and explaining why a selection matched nothing.

use std::collections::HashMap;

use onceward::{MessageId, QueueKind, Timestamp};

use crate::error::Result;
use crate::request::change::Action;
use crate::request::history::DescribeRecords;
use crate::request::list::{ListReplayOrder, Selection};
use crate::request::message::{DEAD_STATUS, Summary, Target};
use crate::store::Store;

impl Action {
    /// Narrows `selection` to the messages that this action applies to.
    pub fn narrow_selection(self, selection: &mut Selection) {
        match self {
            Self::Replay | Self::ReplayAsNew | Self::Discard => {
                selection.status = Some(DEAD_STATUS.to_owned());
            }
            Self::Retry if selection.id.is_none() && selection.status.is_none() => {
                selection.status = Some("retrying".to_owned());
                selection.with_retiring = true;
            }
            Self::Retry | Self::Cancel => {}
        }
    }
}

impl Store {
    pub fn find_targets(&mut self, selection: &Selection) -> Result<Vec<Target>> {
        self.find_summaries(selection.clone()).map(|summary| Ok(summary?.target)).collect()
    }

    /// Puts the `targets` of `selection` in the order in which `action` must change them.
    pub fn sort_targets(
        &mut self,
        action: Action,
        selection: Selection,
        targets: &mut [Target],
    ) -> Result<()> {
        if matches!(action, Action::Replay | Action::ReplayAsNew) && targets.len() > 1 {
            // The listing is in order of death, which would reorder an ordering key's messages.
            let keys = self.call(ListReplayOrder { selection: selection.into() })?;
            let ranks: HashMap<_, _> = keys.into_iter().map(Some).zip(0_usize..).collect();
            targets.sort_by_cached_key(|target| ranks.get(&target.key).copied());
        }
        Ok(())
    }

    /// Returns a sentence if `target`, which has just been made due, is blocked by its queue.
    pub fn describe_remaining_wait(&mut self, target: &Target) -> Result<Option<String>> {
        let summary = self.find_summaries(target.to_pending_selection()).next().transpose()?;
        let wait = summary.and_then(|summary| summary.wait_cause);
        // A backoff now means that the attempt has run, and has failed again.
        let is_blocked = |name: &str| !["backoff", "hook"].contains(&name);
        Ok(wait.filter(|wait| wait.needs_attention && is_blocked(&wait.name)).map(|wait| {
            let (cause, advice) =
                (wait.describe(Timestamp::now()), wait.get_advice().unwrap_or_default());
            format!("{} is still waiting: {cause}. {advice}", target.id)
        }))
    }

    /// Returns a sentence that gives the state of `id` in every queue. It reads all dead letters.
    pub fn describe_id(&mut self, id: &MessageId) -> Result<String> {
        let pending =
            Selection { id: Some(id.clone()), with_internal: true, ..Selection::default() };
        let dead = Selection { status: Some(DEAD_STATUS.to_owned()), ..pending.clone() };
        let mut phrases = Vec::new();
        for selection in [pending, dead] {
            for summary in self.find_summaries(selection) {
                phrases.push(describe_state(&summary?));
            }
        }
        if phrases.is_empty() {
            return self.describe_finished_id(id, None);
        }
        Ok(format!("{:?} {}", id.as_str(), phrases.join(", and ")))
    }

    /// Returns a sentence about an `id` that is neither pending nor dead, in `queue` or in any.
    pub fn describe_finished_id(&mut self, id: &MessageId, queue: Option<&str>) -> Result<String> {
        let (phrases, id) = (
            self.call(DescribeRecords { id: id.clone(), inbox: queue.map(str::to_owned) })?,
            id.as_str(),
        );
        Ok(if phrases.is_empty() {
            format!(
                "there is no record of {id:?}: a delivered send leaves none, and an inbox keeps one only for its window"
            )
        } else {
            format!("{id:?} {}", phrases.join(", and "))
        })
    }
}

fn describe_state(summary: &Summary) -> String {
    let Summary { target, status, reason, wait_cause, .. } = summary;
    let detail = reason.clone().or_else(|| Some(wait_cause.as_ref()?.describe(Timestamp::now())));
    let detail = detail.map_or_default(|detail| format!(" ({detail})"));
    format!("is {status} in {} {:?}{detail}", QueueKind::from(target.kind), target.queue)
}
