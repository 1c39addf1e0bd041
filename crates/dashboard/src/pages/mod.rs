//! The pages, and the changes that their forms make.

mod bulk_change;
mod dead_letters;
mod filters;
mod message;
mod messages;
mod overview;
pub(crate) mod problem;
mod queue;
mod queues;
mod row;
mod run;
mod runs;
mod schedules;
mod tables;

use onceward_admin::error::Result;

use crate::context::{Context, Page, Redirect};

pub(crate) const HOME: &str = "overview";

type View = fn(&Context<'_>) -> Result<Page>;
type Change = fn(&Context<'_>) -> Result<Redirect>;

pub(crate) struct Route {
    /// The only segment of its path, so that links between pages are relative.
    pub(crate) name: &'static str,
    /// The first page of the section that it belongs to.
    pub(crate) section: &'static str,
    /// Answers a GET. If there is a `change`, this is its confirmation.
    pub(crate) view: Option<View>,
    /// Answers a POST.
    pub(crate) change: Option<Change>,
    /// The query parameters that `change` and its confirmation accept.
    pub(crate) parameters: &'static [&'static [&'static str]],
}

impl Route {
    const fn view(name: &'static str, section: &'static str, view: View) -> Self {
        Self { name, section, view: Some(view), change: None, parameters: &[] }
    }

    const fn change(
        name: &'static str,
        section: &'static str,
        change: Change,
        parameters: &'static [&'static [&'static str]],
    ) -> Self {
        Self { name, section, view: None, change: Some(change), parameters }
    }

    const fn confirmed_by(self, view: View) -> Self {
        Self { view: Some(view), ..self }
    }
}

const ROUTES: &[Route] = &[
    Route::view(HOME, HOME, overview::show_overview),
    Route::view("queues", "queues", queues::list_queues),
    Route::view("queue", "queues", queue::show_queue),
    Route::change("change-queue", "queues", queue::change_queue, &[&["kind", "queue", "action"]]),
    Route::view("messages", "messages", messages::list_messages),
    Route::view("message", "messages", message::show_message),
    Route::change(
        "change-messages",
        "messages",
        bulk_change::apply_change,
        bulk_change::PARAMETERS,
    )
    .confirmed_by(bulk_change::confirm_change),
    Route::view("dead-letters", "dead-letters", dead_letters::list_causes),
    Route::view("schedules", "schedules", schedules::list_schedules),
    Route::change(
        "change-schedule",
        "schedules",
        schedules::change_schedule,
        &[&["name", "action", "after"]],
    )
    .confirmed_by(schedules::confirm_removal),
    Route::view("runs", "runs", runs::list_runs),
    Route::view("run", "runs", run::show_run),
    Route::change("change-run", "runs", run::change_run, &[&["id", "action"]])
        .confirmed_by(run::confirm_end),
    Route::view("tables", "tables", tables::list_tables),
    Route::view("table", "tables", tables::list_rows),
    Route::view("row", "tables", row::show_row),
    Route::change("put-row", "tables", row::put_row, &[&["table", "key", "new", row::VERSION]])
        .confirmed_by(row::confirm_put),
    Route::change("delete-row", "tables", row::delete_row, &[&["table", "key", row::VERSION]])
        .confirmed_by(row::confirm_deletion),
];

pub(crate) fn find_route(name: &str) -> Option<&'static Route> {
    ROUTES.iter().find(|route| route.name == name)
}
