//! Listing and changing schedules.

use onceward::{Engine, MessageId, ScheduleStatus};
use serde::{Deserialize, Serialize};

use super::json_types::JsonTimestamp;
use super::message::estimate_size;
use super::{Budget, Operation, Page, Session};
use crate::error::{ErrorKind, Result};

/// Returns a page of schedules, by name.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ListSchedules {
    pub after: Option<MessageId>,
}

#[derive(Serialize, Deserialize)]
pub struct ScheduleSummary {
    pub name: MessageId,
    pub receiver: String,
    /// When it ticks, such as `every 30s`.
    pub schedule: String,
    pub paused: bool,
    pub next_tick: Option<JsonTimestamp>,
    pub last_tick: Option<JsonTimestamp>,
    pub last_error: Option<String>,
}

impl From<ScheduleStatus> for ScheduleSummary {
    fn from(status: ScheduleStatus) -> Self {
        Self {
            name: status.envelope.id().clone(),
            schedule: status.schedule.to_string(),
            paused: status.is_paused(),
            next_tick: status.next_tick.map(JsonTimestamp),
            last_tick: status.last_tick.map(JsonTimestamp),
            receiver: status.receiver,
            last_error: status.last_error,
        }
    }
}

impl Operation for ListSchedules {
    type Reply = Page<ScheduleSummary, MessageId>;

    fn run(self, engine: &Engine, _: &mut Session) -> Result<Self::Reply> {
        let (view, mut items, mut budget) = (engine.snapshot()?, Vec::new(), Budget::default());
        for status in view.schedules(self.after.as_ref()) {
            let status = status?;
            let is_full = budget.add_item(estimate_size(&status.envelope));
            let next = is_full.then(|| status.envelope.id().clone());
            items.push(status.into());
            if is_full {
                return Ok(Page { items, next });
            }
        }
        Ok(Page { items, next: None })
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
#[serde(rename_all = "snake_case")]
pub enum ScheduleAction {
    Pause,
    Resume,
    Remove,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ChangeSchedule {
    pub name: MessageId,
    pub action: ScheduleAction,
}

impl Operation for ChangeSchedule {
    /// One word, such as `paused`.
    type Reply = String;

    fn run(self, engine: &Engine, _: &mut Session) -> Result<String> {
        let name = &self.name;
        let (was_found, result) = engine.transact(|tx| match self.action {
            ScheduleAction::Pause => tx.pause_schedule(name).map(|it| (it, "paused")),
            ScheduleAction::Resume => tx.resume_schedule(name).map(|it| (it, "resumed")),
            ScheduleAction::Remove => tx.remove_schedule(name).map(|it| (it, "removed")),
        })?;
        let make_error = || {
            ErrorKind::NotFound.with_message(format!("there is no schedule {:?}", name.as_str()))
        };
        was_found.then(|| result.to_owned()).ok_or_else(make_error)
    }
}
