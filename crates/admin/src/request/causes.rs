//! Grouping dead letters by cause.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use onceward::{DeadLetter, Engine};
use serde::{Deserialize, Serialize};

use super::json_types::JsonTimestamp;
use super::list::{ListCursor, Selection};
use super::message::estimate_size;
use super::{Budget, Operation, Page, Session};
use crate::error::Result;

/// Groups one page of the selected dead letters. [`CauseGroups`] merges the pages.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct GroupByCause {
    pub selection: Box<Selection>,
    pub after: Option<ListCursor>,
}

#[derive(Serialize, Deserialize)]
pub struct CauseGroup {
    /// [`DeadLetter::cause`], which selects this group as a reason.
    pub cause: String,
    pub count: u64,
    pub queues: BTreeSet<String>,
    pub first_died_at: JsonTimestamp,
    pub last_died_at: JsonTimestamp,
}

impl From<&DeadLetter> for CauseGroup {
    fn from(letter: &DeadLetter) -> Self {
        let died_at = JsonTimestamp(letter.key.died_at());
        let (cause, queues) = (letter.cause(), [letter.key.queue().to_owned()].into());
        Self { cause, count: 1, queues, first_died_at: died_at, last_died_at: died_at }
    }
}

#[derive(Default)]
pub struct CauseGroups(BTreeMap<String, CauseGroup>);

impl CauseGroups {
    pub fn add_group(&mut self, group: CauseGroup) {
        let Some(total) = self.0.get_mut(&group.cause) else {
            self.0.insert(group.cause.clone(), group);
            return;
        };
        total.count += group.count;
        total.queues.extend(group.queues);
        total.first_died_at.0 = total.first_died_at.0.min(group.first_died_at.0);
        total.last_died_at.0 = total.last_died_at.0.max(group.last_died_at.0);
    }

    /// Returns the groups, largest first.
    pub fn into_sorted(self) -> Vec<CauseGroup> {
        let mut groups = Vec::from_iter(self.0.into_values());
        groups.sort_by_key(|group| Reverse(group.count));
        groups
    }
}

impl Operation for GroupByCause {
    type Reply = Page<CauseGroup, ListCursor>;

    fn run(self, engine: &Engine, _: &mut Session) -> Result<Self::Reply> {
        if self.after.is_none() {
            self.selection.check_queue_exists(engine)?;
        }
        let (view, mut groups, mut budget) =
            (engine.snapshot()?, CauseGroups::default(), Budget::default());
        for row in self.selection.scan_dead_letters(&view, self.after.as_ref())? {
            let (letter, is_selected) = row?;
            if is_selected {
                groups.add_group(CauseGroup::from(&letter));
            }
            if budget.add_item(estimate_size(&letter.message)) {
                return Ok(Page { items: groups.into_sorted(), next: Some((&letter.key).into()) });
            }
        }
        Ok(Page { items: groups.into_sorted(), next: None })
    }
}
