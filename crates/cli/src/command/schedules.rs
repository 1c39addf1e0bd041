//! `schedules`.

use onceward::{MessageId, Timestamp};
use onceward_admin::error::Result;
use onceward_admin::request::schedules::{
    ChangeSchedule, ListSchedules, ScheduleAction, ScheduleSummary,
};
use onceward_admin::text::format_relative_time;
use serde_json::json;

use super::output::Output;
use super::store::StoreArgs;
use super::table::Column::{self, Left, Right};
use super::table::{Row, truncate_text};
use super::terminal::confirm;

#[derive(clap::Args)]
pub(super) struct Schedules {
    #[command(flatten)]
    store: StoreArgs,
    /// What to do with the schedule NAME. With none, all are listed
    #[arg(requires = "name")]
    action: Option<ScheduleAction>,
    /// The schedule's name
    name: Option<MessageId>,
    /// Do not ask for confirmation of a removal
    #[arg(long, short)]
    yes: bool,
}

impl Schedules {
    pub(super) fn run(self, out: &mut Output) -> Result<()> {
        let Some((action, name)) = self.action.zip(self.name) else {
            return self.store.with_store(|store| {
                let mut schedules = store.paginate(|after| ListSchedules { after }).peekable();
                match schedules.peek() {
                    Some(_) => out.print_rows(schedules),
                    None => out.print_note("There are no schedules."),
                }
            });
        };
        if action == ScheduleAction::Remove && !self.yes {
            confirm(
                &format!("Really remove the schedule {:?}?", name.as_str()),
                "Add --yes to do it",
            )?;
        }
        let result = self
            .store
            .with_store(|store| store.call(ChangeSchedule { name: name.clone(), action }))?;
        out.print_result(&json!({ "name": name, "result": result }), &format!("{result} {name}"))
    }
}

impl Row for ScheduleSummary {
    const COLUMNS: &[Column] = &[
        Left("NAME"),
        Left("TO"),
        Left("SCHEDULE"),
        Right("NEXT"),
        Right("LAST"),
        Left("LAST ERROR"),
    ];

    fn to_cells(&self) -> Vec<String> {
        let format_tick = |time| format_relative_time(time, Timestamp::now());
        vec![
            self.name.to_string(),
            self.receiver.clone(),
            self.schedule.clone(),
            self.next_tick.map_or("paused".to_owned(), format_tick),
            self.last_tick.map_or_default(format_tick),
            self.last_error.as_deref().map_or_default(|error| truncate_text(error, 80)),
        ]
    }
}
