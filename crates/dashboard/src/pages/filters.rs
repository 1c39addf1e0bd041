//! The filters that select messages, as a query and as a form.

use std::time::{Duration, Instant};

use maud::{Html, html};
use onceward::{DeadLetterKey, WaitCause};
use onceward_admin::error::Result;
use onceward_admin::request::list::{ListCursor, Selection};
use onceward_admin::request::message::{DEAD_STATUS, PENDING_STATUSES};
use onceward_admin::text::parse_past_time;

use crate::html::forms::{render_checkbox, render_filter_form, render_input, render_select};
use crate::html::text::render_excerpt;
use crate::query::Query;

/// The parameters that [`parse_selection`] reads.
pub(super) const FILTER_NAMES: &[&str] = &[
    "status",
    "kind",
    "queue",
    "id",
    "key",
    "under",
    "subject",
    "error",
    "cause",
    "reason",
    "exclude-reason",
    "wait-cause",
    "ordering-key",
    "since",
    "before",
    "internal",
];
/// Selects what no status does, as in the command.
const PENDING_STATUS: &str = "pending";
/// The filters in the collapsed part of the form, with their labels.
const TEXT_FILTERS: [(&str, &str); 5] = [
    ("under", "Id or below"),
    ("subject", "Subject"),
    ("ordering-key", "Ordering key"),
    ("since", "Since (2h, or a time)"),
    ("before", "Before"),
];

/// Limits how long one page searches, whatever the size of the store.
pub(super) struct SearchTimer(Instant);

impl SearchTimer {
    const TIME_LIMIT: Duration = Duration::from_millis(40);

    pub(super) fn start() -> Self {
        Self(Instant::now())
    }

    pub(super) fn has_expired(&self) -> bool {
        self.0.elapsed() >= Self::TIME_LIMIT
    }
}

fn list_statuses() -> Vec<&'static str> {
    PENDING_STATUSES.into_iter().chain([DEAD_STATUS]).collect()
}

pub(super) fn parse_selection(query: &Query) -> Result<Selection> {
    let parse_choice = |name, choices: &[&str]| {
        query.convert(name, |text| {
            choices
                .contains(&text)
                .then(|| text.to_owned())
                .ok_or_else(|| format!("expected one of {}", choices.join(", ")))
        })
    };
    let statuses = [list_statuses(), vec![PENDING_STATUS]].concat();
    Ok(Selection {
        status: parse_choice("status", &statuses)?.filter(|status| status != PENDING_STATUS),
        kind: query.parse_variant("kind")?,
        queue: query.parse("queue")?,
        id: query.parse("id")?,
        key: query.parse::<DeadLetterKey>("key")?.map(|key| key.to_string()),
        under: query.parse("under")?,
        subject: query.parse("subject")?,
        error: query.parse("error")?,
        since: query.convert("since", parse_past_time)?,
        before: query.convert("before", parse_past_time)?,
        ordering_key: query.parse("ordering-key")?,
        reasons: query.get_all("reason").map(str::to_owned).collect(),
        excluded_reasons: query.get_all("exclude-reason").map(str::to_owned).collect(),
        cause: query.parse("cause")?,
        wait_cause: parse_choice("wait-cause", WaitCause::NAMES)?,
        with_internal: query.get("internal").is_some(),
        with_retiring: false,
    })
}

pub(super) fn parse_cursor(query: &Query) -> Result<Option<ListCursor>> {
    query.convert("after", |text| serde_json::from_str(text))
}

pub(super) fn format_cursor(cursor: &ListCursor) -> String {
    serde_json::to_string(cursor).unwrap_or_default()
}

/// Renders the form of `page`, which is the list of messages or that of causes.
pub(super) fn render_filters(page: &'static str, query: &Query) -> Html {
    let is_message_list = page == "messages";
    let mut collapsed_names =
        TEXT_FILTERS.map(|(name, _)| name).into_iter().chain(["wait-cause", "internal"]);
    let is_expanded = collapsed_names.any(|name| query.get(name).is_some());
    let reasons = query.select(&["cause", "reason", "exclude-reason"]);
    let fields = html! {
        @if is_message_list {
            (render_select(query, "status", ("Status", "any pending"), &list_statuses()))
            (render_input(query, "id", "Id"))
        }
        (render_input(query, "queue", "Queue"))
        (render_select(query, "kind", ("Kind", "any"), &["inbox", "outbox", "topic"]))
        (render_input(query, "error", "Error contains"))
        @for (name, value) in reasons.iter() { input type="hidden" name=(name) value=(value); }
    };
    let more_fields = html! {
        details open[is_expanded] {
            summary { "More filters" }
            div {
                @for (name, label) in TEXT_FILTERS { (render_input(query, name, label)) }
                @if is_message_list { (render_select(query, "wait-cause", ("Wait cause", "any"), WaitCause::NAMES)) }
                (render_input(&Query::default(), "reason", "Exact reason"))
                (render_input(&Query::default(), "exclude-reason", "Exclude reason"))
                (render_checkbox(query, "internal", "Include internal queues"))
            }
        }
    };
    html! {
        (render_filter_form(page, html! { (fields) (more_fields) }))
        div.chips {
            @for (name, value) in reasons.iter() {
                a.badge href=(query.without_value(name, value).without(&["after"]).to_url(page)) title="Remove this filter" {
                    (if name == "exclude-reason" { "Not: " } else { "Only: " }) (render_excerpt(value)) " ×"
                }
            }
        }
    }
}
