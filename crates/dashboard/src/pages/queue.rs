//! One queue: why it waits, and pausing it or resetting its breaker.

use maud::html;
use onceward::QueueKind;
use onceward_admin::error::{ErrorKind, Result};
use onceward_admin::request::change::SetPaused;
use onceward_admin::request::json_types::JsonQueueKind;
use onceward_admin::request::queues::GetQueue;

use super::filters::parse_selection;
use super::messages::{render_message_table, search_messages};
use super::queues::{make_queue_query, render_queue_counts, render_queue_state};
use crate::context::{Context, Page, Redirect};
use crate::html::forms::{render_link_button, render_post_button};
use crate::html::text::{render_optional, render_time};
use crate::html::widgets::{render_count_link, render_fields, render_heading};

const RETRY_PREVIEW_COUNT: usize = 10;

pub(super) fn show_queue(context: &Context<'_>) -> Result<Page> {
    let (kind, name): (_, String) =
        (context.query.require_variant("kind")?, context.query.require("queue")?);
    let (mut store, query) = (context.connect()?, make_queue_query(kind, &name));
    let queue = store.call(GetQueue { kind, name: name.clone() })?.ok_or_else(|| {
        ErrorKind::NotFound
            .with_message(format!("there is no {} {name:?}, or it is empty", QueueKind::from(kind)))
    })?;
    let retry_query = query.with("status", "retrying");
    let retries =
        search_messages(&mut store, &parse_selection(&retry_query)?, None, RETRY_PREVIEW_COUNT)?
            .items;
    let wait = queue.wait_cause.as_ref();
    let can_retry = !retries.is_empty() || wait.is_some_and(|wait| wait.name == "hook") || {
        let retiring = parse_selection(&query.with("status", "retiring"))?;
        !search_messages(&mut store, &retiring, None, 1)?.items.is_empty()
    };
    let has_breaker_to_reset = queue.breaker.as_ref().is_some_and(|state| state != "closed")
        || wait.is_some_and(|wait| wait.name == "receiver_delay");
    let render_change = |action, label| {
        render_post_button(&query.with("action", action).to_url("change-queue"), label)
    };
    let buttons = html! {
        @if context.can_change() && kind != JsonQueueKind::Topic {
            @if has_breaker_to_reset { (render_change("reset-breaker", "Reset breaker")) }
            @if can_retry { (render_link_button(&query.with("action", "retry").to_url("change-messages"), "Retry all now…")) }
            @if queue.paused { (render_change("resume", "Resume")) } @else { (render_change("pause", "Pause")) }
        }
        (render_link_button(&query.to_url("messages"), "All messages"))
    };
    let [due, scheduled, dead] = render_queue_counts(&queue);
    let deferred_url = query.with("status", "deferred").to_url("messages");
    let fields = [
        ("Kind", render_optional(Some(QueueKind::from(kind)))),
        ("Due", due),
        ("Scheduled", scheduled),
        ("Deferred", render_count_link(&deferred_url, queue.backlog.unwrap_or_default().deferred)),
        ("Dead letters", dead),
        ("Active", render_optional(Some(queue.active))),
        ("Stuck calls", render_optional(Some(queue.stuck_calls).filter(|&count| count > 0))),
        ("Breaker", render_optional(queue.breaker.as_ref().filter(|_| store.is_running()))),
        ("Oldest", render_time(queue.oldest)),
    ];
    let body = html! {
        (render_heading(&name, buttons))
        div.card.diagnosis {
            strong { (render_queue_state(&queue)) }
            @if let Some(advice) = wait.and_then(|wait| wait.get_advice()) { p { (advice) } }
        }
        div.card { (render_fields(fields)) }
        @if !retries.is_empty() {
            h2 { "Next retries" a.more href=(retry_query.to_url("messages")) { "All retries" } }
            (render_message_table(&retries))
        }
    };
    Ok(Page::new(name, body))
}

pub(super) fn change_queue(context: &Context<'_>) -> Result<Redirect> {
    let (query, mut store) = (&context.query, context.connect()?);
    let name: String = query.require("queue")?;
    let mut set_paused = |is_paused| store.call(SetPaused { name: name.clone(), is_paused });
    let result = match query.get("action").unwrap_or_default() {
        "pause" => set_paused(true).map(|()| "Paused"),
        "resume" => set_paused(false).map(|()| "Resumed"),
        "reset-breaker" => store.reset_breaker(&name).map(|()| "Closed the breaker of"),
        action => Err(ErrorKind::Invalid.with_message(format!("a queue has no action {action:?}"))),
    }?;
    Ok(Redirect {
        page: "queue",
        query: query.without(&["action"]),
        notice: format!("{result} {name}.").into(),
    })
}
