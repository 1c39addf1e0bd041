//! The list of schedules, and pausing, resuming and removing one.

use maud::{Html, html};
use onceward::MessageId;
use onceward_admin::error::Result;
use onceward_admin::request::schedules::{ChangeSchedule, ListSchedules, ScheduleSummary};

use crate::context::{Context, Page, Redirect};
use crate::html::forms::{Confirmation, render_link_button, render_post_button};
use crate::html::text::{render_excerpt, render_relative_time, render_text};
use crate::html::widgets::Column::{Actions, Label, Text};
use crate::html::widgets::{
    PAGE_SIZE, Tone, render_badge, render_empty_state, render_heading, render_link, render_pager,
    render_table,
};
use crate::query::Query;

pub(super) fn list_schedules(context: &Context<'_>) -> Result<Page> {
    let page = context.connect()?.call(ListSchedules { after: context.query.parse("after")? })?;
    let (schedules, next) = page.truncate(PAGE_SIZE, |schedule| schedule.name.clone());
    let columns = [
        Text("Name"),
        Text("To"),
        Text("Schedule"),
        Label("Next tick"),
        Label("Last tick"),
        Text("Last error"),
        Actions,
    ];
    let body = html! {
        (render_heading("Schedules", html! {}))
        @if schedules.is_empty() {
            (render_empty_state("No schedules", html! { "A service creates one with " code { "Transaction::set_schedule" } "." }))
        }
        (render_table(columns, schedules.iter().map(|schedule| render_schedule(context, schedule))))
        (render_pager("schedules", &context.query, next))
    };
    Ok(Page::new("Schedules", body))
}

fn render_schedule(context: &Context<'_>, schedule: &ScheduleSummary) -> [Html; 7] {
    let make_url = |action| {
        context
            .query
            .select(&["after"])
            .with("name", &schedule.name)
            .with("action", action)
            .to_url("change-schedule")
    };
    let (action, label) = if schedule.paused { ("resume", "Resume") } else { ("pause", "Pause") };
    [
        render_text(schedule.name.as_str()),
        render_link(&Query::of("name", &schedule.receiver).to_url("queues"), &schedule.receiver),
        html! { code { (render_text(&schedule.schedule)) } },
        if schedule.paused {
            render_badge("paused", Tone::Warning)
        } else {
            render_relative_time(schedule.next_tick)
        },
        render_relative_time(schedule.last_tick),
        schedule.last_error.as_deref().map_or_default(render_excerpt),
        html! { @if context.can_change() { (render_post_button(&make_url(action), label)) (render_link_button(&make_url("remove"), "Remove…")) } },
    ]
}

pub(super) fn confirm_removal(context: &Context<'_>) -> Result<Page> {
    let name: MessageId = context.query.require("name")?;
    let confirmation = Confirmation {
        question: &format!("Remove the schedule {name}?"),
        details: html! { p { "Ticks that it has sent stay pending. A service that sets it at each start will create it again, so pause it instead." } },
        button_label: "Remove the schedule",
        is_destructive: true,
        post_url: context.query.with("action", "remove").to_url("change-schedule"),
        cancel_url: context.query.select(&["after"]).to_url("schedules"),
    };
    Ok(confirmation.into())
}

pub(super) fn change_schedule(context: &Context<'_>) -> Result<Redirect> {
    let (query, name): (_, MessageId) = (&context.query, context.query.require("name")?);
    let result = context
        .connect()?
        .call(ChangeSchedule { name: name.clone(), action: query.require_variant("action")? })?;
    Ok(Redirect {
        page: "schedules",
        query: query.select(&["after"]),
        notice: format!("The schedule {name} is {result}.").into(),
    })
}
