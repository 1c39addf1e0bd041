//! One message, or what has become of its id.

use maud::{Html, html};
use onceward::{MessageId, QueueKind};
use onceward_admin::error::Result;
use onceward_admin::request::json_types::JsonQueueKind;
use onceward_admin::request::list::{ListedMessage, Selection};
use onceward_admin::request::message::{DEAD_STATUS, Summary};
use onceward_admin::store::Store;
use onceward_admin::value::encoding::{DecodedValue, Encoding};

use super::filters::{format_cursor, parse_selection};
use super::messages::{
    make_target_query, render_message_table, render_message_wait, render_status, search_messages,
};
use super::queues::{make_queue_query, render_queue_link};
use crate::context::{Context, Page};
use crate::html::forms::{render_link_button, render_post_button};
use crate::html::text::{render_block, render_optional, render_text, render_time, render_value};
use crate::html::widgets::{
    PAGE_SIZE, render_empty_state, render_fields, render_heading, render_link,
};
use crate::query::Query;

pub(super) fn show_message(context: &Context<'_>) -> Result<Page> {
    let (query, mut store) = (&context.query, context.connect()?);
    let id: MessageId = query.require("id")?;
    let mut selection = Selection { with_internal: true, ..parse_selection(query)? };
    selection.status = selection.key.as_ref().map(|_| DEAD_STATUS.to_owned());
    let found = match selection.queue {
        Some(_) => search_messages(&mut store, &selection, None, 2)?.items,
        None => Vec::new(),
    };
    let body = match &found[..] {
        [message] => render_message(context, message, query.parse_variant("encoding")?),
        // A local send may have moved from the outbox of this name to its inbox.
        _ => render_id_states(
            &mut store,
            &id,
            &query.select(&["queue", "id"]).with("internal", "on"),
        )?,
    };
    Ok(Page::new(id.as_str(), body))
}

/// Renders each pending message and dead letter that `filters` select, or else what the inboxes
/// remember of `id`.
fn render_id_states(store: &mut Store, id: &MessageId, filters: &Query) -> Result<Html> {
    let (mut messages, mut unfinished_searches) = (Vec::new(), Vec::new());
    for (noun, filters) in
        [("queues", filters.clone()), ("dead letters", filters.with("status", DEAD_STATUS))]
    {
        let page = search_messages(store, &parse_selection(&filters)?, None, PAGE_SIZE)?;
        messages.extend(page.items);
        unfinished_searches
            .extend(page.next.map(|it| (noun, filters.with("after", format_cursor(&it)))));
    }
    Ok(html! {
        (render_heading(id.as_str(), html! {}))
        @for (noun, filters) in &unfinished_searches {
            p.notice { "Not all " (noun) " have been searched for this id. " (render_link(&filters.to_url("messages"), "Search the rest")) }
        }
        (render_message_table(&messages))
        @if messages.is_empty() && unfinished_searches.is_empty() {
            (render_empty_state("Not pending, and not a dead letter", render_text(store.describe_finished_id(id, filters.get("queue"))?)))
        }
    })
}

fn render_buttons(Summary { target, status, wait_cause, .. }: &Summary) -> Html {
    let make_url = |action| {
        make_target_query(target).with("action", action).with("count", 1).to_url("change-messages")
    };
    let is_running = wait_cause.as_ref().is_some_and(|wait| wait.name == "in_progress");
    html! {
        @if status == DEAD_STATUS {
            (render_post_button(&make_url("replay"), "Replay"))
            (render_link_button(&make_url("discard"), "Discard…"))
        } @else if target.kind != JsonQueueKind::Topic {
            @if matches!(&**status, "retrying" | "retiring") && !is_running { (render_post_button(&make_url("retry"), "Retry now")) }
            (render_link_button(&make_url("cancel"), "Cancel…"))
        }
    }
}

fn render_message(
    context: &Context<'_>,
    ListedMessage { summary, content }: &ListedMessage,
    encoding: Option<Encoding>,
) -> Html {
    let target = &summary.target;
    let key_query = make_queue_query(target.kind, &target.queue);
    let render_key_link =
        |key: &String| render_link(&key_query.with("ordering-key", key).to_url("messages"), key);
    let fields = [
        ("Status", render_status(summary)),
        (
            "Queue",
            html! { (render_queue_link(target.kind, &target.queue)) " (" (QueueKind::from(target.kind)) ")" },
        ),
        ("Subject", render_optional(summary.subject.as_ref())),
        ("Ordering key", summary.ordering_key.as_ref().map_or_default(render_key_link)),
        ("Fairness key", render_optional(summary.fairness_key.as_ref())),
        ("Priority", render_optional(summary.priority)),
        ("Attempts", render_optional(Some(summary.attempts))),
        ("Code", render_optional(summary.code)),
        ("Sent", render_time(summary.sent_at)),
        ("Deliver at", render_time(summary.deliver_at)),
        ("Due", render_time(summary.due_at)),
        ("Expires", render_time(summary.expires_at)),
        ("First failed", render_time(summary.first_failed_at)),
        ("Died", render_time(summary.died_at)),
    ];
    let headers = content.headers.iter().map(|(name, value)| {
        (&**name, html! { code { (render_text(DecodedValue::new(&value.0, Some(Encoding::Text)).to_string())) } })
    });
    html! {
        (render_heading(target.id.as_str(), html! { @if context.can_change() { (render_buttons(summary)) } }))
        @if let Some(wait) = &summary.wait_cause {
            div.card.diagnosis {
                strong { (render_message_wait(summary)) }
                @if let Some(advice) = wait.get_advice() { p { (advice) } }
            }
        }
        div.card { (render_fields(fields)) }
        @if let Some(error) = &summary.last_error { h2 { "Last error" } (render_block(error)) }
        @if !content.headers.is_empty() { h2 { "Headers" } div.card { (render_fields(headers)) } }
        h2 { "Payload" (render_encoding_links(&context.query, "message")) }
        (render_value(&content.payload.0, encoding))
    }
}

/// The store records no codec, so the first encoding that fits may be the wrong one.
pub(super) fn render_encoding_links(query: &Query, page: &'static str) -> Html {
    html! {
        span.more { "Read as"
            @for name in ["msgpack", "json", "text", "hex"] { " " (render_link(&query.with("encoding", name).to_url(page), name)) }
        }
    }
}
