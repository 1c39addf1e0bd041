//! Replaying, discarding, retrying and cancelling the messages that a filter selects.

use maud::html;
use onceward_admin::error::{ErrorKind, Result};
use onceward_admin::request::Budget;
use onceward_admin::request::change::{Action, Change};
use onceward_admin::request::item_result::ResultCounts;
use onceward_admin::request::json_types::JsonTimestamp;
use onceward_admin::request::list::{List, Selection};
use onceward_admin::request::message::{DEAD_STATUS, Target};
use onceward_admin::request::secrets::SecretPolicy;
use onceward_admin::request::status::GetOverview;
use onceward_admin::store::Store;
use onceward_admin::text::{format_count, pluralize_count};

use super::filters::{FILTER_NAMES, SearchTimer, format_cursor, parse_cursor, parse_selection};
use crate::context::{Context, Page, Redirect};
use crate::html::forms::Confirmation;
use crate::html::text::render_text;
use crate::html::widgets::{make_loading_page, render_empty_state, render_fields, render_link};
use crate::notices::Notice;
use crate::query::Query;

const MAX_REPORTED_REFUSAL_COUNT: usize = 5;
/// The upper time bound that a confirmation adds, so that later dead letters are not changed.
const AS_OF: &str = "as-of";
pub(super) const PARAMETERS: &[&[&str]] = &[FILTER_NAMES, &["action", "count", "after", AS_OF]];

fn parse_change(query: &Query) -> Result<(Action, Selection)> {
    let (action, mut selection): (Action, _) =
        (query.require_variant("action")?, parse_selection(query)?);
    action.narrow_selection(&mut selection);
    let is_dead = selection.status.as_deref() == Some(DEAD_STATUS);
    if is_dead && matches!(action, Action::Retry | Action::Cancel) {
        return Err(
            ErrorKind::Invalid.with_message("a dead letter can only be replayed or discarded")
        );
    }
    if is_dead && let Some(status) = query.get("status").filter(|&it| it != DEAD_STATUS) {
        let message =
            format!("only dead letters can be replayed or discarded, but status is {status:?}");
        return Err(ErrorKind::Invalid.with_message(message));
    }
    // Pending messages are replaced all the time, so an equal count does not identify them.
    if action == Action::Cancel && selection.id.is_none() {
        return Err(
            ErrorKind::Invalid.with_message("the action cancel requires the parameter \"id\"")
        );
    }
    if is_dead && let Some(time) = query.parse(AS_OF)? {
        selection.before =
            Some(JsonTimestamp(selection.before.map_or(time, |before| before.0.min(time))));
    }
    Ok((action, selection))
}

/// Returns the page from which the change was requested.
fn get_origin(query: &Query, selection: &Selection) -> (&'static str, Query) {
    let filters = query.select(FILTER_NAMES);
    match selection.status.as_deref() {
        _ if selection.id.is_some() => ("message", filters.select(&["kind", "queue", "id", "key"])),
        Some(DEAD_STATUS) => ("dead-letters", filters.without(&["status", "cause"])),
        _ => ("messages", filters),
    }
}

/// Counts the selected messages, over several requests if there are many, and asks about that count.
pub(super) fn confirm_change(context: &Context<'_>) -> Result<Page> {
    let (mut query, mut store) = (context.query.clone(), context.connect()?);
    let (mut after, timer) = (parse_cursor(&query)?, SearchTimer::start());
    let mut count: usize = if after.is_some() { query.require("count")? } else { 0 };
    if after.is_none() {
        let now = store.call(GetOverview { queue_count: 0 })?.now.0;
        query = query.with(AS_OF, now + std::time::Duration::from_micros(1));
        // A bound such as `2h` would move between the confirmation and the change.
        let Selection { since, before, .. } = parse_selection(&query)?;
        for (name, time) in [("since", since), ("before", before)] {
            query = query.with(name, time.map_or_default(|time| time.0.to_string()));
        }
    }
    let (action, selection) = parse_change(&query)?;
    let (origin_page, origin_query) = get_origin(&query, &selection);
    let cancel_url = origin_query.to_url(origin_page);
    loop {
        let (selection, secrets) = (selection.clone().into(), SecretPolicy::Redact);
        let page =
            store.call(List { selection, after, with_content: false, secrets, limit: None })?;
        (count, after) = (count.saturating_add(page.items.len()), page.next);
        match &after {
            None => break,
            Some(cursor) if timer.has_expired() => {
                let url = query
                    .with("after", format_cursor(cursor))
                    .with("count", count)
                    .to_url("change-messages");
                let progress = format!(
                    "Counting: {} so far. Nothing has been changed.",
                    format_count(count as u64)
                );
                return Ok(make_loading_page("Counting messages", &progress, url, &cancel_url));
            }
            Some(_) => {}
        }
    }
    if count == 0 {
        let advice =
            html! { "They may have been changed already. " (render_link(&cancel_url, "Go back")) };
        return Ok(Page::new("No messages match", render_empty_state("No messages match", advice)));
    }
    let mut description = action.describe_change(count);
    description[..1].make_ascii_uppercase();
    let filters = query.select(FILTER_NAMES).without(&["key"]);
    let details = html! {
        p { (describe_effect(action)) }
        (render_fields(filters.iter().map(|(name, value)| (&**name, render_text(value)))))
    };
    let post_url = query.without(&["after"]).with("count", count).to_url("change-messages");
    Ok(Confirmation {
        question: &format!("{description}?"),
        details,
        button_label: &description,
        is_destructive: matches!(action, Action::Discard | Action::Cancel),
        post_url,
        cancel_url,
    }
    .into())
}

fn describe_effect(action: Action) -> &'static str {
    match action {
        Action::Replay => "Each becomes pending again, in its original order.",
        Action::ReplayAsNew => {
            "A receiver whose deduplication record has expired will run it again."
        }
        Action::Discard => "This cannot be undone.",
        Action::Cancel => "This cannot be undone. An attempt that is in flight may still arrive.",
        Action::Retry => "Each backoff ends. Attempt counts and deadlines stay as they are.",
    }
}

pub(super) fn apply_change(context: &Context<'_>) -> Result<Redirect> {
    let (query, mut store) = (&context.query, context.connect()?);
    let ((action, selection), confirmed_count): (_, usize) =
        (parse_change(query)?, query.require("count")?);
    let (page, origin_query) = get_origin(query, &selection);
    let mut targets = store.find_targets(&selection)?;
    // An early retry does no harm, and a failing queue gains retrying messages all the time.
    if targets.len() > confirmed_count && action != Action::Retry {
        let found = pluralize_count(targets.len(), "message");
        let message =
            format!("the filter now selects {found}, but {confirmed_count} were confirmed");
        return Err(ErrorKind::Unconfirmed.with_message(message));
    }
    store.sort_targets(action, selection, &mut targets)?;
    let mut notice = change_targets(&mut store, action, &targets)?;
    if let Some(target) = targets.first().filter(|_| action != Action::Discard) {
        notice.lines.extend(store.describe_remaining_wait(target)?);
    }
    Ok(Redirect { page, query: origin_query.without(&["key"]), notice })
}

fn change_targets(store: &mut Store, action: Action, targets: &[Target]) -> Result<Notice> {
    let (mut counts, mut refusals) = (ResultCounts::default(), Vec::new());
    for batch in targets.chunks(Budget::MAX_ITEM_COUNT) {
        let results = store.call(Change { action, targets: batch.into() });
        let results = results.map_err(|error| counts.add_progress(error, targets.len()))?;
        counts.add_results(&results);
        let errors =
            batch.iter().zip(results).filter_map(|(it, result)| Some((&it.id, result.error?)));
        let lines = errors.map(|(id, error)| format!("{id} was refused: {error}"));
        refusals.extend(lines.take(MAX_REPORTED_REFUSAL_COUNT - refusals.len()));
    }
    let is_warning = targets.is_empty() || !refusals.is_empty();
    let summary = if targets.is_empty() {
        "No message matches any more, so nothing was changed".to_owned()
    } else {
        counts.to_string()
    };
    Ok(Notice { lines: [format!("{summary}.")].into_iter().chain(refusals).collect(), is_warning })
}
