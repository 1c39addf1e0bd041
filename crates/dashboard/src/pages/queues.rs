//! The list of queues.

use maud::{Html, html};
use onceward::QueueKind;
use onceward_admin::error::Result;
use onceward_admin::request::json_types::JsonQueueKind;
use onceward_admin::request::queues::{ListQueues, QueuePage, QueueStatus};
use onceward_admin::text::{format_count, pluralize_count};

use crate::context::{Context, Page};
use crate::html::forms::{render_checkbox, render_filter_form, render_input, render_select};
use crate::html::text::{render_relative_time, render_text};
use crate::html::widgets::Column::{Label, Number, Text};
use crate::html::widgets::{
    PAGE_SIZE, render_count_link, render_empty_state, render_heading, render_link, render_pager,
    render_table, render_wait,
};
use crate::query::Query;

/// Returns the parameters that select one queue, on any page.
pub(super) fn make_queue_query(kind: JsonQueueKind, name: &str) -> Query {
    Query::of("kind", QueueKind::from(kind)).with("queue", name)
}

pub(super) fn render_queue_link(kind: JsonQueueKind, name: &str) -> Html {
    render_link(&make_queue_query(kind, name).to_url("queue"), name)
}

pub(super) fn list_queues(context: &Context<'_>) -> Result<Page> {
    let query = &context.query;
    let offset: usize = query.parse("after")?.unwrap_or(0);
    let QueuePage { queues, match_count } = context.connect()?.call(ListQueues {
        name_part: query.get("name").unwrap_or_default().to_owned(),
        with_internal: query.get("internal").is_some(),
        order: query.parse_variant("order")?.unwrap_or_default(),
        offset,
        limit: PAGE_SIZE,
    })?;
    let body = html! {
        (render_heading("Queues", html! { span.muted { (pluralize_count(match_count, "queue")) } }))
        (render_filter_form("queues", html! {
            (render_input(query, "name", "Name contains"))
            (render_select(query, "order", ("Sort by", "blocked first"), &["name", "due", "scheduled", "dead"]))
            (render_checkbox(query, "internal", "Include internal queues"))
        }))
        @if queues.is_empty() {
            (render_empty_state("No queues match", html! { a href="queues" { "Clear the filters" } ", or add an inbox or a destination to the engine's builder." }))
        }
        (render_queue_table(&queues))
        (render_pager("queues", query, offset.checked_add(PAGE_SIZE).filter(|&next| next < match_count)))
    };
    Ok(Page::new("Queues", body))
}

/// Returns the due, scheduled and dead counts, each linked to its messages.
pub(super) fn render_queue_counts(queue: &QueueStatus) -> [Html; 3] {
    let (query, backlog) =
        (make_queue_query(queue.kind, &queue.name), queue.backlog.unwrap_or_default());
    let [due, scheduled] = backlog.format_counts();
    let render_count = |status, text, count| {
        let url = query.with("status", status).to_url("messages");
        if backlog.approximate { render_link(&url, text) } else { render_count_link(&url, count) }
    };
    [
        render_count("due", due, backlog.due),
        render_count("scheduled", scheduled, backlog.scheduled),
        render_count_link(&query.to_url("dead-letters"), queue.dead),
    ]
}

pub(super) fn render_queue_state(queue: &QueueStatus) -> Html {
    let has_work = queue.active > 0 || queue.backlog.is_some_and(|backlog| backlog.due > 0);
    let render_default = || html! { span.muted { (if has_work { "working" } else { "idle" }) } };
    queue.wait_cause.as_ref().map_or_else(render_default, render_wait)
}

pub(super) fn render_queue_table(queues: &[QueueStatus]) -> Html {
    let columns = [
        Text("Queue"),
        Label("Kind"),
        Text("State"),
        Number("Due"),
        Number("Scheduled"),
        Number("Dead"),
        Number("Active"),
        Number("Oldest"),
    ];
    render_table(
        columns,
        queues.iter().map(|queue| {
            let [due, scheduled, dead] = render_queue_counts(queue);
            [
                render_queue_link(queue.kind, &queue.name),
                render_text(QueueKind::from(queue.kind).name()),
                render_queue_state(queue),
                due,
                scheduled,
                dead,
                render_text(format_count(queue.active as u64)),
                render_relative_time(queue.oldest),
            ]
        }),
    )
}
