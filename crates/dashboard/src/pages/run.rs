//! One workflow run: the timeline of its steps, and cancelling, terminating or resuming it.

use maud::{Html, html};
use onceward::MessageId;
use onceward_admin::error::{ErrorKind, Result};
use onceward_admin::request::workflows::{
    ControlRun, GetRun, ReadRunHistory, RunAction, RunEvent, RunSummary,
};
use onceward_admin::text::format_duration;
use onceward_admin::value::encoding::Encoding;
use onceward_workflow::{RunStatus, StepKind};

use super::runs::{get_problem, render_run_link, render_run_status};
use crate::context::{Context, Page, Redirect};
use crate::html::forms::{Confirmation, render_link_button, render_post_button};
use crate::html::text::{
    render_optional, render_preview, render_relative_time, render_text, render_time, render_value,
};
use crate::html::widgets::{Tone, render_badge, render_fields, render_heading, render_pager};
use crate::query::Query;

const EVENTS_PER_PAGE: usize = 200;
/// The MessagePack of `()`, and of a send's empty reply.
const EMPTY_VALUES: [&[u8]; 2] = [&[0xc0], &[0xc4, 0]];

pub(super) fn show_run(context: &Context<'_>) -> Result<Page> {
    let (query, mut store) = (&context.query, context.connect()?);
    let id: MessageId = query.require("id")?;
    let (run, output) = store.call(GetRun { id: id.clone() })?;
    let history = store.call(ReadRunHistory { id: id.clone(), start: query.parse("after")? })?;
    let (events, next) = history.truncate(EVENTS_PER_PAGE, |event| event.index.saturating_add(1));
    let make_url = |action| Query::of("id", &id).with("action", action).to_url("change-run");
    let buttons = html! {
        @if context.can_change() && !run.status.is_finished() {
            @if run.status == RunStatus::Suspended { (render_post_button(&make_url("resume"), "Resume")) }
            @if !run.cancel_requested { (render_link_button(&make_url("cancel"), "Cancel…")) }
            (render_link_button(&make_url("terminate"), "Terminate…"))
        }
    };
    let fields = [
        ("Workflow", render_text(&run.workflow)),
        ("Status", render_run_status(&run)),
        ("Waiting for", render_optional(run.waiting_for.as_ref())),
        ("Parent", run.parent.as_ref().map_or_default(render_run_link)),
        ("Started", render_time(run.started_at)),
        ("Updated", render_time(run.updated_at)),
    ];
    let timeline = Timeline { run: &run, events: &events, is_last_page: next.is_none() };
    let body = html! {
        (render_heading(id.as_str(), buttons))
        @if let Some(problem) = get_problem(&run) {
            div.card.diagnosis {
                strong.attention { (render_text(problem)) }
                @if run.suspension.is_some() { p { "Deploy code that can continue this run and resume it, or terminate it." } }
            }
        }
        div.card { (render_fields(fields)) }
        h2 { "Timeline" }
        div.card { ol.timeline { @for index in 0..events.len() { (timeline.render_event(index)) } } }
        (render_pager("run", query, next))
        @if let Some(output) = output { h2 { "Output" } (render_value(&output.0, Some(Encoding::Msgpack))) }
    };
    Ok(Page::new(id.as_str(), body))
}

/// One page of a history. A step's start and its end are one item, if both are on the page.
struct Timeline<'a> {
    run: &'a RunSummary,
    events: &'a [RunEvent],
    is_last_page: bool,
}

impl Timeline<'_> {
    fn render_event(&self, index: usize) -> Html {
        let event = &self.events[index];
        let is_same_step = |other: &&RunEvent| event.step.is_some() && other.step == event.step;
        if self.events[..index].iter().any(|other| is_same_step(&other)) {
            return html! {};
        }
        let end = self.events[index + 1..].iter().find(is_same_step);
        let result = end.unwrap_or(event);
        let badge = match event.step {
            _ if result.error.is_some() => render_badge("failed", Tone::Bad),
            Some(_) if result.value.is_some() || result.label.is_none() => {
                render_badge("done", Tone::Good)
            }
            Some(_) if self.is_awaited(index) => render_badge("waiting", Tone::Warning),
            _ => html! {},
        };
        let title = match (&event.label, event.step) {
            (Some(label), _) => label.to_string(),
            (None, Some(step)) => format!("end of step {step}"),
            (None, None) => event.event.replace('_', " "),
        };
        let duration = end.map(|end| match end.time.0.since(event.time.0) {
            duration if duration.as_secs() == 0 => format!("{}ms", duration.as_millis()),
            duration => format_duration(duration),
        });
        let is_child = event.label.as_ref().is_some_and(|label| label.kind == StepKind::Child);
        let child_id = event.detail.as_ref().filter(|_| is_child).and_then(|id| id.parse().ok());
        html! {
            li {
                div {
                    strong { (render_text(title)) }
                    (badge)
                    @if let Some(duration) = duration { span.muted { "took " (duration) } }
                    span.muted { (child_id.as_ref().map_or_else(|| render_optional(event.detail.as_ref()), render_run_link)) }
                    (render_relative_time(event.time))
                }
                (render_optional(result.error.as_ref()))
                @if let Some(value) = result.value.as_ref().filter(|it| !EMPTY_VALUES.contains(&&it.0[..])) { (render_preview(&value.0)) }
            }
        }
    }

    /// Returns `true` if the run waits for the step at `index`, which has no end on this page.
    fn is_awaited(&self, index: usize) -> bool {
        let label = &self.events[index].label;
        // A wait for a signal that arrives has no end event.
        let is_answered_signal = label.as_ref().is_some_and(|label| label.kind == StepKind::Signal)
            && self.events[index + 1..].iter().any(|later| {
                later.label == *label
                    || later.event == "signal_received"
                        && later.detail.as_ref() == label.as_ref().map(|it| &it.name)
            });
        self.is_last_page && self.run.waiting_for.is_some() && !is_answered_signal
    }
}

pub(super) fn confirm_end(context: &Context<'_>) -> Result<Page> {
    let (query, id): (_, MessageId) = (&context.query, context.query.require("id")?);
    let (verb, effect) = match query.get("action").unwrap_or_default() {
        "cancel" => (
            "Cancel",
            "Its next wait fails, so that it can compensate. Its children are cancelled too.",
        ),
        "terminate" => (
            "Terminate",
            "It ends at once, with its children and with no compensation. This cannot be undone.",
        ),
        action => return Err(make_action_error(action)),
    };
    let confirmation = Confirmation {
        question: &format!("{verb} the run {id}?"),
        details: html! { p { (effect) } },
        button_label: &format!("{verb} the run"),
        is_destructive: true,
        post_url: query.to_url("change-run"),
        cancel_url: query.select(&["id"]).to_url("run"),
    };
    Ok(confirmation.into())
}

fn make_action_error(action: &str) -> onceward_admin::error::Error {
    ErrorKind::Invalid.with_message(format!("a run has no action {action:?} here"))
}

pub(super) fn change_run(context: &Context<'_>) -> Result<Redirect> {
    let query = &context.query;
    let (action, result) = match query.get("action").unwrap_or_default() {
        "cancel" => (RunAction::Cancel, "Asked the run to cancel."),
        "terminate" => {
            (RunAction::Terminate { reason: "from the dashboard".into() }, "Terminated the run.")
        }
        "resume" => (RunAction::Resume, "Asked the run to resume."),
        action => return Err(make_action_error(action)),
    };
    context.connect()?.call(ControlRun { id: query.require("id")?, action })?;
    Ok(Redirect { page: "run", query: query.select(&["id"]), notice: result.to_owned().into() })
}
