//! The list of messages.

use maud::{Html, html};
use onceward_admin::error::Result;
use onceward_admin::request::Page as ListPage;
use onceward_admin::request::list::{List, ListCursor, ListedMessage, Selection};
use onceward_admin::request::message::{DEAD_STATUS, Summary, Target};
use onceward_admin::request::secrets::SecretPolicy;
use onceward_admin::store::Store;

use super::filters::{
    FILTER_NAMES, SearchTimer, format_cursor, parse_cursor, parse_selection, render_filters,
};
use super::queues::{make_queue_query, render_queue_link};
use crate::context::{Context, Page};
use crate::html::forms::render_link_button;
use crate::html::text::{
    render_excerpt, render_optional, render_preview, render_relative_time, render_text,
};
use crate::html::widgets::Column::{Label, Number, Text};
use crate::html::widgets::{
    PAGE_SIZE, Tone, make_loading_page, render_badge, render_empty_state, render_heading,
    render_link, render_pager, render_table, render_wait,
};
use crate::query::Query;

/// Returns up to `limit` messages, or as many as it finds in a page's time.
pub(super) fn search_messages(
    store: &mut Store,
    selection: &Selection,
    mut after: Option<ListCursor>,
    limit: usize,
) -> Result<ListPage<ListedMessage, ListCursor>> {
    let (timer, mut items) = (SearchTimer::start(), Vec::new());
    loop {
        let (selection, secrets) = (selection.clone().into(), SecretPolicy::Redact);
        let page = store.call(List {
            selection,
            after,
            with_content: true,
            secrets,
            limit: Some(limit - items.len()),
        })?;
        items.extend(page.items);
        after = page.next;
        if after.is_none() || items.len() >= limit || timer.has_expired() {
            return Ok(ListPage { items, next: after });
        }
    }
}

pub(super) fn list_messages(context: &Context<'_>) -> Result<Page> {
    let (query, mut store) = (&context.query, context.connect()?);
    let selection = parse_selection(query)?;
    let ListPage { items, next } =
        search_messages(&mut store, &selection, parse_cursor(query)?, PAGE_SIZE)?;
    let next = next.as_ref().map(format_cursor);
    if let Some(cursor) = next.as_ref().filter(|_| items.is_empty()) {
        let url = query.with("after", cursor).to_url("messages");
        return Ok(make_loading_page(
            "Messages",
            "Searching; a filter by queue is faster.",
            url,
            "messages",
        ));
    }
    let (filters, status) = (query.select(FILTER_NAMES), selection.status.as_deref());
    let render_change = |action, label| {
        render_link_button(&filters.with("action", action).to_url("change-messages"), label)
    };
    let buttons = html! {
        @if context.can_change() && !items.is_empty() {
            @match status {
                Some(DEAD_STATUS) => { (render_change("replay", "Replay all…")) (render_change("discard", "Discard all…")) }
                Some("retrying" | "retiring") => (render_change("retry", "Retry all now…")),
                _ => {}
            }
        }
    };
    let body = html! {
        (render_heading("Messages", buttons))
        (render_filters("messages", query))
        @if items.is_empty() { (render_no_match(query)) }
        (render_message_table(&items))
        (render_pager("messages", query, next))
    };
    Ok(Page::new("Messages", body))
}

fn render_no_match(query: &Query) -> Html {
    if let Some(id) = query.get("id") {
        let url = Query::of("id", id).to_url("message");
        render_empty_state(
            "No messages match",
            render_link(&url, format!("Find what has become of {id}")),
        )
    } else if query.get("after").is_some() {
        render_empty_state(
            "No more messages match",
            html! { "The search has reached the end. Go to the first page, or change the filters." },
        )
    } else if query.iter().next().is_some() {
        render_empty_state(
            "No messages match",
            html! { "Change the filters, or " a href="messages" { "clear them" } "." },
        )
    } else {
        render_empty_state(
            "No pending messages",
            html! { "Every queue is empty. Messages that have failed are under " a href="dead-letters" { "Dead letters" } "." },
        )
    }
}

/// Returns the parameters that select exactly `target`.
pub(super) fn make_target_query(Target { kind, queue, id, key }: &Target) -> Query {
    let query = make_queue_query(*kind, queue).with("id", id);
    key.iter().fold(query, |query, key| query.with("key", key))
}

pub(super) fn render_status(Summary { status, reason, .. }: &Summary) -> Html {
    let tone = match &**status {
        DEAD_STATUS => Tone::Bad,
        "retrying" | "retiring" => Tone::Warning,
        _ => Tone::Neutral,
    };
    render_badge(&reason.as_ref().unwrap_or(status).replace('_', " "), tone)
}

/// Renders why a message waits, with a link to the message that it is behind.
pub(super) fn render_message_wait(Summary { target, wait_cause, .. }: &Summary) -> Html {
    let Some(wait) = wait_cause else { return html! {} };
    let Some(id) = &wait.behind else { return render_wait(wait) };
    let url = make_target_query(target).with("id", id).to_url("message");
    html! { span.wait { "behind " (render_link(&url, id.as_str())) } }
}

pub(super) fn render_message_table(messages: &[ListedMessage]) -> Html {
    let columns = [
        Text("Id"),
        Text("Queue"),
        Label("Status"),
        Text("Wait cause"),
        Number("Attempts"),
        Text("Last error"),
        Text("Payload"),
        Number("Sent"),
        Number("Died"),
    ];
    render_table(columns, messages.iter().map(|ListedMessage { summary, content }| {
        let target = &summary.target;
        [
            html! {
                a href=(make_target_query(target).to_url("message")) { (render_excerpt(target.id.as_str())) }
                @if let Some(subject) = &summary.subject { small { (render_text(subject)) } }
            },
            render_queue_link(target.kind, &target.queue),
            render_status(summary),
            render_message_wait(summary),
            render_optional(Some(summary.attempts).filter(|&count| count > 0)),
            summary.last_error.as_deref().map_or_default(render_excerpt),
            render_preview(&content.payload.0),
            render_relative_time(summary.died_at.is_none().then_some(summary.sent_at)),
            render_relative_time(summary.died_at),
        ]
    }))
}
