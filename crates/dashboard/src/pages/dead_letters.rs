//! Dead letters, grouped by cause.

use maud::{Html, html};
use onceward_admin::error::Result;
use onceward_admin::request::causes::{CauseGroup, CauseGroups, GroupByCause};
use onceward_admin::request::message::DEAD_STATUS;
use onceward_admin::text::{format_count, summarize_names};

use super::filters::{
    FILTER_NAMES, SearchTimer, format_cursor, parse_cursor, parse_selection, render_filters,
};
use crate::context::{Context, Page};
use crate::html::forms::render_link_button;
use crate::html::text::{render_excerpt, render_relative_time, render_text};
use crate::html::widgets::Column::{Actions, Number, Text};
use crate::html::widgets::{
    PAGE_SIZE, make_loading_page, render_empty_state, render_heading, render_pager, render_table,
};
use crate::query::Query;

pub(super) fn list_causes(context: &Context<'_>) -> Result<Page> {
    let (query, mut store) = (&context.query, context.connect()?);
    let (selection, mut after) = (parse_selection(query)?, parse_cursor(query)?);
    let (timer, mut groups) = (SearchTimer::start(), CauseGroups::default());
    loop {
        let page = store.call(GroupByCause { selection: selection.clone().into(), after })?;
        page.items.into_iter().for_each(|group| groups.add_group(group));
        after = page.next;
        if after.is_none() || timer.has_expired() {
            break;
        }
    }
    let (groups, next) = (groups.into_sorted(), after.as_ref().map(format_cursor));
    if let Some(cursor) = next.as_ref().filter(|_| groups.is_empty()) {
        let url = query.with("after", cursor).to_url("dead-letters");
        return Ok(make_loading_page(
            "Dead letters",
            "Searching; a filter by queue is faster.",
            url,
            "overview",
        ));
    }
    let filters = query.select(FILTER_NAMES).with("status", DEAD_STATUS);
    let buttons = html! {
        @if !groups.is_empty() {
            (render_link_button(&filters.to_url("messages"), "List all"))
            (render_changes(context, &filters, " all"))
        }
    };
    let columns =
        [Text("Cause"), Number("Count"), Text("Queues"), Number("First"), Number("Last"), Actions];
    let body = html! {
        (render_heading("Dead letters", buttons))
        (render_filters("dead-letters", query))
        @if groups.is_empty() {
            (render_empty_state("No dead letters match", html! { "A message appears here once it is rejected, or runs out of retries. " a href="dead-letters" { "Clear the filters" } " to see all." }))
        } @else if next.is_some() || query.get("after").is_some() {
            p.notice {
                "There are too many dead letters to group at once, so these counts cover "
                (format_count(groups.iter().map(|group| group.count).sum()))
                " of them. Replay and Discard apply to all that have the cause, and count them first."
            }
        }
        (render_table(columns, groups.iter().take(PAGE_SIZE).map(|group| render_group(context, &filters, group))))
        @if groups.len() > PAGE_SIZE {
            p.muted { "These are the largest of " (format_count(groups.len() as u64)) " causes. Filter or exclude some to see the rest." }
        }
        (render_pager("dead-letters", query, next))
    };
    Ok(Page::new("Dead letters", body))
}

fn render_changes(context: &Context<'_>, filters: &Query, label_suffix: &str) -> Html {
    html! {
        @if context.can_change() {
            @for (action, verb) in [("replay", "Replay"), ("discard", "Discard")] {
                (render_link_button(&filters.with("action", action).to_url("change-messages"), &format!("{verb}{label_suffix}…")))
            }
        }
    }
}

fn render_group(context: &Context<'_>, filters: &Query, group: &CauseGroup) -> [Html; 6] {
    let group_filters = filters.with("cause", &group.cause);
    let exclusion = filters.without(&["status"]).with_another("exclude-reason", &group.cause);
    [
        html! { a href=(group_filters.to_url("messages")) { (render_excerpt(&group.cause)) } },
        render_text(format_count(group.count)),
        render_text(summarize_names(&group.queues)),
        render_relative_time(group.first_died_at),
        render_relative_time(group.last_died_at),
        html! { (render_changes(context, &group_filters, "")) (render_link_button(&exclusion.to_url("dead-letters"), "Exclude")) },
    ]
}
