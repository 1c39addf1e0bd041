//! Health, totals, charts, and the queues that most need attention.

use std::time::Duration;

use maud::{Html, html};
use onceward_admin::error::Result;
use onceward_admin::request::status::{ReplicationState, Status};
use onceward_admin::text::{format_bytes, format_count};

use super::queues::render_queue_table;
use crate::context::{Context, Page};
use crate::history::Sample;
use crate::html::chart::render_chart;
use crate::html::text::{render_optional, render_text, render_time};
use crate::html::widgets::{Tone, render_badge, render_empty_state, render_fields, render_heading};

pub(super) fn show_overview(context: &Context<'_>) -> Result<Page> {
    let mut history = context.site.history.lock();
    let sample = history.take_sample(|| match context.query.get("poll") {
        // A poll that held a closed store's lock would make the service's restart fail.
        Some(_) => (context.site.connect_if_running)(),
        None => context.connect().map(Some),
    })?;
    let Some((status, is_running)) = sample else { return Ok(render_not_running()) };
    let samples = Vec::from_iter(history.samples.iter().copied());
    drop(history);
    let live_controls = html! {
        // The script polls only while this button exists.
        @if is_running { span #live-status .muted role="status" {} button #live-toggle hidden { "Pause updates" } }
    };
    let body = html! {
        (render_heading("Overview", live_controls))
        div #totals data-live { (render_totals(&status, is_running)) }
        div #charts .charts data-live { @if is_running { (render_charts(&samples)) } }
        section #busiest data-live {
            h2 { "Queues" a.more href="queues" { "All queues" } }
            @if status.queues.is_empty() {
                (render_empty_state("No queues", html! { "Add an inbox or a destination to the engine's builder." }))
            }
            (render_queue_table(&status.queues))
        }
        div #storage .columns data-live { (render_storage(&status)) @if is_running { (render_replication(status.replication.as_ref())) } }
    };
    Ok(Page::new("Overview", body))
}

/// Has every live region of the overview, because the script replaces each of them.
fn render_not_running() -> Page {
    let body = html! {
        (render_heading("Overview", html! {}))
        div #totals data-live {
            p.notice { "The service is not running. Updates continue once it has started. " a href="overview" { "Read the closed store" } }
        }
        @for id in ["charts", "busiest", "storage"] { div id=(id) data-live {} }
    };
    Page::new("Overview", body)
}

fn render_totals(status: &Status, is_running: bool) -> Html {
    let [due, scheduled] = status.backlog.unwrap_or_default().format_counts();
    let internal_dead_count = status.internal.as_ref().map_or(0, |internal| internal.dead);
    let dead_count = status.dead.saturating_sub(internal_dead_count);
    let (health, tone) = match (&status.failure, is_running) {
        (Some(_), _) => ("stopped", Tone::Bad),
        (None, true) => ("running", Tone::Good),
        (None, false) => ("closed", Tone::Neutral),
    };
    html! {
        @if let Some(cause) = &status.failure {
            p.notice.warning role="alert" { "The engine has stopped: " (render_text(cause)) ". Check the disk, then restart the service." }
        } @else if !is_running {
            p.notice { "The service is not running, so no message moves and there are no charts. Reload once it has started." }
        }
        @if let Some(error) = status.replication.as_ref().and_then(|state| state.error.as_ref()) {
            p.notice.warning { "Replication is failing: " (render_text(error)) ". Check that the service can reach its bucket." }
        }
        div.tiles {
            div.card { span { "Health" } strong { (render_badge(health, tone)) } }
            a.card href="messages?status=due" { span { "Due" } strong { (due) } }
            a.card href="messages?status=scheduled" { span { "Scheduled" } strong { (scheduled) } }
            a.card href="dead-letters" { span { "Dead letters" } strong.attention[dead_count > 0] { (format_count(dead_count)) } }
        }
    }
}

fn render_charts(samples: &[Sample]) -> Html {
    let format_number = |value: f64| format_count(value.round() as u64);
    let format_seconds =
        |seconds| format!("{:.1?}", Duration::try_from_secs_f64(seconds).unwrap_or_default());
    html! {
        (render_chart("Commits per second", samples, |it| it.commit_rate, format_number))
        (render_chart("Commit latency, p99", samples, |it| it.p99_latency_seconds, format_seconds))
        (render_chart("Due messages", samples, |it| it.due_count, format_number))
    }
}

fn render_storage(status: &Status) -> Html {
    let internal = status.internal.as_ref().map_or_default(|internal| {
        let [due, scheduled] = internal.backlog.format_counts();
        html! { a href="queues?internal=on&name=onceward" { (due) " due, " (scheduled) " scheduled, " (format_count(internal.dead)) " dead" } }
    });
    let disk = [
        ("Journal", render_text(format_bytes(status.journal_bytes))),
        ("Index", render_text(format_bytes(status.index_bytes))),
        ("Free", render_text(status.free_bytes.map_or_default(format_bytes))),
    ];
    let store = [
        ("Commits", render_text(format_count(status.commits))),
        ("Remembered ids", render_text(format_count(status.remembered_ids))),
        ("Admission floor", render_time(status.floor)),
        ("Internal queues", internal),
    ];
    html! {
        section.card { h2 { "Disk" } (render_fields(disk)) }
        section.card { h2 { "Store" } (render_fields(store)) }
    }
}

fn render_replication(state: Option<&ReplicationState>) -> Html {
    let render_state = |state: &ReplicationState| {
        render_fields([
            ("Mode", render_text(if state.synchronous { "synchronous" } else { "low latency" })),
            ("Lag", render_text(state.describe_lag())),
            (
                "Lease",
                if state.has_lease {
                    render_badge("held", Tone::Good)
                } else {
                    render_badge("not held", Tone::Bad)
                },
            ),
            ("Epoch", render_optional(Some(state.epoch))),
        ])
    };
    let render_off = || html! { p.muted { "Off. " code { "Builder::replication" } " keeps a copy of this store in a bucket." } };
    html! { section.card { h2 { "Replication" } (state.map_or_else(render_off, render_state)) } }
}
