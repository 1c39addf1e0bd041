//! The list of workflow runs.

use maud::{Html, html};
use onceward::MessageId;
use onceward_admin::error::Result;
use onceward_admin::request::workflows::{ListRuns, RunSummary};
use onceward_workflow::RunStatus;

use crate::context::{Context, Page};
use crate::html::forms::{render_filter_form, render_input, render_select};
use crate::html::text::{render_excerpt, render_optional, render_relative_time, render_text};
use crate::html::widgets::Column::{Label, Number, Text};
use crate::html::widgets::{
    PAGE_SIZE, Tone, render_badge, render_empty_state, render_heading, render_pager, render_table,
};
use crate::query::Query;

pub(super) fn render_run_link(id: &MessageId) -> Html {
    html! { a href=(Query::of("id", id).to_url("run")) { (render_excerpt(id.as_str())) } }
}

pub(super) fn render_run_status(run: &RunSummary) -> Html {
    let tone = match run.status {
        RunStatus::Running if run.cancel_requested => {
            return render_badge("cancelling", Tone::Warning);
        }
        RunStatus::Running | RunStatus::Cancelled => Tone::Neutral,
        RunStatus::Completed => Tone::Good,
        RunStatus::Suspended => Tone::Warning,
        RunStatus::Failed | RunStatus::Terminated => Tone::Bad,
    };
    render_badge(run.status.name(), tone)
}

pub(super) fn get_problem(run: &RunSummary) -> Option<&str> {
    run.suspension.as_ref().map(|suspension| &*suspension.message).or(run.error.as_deref())
}

pub(super) fn list_runs(context: &Context<'_>) -> Result<Page> {
    let query = &context.query;
    let request = ListRuns { status: query.parse_variant("status")?, after: query.parse("after")? };
    let (runs, next) = context.connect()?.call(request)?.truncate(PAGE_SIZE, |run| run.id.clone());
    let columns = [
        Text("Run"),
        Text("Workflow"),
        Label("Status"),
        Text("Waiting for"),
        Text("Problem"),
        Number("Started"),
        Number("Updated"),
    ];
    let body = html! {
        (render_heading("Workflow runs", html! {}))
        div.forms {
            (render_filter_form("runs", render_select(query, "status", ("Status", "any"), &RunStatus::ALL.map(RunStatus::name))))
            form.filters action="run" { (render_input(query, "id", "Run id")) button { "Open" } }
        }
        @if runs.is_empty() {
            (render_empty_state("No runs match", html! { "Choose another status. A service starts a run with " code { "Workflow::start" } "." }))
        }
        (render_table(columns, runs.iter().map(|run| [
            render_run_link(&run.id),
            render_text(&run.workflow),
            render_run_status(run),
            render_optional(run.waiting_for.as_ref()),
            get_problem(run).map_or_default(render_excerpt),
            render_relative_time(run.started_at),
            render_relative_time(run.updated_at),
        ])))
        (render_pager("runs", query, next))
    };
    Ok(Page::new("Workflow runs", body))
}
